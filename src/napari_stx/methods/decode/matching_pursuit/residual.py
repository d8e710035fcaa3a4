"""What the residual still holds: its local noise, and peaks of energy where molecules may be."""

from __future__ import annotations

from functools import partial

import cv2
import numpy as np

from napari_stx.methods.decode.pixels import local_maxima
from napari_stx.numerics.blur import normalised_convolution

from .compiled import kernel
from .state import PursuitState

ROOT_OF_NORMAL = 0.8222  # the mean of sqrt(abs(x)) for a standard normal x
_LEAST_NOISE = 0.01  # of the typical molecule's height
_BLOCK = 48
_smooth = partial(cv2.GaussianBlur, ksize=(5, 5), sigmaX=1.0)


def measure_noise(state: PursuitState, floor: np.ndarray) -> None:
    """Map each image's noise, which counts tissue texture, and spots until they are explained."""
    total, count = np.zeros((2, *state.noise.shape), np.float32)
    lines = np.zeros((2, state.noise.shape[1] * state.step), np.float32)
    _sum_roots(state, lines, total, count)
    for start in range(0, total.shape[2], 64):  # OpenCV limits the number of channels
        part = np.s_[:, :, start : start + 64]
        noise = (normalised_convolution(_smooth, total[part], count[part]) / ROOT_OF_NORMAL) ** 2
        state.noise[part] = noise.reshape(state.noise[part].shape)
    np.maximum(state.noise, np.maximum(floor, _LEAST_NOISE), out=state.noise)


def find_seeds(state: PursuitState, tried: np.ndarray) -> np.ndarray:
    """The (seeds, 3) peaks of the residual's energy.

    `tried` (z, y, x) keeps each voxel's energy at its last try. Those little changed are skipped.
    """
    images, *size = state.residual.shape
    energy = np.zeros(size, np.float32)
    scale = np.zeros((images, state.noise.shape[1] * state.step), np.float32)
    _energy(state, scale, energy)
    peaks = local_maxima(energy, energy > 8 + 0.075 * images)  # noise gives 0.075 an image
    peaks = peaks[np.abs(energy[*peaks.T] - tried[*peaks.T]) > 0.15 * energy[*peaks.T]]
    z, y, x = peaks.T
    tried[z, y, x] = height = energy[z, y, x]
    # Brightest first, but block by block, because the pixels of one block stay in the cache.
    return peaks[np.lexsort((-height, x // _BLOCK, y // _BLOCK))].astype(float)


@kernel
def _sum_roots(state: PursuitState, lines: np.ndarray, sums: np.ndarray, count: np.ndarray) -> None:
    """Sum the root of the residual's size in each cell, which bright spots hardly sway.

    `sums` and `count` are (cell rows, cell columns, images), and `lines` is (2, x) scratch.
    """
    residual, step, roots, seen = state.residual, state.step, lines[0], lines[1]
    images, planes, rows, columns = residual.shape
    for image in range(images):
        for band in range(sums.shape[0]):
            for x in range(columns):
                roots[x] = seen[x] = 0
            for z in range(planes):
                for y in range(band * step + z % 3, min((band + 1) * step, rows), 3):
                    row = residual[image, z, y]
                    for x in range(columns):
                        size = abs(row[x])
                        roots[x] += np.sqrt(size if size >= 0 else np.float32(0))
                        seen[x] += np.float32(size >= 0)
            for cell in range(sums.shape[1]):
                some = n = np.float32(0)
                for x in range(np.uint64(cell * step), np.uint64((cell + 1) * step)):
                    some += roots[x]
                    n += seen[x]
                sums[band, cell, image], count[band, cell, image] = some, n


@kernel
def _energy(state: PursuitState, scale: np.ndarray, out: np.ndarray) -> None:
    """Sum in (z, y, x) `out` the squared SNRs in excess of 1. `scale` is (images, x) scratch."""
    residual, noise, step = state.residual, state.noise, state.step
    images, planes, rows, columns = residual.shape
    for band in range(noise.shape[0]):
        for image in range(images):
            by = scale[image]
            for cell in range(noise.shape[1]):
                for x in range(np.uint64(cell * step), np.uint64((cell + 1) * step)):
                    by[x] = np.float32(1) / noise[band, cell, image]
            for z in range(planes):
                for y in range(band * step, min((band + 1) * step, rows)):
                    row, target = residual[image, z, y], out[z, y]
                    for x in range(columns):
                        value = row[x] * by[x] - np.float32(1)
                        target[x] += value * value if value > 0 else np.float32(0)
