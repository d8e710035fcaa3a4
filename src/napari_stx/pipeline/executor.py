"""The one executor: runs a planned step on the project's contents and stores what it gives."""

from __future__ import annotations

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from napari_stx.methods.decode.coverage import COVERAGE, coverage_map
from napari_stx.model.cells import Assignment
from napari_stx.model.errors import InputError
from napari_stx.model.experiment import Region
from napari_stx.model.molecule_table import in_memory
from napari_stx.model.results import CellValues, counted, flatten
from napari_stx.model.work import Work, check_cancelled, current, progress, stop
from napari_stx.pipeline import by_sample, fingerprints, frame
from napari_stx.pipeline.contents import Contents
from napari_stx.pipeline.digests import digest
from napari_stx.pipeline.inputs import gather, lacking
from napari_stx.pipeline.kinds import KINDS
from napari_stx.pipeline.names import labels_digest
from napari_stx.pipeline.naming import Naming
from napari_stx.pipeline.plan import ARCHIVED, EACH, Planned, compare
from napari_stx.pipeline.result_kinds import kind_of, validate
from napari_stx.pipeline.splitting import Splitting
from napari_stx.pipeline.store import STAGE_STEPS
from napari_stx.pipeline.summaries import summarise

_STAGES = "stages"


def execute(
    contents: Contents,
    step: Planned,
    region: Region | None,
    work: Work,
    by_hand: Naming | Splitting | None = None,
) -> None:
    """Run a step whose inputs are stored, and make its result current."""
    store, wanted, method = contents.store, step.wanted, step.method
    assert wanted is not None and method is not None
    # These also hang on what the project holds: its names, and its frame.
    for earlier in () if by_hand or step.stage == "register" else [*store.earlier(wanted)]:
        if not (changes := compare(earlier, wanted, method)):
            return store.commit(earlier)
        if changes == {"refinement"} and step.changes != changes:
            store.commit(earlier)
            step = replace(step, record=earlier, changes=changes)
    start = time.perf_counter()
    work = replace(work, checkpoints=store.checkpoints(wanted))
    with work.active():
        progress("Starting")
        refining = step.changes == {"refinement"} and step.stage in ("decode", "segment")
        region = region if "region" in wanted.inputs else None
        check_lengths(contents, step)
        made = _refine(contents, step) if refining else compute(contents, step, region, by_hand)
        stamp = wanted.stamp
        if step.stage == "analyse" and any(KINDS[name].of_sample for name in method.inputs):
            work.measured[_STAGES] = _stages(contents)
        if archived := work.measured.pop(ARCHIVED, None):
            made = _with_earlier_values(contents, step, made)
        if region:
            work.measured["region"] = list(region)
        if step.stage == "register":
            made = frame.pinned(store, made, contents.scale_um)
            stamp = digest(stamp, [tile.origin for tile in made.tiles])
        elif by_hand:
            stamp = digest(stamp, labels_digest(made.table.iloc[:, 0]))
        outputs = _outputs(step, made)
        _check_results(contents, step.name, outputs)
        if step.stage == "decode" and (covered := _coverage(contents, step, region, refining)):
            outputs["results"] = covered
        check_cancelled()
        with store.filling(wanted) as folder:
            for name, value in outputs.items():
                if save := KINDS[name].save:
                    save(folder, value, contents.unit)
            summary = summarise(step.stage, outputs, work.measured)
        wanted = replace(store.sealed(wanted), read=fingerprints.take(map(Path, wanted.files)))
    moved = [k for k in store.records["open"].outputs if step.stage in KINDS[k].moved_by]
    record = replace(
        wanted,
        inputs=wanted.inputs | ({ARCHIVED: "yes"} if archived else {}),
        outputs=dict.fromkeys([*outputs, *moved], stamp),
        measured=work.measured,
        warnings=work.warnings,
        checks=work.checks,
        accepted=sorted(work.accepted),
        summary=summary,
        seconds=round(time.perf_counter() - start, 2),
    )
    return store.commit(record, work.checkpoints_used)


def check_lengths(contents: Contents, step: Planned) -> None:
    """Refuse a length in micrometres if the project does not know how long that is."""
    if contents.unit == "um" or step.method is None or step.wanted is None:
        return
    for name, value in step.wanted.parameters.items():
        if name.endswith("_um") and value and value != step.method.defaults.get(name):
            stop(
                "lengths_in_pixels",
                f"{name} is {value} micrometres, but the pixel size is unknown: give it with `run "
                "--pixel-size`. Accepting this check takes such lengths as pixels.",
            )


