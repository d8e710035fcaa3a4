"""SpaGE: imputation from the nearest reference cells, on aligned principal vectors."""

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
from napari_stx.model.work import progress
from napari_stx.numerics.pca import varying_axes

if TYPE_CHECKING:
    from anndata import AnnData

_LEAST_COSINE = 0.3  # the paper's


@method(version=2)
@reference_help
def impute_spage(
    cells: AnnData,
    reference: AnnData,
    *,
    label_key: Advanced[str | None] = None,
    genes: Names = "",
    components: Components = 100,
    neighbours: Neighbours = 200,
    size_weight: Advanced[Fraction] = SIZE_WEIGHT,
    most_genes: MostGenes = 2000,
    seed: Seed = 0,
) -> CellValues:
    """Predict genes that the panel lacks, through the axes that both data sets share (SpaGE).

    Parameters
    ----------
    label_key
        A column of the reference's cell types. If it is given, cells with no type are left out.
    genes
        The genes to impute. By default the reference's 50 most variable beyond the panel.
    components
        How many principal components of each data set are aligned.
    {shared}

    Returns
    -------
    CellValues
        A column GENE_imputed for each gene, apart from the measured counts. The extras are the
        "accuracy" on the panel's own genes when withheld, and its "overlap" with the reference.

    References
    ----------
    Abdelaal et al. (2020) SpaGE: Spatial Gene Enhancement using scRNA-seq. Nucleic Acids Research
    48, e107.

    Examples
    --------
    >>> import napari_stx as stx
    >>> cells = stx.simulate.tissue(100, types=3).to_anndata()  # also its own reference
    >>> list(stx.impute_spage(cells[:, 1:], cells, genes=["Gene01"]).table)
    ['Gene01_imputed']
    """
    paired = pair(cells, reference, label_key, most_genes, guess=False)
    embed = partial(_principal_vectors, components=components)
    return impute(paired, embed, genes, neighbours, size_weight, seed)


def _principal_vectors(paired: Paired, components: int) -> tuple[np.ndarray, np.ndarray]:
    """Both data sets on those principal vectors of the reference that the tissue shares."""
    progress("Aligning components")
    tissue, reference = jointly_scaled(paired.tissue, paired.reference)
    # With as many components as genes, the two spaces are the same and nothing is aligned.
    components = min(components, len(paired.genes) * 4 // 5)
    theirs, ours = varying_axes(reference, components), varying_axes(tissue, components)
    rotation, cosines, _ = np.linalg.svd(theirs.T @ ours, full_matrices=False)
    vectors = theirs @ rotation[:, : max((cosines > _LEAST_COSINE).sum(), 1)]
    return tissue @ vectors, reference @ vectors
