"""A cell stain as evidence, whether it fills the cells or marks their membranes.

Three features describe a place for a cell: the stain there, how far it rises on the way from the
cell's centre, and how far it falls again after that. Their weights are learned from the molecules.
"""

from __future__ import annotations

import numpy as np

from napari_stx.methods.assign.learn.ground import BLOCK, Ground
from napari_stx.methods.assign.learn.pairs import Pairs, span
from napari_stx.methods.segment.filters import planes, shrink
from napari_stx.model.jit import kernel
from napari_stx.model.labels import window_at
from napari_stx.model.raster import Raster, load

_ACROSS = 12  # pixels of a block
_MOST_PLANES = 8
_WINDOW = 1024  # pixels that are read at once
_RANGE = (0.1, 0.97)  # quantiles of the stain that count as 0 and as 1
_SLACK = 0.05  # a rise or fall of less is texture


class Stain:
    """The stain over a patch's blocks: 0 to 1, and NaN where it was not imaged."""

    def __init__(self, ground: Ground, raster: Raster) -> None:
        self.ground = ground
        self.lowest, self.plane_step, kept = 0.0, np.inf, None
        if raster.data.ndim == 3 and ground.deep:
            ends = ground.frame.to_slide(np.quantile(ground.zyx, [0, 1], axis=0))[:, 0]
            z = np.linspace(ends[0], ends[1], min(len(raster.data), _MOST_PLANES))
            kept = np.rint((z - raster.floor_um) / raster.plane_um).astype(int)
            kept = kept.clip(0, len(raster.data) - 1)
            self.lowest = float(ground.zyx[:, 0].min())
            self.plane_step = float(np.ptp(ground.zyx[:, 0])) / max(len(kept) - 1, 1e-9)
        pixels = _read(ground, raster, kept)
        known = pixels[np.isfinite(pixels)]
        low, high = np.quantile(known, _RANGE) if len(known) else (0, 0)
        self.pixels = ((pixels - low) / (high - low or np.nan)).clip(0, 1).astype(np.float32)

    def describe(
        self, pairs: Pairs, centre: np.ndarray, radius: np.ndarray, features: np.ndarray
    ) -> None:
        """Fill in the (3, pairs) `features` that are NaN. Within `radius` nothing is a border."""
        near = (self.ground.zyx.T, pairs.bounds, pairs.point, centre.copy(), radius)
        _features(*near, self.pixels, self.ground.table, self.lowest, self.plane_step, features)


def _read(ground: Ground, raster: Raster, kept: np.ndarray | None) -> np.ndarray:
    """(blocks, planes, rows, columns): the `kept` planes, or else the mean of all."""
    within = (np.indices((_ACROSS, _ACROSS)).reshape(2, -1).T + 0.5) / _ACROSS
    yx = ((ground.places[:, None] + within) * BLOCK).reshape(-1, 2)
    yx = ground.frame.to_slide(np.column_stack([yx[:, 0], yx]))[:, 1:]
    at = np.rint((yx - raster.origin_um) / raster.pixel_um).astype(np.int64)
    shape = raster.data.shape[-2:]
    rows = np.flatnonzero(((at >= 0) & (at < shape)).all(1))
    window = np.ravel_multi_index((at[rows] // _WINDOW).T, shape)
    order = np.argsort(window, kind="stable")
    factor = max(1, round(BLOCK * ground.frame.unit[1] / _ACROSS / raster.pixel_um))
    out = np.full((len(at), 1 if kept is None else len(kept)), np.nan, np.float32)
    for part in np.split(rows[order], np.flatnonzero(np.diff(window[order])) + 1):
        if len(part):
            data = raster.data[..., *window_at(at[part[0]] // _WINDOW, shape, _WINDOW)]
            stack = planes(load(data))
            stack = stack.mean(0, np.float32, keepdims=True) if kept is None else stack[kept]
            small = shrink(stack.astype(np.float32, copy=False), factor)
            out[part] = small[:, *(at[part] % _WINDOW // factor).T].T
    return out.reshape(-1, _ACROSS, _ACROSS, out.shape[1]).transpose(0, 3, 1, 2).copy()


@kernel(error_model="numpy")
def _features(
    zyx: np.ndarray,
    bounds: np.ndarray,
    point: np.ndarray,
    centre: np.ndarray,  # (cells, 3)
    radius: np.ndarray,  # (cells,)
    pixels: np.ndarray,  # (blocks, planes, rows, columns)
    table: np.ndarray,
    lowest: float,  # the depth of the first plane
    plane_step: float,
    out: np.ndarray,
) -> None:
    per_unit, across = _ACROSS / BLOCK, np.uint32(_ACROSS)
    for c in range(len(centre)):
        for p in span(bounds[c, 0], bounds[c, 2]):
            if not np.isnan(out[0, p]):
                continue
            i = point[p]
            z, y, x = zyx[0, i] - centre[c, 0], zyx[1, i] - centre[c, 1], zyx[2, i] - centre[c, 2]
            length = np.sqrt(y * y + x * x + z * z * (pixels.shape[1] > 1)) + 1e-6
            # In planes and pixels: the place, and one step on the way there.
            level, top, left = (zyx[0, i] - lowest) / plane_step + 0.5, zyx[1, i], zyx[2, i]
            z, y, x = z / (length * per_unit * plane_step), y / length, x / length
            value, least, peak, rise, fall = np.nan, 1.0, 0.0, 0.0, 0.0
            for step in range(int(max(length - radius[c], 0) * per_unit), -1, -1):
                row = np.uint32(int(top * per_unit - step * y))
                column = np.uint32(int(left * per_unit - step * x))
                by, bx = row // across, column // across
                if by >= table.shape[0] or bx >= table.shape[1] or table[by, bx] < 0:
                    continue
                plane = min(max(int(level - step * z), 0), pixels.shape[1] - 1)
                value = pixels[table[by, bx], plane, row % across, column % across]
                if np.isnan(value):
                    continue
                least = min(least, value)
                if value - least > rise:
                    rise, peak = value - least, value
                fall = max(fall, min(rise, peak - value))
            out[0, p] = 0 if np.isnan(value) else np.sqrt(value) - 0.5
            out[1, p], out[2, p] = max(rise - _SLACK, 0), max(fall - _SLACK, 0)
