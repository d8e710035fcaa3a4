"""Mending what is fixed to the camera, before resampling: hot pixels, saturation and padding."""

from __future__ import annotations

import math

import numpy as np

from napari_stx.methods.decode.saturation import is_full_scale, restore_peaks
from napari_stx.model.lanes import (
    first_less,
    helper,
    kernel,
    lane,
    load,
    load_some,
    maximum,
    minimum,
    splat,
    total,
)

_WIDTH = 16
_STEEPEST = 5.0  # a spot of sigma 0.6 px rises 4 times the range of its neighbours above them


def repair(raw: np.ndarray, mend_hot_pixels: bool, restore: bool) -> np.ndarray:
    """A float32 copy of (z, y, x) pixels, with NaN for constant planes and for padding."""
    out, ranges = raw.astype(np.float32, order="C"), np.empty((len(raw), 4))
    _mend(out, bool(mend_hot_pixels), raw.dtype.kind != "f", ranges)
    for plane, (low, high, plateau, hot) in zip(out, ranges.tolist(), strict=True):
        if low == high and not hot:
            plane[:] = np.nan
            continue
        if restore and (plateau == high or is_full_scale(high)):
            restore_peaks(plane)
        if not low > 0:
            _unpad(plane)
            _unpad(plane.T)
        if math.isnan(low):
            plane[np.isinf(plane)] = np.nan
    return out


def hot_pixels(plane: np.ndarray) -> np.ndarray:
    """The flat indices of pixels that rise above their neighbours more steeply than light can."""
    mended = plane[None].astype(np.float32, order="C")
    _mend(mended, True, plane.dtype.kind != "f", np.empty((1, 4)))
    return np.flatnonzero(mended < plane.astype(np.float32))


def _unpad(plane: np.ndarray) -> None:
    """Mark as missing the rows of zeros at either end, if the picture starts abruptly there."""
    for rows in (plane, plane[::-1]):
        if (rows[0] > 0).any():
            continue
        first = int((rows > 0).any(1).argmax())
        if (rows[first] == 0).mean() < 0.5:
            rows[:first] = np.nan


@kernel
def _mend(volume: np.ndarray, mend_hot_pixels: bool, integers: bool, ranges: np.ndarray) -> None:
    """Mend (z, y, x) pixels in place, and fill a row of `ranges` for each plane.

    That has its least and greatest pixel, and the greatest that two in a column reach, all NaN if
    any pixel is not finite; and how many were hot.
    """
    planes, rows, columns = volume.shape
    size = rows * columns
    for z in range(planes if size else 0):
        plane = volume[z]
        ranges[z, 3] = _mend_plane(plane, integers) if mend_hot_pixels else 0
        low = high = first = splat(plane[0, 0], _WIDTH)
        plateau = none = splat(-np.inf, _WIDTH)
        gaps = splat(0, _WIDTH)
        for at in range(0, size, _WIDTH):
            value = load_some(plane, at, size - at, first)
            above = load(plane, at - columns, _WIDTH) if columns <= at <= size - _WIDTH else none
            low, high = minimum(low, value), maximum(high, value)
            plateau = maximum(plateau, minimum(value, above))
            gaps += value * 0
        least, most, pair = np.inf, -np.inf, -np.inf
        for index in range(_WIDTH):
            least, most = min(least, lane(low, index)), max(most, lane(high, index))
            pair = max(pair, lane(plateau, index))
        gap = total(gaps)
        ranges[z, 0], ranges[z, 1], ranges[z, 2] = least + gap, most + gap, pair + gap


@helper
def _mend_plane(plane: np.ndarray, integers: bool) -> int:
    """Give hot pixels the second least of their four neighbours, and count them."""
    rows, columns = plane.shape
    roughness, samples, count = 0.0, 0, 0
    for y in range(0, rows, 8):
        for x in range(0, columns, 8):
            top, bottom = _surroundings(plane, y, x)
            if top >= bottom:
                roughness, samples = roughness + top - bottom, samples + 1
    slack = 5 * roughness / max(samples, 1)
    if integers:  # or a slack just short of one count would take every lone photon for hot
        slack = np.rint(slack)
    for y in range(rows):
        x = 0
        while x < columns:
            if x and y and (y + 2) * columns + _WIDTH <= plane.size:
                x = _next_suspect(plane, y, x, slack)
            top, bottom = _surroundings(plane, y, x)
            if plane[y, x] > top + _STEEPEST * (top - bottom) + slack:
                a, b = plane[max(y - 1, 0), x], plane[min(y + 1, rows - 1), x]
                c, d = plane[y, max(x - 1, 0)], plane[y, min(x + 1, columns - 1)]
                plane[y, x] = min(max(min(a, b), min(c, d)), min(max(a, b), max(c, d)))
                count += 1
            x += 1
    return count


@helper
def _surroundings(plane: np.ndarray, y: int, x: int) -> tuple[float, float]:
    """What a pixel's neighbours reach along both axes, and the least of the nine.

    A spot is bright along both, and two hot pixels side by side only along one. Beside an unknown
    pixel a hot one cannot be told from the flank of a spot, and the first number is NaN.
    """
    rows, columns = plane.shape
    up, down = min(abs(y - 1), rows - 1), y + 1 if y + 1 < rows else max(y - 1, 0)
    left, right = min(abs(x - 1), columns - 1), x + 1 if x + 1 < columns else max(x - 1, 0)
    top = min(max(plane[up, x], plane[down, x]), max(plane[y, left], plane[y, right]))
    bottom, gap = top, np.float32(0)
    for row in (up, y, down):
        for column in (left, x, right):
            value = plane[np.uint64(row), np.uint64(column)]
            bottom, gap = min(bottom, value), gap + value
    return top + gap * 0, bottom


@helper
def _next_suspect(plane: np.ndarray, y: int, start: int, slack: float) -> int:
    """The first column from `start` that is hot by its four neighbours alone, or else the last."""
    columns = plane.shape[1]
    for x in range(start, columns - 1, _WIDTH):
        at = y * columns + x
        up, down = load(plane, at - columns, _WIDTH), load(plane, at + columns, _WIDTH)
        left, right = load(plane, at - 1, _WIDTH), load(plane, at + 1, _WIDTH)
        top = minimum(maximum(up, down), maximum(left, right))
        bottom = minimum(minimum(up, down), minimum(left, right))
        first = first_less(top + _STEEPEST * (top - bottom) + slack, load(plane, at, _WIDTH))
        if first < _WIDTH:
            return min(x + first, columns - 1)
    return columns - 1
