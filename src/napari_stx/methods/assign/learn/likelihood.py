"""Cells that compete for places: the likelihood of the points, and its derivatives.

A cell's weight at a place is exp(sharpness * (1 - u) + offset), where u is the distance from its
centre in units of its own size. The neuropil's weight is 1. The intensity of a gene there is the
mean of their rates under these weights.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from napari_stx.methods.assign.learn.ellipsoids import in_ball
from napari_stx.methods.assign.learn.ground import Ground
from napari_stx.methods.assign.learn.pairs import Pairs, span
from napari_stx.model.jit import kernel

# The rows of terms and of their totals: weights, and these times rates and times densities.
WEIGHT, RATE, DENSITY = range(3)
_FACTORS = 16  # so many probabilities are multiplied before a logarithm is taken
_PROBES, _RUN = 20_000, 7  # the points that tell the common information, in runs of 2 ** 7


@dataclass(frozen=True, eq=False)
class Evidence:
    """What speaks for each pair, whatever the cell's shape."""

    features: np.ndarray
    """(features, pairs): 1 in the core of the cell's own nucleus, 1 in its rim, and a stain's."""
    share: np.ndarray
    """That of a molecule's gene in the cell."""


class Shares:
    """The arrays of an E step, which are filled again and again."""

    def __init__(self, pairs: int) -> None:
        rows = np.empty((7, pairs), np.float32)
        self.terms = rows[:3]
        self.depth = rows[3]
        """1 - u: 1 at the cell's centre, and 0 on its surface."""
        self.responsibility = rows[4]
        """At a node, the share of its volume."""
        self.derivative, self.score = rows[5:]
        """By the log weight. The score's square is the expected information: from the density at
        nodes, and from the genes of molecules."""
        self.tally = np.zeros((0, 2, 2))
        """(cells, 2, 2): molecules and volume, in the cytoplasm and in the nucleus."""

    def fill(
        self,
        ground: Ground,
        pairs: Pairs,
        evidence: Evidence,
        balls: np.ndarray,
        density: np.ndarray,  # (cells, 2): in the cytoplasm and in the nucleus
        weights: tuple[float, np.ndarray],  # the sharpness, and the features' coefficients
        dispersion: float,  # what the density's part of the likelihood is divided by
        totals: np.ndarray,  # in and out: (3, slots), at first those of all else
        slot: np.ndarray,  # (pairs,): where in `totals` each belongs
        bulge: np.ndarray | None = None,
    ) -> None:
        """Share out each molecule and node."""
        sharpness, coefficients = np.float32(weights[0]), weights[1].astype(np.float32)
        longest = np.diff(pairs.bounds[:, ::2]).max(initial=0)
        scratch, features = np.empty((3, longest), np.float32), evidence.features
        bulge = self.depth[:0] if bulge is None else bulge
        _depths(ground.zyx.T, pairs.bounds, pairs.point, balls, bulge, scratch, self.depth)
        rates = (density.astype(np.float32), evidence.share)
        logs = (self.depth, sharpness, features, coefficients)
        _add_terms(pairs.bounds, slot, *logs, *rates, self.terms, totals)
        self.tally = np.zeros((len(balls), 2, 2))
        out = (self.responsibility, self.derivative, self.score, self.tally)
        trust = np.float32(1 / dispersion)
        _residuals(pairs.bounds, slot, self.terms, totals, features, trust, scratch, *out)


def log_likelihood(
    pairs: Pairs, totals: np.ndarray, slot: np.ndarray, dispersion: float
) -> np.ndarray:
    """That of each cell's points. A node's is its part of the integral."""
    out = np.empty(len(pairs.bounds))
    _log_likelihood(pairs.bounds, slot, totals, float(dispersion), out)
    return out


