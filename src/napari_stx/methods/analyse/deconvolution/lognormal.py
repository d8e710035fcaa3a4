"""The Poisson-lognormal likelihood, as tables."""

from __future__ import annotations

import numpy as np

_STEP = 0.02
_LOWEST = -14.0
_EXACT_UP_TO = 100  # larger counts share a row with those within 1% of them
_TAIL = 3.0


class PoissonLognormal:
    """Counts whose rate is the expected one times exp(e).

    As in RCTD, e is normal up to three standard deviations and has a power-law tail beyond, so
    that a wild gene cannot sway a fit.
    """

    def __init__(self, sigma: float, largest: float) -> None:
        self.sigma = sigma
        logs = np.arange(_LOWEST, np.log(largest + 1) + 6, _STEP)
        rows = np.arange(_row(np.array([largest]))[0] + 1)
        counts = np.where(rows > _EXACT_UP_TO, _EXACT_UP_TO * 1.01 ** (rows - _EXACT_UP_TO), rows)
        poisson = counts[:, None] * logs - np.exp(logs)
        poisson = np.exp(np.maximum(poisson - poisson.max(axis=1, keepdims=True), -200))
        # Rates below the end of the grid are as good as its lowest.
        noise = _density((logs[:, None] - logs) / sigma)
        noise[0] += _mass_below((_LOWEST - _STEP / 2 - logs) / sigma) * (sigma / _STEP)
        self._value = np.log(poisson @ noise * (_STEP / sigma))
        self._slope = np.gradient(self._value, _STEP, axis=1)

    def rows(self, counts: np.ndarray) -> np.ndarray:
        """The counts, in the form that the tables are looked up by."""
        return _row(counts) * self._value.shape[1]

    def at(self, rows: np.ndarray, expected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each spot's log likelihood, up to a constant; and each count's slope in its log rate."""
        place = (np.log(expected) - _LOWEST) / _STEP
        np.clip(place, 0, self._value.shape[1] - 1.001, out=place)
        index = place.astype(np.intp)
        place -= index
        index += rows
        low, slopes = self._slope.take(index), self._slope.take(index + 1)
        slopes = low + place * (slopes - low)
        inside = np.einsum("ij,ij->i", place, low + slopes) * (_STEP / 2)
        return self._value.take(index).sum(axis=1) + inside, slopes


def _row(counts: np.ndarray) -> np.ndarray:
    rows = counts.round()
    large = rows > _EXACT_UP_TO
    rows[large] = _EXACT_UP_TO + (np.log(rows[large] / _EXACT_UP_TO) / np.log(1.01)).round()
    return rows.astype(np.intp)


def _mass_below(z: np.ndarray) -> np.ndarray:
    """The integral of `_density` up to each z, which is negative."""
    from scipy.special import ndtr

    far = np.maximum(-z, _TAIL)
    tail = _density(far) * (2 / _TAIL + far - _TAIL)
    return tail + np.maximum(ndtr(z) - ndtr(-_TAIL), 0)


def _density(z: np.ndarray) -> np.ndarray:
    """The standard normal density, continued by an inverse square with no jump or kink."""
    z = abs(z)
    tail = (1 + _TAIL / 2 * np.maximum(z - _TAIL, 0)) ** -2
    return np.exp(-(np.minimum(z, _TAIL) ** 2) / 2) * tail / np.sqrt(2 * np.pi)
