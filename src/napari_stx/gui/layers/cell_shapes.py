"""Which cell lies at each pixel of a view, from outlines, masks or bare positions."""

from __future__ import annotations

from typing import Any

import cv2
import numpy as np
import pandas as pd
import shapely

from napari_stx.gui.layers.rendered import Patch
from napari_stx.model.experiment import Region
from napari_stx.model.jit import kernel
from napari_stx.model.raster import Masks, Raster, load
from napari_stx.numerics.neighbours import on_lattice, spacing

_MOST_SHAPES = 4000  # more than this in view are too small to tell from discs
_LEAST_RADIUS_PX = 2.5
_SPOT_WIDTH = 0.55  # of the spacing on a lattice, as Visium's spots are 55 um wide and 100 apart


class CellShapes:
    """The cells of one table. A cell is known by its row in that table."""

    def __init__(
        self, ids: pd.Series, places: Any, outlines: pd.Series | None, masks: Masks | None
    ) -> None:
        """`places` are (x, y) or (x, y, z), as in ``obsm["spatial"]``."""
        self.ids, places = pd.Index(ids.to_numpy()), np.asarray(places, float)
        self.z = places[:, 2] if places.shape[1] > 2 else None
        self.x, self.y = np.ascontiguousarray(places[:, :2].T)
        self._mask = (masks.cells or masks.nuclei) if masks else None
        self.outlines = None
        placed = places[np.isfinite(places).all(1), :2]
        self.radius = np.full(len(self.ids), spacing(placed) / 2 if len(placed) > 1 else 5.0)
        if outlines is None and self._mask is None and on_lattice(placed):
            self.radius *= _SPOT_WIDTH
        self._boxes = np.c_[self.y, self.x, self.y, self.x] + self.radius[:, None] * [-1, -1, 1, 1]
        if outlines is not None:
            shapes = outlines.reindex(self.ids).to_numpy(object)
            self.outlines = np.where(pd.isna(shapes), None, shapes)
            boxes = shapely.bounds(self.outlines)[:, [1, 0, 3, 2]]
            known = np.isfinite(boxes[:, 0])
            self._boxes[known] = boxes[known]
            self.radius[known] = np.sqrt(shapely.area(self.outlines[known]) / np.pi)
        self.has_outlines = outlines is not None
        self.is_deep = self._mask is not None and self._mask.data.ndim == 3
        self.typical_radius = float(np.median(self.radius)) if len(self.ids) else 1.0
        self.extent: Region = (0.0, 0.0, 1.0, 1.0)
        if len(self.ids):
            self.extent = (*np.nanmin(self._boxes[:, :2], 0), *np.nanmax(self._boxes[:, 2:], 0))
        # Compile now, away from the GUI thread.
        _discs(np.zeros(0, np.int64), self.y, self.x, self.radius, 0.0, 0.0, 1.0, 1, 1)

    def rows(self, patch: Patch, z: float | None = None) -> np.ndarray:
        """The row of the cell at each pixel, or -1. Masks with planes are cut at `z`."""
        by_mask = self.outlines is None or (self.is_deep and z is not None)
        margin = 4 * self.typical_radius / patch.step if by_mask else 0
        top, left, bottom, right = patch.grown(margin)
        above, before, below, after = self._boxes.T
        near = np.flatnonzero((above < bottom) & (below > top) & (before < right) & (after > left))
        if len(near) <= _MOST_SHAPES and self.typical_radius > patch.step:
            if not by_mask:
                return self._fill(near, patch)
            if self._mask:
                ids = sample_labels(self._mask, patch, z)
                return self.ids.get_indexer(ids.ravel()).reshape(ids.shape)
        top, left, step = map(float, patch[:3])
        radius = self.radius
        if self.outlines is None and self._mask is None:
            # Bare positions have no true size, and from afar specks would hide their colours.
            radius = radius * np.clip(_LEAST_RADIUS_PX * step / self.typical_radius, 1, 2)
        return _discs(near, self.y, self.x, radius, top, left, step, patch.rows, patch.columns)

    def at(self, y: float, x: float, z: float | None = None) -> int | None:
        """The row of the cell at a place."""
        step = self.typical_radius / 50
        row = int(self.rows(Patch(y - step / 2, x - step / 2, step, 1, 1), z)[0, 0])
        return None if row < 0 else row

    def nearest(self, y: float, x: float, among: np.ndarray | None = None) -> int:
        """The row of the cell whose centre is nearest, of all or of those that are marked."""
        distances = np.hypot(self.y - y, self.x - x)
        return int(np.nanargmin(distances if among is None else np.where(among, distances, np.nan)))

    def most_under(self, geometry: Any, z: float | None = None) -> int | None:
        """The row of the cell that shows under most of a line or an area in (x, y)."""
        left, top, right, bottom = geometry.bounds
        step = max(right - left, bottom - top, 1e-6) / 100
        y, x = step * (np.indices((102, 102)) - 0.5) + np.reshape((top, left), (2, 1, 1))
        rows = self.rows(Patch(top - step, left - step, step, 102, 102), z)
        rows = rows[shapely.intersects_xy(geometry.buffer(step), x, y) & (rows >= 0)]
        return int(np.bincount(rows).argmax()) if len(rows) else None

    def inner_points(self, rows: np.ndarray) -> tuple[tuple[float, float], ...]:
        """For each of these cells, the (y, x) by which an edit means it and no other."""
        places = np.c_[self.y[rows], self.x[rows]]
        if self.outlines is not None:
            inner = shapely.point_on_surface(self.outlines[rows])
            found, owners = shapely.get_coordinates(inner, return_index=True)
            places[owners] = found[:, ::-1]
        return tuple(map(tuple, places.tolist()))

    def _fill(self, near: np.ndarray, patch: Patch) -> np.ndarray:
        assert self.outlines is not None
        out = np.full((patch.rows, patch.columns), -1, np.int32)
        parts, owners = shapely.get_parts(self.outlines[near], return_index=True)
        rings, part_of = shapely.get_rings(parts, return_index=True)
        corners = (shapely.get_coordinates(rings) - (patch.left, patch.top)) / patch.step - 0.5
        corners = np.round(16 * corners).astype(np.int32)
        ends = np.cumsum(shapely.get_num_coordinates(rings)).tolist()
        by_row: dict[int, list[np.ndarray]] = {}
        for row, start, end in zip(near[owners[part_of]].tolist(), [0, *ends], ends, strict=False):
            by_row.setdefault(row, []).append(corners[start:end])
        for row, outline in by_row.items():
            cv2.fillPoly(out, outline, (row,), shift=4)
        return out


