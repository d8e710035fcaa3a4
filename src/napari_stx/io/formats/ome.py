"""The OME-XML of a TIFF, reduced to the planes that are in that one file."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from napari_stx.io.formats.header import Header, PixelSource, micrometres

_MOST_PLANES = 10**7


def headers(xml: str, path: Path, tiff: Any) -> Iterator[Header]:
    """A header for each OME image that has planes in this file."""
    root = ElementTree.fromstring(xml)
    images, uuid = root.findall("{*}Image"), root.get("UUID")
    for number, image in enumerate(images):
        pixels = image.find("{*}Pixels")
        if pixels is None:
            continue
        axes = pixels.attrib["DimensionOrder"][:1:-1]
        shape = [int(pixels.attrib[f"Size{axis}"]) for axis in axes]
        if np.prod(shape, dtype=float) > _MOST_PLANES:
            raise ValueError(f"it claims over {_MOST_PLANES} planes")
        frames = np.full(shape, -1, np.int64)
        for block in pixels.iterfind("{*}TiffData"):
            owner = block.find("{*}UUID")
            if owner is None or owner.text == uuid or owner.get("FileName") == path.name:
                first = [int(block.get(f"First{axis}", 0)) for axis in axes]
                rest = frames.reshape(-1)[np.ravel_multi_index(first, shape) :]
                every = 1 if "IFD" in block.attrib else min(len(tiff.pages), rest.size)
                count = int(block.get("PlaneCount", block.get("NumPlanes", every)))
                rest[:count] = int(block.get("IFD", 0)) + np.arange(min(count, rest.size))
        if frames.max() < 0:
            continue
        if frames.max() >= len(tiff.pages):
            raise ValueError(f"it has {len(tiff.pages)} of {frames.max() + 1} planes")
        page, plane = tiff.pages.get(int(frames.max())), pixels.find("{*}Plane")
        place = [_length(plane, f"Position{axis}") for axis in "YX"]
        channels = [c.get("Name") or c.get("Fluor", "") for c in pixels.iterfind("{*}Channel")]
        yield Header(
            PixelSource.of(path, "tiff", (page.imagelength, page.imagewidth), page.dtype),
            axes,
            frames,
            channels,
            _length(pixels, "PhysicalSizeX"),
            _length(pixels, "PhysicalSizeZ"),
            {} if place[0] is None or place[1] is None else {0: (place[0], place[1])},
            image.get("Name", ""),
            number if len(images) > 1 else None,
        )


def _length(element: ElementTree.Element | None, name: str) -> float | None:
    if element is None:
        return None
    unit = element.get(f"{name}Unit", "um").replace("reference frame", "um")
    return micrometres(element.get(name), unit)
