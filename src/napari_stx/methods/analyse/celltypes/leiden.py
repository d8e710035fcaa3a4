"""Leiden clustering of cells by expression."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import numpy as np
import pandas as pd
from pydantic import Field, PositiveInt

from napari_stx.methods.analyse import options
from napari_stx.methods.analyse.celltypes.marker_genes import marker_genes
from napari_stx.methods.analyse.expression import describe_cells
from napari_stx.methods.analyse.integration import integrated
from napari_stx.methods.analyse.prepare import prepare
from napari_stx.methods.registry import method
from napari_stx.model.parameters import Advanced, Names, ResultName, Seed
from napari_stx.model.results import CellValues
from napari_stx.model.work import record
from napari_stx.numerics.graphs import numbered_by_size
from napari_stx.numerics.leiden import leiden_clusters
from napari_stx.numerics.similar import knn_graph

if TYPE_CHECKING:
    from anndata import AnnData


@method(version="3", recommended=True)
@options.shared_help
def leiden(
    cells: AnnData,
    *,
    resolution: Annotated[float, Field(gt=0, le=100)] = 1.0,
    neighbours: options.Neighbours = 15,
    components: Advanced[PositiveInt] = 30,
    scores: Advanced[ResultName] = "",
    columns: Advanced[Names] = "",
    align_samples: Advanced[bool] = True,
    min_counts: options.MinCounts = 0,
    normalise: options.Normalise = None,
    seed: Seed = 0,
) -> CellValues:
    """Leiden clustering: group cells of like expression, and find their marker genes.

    Parameters
    ----------
    resolution
        Higher gives more clusters.
    neighbours
        How many of the most similar cells each cell is joined to.
    components
        How many principal components describe a cell.
    scores
        An earlier result, such as multispati, to cluster instead of principal components.
    columns
        Which of that result's columns to use, counted from 1, as in "1-5,8". By default all.
    {shared}

    Returns
    -------
    CellValues
        Clusters numbered from the largest, with their ``markers``. Cells with no counts get none.

    References
    ----------
    Traag, Waltman and van Eck (2019), Scientific Reports 9:5233.
    Wolf, Angerer and Theis (2018), Genome Biology 19:15.

    Examples
    --------
    >>> import napari_stx as stx
    >>> cells = stx.simulate.tissue().to_anndata()
    >>> stx.leiden(cells).describe()
    '6 groups among 200 cells'
    """
    data = prepare(cells, normalise, min_counts)
    if align_samples and not scores:
        features = describe_cells(integrated(data, seed), components, columns=columns)[1]
    else:
        data, features = describe_cells(data, components, scores, columns)
    # Cells with the same values are one node, or chance would share them out between clusters.
    distinct, node = _distinct(features)
    if len(distinct) > 2:
        graph = knn_graph(distinct, min(neighbours, max(1, len(distinct) // 3)), seed)
        node = leiden_clusters(graph, resolution, seed).codes[node]
    labels = numbered_by_size(node)
    record(clusters=len(labels.categories))
    extras = {"markers": marker_genes(data, labels)}
    return CellValues(data.per_cell({"cluster": labels}), label="Cluster", extras=extras)


def _distinct(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows that differ beyond rounding, sorted, and which of them each row is."""
    steps = np.rint(features * (1e5 / (abs(features).max(initial=0) or 1))).astype(np.int32)
    # Rows are told apart by a hash of 64 bits, since sorting whole rows takes ten times as long.
    factors = np.random.default_rng(0).integers(2**63, size=steps.shape[1])
    node, hashes = pd.factorize(np.einsum("ij,j->i", steps, factors))
    first = np.empty(len(hashes), np.intp)
    first[node] = np.arange(len(node))
    order = np.lexsort((hashes, *steps[first, :2].T[::-1]))
    return steps[first[order]].astype(np.float32), np.argsort(order)[node]
