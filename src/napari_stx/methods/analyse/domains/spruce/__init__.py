"""SPRUCE: a skew-normal mixture with conditional autoregressive (CAR) effects."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from napari_stx.methods.analyse import options
from napari_stx.methods.analyse.domains.mcmc import Draws, kept_iterations, traces
from napari_stx.methods.analyse.domains.observations import Observations, observe
from napari_stx.methods.analyse.domains.results import by_size, cells_to_divide, domain_result
from napari_stx.methods.analyse.domains.spruce.components import ModelParts
from napari_stx.methods.analyse.domains.spruce.model import Design, SpruceModel, no_covariates
from napari_stx.methods.analyse.tables import PLAIN_CURVES
from napari_stx.methods.registry import method
from napari_stx.model.parameters import USUAL_LABELS, Advanced, Labels, Seed
from napari_stx.model.results import CellValues, Curves, Result, Roles, Table
from napari_stx.model.work import not_measured, record
from napari_stx.numerics.pca import one_thread

if TYPE_CHECKING:
    from anndata import AnnData

_MAX_RHAT = 1.5  # beyond it, the means of the two halves are 1.5 deviations apart


@method
@options.shared_help
def spruce(
    cells: AnnData,
    *,
    n_domains: options.DomainCount = None,
    family: options.Family = None,
    spatial: options.Spatial = None,
    covariance: options.Covariance = None,
    iterations: options.Iterations = 2000,
    burn_in: options.BurnIn = None,
    n_features: options.FeatureCount = None,
    averaging: options.Averaging = None,
    neighbours: options.Neighbours = 4,
    align_samples: Advanced[bool] = True,
    labels: Advanced[Labels] = USUAL_LABELS,
    normalise: options.Normalise = None,
    seed: Seed = 0,
) -> CellValues:
    """SPRUCE: a skew-normal mixture with CAR effects, fitted by Gibbs sampling.

    Parameters
    ----------
    {shared}

    Returns
    -------
    CellValues
        Domains, with the extras of `bayesspace` and the intervals of all ``parameters``.

    References
    ----------
    Allen et al. (2023), Biometrics 79:1775.

    Examples
    --------
    >>> import napari_stx as stx
    >>> cells = stx.simulate.tissue().to_anndata()
    >>> stx.spruce(cells, n_domains=4, iterations=200).describe()
    '4 domains among 200 cells'
    """
    data = cells_to_divide(cells, n_domains, labels, normalise)
    kept, rng = kept_iterations(iterations, burn_in), np.random.default_rng(seed)
    observed = observe(data, n_domains, n_features, averaging, neighbours, align_samples, rng)
    model = specify(observed, no_covariates(data), family, spatial, covariance)
    draws, _, extras = sample_posterior(model, n_domains, kept, rng)
    return domain_result(data, draws.support, labels, unsettled=draws.unsettled, extras=extras)


def specify(
    observed: Observations,
    design: Design,
    family: str | None,
    spatial: str | None,
    covariance: str | None,
) -> SpruceModel:
    """The model with these parts, or with the defaults that suit the features."""
    # Averages are smooth by construction: effects on them would take up the domains themselves,
    # and with skews or covariances of their own, domains would grow along the blurred borders.
    family = family or ("normal" if observed.averaged else "skew-normal")
    spatial = spatial or ("weights" if observed.averaged else "both")
    covariance = covariance or ("shared" if observed.averaged else "own")
    record(family=family, spatial=spatial, covariance=covariance)
    effects, shared = spatial in ("both", "expression"), covariance == "shared"
    parts = ModelParts(family != "normal", family == "skew-t", effects, shared)
    return SpruceModel(observed, parts, spatial in ("both", "weights"), design)


def sample_posterior(
    model: SpruceModel, count: int | None, kept: range, rng: np.random.Generator
) -> tuple[Draws, np.ndarray, dict[str, Result]]:
    """The draws, their domains from the largest, and the results that describe the chain."""
    extras: dict[str, Result] = {}
    with one_thread():
        if count is None and not model.observed.averaged:
            count, tried = model.choose(rng)
            table = pd.DataFrame({"curve": "WAIC", "x": tried.keys(), "y": tried.values()})
            label = "WAIC (lower is better)"
            extras["waic"] = Curves(table, label=label, x_label="Domains", roles=PLAIN_CURVES)
        count = count or model.observed.count
        fit = model.fit(count, kept, rng, "Sampling")
    record(waic=round(fit.waic.sum(), 1))
    order = by_size(fit.draws.support.argmax(axis=1), count)
    estimates = model.estimates(fit.draws, order)
    if (drifting := estimates["rhat"] > _MAX_RHAT).any() and not model.observed.averaged:
        estimates.loc[drifting, ["estimate", "low", "high"]] = np.nan
        not_measured(
            "convergence",
            f"{drifting.sum():,} of {len(estimates):,} parameters had not settled, and have no "
            "estimate: raise --iterations if you need them.",
        )
    roles = Roles(groups=("domain",), value="estimate", interval=("low", "high"), facet="parameter")
    extras["parameters"] = Table(estimates, label="Posterior means and 95% intervals", roles=roles)
    return fit.draws, order, extras | traces(fit.draws, kept, order)
