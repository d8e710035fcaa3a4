"""Points that lie far from all the rest."""

from __future__ import annotations

import numpy as np

_FEWEST = 100
_RIM = 0.002  # the share of points, at each end of an axis, that may be outliers


def far_outliers(points: np.ndarray) -> np.ndarray:
    """Which of the (points, axes) lie farther from the bulk's box than its longest side."""
    some = points[:: len(points) // 100_000 + 1]
    some = np.sort(some[np.isfinite(some).all(1)], axis=0)
    if len(some) < _FEWEST:
        return np.zeros(len(points), bool)
    rim = max(3, int(_RIM * len(some)))
    low, high = some[rim], some[-1 - rim]
    side = (high - low).max() or np.inf
    return ((points < low - side) | (points > high + side)).any(1)
