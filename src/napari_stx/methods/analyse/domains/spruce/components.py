"""SPRUCE's model of a cell's features, and the Gibbs updates of its parameters.

In domain k, features are ``mean[k] + effect + latent * skew[k] + noise``. The noise is normal with
``covariance[k] / precision``, and `latent` is half-normal with variance ``1 / precision``.
Precisions are one, or gamma for heavy tails. Effects are a multivariate intrinsic CAR field.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import gammaln

from napari_stx.methods.analyse.domains.observations import Observations
from napari_stx.methods.analyse.domains.spruce.cell_updates import draw_cells
from napari_stx.methods.analyse.domains.spruce.conjugate import Covariances, draw_normal
from napari_stx.methods.analyse.domains.starts import smoothed
from napari_stx.numerics.graphs import laplacian

_MEAN_PRECISION = 0.01  # of the prior, for features of unit variance


@dataclass(frozen=True)
class ModelParts:
    """Which parts the model has."""

    skewed: bool
    heavy: bool
    effects: bool
    shared: bool
    """Whether the domains have one covariance."""
    smoothness: float = 0.0
    """Of a Potts prior beside the mixing weights."""


class ComponentSampler:
    """The state of the chain, apart from the mixing weights."""

    def __init__(
        self,
        observed: Observations,
        parts: ModelParts,
        labels: np.ndarray,
        count: int,
        rng: np.random.Generator,
    ) -> None:
        self.features, self.parts, self.rng, self.count = observed.features, parts, rng, count
        self._graph, self._laplacian = observed.graph, laplacian(observed.graph)
        self._rank = len(labels) - len(observed.data.members)
        self._identity = np.eye(self.features.shape[1])
        self.labels, self.freedom, self._skew_precision = labels.astype(np.intp), 10.0, 0.25
        self.latents, self.precisions = np.zeros(len(labels)), np.ones(len(labels))
        self.means, self.skews = np.zeros((2, count, len(self._identity)))
        self.effects = np.zeros_like(self.features)
        self.covariances = np.array([self._identity] * count)
        self.spatial = 0 * self._identity
        self._noise, self._field = (Covariances(len(self._identity), rng) for _ in range(2))
        self._draw_regressions(skewed=False)
        if parts.effects:
            residuals = self.features - self.means[labels]
            self.effects = np.array(smoothed(self._graph, residuals, 2), float, order="C")
            self._draw_spatial()
        if parts.skewed:
            self._initialise_latents()
        self._draw_regressions(parts.skewed)

    def step(self, log_weights: np.ndarray) -> np.ndarray:
        """Update everything once; give each cell's log likelihood with its label unknown."""
        logliks = self._draw_cells(log_weights)
        if self.parts.heavy:
            self._draw_tails()
        self._draw_regressions(self.parts.skewed)
        if self.parts.effects:
            self._recentre_effects()
            self._draw_spatial()
        if self.parts.skewed:
            self._rescale_latents()
            # A fixed, wide prior would favour large skews in the many directions that data allows.
            rate = 0.002 + np.square(self.skews).sum() / 2
            self._skew_precision = self.rng.gamma(0.5 + self.skews.size / 2, 1 / rate)
        return logliks

    def _members(self) -> list[np.ndarray]:
        return [np.flatnonzero(self.labels == k) for k in range(self.count)]

    def _initialise_latents(self) -> None:
        """Start along each domain's third moment, since a chain is slow to leave zero skew."""
        for rows in self._members():
            if len(rows) > 2 * len(self._identity):
                own = self.features[rows] - self.effects[rows]
                own -= own.mean(axis=0)
                white = np.linalg.svd(own, full_matrices=False)[0]
                along = white @ (np.square(white).sum(axis=1) @ white)
                for _ in range(5):
                    along = white @ (np.square(along / (along.std() or 1)) @ white)
                draws = np.sort(abs(self.rng.normal(size=len(rows))))
                blurred = along + 0.5 * along.std() * self.rng.normal(size=len(rows))
                self.latents[rows[np.argsort(blurred)]] = draws

    def _draw_cells(self, log_weights: np.ndarray) -> np.ndarray:
        root = np.linalg.cholesky(self.covariances)
        whiten = np.linalg.inv(root)
        spatial, rotation = np.linalg.eigh(whiten @ self.spatial @ whiten.mT)
        axes, log_dets = rotation.mT @ whiten, -np.log(root.diagonal(axis1=1, axis2=2)).sum(axis=1)
        starts, others = self._graph.indptr, self._graph.indices
        means, skews = (np.einsum("kij,kj->ki", axes, one) for one in (self.means, self.skews))
        cells = self.features, starts, others, log_weights, self.precisions
        components = axes, root @ rotation, spatial.clip(0), log_dets, means, skews
        state = self.effects, self.labels, self.parts.effects, self.parts.smoothness
        self.latents, logliks = draw_cells(*cells, *components, *state, self.rng)
        return logliks

    def _residuals(self, own: np.ndarray) -> np.ndarray:
        """The noise in `own`, which is the features less the effects."""
        skewed = self.latents[:, None] * self.skews.take(self.labels, 0)
        return own - self.means.take(self.labels, 0) - skewed

    def _draw_tails(self) -> None:
        """The degrees of freedom with the precisions integrated out, and then the precisions."""
        distances, width = np.square(self.latents), len(self._identity) + 1
        residuals = self._residuals(self.features - self.effects)
        for rows, inverse in zip(self._members(), np.linalg.inv(self.covariances), strict=True):
            own = residuals.take(rows, 0)
            distances[rows] += np.einsum("ij,ij->i", own @ inverse, own)

        def log_density(freedom: float) -> float:
            constant = gammaln((freedom + width) / 2) - gammaln(freedom / 2)
            constant -= width / 2 * np.log(freedom)
            tails = (freedom + width) / 2 * np.log1p(distances / freedom).sum()
            return len(distances) * constant - tails

        proposed = self.freedom * np.exp(self.rng.normal(0, 8 / np.sqrt(len(distances))))
        if 2 < proposed < 100 and self._accepts(log_density(proposed) - log_density(self.freedom)):
            self.freedom = proposed
        self.precisions = self.rng.gamma((self.freedom + width) / 2, 2 / (self.freedom + distances))

    def _draw_regressions(self, skewed: bool) -> None:
        """Each domain's mean and skew together, and then the covariances."""
        terms, width = 1 + skewed, len(self._identity)
        prior = np.repeat([_MEAN_PRECISION, self._skew_precision][:terms], width)
        values = np.column_stack([np.ones(len(self.labels)), self.latents])[:, :terms]
        weighted = (
            np.ascontiguousarray(values.T * self.precisions)
            * (self.labels == np.c_[: self.count])[:, None]
        )
        own, inverse = self.features - self.effects, np.linalg.inv(self.covariances)
        target = (weighted @ own @ inverse).reshape(self.count, -1)
        precision = np.einsum("kab,kij->kaibj", weighted @ values, inverse)
        precision = precision.reshape(self.count, len(prior), -1) + np.diag(prior)
        drawn = draw_normal(precision, target, self.rng).reshape(self.count, terms, width)
        self.means[:], self.skews[:] = drawn[:, 0], drawn[:, -1] * skewed
        noise = self._residuals(own) * np.sqrt(self.precisions)[:, None]
        parts = (noise.take(rows, 0) for rows in self._members())
        scatters = np.array([part.T @ part for part in parts])
        sizes = np.bincount(self.labels, minlength=self.count)
        if self.parts.shared:
            sizes, scatters = sizes.sum(keepdims=True), scatters.sum(axis=0, keepdims=True)
        self.covariances[:] = self._noise.draw(sizes, scatters)

    def _recentre_effects(self) -> None:
        """Draw means and skews again with each cell's fitted value held, and the effects not.

        Otherwise a domain's mean and the level of the effects under it could each move only as far
        as the other allows. Only the field's roughness tells them apart, so this is exact.
        """
        cells, terms = len(self.labels), 1 + self.parts.skewed
        values = np.column_stack([np.ones(cells), self.latents])[:, :terms]
        design = np.zeros((cells, terms * self.count))
        design[np.c_[:cells], self.labels[:, None] + self.count * np.arange(terms)] = values
        rough = (self._laplacian @ design).T
        now = np.vstack([self.means, self.skews][:terms])
        prior = np.repeat([_MEAN_PRECISION, self._skew_precision][:terms], self.count)
        variances, axes = np.linalg.eigh(self.spatial)
        precision = rough @ design / variances[:, None, None] + np.diag(prior)
        target = (rough @ self.effects @ axes) / variances - prior[:, None] * (now @ axes)
        change = draw_normal(precision, target.T, self.rng).T @ axes.T
        self.effects -= design @ change
        self.means += change[: self.count]
        self.skews += change[-self.count :] * self.parts.skewed
        offset = np.ones(cells) @ self.effects / cells
        self.effects -= offset
        self.means += offset

    def _rescale_latents(self) -> None:
        """Scale a domain's half-normal variables up and its skew down, which leaves the fit."""
        squares = np.bincount(self.labels, self.precisions * self.latents**2, self.count)
        shapes = (np.bincount(self.labels, minlength=self.count) - len(self._identity)) / 2
        scales = np.ones(self.count)
        for k in np.flatnonzero(shapes > 0):
            squared = self.rng.gamma(shapes[k], 2 / squares[k])
            if self._accepts(
                self._skew_precision / 2 * (self.skews[k] ** 2).sum() * (1 - 1 / squared)
            ):
                scales[k] = np.sqrt(squared)
        self.latents *= scales[self.labels]
        self.skews /= scales[:, None]

    def _draw_spatial(self) -> None:
        roughness = self.effects.T @ (self._laplacian @ self.effects)
        self.spatial = self._field.draw(np.array([self._rank]), roughness[None])[0]

    def _accepts(self, log_ratio: float) -> bool:
        return bool(-self.rng.standard_exponential() < log_ratio)
