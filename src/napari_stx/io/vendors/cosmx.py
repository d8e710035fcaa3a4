"""NanoString CosMx flat files, in which each field numbers its own cells."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import shapely
import tifffile

from napari_stx.io import polygons, text
from napari_stx.io.folder import Folder
from napari_stx.io.formats import read_headers
from napari_stx.io.options import Options
from napari_stx.io.stack import Orientation, Plane, Stack
from napari_stx.io.vendors import matrices
from napari_stx.io.vendors.cell_names import with_cell_names
from napari_stx.io.vendors.cells import Cells, cell_table, centres_of
from napari_stx.io.vendors.common import dataset, first_stack, part_tissues
from napari_stx.io.vendors.marks import named
from napari_stx.io.vendors.molecules import read_molecules, scaled
from napari_stx.model.dataset import Dataset
from napari_stx.model.experiment import Experiment, Image, Tile
from napari_stx.model.labels import trace_outlines
from napari_stx.model.molecule_table import MoleculeTable
from napari_stx.model.mosaic import mosaic
from napari_stx.model.raster import Raster
from napari_stx.model.work import not_measured, track, warn

PLANE_UM = 0.8
"""The instrument's usual step; the table gives only each molecule's plane."""
_LABELS = r"(?:.*/)?[^/]*CellLabels_F(\d+)\.tiff?"
_IMAGE = re.compile(r"(?:.*/)?Morphology2D/[^/]*_F(\d+)\.tiff?", re.I)


def read(files: Folder, options: Options) -> Dataset:
    """Molecules and the vendor's cells, named FOV_CELL. Lengths are pixels unless a file says."""
    cells, table = Cells(), None
    if path := files.take(*named("[^/]*metadata_file")):
        table = text.read_table(path, text=["fov", "cell_ID"])
    pixel = options.pixel_size_um or _pixel(files, table)
    step = pixel or 1.0
    if not pixel:
        not_measured(
            "units",
            "These CosMx files state no pixel size, so lengths are in pixels and none is in "
            "micrometres: add --pixel-size (0.12028 on current instruments).",
        )
    if options.only_images:
        return Dataset("CosMx", (), "um" if pixel else "px", **_stains(files, table, step))
    if table is not None:
        names = polygons.joined(table["fov"], table["cell_ID"])
        cells.table = cell_table(table, names, "CenterX_global_px", "CenterY_global_px", step)
        cells.table["fov"] = table["fov"].array
    if path := files.take(*named("[^/]*tx_file")):
        columns = ["x=x_global_px", "y=y_global_px", "cell=cell_ID", *options.columns]
        molecules, _ = read_molecules(path, replace(options, columns=columns))
        molecules = with_cell_names(molecules, per_field=True)
        cells.molecules = scaled(molecules, step, options.plane_um or (PLANE_UM if pixel else 1))
    if path := files.take(*named("[^/]*exprMat_file")):
        labels, counts, genes = matrices.read_matrix(path, ("fov", "cellid", "cell"))
        with text.reading(path):
            inside = (labels["cell_ID"] != "0").to_numpy()  # Cell 0 is what lies between cells.
            names = labels["fov"] + "_" + labels["cell_ID"]
        cells.matrix = matrices.annotated(counts[inside], names[inside], genes)
    if path := files.take(*named("[^/]*polygons")):
        cells.outlines = polygons.scaled(polygons.read_polygons(path, per_field=True)[0], step)
    elif files.all(_LABELS):
        cells.outlines = _traced(files, cells, step)
    part_tissues(cells, options)
    stains = _stains(files, table, step)
    return dataset("CosMx", cells, files.used, "um" if pixel else "px", **stains)


def _traced(files: Folder, cells: Cells, step: float) -> pd.Series | None:
    """Outlines from each field's label image, moved onto the cells that it numbers."""
    centres = cells.table
    if centres is None and cells.molecules is not None and "cell" in cells.molecules:
        centres = centres_of(MoleculeTable.of(cells.molecules))[0]
    listed = pd.Index(() if centres is None else centres.index, dtype=object)
    paths = {int(re.findall(_LABELS, name, re.I)[0]): name for name in files.all(_LABELS)}
    fields = {name.partition("_")[0] for name in listed}
    traced = []
    for field in track([field for field in paths if str(field) in fields], "Reading outlines"):
        shapes = trace_outlines(Raster(first_stack([files.use(paths[field])])[0], step))
        traced.append(
            shapes.set_axis(pd.Index([f"{field}_{n}" for n in shapes.index], dtype=object))
        )
    outlines = pd.concat(traced) if traced else pd.Series(dtype=object)
    outlines = outlines[outlines.index.isin(listed)]
    if centres is not None and len(outlines):
        wanted = centres.set_axis(listed)[~listed.duplicated()].loc[outlines.index, ["x", "y"]]
        if (placed := _moved_onto(outlines, wanted)) is not None:
            return placed
    warn("The CellLabels images are not used, as they do not show the cells of the tables.")
    return None


