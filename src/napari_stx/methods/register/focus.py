"""Each image's offset and tilt in z, from the depths of spots and the focus of stains."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from napari_stx.methods.register.bundle_adjustment import BundleAdjustment, Pairs
from napari_stx.methods.register.features import FOCUS_BLOCKS, Features
from napari_stx.methods.register.normal_equations import normal_equations
from napari_stx.model.experiment import Image
from napari_stx.model.warp import interpolate

MOST_MISSED = 0.25
"""The share of the tissue's depth that a gene's only image may lack, and still count."""

_PAIRS = 20_000
_FIXED = 1e-4  # the standard deviation, in planes, of what may not move
_OUTLYING = 1.5  # planes: between coarse planes, true partners differ by up to one
_SLIGHT = 0.15  # planes at the tile's edge: a lesser tilt is not worth resampling for
_LANDMARKS = 30  # those of one stain overlap, and count as this many at most


def fit_focus(
    fit: BundleAdjustment, pairs: Pairs, features: Mapping[Image, Features]
) -> np.ndarray:
    """The plane of each image at which plane 0 of the first lies, by robust least squares.

    The result is (image, 3), for the three terms of `AffineModel.basis`.
    """
    model = fit.model
    count, planes = len(model.images), max(len(found.focus) for found in features.values())
    if planes < 3:
        return np.zeros((count, 3))
    a, b, y, x, steps, weight = np.r_[
        _spot_steps(fit, pairs, features), _stain_steps(fit, features)
    ].T
    a, b, basis = a.astype(int), b.astype(int), model.basis(np.c_[y, x])
    rounds = np.tile([planes, planes / 4, planes / 4], (len(model.rounds), 1))
    channels = np.tile([planes / 4, 0.5, 0.5], (len(model.channels), 1))
    rounds[model.rounds.index(next(iter(fit.start.rounds)))] = channels[0] = _FIXED
    prior_sd = np.r_[rounds.ravel(), np.full(count, 0.1), channels.ravel()]
    starts = np.r_[0 : model.own.start : 3, model.chromatic.start : model.chromatic.stop : 3]
    tilts = np.c_[starts + 1, starts + 2]
    rows, left = np.zeros((count, 3)), steps
    ends = np.arange(len(a)), np.arange(len(a), 2 * len(a)), np.r_[b, a], np.r_[basis, basis]

    def solve(scale: float) -> tuple[np.ndarray, np.ndarray]:
        precision = 4 * weight / (1 + (left / scale) ** 2) ** 2
        normal, gradient = normal_equations(
            *ends, steps[:, None], precision, np.ones(len(a)), count
        )
        hessian = model.design.T @ normal @ model.design + np.diag(prior_sd**-2)
        covariance = np.linalg.inv(hessian)
        scatter = np.sqrt(precision @ left**2 / (weight.sum() + 1e-9))
        return covariance @ model.design.T @ gradient[:, 0], np.sqrt(np.diag(covariance)) * scatter

    for iteration, scale in enumerate([*np.geomspace(planes, _OUTLYING, 5), *[_OUTLYING] * 3]):
        values, errors = solve(scale)
        rows = (model.design @ values).reshape(-1, 3)
        left = steps - np.einsum("ij,ij->i", rows.take(b, axis=0) - rows.take(a, axis=0), basis)
        if iteration == 5:
            size, error = (np.hypot(*one[tilts].T) for one in (values, errors))
            prior_sd[tilts[size < np.maximum(3 * error, _SLIGHT)]] = _FIXED
    values[prior_sd == _FIXED] = 0
    rows = (model.design @ values).reshape(-1, 3)
    aligned = np.array([image.round in fit.start.rounds for image in model.images])
    return (rows - rows[aligned.argmax()]) * aligned[:, None]


def missed_depth(
    fit: BundleAdjustment, features: Mapping[Image, Features], rows: np.ndarray, points: np.ndarray
) -> np.ndarray:
    """(image, points): the share of the spots' depth that a drift of focus takes out of a stack.

    `rows` is from `fit_focus`, and `points` are (y, x) in the fitted frame.
    """
    model = fit.model
    planes = _planes(fit, features)
    signal = np.array([image.role == "signal" for image in model.images]) & (planes > 2)
    mine = np.flatnonzero(signal[fit.image[: fit.spots]] & np.isfinite(fit.depth[: fit.spots]))
    if not len(mine):
        return np.zeros((len(rows), len(points)))
    dz = (rows[fit.image[mine]] * model.basis(fit.placed[mine])).sum(1)
    z = np.arange(planes.max())
    spots = np.histogram(fit.depth[mine] - dz, len(z), (-0.5, len(z) - 0.5))[0]

    last = planes[:, None] - 1

    def beyond(shifts: np.ndarray) -> np.ndarray:
        """(planes, image, points)."""
        return (np.abs(z[:, None, None] + shifts - last / 2) > last / 2 + 0.5) & (
            z[:, None, None] <= last
        )

    density = spots / np.maximum((~beyond(rows[:, :1]))[:, signal, 0].sum(1), 1)
    missed = np.einsum(
        "z,zip->ip", density / (density.sum() + 1e-9), beyond(rows @ model.basis(points).T)
    )
    return missed * signal[:, None]


def _planes(fit: BundleAdjustment, features: Mapping[Image, Features]) -> np.ndarray:
    return np.array([len(features[i].focus) if i in features else 0 for i in fit.model.images])


def _spot_steps(
    fit: BundleAdjustment, pairs: Pairs, features: Mapping[Image, Features]
) -> np.ndarray:
    """Rows of two images, y, x, how many planes further up the second has a spot, and a weight."""
    # A spot that is brightest at the end of a stack may lie anywhere beyond it.
    inside = (fit.depth > 0) & (fit.depth < _planes(fit, features)[fit.image] - 1)
    known = np.flatnonzero(inside[pairs.a] & inside[pairs.b] & (pairs.posterior > 0.1))
    known = known[:: len(known) // _PAIRS + 1]
    a, b = pairs.a[known], pairs.b[known]
    steps = fit.depth[b] - fit.depth[a]
    weight = pairs.posterior[known] * fit.glass_weight(a, b)
    return np.c_[fit.image[a], fit.image[b], fit.placed[a], steps, weight]


def _stain_steps(fit: BundleAdjustment, features: Mapping[Image, Features]) -> np.ndarray:
    """The same for landmarks, from how the contrast around each changes with the plane."""
    model, rows = fit.model, [np.zeros((0, 6))]
    for moving, fixed, marks in fit.start.landmarks:
        maps = features[fixed].focus, features[moving].focus
        if moving.round != fixed.round and len(maps[0]) == len(maps[1]) > 2:
            profiles = [
                interpolate(one, *(points / model.shape * FOCUS_BLOCKS - 0.5).T)
                for one, points in zip(maps, (marks.fixed, marks.moving), strict=True)
            ]
            count = len(marks.fixed)
            ends = np.tile([model.images.index(fixed), model.images.index(moving)], (count, 1))
            weight = np.full(count, min(_LANDMARKS / count, 1) / _LANDMARKS**0.5)
            rows.append(np.c_[ends, marks.fixed, _profile_shifts(*profiles), weight])
    return np.concatenate(rows)


def _profile_shifts(fixed: np.ndarray, moving: np.ndarray) -> np.ndarray:
    """How many planes further up each column of (planes, places) contrasts lies in `moving`.

    Padding has no contrast.
    """
    planes = len(fixed)
    shifts = np.linspace(-0.4, 0.4, 81) * planes
    at = np.arange(planes) + shifts[:, None]
    below = at.astype(int).clip(0, planes - 2)
    share = (at - below)[..., None]
    moved = moving[below] * (1 - share) + moving[below + 1] * share  # (shifts, planes, places)
    seen = (share >= 0) & (share <= 1) & (fixed > 0) & (moving[below] > 0) & (moving[below + 1] > 0)
    norms = np.sqrt((seen * fixed**2).sum(1) * (seen * moved**2).sum(1))
    correlations = (seen * fixed * moved).sum(1) / (norms + 1e-300)
    # Any few planes correlate well.
    correlations *= seen.sum(1) >= np.maximum(
        np.minimum((fixed > 0).sum(0), (moving > 0).sum(0)) // 2, 2
    )
    return shifts[(correlations - 1e-3 * (shifts[:, None] / planes) ** 2).argmax(0)]
