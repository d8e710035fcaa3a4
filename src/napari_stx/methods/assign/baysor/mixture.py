"""Baysor's cells: a mixture of Gaussians, each with its own genes, on the graph of molecules."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_matrix
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from napari_stx.methods.assign.baysor import random_fields
from napari_stx.methods.assign.seeds import Points, centroids
from napari_stx.model.jit import kernel
from napari_stx.model.tasks import Arrays
from napari_stx.model.work import check_cancelled

_ITERATIONS, _HISTORY = 120, 30
_COUPLING = 0.1  # of the random field
_CLUSTER_PENALTY = 0.25  # the penalty for a molecule in a cell of another type
_SHAPE_WEIGHT = 2.0  # of the usual shape, against a cell's own
_TYPE_WEIGHT = 200.0  # molecules
_SPACING = 0.9  # between the first cells, in cell radii
_CELL_PENALTY = 0.12  # the share of a usual cell's molecules that a cell must win to survive


class Settings(NamedTuple):
    """The parameters of `baysor` that every patch shares."""

    scale: float
    min_molecules: int
    prior_confidence: float
    seed: int


def fit_patch(
    points: Points, prior: np.ndarray, centres: np.ndarray, profiles: np.ndarray, settings: Settings
) -> Arrays:
    """Each molecule's confidence, cluster and cell (-1 for none), by stochastic EM.

    `prior` is the index of the mask that holds each molecule, or -1. The first cells are those
    masks', at `centres` (masks, 3), and always survive. More start than the tissue can hold, and
    those that cannot keep enough molecules die. `profiles` are (clusters, genes).
    """
    zyx, gene, (scale, min_molecules, prior_confidence, seed) = points.zyx, points.gene, settings
    tree, rng = KDTree(zyx), np.random.default_rng(seed)
    graph = random_fields.molecule_graph(tree, 1.5 * scale)
    in_prior = (prior >= 0) & (prior_confidence > 0)
    confidence = random_fields.confidences(tree, graph, max(min_molecules // 2, 4), in_prior)
    cluster, profiles = random_fields.molecule_types(gene, graph, confidence, profiles)
    cell, count = _initialise(tree, graph, confidence, centres, scale, rng)
    cell = np.where(prior >= 0, prior, cell).astype(np.int64)
    usual = np.median(np.bincount(cell + 1)[cell + 1])
    share = np.bincount(gene, minlength=profiles.shape[1]) / len(zyx)
    background = (1 - confidence).sum() / _occupied_volume(zyx, 2 * scale)
    background += 0.02 * usual / (np.pi * scale**2 * (np.ptp(zyx[:, 0]) or 1))
    noise = background * ((1.001 - confidence) / (confidence + 0.001)) * share[gene]
    history = np.empty((_HISTORY, len(zyx)), np.int32)
    free = np.arange(count) >= len(centres)
    for iteration in range(_ITERATIONS):
        check_cancelled()
        burn_in = iteration < _ITERATIONS - _HISTORY
        if iteration % 10 == 9 and burn_in:
            cell = _keep_connected(cell, graph, prior)
        held = np.flatnonzero(cell >= 0)
        owner = cell[held]
        centre, precision, size = _fit_gaussians(zyx[held], owner, count, centres, settings)
        typical = np.median(size[owner]) if len(held) else 0
        penalty = free * min(_CELL_PENALTY * typical, 3 * min_molecules) * burn_in
        dead = free & (size < min(min_molecules, 2 + iteration // 4))
        weight = np.where(dead, 0, np.maximum(size - penalty, ~free)) / (size + _TYPE_WEIGHT)
        cell_cluster = _crosstab(owner, cluster[held], count, len(profiles)).argmax(1)
        genes = _crosstab(owner, gene[held], count, len(share)).astype(np.float32)
        genes += _TYPE_WEIGHT * profiles[cell_cluster]
        amplitude = weight * np.sqrt(np.linalg.det(precision / (2 * np.pi)))
        _gibbs_sweep(
            *(cell, zyx, gene, cluster, prior, noise, rng.random(len(zyx))),
            *(graph.indptr.astype(np.int64), graph.indices.astype(np.int64), graph.data),
            *(centre, precision, amplitude, genes, cell_cluster, (1 - prior_confidence) ** 2),
        )
        history[iteration % _HISTORY] = cell
    cell, frequency = _mode(history)
    small = free & (np.bincount(cell[cell >= 0], minlength=count) < min_molecules)
    cell = np.where(np.append(small, False)[cell], -1, cell)
    return {"cell": cell, "probability": frequency, "confidence": confidence, "cluster": cluster}


def _occupied_volume(zyx: np.ndarray, side: float) -> float:
    """The area of the squares that hold any point, times the points' range of depth if any."""
    y, x = ((zyx[:, 1:] - zyx[:, 1:].min(0)) // side).astype(np.int64).T
    return len(np.unique(y * (x.max() + 1) + x)) * side**2 * float(np.ptp(zyx[:, 0]) or 1)


def _crosstab(row: np.ndarray, column: np.ndarray, rows: int, columns: int) -> np.ndarray:
    return np.bincount(row * columns + column, minlength=rows * columns).reshape(rows, columns)


def _initialise(
    tree: KDTree,
    graph: csr_matrix,
    confidence: np.ndarray,
    centres: np.ndarray,
    scale: float,
    rng: np.random.Generator,
) -> tuple[np.ndarray, int]:
    """First cells: the prior's, then the densest molecules that lie clear of earlier ones."""
    taken, starts = confidence < 0.5, []
    for near in tree.query_ball_point(centres, 1.4 * scale):
        taken[near] = True
    density = graph @ (graph @ confidence)
    for row in np.argsort(-density * rng.uniform(0.9, 1, len(density))):
        if not taken[row]:
            starts.append(row)
            taken[tree.query_ball_point(tree.data[row], _SPACING * scale)] = True
    centres = np.concatenate([centres, tree.data[starts]])
    distance, cell = KDTree(centres).query(tree.data)
    return np.where((distance < 2 * scale) & (confidence >= 0.5), cell, -1), len(centres)


def _fit_gaussians(
    zyx: np.ndarray, cell: np.ndarray, count: int, priors: np.ndarray, settings: Settings
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Means (cells, 3), precisions (cells, 3, 3) and sizes, shrunk towards the usual disc."""
    (centre, size), axes = centroids(zyx, cell, count), range(0 if zyx[:, 0].any() else 1, 3)
    shrinkage = np.where(size[: len(priors), None] > 0, settings.prior_confidence / 2, 1)
    centre[: len(priors)] += shrinkage * (priors - centre[: len(priors)])
    offset, prior_size = zyx - centre[cell], settings.min_molecules + _SHAPE_WEIGHT * size
    scatter = np.eye(3) * (prior_size * settings.scale**2 / 4)[:, None, None]
    for i in axes:
        for j in range(i, 3):
            scatter[:, i, j] += np.bincount(cell, offset[:, i] * offset[:, j], count)
            scatter[:, j, i] = scatter[:, i, j]
    precision = np.linalg.inv(scatter / (size + prior_size)[:, None, None])
    if 0 not in axes:
        precision[:, 0, 0] = 2 * np.pi  # so that depth drops out of the density
    return centre, precision, size


def _keep_connected(cell: np.ndarray, graph: csr_matrix, prior: np.ndarray) -> np.ndarray:
    """Each cell keeps only its largest connected piece, and what the prior gave it."""
    within = graph.copy()
    within.data = np.repeat(cell, np.diff(graph.indptr)) == cell[graph.indices]
    within.eliminate_zeros()
    piece = connected_components(within, directed=False)[1]
    size, largest = np.bincount(piece)[piece], np.zeros(cell.max() + 2, np.int64)
    np.maximum.at(largest, cell, size)
    return np.where((size == largest[cell]) | (cell == prior), cell, -1)


def _mode(history: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    best, votes = history[0], np.zeros(history.shape[1], np.int64)
    for drawn in history:
        times = (history == drawn).sum(0)
        best, votes = np.where(times > votes, drawn, best), np.maximum(times, votes)
    return best, votes / len(history)


@kernel(error_model="numpy")
def _gibbs_sweep(
    cell: np.ndarray,  # (molecules,), changed in place
    zyx: np.ndarray,  # (molecules, 3)
    gene: np.ndarray,  # (molecules,)
    cluster: np.ndarray,  # (molecules,)
    prior: np.ndarray,  # (molecules,)
    noise: np.ndarray,  # (molecules,): the background's density
    uniform: np.ndarray,  # (molecules,): random numbers
    indptr: np.ndarray,  # these three are the graph, as CSR
    indices: np.ndarray,
    weights: np.ndarray,
    centre: np.ndarray,  # (cells, 3)
    precision: np.ndarray,  # (cells, 3, 3)
    amplitude: np.ndarray,  # (cells,)
    genes: np.ndarray,  # (cells, genes)
    cell_cluster: np.ndarray,  # (cells,)
    prior_penalty: float,
) -> None:
    """Draw each molecule anew from the background and the cells of its neighbours."""
    candidates, score = np.empty(16, np.int64), np.empty(16)
    for i in range(len(cell)):
        candidates[0], candidates[1], score[0], score[1] = -1, prior[i], 0.0, 0.0
        n = 1 + (prior[i] >= 0)
        for edge in range(indptr[i], indptr[i + 1]):
            c, k = cell[indices[edge]], 0
            while k < n and candidates[k] != c:
                k += 1
            if k == n < len(candidates):
                candidates[k], score[k] = c, 0.0
                n += 1
            if k < n:
                score[k] += weights[edge]
        total = 0.0
        for k in range(n):
            c, exponent, factor = candidates[k], _COUPLING * score[k], noise[i]
            if c >= 0:
                for a in range(3):
                    for b in range(3):
                        offsets = (zyx[i, a] - centre[c, a]) * (zyx[i, b] - centre[c, b])
                        exponent -= offsets * precision[c, a, b] / 2
                factor = amplitude[c] * max(genes[c, gene[i]] - (c == cell[i]), 1e-9)
                factor *= 1.0 if cell_cluster[c] == cluster[i] else _CLUSTER_PENALTY
            penalty = prior_penalty if 0 <= prior[i] != c else 1.0
            total += max(factor * np.exp(exponent), 1e-200) * penalty
            score[k] = total
        k = 0
        while k < n - 1 and score[k] <= uniform[i] * total:
            k += 1
        cell[i] = candidates[k]
