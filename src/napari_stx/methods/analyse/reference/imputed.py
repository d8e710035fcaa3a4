"""Carrying genes over from the reference, and measuring how well that works."""

from __future__ import annotations

import difflib
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from napari_stx.methods.analyse.prepare import split_names
from napari_stx.methods.analyse.reference.counts import logged, some, totals
from napari_stx.methods.analyse.reference.links import averaging, nearest
from napari_stx.methods.analyse.reference.pairing import Paired
from napari_stx.model.errors import InputError
from napari_stx.model.reference import match_names
from napari_stx.model.results import IMPUTED, CellValues, GeneTable
from napari_stx.model.work import record, track, warn

Link = Callable[[Paired], Any]
"""Gives the weights, tissue cells by reference cells, as anything that can multiply an array."""

_DEFAULT_GENES = 50
_MOST_VALUES = 200_000_000
_CHECKED_CELLS = 3000
_CHECKED_GENES = 500
_FOLDS = 5


def chosen_genes(paired: Paired, text: str) -> np.ndarray:
    """The reference's columns that the user named, or else its most variable unmeasured ones."""
    names, known = split_names(text), paired.every_gene
    found = match_names(names, known)
    if (found < 0).any():
        name = names[int(found.argmin())]
        spelt = {one.casefold(): one for one in known}
        close = difflib.get_close_matches(name.casefold(), spelt, 1)
        remedy = f"did you mean {spelt[close[0]]}?" if close else "check it."
        raise InputError(f"The reference has no gene named {name!r}: {remedy}")
    if len(found) * len(paired.data) > _MOST_VALUES:
        raise InputError(
            f"{len(found):,} genes in {len(paired.data):,} cells are too many to impute at once: "
            f"name up to {_MOST_VALUES // len(paired.data):,}."
        )
    if names:
        return pd.unique(found)
    counts = paired.everything[some(len(paired.names), 5000, 0)]
    depth = totals(counts)
    logs = counts.multiply((np.median(depth) / depth)[:, None]).tocsr().log1p()
    mean = totals(logs, 0) / len(depth)
    # The variance beyond that of counting, which is about m / (1 + m)^2 for logs.
    spread = totals(logs.power(2), 0) / len(depth) - mean**2 - np.expm1(mean) / np.exp(2 * mean)
    order = np.argsort(-spread, kind="stable")
    order = order[(mean > 0)[order]]
    new = order[match_names(known[order], paired.data.genes) < 0]
    if not len(new):
        warn("The reference has no gene beyond the panel, so genes of the panel were imputed.")
    return (new if len(new) else order)[:_DEFAULT_GENES]


def carried(paired: Paired, weights: Any, columns: np.ndarray) -> np.ndarray:
    """These genes of the reference, scaled and logged, averaged for each cell of the tissue."""
    return weights @ logged(paired.everything[:, columns], totals(paired.everything))


def imputed_genes(paired: Paired, weights: Any, columns: np.ndarray) -> CellValues:
    """A column for each gene, whose name says that it was not measured."""
    names = [f"{name}{IMPUTED}" for name in paired.every_gene[columns]]
    table = pd.DataFrame(carried(paired, weights, columns), columns=names)
    return CellValues(paired.data.per_cell(table), label="Imputed log expression", imputed=True)


def accuracy(paired: Paired, link: Link, seed: int, folds: int = _FOLDS) -> GeneTable:
    """Withhold a fifth of the shared genes, `folds` times, and compare each with its imputation.

    Beside it stands a plain average of the 50 nearest reference cells in scaled, logged counts.
    """
    paired = paired.with_cells(some(len(paired.data), _CHECKED_CELLS, seed))
    order = np.random.default_rng(seed).permutation(len(paired.genes))
    parts = []
    for fold in track(range(min(folds, len(order))), "Checking on withheld genes"):
        withheld = order[fold::_FOLDS]
        rest = paired.with_genes(np.setdiff1d(order, withheld))
        withheld = withheld[: _CHECKED_GENES // _FOLDS]
        measured = logged(paired.tissue[:, withheld], totals(paired.tissue))
        columns = match_names(paired.genes[withheld], paired.every_gene)
        scores = {
            name: _spearman(measured, carried(paired, one(rest), columns))
            for name, one in (("statistic", link), ("plain_average", plain_average))
        }
        parts.append(pd.DataFrame({"gene": paired.genes[withheld], **scores}))
    table = pd.concat(parts).sort_values("statistic", ascending=False, kind="stable")
    mean, plain = table[["statistic", "plain_average"]].mean().fillna(0)
    record(withheld_genes=len(table), withheld_spearman=mean, plain_average_spearman=plain)
    if mean < 0.1:
        warn(
            f"Withheld genes were predicted poorly (mean Spearman correlation {mean:.2f}): "
            "check that the reference is of the same tissue before trusting the result."
        )
    label = f"Spearman correlation when withheld (mean {mean:.2f})"
    summary = f"Withheld genes are predicted at Spearman {mean:.2f}"
    return GeneTable(table.reset_index(drop=True), label=label, summary=summary)


def plain_average(paired: Paired) -> Any:
    """The yardstick: nearest neighbours with no shared space, on counts per hundred, logged."""
    both = [logged(one, totals(one), 100) for one in (paired.reference, paired.tissue)]
    found = nearest(both[0], both[1], 50)[1]
    return averaging(found, np.ones(found.shape), len(paired.names))


def _spearman(measured: np.ndarray, imputed: np.ndarray) -> np.ndarray:
    """For each column. A constant prediction scores 0, and a constant measurement NaN."""
    from scipy.stats import rankdata

    # Rounding would otherwise rank equal predictions.
    first, second = (
        rankdata(one.round(5), axis=0) - (len(one) + 1) / 2 for one in (measured, imputed)
    )
    lengths = [np.linalg.norm(one, axis=0) for one in (first, second)]
    agreement = (first * second).sum(axis=0) / np.maximum(lengths[0] * lengths[1], 1e-9)
    return np.where(lengths[0] > 0, agreement, np.nan)
