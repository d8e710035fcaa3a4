"""Large images as pyramids that napari can show at once, and that sharpen as pixels arrive."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import cv2
import numpy as np

from napari_stx.gui.layers.lazy_array import LazyArray
from napari_stx.model.array_cache import ArrayCache

Read = Callable[[int, int, slice, slice], np.ndarray]
"""Gives the (z, y, x) pixels of a frame and a level, in rows and columns of that level."""


class Overview(NamedTuple):
    """A level whose pixels are had without reading the images."""

    level: int
    read: Callable[[int, int | None, slice, slice], np.ndarray]
    """Gives (y, x) pixels of a frame and a plane, or with None of the projection."""
    is_quick: bool
    """Whether it has been made already, and so should come before any finer level."""


BLOCK = 512
_PROJECTION = -1  # the plane that stands for the maximum of all
_NEAR_PLANES = 5


class Key(NamedTuple):
    """One flat block, in row `i` and column `j` of its level."""

    frame: int
    plane: int
    level: int
    i: int
    j: int


_cache = ArrayCache(600 * 2**20)
_serial = itertools.count()


class Pyramid:
    """(frame, z, y, x) pixels, read block by block into a cache of bounded size.

    Levels up to `deepest` are read, or are the `overview`, and coarser ones are made from those. A
    draft never waits: it uses what is in the cache, and the blocks that it lacked go into `wanted`.
    """

    def __init__(
        self,
        read: Read,
        shape: tuple[int, int, int, int],
        deepest: int,
        overview: Overview | None = None,
    ) -> None:
        self.shape, self.overview = shape, overview
        self.count = 1 + max(0, math.ceil(math.log2(max(shape[2:]) / BLOCK)))
        self.wanted: dict[int, list[Key]] = {}
        """By level, the blocks that the last draft lacked."""
        self.ahead: list[Key] = []
        """The same blocks in the frames before and after, for a slider that does not flicker."""
        self.on_want: Callable[[], None] | None = None
        """Called after a draft, on any thread. Unset, nobody would fetch, so drafts wait too."""
        self.is_projected = False
        """Whether a draft of any one plane shows the maximum of all. True pixels never do."""
        self._read, self._deepest, self._name = read, deepest, next(_serial)

    def levels(self, frames: bool, planes: bool) -> list[Level]:
        """The arrays for a layer, with or without the axes of frames and planes."""
        return [Level(self, level, (frames, planes)) for level in range(self.count)]

    def sides(self, level: int) -> tuple[int, int]:
        """Rows and columns, padded so that each level is exactly half of the last."""
        top = 2 ** (self.count - 1)
        rows, columns = (-(-side // top) * top // 2**level for side in self.shape[2:])
        return rows, columns

    def window(self, frame: int, level: int, spans: list[range], *, wait: bool) -> np.ndarray:
        """The (z, y, x) pixels in three spans."""
        planes, rows, columns = spans
        if self.is_projected and not wait and len(planes) == 1:
            planes = range(_PROJECTION, _PROJECTION + 1)
        out = np.zeros([len(span) for span in spans], np.float32)
        on_want = None if wait else self.on_want
        missing: list[Key] | None = [] if on_want else None
        for (i, down, into_rows), (j, across, into_columns), (k, plane) in itertools.product(
            _pieces(rows), _pieces(columns), enumerate(planes)
        ):
            key = Key(frame, plane, level, i, j)
            block = self.fetch(key, missing)
            block = self._coarse(key) if block is None else block
            if block is not None:
                out[k, into_rows, into_columns] = block[down, across]
            if missing is not None and level <= self._deepest:
                others = (other for other in (frame - 1, frame + 1) if 0 <= other < self.shape[0])
                self.ahead = [*self.ahead[-40:], *(key._replace(frame=one) for one in others)]
        if on_want:
            self.wanted[level] = missing or []
            on_want()
        return out

    def fetch(self, key: Key, missing: list[Key] | None = None) -> np.ndarray | None:
        """A block, read into the cache. Given `missing`, what must be read goes there instead."""
        if (block := _cache.get((self._name, key))) is not None:
            return block
        rows, columns = (
            slice(k * BLOCK, min((k + 1) * BLOCK, side))
            for k, side in zip((key.i, key.j), self.sides(key.level), strict=True)
        )
        if key.level > self._deepest:
            return self._from_finer(key, rows, columns, missing)
        if missing is not None:
            missing.append(key)
            return None
        if self.overview and key.level == self.overview.level:
            plane = None if key.plane == _PROJECTION else key.plane
            block = np.nan_to_num(self.overview.read(key.frame, plane, rows, columns))
            return _cache.put((self._name, key), block)
        stack = self._read(key.frame, key.level, rows, columns)
        # A whole stack is read either way, but a deep one would crowd the view out of the cache.
        near = range(self.shape[1])[max(0, key.plane - _NEAR_PLANES) : key.plane + _NEAR_PLANES + 1]
        if key.plane == _PROJECTION:
            stack, near = np.fmax.reduce(stack, keepdims=True), range(key.plane, key.plane + 1)
        for plane in sorted(near, key=lambda plane: -abs(plane - key.plane)):
            pixels, block = np.nan_to_num(stack[min(plane, len(stack) - 1)]), _blank(rows, columns)
            block[: pixels.shape[0], : pixels.shape[1]] = pixels
            _cache.put((self._name, key._replace(plane=plane)), block)
        return block

    def _from_finer(
        self, key: Key, rows: slice, columns: slice, missing: list[Key] | None
    ) -> np.ndarray:
        block, before, half = _blank(rows, columns), len(missing or ()), BLOCK // 2
        for a, b in np.ndindex(-(-block.shape[0] // half), -(-block.shape[1] // half)):
            child = key._replace(level=key.level - 1, i=2 * key.i + a, j=2 * key.j + b)
            if (finer := self.fetch(child, missing)) is not None:
                halved = cv2.resize(finer, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
                block[a * half : (a + 1) * half, b * half : (b + 1) * half] = halved
        return block if len(missing or ()) > before else _cache.put((self._name, key), block)

    def _coarse(self, key: Key) -> np.ndarray | None:
        """A stand-in for a block, from the finest level above it that is at hand."""
        for up in range(1, min(self.count - key.level, 9)):
            parent = key._replace(level=key.level + up, i=key.i >> up, j=key.j >> up)
            if (above := _cache.get((self._name, parent))) is not None:
                side = BLOCK >> up
                top, left = key.i % 2**up * side, key.j % 2**up * side
                return above[top : top + side, left : left + side].repeat(2**up, 0).repeat(2**up, 1)
        return None


def _blank(rows: slice, columns: slice) -> np.ndarray:
    return np.zeros((rows.stop - rows.start, columns.stop - columns.start), np.float32)


class Level(LazyArray):
    """One level's true pixels, and as `draft`, what can be shown of them without waiting."""

    def __init__(self, pyramid: Pyramid, level: int, axes: tuple[bool, bool]) -> None:
        def read(box: list[range], wait: bool = True) -> np.ndarray:
            frames = box[0] if axes[0] else range(1)
            spans = [box[-3] if axes[1] else range(1), *box[-2:]]
            pixels = [pyramid.window(frame, level, spans, wait=wait) for frame in frames]
            return np.reshape(pixels, list(map(len, box)))

        shape = (*itertools.compress(pyramid.shape, axes), *pyramid.sides(level))
        super().__init__(read, shape, np.float32)
        self.pyramid, self.draft = pyramid, LazyArray(partial(read, wait=False), shape, np.float32)


def pyramid_of(data: Any) -> Pyramid | None:
    """The pyramid behind a layer's data, if there is one."""
    finest = data[0] if isinstance(data, list) and data else data
    return finest.pyramid if isinstance(finest, Level) else None


def _pieces(span: range) -> Iterator[tuple[int, slice, slice]]:
    """Each block that a span crosses, the part of that block, and where it goes."""
    for index in range(span.start // BLOCK, -(-span.stop // BLOCK)):
        base = index * BLOCK
        low, high = max(span.start, base), min(span.stop, base + BLOCK)
        yield index, slice(low - base, high - base), slice(low - span.start, high - span.start)
