"""Codebooks that name each gene's images, as in ``Actb,2,Cy5`` or ``Actb,Cy3,Cy5,Cy3``."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from napari_stx.io import text
from napari_stx.io.raw.names import number_in, role_of
from napari_stx.io.text import Row
from napari_stx.model.errors import InputError

ROUND_COLUMN = re.compile(r"(round|cycle|cyc|hyb|base|r|h)?\d{1,3}")
"""The key of a column that holds one round."""

_ROUNDS = ("round", "cycle", "hyb", "hybridization", "hybridisation")
_CHANNELS = ("channel", "dye", "fluorophore", "wavelength")
_COLOURS = ("color", "colour")  # with no rounds beside them, these are for drawing
_DARK = ("", "0", "none", "dark", "na")


def as_bit_rows(path: Path, rows: Sequence[Row], names: Sequence[str]) -> list[Row] | None:
    """Such a table as a header and rows of bits; None for any other. `names` head the genes."""
    for at, header in enumerate(rows[: text.HEAD_LINES]):
        title = text.find(header.cells, names)
        if title and not text.find(header.cells, ("x", "y")):
            body = [
                (row.line, dict(zip(header.cells, row.cells, strict=False)))
                for row in rows[at + 1 :]
                if row.cells != header.cells
            ]
            if codewords := _listed(path, header, title, body) or _by_round(header, title, body):
                return _bit_rows(path, header, codewords)
    return None


Records = list[tuple[int, dict[str, str]]]
Codewords = list[tuple[int, str, set[tuple[int, str]]]]
"""For each codeword its line, its name, and the rounds and channels in which it shines."""


def _listed(path: Path, header: Row, title: str, body: Records) -> Codewords:
    """A row for each gene and image."""
    round_ = text.find(header.cells, _ROUNDS)
    channel = text.find(header.cells, _CHANNELS + _COLOURS if round_ else _CHANNELS)
    if not channel or (not round_ and len(header.cells) > 3):
        return []
    genes: dict[str, tuple[int, str, set[tuple[int, str]]]] = {}
    for line, cells in body:
        name, dye = cells.get(title, ""), cells.get(channel, "")
        stain = role_of(name) != "signal" and not re.search(r"[A-Za-z]\d\d?$", name)  # not DIC1
        if stain or text.key(name) in ("", "none"):
            continue
        number = number_in(re.sub(r"[.,]0+$", "", cells.get(round_, ""))) if round_ else 1
        if number is None or not dye:
            raise InputError(
                f"Row {line} of {path} gives {name} no numbered round or no channel: add it, or "
                "delete the row."
            )
        genes.setdefault(name, (line, name, set()))[2].add((number, re.sub(r"\.0+$", "", dye)))
    return list(genes.values())


def _by_round(header: Row, title: str, body: Records) -> Codewords:
    """A column for each round, which holds a dye or a wavelength."""
    rounds = [cell for cell in header.cells if ROUND_COLUMN.fullmatch(text.key(cell))]
    codewords: Codewords = []
    for line, cells in body:
        dyes = [(number_in(r) or 0, cells.get(r, "")) for r in rounds]
        codewords.append(
            (line, cells.get(title, ""), {d for d in dyes if text.key(d[1]) not in _DARK})
        )
    dye = re.compile(r"[3-7]\d\d|(?!true$|false$)[a-z].+|[3-7]\d\d ?nm", re.I)
    named = [bool(dye.fullmatch(name)) for *_, images in codewords for _, name in images]
    return codewords if len(rounds) > 1 and 2 * sum(named) > len(named) else []


def _bit_rows(path: Path, header: Row, codewords: Codewords) -> list[Row]:
    codes = [{(number, text.key(dye)) for number, dye in images} for *_, images in codewords]
    slots = sorted(set().union(*codes))
    if len(slots) > 1000:
        raise InputError(f"{path} names over 1,000 images, so it is no codebook: choose another.")
    rows = [Row(header.line, ["gene", *(f"round{number}_{dye}" for number, dye in slots)])]
    for (line, name, _), code in zip(codewords, codes, strict=True):
        rows.append(Row(line, [name, *(str(int(slot in code)) for slot in slots)]))
    return rows
