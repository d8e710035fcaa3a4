"""Cutting a slide into overlapping patches that hold similar amounts of work, and back."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from napari_stx.model.tasks import Arrays, Outputs


@dataclass(frozen=True, eq=False)
class Patch:
    """A rectangle, with the indices of the points and cells in it or in its margin."""

    low: np.ndarray
    high: np.ndarray
    points: np.ndarray
    cells: np.ndarray

    def holds(self, zyx: np.ndarray) -> np.ndarray:
        """Which positions lie in the rectangle itself. Each position has exactly one patch."""
        (_, y, x), (top, left), (bottom, right) = zyx.T, self.low, self.high
        return (y >= top) & (y < bottom) & (x >= left) & (x < right)

    def local(self, cell: np.ndarray) -> np.ndarray:
        """For the patch's points, their `cell` on the slide as an index into `cells`, or -1."""
        return pd.Index(self.cells).get_indexer(cell[self.points])

    def on_slide(self, cell: np.ndarray, first_new: int) -> tuple[np.ndarray, int]:
        """The reverse, with new cells numbered from `first_new`; and how many those are."""
        new = max(int(cell.max()) + 1 - len(self.cells), 0)
        return np.concatenate([self.cells, first_new + np.arange(new), [-1]])[cell], new


class Overlaps:
    """What each patch's new cells hold beyond the patch, against what the owner there made of it.

    Of `count` cells, the first `priors` are not new.
    """

    def __init__(self, count: int, priors: int) -> None:
        self.count, self.priors, self._shared = count, priors, Counter[int]()

    def add(self, cell: np.ndarray, owner: np.ndarray) -> None:
        """Points in a margin, by the new cell that each has there and by its own cell."""
        pairs = (cell.astype(np.int64) * self.count + owner)[owner >= self.priors]
        pairs, shared = np.unique(pairs, return_counts=True)
        self._shared.update(dict(zip(pairs.tolist(), shared.tolist(), strict=True)))

    def join(self, size: np.ndarray, min_molecules: int) -> np.ndarray:
        """Each cell's new number, or -1. New cells that share most molecules are the same."""
        pairs, shared = np.array([*self._shared.items()], np.int64).reshape(-1, 2).T
        cell, owner = np.divmod(pairs, max(self.count, 1))
        same, group = (2 * shared > size[owner]) & (size[cell] > 0), np.arange(self.count)
        if same.any():
            from scipy.sparse import coo_matrix, csgraph

            links = coo_matrix((shared[same], (cell[same], owner[same])), (self.count,) * 2)
            group = csgraph.connected_components(links, directed=False)[1]
        kept = (np.bincount(group, size) >= min_molecules) | (np.unique(group) < self.priors)
        return np.where(kept, np.cumsum(kept) - 1, -1)[group]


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


def stitch(
    points: np.ndarray, patches: list[Patch], results: Outputs, priors: int, min_molecules: int = 1
) -> Arrays:
    """Patches' arrays for their points as one.

    A patch's "cell" indexes its `cells` and then the new ones. The slide's first `priors` cells
    keep their numbers.
    """
    out = {name: np.zeros(len(points), values.dtype) for name, values in results[0].items()}
    out["cell"] = np.full(len(points), -1)
    margins, count = [np.zeros((0, 2), int)], priors
    for patch, result in zip(patches, results, strict=True):
        cell, new = patch.on_slide(result["cell"], count)
        count += new
        owned = patch.holds(points[patch.points])
        for name, values in {**result, "cell": cell}.items():
            out[name][patch.points[owned]] = values[owned]
        margins.append(np.column_stack([patch.points, cell])[~owned & (cell >= priors)])
    (rows, in_margin), overlaps = np.concatenate(margins).T, Overlaps(count, priors)
    overlaps.add(in_margin, out["cell"][rows])
    size = np.bincount(out["cell"] + 1, minlength=count + 1)[1:]
    out["cell"] = np.append(overlaps.join(size, min_molecules), -1)[out["cell"]]
    return out
