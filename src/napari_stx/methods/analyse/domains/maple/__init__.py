"""MAPLE: SPRUCE's model across samples, with differential abundance."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from napari_stx.methods.analyse import options
from napari_stx.methods.analyse.domains.maple.abundance import differential_abundance, sample_shares
from napari_stx.methods.analyse.domains.maple.design import read_design
from napari_stx.methods.analyse.domains.mcmc import kept_iterations
from napari_stx.methods.analyse.domains.observations import observe
from napari_stx.methods.analyse.domains.results import cells_to_divide, domain_result
from napari_stx.methods.analyse.domains.spruce import sample_posterior, specify
from napari_stx.methods.registry import method
from napari_stx.model.parameters import USUAL_LABELS, Advanced, Labels, Seed
from napari_stx.model.results import CellValues, Result
from napari_stx.model.work import not_measured, record

if TYPE_CHECKING:
    from anndata import AnnData


@method
@options.shared_help
def maple(
    cells: AnnData,
    *,
    n_domains: options.DomainCount = None,
    groups: str | Mapping[str, str] = "",
    covariates: Labels = "",
    adjust_for: Advanced[Labels] = "",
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
    """MAPLE: find domains that samples share, and test whether their sizes differ between groups.

    Samples are the replicates, however many cells they have: a comparison needs at least two in
    each group, and has little power with fewer than four.

    Parameters
    ----------
    groups
        Each sample's group, as in "m1=control, m2=control, m3=treated, m4=treated" or in a dict.
    covariates
        Columns of ``obs`` that describe whole samples, such as genotype and age.
    adjust_for
        Further such columns, to allow for but not to test: the batch, or the patient in a paired
        design. Whole numbers are taken as names.
    {shared}

    Returns
    -------
    CellValues
        Domains, with the extras of `spruce`, each sample's ``shares``, and where the samples allow
        it the changes in ``abundance``.

    References
    ----------
    Allen et al. (2022), bioRxiv 2022.02.28.482296.

    Examples
    --------
    >>> import napari_stx as stx
    >>> cells = stx.simulate.tissue(400).to_anndata()
    >>> cells.obs["sample"] = ["m1", "m2", "m3", "m4"] * 100
    >>> groups = {"m1": "control", "m2": "control", "m3": "treated", "m4": "treated"}
    >>> stx.maple(cells, n_domains=4, groups=groups, iterations=200).describe()
    '4 domains among 400 cells; no clear changes in abundance among 4 samples'
    """
    data = cells_to_divide(cells, n_domains, labels, normalise)
    design = read_design(data, groups, covariates, adjust_for)
    kept, rng = kept_iterations(iterations, burn_in), np.random.default_rng(seed)
    record(samples=len(design.samples))
    if design.obstacle:
        not_measured(
            "replicates",
            f"Abundance was not compared, because {design.obstacle}. Samples are the replicates, "
            "not cells: a comparison needs groups of at least two samples.",
        )
    observed = observe(data, n_domains, n_features, averaging, neighbours, align_samples, rng)
    model = specify(observed, design, family, spatial, covariance)
    draws, order, extras = sample_posterior(model, n_domains, kept, rng)
    counts = draws["cells"][:, order[: len(np.unique(draws.support.argmax(axis=1)))]]
    compared: dict[str, Result] = {"shares": sample_shares(counts, design)}
    if not design.obstacle and counts.shape[1] > 1:
        changes = compared["abundance"] = differential_abundance(counts, design, rng)
        record(changes_found=int(changes.table["changed"].sum()))
    result = domain_result(
        data, draws.support, labels, unsettled=draws.unsettled, extras=compared | extras
    )
    return result.noting(compared["abundance"].summary) if "abundance" in compared else result
