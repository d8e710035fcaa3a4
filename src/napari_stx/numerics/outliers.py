"""Points that lie far from all the rest."""

from __future__ import annotations

import numpy as np

_FEWEST = 100
_RIM = 0.002  # the share of points, at each end of an axis, that may be outliers


def far_outliers(points: np.ndarray) -> np.ndarray:
    """Which of the (points, axes) lie farther from the bulk's box than its longest side."""
    low, high = near_box(points)
    return ((points < low) | (points > high)).any(1)


def near_box(points: np.ndarray) -> np.ndarray:
    """(2, axes): the lowest and highest coordinates that are not those of `far_outliers`."""
    some = points[:: len(points) // 100_000 + 1]
    some = np.sort(some[np.isfinite(some).all(1)], axis=0)
    if len(some) < _FEWEST:
        return np.outer([-np.inf, np.inf], np.ones(points.shape[1]))
    rim = max(3, int(_RIM * len(some)))
    low, high = some[rim], some[-1 - rim]
    side = (high - low).max() or np.inf
    return np.array([low - side, high + side])
