"""10x Genomics Xenium output folders."""

from __future__ import annotations

from typing import Any

from napari_stx.io import polygons, text
from napari_stx.io.folder import Folder
from napari_stx.io.options import Options
from napari_stx.io.vendors import matrices
from napari_stx.io.vendors.cells import Cells, cell_names, cell_table
from napari_stx.io.vendors.common import TABLE, dataset, first_stack, part_tissues
from napari_stx.io.vendors.molecules import read_molecules
from napari_stx.model.dataset import Dataset
from napari_stx.model.raster import Raster
from napari_stx.model.work import warn

PIXEL_UM = 0.2125
_VENDOR_QV = 20
_STAINS = {
    "nuclear_stain": (
        r"morphology_focus/(morphology_focus_0000|ch0000_.*)\.ome\.tiff?",
        r"morphology_focus\.ome\.tiff?",
        r"morphology_mip\.ome\.tiff?",
        r"morphology\.ome\.tiff?",
    ),
    "cell_stain": (r"morphology_focus/(morphology_focus_0001|ch0001_.*)\.ome\.tiff?",),
}


def read(files: Folder, options: Options) -> Dataset:
    """Molecules, the vendor's cells with their nuclei, and the stains. Lengths are micrometres."""
    cells = Cells()
    if path := files.take(f"transcripts{TABLE}"):
        cells.molecules, _ = read_molecules(path, options)
        if "cell" in cells.molecules:
            cells.molecules["cell"] = cell_names(cells.molecules, per_field=False)
    if path := files.take(f"cells{TABLE}"):
        table = text.read_table(path, text=["cell_id"])
        cells.table = cell_table(table, table["cell_id"], "x_centroid", "y_centroid", 1)
    if path := files.take(r"cell_feature_matrix\.h5"):
        cells.matrix = matrices.read_10x(path)
    elif path := files.take(r"cell_feature_matrix/matrix\.mtx(\.gz)?"):
        cells.matrix = matrices.read_10x(path.parent)
    if path := files.take(f"cell_boundaries{TABLE}"):
        cells.outlines, _ = polygons.read_polygons(path)
    if path := files.take(f"nucleus_boundaries{TABLE}"):
        cells.nuclei, _ = polygons.read_polygons(path, pieces=True)  # A cell may have several.
    if options.min_qv != _VENDOR_QV and "cell" in getattr(cells.molecules, "columns", ()):
        cells.matrix = None  # It was counted at another threshold.
    part_tissues(cells, options)
    return dataset("Xenium", cells, files.used, "um", **_stains(files, cells, options))


def _stains(files: Folder, cells: Cells, options: Options) -> dict[str, Any]:
    manifest = files.take(r"experiment\.xenium")
    stated = text.read_json(manifest).get("pixel_size") if manifest else None
    placed = cells.table if cells.molecules is None else cells.molecules
    found = {}
    for name, patterns in _STAINS.items():
        if not (path := files.take(*patterns)):
            continue
        stack, pixel = first_stack([path]), options.pixel_size_um or stated or PIXEL_UM
        if placed is not None and placed["x"].median() > stack.shape[2] * pixel:
            warn(f"{path.name} does not reach the molecules, as if cropped, and is not used.")
            continue
        # The origin is the image's corner, half a pixel before the first pixel's centre.
        found[name] = Raster(stack.to_dask(), pixel, origin_um=(pixel / 2, pixel / 2))
    return found
