"""Exporting what is current in a project, and saying what is not."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial
from pathlib import Path

import pandas as pd

from napari_stx.io import export as files
from napari_stx.io.export import Plan, Writer, write_csv
from napari_stx.model.errors import InputError
from napari_stx.model.molecules import passing
from napari_stx.model.results import Map
from napari_stx.model.work import warn
from napari_stx.pipeline import qc, study
from napari_stx.pipeline.contents import Contents
from napari_stx.pipeline.kinds import KINDS
from napari_stx.pipeline.recipe import Recipe
from napari_stx.pipeline.store import RECIPE, SAMPLES, Store, plain_disk_errors


def outdated(contents: Contents, recipe: Recipe) -> list[str]:
    """The stored steps that do not have the latest corrections."""
    records, opened = contents.coherent(), contents.status(recipe, "open")
    if opened.record and opened.record.is_study and "inputs" in opened.changes:
        return list(records)
    edits = contents.store.history.digest
    stale = (name for name, record in records.items() if record.inputs.get("edits", "") != edits)
    return [name for name in stale if name in recipe.analyses]


def export(
    contents: Contents, recipe: Recipe, folder: Path, stale: Collection[str], spatialdata: bool
) -> list[Path]:
    """Write a project's files, but for its `stale` steps, and each sample's into a folder."""
    plans = [_plan(contents, recipe, folder, stale, spatialdata)]
    for name, member in study.members(contents.store, recipe).items():
        own = Contents(Store(member.folder))
        place = folder / study.free_name(name, [plan.folder.name for plan in plans[1:]])
        plans.append(_plan(own, member.recipe, place, outdated(own, member.recipe), spatialdata))
    for place in {plan.folder for plan in plans} & {*recipe.data}:
        raise InputError(f"{place} is the raw data, which is never written to: choose another.")
    if not plans[0].writers:
        raise InputError("The project has no results to export yet: run it first.")
    if stale:
        what = "The joined samples" if "open" in stale else ", ".join(stale)
        warn(f"{what} could not be made again with the latest corrections, and are left out.")
    read = contents.files_read(recipe)
    for sample in contents.store.folder.glob(f"{SAMPLES}/[!.]*/{RECIPE}"):  # dropped ones too
        read |= Contents(Store(sample.parent)).files_read(Recipe.load(sample))
    with plain_disk_errors(folder):
        return files.export([plan for plan in plans if plan.writers], read)


def _plan(
    contents: Contents, recipe: Recipe, folder: Path, without: Collection[str], spatialdata: bool
) -> Plan:
    """The files of one project, with its QC summary, but `without` these steps."""
    analyses = [name for name in recipe.analyses if name not in without]
    parts = {name: contents.edited(name) for name, kind in KINDS.items() if kind.corrected}
    parts["cells"], results = contents.cells(analyses), contents.results(analyses)
    if parts["molecules"] is not None:
        parts["molecules"] = passing(parts["molecules"])
    writers: dict[str, Writer] = {}
    for name, part in () if "open" in without else (parts | {"results": results}).items():
        if part is not None and (files_of := KINDS[name].export):
            writers |= files_of(part, contents.unit)
    if spatialdata and writers:
        from napari_stx.io.spatialdata import write_spatialdata

        writers["spatialdata.zarr"] = partial(write_spatialdata, **parts, unit=contents.unit)
    findings = qc.summary(contents, recipe)
    why = "It is older than the corrections, and could not be made again."
    omitted = pd.DataFrame(
        [("", name, "", "not exported", why) for name in without], columns=qc.COLUMNS
    )
    findings = pd.concat([findings, omitted], ignore_index=True) if without else findings
    if writers or without:
        writers.setdefault("qc.csv", partial(write_csv, findings))
    maps = {name: one for name, one in results.items() if isinstance(one, Map) and one.classes}
    notes = {"unit": contents.unit, "classes": {name: one.classes for name, one in maps.items()}}
    return Plan(folder, writers, notes | {"qc": findings.to_dict("records")})
