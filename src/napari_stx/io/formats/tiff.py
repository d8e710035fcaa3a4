"""TIFF: plain and ImageJ, the choice among its dialects, and the pixels of all."""

from __future__ import annotations

import hashlib
import logging
import math
import os
import struct
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from napari_stx.io.formats import metamorph, micromanager, ndtiff, ome
from napari_stx.io.formats.decoded import decoded
from napari_stx.io.formats.header import Header, PixelSource, micrometres, numbered, unsupported
from napari_stx.io.formats.member import Member
from napari_stx.model.warp import Window

# Damage is reported by the checks here, once, and not also on the terminal.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


_RECENT: deque[tuple[Header, bytes]] = deque(maxlen=4)


def _open(path: Path | str) -> Any:
    # Each file stands alone: tifffile would otherwise open all its siblings.
    return tifffile.TiffFile(path, is_ome=False, is_mmstack=False, is_ndtiff=False)


def headers(path: Path) -> list[Header]:
    """The series of a TIFF file."""
    status = path.stat()
    stamp = status.st_size, status.st_mtime_ns
    # Most folders hold thousands of files that differ in nothing but their pixels.
    for model, around in _RECENT.copy():
        if model.source.stamp[0] == stamp[0] and _around_pixels(path, model) == around:
            return [replace(model, source=replace(model.source, path=str(path), stamp=stamp))]
    found = _parse(path)
    is_packed = len(found) == 1 and found[0].source.strides and not isinstance(found[0], Member)
    if is_packed and stamp[0] - found[0].nbytes < 2**20:
        _RECENT.appendleft((found[0], _around_pixels(path, found[0])))
    return found


def _around_pixels(path: Path, header: Header) -> bytes:
    """A digest of all of a file but its one run of raw pixels."""
    with path.open("rb", buffering=0) as file:
        before = file.read(int(header.frames.flat[0]))
        file.seek(header.nbytes, os.SEEK_CUR)
        return hashlib.blake2b(before + file.read()).digest()


def _parse(path: Path) -> list[Header]:
    if ndtiff.is_ndtiff(path):
        return [*ndtiff.headers(path)]
    with _open(path) as tiff:
        page = tiff.pages.first
        if feature := _unsupported_feature(tiff, page):
            raise unsupported(path, f"a TIFF {feature}", "save it as OME-TIFF without compression")
        if micromanager.TAG in page.tags and (found := micromanager.header(path, tiff)):
            return [found]
        _check_whole(tiff)
        if ome.is_ome(page.description) and page.samplesperpixel == 1:
            described = list(ome.headers(page.description, path, tiff))
            if described:
                return described
        series = [one for one in tiff.series if not one.keyframe.is_reduced] or tiff.series
        return [_header(path, tiff, one) for one in series]


def _unsupported_feature(tiff: Any, page: Any) -> str:
    """What a sound file has that cannot be read, if anything."""
    compression = getattr(page.compression, "name", page.compression)
    is_jpeg = page.compression in (6, 7, 33007, 34892)
    features = {
        f"with compression {compression}": page.compression not in tifffile.TIFF.DECOMPRESSORS,
        f"with predictor {page.predictor}": page.predictor not in tifffile.TIFF.UNPREDICTORS,
        f"with samples of format {int(page.sampleformat)} and {page.bitspersample} bits": (
            page.dtype is None or page.dtype.kind == "c"
        ),
        "with tiles in depth": page.imagedepth > 1,
        "with subsampled colours": page.is_subsampled and not is_jpeg,
        "with a compressed MetaMorph stack": (
            tiff.is_stk and page.compression != 1 and tiff.stk_metadata["NumberPlanes"] > 1
        ),
    }
    return next((feature for feature, found in features.items() if found), "")


def _check_whole(tiff: Any) -> None:
    count, file, layout = len(tiff.pages), tiff.filehandle, tiff.tiff
    last = tiff.pages.first if count == 1 else tiff.pages[count - 1]
    ends = np.add(last.dataoffsets, last.databytecounts[: len(last.dataoffsets)])
    file.seek(tiff.pages.next_page_offset)
    if not len(ends) or ends.max() > file.size:
        raise ValueError("its last plane is cut short")
    if struct.unpack(layout.offsetformat, file.read(layout.offsetsize))[0] >= file.size:
        raise ValueError("its later planes are missing")