def _moved_onto(outlines: pd.Series, centres: pd.DataFrame) -> pd.Series | None:
    """Each field's outlines, shifted as one onto these centres; None if they fit neither way up."""
    shapes, fields = outlines.to_numpy(object), [name.partition("_")[0] for name in outlines.index]
    own, fits = shapely.get_coordinates(shapely.centroid(shapes)), []
    for mirror in ((1, -1), (1, 1)):  # In most exports the slide's y runs up each image.
        gaps = centres - own * mirror
        shifts = gaps.groupby(np.array(fields)).transform("median")
        fits.append((np.hypot(*(gaps - shifts).to_numpy().T).mean(), mirror, shifts.to_numpy()))
    miss, mirror, shifts = min(fits, key=lambda fit: fit[0])
    if miss > np.sqrt(np.median(shapely.area(shapes))) / 2:
        return None
    each = np.repeat(shifts, shapely.get_num_coordinates(shapes), axis=0)
    return pd.Series(
        shapely.transform(shapes, lambda xy: xy * mirror + each), outlines.index, object
    )


def _stains(files: Folder, cells: pd.DataFrame | None, step: float) -> dict[str, Any]:
    """The nuclear and membrane channels of the fields' Morphology2D images, as lazy mosaics."""
    names = {str(int(found[1])): name for name in files.names if (found := _IMAGE.fullmatch(name))}
    if not names:
        return {}
    channels, tiles = _channels(files.root / next(iter(names.values()))), []
    for field, (left, y, falls) in _corners(cells).iterrows():
        if field in names:
            header = read_headers(files.use(names[field]))[0]
            planes = [Plane(header.source, (int(frame),)) for frame in header.frames.flat]
            # The slide's y runs up each image.
            flipped = [Stack((plane,), orientation=Orientation(flip_rows=True)) for plane in planes]
            stacks = {image: flipped[at] for image, at in channels.items() if at < len(planes)}
            top = y - (header.source.shape[0] - 1) * falls
            tiles += [Tile(field, stacks, (round(top), round(left)))] * bool(stacks)
    if not tiles:
        warn("The Morphology2D images are not used, as their channels or places are not stated.")
        return {}
    slide = Experiment(tuple(tiles), (), (), step)
    return {image.channel: mosaic(slide, image) for image in slide.images}


def _channels(path: Path) -> dict[Image, int]:
    """The page of each stain. The instrument's ultraviolet channel, U, is always the nuclei."""
    with text.reading(path), tifffile.TiffFile(path) as tiff:
        notes = tiff.pages.first.description

    def stated(key: str) -> list[str]:
        return re.findall(rf'"{key}":\s*"([^"]+)"', notes)

    order = "".join(stated("ChannelOrder")[:1])
    letters = {"nuclear_stain": "U"}
    for target, letter in zip(stated("BiologicalTarget"), stated("ChannelId"), strict=False):
        if re.search("membrane|cd298|b2m", target, re.I):
            letters["cell_stain"] = letter
    return {Image("", key): order.index(one) for key, one in letters.items() if one in order}


def _corners(cells: pd.DataFrame | None) -> pd.DataFrame:
    """The global x and y of each field's local origin, and whether local y falls as global rises.

    Exports differ in which corner the table of fields gives, so the cells are asked instead.
    """
    columns = [f"Center{axis}_{frame}_px" for frame in ("local", "global") for axis in "XY"]
    if cells is None or not set(columns) <= set(cells):
        return pd.DataFrame()
    x, y, slide_x, slide_y = (text.numbers(cells, name) for name in columns)
    origins = pd.DataFrame({"x": slide_x - x, "rises": slide_y - y, "falls": slide_y + y})
    fields = origins.groupby(cells["fov"].to_numpy(object))
    falls = fields["falls"].std().sum() < fields["rises"].std().sum()
    return fields.median()[["x", "falls" if falls else "rises"]].assign(flag=falls)


def _pixel(files: Folder, cells: pd.DataFrame | None) -> float | None:
    """From a quantity that the files give both in pixels and in a length."""
    if cells is not None and {"Area", "Area.um2"} <= set(cells) and len(cells):
        return float(np.sqrt(cells["Area.um2"].sum() / cells["Area"].sum()))
    if path := files.take(*named("[^/]*fov_positions_file")):
        fields = text.read_table(path)
        for axis in "xy":
            pair = [f"{axis}_global_mm", f"{axis}_global_px"]
            if set(pair) <= set(fields) and fields[pair[1]].nunique() > 1:
                length, pixels = (np.ptp(text.numbers(fields, name)) for name in pair)
                return float(1000 * length / pixels)
    return None
