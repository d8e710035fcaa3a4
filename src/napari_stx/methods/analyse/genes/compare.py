"""Several tests side by side."""

from __future__ import annotations

from collections.abc import Callable
from itertools import combinations
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from napari_stx.methods.analyse.genes.autocorrelation import geary, laplacian_score, moran
from napari_stx.methods.analyse.genes.binary import binspect, haystack
from napari_stx.methods.analyse.genes.distances import mark_correlation, mark_variogram
from napari_stx.methods.analyse.genes.sparkx import sparkx
from napari_stx.methods.analyse.genes.spatialde import spatialde
from napari_stx.methods.analyse.options import shared_help
from napari_stx.methods.analyse.prepare import split_names
from napari_stx.methods.analyse.significance import PLAIN_CURVES, curves_table
from napari_stx.methods.registry import method
from napari_stx.model.errors import InputError
from napari_stx.model.results import Curves, GeneTable, PairMatrix, Result, Roles

if TYPE_CHECKING:
    from anndata import AnnData

TESTS: dict[str, Callable[..., GeneTable]] = {
    test.__name__: test
    for test in (
        moran,
        geary,
        laplacian_score,
        spatialde,
        sparkx,
        binspect,
        haystack,
        mark_variogram,
        mark_correlation,
    )
}


@method
@shared_help
def compare_rankings(
    cells: AnnData, *, methods: str = "moran, spatialde, sparkx, binspect, haystack"
) -> GeneTable:
    """Run several tests with their defaults, and show where their rankings of genes agree.

    Genes are ordered by their mean rank. Beside them come each pair of tests' Spearman
    correlation, and the share of their top genes that they have in common.

    Parameters
    ----------
    methods
        Two or more of moran, geary, laplacian_score, spatialde, sparkx, binspect, haystack,
        mark_variogram and mark_correlation, separated by commas.
    {shared}
    """
    names = split_names(methods.casefold().replace("-", "_").replace(" ", ","))
    if len(names) < 2 or not set(names) <= set(TESTS):
        raise InputError(f"methods cannot be {methods!r}: name two or more of {', '.join(TESTS)}.")
    ranks, found = {}, {}
    for name in names:
        table = TESTS[name](cells).table
        table.index = pd.MultiIndex.from_arrays([table["gene"], table.groupby("gene").cumcount()])
        rank = pd.Series(np.arange(1.0, len(table) + 1), table.index)
        ranks[name], found[name] = rank.where(table["statistic"].notna()), table["qvalue"] < 0.05
    ranked = pd.DataFrame(ranks)
    table = pd.DataFrame(
        {
            "gene": ranked.index.get_level_values(0),
            "statistic": ranked.mean(axis=1),
            "significant_in": pd.DataFrame(found).sum(axis=1),
        }
    ).join(ranked.add_suffix("_rank"))
    correlation = ranked.corr("spearman")
    pairs = [(a, b, correlation.loc[a, b]) for a in names for b in names]
    tops = np.unique(np.geomspace(1, max(len(ranked), 1), 30).round())[: len(ranked)]
    shared = {
        f"{a} and {b}": [(np.maximum(ranked[a], ranked[b]) <= top).sum() / top for top in tops]
        for a, b in combinations(names, 2)
    }
    agreement = pd.DataFrame(pairs, columns=["first", "second", "statistic"])
    overlap, roles = curves_table(tops, shared), Roles(value="statistic")
    extras: dict[str, Result] = {
        "agreement": PairMatrix(agreement, label="Spearman correlation", roles=roles),
        "overlap": Curves(
            overlap, label="Share in common", x_label="Top genes", roles=PLAIN_CURVES
        ),
    }
    table = table.sort_values("statistic", kind="stable").reset_index(drop=True)
    return GeneTable(table, label="Mean rank", extras=extras)
