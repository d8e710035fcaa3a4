"""Nearest-neighbour searches in space. Points are (points, dimensions)."""

from __future__ import annotations

from itertools import combinations
from typing import TYPE_CHECKING

import numpy as np

from napari_stx.model.errors import InputError
from napari_stx.model.work import current

if TYPE_CHECKING:
    from scipy.spatial import KDTree

MOST_EDGES = 100_000_000

Edges = tuple[np.ndarray, np.ndarray]
"""The point at which each directed edge starts, and that at which it ends."""


def kd_tree(points: np.ndarray) -> KDTree:
    """A search tree, of the kind that is quickest to build."""
    from scipy.spatial import KDTree

    return KDTree(points, balanced_tree=False, compact_nodes=False)


def spacing(points: np.ndarray, rank: int = 1) -> float:
    """The median distance from a point to its nearest neighbour, or to the one of this rank."""
    distances = _probe(points, rank)
    return float(np.median(distances)) if len(distances) else 1.0


def on_lattice(points: np.ndarray) -> bool:
    """Whether nearly all points are as far from their nearest neighbour, as bins and spots are."""
    distances = _probe(points, 1)
    return len(distances) >= 9 and np.mean(abs(distances / np.median(distances) - 1) < 0.03) > 0.9


def far_outside(points: np.ndarray) -> np.ndarray:
    """Which points are among the outer 1% (3 to 100) along an axis, and beyond a wide gap.

    The gap is over a quarter of the others' extent, and over ten times their spacing.
    """
    found, outer = np.zeros(len(points), bool), int(np.clip(len(points) // 100, 3, 100))
    if len(points) < 20:
        return found
    ordered = np.sort(points, axis=0)
    gap = (ordered[-outer - 1] - ordered[outer]).max() * max(0.25, 10 / np.sqrt(len(points)))
    for sign, ends in ((1, ordered[-outer - 1 :]), (-1, -ordered[outer::-1])):
        first = np.where(np.diff(ends, axis=0) > (gap or np.inf), ends[1:], np.inf).min(axis=0)
        found |= (sign * points >= first).any(axis=1)
    return found


def radius_edges(points: np.ndarray, radius: float) -> Edges:
    """Every ordered pair of points no farther apart than the radius."""
    tree = kd_tree(points)
    probes = points[:: max(1, len(points) // 200)]
    expected = tree.query_ball_point(probes, radius, return_length=True).mean() * len(points)
    if expected > MOST_EDGES:
        raise InputError(
            f"A radius of {radius:g} joins about {expected:,.0f} pairs of cells, and the limit is "
            f"{MOST_EDGES:,}: use a smaller one."
        )
    pairs = tree.query_pairs(radius, output_type="ndarray")
    return pairs.ravel(), pairs[:, ::-1].ravel()


def knn_edges(points: np.ndarray, neighbours: int) -> Edges:
    """From each point to its nearest others."""
    count = min(neighbours, len(points) - 1)
    tree = kd_tree(points)
    order = tree.indices  # nearby queries in turn stay in the processor's cache
    found = tree.query(points[order], count + 1, workers=current().workers)[1]
    # Among points at one place, a point need not be its own first match, nor a match at all.
    other = found != order[:, None]
    other[other.all(axis=1), -1] = False
    return np.repeat(order, count), found[other]


def delaunay_edges(points: np.ndarray) -> Edges:
    """The sides of the Delaunay triangulation, both ways and with repeats."""
    from scipy.spatial import Delaunay

    centred = points - points.mean(axis=0)
    _, spread, axes = np.linalg.svd(centred, full_matrices=False)
    flat = centred @ axes[spread > 1e-9 * spread[0]].T
    if flat.shape[1] < 2:
        order = np.argsort(flat.sum(axis=1), kind="stable")
        pairs = np.column_stack([order[:-1], order[1:]])
    else:
        mesh = Delaunay(centred if flat.shape == centred.shape else flat)
        sides = list(combinations(range(flat.shape[1] + 1), 2))
        # A point on top of another is left out of the mesh, and is joined to that one.
        pairs = np.vstack([mesh.simplices[:, sides].reshape(-1, 2), mesh.coplanar[:, [0, 2]]])
    return pairs.ravel(), pairs[:, ::-1].ravel()


def kd_partition(points: np.ndarray, parts: int) -> np.ndarray:
    """Number each point by its compact patch, of `parts` patches with about as many points each."""
    patch = np.arange(len(points))
    # Groups of as many points and patches are halved at once: their rows, and their first patches.
    pending = {(len(points), parts): [(patch[None].copy(), np.zeros(1, np.intp))]}
    while pending and parts < len(points):
        size, count = max(pending)
        rows, first = map(np.concatenate, zip(*pending.pop((size, count)), strict=True))
        if count == 1:
            patch[rows] = first[:, None]
            continue
        half = count // 2
        cut, held = size * half // count, points.take(rows, 0)
        offsets = held - np.einsum("gij->gj", held)[:, None] / size
        widest = np.sqrt(np.einsum("gij->gj", np.square(offsets, out=offsets)) / size).argmax(1)
        rows = np.take_along_axis(rows, np.argpartition(held[range(len(held)), :, widest], cut), 1)
        pending.setdefault((cut, half), []).append((rows[:, :cut], first))
        pending.setdefault((size - cut, count - half), []).append((rows[:, cut:], first + half))
    return patch


def _probe(points: np.ndarray, rank: int) -> np.ndarray:
    """The distance to the neighbour of this rank, for up to about 2,000 points."""
    if len(points) < 2:
        return np.empty(0)
    probes = points[:: max(1, len(points) // 2000)]
    distances = kd_tree(points).query(probes, [min(rank + 1, len(points))])[0].ravel()
    return distances[distances > 0]
