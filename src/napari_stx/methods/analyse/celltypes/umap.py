"""UMAP of cells by expression."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from pydantic import PositiveInt

from napari_stx.methods.analyse import options
from napari_stx.methods.analyse.expression import describe_cells
from napari_stx.methods.analyse.integration import integrated
from napari_stx.methods.analyse.prepare import prepare
from napari_stx.methods.registry import method
from napari_stx.model.parameters import Advanced, Fraction, ResultName, Seed
from napari_stx.model.results import CellValues
from napari_stx.numerics.similar import knn_self
from napari_stx.numerics.umap import fuzzy_graph, layout

if TYPE_CHECKING:
    from anndata import AnnData


@method(version="3")
@options.shared_help
def umap(
    cells: AnnData,
    *,
    neighbours: options.Neighbours = 15,
    min_distance: Advanced[Fraction] = 0.5,
    components: Advanced[PositiveInt] = 30,
    scores: Advanced[ResultName] = "",
    align_samples: Advanced[bool] = True,
    min_counts: options.MinCounts = 0,
    normalise: options.Normalise = None,
    seed: Seed = 0,
) -> CellValues:
    """UMAP: lay cells out in a plane so that those of like expression lie together.

    Parameters
    ----------
    neighbours
        How many of the most similar cells each cell is drawn to.
    min_distance
        Lower packs similar cells more tightly.
    components
        How many principal components describe a cell.
    scores
        An earlier result, such as multispati, to use instead of principal components.
    {shared}

    Returns
    -------
    CellValues
        Each cell's two coordinates.

    References
    ----------
    McInnes, Healy and Melville (2018), arXiv:1802.03426.

    Examples
    --------
    >>> import napari_stx as stx
    >>> cells = stx.simulate.tissue().to_anndata()
    >>> list(stx.umap(cells).table)
    ['UMAP1', 'UMAP2']
    """
    data = prepare(cells, normalise, min_counts)
    data = integrated(data, seed) if align_samples and not scores else data
    data, features = describe_cells(data, components, scores)
    places = np.pad(features, ((0, 0), (0, 2)))[:, :2].astype(np.float32)
    if len(features) > 3 and features.shape[1]:  # any three points lie in a plane already
        graph = fuzzy_graph(*knn_self(features, min(neighbours + 1, len(features)), seed))
        epochs = 500 if len(features) <= 10_000 else 200
        places = layout(graph, places, min_distance, epochs, seed)
    table = pd.DataFrame(places, columns=["UMAP1", "UMAP2"])
    return CellValues(data.per_cell(table), label="UMAP", embedding=True)
