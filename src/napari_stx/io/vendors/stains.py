"""Stains that lie beside a table of molecules, and where on the molecules they belong."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pandas as pd
from natsort import natsorted

from napari_stx.io.folder import Folder
from napari_stx.io.formats import read_headers
from napari_stx.io.options import Options
from napari_stx.io.raw.names import stain_files
from napari_stx.io.stack import Stack
from napari_stx.io.vendors.common import first_stack
from napari_stx.model.molecule_table import SURVEYED, MoleculeTable
from napari_stx.model.raster import Raster, load
from napari_stx.model.work import put_right, warn
from napari_stx.numerics.outliers import far_outliers
from napari_stx.numerics.windows import central_window

_COMPARED_PIXELS = 2**26
_THIN = 8  # planes; fewer are a section, which is seen from above


def read_stains(
    files: Folder, table: MoleculeTable, step: float, options: Options
) -> dict[str, Raster]:
    """Those that can be laid on the molecules, whose table's unit is `step`."""
    if not stain_files(files.names):
        return {}
    found, molecules = {}, table.sample(SURVEYED, ["x", "y", "z"])
    molecules = molecules[~far_outliers(molecules[["x", "y"]].to_numpy())]
    for key, names in stain_files(files.names).items() if len(molecules) else ():
        paths = [files.use(name) for name in natsorted(names)]
        stack, header = first_stack(paths), read_headers(paths[0])[0]
        if _looks_like_labels(stack):
            warn(f"{paths[0].name} looks like labels, and is not used: give it as --masks.")
            continue
        low, high = (molecules[["y", "x"]].agg(end).to_numpy() for end in ("min", "max"))
        reach = high / stack.shape[1:]
        sizes = filter(None, (header.pixel_um, options.pixel_size_um, step))
        fitting = (size for size in sizes if 0.8 < reach.max() / size < 1.05)
        if pixel := options.mask_pixel_um or next(fitting, None):
            plane = options.plane_um or (pixel == header.pixel_um and header.plane_um) or step
            depth = (molecules["z"].max() / plane + 1) / len(stack.planes)
            deep = len(stack.planes) >= _THIN and 0.5 < depth < 1.2
            stack = replace(stack, projection="none") if deep else stack
            found[key] = Raster(stack.to_dask(), pixel, plane)
        elif crop := _as_crop(stack.to_dask(), molecules, low, high):
            put_right(
                "stain_placement",
                f"{paths[0].name} has no stated place, and is laid over the molecules' extent, "
                "where it is bright under them.",
            )
            found[key] = crop
        else:
            warn(
                f"{paths[0].name} does not lie on the molecules, and is not used: give its scale "
                f"with --mask-pixel-um, which seems to be about {abs(reach).max():.3g}."
            )
    return found


def _looks_like_labels(stack: Stack) -> bool:
    """Whether, in the middle of an image, each value but zero makes about one patch."""
    from skimage.measure import label

    pixels = stack[0, *central_window(stack.shape, 512)]
    values, sizes = np.unique(pixels[pixels > 0], return_counts=True)
    patches = label(pixels.astype(np.int64)).max()
    return bool(not pixels.all() and 0 < patches < 1.5 * len(values) and np.median(sizes) > 9)


def _as_crop(
    image: np.ndarray, molecules: pd.DataFrame, low: np.ndarray, high: np.ndarray
) -> Raster | None:
    """The image over the molecules' box, if it has that shape and is bright under them."""
    steps = (high - low) / image.shape
    if image.size > _COMPARED_PIXELS or not steps.all() or abs(steps[0] / steps[1] - 1) > 0.01:
        return None
    pixels = load(image)
    at = ((molecules[["y", "x"]].to_numpy() - low) / steps).astype(int)
    y, x = np.minimum(at, np.subtract(pixels.shape, 1)).T
    upright, mirrored = (rows[y, x].mean() - pixels.mean() for rows in (pixels, pixels[::-1]))
    if upright <= max(0.3 * pixels.std(), 2 * mirrored):
        return None
    pixel = float(steps.mean())
    return Raster(image, pixel, origin_um=(float(low[0] + pixel / 2), float(low[1] + pixel / 2)))
