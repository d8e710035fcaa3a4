"""Many small weighted least-squares fits with no negative weights."""

from __future__ import annotations

import numba
import numpy as np

_ENTRIES = 2**21


def batch_size(profiles: np.ndarray) -> int:
    """How many spots to fit at once, so that memory stays bounded."""
    types, genes = profiles.shape
    return max(_ENTRIES // max(genes, types**2), 1)


def curvature(profiles: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each row w of `weights`, the matrix P diag(w) P' of types by types."""
    types, genes = profiles.shape
    if types**2 * genes > 8 * _ENTRIES:
        return (profiles * weights[:, None, :]) @ profiles.T
    products = (profiles[:, None] * profiles).reshape(-1, genes)
    return (weights @ products.T).reshape(-1, types, types)


@numba.njit(cache=True, nogil=True)
def descend(matrices: np.ndarray, pull: np.ndarray, start: np.ndarray, prior: float) -> np.ndarray:
    """For each row, the x >= 0 that minimises d'Hd / 2 - pull'd - prior sum(log x), d = x - start.

    Coordinates are solved in turn. One whose pull is minus infinity stays at zero.
    """
    found, slopes = start.copy(), pull.copy()
    types = start.shape[1]
    for row in range(len(start)):
        matrix, x, slope = matrices[row], found[row], slopes[row]
        for _ in range(300):
            largest = 0.0
            for i in range(types):
                bend = matrix[i, i] + 1e-300
                free = x[i] + slope[i] / bend
                if prior > 0:
                    root = np.sqrt(free**2 + 4 * prior / bend)
                    free = (free + root) / 2 if free > 0 else 2 * prior / bend / (root - free)
                step = max(free, 0.0) - x[i]
                if step != 0:
                    x[i] += step
                    for j in range(types):
                        slope[j] -= step * matrix[i, j]
                    largest = max(largest, abs(step))
            if largest < 1e-5:
                break
    return found
