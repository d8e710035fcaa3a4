"""TIFF: plain, ImageJ, OME, Micro-Manager and MetaMorph."""

from __future__ import annotations

import hashlib
import logging
import math
import os
import struct
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from napari_stx.io.formats import ome
from napari_stx.io.formats.header import Header, PixelSource, micrometres, numbered
from napari_stx.model.errors import InputError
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
    if len(found) == 1 and found[0].source.strides and stamp[0] - found[0].nbytes < 2**20:
        _RECENT.appendleft((found[0], _around_pixels(path, found[0])))
    return found


def _around_pixels(path: Path, header: Header) -> bytes:
    """A digest of all of a file but its one run of raw pixels."""
    with path.open("rb", buffering=0) as file:
        before = file.read(int(header.frames.flat[0]))
        file.seek(header.nbytes, os.SEEK_CUR)
        return hashlib.blake2b(before + file.read()).digest()


def _parse(path: Path) -> list[Header]:
    with _open(path) as tiff:
        page = tiff.pages.first
        _check_whole(tiff)
        if page.imagedepth > 1:
            raise InputError(f"{path} is tiled in depth: save it with one plane to a page.")
        if "MicroManagerMetadata" in page.tags and (found := _micromanager(path, tiff)):
            return [found]
        if page.description[-10:].rstrip().endswith("OME>") and page.samplesperpixel == 1:
            described = list(ome.headers(page.description, path, tiff))
            if described:
                return described
        series = [one for one in tiff.series if not one.keyframe.is_reduced] or tiff.series
        return [_header(path, tiff, one) for one in series]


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
    axes = "Z" if tiff.is_stk and axes == "Q" else axes
    return Header(source, axes, frames, names, **_calibration(tiff, page, imagej))


def _calibration(tiff: Any, page: Any, imagej: dict[str, Any]) -> dict[str, Any]:
    if tiff.is_metaseries:
        plane = tiff.metaseries_metadata.get("PlaneInfo", {})
        known, x, units = (plane.get(f"spatial-calibration-{k}") for k in ("state", "x", "units"))
        place = plane.get("stage-position-y"), plane.get("stage-position-x")
        stage = {} if None in place else {0: place}
        return {"pixel_um": micrometres(x, units) if known else None, "stage_um": stage}
    if tiff.is_stk and (stk := tiff.stk_metadata or {}).get("SpatialCalibration"):
        return {"pixel_um": micrometres(stk.get("XCalibration"), stk.get("CalibrationUnits"))}
    pixels, length = page.tags.valueof("XResolution", (0, 0))
    step, unit = (length / pixels if pixels else 0), imagej.get("unit")
    step = 0 if 2**31 - 2 <= pixels < 2**31 else step  # The writer's number overflowed.
    if micrometres(1, unit):
        plane_um = micrometres(imagej.get("spacing"), imagej.get("zunit", unit))
        return {"pixel_um": micrometres(step, unit), "plane_um": plane_um}
    # Scanners and figures use up to 2400 dots per inch; no camera pixel is taken to be so coarse.
    size = step * {2: 25400, 3: 1e4, 4: 1e3, 5: 1}.get(int(page.resolutionunit), 0)
    return {"pixel_um": size if size < 10 else None}


def _micromanager(path: Path, tiff: Any) -> Header | None:
    metadata = tifffile.read_micromanager_metadata(tiff.filehandle, keys={"Summary", "IndexMap"})
    if "IndexMap" not in metadata or not len(metadata["IndexMap"]):
        return None
    page, summary = tiff.pages.first, metadata.get("Summary") or {}
    index = np.array(metadata["IndexMap"], np.int64)  # channel, slice, frame, position, offset
    if len(index) > len(tiff.pages):
        raise ValueError(f"it has {len(tiff.pages)} of {len(index)} planes")
    tiles, tile = np.unique(index[:, 3], return_inverse=True)
    where = np.c_[tile, index[:, 2], index[:, 0], index[:, 1]]
    frames = np.full(where.max(0) + 1, -1, np.int64)
    frames[tuple(where.T)] = np.argsort(np.argsort(index[:, 4]))
    stage, size = {}, summary.get("PixelSize_um")
    for at, planes in enumerate(frames):
        plane = tiff.pages.get(int(planes.max())).tags.valueof("MicroManagerMetadata") or {}
        size = size or plane.get("PixelSizeUm")
        if "XPositionUm" in plane and "YPositionUm" in plane:
            stage[at] = float(plane["YPositionUm"]), float(plane["XPositionUm"])
    source = PixelSource.of(path, "tiff", page.shape, page.dtype)
    step = abs(float(summary.get("z-step_um") or 0))
    names = summary.get("ChNames", ())
    only = int(tiles[0]) if len(tiles) == 1 else None
    return Header(source, "PTCZ", frames, names, float(size or 0), step, stage, tile=only)


def read(source: PixelSource, frames: Sequence[int], window: Window) -> Iterator[np.ndarray]:
    """Windows of planes, decoding only the strips or tiles that they touch."""
    with _open(source.path) as tiff:
        samples = int(source.detail or 1)
        for frame in frames:
            page = tiff.pages.get(frame // samples)
            yield _window(tiff, page, frame % samples, *window)


def _window(tiff: Any, page: Any, sample: int, rows: slice, columns: slice) -> np.ndarray:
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
        tiff.filehandle.seek(page.dataoffsets[index])
        data = tiff.filehandle.read(page.databytecounts[index])
        piece = page.decode(data, index, jpegtables=page.jpegtables)[0]
        top, left = i * height - rows.start, j * width - columns.start
        target = out[max(top, 0) : top + height, max(left, 0) : left + width]
        piece = piece[0, max(-top, 0) :, max(-left, 0) :, sample * (not planar)]
        target[:] = piece[: target.shape[0], : target.shape[1]]
    return out
