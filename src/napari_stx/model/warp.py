"""An affine map with a deformation field: where a tile's aligned pixels lie in a raw image."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

Window = tuple[slice, slice]
"""Rows and columns, with explicit starts and stops."""


@dataclass(frozen=True, eq=False)
class Warp:
    """Maps a tile's aligned (y, x) pixel to ``matrix @ (y, x, 1) + bend(y, x)`` in a raw image."""

    matrix: np.ndarray = field(default_factory=lambda: np.eye(2, 3))
    dz: float = 0.0
    """Aligned plane z is raw plane z + dz, at pixel (0, 0)."""
    bend: np.ndarray | None = None
    """The deformation field: (2, rows, columns) y, x shifts on nodes `bend_step` pixels apart."""
    bend_step: float = 1.0
    residual_px: float = float("nan")
    """The misalignment that remains, as measured after the fit."""
    arrows: np.ndarray = field(default_factory=lambda: np.zeros((0, 4)))
    """Rows of y, x, dy, dx: the remaining misalignment at places across the tile."""
    flag: str = ""
    """Why this alignment is in doubt, if it is."""
    tilt: tuple[float, float] = (0.0, 0.0)
    """How many planes `dz` grows by with each aligned row, and with each column."""

    def dz_at(self, y: np.ndarray, x: np.ndarray) -> np.ndarray:
        """The raw plane in which aligned plane 0 lies, at aligned positions."""
        return self.dz + self.tilt[0] * y + self.tilt[1] * x

    def focus(self, shape: tuple[int, int]) -> tuple[float, float]:
        """In planes: `dz` in the middle of a tile, and how much it differs between the corners."""
        span = np.multiply(self.tilt, np.subtract(shape, 1))
        return float(self.dz + span.sum() / 2), float(np.abs(span).sum())

    def to_raw(self, y: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The raw positions of aligned positions."""
        (a, b, c), (d, e, f) = self.matrix.tolist()
        raw_y, raw_x = a * y + b * x + c, d * y + e * x + f
        if self.bend is not None:
            dy, dx = interpolate(self.bend, y / self.bend_step, x / self.bend_step)
            raw_y, raw_x = raw_y + dy, raw_x + dx
        return raw_y, raw_x

    def source(self, window: Window, shape: tuple[int, int]) -> Window:
        """The part of a raw image of this shape that `window` draws on. It may be empty."""
        margin = 3 + (0 if self.bend is None else float(np.abs(self.bend).max()))
        corners = [(y, x) for y in _ends(window[0]) for x in _ends(window[1])]
        spans = []
        for (down, across, shift), size in zip(self.matrix.tolist(), shape, strict=True):
            raw = [down * y + across * x + shift for y, x in corners]
            ends = math.floor(min(raw) - margin), math.ceil(max(raw) + margin) + 1
            spans.append(slice(*(min(max(end, 0), int(size)) for end in ends)))
        return spans[0], spans[1]

    def resample(
        self, raw: np.ndarray, source: Window, window: Window, out: np.ndarray | None = None
    ) -> np.ndarray:
        """Aligned float32 (z, y, x) pixels of `window`, from the raw pixels of `source`.

        Pixels that the raw image does not cover are NaN, as are planes from half a plane beyond it.
        """
        shape = len(raw), *(s.stop - s.start for s in window)
        out = np.empty(shape, np.float32) if out is None else out
        if (out.shape, out.dtype, out.flags.carray) != (shape, np.float32, True):
            raise ValueError(
                f"out must be a writable, C-contiguous float32 array of shape {shape}."
            )
        corner = np.array([w.start - s.start for w, s in zip(window, source, strict=True)])
        steps, refocused = np.rint(self.matrix[:, 2]), len(raw) > 1 and any((self.dz, *self.tilt))
        if not raw.size or not out.size:
            out[:] = np.nan
        elif self.bend is None and not refocused and (self.matrix == np.c_[np.eye(2), steps]).all():
            top, left = (corner + steps).astype(int)
            _shift(raw, top, left, out)
        else:
            from napari_stx.model.resampling import resample  # numba is slow to import

            resample(raw, *self._lattice(window, corner, refocused), out)
        return out

    def _lattice(
        self, window: Window, corner: np.ndarray, refocused: bool
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """What `resampling.resample` asks for. Between the bend's nodes the map is bilinear."""
        step = 1024 if self.bend is None else self.bend_step
        down, across = (np.arange(s.start, s.stop) / step for s in window)
        i, j = (np.arange(math.floor(at[0]), math.ceil(at[-1]) + 2) for at in (down, across))
        linear = np.zeros((3, 3, 1, 1))
        linear[0, :, 0, 0] = (*self.tilt, self.dz) if refocused else 0
        linear[1:, :, 0, 0] = self.matrix - ((1, 0, -corner[0]), (0, 1, -corner[1]))
        nodes = linear[:, 0] * (step * i[:, None]) + (linear[:, 1] * (step * j) + linear[:, 2])
        if self.bend is not None:
            nodes[1:] += self.bend.take(i, 1, mode="clip").take(j, 2, mode="clip")
        return nodes, down - i[0], across - j[0]


def _ends(span: slice) -> tuple[int, int]:
    return int(span.start), int(span.stop) - 1


def _shift(raw: np.ndarray, top: int, left: int, out: np.ndarray) -> None:
    """Fill `out` with the raw pixels from a row and column on, and with NaN beyond them."""
    _, rows, columns = out.shape
    part = raw[:, max(top, 0) : max(top + rows, 0), max(left, 0) : max(left + columns, 0)]
    if part.shape != out.shape:
        out[:] = np.nan
    out[:, max(-top, 0) :, max(-left, 0) :][:, : part.shape[1], : part.shape[2]] = part


def interpolate(grids: np.ndarray, y: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Bilinear values of (n, rows, columns) grids at fractional indices, flat beyond the edges."""
    rows, columns = grids.shape[1:]
    y, x = np.broadcast_arrays(np.clip(y, 0, rows - 1), np.clip(x, 0, columns - 1))
    top, left = y.astype(int), x.astype(int)
    bottom, right = np.minimum(top + 1, rows - 1), np.minimum(left + 1, columns - 1)
    flat, down, across = grids.reshape(len(grids), -1), y - top, x - left
    upper, lower = (
        flat.take(row * columns + left, 1) * (1 - across)
        + flat.take(row * columns + right, 1) * across
        for row in (top, bottom)
    )
    return upper * (1 - down) + lower * down
