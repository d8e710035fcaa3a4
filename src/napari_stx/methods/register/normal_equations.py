"""Least squares on pairs of points, for the three terms of each image's affine map."""

from __future__ import annotations

import numpy as np

from napari_stx.model.jit import kernel


def normal_equations(
    a: np.ndarray,
    b: np.ndarray,
    image: np.ndarray,
    basis: np.ndarray,
    gaps: np.ndarray,
    precision: np.ndarray,
    firmness: np.ndarray,
    count: int,
) -> tuple[np.ndarray, np.ndarray]:
    """The (terms, terms) matrix and (terms, axes) gradient that close the gaps from `a` to `b`.

    Each point has one of `count` images, and a row of `AffineModel.basis`. Each pair has a row of
    `gaps`, a precision, and the share of that which goes into the matrix.
    """
    cross, own = np.zeros((count, count, 3, 3)), np.zeros((count, 3, 3))
    gradient = np.zeros((count, 3, gaps.shape[1]))
    indices = (np.require(one, np.intp, "CW") for one in (a, b, image))
    values = (np.require(one, float, "CW") for one in (basis, gaps, precision, firmness))
    _add_pairs(*indices, *values, cross, own, gradient)
    cross = cross + cross.transpose(1, 0, 3, 2)
    cross[range(count), range(count)] += own
    return cross.transpose(0, 2, 1, 3).reshape(3 * count, -1), gradient.reshape(3 * count, -1)


@kernel
def _add_pairs(
    a: np.ndarray,
    b: np.ndarray,
    image: np.ndarray,
    basis: np.ndarray,
    gaps: np.ndarray,
    precision: np.ndarray,
    firmness: np.ndarray,
    cross: np.ndarray,
    own: np.ndarray,
    gradient: np.ndarray,
) -> None:
    for p in range(len(a)):
        one, other, weight = a[p], b[p], precision[p] * firmness[p]
        first, second = image[one], image[other]
        left = basis[one, 0], basis[one, 1], basis[one, 2]
        right = basis[other, 0], basis[other, 1], basis[other, 2]
        for i in range(3):
            for j in range(3):
                cross[first, second, i, j] -= weight * left[i] * right[j]
                own[first, i, j] += weight * left[i] * left[j]
                own[second, i, j] += weight * right[i] * right[j]
            for axis in range(gaps.shape[1]):
                gradient[first, i, axis] += precision[p] * gaps[p, axis] * left[i]
                gradient[second, i, axis] -= precision[p] * gaps[p, axis] * right[i]
