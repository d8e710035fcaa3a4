"""Nearest neighbours in many dimensions, as in expression. Rows are (rows, dimensions).

Trees are of no use there. Distances come from matrix products, in tiles that fit in the cache.
"""

from __future__ import annotations

import numpy as np
from scipy.sparse import csr_matrix

from napari_stx.model.jit import kernel
from napari_stx.model.work import progress
from napari_stx.numerics.side_by_side import runs, side_by_side

_EXACT_UP_TO = 30_000  # rows; above it, `knn_self` is approximate
_QUERIES = 2048  # to a task
_TILE_QUERIES, _TILE_ROWS = 256, 1024
_BUCKET, _OFFERS = 1000, 8
_LABEL = "Finding similar cells"

Found = tuple[np.ndarray, np.ndarray]
"""Distances (queries, count), from the least, and the rows at those distances."""


def knn(among: np.ndarray, queries: np.ndarray, count: int) -> Found:
    """The nearest rows of `among`, exactly; all of them if there are fewer than `count`."""
    among, queries = np.asarray(among, float), np.asarray(queries, float)
    parts = side_by_side(
        lambda rows: _search(among, queries[rows], count), runs(len(queries), _QUERIES), _LABEL
    )
    return np.vstack([part[0] for part in parts]), np.vstack([part[1] for part in parts])


