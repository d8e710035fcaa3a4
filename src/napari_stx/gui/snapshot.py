"""All that the viewer shows of a project, loaded and indexed away from the GUI thread."""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import pandas as pd

from napari_stx.gui.layers.cell_shapes import CellShapes
from napari_stx.gui.layers.molecule_index import MoleculeIndex
from napari_stx.gui.layers.pictures import Picture, map_picture, pictures_of
from napari_stx.model.codebook import Codebook
from napari_stx.model.dataset import Dataset
from napari_stx.model.edits import Edit
from napari_stx.model.errors import InputError
from napari_stx.model.experiment import Experiment
from napari_stx.model.raster import Masks
from napari_stx.model.results import Map, Result
from napari_stx.model.tile_overviews import OVERVIEWS, TileOverviews
from napari_stx.pipeline.by_sample import of_sample
from napari_stx.pipeline.kinds import KINDS
from napari_stx.pipeline.project import Project
from napari_stx.pipeline.result_kinds import with_results
from napari_stx.report.missing import Coverage, worth_showing
from napari_stx.report.spread import Spread

if TYPE_CHECKING:
    from anndata import AnnData

_PARTS = [name for name, kind in KINDS.items() if kind.save]


@dataclass(frozen=True, eq=False)
class Snapshot:
    """Parts that have not changed are the very objects of the snapshot before."""

    stamps: Mapping[str, Any] = field(default_factory=dict)
    sample: str = ""
    """Which of a recipe's several samples this is; "" for all of the data."""
    spread: Spread | None = None
    """How samples are moved apart. The calls and `shapes` are then as drawn; the cells are not."""
    unit: str = "px"
    problem: str = ""
    """Why the raw data cannot be shown, if it cannot."""
    images: Experiment | None = None
    overviews: TileOverviews = field(default_factory=TileOverviews)
    codebook: Codebook | None = None
    layout: pd.DataFrame | None = None
    pictures: tuple[Picture, ...] = ()
    calls: pd.DataFrame | None = None
    index: MoleculeIndex | None = None
    masks: Masks | None = None
    cells: AnnData | None = None
    shapes: CellShapes | None = None
    results: Mapping[str, Result] = field(default_factory=dict)
    maps: tuple[Picture, ...] = ()
    coverage: tuple[Picture, ...] = ()
    """Where genes were not measured. Unlike the maps, it stays on show under coloured cells."""
    edits: tuple[Edit, ...] = ()
    unmatched: tuple[Edit, ...] = ()
    can_redo: bool = False

    def as_drawn(self, edit: Edit) -> Edit:
        if self.spread and edit.sample not in self.spread.names:  # a piece lies on its slide
            edit = replace(edit, sample=edit.sample.rpartition("/")[0] or edit.sample)
        return self.spread.drawn(edit) if self.spread else edit


