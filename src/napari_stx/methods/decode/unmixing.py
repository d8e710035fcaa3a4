"""A small, sparse matrix applied along the first axis of a window's pixels."""

from __future__ import annotations

import numpy as np

from napari_stx.model.lanes import if_finite, kernel, load, load_some, splat, store

_WIDTH = 64
_NEGLIGIBLE = 1e-5  # of the largest weight that an image has


def unmix(stack: np.ndarray, matrix: np.ndarray) -> None:
    """Replace the images of float32 (image, ...) pixels by `matrix` times them.

    NaN counts as 0 for the other images, and stays where it is.
    """
    if matrix.shape != (len(stack), len(stack)):
        raise ValueError(f"A matrix of shape {matrix.shape} cannot unmix {len(stack)} images.")
    flat = np.require(stack, np.float32, ("C", "A", "W"))
    negligible = np.abs(matrix) < _NEGLIGIBLE * np.abs(matrix).max(0)
    targets, sources = np.nonzero(np.where(negligible, 0, matrix))
    starts = np.searchsorted(targets, np.arange(len(matrix) + 1))
    weights, known = matrix[targets, sources].astype("f4"), np.empty((len(matrix), _WIDTH), "f4")
    _multiply(flat.reshape(len(stack), -1), starts, sources * _WIDTH, weights, known)
    if flat is not stack:
        stack[:] = flat


@kernel
def _multiply(
    flat: np.ndarray, starts: np.ndarray, places: np.ndarray, weights: np.ndarray, known: np.ndarray
) -> None:
    """The matrix is in compressed rows, whose columns are `places` in the scratch `known`."""
    images, size = flat.shape
    zero = splat(0, _WIDTH)
    for x in range(0, size, _WIDTH):
        for image in range(images):
            value = load_some(flat, image * size + x, size - x, zero)
            store(known, image * _WIDTH, _WIDTH, if_finite(value, value, zero))
        for image in range(images):
            total = load_some(flat, image * size + x, size - x, zero) * 0
            for k in range(np.uint64(starts[image]), np.uint64(starts[image + 1])):
                total += weights[k] * load(known, places[k], _WIDTH)
            store(flat, image * size + x, size - x, total)
