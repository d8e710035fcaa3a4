"""Outlines and masks for cells that are known by their molecules.

A cell is the convex hull of its nucleus and of the molecules that are likely its own, with a
margin, kept as its radius along each of the `RAYS`. Where hulls overlap, a place goes to the cell
that it lies deeper in. Such a shape is valid for any number of molecules.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import shapely
from dask.tokenize import tokenize

from napari_stx.methods.assign.parts import each_part
from napari_stx.methods.assign.seeds import ANGLES, RAYS, Points, Seeds
from napari_stx.model.cells import Assignment, count_cells
from napari_stx.model.labels import Window, boxes_of, lazy, lazy_labels, windows_touching
from napari_stx.model.molecule_table import MoleculeTable
from napari_stx.model.raster import Array, Masks, Raster, load
from napari_stx.model.tasks import chunk_side
from napari_stx.model.work import track

_BATCH = 2**14  # cells
_NEIGHBOURS = 6
_RAYS = RAYS.T.astype(np.float32, order="C")


def with_cells(
    molecules: pd.DataFrame, points: Points, ids: Array, cell: np.ndarray, **columns: Any
) -> pd.DataFrame:
    """The table with ``cell_id``, from each point's index into `ids` (-1 for none).

    `columns` have a value for each point. Other rows lack them, or have ``cell_probability`` 0.
    """
    given = {"cell_id": np.append(ids, 0).astype(np.int64)[cell], **columns}
    given["cell_probability"] = np.float32(given["cell_probability"])
    out, point = molecules.copy(deep=False), np.full(len(molecules), -1)
    point[points.rows] = np.arange(len(points))
    for name, values in given.items():
        fill = 0 if name in ("cell_id", "cell_probability") else None
        out[name] = pd.api.extensions.take(values, point, allow_fill=True, fill_value=fill)
    return out


def draw_cells(
    molecules: pd.DataFrame,
    points: Points,
    seeds: Seeds,
    cell: np.ndarray,
    probability: np.ndarray,
    masks: Masks | Raster,
    **columns: Any,
) -> Assignment:
    """`draw_hulls` for points whose `cell` indexes `seeds`. `columns` go to `with_cells`."""
    columns = {"cell_probability": probability.clip(0, 1), **columns}
    molecules = with_cells(molecules, points, seeds.id, cell, **columns)
    return replace(draw_hulls(MoleculeTable.of(molecules), seeds, masks), molecules=molecules)


def draw_hulls(molecules: MoleculeTable, seeds: Seeds, masks: Masks | Raster) -> Assignment:
    """The counts, outlines and masks of the `seeds`, whose ids the molecules have as ``cell_id``.

    The cells are painted around the objects of `masks`, or on an empty grid given in their place.
    """
    # Counted first, as the outlines of many cells leave the least room.
    cells = count_cells(molecules, cell_table(seeds))
    radii, depths = _shapes(molecules, seeds)
    painted = _lazy_mask(seeds, radii, depths, masks)
    shapes = np.empty(len(seeds), object)
    for rows in _batches(len(seeds)):
        corners = seeds.centre[rows, None, 1:] + radii[rows, :, None] * RAYS
        shapes[rows] = shapely.polygons(corners[..., ::-1])
    cells.obs.insert(0, "area", shapely.area(shapes))
    outlines = pd.Series(shapes, pd.Index(seeds.id, np.int64, name="cell_id"), object)
    nuclei = masks.nuclei if isinstance(masks, Masks) else None
    return Assignment(cells, molecules, Masks(nuclei, painted), outlines)


def painted_hulls(
    molecules: MoleculeTable, seeds: Seeds, masks: Masks, reach: np.ndarray, shaped: np.ndarray
) -> Raster:
    """Only the mask. Cells extend at least `reach` beyond their seeds, and the `shaped` farther."""
    return _lazy_mask(seeds, *_shapes(molecules, seeds, reach, shaped), masks)


def cell_table(seeds: Seeds) -> pd.DataFrame:
    """Each cell's position, which is its seed's."""
    index = pd.Index(seeds.id, np.int64, name="cell_id")
    table = pd.DataFrame(seeds.centre[:, ::-1], index, list("xyz"))
    return table.iloc[:, : 2 + bool(seeds.half_depth.any())]


def _batches(count: int) -> list[slice]:
    return [slice(start, start + _BATCH) for start in range(0, count, _BATCH)]


def _shapes(
    molecules: MoleculeTable, seeds: Seeds, spare: Array = 0.0, shaped: Array = True
) -> tuple[np.ndarray, np.ndarray]:
    """The radii (cells, rays) of each convex hull, and its range of z (cells, 2)."""
    reach, count = _extents(molecules, seeds)
    reach *= np.reshape(shaped, (-1, 1))
    # A hull of n points falls short of the shape that they came from by about 1 / sqrt(n).
    short, spare = 1 / np.sqrt(count + 8)[:, None], np.broadcast_to(spare, len(seeds))[:, None]
    radii = np.empty(seeds.support.shape, np.float32)
    for rows in _batches(len(seeds)):
        support = reach[rows, :-2] + reach[rows, :-2].mean(1, keepdims=True) * short[rows]
        radii[rows] = _radial(np.maximum(support, seeds.support[rows] + spare[rows]))
    if seeds.half_depth.any():
        half = np.maximum(reach[:, -2:] * (1 + short), seeds.half_depth[:, None]) + spare
        return radii, seeds.centre[:, :1] + half * (-1, 1)
    radii = _resolve_overlaps(seeds.centre[:, 1:].copy(), radii)
    for rows in _batches(len(seeds)):
        np.maximum(radii[rows], _radial(seeds.support[rows]), out=radii[rows])
    return radii, np.broadcast_to([-1e9, 1e9], (len(seeds), 2))


def _extents(molecules: MoleculeTable, seeds: Seeds) -> tuple[np.ndarray, np.ndarray]:
    """How far each cell's likely molecules lie along each ray, down and up; and their number."""
    from napari_stx.methods.assign.star_shapes import extend

    index, centre = pd.Index(seeds.id), np.array(seeds.centre, float, order="C")
    reach, count = np.zeros((len(seeds), len(RAYS) + 2), np.float32), np.zeros(len(seeds), int)
    axes = "zyx" if seeds.half_depth.any() else "yx"
    index.get_indexer([0])  # builds its table before threads share it

    def likely(part: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        cell = index.get_indexer(part["cell_id"])
        sure = (part["cell_probability"] > 0.5) & part[axes[0]].notna()
        rows = np.flatnonzero((cell >= 0) & sure.to_numpy())
        zyx = np.zeros((3, len(rows)))
        zyx[-len(axes) :] = [part[axis].to_numpy()[rows] for axis in axes]
        return zyx, cell[rows]

    columns = [*axes, "cell_id", "cell_probability"]
    for zyx, cell in each_part(likely, molecules, columns, "Drawing cells"):
        extend(zyx, cell, centre, _RAYS, reach)
        count += np.bincount(cell, minlength=len(seeds))
    return reach, count


def _radial(support: np.ndarray) -> np.ndarray:
    """The radius along each ray of the convex shape with these tangents."""
    radii = support.T.astype(np.float32, order="C")
    around = np.tile(radii, (3, 1))
    for offset in range(1, len(RAYS) // 4):
        sides = (around[len(RAYS) + side :][: len(RAYS)] for side in (offset, -offset))
        np.minimum(radii, np.minimum(*sides) / float(np.cos(ANGLES[offset])), out=radii)
    return radii.T


def _resolve_overlaps(centre: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """Draw each corner back to where it lies as deep in its own cell as in any other."""
    from scipy.spatial import KDTree

    from napari_stx.methods.assign.star_shapes import draw_back

    if len(centre) < 2:
        return radii
    ranks, tree = range(2, min(_NEIGHBOURS + 1, len(centre)) + 1), KDTree(centre)
    widest, out = radii.max(1), radii.copy()
    for rows in track(_batches(len(centre)), "Drawing cells"):
        distance, neighbour = tree.query(centre[rows], ranks)
        cells, rank = np.nonzero(distance < widest[rows, None] + widest[neighbour])
        draw_back(centre, radii, widest, _RAYS, cells + rows.start, neighbour[cells, rank], out)
    return out


def _lazy_mask(
    seeds: Seeds, radii: np.ndarray, depths: np.ndarray, masks: Masks | Raster
) -> Raster:
    keep, grid = (True, masks.widest) if isinstance(masks, Masks) else (False, masks)
    shape, step = grid.data.shape, grid.pixel_um
    side = chunk_side(16 * int(np.prod(shape[:-2])))
    ids = seeds.id.astype(np.uint32 if seeds.id.max(initial=0) < 2**32 else np.int64)
    yx, z = (seeds.centre[:, 1:] - grid.origin_um) / step, (depths - grid.floor_um) / grid.plane_um
    far = radii.max(1, keepdims=True, initial=0) / step
    hulls, boxes = _Hulls(ids, np.c_[yx, z], radii, step), np.nan_to_num(np.c_[yx - far, yx + far])
    tree = shapely.STRtree(shapely.box(*boxes.T))
    if keep:
        boxes = np.r_[boxes, [(0, 0, *shape[-2:])] if grid.boxes is None else grid.boxes]
    blocks, seen = {}, lazy(grid) if keep else None
    for y, x in windows_touching(boxes, shape, side):
        near = np.sort(tree.query(shapely.box(y.start, x.start, y.stop, x.stop)))
        blocks[y.start, x.start] = partial(hulls.paint, near, shape[:-2], (y, x), seen)
    token = tokenize(hulls.places, radii, ids, step, shape, side)
    data = lazy_labels(blocks, shape, side, token, ids.dtype)
    raster = Raster(data, step, grid.plane_um, grid.origin_um, floor_um=grid.floor_um)
    return raster.within(boxes_of(blocks, side))


@dataclass(frozen=True, eq=False)
class _Hulls:
    ids: np.ndarray
    places: np.ndarray
    """y, x, and the lowest and highest z, in pixels."""
    radii: np.ndarray
    pixel_um: float

    def paint(
        self, rows: np.ndarray, planes: tuple[int, ...], window: Window, nuclei: Array
    ) -> np.ndarray:
        """These cells in one window, under any labels in the `nuclei` of the whole slide."""
        from napari_stx.methods.assign.star_shapes import paint

        shape = (*(planes or [1]), *(side.stop - side.start for side in window))
        places = self.places[rows] - (window[0].start, window[1].start, 0, 0)
        radii = self.radii[rows] / np.float32(self.pixel_um)
        far = radii.max(1, keepdims=True, initial=0)
        ends = [np.c_[places[:, 2 + end], places[:, :2] + (2 * end - 1) * far] for end in (0, 1)]
        boxes = np.ceil(np.stack(ends, 1)).clip(0, shape).astype(np.int64, order="C")
        found = np.zeros(shape, np.int32)
        paint(np.ascontiguousarray(places), radii, boxes, np.full(shape, 1e30, np.float32), found)
        out = np.insert(self.ids[rows], 0, 0).take(found if planes else found[0])
        if nuclei is not None:
            labels = load(nuclei[..., *window])
            np.copyto(out, labels, "unsafe", labels > 0)
        return out
