"""spicyR's summary of the cross-type L function in one image."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import shapely

from napari_stx.methods.analyse.neighbours.outline import Window
from napari_stx.model.jit import kernel

_FEW_PAIRS = 4  # expected; with more, the root of a count plus a quarter has no bias to speak of


@dataclass(frozen=True, eq=False)
class CrossL:
    """Sums over the radii of L(r) - r, as (types, types). NaN where no pair could be."""

    statistic: np.ndarray
    """As spicyR defines it."""
    unbiased: np.ndarray
    """Without the fall that the root of a small count gives to rare types."""


def cross_l(points: np.ndarray, codes: np.ndarray, types: int, radii: np.ndarray) -> CrossL:
    """From (cells, 2) places, with edges corrected on their convex hull.

    A code of `types` is a cell of no type, which counts only for the hull.
    """
    hull = shapely.convex_hull(shapely.linestrings(points)) if len(points) > 2 else shapely.Point()
    if not hull.area:
        return CrossL(*np.full((2, types, types), np.nan))
    points, codes = points[codes < types], codes[codes < types]
    discs = np.pi * radii**2
    # The hull's own corners must lie inside it.
    window = Window(hull.buffer(1e-6 * radii[0], join_style="bevel"))
    inside = np.ones((len(points), len(radii)))
    rim = ~shapely.contains_xy(hull.buffer(-radii[-1]), *points.T)
    inside[rim] = window.covered(points[rim], radii) / discs
    strips = (points[:, 1] - points[:, 1].min(initial=np.inf)) // radii[-1]
    order = np.lexsort((points[:, 0], strips))
    x, y = np.ascontiguousarray(points[order].T)
    pairs = _pairs(x, y, strips[order], codes[order], 1 / inside[order], radii, types).cumsum(
        axis=0
    )

    sizes = np.bincount(codes, minlength=types)
    possible = np.outer(sizes, sizes) - np.diag(sizes)
    chance = np.where(possible > 0, discs[:, None, None] / hull.area, np.nan)
    statistic = np.sqrt(pairs / (chance * np.outer(sizes, sizes)))
    twice = 1 + np.eye(types)  # a pair within one type is counted from both ends
    expected = chance * possible / twice
    unbiased = (np.sqrt(pairs / twice + 0.25) - _bias_of_root(expected)) / np.sqrt(expected)
    return CrossL(*(np.tensordot(radii, one - 1, 1) for one in (statistic, unbiased)))


def _bias_of_root(means: np.ndarray) -> np.ndarray:
    """The mean of sqrt(count + 1/4) for Poisson counts, less the root of their mean."""
    from scipy.special import factorial

    bias, few, counts = np.zeros(means.shape), means < _FEW_PAIRS, np.arange(5 * _FEW_PAIRS)
    roots = np.polynomial.polynomial.polyval(means[few], np.sqrt(counts + 0.25) / factorial(counts))
    bias[few] = np.exp(-means[few]) * roots - np.sqrt(means[few])
    return bias


@kernel
def _pairs(
    x: np.ndarray,
    y: np.ndarray,
    strips: np.ndarray,
    codes: np.ndarray,
    weights: np.ndarray,
    radii: np.ndarray,
    types: int,
) -> np.ndarray:
    """(rings, types, types): ordered pairs, each with its first cell's weight (cells, rings).

    The cells are sorted by strips as high as the last radius, and within those by x.
    """
    counts, squares = np.zeros((len(radii), types, types)), radii**2
    for i in range(len(x)):
        for strip in (strips[i], strips[i] + 1):
            start, end = np.searchsorted(strips, strip), np.searchsorted(strips, strip + 1)
            start = max(i + 1, start + np.searchsorted(x[start:end], x[i] - radii[-1]))
            for j in range(start, end):
                if x[j] > x[i] + radii[-1]:
                    break
                square = (x[i] - x[j]) ** 2 + (y[i] - y[j]) ** 2
                if square <= squares[-1]:
                    ring = 0
                    for limit in squares:
                        ring += square > limit
                    counts[ring, codes[i], codes[j]] += weights[i, ring]
                    counts[ring, codes[j], codes[i]] += weights[j, ring]
    return counts
