"""The table that sums up a study: a row for each sample."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from napari_stx.model.cell_means import group_means, values_of, whole_cells
from napari_stx.model.cell_table import cell_columns, free_name, measured_columns, sample_columns
from napari_stx.model.molecule_table import MoleculeTable
from napari_stx.model.pieces import SLIDES

if TYPE_CHECKING:
    from anndata import AnnData

_GRAVEST_FIRST = (
    *("stopped", "failed", "accepted", "not measured", "put right"),
    *("out of date", "not checked", "warning", "passed"),
)
_COUNTS = ("fields", "cells", "whole_cells", "molecules")


def facts(
    cells: AnnData | None, molecules: MoleculeTable | None, qc: pd.DataFrame
) -> dict[str, Any]:
    """What one sample's own project says of it. A count that it has not made is None."""
    fields = [] if cells is None else [cells.obs.get("field", [])]
    named = [{*pd.Categorical(one).categories} - {""} for one in fields]
    tiles = None if molecules is None else _without_controls(molecules, "tile")
    named += [] if tiles is None else [{*tiles.index} - {""}]
    outcomes = set(qc["outcome"]) or {
        "not run" if cells is None and molecules is None else "passed"
    }
    return {
        "fields": max(map(len, named), default=0) or None,
        "cells": None if cells is None else cells.n_obs,
        "whole_cells": None if cells is None else whole_cells(cells.obs).sum(),
        "molecules": None if tiles is None else tiles.sum(),
        "qc": next((one for one in _GRAVEST_FIRST if one in outcomes), min(outcomes)),
    }


def _without_controls(molecules: MoleculeTable, by: str) -> pd.Series:
    return molecules.count(by, lambda part: ~part["is_control"], ["is_control"])


def sample_table(
    cells: AnnData | None,
    molecules: MoleculeTable | None,
    columns: Mapping[str, Mapping[str, Any]],
    known: Mapping[str, Mapping[str, Any]],
) -> pd.DataFrame:
    """Each sample's `columns`, its `facts`, and the mean of every value over its whole cells.

    Where one sample's data holds several tissues, each has a row, as it has a dot in a plot.
    """
    obs = pd.DataFrame({"sample": []}) if cells is None else cells.obs
    of_cell = obs["sample"].astype(object).map(str, na_action="ignore").to_numpy()
    rows = {name: {**known[name]} for name in known}
    described = {name: {**columns.get(name, {})} for name in known}
    shared = sample_columns(obs)
    if is_split := cells is not None and SLIDES in cells.uns:
        rows = {}
    found = {}
    if molecules is not None and "sample" in molecules:
        named = molecules.map(lambda part: part.astype("category"), ["sample"])
        found = _without_controls(named, "sample").to_dict()
    for name, own in obs.groupby(of_cell, sort=False):
        if is_split or name not in known:
            owner = next(
                (one for one in known if f"{name}/".startswith(f"{one}/")), next(iter(known))
            )
            rows.pop(owner, None)
            rows[str(name)] = {**known[owner]} | _part(own, found.get(str(name)) or None)
        described[str(name)] = own[shared].iloc[0].to_dict() | (
            {} if is_split else described.get(str(name), {})
        )
    names = pd.Index(list(rows), object)
    table: dict[str, Any] = {"sample": names}
    given = dict.fromkeys(key for name in names for key in described[name])
    for key in given:
        free = free_name(key, {*table, *_COUNTS, "qc"}, "given")
        table[free] = pd.array([described[name].get(key) for name in names], object)
    table |= {key: pd.array([row[key] for row in rows.values()], "Int64") for key in _COUNTS}
    table["qc"] = [row["qc"] for row in rows.values()]
    codes = np.where(whole_cells(obs), names.get_indexer(of_cell), -1)
    measured = {} if cells is None else measured_columns(cell_columns(cells), given)
    for name, column in measured.items():
        for value in values_of(name, column) if column.by_default else ():
            key = f"{'share' if value.is_share else 'mean'}_{name}"
            key += value.name.removeprefix(name).replace(": ", "_", 1)
            table[free_name(key, table, "of_cells")] = group_means(
                value.numbers, codes, len(names)
            )[0]
    return pd.DataFrame(table)


def _part(obs: pd.DataFrame, molecules: int | None) -> dict[str, Any]:
    """The counts of one of several tissues in a sample's data."""
    fields = obs["field"].nunique() if "field" in obs else None
    whole = whole_cells(obs).sum()
    return {"fields": fields, "cells": len(obs), "whole_cells": whole, "molecules": molecules}
