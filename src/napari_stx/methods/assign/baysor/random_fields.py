"""Baysor's Markov random fields: the graph of molecules, their confidence and their types.

The `graph` is (molecules, molecules), and arrays have a value for each molecule.
"""

from __future__ import annotations

import numpy as np
from scipy.sparse import csr_matrix
from scipy.spatial import Delaunay, KDTree
from scipy.special import expit, softmax

from napari_stx.model.work import check_cancelled

_ITERATIONS = 25
_PRIOR_LOG_ODDS = 1.5  # the log of the prior odds that a molecule lies in a cell
_COUPLING = 0.5
_MIN_CONTRAST = 4.0  # the background is at least this many times sparser than cells


def molecule_graph(tree: KDTree, max_length: float) -> csr_matrix:
    """Delaunay edges (in depth, 8 nearest neighbours) whose weights fall with their length."""
    zyx, count = tree.data, tree.n
    if zyx[:, 0].any() or count < 9:
        second = tree.query(zyx, range(1, min(9, count) + 1))[1]
        first, second = np.repeat(np.arange(count), second.shape[1]), second.ravel()
    else:
        # Jitter keeps molecules that coincide, or lie on a line or a lattice, in the graph.
        jitter = np.random.default_rng(0).normal(0, 1e-3 * max_length, (count, 2))
        corners = Delaunay(zyx[:, 1:] - zyx[:, 1:].mean(0) + jitter).simplices
        first, second = corners.ravel(), np.roll(corners, 1, axis=1).ravel()
    length = np.linalg.norm(zyx[first] - zyx[second], axis=1)
    kept = (first != second) & (length < max_length)
    short = max(np.quantile(length[kept], 0.3) if kept.any() else 0, 1e-6 * max_length)
    weights = (short / np.maximum(length[kept], short)).astype(np.float32)
    graph = csr_matrix((weights, (first[kept], second[kept])), (count, count))
    return graph.maximum(graph.T).tocsr()


def confidences(
    tree: KDTree, graph: csr_matrix, neighbours: int, in_prior: np.ndarray
) -> np.ndarray:
    """Each molecule's probability of lying in a cell, by EM on the distances to its neighbours.

    Log distances follow one normal law in cells and another in the background, and linked
    molecules tend to agree. Those that are `in_prior` lie in cells.
    """
    distance = tree.query(tree.data, [min(neighbours + 1, tree.n)])[0][:, 0]
    spacing = np.log(distance + 1e-3 * (distance.mean() or 1))
    gap = np.log(_MIN_CONTRAST) / (3 if tree.data[:, 0].any() else 2)
    probability = np.where(in_prior | (spacing <= np.quantile(spacing, 0.9)), 0.99, 0.01)
    for _ in range(_ITERATIONS):
        inside = np.average(spacing, weights=probability + 1e-9)
        outside = max(np.average(spacing, weights=1 - probability + 1e-9), inside + gap)
        from_inside, from_outside = (spacing - inside) ** 2, (spacing - outside) ** 2
        variance = np.mean(probability * from_inside + (1 - probability) * from_outside)
        log_odds = (from_outside - from_inside) / (2 * variance + 1e-3)
        log_odds += _PRIOR_LOG_ODDS + _COUPLING * (graph @ (2 * probability - 1))
        probability = np.where(in_prior, 1, expit(log_odds))
    return probability


def molecule_types(
    gene: np.ndarray, graph: csr_matrix, confidence: np.ndarray, profiles: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each molecule's likeliest type by mean-field EM, and the refitted (types, genes) profiles.

    A molecule's gene is drawn from its type, and linked molecules tend to share a type.
    """
    first = profiles.astype(np.float32)
    coupling = graph.multiply(confidence.astype(np.float32)[None]).tocsr()
    by_gene = csr_matrix((confidence, (gene, np.arange(len(gene)))), (first.shape[1], len(gene)))
    log_likelihood = np.log(first).T[gene]
    posterior = softmax(log_likelihood + coupling @ log_likelihood, axis=1)
    for _ in range(_ITERATIONS):
        check_cancelled()
        # The first profiles weigh enough to keep each type the same from patch to patch.
        totals = (by_gene @ posterior).T + first * (100 + posterior.sum(0)[:, None])
        profiles = (totals / totals.sum(1, keepdims=True)).astype(np.float32)
        posterior = (posterior + softmax(np.log(profiles).T[gene] + coupling @ posterior, 1)) / 2
    return posterior.argmax(1), profiles
