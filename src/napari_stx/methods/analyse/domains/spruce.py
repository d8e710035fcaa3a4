"""SPRUCE, and MAPLE, which is the same model across samples."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

import numpy as np
import pandas as pd

from napari_stx.methods.analyse.domains.abundance import differential_abundance, sample_shares
from napari_stx.methods.analyse.domains.chain import Model
from napari_stx.methods.analyse.domains.components import Form
from napari_stx.methods.analyse.domains.design import Design, no_covariates, read_design
from napari_stx.methods.analyse.domains.draws import (
    BurnIn,
    Draws,
    Iterations,
    kept_iterations,
    traces,
)
from napari_stx.methods.analyse.domains.observed import Averaging, FeatureCount, Observed, observe
from napari_stx.methods.analyse.domains.outcome import (
    DomainCount,
    by_size,
    cells_to_divide,
    domain_result,
)
from napari_stx.methods.analyse.expression import one_thread
from napari_stx.methods.analyse.neighbours.labelled import USUAL
from napari_stx.methods.analyse.options import Neighbours, Normalise, shared_help
from napari_stx.methods.analyse.significance import PLAIN_CURVES
from napari_stx.methods.registry import method
from napari_stx.model.parameters import Advanced, Labels, Seed
from napari_stx.model.results import CellValues, Curves, Result, Roles, Table
from napari_stx.model.work import record, warn

if TYPE_CHECKING:
    from anndata import AnnData

Family = Advanced[Literal["normal", "skew-normal", "skew-t"] | None]
Spatial = Advanced[Literal["both", "weights", "expression", "none"] | None]
Covariance = Advanced[Literal["shared", "own"] | None]


@method
@shared_help
def spruce(
    cells: AnnData,
    *,
    n_domains: DomainCount = None,
    family: Family = None,
    spatial: Spatial = None,
    covariance: Covariance = None,
    iterations: Iterations = 2000,
    burn_in: BurnIn = None,
    n_features: FeatureCount = None,
    averaging: Averaging = None,
    neighbours: Neighbours = 4,
    align_samples: Advanced[bool] = True,
    labels: Advanced[Labels] = USUAL,
    normalise: Normalise = None,
    seed: Seed = 0,
) -> CellValues:
    """Find domains as a skewed Bayesian mixture, with intervals for all of its parameters.

    Parameters
    ----------
    {shared}

    References
    ----------
    Allen et al. (2023), Biometrics 79:1775.
    """
    data = cells_to_divide(cells, n_domains, labels, normalise)
    kept, rng = kept_iterations(iterations, burn_in), np.random.default_rng(seed)
    seen = observe(data, n_domains, n_features, averaging, neighbours, align_samples, rng)
    model = _model(seen, no_covariates(data), family, spatial, covariance)
    draws, _, extras = _sample(model, n_domains, kept, rng)
    return domain_result(data, draws.support, labels, extras=extras)


@method
@shared_help
def maple(
    cells: AnnData,
    *,
    n_domains: DomainCount = None,
    groups: str = "",
    covariates: str = "",
    adjust_for: Advanced[str] = "",
    family: Family = None,
    spatial: Spatial = None,
    covariance: Covariance = None,
    iterations: Iterations = 2000,
    burn_in: BurnIn = None,
    n_features: FeatureCount = None,
    averaging: Averaging = None,
    neighbours: Neighbours = 4,
    align_samples: Advanced[bool] = True,
    labels: Advanced[Labels] = USUAL,
    normalise: Normalise = None,
    seed: Seed = 0,
) -> CellValues:
    """Find domains that samples share, and test whether their sizes differ between groups.

    Samples are the replicates, however many cells they have: a comparison needs at least two in
    each group, and has little power with fewer than four.

    Parameters
    ----------
    groups
        Each sample's group, as in "m1=control, m2=control, m3=treated, m4=treated".
    covariates
        Columns of ``obs`` that describe whole samples, such as genotype and age, separated by
        commas.
    adjust_for
        Further such columns, to allow for but not to test: the batch, or the patient in a paired
        design. Whole numbers are taken as names.
    {shared}

    References
    ----------
    Allen et al. (2022), bioRxiv 2022.02.28.482296.
    """
    data = cells_to_divide(cells, n_domains, labels, normalise)
    design = read_design(data, groups, covariates, adjust_for)
    kept, rng = kept_iterations(iterations, burn_in), np.random.default_rng(seed)
    record(samples=len(design.samples))
    if design.obstacle:
        warn(
            f"Abundance was not compared, because {design.obstacle}. Samples are the replicates, "
            "not cells: a comparison needs groups of at least two samples."
        )
    seen = observe(data, n_domains, n_features, averaging, neighbours, align_samples, rng)
    model = _model(seen, design, family, spatial, covariance)
    draws, order, extras = _sample(model, n_domains, kept, rng)
    counts = draws["cells"][:, order[: len(np.unique(draws.support.argmax(axis=1)))]]
    compared: dict[str, Result] = {"shares": sample_shares(counts, design)}
    if not design.obstacle and counts.shape[1] > 1:
        changes = compared["abundance"] = differential_abundance(counts, design, rng)
        record(changes_found=int(changes.table["changed"].sum()))
    result = domain_result(data, draws.support, labels, extras=compared | extras)
    return result.noting(compared["abundance"].summary) if "abundance" in compared else result


def _model(
    seen: Observed, design: Design, family: str | None, spatial: str | None, covariance: str | None
) -> Model:
    # Averages are smooth by construction: effects on them would take up the domains themselves,
    # and with skews or covariances of their own, domains would grow along the blurred borders.
    family = family or ("normal" if seen.averaged else "skew-normal")
    spatial = spatial or ("weights" if seen.averaged else "both")
    covariance = covariance or ("shared" if seen.averaged else "own")
    record(family=family, spatial=spatial, covariance=covariance)
    effects, shared = spatial in ("both", "expression"), covariance == "shared"
    form = Form(family != "normal", family == "skew-t", effects, shared)
    return Model(seen, form, spatial in ("both", "weights"), design)


def _sample(
    model: Model, count: int | None, kept: range, rng: np.random.Generator
) -> tuple[Draws, np.ndarray, dict[str, Result]]:
    """The draws, their domains from the largest, and the results that describe the chain."""
    extras: dict[str, Result] = {}
    with one_thread():
        if count is None and not model.seen.averaged:
            count, tried = model.choose(rng)
            table = pd.DataFrame({"curve": "WAIC", "x": tried.keys(), "y": tried.values()})
            label = "WAIC (lower is better)"
            extras["waic"] = Curves(table, label=label, x_label="Domains", roles=PLAIN_CURVES)
        count = count or model.seen.count
        fit = model.fit(count, kept, rng, "Sampling")
    record(waic=round(fit.waic.sum(), 1))
    order = by_size(fit.draws.support.argmax(axis=1), count)
    estimates = model.estimates(fit.draws, order)
    shape = estimates[estimates["parameter"].isin(["mean", "skew", "covariance"])]
    if (shape["rhat"] > 1.5).mean() > 0.05 and not model.seen.averaged:
        warn("Some parameters had not settled: see their rhat, and raise the iterations.")
    roles = Roles(groups=("domain",), value="estimate", interval=("low", "high"), facet="parameter")
    extras["parameters"] = Table(estimates, label="Posterior means and 95% intervals", roles=roles)
    return fit.draws, order, extras | traces(fit.draws, kept, order)
