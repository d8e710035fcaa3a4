"""What varies within samples, and so may also differ between them for reasons of biology."""

from __future__ import annotations

from typing import Literal

import numpy as np

from napari_stx.methods.analyse.integration.factors import Factors
from napari_stx.numerics.graphs import indicator_matrix
from napari_stx.numerics.neighbours import kd_partition, kd_tree
from napari_stx.numerics.pca import randomized_pca

_PATCH = 25  # cells
_REGIONAL_AXES, _TYPE_AXES = 4, 12
_FAR = 12
"""The variance of a gradient between distant pieces, over that within one: 15 for four in a row."""
_FEWEST_TO_JUDGE = 100


class Anatomy:
    """A model of the log factors: true ones, plus moves along the tissue's own axes, plus noise."""

    def __init__(self, factors: Factors, seed: int, *, types: bool) -> None:
        residuals, slope = _within(factors), factors.slope.mean(axis=0)
        patches = indicator_matrix(_patches(factors))
        cells = patches.getnnz(axis=1)
        regional = patches @ residuals / np.sqrt(cells, dtype=np.float32)[:, None]
        most = len(slope) // 4
        axes = [randomized_pca(regional, min(_REGIONAL_AXES, most), seed).axes]
        axes += [randomized_pca(residuals, min(_TYPE_AXES, most), seed).axes] if types else []
        moves = np.hstack(axes) / slope[:, None]
        moves /= np.sqrt(np.square(moves).mean(axis=0))
        self._moves = np.column_stack([moves, np.ones(len(slope))])  # the last is depth
        variance = np.square(residuals).mean(axis=0)
        between = np.square(regional).sum(axis=0) / max(len(cells) - len(factors.sizes), 1)
        self._regional = np.maximum(between - variance, 0) / cells.mean() / slope**2
        self._sampling = variance / factors.sizes / slope**2
        self.error = float(np.sqrt(np.median(self._sampling)))
        """The standard error of a typical log factor."""

    def shrink(self, logs: np.ndarray) -> tuple[np.ndarray, float]:
        """The posterior mean of the true log factors, and their deviation.

        Whether there are any is judged as if the samples could lie far apart in one tissue. Those
        that are there even so are then removed as if the samples lay near.
        """
        logs = logs - logs.mean(axis=0)
        variance = self._fit(logs, self._sampling + _FAR * self._regional)[0]
        noise = self._sampling + self._regional
        moved = self._fit(logs, noise, variance)[1]
        shrunk = (logs - moved @ self._moves.T) * variance / (variance + noise)
        return shrunk + moved[:, -1:], float(np.sqrt(variance))

    def without_chance(self, logs: np.ndarray) -> np.ndarray:
        """The log factors of whole sections, shrunk only where a few counts decide them."""
        logs = logs - logs.mean(axis=0)
        return logs / (1 + self._sampling / (np.square(logs) + np.square(logs).mean() + 1e-9))

    def _fit(
        self, logs: np.ndarray, noise: np.ndarray, known: float | None = None
    ) -> tuple[float, np.ndarray]:
        """By EM, the variance of the true factors, and how far each sample lies along each axis."""
        moves, variance = self._moves, known or float(np.median(logs**2)) + 1e-4
        prior = np.full((len(logs), moves.shape[1]), 0.1)
        for _ in range(15):
            weights = 1 / (variance + noise)
            precision = (moves.T * weights[:, None]) @ moves
            covariance = np.linalg.inv(precision + np.eye(moves.shape[1]) / prior[:, None])
            moved = np.einsum("sij,sj->si", covariance, (weights * logs) @ moves)
            squares = moved**2 + np.einsum("sii->si", covariance)
            prior = (squares + squares.mean(axis=0)) / 2  # one sample alone may hold a region
            if known is None:
                rest = np.square(logs - moved @ moves.T) * len(logs) / (len(logs) - 1)
                variance = max(float(np.average(rest - noise, weights=weights**2)), 1e-6)
        return variance, moved


