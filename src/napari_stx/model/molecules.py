"""The table of molecules: a plain DataFrame with agreed columns.

======================  =========================================================================
molecule_id             from 1, stable when calls are rejected or assigned
x, y, z                 in the common frame
gene                    categorical; the categories include genes that were never called
is_control              a blank or a control probe
quality                 the chance that the call is right, NaN if unknown
tile                    categorical
rejected                categorical: why a call does not count, "" for those that pass
cell_id                 after assignment; 0 is no cell
======================  =========================================================================

Methods may add columns, such as ``intensity``, ``runner_up`` and ``cell_probability``.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd

from napari_stx.model.codebook import kind_of
from napari_stx.model.errors import InputError

COLUMNS = ("molecule_id", "x", "y", "z", "gene", "is_control", "quality", "tile", "rejected")


def as_molecules(table: pd.DataFrame, genes: Sequence[str] | None = None) -> pd.DataFrame:
    """A table with x, y and gene, completed with the other columns. The input is not altered.

    Returns
    -------
    DataFrame
        With ids, a categorical ``gene``, ``is_control``, ``quality`` and ``rejected``.

    Examples
    --------
    >>> import napari_stx as stx
    >>> import pandas as pd
    >>> table = pd.DataFrame({"x": [1, 2], "y": [5, 5], "gene": ["Sst", "Blank-1"]})
    >>> stx.as_molecules(table)["is_control"].tolist()
    [False, True]
    """
    missing = [name for name in ("x", "y", "gene") if name not in table]
    if missing:
        raise InputError(f"The molecule table has no column {missing[0]!r}: give x, y and gene.")
    out = table.copy(deep=False)
    out.index = pd.RangeIndex(len(out))
    gene = out["gene"].astype("category")
    gene = gene.cat.rename_categories([str(name) for name in gene.cat.categories])
    out["gene"] = gene if genes is None else gene.cat.set_categories(list(dict.fromkeys(genes)))
    if "molecule_id" not in out:
        out["molecule_id"] = np.arange(1, len(out) + 1)
    if "is_control" not in out:
        controls = [kind_of(name) != "gene" for name in out["gene"].cat.categories]
        out["is_control"] = np.array([*controls, False])[out["gene"].cat.codes.to_numpy()]
    for name, default in (("z", 0.0), ("quality", np.float32("nan"))):
        if name not in out:
            out[name] = default
    if "rejected" in out and out["rejected"].hasnans:  # as a saved table's "" is read back
        out["rejected"] = out["rejected"].astype(object).where(out["rejected"].notna(), "")
    for name in ("tile", "rejected"):
        blank = pd.Categorical.from_codes(np.zeros(len(out), np.int8), [""])
        out[name] = out[name].astype("category") if name in out else blank
    for name in "xyz":
        if out[name].dtype != np.float64:
            out[name] = out[name].astype(float)
    order = [*COLUMNS, *(name for name in out if name not in COLUMNS)]
    return pd.DataFrame({name: out[name] for name in order}, copy=False)


def passing(molecules: pd.DataFrame) -> pd.DataFrame:
    """The calls that were not rejected."""
    if "rejected" not in molecules:
        return molecules
    kept = (molecules["rejected"] == "").to_numpy()
    return molecules if kept.all() else molecules[kept].reset_index(drop=True)


def is_counted(molecules: pd.DataFrame) -> np.ndarray:
    """Which calls pass, and are of genes and not of controls."""
    return (molecules["rejected"] == "").to_numpy() & ~molecules["is_control"].to_numpy()


def gene_names(molecules: pd.DataFrame) -> list[str]:
    """The panel's genes without its controls, whether or not they were called."""
    controls = set(molecules.loc[molecules["is_control"], "gene"].unique())
    names = molecules["gene"].cat.categories
    return [name for name in names if name not in controls and kind_of(name) == "gene"]


def concatenated(parts: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Frames with the same columns as one, numbered from 0. Categories are united, in order."""
    parts = [part for part in parts if len(part)] or parts[:1]
    columns = {}
    for name, first in parts[0].items():
        own = [part[name] for part in parts]
        if len(own) == 1:
            columns[name] = pd.Series(first.array, dtype=first.dtype, copy=False)
        elif isinstance(first.dtype, pd.CategoricalDtype):
            # A part in which every value is missing has categories of no particular type.
            known = next((one for one in own if len(one.cat.categories)), first)
            own = [one if len(one.cat.categories) else one.astype(known.dtype) for one in own]
            columns[name] = pd.Series(pd.api.types.union_categoricals(own))
        else:
            columns[name] = pd.concat(own, ignore_index=True)
    return pd.DataFrame(columns, copy=False)
