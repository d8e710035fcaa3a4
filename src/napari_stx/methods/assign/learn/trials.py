"""Trials of single cells, each judged by its log Bayes factor with all other cells held still.

The evidence for a shape is that of Laplace's approximation.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from napari_stx.methods.assign.learn import ellipsoids
from napari_stx.methods.assign.learn.ellipsoid_mixture import EllipsoidMixture
from napari_stx.methods.assign.learn.likelihood import Evidence, Shares, log_likelihood
from napari_stx.methods.assign.learn.pairs import Pairs

# The constants were chosen on simulated sections and sheets.
FEWEST = 5
"""Molecules in a cell with no nucleus."""
_WARINESS = 1.5  # times the log odds against such a cell, since the best of many trials is taken
_ENOUGH = 400.0  # molecules a cell; with more, any flaw of the model would be significant
_STEPS = 5
_SETTLED = 0.3  # nats: a shape that gains or loses less by a step takes no more


@dataclass(frozen=True, eq=False)
class Trial:
    """Shapes that were fitted one by one, with their log evidence and their molecules."""

    shape: np.ndarray
    evidence: np.ndarray
    molecules: np.ndarray


def cost(model: EllipsoidMixture) -> float:
    """The evidence that a cell with no nucleus needs: the more, the rarer these have proved."""
    share = (len(model.shape) - model.nuclei + 1) / (len(model.shape) + 20)
    per_cell = float(model.expression.molecules[: model.nuclei].mean())
    return max(1.0, -_WARINESS * np.log(2 * share)) * max(1.0, per_cell / _ENOUGH)


class Trials:
    """Cells to be tried on these `pairs`, each with the nucleus, prior and genes of its `cell`.

    Cells that are not yet born have `types` instead.
    """

    def __init__(
        self,
        model: EllipsoidMixture,
        pairs: Pairs,
        shape: np.ndarray,
        cell: np.ndarray,
        types: np.ndarray | None = None,
    ) -> None:
        self.model, self.pairs, self.cell = model, pairs, cell
        expression, features = model.expression, model.features(pairs, cell, shape)
        if types is None:
            self.mean, density = model.mean[cell], expression.density[cell]
            share = expression.shares(pairs, features, cell)
        else:
            self.mean, density = model.born_mean(shape), expression.type_density[types]
            share = expression.type_shares(pairs, features, types)
        self.evidence, self.density = Evidence(features, share), expression.by_compartment(density)
        self.shares, self.slot = Shares(len(pairs)), np.arange(len(pairs), dtype=np.uint32)

    def log_likelihood(self, totals: np.ndarray, rows: np.ndarray | slice = np.s_[:]) -> np.ndarray:
        """That of each cell's points, given the (3, pairs) totals."""
        return log_likelihood(self.pairs[rows], totals, self.slot, self.model.dispersion)

    def fit(self, rest: np.ndarray, shape: np.ndarray) -> Trial:
        """Fit each shape beside the totals of the `rest`. The evidence is against no such cell."""
        model, shares, sd = self.model, self.shares, self.model.prior_sd(self.cell)
        before, rows = self.log_likelihood(rest), np.arange(len(shape))
        best = Trial(shape.copy(), np.full(len(shape), -np.inf), np.zeros(len(shape)))
        for _ in range(_STEPS):
            pairs, balls, totals = self.pairs[rows], ellipsoids.unit_balls(shape), rest.copy()
            cells = (model.ground, pairs, self.evidence, balls, self.density[rows])
            weights = (model.sharpness, model.coefficients)
            shares.fill(*cells, weights, model.dispersion, totals, self.slot)
            slopes, prior = (shares.derivative, shares.score), (shape - self.mean[rows], sd[rows])
            step = ellipsoids.newton_step(*cells[:2], balls, slopes, model.sharpness, *prior)
            evidence = self.log_likelihood(totals, rows) - before[rows] - step.occam
            gain = evidence - best.evidence[rows]
            rises, moving = gain > 0, abs(gain) > _SETTLED
            best.shape[rows[rises]], best.evidence[rows[rises]] = shape[rises], evidence[rises]
            best.molecules[rows[rises]] = shares.tally[rises, 0].sum(1)
            if not len(rows := rows[moving]):
                break
            shape = model.bounded((shape + step.change)[moving], self.cell[rows])
        return best
