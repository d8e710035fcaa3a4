"""Vizgen MERSCOPE output folders."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import shapely

from napari_stx.io import polygons, text
from napari_stx.io.folder import Folder
from napari_stx.io.options import Options
from napari_stx.io.vendors import matrices
from napari_stx.io.vendors.cell_names import with_cell_names
from napari_stx.io.vendors.cells import Cells, cell_table
from napari_stx.io.vendors.common import (
    dataset,
    first_stack,
    is_nearly_square,
    on_square_pixels,
    part_tissues,
    record_full_image,
)
from napari_stx.io.vendors.marks import PREFIX, TABLE, named
from napari_stx.io.vendors.molecules import read_molecules, scaled
from napari_stx.model.dataset import Dataset
from napari_stx.model.errors import InputError
from napari_stx.model.molecule_table import MoleculeTable
from napari_stx.model.work import put_right, track, warn

PLANE_UM = 1.5
"""The instrument's usual step; the table gives only each molecule's plane."""
_PARQUET = r"\.parquet(\.gz)?"
_MERLIN = {"z", "cell_index", "mean_intensity"}
"""Columns that MERlin writes and MERSCOPE does not."""
_FIELD_OUTLINES = rf"{PREFIX}cell_boundaries/.*\.hdf5"
_IMAGES = f"(images/)?{PREFIX}"


def read(files: Folder, options: Options) -> Dataset:
    """Molecules, the vendor's cells, and the DAPI and polyT mosaics. Lengths are micrometres."""
    if options.only_images:
        return Dataset("MERSCOPE", (), **_stains(files))
    cells = Cells()
    if path := files.take(f"detected_transcripts{TABLE}", f"[^/]*detected_transcripts[^/]*{TABLE}"):
        molecules, _ = read_molecules(path, options)
        molecules = scaled(molecules, 1, options.plane_um or z_step(molecules, path, True))
        cells.molecules = with_cell_names(molecules, per_field=False)
    if path := files.take(f"cell_metadata{TABLE}", f"[^/]*cell_metadata[^/]*{TABLE}"):
        name = text.names_of(path)[0]
        table = text.read_table(path, text=[name])
        cells.table = cell_table(table, table[name], "center_x", "center_y", 1)
    if path := files.take(f"cell_by_gene{TABLE}", f"[^/]*cell_by_gene[^/]*{TABLE}"):
        names, counts, genes = matrices.read_matrix(path)
        cells.matrix = matrices.annotated(counts, names.iloc[:, 0], genes)
    own, affixed = named("cell_boundaries", _PARQUET)
    if path := files.take(own, f"[^/]*micron_space{_PARQUET}", affixed):
        cells.outlines, _ = polygons.read_polygons(path, per_field=False)
    elif files.all(_FIELD_OUTLINES):
        cells.outlines = _old_outlines(files)
    part_tissues(cells, options)
    return dataset("MERSCOPE", cells, files.used, "um", **_stains(files))


def z_step(molecules: MoleculeTable, path: Path, is_merscope: bool = False) -> float:
    """The micrometres in one unit of ``global_z``.

    MERlin gives micrometres there, and MERSCOPE, under the same name, the number of the plane.
    """
    levels, header = np.zeros(0), set(text.names_of(path))
    for part in molecules.parts(["z"]):
        levels = np.union1d(levels, part["z"].unique())
        if (levels % 1 != 0).any():
            return 1.0
    if not levels.any():
        return 1.0
    if is_merscope or "transcript_id" in header:
        return PLANE_UM
    if header & _MERLIN or (len(levels) > 1 and np.diff(levels).min() > 1):
        return 1.0
    put_right(
        "units",
        f"The global_z of {path.name} counts from {levels[0]:g} to {levels[-1]:g}, and is taken "
        f"as MERSCOPE's planes, {PLANE_UM} um apart; --plane-um 1 says that it is micrometres.",
    )
    return PLANE_UM


def _old_outlines(files: Folder) -> pd.Series:
    """Before 2023 each field's outlines were an HDF5 file."""
    import h5py

    names: list[str] = []
    shapes: list[Any] = []
    for name in track(files.all(_FIELD_OUTLINES), "Reading outlines"):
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
    shape: tuple[int, ...] = ()
    for name, stain in (("nuclear_stain", "DAPI"), ("cell_stain", "PolyT")):
        planes = files.all(rf"{_IMAGES}mosaic_{stain}_z\d+\.tiff?")
        if not planes:
            continue
        # Outlines are drawn on the middle plane.
        middle = files.all(rf"{_IMAGES}mosaic_{stain}_z3\.tiff?") or planes[len(planes) // 2 :]
        stack = first_stack([files.use(middle[0])])
        if placement := _placement(files, shape := stack.shape[1:]):
            found[name] = on_square_pixels([stack.to_dask()], *placement)
        else:
            warn(
                "The mosaics are not used, as micron_to_mosaic_pixel_transform.csv is missing or "
                "does not fit them."
            )
    with suppress(InputError):  # Without mosaics, nothing else needs their transform.
        if placement := _placement(files, shape):
            record_full_image(placement[0][1], placement[1].tolist())
    return found


def _placement(files: Folder, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray] | None:
    """The (y, x) size of a pixel, which is never quite square, and the mosaic's corner."""
    if path := files.take(rf"{_IMAGES}micron_to_mosaic_pixel_transform\.csv(\.gz)?"):
        with text.reading(path):
            matrix = np.array([row.cells for row in text.read_rows(path)], float).reshape(3, 3)
        step = 1 / np.where(matrix.diagonal(), matrix.diagonal(), np.nan)[1::-1]
        corner = -matrix[1::-1, 2] * step
    elif shape and (path := files.take(rf"{_IMAGES}manifest\.json(\.gz)?")):
        with text.reading(path):
            left, top, right, bottom = map(float, text.read_json(path)["bbox_microns"])
        step, corner = np.divide((bottom - top, right - left), shape), np.array([top, left])
    else:
        return None
    return (step, corner) if is_nearly_square(step) else None
