"""How the molecules' brightness falls off across the camera's field."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

_MOST_FITTED = 100_000
_PRIOR_CALLS = 10.0  # draws the field towards flat where molecules are few


def _terms(y: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, ...]:
    return y, x, y * y, y * x, x * x


def fit_flat_field(y: np.ndarray, x: np.ndarray, amplitude: np.ndarray) -> np.ndarray:
    """The coefficients of y, x, y², yx and x² in the log amplitude; y and x run from -1 to 1."""
    some = slice(None, None, len(y) // _MOST_FITTED + 1)
    terms = np.stack(_terms(y[some], x[some]), axis=1).astype(float)
    terms -= terms.sum(0) / max(len(terms), 1)
    normal = terms.T @ terms + _PRIOR_CALLS * np.eye(terms.shape[1])
    return np.linalg.solve(normal, terms.T @ np.log(amplitude[some]))


def illumination(y: np.ndarray, x: np.ndarray, coefficients: Sequence[float]) -> np.ndarray:
    """The relative brightness at each place, whose logarithm averages 0 over the field."""
    total = np.full(len(y), -(coefficients[2] + coefficients[4]) / 3, np.float32)
    for coefficient, term in zip(coefficients, _terms(y, x), strict=True):
        total += np.float32(coefficient) * term
    return np.exp(total)
