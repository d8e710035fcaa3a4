"""Robust cell type decomposition."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, Annotated

import numpy as np
from pydantic import Field

from napari_stx.methods.analyse.deconvolution.lognormal import PoissonLognormal
from napari_stx.methods.analyse.deconvolution.weights import ShareOf, type_mixture
from napari_stx.methods.analyse.options import MostGenes
from napari_stx.methods.analyse.reference.counts import some, totals
from napari_stx.methods.analyse.reference.pairing import Paired, pair_types, reference_help
from napari_stx.methods.analyse.reference.platform import as_seen, bulk_efficiency
from napari_stx.methods.registry import method
from napari_stx.model.parameters import Advanced, Seed
from napari_stx.model.results import CellValues
from napari_stx.model.work import check_cancelled, record, track

if TYPE_CHECKING:
    from anndata import AnnData

_SIGMAS = tuple(round(0.1 * 1.25**step, 2) for step in range(14))


@method(recommended=True)
@reference_help
def rctd(
    cells: AnnData,
    reference: AnnData,
    *,
    label_key: str | None = None,
    share_of: ShareOf = "cells",
    prior: Advanced[Annotated[float, Field(ge=0, le=100)]] = 1.0,
    sigma: Advanced[Annotated[float, Field(ge=0.05, le=3)] | None] = None,
    most_genes: MostGenes = 1000,
    seed: Seed = 0,
) -> CellValues:
    """Split each bin or spot into the types of a reference (RCTD).

    Counts are Poisson, with a random effect for each gene's efficiency on the two platforms and
    one for each count. Gives a column of weights for each type, which sum to one. The extras are
    each spot's main type, and the efficiencies.

    Parameters
    ----------
    share_of
        Whether a weight is a type's share of the spot's cells, or of its molecules. They differ
        where one type has more molecules than another.
    prior
        Molecules' worth of doubt, shared among the types. It keeps spots with few molecules from
        being given wholly to one of two similar types. 0 is the paper's maximum likelihood.
    sigma
        The standard deviation of log expression about the mixture. By default it is measured.
    most_genes
        If more genes than this are shared, the types' best markers are used.
    {shared}

    References
    ----------
    Cable et al. (2022) Robust decomposition of cell type mixtures in spatial transcriptomics.
    Nature Biotechnology 40, 517-526.
    """
    from napari_stx.methods.analyse.deconvolution.least_squares import batch_size

    paired = pair_types(cells, reference, label_key, most_genes)
    efficiency = bulk_efficiency(totals(paired.tissue, 0), paired.profiles)
    profiles = as_seen(paired.profiles, efficiency)
    sigma = sigma or _likeliest_sigma(paired, profiles, prior, seed)
    record(sigma=sigma)
    noise, step = PoissonLognormal(sigma, paired.tissue.data.max()), batch_size(profiles) // 8 + 1
    weights = [
        fit_weights(paired.tissue[start : start + step].toarray(), profiles, noise, prior)
        for start in track(range(0, len(paired.data), step), "Fitting spots")
    ]
    return type_mixture(paired, np.vstack(weights), efficiency, share_of)


def fit_weights(
    counts: np.ndarray, profiles: np.ndarray, noise: PoissonLognormal, prior: float
) -> np.ndarray:
    """The likeliest weights of each spot, by Newton's steps that are halved if they overshoot.

    Their sum is free, which is the paper's effect of the spot.
    """
    from scipy.special import xlogy

    from napari_stx.methods.analyse.deconvolution.least_squares import curvature, descend

    depth, rows = totals(counts)[:, None], noise.rows(counts)
    kept = np.full((len(counts), len(profiles)), 1 / len(profiles))
    tried, best = kept.copy(), np.full(len(counts), -np.inf)
    busy = np.arange(len(counts))
    for _ in range(40):
        check_cancelled()
        rates = tried[busy] @ profiles + 1e-12
        value, slopes = noise.at(rows[busy], rates * depth[busy])
        value += xlogy(prior / len(profiles), tried[busy]).sum(axis=1)
        value -= prior * tried[busy].sum(axis=1)
        better = value >= best[busy]
        gain = value - best[busy]
        up, down = busy[better], busy[~better]
        tried[down] = (tried[down] + kept[down]) / 2
        kept[up], best[up] = tried[up], value[better]
        rates, slopes = rates[better], slopes[better]
        # The information in a log rate, raised where the count is far above it.
        information = 1 / (1 / (rates * depth[up]) + noise.sigma**2)
        bend = np.maximum(information + slopes, information / 2) / rates**2
        pull = (slopes / rates) @ profiles.T - prior
        tried[up] = descend(curvature(profiles, bend), pull, kept[up], prior / len(profiles))
        busy = busy[(abs(tried[busy] - kept[busy]).max(axis=1) > 1e-3) & (abs(gain) > 1e-4)]
        if not len(busy):
            break
    return kept


def _likeliest_sigma(paired: Paired, profiles: np.ndarray, prior: float, seed: int) -> float:
    """Fit a sample of spots and sigma in turn, walking along the sigmas while they gain."""
    from napari_stx.methods.analyse.deconvolution.least_squares import batch_size

    counts = paired.tissue[some(len(paired.data), min(500, batch_size(profiles)), seed)].toarray()
    noise = cache(lambda at: PoissonLognormal(_SIGMAS[at], counts.max()))
    at = len(_SIGMAS) // 2
    rows = noise(at).rows(counts)
    for _ in track(range(3), "Measuring the noise"):
        rates = fit_weights(counts, profiles, noise(at), prior) @ profiles + 1e-12
        expected, start = rates * totals(counts)[:, None], at
        best = noise(at).at(rows, expected)[0].sum()
        for onward in (range(start + 1, len(_SIGMAS)), range(start - 1, -1, -1)):
            for tried in onward:
                if (value := noise(tried).at(rows, expected)[0].sum()) <= best:
                    break
                at, best = tried, value
        if at == start:
            break
    return _SIGMAS[at]
