"""Non-negative matrix factorisation of expression."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Annotated

import numpy as np
import pandas as pd
from pydantic import Field
from scipy.sparse import identity

from napari_stx.methods.analyse import options
from napari_stx.methods.analyse.expression import gene_moments, variable_genes
from napari_stx.methods.analyse.graphs import spatial_graph
from napari_stx.methods.analyse.patterns.products import patches
from napari_stx.methods.analyse.prepare import prepare
from napari_stx.methods.analyse.tables import loadings_table
from napari_stx.methods.registry import method
from napari_stx.model.parameters import Seed
from napari_stx.model.results import CellValues
from napari_stx.model.work import progress
from napari_stx.numerics.graphs import smoothing_matrix

if TYPE_CHECKING:
    from anndata import AnnData

_FITTED_ENTRIES = 10_000_000


@method
@options.shared_help
def nmf(
    cells: AnnData,
    *,
    factors: Annotated[int, Field(ge=1, le=200)] = 8,
    smooth: bool = True,
    most_genes: options.MostGenes = 2000,
    graph: options.GraphKind = None,
    neighbours: options.Neighbours = 6,
    radius_um: options.Radius = None,
    obsp: options.Obsp = "",
    normalise: options.Normalise = None,
    seed: Seed = 0,
) -> CellValues:
    """NMF: split expression into non-negative factors, each a map with its genes.

    Parameters
    ----------
    factors
        How many to find.
    smooth
        Whether to average each cell with its neighbours first, so that factors follow regions
        more than cell types.
    {shared}

    Returns
    -------
    CellValues
        The factors, from the one that accounts for most expression, with their ``genes``. Unlike a
        module, a factor may share genes with others.

    References
    ----------
    Lee and Seung (1999), Nature 401:788.

    Examples
    --------
    >>> import napari_stx as stx
    >>> cells = stx.simulate.tissue().to_anndata()
    >>> list(stx.nmf(cells, factors=3).table)
    ['factor_1', 'factor_2', 'factor_3']
    """
    from sklearn.decomposition import NMF
    from sklearn.exceptions import ConvergenceWarning

    data = variable_genes(prepare(cells, normalise), most_genes)
    data.require_positive("A non-negative factorisation")
    count = min(factors, len(data), len(data.genes))
    scores, loadings = np.zeros((len(data), count)), np.zeros((count, len(data.genes)))
    if count:
        mixing = identity(len(data), format="csr")
        if smooth:
            mixing = smoothing_matrix(spatial_graph(data, graph, neighbours, radius_um, obsp))
        mixing = mixing.astype(data.dtype)
        deviation: np.ndarray = gene_moments(data)[1].astype(data.dtype)

        def values(rows: np.ndarray) -> np.ndarray:
            return (mixing[rows] @ data.values).toarray() / deviation

        fitted = np.random.default_rng(seed).permutation(len(data))
        fitted = fitted[: max(count, _FITTED_ENTRIES // len(data.genes))]
        model = NMF(count, init="nndsvda", max_iter=300, random_state=seed)
        progress("Fitting factors")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            loadings = model.fit(values(fitted)).components_
            for rows in patches(data, "Scoring cells"):
                scores[rows] = model.transform(values(rows))
    totals = loadings.sum(axis=1)
    scores *= totals
    order = np.argsort(-scores.sum(axis=0), kind="stable")[: scores.any(axis=0).sum()]
    names = [f"factor_{i + 1}" for i in range(len(order))]
    genes = pd.DataFrame(loadings[order].T / totals[order], data.genes, names)
    return CellValues(
        data.per_cell(pd.DataFrame(scores[:, order], columns=names)),
        label="Weight",
        extras={"genes": loadings_table(genes, "Share of the factor")},
    )
