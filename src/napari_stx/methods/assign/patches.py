"""Cutting a slide into overlapping patches that hold similar amounts of work."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd


@dataclass(frozen=True, eq=False)
class Patch:
    """A rectangle, with the indices of the points and cells in it or in its margin."""

    low: np.ndarray
    high: np.ndarray
    points: np.ndarray
    cells: np.ndarray

    def holds(self, zyx: np.ndarray) -> np.ndarray:
        """Which positions lie in the rectangle itself. Each position has exactly one patch."""
        return np.all((zyx[:, 1:] >= self.low) & (zyx[:, 1:] < self.high), axis=1)

    def local(self, cell: np.ndarray) -> np.ndarray:
        """For the patch's points, their `cell` on the slide as an index into `cells`, or -1."""
        return pd.Index(self.cells).get_indexer(cell[self.points])


def cut_patches(
    points: np.ndarray, cells: np.ndarray, margin: float, most_points: int, most_cells: int
) -> Iterator[Patch]:
    """Halve the slide until each part is small enough, or not much wider than its margin."""
    everywhere = np.full(2, np.inf)
    waiting = [Patch(-everywhere, everywhere, np.arange(len(points)), np.arange(len(cells)))]
    while waiting:
        patch = waiting.pop()
        if len(patch.points) <= most_points and len(patch.cells) <= most_cells:
            yield patch
            continue
        sample = points[patch.points[:: len(patch.points) // 5000 + 1]]
        sample = sample[patch.holds(sample), 1:]
        span = np.ptp(np.quantile(sample, [0.05, 0.95], axis=0), axis=0) if len(sample) else 0.0
        if np.max(span) <= 8 * margin:
            yield patch
            continue
        axis = int(np.argmax(span))
        middle = np.median(sample[:, axis])
        high, low = patch.high.copy(), patch.low.copy()
        high[axis] = low[axis] = middle
        p, c = points[patch.points, axis + 1] - middle, cells[patch.cells, axis + 1] - middle
        waiting.append(Patch(low, patch.high, patch.points[p > -margin], patch.cells[c > -margin]))
        waiting.append(Patch(patch.low, high, patch.points[p < margin], patch.cells[c < margin]))
