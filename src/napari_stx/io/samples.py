"""Reading the table of a study's samples."""

from __future__ import annotations

from pathlib import Path, PureWindowsPath
from typing import Any

from napari_stx.io import text
from napari_stx.model.errors import InputError

MOST_SAMPLES = 10_000


def read_samples(path: Path) -> list[dict[str, Any]]:
    """A row for each sample: its ``data``, its ``name`` ("" if none), and its other ``columns``.

    Paths start from the table's folder. Values stay text, so that animal 007 is not animal 7.
    """
    rows = text.read_rows(path)
    header = next((row for row in rows if text.find(row.cells, ["data"])), None)
    if header is None:
        raise InputError(
            f"{path} has no column 'data': give one with each sample's folder or file."
        )
    names = [text.clean_name(cell) for cell in header.cells]
    if twice := [n for i, n in enumerate(names) if n and text.key(n) in map(text.key, names[:i])]:
        raise InputError(f"{path} has two columns named {twice[0]!r}: rename or remove one.")
    data, sample = text.find(names, ["data"]), text.find(names, ["sample"])
    body = [row for row in rows if row.line > header.line and row.cells != header.cells]
    if not 0 < len(body) <= MOST_SAMPLES:
        raise InputError(f"{path} has {len(body):,} samples: give from 1 to {MOST_SAMPLES:,}.")
    found: list[dict[str, Any]] = []
    for row in body:
        if any(cell for at, cell in enumerate(row.cells) if not "".join(names[at : at + 1])):
            raise InputError(f"Line {row.line} of {path} has a value under no heading: add one.")
        values = {name: row.cell(at) for at, name in enumerate(names) if name}
        if not (typed := values.pop(data or "")):
            raise InputError(f"Line {row.line} of {path} has no data: give a path, or remove it.")
        values = {name: text.clean_name(value) for name, value in values.items()}
        place = path.parent / Path(typed).expanduser()
        place = place if place.exists() else path.parent / PureWindowsPath(typed).as_posix()
        found.append({"data": place, "name": values.pop(sample or "", ""), "columns": values})
    _one_spelling([one["columns"] for one in found], path)
    return found


def _one_spelling(rows: list[dict[str, str]], path: Path) -> None:
    """Refuse "KO" beside "ko", which may be one condition or two."""
    for column in rows[0]:
        spelled: dict[str, str] = {}
        for value in (row[column] for row in rows):
            if (other := spelled.setdefault(value.casefold(), value)) != value:
                raise InputError(
                    f"The column {column!r} of {path} has both {other!r} and {value!r}: spell them "
                    "alike, or make them differ by more than letter case."
                )
