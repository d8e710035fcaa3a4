"""Fitting a slide of any size: its molecules are dealt to patches, and the patches stitched."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from napari_stx.methods.assign.learn.fitting import fit_patch
from napari_stx.methods.assign.learn.trials import FEWEST
from napari_stx.methods.assign.parts import each_part
from napari_stx.methods.assign.patches import Overlaps, Patch, cut_patches
from napari_stx.methods.assign.seeds import POINT_COLUMNS, Points, Seeds, disc_seeds, usable_points
from napari_stx.model.buckets import Buckets, RowValues
from napari_stx.model.labels import labels_under, lazy
from napari_stx.model.molecule_table import MoleculeTable
from napari_stx.model.raster import Raster
from napari_stx.model.tasks import Arrays
from napari_stx.model.work import record

_FARTHEST = 6  # nuclear radii
_MARGIN = 1.5  # of that
_PATCH_MOLECULES = 250_000
_PATCH_CELLS = 3000
_PATCH_ENTRIES = 10_000_000  # cells times genes


@dataclass(frozen=True, eq=False)
class Slide:
    """A table, and its nuclei."""

    molecules: MoleculeTable
    sample: pd.DataFrame
    """Some of them, drawn at random."""
    nuclei: Raster
    seeds: Seeds
    deep: bool
    """Whether the nuclei have depth, so that a molecule needs one too."""


def fit_slide(
    slide: Slide, max_reach: float | None, births: bool, stain: Raster | None
) -> tuple[MoleculeTable, Seeds]:
    """The molecules with their cells, and the seeds followed by the cells with no nucleus."""
    table, seeds = slide.molecules, slide.seeds
    radius = seeds.usual_radius if len(seeds) else 0.0
    reach = max_reach or _FARTHEST * radius
    most_cells = int(np.clip(_PATCH_ENTRIES // max(len(table.genes), 1), 500, _PATCH_CELLS))
    some = usable_points(slide.sample, deep=slide.deep)
    most_points = _PATCH_MOLECULES * len(slide.sample) // max(len(table), 1)
    patches = list(cut_patches(some.zyx, seeds.centre, _MARGIN * reach, most_points, most_cells))

    def job(key: int, points: Arrays) -> tuple[object, ...]:
        cells = patches[key].cells
        nucleus = pd.Index(cells).get_indexer(points["nucleus"]).astype(np.int32)
        zyx, settings = np.array([points[axis] for axis in "zyx"]).T, (bool(max_reach), births)
        own = Points(np.arange(len(zyx)), zyx, points["gene"], table.genes)
        return own, nucleus, seeds[cells], reach, *settings, _under(stain, points)

    found = _Stitcher(table, len(seeds))
    dealt, options = _deal(slide, patches, _MARGIN * reach), {"task_bytes": 1500 * _PATCH_MOLECULES}
    for key, points, result in dealt.map(fit_patch, job, "Learning cells", **options):
        found.add(patches[key], points, result)
    number, centre = found.join()
    ids = seeds.id.max(initial=0) + 1 + np.arange(len(centre))
    centre[:, 0] = centre[:, 0] if slide.deep else 0
    seeds += disc_seeds(centre, ids, radius / 4, deep=slide.deep)
    if radius and dealt.bytes:
        record(max_reach_um=reach, cells_without_nucleus=len(centre))
    values, id_of = found.values, np.append(np.append(seeds.id, 0)[number], 0).astype(np.int64)

    def columns(part: pd.DataFrame) -> Arrays:
        own = values.at(part)
        ids, probability = id_of[own["cell"]], own["probability"].clip(0, 1)
        crumb = (own["cell"] >= 0) & (ids == 0)
        return {"cell_id": ids, "cell_probability": np.where(crumb, 1 - probability, probability)}

    return table.map(columns, []), seeds


def _deal(slide: Slide, patches: list[Patch], margin: float) -> Buckets:
    """The points of each patch and of its margin, by row, with the seed under each."""
    under, index = labels_under(slide.nuclei, slide.molecules), pd.Index(slide.seeds.id)
    boxes = np.array([[*patch.low - margin, *patch.high + margin] for patch in patches])
    index.get_indexer([0])  # builds its table before threads share it

    def sorted_out(part: pd.DataFrame) -> Arrays:
        points = usable_points(part, deep=slide.deep)
        members = _members(points.zyx[:, 1].copy(), points.zyx[:, 2].copy(), boxes)
        rows = points.rows[np.concatenate(members)]
        return {
            "keys": np.repeat(np.arange(len(boxes)), list(map(len, members))),
            "row": part.index[0] + rows,
            "gene": part["gene"].cat.codes.to_numpy()[rows].astype(np.int32),
            "nucleus": index.get_indexer(under.at(part)["id"]).astype(np.int32)[rows],
            **{axis: part[axis].to_numpy()[rows] for axis in "zyx"},
        }

    dealt = Buckets()
    for columns in each_part(sorted_out, slide.molecules, POINT_COLUMNS, "Sorting molecules"):
        dealt.add(**columns)
    return dealt


def _members(y: np.ndarray, x: np.ndarray, boxes: np.ndarray) -> list[np.ndarray]:
    """The places in each box. Halves of the `boxes`, as they were cut, lie together."""
    members, waiting = [], [(boxes, np.arange(len(y)), y, x)]
    while waiting:
        some, rows, y, x = waiting.pop()
        (top, left), (bottom, right) = some[:, :2].min(0), some[:, 2:].max(0)
        inside = np.flatnonzero((y >= top) & (y < bottom) & (x >= left) & (x < right))
        if len(some) == 1 or not len(inside):
            members += [rows[inside]] * len(some)
        else:
            near = rows[inside], y[inside], x[inside]
            waiting += [(half, *near) for half in np.array_split(some, min(len(some), 4))[::-1]]
    return members


def _under(stain: Raster | None, points: Arrays) -> Raster | None:
    """The part of the stain that a patch needs, still unread."""
    if stain is None:
        return None
    y, x, step = points["y"], points["x"], stain.pixel_um
    box = [y.min(), x.min(), y.max() + step, x.max() + step]
    return replace(stain, data=lazy(stain)).cropped(box)


class _Stitcher:
    """Gathers the patches' results. Their new cells are numbered on, and later joined."""

    def __init__(self, table: MoleculeTable, priors: int) -> None:
        self.table, self.priors, self.count = table, priors, priors
        self.values = RowValues(table, cell=np.int32(-1), probability=np.float32(0))
        self._margins = RowValues(table, cell=np.int32(-1))
        self._sums = [np.zeros((0, 4))]

    def add(self, patch: Patch, points: Arrays, result: Arrays) -> None:
        cell, new = patch.on_slide(result["cell"], self.count)
        rows, zyx = points["row"], np.array([points[axis] for axis in "zyx"]).T
        owned, born = patch.holds(zyx), cell >= self.priors
        self.values.put(rows[owned], cell=cell[owned], probability=result["probability"][owned])
        self._margins.put(rows[born & ~owned], cell=cell[born & ~owned])
        own, places = cell[born & owned] - self.count, zyx[born & owned]
        self._sums.append(np.transpose([np.bincount(own, w, new) for w in (None, *places.T)]))
        self.count += new

    def join(self) -> tuple[np.ndarray, np.ndarray]:
        """Each cell's final number, or -1, and the centres of those with no nucleus."""
        overlaps, sums = Overlaps(self.count, self.priors), np.concatenate(self._sums)
        for part in self.table.parts([]):
            if len((margin := self._margins.given(part))["row"]):
                overlaps.add(margin["cell"], self.values.at(part)["cell"][margin["row"]])
        number = overlaps.join(np.r_[np.zeros(self.priors), sums[:, 0]], FEWEST)
        born = number[self.priors :] - self.priors
        totals = np.zeros((born.max(initial=-1) + 1, 4))
        np.add.at(totals, born[born >= 0], sums[born >= 0])
        return number, totals[:, 1:] / totals[:, :1]