def likeness(factors: Factors, seed: int) -> float:
    """How well the most unusual sample's regional programmes match the other samples', 0 to 1.

    It is the RV coefficient of their covariances between patches. Two halves of each patch are
    multiplied, and no patch with itself, so that noise does not lower it.
    """
    residuals, patches = _within(factors), _patches(factors)
    half = np.random.default_rng(seed).permutation(len(patches)) % 2 == 0
    first, second = (
        indicator_matrix(patches[rows], patches.max() + 1) @ residuals[rows].astype(float)
        for rows in (half, ~half)
    )
    products = (first @ first.T) * (second @ second.T)
    np.fill_diagonal(products, 0)
    owners, found = factors.samples[np.unique(patches, return_index=True)[1]], []
    for number in np.flatnonzero(factors.sizes >= _FEWEST_TO_JUDGE):
        own, rest = owners == number, owners != number
        among, others = (
            products[np.ix_(one, one)].sum() / max(one.sum() * (one.sum() - 1), 1)
            for one in (own, rest)
        )
        shared = products[np.ix_(own, rest)].mean()
        found.append(shared / np.sqrt(among * others) if min(among, others) > 0 else 0)
    return float(np.clip(min(found, default=0), 0, 1))


def layout(factors: Factors) -> Literal["apart", "adjoining", "overlapping"]:
    """How the samples lie. Pieces of one section adjoin; sections with their own frames overlap."""
    if "spatial" not in factors.data.cells.obsm:
        return "overlapping"
    places, samples = factors.data.positions, factors.samples
    nearest = kd_tree(places).query(places, min(13, len(places)))[1]
    foreign = samples[nearest] != samples[:, None]
    offsets = (places[nearest] - places[:, None]) * foreign[..., None]
    # At a seam the other sample's cells are all on one side, so their offsets do not cancel.
    net, gross = np.linalg.norm(offsets.sum(1), axis=1), np.linalg.norm(offsets, axis=2).sum(1)
    if np.mean((foreign.sum(axis=1) >= 4) & (net <= 0.3 * gross)) > 0.02:
        return "overlapping"
    return "adjoining" if foreign.any(axis=1).mean() > 0.02 else "apart"


def kin(factors: Factors, seed: int) -> np.ndarray:
    """A number for each sample, which differs between those that share no types.

    Two are apart if each has genes that vary together, and these do not in the other. A sample
    that shows too little joins the largest group.
    """
    residuals, samples = _within(factors), factors.samples
    scale = np.sqrt(factors.means(residuals**2))
    standard = residuals / (scale + 0.1 * scale.mean() + 1e-9)[samples]
    rows = [np.flatnonzero(samples == number) for number in range(len(scale))]
    axes = np.zeros((len(rows), standard.shape[1], 3), np.float32)
    for number, own in enumerate(rows):
        if len(own) >= _FEWEST_TO_JUDGE:
            axes[number] = randomized_pca(standard[own[::2]], 3, seed).axes
    axes = np.hstack(list(axes))
    # How much more a sample's other cells vary along each sample's axes than single genes would.
    excess = np.zeros((len(rows), len(rows)))
    for number, own in enumerate(rows):
        if len(own) >= _FEWEST_TO_JUDGE:
            held = standard[own[1::2]]
            found, alone = (held @ axes).var(axis=0), held.var(axis=0) @ axes**2
            excess[number] = ((found - alone) / (alone + 1e-9)).reshape(-1, 3).sum(axis=1)
    clear = np.flatnonzero(excess.diagonal() > 6)
    family = np.zeros(len(rows), np.intp)
    if len(clear):
        from scipy.sparse.csgraph import connected_components

        shared = (excess > 0.15 * excess.diagonal()[:, None])[np.ix_(clear, clear)]
        found = connected_components(shared, directed=False)[1]
        family[:] = np.bincount(found).argmax()
        family[clear] = found
    return family


def _within(factors: Factors) -> np.ndarray:
    """The values less their sample's mean, and less what a cell's depth explains."""
    depth = np.log(factors.data.size)[:, None].astype(np.float32)
    residuals, depth = (
        one - factors.means(one)[factors.samples] for one in (factors.values, depth)
    )
    slopes = factors.means(depth * residuals) / (factors.means(depth**2) + 1e-6)
    return residuals - depth * slopes[factors.samples]


def _patches(factors: Factors) -> np.ndarray:
    """Compact patches of each sample. Cells with no places are taken as they come."""
    data = factors.data
    places = data.positions if "spatial" in data.cells.obsm else np.arange(len(data))[:, None]
    patches, first = np.zeros(len(data), np.intp), 0
    for rows in data.members:
        count = max(1, len(rows) // _PATCH)
        patches[rows] = first + kd_partition(places[rows], count)
        first += count
    return patches
