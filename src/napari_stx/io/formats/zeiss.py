"""Zeiss CZI. The tiles of a mosaic stay apart, since each round is registered tile by tile."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import czifile
import numpy as np

from napari_stx.io.formats.header import Header, PixelSource, micrometres
from napari_stx.model.warp import Window

# czifile changed its interface in 2026, and Python 3.11 gets the older one.
_OLD = not hasattr(czifile.CziFile, "scenes")


def _along(block: Any, values: Sequence[int]) -> dict[str, int]:
    axes = block.axes if _OLD else [axis.replace("S", "0") for axis in block.dims]
    return dict(zip(axes, values, strict=True))


def headers(path: Path) -> list[Header]:
    """A header for each tile. A frame is a block's number, times three for its colours."""
    tiles = defaultdict(list)
    with czifile.CziFile(path) as file:
        root = ElementTree.fromstring(file.metadata())
        for number, block in enumerate(file.subblock_directory):
            if tuple(block.stored_shape) == tuple(block.shape):  # The rest are a pyramid's levels.
                start = _along(block, block.start)
                scene = start.get("S", 0) if _OLD else block.scene_index
                tiles[scene, block.mosaic_index or 0].append((number, start, block))
        _pixels(file, max(file.subblock_directory, key=lambda one: one.file_position))  # All there?
    pixel, plane = (
        micrometres(root.findtext(f".//Scaling/Items/Distance[@Id='{axis}']/Value"), "m")
        for axis in "XZ"
    )
    listed = root.iterfind(".//Information/Image/Dimensions/Channels/Channel")
    names = [channel.get("Name", "") for channel in listed]
    found = []
    for _, blocks in sorted(tiles.items()):
        _, corner, block = blocks[0]
        size = _along(block, block.shape)
        where = np.array([[start.get(axis, 0) for axis in "TCZ"] for _, start, _ in blocks])
        where[:, ::2] -= where[:, ::2].min(0)
        colours = np.arange(min(size.get("0", 1), 3))
        frames = np.full((*where.max(0) + 1, len(colours)), -1, np.int64)
        frames[tuple(where.T)] = np.array([3 * number for number, *_ in blocks])[:, None] + colours
        source = PixelSource.of(path, "zeiss", (size["Y"], size["X"]), np.dtype(block.dtype).base)
        stage = {0: (corner["Y"] * pixel, corner["X"] * pixel)} if pixel else {}
        found.append(Header(source, "TCZS", frames, names, pixel, plane, stage))
    return found


def read(source: PixelSource, frames: Sequence[int], window: Window) -> Iterator[np.ndarray]:
    """Windows of planes."""
    with czifile.CziFile(source.path) as file:
        for frame in frames:
            pixels = _pixels(file, file.subblock_directory[frame // 3])
            yield pixels.reshape(*source.shape, -1)[*window, frame % 3]


def _pixels(file: Any, block: Any) -> np.ndarray:
    return (block.data_segment() if _OLD else block.read_segment_data(file)).data()
