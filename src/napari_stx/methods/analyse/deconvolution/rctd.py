"""RCTD: robust cell type decomposition, under a Poisson-lognormal likelihood."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, Annotated

import numpy as np
import scipy
from pydantic import Field

from napari_stx.methods.analyse.deconvolution.nnls import batch_size, batched_nnls, weighted_gram
from napari_stx.methods.analyse.deconvolution.proportions import ShareOf, type_mixture
from napari_stx.methods.analyse.options import MostGenes
from napari_stx.methods.analyse.reference.matrices import subsample, totals
from napari_stx.methods.analyse.reference.pairing import Paired, pair_types, reference_help
from napari_stx.methods.analyse.reference.platform_effects import bulk_efficiency, platform_profiles
from napari_stx.methods.registry import method
from napari_stx.model.parameters import Advanced, Seed
from napari_stx.model.results import CellValues
from napari_stx.model.work import check_cancelled, record, track

if TYPE_CHECKING:
    from anndata import AnnData

_SIGMAS = tuple(round(0.1 * 1.25**step, 2) for step in range(14))
_STEP = 0.02
_LOWEST = -14.0
_EXACT_UP_TO = 100  # larger counts share a row with those within 1% of them
_TAIL = 3.0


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

    Counts are Poisson, with a random effect for each gene's efficiency on the two platforms and one
    for each count.

    Parameters
    ----------
    prior
        Molecules' worth of doubt, shared among the types. It keeps spots with few molecules from
        being given wholly to one of two similar types. 0 is the paper's maximum likelihood.
    sigma
        The standard deviation of log expression about the mixture. By default it is measured.
    {shared}

    Returns
    -------
    CellValues
        A column of weights for each type, which sum to one. The extras are each spot's "main" type,
        each gene's "efficiency", and the "overlap" of the panel with the reference.

    References
    ----------
    Cable et al. (2022) Robust decomposition of cell type mixtures in spatial transcriptomics.
    Nature Biotechnology 40, 517-526.

    Examples
    --------
    >>> import napari_stx as stx
    >>> cells = stx.simulate.tissue(100, types=3).to_anndata()  # also its own reference
    >>> stx.rctd(cells, cells).table.idxmax(axis=1).head(3).tolist()
    ['Type 2', 'Type 1', 'Type 1']
    """
    paired = pair_types(cells, reference, label_key, most_genes)
    efficiency = bulk_efficiency(totals(paired.tissue, 0), paired.profiles)
    profiles = platform_profiles(paired.profiles, efficiency)
    sigma = sigma or _fit_sigma(paired, profiles, prior, seed)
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
    """Weights (spots, types) of `profiles` (types, genes), by Newton's method with backtracking.

    Their sum is free, which is the paper's effect of the spot.
    """
    depth, rows = totals(counts)[:, None], noise.rows(counts)
    kept = np.full((len(counts), len(profiles)), 1 / len(profiles))
    tried, best = kept.copy(), np.full(len(counts), -np.inf)
    active = np.arange(len(counts))
    for _ in range(40):
        check_cancelled()
        rates = tried[active] @ profiles + 1e-12
        value, scores = noise.at(rows[active], rates * depth[active])
        value += scipy.special.xlogy(prior / len(profiles), tried[active]).sum(axis=1)
        value -= prior * tried[active].sum(axis=1)
        better = value >= best[active]
        gain = value - best[active]
        up, down = active[better], active[~better]
        tried[down] = (tried[down] + kept[down]) / 2
        kept[up], best[up] = tried[up], value[better]
        rates, scores = rates[better], scores[better]
        # The information in a log rate, raised where the count is far above it.
        information = 1 / (1 / (rates * depth[up]) + noise.sigma**2)
        curvature = np.maximum(information + scores, information / 2) / rates**2
        gradient = (scores / rates) @ profiles.T - prior
        tried[up] = batched_nnls(
            weighted_gram(profiles, curvature), gradient, kept[up], prior / len(profiles)
        )
        active = active[(abs(tried[active] - kept[active]).max(axis=1) > 1e-3) & (abs(gain) > 1e-4)]
        if not len(active):
            break
    return kept


def _fit_sigma(paired: Paired, profiles: np.ndarray, prior: float, seed: int) -> float:
    """Fit a sample of spots and sigma in turn, walking along the sigmas while they gain."""
    counts = paired.tissue[
        subsample(len(paired.data), min(500, batch_size(profiles)), seed)
    ].toarray()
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


class PoissonLognormal:
    """The tabulated likelihood of counts whose rate is the expected one times exp(e).

    As in RCTD, e is normal up to three standard deviations and has a power-law tail beyond, so
    that a wild gene cannot sway a fit.
    """

    def __init__(self, sigma: float, largest: float) -> None:
        self.sigma = sigma
        logs = np.arange(_LOWEST, np.log(largest + 1) + 6, _STEP)
        rows = np.arange(_row(np.array([largest]))[0] + 1)
        counts = np.where(rows > _EXACT_UP_TO, _EXACT_UP_TO * 1.01 ** (rows - _EXACT_UP_TO), rows)
        poisson = counts[:, None] * logs - np.exp(logs)
        poisson = np.exp(np.maximum(poisson - poisson.max(axis=1, keepdims=True), -200))
        # Rates below the end of the grid are as good as its lowest.
        noise = _density((logs[:, None] - logs) / sigma)
        noise[0] += _cdf((_LOWEST - _STEP / 2 - logs) / sigma) * (sigma / _STEP)
        self._value = np.log(poisson @ noise * (_STEP / sigma))
        self._score = np.gradient(self._value, _STEP, axis=1)

    def rows(self, counts: np.ndarray) -> np.ndarray:
        """The counts, in the form that the tables are looked up by."""
        return _row(counts) * self._value.shape[1]

    def at(self, rows: np.ndarray, expected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each spot's log likelihood, up to a constant; and each count's derivative in log rate."""
        place = (np.log(expected) - _LOWEST) / _STEP
        np.clip(place, 0, self._value.shape[1] - 1.001, out=place)
        index = place.astype(np.intp)
        place -= index
        index += rows
        low, scores = self._score.take(index), self._score.take(index + 1)
        scores = low + place * (scores - low)
        inside = np.einsum("ij,ij->i", place, low + scores) * (_STEP / 2)
        return self._value.take(index).sum(axis=1) + inside, scores


def _row(counts: np.ndarray) -> np.ndarray:
    rows = counts.round()
    large = rows > _EXACT_UP_TO
    rows[large] = _EXACT_UP_TO + (np.log(rows[large] / _EXACT_UP_TO) / np.log(1.01)).round()
    return rows.astype(np.intp)


def _cdf(z: np.ndarray) -> np.ndarray:
    """The integral of `_density` up to each z, which is negative."""
    far = np.maximum(-z, _TAIL)
    tail = _density(far) * (2 / _TAIL + far - _TAIL)
    return tail + np.maximum(scipy.special.ndtr(z) - scipy.special.ndtr(-_TAIL), 0)


def _density(z: np.ndarray) -> np.ndarray:
    """The standard normal density, continued by an inverse square with no jump or kink."""
    z = abs(z)
    tail = (1 + _TAIL / 2 * np.maximum(z - _TAIL, 0)) ** -2
    return np.exp(-(np.minimum(z, _TAIL) ** 2) / 2) * tail / np.sqrt(2 * np.pi)
