"""A SpatialData store as molecules, cells and stains."""

from __future__ import annotations

from pathlib import Path

import pandas as pd

from napari_stx.io import text
from napari_stx.io.columns import named_columns
from napari_stx.io.options import Options
from napari_stx.io.spatialdata import library_for
from napari_stx.io.vendors.cell_names import with_cell_names
from napari_stx.io.vendors.cells import Cells
from napari_stx.io.vendors.common import dataset, part_tissues
from napari_stx.io.vendors.spatialdata import points
from napari_stx.io.vendors.spatialdata.frames import Frames
from napari_stx.io.vendors.spatialdata.points import SYSTEM
from napari_stx.io.vendors.spatialdata.stains import read_stains
from napari_stx.io.vendors.spatialdata.tables import Table, read_tables
from napari_stx.model.dataset import Dataset
from napari_stx.model.molecule_table import MoleculeTable
from napari_stx.model.work import warn


def read_spatialdata(path: Path, options: Options) -> Dataset:
    """All points that have genes, the table with its shapes or labels, and the stains."""
    library = library_for(path)
    with text.reading(path):
        store = library.read_zarr(path)
    frames = Frames(library, store, points.molecule_elements(store, path, options), options)
    table = read_tables(frames, path) if store.tables else Table(Cells(), pd.DataFrame(), None)
    cells, systems = table.cells, set()
    if frames.points:
        rows, columns = points.read_points(frames, path, options)
        cells.molecules, rows = points.as_molecules(rows, columns, frames, path, options)
        systems = {frames.system(name) for name in frames.points}
        _link(table, rows, columns.get("cell"), options)
    if cells.table is not None:
        own = cells.table.pop(SYSTEM)
        systems |= set(own) - {""}
        if own.nunique() > 1 and "sample" not in cells.table:
            cells.table["sample"] = own
    part_tissues(cells, options)
    files = sorted(
        file for file in path.rglob("*") if file.suffix in (".json", ".parquet") and file.is_file()
    )
    return dataset(
        "SpatialData", cells, files or [path], frames.unit, **read_stains(frames, systems)
    )


def _link(table: Table, rows: pd.DataFrame, column: str | None, options: Options) -> None:
    """Give each molecule its row of the table. Without that, the outlines will."""
    cells, molecules = table.cells, table.cells.molecules
    assert isinstance(molecules, pd.DataFrame)
    if cells.table is None or not len(cells.table):
        if column:
            cells.molecules = with_cell_names(MoleculeTable.of(molecules))
        return
    ids = [column] if "cell" in named_columns(options) else [column, table.instance_key]
    ids = [name for name in dict.fromkeys(ids) if name in rows]
    obs = table.obs.loc[cells.table.index]
    keys = [obs[name] for name in dict.fromkeys([table.instance_key, *ids]) if name in obs]
    keys += [obs[name] for name in obs if text.key(name) in ("cellid", "entityid")]
    systems = (rows[SYSTEM], cells.table[SYSTEM]) if SYSTEM in rows else None
    linked = points.linked_cells(
        molecules,
        (rows[name] for name in ids),
        cells.table,
        [*keys, obs.index.to_series()],
        systems,
    )
    cells.molecules = molecules = molecules.drop(columns="cell", errors="ignore")
    if linked is not None:
        molecules["cell"] = linked
    elif ids:
        warn(f"The points' {ids[0]} does not name the table's cells, and is not used.")
