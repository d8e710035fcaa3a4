"""What the residual still holds: its local noise, and peaks of energy where molecules may be."""

from __future__ import annotations

from functools import partial

import cv2
import numpy as np

from napari_stx.model.lanes import (
    first_less,
    if_less,
    kernel,
    lane,
    load,
    load_some,
    maximum,
    splat,
    store,
    total,
)
from napari_stx.numerics import lane_math
from napari_stx.numerics.blur import normalised_convolution

from .state import LANES, ROOT_OF_NORMAL, PursuitState

_LEAST_NOISE = 0.01  # of the typical molecule's height
_BLOCK = 48
_WIDE = 2 * LANES
_smooth = partial(cv2.GaussianBlur, ksize=(5, 5), sigmaX=1.0)


def measure_noise(state: PursuitState, floor: np.ndarray) -> None:
    """Map each image's noise, which counts tissue texture, and spots until they are explained."""
    out = state.noise[:, :, : len(floor)]
    sums, count = np.empty((2, *out.shape), np.float32)
    _sum_roots(state.residual, state.step, sums, count)
    least = np.maximum(floor, _LEAST_NOISE).astype(np.float32)
    for start in range(0, sums.shape[2], 64):  # OpenCV limits the number of channels
        part = np.s_[..., start : start + 64]
        noise = (normalised_convolution(_smooth, sums[part], count[part]) / ROOT_OF_NORMAL) ** 2
        np.maximum(noise.reshape(out[part].shape), least[part], out=out[part])


def find_seeds(state: PursuitState, tried: np.ndarray) -> np.ndarray:
    """The (seeds, 3) peaks of the residual's energy.

    `tried` (z, y, x) keeps each voxel's energy at its last try. Those little changed are skipped.
    """
    images, planes, rows, columns = state.residual.shape
    energy = np.zeros((planes, rows + 2, columns + 2 + _WIDE), np.float32)
    scale = np.zeros((images, columns + state.step + _WIDE), np.float32)
    _energy(state.residual, state.noise, state.step, scale, energy)
    peaks = np.empty((len(state.word) * 4, 3), np.int32)
    least = 8 + 0.075 * images  # noise gives 0.075 an image
    peaks = peaks[: _new_peaks(energy, least, tried, peaks)]
    z, y, x = peaks.T
    # Brightest first, but block by block, because the pixels of one block stay in the cache.
    block = y // _BLOCK * columns + x // _BLOCK
    return peaks[np.argsort(block + 1.0 / tried[z, y, x].astype(float))]


@kernel
def _sum_roots(residual: np.ndarray, step: int, sums: np.ndarray, count: np.ndarray) -> None:
    """Sum the root of the residual's size, which bright spots hardly sway, over part of each cell.

    `sums` and `count` are (cell rows, cell columns, images).
    """
    images, planes, rows, columns = residual.shape
    zero, missing = splat(0, LANES), splat(np.nan, LANES)
    stride, span = min(max(planes, 3), 7) | 1, max(step - LANES + 1, 1)
    for image in range(images):
        for band in range(sums.shape[0]):
            for cell in range(sums.shape[1]):
                roots = seen = zero
                first = 0
                for z in range(planes):
                    y = band * step + first
                    while y < min((band + 1) * step, rows):
                        row = ((image * planes + z) * rows + y) * columns
                        for x in range(cell * step, min(cell * step + span, columns), LANES):
                            value = load_some(residual, row + x, columns - x, missing)
                            size = maximum(value, 0 - value)
                            roots += lane_math.sqrt(maximum(size, 0))
                            seen += if_less(zero - 1, size, zero + 1, zero)
                        y += stride
                    first += 2 if first + 2 < stride else 2 - stride
                sums[band, cell, image] = total(roots)
                count[band, cell, image] = total(seen)


@kernel
def _energy(
    residual: np.ndarray, noise: np.ndarray, step: int, scale: np.ndarray, out: np.ndarray
) -> None:
    """Sum the squared SNRs in excess of 1, in (z, y, x) `out`, which has a rim of zeros.

    `scale` is (images, x) scratch.
    """
    images, planes, rows, columns = residual.shape
    zero, pitch = splat(0, _WIDE), scale.shape[1]
    for band in range(noise.shape[0]):
        for cell in range(noise.shape[1]):
            for image in range(images):
                by = splat(np.float32(1) / noise[band, cell, image], LANES)
                for x in range(cell * step, (cell + 1) * step, LANES):
                    store(scale, image * pitch + x, LANES, by)
        for z in range(planes):
            for y in range(band * step, min((band + 1) * step, rows)):
                for x in range(0, columns, _WIDE):
                    energy = zero
                    for image in range(images):
                        at = ((image * planes + z) * rows + y) * columns + x
                        value = load_some(residual, at, columns - x, zero)
                        excess = maximum(value * load(scale, image * pitch + x, _WIDE) - 1, 0)
                        energy += excess * excess
                    store(out, (z * (rows + 2) + y + 1) * out.shape[2] + x + 1, _WIDE, energy)


@kernel
def _new_peaks(energy: np.ndarray, least: float, tried: np.ndarray, out: np.ndarray) -> int:
    """List in (peaks, 3) `out` the local maxima above `least` that differ from `tried`."""
    (planes, rows, columns), pitch, count = tried.shape, energy.shape[2], 0
    for z in range(planes):
        for y in range(rows):
            for x in range(0, columns, LANES):
                corner = (z * (rows + 2) + y) * pitch + x
                middle, around = load(energy, corner + pitch + 1, LANES), splat(least, LANES)
                if first_less(around, middle) == LANES:
                    continue
                for k in range(max(z - 1, 0) - z, min(z + 2, planes) - z):
                    for i in range(3):
                        for j in range(3):
                            at = corner + (k * (rows + 2) + i) * pitch + j
                            around = maximum(load(energy, at, LANES), around)
                peaks = if_less(middle, around, splat(0, LANES), middle)
                for j in range(first_less(splat(0, LANES), peaks), LANES):
                    peak = lane(peaks, j)
                    if peak and abs(peak - tried[z, y, x + j]) > 0.15 * peak and count < len(out):
                        out[count, 0], out[count, 1], out[count, 2] = z, y, x + j
                        tried[z, y, x + j] = peak
                        count += 1
    return count
