"""Vizgen MERSCOPE output folders."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import shapely

from napari_stx.io import polygons, text
from napari_stx.io.folder import Folder
from napari_stx.io.options import Options
from napari_stx.io.vendors import matrices
from napari_stx.io.vendors.cells import Cells, cell_names, cell_table
from napari_stx.io.vendors.common import TABLE, dataset, first_stack, part_tissues
from napari_stx.io.vendors.molecules import read_molecules, scaled
from napari_stx.model.dataset import Dataset
from napari_stx.model.raster import Raster
from napari_stx.model.work import track, warn

PLANE_UM = 1.5
"""The instrument's usual step; the table gives only each molecule's plane."""


def read(files: Folder, options: Options) -> Dataset:
    """Molecules, the vendor's cells, and the DAPI and polyT mosaics. Lengths are micrometres."""
    cells = Cells()
    if path := files.take(f"detected_transcripts{TABLE}", f"[^/]*detected_transcripts[^/]*{TABLE}"):
        molecules, _ = read_molecules(path, options)
        cells.molecules = scaled(molecules, 1, options.plane_um or PLANE_UM)
        if "cell" in molecules:
            cells.molecules["cell"] = cell_names(molecules, per_field=False)
    if path := files.take(f"cell_metadata{TABLE}", f"[^/]*cell_metadata[^/]*{TABLE}"):
        name = text.names_of(path)[0]
        table = text.read_table(path, text=[name])
        cells.table = cell_table(table, table[name], "center_x", "center_y", 1)
    if path := files.take(f"cell_by_gene{TABLE}", f"[^/]*cell_by_gene[^/]*{TABLE}"):
        names, counts, genes = matrices.read_matrix(path)
        cells.matrix = matrices.annotated(counts, names.iloc[:, 0], genes)
    if path := files.take(r"cell_boundaries\.parquet", r"[^/]*micron_space\.parquet"):
        cells.outlines, _ = polygons.read_polygons(path, per_field=False)
    elif files.all(r"cell_boundaries/.*\.hdf5"):
        cells.outlines = _old_outlines(files)
    part_tissues(cells, options)
    return dataset("MERSCOPE", cells, files.used, "um", **_stains(files))


def _old_outlines(files: Folder) -> pd.Series:
    """Before 2023 each field's outlines were an HDF5 file."""
    import h5py

    names: list[str] = []
    shapes: list[Any] = []
    for name in track(files.all(r"cell_boundaries/.*\.hdf5"), "Reading outlines"):
        path = files.use(name)
        with text.reading(path), h5py.File(path) as file:
            for cell, planes in file["featuredata"].items():
                pieces = [p for z in planes if z.startswith("zIndex") for p in planes[z].values()]
                rings = [piece["coordinates"][0] for piece in pieces]
                shapes += [shapely.Polygon(ring) for ring in rings if len(ring) > 3]
                names += [cell] * (len(shapes) - len(names))
    return polygons.largest(np.array(shapes, object), names)


def _stains(files: Folder) -> dict[str, Any]:
    found = {}
    for name, stain in (("nuclear_stain", "DAPI"), ("cell_stain", "PolyT")):
        planes = files.all(rf"images/mosaic_{stain}_z\d+\.tiff?")
        if not planes:
            continue
        # Outlines are drawn on the middle plane.
        middle = files.all(rf"images/mosaic_{stain}_z3\.tiff?") or planes[len(planes) // 2 :]
        stack = first_stack([files.use(middle[0])])
        if placement := _placement(files, stack.shape[2]):
            found[name] = Raster(stack.to_dask(), placement[0], origin_um=placement[1])
        else:
            warn("The mosaics are not used, as micron_to_mosaic_pixel_transform.csv is missing.")
    return found


def _placement(files: Folder, width: int) -> tuple[float, tuple[float, float]] | None:
    """The pixel size, and the (y, x) of the first pixel's centre."""
    if path := files.take(r"images/micron_to_mosaic_pixel_transform\.csv"):
        with text.reading(path):
            matrix = np.array([row.cells for row in text.read_rows(path)], float).reshape(3, 3)
        pixel = 1 / matrix[0, 0]
        left, top = -matrix[:2, 2] / matrix.diagonal()[:2]
    elif path := files.take(r"images/manifest\.json"):
        with text.reading(path):
            left, top, right, _ = text.read_json(path)["bbox_microns"]
        pixel = (right - left) / width
    else:
        return None
    return float(pixel), (float(top + pixel / 2), float(left + pixel / 2))
