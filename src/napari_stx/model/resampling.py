"""Bicubic resampling of a stack under a smooth map, and linear interpolation between its planes.

An alignment is close to a shift, so long runs of pixels draw on raw pixels that lie side by side.
They are done `_WIDTH` at a time, each with weights of its own, which all the planes share.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from napari_stx.model.lanes import (
    first_less,
    floor,
    helper,
    if_less,
    kernel,
    lane,
    load,
    splat,
    store,
)

_WIDTH = 8
_SHARPNESS = -0.75  # Keys' parameter, as in OpenCV


def resample(
    raw: np.ndarray, nodes: np.ndarray, down: np.ndarray, across: np.ndarray, out: np.ndarray
) -> None:
    """Fill C-contiguous float32 (z, y, x) `out` from `raw`, with NaN where that does not reach.

    `nodes` is a (3, rows, columns) grid of how far in z, y and x a raw voxel lies from the one
    that it fills. `down` and `across` place the rows and columns of `out` on that grid.
    """
    if not np.isfinite(nodes).all():
        raise ValueError("A warp must be finite.")
    left = across.astype(int)
    lines = np.zeros((*nodes.shape[:2], len(across) + _WIDTH), np.float32)
    share = (across - left).astype(np.float32)
    values = np.empty((len(raw), _WIDTH), np.float32)
    raw = np.require(raw, np.float32, ("C", "A", "W"))
    _resample(raw, nodes.astype(np.float32, order="C"), down, left, share, lines, values, out)


@kernel
def _resample(
    raw: np.ndarray,
    nodes: np.ndarray,
    down: np.ndarray,
    left: np.ndarray,
    share: np.ndarray,
    lines: np.ndarray,
    values: np.ndarray,
    out: np.ndarray,
) -> None:
    """`lines` is scratch for the rows of `nodes` at each column, and `values` for (z, lane)."""
    planes, rows, columns = out.shape
    _, bands, pitch = lines.shape
    for axis in range(3):
        for band in range(bands):
            for x in range(pitch):
                column = min(x, columns - 1)
                start, end = nodes[axis, band, left[column]], nodes[axis, band, left[column] + 1]
                lines[axis, band, x] = start + share[column] * (end - start)
    for y in range(rows):
        band = int(down[y])
        part = np.float32(down[y] - band)
        # Steps of a fixed size let the processor start on one before the last has ended.
        for block in range(0, columns, _WIDTH):
            x = block
            while x < min(block + _WIDTH, columns):
                at = band * pitch + x
                dz, step_z, apart_z = _offsets(lines, at, pitch, part)
                dy, step_y, apart_y = _offsets(lines, at + bands * pitch, pitch, part)
                dx, step_x, apart_x = _offsets(lines, at + 2 * bands * pitch, pitch, part)
                run = first_less(splat(0, _WIDTH), apart_z + apart_y + apart_x)
                run = min(run, _sample(raw, y + step_y, x + step_x, dy, dx, values))
                for z in range(planes):
                    value = _refocus(values, z + step_z, dz)
                    store(out, (z * rows + y) * columns + x, columns - x, value)
                x += run


@helper
def _sample(raw: np.ndarray, y: int, x: int, dy: Any, dx: Any, values: np.ndarray) -> int:
    """Put in (z, lane) `values` the pixels at ``y + dy, x + lane + dx``, and say how many."""
    planes, height, width = raw.shape
    down, across = _cubic(dy), _cubic(dx)
    at = (y - 1) * width + x - 1
    if y >= 1 and 1 <= x < width - 2 and at + 3 * width + 3 + _WIDTH <= height * width:
        for z in range(planes):
            value = down[0] * _row(raw, at, across) + down[1] * _row(raw, at + width, across)
            value += down[2] * _row(raw, at + 2 * width, across)
            value += down[3] * _row(raw, at + 3 * width, across)
            store(values, z * _WIDTH, _WIDTH, value)
            at += height * width
        return width - 2 - x
    # At the rim, the outermost pixels repeat for half a pixel.
    seen = 0 <= y + (lane(dy, 0) >= 0.5) < height and 0 <= x + (lane(dx, 0) >= 0.5) < width
    a, b, c, d = _clip(x - 1, width), _clip(x, width), _clip(x + 1, width), _clip(x + 2, width)
    for z in range(planes):
        value = splat(0 if seen else np.nan, _WIDTH)
        for tap in range(4 * seen):
            row = raw[z, _clip(y - 1 + tap, height)]
            near = across[1] * row[b] + across[2] * row[c]
            value += down[tap] * (near + across[0] * row[a] + across[3] * row[d])
        store(values, z * _WIDTH, _WIDTH, value)
    return _WIDTH if y < -1 or y >= height or x >= width else max(-1 - x, 1)


@helper
def _clip(index: int, size: int) -> int:
    return min(max(index, 0), size - 1)


@helper
def _offsets(lines: np.ndarray, at: int, pitch: int, part: float) -> tuple[Any, int, Any]:
    """Fractions, the first lane's whole step, and which lanes have another, between two lines."""
    upper = load(lines, at, _WIDTH)
    offset = upper + part * (load(lines, at + pitch, _WIDTH) - upper)
    whole = floor(offset)
    apart = whole - lane(whole, 0)
    return offset - whole, int(lane(whole, 0)), apart * apart


@helper
def _cubic(t: Any) -> tuple[Any, Any, Any, Any]:
    """The weights of the pixels at -1, 0, 1 and 2, for positions from 0 to 1."""
    rest = 1 - t
    outer = _SHARPNESS * t * rest
    before, after = outer * rest, outer * t
    eased = t * t * (3 - 2 * t)
    return before, 1 - eased - after, eased - before, after


@helper
def _row(raw: np.ndarray, at: int, weights: tuple[Any, Any, Any, Any]) -> Any:
    value = weights[0] * load(raw, at, _WIDTH) + weights[1] * load(raw, at + 1, _WIDTH)
    return value + weights[2] * load(raw, at + 2, _WIDTH) + weights[3] * load(raw, at + 3, _WIDTH)


@helper
def _refocus(values: np.ndarray, below: int, dz: Any) -> Any:
    """Plane ``below + dz`` of (z, lane) `values`. It is NaN from half a plane beyond the ends."""
    last, zero = len(values) - 1, splat(0, _WIDTH)
    nearest = _clip(below, len(values))
    value = load(values, nearest * _WIDTH, _WIDTH)
    if 0 <= below < last:
        above = load(values, (below + 1) * _WIDTH, _WIDTH)
        return if_less(zero, dz, value + dz * (above - value), value)
    beyond = dz + (below - nearest)
    return if_less(splat(0.25, _WIDTH), beyond * beyond, splat(np.nan, _WIDTH), value)
