"""Pairs of a cell and a point near it, which are what the fit runs over."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from napari_stx.model.jit import kernel


@dataclass(frozen=True, eq=False)
class Pairs:
    """The points near each cell. Arrays over pairs may have stretches that belong to no cell."""

    bounds: np.ndarray
    """(cells, 3): where each cell's molecules start, where its nodes start, and where they end."""
    point: np.ndarray
    """(pairs,), unsigned"""
    points: int
    """How many the ground has."""

    def __len__(self) -> int:
        return len(self.point)

    def __getitem__(self, cells: np.ndarray | slice) -> Pairs:
        return Pairs(self.bounds[cells], self.point, self.points)

    def __add__(self, other: Pairs) -> Pairs:
        bounds = np.vstack([self.bounds, other.bounds + len(self)])
        return Pairs(bounds, np.concatenate([self.point, other.point]), self.points)

    def spread(self, values: np.ndarray) -> np.ndarray:
        """A value for each cell at each of its pairs, if these are as they were found."""
        return np.repeat(values, self.bounds[:, 2] - self.bounds[:, 0])

    def union(self, other: Pairs) -> Pairs:
        """Row by row, the points of either of two selections of the same pairs."""
        both = np.stack([self.bounds, other.bounds], 1)
        bounds, point = np.empty_like(self.bounds), np.empty(np.ptp(both, 2).sum() + 1, np.uint32)
        _union(both, self.point, np.full(self.points, -1), bounds, point)
        return Pairs(bounds, point[: bounds.max(initial=0)], self.points)

    def carry(
        self, values: np.ndarray, cell: np.ndarray, other: Pairs, fill: float = 0
    ) -> np.ndarray:
        """These pairs' (kinds, pairs) `values` at `other` pairs, whose rows are these `cell`s.

        The others get `fill`, as do all in a row whose cell is -1.
        """
        bounds = np.vstack([self.bounds, [(0, 0, 0)]])[cell]
        out = np.empty((len(values), len(other)), np.float32)
        scratch = np.full(self.points + 1, fill, np.float32)
        for source, target in zip(values, out, strict=True):
            _carry(bounds, self.point, source, other.bounds, other.point, target, scratch)
        return out


@kernel
def span(start: int, stop: int) -> range:
    """An unsigned range. Numba's test for negative indices would rule out vector instructions."""
    return range(np.uint64(start), np.uint64(stop))


@kernel
def _union(
    both: np.ndarray,  # (rows, 2, 3)
    point: np.ndarray,
    seen: np.ndarray,  # (points,): the last row that had each
    bounds: np.ndarray,  # out
    out: np.ndarray,
) -> None:
    n = 0
    for row in range(len(both)):
        bounds[row, 0] = n
        for part in range(2):
            for side in range(2):
                for p in range(both[row, side, part], both[row, side, part + 1]):
                    out[n] = point[p]
                    n += seen[point[p]] != row
                    seen[point[p]] = row
            bounds[row, part + 1] = n


@kernel
def _carry(
    bounds: np.ndarray,
    point: np.ndarray,
    values: np.ndarray,
    other_bounds: np.ndarray,
    other_point: np.ndarray,
    out: np.ndarray,
    scratch: np.ndarray,  # (points + 1,), filled alike
) -> None:
    fill = scratch[-1]
    for row in range(len(bounds)):
        mine = span(bounds[row, 0], bounds[row, 2])
        for p in mine:
            scratch[point[p]] = values[p]
        for p in span(other_bounds[row, 0], other_bounds[row, 2]):
            out[p] = scratch[other_point[p]]
        for p in mine:
            scratch[point[p]] = fill
