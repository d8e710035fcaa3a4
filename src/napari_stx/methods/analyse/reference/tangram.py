"""Tangram: a mapping of reference cells that maximises each gene's cosine with the tissue's."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Annotated

import numpy as np
from pydantic import Field

from napari_stx.methods.analyse.options import MostGenes
from napari_stx.methods.analyse.reference.mapping import Groups, Metacells, map_cells
from napari_stx.methods.analyse.reference.matrices import log_normalised, totals, unit_rows
from napari_stx.methods.analyse.reference.pairing import Paired, pair, reference_help
from napari_stx.methods.registry import method
from napari_stx.model.parameters import Advanced, Names, Seed
from napari_stx.model.results import CellValues
from napari_stx.model.work import track
from napari_stx.numerics.graphs import indicator_matrix

if TYPE_CHECKING:
    from anndata import AnnData

_LEARNING_RATE = 0.1  # the paper's
_LEAST_STEPS, _MOST_STEPS = 30, 300  # before 30, cells are still spread over most places
_PATIENCE = 20


@method
@reference_help
def tangram(
    cells: AnnData,
    reference: AnnData,
    *,
    label_key: str | None = None,
    genes: Names = "",
    density_weight: Advanced[Annotated[float, Field(ge=0, le=100)]] = 1.0,
    iterations: Advanced[Annotated[int, Field(ge=1, le=10_000)] | None] = None,
    groups: Groups = 1500,
    most_genes: MostGenes = 1000,
    seed: Seed = 0,
) -> CellValues:
    """Place reference cells so that together they rebuild each gene's pattern (Tangram).

    It suits spots and bins as well as cells. Every reference cell is placed, so the reference
    should have about the tissue's proportions of types.

    Parameters
    ----------
    genes
        Genes of the reference to carry over with its cells, as the extra "imputed".
    density_weight
        The weight of placing cells in proportion to each place's molecules.
    iterations
        How many steps of gradient descent. By default as many as still improve withheld genes.
    {shared}

    Returns
    -------
    CellValues
        Each type's share, with the extras of place_by_transport.

    References
    ----------
    Biancalani et al. (2021) Deep learning and alignment of spatially resolved single-cell
    transcriptomes with Tangram. Nature Methods 18, 1352-1362.

    Examples
    --------
    >>> import napari_stx as stx
    >>> cells = stx.simulate.tissue(100, types=3).to_anndata()  # also its own reference
    >>> list(stx.tangram(cells, cells).table)
    ['Type 1', 'Type 2', 'Type 3']
    """
    paired = pair(cells, reference, label_key, most_genes, guess=True)
    solver = partial(tangram_plan, density_weight=density_weight, iterations=iterations)
    return map_cells(paired, solver, genes, groups, seed)


def tangram_plan(
    paired: Paired,
    tissue: Metacells,
    reference: Metacells,
    density_weight: float,
    iterations: int | None,
) -> np.ndarray:
    """The mass of each reference group at each place."""
    sources, measured = (
        indicator_matrix(side.group).astype(np.float32) @ log_normalised(counts, totals(counts))
        for side, counts in ((reference, paired.reference), (tissue, paired.tissue))
    )
    density = np.bincount(tissue.group, totals(paired.tissue)).astype(np.float32) + 1e-3
    density *= density_weight / density.sum()
    supply = (reference.sizes / reference.sizes.sum()).astype(np.float32)
    targets = unit_rows(measured.T).T
    steps = iterations or _early_stopping(sources, targets, supply, density, tissue.sizes)
    mappings = _adam(sources, targets, supply, density)
    for _ in track(range(steps), "Placing cells"):
        mapping = next(mappings)
    return mapping * supply


def _early_stopping(
    sources: np.ndarray,
    targets: np.ndarray,
    supply: np.ndarray,
    density: np.ndarray,
    sizes: np.ndarray,
) -> int:
    """The step at which withheld genes are predicted best. Later ones fit the noise of the rest."""

    def standardised(sums: np.ndarray, cells: np.ndarray) -> np.ndarray:
        means = sums / cells[:, None]
        return unit_rows((means - means.mean(axis=0)).T)

    withheld = np.arange(sources.shape[1]) % 5 == 0
    measured = standardised(targets[:, withheld], sizes)
    mappings = _adam(sources[:, ~withheld], targets[:, ~withheld], supply, density)
    best, highest = _LEAST_STEPS, -np.inf
    for step in track(range(1, _MOST_STEPS + 1), "Choosing when to stop"):
        mapping = next(mappings)
        predicted = standardised(mapping @ sources[:, withheld], mapping @ supply)
        if step >= _LEAST_STEPS and (correlation := (predicted * measured).sum()) > highest:
            best, highest = step, correlation
        elif step > best + _PATIENCE:
            break
    return best


def _adam(
    sources: np.ndarray, targets: np.ndarray, supply: np.ndarray, density: np.ndarray
) -> Iterator[np.ndarray]:
    """The mapping after each step of Adam on its logits, from an even spread."""
    logits, mean, square = np.zeros((3, len(targets), len(sources)), np.float32)
    mapping = _softmax(logits)
    for step in count(1):
        gradient = objective(mapping, sources, targets, supply, density)[1]
        mean *= 0.9
        mean += 0.1 * gradient
        square *= 0.999
        square += 0.001 * np.square(gradient, out=gradient)
        np.sqrt(square, out=gradient)
        gradient += 1e-8 * (1 - 0.999**step) ** 0.5
        np.divide(mean, gradient, out=gradient)
        gradient *= _LEARNING_RATE * (1 - 0.999**step) ** 0.5 / (1 - 0.9**step)
        logits -= gradient
        mapping = _softmax(logits)
        yield mapping


def objective(
    mapping: np.ndarray,
    sources: np.ndarray,
    targets: np.ndarray,
    supply: np.ndarray,
    density: np.ndarray,
) -> tuple[float, np.ndarray]:
    """The loss, and its gradient in the logits of `mapping` (places, sources).

    The loss is the cross-entropy of the placed cells against `density`, less the genes' mean cosine
    with `targets` (places, genes), whose columns have length one. `sources` is (sources, genes).
    """
    rebuilt, placed = mapping @ sources, mapping @ supply + 1e-20
    lengths = np.linalg.norm(rebuilt, axis=0) + 1e-12
    cosines = (rebuilt * targets).sum(axis=0) / lengths
    by_gene = (rebuilt * (cosines / lengths) - targets) / (lengths * len(cosines))
    gradient = np.c_[by_gene, -density / placed] @ np.c_[sources, supply].T
    gradient -= np.einsum("ij,ij->j", gradient, mapping)
    gradient *= mapping
    return float(-cosines.mean() - density @ np.log(placed)), gradient


def _softmax(logits: np.ndarray) -> np.ndarray:
    # The floor keeps clear of subnormal numbers, which are many times slower.
    shares = logits - logits.max(axis=0)
    np.exp(np.maximum(shares, -20, out=shares), out=shares)
    shares /= shares.sum(axis=0)
    return shares
