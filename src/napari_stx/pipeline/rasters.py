"""Rasters in the project, as multiscale OME-Zarr."""

from __future__ import annotations

import gzip
import json
from pathlib import Path
from typing import Any

import numpy as np

from napari_stx.io.pyramid import CHUNK, Pyramid, colour_planes, write_levels
from napari_stx.model.raster import Raster


def write_raster(path: Path, raster: Raster, unit: str) -> None:
    """Store a raster chunk by chunk. Coarser levels pick pixels, so labels stay labels."""
    data = raster.data
    is_flat = isinstance(data, np.ndarray) and data.ndim == 2 and data.dtype.kind in "iuf"
    if is_flat and data.size and max(data.shape) <= CHUNK:
        _write_one_chunk(path / "0", data)
        level = Pyramid([raster], [data], "yx", np.zeros((0, 3)), averaged=False)
        _write_node(path, "group", attributes=_attributes(path, raster, level, unit))
        return
    import zarr

    group = zarr.open_group(path, mode="w")
    planes = colour_planes(raster) if raster.rgb else raster
    pyramid = write_levels(group, planes, coarsest=2 * CHUNK, label="Saving", chunk_planes=16)
    group.attrs.update(_attributes(path, raster, pyramid, unit))


def _attributes(path: Path, raster: Raster, pyramid: Pyramid, unit: str) -> dict[str, Any]:
    multiscale = pyramid.multiscale(path.name.split(".")[0], unit)
    boxes = {} if raster.boxes is None else {"occupied_boxes": raster.boxes.tolist()}
    return {"ome": {"version": "0.5", "multiscales": [multiscale]}} | boxes


def _write_one_chunk(path: Path, pixels: np.ndarray) -> None:
    """A Zarr 3 array without the library, whose import would slow every field's decoding."""
    (path / "c" / "0").mkdir(parents=True, exist_ok=True)
    stored = pixels.astype(pixels.dtype.newbyteorder("<")).tobytes()
    (path / "c" / "0" / "0").write_bytes(gzip.compress(stored, 1, mtime=0))
    _write_node(
        path,
        "array",
        shape=pixels.shape,
        data_type=pixels.dtype.name,
        chunk_grid={"name": "regular", "configuration": {"chunk_shape": pixels.shape}},
        chunk_key_encoding={"name": "default", "configuration": {"separator": "/"}},
        fill_value=0,
        codecs=[
            {"name": "bytes", "configuration": {"endian": "little"}},
            {"name": "gzip", "configuration": {"level": 1}},
        ],
        dimension_names=["y", "x"],
    )


def _write_node(path: Path, kind: str, **metadata: Any) -> None:
    text = json.dumps({"zarr_format": 3, "node_type": kind, **metadata}, indent=2)
    (path / "zarr.json").write_text(text, "utf-8")


def read_raster(path: Path) -> Raster:
    """A stored raster, with its coarser levels, as dask arrays."""
    import dask.array as da
    import zarr

    group = zarr.open_group(path, mode="r")
    attributes: Any = group.attrs
    multiscale = attributes["ome"]["multiscales"][0]
    levels = [da.from_zarr(group[level["path"]]) for level in multiscale["datasets"]]
    if rgb := multiscale["axes"][0]["name"] == "c":
        levels = [da.moveaxis(level, 0, -1) for level in levels]
    scale, translation = multiscale["datasets"][0]["coordinateTransformations"]
    plane_um, _, pixel_um = [1.0, *scale["scale"]][-3:]
    floor, top, left = [0.0, *translation["translation"]][-3:]
    raster = Raster(levels[0], pixel_um, plane_um, (top, left), tuple(levels[1:]), floor, rgb)
    return raster.within(attributes.get("occupied_boxes"))
