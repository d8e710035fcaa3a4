"""Pairs of (y, x) points that lie near each other, found through a grid of cells."""

from __future__ import annotations

import numpy as np

from napari_stx.model.jit import kernel


def neighbours(a: np.ndarray, b: np.ndarray, radius: float) -> tuple[np.ndarray, np.ndarray]:
    """The indices of all pairs from `a` to `b` that differ by `radius` at most on both axes."""
    return _search(a, b, radius, False)


def pairs_within(points: np.ndarray, radius: float) -> tuple[np.ndarray, np.ndarray]:
    """The same within one set: each pair once, with the lower index first."""
    return _search(points, points, radius, True)


def distinct(
    points: np.ndarray, strength: np.ndarray, radius: float
) -> tuple[np.ndarray, np.ndarray]:
    """The index of one point for each object, the brightest first, and how many points it has.

    An object that shows in many images would otherwise turn one chance match into many.
    """
    i, j = pairs_within(points, radius)
    ends, first, second = np.concatenate([i, j]), strength[i], strength[j]
    total = strength + np.bincount(ends, np.concatenate([second, first]), len(points))
    kept = np.flatnonzero(np.bincount(np.where(second > first, i, j), minlength=len(points)) == 0)
    kept = kept[np.argsort(-total[kept], kind="stable")]
    return kept, np.bincount(ends, minlength=len(points))[kept] + 1


def _search(
    a: np.ndarray, b: np.ndarray, radius: float, once: bool
) -> tuple[np.ndarray, np.ndarray]:
    if not len(a) or not len(b):
        return np.zeros(0, np.intp), np.zeros(0, np.intp)
    a, b = (np.require(points, float, ["C", "W"]) for points in (a, b))
    top, left = (float(axis.min()) for axis in b.T)
    height, width = b[:, 0].max() - top + radius, b[:, 1].max() - left + radius
    side = max(radius, np.sqrt(height * width / len(b)), (height + width) / len(b))
    rows, columns = int(height / side) + 1, int(width / side) + 1
    grid = top, left, 1 / float(side), rows, columns
    room = int(len(a) * (4 + min(8 * radius**2 / (height * width), 1) * len(b)))
    order, ordered = np.empty(len(b), np.intp), np.empty_like(b)
    while True:
        starts, pairs = np.zeros(rows * columns + 2, np.intp), np.empty((2, room + 1), np.intp)
        count = _fill_pairs(a, b, float(radius), once, grid, starts, order, ordered, pairs)
        if count <= room:
            return pairs[0, :count], pairs[1, :count]
        room = count


@kernel(error_model="numpy")
def _fill_pairs(
    a: np.ndarray,
    b: np.ndarray,
    radius: float,
    once: bool,
    grid: tuple[float, float, float, int, int],
    starts: np.ndarray,
    order: np.ndarray,
    ordered: np.ndarray,
    pairs: np.ndarray,
) -> int:
    """Sort `b` by cell into `ordered`, count the pairs, and note as many as there is room for."""
    top, left, scale, rows, columns = grid
    for j in range(len(b)):
        starts[int((b[j, 0] - top) * scale) * columns + int((b[j, 1] - left) * scale) + 2] += 1
    for cell in range(2, len(starts)):
        starts[cell] += starts[cell - 1]
    for j in range(len(b)):
        cell = int((b[j, 0] - top) * scale) * columns + int((b[j, 1] - left) * scale) + 1
        at = starts[cell]
        order[at], ordered[at, 0], ordered[at, 1], starts[cell] = j, b[j, 0], b[j, 1], at + 1
    count, last, points = 0, pairs.shape[1] - 1, ordered if once else a
    for i in range(len(points)):
        y, x = points[i, 0], points[i, 1]
        west = min(max(int((x - radius - left) * scale), 0), columns - 1)
        east = min(max(int((x + radius - left) * scale), 0), columns - 1)
        north = max(int((y - (0.0 if once else radius) - top) * scale), 0)
        for row in range(north, min(int((y + radius - top) * scale) + 1, rows)):
            start = max(starts[row * columns + west], i + 1 if once else 0)
            for k in range(start, starts[row * columns + east + 1]):
                # Each candidate is written, and the next overwrites it if it was too far.
                at = min(count, last)
                pairs[0, at] = min(order[i], order[k]) if once else i
                pairs[1, at] = max(order[i], order[k]) if once else order[k]
                count += max(abs(ordered[k, 0] - y), abs(ordered[k, 1] - x)) <= radius
    return count
