"""Label images from files: TIFF, PNG and Zarr, and NumPy's dense or sparse arrays."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from napari_stx.io import text
from napari_stx.io.formats import read_headers
from napari_stx.io.raw.parts import split
from napari_stx.io.stack import Stack
from napari_stx.io.vendors.parts import lazy_image
from napari_stx.model.errors import InputError
from napari_stx.model.raster import Array, load

_WHOLE_PIXELS = 2**28
"""Up to this size a mask is read whole to check it."""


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
        if len(planes[0].frames) > 1:
            _refuse_colours(
                path, Stack(tuple(planes[0]._replace(frames=(f,)) for f in planes[0].frames))
            )
        data = lazy_image(Stack(planes))
        found = LabelFile({"": data}, header.pixel_um, header.plane_um, entries[0].stage_um)
    return found._replace(arrays={name: _checked(path, a) for name, a in found.arrays.items()})


def _refuse_colours(path: Path, colours: Stack) -> None:
    if np.ptp(colours[:3], axis=0).any():
        raise InputError(f"{path} is a colour picture: save the labels as whole numbers in a TIFF.")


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
    import dask.array as da
    from scipy import sparse

    matrix = sparse.csr_matrix(sparse.load_npz(path))
    blocks = da.from_array(matrix, 2048, asarray=False, fancy=False)
    return blocks.map_blocks(sparse.csr_matrix.toarray, meta=np.empty((0, 0), matrix.dtype))


def _checked(path: Path, data: Array) -> Array:
    data = data.squeeze() if data.ndim > 2 else data
    if data.ndim not in (2, 3) or data.dtype.kind not in "biuf":
        raise InputError(f"{path} has shape {data.shape}: give labels as (y, x) or (z, y, x).")
    middle = [slice(max(n // 2 - 1024, 0), n // 2 + 1024) for n in data.shape[-2:]]
    sample = load(data[..., middle[0], middle[1]])
    if sample.min() < 0 or (sample.dtype.kind == "f" and (sample % 1 != 0).any()):
        raise InputError(f"{path} is not a label image: give 0 for background and a number a cell.")
    labelled = sample[sample > 0]
    if len(labelled) and labelled.min() == labelled.max() and data.size <= _WHOLE_PIXELS:
        from scipy import ndimage

        whole = load(data)
        if whole[whole > 0].min() == whole.max():
            pieces, count = ndimage.label(whole)
            return pieces if count > 1 else whole.astype(np.uint32)
    return data if data.dtype.kind in "iu" else data.astype(np.uint32)
