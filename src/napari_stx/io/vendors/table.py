"""A table of molecules from any tool, with the outlines that lie beside it."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import shapely

from napari_stx.io import polygons, text
from napari_stx.io.columns import in_micrometres
from napari_stx.io.folder import Folder
from napari_stx.io.options import Options
from napari_stx.io.vendors.cell_names import with_cell_names
from napari_stx.io.vendors.cells import Cells, laid_on
from napari_stx.io.vendors.common import dataset
from napari_stx.io.vendors.merscope import z_step
from napari_stx.io.vendors.molecules import read_molecules, scaled
from napari_stx.io.vendors.stains import read_stains
from napari_stx.io.vendors.units import micrometres_per_unit
from napari_stx.model.dataset import Dataset
from napari_stx.model.molecule_table import SURVEYED, MoleculeTable
from napari_stx.model.work import put_right, warn
from napari_stx.numerics.outliers import far_outliers

_WINDOW = 50_000  # molecules
_OUTLINES = r"(?!.*nucle).*(boundar|polygon|outline).*\.(csv|gz|parquet|tsv|geojson)|cells\.geojson"


def read(path: Path, options: Options, files: Folder | None = None) -> Dataset:
    """The molecules, and their cells if the table has ids or its folder has outlines."""
    molecules, columns = read_molecules(path, options, one_slide=False)
    notes = path.with_name("export.json")
    exported = notes.is_file() and text.read_json(notes).get("unit") == "um"
    known = exported or in_micrometres(columns["x"])
    spread = molecules.sample(SURVEYED, ["x", "y"]).to_numpy()
    close = partial(_windows, molecules, spread) if len(spread) < len(molecules) else None
    step = micrometres_per_unit(spread, "molecules", known, options, close)
    planes = text.key(columns.get("z")) == "globalz"
    molecules = scaled(
        molecules, step, options.plane_um or (z_step(molecules, path) if planes else step)
    )
    molecules = with_cell_names(molecules)
    cells = Cells(molecules)
    if files and not options.masks and (names := files.all(_OUTLINES)):
        outlines, nuclei = polygons.read_polygons(files.use(names[0]))
        if sign := _facing(polygons.scaled(outlines, step), molecules, names[0]):
            cells.outlines = polygons.scaled(outlines, (step, sign * step))
            cells.nuclei = None if nuclei is None else polygons.scaled(nuclei, (step, sign * step))
            laid_on(cells, molecules)
            # Outlines that the table's ids do not name take the molecules that they hold.
            named = molecules.empty["cell"].cat.categories if "cell" in molecules else ()
            if outlines.index.isin(named).mean() < 0.5:
                cells.molecules = molecules.without("cell")
    stains = read_stains(files, molecules, step, options) if files and not notes.is_file() else {}
    used = [path, *(files.used if files else [])]
    return dataset("Table", cells, used, "um" if known or options.pixel_size_um else "px", **stains)


def _windows(molecules: MoleculeTable, spread: np.ndarray) -> np.ndarray:
    """The x and y of all molecules around a few of a sample, whose spacing is then the table's."""
    held, found = max(_WINDOW * len(spread) // len(molecules), 1), []
    for x, y in spread[len(spread) // 6 :: len(spread) // 3]:
        reach = np.partition(np.abs(spread - (x, y)).max(1), held)[held]
        found.append(molecules.box((y - reach, x - reach, y + reach, x + reach), ["x", "y"]))
    return np.concatenate(found)


def share_inside(outlines: pd.Series, box: np.ndarray) -> float:
    """The share of the outlines that touch a box of left, top, right and bottom."""
    return float(shapely.intersects(outlines.to_numpy(object), shapely.box(*box)).mean())


def box_of(molecules: pd.DataFrame | MoleculeTable) -> np.ndarray:
    """Left, top, right and bottom, without far outliers."""
    xy = MoleculeTable.of(molecules).sample(SURVEYED, ["x", "y"])
    xy = xy[~far_outliers(xy.to_numpy())]
    return np.r_[xy.min(), xy.max()]


def _facing(outlines: pd.Series, molecules: MoleculeTable, name: str) -> int:
    """The sign of y that lays the outlines on the molecules; 0 if neither does."""
    if len(outlines) and len(molecules):
        for sign in (1, -1):
            if share_inside(polygons.scaled(outlines, (1, sign)), box_of(molecules)) > 0.5:
                if sign < 0:
                    put_right(
                        "mask_placement", f"The y of {name} was mirrored, and is flipped back."
                    )
                return sign
    warn(f"{name} does not lie on the molecules, and is not used: give it as --masks to scale it.")
    return 0