def _header(path: Path, tiff: Any, series: Any) -> Header:
    page = series.keyframe
    dtype = np.dtype(page.dtype).newbyteorder(tiff.byteorder)
    source = PixelSource.of(path, "tiff", (page.imagelength, page.imagewidth), dtype)
    samples = page.samplesperpixel
    count = series.size // (page.imagelength * page.imagewidth)
    sizes = zip(series.axes, series.shape, strict=True)
    lead = [(axis, n) for axis, n in sizes if axis not in "YX" and n > 1]
    if math.prod(n for _, n in lead) != count:
        lead = [("Q", count)]
    colour = samples > 1 and page.planarconfig == 1
    axes = "".join(a if a in "TCZ" or (a == "S" and colour) else "Q" for a, _ in lead)
    shape = [n for _, n in lead]
    if series.dataoffset is not None and not colour and page.dtype != bool:
        frames = source.packed(series.dataoffset, shape)
    else:
        source.detail = str(samples)
        pages = np.array([one.index for one in series.pages])
        frames = (pages[:, None] * samples + numbered([samples])).reshape(shape)
    imagej = tiff.imagej_metadata or {}
    if imagej.get("images", 1) > count:
        raise ValueError(f"it has {count} of {imagej['images']} planes")
    names = imagej.get("Labels", ()) if axes == "C" else ()
    if tiff.is_stk or tiff.is_metaseries:
        return metamorph.header(tiff, source, axes, frames)
    return Header(source, axes, frames, names, **_calibration(page, imagej))


def _calibration(page: Any, imagej: dict[str, Any]) -> dict[str, Any]:
    pixels, length = page.tags.valueof("XResolution", (0, 0))
    step, unit = (length / pixels if pixels else 0), imagej.get("unit")
    step = 0 if 2**31 - 2 <= pixels < 2**31 else step  # The writer's number overflowed.
    if micrometres(1, unit):
        plane_um = micrometres(imagej.get("spacing"), imagej.get("zunit", unit))
        return {"pixel_um": micrometres(step, unit), "plane_um": plane_um}
    # Scanners and figures use up to 2400 dots per inch; no camera pixel is taken to be so coarse.
    size = step * {2: 25400, 3: 1e4, 4: 1e3, 5: 1}.get(int(page.resolutionunit), 0)
    return {"pixel_um": size if size < 10 else None}


def read(source: PixelSource, frames: Sequence[int], window: Window) -> Iterator[np.ndarray]:
    """Windows of planes, decoding only the strips or tiles that they touch."""
    with _open(source.path) as tiff:
        samples = int(source.detail or 1)
        for frame in frames:
            page = tiff.pages.get(frame // samples)
            yield _window(source, tiff, page, frame % samples, *window)


def _window(
    source: PixelSource, tiff: Any, page: Any, sample: int, rows: slice, columns: slice
) -> np.ndarray:
    planar = page.planarconfig == 2
    if page.is_memmappable and page.dtype != bool:
        dtype = page.dtype.newbyteorder(tiff.byteorder)
        pixels = np.memmap(tiff.filehandle.path, dtype, "r", page.dataoffsets[0], page.shaped)
        return np.array(pixels[sample * planar, 0, rows, columns, sample * (not planar)])
    height, width = page.tilelength or page.rowsperstrip, page.tilewidth or page.imagewidth
    down, across = -(-page.imagelength // height), -(-page.imagewidth // width)
    out = np.zeros((rows.stop - rows.start, columns.stop - columns.start), page.dtype)
    for i, j in product(
        range(rows.start // height, -(-rows.stop // height)),
        range(columns.start // width, -(-columns.stop // width)),
    ):
        index = (sample * planar * down + i) * across + j
        if not page.databytecounts[index]:
            continue
        decode = partial(_decode, tiff.filehandle, page, index)
        keep = width > out.shape[1] or height > out.shape[0]
        piece = decoded(source, page.dataoffsets[index], decode, keep=keep)
        top, left = i * height - rows.start, j * width - columns.start
        target = out[max(top, 0) : top + height, max(left, 0) : left + width]
        piece = piece[0, max(-top, 0) :, max(-left, 0) :, sample * (not planar)]
        target[:] = piece[: target.shape[0], : target.shape[1]]
    return out


def _decode(file: Any, page: Any, index: int) -> np.ndarray:
    file.seek(page.dataoffsets[index])
    return page.decode(file.read(page.databytecounts[index]), index, jpegtables=page.jpegtables)[0]
