"""Molecules, cells, outlines and masks with a user's edits laid over them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import shapely

from napari_stx.methods.correct.counts import centres_of, in_sample, name_regions, recounted
from napari_stx.methods.correct.shapes import CellShapes, Relabel, area_of, inside
from napari_stx.model.edits import Edit
from napari_stx.model.raster import Array, Masks, Raster

if TYPE_CHECKING:
    from anndata import AnnData

BY_USER = "rejected by the user"
EXCLUDED = "in an excluded region"
RESHAPING = ("split", "paint", "erase")
"""The edits that need outlines to change, and molecules to count again."""


@dataclass(frozen=True, eq=False)
class Corrected:
    """The four views of the same cells, still in step, and the edits that found nothing."""

    molecules: pd.DataFrame | None
    cells: AnnData | None
    outlines: pd.Series | None
    masks: Masks | None
    unmatched: tuple[Edit, ...] = ()


def correct(base: Corrected, edits: Sequence[Edit]) -> Corrected:
    """Apply edits in order. The input is not altered."""
    cells, calls = base.cells, base.molecules
    shapes = _shapes(cells, base.outlines)
    can_reshape = base.outlines is not None and calls is not None and "cell_id" in calls
    rejected: dict[str, list[np.ndarray]] = {BY_USER: [], EXCLUDED: []}
    unmatched = []
    for edit in edits:
        if edit.kind == "reject":
            rejected[BY_USER].append(rows := _nearest_call(calls, edit))
            found = bool(len(rows))
        elif edit.kind in ("exclude", "name"):
            found = not area_of(edit).is_empty
        else:
            possible = cells is not None and (can_reshape or edit.kind not in RESHAPING)
            found = possible and shapes.edit(edit)
        if not found:
            unmatched.append(edit)
    for edit in (edit for edit in edits if edit.kind == "exclude"):
        if calls is not None:
            rejected[EXCLUDED].append(np.flatnonzero(_within(calls, edit)))
        if cells is not None:
            centres = centres_of(cells, shapes)
            shapes.delete(centres.index[_within(centres, edit)].tolist())

    molecules, touched = _correct_molecules(calls, rejected, shapes.relabels)
    if cells is not None:
        cells = recounted(cells, molecules, shapes, touched)
        name_regions(cells, [edit for edit in edits if edit.kind == "name"])
    masks = base.masks
    if masks and shapes.relabels:
        nuclei = masks.nuclei and _relabel(masks.nuclei, shapes.relabels, fill=not masks.cells)
        masks = Masks(nuclei, masks.cells and _relabel(masks.cells, shapes.relabels, fill=True))
    outlines = None if base.outlines is None else shapes.outlines(base.outlines)
    return Corrected(molecules, cells, outlines, masks, tuple(unmatched))


def _shapes(cells: AnnData | None, outlines: pd.Series | None) -> CellShapes:
    if cells is None:
        return CellShapes(pd.Series(dtype=object), {}, 0)
    ids = cells.obs["cell_id"].to_numpy()
    outlines = pd.Series(dtype=object) if outlines is None else outlines
    shapes = outlines.reindex(ids).to_numpy(object, copy=True)
    no_outline = pd.isna(shapes)
    shapes[no_outline] = shapely.points(np.asarray(cells.obsm["spatial"], float)[no_outline, :2])
    samples = cells.obs["sample"].astype(str).tolist() if "sample" in cells.obs else []
    last = max(ids.max(initial=0), max(outlines.index, default=0))
    by_id = dict(zip(ids.tolist(), samples, strict=False))
    return CellShapes(pd.Series(shapes, ids), by_id, int(last))


def _within(table: pd.DataFrame, edit: Edit) -> np.ndarray:
    return inside(area_of(edit), *_positions(table)) & in_sample(table, edit.sample)


def _positions(table: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    return table["y"].to_numpy(), table["x"].to_numpy()


def _nearest_call(molecules: pd.DataFrame | None, edit: Edit) -> np.ndarray:
    if molecules is None or not edit.points:
        return np.zeros(0, int)
    named = (molecules["gene"] == edit.name).to_numpy()
    rows = np.flatnonzero(named & in_sample(molecules, edit.sample))
    offsets = molecules.iloc[rows][["z", "y", "x"]].to_numpy() - (edit.z, *edit.points[0])
    # Depth is known less well than position.
    distance = np.linalg.norm(offsets * (1 / 3, 1, 1), axis=1)
    if not (distance <= edit.radius).any():  # the planes may have been given another step
        distance = np.linalg.norm(offsets[:, 1:], axis=1) * 10
    nearest = np.argsort(distance)[:1]
    return rows[nearest[distance[nearest] <= edit.radius]]


def _correct_molecules(
    molecules: pd.DataFrame | None, rejected: dict[str, list[np.ndarray]], relabels: list[Relabel]
) -> tuple[pd.DataFrame | None, set[int]]:
    """The corrected table, and the cells that gained or lost a molecule."""
    if molecules is None:
        return None, set()
    molecules = molecules.copy(deep=False)
    counted = (molecules["rejected"] == "").to_numpy(copy=True)
    reasons = molecules["rejected"].array.copy()
    for reason, rows in rejected.items():
        if rows:
            reasons = reasons.set_categories(reasons.categories.union([reason], sort=False))
            reasons[np.concatenate(rows)] = reason
    molecules["rejected"] = reasons
    if "cell_id" not in molecules:
        return molecules, set()
    before = molecules["cell_id"].to_numpy()
    after = before.copy()
    for relabel in relabels:
        relabel.apply(after, *_positions(molecules), in_sample(molecules, relabel.sample))
    after[np.asarray(reasons != "")] = 0
    moved = before != after
    molecules["cell_id"] = after
    if "cell_probability" in molecules:
        molecules["cell_probability"] = molecules["cell_probability"].mask(moved, 1.0)
    counted &= moved
    return molecules, {*before[counted].tolist(), *after[counted].tolist()} - {0}


def _relabel(raster: Raster, relabels: list[Relabel], *, fill: bool) -> Raster:
    import dask.array as da

    largest = max(relabel.target for relabel in relabels)

    def relabelled(data: Array, factor: int) -> Array:
        lazy = da.asarray(data).astype(np.promote_types(data.dtype, np.min_scalar_type(largest)))
        arguments = tuple(relabels), raster.origin_um, raster.pixel_um * factor, fill
        return lazy.map_blocks(_block, *arguments, dtype=lazy.dtype, meta=lazy._meta)

    coarser = tuple(relabelled(data, 2 ** (i + 1)) for i, data in enumerate(raster.coarser))
    corrected = replace(raster, data=relabelled(raster.data, 1), coarser=coarser)
    if raster.boxes is None:
        return corrected
    drawn = [one.area for one in relabels if fill and one.target and one.area is not None]
    bounds = shapely.bounds(np.array(drawn, object))[:, [1, 0, 3, 2]]
    pixels = (bounds[np.isfinite(bounds).all(1)] - np.tile(raster.origin_um, 2)) / raster.pixel_um
    return corrected.within(np.r_[raster.boxes, np.floor(pixels) + np.array([0, 0, 1, 1])])


def _block(
    block: np.ndarray,
    relabels: tuple[Relabel, ...],
    origin: tuple[float, float],
    pixel: float,
    fill: bool,
    block_info: Any = None,
) -> np.ndarray:
    spans = block_info[0]["array-location"][-2:]
    y, x = (start + pixel * np.arange(*span) for start, span in zip(origin, spans, strict=True))
    block = block.copy()
    for relabel in relabels:
        relabel.apply(block, y[:, None], x[None, :], fill or block > 0)
    return block