def knn_self(scores: np.ndarray, count: int, seed: int = 0) -> Found:
    """Each row's nearest rows, itself included.

    Many rows are sorted into buckets by k-means. Each is offered to the buckets nearest it, and
    searches among those that its own was offered.
    """
    if len(scores) <= _EXACT_UP_TO:
        return knn(scores, scores, count)
    progress(_LABEL)
    scores = np.ascontiguousarray(scores, np.float32)
    centres = _k_means(scores, len(scores) // _BUCKET, np.random.default_rng(seed))
    near = _nearest_centres(centres, scores, _OFFERS)
    homes, guests = (_by_bucket(part, len(centres)) for part in (near[:, :1], near[:, 1:]))
    distances = np.empty((len(scores), count), np.float32)
    found = np.empty((len(scores), count), np.int32)

    def search(bucket: int) -> None:
        among = np.r_[homes[bucket], guests[bucket]]  # the likeliest first: fewer are displaced
        among = among if len(among) >= count else np.arange(len(scores))
        rows = homes[bucket]
        distances[rows], local = _search(scores.take(among, 0), scores.take(rows, 0), count)
        found[rows] = among[local]

    side_by_side(search, [bucket for bucket, rows in enumerate(homes) if len(rows)], _LABEL)
    return distances, found


def knn_graph(scores: np.ndarray, neighbours: int, seed: int = 0) -> csr_matrix:
    """A symmetric graph of each row's nearest rows: weight 1 if the choice is mutual, else 0.5."""
    found = knn_self(scores, min(neighbours + 1, len(scores)), seed)[1]
    graph = choices(found, np.full(found.shape, 0.5, np.float32))
    return graph + graph.T


def choices(found: np.ndarray, weights: np.ndarray) -> csr_matrix:
    """The directed graph from each row to the others that it found, with these weights."""
    other = found != np.arange(len(found))[:, None]
    starts = np.r_[0, np.cumsum(other.sum(axis=1))]
    return csr_matrix((weights[other], found[other], starts), (len(found),) * 2)


def _k_means(scores: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Centres from a few of Lloyd's rounds on a sample. Started at rows, they share them evenly."""
    sample = scores[rng.choice(len(scores), min(100 * count, len(scores)), replace=False)]
    centres = sample[:count].copy()
    for _ in range(6):
        home = _nearest_centres(centres, sample, 1).ravel()
        sizes = np.bincount(home, minlength=count)
        sums = np.column_stack([np.bincount(home, column, count) for column in sample.T])
        centres[sizes > 0] = sums[sizes > 0] / sizes[sizes > 0, None]
    return centres


def _nearest_centres(centres: np.ndarray, scores: np.ndarray, count: int) -> np.ndarray:
    pieces = runs(len(scores), 4 * _QUERIES)
    return np.vstack(side_by_side(lambda rows: _search(centres, scores[rows], count)[1], pieces))


def _by_bucket(near: np.ndarray, buckets: int) -> list[np.ndarray]:
    """For each bucket, the rows of `near` that name it."""
    starts = np.arange(len(near) + 1) * near.shape[1]
    named = csr_matrix((np.ones(near.size, bool), near.ravel(), starts), (len(near), buckets))
    named = named.tocsc()
    return np.split(named.indices, named.indptr[1:-1])


def _search(among: np.ndarray, queries: np.ndarray, count: int) -> Found:
    """By brute force, in the rows' own precision."""
    count, centre = min(count, len(among)), queries.mean(axis=0)
    # One more column makes the product q.a - a.a / 2, which is highest for the nearest row.
    left = np.ones((len(queries), among.shape[1] + 1), among.dtype)
    right = np.empty((len(among), among.shape[1] + 1), among.dtype)
    np.subtract(queries, centre, out=left[:, :-1])
    np.subtract(among, centre, out=right[:, :-1])
    right[:, -1] = np.einsum("ij,ij->i", right[:, :-1], right[:, :-1]) / -2
    best = np.full((len(queries), count), -np.inf, among.dtype)
    found = np.zeros((len(queries), count), np.int32)
    space = np.empty(_TILE_QUERIES * _TILE_ROWS, among.dtype)
    for rows in runs(len(queries), _TILE_QUERIES):
        for others in runs(len(among), _TILE_ROWS):
            shape = rows.stop - rows.start, others.stop - others.start
            tile = space[: shape[0] * shape[1]].reshape(shape)
            np.matmul(left[rows], right[others].T, out=tile)
            _keep_highest(tile, others.start, best[rows], found[rows])
    _measure(left, right, found, best)
    return best, found


@kernel
def _keep_highest(tile: np.ndarray, first: int, best: np.ndarray, found: np.ndarray) -> None:
    """Merge `tile` (queries, rows from `first`) into the falling `best` (queries, count)."""
    flags, busy = np.zeros(_TILE_ROWS, np.uint8), np.zeros(_TILE_ROWS, np.uint32)
    words, last, one = flags.view(np.uint64), np.uint64(best.shape[1] - 1), np.uint64(1)
    for query in range(len(tile)):
        kept, rows, start = best[query], found[query], 0
        while start < tile.shape[1]:
            # Few values pass the least that is kept, once that has risen over some short runs.
            values, least = tile[query, start : 3 * (first + start + 8)], kept[last]
            words[(len(values) - 1) // 8] = count = 0
            for at in range(len(values)):  # With no branch, many are compared at once.
                flags[at] = values[at] > least
            for at in range((len(values) + 7) // 8):
                busy[count] = at
                count += words[at] != 0
            for eighth in busy[:count]:
                word = words[eighth]
                while word:
                    flag = word & (~word + one)  # the lowest, whose exponent tells which it is
                    word ^= flag
                    at = 8 * eighth + ((np.float32(flag).view(np.int32) >> 23) - 127) // 8
                    value, place = values[np.uint64(at)], last
                    if value > kept[place]:
                        while place > 0 and kept[place - one] < value:
                            kept[place], rows[place] = kept[place - one], rows[place - one]
                            place -= one
                        kept[place], rows[place] = value, first + start + at
            start += len(values)


@kernel(fastmath=True)
def _measure(left: np.ndarray, right: np.ndarray, found: np.ndarray, distances: np.ndarray) -> None:
    """Fill `distances` (queries, count) from differences, so that equal rows are 0 apart."""
    for query in range(len(found)):
        for rank in range(found.shape[1]):
            one, other, total = left[query], right[found[query, rank]], 0.0
            for axis in range(len(one) - 1):
                total += (one[axis] - other[axis]) ** 2
            distances[query, rank] = np.sqrt(total)
