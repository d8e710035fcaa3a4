"""A small picture of a tissue to plot cells on: from an image, or drawn from molecules or cells."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import cv2
import numpy as np

from napari_stx.model.molecule_table import MoleculeTable
from napari_stx.model.raster import Raster, load
from napari_stx.model.work import track

Box = tuple[np.ndarray, np.ndarray]
"""The least (x, y) and the greatest."""

SIDE = 2000
"""Pixels across the tissue at most, as in Space Ranger's picture."""
_BLOCK = 2048
_BLACK, _GREY, _WHITE = 0, 200, 255


@dataclass(frozen=True)
class Backdrop:
    """8-bit pixels, grey or RGB, the first of which has its centre at the (x, y) of `corner`."""

    pixels: np.ndarray
    corner: np.ndarray
    step: float
    glass: int
    """The grey of what lies around it."""
    drawn: bool = False
    """Whether it is no image from a microscope."""


def level_under(raster: Raster, box: Box) -> Raster:
    """The part of an image within a box, at the coarsest stored level that is fine enough."""
    (left, top), (right, bottom) = box
    step, level = max(right - left, bottom - top) / SIDE, raster
    for power, data in enumerate(raster.coarser, 1):
        if (pixel := raster.pixel_um * 2**power) <= step:
            y, x = np.add(raster.origin_um, (pixel - raster.pixel_um) / 2).tolist()
            level = Raster(data, pixel, origin_um=(y, x), rgb=raster.rgb)
    return level.cropped((top, left, bottom, right))


def pixels_held(raster: Raster) -> int:
    """In one plane, without the glass that is known to be empty."""
    whole = int(np.prod(_shape(raster)))
    return min(whole, int(raster.occupied(_BLOCK).sum()) * _BLOCK**2)


def _shape(raster: Raster) -> tuple[int, ...]:
    return tuple(raster.data.shape[: raster.data.ndim - raster.rgb][-2:])


def of_image(raster: Raster) -> Backdrop:
    """Means over squares of pixels, of the maximum over planes. A stain is light on black."""
    shape = _shape(raster)
    factor = -(-max(shape) // SIDE)
    colours, side = (slice(3),) * raster.rgb, factor * -(-_BLOCK // factor)
    small = np.full([-(-n // factor) for n in shape] + [3] * raster.rgb, np.nan, np.float32)
    occupied = raster.occupied(side)
    corners = itertools.product(*(range(0, n, side) for n in shape))
    for y, x in track([at for at in corners if occupied[at[0] // side, at[1] // side]], "Reading"):
        block = load(raster.data[(..., slice(y, y + side), slice(x, x + side), *colours)])
        block = np.fmax.reduce(block) if block.ndim == 3 and not raster.rgb else block
        rows, columns = (-(-n // factor) for n in block.shape[:2])
        below, beside = rows * factor - block.shape[0], columns * factor - block.shape[1]
        block = cv2.copyMakeBorder(block.astype("f4"), 0, below, 0, beside, cv2.BORDER_REPLICATE)
        small[y // factor :, x // factor :][:rows, :columns] = cv2.resize(
            block, (columns, rows), interpolation=cv2.INTER_AREA
        )
    if raster.rgb:
        top = float(np.nanmax(small, initial=0))
        white = _WHITE if raster.data.dtype == np.uint8 else 1 if top <= 1 else max(top, _WHITE)
        pixels, glass = _as_bytes(np.nan_to_num(small / white, nan=1)), _WHITE
    else:
        pixels, glass = _stretched(small), _BLACK
    corner = np.add(raster.origin_um[::-1], (factor - 1) / 2 * raster.pixel_um)
    return Backdrop(pixels, corner, raster.pixel_um * factor, glass)


def of_molecules(molecules: MoleculeTable, box: Box, diameter: float) -> Backdrop:
    """Their density, light on black, smoothed over a small part of a cell's `diameter`."""
    step, (columns, rows) = _grid(box, diameter)
    counts = np.zeros(rows * columns, np.int64)
    for part in molecules.parts(["x", "y"]):
        j, i = np.rint((part.to_numpy() - box[0]) / step).T
        inside = (j >= 0) & (j < columns) & (i >= 0) & (i < rows)
        counts += np.bincount((i * columns + j)[inside].astype(np.int64), minlength=len(counts))
    image = counts.reshape(rows, columns).astype(np.float32)
    density = cv2.GaussianBlur(image, (0, 0), max(diameter / 10 / step, 0.5))
    return Backdrop(_stretched(density), box[0], step, _BLACK, drawn=True)


def of_cells(xy: np.ndarray, box: Box, diameter: float) -> Backdrop:
    """A grey disc for each, on white: without a `color`, scanpy draws nothing on a picture."""
    step, (columns, rows) = _grid(box, diameter)
    free = np.ones((rows, columns), np.uint8)
    free[tuple(np.rint((xy - box[0]) / step).astype(int).T[::-1])] = 0
    covered = cv2.distanceTransform(free, cv2.DIST_L2, 5) <= diameter / 2 / step
    pixels = np.where(covered, _GREY, _WHITE).astype(np.uint8)
    return Backdrop(pixels, box[0], step, _WHITE, drawn=True)


def _grid(box: Box, diameter: float) -> tuple[float, list[int]]:
    size = box[1] - box[0]
    step = max(size.max() / SIDE, diameter / 20)
    return float(step), (np.ceil(size / step).astype(int) + 1).tolist()


def _stretched(values: np.ndarray) -> np.ndarray:
    """From the background to all but the brightest specks. Zeros are often padding."""
    known = values[np.isfinite(values) & (values != 0)]
    low, high = np.quantile(known, [0.01, 0.998]) if len(known) else (0, 1)
    low = low if high > low else 0
    return _as_bytes(np.nan_to_num((values - low) / (high - low)))


def _as_bytes(shares: np.ndarray) -> np.ndarray:
    return np.rint(shares.clip(0, 1) * _WHITE).astype(np.uint8)
