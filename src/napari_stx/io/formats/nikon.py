"""Nikon ND2."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import nd2
import numpy as np

from napari_stx.io.formats.header import Header, PixelSource, numbered
from napari_stx.model.warp import Window


def headers(path: Path) -> list[Header]:
    """The file's positions, times, planes and channels."""
    with nd2.ND2File(path) as opened:
        file: Any = opened
        sizes = {axis: n for axis, n in file.sizes.items() if axis not in "YX"}
        source = PixelSource.of(path, "nikon", (file.sizes["Y"], file.sizes["X"]), file.dtype)
        # Channels and colours share one of the file's frames, and are its last axes.
        within = sizes.get("C", 1) * sizes.get("S", 1)
        source.detail = str(within)
        frames = numbered(list(sizes.values()))
        axes = "".join(axis if axis in "PTCZS" else "Q" for axis in sizes)
        channels = file.metadata.channels or []
        calibrated = channels[0].volume.axesCalibrated if channels else (False,) * 3
        voxel, stage = file.voxel_size(), {}
        for tile in range(0 if file.is_legacy else sizes.get("P", 1)):
            first = frames.take(tile, axes.index("P")).min() if "P" in axes else 0
            place = file.frame_metadata(int(first) // within).channels[0].position.stagePositionUm
            stage[tile] = place.y, place.x
    names = [one.channel.name for one in channels]
    pixel, plane = voxel.x * calibrated[0], voxel.z * calibrated[2]
    return [Header(source, axes, frames, names, pixel, plane, stage)]


def read(source: PixelSource, frames: Sequence[int], window: Window) -> Iterator[np.ndarray]:
    """Windows of planes."""
    with nd2.ND2File(source.path) as file:
        colours = file.sizes.get("S", 1)
        for frame in frames:
            index, within = divmod(frame, int(source.detail))
            pixels = file.read_frame(index).reshape(-1, *source.shape, colours)
            plane = np.array(pixels[within // colours, *window, within % colours])
            del pixels  # It is a view of the file's memory map, which is about to close.
            yield plane
