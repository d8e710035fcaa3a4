"""The rows of a table as text, and its header, whichever kind of file holds it."""

from __future__ import annotations

import csv
import gzip
import io
import json
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from napari_stx.io import unread, workbook
from napari_stx.io.text.cells import clean, key
from napari_stx.model.errors import InputError

WORKBOOKS = (".xlsx", ".xlsm")
SUFFIXES = (".csv", ".tsv", ".txt", ".tab", ".gz", ".parquet", *WORKBOOKS)
SPREADSHEETS = (*WORKBOOKS, ".xls", ".xlsb", ".ods", ".numbers")
SMALL_BYTES = 64 * 2**20
"""The limit for codebooks, positions and other tables that are read row by row."""
HEAD_LINES = 60
"""A header is looked for within this many lines."""
_LINE_CHARACTERS = 2**26
_FAULTS = (
    *(OSError, EOFError, ValueError, KeyError, RecursionError),
    *(csv.Error, zlib.error, zipfile.BadZipFile),
)

csv.field_size_limit(max(csv.field_size_limit(), _LINE_CHARACTERS))


HeaderTest = Callable[[list[str]], object]
"""Says whether a row is the header."""


class Row(NamedTuple):
    """A row that is not empty, without the empty cells at its end."""

    line: int
    cells: list[str]

    def cell(self, at: int) -> str:
        """The text in a column, which is "" beyond the row's end."""
        return self.cells[at] if at < len(self.cells) else ""


SheetTest = Callable[[list[Row]], object]
"""Says whether a workbook's sheet holds the table that is wanted."""


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a library's failure to read `path` into a message for the user."""
    try:
        yield
    except InputError:
        raise
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as 'CSV UTF-8'.") from None
    except FileNotFoundError:
        raise InputError(f"{path} does not exist: check the path.") from None
    except _FAULTS as why:
        cause = " ".join(str(why).split())[:200]
        raise InputError(f"{path} cannot be read ({cause}): copy or export it again.") from why


def is_workbook(name: str) -> bool:
    """Whether a file's name is that of an Excel workbook."""
    return name.lower().endswith(WORKBOOKS)


def headed(fits: HeaderTest) -> SheetTest:
    """The test for a sheet that has such a header."""
    return lambda rows: any(fits(row.cells) for row in rows[:HEAD_LINES])


def _sheet(path: Path, holds: SheetTest | None, title: str = "") -> list[Row]:
    """The one sheet that `holds` the table; of several, that named `title`, or as the file."""
    sheets = {
        name: [Row(line, [c if c.isascii() else clean(c) for c in cells]) for line, cells in rows]
        for name, rows in workbook.read_sheets(path).items()
    }
    if not sheets:
        raise InputError(f"{path} is empty: export or copy it again.")
    tables = [name for name, rows in sheets.items() if sum(len(r.cells) > 1 for r in rows) > 1]
    fitting = [name for name, rows in sheets.items() if holds(rows)] if holds else []
    found = fitting or tables or list(sheets)
    for wanted in filter(None, (key(title), key(path.stem))):
        found = [name for name in found if key(name) == wanted] or found
    if len(found) > 1 and (fitting or not holds):
        raise InputError(
            f"{path} has several sheets that could be meant ({', '.join(found[:6])}): "
            f"name the right one {title or path.stem!r}, or hide the others."
        )
    return sheets[found[0]]


def open_text(path: Path, fits: HeaderTest | None = None) -> IO[str]:
    """The table as text, which for a workbook is CSV with the sheet's own line numbers."""
    unread.refuse(path)
    if is_workbook(path.name):
        rows = dict(_sheet(path, fits and headed(fits)))
        file = io.StringIO()
        csv.writer(file).writerows(rows.get(line, ()) for line in range(1, max(rows) + 1))
        file.seek(0)
        return file
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, "rt", encoding="utf-8-sig")


def _small_text(path: Path, limit: int) -> str:
    with open_text(path) as file:
        content = file.read(limit + 1)
    if len(content) > limit:
        raise InputError(f"{path} is over {limit >> 20} MB: check that it is the right file.")
    return content


