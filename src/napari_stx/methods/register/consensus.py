"""What tiles have in common: chromatic aberration, and each round's move of the slide."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from napari_stx.methods.register.affine_model import AffineModel
from napari_stx.model.tasks import Arrays


def pool_chromatic(
    fits: Sequence[Arrays], model: AffineModel, unit: float
) -> tuple[np.ndarray, np.ndarray]:
    """The channels' rows that suit all tiles, and their standard errors.

    A tile that disagrees with most counts for less.
    """
    estimates = np.array([fit["values"][model.chromatic] for fit in fits])
    precisions = np.array([fit["chromatic_precision"] for fit in fits])
    prior, weight = np.diag(model.chromatic_prior(unit)), np.ones(len(fits))
    for _ in range(5):
        weighted = precisions * weight[:, None, None]
        chromatic = np.linalg.solve(weighted.sum(0) + prior, (weighted @ estimates).sum(0))
        apart = estimates - chromatic
        misfit = (apart * (precisions @ apart)).sum((1, 2))
        weight = 1 / (1 + np.abs(misfit) / (4 * np.median(np.abs(misfit)) + chromatic.size))
    return chromatic, np.sqrt(np.abs(np.diag(np.linalg.inv(weighted.sum(0) + prior))))


def with_chromatic(fit: Arrays, model: AffineModel, chromatic: np.ndarray) -> np.ndarray:
    """A tile's rows as they would have been fitted, had the channels' rows been known."""
    own = fit["values"]
    change = fit["sensitivity"] @ (chromatic - own[model.chromatic])
    return np.r_[own[: model.chromatic.start] + change, chromatic]


def fill_rounds(rounds: np.ndarray, aligned: np.ndarray, origins: np.ndarray) -> np.ndarray:
    """Give rounds that a tile could not align the move that the other tiles suggest there.

    `rounds` is (tile, round, 3, 2) and `aligned` is (tile, round). A rotation of the slide makes
    the move a linear function of the tile's place.
    """
    places = np.c_[np.ones(len(origins)), (origins - origins.mean(0)) / (np.ptp(origins) + 1)]
    expected = np.zeros_like(rounds)
    for index in np.flatnonzero(~aligned.all(0) | ~aligned[:, 0].all()):
        known = aligned[:, index] & aligned[:, 0]
        if known.any():
            moves = (rounds[known, index] - rounds[known, 0]).reshape(-1, 6)
            expected[:, index] = (places @ _trend(places[known], moves)).reshape(-1, 3, 2)
    seeds = np.arange(len(rounds)), aligned.argmax(1)
    expected += (rounds[seeds] - expected[seeds])[:, None]
    return np.where(aligned[..., None, None], rounds, expected)


def _trend(places: np.ndarray, moves: np.ndarray) -> np.ndarray:
    trend = np.r_[[np.median(moves, axis=0)], np.zeros((2, 6))]
    for _ in range(5 * (len(moves) > 3)):
        errors = np.linalg.norm(moves - places @ trend, axis=1)
        weighted = places.T / (1 + (errors / (2 * np.median(errors) + 0.1)) ** 2)
        trend = np.linalg.solve(weighted @ places + np.diag([0, 0.01, 0.01]), weighted @ moves)
    return trend
