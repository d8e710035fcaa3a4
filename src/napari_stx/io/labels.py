"""Label images from files: TIFF, PNG and Zarr, and NumPy's dense or sparse arrays."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from scipy import sparse

from napari_stx.io import text
from napari_stx.io.formats import read_headers
from napari_stx.io.raw.series import split
from napari_stx.io.stack import Stack
from napari_stx.model.errors import InputError
from napari_stx.model.raster import Array, load
from napari_stx.numerics.instance_labels import as_instances
from napari_stx.numerics.windows import central_window


class LabelFile(NamedTuple):
    """Label arrays by name ("nuclei", "cells", or "" if it is not said), and their place."""

    arrays: dict[str, Array]
    pixel_um: float | None = None
    plane_um: float | None = None
    origin: tuple[float, float] | None = None


def read_labels(path: Path) -> LabelFile:
    """The file's labels as integers. A mask of only two values is split into its pieces."""
    if path.suffix.lower() in (".npy", ".npz"):
        found = _from_numpy(path)
    else:
        entries = split(path.name, read_headers(path))
        if len(entries) > 1:
            raise InputError(f"{path} holds {len(entries)} images: save the labels on their own.")
        header, planes = entries[0].header, entries[0].planes
        assert header is not None
        colours = Stack(tuple(planes[0]._replace(frames=(f,)) for f in planes[0].frames))
        if len(colours) > 1 and np.ptp(colours[:3], axis=0).any():
            raise InputError(
                f"{path} is a colour picture: save the labels as whole numbers in a TIFF."
            )
        data = Stack(planes).to_dask()
        found = LabelFile({"": data}, header.pixel_um, header.plane_um, entries[0].stage_um)
    return found._replace(arrays={name: _checked(path, a) for name, a in found.arrays.items()})


def _from_numpy(path: Path) -> LabelFile:
    try:
        with text.reading(path):
            return _arrays(path)
    except (InputError, zipfile.BadZipFile) as error:
        if "pickle" not in str(error).lower() and "objects" not in str(error):
            raise InputError(
                f"{path} holds no label array that can be read: save it again."
            ) from error
        raise InputError(
            f"{path} holds Python objects, which could run code: save the labels as a TIFF."
        ) from None


def _arrays(path: Path) -> LabelFile:
    if path.suffix.lower() == ".npy":
        return LabelFile({"": np.load(path, mmap_mode="r", allow_pickle=False)})
    with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
        if "format" in archive and "data" in archive:
            return LabelFile({"": _sparse(path)})
        named = {name: archive[name] for name in ("nuclei", "cells") if name in archive}
        if not named and len(archive) != 1:
            raise ValueError("it has several arrays")
        pixel = float(archive["pixel_um"]) if "pixel_um" in archive else None
        return LabelFile(named or {"": archive[archive.files[0]]}, pixel)


def _sparse(path: Path) -> Any:
    matrix = sparse.csr_matrix(sparse.load_npz(path))
    blocks = da.from_array(matrix, 2048, asarray=False, fancy=False)
    return blocks.map_blocks(sparse.csr_matrix.toarray, meta=np.empty((0, 0), matrix.dtype))


def _checked(path: Path, data: Array) -> Array:
    data = data.squeeze() if data.ndim > 2 else data
    if data.ndim not in (2, 3) or data.dtype.kind not in "biuf":
        raise InputError(f"{path} has shape {data.shape}: give labels as (y, x) or (z, y, x).")
    sample = load(data[..., *central_window(data.shape, 2048)])
    if sample.min() < 0 or (sample.dtype.kind == "f" and (sample % 1 != 0).any()):
        raise InputError(f"{path} is not a label image: give 0 for background and a number a cell.")
    if data.ndim == 3 and data.shape[2] in (3, 4) and min(data.shape[:2]) > 4:
        raise InputError(f"{path} is a colour picture: save the labels as whole numbers in a TIFF.")
    return as_instances(data, path.name)
