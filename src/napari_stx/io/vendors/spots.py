"""Counts that come without molecules: AnnData, Visium, and tables of counts and coordinates."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from PIL import Image

from napari_stx.io import text
from napari_stx.io.columns import columns_of, named_columns, sample_columns
from napari_stx.io.folder import Folder
from napari_stx.io.options import Options
from napari_stx.io.vendors import matrices
from napari_stx.io.vendors.cells import further_columns
from napari_stx.io.vendors.tissues import sample_names, tissue_columns
from napari_stx.io.vendors.units import micrometres_per_unit
from napari_stx.io.vendors.unnamed_tissues import unnamed_tissues
from napari_stx.model.cells import Assignment
from napari_stx.model.dataset import Dataset
from napari_stx.model.errors import InputError
from napari_stx.model.raster import Raster
from napari_stx.model.reference import LARGEST_LOG, exact_counts
from napari_stx.model.work import not_measured, put_right, stop, warn

if TYPE_CHECKING:
    from anndata import AnnData

VISIUM_PITCH_UM = 100.0
VISIUM_POSITIONS = r"spatial/tissue_positions(_list)?\.(csv|txt|parquet)"


def as_cells(data: AnnData, path: Path, options: Options, stated: bool = False) -> AnnData:
    """`data`, given ``obsm["spatial"]``, ``obs["cell_id"]`` and, if it has them, samples.

    Positions that are `stated` to be micrometres are not scaled.
    """
    named = named_columns(options)
    wanted = named.pop("sample", None)
    columns = columns_of(map(str, data.obs.columns), named)
    if absent := next((v for k, v in named.items() if v and k not in columns), None):
        raise InputError(f"{path} has no column {absent}: it has {', '.join(data.obs) or 'none'}.")
    key = None if named.get("x") else text.find(data.obsm, ("spatial", "xspatial"))
    if key is None and not {"x", "y"} <= set(columns):
        raise InputError(f"{path} has no positions: put (x, y) in obsm['spatial'].")
    given = data.obsm[key] if key else data.obs[[columns[a] for a in "xyz" if a in columns]]
    places = pd.DataFrame(np.asarray(given)).apply(pd.to_numeric, errors="coerce").to_numpy(float)
    if places.shape[1] not in (2, 3) or not np.isfinite(places).all():
        raise InputError(f"{path} has cells without a position: give each an (x, y), or drop it.")
    scale = micrometres_per_unit(places[:, :2], "cells", stated, options)
    places = places * (scale, scale, options.plane_um or scale)[: places.shape[1]]
    data.obsm["spatial"] = places
    if wanted is None:
        samples = tissue_columns(data.obs, places, columns.get("sample"), data.X, options)
        if (tissue := unnamed_tissues(data.obs, places, samples)) is not None:
            data.obs["tissue_in_file"] = tissue
            samples.append("tissue_in_file")
    else:
        samples = sample_columns(map(str, data.obs.columns), wanted, path)
    names = sample_names(data.obs, samples)
    if samples != ["sample"]:
        data.obs = data.obs.rename(columns={"sample": "original_sample"})
    if samples == ["sample"] or len(names.categories) > 1:
        data.obs["sample"] = names
    ids = data.obs.get("cell_id")
    if ids is None or ids.dtype.kind not in "iu" or not ids.is_unique or ids.min() < 1:
        data.obs = data.obs.rename(columns={"cell_id": "original_cell_id"})
        data.obs["cell_id"] = np.arange(1, data.n_obs + 1)
    to_counts(data, path)
    if gaps := int(np.isnan(matrices.entries(data.X)).sum()):
        not_measured("missing_counts", f"{gaps:,} counts of {path.name} are missing, and not zero.")
    return data


def to_counts(data: AnnData, path: Path) -> None:
    """Undo scaling and logs where the values allow it. What was stored is kept as a layer."""
    if matrices.are_counts(data.X):
        return
    values = matrices.entries(data.X)
    if (values >= 0).all() and (found := exact_counts(data.X)):
        data.layers["original"], data.X = data.X, found[0]
        put_right("raw_counts", f"{path.name} holds {found[1]}, which are turned back into counts.")
    elif np.nanmin(values) < 0 or np.nanmax(values) <= LARGEST_LOG:
        stop(
            "raw_counts",
            f"The values of {path.name}, from {np.nanmin(values):.3g} to {np.nanmax(values):.3g}, "
            "seem to be logs or scores, and analyses need counts: put those in layers['counts'].",
        )
    else:
        warn(f"The values of {path.name} are not whole: methods that model counts will stop.")


def _dataset(title: str, cells: AnnData, files: list[Path], known: bool, **shown: Any) -> Dataset:
    description = f"{title}: {cells.n_obs:,} cells or spots, {cells.n_vars:,} genes"
    description += "" if known else ", lengths in unknown units"
    unit: Any = "um" if known else "px"
    return Dataset(description, tuple(files), unit, assignment=Assignment(cells), pictures=shown)


def read_anndata(path: Path, options: Options) -> Dataset:
    """An .h5ad file with positions."""
    data = matrices.read_h5ad(path)
    known = str(data.uns.get("unit")) == "um"
    scale = 1.0 if known else options.pixel_size_um or 1.0
    cells, pictures = as_cells(data, path, options, known), {}
    slides = data.uns.get("spatial")
    if isinstance(slides, dict) and len(slides) == 1 and not known:  # As scanpy keeps Visium.
        (slide,) = slides.values()
        for size in ("lowres", "hires") if isinstance(slide, dict) else ():
            factor = slide.get("scalefactors", {}).get(f"tissue_{size}_scalef")
            if factor and size in slide.get("images", {}):
                pictures["tissue"] = _picture(slide["images"][size], scale / factor)
    return _dataset("AnnData", cells, [path], known or bool(options.pixel_size_um), **pictures)


def _picture(pixels: np.ndarray, step: float) -> Raster:
    colours = pixels[..., :3] if pixels.ndim == 3 else pixels
    return Raster(colours, float(step), origin_um=(step / 2, step / 2))


def read_visium(files: Folder, options: Options) -> Dataset:
    """A Space Ranger folder: the spots under the tissue, and the picture of it."""
    other = r"(?!.*(molecule_info|probe_bc|feature_slice))[^/]*\.h5"
    path = files.take(r"[^/]*filtered_feature_bc_matrix\.h5", r"[^/]*\.h5ad", other)
    listed = None if path else files.take(r"filtered[^/]*/matrix\.mtx.*", r"raw[^/]*/matrix\.mtx.*")
    if not (path := path or (listed.parent if listed else None)):
        raise InputError(f"{files.root} has no counts: add filtered_feature_bc_matrix.h5.")
    data = matrices.read_h5ad(path) if path.suffix == ".h5ad" else matrices.read_10x(path)
    spots = _visium_positions(files.take(VISIUM_POSITIONS) or files.root)
    scales = files.take(r"spatial/scalefactors_json\.json")
    factors = text.read_json(scales) if scales else {}
    pixel = options.pixel_size_um or factors.get("microns_per_pixel") or _pixel_from_pitch(spots)
    under = data.obs_names.isin(spots.index[spots["in_tissue"] > 0])
    if not under.any():
        raise InputError(f"No barcode of {path} has a position: use one run's own files.")
    data = data[under].copy()
    data.var = data.var.drop(columns="control", errors="ignore")
    spots = spots.loc[data.obs_names]
    data.obsm["spatial"] = spots[["x", "y"]].to_numpy()
    options = replace(options, pixel_size_um=pixel)
    for name in ("array_row", "array_col"):
        data.obs[name] = spots[name].to_numpy(int)
    pictures: dict[str, Raster] = {}
    for size in ("hires", "lowres"):
        factor = factors.get(f"tissue_{size}_scalef")
        if factor and not pictures and (image := files.take(rf"spatial/tissue_{size}_image\.png")):
            with text.reading(image), Image.open(image) as opened:
                pictures["tissue"] = _picture(np.asarray(opened.convert("RGB")), pixel / factor)
    return _dataset("Visium", as_cells(data, path, options), files.used, True, **pictures)


def _visium_positions(path: Path) -> pd.DataFrame:
    names = ["barcode", "in_tissue", "array_row", "array_col", "y", "x"]
    with text.reading(path):
        if path.suffix == ".parquet":
            table = text.read_table(path).set_axis(names, axis=1)
        else:  # Space Ranger has written a header only since version 2.
            rows = [row.cells for row in text.read_rows(path) if text.is_number(row.cells[-1])]
            table = pd.DataFrame(rows, columns=names)
        return table.set_index("barcode").astype(float)


def _pixel_from_pitch(spots: pd.DataFrame) -> float:
    """Neighbours in a row are two array columns apart."""
    design = np.c_[spots["array_col"] / 2, spots["array_row"], np.ones(len(spots))]
    steps = np.linalg.lstsq(design, spots[["x", "y"]].to_numpy(), rcond=None)[0]
    return VISIUM_PITCH_UM / float(np.hypot(*steps[0]))


def read_counts(counts: Path, places: Path, options: Options) -> Dataset:
    """A matrix, either way round, and a table of x and y that begins with the cells' names."""
    header = text.names_of(places)
    table, columns = text.read_table(places, text=header[:1]), columns_of(header)
    axes = {axis: text.numbers(table, columns[axis]) for axis in "xyz" if axis in columns}
    rest = further_columns(table.drop(columns=[header[0], *(columns[axis] for axis in axes)]))
    cells = rest.assign(**axes).set_axis(pd.Index(table[header[0]].astype(str).to_numpy(object)))
    if cells.index.has_duplicates:
        twice = cells.index[cells.index.duplicated()][0]
        raise InputError(f"{places} has {twice} twice: begin each row with a name of its own.")
    data = matrices.oriented(counts, cells.index, places)
    data.obsm["spatial"] = cells.loc[data.obs_names, list(axes)].to_numpy()
    data.obs = cells.loc[data.obs_names, rest.columns]
    known = options.pixel_size_um
    data = as_cells(data, counts, options)
    return _dataset("Counts", data, [counts, places], bool(known))
