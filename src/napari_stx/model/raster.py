"""Images and label masks placed in the common frame."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from napari_stx.model.errors import InputError

Array: TypeAlias = Any
"""A NumPy, dask or zarr array, or anything else with shape, dtype, ndim and slicing."""


def load(array: Array) -> np.ndarray:
    """The pixels of a lazy array, read in the calling thread."""
    if hasattr(array, "compute"):
        from dask.local import get_sync  # naming the scheduler would import distributed

        array = array.compute(scheduler=get_sync)
    return np.asarray(array)


@dataclass(frozen=True, eq=False)
class Raster:
    """A (y, x) or (z, y, x) array whose pixel (0, 0) has its centre at `origin_um`."""

    data: Array
    pixel_um: float = 1.0
    plane_um: float = 1.0
    origin_um: tuple[float, float] = (0.0, 0.0)
    coarser: tuple[Array, ...] = ()
    """Copies halved in y and x again and again, for viewing, where they are stored."""
    floor_um: float = 0.0
    """The z of a volume's first plane."""
    rgb: bool = False
    """Whether the array is (y, x, 3), with colours on its last axis."""
    boxes: np.ndarray | None = field(default=None, init=False, repr=False)
    """Rows of top, left, bottom and right in pixels, beyond which all is 0 or NaN; None if unknown.

    `within` sets them, and `dataclasses.replace` drops them, so they never describe other data.
    """

    def within(self, boxes: Any) -> Raster:
        """The same raster, known to hold nothing beyond these boxes."""
        raster = replace(self)
        if boxes is not None:
            shape = self.data.shape[: self.data.ndim - self.rgb][-2:]
            boxes = np.reshape(boxes, (-1, 4)).clip(0, shape * 2).astype(np.int64)
            object.__setattr__(raster, "boxes", boxes[(boxes[:, :2] < boxes[:, 2:]).all(1)])
        return raster

    def occupied(self, side: int, halo: int = 0) -> np.ndarray:
        """Which squares of `side` pixels may have anything within `halo` pixels of them."""
        shape = self.data.shape[: self.data.ndim - self.rgb][-2:]
        out = np.full([-(-n // side) for n in shape], self.boxes is None)
        if self.boxes is not None:
            first, last = (self.boxes[:, :2] - halo).clip(0), self.boxes[:, 2:] + halo - 1
            for low, high in zip(first // side, last // side + 1, strict=True):
                out[low[0] : high[0], low[1] : high[1]] = True
        return out

    @property
    def scale(self) -> tuple[float, ...]:
        """The step along each axis of space."""
        return (self.plane_um, self.pixel_um, self.pixel_um)[self.rgb - self.data.ndim :]

    @property
    def translate(self) -> tuple[float, ...]:
        """The first pixel's position along each axis of space."""
        return (self.floor_um, *self.origin_um)[self.rgb - self.data.ndim :]

    def cropped(self, region: Sequence[float] | None) -> Raster:
        """The part within a top, left, bottom and right, in the common frame."""
        if region is None:
            return self
        colours = (slice(None),) * self.rgb
        shape = self.data.shape[: self.data.ndim - self.rgb][-2:]
        corners = (np.reshape(region, (2, 2)) - self.origin_um) / self.pixel_um
        (top, left), (bottom, right) = np.clip(np.ceil(corners), 0, shape).astype(int)
        y, x = np.add(self.origin_um, np.multiply((top, left), self.pixel_um)).tolist()
        data = self.data[(..., slice(top, bottom), slice(left, right), *colours)]
        boxes = None if self.boxes is None else self.boxes - (top, left, top, left)
        return replace(self, data=data, origin_um=(y, x), coarser=()).within(boxes)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(load(self.data), dtype, copy=copy)


def as_raster(image: Raster | Array) -> Raster:
    """A plain array becomes a raster whose lengths are pixels."""
    raster = image if isinstance(image, Raster) else Raster(image)
    shape = np.shape(raster.data)
    if len(shape) not in (2, 3):
        raise InputError(f"The image has shape {shape}: give an array of (y, x) or (z, y, x).")
    if len(shape) == 3 and shape[2] in (3, 4) and min(shape[:2]) > 4:
        raise InputError(f"The image has shape {shape}, as if in colour: give one channel of it.")
    return raster


@dataclass(frozen=True, eq=False)
class Masks:
    """Label images on one grid. A nucleus has its cell's id, and 0 is background."""

    nuclei: Raster | None = None
    cells: Raster | None = None
    bodies: Raster | None = None
    """What shows of each cell in the images. Unlike `cells`, it does not bound the cell."""

    @property
    def widest(self) -> Raster:
        """The cells if they are known, or else the nuclei."""
        raster = self.cells or self.nuclei
        if raster is None:
            raise InputError("The masks hold neither nuclei nor cells: give one of them.")
        return raster

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.widest.__array__(dtype, copy)


def as_masks(masks: Masks | Raster | Array) -> Masks:
    """A plain label image is taken as nuclei."""
    return masks if isinstance(masks, Masks) else Masks(nuclei=as_raster(masks))
