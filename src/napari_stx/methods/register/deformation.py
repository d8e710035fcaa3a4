"""Smooth deformation: a Gaussian process on a grid, as stiff as held-out residuals ask."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np

from napari_stx.model.warp import interpolate

WORTHWHILE_PX = 0.15
"""A deformation with a smaller root mean square is left out."""

_STRAIN = 0.04  # the most that tissue is expected to stretch


def grid(shape: tuple[int, int]) -> tuple[int, tuple[int, int]]:
    """The distance between nodes, and their rows and columns."""
    step = max(12, -(-max(shape) // 48))
    return step, (-(-shape[0] // step) + 1, -(-shape[1] // step) + 1)


@dataclass
class Bend:
    """One round's shifts, (2, rows, columns). They stay zero until residuals call for more."""

    shifts: np.ndarray
    step: int
    length: float = 0.0
    """The distance in nodes over which shifts are alike; 0 while there is no deformation."""

    def at(self, points: np.ndarray) -> np.ndarray:
        """The shifts at (y, x) points."""
        return interpolate(self.shifts, *(points.T / self.step)).T

    def update(
        self,
        points: np.ndarray,
        residuals: np.ndarray,
        precision: np.ndarray,
        shortest: float,
        tune: bool,
    ) -> None:
        """Take up what is smooth in the residuals; with `tune`, try another stiffness too.

        The deformation has no detail finer than `shortest` pixels.
        """
        shape = self.shifts.shape[1:]
        node = np.ravel_multi_index(tuple(np.rint(points.T / self.step).astype(int)), shape, "clip")
        weight, *sums = (
            np.bincount(node, values, shape[0] * shape[1]).reshape(shape).astype(float)
            for values in (precision, *(residuals.T * precision))
        )
        certainty, size = _foreseeable(weight, np.array(sums))
        if not self.length:
            if certainty < 4 or size * 2**0.5 < WORTHWHILE_PX:
                return
            self.length = max(shape) / 8
        pulls = self.shifts * weight + sums
        size = max(size, np.sqrt(np.mean(self.shifts**2)), WORTHWHILE_PX) * 1.5
        lengths = self.length * np.array([1, 1.35, 1 / 1.35] if tune else [1])
        lengths = np.maximum(
            np.minimum(lengths, max(shape)), max(max(shape) / 16, shortest / self.step)
        )
        priors = [(one, min(size, _STRAIN * one * self.step)) for one in dict.fromkeys(lengths)]
        if len(priors) > 1:
            priors.sort(key=lambda prior: _held_out(weight, pulls, *prior))
        self.length = priors[0][0]
        self.shifts = _without_affine(_smooth(weight, pulls, *priors[0]), weight)


def _without_affine(shifts: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Leave to the affine map what it can do, or the two would creep apart and cancel."""
    basis = np.r_[np.ones((1, weight.size)), np.indices(weight.shape).reshape(2, -1)].T
    root = np.sqrt(weight.reshape(-1, 1))
    amounts = np.linalg.lstsq(basis * root, shifts.reshape(2, -1).T * root)[0]
    return shifts - (basis @ amounts).T.reshape(shifts.shape)


def _foreseeable(weight: np.ndarray, sums: np.ndarray) -> tuple[float, float]:
    """How well each node's residual is foretold by its neighbours': as a z score, and in pixels."""

    def around(values: np.ndarray) -> np.ndarray:
        return cv2.boxFilter(values, -1, (5, 5), normalize=False, borderType=0) - values

    products = np.sum([part * around(part) for part in sums], axis=0)
    chance = np.sqrt(2 * abs(np.sum([part**2 * around(part**2) for part in sums])))
    variance = products.sum() / ((weight * around(weight)).sum() + 1e-12)
    return products.sum() / (chance + 1e-12), float(np.sqrt(max(variance, 0)))


def _held_out(weight: np.ndarray, pulls: np.ndarray, length: float, size: float) -> float:
    """The error on the white nodes of a chessboard, of a fit to the black ones."""
    black = np.indices(weight.shape).sum(0) % 2
    fit = _smooth(weight * black, pulls * black, length, size)
    return float(((weight * fit**2 - 2 * pulls * fit) * (1 - black)).sum())


def _smooth(weight: np.ndarray, pulls: np.ndarray, length: float, size: float) -> np.ndarray:
    down, across = (_modes(count, length) for count in weight.shape)
    m, n = down.shape[1], across.shape[1]
    pairs = [(u[:, :, None] * u[:, None, :]).reshape(len(u), -1) for u in (down, across)]
    normal = (pairs[0].T @ weight @ pairs[1]).reshape(m, m, n, n).transpose(0, 2, 1, 3)
    normal = normal.reshape(m * n, m * n) + np.eye(m * n) / size**2
    amounts = np.linalg.solve(normal, (down.T @ pulls @ across).reshape(2, -1).T)
    return down @ amounts.T.reshape(2, m, n) @ across.T


@lru_cache(maxsize=64)
def _modes(count: int, length: float) -> np.ndarray:
    """A square root of the Gaussian covariance along one axis, without its faint modes."""
    nodes = np.arange(count) / length
    values, vectors = np.linalg.eigh(np.exp(-0.5 * np.subtract.outer(nodes, nodes) ** 2))
    kept = values > 1e-3 * values[-1]
    return vectors[:, kept] * np.sqrt(values[kept])
