"""Passes over a table of molecules that keep every worker busy."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import pandas as pd

from napari_stx.model.molecule_table import MoleculeTable
from napari_stx.model.work import current, progress
from napari_stx.numerics.side_by_side import side_by_side

T = TypeVar("T")

_MOST_AT_ONCE = 8


def each_part(
    function: Callable[[pd.DataFrame], T], table: MoleculeTable, columns: Sequence[str], label: str
) -> Iterator[T]:
    """`function` of each part that has rows, in order. A few are read and worked on at once."""
    count, step = len(table.sources), min(current().workers, _MOST_AT_ONCE)
    for start in range(0, count, step):
        progress(label, start, count)
        some = range(start, min(start + step, count))
        yield from side_by_side(lambda index: function(table.part(index, columns)), some)
