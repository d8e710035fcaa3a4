"""The labels of a table in parts: one numbering for a column, and the combinations that occur."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from napari_stx.model.molecule_table import MoleculeTable


class Numbering:
    """One number for each name in a column, whose batches each have their own categories."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def encode(self, column: pd.Series) -> np.ndarray:
        """The numbers of a categorical column that has no gaps."""
        codes, names = column.cat.codes.to_numpy(), column.cat.categories
        used, numbers = np.bincount(codes, minlength=len(names)) > 0, np.zeros(len(names), np.int32)
        numbers[used] = [self._numbers.setdefault(n, len(self._numbers)) for n in names[used]]
        return numbers[codes]

    def names(self, renamed: Mapping[str, str] = {}) -> pd.Categorical:
        """The name of each number, with sorted categories."""
        return pd.Categorical(np.array([renamed.get(n, n) for n in self._numbers], object))


class Combinations:
    """The distinct rows of some columns, whose categories are the same in every part."""

    def __init__(self, table: MoleculeTable, columns: Sequence[str]) -> None:
        self._table, self._columns = table, list(columns)
        types = table.empty.dtypes[self._columns]
        self._sizes = [len(dtype.categories) + 1 for dtype in types]
        keys = np.zeros(0, np.int64)
        for part in table.parts(columns):
            keys = pd.unique(np.r_[keys, self._keys(part)])
        self._index = pd.Index(keys)
        codes = zip(types.items(), np.unravel_index(keys, self._sizes), strict=True)
        self.frame = pd.DataFrame(
            {name: pd.Categorical.from_codes(own - 1, dtype=dtype) for (name, dtype), own in codes}
        )
        """A row for each, in the order in which they first occur."""

    def rows_of(self, part: pd.DataFrame) -> np.ndarray:
        """The row of `frame` that each of a part's rows has."""
        return self._index.get_indexer(self._keys(part))

    def reduce(self, function: np.ufunc, start: float, column: str) -> np.ndarray:
        """A ufunc over each combination's values in another column."""
        found = np.full(len(self.frame), start)
        for part in self._table.parts([*self._columns, column]):
            function.at(found, self.rows_of(part), part[column].to_numpy())
        return found

    def labelled(self, name: str, labels: Any) -> MoleculeTable:
        """The table with a column that gives each combination its label."""
        labels = pd.Categorical(labels)
        return self._table.map(lambda part: {name: labels.take(self.rows_of(part))}, self._columns)

    def _keys(self, part: pd.DataFrame) -> np.ndarray:
        codes = [part[name].cat.codes.to_numpy(np.int64) + 1 for name in self._columns]
        return np.ravel_multi_index(codes, self._sizes)
