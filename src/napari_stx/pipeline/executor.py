"""The one executor: runs a planned step on the project's contents and stores what it gives."""

from __future__ import annotations

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from napari_stx.methods.decode.coverage import COVERAGE, coverage_map
from napari_stx.model.cells import Assignment
from napari_stx.model.dataset import Dataset
from napari_stx.model.errors import InputError
from napari_stx.model.experiment import Region
from napari_stx.model.results import flatten
from napari_stx.model.work import Work, check_cancelled, current, progress
from napari_stx.pipeline import opening
from napari_stx.pipeline.contents import Contents
from napari_stx.pipeline.kinds import KINDS
from napari_stx.pipeline.plan import Planned, compare
from napari_stx.pipeline.recipe import Recipe
from napari_stx.pipeline.result_kinds import kind_of
from napari_stx.pipeline.steps import OPEN
from napari_stx.pipeline.summaries import summarise


def store_opened(contents: Contents, dataset: Dataset, recipe: Recipe, work: Work) -> None:
    """Make freshly opened data the project's, unless it is so already."""
    store, record = contents.store, opening.record_of(dataset, recipe)
    record = replace(
        record, measured=work.measured | record.measured, warnings=work.warnings, checks=work.checks
    )
    stored = store.records.get("open")
    if stored and not compare(stored, record, OPEN):
        record = stored  # with its digests, by which later results know their inputs
    else:
        with work.active(), store.filling(record) as folder:
            for name in record.outputs:
                if (kind := KINDS[name]).save and kind.copied:
                    kind.save(folder, kind.opened(dataset), record.measured["unit"])
        store.commit(record)
    contents.remember(record, "dataset", dataset)


def execute(contents: Contents, step: Planned, region: Region | None, work: Work) -> None:
    """Run a step whose inputs are stored, and make its result current."""
    store, wanted, method = contents.store, step.wanted, step.method
    assert wanted is not None and method is not None
    for earlier in store.earlier(wanted):
        if not compare(earlier, wanted, method):
            return store.commit(earlier)
    start = time.perf_counter()
    work = replace(work, checkpoints=store.checkpoints(wanted))
    with work.active():
        progress("Starting")
        refining = step.changes == {"refinement"}
        region = region if "region" in wanted.inputs else None
        made = _refine(contents, step) if refining else compute(contents, step, region)
        outputs = _outputs(step, made)
        if step.stage == "decode":
            images = contents.get(step.sources["images"], "images", region)
            if covered := coverage_map(images, contents.get("open", "codebook")):
                outputs["results"] = flatten(COVERAGE, covered)
        check_cancelled()
        with store.filling(wanted) as folder:
            for name, value in outputs.items():
                if save := KINDS[name].save:
                    save(folder, value, contents.unit)
            summary = summarise(step.stage, outputs, work.measured)
    moved = [k for k in store.records["open"].outputs if step.stage in KINDS[k].moved_by]
    record = replace(
        wanted,
        outputs=dict.fromkeys([*outputs, *moved], wanted.stamp),
        measured=work.measured,
        warnings=work.warnings,
        checks=work.checks,
        summary=summary,
        seconds=round(time.perf_counter() - start, 2),
    )
    return store.commit(record, work.checkpoints_used)


def compute(contents: Contents, step: Planned, region: Region | None) -> Any:
    """What a step's method returns for the stored inputs within a region. Nothing is stored."""
    method, wanted = step.method, step.wanted
    assert method is not None and wanted is not None
    if hint := method.install_hint:
        raise InputError(hint)
    inputs = {name: _input(contents, step, name, region) for name in method.inputs}
    for name, required in method.inputs.items():
        if required and inputs[name] is None:
            raise InputError(
                f"{method.name} needs {name.replace('_', ' ')}: this project has none."
            )
    result = method.function(**wanted.parameters | inputs)
    if step.stage == "assign" and step.sources.get("masks") == "open":
        from napari_stx.methods.assign.names import with_names

        imported = contents.get("open", "cells")
        return result if imported is None else with_names(result, imported)
    return result


def _refine(contents: Contents, step: Planned) -> Any:
    """A step of the other kind: it takes its own stored result, and not the method's inputs."""
    assert step.method and step.record and step.wanted
    current().measured.update(step.record.measured)
    current().warnings.extend(step.record.warnings)
    result = contents.get(step.name, _made_by(step.stage)[0])
    for name, parameter in step.method.parameters.items():
        if parameter.refines:
            result = parameter.refines(result, step.wanted.parameters[name])
    renewed = {check.name for check in current().checks}
    current().checks[:0] = [check for check in step.record.checks if check.name not in renewed]
    return result


def _input(contents: Contents, step: Planned, name: str, region: Region | None) -> Any:
    assert step.wanted is not None
    kind = KINDS[name]
    if kind.read:
        path = step.wanted.parameters.get(name)
        return kind.read(Path(path)) if path else None
    if kind.traced_from:
        return contents.nucleus_outlines()
    if name not in step.sources:
        return None
    if step.stage != "analyse" or not kind.corrected:
        return contents.get(step.sources[name], name, region)
    named = [source for key, source in step.sources.items() if key.startswith("results:")]
    return contents.cells(named) if name == "cells" else contents.edited(name)


def _made_by(stage: str) -> list[str]:
    return [name for name, kind in KINDS.items() if stage in kind.made_by + kind.moved_by]


def _outputs(step: Planned, value: Any) -> dict[str, Any]:
    if step.stage == "analyse":
        kind_of(value)
        return {"results": flatten(step.name, value)}
    if not isinstance(value, Assignment):
        return {_made_by(step.stage)[0]: value}
    extras = {
        k: v
        for name, extra in value.extras.items()
        for k, v in flatten(name, extra, extra.parent).items()
    }
    parts = {name: getattr(value, name) for name in _made_by(step.stage)} | {
        "results": extras or None
    }
    return {name: part for name, part in parts.items() if part is not None}
