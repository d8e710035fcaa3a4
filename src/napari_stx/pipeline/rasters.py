"""Rasters in the project, as multiscale OME-Zarr."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from napari_stx.model.raster import Array, Raster, load
from napari_stx.model.tasks import Arrays, run_tasks
from napari_stx.model.work import current

_CHUNK = 1024


def write_raster(path: Path, raster: Raster, unit: str) -> None:
    """Store a raster chunk by chunk. Coarser levels pick pixels, so labels stay labels."""
    import zarr

    group, rgb = zarr.open_group(path, mode="w"), raster.rgb
    data = np.moveaxis(raster.data, -1, 0) if rgb else raster.data
    names = "cyx" if rgb else "zyx"[-data.ndim :]
    datasets: list[dict[str, Any]] = []
    source, step = data, 1
    while True:
        shape = (*source.shape[:-2], *(-(-n // step) for n in source.shape[-2:]))
        chunks = (*(max(1, min(n, 16)) for n in shape[:-2]), _CHUNK, _CHUNK)
        level = group.create_array(
            str(len(datasets)), shape=shape, chunks=chunks, dtype=data.dtype, dimension_names=names
        )
        _copy(source, level, step, np.argwhere(raster.occupied(_CHUNK * 2 ** len(datasets))))
        pixel = raster.pixel_um * 2 ** len(datasets)
        scale = [1.0 if rgb else raster.plane_um, pixel, pixel][-data.ndim :]
        transforms = [
            {"type": "scale", "scale": [float(value) for value in scale]},
            {
                "type": "translation",
                "translation": [*map(float, (raster.floor_um, *raster.origin_um))][-data.ndim :],
            },
        ]
        datasets.append({"path": str(len(datasets)), "coordinateTransformations": transforms})
        if max(shape[-2:]) <= 2 * _CHUNK:
            break
        source, step = level, 2
    space = {"type": "space"} | ({"unit": "micrometer"} if unit == "um" else {})
    axes = [{"name": n} | ({"type": "channel"} if n == "c" else space) for n in names]
    multiscale: Any = {"name": path.name.split(".")[0], "axes": axes, "datasets": datasets}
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


def _copy(source: Array, target: Array, step: int, chunks: np.ndarray) -> None:
    jobs = [(source, target, y, x, step) for y, x in (chunks * _CHUNK).tolist()]
    task_bytes = 40 * np.prod(source.shape[:-2]) * (_CHUNK * step) ** 2
    with replace(current(), scheduler=None).active():
        run_tasks(_copy_chunk, jobs, "Saving", task_bytes=task_bytes, checkpoint=False)


def _copy_chunk(source: Array, target: Array, y: int, x: int, step: int) -> Arrays:
    pixels = load(source[..., y * step : (y + _CHUNK) * step, x * step : (x + _CHUNK) * step])
    target[..., y : y + _CHUNK, x : x + _CHUNK] = pixels[..., ::step, ::step]
    return {}
