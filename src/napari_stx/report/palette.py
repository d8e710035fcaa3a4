"""Colours for genes and labels, which are the same in layers, plots and the report."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd

from napari_stx.model.codebook import kind_of

DISTINCT = (
    "#56b4e9", "#e69f00", "#009e73", "#f0e442", "#cc79a7", "#0072b2", "#d55e00", "#bbee99",
    "#6677ff", "#bb2233", "#99eeff", "#6611ff",
)  # fmt: skip
"""Okabe and Ito's seven, then five that stay apart from them without red or green cones."""

MISSING, HIGHLIGHT = "#808080", DISTINCT[3]
SEQUENTIAL = "viridis"
DIVERGING = "RdBu_r"


def colours(count: int) -> np.ndarray:
    """(count, 4) RGBA. A colour depends only on its place, so adding more changes none.

    No palette keeps more than about a dozen apart, so later ones are lighter and darker repeats.
    """
    base = np.array([[int(c[i : i + 2], 16) / 255 for i in (1, 3, 5)] for c in DISTINCT])
    place = np.arange(count)
    cycle = (place // len(base))[:, None]
    shade = np.where(cycle, 0.2 + 0.3 * (cycle * 0.618 % 1), 0)
    rgb = base[place % len(base)] * (1 - shade) + shade * (cycle % 2)
    return np.c_[rgb, np.ones(count)]


def limits(numbers: np.ndarray, diverging: bool = False) -> tuple[float, float]:
    """The ends of a colour scale, which a few outliers do not stretch."""
    finite = numbers[np.isfinite(numbers)]
    low, high = np.quantile(finite, [0.01, 0.99]).tolist() if len(finite) else (0.0, 1.0)
    if low == high:
        low, high = float(finite.min()), float(finite.max() + (finite.max() == finite.min()))
    reach = max(abs(low), abs(high))
    return (-reach, reach) if diverging else (low, high)


def gene_colours(genes: Sequence[str], chosen: Sequence[int] | np.ndarray = ()) -> np.ndarray:
    """A colour for each gene that depends only on the panel, so it holds over runs and samples.

    If a few genes are `chosen`, one that shares its hue with another borrows a hue that is free.
    """
    controls = [kind_of(name) != "gene" for name in genes]
    places = np.argsort(np.lexsort((np.array(genes, str), np.array(controls))))
    hues = places[list(chosen)] % len(DISTINCT) if len(chosen) <= len(DISTINCT) else places[:0]
    free = (hue for hue in range(len(DISTINCT)) if hue not in hues)
    for at in np.flatnonzero(pd.Index(hues).duplicated()).tolist():
        places[chosen[at]] = next(free)
    return colours(len(genes))[places]
