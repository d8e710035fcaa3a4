"""A multiscale picture that is drawn only where, and as finely as, napari asks."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from napari_stx.gui.layers.lazy_array import LazyArray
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


def _level(draw: Callable[[Patch], np.ndarray], whole: Patch) -> LazyArray:
    """A (y, x, RGBA) array over a patch."""

    def read(box: list[range]) -> np.ndarray:
        rows, columns, channels = box
        if len(rows) * len(columns) > _MOST_PIXELS:
            raise InputError("This layer is drawn for the view: leave its resolution on auto.")
        top, left = whole.top + rows.start * whole.step, whole.left + columns.start * whole.step
        picture = draw(Patch(top, left, whole.step, len(rows), len(columns)))
        return picture[..., channels.start : channels.stop]

    return LazyArray(read, (whole.rows, whole.columns, 4), np.uint8)


def pyramid(draw: Callable[[Patch], np.ndarray], extent: Region, finest: float) -> dict[str, Any]:
    """The data and placement of an image layer over `extent`, with pixels down to `finest`."""
    top, left, bottom, right = extent
    step = max(bottom - top, right - left, 64 * finest) / (_COARSEST - 1)
    rows, columns = (math.ceil(side / step) + 1 for side in (bottom - top, right - left))
    top, left = top - step / 2, left - step / 2
    factors = [2**k for k in range(math.ceil(math.log2(max(step / finest, 2))), -1, -1)]
    levels = [_level(draw, Patch(top, left, step / f, rows * f, columns * f)) for f in factors]
    step /= factors[0]
    return {
        "data": levels,
        "scale": (step, step),
        "translate": (top + step / 2, left + step / 2),
        "rgb": True,
        "multiscale": True,
        "interpolation2d": "linear",
    }