def compute(
    contents: Contents,
    step: Planned,
    region: Region | None,
    by_hand: Naming | Splitting | None = None,
) -> Any:
    """What a step's method returns for the stored inputs within a region. Nothing is stored."""
    method, wanted = step.method, step.wanted
    assert method is not None and wanted is not None
    if hint := method.install_hint:
        raise InputError(hint)
    if EACH in step.sources:
        return by_sample.compute(contents, step)
    inputs = gather(contents, step, region)
    if absent := lacking(method, inputs):
        raise InputError(f"{method.name} needs {absent}: this project has none.")
    if by_hand:
        return by_hand.call(method, wanted.parameters | inputs)
    if in_parts := getattr(method.function, "in_parts", None):
        keywords = {k: v for k, v in wanted.parameters.items() if k not in inputs}
        result = in_parts(**inputs, **method.validate(keywords))
    else:
        result = method.function(**wanted.parameters | inputs)
    if step.stage == "assign" and step.sources.get("masks") == "open":
        from napari_stx.methods.assign.names import with_names

        imported = contents.get("open", "cells")
        return result if imported is None else with_names(result, imported)
    return result


def _with_earlier_values(contents: Contents, step: Planned, made: Any) -> Any:
    """Values per cell that were made without the images, completed by those made with them.

    Corrections must not cost what can no longer be measured. A cell keeps its earlier values if all
    that was measured now is as it was, and the stages are the same.
    """
    record, method, wanted = step.record, step.method, step.wanted
    assert method is not None and wanted is not None
    if not (record and isinstance(made, CellValues) and made.table.notna().any(axis=None)):
        return made
    alike = compare(record, wanted, method) <= {"inputs"} and not contents.store.damage(record)
    if not alike or record.measured.get(_STAGES) != current().measured[_STAGES]:
        return made
    new = made.table
    old = contents.get(step.name, "results")[step.name].table.reindex(new.index)
    same = (new.isna() | new.astype(object).eq(old.reindex(columns=new.columns))).all(axis=1)
    table = new.combine_first(old[same]).reindex(
        new.index, columns=old.columns.union(new.columns, False)
    )
    kept = counted(int(same.sum()), "unchanged cell")
    return replace(made, table=table, summary="").noting(
        f"{kept} keep what was measured in the images"
    )


def _stages(contents: Contents) -> str:
    """A digest of the stages' results in every sample, without the corrections."""
    stores = [one.store for one in contents.joined().values()] or [contents.store]
    return digest([[s.records[k].outputs for k in STAGE_STEPS if k in s.records] for s in stores])


def _coverage(contents: Contents, step: Planned, region: Region | None, refining: bool) -> Any:
    if refining:
        return contents.get(step.name, "results")
    images = contents.get(step.sources.get("images", "open"), "images", region)
    covered = coverage_map(images, contents.get("open", "codebook"))
    return covered and flatten(COVERAGE, covered)


def _refine(contents: Contents, step: Planned) -> Any:
    """A step of the other kind: it takes its own stored result, and not the method's inputs."""
    assert step.method and step.record and step.wanted
    current().measured.update(step.record.measured)
    current().warnings.extend(step.record.warnings)
    result = contents.lazily(step.name, _made_by(step.stage)[0])
    for name, parameter in step.method.parameters.items():
        if parameter.refines:
            result = result if hasattr(parameter.refines, "in_parts") else in_memory(result)
            result = parameter.refines(result, step.wanted.parameters[name])
    renewed = {check.name for check in current().checks}
    current().checks[:0] = [check for check in step.record.checks if check.name not in renewed]
    return result


def _check_results(contents: Contents, step: str, outputs: dict[str, Any]) -> None:
    """Refuse what could not be shown, and a name that would hide another step's result."""
    results = outputs.get("results", {})
    cells = contents.edited("cells") if results and "cells" not in outputs else outputs.get("cells")
    for name, result in results.items():
        validate(name, result, cells)
    related = [
        other
        for other in contents.coherent()
        if other.startswith(f"{step}_") or step.startswith(f"{other}_")
    ]
    for other in related:
        for name in results.keys() & (contents.get(other, "results") or {}).keys():
            raise InputError(f"{step} and {other} would both give {name}: choose another name.")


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
