"""Reading a window for decoding: mended, and aligned once. NaN always means missing."""

from __future__ import annotations

from collections.abc import Sequence

import cv2
import numpy as np

from napari_stx.model.experiment import Image, Tile
from napari_stx.model.work import check_cancelled
from napari_stx.numerics.windows import Window

_AROUND = np.ones((3, 3), np.uint8)


def read_aligned(
    tile: Tile,
    images: Sequence[Image],
    window: Window,
    *,
    mend_hot_pixels: bool = True,
    restore: bool = True,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Float32 (image, z, y, x) pixels of `window`, in `out` if that is given.

    They are NaN where an image is absent, constant, padded with zeros or does not reach.
    With `restore`, saturated spots get their tops back.
    """
    from napari_stx.methods.decode.repair import repair  # numba is slow to import

    def prepare(raw: np.ndarray, _: Window) -> np.ndarray:
        return repair(raw, mend_hot_pixels, restore)

    out = np.empty(aligned_shape(tile, images, window), np.float32) if out is None else out
    for image, target in zip(images, out, strict=True):
        check_cancelled()
        if image not in tile.stacks:
            target[:] = np.nan
            continue
        depth = tile.stacks[image].shape[0]
        tile.read(image, window, prepare, target[:depth])
        target[depth:] = target[0] if depth == 1 else np.nan
    return out


def aligned_shape(tile: Tile, images: Sequence[Image], window: Window) -> tuple[int, ...]:
    """The shape of what `read_aligned` gives."""
    planes = max(stack.shape[0] for stack in tile.stacks.values())
    return len(images), planes, *(int(s.stop - s.start) for s in window)


def local_maxima(response: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The (peaks, 3) `wanted` voxels of a (z, y, x) array that no neighbour exceeds."""
    around = np.array([cv2.dilate(plane, _AROUND) for plane in response])
    top = wanted & (response >= around)
    top[1:] &= response[1:] > around[:-1]
    top[:-1] &= response[:-1] >= around[1:]
    return np.column_stack(np.unravel_index(np.flatnonzero(top), top.shape))


def values_at(stack: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """The voxels of a (z, y, x) stack nearest to rows that start with z, y, x."""
    at = np.clip(np.rint(positions[:, :3]).astype(int), 0, np.subtract(stack.shape, 1))
    return stack[tuple(at.T)]
