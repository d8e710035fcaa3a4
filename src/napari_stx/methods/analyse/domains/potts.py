"""Labels under a Potts prior. Cells are updated in turn, so each sees its neighbours' latest."""

from __future__ import annotations

import numpy as np
from scipy.sparse import csr_matrix
from scipy.special import log_softmax, logsumexp

from napari_stx.model.jit import kernel

_MOST_SMOOTHNESS = 5.0  # with clean borders the estimate has no limit


def sweep(
    weights: csr_matrix,
    evidence: np.ndarray,
    members: np.ndarray,
    smoothness: float,
    rng: np.random.Generator | None = None,
) -> None:
    """Update `members` in place: by the mean field, or with `rng` by drawing each label.

    The log odds of a label are its `evidence` plus `smoothness` times the weight of the
    neighbours that have it. `evidence` and `members` are (cells, labels).
    """
    draws = np.empty(0) if rng is None else rng.random(len(members))
    evidence = np.ascontiguousarray(evidence, float)
    _sweep(weights.indptr, weights.indices, weights.data, evidence, members, smoothness, draws)


def pseudo_likelihoods(
    weights: csr_matrix, evidence: np.ndarray, members: np.ndarray, smoothness: float
) -> np.ndarray:
    """The log likelihood of each cell's features, given its neighbours' labels."""
    prior = log_softmax(smoothness * (weights @ members), axis=1)
    return np.asarray(logsumexp(evidence + prior, axis=1))


def estimate_smoothness(weights: csr_matrix, members: np.ndarray) -> float:
    """The smoothness under which neighbours best predict labels: Besag's pseudo-likelihood."""
    from scipy.optimize import minimize_scalar

    some = slice(None, None, 1 + len(members) // 50_000)
    around = weights[some] @ members
    agreeing = (around * members[some]).sum()
    top = around.max(axis=1, keepdims=True)
    around, lead = around - top, top.sum() - agreeing
    found = minimize_scalar(
        lambda smoothness: np.log(np.exp(smoothness * around).sum(1)).sum() + smoothness * lead,
        bounds=(0, _MOST_SMOOTHNESS),
        options={"xatol": 1e-3},
    )
    return float(found.x)


@kernel
def _sweep(
    starts: np.ndarray,
    others: np.ndarray,
    weights: np.ndarray,
    evidence: np.ndarray,
    members: np.ndarray,
    smoothness: float,
    draws: np.ndarray,
) -> None:
    count = members.shape[1]
    odds = np.empty(count)
    for i in range(len(members)):
        for k in range(count):
            odds[k] = evidence[i, k]
        for edge in range(starts[i], starts[i + 1]):
            coupling, other = smoothness * weights[edge], members[others[edge]]
            for k in range(count):
                odds[k] += coupling * other[k]
        chosen = pick(odds, draws[i] if len(draws) else 0.0)
        for k in range(count):
            members[i, k] = (k == chosen) * 1.0 if len(draws) else odds[k]


@kernel
def pick(odds: np.ndarray, draw: float) -> int:
    """Turn log odds into probabilities in place, and give the one that a uniform draw hits."""
    top, total = odds[0], 0.0
    for value in odds:
        top = value if value > top else top
    for k in range(len(odds)):
        odds[k] = np.exp(odds[k] - top)
        total += odds[k]
    chosen = 0
    for k in range(len(odds)):
        odds[k] /= total
        draw -= odds[k]
        chosen += draw > 0 and k + 1 < len(odds)
    return chosen
