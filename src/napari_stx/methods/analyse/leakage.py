"""Molecules that are given to an adjacent cell, which make cells that touch agree in every gene.

Leaking adds no correlation to Poisson noise, so a gene's part in it is the share of its variance
that is in excess of that. Leakage ends with the adjacent cells, and a pattern reaches further, so
it is measured on the genes in which cells a little further apart do not agree.
"""

from __future__ import annotations

import numpy as np
from scipy.sparse import csr_matrix

from napari_stx.model.jit import kernel
from napari_stx.numerics.neighbours import kd_tree, knn_edges

_RINGS = np.array([4, 8, 20])  # the last of the closest, adjacent and further cells in a plane
_MOST_CORRELATION = 0.25  # with the closest; about what leaking a third of all molecules gives
_LEAST_GENES, _COMPONENTS = 10, 20
_WINDOWS, _CELLS_PER_WINDOW = 8, 750


def side_by_side(positions: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """Positions at which no cell is near one of another sample."""
    places = positions.copy()
    places[:, 0] += samples * 3 * np.ptp(positions, axis=0).max()
    return places


def windows(places: np.ndarray) -> np.ndarray:
    """Enough cells to measure leakage in, in compact groups."""
    if len(places) <= _WINDOWS * _CELLS_PER_WINDOW:
        return np.arange(len(places))
    found = []
    for centre in np.random.default_rng(0).choice(places, _WINDOWS, replace=False):
        squared = np.einsum("ij,ij->i", offsets := places - centre, offsets)
        found.append(np.argpartition(squared, _CELLS_PER_WINDOW)[:_CELLS_PER_WINDOW])
    return np.unique(found)


def measure_leakage(residuals: np.ndarray, excess: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The correlation that leakage gives a gene with no Poisson noise, by rank of nearness.

    It is empty unless clearly most of the genes without a pattern show some.
    """
    varies, rings = residuals.any(axis=0), _RINGS * (2 if places.shape[1] == 3 else 1)
    if len(places) <= 2 * rings[-1] or varies.sum() < _LEAST_GENES:
        return np.empty(0)
    nearest = kd_tree(places).query(places, rings[-1] + 1)[1].T[1:]
    values = residuals[:, varies] / np.linalg.norm(residuals[:, varies], axis=0)
    projection = _without_patterns(values, nearest, rings)
    values = np.ascontiguousarray(values @ projection, np.float32)
    poisson = (1 - excess[varies]) @ projection**2
    excess = 1 - poisson / np.maximum(np.einsum("ig,ig->g", values, values), 1e-9)
    adjacent, further, plain = _agreement(values, nearest, rings)
    plain &= excess > 0
    if plain.sum() < _LEAST_GENES:
        return np.empty(0)
    # Without their patterns, cells further apart may disagree on average. That is no baseline.
    excess, further = excess[plain], further[plain] - min(further[plain].mean(), 0)
    beyond = adjacent[:, plain] - further
    if excess @ np.sign(beyond[: rings[0]].sum(axis=0)) < 3 * np.linalg.norm(excess):
        return np.empty(0)
    return np.maximum(beyond @ excess / (excess @ excess), 0)


def _without_patterns(values: np.ndarray, nearest: np.ndarray, rings: np.ndarray) -> np.ndarray:
    """The projection (genes, genes) that removes the principal components with a pattern.

    A faint pattern that many genes share shows in a component, and in none of them alone.
    """
    axes = np.linalg.eigh(values.T @ values)[1][:, -min(_COMPONENTS, values.shape[1] // 2) :]
    adjacent, further, plain = _agreement(values @ axes, nearest, rings)
    # Layers one cell thick look like leakage. If a component shows that the tissue has them, by
    # being too strong for that, none that is larger than a patterned one is trusted.
    if (adjacent[: rings[0]].mean(axis=0) - further > _MOST_CORRELATION).any():
        plain &= np.cumsum(~plain) == 0
    return np.eye(len(axes)) - axes[:, ~plain] @ axes[:, ~plain].T


def _agreement(
    values: np.ndarray, nearest: np.ndarray, rings: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each column's correlations by adjacent rank, that further out, and if it lacks a pattern."""
    products = np.array([np.einsum("ig,ig->g", values, values[row]) for row in nearest])
    squares = np.maximum(np.einsum("ig,ig->g", values, values), 1e-9)
    adjacent, further = np.split(products / squares + 1 / len(values), [rings[1]])
    plain = further.mean(axis=0) < 2 * np.sqrt(2 / len(values) / len(further))
    plain &= adjacent[: rings[0]].mean(axis=0) < _MOST_CORRELATION
    return adjacent, further.mean(axis=0), plain


def contact_matrix(places: np.ndarray, samples: np.ndarray, by_rank: np.ndarray) -> csr_matrix:
    """Those correlations between all cells, with a margin."""
    # Genes leak a little more or less than their excess says, which only many cells can show.
    margin = 1 + 0.2 * len(places) / (len(places) + 20_000)
    first, second = knn_edges(places, len(by_rank))
    halves = np.tile(by_rank * margin / 2, len(places)) * (samples[first] == samples[second])
    matrix = csr_matrix((halves, (first, second)), (len(places),) * 2, np.float32)
    return matrix + matrix.T


def without_leakage(residuals: np.ndarray, excess: np.ndarray, contacts: csr_matrix) -> np.ndarray:
    """Residuals (cells, genes) in which leakage correlates no cells, to first order.

    The second order is a slight disagreement, which errs on the safe side.
    """
    found, shares = np.zeros_like(residuals), (excess / 2).astype(residuals.dtype)
    _subtract(contacts.indptr, contacts.indices, contacts.data, shares, residuals, found)
    return found


@kernel
def _subtract(
    indptr: np.ndarray,
    indices: np.ndarray,
    weights: np.ndarray,
    shares: np.ndarray,
    block: np.ndarray,
    found: np.ndarray,
) -> None:
    """Fills `found` with `block` (cells, genes) less `shares` of its product with a CSR matrix."""
    for i in range(len(block)):
        own, lag = block[i], found[i]
        for edge in range(indptr[i], indptr[i + 1]):
            weight, other = weights[edge], block[indices[edge]]
            for g in range(len(lag)):
                lag[g] += weight * other[g]
        for g in range(len(lag)):
            lag[g] = own[g] - shares[g] * lag[g]
