"""The genes that set each group of cells apart from the rest."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy.special import stdtr

from napari_stx.methods.analyse.conditions.marker_tests import marker_tests
from napari_stx.methods.analyse.conditions.pseudobulk import pseudobulk
from napari_stx.methods.analyse.prepare import Prepared
from napari_stx.model.results import GeneTable
from napari_stx.model.work import progress
from napari_stx.numerics.pvalues import fdr

_MARKER_COLUMNS: dict[str, type] = {"group": object, "gene": object, "statistic": float}
_MARKER_COLUMNS |= {"pvalue": float, "qvalue": float, "log2_fold_change": float}


def marker_genes(data: Prepared, labels: pd.Categorical, clustered: bool = True) -> GeneTable:
    """For each group of two or more kept cells, Welch's t of each gene against all other cells.

    That ranks the genes. Their p-values are no less than those of `marker_tests`, which must know
    whether the groups were `clustered` from these genes.
    """
    names = [str(name) for name in labels.categories]
    labels, data = labels.rename_categories(names), data.with_whole_panel()
    groups = _testable(labels) if len(data.genes) else []

    def test(part: Prepared) -> dict[str, np.ndarray]:
        found = _welch(part, labels[np.isin(data.rows, part.rows)], groups)
        return dict(zip(("statistic", "pvalue", "change"), found, strict=True))

    label = "t against the other cells"
    if not groups:
        return GeneTable(
            pd.DataFrame(columns=[*_MARKER_COLUMNS]).astype(_MARKER_COLUMNS), label=label
        )
    statistics, pvalues, changes = data.gene_by_gene(test, 16).values()
    tests, parts = marker_tests(data, labels, groups, clustered), []
    of_samples = np.isfinite(tests.statistic).any(axis=1)
    for at, group in enumerate(groups):
        statistic, pvalue, change = (
            statistics[at],
            np.maximum(pvalues[at], tests.pvalue[at]),
            changes[at],
        )
        if of_samples[at]:
            statistic, pvalue, change = tests.statistic[at], tests.pvalue[at], tests.change[at]
        order = np.argsort(-statistic, kind="stable")
        values = group, data.genes, statistic, pvalue, fdr(pvalue), change
        parts.append(pd.DataFrame(dict(zip(_MARKER_COLUMNS, values, strict=True))).iloc[order])
    label = "t against the other samples" if of_samples.all() else label
    return GeneTable(pd.concat(parts, ignore_index=True), label=label).noting(*tests.remarks)


def _testable(labels: pd.Categorical) -> list[str]:
    sizes = pd.Series(labels).value_counts(sort=False)
    return [str(name) for name, size in sizes.items() if 2 <= size <= len(labels) - 2]


def _welch(data: Prepared, labels: pd.Categorical, groups: list[str]) -> np.ndarray:
    """(3, groups, genes): t, its p-value and the log fold change, as scanpy's t-test gives them."""
    found = np.full((3, len(groups), len(data.genes)), np.nan)
    if not (tested := [group for group in _testable(labels) if group in groups]):
        return found
    progress("Marker genes")
    sets = labels.set_categories(tested).codes.astype(np.intp) + 1
    bulk = pseudobulk(data.values, sets, len(tested) + 1, by_total=False)
    inside = np.eye(len(tested) + 1)[:, 1:]
    sides = bulk @ inside, bulk @ (1 - inside)
    means = np.array([side.rates for side in sides])
    freedom = np.array([side.cells - 1 for side in sides])
    errors = np.array([side.scatter(side.rates) / side.cells for side in sides]) / freedom
    with np.errstate(all="ignore"):  # of constant genes, and of values that are not logs
        difference = (means[0] - means[1]) * ~np.isclose(means[0], means[1], rtol=1e-10, atol=0)
        statistic = np.where(difference == 0, 0, difference / np.sqrt(errors.sum(axis=0)))
        freedom = np.nan_to_num(errors.sum(axis=0) ** 2 / (errors**2 / freedom).sum(axis=0), nan=1)
        change = np.log2(np.divide(*(np.expm1(means) + 1e-9)))
    change = change if data.normalise == "log" else change * np.nan
    values = np.array([statistic, 2 * stdtr(freedom, -abs(statistic)), change])
    found[:, [groups.index(group) for group in tested]] = values.transpose(0, 2, 1)
    return found
