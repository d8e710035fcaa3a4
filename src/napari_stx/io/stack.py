"""Lazy (z, y, x) pixels of image files."""

from __future__ import annotations

import mmap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from dask.tokenize import tokenize

from napari_stx.io import formats
from napari_stx.io.formats.header import PixelSource
from napari_stx.model.errors import InputError
from napari_stx.model.warp import Window

Projection = Literal["none", "max", "mean"]


class Orientation(NamedTuple):
    """How to lay the camera's frame on the stage's: transpose first, then flip."""

    transpose: bool = False
    flip_rows: bool = False
    flip_columns: bool = False


class Plane(NamedTuple):
    """One plane: a frame, or the brightest of a picture's colours."""

    source: PixelSource
    frames: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Stack:
    """Reads only what is sliced, holds no open file, and can be pickled."""

    planes: tuple[Plane, ...]
    projection: Projection = "none"
    orientation: Orientation = Orientation()  # noqa: RUF009
    padded_to: tuple[int, int, int] | None = None
    """A larger shape to fill, with `fill` after the last plane, row and column."""
    fill: float = 0
    ndim = 3

    @property
    def shape(self) -> tuple[int, int, int]:
        """Planes, rows and columns."""
        return self.padded_to or self._imaged

    @property
    def _imaged(self) -> tuple[int, int, int]:
        rows, columns = self.planes[0].source.shape[:: -1 if self.orientation.transpose else 1]
        return len(self.planes) if self.projection == "none" else 1, rows, columns

    @property
    def dtype(self) -> np.dtype:
        """The file's type in this machine's byte order."""
        stored = np.dtype(self.planes[0].source.dtype).newbyteorder("=")
        if self.projection == "mean" or np.isnan(self.fill):
            return np.dtype(np.float32)
        return np.dtype(np.uint8) if stored.kind == "b" else stored

    def __len__(self) -> int:
        return self.shape[0]

    def __dask_tokenize__(self) -> tuple[Any, ...]:
        planes = [(s.path, s.stamp, s.detail, s.shape, s.dtype, f) for s, f in self.planes]
        token = "napari_stx.Stack", repr(planes), self.projection, tuple(self.orientation)
        return (*token, self.padded_to, repr(self.fill)) if self.padded_to else token

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def to_dask(self) -> Any:
        """As a dask array; (y, x) if it has one plane."""
        import dask.array as da

        meta: Any = np.empty((0, 0, 0), self.dtype)
        name = f"image-{tokenize(self)}"
        data = da.from_array(self, (-1, 2048, 2048), name=name, meta=meta, fancy=False)
        return data[0] if len(self) == 1 else data

    def __getitem__(self, key: Any) -> np.ndarray:
        key = key if isinstance(key, tuple) else (key,)
        if len(key) > 3 or not all(isinstance(k, slice | int | np.integer) for k in key):
            return self[:][key]
        key += (slice(None),) * (3 - len(key))
        picked = [range(n)[k] for n, k in zip(self.shape, key, strict=True)]
        z, y, x = (p if isinstance(p, range) else range(p, p + 1) for p in picked)
        out = np.empty((len(z), len(y), len(x)), self.dtype)
        if self.padded_to:
            out[:] = self.fill
            imaged = replace(self, padded_to=None)
            targets, sources = zip(*map(_imaged_part, (z, y, x), imaged.shape), strict=True)
            out[targets] = imaged[sources]
        elif out.size and self.projection == "none":
            for at, pixels in enumerate(self._read([self.planes[i] for i in z], y, x)):
                out[at] = pixels
        elif out.size:
            merge = np.maximum if self.projection == "max" else np.add
            for at, pixels in enumerate(self._read(self.planes, y, x)):
                out[0] = merge(out[0], pixels) if at else pixels
            if self.projection == "mean":
                out /= len(self.planes)
        return out[tuple(slice(None) if isinstance(p, range) else 0 for p in picked)]

    def mapped(self) -> list[np.ndarray] | None:
        """All planes as read-only views of their one file, if it holds them just as they are used.

        That saves a copy. The file stays open for as long as any of them is kept.
        """
        source, plain = self.planes[0].source, Stack(self.planes)
        layout = self.shape, self.dtype, self.orientation
        if (
            layout != (plain.shape, np.dtype(source.dtype), plain.orientation)
            or source.strides != (source.shape[1] * self.dtype.itemsize, self.dtype.itemsize)
            or any(one.source != source or len(one.frames) > 1 for one in self.planes)
        ):
            return None
        try:
            with Path(source.path).open("rb") as file:
                raw = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            views = [np.ndarray(source.shape, self.dtype, raw, at) for _, (at,) in self.planes]
        except (OSError, TypeError, ValueError):
            return None  # reading it in the usual way says what is wrong
        return views if all(view.flags.aligned for view in views) else None

    def _read(self, planes: Sequence[Plane], y: range, x: range) -> Iterator[np.ndarray]:
        windows, steps = [], []
        for side, size, flip in zip((y, x), self.shape[1:], self.orientation[1:], strict=True):
            ends = [size - 1 - end if flip else end for end in (side[0], side[-1])]
            windows.append(slice(min(ends), max(ends) + 1))
            steps.append(slice(None, None, -side.step if flip else side.step))
        rows, columns = windows[::-1] if self.orientation.transpose else windows
        for source, group in groupby(planes, lambda plane: plane.source):
            wanted = [plane.frames for plane in group]
            found = _frames(source, [f for frames in wanted for f in frames], (rows, columns))
            for frames in wanted:
                pixels = next(found)
                for _ in frames[1:]:
                    pixels = np.maximum(pixels, next(found))
                yield (pixels.T if self.orientation.transpose else pixels)[tuple(steps)]
            next(found, None)  # Lets the reader close its file.


def _imaged_part(wanted: range, size: int) -> tuple[slice, slice]:
    """The indices below `size`: where they stand among those wanted, and as a slice of the axis."""
    count = sum(index < size for index in wanted)
    where = slice(count) if wanted.step > 0 else slice(len(wanted) - count, None)
    kept = wanted[where]
    source = slice(kept.start, kept.stop if kept.stop >= 0 else None, kept.step)
    return where, source if kept else slice(0)


def _frames(source: PixelSource, frames: list[int], window: Window) -> Iterator[np.ndarray]:
    try:
        if source.strides is None:
            reader = formats.module(source.kind, source.path)
            yield from reader.read(source.restamped(), frames, window)
            return
        with Path(source.path).open("rb") as file:
            for frame in frames:
                # A map for each plane, unmapped with its last view, keeps resident memory small.
                raw = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                yield np.ndarray(source.shape, source.dtype, raw, frame, source.strides)[window]
    except (InputError, MemoryError):
        raise
    except FileNotFoundError as error:
        raise InputError(f"{source.path} is missing: restore it, or connect its disk.") from error
    except (NotImplementedError, ImportError) as error:  # or a codec that is not built in
        raise formats.unreadable(source.path, error) from error
    except Exception as error:  # Codecs fail in every way on a damaged file.
        raise formats.corrupt(source.path, source.name, error) from error