def common_scores(
    pairs: Pairs, evidence: Evidence, shares: Shares
) -> tuple[np.ndarray, np.ndarray]:
    """The gradient and the information, by all cells' size, sharpness and the features' weights.

    Nodes know a nucleus only as an ellipsoid, so the trust in the masks is learned from genes.
    """
    gradient, stride = np.zeros(2 + len(evidence.features)), pairs.points // _PROBES + 1
    runs = np.arange((pairs.points >> _RUN) + 1)
    place = np.where(runs % stride, -1, runs // stride << _RUN)
    scores = np.zeros((place.max() + (1 << _RUN), len(gradient)), np.float32)
    slopes = (shares.derivative, shares.score, shares.depth, evidence.features)
    _common_scores(pairs.bounds, pairs.point, *slopes, place, gradient, scores)
    return gradient, (scores.T @ scores) * stride


@kernel(fastmath=True)
def _common_scores(
    bounds: np.ndarray,
    point: np.ndarray,
    derivative: np.ndarray,
    score: np.ndarray,
    depth: np.ndarray,
    features: np.ndarray,
    place: np.ndarray,  # where each run of points lies in `scores`, or -1
    gradient: np.ndarray,  # out
    scores: np.ndarray,  # out: (some points, terms)
) -> None:
    for c in range(len(bounds)):
        own, molecules = span(bounds[c, 0], bounds[c, 2]), span(bounds[c, 0], bounds[c, 1])
        total = inward = np.float32(0)
        for p in own:
            total += derivative[p]
            inward += derivative[p] * depth[p]
        gradient[0] += total - inward
        gradient[1] += inward
        for k in range(len(features)):
            total, slope = np.float32(0), score if k < 2 else derivative
            for p in molecules if k < 2 else own:
                total += slope[p] * features[k, p]
            gradient[2 + k] += total
        for p in own:
            if place[point[p] >> _RUN] >= 0:
                i = np.uint64(place[point[p] >> _RUN] + (point[p] & (1 << _RUN) - 1))
                scores[i, 0] += score[p] - score[p] * depth[p]
                scores[i, 1] += score[p] * depth[p]
                for k in range(2 * (p >= np.uint64(bounds[c, 1])), len(features)):
                    scores[i, 2 + k] += score[p] * features[k, p]


@kernel(fastmath=True)
def _depths(
    zyx: np.ndarray,
    bounds: np.ndarray,
    point: np.ndarray,
    balls: np.ndarray,
    bulge: np.ndarray,  # empty for none
    scratch: np.ndarray,
    depth: np.ndarray,  # out
) -> None:
    for c in range(len(balls)):
        first, ball = np.uint64(bounds[c, 0]), balls[c]
        own = span(first, bounds[c, 2])
        for p in own:
            for axis in range(3):
                scratch[axis, p - first] = zyx[axis, point[p]]
        for p in own:
            k = p - first
            z, y, x = in_ball(ball, scratch[0, k], scratch[1, k], scratch[2, k])
            depth[p] = np.float32(1) - np.sqrt(z * z + y * y + x * x)
        if len(bulge):
            for p in own:
                depth[p] += bulge[p]


@kernel(fastmath=True)
def _exp(x: Any) -> Any:
    """Within -30 and 40, by scaling and squaring, which unlike the library's runs on vectors."""
    one, t = np.float32(1), min(max(x, np.float32(-30)), np.float32(40)) * np.float32(1 / 128)
    power = one + t * (one + t * (np.float32(1 / 2) + t * np.float32(1 / 6)))
    for _ in range(7):
        power *= power
    return power


@kernel(fastmath=True)
def _add_terms(
    bounds: np.ndarray,
    slot: np.ndarray,
    depth: np.ndarray,
    sharpness: float,
    features: np.ndarray,
    coefficients: np.ndarray,
    density: np.ndarray,
    share: np.ndarray,
    terms: np.ndarray,  # out
    totals: np.ndarray,  # in and out
) -> None:
    weight, rate, amount = terms[WEIGHT], terms[RATE], terms[DENSITY]
    for c in range(len(bounds)):
        own, outer, inner = span(bounds[c, 0], bounds[c, 2]), density[c, 0], density[c, 1]
        for p in own:
            weight[p] = sharpness * depth[p]
        for k in range(len(coefficients)):
            coefficient = coefficients[k]
            for p in own:
                weight[p] += coefficient * features[k, p]
        for p in own:
            weight[p] = _exp(weight[p])
        for p in own:
            amount[p] = weight[p] * (outer + (inner - outer) * (features[0, p] + features[1, p]))
            rate[p] = amount[p] * share[p]
        for p in own:
            totals[WEIGHT, slot[p]] += weight[p]
            totals[RATE, slot[p]] += rate[p]
            totals[DENSITY, slot[p]] += amount[p]


@kernel(fastmath=True, error_model="numpy")
def _residuals(
    bounds: np.ndarray,
    slot: np.ndarray,
    terms: np.ndarray,
    totals: np.ndarray,
    features: np.ndarray,
    trust: float,
    scratch: np.ndarray,
    responsibility: np.ndarray,  # out, as are the rest
    derivative: np.ndarray,
    score: np.ndarray,
    tally: np.ndarray,
) -> None:
    for c in range(len(bounds)):
        first = np.uint64(bounds[c, 0])
        for p in span(first, bounds[c, 2]):
            for row in range(3):
                scratch[row, p - first] = totals[row, slot[p]]
        for p in span(first, bounds[c, 1]):
            prior = terms[WEIGHT, p] / scratch[WEIGHT, p - first]
            posterior = terms[RATE, p] / scratch[RATE, p - first]
            by_place = terms[DENSITY, p] / scratch[DENSITY, p - first]
            responsibility[p], score[p] = posterior, posterior - by_place
            derivative[p] = posterior - by_place + (by_place - prior) * trust
        for p in span(bounds[c, 1], bounds[c, 2]):
            inverse = np.float32(1) / scratch[WEIGHT, p - first]
            prior, mean = terms[WEIGHT, p] * inverse, scratch[DENSITY, p - first] * inverse
            slope = (prior * mean - terms[DENSITY, p] * inverse) * trust
            responsibility[p], derivative[p], score[p] = prior, slope, slope / np.sqrt(mean * trust)
        for kind in range(2):
            total = nuclear = np.float32(0)
            for p in span(bounds[c, kind], bounds[c, kind + 1]):
                total += responsibility[p]
                nuclear += responsibility[p] * (features[0, p] + features[1, p])
            tally[c, kind, 0], tally[c, kind, 1] = max(total - nuclear, 0), nuclear


@kernel(fastmath=True, error_model="numpy")
def _log_likelihood(
    bounds: np.ndarray, slot: np.ndarray, totals: np.ndarray, dispersion: float, out: np.ndarray
) -> None:
    for c in range(len(bounds)):
        by_genes = by_density = 0.0
        for start in range(bounds[c, 0], bounds[c, 1], _FACTORS):
            shares = densities = 1.0
            for p in span(start, min(start + _FACTORS, bounds[c, 1])):
                shares *= totals[RATE, slot[p]] / totals[DENSITY, slot[p]]
                densities *= totals[DENSITY, slot[p]] / totals[WEIGHT, slot[p]]
            by_genes += np.log(shares)
            by_density += np.log(densities)
        for p in span(bounds[c, 1], bounds[c, 2]):
            by_density -= totals[DENSITY, slot[p]] / totals[WEIGHT, slot[p]]
        out[c] = by_genes + by_density / dispersion
