"""The pairs of close points among a few thousand, as in one window of an image."""

from __future__ import annotations

import numpy as np

from napari_stx.model.jit import kernel


def close_pairs(points: np.ndarray, reach: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The two rows of each pair of (points, axes) within `reach`, once, and their distance.

    It sweeps along the longest axis. For a whole slide, `neighbours.kd_tree` is quicker.
    """
    points = np.asarray(points, float)
    along = points[:, np.ptp(points, axis=0).argmax() if len(points) else 0]
    order = np.argsort(along, kind="stable")
    ends = np.searchsorted(along[order], along[order] + reach, side="right")
    ordered, room = np.ascontiguousarray(points[order]), 8 * len(points)
    while True:
        rows, squares = np.empty((2, room), np.intp), np.empty(room)
        count = _sweep(ordered, ends, float(reach) ** 2, rows, squares)
        if count <= room:
            return order[rows[0, :count]], order[rows[1, :count]], np.sqrt(squares[:count])
        room = count


@kernel
def _sweep(
    points: np.ndarray, ends: np.ndarray, limit: float, rows: np.ndarray, squares: np.ndarray
) -> int:
    """Count the pairs, and note as many as (2, room) `rows` and their `squares` hold."""
    count = 0
    for a in range(len(points)):
        for b in range(a + 1, ends[a]):
            square = 0.0
            for axis in range(points.shape[1]):
                step = points[a, axis] - points[b, axis]
                square += step * step
            if square <= limit:
                if count < len(squares):
                    rows[0, count], rows[1, count], squares[count] = a, b, square
                count += 1
    return count
