"""Cells laid out by expression."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from pydantic import PositiveInt

from napari_stx.methods.analyse.expression import describe_cells, nearest_rows, principal_components
from napari_stx.methods.analyse.options import MinCounts, Neighbours, Normalise, shared_help
from napari_stx.methods.analyse.prepare import prepare
from napari_stx.methods.analyse.significance import PLAIN_CURVES, curves_table, loadings_table
from napari_stx.methods.registry import method
from napari_stx.model.parameters import Advanced, Fraction, ResultName, Seed
from napari_stx.model.results import CellValues, Curves, Result
from napari_stx.model.work import progress, record

if TYPE_CHECKING:
    from anndata import AnnData


@method
@shared_help
def pca(
    cells: AnnData,
    *,
    components: PositiveInt = 10,
    scale: Advanced[bool | None] = None,
    min_counts: MinCounts = 0,
    normalise: Normalise = None,
) -> CellValues:
    """Find the combinations of genes that vary most between cells, wherever the cells lie.

    Parameters
    ----------
    components
        How many to find.
    scale
        Whether every gene counts equally, whatever its variance. By default only if X is not
        counts.
    {shared}
    """
    data = prepare(cells, normalise, min_counts)
    scale = not data.is_counts if scale is None else scale
    record(scale=scale)
    scores, loadings = principal_components(data, components, scale=scale)
    names = [f"PC{i + 1}" for i in range(scores.shape[1])]
    table = pd.DataFrame(scores, columns=names)
    variance = curves_table(range(1, len(names) + 1), {"PCA": table.var()})
    extras: dict[str, Result] = {
        "loadings": loadings_table(loadings.set_axis(names, axis=1)),
        "variance": Curves(variance, label="Variance", x_label="Component", roles=PLAIN_CURVES),
    }
    return CellValues(
        data.per_cell(table), label="Score", diverging=True, embedding=len(names) > 1, extras=extras
    )


@method
@shared_help
def umap(
    cells: AnnData,
    *,
    neighbours: Neighbours = 15,
    min_distance: Advanced[Fraction] = 0.5,
    components: Advanced[PositiveInt] = 30,
    scores: Advanced[ResultName] = "",
    min_counts: MinCounts = 0,
    normalise: Normalise = None,
    seed: Seed = 0,
) -> CellValues:
    """Lay cells out in a plane so that those of like expression lie together.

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

    References
    ----------
    McInnes, Healy and Melville (2018), arXiv:1802.03426.
    """
    data = prepare(cells, normalise, min_counts)
    data, features = describe_cells(data, components, scores, seed=seed)
    layout = np.pad(features, ((0, 0), (0, 2)))[:, :2].astype(np.float32)
    if len(features) > 3 and features.shape[1]:  # any three points lie in a plane already
        import scanpy as sc
        from anndata import AnnData

        progress("Loading umap-learn, which compiles for a minute after an install")
        import umap  # noqa: F401

        search = _Search(min(neighbours + 1, len(features)), seed)
        holder = AnnData(np.asarray(features, np.float32))
        sc.pp.neighbors(holder, search.count, use_rep="X", transformer=search, random_state=seed)
        progress("Laying cells out")
        epochs = 100 if len(features) > 50_000 else None
        sc.tl.umap(
            holder, min_dist=min_distance, maxiter=epochs, init_pos=layout, random_state=seed
        )
        layout = holder.obsm["X_umap"]
    table = pd.DataFrame(layout, columns=["UMAP1", "UMAP2"])
    return CellValues(data.per_cell(table), label="UMAP", embedding=True)


class _Search:
    """Our search for similar cells, in the form that scanpy takes."""

    def __init__(self, count: int, seed: int) -> None:
        self.count, self.seed = count, seed

    def get_params(self) -> dict[str, object]:
        return {"n_neighbors": self.count, "metric": "euclidean"}

    def fit_transform(self, scores: np.ndarray) -> object:
        from scipy.sparse import csr_matrix

        distances, found = nearest_rows(scores, self.count, self.seed)
        starts = np.arange(len(scores) + 1) * self.count
        return csr_matrix((distances.ravel(), found.ravel(), starts), (len(scores),) * 2)
