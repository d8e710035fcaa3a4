"""What the residual still holds: its noise, and peaks of light where molecules may be."""

from __future__ import annotations

import cv2
import numpy as np

from napari_stx.methods.decode.matching_pursuit.compiled import kernel
from napari_stx.methods.decode.matching_pursuit.state import PursuitState

ROOT_OF_NORMAL = 0.8222  # the mean of sqrt(abs(x)) for a standard normal x
_LEAST_NOISE = 0.01  # of the typical molecule's height
_BLOCK = 48
_AROUND = np.ones((3, 3), np.uint8)


def measure_noise(state: PursuitState, floor: np.ndarray) -> None:
    """Map each image's noise, which counts tissue texture, and spots until they are explained."""
    total, count = np.zeros((2, *state.noise.shape), np.float32)
    lines = np.zeros((2, state.noise.shape[1] * state.step), np.float32)
    _roughness(state.residual, state.step, lines[0], lines[1], total, count)
    for start in range(0, total.shape[2], 64):  # OpenCV limits the number of channels
        part = np.s_[:, :, start : start + 64]
        some, n = (cv2.GaussianBlur(sums[part], (5, 5), 1.0) for sums in (total, count))
        noise = (some / np.maximum(n, 1e-6) / ROOT_OF_NORMAL) ** 2
        state.noise[part] = noise.reshape(state.noise[part].shape)
    np.maximum(state.noise, np.maximum(floor, _LEAST_NOISE), out=state.noise)


def find_seeds(state: PursuitState, tried: np.ndarray) -> np.ndarray:
    """The (z, y, x) peaks of the light that is left.

    `tried` keeps each voxel's light at its last try, and those that hardly changed are skipped.
    """
    images, *size = state.residual.shape
    light = np.zeros(size, np.float32)
    scale = np.zeros((images, state.noise.shape[1] * state.step), np.float32)
    _light(state.residual, state.noise, state.step, scale, light)
    around = np.array([cv2.dilate(plane, _AROUND) for plane in light])
    peaks = (light >= around) & (light > 8 + 0.075 * images)  # noise gives 0.075 an image
    peaks[1:] &= light[1:] > around[:-1]
    peaks[:-1] &= light[:-1] >= around[1:]
    flat = np.flatnonzero(peaks)
    flat = flat[np.abs(light.flat[flat] - tried.flat[flat]) > 0.15 * light.flat[flat]]
    tried.flat[flat] = height = light.flat[flat]
    z, y, x = np.unravel_index(flat, size)
    # Brightest first, but block by block, because the pixels of one block stay in the cache.
    order = np.lexsort((-height, x // _BLOCK, y // _BLOCK))
    return np.stack([z, y, x], axis=1)[order].astype(float)


@kernel
def _roughness(
    residual: np.ndarray,
    step: int,
    roots: np.ndarray,
    seen: np.ndarray,
    total: np.ndarray,
    count: np.ndarray,
) -> None:
    """Sum the root of the residual's size in each cell, which bright spots hardly sway."""
    images, planes, rows, columns = residual.shape
    for image in range(images):
        for band in range(total.shape[0]):
            for x in range(columns):
                roots[x] = seen[x] = 0
            for z in range(planes):
                for y in range(band * step + z % 3, min((band + 1) * step, rows), 3):
                    row = residual[image, z, y]
                    for x in range(columns):
                        size = abs(row[x])
                        roots[x] += np.sqrt(size if size >= 0 else np.float32(0))
                        seen[x] += np.float32(size >= 0)
            for cell in range(total.shape[1]):
                some = n = np.float32(0)
                for x in range(np.uint64(cell * step), np.uint64((cell + 1) * step)):
                    some += roots[x]
                    n += seen[x]
                total[band, cell, image], count[band, cell, image] = some, n


@kernel
def _light(
    residual: np.ndarray, noise: np.ndarray, step: int, scale: np.ndarray, out: np.ndarray
) -> None:
    """The light above one deviation of the noise, squared, over all images."""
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
