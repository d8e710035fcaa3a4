"""The Leiden algorithm for modularity (Traag, Waltman and van Eck, 2019).

In the kernels a graph is the arrays of a symmetric CSR matrix of positive weights, with no loops.
A node's `strength` is the weight of its edges, those within it included. Joining two groups gains
the weight between them, less `penalty` times the product of their strengths.
"""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy.sparse import csr_matrix

from napari_stx.model.jit import kernel
from napari_stx.model.work import check_cancelled, track
from napari_stx.numerics.graphs import numbered_by_size
from napari_stx.numerics.side_by_side import runs

_ITERATIONS = 2
_RUN = 1024  # nodes
_RANDOMNESS = 0.01  # the paper's theta

Graph = tuple[np.ndarray, np.ndarray, np.ndarray]


def leiden_clusters(graph: csr_matrix, resolution: float = 1.0, seed: int = 0) -> pd.Categorical:
    """Clusters of a symmetric graph with no loops, named "1", "2" and so on from the largest."""
    parts = (graph.indptr, np.int64), (graph.indices, np.uint32), (graph.data, np.float32)
    indptr, indices, weights = (np.asarray(part, dtype) for part, dtype in parts)
    strength = np.asarray(graph @ np.ones(graph.shape[0], graph.dtype), float)
    penalty, rng = resolution / (strength.sum() or 1), np.random.default_rng(seed)
    cluster = np.arange(len(strength), dtype=np.uint32)
    for _ in track(range(_ITERATIONS), "Clustering"):
        cluster = _iterate((indptr, indices, weights), strength, cluster, penalty, rng)
    return numbered_by_size(cluster)


