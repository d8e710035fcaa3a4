"""Local Moran's I, and the conditional randomisation test of local statistics."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.sparse import csr_matrix

from napari_stx.methods.analyse import options
from napari_stx.methods.analyse.genes.moran import morans_i
from napari_stx.methods.analyse.graphs import spatial_graph
from napari_stx.methods.analyse.prepare import Prepared, prepare
from napari_stx.methods.analyse.quadratic import centre
from napari_stx.methods.registry import method
from napari_stx.model.parameters import Advanced, Fraction, Gene
from napari_stx.model.results import CellValues, Result
from napari_stx.model.work import record
from napari_stx.numerics.graphs import row_standardised
from napari_stx.numerics.pvalues import fdr, pearson3_sf

if TYPE_CHECKING:
    from anndata import AnnData


@method
@options.shared_help
def local_moran(
    cells: AnnData,
    *,
    gene: Gene | None = None,
    max_qvalue: Advanced[Fraction] = 0.05,
    graph: options.GraphKind = None,
    neighbours: options.Neighbours = 20,
    radius_um: options.Radius = None,
    obsp: options.Obsp = "",
    normalise: options.Normalise = None,
) -> CellValues:
    """Local Moran's I: map where cells agree with their neighbours in a gene, or stand out.

    Parameters
    ----------
    {shared}

    Returns
    -------
    CellValues
        Each cell's I, with its ``tests``. In ``spots``, significant cells are classed by their own
        level and then their neighbours': "high-low" is a high cell among low ones.

    References
    ----------
    Anselin (1995), Geographical Analysis 27:93.

    Examples
    --------
    >>> import napari_stx as stx
    >>> cells = stx.simulate.tissue().to_anndata()
    >>> list(stx.local_moran(cells).extras["spots"].table["spots"].cat.categories)
    ['high-high', 'high-low', 'low-high', 'low-low', 'not significant']
    """
    data, edges, gene, values = centred_gene(
        cells, gene, normalise, graph, neighbours, radius_um, obsp
    )
    weights = row_standardised(edges)
    count, squares, cubes = (np.bincount(data.samples, values**k)[data.samples] for k in (0, 2, 3))
    lag = np.where(np.diff(edges.indptr) > 0, weights @ values, np.nan)
    statistic = (count - 1) * values * lag / np.where(squares > 0, squares, np.nan)
    # The cell keeps its value, and its neighbours are drawn from the others.
    others = (count - 1, -values, squares - values**2, cubes - values**3)
    zscore, pvalue = weighted_sum_test(weights, lag, *others)
    classes = ["high-high", "high-low", "low-high", "low-low"]
    quadrant = 2 * (values <= 0) + (zscore < 0)
    extras = significant_classes(data, pvalue, quadrant, classes, max_qvalue)
    table = data.per_cell({"local_moran": statistic})
    return CellValues(table, label=f"Local Moran's I of {gene}", diverging=True, extras=extras)


def centred_gene(
    cells: AnnData, gene: str | None, normalise: str | None, *graph: Any
) -> tuple[Prepared, csr_matrix, str, np.ndarray]:
    """For the gene that was named, or else the smoothest: the cells in which it was measured.

    With them come their `spatial_graph`, the gene's name, and its values centred in each sample.
    """

    def test(data: Prepared) -> dict[str, np.ndarray]:
        return {"moran": morans_i(data, spatial_graph(data, *graph))[0]}

    data = prepare(cells, normalise, needs="each gene")
    if gene:
        column = data.find_genes([gene.strip()])[0]
    elif len(data.genes):
        column = np.nan_to_num(data.gene_by_gene(test)["moran"], nan=-np.inf).argmax()
    else:
        return data, spatial_graph(data, *graph), "no gene", np.zeros(len(data))
    data = data.measured_in(np.array([column]))
    record(gene=data.genes[column])
    values = data.dense(np.array([column])).astype(float)
    varies = centre(values, data.samples)[0, data.samples, 0] > 0
    return data, spatial_graph(data, *graph), data.genes[column], values[:, 0] * varies


def weighted_sum_test(
    weights: csr_matrix, observed: np.ndarray, *powers: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Z-scores and two-sided p-values of weighted sums of values drawn without replacement.

    `powers` are the sums of the powers 0 to 3 of the values that each cell draws from.
    """
    count = np.where(powers[0] > 2, powers[0], np.nan)
    ones = np.ones(len(observed))
    mean, second, third = _central(count, *powers[1:])
    w1, w2, w3 = _central(count, *(weights.power(k) @ ones for k in (1, 2, 3)))
    variance = second * w2 / (count - 1)
    deviation = np.sqrt(np.where((second > 1e-9 * powers[2]) & (w2 > 1e-9 * w1), variance, np.nan))
    zscore = (observed - count * w1 * mean) / deviation
    skewness = third * w3 * count / ((count - 1) * (count - 2)) / deviation**3
    tails = np.minimum(pearson3_sf(zscore, skewness), pearson3_sf(-zscore, -skewness))
    return zscore, np.minimum(2 * tails, 1)


def _central(
    count: np.ndarray, first: np.ndarray, second: np.ndarray, third: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean, and the sums of squares and cubes about it, from sums of plain powers."""
    mean = first / count
    return mean, second - mean * first, third - 3 * mean * second + 2 * mean**2 * first


def significant_classes(
    data: Prepared, pvalue: np.ndarray, codes: np.ndarray, classes: list[str], max_qvalue: float
) -> dict[str, Result]:
    """The extras of a local test: the class of each significant cell, and the p-values."""
    qvalue = fdr(pvalue)
    codes = np.where(np.isnan(qvalue), -1, np.where(qvalue <= max_qvalue, codes, len(classes)))
    spots = pd.Categorical.from_codes(codes, [*classes, "not significant"])
    return {
        "spots": CellValues(data.per_cell({"spots": spots}), label="Class"),
        "tests": CellValues(data.per_cell({"pvalue": pvalue, "qvalue": qvalue}), label="p-value"),
    }
