"""Quantiles of modest samples, for which numpy's own spend most of their time on preparations."""

from __future__ import annotations

import numpy as np


def quantile(values: np.ndarray, share: float | np.ndarray) -> np.ndarray:
    """As `np.quantile`, of finite values."""
    ordered = np.sort(values, axis=None)
    place = np.multiply(share, len(ordered) - 1)
    below = place.astype(int)
    lower, upper = ordered[below], ordered.take(below + 1, mode="clip")
    return lower + (upper - lower) * (place - below)


def quantile_where(values: np.ndarray, where: np.ndarray, share: float) -> np.ndarray:
    """The quantile along the last axis of the finite values `where` says; 0 if there are none."""
    last = np.count_nonzero(where, axis=-1, keepdims=True) - 1
    ordered, place = np.sort(np.where(where, values, np.inf)), share * last.clip(0)
    lower, upper = (
        np.where(last < 0, 0, np.take_along_axis(ordered, rounded(place).astype(int), -1))
        for rounded in (np.floor, np.ceil)
    )
    return (lower + (upper - lower) * (place % 1))[..., 0].astype(values.dtype)
