"""Cell types as numbers, and the groups of cells within which they may be shuffled."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from napari_stx.methods.analyse.prepare import Prepared
from napari_stx.model.errors import InputError
from napari_stx.model.parameters import USUAL_LABELS, Names, as_names, label_columns
from napari_stx.model.work import not_measured, record

MOST_TYPES = 500


@dataclass(frozen=True, eq=False)
class Labelled:
    """The type of each kept cell."""

    column: str
    names: list[str]
    codes: np.ndarray
    """An index into `names`, or ``len(names)`` for a cell of no type or of one not asked for."""
    known: np.ndarray
    """Whether the cell has a label at all."""

    def every_pair(self) -> dict[str, np.ndarray]:
        """The columns ``first`` and ``second`` for a flattened matrix of types by types."""
        names = np.array(self.names, object)
        return {"first": np.repeat(names, len(names)), "second": np.tile(names, len(names))}


def find_labels(data: Prepared, labels: Names) -> str | None:
    """The first of the named columns that the cells have; None if the usual ones are absent."""
    columns = data.cells.obs.columns
    labels = labels if as_names(labels) else USUAL_LABELS
    missing = None if labels == USUAL_LABELS else ", ".join(as_names(labels))
    return next(iter(label_columns(labels, columns)), missing)


def cell_types(data: Prepared, labels: Names, types: Names = "") -> Labelled:
    """The labels that a method's parameters ask for, with the choice recorded."""
    column = find_labels(data, labels) or "cell_type"
    found = data.labels(column)
    found = found.remove_categories([name for name in found.categories if not name.strip()])
    present = list(found.categories)
    if len(data) and not present:
        raise InputError(f"No cell has a label in {column!r}: choose other labels.")
    names = _named(types, present, column) if as_names(types) else present
    if len(names) > MOST_TYPES:
        raise InputError(
            f"{column!r} has {len(names):,} different labels, and the limit is {MOST_TYPES}: "
            "choose coarser labels."
        )
    codes = found.set_categories(names).codes.astype(np.int16)
    codes[codes < 0] = len(names)
    record(labels=column, cells_without_label=int((found.codes < 0).sum()))
    return Labelled(column, names, codes, found.codes >= 0)


def where_types_were_seen(data: Prepared, labels: Names) -> Prepared:
    """Without the cells that lack both counts and a label, whose place would seem empty."""
    if not len(data.unmeasured):
        return data
    unseen = np.isin(data.rows, data.unmeasured) & ~cell_types(data, labels).known
    if unseen.any():
        message = f"{unseen.sum():,} of {len(data):,} cells lack counts and a label"
        not_measured("missing_counts", f"{message}, so their part of the tissue is left out.")
    return data.with_cells(~unseen)


def strata(data: Prepared, codes: np.ndarray) -> np.ndarray:
    """Number the combinations of sample and code from 0."""
    return pd.factorize(data.samples * (int(codes.max(initial=0)) + 1) + codes)[0]


def members_of(groups: np.ndarray) -> list[np.ndarray]:
    """The cells of each group."""
    return list(pd.Series(groups).groupby(groups).indices.values())


def _named(types: Names, present: list[str], column: str) -> list[str]:
    known = {name.casefold(): name for name in present} | {name: name for name in present}
    if isinstance(types, str):
        # Semicolons let a name hold commas.
        parts = [part.strip() for part in types.split(";")]
        names = ([one] if {one, one.casefold()} & set(known) else as_names(one) for one in parts)
        types = [name for part in names for name in part]
    found = []
    for name in types:
        if not (match := known.get(name) or known.get(name.casefold())):
            raise InputError(f"{column!r} has no label {name!r}: it has {', '.join(present[:40])}.")
        found.append(match)
    return list(dict.fromkeys(found))
