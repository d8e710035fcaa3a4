"""Large tables as data frames, and their columns as labels or numbers."""

from __future__ import annotations

import re
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from napari_stx.io.text.cells import clean_name, is_number
from napari_stx.io.text.rows import (
    HeaderTest,
    Row,
    is_parquet,
    layout_of,
    open_parquet,
    open_text,
    reading,
)
from napari_stx.model.errors import InputError

_POINTED_THOUSANDS = r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d+)?"


def first_rows(path: Path, fits: HeaderTest | None = None) -> pd.DataFrame:
    """The first thousand rows or so of a table of any size."""
    if not is_parquet(path):
        with closing(read_chunks(path, 1000, fits=fits)) as chunks:
            return next(chunks, pd.DataFrame())
    with reading(path), open_parquet(path) as file:
        flat = [field.name for field in file.schema_arrow if not field.type.num_fields]
        batch = next(file.iter_batches(1000, columns=flat), None)
        return pd.DataFrame() if batch is None else batch.to_pandas(ignore_metadata=True)


def read_table(path: Path, **options: Any) -> pd.DataFrame:
    """A whole table, with the options of `read_chunks`."""
    (table,) = read_chunks(Path(path), None, **options)
    return table


def read_chunks(
    path: Path,
    rows: int | None,
    *,
    fits: HeaderTest | None = None,
    columns: Iterable[str] | None = None,
    text: Iterable[str] = (),
) -> Generator[pd.DataFrame]:
    """A text or Parquet table with a header, `rows` at a time, indexed by the line of the file.

    `fits` recognises the header below a title. Columns in `text` stay as they were typed (long ids,
    leading zeros, a gene called NaN), as categories. Pass other columns through `numbers`.
    """
    text = list(dict.fromkeys(text))
    wanted = None if columns is None else list(dict.fromkeys(columns))
    header, body, separator = layout_of(path, fits)
    if absent := [name for name in [*text, *(wanted or ())] if name not in header.cells]:
        raise InputError(f"{path} has no column {absent[0]}: export it again, with all columns.")
    if wide := next((row for row in body if len(row.cells) > len(header.cells)), None):
        raise InputError(
            f"Row {wide.line} of {path} has more values than the header has names: "
            "put quotes around values that hold the separator."
        )
    decimal = _decimal_mark(body) if separator == ";" else "."
    with reading(path):
        if is_parquet(path):
            tables: Iterable[pd.DataFrame] = _read_parquet(path, wanted, text, rows)
        else:
            dialect = {"sep": separator, "decimal": decimal}
            tables = _read_text(open_text(path, fits), header, wanted, text, rows, **dialect)
        for table in tables:
            for name in text:
                table[name] = labels(table[name])
            table.attrs = {"path": path, "separator": separator}
            yield table


def _decimal_mark(body: list[Row]) -> str:
    """Among semicolons it is the comma, unless the rows show that their points are decimal."""
    figures = [cell for row in body for cell in row.cells if is_number(cell)]
    if any("," in cell for cell in figures):
        return ","
    points = any("." in cell and not re.fullmatch(_POINTED_THOUSANDS, cell) for cell in figures)
    columns = zip(*(row.cells for row in body), strict=False)
    three_places = any(all("." in c and is_number(c) for c in column) for column in columns)
    return "." if points or three_places else ","


def _read_parquet(
    path: Path, columns: list[str] | None, text: list[str], rows: int | None
) -> Iterator[pd.DataFrame]:
    import pyarrow as pa

    with open_parquet(path) as file:
        if not rows or file.metadata.num_rows <= rows:
            yield _as_frame(file.read(columns), text, 1)
            return
        sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
        line, runs = 1, (np.cumsum(sizes) - 1) // rows
        # Asked for all row groups at once, Arrow holds on to those that it has read.
        for run in np.unique(runs):
            for batch in file.iter_batches(rows, np.flatnonzero(runs == run).tolist(), columns):
                yield _as_frame(pa.Table.from_batches([batch]), text, line)
                line += len(batch)


def _as_frame(arrow: Any, text: list[str], line: int) -> pd.DataFrame:
    for name in text:
        at = arrow.column_names.index(name)
        # As text before pandas sees it, which would round long ids that have gaps among them.
        whole = str(arrow[name].type).startswith(("int", "uint", "decimal", "null", "bool"))
        column = arrow[name].cast("string") if whole else arrow[name]
        arrow = arrow.set_column(at, name, column.dictionary_encode())
    table = arrow.to_pandas(ignore_metadata=True, split_blocks=True, self_destruct=True)
    table.index += line
    return table