def of_project(project: Project, before: Snapshot, sample: str = "") -> Snapshot:
    """The project's results, or one sample's with its part of the analyses of them all."""
    own = project.samples.get(sample, project)
    stamps: dict[str, Any] = {name: (own.folder, own.stamp(name)) for name in _PARTS}
    stamps["results"] = (own.folder, project.stamp("results"), project.stamp("cells"))
    stamps["results"] += (own.stamp("results"),)
    step = own.status("open")
    opened = step.record
    stamps["data"] = (own.folder, opened and opened.key, bool(step.files.missing))
    changed = {name for name, stamp in stamps.items() if before.stamps.get(name) != stamp}
    if not changed:
        return before
    parts: dict[str, Any] = {"stamps": stamps, "unit": own.unit, "sample": sample}
    if changed & {"images", "data"}:
        # The project has its own copy of a table of molecules, which is slow to parse again.
        offered = set(opened.outputs if opened else ())
        pictured = "molecules" not in offered or any(KINDS[name].moved_by for name in offered)
        overviews = TileOverviews(own.folder / OVERVIEWS)
        try:
            parts |= _raw(own.dataset if pictured else None, own.images, overviews)
        except InputError as error:
            parts |= _raw(None, None, overviews)
            parts["problem"] = "" if step.files.missing else str(error)
    calls, spread = own.calls, before.spread
    if changed & {"molecules", "cells"} and not parts.get("pictures", before.pictures):
        shifts = getattr(own.status("assign").record, "measured", {}).get("map_shift_um", {})
        if spread is None or shifts or "data" in changed:
            spread = Spread.of_tables(calls, own.cells if calls is None else None, shifts)
    elif "data" in changed:
        spread = None
    with ThreadPoolExecutor(1) as helper:
        # Molecules are indexed while the cells are read.
        moved = "molecules" in changed or spread is not before.spread
        indexed = helper.submit(_molecules, calls, spread) if moved else None
        masks = None if spread else own.masks
        parts |= {"masks": masks} if "masks" in changed or spread else {}
        if changed & {"cells", "results"}:
            cells, results = own.cells, own.results
            if own is not project and cells is not None:
                shared = of_sample(project.results, cells.obs_names, sample, project.samples)
                cells, results = with_results(cells, shared), results | shared
            parts |= _results(results) | {"cells": cells}
            if "cells" in changed or before.shapes is None:
                parts["shapes"] = _shapes(cells, own.outlines, masks, spread)
        parts |= indexed.result() if indexed else {}
    parts |= {"edits": own.edits, "unmatched": own.unmatched_edits}
    return replace(before, spread=spread, can_redo=bool(own.undone_edits), **parts)


def of_dataset(dataset: Dataset) -> Snapshot:
    """Data that has been opened, before anything is written."""
    made, raw = dataset.assignment, _raw(dataset, dataset.images, TileOverviews())
    calls = made.molecules if made and made.molecules is not None else dataset.molecules
    cells = made.cells if made else None
    spread = None if raw["pictures"] else Spread.of_tables(calls, cells)
    masks = None if spread else dataset.masks or (made.masks if made else None)
    return Snapshot(
        dict.fromkeys((*_PARTS, "data"), uuid.uuid4()),
        spread=spread,
        unit=dataset.images.unit if dataset.images else dataset.unit,
        masks=masks,
        cells=cells,
        shapes=_shapes(cells, made.outlines if made else None, masks, spread),
        **raw,
        **_molecules(calls, spread),
        **_results(made.extras if made else {}),
    )


def _raw(
    dataset: Dataset | None, images: Experiment | None, overviews: TileOverviews
) -> dict[str, Any]:
    return {
        "problem": "",
        "images": images,
        "overviews": overviews,
        "codebook": dataset.codebook if dataset else None,
        "layout": dataset.layout if dataset else None,
        "pictures": tuple(pictures_of(dataset, images, overviews)) if dataset else (),
    }


def _molecules(calls: pd.DataFrame | None, spread: Spread | None) -> dict[str, Any]:
    calls = spread.calls(calls) if spread and calls is not None else calls
    return {"calls": calls, "index": None if calls is None else MoleculeIndex(calls)}


def _shapes(
    cells: AnnData | None, outlines: pd.Series | None, masks: Masks | None, spread: Spread | None
) -> CellShapes | None:
    if cells is None:
        return None
    if spread and outlines is not None:
        outlines = spread.outlines(outlines, cells)
    places = spread.places(cells) if spread else cells.obsm["spatial"]
    return CellShapes(cells.obs["cell_id"], places, outlines, masks)


def _results(results: Mapping[str, Result]) -> dict[str, Any]:
    results = worth_showing(results)
    maps = {name: map_picture(name, one) for name, one in results.items() if isinstance(one, Map)}
    coverage = tuple(maps.pop(name) for name, one in results.items() if isinstance(one, Coverage))
    return {"results": results, "maps": tuple(maps.values()), "coverage": coverage}
