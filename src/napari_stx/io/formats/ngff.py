"""OME-Zarr (versions 0.4 and 0.5), at full resolution."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from napari_stx.io.formats.header import Header, PixelSource, micrometres, numbered
from napari_stx.model.warp import Window


def headers(path: Path) -> list[Header]:
    """A header for the image, or for each image below a plate or a collection."""
    return list(_walk(path, zarr.open(str(path), mode="r")))


def _walk(path: Path, node: Any, depth: int = 0) -> Iterator[Header]:
    attributes = node.attrs.get("ome", node.attrs)
    if isinstance(node, zarr.Array):
        yield _header(path, node, "Q" * (node.ndim - 2))
    elif "multiscales" in attributes:
        yield _image(path, node, attributes)
    elif depth < 3:
        for _, group in sorted(node.groups(), key=lambda pair: (len(pair[0]), pair[0])):
            yield from _walk(path, group, depth + 1)


def _image(path: Path, group: Any, attributes: Any) -> Header:
    scales = attributes["multiscales"][0]
    array = group[scales["datasets"][0]["path"]]
    listed = scales.get("axes") or "tczyx"[-array.ndim :]
    axes = [axis if isinstance(axis, dict) else {"name": axis} for axis in listed]
    step, shift, placed = np.ones(array.ndim), np.zeros(array.ndim), False
    for owner in (scales["datasets"][0], scales):
        for move in owner.get("coordinateTransformations", []):
            step, shift = step * move.get("scale", 1), shift * move.get("scale", 1)
            shift, placed = shift + move.get("translation", 0), placed or "translation" in move
    letters = "".join(axis["name"].upper()[0] for axis in axes)
    unit = [micrometres(1, axis.get("unit")) or 0.0 for axis in axes]
    step, shift = step * unit, shift * unit
    return _header(
        path,
        array,
        "".join(letter if letter in "TCZ" else "Q" for letter in letters[:-2]),
        channels=[one.get("label", "") for one in attributes.get("omero", {}).get("channels", [])],
        pixel_um=float(step[-1]),
        plane_um=float(step[letters.index("Z")]) if "Z" in letters else None,
        stage_um={0: (shift[-2], shift[-1])} if placed and unit[-1] else {},
        name=group.path,
    )


def _header(path: Path, array: Any, axes: str, **known: Any) -> Header:
    source = PixelSource.of(path, "ngff", array.shape[-2:], array.dtype)
    source.detail = array.path
    # A folder's own time stamp misses chunks that were written again.
    chunks = [file.stat() for file in (path / array.path).rglob("*") if file.is_file()]
    source.stamp = sum(one.st_size for one in chunks), max(one.st_mtime_ns for one in chunks)
    return Header(source, axes, numbered(array.shape[:-2]), **known)


def read(source: PixelSource, frames: Sequence[int], window: Window) -> Iterator[np.ndarray]:
    """Windows of planes."""
    array: Any = zarr.open_array(source.path, path=source.detail, mode="r")
    for frame in frames:
        lead = [int(at) for at in np.unravel_index(frame, array.shape[:-2])]
        yield array[(*lead, *window)]
