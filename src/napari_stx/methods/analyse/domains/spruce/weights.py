"""SPRUCE's and MAPLE's mixing weights: a multinomial logit, sampled by Polya-Gamma augmentation.

Each domain's log odds are an intrinsic CAR field. Its mean in a sample is normal around a linear
function of that sample's covariates.
"""

from __future__ import annotations

import numpy as np

from napari_stx.methods.analyse.domains.mixture import one_hot
from napari_stx.methods.analyse.domains.observations import Observations
from napari_stx.methods.analyse.domains.spruce.conjugate import draw_normal
from napari_stx.methods.analyse.domains.starts import smoothed
from napari_stx.model.jit import kernel
from napari_stx.numerics.graphs import laplacian

_COEFFICIENT_PRECISION = 0.04
_VARIANCE_PRIOR = (1.0, 0.5)  # the shape and scale of an inverse gamma


class WeightSampler:
    """The state of the weights. `design` has a row for each sample."""

    def __init__(
        self,
        observed: Observations,
        design: np.ndarray,
        spatial: bool,
        labels: np.ndarray,
        count: int,
        rng: np.random.Generator,
    ) -> None:
        self._graph, self._laplacian = observed.graph, laplacian(observed.graph)
        self._samples, self._sizes = observed.data.samples, np.bincount(observed.data.samples)
        self._design, self._spatial, self._rng = design, spatial, rng
        self.coefficients = np.zeros((count, design.shape[1]))
        self.within, self.between = np.full(count, 4.0), np.ones(count)
        self._odds = np.zeros((count, len(labels)))
        if spatial:
            self._odds[:] = 6 * smoothed(self._graph, one_hot(labels, count), 2).T
        self.step(labels, sweeps=10)  # roughens the field, so that its variance does not collapse

    @property
    def logs(self) -> np.ndarray:
        """Each cell's log weight for each domain."""
        odds = self._odds - self._odds.max(axis=0)
        return np.ascontiguousarray((odds - np.log(np.exp(odds).sum(axis=0))).T)

    def step(self, labels: np.ndarray, sweeps: int = 1) -> None:
        """Update each domain's odds against the rest in turn."""
        from polyagamma import random_polyagamma

        rng, samples, sizes, design = self._rng, self._samples, self._sizes, self._design
        top = self._odds.max(axis=0)
        exps = np.exp(self._odds - top)
        for k, odds in enumerate(self._odds if len(self._odds) > 1 else []):
            exps[k] = 0
            rest = np.log(exps.sum(axis=0) + 1e-100) + top
            # The quicker of the package's samplers goes wrong above about 177.
            sampler = "devroye" if abs(odds - rest).max() < 150 else "alternate"
            omega = random_polyagamma(1, odds - rest, method=sampler, random_state=rng)
            target = (labels == k) - 0.5 + omega * rest
            expected, between = design @ self.coefficients[k], self.between[k]
            if self._spatial:
                graph = self._graph.indptr, self._graph.indices
                prior = self.within[k], expected, between
                for _ in range(sweeps):
                    _draw_field(odds, *graph, samples, omega, target, *prior, rng)
                roughness = odds @ (self._laplacian @ odds)
                self.within[k] = self._variance(len(odds) - len(sizes), roughness)
            means = np.bincount(samples, odds) / sizes
            precision = np.bincount(samples, omega) + 1 / between
            shift = np.bincount(samples, target - omega * odds) + (expected - means) / between
            shift = rng.normal(shift / precision, precision**-0.5)
            odds += shift[samples]
            means += shift
            exps[k] = np.exp(odds - top)
            gram = design.T @ design / between + _COEFFICIENT_PRECISION * np.eye(design.shape[1])
            self.coefficients[k] = draw_normal(gram, design.T @ means / between, rng)
            misfit = np.square(means - design @ self.coefficients[k]).sum()
            self.between[k] = self._variance(len(sizes), misfit)

    def _variance(self, count: int, squares: float) -> float:
        shape, scale = _VARIANCE_PRIOR
        return (scale + squares / 2) / self._rng.gamma(shape + count / 2)


@kernel
def _draw_field(
    odds: np.ndarray,
    starts: np.ndarray,
    others: np.ndarray,
    samples: np.ndarray,
    omega: np.ndarray,
    target: np.ndarray,
    within: float,
    expected: np.ndarray,
    between: float,
    rng: np.random.Generator,
) -> None:
    """One Gibbs sweep of `odds` (cells,). `omega` and `target` match it; `expected` (samples,)."""
    sizes, totals = np.bincount(samples), np.bincount(samples, odds)
    for i, s in enumerate(samples):
        around = 0.0
        for other in others[starts[i] : starts[i + 1]]:
            around += odds[other]
        totals[s] -= odds[i]
        coupling = 1 / (between * sizes[s] ** 2)  # to the prior of the sample's mean
        precision = omega[i] + (starts[i + 1] - starts[i]) / within + coupling
        linear = target[i] + around / within + coupling * (expected[s] * sizes[s] - totals[s])
        odds[i] = linear / precision + rng.standard_normal() / np.sqrt(precision)
        totals[s] += odds[i]
