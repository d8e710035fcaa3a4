"""Imputing genes as weighted means of reference cells, and cross-validating that."""

from __future__ import annotations

import difflib
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import Field

from napari_stx.methods.analyse.reference.matrices import (
    averaging_matrix,
    log_normalised,
    subsample,
    totals,
    unit_rows,
)
from napari_stx.methods.analyse.reference.pairing import Paired, with_checks
from napari_stx.model.errors import InputError
from napari_stx.model.parameters import Advanced, Names, as_names
from napari_stx.model.reference import match_names
from napari_stx.model.results import IMPUTED, CellValues, GeneTable
from napari_stx.model.work import passed, record, stop, track, warn
from napari_stx.numerics.similar import knn

Components = Advanced[Annotated[int, Field(ge=1, le=200)]]
Embed = Callable[[Paired], tuple[np.ndarray, ...]]
"""Gives the scores (cells, components) of the tissue and of the reference."""
Link = Callable[[Paired], Any]
"""Gives the weights, (tissue cells, reference cells), as anything that can multiply an array."""

_DEFAULT_GENES = 50
_MOST_VALUES = 200_000_000
_CHECKED_CELLS = 3000
_CHECKED_GENES = 500
_FOLDS = 5
_LEAST_GENES, _LEAST_CELLS = 8, 50  # with fewer, the accuracy cannot be told from chance
_CLEAR_GAIN = 0.05  # in Spearman correlation; it spares panels too small for a standard error
_DECAY = 4  # the farthest neighbour weighs exp(-4) times the nearest
_RIDGE = 0.1
_SHALLOW = 30  # molecules, at which a reference cell weighs half as much as a deep one
SIZE_WEIGHT = 0.3  # a rare gene's mean of log(1 + scaled count) rises as the total to the 0.28


def impute(
    paired: Paired, embed: Embed, genes: Names, neighbours: int, size_weight: float, seed: int
) -> CellValues:
    """The genes as means over neighbours in a joint embedding, with the accuracy of that."""

    def link(part: Paired) -> LocalAverage:
        return LocalAverage(part, embed(part), neighbours, size_weight)

    columns = chosen_genes(paired, genes)
    result = imputed_genes(paired, link(paired), columns)
    extras = {"accuracy": accuracy(paired, link, seed), "overlap": paired.overlap}
    return with_checks(replace(result, extras=extras))


def chosen_genes(paired: Paired, genes: Names) -> np.ndarray:
    """The reference's columns that the user named, or else its most variable unmeasured ones."""
    names, known = as_names(genes), paired.every_gene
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
    counts = paired.everything[subsample(len(paired.names), 5000, 0)]
    depth = totals(counts)
    logs = counts.multiply((np.median(depth) / depth)[:, None]).tocsr().log1p()
    mean = totals(logs, 0) / len(depth)
    # The variance beyond that of counting, which is about m / (1 + m)^2 for logs.
    excess = totals(logs.power(2), 0) / len(depth) - mean**2 - np.expm1(mean) / np.exp(2 * mean)
    order = np.argsort(-excess, kind="stable")
    order = order[(mean > 0)[order]]
    new = order[match_names(known[order], paired.data.genes) < 0]
    if not len(new):
        warn("The reference has no gene beyond the panel, so genes of the panel were imputed.")
    return (new if len(new) else order)[:_DEFAULT_GENES]


def _predict(paired: Paired, weights: Any, columns: np.ndarray) -> np.ndarray:
    """These genes of the reference, scaled and logged, averaged for each cell of the tissue."""
    return weights @ log_normalised(paired.everything[:, columns], totals(paired.everything))


def imputed_genes(paired: Paired, weights: Any, columns: np.ndarray) -> CellValues:
    """A column for each gene, whose name says that it was not measured."""
    names = [f"{name}{IMPUTED}" for name in paired.every_gene[columns]]
    table = pd.DataFrame(_predict(paired, weights, columns), columns=names)
    return CellValues(paired.data.per_cell(table), label="Imputed log expression", imputed=True)


