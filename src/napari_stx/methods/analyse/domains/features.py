"""What the methods for domains know of each cell: its components, its state, its neighbours."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import csr_matrix
from scipy.special import softmax

from napari_stx.methods.analyse.domains.mixture import k_means, nearness
from napari_stx.methods.analyse.expression import variable_genes
from napari_stx.methods.analyse.graphs import spatial_graph
from napari_stx.methods.analyse.patterns.products import Centred, inverse_deviation
from napari_stx.methods.analyse.prepare import Prepared
from napari_stx.model.errors import InputError
from napari_stx.model.work import Work, check_cancelled, current, progress
from napari_stx.numerics.graphs import (
    indicator_matrix,
    row_standardised,
    smoothing_matrix,
    undirected,
)
from napari_stx.numerics.neighbours import kd_tree, on_lattice
from napari_stx.numerics.pca import eigen, whiten

COMPONENTS = 30
_FREE_GENES = 600
_SCATTER = 0.31  # the deviation of the log distance to the third neighbour, among random points


@dataclass(frozen=True, eq=False)
class Features:
    """Cells, or patches of them, ready to be divided."""

    components: np.ndarray
    """Each cell's own expression along the axes that vary most smoothly, best first."""
    profile: np.ndarray
    """The components and the states, which see rare types of cell, made uncorrelated."""
    near: csr_matrix
    """Averages a cell with its nearest neighbours."""
    wide: csr_matrix
    """Averages two rings of neighbours, without the cell itself."""

    def __len__(self) -> int:
        return len(self.components)

    def smoothed(self, values: np.ndarray, steps: int) -> np.ndarray:
        """Values averaged over neighbours, again and again."""
        for _ in range(steps):
            check_cancelled()
            values = self.near @ values
        return values


def describe(data: Prepared, align: bool, rng: np.random.Generator) -> Features:
    """The tissue of the kept cells, of which there is at least one."""
    near, wide = averaging_graphs(data)
    components = _spatial_components(variable_genes(data), wide, align, rng)
    progress("Describing cells")
    states = [_states(components, count, rng) for count in (20, 40) if 5 * count <= len(data)]
    if not are_spots(data):
        components = np.column_stack([components, _sparseness(data)])
    profile = np.hstack([components, *(1.5 * state for state in states)], dtype=np.float32)
    return Features(components, whiten(profile), near, wide)


def describe_features(data: Prepared, features: np.ndarray) -> Features:
    """The tissue of cells that a few features describe already."""
    components = features - features.mean(axis=0)
    components /= components.std() or 1
    return Features(components, whiten(components), *averaging_graphs(data))


def are_spots(data: Prepared) -> bool:
    """Whether every sample lies on a lattice, as spots and bins do."""
    return all(on_lattice(data.positions[members]) for members in data.members)


def averaging_graphs(data: Prepared) -> tuple[csr_matrix, csr_matrix]:
    """The matrices `Features.near` and `Features.wide`."""
    with Work(workers=current().workers, cancel=current().cancel).active():  # nothing to record
        if data.positions.shape[1] == 3 or are_spots(data):
            near, wide = (undirected(spatial_graph(data, "nearest", count)) for count in (6, 12))
            return smoothing_matrix(near), row_standardised(wide)
        # Unlike nearest neighbours, these lie on all sides of a cell where the density changes.
        near = spatial_graph(data, "delaunay").astype(np.float32)
    wide = near @ near + near
    wide.setdiag(0)
    wide.eliminate_zeros()
    return smoothing_matrix(near), row_standardised(wide.sqrt())


def aligned(scores: np.ndarray, samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Scores shifted so that like cells agree between samples.

    Centring each sample would not do: a sample with more of one domain has another mean.
    """
    if not samples.any():
        return scores
    some = rng.permutation(len(scores))[: 20_000 + 200 * samples.max()]
    by_sample = indicator_matrix(samples[some], samples.max() + 1)
    sizes = np.maximum(np.bincount(samples[some], minlength=samples.max() + 1), 1)[:, None]
    shifts = by_sample @ scores[some] / sizes
    for _ in range(4):
        centres = k_means(scores[some] - shifts[samples[some]], min(20, 1 + len(some) // 50), rng)
        for _ in range(5):
            state = nearness(scores[some] - shifts[samples[some]], centres).argmax(axis=1)
            shifts = by_sample @ (scores[some] - centres[state]) / sizes
    return scores - (shifts - shifts.mean(axis=0))[samples]


def _spatial_components(
    data: Prepared, weights: csr_matrix, align: bool, rng: np.random.Generator
) -> np.ndarray:
    """MULTISPATI's leading components, with a mean variance of one."""
    if not len(data.genes):
        raise InputError("The cells are all alike, so there are no domains to find: check X.")
    covariance, lagged = Centred(data).products(weights)
    factor = inverse_deviation(covariance)
    basis = np.diag(factor)
    if len(factor) > min(len(data) / 5, _FREE_GENES):
        # Among this many genes some mix of noise looks smooth, so only strong axes may be mixed.
        count = int(np.clip(len(data) // 20, 2, 100))
        basis = factor[:, None] * eigen(covariance * np.outer(factor, factor), count)[1][:, ::-1]
    axes = basis @ eigen(basis.T @ lagged @ basis, COMPONENTS)[1]
    scores = np.asarray(data.values @ axes.astype(data.dtype), float)
    scores = aligned(scores, data.samples, rng) if align else scores
    scores -= scores.mean(axis=0)
    return scores / (scores.std() or 1)


def _states(components: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Soft memberships of k-means clusters, which stand in for types of cell."""
    near = nearness(components, k_means(components, count, rng))
    variance = np.mean(np.square(components).sum(axis=1) - 2 * near.max(axis=1))
    near /= 3 * max(variance, 1e-6) / components.shape[1]
    return softmax(near, axis=1).astype(np.float32)


def _sparseness(data: Prepared) -> np.ndarray:
    """How far a cell is from its third neighbour, for its sample: some regions have few cells."""
    logs = np.zeros(len(data))
    # A cell that was left out for its missing counts still takes up its place.
    rows = np.r_[data.rows, np.setdiff1d(data.unmeasured, data.rows)]
    placed = replace(data, rows=rows) if len(rows) > len(data) else data
    for members, everyone in zip(data.members, placed.members, strict=False):
        tree = kd_tree(placed.positions[everyone])
        distances = tree.query(placed.positions[members], [min(4, tree.n)])[0].ravel()
        if usual := np.median(distances):
            logs[members] = np.log(np.clip(distances / usual, 0.1, 10))
    return (logs - logs.mean()) / max(logs.std(), _SCATTER)
