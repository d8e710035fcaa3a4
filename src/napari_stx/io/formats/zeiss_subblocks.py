"""The subblocks of a CZI file: where each lies, and its pixels.

czifile reads the directory. imagecodecs decodes the pixels, since the czifile that Python 3.11 gets
knows no zstd, and pylibCZIrw gives only composed mosaics.
"""

from __future__ import annotations

import struct
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import czifile
import imagecodecs
import numpy as np

from napari_stx.io.formats.decoded import decoded
from napari_stx.io.formats.header import PixelSource, unsupported

# czifile changed its interface in 2026, and Python 3.11 gets the older one.
_OLD = not hasattr(czifile.CziFile, "scenes")
_RAW, _JPEG, _LZW, _JPEG_XR, _ZSTD0, _ZSTD1 = 0, 1, 2, 4, 5, 6
_SEGMENT = struct.Struct("<16s16xi4xq28xi")  # name, sizes of the tags and pixels, dimensions


@dataclass(frozen=True)
class Subblock:
    """An entry of the directory, at full resolution."""

    number: int
    position: int
    compression: int
    dtype: np.dtype
    shape: tuple[int, int, int]
    """Rows, columns and colours."""
    corner: tuple[int, int]
    scene: int
    mosaic: int | None
    index: dict[str, int]
    """Along T, C, Z and the rarer dimensions."""

    @property
    def plane(self) -> tuple[int, int, int]:
        """Its time, channel and depth."""
        return self.index.get("T", 0), self.index.get("C", 0), self.index.get("Z", 0)


@lru_cache(maxsize=32)
def directory(path: str, stamp: tuple[int, int]) -> dict[int, Subblock]:
    """The subblocks by number, without those of a pyramid's levels."""
    with czifile.CziFile(Path(path)) as file:
        entries = file.subblock_directory
        if file.header.file_part or any(entry.file_part for entry in entries):
            raise unsupported(path, "a part of a CZI in several files", "save it as one in ZEN")
    full = {n: e for n, e in enumerate(entries) if tuple(e.stored_shape) == tuple(e.shape)}
    if entries and not full:
        raise unsupported(path, "only resampled subblocks", "export it as OME-TIFF")
    return {number: _subblock(path, number, entry) for number, entry in full.items()}


def _subblock(path: str, number: int, entry: Any) -> Subblock:
    compression = int(entry.compression)
    if compression not in (_RAW, _JPEG, _LZW, _JPEG_XR, _ZSTD0, _ZSTD1):
        what = f"pixels with CZI compression {compression}"
        raise unsupported(path, what, "save it in ZEN with zstd or without compression")
    if "F" in str(entry.dtype) or np.dtype(entry.dtype).base.kind == "c":
        raise unsupported(path, "complex numbers", "export their magnitude")
    axes = entry.axes if _OLD else [axis.replace("S", "0") for axis in entry.dims]
    start, size = (dict(zip(axes, values, strict=True)) for values in (entry.start, entry.shape))
    shape = size.pop("Y", 1), size.pop("X", 1), size.pop("0", 1)
    if max(size.values(), default=1) > 1:
        what = "subblocks of several planes, as a line scan does"
        raise unsupported(path, what, "export it as OME-TIFF")
    corner = start.pop("Y", 0), start.pop("X", 0)
    scene = start.pop("S", 0) if _OLD else max(entry.scene_index, 0)
    mosaic = None if entry.mosaic_index in (None, -1) else entry.mosaic_index
    dtype = np.dtype(entry.dtype).base
    return Subblock(
        number, entry.file_position, compression, dtype, shape, corner, scene, mosaic, start
    )


def metadata(path: Path) -> str:
    """The file's XML."""
    with czifile.CziFile(path) as file:
        return file.metadata() or "<ImageDocument/>"


def locate(path: Path | str, block: Subblock) -> tuple[bytes, int, int]:
    """A subblock's own XML, and the offset and length of its pixels."""
    with Path(path).open("rb") as file:
        file.seek(block.position)
        name, tags, length, dimensions = _SEGMENT.unpack(file.read(_SEGMENT.size))
        start = block.position + 32 + max(256, 48 + 20 * dimensions)
        if not name.startswith(b"ZISRAWSUBBLOCK") or start + tags + length > file.seek(0, 2):
            raise ValueError(f"subblock {block.number} is not whole")
        file.seek(start)
        return file.read(tags).rstrip(b"\0"), start + tags, length


def pixels(source: PixelSource, block: Subblock) -> np.ndarray:
    """A subblock as (y, x, colour), with red first. Raw pixels are mapped, and not read."""
    if block.compression != _RAW:
        return decoded(source, block.position, partial(_decode, source.path, block))
    offset = locate(source.path, block)[1]
    return _red_first(np.memmap(source.path, block.dtype, "r", offset, block.shape))


def _decode(path: str, block: Subblock) -> np.ndarray:
    _, offset, length = locate(path, block)
    stored = np.fromfile(path, np.uint8, length, offset=offset).tobytes()
    if block.compression in (_JPEG, _JPEG_XR):
        decode = (
            imagecodecs.jpeg_decode if block.compression == _JPEG else imagecodecs.jpegxr_decode
        )
        rows, columns, _ = block.shape
        # The directory's size holds where the picture's differs.
        picture = np.atleast_3d(decode(stored))[:rows, :columns]
        lacking = (0, rows - picture.shape[0]), (0, columns - picture.shape[1]), (0, 0)
        return np.pad(picture, lacking)
    size = int(np.prod(block.shape)) * block.dtype.itemsize
    if block.compression == _LZW:
        octets = np.frombuffer(imagecodecs.lzw_decode(stored, out=size), np.uint8)
    else:
        # zstd1 has a header, which gives its own length and may say that low bytes come first.
        header = stored[: stored[0]] if block.compression == _ZSTD1 else b""
        octets = np.frombuffer(imagecodecs.zstd_decode(stored[len(header) :], out=size), np.uint8)
        if len(header) > 2 and header[1] == 1 and header[2] & 1 and block.dtype.itemsize == 2:
            octets = np.stack(np.split(octets, 2), axis=1)
    return _red_first(octets.view(block.dtype).reshape(block.shape))


def _red_first(stored: np.ndarray) -> np.ndarray:
    return stored[..., 2::-1]