def sample_labels(raster: Raster, patch: Patch, z: float | None) -> np.ndarray:
    """The label at the centre of each pixel of a patch, from the coarsest level that will do."""
    level = int(np.clip(np.log2(patch.step / raster.pixel_um), 0, len(raster.coarser)))
    data = (raster.data, *raster.coarser)[level]
    if data.ndim == 3:
        middle = (len(data) - 1) / 2 if z is None else (z - raster.floor_um) / raster.plane_um
        data = data[int(np.clip(round(middle), 0, len(data) - 1))]
    picks, inside = [], []
    for start, count, origin, size in zip(
        patch[:2], patch[3:], raster.origin_um, data.shape, strict=True
    ):
        at = (start + (np.arange(count) + 0.5) * patch.step - origin) / (raster.pixel_um * 2**level)
        at = np.floor(at + 0.5).astype(int)
        picks.append(np.clip(at, 0, size - 1))
        inside.append(picks[-1] == at)
    y, x = picks
    window = load(data[y[0] : y[-1] + 1, x[0] : x[-1] + 1])
    return window[y - y[0]][:, x - x[0]] * (inside[0][:, None] & inside[1])


@kernel
def _discs(
    near: Any, y: Any, x: Any, radii: Any, top: float, left: float, step: float,
    rows: int, columns: int,
) -> Any:  # fmt: skip
    out = np.full((rows, columns), -1, np.int32)
    for i in near:
        down, across = (y[i] - top) / step - 0.5, (x[i] - left) / step - 0.5
        radius = max(radii[i] / step, 0.75)
        for r in range(max(0, int(down - radius)), min(rows, int(down + radius) + 2)):
            for c in range(max(0, int(across - radius)), min(columns, int(across + radius) + 2)):
                if (r - down) ** 2 + (c - across) ** 2 <= radius**2:
                    out[r, c] = i
    return out
