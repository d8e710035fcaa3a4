"""Molecules, cells, outlines and masks with a user's edits laid over them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import shapely

from napari_stx.methods.correct.counts import centres_of, in_sample, name_regions, recounted
from napari_stx.methods.correct.masks import relabelled
from napari_stx.methods.correct.molecules import Verdicts, among, with_reason
from napari_stx.methods.correct.nuclei import edit_nuclei
from napari_stx.methods.correct.shapes import CellShapes, Relabel, area_of, inside
from napari_stx.model.edits import Edit
from napari_stx.model.labels import labels_at, measure_labels
from napari_stx.model.molecule_table import MoleculeTable
from napari_stx.model.raster import Masks

if TYPE_CHECKING:
    from anndata import AnnData

BY_USER = "rejected by the user"
EXCLUDED = "in an excluded region"
RESHAPING = ("split", "paint", "erase")
"""The edits that need outlines to change, and molecules to count again."""
_READ = ("y", "x", "sample", "rejected", "cell_id", "cell_probability")


@dataclass(frozen=True, eq=False)
class Corrected:
    """The four views of the same cells, still in step, and the edits that found nothing."""

    molecules: MoleculeTable | None
    cells: AnnData | None
    outlines: pd.Series | None
    masks: Masks | None
    unmatched: tuple[Edit, ...] = ()


def correct(base: Corrected, edits: Sequence[Edit]) -> Corrected:
    """Apply edits in order. The input is not altered, and its calls keep their rows."""
    cells, masks = base.cells, base.masks
    shapes = _shapes(base, edits)
    assigned = base.molecules is not None and "cell_id" in base.molecules
    can_reshape = base.outlines is not None and assigned
    verdicts = Verdicts(base.molecules, edits)
    unmatched = []
    for edit in edits:
        if edit.kind in ("add", "reject"):
            found = verdicts.edit(edit)
        elif edit.kind in ("exclude", "name"):
            found = not area_of(edit).is_empty
        elif edit.part == "nucleus":
            possible = cells is None or can_reshape or edit.kind not in ("split", "paint")
            found = bool(masks and possible and edit_nuclei(masks, shapes, edit, base.molecules))
        else:
            possible = cells is not None and (can_reshape or edit.kind not in RESHAPING)
            found = possible and shapes.edit(edit)
        if not found:
            unmatched.append(edit)
    calls, gaining = verdicts.with_added(lambda added: _cells_under(added, base))
    excluded = [edit for edit in edits if edit.kind == "exclude"]
    for edit in excluded if cells is not None else ():
        centres = centres_of(cells, shapes)
        shapes.delete(centres.index[_within(centres, edit)].tolist())

    of_cells = [one for one in shapes.relabels if one.only != "nuclei"]
    molecules, touched = None, set()
    if calls is not None:
        given = [name for name in _READ if name in calls]
        corrected = partial(_corrected_columns, verdicts.rejected, excluded, of_cells)
        molecules = calls.map(corrected, given)
        for part in calls.parts(given) if assigned else ():
            touched |= _touched(part, corrected(part)["cell_id"], gaining)
    if cells is not None:
        cells = recounted(cells, molecules, shapes, touched)
        name_regions(cells, [edit for edit in edits if edit.kind == "name"])
    masks = masks and relabelled(masks, shapes.relabels)
    outlines = None if base.outlines is None else shapes.outlines(base.outlines)
    return Corrected(molecules, cells, outlines, masks, tuple(unmatched))


def _cells_under(molecules: pd.DataFrame, base: Corrected) -> np.ndarray:
    """The cell whose mask each molecule lies in, or else whose outline, before any edit."""
    ids = np.zeros(len(molecules), np.int64)
    if base.masks and base.masks.cells:
        ids = labels_at(base.masks.cells, molecules)
    if base.outlines is not None and not ids.all():
        points = shapely.points(molecules[["x", "y"]].to_numpy())
        which, rows = shapely.STRtree(base.outlines.to_numpy(object)).query(points, "intersects")
        free = ids[which] == 0
        ids[which[free]] = base.outlines.index.to_numpy()[rows[free]]
    return ids


def _shapes(base: Corrected, edits: Sequence[Edit]) -> CellShapes:
    cells, outlines = base.cells, base.outlines
    if cells is None:
        masks = base.masks if any(edit.part == "nucleus" for edit in edits) else None
        ids = measure_labels(masks.widest).index if masks else ()
        return CellShapes(pd.Series(dtype=object), {}, int(max(ids, default=0)))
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


def _corrected_columns(
    rejected: list[int], excluded: list[Edit], relabels: list[Relabel], part: pd.DataFrame
) -> dict[str, Any]:
    """The reasons and the cells of a part's molecules, given the rows that the user `rejected`."""
    reasons = part["rejected"].array
    if rejected:
        reasons = with_reason(reasons, BY_USER, among(part, rejected))
    for edit in excluded:
        reasons = with_reason(reasons, EXCLUDED, _within(part, edit))
    if "cell_id" not in part:
        return {"rejected": reasons}
    ids = part["cell_id"].to_numpy(copy=True)
    for relabel in relabels:
        relabel.apply(ids, *_positions(part), in_sample(part, relabel.sample))
    ids[np.asarray(reasons != "")] = 0
    columns = {"rejected": reasons, "cell_id": ids}
    if "cell_probability" in part:
        columns["cell_probability"] = part["cell_probability"].mask(part["cell_id"] != ids, 1.0)
    return columns


def _touched(part: pd.DataFrame, after: np.ndarray, gaining: np.ndarray) -> set[int]:
    """The cells that gain or lose one of a part's molecules, if these become its cells."""
    before = part["cell_id"].to_numpy()
    moved = (before != after) & (part["rejected"] == "").to_numpy()
    return set(np.unique(np.r_[before[moved], after[moved | among(part, gaining)]]).tolist()) - {0}
