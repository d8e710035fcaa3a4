"""A hidden Markov random field: a Gaussian mixture with a Potts prior."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

import numpy as np
from scipy.sparse import csr_matrix
from scipy.special import log_softmax, logsumexp

from napari_stx.methods.analyse import options
from napari_stx.methods.analyse.domains.mixture import group_means, one_hot
from napari_stx.methods.analyse.domains.observations import observe
from napari_stx.methods.analyse.domains.potts import estimate_smoothness, sweep
from napari_stx.methods.analyse.domains.results import cells_to_divide, domain_result
from napari_stx.methods.registry import method
from napari_stx.model.parameters import USUAL_LABELS, Advanced, Labels, Seed
from napari_stx.model.results import CellValues
from napari_stx.model.work import record, track

if TYPE_CHECKING:
    from anndata import AnnData

_MOST_STEPS = 60


@method
@options.shared_help
def hmrf(
    cells: AnnData,
    *,
    n_domains: options.DomainCount = None,
    smoothness: Advanced[options.Smoothness | None] = None,
    covariance: Advanced[Literal["shared", "own"]] = "shared",
    n_features: options.FeatureCount = None,
    averaging: options.Averaging = None,
    neighbours: options.Neighbours = 6,
    align_samples: Advanced[bool] = True,
    labels: Advanced[Labels] = USUAL_LABELS,
    normalise: options.Normalise = None,
    seed: Seed = 0,
) -> CellValues:
    """HMRF: a Gaussian mixture with a Potts prior, fitted by mean-field EM.

    Parameters
    ----------
    smoothness
        What each neighbour in a domain adds to that domain's log odds. By default it is estimated.
    covariance
        Whether the domains share one covariance, or each has its own.
    {shared}

    Returns
    -------
    CellValues
        Domains, with the extras of `find_domains`.

    References
    ----------
    Zhu et al. (2018), Nature Biotechnology 36:1183.
    Yang et al. (2022), Briefings in Bioinformatics 23:bbab466.

    Examples
    --------
    >>> import napari_stx as stx
    >>> cells = stx.simulate.tissue().to_anndata()
    >>> stx.hmrf(cells, n_domains=4).describe()
    '4 domains among 200 cells'
    """
    data = cells_to_divide(cells, n_domains, labels, normalise)
    rng = np.random.default_rng(seed)
    observed = observe(data, n_domains, n_features, averaging, neighbours, align_samples, rng)
    fits = [
        fit_hmrf(
            observed.features,
            observed.graph,
            one_hot(start, observed.count),
            smoothness,
            covariance,
        )
        for start in observed.starts(observed.count, rng)
    ]
    _, members, smoothness = max(fits, key=lambda fit: fit[0])
    record(smoothness=round(smoothness, 3))
    return domain_result(data, members, labels)


def fit_hmrf(
    features: np.ndarray, graph: csr_matrix, members: np.ndarray, fixed: float | None, kind: str
) -> tuple[float, np.ndarray, float]:
    """Mean-field EM: the log pseudo-likelihood, the memberships and the smoothness."""
    for _ in track(range(_MOST_STEPS), "Fitting the field"):
        before, evidence = members.copy(), _log_densities(features, members, kind == "shared")
        smoothness = estimate_smoothness(graph, members) if fixed is None else fixed
        sweep(graph, evidence, members, smoothness)
        if abs(members - before).sum() < 2e-4 * len(members):
            break
    prior = log_softmax(smoothness * (graph @ members), axis=1)
    return logsumexp(evidence + prior, axis=1).sum(), members, smoothness


def _log_densities(features: np.ndarray, members: np.ndarray, shared: bool) -> np.ndarray:
    sizes, means = group_means(features, members)
    width = features.shape[1]
    pooled = (features.T @ features - (means.T * sizes) @ means) / len(features)
    pooled += 1e-4 * np.eye(width)
    densities = np.empty(members.shape)
    for k, mean in enumerate(means):
        residuals, covariance = features - mean, pooled
        if not shared:
            # A few cells' worth of the pooled covariance keeps a small domain from collapsing.
            own = (residuals.T * members[:, k]) @ residuals
            covariance = (own + (width + 2) * pooled) / (sizes[k] + width + 2)
        root = np.linalg.cholesky(np.linalg.inv(covariance))
        densities[:, k] = np.log(root.diagonal()).sum() - 0.5 * np.square(residuals @ root).sum(1)
    return densities
