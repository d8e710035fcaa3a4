"""Unmeasured genes, from the nearest reference cells in a space that both data sets share."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated

import numpy as np
from pydantic import Field

from napari_stx.methods.analyse.options import MostGenes, Neighbours
from napari_stx.methods.analyse.reference.counts import comparable, totals
from napari_stx.methods.analyse.reference.imputed import Link, accuracy, chosen_genes, imputed_genes
from napari_stx.methods.analyse.reference.links import averaging, nearest, principal_axes, unit_rows
from napari_stx.methods.analyse.reference.pairing import (
    Paired,
    optional_labels,
    pair,
    reference_help,
    with_checks,
)
from napari_stx.methods.registry import method
from napari_stx.model.parameters import Advanced, Fraction, Seed
from napari_stx.model.results import CellValues
from napari_stx.model.work import current, progress

if TYPE_CHECKING:
    from anndata import AnnData

Components = Advanced[Annotated[int, Field(ge=1, le=200)]]

_LEAST_COSINE = 0.3  # the paper's
_FALL = 4  # the farthest neighbour weighs exp(-4) times the nearest
_RIDGE = 0.1
_SHALLOW = 30  # molecules, at which a reference cell weighs half as much as a deep one
_SIZE_WEIGHT = 0.3  # a rare gene's mean of log(1 + scaled count) rises as the total to the 0.28


@method
@reference_help
def impute_spage(
    cells: AnnData,
    reference: AnnData,
    *,
    label_key: Advanced[str | None] = None,
    genes: str = "",
    components: Components = 100,
    neighbours: Neighbours = 200,
    size_weight: Advanced[Fraction] = _SIZE_WEIGHT,
    most_genes: MostGenes = 2000,
    seed: Seed = 0,
) -> CellValues:
    """Predict genes that the panel lacks, through the axes that both data sets share (SpaGE).

    Each gene becomes a column GENE_imputed, apart from the measured counts. The extra "accuracy"
    says how well the panel's own genes are predicted when they are withheld.

    Parameters
    ----------
    label_key
        A column of the reference's cell types. If it is given, cells with no type are left out.
    genes
        The genes to impute, separated by commas. By default the 50 that vary most in the
        reference and are not in the panel.
    components
        How many principal components of each data set are aligned.
    neighbours
        How many reference cells are averaged. The nearer ones weigh far more.
    size_weight
        How far values follow the cell's total: 0 not at all, 1 as raw counts do. The default is
        about as far as measured counts of a rare gene do, once they are scaled and logged.
    {shared}

    References
    ----------
    Abdelaal et al. (2020) SpaGE: Spatial Gene Enhancement using scRNA-seq. Nucleic Acids Research
    48, e107.
    """
    link = partial(
        spage_weights, components=components, neighbours=neighbours, size_weight=size_weight
    )
    return _impute(_pair(cells, reference, label_key, most_genes), link, genes, seed)


@method(needs="harmonypy")
@reference_help
def impute_harmony(
    cells: AnnData,
    reference: AnnData,
    *,
    label_key: Advanced[str | None] = None,
    genes: str = "",
    components: Components = 50,
    neighbours: Neighbours = 200,
    size_weight: Advanced[Fraction] = _SIZE_WEIGHT,
    most_genes: MostGenes = 2000,
    seed: Seed = 0,
) -> CellValues:
    """Predict genes that the panel lacks, after Harmony has merged the two data sets.

    Harmony corrects each cluster of cells by itself, and each sample. The result is like that of
    impute_spage: columns GENE_imputed, and the extra "accuracy" on withheld genes.

    Parameters
    ----------
    label_key
        A column of the reference's cell types. If it is given, cells with no type are left out.
    genes
        The genes to impute, separated by commas. By default the 50 that vary most in the
        reference and are not in the panel.
    components
        How many joint principal components Harmony corrects.
    neighbours
        How many reference cells are averaged. The nearer ones weigh far more.
    size_weight
        How far values follow the cell's total: 0 not at all, 1 as raw counts do. The default is
        about as far as measured counts of a rare gene do, once they are scaled and logged.
    {shared}

    References
    ----------
    Korsunsky et al. (2019) Fast, sensitive and accurate integration of single-cell data with
    Harmony. Nature Methods 16, 1289-1296.
    """
    link = partial(
        harmony_weights,
        components=components,
        neighbours=neighbours,
        size_weight=size_weight,
        seed=seed,
    )
    return _impute(_pair(cells, reference, label_key, most_genes), link, genes, seed)


def _pair(cells: AnnData, reference: AnnData, label_key: str | None, most_genes: int) -> Paired:
    column = optional_labels(reference, label_key) if label_key else None
    return pair(cells, reference, column, most_genes)


def _impute(paired: Paired, link: Link, genes: str, seed: int) -> CellValues:
    columns = chosen_genes(paired, genes)
    result = imputed_genes(paired, link(paired), columns)
    extras = {"accuracy": accuracy(paired, link, seed), "overlap": paired.overlap}
    return with_checks(replace(result, extras=extras))


def spage_weights(
    paired: Paired, components: int, neighbours: int, size_weight: float
) -> LocalAverage:
    """Both data sets on those principal vectors of the reference that the tissue shares."""
    progress("Aligning components")
    tissue, reference = comparable(paired.tissue, paired.reference)
    # With as many components as genes, the two spaces are the same and nothing is aligned.
    components = min(components, len(paired.genes) * 4 // 5)
    theirs, ours = principal_axes(reference, components), principal_axes(tissue, components)
    turn, cosines, _ = np.linalg.svd(theirs.T @ ours, full_matrices=False)
    vectors = theirs @ turn[:, : max((cosines > _LEAST_COSINE).sum(), 1)]
    return LocalAverage(paired, tissue @ vectors, reference @ vectors, neighbours, size_weight)


def harmony_weights(
    paired: Paired, components: int, neighbours: int, size_weight: float, seed: int
) -> LocalAverage:
    """Both data sets on their joint components, corrected by Harmony."""
    from harmonypy import run_harmony

    progress("Running Harmony")
    both = np.vstack(comparable(paired.tissue, paired.reference))
    both -= both.mean(axis=0)
    scores = both @ principal_axes(both, min(components, len(both) - 1))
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
    return LocalAverage(paired, scores[batch >= 0], scores[batch < 0], neighbours, size_weight)


class LocalAverage:
    """Multiplies like weights on the nearest reference cells, by cosine distance.

    A cell seldom lies in the middle of its neighbours, so their mean is moved along each gene's
    linear trend to where the cell is. The values are logs, and are then adjusted for its size.
    """

    def __init__(
        self,
        paired: Paired,
        tissue: np.ndarray,
        reference: np.ndarray,
        neighbours: int,
        size_weight: float,
    ) -> None:
        tissue, reference = unit_rows(tissue), unit_rows(reference)
        distances, found = nearest(reference, tissue, neighbours)
        beyond = distances**2 - distances[:, :1] ** 2
        weights = np.exp(-_FALL * beyond / (beyond[:, -1:] + 1e-9))
        depth = totals(paired.everything)
        self._weights = averaging(found, weights * (depth / (depth + _SHALLOW))[found], len(depth))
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
