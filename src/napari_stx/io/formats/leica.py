"""Leica LIF, whose pixels lie raw in the file."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import liffile
import numpy as np

from napari_stx.io.formats.header import Header, PixelSource
from napari_stx.model.errors import InputError

_AXES = {"M": "P", "T": "T", "C": "C", "Z": "Z", "S": "S"}


def headers(path: Path) -> list[Header]:
    """A header for each series."""
    with liffile.LifFile(path) as file:
        return [_header(path, image) for image in file.images if not image.is_flim]


def _header(path: Path, image: Any) -> Header:
    sizes, block = dict(image.sizes), image.memory_block
    if block.size != image.nbytes or block.offset < 0:
        raise InputError(f"{path} stores {image.name} padded or elsewhere: export it as TIFF.")
    source = PixelSource.of(path, "leica", (sizes.get("Y", 1), sizes.get("X", 1)), image.dtype)
    if block.offset + block.size > source.stamp[0]:
        raise ValueError(f"{image.name} is cut short")
    # An XZ scan stores z innermost, so a (y, x) plane need not be in one piece.
    steps = image.itemsize * np.cumprod([1, *list(sizes.values())[:0:-1]])[::-1]
    stride = dict(zip(sizes, steps.tolist(), strict=True))
    source.strides = stride.get("Y", 0), stride.get("X", 0)
    lead = [axis for axis in sizes if axis not in ("Y", "X")]
    index = np.indices([sizes[axis] for axis in lead], np.int64)
    frames = np.asarray(block.offset + sum(i * stride[a] for i, a in zip(index, lead, strict=True)))
    pixel, plane = (
        abs(np.diff(image.coords[axis][:2])[0]) * 1e6 if sizes.get(axis, 1) > 1 else None
        for axis in "XZ"
    )
    tiles = [] if image.tilescan is None else image.tilescan.tiles
    stage = {at: (tile["pos_y"] * 1e6, tile["pos_x"] * 1e6) for at, tile in enumerate(tiles)}
    axes = "".join(_AXES.get(axis, "Q") for axis in lead)
    return Header(source, axes, frames, (), pixel, plane, stage, image.path)
