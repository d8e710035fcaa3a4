"""Fitting one patch: the order in which shapes, genes, births and deaths take their turns."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.spatial import KDTree

from napari_stx.methods.assign.learn.births import give_birth, lay_scan
from napari_stx.methods.assign.learn.deaths import cull
from napari_stx.methods.assign.learn.ellipsoid_mixture import EllipsoidMixture
from napari_stx.methods.assign.learn.ellipsoids import SIZE
from napari_stx.methods.assign.learn.ground import lay_ground
from napari_stx.methods.assign.learn.stain import Stain
from napari_stx.methods.assign.seeds import Points, Seeds, centroids
from napari_stx.model.raster import Raster
from napari_stx.model.tasks import Arrays

_LEANING = 1.4  # in depth, a near tie with the neuropil goes to the cell; set on simulated sections
_SLIGHT = 0.01  # a responsibility that cannot win
_ROUNDS = (4, 6)  # of genes and shapes: the fewest, and the most while cells still change in size
_SETTLED = 0.06  # the mean change of their log sizes in a round; sections end at 0.01 to 0.04
# What the posterior cannot know, from simulated sections with all nuclei and with a fifth removed:
_BLURRED, _BLURRED_IF_ALIKE = 0.7, 0.5  # of the borders' sharpness
_TOSS_UP = 0.65  # what blurring leaves of a posterior at least
_MISDRAWN = 0.05  # the chance that a cell with no nucleus is two, or part of one
_UNFOUND = 0.02  # the chance that what seems neuropil is a cell too faint to find
# In a projection, the molecules of unseen cells for each that is seen over another's nucleus.
_STACKED, _MOST_STACKED = 4.0, 0.15


def fit_patch(
    points: Points,
    nucleus: np.ndarray,
    seeds: Seeds,
    max_reach: float,
    strictly: bool,
    births: bool,
    stain: Raster | None,
) -> Arrays:
    """Each molecule's likeliest cell (-1 for none), and its probability.

    Cells with no nucleus are numbered after the seeds. A cell reaches `max_reach` from its own
    centre, and if `strictly` no farther from any nucleus.
    """
    points, seeds = _with_depth(points, seeds, nucleus)
    cell, probability = nucleus.copy(), np.ones(len(points), np.float32)
    ground = lay_ground(points, nucleus, seeds) if len(seeds) else None
    if ground is not None and ground.molecules:
        evidence = Stain(ground, stain) if stain else None
        model = EllipsoidMixture(ground, max_reach / seeds.usual_radius, evidence)
        _fit(model, births)
        cell[ground.source], posterior = _decide(model)
        probability[ground.source] = posterior * _trust(model, cell[ground.source], births)
        if strictly:
            far = (KDTree(seeds.centre).query(points.zyx)[0] >= max_reach) & (nucleus < 0)
            cell[far], probability[far] = -1, 1
    return {"cell": cell, "probability": probability}


def _with_depth(points: Points, seeds: Seeds, nucleus: np.ndarray) -> tuple[Points, Seeds]:
    """Use z over a flat mask too. Each nucleus then starts at the depth of the molecules on it."""
    if seeds.half_depth.any():
        return points, seeds
    zyx, centre = points.zyx.copy("F"), seeds.centre.copy()
    z, known = zyx[:, 0], np.isfinite(zyx[:, 0])
    if known.any() and np.ptp(z[known]):
        z[~known] = middle = np.median(z[known])
        depth, size = centroids(zyx[:, :1], nucleus, len(seeds))
        centre[:, 0] = np.where(size > 0, depth[:, 0], middle)
    else:
        z[:] = 0
    return replace(points, zyx=zyx), replace(seeds, centre=centre)


def _fit(model: EllipsoidMixture, births: bool) -> None:
    scan = None
    for turn in range(1, _ROUNDS[1] + 1):
        size = model.shape[: model.nuclei, SIZE].copy()
        model.update_genes(retype=turn % 2 == 1)
        model.update_shapes()
        model.e_step()
        model.update_shapes()
        model.pair_up()
        model.update_dispersion()
        cull(model)
        settled = abs(model.shape[: model.nuclei, SIZE] - size).mean() < _SETTLED
        if turn == _ROUNDS[1] or (turn >= _ROUNDS[0] and settled):
            break
        if births:
            give_birth(model, scan := scan or lay_scan(model))
    model.update_genes()
    model.update_shapes()
    model.pair_up()
    for steps in (2, 3):
        model.update_genes()
        for _ in range(steps):
            model.update_bulges()


def _decide(model: EllipsoidMixture) -> tuple[np.ndarray, np.ndarray]:
    """Each molecule's cell and its posterior."""
    pairs, molecules = model.pairs, model.ground.molecules
    rows = np.flatnonzero((pairs.point < molecules) & (model.shares.responsibility > _SLIGHT))
    point, cell = pairs.point[rows].astype(np.intp), pairs.spread(np.arange(len(model.shape)))[rows]
    background, responsibility = model.background()[:molecules], model.shares.responsibility[rows]
    best, winner = np.zeros_like(background), np.full(molecules, -1)
    np.maximum.at(best, point, responsibility)
    wins = responsibility == best[point]
    winner[point[wins]] = cell[wins]
    winner[background > best * (_LEANING if model.ground.deep else 1)] = -1
    # The posterior takes the borders as known. Blurring them allows for their own error.
    model.sharpness *= _BLURRED if model.expression.has_types else _BLURRED_IF_ALIKE
    model.e_step()
    blurred, own = background.copy(), cell == winner[point]
    blurred[point[own]] = model.shares.responsibility[rows[own]]
    return winner, np.maximum(blurred, np.where(winner < 0, 0, best.clip(max=_TOSS_UP)))


def _trust(model: EllipsoidMixture, winner: np.ndarray, births: bool) -> np.ndarray:
    """The chance that the cells around each molecule are the ones that were fitted."""
    trust = np.where(winner >= model.nuclei, 1 - _MISDRAWN, 1 - _UNFOUND * births * (winner < 0))
    pairs = model.pairs
    nuclear = model.evidence.features[:2].sum(0) @ (pairs.point < model.ground.molecules)
    if model.ground.deep or not nuclear:
        return trust
    elsewhere = 1 - model.shares.tally[:, 0, 1].sum() / nuclear
    return trust * (1 - min(_STACKED * elsewhere, _MOST_STACKED))
