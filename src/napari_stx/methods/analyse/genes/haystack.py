"""singleCellHaystack."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import numpy as np
from pydantic import Field
from scipy.sparse import csr_matrix
from scipy.special import ndtr

from napari_stx.methods.analyse import options
from napari_stx.methods.analyse.genes.binspect import above_quantile
from napari_stx.methods.analyse.prepare import Prepared, prepare
from napari_stx.methods.analyse.tables import gene_table
from napari_stx.methods.registry import method
from napari_stx.model.parameters import Advanced, Seed
from napari_stx.model.results import GeneTable
from napari_stx.model.work import track
from napari_stx.numerics.graphs import indicator_matrix
from napari_stx.numerics.neighbours import kd_partition

if TYPE_CHECKING:
    from anndata import AnnData


@method
@options.shared_help
def haystack(
    cells: AnnData,
    *,
    grid_points: Advanced[Annotated[int, Field(ge=2, le=1000)]] = 100,
    normalise: options.Normalise = None,
    seed: Seed = 0,
) -> GeneTable:
    """singleCellHaystack: test whether a gene's cells are spread differently from all cells.

    Parameters
    ----------
    grid_points
        At how many places in each sample densities are compared. More find finer patterns.
    {shared}

    Returns
    -------
    GeneTable
        The Kullback-Leibler divergence of the cells above the gene's median, and of the rest.

    References
    ----------
    Vandenbon and Diez (2020), Nature Communications 11:4318.

    Examples
    --------
    >>> import napari_stx as stx
    >>> cells = stx.simulate.tissue().to_anndata()
    >>> stx.haystack(cells).describe()
    '20 of 40 genes at q < 0.05'
    """
    data = prepare(cells, normalise, needs="each gene").without_strays()

    def test(data: Prepared) -> dict[str, np.ndarray]:
        divergence, score, weight = np.zeros((3, len(data.genes)))
        for sample in data.by_sample():
            if len(sample) < 10:
                continue
            density = _density(sample.positions, min(grid_points, len(sample) // 3))
            total = density.sum(axis=0, dtype=float)
            knots, mean, deviation = _null_divergence(density, total, np.random.default_rng(seed))
            for columns, block in sample.blocks("Comparing densities", 2**23):
                high = above_quantile(block, 0.5)
                count = np.minimum(high.sum(axis=0), (~high).sum(axis=0))
                found = _divergence(high.T.astype(density.dtype) @ density, total)
                log_count = np.log(np.maximum(count, 1))
                spread = np.interp(log_count, knots, deviation)
                share = np.where((count > 0) & (spread > 1e-6), len(sample), 0)
                zscore = (np.log(found) - np.interp(log_count, knots, mean)) / np.maximum(
                    spread, 1e-6
                )
                divergence[columns] += share * found
                score[columns] += np.sqrt(share) * zscore
                weight[columns] += share
        weight[weight == 0] = np.nan
        score /= np.sqrt(weight)
        return {"statistic": divergence / weight, "pvalue": ndtr(-score), "zscore": score}

    return gene_table(
        data.genes,
        label="Kullback-Leibler divergence",
        by_pvalue=True,
        **data.gene_by_gene(test, 16),
    )


def _density(positions: np.ndarray, points: int) -> np.ndarray:
    """(cells, points): what each cell adds to the Gaussian kernel density at each grid point."""
    from scipy.spatial.distance import cdist

    patch = kd_partition(positions, points)
    grid = indicator_matrix(patch) @ positions / np.bincount(patch)[:, None]
    parts = np.array_split(positions, 1 + len(positions) // 50_000)
    squared = np.vstack([cdist(part, grid, "sqeuclidean").astype(np.float32) for part in parts])
    squared /= -2 * (np.median(squared.min(axis=1)) or 1)
    return np.exp(np.maximum(squared, -40, out=squared), out=squared)


def _divergence(high: np.ndarray, total: np.ndarray) -> np.ndarray:
    """From the densities of all cells to those of the high cells, plus to those of the rest."""
    reference, found = total / total.sum(), np.zeros(high.shape[:-1])
    for part in (high, total - high):
        part = np.maximum(part, 1e-30, dtype=float)
        part /= part.sum(axis=-1, keepdims=True)
        found += (part * np.log(part / reference)).sum(axis=-1)
    return np.maximum(found, 1e-30)


def _null_divergence(
    density: np.ndarray, total: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean and spread of the log divergence of random cells, on a grid of log counts."""
    counts = np.unique(np.geomspace(1, len(density) // 2, 40).round().astype(int))
    ones = np.ones(counts[-1], density.dtype)
    draws = []
    for _ in track(range(300), "Shuffling cells"):
        drawn = rng.permutation(len(density))[: counts[-1]]
        chosen = csr_matrix((ones, drawn, [0, *counts]), (len(counts), len(density)))
        draws.append(_divergence(np.cumsum(chosen @ density, axis=0, dtype=float), total))
    return np.log(counts), np.log(draws).mean(axis=0), np.log(draws).std(axis=0, ddof=1)
