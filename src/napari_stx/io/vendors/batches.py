"""From the batches of a file, which is read once, to a table of molecules."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from napari_stx.io import text
from napari_stx.io.options import Options
from napari_stx.io.vendors.combinations import Numbering
from napari_stx.io.vendors.gene_names import named_rows, spellings
from napari_stx.model.codebook import kind_of
from napari_stx.model.molecule_table import MoleculeTable
from napari_stx.model.molecules import as_molecules

_MOST_SORTED = 2**23  # ids at a time, in the search for repeats


def raw_name(name: str) -> str:
    """What one of the file's own columns is called while the table is read."""
    return f"raw {name}"


def from_batches(
    tables: Iterable[pd.DataFrame],
    columns: Mapping[str, str],
    others: Sequence[str],
    options: Options,
    path: object,
) -> MoleculeTable:
    """The molecules of a table that is read once, with the `raw_name`d labels of its `others`."""
    labels = {name: columns[name] for name in ("gene", "cell", "tile", "sample") if name in columns}
    parser = _Parser(columns, labels | {raw_name(name): name for name in others}, options)
    parsed = MoleculeTable.collect(map(parser.parse, named_rows(tables, columns, path)))
    unsound = parser.unsound
    if "molecule_id" in parsed.without(*unsound) and not _are_unique(parsed):
        unsound.add("molecule_id")
    names = {name: numbering.names() for name, numbering in parser.numberings.items()}

    def named(table: MoleculeTable, name: str) -> MoleculeTable:
        labels = names[name]
        return table.map(lambda part: {name: labels.take(part[name].to_numpy())}, [name])

    respelt = spellings(named(parsed, "gene").count("gene"), path)
    names["gene"] = parser.numberings["gene"].names(respelt)
    table = reduce(named, names, parsed.without(*unsound))
    return _completed(table if "molecule_id" in table else table.numbered())


class _Parser:
    """Turns each batch into numbers, and notes what only the whole table can settle."""

    def __init__(self, columns: Mapping[str, str], labels: Mapping[str, str], options: Options):
        self.columns, self.labels, self.options = columns, labels, options
        self.numberings = {name: Numbering() for name in labels}
        self.unsound: set[str] = set()
        """The columns that some row has no fit value for, and that are therefore not used."""
        self._has_z, self._without_z = False, None

    def parse(self, table: pd.DataFrame) -> pd.DataFrame:
        columns = self.columns
        out: dict[str, Any] = {axis: text.numbers(table, columns[axis]) for axis in "xy"}
        out["z"] = np.zeros(len(table))
        if "z" in columns and table[columns["z"]].notna().any():
            out["z"], self._has_z = text.numbers(table, columns["z"]), True
        elif "z" in columns and len(table) and self._without_z is None:
            self._without_z = table.iloc[:1].copy()
        if self._has_z and self._without_z is not None:
            text.numbers(self._without_z, columns["z"])  # which refuses that row
        for name, numbering in self.numberings.items():
            out[name] = numbering.encode(table[self.labels[name]])
        for name, least, dtype in (("molecule_id", 1, np.int64), ("transcript_id", 0, np.uint64)):
            if name in columns:
                ids = pd.to_numeric(table[columns[name]], errors="coerce")
                is_sound = self._is_sound(name, (ids >= least).all() and (ids % 1 == 0).all())
                out[name] = ids.to_numpy(dtype) if is_sound else np.zeros(len(ids), dtype)
        if "hamming_distance" in columns:
            distances = text.numbers(table, columns["hamming_distance"], gaps=True)
            out["hamming_distance"] = distances.astype(np.float32)
        if "quality" in columns:
            out |= self._quality(text.numbers(table, columns["quality"], gaps=True))
        out["is_control"] = np.zeros(len(table), bool)
        for name, control in (("is_control", ("true", "1")), ("is_gene", ("false", "0"))):
            if name in columns:
                out["is_control"] |= among(table[columns[name]], control)
        return pd.DataFrame(out, copy=False)

    def _quality(self, values: np.ndarray) -> dict[str, Any]:
        if text.key(self.columns["quality"]) != "qv":
            self._is_sound("quality", not ((values < 0) | (values > 1)).any())
            return {"quality": values.astype(np.float32)}
        low = (values < self.options.min_qv).astype(np.int8)
        return {
            "quality": (1 - 10 ** (-values / 10)).astype(np.float32),
            "rejected": pd.Categorical.from_codes(low, ["", "low quality"]),
        }

    def _is_sound(self, name: str, is_sound: bool) -> bool:
        self.unsound |= set() if is_sound else {name}
        return is_sound


def _are_unique(table: MoleculeTable) -> bool:
    """Whether no ``molecule_id`` comes twice. A long table's are sorted a share at a time."""
    shares = len(table) // _MOST_SORTED + 1
    for share in range(shares):
        parts = (part["molecule_id"].to_numpy() for part in table.parts(["molecule_id"]))
        ids = np.sort(
            np.concatenate([one[pd.util.hash_array(one) % shares == share] for one in parts])
        )
        if (ids[1:] == ids[:-1]).any():
            return False
    return True


def _completed(table: MoleculeTable) -> MoleculeTable:
    """With the columns of `as_molecules`, where the names of controls add to those marked."""
    empty = as_molecules(table.empty)
    is_control = np.array([kind_of(name) != "gene" for name in table.genes], bool)
    table = table.map(
        lambda part: {"is_control": part["is_control"] | is_control[part["gene"].cat.codes]},
        ["gene", "is_control"],
    )
    absent = [name for name in empty if name not in table]

    def defaults(part: pd.DataFrame) -> dict[str, Any]:
        blank = pd.Categorical([""]).repeat(len(part))
        return {name: np.float32("nan") if name == "quality" else blank for name in absent}

    return MoleculeTable(empty, table.map(defaults, []).sources)


def among(column: pd.Series, words: Sequence[str]) -> np.ndarray:
    """Whether each of a categorical column's values is one of `words`, in any case."""
    marked = np.array([str(name).lower() in words for name in column.cat.categories], bool)
    return marked[column.cat.codes.to_numpy()]
