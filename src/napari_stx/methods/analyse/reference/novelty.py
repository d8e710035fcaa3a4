"""Finding cells of types that the reference lacks.

One cell has too few molecules to show that, so each is judged with the cells most like it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import scipy

from napari_stx.methods.analyse.reference.matrices import averaging_matrix, subsample, totals
from napari_stx.methods.analyse.reference.nb_mixture import TypeModel
from napari_stx.numerics.neighbours import knn
from napari_stx.numerics.pca import varying_axes

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix

_SIMILAR_CELLS = 15
_JUDGED_ENTRIES = 4_000_000
_LEAST_DEVIANCE = 1.2  # a typical cell of a type lies at 1 or less from the type's mean


def novelty(counts: csr_matrix, model: TypeModel, likelihood: np.ndarray, seed: int) -> np.ndarray:
    """The probability that each cell is of an unknown type.

    A type unlike any other is likelier under the model's unknown class. A relative of a known type
    is not, but its cells depart from that type together, and further than one cell does by chance.
    """
    odds = _log_odds(model, likelihood)
    count = min(_SIMILAR_CELLS, len(odds) // 10)
    if count < 3:
        return scipy.special.expit(odds - 4)
    judged = subsample(len(odds), min(20_000, _JUDGED_ENTRIES // counts.shape[1]), seed)
    similar = _similar(counts, judged, count)
    odds = _pooled(odds, odds[judged][similar])

    deviances = _deviance(counts[judged], model, likelihood[judged], similar[judged])
    # Cells that were chosen for being alike depart together by chance too, most in small panels.
    drawn = _simulate(model, totals(counts[judged]), seed)
    alike = _similar(drawn, np.arange(drawn.shape[0]), count)
    fit = model.log_likelihood(drawn)
    null = np.median(_deviance(drawn, model, fit, alike)[alike], axis=1)
    usual = _log_odds(model, fit)
    # With few genes, cells of known types favour the unknown class by chance.
    odds -= 1 + 2 * max(np.quantile(_pooled(usual, usual[alike]), 0.999), 0)
    limit = max(_LEAST_DEVIANCE, 2 * np.median(deviances), 1.5 * np.quantile(null, 0.99))
    beyond = np.median(deviances[similar], axis=1) / limit - 1
    return scipy.special.expit(np.maximum(2 * odds, 20 * beyond))


def _log_odds(model: TypeModel, likelihood: np.ndarray) -> np.ndarray:
    return likelihood[:, -1] - scipy.special.logsumexp(likelihood[:, :-1], axis=1, b=model.shares)


def _pooled(own: np.ndarray, of_similar: np.ndarray) -> np.ndarray:
    return (own + 3 * np.median(of_similar, axis=1)) / 4


def _similar(counts: csr_matrix, among: np.ndarray, count: int) -> np.ndarray:
    """For each cell, the most similar of `among`, as places in it."""
    roots = counts.multiply(1 / totals(counts)[:, None]).tocsr().sqrt()
    scores = (roots @ varying_axes(roots[among].toarray(), 20)).astype(np.float32)
    return knn(scores[among], scores, count)[1]


def _deviance(
    counts: csr_matrix, model: TypeModel, likelihood: np.ndarray, similar: np.ndarray
) -> np.ndarray:
    """The deviance per gene of each group's summed counts, at the dispersion of a single cell."""
    means, dispersion = (part[:-1] for part in model.parameters())
    posterior = scipy.special.softmax(likelihood[:, :-1] + np.log(model.shares), axis=1)
    group = averaging_matrix(similar, np.ones(similar.shape), len(similar)) * similar.shape[1]
    depth, observed = totals(counts)[:, None], (group @ counts).toarray()
    expected = (group @ (posterior * depth)) @ means
    squares = group @ (posterior * depth**2)
    shape = (squares @ means**2) / (squares @ (means**2 * dispersion))
    deviance = scipy.special.xlogy(observed, observed / expected)
    deviance -= (observed + shape) * np.log((observed + shape) / (expected + shape))
    return 2 * deviance.mean(axis=1)


def _simulate(model: TypeModel, depth: np.ndarray, seed: int) -> csr_matrix:
    """Cells of known types only."""
    from scipy.sparse import csr_matrix

    rng = np.random.default_rng(seed)
    types = rng.choice(len(model.shares), len(depth), p=model.shares)
    means, dispersion = (part[types] for part in model.parameters())
    rates = means * rng.gamma(1 / dispersion, dispersion) + 1e-12
    shares = rates / rates.sum(axis=1, keepdims=True)
    return csr_matrix(rng.multinomial(np.ceil(depth).astype(np.int64), shares), dtype=np.float32)
