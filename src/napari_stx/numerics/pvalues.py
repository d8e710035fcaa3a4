"""P-values from moments, their combination, and false discovery rates."""

from __future__ import annotations

import numpy as np
from scipy.special import gammaincc, ndtr


def fdr(pvalues: np.ndarray) -> np.ndarray:
    """Benjamini-Hochberg q-values, in the same shape. NaN is no test, and stays NaN."""
    pvalues = np.asarray(pvalues, float)
    qvalues = np.full(pvalues.shape, np.nan)
    tested = np.isfinite(pvalues)
    order = np.flatnonzero(tested)[np.argsort(-pvalues[tested])]
    scaled = pvalues.flat[order].clip(0, 1) * (len(order) / np.arange(len(order), 0, -1))
    qvalues.flat[order] = np.minimum.accumulate(scaled)
    return qvalues


def pearson3_sf(score: np.ndarray, skewness: np.ndarray) -> np.ndarray:
    """The probability of a z-score this high under Pearson's type III curve.

    Statistics of sparse counts are skewed to the right, where the normal curve gives p-values that
    are far too small. A skew to the left is ignored, which errs on the safe side, and so is what a
    strong skew would take off the normal curve's p-value near the mean.
    """
    shape = 4 / np.maximum(skewness, 1e-3) ** 2
    return np.maximum(gammaincc(shape, np.maximum(shape + score * np.sqrt(shape), 0)), ndtr(-score))


def cauchy_combination(pvalues: np.ndarray) -> np.ndarray:
    """One p-value from the dependent ones along the first axis (Liu and Xie, 2020)."""
    # A p-value of 1 would cancel any evidence, so those near it are capped.
    pvalues = np.clip(pvalues, 1e-300, 0.99)
    tested = np.isfinite(pvalues).sum(axis=0)
    total = np.nansum(1 / np.tan(np.pi * pvalues), axis=0)
    return np.where(tested > 0, np.arctan2(tested, total) / np.pi, np.nan)


def simes_combination(pvalues: np.ndarray) -> np.ndarray:
    """One p-value from those along the first axis, safe however much they agree (Simes, 1986)."""
    scale = np.isfinite(pvalues).sum(axis=0) / np.arange(1, len(pvalues) + 1)[:, None]
    return np.fmin.reduce(np.sort(pvalues, axis=0) * scale, axis=0)
