"""Any table of x, y and gene."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from napari_stx.io import text
from napari_stx.io.options import Options
from napari_stx.model.errors import InputError
from napari_stx.model.molecules import as_molecules
from napari_stx.model.work import warn

_AXIS = (
    "global{} {}global {}location {}centroid center{} vertex{} {} {}pos pos{} position{} "
    "{}position {}coord {}coordinate centroid{}"
)
_GENES = ("gene", "featurename", "target", "genename", "genes", "genesymbol", "targetname")
_MICROMETRES = ("um", "micron", "microns")
NAMES = {
    **{
        axis: (
            *(
                form.format(axis) + unit
                for form in _AXIS.split()
                for unit in (*_MICROMETRES, "", "px", "pixel", "pixels")
            ),
            f"spotlocation{number}",
        )
        for number, axis in enumerate("xyz", 1)
    },
    "gene": (*_GENES, "symbol", "feature", "name", "geneid"),
    "cell": ("cellid", "cell", "entityid", "cellids", "cells", "celllabel", "assignment"),
    "tile": ("tile", "fov", "fovname", "field", "fovid"),
    "sample": ("sample", "sampleid"),
    "quality": ("quality", "qv"),
    "molecule_id": ("moleculeid",),
    "is_control": ("iscontrol",),
    "is_gene": ("isgene",),
}
_TEXT = ("gene", "cell", "tile", "sample", "is_control", "is_gene")


def columns_of(cells: Iterable[str], given: Mapping[str, str] | None = None) -> dict[str, str]:
    """The columns of a header, by what they hold."""
    cells, given = list(cells), given or {}
    wanted = NAMES | {name: (text.key(column),) * bool(column) for name, column in given.items()}
    found = {name: text.find(cells, keys) for name, keys in wanted.items()}
    return {name: column for name, column in found.items() if column is not None}


def is_header(cells: Iterable[str], given: Mapping[str, str] | None = None) -> bool:
    """Whether a row names x, y and gene."""
    return {"x", "y", "gene"} <= set(columns_of(cells, given))


def named_columns(options: Options) -> dict[str, str]:
    """What the user said of the columns."""
    pairs = [item.partition("=") for item in options.columns if item.strip()]
    given = {name.strip().lower(): column.strip() for name, _, column in pairs}
    if set(given) - set(NAMES):
        raise InputError(
            f"--columns '{','.join(options.columns)}' is not understood: give pairs such as "
            "'x=posX', for x, y, z, gene, cell, tile, sample or quality."
        )
    return given


def in_micrometres(column: str) -> bool:
    """Whether the name of a table's x column says so, or is a vendor's for micrometres."""
    return text.key(column).endswith(_MICROMETRES) or text.key(column) in ("globalx", "xlocation")


def read_molecules(path: Path, options: Options) -> tuple[pd.DataFrame, dict[str, str]]:
    """The molecules in the file's own units, and its columns by what they hold.

    The table has the column ``cell``, of the cells' names as text, if the file has ids.
    """
    given = named_columns(options)
    rows, _ = text.head(path)
    header = text.header_of(rows, lambda cells: is_header(cells, given))
    columns = columns_of(header.cells, given)
    needed = ["x", "y", "gene", *(name for name, column in given.items() if column)]
    if absent := next((name for name in needed if name not in columns), None):
        raise InputError(
            f"{path} has no column for {absent} (it has {', '.join(header.cells[:12])[:200]}): "
            f"name it {absent}, or say which it is with --columns '{absent}=NAME'."
        )
    table = text.read_table(
        path,
        fits=lambda cells: is_header(cells, given),
        columns=columns.values(),
        text=[columns[name] for name in _TEXT if name in columns],
    )
    return from_table(table, columns, options), columns


def from_table(table: pd.DataFrame, columns: Mapping[str, str], options: Options) -> pd.DataFrame:
    """Molecules from a table whose text columns have passed through `text.labels`."""
    table = _with_genes(table, columns)
    out = pd.DataFrame({axis: text.numbers(table, columns[axis]) for axis in "xy"})
    if "z" in columns and table[columns["z"]].notna().any():
        out["z"] = text.numbers(table, columns["z"])
    for name in ("gene", "cell", "tile", "sample"):
        if name in columns:
            out[name] = table[columns[name]].cat.remove_unused_categories().array
    if "molecule_id" in columns:
        ids = pd.to_numeric(table[columns["molecule_id"]], errors="coerce")
        if ids.is_unique and (ids > 0).all() and (ids % 1 == 0).all():
            out["molecule_id"] = ids.to_numpy(np.int64)
    if "quality" in columns:
        _add_quality(out, text.numbers(table, columns["quality"], gaps=True), columns, options)
    out = as_molecules(out)
    for name, control in (("is_control", ("true", "1")), ("is_gene", ("false", "0"))):
        if name in columns:
            out["is_control"] |= among(table[columns[name]], control)
    return out


def _with_genes(table: pd.DataFrame, columns: Mapping[str, str]) -> pd.DataFrame:
    path, gene = table.attrs.get("path", "The table"), table[columns["gene"]]
    if len(gene) and text.is_total(gene.iloc[-1]):
        raise InputError(f"Row {gene.index[-1]} of {path} is a total: delete it.")
    if (bare := (gene == "").to_numpy()).any():
        if bare.all():
            raise InputError(f"The column {gene.name} of {path} is empty: give the genes' names.")
        # A row without a place as well holds nothing but spaces.
        if count := int((bare & np.isfinite(text.numbers(table, columns["x"], gaps=True))).sum()):
            warn(f"{count} rows of {path} have no gene, and were left out.")
        table = table[~bare]
    spellings: dict[str, str] = {}
    for name in gene.cat.categories:
        other = spellings.setdefault(
            unicodedata.normalize("NFKC", name).casefold().strip("."), name
        )
        if other != name:  # As for mouse and human genes, so they are not merged.
            warn(f"{path} has both {other} and {name}, which are counted as two genes.")
    return table


def among(column: pd.Series, words: Sequence[str]) -> np.ndarray:
    """Whether each of a categorical column's values is one of `words`, in any case."""
    marked = np.array([str(name).lower() in words for name in column.cat.categories], bool)
    return marked[column.cat.codes.to_numpy()]


def _add_quality(
    out: pd.DataFrame, values: np.ndarray, columns: Mapping[str, str], options: Options
) -> None:
    if text.key(columns["quality"]) == "qv":
        out["quality"] = (1 - 10 ** (-values / 10)).astype(np.float32)
        low = (values < options.min_qv).astype(np.int8)
        out["rejected"] = pd.Categorical.from_codes(low, ["", "low quality"])
    elif not ((values < 0) | (values > 1)).any():
        out["quality"] = values.astype(np.float32)


def scaled(molecules: pd.DataFrame, step: float, z_step: float) -> pd.DataFrame:
    """The molecules with their coordinates multiplied."""
    if step == z_step == 1:
        return molecules
    x, y, z = (molecules[axis] for axis in "xyz")
    return molecules.assign(x=x * step, y=y * step, z=z * z_step)
