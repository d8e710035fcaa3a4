"""UMAP (McInnes, Healy and Melville, 2018): a fuzzy graph of neighbours, and its layout.

The constants are umap-learn's. But in each epoch a point sees the others where the last one left
them, so that threads can share the points and the layout does not depend on how many there are.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from scipy.sparse import csr_matrix

from napari_stx.model.jit import kernel
from napari_stx.model.work import track
from napari_stx.numerics.side_by_side import runs, side_by_side
from napari_stx.numerics.similar import choices

_NEGATIVE_SAMPLES, _LONGEST_STEP, _EXTENT = 5, 4.0, 10.0
_POINTS = 8192  # to a task
_DROPPED_BITS = 16  # of a squared distance, which is then looked up to within 0.4%


def fuzzy_graph(distances: np.ndarray, found: np.ndarray) -> csr_matrix:
    """The fuzzy union of the points' neighbourhoods, from what `knn_self` gives."""
    parts = side_by_side(lambda rows: _memberships(distances[rows]), runs(len(found), _POINTS))
    graph = choices(found, np.vstack(parts))
    back = graph.T.tocsr()
    return graph + back - graph.multiply(back)


def _memberships(distances: np.ndarray) -> np.ndarray:
    """Each point's nearest other has 1, and the rest decay so that all sum to log2 of the count."""
    distances = distances.astype(np.float32)
    nearest = np.where(distances > 0, distances, np.inf).min(axis=1, keepdims=True)
    beyond = np.maximum(distances - nearest, 0)
    scale = np.maximum(distances.mean(axis=1, keepdims=True), np.float32(1e-30))
    target = np.log2(distances.shape[1])
    for step in np.float32(1000) ** np.float32(0.5) ** np.arange(1, 21, dtype=np.float32):
        is_wide = np.exp(-beyond[:, 1:] / scale).sum(axis=1, keepdims=True) > target
        scale = np.where(is_wide, scale / step, scale * step)  # bisects the logarithm
    return np.exp(-beyond / scale)


def layout(
    graph: csr_matrix, start: np.ndarray, min_distance: float, epochs: int, seed: int
) -> np.ndarray:
    """Places (points, 2) by stochastic gradient descent with negative sampling, from `start`."""
    rng = np.random.default_rng(seed)
    places = _EXTENT * (start - start.min(axis=0)) / np.maximum(np.ptp(start, axis=0), 1e-30)
    # Points at one place would feel no force from each other.
    places = np.ascontiguousarray(places + rng.normal(0, 1e-4, places.shape), np.float32)
    moved, forces = np.empty_like(places), _forces(*_curve(min_distance))
    edges = graph.indptr.astype(np.int64), graph.indices.astype(np.uint32)
    rates, pieces = (graph.data / graph.data.max()).astype(np.float32), runs(len(places), _POINTS)

    def descend(epoch: int, state: int, places: np.ndarray, moved: np.ndarray, rows: slice) -> None:
        step, ends = 1 - epoch / epochs, (rows.start, rows.stop)
        _epoch(*edges, rates, *forces, epoch, step, state + rows.start, *ends, places, moved)

    for epoch in track(range(epochs), "Laying cells out"):
        side_by_side(partial(descend, epoch, int(rng.integers(2**62)), places, moved), pieces)
        places, moved = moved, places
    return places


def _curve(min_distance: float) -> tuple[float, float]:
    """The a and b for which 1 / (1 + a d^2b) is most like a decay that starts at this distance."""
    from scipy.optimize import curve_fit

    distance = np.linspace(0, 3, 300)
    wanted = np.exp(-np.maximum(distance - min_distance, 0))
    a, b = curve_fit(lambda d, a, b: 1 / (1 + a * d ** (2 * b)), distance, wanted)[0]
    return a, b


def _forces(a: float, b: float) -> tuple[np.ndarray, np.ndarray]:
    """Attraction and repulsion for each unit of offset, by a squared distance's top bits."""
    bits = (np.arange(2 ** (32 - _DROPPED_BITS)) + 0.5) * 2**_DROPPED_BITS
    squared = np.minimum(bits, 0x7F000000).astype(np.int32).view(np.float32).astype(float)  # finite
    likeness = 1 / (1 + a * squared**b)
    attraction = -2 * a * b * squared ** (b - 1) * likeness
    return attraction.astype(np.float32), (2 * b / (0.001 + squared) * likeness).astype(np.float32)


@kernel(fastmath=True)
def _gradient(dx: float, dy: float, force: np.ndarray) -> tuple[Any, Any]:
    """Of one pair, for the point that lies at this offset from the other."""
    size = force[np.uint32(np.float32(dx * dx + dy * dy).view(np.uint32) >> _DROPPED_BITS)]
    most = np.float32(_LONGEST_STEP)
    return max(-most, min(size * dx, most)), max(-most, min(size * dy, most))


@kernel(fastmath=True)
def _epoch(
    indptr: np.ndarray,
    indices: np.ndarray,
    rates: np.ndarray,
    attraction: np.ndarray,
    repulsion: np.ndarray,
    epoch: int,
    step: float,
    seed: int,
    first: int,
    last: int,
    places: np.ndarray,
    moved: np.ndarray,
) -> None:
    """Fill `moved` (points, 2) from `first` to `last`. An edge acts in `rates` of the epochs."""
    state, count, alpha = np.uint64(seed), np.uint64(len(places)), np.float32(step)
    for point in range(first, last):
        x, y = places[point, 0], places[point, 1]
        fired = 0
        for edge in range(np.uint64(indptr[point]), np.uint64(indptr[point + 1])):
            if int((epoch + 1) * rates[edge]) > int(epoch * rates[edge]):
                other, fired = indices[edge], fired + 1
                for _ in range(2):  # as the edge's head, and as the tail of its reverse
                    gx, gy = _gradient(x - places[other, 0], y - places[other, 1], attraction)
                    x, y = x + alpha * gx, y + alpha * gy
        for _ in range(fired):  # After all pulls, these keep more neighbours than between them.
            push_x = push_y = np.float32(0)
            for _ in range(_NEGATIVE_SAMPLES):
                # Knuth's congruential generator, of which only the high bits are good.
                state = state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
                drawn = (state >> np.uint64(32)) * count >> np.uint64(32)
                if drawn != point:
                    gx, gy = _gradient(x - places[drawn, 0], y - places[drawn, 1], repulsion)
                    push_x, push_y = push_x + gx, push_y + gy
            x, y = x + alpha * push_x, y + alpha * push_y
        moved[point, 0], moved[point, 1] = x, y
