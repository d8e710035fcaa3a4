"""Sums, normalisations, subsamples and weighted means of (cells, genes) matrices."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix


def totals(counts: Any, axis: int = 1) -> np.ndarray:
    """The sums of a sparse or dense matrix, for each cell unless told otherwise."""
    return np.asarray(counts.sum(axis=axis), float).ravel()


def log_normalised(
    counts: csr_matrix, depth: np.ndarray, target: float | None = None
) -> np.ndarray:
    """log(1 + x) after scaling each cell from its depth to the target, by default the median."""
    values: np.ndarray = counts.toarray()
    factors = (target or _typical(depth)) / np.where(depth > 0, depth, 1)
    values *= factors.astype(values.dtype)[:, None]
    return np.log1p(values, out=values)


def jointly_scaled(tissue: csr_matrix, reference: csr_matrix) -> tuple[np.ndarray, np.ndarray]:
    """Both `log_normalised` at one depth, then centred and scaled alike, by the reference.

    Centring each by itself would take a difference in the types' proportions for one between the
    platforms. Dividing by the root of the deviation keeps the noise of rare genes small.
    """
    depths = totals(tissue), totals(reference)
    target = np.sqrt(_typical(depths[0]) * _typical(depths[1]))
    ours, theirs = (
        log_normalised(tissue, depths[0], target),
        log_normalised(reference, depths[1], target),
    )
    mean, scale = theirs.mean(axis=0, dtype=float), np.sqrt(theirs.std(axis=0, dtype=float) + 0.01)
    for values in (ours, theirs):
        values -= mean.astype(values.dtype)
        values /= scale.astype(values.dtype)
    return ours, theirs


def _typical(depth: np.ndarray) -> float:
    return float(np.median(depth[depth > 0])) if depth.any() else 1.0


def subsample(count: int, most: int, seed: int) -> np.ndarray:
    """All of so many rows, or a random `most` of them, in order."""
    return np.sort(np.random.default_rng(seed).permutation(count)[:most])


def averaging_matrix(found: np.ndarray, weights: np.ndarray, columns: int) -> csr_matrix:
    """(rows, columns), for weighted means over the neighbours that were `found` (rows, k)."""
    from scipy.sparse import csr_matrix

    shares = (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
    ends = np.arange(len(found) + 1) * found.shape[1]
    return csr_matrix((shares.ravel(), found.flatten(), ends), (len(found), columns))


def unit_rows(values: np.ndarray) -> np.ndarray:
    """Rows of length one, whose squared distances are twice their cosine distances."""
    lengths = np.linalg.norm(values, axis=1, keepdims=True)
    return (values / np.where(lengths > 0, lengths, 1)).astype(np.float32, copy=False)
