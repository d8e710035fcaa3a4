"""The model behind `learn_cells`: a Poisson process whose cells compete for space and molecules.

Shapes climb the likelihood by Fisher scoring, each pulled towards what its nucleus and the other
cells of its type predict. Cells with a nucleus come first in every array, in their seeds' order.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np

from napari_stx.methods.assign.learn import ellipsoids
from napari_stx.methods.assign.learn.deformation import Bulges
from napari_stx.methods.assign.learn.ellipsoids import CENTRE, DEPTH, SIZE, STRETCH, TILT, Step
from napari_stx.methods.assign.learn.expression import Expression
from napari_stx.methods.assign.learn.ground import BLOCK, Ground, block_at
from napari_stx.methods.assign.learn.likelihood import RATE, WEIGHT, Evidence, Shares, common_scores
from napari_stx.methods.assign.learn.neuropil import Neuropil
from napari_stx.methods.assign.learn.nuclei import NuclearFeatures, first_radius, nuclear_shapes
from napari_stx.methods.assign.learn.pairs import Pairs
from napari_stx.methods.assign.learn.stain import Stain
from napari_stx.model.work import check_cancelled

# The constants were chosen on simulated sections and sheets, and on one real section.
# Of borders: the least, the first guess, the most while ellipsoids move, and the most with bulges.
_SHARPNESS = (4.0, 7.0, 9.0, 16.0)
_FAINTEST = 6.0  # a cell's log weight falls no lower than minus this
_MAX_STRETCH = 0.5
_STEP_SIZE, _GROWTH_STEP = 0.8, 0.6
_OFF_CENTRE = 0.5  # of the cytoplasm's width: how far a cell may lie aside of its nucleus
_MOST_DISPERSED = 2.0  # beyond it, genes alone would place the borders
_LEAST_TRUST = 1.5  # the log weight that a cell has at least from its own nucleus
_FEWEST_COLUMNS, _CHI2_MEDIAN = 30, 0.455
# The prior means and deviations of the features' weights: a nucleus's core and rim, and a stain's.
_FEATURE_MEAN = np.array([3.0, 3.0, 0.0, -1.0, -3.0])
_FEATURE_SD = np.array([2.0, 2.0, 2.0, 2.0, 2.0])
# The deviations of a shape from its prior mean: y, x, size, stretch, z, depth and tilt.
_SD = np.array([0.2, 0.2, 0.12, 0.1, 0.1, 0.2, 0.12, 0.1, 0.1])
# What the data may make of these, as factors. With more, cells grow over those with no nucleus.
_SD_RANGE = (0.3, 0.8)
_BORN_SD = np.array([1.0, 1.0, 0.3, 0.2, 0.2, 1.0, 0.2, 0.15, 0.15])
_BORN_SIZE = -0.1  # most cells with no nucleus are cut


class EllipsoidMixture:
    """One patch's cells, with the pairs, totals and shares of the last E step."""

    def __init__(self, ground: Ground, farthest: float, stain: Stain | None) -> None:
        self.ground, self.farthest, self.stain = ground, farthest, stain
        self.nuclei, self.nuclear_features = len(ground.seeds), NuclearFeatures(ground)
        self.nucleus_shape, self.nucleus_sd = nuclear_shapes(ground)
        self.shape = self.nucleus_shape.copy()
        self.shape[:, SIZE] = np.log(first_radius(ground)) + self.nucleus_shape[:, SIZE] / 2
        self.mean, self.sd, self.sharpness = self.shape.copy(), _SD.copy(), _SHARPNESS[1]
        self.coefficients = _FEATURE_MEAN[: 5 if stain else 2].copy()
        density = ground.molecules / (len(ground) - ground.molecules + 1) + 1e-3
        self.expression = Expression(ground, density)
        self.neuropil = Neuropil(ground, density / 10)
        self.dispersion = 1.0
        """How much more the counts vary about the fit than Poisson's would. It tempers density."""
        self.bulges: Bulges | None = None
        self.pairs = Pairs(
            np.zeros((self.nuclei, 3), np.int64), np.zeros(0, np.uint32), len(ground)
        )
        self.evidence = Evidence(np.zeros((5, 0), np.float32), np.zeros(0, np.float32))
        self.pair_up()

    @property
    def reach(self) -> float:
        """How far a cell's weight counts, in units of its size."""
        return 1 + _FAINTEST / self.sharpness

    def born_mean(self, shape: np.ndarray) -> np.ndarray:
        """The prior mean of cells with no nucleus: the usual cell, somewhat smaller, anywhere."""
        mean = np.zeros_like(shape)
        mean[:, [SIZE, DEPTH]] = self.mean[: self.nuclei, [SIZE, DEPTH]].mean(0)
        mean[:, SIZE] += _BORN_SIZE
        mean[:, CENTRE] = shape[:, CENTRE]
        return mean

    def prior_sd(self, cell: np.ndarray) -> np.ndarray:
        """(cells, 9): the deviations from the prior mean."""
        seeded = np.hypot(self.sd, self.nucleus_sd[np.minimum(cell, self.nuclei - 1)])
        return np.where((cell < self.nuclei)[:, None], seeded, _BORN_SD)

    def keep(self, kept: np.ndarray, reshaped: list[int]) -> None:
        """Keep only these cells, of which some have been `reshaped`."""
        self.shape, self.mean, self.pairs = self.shape[kept], self.mean[kept], self.pairs[kept]
        self.expression.keep(kept, np.zeros(0, int))
        self.pair_up(np.flatnonzero(np.isin(kept, reshaped)))

    def add(self, shape: np.ndarray, types: np.ndarray) -> None:
        """Add cells with no nucleus, of these shapes and types."""
        self.expression.keep(np.arange(len(self.shape)), types)
        self.shape = np.vstack([self.shape, shape])
        self.mean = np.vstack([self.mean, self.born_mean(shape)])
        self.pair_up(np.arange(len(self.shape) - len(shape), len(self.shape)))

    def features(self, pairs: Pairs, cell: np.ndarray, shape: np.ndarray) -> np.ndarray:
        """What the images say of each pair, whose rows are these `cell`s with these shapes."""
        features = np.empty((len(self.coefficients), len(pairs)), np.float32)
        self.nuclear_features.describe(pairs, cell, features)
        if self.stain:
            seeded, centre = cell < self.nuclei, shape[:, CENTRE]
            seeds, radius = self.ground.seeds[cell[seeded]], np.exp(shape[:, SIZE]) / 2
            centre[seeded], radius[seeded] = seeds.centre, seeds.radius
            # Seen from a nucleus, the stain is as it was for any earlier shape.
            known, row = self.evidence.features[2:], np.where(seeded, cell, -1)
            features[2:] = self.pairs.carry(known, row, pairs, np.nan)
            self.stain.describe(pairs, centre, radius, features[2:])
        return features

    def pair_up(self, changed: np.ndarray | None = None) -> None:
        """Find the points near each cell anew, or near those that have `changed`. An E step."""
        rows = np.arange(len(self.shape))
        cell = rows if changed is None else changed
        pairs = ellipsoids.find_pairs(self.ground, self.shape[cell], self.reach, self.farthest)
        features = self.features(pairs, cell, self.shape[cell])
        share = self.expression.shares(pairs, features, cell)
        if changed is not None:
            rows[changed] = len(self.pairs.bounds) + np.arange(len(changed))
            pairs = (self.pairs + pairs)[rows]
            features = np.hstack([self.evidence.features, features])
            share = np.hstack([self.evidence.share, share])
        self.pairs, self.evidence, self.shares = (
            pairs,
            Evidence(features, share),
            Shares(len(pairs)),
        )
        self.e_step()

    def e_step(self) -> None:
        """Share out each molecule and node."""
        check_cancelled()
        self.balls, self.totals = ellipsoids.unit_balls(self.shape), self.neuropil.totals.copy()
        density = self.expression.by_compartment(self.expression.density)
        cells = (self.ground, self.pairs, self.evidence, self.balls, density)
        weights = (self.sharpness, self.coefficients)
        bulge = self.bulges.field if self.bulges else None
        self.shares.fill(*cells, weights, self.dispersion, self.totals, self.pairs.point, bulge)

    def background(self) -> np.ndarray:
        """The neuropil's responsibility for each point."""
        n, totals = self.ground.molecules, self.totals
        return np.r_[self.neuropil.totals[RATE, :n] / totals[RATE, :n], 1 / totals[WEIGHT, n:]]

    def update_genes(self, *, retype: bool = False) -> None:
        """The M step for types, profiles and the neuropil, and an E step."""
        expression, features = self.expression, self.evidence.features
        expression.update_densities(self.shares)
        share = expression.update_genes(self.pairs, features, self.shares, retype=retype)
        self.evidence = Evidence(features, share)
        self.neuropil.update(self.background(), expression)
        self.e_step()

    @cached_property
    def _columns(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each node's quarter of a block, and the molecules and nodes in each quarter."""
        ground, n = self.ground, self.ground.molecules
        y, x = (block_at(ground.zyx, BLOCK / 2) & 1).T
        column, size = 4 * ground.block + 2 * y + x, 4 * len(ground.places)
        return column[n:], np.bincount(column[:n], None, size), np.bincount(column[n:], None, size)

    def update_dispersion(self) -> None:
        """Pearson's residuals in columns a nuclear radius wide, by their median square."""
        (column, molecules, nodes), totals = self._columns, self.totals[:, self.ground.molecules :]
        whole = nodes.reshape(-1, 4).sum(1).repeat(4) / 4
        expected = np.bincount(column, totals[RATE] / totals[WEIGHT], len(nodes))
        expected = expected * whole / nodes.clip(1)
        used = (expected > 2) & (whole == whole.max())
        if used.sum() >= _FEWEST_COLUMNS:
            ratio = np.median((molecules - expected)[used] ** 2 / expected[used]) / _CHI2_MEDIAN
            self.dispersion = float(np.clip(ratio, 1, _MOST_DISPERSED))

    def shape_step(self, cell: np.ndarray) -> Step:
        """The Newton step of these cells."""
        near = (self.ground, self.pairs[cell], self.balls[cell])
        slopes, away = (self.shares.derivative, self.shares.score), (self.shape - self.mean)[cell]
        return ellipsoids.newton_step(*near, slopes, self.sharpness, away, self.prior_sd(cell))

    def update_shapes(self) -> None:
        """One damped step for the shapes, their priors and the densities."""
        cell, n = np.arange(len(self.shape)), self.nuclei
        step = self.shape_step(cell)
        residual = self.shape + step.change - self.mean
        self._update_prior(residual[:n], step.known[:n], self.prior_sd(cell[:n]))
        self.shape += _STEP_SIZE * step.change
        growth = self._update_common()
        self.shape[:, SIZE] += growth
        self.mean[:, SIZE] += growth
        self.shape = self.bounded(self.shape, cell)
        self.mean[n:] = self.born_mean(self.shape[n:])
        self.expression.update_densities(self.shares)

    def update_bulges(self) -> None:
        """One damped step for the cells' departures from their ellipsoids, and an E step."""
        if self.bulges is None:
            fitted = self.shape_step(np.arange(len(self.shape))).known.sum(1)
            self.bulges = Bulges(self.ground, self.pairs, np.exp(self.shape[:, SIZE]), fitted)
        self.bulges.update(self.shares, self.sharpness)
        self.shape[:, SIZE] += self._update_common()
        self.expression.update_densities(self.shares)
        self.e_step()

    def bounded(self, shape: np.ndarray, cell: np.ndarray) -> np.ndarray:
        """Shapes that are no needles, and that stay around their nuclei."""
        for terms in (STRETCH, TILT):
            shape[:, terms] = _clip_norm(shape[:, terms], _MAX_STRETCH)
        shape[:, SIZE] = shape[:, SIZE].clip(-0.7, max(np.log(self.farthest), -0.7))
        shape[:, DEPTH] = shape[:, DEPTH].clip(-1, 1.5)
        rows = np.flatnonzero(cell < self.nuclei)
        own, nucleus = shape[rows], self.nucleus_shape[cell[rows]]
        own[:, SIZE] = np.maximum(own[:, SIZE], nucleus[:, SIZE])
        room = (np.exp(own[:, SIZE]) - np.exp(nucleus[:, SIZE]))[:, None] * _OFF_CENTRE + 0.2
        own[:, :2] = nucleus[:, :2] + _clip_norm(own[:, :2] - nucleus[:, :2], room)
        shape[rows] = own
        return shape

    def _update_prior(self, residual: np.ndarray, known: np.ndarray, sd: np.ndarray) -> None:
        """Learn what nuclei and types predict of the shapes, and how well."""
        mean = self.mean[: self.nuclei]
        sizes = np.column_stack([self.expression.types[: self.nuclei], self.nucleus_shape[:, SIZE]])
        mean[:, SIZE] += _ridge_step(sizes, residual[:, SIZE], known[:, SIZE])
        mean[:, DEPTH] += _ridge_step(np.ones((len(sd), 1)), residual[:, DEPTH], known[:, DEPTH])
        design, *terms = (one[:, STRETCH].ravel() for one in (self.nucleus_shape, residual, known))
        mean[:, STRETCH] += _ridge_step(design[:, None], *terms).reshape(-1, 2)
        mean[:, DEPTH] = mean[:, DEPTH].clip(-0.5, 1.5)
        # A fixed point of the marginal likelihood, held back where cells are few or faint.
        ratio = np.sqrt((((residual / sd) ** 2).sum(0) + 20) / (known.sum(0) + 20))
        self.sd = np.clip(self.sd * ratio, *np.multiply.outer(_SD_RANGE, _SD))

    def _update_common(self) -> float:
        """A step for the sharpness and the features' weights. Returns one for all cells' size.

        Only the neuropil resists when all cells grow together, which no one cell's step can tell.
        """
        gradient, information = common_scores(self.pairs, self.evidence, self.shares)
        scale = np.r_[self.sharpness, self.sharpness, np.ones(len(self.coefficients))]
        information = information * np.outer(scale, scale)
        information[2:4, :2] = information[:2, 2:4] = 0
        n = len(self.coefficients)
        precision = np.r_[30, 10, _FEATURE_SD[:n] ** -2]
        away = np.r_[0, 0, self.coefficients - _FEATURE_MEAN[:n]]
        step = np.linalg.solve(
            information + np.diag(precision), gradient * scale - precision * away
        )
        sharpness = self.sharpness * np.exp(np.clip(step[1], -0.2, 0.2))
        sharpest = _SHARPNESS[2 if self.bulges is None else 3]
        self.sharpness = float(np.clip(sharpness, _SHARPNESS[0], sharpest))
        self.coefficients += _STEP_SIZE * step[2:].clip(-1, 1)
        self.coefficients[:2] = self.coefficients[:2].clip(_LEAST_TRUST)
        return float(np.clip(_GROWTH_STEP * step[0], -0.1, 0.1))


def _clip_norm(vectors: np.ndarray, length: np.ndarray | float) -> np.ndarray:
    return vectors * np.minimum(1, length / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-9))


def _ridge_step(design: np.ndarray, residual: np.ndarray, known: np.ndarray) -> np.ndarray:
    """The change of a linear prediction after a cautious Newton step."""
    hessian = design.T @ (design * known[:, None]) + np.eye(design.shape[1])
    return _STEP_SIZE * (design @ np.linalg.solve(hessian, design.T @ residual)).clip(-0.25, 0.25)
