"""The data that a step's method is given, from the contents of one project."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from napari_stx.methods.registry import Method
from napari_stx.model.errors import InputError
from napari_stx.model.experiment import Region
from napari_stx.model.pieces import SPLIT
from napari_stx.model.work import not_measured, record
from napari_stx.pipeline import assignments, opening, places, sources, split_cells
from napari_stx.pipeline.contents import Contents
from napari_stx.pipeline.kinds import KINDS
from napari_stx.pipeline.plan import ARCHIVED, Planned


def gather(
    contents: Contents, step: Planned, region: Region | None, given: Mapping[str, Any] = {}
) -> dict[str, Any]:
    """Each of the method's inputs within a region, but for those that are `given`.

    A method that is `in_parts` gets its molecules as a table that is still on disk.
    """
    method = step.method
    assert method is not None
    raw = [name for name in method.inputs if _is_raw(contents, name, step)]
    optional = step.stage in ("assign", "analyse") and not any(method.inputs[name] for name in raw)
    if raw and not _has_raw_data(contents, method, optional):
        given = {**given, **dict.fromkeys(raw)}
    inputs = {
        name: given[name] if name in given else _input(contents, step, name, region)
        for name in method.inputs
    }
    cells, records = inputs.get("cells", given.get("cells")), contents.store.records
    if cells is None and "molecules" in inputs and "cells" not in given:
        splits = [name for name in step.results_used if records[name].method == SPLIT]
        cells = contents.cells(splits) if splits else None
    inputs = inputs if cells is None else split_cells.within_pieces(inputs, cells)
    return {k: v.copy(deep=False) if isinstance(v, pd.DataFrame) else v for k, v in inputs.items()}


def lacking(method: Method, inputs: Mapping[str, Any]) -> str:
    """The first input that the method needs and does not get, in words, or nothing."""
    absent = (name for name, required in method.inputs.items() if required and inputs[name] is None)
    return next(absent, "").replace("_", " ")


def _is_raw(contents: Contents, name: str, step: Planned) -> bool:
    """Whether an input that the project offers is read from the user's files."""
    parts, written = KINDS[name].made_of or (name,), contents.store.records["open"].written
    return any(part in step.sources and not KINDS[part].is_among(written) for part in parts)


def _has_raw_data(contents: Contents, method: Method, optional: bool) -> bool:
    """A result made from a part of the files would pass for one made from all of them."""
    found = sources.survey(contents.store.records["open"], {})
    remedy = "put it back, or use `napari-stx relink`"
    if found.missing and optional:
        message = f"No image was read, as {opening.absent(found)}: {remedy}, and run again."
        not_measured("raw_data", message)
        record(**{ARCHIVED: True})
    elif found.missing:
        raise InputError(
            f"{method.name} needs the raw data, but {opening.absent(found)}: {remedy}."
        )
    elif found.changed:
        raise InputError(
            f"{method.name} needs the raw data, but {found.changed[0]} has changed since it was "
            "opened: `napari-stx run` brings the project up to date."
        )
    return not found.missing


def _input(contents: Contents, step: Planned, name: str, region: Region | None) -> Any:
    assert step.wanted is not None
    kind = KINDS[name]
    if kind.read:
        path = step.wanted.parameters.get(name)
        return kind.read(Path(path)) if path else None
    if name == "nucleus_outlines":
        return contents.nucleus_outlines()
    if name == "assignments":
        return assignments.candidates(contents, gather)
    if name == "regions":
        return places.regions(contents)
    if name == "stains":
        return contents.stains(region) if _is_raw(contents, name, step) else None
    if name not in step.sources:
        return None
    lazily = step.method is not None and hasattr(step.method.function, "in_parts")
    if step.stage != "analyse" or not kind.corrected:
        return (contents.lazily if lazily else contents.get)(step.sources[name], name, region)
    if name == "molecules" and lazily:
        return contents.edited(name, lazily=True)
    if name == "masks":
        return contents.finest_masks()
    if name == "molecules" and (cells := contents.cells([])) is not None:
        from napari_stx.methods.analyse.missing import measured_molecules

        molecules = measured_molecules(contents.edited(name), cells)
        has_nuclei = step.method and "nucleus_outlines" in step.method.inputs
        return places.with_in_nucleus(molecules, contents) if has_nuclei else molecules
    if name == "molecules":
        molecules = contents.edited(name).copy(deep=False)
        molecules.attrs["unit"] = contents.unit
        return molecules
    return contents.cells(step.results_used) if name == "cells" else contents.edited(name)
