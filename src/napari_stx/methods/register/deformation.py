"""A deformation field: a Gaussian process on a grid, with a cross-validated length scale."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np

from napari_stx.model.jit import kernel

WORTHWHILE_PX = 0.15
"""A deformation with a smaller root mean square is left out."""

_STRAIN = 0.04  # the most that tissue is expected to stretch


def grid(shape: tuple[int, int]) -> tuple[int, tuple[int, int]]:
    """The distance between nodes, and their rows and columns."""
    step = max(12, -(-max(shape) // 48))
    return step, (-(-shape[0] // step) + 1, -(-shape[1] // step) + 1)


def shifts_at(shifts: np.ndarray, step: int, points: np.ndarray) -> np.ndarray:
    """Bilinear (2, rows, columns) shifts at (y, x) points, flat beyond the outer nodes."""
    shifts, points = (np.require(one, float, ["C", "W"]) for one in (shifts, points))
    found = np.empty_like(points)
    _interpolate(shifts, 1 / step, points, found)
    return found


@kernel
def _interpolate(shifts: np.ndarray, scale: float, points: np.ndarray, found: np.ndarray) -> None:
    _, rows, columns = shifts.shape
    for p in range(len(points)):
        y = min(max(points[p, 0] * scale, 0.0), rows - 1.0)
        x = min(max(points[p, 1] * scale, 0.0), columns - 1.0)
        top, left = min(max(int(y), 0), rows - 2), min(max(int(x), 0), columns - 2)
        down, across = y - top, x - left
        for axis in range(2):
            upper, lower = shifts[axis, top, left], shifts[axis, top + 1, left]
            upper += across * (shifts[axis, top, left + 1] - upper)
            lower += across * (shifts[axis, top + 1, left + 1] - lower)
            found[p, axis] = upper + down * (lower - upper)


@kernel
def sum_on_nodes(
    chosen: np.ndarray,
    own: np.ndarray,
    other: np.ndarray,
    precision: np.ndarray,
    firm: np.ndarray,
    placed: np.ndarray,
    nodes: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add the `chosen` pairs' `firm` precisions and their pulls in y and x to (3, nodes) `sums`.

    A pair pulls its `own` point toward the `other`. Each point has a place, and one of the `nodes`.
    """
    for p in chosen:
        a, b = own[p], other[p]
        sums[0, nodes[a]] += firm[p]
        for axis in range(2):
            sums[1 + axis, nodes[a]] += precision[p] * (placed[b, axis] - placed[a, axis])


@dataclass
class DeformationField:
    """One round's shifts, (2, rows, columns). They stay zero until residuals call for more."""

    shifts: np.ndarray
    step: int
    length: float = 0.0
    """The distance in nodes over which shifts are alike; 0 while there is no deformation."""

    def stiffen(self) -> None:
        """Forget fine detail at the next update, so that it bridges the parts without pairs."""
        self.length = self.length and max(self.length, max(self.shifts.shape[1:]) / 8)

    def nearest(self, points: np.ndarray) -> np.ndarray:
        """The flat index of the node that is nearest to each (y, x) point."""
        places = np.rint(points.T / self.step).astype(int)
        return np.ravel_multi_index(tuple(places), self.shifts.shape[1:], "clip")

    def update(self, on_nodes: np.ndarray, shortest: float, tune: bool) -> None:
        """Take up what is smooth in the residuals; with `tune`, try another stiffness too.

        `on_nodes` is from `sum_on_nodes`. No detail is finer than `shortest` pixels.
        """
        shape = self.shifts.shape[1:]
        weight, sums = on_nodes[0].reshape(shape), on_nodes[1:].reshape(2, *shape)
        z_score, size = _autocorrelation(weight, sums)
        if not self.length:
            if z_score < 4 or size * 2**0.5 < WORTHWHILE_PX:
                return
            self.length = max(shape) / 8
        total = self.shifts * weight + sums
        size = max(size, np.sqrt(np.mean(self.shifts**2)), WORTHWHILE_PX) * 1.5
        lengths = self.length * np.array([1, 1.35, 1 / 1.35] if tune else [1])
        least = max(max(shape) / 16, shortest / self.step)
        lengths = np.maximum(np.minimum(lengths, max(shape)), least)
        priors = [(one, min(size, _STRAIN * one * self.step)) for one in dict.fromkeys(lengths)]
        if len(priors) > 1:
            priors.sort(key=lambda prior: _held_out_error(weight, total, *prior))
        self.length = priors[0][0]
        self.shifts = _without_affine(_posterior_mean(weight, total, *priors[0]), weight)


def _without_affine(shifts: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Leave to the affine map what it can do, or the two would creep apart and cancel."""
    basis = _affine_basis(weight.shape)
    weighted = basis * weight.ravel()
    coefficients = np.linalg.lstsq(weighted @ basis.T, weighted @ shifts.reshape(2, -1).T)[0]
    return shifts - (coefficients.T @ basis).reshape(shifts.shape)


@lru_cache(maxsize=8)
def _affine_basis(shape: tuple[int, ...]) -> np.ndarray:
    return np.r_[np.ones((1, shape[0] * shape[1])), np.indices(shape).reshape(2, -1)]


def _autocorrelation(weight: np.ndarray, sums: np.ndarray) -> tuple[float, float]:
    """How well its neighbours predict each node's residual: as a z score, and in pixels."""

    def around(values: np.ndarray) -> np.ndarray:
        return cv2.boxFilter(values, -1, (5, 5), normalize=False, borderType=0) - values

    products = np.sum([part * around(part) for part in sums], axis=0)
    null_sd = np.sqrt(2 * abs(np.sum([part**2 * around(part**2) for part in sums])))
    variance = products.sum() / ((weight * around(weight)).sum() + 1e-12)
    return products.sum() / (null_sd + 1e-12), float(np.sqrt(max(variance, 0)))


def _held_out_error(weight: np.ndarray, sums: np.ndarray, length: float, size: float) -> float:
    """The error on the white nodes of a chessboard, of a fit to the black ones."""
    black = np.zeros_like(weight)
    black[::2, 1::2] = black[1::2, ::2] = 1
    fit = _posterior_mean(weight * black, sums * black, length, size)
    return float(((weight * fit**2 - 2 * sums * fit) * (1 - black)).sum())


def _posterior_mean(weight: np.ndarray, sums: np.ndarray, length: float, size: float) -> np.ndarray:
    """The (2, rows, columns) shifts, from each node's precision and its weighted `sums`."""
    (down, down_pairs), (across, across_pairs) = (_modes(count, length) for count in weight.shape)
    m, n = down.shape[1], across.shape[1]
    normal = (down_pairs.T @ weight @ across_pairs).reshape(m, m, n, n).transpose(0, 2, 1, 3)
    normal = normal.reshape(m * n, m * n)
    normal.flat[:: m * n + 1] += size**-2
    coefficients = np.linalg.solve(normal, (down.T @ sums @ across).reshape(2, -1).T)
    return down @ coefficients.T.reshape(2, m, n) @ across.T


@lru_cache(maxsize=64)
def _modes(count: int, length: float) -> tuple[np.ndarray, np.ndarray]:
    """A square root of the Gaussian covariance along one axis, and each pair of its modes' product.

    Faint modes are left out.
    """
    nodes = np.arange(count) / length
    values, vectors = np.linalg.eigh(np.exp(-0.5 * np.subtract.outer(nodes, nodes) ** 2))
    kept = values > 1e-3 * values[-1]
    modes = vectors[:, kept] * np.sqrt(values[kept])
    return modes, (modes[:, :, None] * modes[:, None, :]).reshape(count, -1)
