"""An array that holds no pixels, and reads those that are asked for."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np


class LazyArray:
    """Takes integers and slices as indices. `read` gives the box that has a range on each axis."""

    def __init__(
        self, read: Callable[[list[range]], np.ndarray], shape: tuple[int, ...], dtype: type
    ) -> None:
        self._read, self.shape, self.dtype = read, shape, np.dtype(dtype)
        self.ndim, self.size = len(shape), math.prod(shape)

    def __getitem__(self, key: Any) -> np.ndarray:
        key = list(key) if isinstance(key, tuple) else [key]
        if ... not in key:
            key.append(...)
        at = key.index(...)
        key[at : at + 1] = [slice(None)] * (self.ndim - len(key) + 1)
        picks = [range(size)[part] for part, size in zip(key, self.shape, strict=True)]
        box = [_span(pick if isinstance(pick, range) else range(pick, pick + 1)) for pick in picks]
        within = (slice(None, None, pick.step) if isinstance(pick, range) else 0 for pick in picks)
        pixels = self._read(box) if all(box) else np.zeros(list(map(len, box)), self.dtype)
        return pixels[tuple(within)]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[...], dtype)


def _span(pick: range) -> range:
    return range(min(pick[0], pick[-1]), max(pick[0], pick[-1]) + 1) if pick else range(0)
