"""novoSpaRc and SpaOTsc: fused Gromov-Wasserstein transport of reference cells."""

from __future__ import annotations

import warnings
from functools import partial
from typing import TYPE_CHECKING, Annotated

import numpy as np
from pydantic import Field

from napari_stx.methods.analyse.options import MostGenes
from napari_stx.methods.analyse.reference.mapping import Groups, Metacells, map_cells
from napari_stx.methods.analyse.reference.matrices import unit_rows
from napari_stx.methods.analyse.reference.pairing import Paired, pair, reference_help
from napari_stx.methods.registry import method
from napari_stx.model.parameters import Advanced, Fraction, Names, Seed
from napari_stx.model.results import CellValues
from napari_stx.model.work import track

if TYPE_CHECKING:
    from anndata import AnnData

_GRAPH_NEIGHBOURS = 5
_ROUNDS = 10
_SLACK = 0.01  # the price of departing from the reference's proportions


@method
@reference_help
def place_by_transport(
    cells: AnnData,
    reference: AnnData,
    *,
    label_key: str | None = None,
    genes: Names = "",
    structure: Fraction = 0.2,
    same_proportions: bool = False,
    entropy: Advanced[Annotated[float, Field(ge=0.003, le=10)]] = 0.04,
    groups: Groups = 1500,
    most_genes: MostGenes = 2000,
    seed: Seed = 0,
) -> CellValues:
    """Place reference cells on the tissue by optimal transport (novoSpaRc, SpaOTsc).

    Cells go where the shared genes match, and cells that are alike go near each other.

    Parameters
    ----------
    genes
        Genes of the reference to carry over with its cells, as the extra "imputed".
    structure
        The weight of keeping similar cells near each other, against that of matching genes. Raise
        it for few genes in a smoothly graded tissue; where types interleave, keep it low.
    same_proportions
        Whether every reference cell must be placed in full, as in novoSpaRc. That forces the
        reference's proportions of types on the tissue.
    entropy
        How widely a cell is spread over places that suit it almost as well.
    {shared}

    Returns
    -------
    CellValues
        Each type's share of each cell. The extras are the reference cells' likeliest "places", the
        "accuracy" on withheld genes, and the "overlap" of the panel with the reference.

    References
    ----------
    Nitzan et al. (2019) Gene expression cartography. Nature 576, 132-137.
    Cang and Nie (2020) Inferring spatial and signaling relationships between cells from single
    cell transcriptomic data. Nature Communications 11, 2084.

    Examples
    --------
    >>> import napari_stx as stx
    >>> cells = stx.simulate.tissue(100, types=3).to_anndata()  # also its own reference
    >>> list(stx.place_by_transport(cells, cells).table)
    ['Type 1', 'Type 2', 'Type 3']
    """
    paired = pair(cells, reference, label_key, most_genes, guess=True)
    slack = np.inf if same_proportions else _SLACK
    solver = partial(transport_plan, structure=structure, entropy=entropy, slack=slack)
    return map_cells(paired, solver, genes, groups, seed)


def transport_plan(
    paired: Paired,
    tissue: Metacells,
    reference: Metacells,
    structure: float,
    entropy: float,
    slack: float,
) -> np.ndarray:
    """Entropic fused Gromov-Wasserstein transport, which fills every place of the tissue."""
    import ot

    ours, theirs = (unit_rows(side.mean @ side.scores) for side in (tissue, reference))
    mismatch = (1 - ours @ theirs.T) / 2
    demand, supply = (side.sizes / side.sizes.sum() for side in (tissue, reference))
    sample = np.empty(len(demand), int)
    sample[tissue.group] = paired.data.samples
    in_space = _geodesic_distances(tissue.mean @ paired.data.positions, sample)
    in_expression = _geodesic_distances(theirs, np.zeros(len(theirs), int))
    plan = np.outer(demand, supply)
    for _ in track(range(_ROUNDS if structure else 1), "Transporting cells"):
        masses = plan.sum(axis=1, dtype=np.float32), plan.sum(axis=0, dtype=np.float32)
        parts = ot.gromov.init_matrix(in_space, in_expression, *masses)
        distortion = ot.gromov.gwggrad(*parts, plan.astype(np.float32))
        cost = ((1 - structure) * mismatch + structure * distortion).astype(float)
        cost -= cost.min(axis=1, keepdims=True)
        last = plan
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "If reg_type = entropy")
            plan = ot.sinkhorn_unbalanced(
                demand, supply, cost, entropy, (np.inf, slack), numItermax=200, stopThr=1e-4
            )
        if abs(plan - last).sum() < 0.01:
            break
    return plan


def _geodesic_distances(points: np.ndarray, sample: np.ndarray) -> np.ndarray:
    """Shortest paths through each point's nearest few, from 0 to 1; 1 where there is no path."""
    from scipy.sparse.csgraph import shortest_path
    from sklearn.neighbors import kneighbors_graph

    steps = np.full((len(points), len(points)), np.inf, np.float32)
    for one in np.unique(sample):
        if len(rows := np.flatnonzero(sample == one)) > 1:
            graph = kneighbors_graph(points[rows], min(_GRAPH_NEIGHBOURS, len(rows) - 1))
            steps[np.ix_(rows, rows)] = shortest_path(graph, directed=False, unweighted=True)
    np.fill_diagonal(steps, 0)
    return np.minimum(steps / steps[np.isfinite(steps)].max(initial=1), 1)
