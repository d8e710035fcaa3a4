"""Small copies of the tiles' raw images, from which a slide is shown without reading it.

A project keeps a file for each stack, named by a digest of where its pixels lie and of when they
were written, so none is ever out of date. They are as the camera saw them, and are placed by
whichever registration is current. One that is missing or damaged is made again when it is needed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np

from napari_stx.model.array_cache import ArrayCache
from napari_stx.model.experiment import Image, Tile
from napari_stx.model.mosaic import owner
from napari_stx.model.raster import Array, load
from napari_stx.model.tasks import Arrays
from napari_stx.model.warp import Warp, Window
from napari_stx.model.work import current

OVERVIEWS = "overviews"
"""Their folder in a project."""

_FORMAT = 1
_SIDE = 128  # about so many pixels across, at which 100 tiles fill a screen
_COARSEST_LEVEL = 4
_ROWS_READ = 4  # of those under each pixel of an overview
_STRIP_BYTES = 2**26
_unsaved = ArrayCache(2**28)  # or each block and plane of a view would read its stacks again


def overview_level(shape: Sequence[int]) -> int:
    """How many times an image of this shape is halved for its overview."""
    return min(max(round(math.log2(max(shape[-2:]) / _SIDE)), 1), _COARSEST_LEVEL)


def keep_overview(stack: Array, planes: Sequence[np.ndarray] | np.ndarray, window: Window) -> None:
    """Give the project a stack's overview, from a `window` of its planes that has just been read.

    A stack that is read in several windows is read again, in part, with the first of them.
    """
    overviews = TileOverviews(current().overviews)
    if window[0].start or window[1].start or (path := overviews.path(stack)) is None:
        return
    if not path.exists():
        is_whole = (len(planes), *planes[0].shape) == tuple(stack.shape)
        _save(path, _make(stack, planes if is_whole else None))


@dataclass(frozen=True)
class TileOverviews:
    """Those in a project's `folder`. With none, or one that is read-only, they stay in memory."""

    folder: Path | None = None

    def has(self, stack: Array) -> bool:
        return bool((path := self.path(stack)) and path.exists())

    def path(self, stack: Array) -> Path | None:
        return self.folder and self.folder / f"{_digest(stack)}.npz"

    def sample(self, stack: Array, projected: bool) -> np.ndarray | None:
        """Unshrunk (y, x) pixels amid the middle plane or the projection, if they are kept."""
        samples = self._stored(stack, "samples")
        return None if samples is None else samples[-projected]

    def shrunk(self, stack: Array) -> np.ndarray:
        """(z, y, x): the planes of a stack's overview, and after several, their maximum."""
        if (found := self._stored(stack, "planes")) is not None:
            return found
        if (found := _unsaved.get(name := (self.folder, _digest(stack)))) is not None:
            return found
        made = _make(stack)
        # A folder that held only overviews could not become a project.
        path = self.path(stack)
        if path and (path.parent.parent / "project.json").exists() and _save(path, made):
            return made["planes"]
        return _unsaved.put(name, made["planes"])

    def placed(
        self, tiles: Sequence[Tile], image: Image, plane: int | None, y: np.ndarray, x: np.ndarray
    ) -> np.ndarray:
        """An aligned plane, or with None the projection, at rows and columns of the mosaic.

        It is NaN where no tile has the image. Deformations are too small to show, and are left out.
        """
        out = np.full((len(y), len(x)), np.nan, np.float32)
        owners = owner(tiles, y[:, None], x[None, :])
        for index in np.flatnonzero(np.bincount(owners.ravel() + 1)[1:]).tolist():
            tile, mine = tiles[index], owners == index
            i, j = np.flatnonzero(mine.any(1)), np.flatnonzero(mine.any(0))
            part = np.s_[i[0] : i[-1] + 1, j[0] : j[-1] + 1]
            rows, columns = y[part[0], None] - tile.origin[0], x[part[1]] - tile.origin[1]
            pixels = self._aligned(tile, image, plane, rows, columns)
            np.copyto(out[part], pixels, where=mine[part] & ~tile.lacks(image, rows, columns))
        return out

    def _aligned(
        self, tile: Tile, image: Image, plane: int | None, y: np.ndarray, x: np.ndarray
    ) -> np.ndarray:
        stack, warp = tile.stacks[image], replace(tile.warps.get(image) or Warp(), bend=None)
        z = 0 if plane is None else round(plane + warp.focus(tile.shape)[0])
        small = self.shrunk(stack)[-1 if plane is None else min(max(z, 0), stack.shape[0] - 1)]
        factor = 2 ** overview_level(stack.shape)
        rows, columns = (((at + 0.5) / factor - 0.5).astype("f4") for at in warp.to_raw(y, x))
        edge = cv2.BORDER_REPLICATE
        return cv2.remap(small.astype("f4"), columns, rows, cv2.INTER_LINEAR, borderMode=edge)

    def _stored(self, stack: Array, name: str) -> np.ndarray | None:
        if path := self.path(stack):
            # Damage raises a dozen kinds of error in zipfile and NumPy.
            with suppress(Exception), path.open("rb") as file:
                return np.load(file)[name]
        return None


def _digest(stack: Array) -> str:
    from dask.tokenize import tokenize

    return tokenize(stack, _FORMAT)


def _make(stack: Array, planes: Sequence[np.ndarray] | np.ndarray | None = None) -> Arrays:
    """The overview of a stack, which is read strip by strip unless its `planes` are given."""
    depth, height, width = stack.shape
    factor = 2 ** overview_level(stack.shape)
    step = max(factor // _ROWS_READ, 1)
    rows = factor * max(_STRIP_BYTES // (depth * width * factor), 1)

    def read(*window: slice) -> list[np.ndarray]:
        found = load(stack[:, *window]) if planes is None else [one[window] for one in planes]
        return _with_projection(found)

    strips = [
        [_means(one, factor // step, factor) for one in read(*np.s_[top : top + rows : step, :])]
        for top in range(min(step // 2, height - 1), height, rows)
    ]
    small = np.concatenate(strips, axis=1)
    side = min(_SIDE, max(height, width) // 2 + 1)
    middle = read(*(slice(max((n - side) // 2, 0), (n + side) // 2) for n in (height, width)))
    return {
        "planes": np.rint(small).astype(np.uint16) if stack.dtype == np.uint16 else small,
        "samples": np.array([middle[depth // 2], *middle[depth:]]),
    }


def _with_projection(planes: Sequence[np.ndarray] | np.ndarray) -> list[np.ndarray]:
    if len(planes) == 1:
        return list(planes)
    brightest = np.array(planes[0])
    for plane in planes[1:]:
        np.fmax(brightest, plane, out=brightest)
    return [*planes, brightest]


def _means(pixels: np.ndarray, down: int, across: int) -> np.ndarray:
    """Of blocks of so many rows and columns. The last are filled up with the edge's pixels."""
    total = np.zeros((-(-len(pixels) // down), pixels.shape[1]), np.float32)
    for row in range(down):
        some = pixels[row::down]
        total[: len(some)] += some
        total[len(some) :] += pixels[-1]
    padded = cv2.copyMakeBorder(total, 0, 0, 0, -total.shape[1] % across, cv2.BORDER_REPLICATE)
    return padded.reshape(len(total), -1, across) @ np.full(across, 1 / (down * across), "f4")


def _save(path: Path, overview: Arrays) -> bool:
    """In place: whoever finds half a file takes it for damaged, and makes the same one."""
    with suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        np.savez(path, **overview)  # type: ignore[arg-type]
        return True
    return False
