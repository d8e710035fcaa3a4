"""Cutting the last two axes of an image into windows, and giving them halos.

A kernel sees a chunk's window, and keeps what has its centre in the chunk's core. The cores cover
the image once, so each detection belongs to one chunk.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from napari_stx.model.labels import windows
from napari_stx.model.warp import Window

__all__ = [
    "Chunk",
    "Window",
    "central_window",
    "even_windows",
    "points_by_window",
    "windows",
    "with_halo",
]


class Chunk(NamedTuple):
    """A core, and the window of that core with its halo, both in the image's pixels."""

    core: Window
    window: Window

    @property
    def corner(self) -> tuple[int, int]:
        """The first row and column of the window."""
        return self.window[0].start, self.window[1].start

    @property
    def inner(self) -> Window:
        """The core in the window's pixels."""
        (y, x), (top, left) = self.core, self.corner
        return slice(y.start - top, y.stop - top), slice(x.start - left, x.stop - left)

    def holds(self, y: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Which positions lie on a pixel of the core. Pixel centres are whole numbers."""
        rows, columns = self.core
        down = (y >= rows.start - 0.5) & (y < rows.stop - 0.5)
        return down & (x >= columns.start - 0.5) & (x < columns.stop - 0.5)


def with_halo(core: Window, halo: int, shape: Sequence[int], align: int = 1) -> Chunk:
    """A core with `halo` pixels around it, out to multiples of `align`, within the image."""
    y, x = (
        slice(
            max(0, (s.start - halo) // align * align), min(n, -(-(s.stop + halo) // align) * align)
        )
        for s, n in zip(core, shape[-2:], strict=True)
    )
    return Chunk(core, (y, x))


def even_windows(shape: Sequence[int], side: int, align: int | None = None) -> list[Window]:
    """Windows of nearly equal size, about `side` across at most, row by row.

    With `align`, all edges lie on its multiples, and the pixels beyond the last are left out.
    """

    def spans(length: int) -> list[slice]:
        cuts = np.linspace(0, length // (align or 1), -(-length // side) + 1)
        edges = cuts.astype(int) * align if align else cuts.round().astype(int)
        return [slice(start, stop) for start, stop in pairwise(edges.tolist()) if stop > start]

    return list(product(spans(shape[-2]), spans(shape[-1])))


def central_window(shape: Sequence[int], side: int) -> Window:
    """The middle of an image, at most `side` across (an even number)."""
    y, x = (slice(max(n // 2 - side // 2, 0), min(n // 2 + side // 2, n)) for n in shape[-2:])
    return y, x


def points_by_window(
    yx: np.ndarray, shape: Sequence[int], side: int, halo: float
) -> Iterator[tuple[Window, np.ndarray]]:
    """Each of `windows` that has any of the (points, 2) within `halo` pixels, and their rows."""
    height, width = shape[-2:]
    by_row = np.argsort(yx[:, 0], kind="stable")
    ys = yx[by_row, 0]
    for top in range(0, height, side):
        band = by_row[slice(*np.searchsorted(ys, (top - halo, top + side + halo)))]
        band = band[np.argsort(yx[band, 1], kind="stable")]
        xs = yx[band, 1]
        for left in range(0, width, side):
            rows = band[slice(*np.searchsorted(xs, (left - halo, left + side + halo)))]
            if len(rows):
                yield np.s_[top : min(top + side, height), left : min(left + side, width)], rows
