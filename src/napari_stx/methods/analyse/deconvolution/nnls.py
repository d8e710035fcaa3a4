"""Non-negative least squares for many small problems at once."""

from __future__ import annotations

import numpy as np

from napari_stx.model.jit import kernel

_ENTRIES = 2**21


def batch_size(profiles: np.ndarray) -> int:
    """How many spots to fit at once, so that memory stays bounded."""
    types, genes = profiles.shape
    return max(_ENTRIES // max(genes, types**2), 1)


def weighted_gram(profiles: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(spots, types, types): P diag(w) P' for `profiles` (types, genes) and each spot's weights."""
    types, genes = profiles.shape
    if types**2 * genes > 8 * _ENTRIES:
        return (profiles * weights[:, None, :]) @ profiles.T
    products = (profiles[:, None] * profiles).reshape(-1, genes)
    return (weights @ products.T).reshape(-1, types, types)


@kernel
def batched_nnls(
    hessian: np.ndarray, gradient: np.ndarray, x0: np.ndarray, barrier: np.ndarray
) -> np.ndarray:
    """For each spot, the x >= 0 that maximises g'd - d'Hd / 2 + barrier'log(x), d = x - x0.

    By coordinate ascent. `hessian` is (spots, types, types), `barrier` is (types,), and the rest
    are (spots, types). A coordinate whose gradient is minus infinity stays at zero.
    """
    found, gradients = x0.copy(), gradient.copy()
    types = x0.shape[1]
    for row in range(len(x0)):
        h, x, g = hessian[row], found[row], gradients[row]
        for _ in range(300):
            largest = 0.0
            for i in range(types):
                curvature = h[i, i] + 1e-300
                free = x[i] + g[i] / curvature
                if barrier[i] > 0:
                    root = np.sqrt(free**2 + 4 * barrier[i] / curvature)
                    free = (
                        (free + root) / 2
                        if free > 0
                        else 2 * barrier[i] / curvature / (root - free)
                    )
                step = max(free, 0.0) - x[i]
                if step != 0:
                    x[i] += step
                    for j in range(types):
                        g[j] -= step * h[i, j]
                    largest = max(largest, abs(step))
            if largest < 1e-5:
                break
    return found
