"""What the logistic models of calls share: those fitted on blanks, and those on plants."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

_ROWS_AT_ONCE = 2**14  # so that their features stay in the cache
_MOST_STEPS = 50


class Logistic(NamedTuple):
    """A probability as a function of a call's columns."""

    features: Callable[[pd.DataFrame], np.ndarray]
    weights: np.ndarray

    def log_odds(self, calls: pd.DataFrame) -> np.ndarray:
        odds = np.empty(len(calls), np.float32)
        for start in range(0, len(calls), _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            odds[part] = self.features(calls.iloc[part]) @ self.weights
        return odds


def columns_of(calls: pd.DataFrame) -> Callable[..., np.ndarray]:
    """A function that gives a column in single precision, or a `default` if there is none."""

    def column(name: str, default: float | None = None) -> np.ndarray:
        if default is None or name in calls:
            return calls[name].to_numpy(np.float32)
        return np.full(len(calls), default, np.float32)

    return column


def arcsinh(values: np.ndarray) -> np.ndarray:
    """Linear near 0 and logarithmic beyond. NumPy's own is not vectorised on most computers."""
    size = np.abs(values)
    return np.copysign(np.log(size + np.sqrt(size * size + 1)), values)


def expit(odds: np.ndarray) -> np.ndarray:
    """The probability of these log odds."""
    return 1 / (1 + np.exp(-np.clip(odds, -30, 30)))


def fisher_scoring(
    cost: Callable[[np.ndarray], tuple[float, np.ndarray, np.ndarray]],
    features: np.ndarray,
    prior: np.ndarray,
    precision: np.ndarray,
    rising: Sequence[int] = (),
) -> np.ndarray:
    """The most probable weights of (rows, features), if they are normal about `prior`.

    `cost` takes the rows' log odds. It gives the negative log likelihood, and for each row its
    slope and its expected curvature. The weights of the columns `rising` are not negative.
    """
    least = np.full(len(prior), -np.inf)
    least[list(rising)] = 0

    def posterior(weights: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        loss, slope, curvature = cost(features @ weights)
        return loss + 0.5 * precision @ (weights - prior) ** 2, slope, curvature

    weights = prior
    best, slope, curvature = posterior(weights)
    for _ in range(_MOST_STEPS):
        gradient = slope @ features + precision * (weights - prior)
        information = (features.T * curvature) @ features + np.diag(precision)
        free, step = (weights > least) | (gradient < 0), np.zeros(len(prior))
        step[free] = -np.linalg.solve(information[np.ix_(free, free)], gradient[free])
        while True:
            moved = np.maximum(weights + step, least)
            trial, slope, curvature = posterior(moved)
            if trial <= best or np.abs(step).max() <= 1e-4:
                break
            step /= 2
        if trial > best - 1e-3:
            break
        weights, best = moved, trial
    return weights
