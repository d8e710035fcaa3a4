"""PNG, JPEG and BMP, which can only be decoded whole."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from napari_stx.io.formats.decoded import decoded
from napari_stx.io.formats.header import Header, PixelSource, numbered, unsupported
from napari_stx.model.warp import Window

_GREY = {"1": "u1", "L": "u1", "P": "u1", "I;16": "u2", "I": "i4"}


def headers(path: Path) -> list[Header]:
    """The one plane, or its three colours."""
    try:
        with Image.open(path) as picture:
            mode, shape = picture.mode, picture.size[::-1]
            picture.verify()
    except Image.DecompressionBombError as error:
        what = "a picture that is too large to decode whole"
        raise unsupported(path, what, "save it as TIFF") from error
    source = PixelSource.of(path, "picture", shape, _GREY.get(mode, "u1"))
    axes = "" if mode in _GREY else "S"
    return [Header(source, axes, numbered([3] * len(axes)))]


def _decode(path: str) -> np.ndarray:
    with Image.open(path) as picture:
        pixels = np.asarray(picture if picture.mode in _GREY else picture.convert("RGB"))
    return np.atleast_3d(pixels)


def read(source: PixelSource, frames: Sequence[int], window: Window) -> Iterator[np.ndarray]:
    """Windows of planes."""
    pixels = decoded(source, 0, partial(_decode, source.path))
    for frame in frames:
        yield pixels[*window, frame]
