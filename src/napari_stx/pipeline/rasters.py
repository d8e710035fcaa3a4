"""Rasters in the project, as multiscale OME-Zarr."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from napari_stx.io.pyramid import CHUNK, colour_planes, write_levels
from napari_stx.model.raster import Raster


def write_raster(path: Path, raster: Raster, unit: str) -> None:
    """Store a raster chunk by chunk. Coarser levels pick pixels, so labels stay labels."""
    import zarr

    group = zarr.open_group(path, mode="w")
    planes = colour_planes(raster) if raster.rgb else raster
    pyramid = write_levels(group, planes, coarsest=2 * CHUNK, label="Saving", chunk_planes=16)
    multiscale = pyramid.multiscale(path.name.split(".")[0], unit)
    group.attrs["ome"] = {"version": "0.5", "multiscales": [multiscale]}
    if raster.boxes is not None:
        group.attrs["occupied_boxes"] = raster.boxes.tolist()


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
