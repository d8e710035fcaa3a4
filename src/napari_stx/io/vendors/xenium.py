"""10x Genomics Xenium output folders, from the instrument or from Xenium Ranger."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd
import shapely
import tifffile

from napari_stx.io import polygons, text
from napari_stx.io.folder import Folder
from napari_stx.io.formats import read_headers
from napari_stx.io.options import Options
from napari_stx.io.raw.names import role_of
from napari_stx.io.raw.series import split
from napari_stx.io.stack import Stack
from napari_stx.io.vendors import xenium_zarr
from napari_stx.io.vendors.cell_names import with_cell_names
from napari_stx.io.vendors.cells import Cells, cell_table
from napari_stx.io.vendors.common import dataset, part_tissues, record_full_image
from napari_stx.io.vendors.marks import PREFIX, named
from napari_stx.io.vendors.molecules import read_molecules
from napari_stx.io.vendors.tenx import read_10x
from napari_stx.model.dataset import Dataset
from napari_stx.model.molecule_table import SURVEYED, MoleculeTable
from napari_stx.model.raster import Array, Raster
from napari_stx.model.work import warn

PIXEL_UM = 0.2125
_VENDOR_QV = 20
_ZARR, _TIFF = r"\.zarr\.zip", r"\.ome\.tiff?"
_CHANNEL = rf"(?:morphology_focus/)?{PREFIX}(?:morphology_focus_|ch)(\d{{4}})(?:_([^/]*))?{_TIFF}"
BOUNDARY = re.compile("atp1a1|boundary", re.I)
_KIT = ("DAPI", "ATP1A1_CD45_E-Cadherin", "18S", "alphaSMA_Vimentin")
"""The order of the segmentation stains, for files that do not name their channels."""


def read(files: Folder, options: Options) -> Dataset:
    """Molecules, the vendor's cells with their nuclei, and the stains. Lengths are micrometres."""
    cells = Cells()
    if options.only_images and (table := _table(files)) is not None:
        return Dataset("Xenium", (), **_images(files, Cells(table=table), options))
    if path := files.take(*named("transcripts")):
        cells.molecules = with_cell_names(read_molecules(path, options)[0], per_field=False)
    elif path := files.take(*named("transcripts", _ZARR)):
        cells.molecules = xenium_zarr.read_molecules(path, options)
    cells.table = _table(files)
    if path := files.take(*named("cell_feature_matrix", r"\.h5"), r"[^/]*(/matrix)?\.mtx(\.gz)?"):
        cells.matrix = read_10x(path)
    elif path := files.take(*named("cell_feature_matrix", _ZARR)):
        cells.matrix = xenium_zarr.read_matrix(path)
    cells.outlines, cells.nuclei = _outlines(files, "cell"), _outlines(files, "nucleus")
    if cells.table is not None and cells.nuclei is not None and "nucleus_count" not in cells.table:
        count = _nucleus_counts(cells.nuclei).reindex(cells.table.index, fill_value=0)
        if (count != 1).any():
            cells.table["nucleus_count"] = count.to_numpy()
    has_ids = "cell" in getattr(cells.molecules, "columns", ())
    if cells.matrix is not None and has_ids and options.min_qv != _VENDOR_QV:
        cells.proteins, cells.matrix = cells.matrix.obs, None  # It was counted at Q20.
    part_tissues(cells, options)
    return dataset("Xenium", cells, files.used, "um", **_images(files, cells, options))


def _table(files: Folder) -> pd.DataFrame | None:
    # Too many other tables begin with this word for anything to follow it.
    if path := files.take(named("cells")[0], PREFIX + named("cells")[0]):
        table = text.read_table(path, text=["cell_id"])
    elif path := files.take(*named("cells", _ZARR)):
        table = xenium_zarr.read_cells(path)
    else:
        return None
    return cell_table(table, table["cell_id"], "x_centroid", "y_centroid", 1)


def _outlines(files: Folder, kind: str) -> pd.Series | None:
    """None also for an empty set, as after Xenium Ranger has imported cells without nuclei."""
    found = None
    if path := files.take(*named(f"{kind}_boundaries")):
        found, _ = polygons.read_polygons(path, pieces=kind == "nucleus")
    elif path := files.take(*named("cells", _ZARR)):
        found = xenium_zarr.read_outlines(path, kind)
    return found if found is not None and len(found) else None


def _nucleus_counts(nuclei: pd.Series) -> pd.Series:
    """The separate nuclei of each cell. The lobes of an outline that crosses itself touch."""
    shapes = nuclei.to_numpy(object)
    counts = shapely.get_num_geometries(shapes)
    counts[counts > 1] = shapely.get_num_geometries(shapely.buffer(shapes[counts > 1], 1e-3))
    return pd.Series(counts, nuclei.index)


def _images(files: Folder, cells: Cells, options: Options) -> dict[str, Any]:
    """DAPI, the boundary stain, and as pictures the other stains and the proteins."""
    manifest = files.take(rf"{PREFIX}experiment\.xenium(\.gz)?")
    stated = text.read_json(manifest).get("pixel_size") if manifest else None
    placed = cells.table
    if placed is None or placed.empty:
        calls = cells.molecules
        placed = None if calls is None else MoleculeTable.of(calls).sample(SURVEYED, ["x"])
    pixel, stains, pictures = options.pixel_size_um or stated or PIXEL_UM, {}, {}
    record_full_image(pixel)
    for path, name, stack in _channels(files):
        if placed is not None and placed["x"].median() > stack.shape[2] * pixel:
            warn(f"{path.name} does not reach the molecules, as if cropped, and is not used.")
            continue
        # The origin is the image's corner, half a pixel before the first pixel's centre.
        raster = Raster(stack.to_dask(), pixel, origin_um=(pixel / 2,) * 2, coarser=_coarser(path))
        if role_of(name) == "nuclei" and "nuclear_stain" not in stains:
            stains["nuclear_stain"] = raster
        elif BOUNDARY.search(name) and "cell_stain" not in stains:
            stains["cell_stain"] = raster
        else:
            pictures[name] = raster
    return {**stains, "pictures": pictures}


def _channels(files: Folder) -> Iterator[tuple[Path, str, Stack]]:
    """Since version 2 each channel is a file, and before that DAPI was the only one."""
    numbered = [found for name in files.names if (found := re.fullmatch(_CHANNEL, name, re.I))]
    sources = [(files.use(found[0]), int(found[1]), found[2]) for found in numbered]
    kinds = (rf"{PREFIX}morphology{kind}{_TIFF}" for kind in ("_focus", "_mip", ""))
    if not sources and (path := files.take(*kinds)):
        sources = [(path, 0, None)]
    for path, first, suffix in sources:
        for number, entry in enumerate(split(path.name, read_headers(path)), first):
            stated = entry.channel if not re.fullmatch(r"c\d+", entry.channel) else ""
            name = stated or suffix or (*_KIT[number:], f"channel {number}")[0]
            yield path, name.replace("/", "_"), Stack(entry.planes, "max")


def _coarser(path: Path) -> tuple[Array, ...]:
    """The stored pyramid of a file that is one plane."""
    import dask.array as da
    import zarr

    with text.reading(path):
        # As OME, each file would bring all its siblings.
        with tifffile.TiffFile(path, is_ome=False) as tiff:
            count = len(tiff.series[0].levels) if len(tiff.pages) == 1 else 0
        stores = (
            tifffile.imread(path, aszarr=True, level=n, is_ome=False) for n in range(1, count)
        )
        return tuple(da.from_zarr(zarr.open_array(store, mode="r")) for store in stores)