def accuracy(paired: Paired, link: Link, seed: int, folds: int = _FOLDS) -> GeneTable:
    """Withhold a fifth of the shared genes, `folds` times, and compare each with its imputation.

    Beside it stands a plain average of the 50 nearest reference cells in scaled, logged counts.
    """
    paired = paired.with_cells(subsample(len(paired.data), _CHECKED_CELLS, seed))
    order = np.random.default_rng(seed).permutation(len(paired.genes))
    parts, gains = [], []
    for fold in track(range(min(folds, len(order))), "Checking on withheld genes"):
        withheld = order[fold::_FOLDS]
        rest = paired.with_genes(np.setdiff1d(order, withheld))
        withheld = withheld[: _CHECKED_GENES // _FOLDS]
        measured = log_normalised(paired.tissue[:, withheld], totals(paired.tissue))
        columns = match_names(paired.genes[withheld], paired.every_gene)
        ours, plain = (_predict(paired, one(rest), columns) for one in (link, plain_average))
        scores = {
            "statistic": _spearman(measured, ours),
            "plain_average": _spearman(measured, plain),
        }
        # Predictions of other genes agree with a gene too, through the cells' totals.
        gains.append(scores["statistic"] - _spearman(measured, np.roll(ours, 1, axis=1)))
        parts.append(pd.DataFrame({"gene": paired.genes[withheld], **scores}))
    table = pd.concat(parts).sort_values("statistic", ascending=False, kind="stable")
    mean, plain = table[["statistic", "plain_average"]].mean().fillna(0)
    record(withheld_genes=len(table), withheld_spearman=mean, plain_average_spearman=plain)
    if len(table) >= 2 * folds and len(paired.data) >= _LEAST_CELLS:
        _check_accuracy(mean, pd.Series(np.concatenate(gains)).dropna())
    label = f"Spearman correlation when withheld (mean {mean:.2f})"
    summary = f"Withheld genes are predicted at Spearman {mean:.2f}"
    return GeneTable(table.reset_index(drop=True), label=label, summary=summary)


def _check_accuracy(mean: float, gains: pd.Series) -> None:
    """Stop if genes follow their own predictions no better than those of other genes."""
    if len(gains) < _LEAST_GENES:
        return
    found = (
        f"Withheld genes correlate with their predictions at {mean:.2f}, and with those of other "
        f"genes at {mean - gains.mean():.2f}"
    )
    if gains.mean() < min(_CLEAR_GAIN, 2 * gains.sem()):
        remedy = "give a --reference of the same tissue"
        stop("reference_accuracy", f"{found}, which is no better than chance: {remedy}.")
    else:
        passed("reference_accuracy", f"{found}.")


def plain_average(paired: Paired) -> Any:
    """The yardstick: nearest neighbours with no shared space, on counts per hundred, logged."""
    both = [log_normalised(one, totals(one), 100) for one in (paired.reference, paired.tissue)]
    found = knn(both[0], both[1], 50)[1]
    return averaging_matrix(found, np.ones(found.shape), len(paired.names))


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


class LocalAverage:
    """Multiplies like weights on the nearest reference cells, by cosine distance.

    A cell seldom lies in the middle of its neighbours, so their mean is moved along each gene's
    linear trend to where the cell is. The values are logs, and are then adjusted for its size.
    """

    def __init__(
        self, paired: Paired, scores: tuple[np.ndarray, ...], neighbours: int, size_weight: float
    ) -> None:
        tissue, reference = map(unit_rows, scores)
        distances, found = knn(reference, tissue, neighbours)
        beyond = distances**2 - distances[:, :1] ** 2
        weights = np.exp(-_DECAY * beyond / (beyond[:, -1:] + 1e-9))
        depth = totals(paired.everything)
        self._weights = averaging_matrix(
            found, weights * (depth / (depth + _SHALLOW))[found], len(depth)
        )
        self._sizes = (_relative_sizes(paired) ** size_weight).astype(np.float32)[:, None]
        self._offsets = tissue - self._weights @ reference
        centred = reference - reference.mean(axis=0)
        ridge = _RIDGE * len(centred) * np.eye(centred.shape[1], dtype=np.float32)
        self._trend = np.linalg.solve(centred.T @ centred + ridge, centred.T)

    def __matmul__(self, values: np.ndarray) -> np.ndarray:
        means = self._weights @ values
        means += self._offsets @ (self._trend @ values)
        np.expm1(np.maximum(means, 0, out=means), out=means)
        means *= self._sizes
        return np.log1p(means, out=means)


def _relative_sizes(paired: Paired) -> np.ndarray:
    """Each cell's total over the median of its sample, so that no sample is raised as a whole."""
    sizes = totals(paired.tissue).clip(min=1)
    for rows in filter(len, paired.data.members):
        sizes[rows] /= np.median(sizes[rows])
    return sizes
