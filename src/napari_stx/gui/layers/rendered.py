"""A multiscale picture that is drawn only where, and as finely as, napari asks."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from napari_stx.model.errors import InputError
from napari_stx.model.experiment import Region

_COARSEST = 96
_MOST_PIXELS = 100_000_000


class Patch(NamedTuple):
    """A grid of square pixels, from the top left corner of the first."""

    top: float
    left: float
    step: float
    rows: int
    columns: int

    def grown(self, pixels: float = 0) -> Region:
        """The region that it covers, with a margin."""
        margin = pixels * self.step
        bottom, right = self.top + self.rows * self.step, self.left + self.columns * self.step
        return self.top - margin, self.left - margin, bottom + margin, right + margin


class Level:
    """One level of the pyramid: a (y, x, RGBA) array that holds no pixels."""

    dtype = np.dtype(np.uint8)
    ndim = 3

    def __init__(self, draw: Callable[[Patch], np.ndarray], whole: Patch) -> None:
        self._draw, self._whole = draw, whole
        self.shape = whole.rows, whole.columns, 4
        self.size = math.prod(self.shape)

    def __getitem__(self, key: Any) -> np.ndarray:
        spans, rest = split_key(key, self.shape)
        (rows, columns, _), (top, left, step, *_) = spans, self._whole
        if len(rows) * len(columns) > _MOST_PIXELS:
            raise InputError("This layer is drawn for the view: leave its resolution on auto.")
        top, left = top + rows.start * step, left + columns.start * step
        if not (rows and columns):
            return np.zeros((len(rows), len(columns), 4), np.uint8)[rest]
        picture = self._draw(Patch(top, left, step, len(rows), len(columns)))
        return picture[..., spans[2].start : spans[2].stop][rest]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


def split_key(key: Any, shape: tuple[int, ...]) -> tuple[list[range], tuple[Any, ...]]:
    """The box that an index of integers and slices reads, and the index to apply to that box."""
    key = list(key) if isinstance(key, tuple) else [key]
    if ... not in key:
        key.append(...)
    at = key.index(...)
    key[at : at + 1] = [slice(None)] * (len(shape) - len(key) + 1)
    spans: list[range] = []
    rest: list[Any] = []
    for part, size in zip(key, shape, strict=True):
        picked = range(size)[part]
        if isinstance(picked, range):
            ends = sorted((picked[0], picked[-1])) if picked else (0, -1)
            spans.append(range(ends[0], ends[1] + 1))
            rest.append(slice(None, None, picked.step))
        else:
            spans.append(range(picked, picked + 1))
            rest.append(0)
    return spans, tuple(rest)


def pyramid(draw: Callable[[Patch], np.ndarray], extent: Region, finest: float) -> dict[str, Any]:
    """The data and placement of an image layer over `extent`, with pixels down to `finest`."""
    top, left, bottom, right = extent
    step = max(bottom - top, right - left, 64 * finest) / (_COARSEST - 1)
    rows, columns = (math.ceil(side / step) + 1 for side in (bottom - top, right - left))
    top, left = top - step / 2, left - step / 2
    factors = [2**k for k in range(math.ceil(math.log2(max(step / finest, 2))), -1, -1)]
    levels = [Level(draw, Patch(top, left, step / f, rows * f, columns * f)) for f in factors]
    step /= factors[0]
    return {
        "data": levels,
        "scale": (step, step),
        "translate": (top + step / 2, left + step / 2),
        "rgb": True,
        "multiscale": True,
        "interpolation2d": "linear",
    }
