"""The cell that a table gives each molecule, as a name that no other cell has."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from napari_stx.io import polygons
from napari_stx.io.vendors.batches import among
from napari_stx.io.vendors.combinations import Combinations
from napari_stx.model.molecule_table import MoleculeTable

_NO_CELL = ("", "-1", "unassigned", "none", "na", "nan", "n/a", "null", "background", "4294967295")


def with_cell_names(molecules: MoleculeTable, per_field: bool | None = None) -> MoleculeTable:
    """With each ``cell`` as a name that is unique over fields and samples; "" for none."""
    if "cell" not in molecules:
        return molecules
    groups = Combinations(molecules, [n for n in ("cell", "tile", "sample") if n in molecules])
    labels, cell = groups.frame, groups.frame["cell"]
    none, zero = among(cell, _NO_CELL), among(cell, ("0",))
    # Where -1 or a word marks free molecules, ids may count from 0.
    counts, codes = molecules.count("cell").to_numpy(), cell.cat.codes.to_numpy()
    usual, zeros = (counts[codes[own]].max(initial=0) for own in (~none & ~zero, zero))
    none |= zero & (not none.any() or zeros > 3 * usual > 0)
    cell = cell if "" in cell.cat.categories else cell.cat.add_categories([""])
    cell = cell.mask(none, "")
    if per_field or (per_field is None and _numbered_by_field(groups, ~none)):
        cell = polygons.joined(labels["tile"], cell)
    if "sample" in labels:
        paired = polygons.joined(labels["sample"], cell)
        cell = paired if paired.nunique() > cell.nunique() else cell
    return groups.labelled("cell", cell.cat.remove_unused_categories())


def _numbered_by_field(groups: Combinations, in_cell: np.ndarray) -> bool:
    """Tell fields that each count their own cells from cells that straddle a field's border."""
    labels = groups.frame[in_cell]
    if labels["tile"].nunique() < 2:
        return False

    def end(function: np.ufunc, start: float) -> Any:
        own = pd.DataFrame({axis: groups.reduce(function, start, axis) for axis in "xy"})[in_cell]
        return own.groupby([labels["cell"].cat.codes, labels["tile"].cat.codes])

    low, high = end(np.minimum, np.inf).min(), end(np.maximum, -np.inf).max()
    ids = low.index.get_level_values(0)
    shared = ids.duplicated(keep=False)
    if not shared.any():
        return False
    others = len(ids) - low.groupby(level=1).size().max()
    if ids.duplicated().sum() >= max(0.9 * others, 2):
        return True
    gap = (low[shared].groupby(level=0).max() - high[shared].groupby(level=0).min()).max(axis=1)
    return bool(gap.median() > 2 * (high - low).max(axis=1).quantile(0.75))
