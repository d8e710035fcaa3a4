"""Imputation from the nearest reference cells, after integration by Harmony."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from napari_stx.methods.analyse.options import MostGenes, Neighbours
from napari_stx.methods.analyse.reference.imputation import SIZE_WEIGHT, Components, impute
from napari_stx.methods.analyse.reference.matrices import jointly_scaled
from napari_stx.methods.analyse.reference.pairing import Paired, pair, reference_help
from napari_stx.methods.registry import method
from napari_stx.model.parameters import Advanced, Fraction, Names, Seed
from napari_stx.model.results import CellValues
from napari_stx.model.work import current, progress
from napari_stx.numerics.pca import varying_axes

if TYPE_CHECKING:
    from anndata import AnnData


@method(version=2, needs="harmonypy")
@reference_help
def impute_harmony(
    cells: AnnData,
    reference: AnnData,
    *,
    label_key: Advanced[str | None] = None,
    genes: Names = "",
    components: Components = 50,
    neighbours: Neighbours = 200,
    size_weight: Advanced[Fraction] = SIZE_WEIGHT,
    most_genes: MostGenes = 2000,
    seed: Seed = 0,
) -> CellValues:
    """Predict genes that the panel lacks, after Harmony has merged the two data sets.

    Harmony corrects each cluster of cells by itself, and each sample.

    Parameters
    ----------
    label_key
        A column of the reference's cell types. If it is given, cells with no type are left out.
    genes
        The genes to impute. By default the reference's 50 most variable beyond the panel.
    components
        How many joint principal components Harmony corrects.
    {shared}

    Returns
    -------
    CellValues
        Columns GENE_imputed, with the extras "accuracy" and "overlap", as from impute_spage.

    References
    ----------
    Korsunsky et al. (2019) Fast, sensitive and accurate integration of single-cell data with
    Harmony. Nature Methods 16, 1289-1296.

    Examples
    --------
    >>> import napari_stx as stx
    >>> cells = stx.simulate.tissue(100, types=3).to_anndata()  # also its own reference
    >>> list(stx.impute_harmony(cells[:, 1:], cells).table)  # doctest: +SKIP
    ['Gene01_imputed']
    """
    paired = pair(cells, reference, label_key, most_genes, guess=False)
    embed = partial(_integrated, components=components, seed=seed)
    return impute(paired, embed, genes, neighbours, size_weight, seed)


def _integrated(paired: Paired, components: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Both data sets on their joint components, corrected by Harmony."""
    from harmonypy import run_harmony

    progress("Running Harmony")
    both = np.vstack(jointly_scaled(paired.tissue, paired.reference))
    both -= both.mean(axis=0)
    scores = both @ varying_axes(both, min(components, len(both) - 1))
    batch = np.r_[paired.data.samples, np.full(len(paired.names), -1)]
    scores = run_harmony(
        scores,
        {"batch": batch},
        "batch",
        nclust=int(np.clip(len(scores) // 30, 2, 100)),
        verbose=False,
        random_state=seed,
        ncores=current().workers,
    ).Z_corr
    return scores[batch >= 0], scores[batch < 0]
