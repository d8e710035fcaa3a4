"""Cell types as a mixture of multinomials, with as many types as the counts support.

`counts` are (cells, genes), a `posterior` is (cells, types) and the `prior` is (genes,).
"""

from __future__ import annotations

import numpy as np
from scipy.special import gammaln, softmax

from napari_stx.numerics.pca import principal_axes

_MOST_TYPES = 32
_PSEUDO_COUNTS = 1.0  # per gene that is in use, spread as the genes are over all cells


def gene_prior(counts: np.ndarray) -> np.ndarray:
    """The Dirichlet prior of a type's profile."""
    share = counts.sum(0, dtype=float) + 0.5
    share /= share.sum()
    in_use = np.exp(-share @ np.log(share))
    return share * in_use * _PSEUDO_COUNTS


def find_types(counts: np.ndarray, at_least: int = 1) -> np.ndarray:
    """The posterior of each type, by EM. Too many are tried, and then merged."""
    prior = gene_prior(counts)
    labels = _bisect(counts, min(max(_MOST_TYPES, 2 * at_least), len(counts)))
    posterior = np.eye(labels.max() + 1, dtype=counts.dtype)[labels]
    for _ in range(2):
        for _ in range(4):
            posterior = update_types(counts, posterior, prior)
        posterior = _merge(counts, posterior.argmax(1), prior, at_least)
    return posterior


def update_types(counts: np.ndarray, posterior: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """One step of expectation-maximisation, with each cell left out of its own type."""
    totals = (posterior.T @ counts + prior).astype(counts.dtype)
    sizes, size, rows = totals.sum(1), counts.sum(1), np.arange(len(counts))
    scores = counts @ np.log(totals / sizes[:, None]).T + np.log(posterior.sum(0) + 0.5)
    likeliest = posterior.argmax(1)
    weight = posterior[rows, likeliest]
    others = np.maximum(totals[likeliest] - weight[:, None] * counts, prior.astype(counts.dtype))
    scores[rows, likeliest] = (
        np.einsum("cg,cg->c", counts, np.log(others))
        - size * np.log(others.sum(1))
        + np.log(posterior.sum(0)[likeliest] - weight + 0.5)
    )
    posterior = softmax(scores, axis=1)
    # Subnormal numbers would slow every later product.
    return np.where(posterior > 1e-6, posterior, 0)


def expected_profiles(
    counts: np.ndarray, posterior: np.ndarray, prior: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's share of each gene, as the other cells of its type predict it.

    The second array has the shares if one molecule of that gene had no say in the cell's type.
    """
    totals = (posterior.T @ counts + prior).astype(counts.dtype)
    others = np.maximum(totals.sum(1) - posterior * counts.sum(1, keepdims=True), prior.sum())
    weights = (posterior / others).astype(counts.dtype)
    own = (weights * posterior).sum(1, keepdims=True)
    shares = np.maximum(weights @ totals - own * counts, 1e-9)
    # Taking a factor out of a posterior turns its arithmetic mean into the harmonic one.
    profiles = totals / totals.sum(1, keepdims=True)
    return shares, shares / ((posterior @ profiles) * (posterior @ (1 / profiles)))


def _bisect(counts: np.ndarray, groups: int) -> np.ndarray:
    """Principal direction divisive partitioning: split the most varied group, again and again."""
    top_genes = np.argsort(-counts.sum(0), kind="stable")[:500]
    scores = np.sqrt(counts[:, top_genes] / (counts.sum(1, keepdims=True) + 1))
    scores -= scores.mean(0)
    scores = scores @ principal_axes(scores, _MOST_TYPES)[:, ::-1]
    labels, spread = np.zeros(len(counts), int), np.zeros(groups)
    for new in range(1, groups):
        old = spread.argmax()
        members = np.flatnonzero(labels == old)
        centred = scores[members] - scores[members].mean(0)
        labels[members[centred @ principal_axes(centred, 1)[:, 0] > 0]] = new
        for label in (old, new):
            part = scores[labels == label]
            spread[label] = part.var(0).sum() * len(part) if len(part) > 1 else 0
        if not spread.any():
            break
    return labels


def _merge(counts: np.ndarray, labels: np.ndarray, prior: np.ndarray, at_least: int) -> np.ndarray:
    """Join the pair of types that most raises the marginal likelihood, while any does."""

    def log_marginal(totals: np.ndarray, cells: np.ndarray) -> np.ndarray:
        genes = (gammaln(totals + prior) - empty).sum(-1)
        return genes - gammaln(totals.sum(-1) + prior.sum()) + gammaln(prior.sum()) + gammaln(cells)

    def gains(i: int, among: np.ndarray) -> None:
        joined = log_marginal(totals[among] + totals[i], cells[among] + cells[i])
        gain[i, among] = gain[among, i] = joined - separate[among] - separate[i]

    empty = gammaln(prior)
    _, labels, cells = np.unique(labels, return_inverse=True, return_counts=True)
    totals = (np.eye(len(cells), dtype=counts.dtype)[labels].T @ counts).astype(float)
    separate, active = log_marginal(totals, cells), np.ones(len(cells), bool)
    gain = np.full((len(cells),) * 2, -np.inf)
    for i in range(1, len(cells)):
        gains(i, np.arange(i))
    while gain.max() > 0 and active.sum() > at_least:
        i, j = divmod(int(gain.argmax()), len(cells))
        totals[i] += totals[j]
        cells[i] += cells[j]
        labels[labels == j], active[j], separate[i] = i, False, log_marginal(totals[i], cells[i])
        gains(i, np.flatnonzero(active & (np.arange(len(active)) != i)))
        gain[j] = gain[:, j] = -np.inf
    return (labels[:, None] == np.flatnonzero(active)).astype(counts.dtype)
