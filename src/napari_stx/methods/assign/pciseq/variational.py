"""The variational Bayes updates of pciSeq (Qian et al. 2020).

A cell of type k emits gene g as a Poisson process: a Gaussian around its nucleus, raised inside
the nucleus, times the type's mean, the gene's efficiency and a gamma factor for that cell and gene.
Misreads are uniform. Cells enter the likelihood only through their size, so they are grouped into
a few sizes, and no array of cells x genes x types is needed.
"""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy.spatial import KDTree
from scipy.special import digamma, gammainc, softmax

from napari_stx.methods.assign.seeds import Seeds
from napari_stx.model.work import progress

_NEIGHBOURS = 3
_R_SPOT = 2.0  # the shape of the negative binomial
_R_GENE = 20.0  # the shape of the prior on each gene's efficiency
_FLOOR = 0.1  # counts of every gene that any type, and the empty one, may show
_FAR = 3  # mean radii from a nucleus, beyond which molecules are taken to show the misreads
_PROBES = 100_000
_SIZES = 16
_MAX_ITERATIONS = 100
_TOLERANCE = 0.02


def call_cells(
    space: SpatialTerm, gene: np.ndarray, means: np.ndarray, fixed: float | None, misread: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Fit the model. `gene` indexes the rows of `means` (genes, types), or is -1 if it has none.

    `fixed` is the mean efficiency, or None to learn it, and `misread` the density of misreads.
    Returns each molecule's likeliest cell (-1 for a misread) and its probability, the posterior
    (cells, types + 1) whose last type expresses nothing, and each gene's efficiency.
    """
    known, count = gene >= 0, len(space.size)
    cells = _ExpressionTerm(space.near[known], gene[known], space.size, means)
    usual = fixed or 0.8 * known.sum() / count / means.sum(0).mean()
    eta = np.full(len(means), usual)
    posterior = np.zeros((len(gene), space.near.shape[1] + 1), np.float32)
    posterior[:, :-1] = space.inside if space.inside[known].any() else 1 / space.near.shape[1]
    for iteration in range(_MAX_ITERATIONS):
        progress("Calling cells", iteration, _MAX_ITERATIONS)
        emission, observed, predicted = cells.update(posterior[known, :-1], eta, space.area)
        scores = np.empty_like(posterior)
        scores[known, :-1], scores[:, -1] = emission, np.log(misread)
        # A gene that the reference lacks goes by place alone, as an average gene would.
        scores[~known, :-1] = np.log(max(posterior[known, :-1].sum(), 1) / count / len(means))
        scores[:, :-1] += space.log_density
        before, posterior = posterior, softmax(scores, axis=1)
        eta = (_R_GENE + observed) / (_R_GENE / usual + predicted)
        usual = fixed or float(eta.mean())
        if (np.abs(posterior - before).max(1) > _TOLERANCE).mean() < 1e-4:
            break
    best = posterior.argmax(1)
    cell = np.column_stack([space.near, np.full(len(gene), -1)])[np.arange(len(gene)), best]
    return cell, posterior.max(1), cells.types, eta


class SpatialTerm:
    """Each molecule's nearest cells, and its log density in each: both (molecules, neighbours)."""

    def __init__(
        self, zyx: np.ndarray, seed_index: np.ndarray, seeds: Seeds, bonus: float, spread: float
    ) -> None:
        deep = bool(seeds.half_depth.any())
        # Depth is scaled so that the usual nucleus is round.
        unit = np.array([seeds.half_depth.mean() / seeds.radius.mean() if deep else 1, 1, 1])
        zyx, centre = zyx / unit, seeds.centre / unit
        nearest = range(1, min(_NEIGHBOURS, len(seeds)) + 1)
        distance, self.near = KDTree(centre).query(zyx, nearest)
        missed = (seed_index >= 0) & (self.near != seed_index[:, None]).all(1)
        self.near[missed, -1] = seed_index[missed]
        distance[missed, -1] = np.linalg.norm(zyx[missed] - centre[seed_index[missed]], axis=1)
        self.inside = self.near == seed_index[:, None]

        edges = np.quantile(seeds.radius, np.arange(1, _SIZES) / _SIZES)
        self.size = np.unique(np.searchsorted(edges, seeds.radius), return_inverse=True)[1]
        radii, axes = np.bincount(self.size, seeds.radius) / np.bincount(self.size), 2 + deep
        mass = 1 + np.expm1(bonus) * gammainc(axes / 2, (radii / spread) ** 2 / 2)
        self.area = mass / mass.mean()
        """How much a cell of each size emits, relative to the mean."""
        scale = (2 * np.pi * spread**2) ** (axes / 2) * mass.mean() * unit[0]
        self.log_density = bonus * self.inside - (distance / spread) ** 2 / 2 - np.log(scale)


def background_density(zyx: np.ndarray, seeds: Seeds) -> float:
    """Molecules per unit of area, or of volume, in the tissue that is far from every nucleus."""
    far, rng = _FAR * float(seeds.radius.mean()), np.random.default_rng(0)
    # The tissue is the squares, a few cells wide, that hold any molecule.
    yx, side = zyx[rng.integers(len(zyx), size=_PROBES), 1:], 3 * far
    squares = pd.DataFrame(zyx[:, 1:] // side).drop_duplicates().to_numpy()
    places = (squares[rng.integers(len(squares), size=_PROBES)] + rng.random((_PROBES, 2))) * side
    imaged = ((places > zyx[:, 1:].min(0)) & (places < zyx[:, 1:].max(0))).all(1)
    tree = KDTree(seeds.centre[:, 1:])
    molecules, room = tree.query(yx)[0] > far, (tree.query(places)[0] > far) & imaged
    # Where cells leave no room, a fiftieth of the mean density is assumed.
    relative = min((molecules.mean() + 0.002 / 50) / (room.mean() + 0.002), 0.5)
    return relative * len(zyx) / (len(squares) * side**2 * float(np.ptp(zyx[:, 0]) or 1))


class _ExpressionTerm:
    """Expected counts, kept for the pairs of cell and gene that some molecule could fill."""

    def __init__(self, near: np.ndarray, gene: np.ndarray, size: np.ndarray, means: np.ndarray):
        self.means = np.column_stack([means, np.zeros(len(means))])
        self.prior = np.log(np.append(np.full(means.shape[1], 0.5 / means.shape[1]), 0.5))
        self.types = np.zeros((len(size), self.means.shape[1]))
        self.order = np.argsort(size, kind="stable")
        self.starts = np.append(0, np.cumsum(np.bincount(size)))
        keys = np.argsort(self.order)[near] * len(means) + gene[:, None]
        pairs, self.pair = np.unique(keys, return_inverse=True)
        self.row, self.gene = np.divmod(pairs, len(means))

    def update(
        self, posterior: np.ndarray, eta: np.ndarray, area: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Type the cells. Returns each molecule's log emission in each of its cells, and for each
        gene the count in cells that express anything and what full efficiency would give.
        """
        counts = np.bincount(self.pair.ravel(), posterior.ravel(), len(self.row))
        emission = digamma(_R_SPOT + counts)
        observed, predicted = np.zeros((2, len(eta)))
        expected = eta[:, None] * self.means + _FLOOR
        for factor, start, stop in zip(area, self.starts, self.starts[1:], strict=False):
            pairs_here = slice(*np.searchsorted(self.row, (start, stop)))
            row, gene = self.row[pairs_here] - start, self.gene[pairs_here]
            table = np.zeros((stop - start, len(eta)))
            table[row, gene] = counts[pairs_here]
            rate = _R_SPOT + factor * expected
            log_odds = np.log(expected / rate)
            types = softmax(table @ log_odds - _R_SPOT * np.log(rate).sum(0) + self.prior, axis=1)
            self.types[self.order[start:stop]] = types = np.where(types > 1e-12, types, 0)
            emission[pairs_here] += (types @ log_odds.T)[row, gene]
            by_type = table.T @ types
            observed += (by_type * (1 - _FLOOR / expected)).sum(1)
            predicted += (factor * self.means * (by_type + _R_SPOT * types.sum(0)) / rate).sum(1)
        return emission[self.pair].reshape(posterior.shape), observed, predicted