def read_json(path: Path, limit: int = SMALL_BYTES) -> Any:
    """The content of a JSON file."""
    with reading(path):
        return json.loads(_small_text(path, limit))


def _separator(lines: Sequence[str]) -> str:
    filled = [re.sub(r'"[^"]*"', "_", line).strip(" \n") for line in lines if line.strip()]
    shares = {mark: sum(mark in line for line in filled) for mark in "\t;,|"}
    # Commas come after semicolons and tabs, since they may be decimal commas.
    for mark, count in shares.items():
        if count and 2 * count >= len(filled):
            return mark
    last = next((mark for mark in shares if filled and mark in filled[-1]), None)
    return last or (" " if filled and " " in filled[-1] else ",")


def _rows(path: Path, lines: Sequence[str]) -> tuple[list[Row], str]:
    rows, separator = [], _separator(lines[:HEAD_LINES])
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    for raw in reader:
        cells = [clean(cell) for cell in raw]
        while cells and not cells[-1]:
            cells.pop()
        if cells and not cells[0].startswith(("```", "sep=")):
            rows.append(Row(reader.line_num, cells))
    if not rows:
        raise InputError(f"{path} is empty: export or copy it again.")
    return rows, separator


def read_rows(path: Path, holds: SheetTest | None = None, title: str = "") -> list[Row]:
    """All rows of a small table, as text. `holds`, then `title`, choose a workbook's sheet."""
    with reading(path):
        if is_workbook(path.name):
            return _sheet(path, holds, title)
        return _rows(path, _small_text(path, SMALL_BYTES).splitlines(keepends=True))[0]


def separator_of(path: Path) -> str:
    """What parts a table's columns, which says how its numbers are written."""
    return "," if is_workbook(path.name) else head(path)[1]


def head(path: Path, fits: HeaderTest | None = None) -> tuple[list[Row], str]:
    """The first rows of a table of any size, and its separator."""
    with reading(path):
        if is_workbook(path.name):
            return _sheet(path, fits and headed(fits))[:HEAD_LINES], ","
        if is_parquet(path):
            with open_parquet(path) as stored:
                return [Row(1, stored.schema_arrow.names)], ","
        with open_text(path) as file:
            lines = iter(lambda: file.readline(_LINE_CHARACTERS), "")
            return _rows(path, list(islice(lines, HEAD_LINES)))


def header_of(rows: Sequence[Row], fits: HeaderTest | None = None) -> Row:
    """The first row that `fits`, or else the first that is about as wide as the table."""
    if fits and (found := next((row for row in rows if fits(row.cells)), None)):
        return found
    width = float(np.median([len(row.cells) for row in rows[len(rows) // 2 :]]))
    return next(row for row in rows if len(row.cells) >= max(width - 1, min(width, 2)))


def layout_of(path: Path, fits: HeaderTest | None = None) -> tuple[Row, list[Row], str]:
    """The header, the first rows below it, and the separator."""
    rows, separator = head(path, fits)
    header = header_of(rows, fits)
    body = [row for row in rows if row.line > header.line]
    # R gives its row names no heading.
    longer = all(len(row.cells) == len(header.cells) + 1 for row in body)
    longer &= not is_workbook(path.name)
    if body and longer and not any(re.fullmatch(r"-?\d*\.\d+", row.cells[0]) for row in body):
        header = Row(header.line, ["", *header.cells])
    return header, body, separator


def names_of(path: Path, fits: HeaderTest | None = None) -> list[str]:
    """The names of a table's columns."""
    return layout_of(path, fits)[0].cells


def is_parquet(path: Path) -> bool:
    """Whether a file's name is that of Parquet, which GEO gzips as it does all files."""
    return path.name.lower().endswith((".parquet", ".parquet.gz"))


@contextmanager
def open_parquet(path: Path) -> Iterator[Any]:
    """The file as a `pyarrow.parquet.ParquetFile`."""
    import pyarrow.parquet as pq

    with ExitStack() as stack:
        packed = stack.enter_context(gzip.open(path)) if path.suffix.lower() == ".gz" else None
        yield stack.enter_context(pq.ParquetFile(packed or path, buffer_size=2**20))
