"""Writing results in the formats that other tools read."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from napari_stx.io.export.csv_text import csv_rows
from napari_stx.io.export.manifest import MANIFEST as MANIFEST
from napari_stx.io.export.manifest import PLOTS as PLOTS
from napari_stx.io.export.manifest import Plan as Plan
from napari_stx.io.export.manifest import Writer as Writer
from napari_stx.io.export.manifest import export as export
from napari_stx.model.cell_table import CellColumn, cell_columns, free_name, read_rows
from napari_stx.model.cells import sharing_arrays
from napari_stx.model.molecule_table import MoleculeTable
from napari_stx.model.work import progress, track
from napari_stx.numerics.side_by_side import runs, side_by_side

if TYPE_CHECKING:
    from anndata import AnnData

_MOLECULE_COLUMNS = [
    "molecule_id",
    "x",
    "y",
    "z",
    "gene",
    "is_control",
    "quality",
    "cell_id",
    "tile",
]
_FURTHER_COLUMNS = (
    *("cell_probability", "sample", "molecule_type", "foreground_probability"),
    *("intensity", "snr", "cluster_size", "added_by_user"),
    *("gene_probability", "detectability"),
)
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?[\d.]+")
_ROWS = 2**16  # that one task spells
OUTLINES_AT_ONCE = 2**15
_VALUES = 4_000_000  # of the table of cells, that are in memory at a time


def _as_text(value: Any) -> Any:
    """An apostrophe keeps a spreadsheet from taking a name such as =A1 for a formula."""
    risky = isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value)
    return f"'{value}" if risky else value


def _inert(table: pd.DataFrame) -> pd.DataFrame:
    table = table.copy(deep=False)
    for at, dtype in enumerate(table.dtypes):  # by place, since two columns may share a name
        if not pd.api.types.is_numeric_dtype(dtype):
            table.isetitem(at, table.iloc[:, at].map(_as_text, na_action="ignore"))
    return table.rename(columns=_as_text)


def as_tsv(table: pd.DataFrame) -> str:
    """A table as spreadsheets paste it: tabs, a header, every digit, and text that stays text."""
    return _inert(table).to_csv(sep="\t", index=False, lineterminator="\n")


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """A table whose text stays text in a spreadsheet. An index is kept if it holds names."""
    if not pd.api.types.is_integer_dtype(table.index):
        table = table.reset_index(allow_duplicates=True)
    _inert(table).to_csv(path, index=False)


def write_molecules(molecules: pd.DataFrame | MoleculeTable, path: Path) -> None:
    """The calls, with ``cell_id`` 0 until they are assigned."""
    table = MoleculeTable.of(molecules)
    if "cell_id" not in table:
        table = table.map(lambda part: {"cell_id": 0}, [])
    names = _MOLECULE_COLUMNS + [name for name in _FURTHER_COLUMNS if name in table]
    table.empty[names].to_csv(path, index=False)
    with path.open("ab") as file:
        for index in track(range(len(table.sources)), "Writing molecules"):
            part = _inert(table.part(index, names))
            pieces = (part.iloc[rows] for rows in runs(len(part), _ROWS))
            file.writelines(side_by_side(lambda rows: csv_rows(rows.round(5)), pieces))


def write_cells(cells: AnnData, path: Path, *, barcodes: Sequence[str] | None = None) -> None:
    """The flat table of the cells, a few rows at a time.

    With `barcodes` it goes with a count matrix: it starts with those, and has no genes.
    """
    import pyarrow as pa
    from pyarrow import csv

    columns = {name: one for name, one in cell_columns(cells).items() if one.by_default}
    if barcodes is not None:
        columns = {name: one for name, one in columns.items() if one.kind != "gene"}
        names = CellColumn(np.array(barcodes, object).__getitem__, "Barcode", "label")
        columns = {free_name("barcode", columns, "name"): names, **columns}
    labels = [name for name, one in columns.items() if one.kind == "label"]
    step = max(1, _VALUES // max(len(columns), 1))
    _inert(pd.DataFrame(columns=list(columns))).to_csv(path, index=False, lineterminator="\n")
    with path.open("ab") as file:
        for start in range(0, cells.n_obs, step):
            progress("Writing cells", start, cells.n_obs)
            rows = read_rows(columns, cells.obs_names, slice(start, start + step))
            rows = _inert(rows.astype(dict.fromkeys(labels, "string")))
            # pandas takes ten times as long over a hundred million counts.
            arrays = [pa.array(values, from_pandas=True) for _, values in rows.items()]
            table = pa.Table.from_arrays(arrays, list(columns))
            csv.write_csv(table, file, csv.WriteOptions(include_header=False))


def write_h5ad(cells: AnnData, path: Path) -> None:
    """An AnnData in the form that old and new releases of anndata both read."""
    cells = sharing_arrays(cells)
    cells.obs, cells.var = _storable(cells.obs), _storable(cells.var)
    for name, value in list(cells.obsm.items()):
        if isinstance(value, pd.DataFrame):
            cells.obsm[name] = _storable(value)
    cells.uns = _storable_settings(dict(cells.uns))
    cells.write_h5ad(path)


def hdf5_key(name: object) -> str:
    """With no slash, which HDF5 takes for a path."""
    return str(name).replace("/", "|")


def _storable_settings(value: Any) -> Any:
    """HDF5 holds only lists of one plain type, so any other becomes JSON text."""
    if isinstance(value, dict):
        return {hdf5_key(key): _storable_settings(one) for key, one in value.items()}
    plain = not isinstance(value, list) or {*map(type, value)} in ({str}, {int}, {float}, {bool})
    return value if plain else json.dumps(value)


def _storable(table: pd.DataFrame) -> pd.DataFrame:
    """With plain Python strings, and columns' names that HDF5 takes."""
    table = table.rename(columns=hdf5_key)
    table.index = table.index.astype(object)
    for name in table.select_dtypes(include=["object", "string", "category"]):
        values = table[name].astype("category")
        if not pd.api.types.is_numeric_dtype(values.cat.categories):
            values = values.cat.rename_categories(values.cat.categories.map(str).astype(object))
        table[name] = values
    return table


def write_geojson(outlines: pd.Series, path: Path) -> None:
    """A feature for each cell, in (x, y), with the cell's id."""
    import shapely

    with path.open("w", encoding="utf-8") as file:
        file.write('{"type":"FeatureCollection","features":[\n')
        for start in range(0, len(outlines), OUTLINES_AT_ONCE):
            some = outlines.iloc[start : start + OUTLINES_AT_ONCE]
            shapes = shapely.to_geojson(some.to_numpy(object))
            features = (
                f'{{"type":"Feature","id":{cell},"properties":{{"cell_id":{cell}}},'
                f'"geometry":{shape or "null"}}}'
                for cell, shape in zip(map(int, some.index), shapes, strict=True)
            )
            file.write(",\n" * bool(start) + ",\n".join(features))
        file.write("\n]}\n")
