"""BayesSpace: a multivariate t mixture with a Potts prior."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from scipy.sparse import csr_matrix

from napari_stx.methods.analyse import options
from napari_stx.methods.analyse.domains.hmrf import fit_hmrf
from napari_stx.methods.analyse.domains.mcmc import Draws, kept_iterations, traces
from napari_stx.methods.analyse.domains.mixture import group_means, nearness, one_hot
from napari_stx.methods.analyse.domains.observations import observe
from napari_stx.methods.analyse.domains.potts import sweep
from napari_stx.methods.analyse.domains.results import by_size, cells_to_divide, domain_result
from napari_stx.methods.registry import method
from napari_stx.model.parameters import USUAL_LABELS, Advanced, Labels, Seed
from napari_stx.model.results import CellValues
from napari_stx.model.work import track
from napari_stx.numerics.pca import one_thread

if TYPE_CHECKING:
    from anndata import AnnData

_FREEDOM = 4  # of the t distribution, as in the paper
_PRECISION = 0.01  # of the priors


@method
@options.shared_help
def bayesspace(
    cells: AnnData,
    *,
    n_domains: options.DomainCount = None,
    smoothness: Advanced[options.Smoothness] = 3.0,
    iterations: options.Iterations = 2000,
    burn_in: options.BurnIn = None,
    n_features: options.FeatureCount = None,
    averaging: options.Averaging = None,
    neighbours: options.Neighbours = 6,
    align_samples: Advanced[bool] = True,
    labels: Advanced[Labels] = USUAL_LABELS,
    normalise: options.Normalise = None,
    seed: Seed = 0,
) -> CellValues:
    """BayesSpace: a multivariate t mixture with a Potts prior, fitted by Gibbs sampling.

    Parameters
    ----------
    smoothness
        BayesSpace's gamma. A cell whose neighbours all lie in one domain has twice this added to
        that domain's log odds.
    {shared}

    Returns
    -------
    CellValues
        Domains, with the extras of `find_domains` and the chain's ``trace`` and ``trace_shares``.

    References
    ----------
    Zhao et al. (2021), Nature Biotechnology 39:1375.

    Examples
    --------
    >>> import napari_stx as stx
    >>> cells = stx.simulate.tissue().to_anndata()
    >>> stx.bayesspace(cells, n_domains=4, iterations=200).describe()
    '4 domains among 200 cells'
    """
    data = cells_to_divide(cells, n_domains, labels, normalise)
    kept, rng = kept_iterations(iterations, burn_in), np.random.default_rng(seed)
    observed = observe(data, n_domains, n_features, averaging, neighbours, align_samples, rng, 15)
    features, graph, count = observed.features, observed.graph, observed.count
    coupling = 2 * smoothness * len(data) / max(graph.nnz, 1)
    starts = [one_hot(start, count) for start in observed.starts(count, rng)]
    if len(starts) > 1:
        fits = [fit_hmrf(features, graph, start, coupling, "shared") for start in starts]
        starts = [one_hot(max(fits, key=lambda fit: fit[0])[1].argmax(axis=1), count)]
    draws = Draws(data.samples, count, len(kept))
    with one_thread():
        _gibbs(features, graph, starts[0], coupling, kept, draws, rng)
    order = by_size(draws.support.argmax(axis=1), count)
    return domain_result(
        data, draws.support, labels, unsettled=draws.unsettled, extras=traces(draws, kept, order)
    )


def _gibbs(
    features: np.ndarray,
    graph: csr_matrix,
    members: np.ndarray,
    coupling: float,
    kept: range,
    draws: Draws,
    rng: np.random.Generator,
) -> None:
    """Sample into `draws`, from `features` (cells, features) and `members` (cells, domains)."""
    from scipy.stats import wishart

    (count, width), prior = features.shape, _PRECISION * np.eye(features.shape[1])
    weights, means = np.ones(count), group_means(features, members)[1]
    labels = members.argmax(axis=1)
    for iteration in track(range(kept.stop), "Sampling"):
        residuals = features - means[labels]
        scatter = (residuals.T * weights) @ residuals + prior
        precision = np.atleast_2d(wishart.rvs(count + width, np.linalg.inv(scatter), 1, rng))
        weighted = members.T * weights
        covariance = np.linalg.inv(weighted.sum(axis=1)[:, None, None] * precision + prior)
        means = np.einsum("kij,kj->ki", covariance, weighted @ features @ precision)
        noise = rng.normal(size=means.shape)
        means += np.einsum("kij,kj->ki", np.linalg.cholesky(covariance), noise)
        root = np.linalg.cholesky(precision)
        whitened = features @ root
        distances = np.square(whitened).sum(axis=1)[:, None] - 2 * nearness(whitened, means @ root)
        # Labels are drawn with the weights integrated out, and then the weights.
        evidence = -0.5 * (_FREEDOM + width) * np.log1p(distances / _FREEDOM)
        sweep(graph, evidence, members, coupling, rng)
        labels = members.argmax(axis=1)
        own = np.arange(count), labels
        weights = rng.gamma((_FREEDOM + width) / 2, 2 / (_FREEDOM + distances[own]))
        if iteration in kept:
            fit = evidence[own].sum() + count * np.log(root.diagonal()).sum()
            draws.keep(labels, {}, {"log_likelihood": fit})
