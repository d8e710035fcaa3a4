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
    gradient, sums = np.zeros((count, 3, gaps.shape[1])), np.zeros((len(image), 1 + gaps.shape[1]))
    indices = (np.require(one, np.intp, ["C", "W"]) for one in (a, b, image))
    values = (np.require(one, float, ["C", "W"]) for one in (basis, gaps, precision, firmness))
    _add_pairs(*indices, *values, sums, cross, own, gradient)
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
    sums: np.ndarray,
    cross: np.ndarray,
    own: np.ndarray,
    gradient: np.ndarray,
) -> None:
    """What concerns only one end of a pair is first summed by point: the weight, and the pull."""
    for p in range(len(a)):
        one, other, weight = np.uintp(a[p]), np.uintp(b[p]), precision[p] * firmness[p]
        first, second = np.uintp(image[one]), np.uintp(image[other])
        right = basis[other, 0], basis[other, 1], basis[other, 2]
        for i in range(3):
            left = weight * basis[one, i]
            cross[first, second, i, 0] -= left * right[0]
            cross[first, second, i, 1] -= left * right[1]
            cross[first, second, i, 2] -= left * right[2]
        sums[one, 0] += weight
        sums[other, 0] += weight
        for axis in range(gaps.shape[1]):
            pull = precision[p] * gaps[p, axis]
            sums[one, 1 + axis] += pull
            sums[other, 1 + axis] -= pull
    for point in range(len(image)):
        mine = np.uintp(image[point])
        for i in range(3 * (sums[point, 0] > 0)):
            for j in range(3):
                own[mine, i, j] += sums[point, 0] * basis[point, i] * basis[point, j]
            for axis in range(gaps.shape[1]):
                gradient[mine, i, axis] += sums[point, 1 + axis] * basis[point, i]
