"""Draws of coefficients and covariances from their conditional distributions."""

from __future__ import annotations

import numpy as np

_FLOOR = 1e-4  # keeps a covariance invertible if some features determine others


class Covariances:
    """Inverse Wishart covariances whose common scale is learnt, as in Huang and Wand (2013).

    Deviations are then half-t and correlations uniform. With a fixed scale, the prior would pull
    the covariance of the CAR effects, which the data tells little about, far from the truth.
    """

    def __init__(self, width: int, rng: np.random.Generator) -> None:
        self._scale, self._rng = np.ones(width), rng

    def draw(self, sizes: np.ndarray, scatters: np.ndarray) -> np.ndarray:
        """A covariance for each group, from its size and its sums of products."""
        width, rng = len(self._scale), self._rng
        # Bartlett's factor of a Wishart matrix.
        factors = np.tril(rng.normal(size=scatters.shape), -1)
        freedoms = sizes[:, None] + width + 1 - np.arange(width)
        factors += np.sqrt(rng.chisquare(freedoms))[..., None] * np.eye(width)
        scales = scatters + np.diag(self._scale + _FLOOR)
        roots = np.linalg.cholesky(np.linalg.inv(scales)) @ factors
        rate = np.square(roots).sum(axis=(0, 2)) / 2 + 0.25
        self._scale = rng.gamma((len(sizes) * (width + 1) + 1) / 2, 1 / rate)
        inverse = np.linalg.inv(roots)
        return inverse.mT @ inverse


def draw_normal(precision: np.ndarray, target: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A normal draw whose mean solves ``precision @ mean = target``; or a stack of them."""
    noise = np.linalg.cholesky(precision) @ rng.normal(size=(*target.shape, 1))
    return np.linalg.solve(precision, target[..., None] + noise)[..., 0]
