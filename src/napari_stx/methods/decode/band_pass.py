"""The difference of Gaussians, and smoothing along z. NaN is missing, and stays so."""

from __future__ import annotations

from typing import Any

import numpy as np

from napari_stx.methods.decode.unmixing import unmix
from napari_stx.model.lanes import (
    helper,
    if_finite,
    if_less,
    kernel,
    load,
    load_some,
    ramp,
    splat,
    store,
    total,
)

_WIDTH = 32
_BLOCK = 4
_ROWS = 4  # blurred down the columns together, as they share most of the rows that they read


def band_pass(
    stack: np.ndarray, narrow: float, wide: float, sigma_z: float = 0, scale: float = 1
) -> None:
    """Replace float32 (image, z, y, x) pixels by a difference of Gaussians, smoothed along z."""
    if not stack.size:
        return
    _, planes, rows, columns = stack.shape
    weights = _gaussian(narrow), _gaussian(wide)
    reach = max(map(len, weights)) - 1
    margin = reach + -reach % 8  # so that rows start on a vector's boundary
    # An odd number of cache lines, or the pixels of a column would compete for one place in it.
    pitch = ((columns + 2 * margin + _WIDTH + 15) // 16 | 1) * 16
    padded, blurred = _aligned(rows + 2 * reach + _ROWS, pitch), _aligned(2 * _ROWS, pitch)
    down, across = _mirrored(rows, reach), _mirrored(columns, margin)
    steps = np.arange(planes)
    along_z = np.exp(-0.5 * ((steps[:, None] - steps) / max(sigma_z, 1e-3)) ** 2)
    along_z /= along_z.sum(1).max()
    absent = np.empty(planes, bool)
    for image in stack:
        volume = np.require(image, np.float32, ("C", "A", "W"))
        _filter(volume, *weights, float(scale), down, across, padded, blurred, absent)
        if planes > 1 and sigma_z:
            # A plane just beyond the focus range still has the light of the one beside it.
            for z in np.flatnonzero(absent):
                if beside := [k for k in (z - 1, z + 1) if 0 <= k < planes and not absent[k]]:
                    volume[z] = 0 * volume[beside[0]]
            unmix(volume, along_z)
        if volume is not image:
            image[:] = volume


def _gaussian(sigma: float) -> np.ndarray:
    """Weights from the centre outwards, as far as three sigmas."""
    half = np.exp(-0.5 * (np.arange(int(3 * sigma + 0.5) + 1) / sigma) ** 2)
    return (half / (2 * half.sum() - 1)).astype(np.float32)


def _mirrored(length: int, margin: int) -> np.ndarray:
    """The index of the pixel that stands at each place of an axis with margins."""
    at = np.arange(-margin, length + margin) % (2 * length)
    return np.minimum(at, 2 * length - 1 - at)


def _aligned(rows: int, pitch: int) -> np.ndarray:
    """Zeros that start on a cache line."""
    block = np.zeros(rows * pitch + 16, np.float32)
    return block[-block.ctypes.data % 64 // 4 :][: rows * pitch].reshape(rows, pitch)


@kernel
def _filter(
    volume: np.ndarray,
    narrow: np.ndarray,
    wide: np.ndarray,
    scale: float,
    down: np.ndarray,
    across: np.ndarray,
    padded: np.ndarray,
    blurred: np.ndarray,
    absent: np.ndarray,
) -> None:
    """Filter each plane of `volume` in place, and note which are wholly `absent`.

    `padded` is scratch for a plane with its margins, and `blurred` for rows of both Gaussians.
    """
    planes, rows, columns = volume.shape
    reach, margin, pitch = (len(down) - rows) // 2, (len(across) - columns) // 2, padded.shape[1]
    zero = splat(0, _WIDTH)
    for z in range(planes):
        plane = volume[z]
        absent[z] = _is_absent(plane)
        if absent[z]:
            continue
        _copy_filled(plane, reach, margin, padded)
        _mirror(padded, down, across, reach, margin)
        for top in range(0, rows, _ROWS):
            for x in range(0, len(across), _WIDTH):
                for row in range(_ROWS):
                    at, to = (top + row + reach) * pitch + x, row * pitch + x
                    store(blurred, to, _WIDTH, _blur(padded, at, pitch, narrow))
                    store(blurred, to + _ROWS * pitch, _WIDTH, _blur(padded, at, pitch, wide))
            for row in range(min(_ROWS, rows - top)):
                for x in range(0, columns, _WIDTH):
                    at, to = row * pitch + margin + x, (top + row) * columns + x
                    value = _blur(blurred, at, 1, narrow)
                    value -= _blur(blurred, at + _ROWS * pitch, 1, wide)
                    gaps = load_some(plane, to, plane.size - to, zero) * 0
                    store(plane, to, columns - x, value * scale + gaps)


@helper
def _blur(pixels: np.ndarray, at: int, step: int, weights: np.ndarray) -> Any:
    value = weights[0] * load(pixels, at, _WIDTH)
    for k in range(1, len(weights)):
        pair = load(pixels, at - k * step, _WIDTH) + load(pixels, at + k * step, _WIDTH)
        value += weights[np.uint64(k)] * pair
    return value


@helper
def _is_absent(plane: np.ndarray) -> bool:
    for y in range(plane.shape[0]):
        for x in range(plane.shape[1]):
            if not np.isnan(plane[y, x]):
                return False
    return True


@helper
def _copy_filled(plane: np.ndarray, reach: int, margin: int, padded: np.ndarray) -> None:
    """Missing pixels get the mean of those around their small block, so that no edge rings."""
    rows, columns = plane.shape
    pitch, step, zero = padded.shape[1], max(reach // 2, _BLOCK), splat(0, _WIDTH)
    for top in range(0, rows, step):
        bottom = min(top + step, rows)
        for left in range(0, columns, _WIDTH):
            gaps = zero
            for y in range(top, bottom):
                at = y * columns + left
                value = load_some(plane, at, plane.size - at, zero)
                store(padded, (y + reach) * pitch + margin + left, _WIDTH, value)
                gaps += value * 0
            for x in range(left, min(left + _WIDTH, columns) if total(gaps) else 0, _BLOCK):
                mean = np.nan
                for y in range(top, bottom):
                    at = (y + reach) * pitch + margin + x
                    block = load(padded, at, _BLOCK)
                    if total(block * 0):
                        if np.isnan(mean):
                            mean = _mean(plane, top, bottom, x, reach)
                        store(padded, at, _BLOCK, if_finite(block, block, splat(mean, _BLOCK)))


@helper
def _mirror(
    padded: np.ndarray, down: np.ndarray, across: np.ndarray, reach: int, margin: int
) -> None:
    """Fill the margins."""
    pitch, last = padded.shape[1], len(across) - 1
    for y in range(reach, len(down) - reach):
        for x in range(margin):
            padded[y, x] = padded[y, across[x] + margin]
            padded[y, last - x] = padded[y, across[last - x] + margin]
    for y in range(len(down)):
        for x in range(0, 0 if down[y] + reach == y else len(across), _WIDTH):
            value = load(padded, (down[y] + reach) * pitch + x, _WIDTH)
            store(padded, y * pitch + x, _WIDTH, value)


@helper
def _mean(plane: np.ndarray, top: int, bottom: int, left: int, reach: int) -> float:
    """The mean of the known pixels within `reach` of a block, or 0."""
    rows, columns = plane.shape
    right = min(left + _BLOCK + reach, columns)
    zero = light = count = splat(0, 8)
    for x in range(max(left - reach, 0), right, 8):
        wanted = if_less(ramp(8), splat(right - x, 8), zero + 1, zero)
        for y in range(max(top - reach, 0), min(bottom + reach, rows)):
            at = y * columns + x
            value = load_some(plane, at, plane.size - at, zero)
            light += if_finite(value, value * wanted, zero)
            count += if_finite(value, wanted, zero)
    return total(light) / max(total(count), 1)
