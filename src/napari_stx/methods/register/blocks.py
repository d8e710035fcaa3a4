"""Filters for stacks of small maps, (..., rows, columns), whose cells are blocks of a tile."""

from __future__ import annotations

from functools import lru_cache

import cv2
import numpy as np


def convolved(
    maps: np.ndarray, weights: tuple[float, ...], axes: tuple[int, ...] = (-2, -1)
) -> np.ndarray:
    """Convolve along each axis with a symmetric kernel, given from its centre. Zeros pad it."""
    for axis in axes:
        shape, count = maps.shape, maps.shape[axis]
        matrix, after = _toeplitz(count, weights), int(np.prod(shape[axis:][1:]))
        flat = maps.reshape(-1, count) if after == 1 else maps.reshape(-1, count, after)
        maps = (flat @ matrix if after == 1 else matrix @ flat).reshape(shape)
    return maps


def window_sums(maps: np.ndarray, side: int) -> np.ndarray:
    """Sums over squares of an odd number of blocks."""
    return convolved(maps, (1.0,) * (side // 2 + 1))


def widened(marked: np.ndarray, cells: int, within: np.ndarray | None = None) -> np.ndarray:
    """Boolean (maps, rows, columns) with a margin, which grows only through cells `within`."""
    if within is None:
        return window_sums(marked.astype(np.float32), 2 * cells + 1) > 0
    for _ in range(cells):
        before, marked = marked, marked | (widened(marked, 1) & within)
        if np.array_equal(before, marked):
            break
    return marked


def patches(marked: np.ndarray) -> np.ndarray:
    """A number for each patch of one boolean map, in which corners touch; 0 for the rest."""
    return cv2.connectedComponents(marked.astype(np.uint8))[1]


@lru_cache(maxsize=64)
def _toeplitz(count: int, weights: tuple[float, ...]) -> np.ndarray:
    apart = np.abs(np.subtract.outer(range(count), range(count)))
    return np.array([*weights, 0], np.float32).take(apart, mode="clip")
