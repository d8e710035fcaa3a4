"""Exporting what is current in a project, and saying what is not."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial
from pathlib import Path

import pandas as pd

from napari_stx.io.export import Plan, Writer, write_csv
from napari_stx.model.molecules import passing
from napari_stx.model.results import Map
from napari_stx.pipeline import qc
from napari_stx.pipeline.contents import Contents
from napari_stx.pipeline.kinds import KINDS
from napari_stx.pipeline.recipe import Recipe


def outdated(contents: Contents, recipe: Recipe) -> list[str]:
    """The stored steps that do not have the latest corrections."""
    records, opened = contents.coherent(), contents.status(recipe, "open")
    if opened.record and opened.record.is_study and "inputs" in opened.changes:
        return list(records)
    edits = contents.store.history.digest
    stale = (name for name, record in records.items() if record.inputs.get("edits", "") != edits)
    return [name for name in stale if name in recipe.analyses]


def plan_export(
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