def _read_text(
    file: IO[str], header: Row, columns: Any, text: list[str], rows: int | None, **dialect: Any
) -> Iterator[pd.DataFrame]:
    names = header.cells
    first = {name: at for at, name in reversed(list(enumerate(names)))}
    used = sorted(first.values() if columns is None else (first[name] for name in columns))
    with file:
        for _ in range(header.line):
            file.readline()
        found = pd.read_csv(
            file,
            names=range(len(names)),
            index_col=False,
            usecols=used,
            dtype={first[name]: "category" for name in text},
            keep_default_na=False,
            na_values=[""],
            skipinitialspace=True,
            skip_blank_lines=False,
            chunksize=rows,
            **dialect,
        )
        for table in found if rows else [found]:
            table.columns = pd.Index([names[at] for at in used], dtype=object)
            table.index += header.line + 1
            empty = table.isna().to_numpy().all(axis=1)
            yield table[~empty].copy() if empty.any() else table


def labels(column: pd.Series) -> pd.Series:
    """A column of names or ids as categories of clean text; an empty cell is ""."""
    values = column.astype("category")
    names = [_label(value) for value in values.cat.categories] + [""]
    unique, codes = np.unique(np.array(names, object), return_inverse=True)
    found = pd.Categorical.from_codes(codes.astype(np.int32)[values.cat.codes], list(unique))
    return pd.Series(found, column.index, name=column.name).cat.remove_unused_categories()


def _label(value: object) -> str:
    if isinstance(value, bytes):
        value = value.decode()
    name = str(value)
    plain = name.isascii() and name.isprintable() and " " not in name  # as millions of ids are
    return re.sub(r"^(-?\d+)\.0+$", r"\1", name if plain else clean_name(name))


def numbers(table: pd.DataFrame, name: str, *, gaps: bool = False) -> np.ndarray:
    """A column of `read_table` as floats. A value that is none is refused, or NaN with `gaps`."""
    path = table.attrs.get("path", "the table")
    if name not in table:
        raise InputError(f"{path} has no column {name}: export it again, with all columns.")
    values = column = table[name]
    if not pd.api.types.is_numeric_dtype(column):
        typed = column.astype(str).str.strip()
        comma = typed.str.contains(",", regex=False, na=False)
        thousands = typed[comma].str.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
        if comma.any() and thousands.all() and table.attrs.get("separator") != ";":
            raise InputError(
                f"Row {comma.idxmax()} of {path} has {typed[comma].iloc[0]!r} for {name}, where "
                "the comma may mark thousands or decimals: save it with decimal points only."
            )
        if comma.any() or table.attrs.get("separator") == ";":
            typed = _without_thousands(column, typed, path)
        values = pd.to_numeric(typed.str.replace(",", "."), errors="coerce")
    found = values.to_numpy(float, na_value=np.nan)
    bad = ~np.isfinite(found)
    if bad.any() and not gaps:
        value = column.iloc[int(bad.argmax())]
        raise InputError(
            f"Row {column.index[bad.argmax()]} of {path} has "
            f"{'nothing' if pd.isna(value) else repr(str(value)[:40])} for {name}: "
            "give a plain number there, or delete the row."
        )
    return found


def _without_thousands(column: pd.Series, typed: pd.Series, path: object) -> pd.Series:
    """Drop the points from a column that has the like of 1.200,5. Refuse 1.200 by itself."""
    # A long column can hold numbers that pandas has already read, beside its text.
    written = np.array([isinstance(value, str) for value in column], bool)
    pointed = written & typed.str.contains(r"\d\.|\.\d", na=False)
    cells = typed[pointed]
    if cells.empty or not cells.str.fullmatch(_POINTED_THOUSANDS).all():
        return typed
    if not cells.str.contains(r"\..*[.,]").any():
        raise InputError(
            f"Row {cells.index[0]} of {path} has {cells.iloc[0]!r} for {column.name}, where the "
            "point may mark thousands or decimals: save it with no marks for thousands, and with "
            "commas between columns if its points are decimal."
        )
    return typed.mask(pointed, typed.str.replace(".", "", regex=False))