def _iterate(
    graph: Graph,
    strength: np.ndarray,
    cluster: np.ndarray,
    penalty: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """Move nodes, refine the clusters and make their parts nodes, until each cluster is a node."""
    node: np.ndarray = np.arange(len(cluster))
    while True:
        check_cancelled()
        count = len(cluster)
        totals, sizes = np.bincount(cluster, strength, count), np.bincount(cluster, minlength=count)
        _move(*graph, strength, penalty, _shuffled(count, rng), cluster, totals, sizes)
        cluster = _renumbered(cluster)
        if cluster.max(initial=0) + 1 >= count:
            return cluster[node]
        part, totals = np.arange(count, dtype=np.uint32), np.bincount(cluster, strength)
        order, chances = _shuffled(count, rng), rng.random(count)
        _refine(*graph, strength, penalty, order, chances, cluster, totals, part, strength.copy())
        part = _renumbered(part)
        part = part if part.max() + 1 < count else cluster
        members = np.argsort(part, kind="stable")
        indptr = np.zeros(part.max() + 2, np.int64)
        indices, weights = np.empty_like(graph[1]), np.empty_like(graph[2])
        _aggregate(*graph, part, members, indptr, indices, weights)
        graph = indptr, indices[: indptr[-1]], weights[: indptr[-1]]
        strength, node, whole = np.bincount(part, strength), part[node], cluster
        cluster = np.empty(len(strength), np.uint32)
        cluster[part] = whole


def _shuffled(count: int, rng: np.random.Generator) -> np.ndarray:
    """A random order that stays within a run of nodes at a time, whose edges fit in the cache."""
    pieces = runs(count, _RUN)
    orders = (rng.permutation(np.r_[pieces[at]]) for at in rng.permutation(len(pieces)))
    return np.concatenate([np.empty(0, int), *orders]).astype(np.uint32)


def _renumbered(labels: np.ndarray) -> np.ndarray:
    return (np.cumsum(np.bincount(labels) > 0) - 1).astype(np.uint32)[labels]


@kernel
def _tally(
    indptr: np.ndarray,
    indices: np.ndarray,
    weights: np.ndarray,
    node: int,
    label: np.ndarray,
    links: np.ndarray,
    met: np.ndarray,
    count: int,
) -> int:
    """Add the node's edges to `links` by the `label` at their ends, and list new ones in `met`."""
    for edge in range(np.uint64(indptr[node]), np.uint64(indptr[node + 1])):
        other = label[indices[edge]]
        met[count] = other
        count += links[other] == 0
        links[other] += weights[edge]
    return count


@kernel
def _move(
    indptr: np.ndarray,
    indices: np.ndarray,
    weights: np.ndarray,
    strength: np.ndarray,
    penalty: float,
    queue: np.ndarray,
    cluster: np.ndarray,
    totals: np.ndarray,
    sizes: np.ndarray,
) -> None:
    """Move each node in the `queue` to its best cluster, and queue the neighbours that it leaves.

    `totals` and `sizes` are the strength and the nodes of as many clusters as there are nodes.
    """
    count = len(queue)
    links, met = np.zeros(count, np.float32), np.zeros(count + 1, np.uint32)
    empty, empties, settled = np.zeros(count, np.uint32), 0, np.zeros(count, np.uint8)
    for one in range(count):
        empty[empties] = one
        empties += sizes[one] == 0
    head, waiting = 0, count
    while waiting:
        node, head, waiting = queue[head], (head + 1) % count, waiting - 1
        own, cost = cluster[node], penalty * strength[node]
        totals[own] -= strength[node]
        sizes[own] -= 1
        found = _tally(indptr, indices, weights, np.int64(node), cluster, links, met, np.int64(0))
        best, most = own, links[own] - cost * totals[own] + 1e-9 * strength[node]
        if most < 0 and sizes[own]:
            best, most = empty[empties - 1], 0.0
        for at in range(found):
            other = met[at]
            if links[other] > most and links[other] - cost * totals[other] > most:
                best, most = other, links[other] - cost * totals[other]
            links[other] = 0
        if best != own:
            empties -= sizes[best] == 0
            empty[empties] = own
            empties += sizes[own] == 0
            for edge in range(np.uint64(indptr[node]), np.uint64(indptr[node + 1])):
                other = indices[edge]
                if settled[other] and cluster[other] != best:
                    queue[(head + waiting) % count], settled[other] = other, 0
                    waiting += 1
        cluster[node], settled[node] = best, 1
        totals[best] += strength[node]
        sizes[best] += 1


@kernel
def _refine(
    indptr: np.ndarray,
    indices: np.ndarray,
    weights: np.ndarray,
    strength: np.ndarray,
    penalty: float,
    order: np.ndarray,
    chances: np.ndarray,
    cluster: np.ndarray,
    totals: np.ndarray,
    part: np.ndarray,
    held: np.ndarray,
) -> None:
    """Join single nodes into well-connected parts of their clusters, at random but never at a loss.

    Each node starts as its own `part`, and `held` is the parts' strength.
    """
    count = len(order)
    links, met = np.zeros(count, np.float32), np.zeros(count + 1, np.uint32)
    outward, gains, grown = np.zeros(count), np.zeros(count), np.zeros(count, np.uint8)
    for node in range(count):
        for edge in range(np.uint64(indptr[node]), np.uint64(indptr[node + 1])):
            outward[node] += weights[edge] * (cluster[indices[edge]] == cluster[node])
    for node in order:
        total = totals[cluster[node]]
        if grown[node] or outward[node] < penalty * held[node] * (total - held[node]):
            continue
        found = _tally(indptr, indices, weights, np.int64(node), part, links, met, np.int64(0))
        most = 0.0
        for at in range(found):
            other, gains[at] = met[at], -np.inf  # A part has the number of its first node.
            connected = outward[other] >= penalty * held[other] * (total - held[other])
            gain = links[other] - penalty * held[node] * held[other]
            if cluster[other] == cluster[node] and connected and gain >= 0:
                gains[at], most = gain, max(most, gain)
        odds = np.exp(-most / _RANDOMNESS)  # of staying alone
        for at in range(found):
            exponent = (gains[at] - most) / _RANDOMNESS
            gains[at] = np.exp(exponent) if exponent > -20 else 0.0
            odds += gains[at]
        odds *= chances[node]
        for at in range(found):
            other = met[at]
            if 0 <= odds < gains[at]:
                part[node], grown[other] = other, 1
                held[other] += held[node]
                outward[other] += outward[node] - 2 * links[other]
            odds -= gains[at]
            links[other] = 0


@kernel
def _aggregate(
    indptr: np.ndarray,
    indices: np.ndarray,
    weights: np.ndarray,
    part: np.ndarray,
    members: np.ndarray,
    new_indptr: np.ndarray,
    new_indices: np.ndarray,
    new_weights: np.ndarray,
) -> None:
    """Fill the graph whose nodes are the parts. `members` is the nodes, sorted by part."""
    links, met = np.zeros(len(part), np.float32), np.zeros(len(part) + 1, np.uint32)
    found, edge = np.int64(0), 0
    for at in range(len(members)):
        own = part[members[at]]
        found = _tally(indptr, indices, weights, members[at], part, links, met, found)
        if at + 1 == len(members) or part[members[at + 1]] != own:
            for other in met[:found]:
                if other != own:
                    new_indices[edge], new_weights[edge] = other, links[other]
                    edge += 1
                links[other] = 0
            new_indptr[own + 1], found = edge, np.int64(0)
