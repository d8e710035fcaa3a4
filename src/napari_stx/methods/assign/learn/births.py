"""Cells with no nucleus, born where one explains the molecules far better than the present fit."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from napari_stx.methods.assign.learn import ellipsoids
from napari_stx.methods.assign.learn.ellipsoid_mixture import EllipsoidMixture
from napari_stx.methods.assign.learn.ellipsoids import CENTRE, SIZE, TERMS
from napari_stx.methods.assign.learn.likelihood import log_likelihood
from napari_stx.methods.assign.learn.pairs import Pairs, span
from napari_stx.methods.assign.learn.trials import FEWEST, Trials, cost
from napari_stx.model.jit import kernel

_SCAN_MOLECULES = 12.0  # in a ball, at the cells' usual density
_SCAN_RADII = (0.6, 1.5)  # nuclear radii
_PROMISING = 3.0  # the log likelihood ratio in a ball


@dataclass(frozen=True, eq=False)
class Scan:
    """Overlapping balls all over the molecules, in which a misfit is looked for."""

    shape: np.ndarray
    pairs: Pairs


def lay_scan(model: EllipsoidMixture) -> Scan:
    """Balls that are just large enough to tell one type from another."""
    ground = model.ground
    volume = _SCAN_MOLECULES / model.expression.usual_density * ground.node_volume
    radius = float(np.clip((volume / 3) ** (1 / (2 + ground.deep)), *_SCAN_RADII))
    voxel = (ground.zyx[: ground.molecules].T / (radius * 0.8)).astype(np.int64)
    middles = np.sort(np.unique(np.ravel_multi_index(voxel, voxel.max(1) + 1), True)[1])
    shape = np.zeros((len(middles), TERMS))
    shape[:, CENTRE], shape[:, SIZE] = ground.zyx[middles], np.log(radius)
    return Scan(shape, ellipsoids.find_pairs(ground, shape, 1))


def give_birth(model: EllipsoidMixture, scan: Scan) -> None:
    """Add the cells that are worth their cost, and no two in one place."""
    shape, types = _propose(model, scan)
    if not len(shape):
        return
    cell = np.full(len(shape), len(model.shape))
    pairs = ellipsoids.find_pairs(model.ground, shape, 1.5 * model.reach, model.farthest)
    trial = Trials(model, pairs, shape, cell, types).fit(model.totals.take(pairs.point, 1), shape)
    good = (trial.evidence > cost(model)) & (trial.molecules >= FEWEST)
    rows = np.flatnonzero(good)[np.argsort(-trial.evidence[good], kind="stable")]
    rows = rows[_apart(trial.shape[rows][:, CENTRE], np.exp(trial.shape[rows, SIZE]))]
    if len(rows):
        model.add(trial.shape[rows], types[rows])


def _propose(model: EllipsoidMixture, scan: Scan) -> tuple[np.ndarray, np.ndarray]:
    """Balls in which one type at its usual density beats the present fit, and those types."""
    expression = model.expression
    shares, density = expression.type_profiles * expression.preference[0], expression.type_density
    by_genes = np.log(shares.T / shares.sum(1) + 1e-12) + np.log(density) / model.dispersion
    terms = np.vstack([by_genes, -density / model.dispersion], dtype=np.float32)
    pairs, best = scan.pairs, np.empty(len(scan.shape))
    types = _scan(model.ground.gene, pairs.bounds, pairs.point, terms.copy(), best)
    best -= log_likelihood(pairs, model.totals, pairs.point, model.dispersion)
    rows = np.flatnonzero(best > _PROMISING)
    rows = rows[np.argsort(-best[rows], kind="stable")]
    rows = rows[_apart(scan.shape[rows][:, CENTRE], 1.5 * np.exp(scan.shape[rows, SIZE]))]
    shape = scan.shape[rows]
    shape[:, SIZE] += np.log(1.2)
    return shape, types[rows]


def _apart(centre: np.ndarray, radius: np.ndarray) -> np.ndarray:
    """Non-maximum suppression, for places in falling order of merit."""
    kept = np.ones(len(centre), bool)
    for row, near in enumerate(KDTree(centre).query_ball_point(centre, radius)):
        if kept[row] and len(near) > 1:
            kept[[other for other in near if other > row]] = False
    return kept


@kernel(fastmath=True)
def _scan(
    gene: np.ndarray,
    bounds: np.ndarray,
    point: np.ndarray,
    terms: np.ndarray,  # (genes + 1, types): the log likelihood of a molecule, and last of a node
    best: np.ndarray,  # out: that of each ball
) -> np.ndarray:
    """The likeliest type in each ball."""
    types, total = np.empty(len(bounds), np.int64), np.empty(terms.shape[1], np.float32)
    for c in range(len(bounds)):
        for k in range(len(total)):
            total[k] = terms[-1, k] * (bounds[c, 2] - bounds[c, 1])
        for p in span(bounds[c, 0], bounds[c, 1]):
            g = gene[point[p]]
            for k in range(len(total)):
                total[k] += terms[g, k]
        likeliest = 0
        for k in range(len(total)):
            likeliest = k if total[k] > total[likeliest] else likeliest
        types[c], best[c] = likeliest, total[likeliest]
    return types
