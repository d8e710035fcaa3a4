"""How dense each cell is, and which genes it holds in its nucleus and in its cytoplasm."""

from __future__ import annotations

import numpy as np

from napari_stx.methods.assign.learn.ground import Ground
from napari_stx.methods.assign.learn.likelihood import Shares
from napari_stx.methods.assign.learn.pairs import Pairs, span
from napari_stx.methods.assign.multinomial_mixture import (
    expected_profiles,
    find_types,
    gene_prior,
    update_types,
)
from napari_stx.model.jit import kernel

_ALPHAS = np.array([1e5, 1e4, 3000, 1000, 300, 100, 30], np.float32)[:, None]  # Dirichlet weights
_LEAST_CONTRAST = 0.02  # nats a molecule; real cell lines gave 0.01 or less, and tissues over 0.2
_EVEN = 20  # molecules that say that a gene prefers neither compartment


class Expression:
    """A gene's rate is the cell's density, its share there, and a factor for the compartment.

    Compartment 0 is the cytoplasm and 1 the nucleus. Their factors are the same for all cells, so
    that the two parts of one cell do not pass for two types.
    """

    def __init__(self, ground: Ground, density: float) -> None:
        cells, self.ground = len(ground.seeds), ground
        self.types = np.ones((cells, 1), np.float32)
        self.type_profiles = np.full((1, ground.genes), 1 / ground.genes, np.float32)
        self.expected = self.type_profiles.repeat(cells, 0)
        """(cells, genes): the shares that the other cells of its type predict."""
        # What was last counted: each cell's profile, what one molecule adds to it, and from where.
        self._profiles, self._own = self.expected, np.zeros_like(self.expected)
        self._pairs = Pairs(np.zeros((0, 3), np.int64), np.zeros(0, np.uint32), len(ground))
        self._responsibility, self._row = np.zeros(0, np.float32), np.full(cells, -1)
        self.preference = np.ones((2, ground.genes), np.float32)
        self.density, self.type_density = np.full(cells, density), np.full(1, density)
        self.usual_density, self.enrichment, self.molecules = density, 1.0, np.zeros(cells)
        self.has_types = False
        """Whether the cells differ clearly in their genes, as those of one cell line do not."""

    def keep(self, kept: np.ndarray, born: np.ndarray) -> None:
        """Keep these cells, and add cells of the `born` types."""
        types = np.eye(self.types.shape[1], dtype=np.float32)[born]
        self.types = np.vstack([self.types[kept], types])
        self.expected = np.vstack([self.expected[kept], self.type_profiles[born]])
        self._profiles = np.vstack([self._profiles[kept], self.type_profiles[born]])
        self._own = np.vstack([self._own[kept], self.type_profiles[born]])
        self._row = np.r_[self._row[kept], np.full(len(born), -1)]
        self.density = np.r_[self.density[kept], self.type_density[born]]

    def shares(self, pairs: Pairs, features: np.ndarray, cell: np.ndarray) -> np.ndarray:
        """The share of each pair's gene in its `cell`, as the other molecules say; 1 for a node."""
        counted = self._pairs.carry(self._responsibility[None], self._row[cell], pairs)[0]
        return self._shares(pairs, features, self._profiles[cell], self._own[cell], counted)

    def type_shares(self, pairs: Pairs, features: np.ndarray, types: np.ndarray) -> np.ndarray:
        """As `shares`, for new cells of these types."""
        profiles, counted = self.type_profiles[types], np.zeros(len(pairs), np.float32)
        return self._shares(pairs, features, profiles, profiles, counted)

    def by_compartment(self, density: np.ndarray) -> np.ndarray:
        """(cells, 2), from these cells' densities."""
        return density[:, None] * (1, self.enrichment)

    def count(self, pairs: Pairs, features: np.ndarray, shares: Shares) -> np.ndarray:
        """The molecules of these pairs' cells: (compartments, cells, genes)."""
        parts = np.zeros((2, len(pairs.bounds), self.ground.genes), np.float32)
        _count(self.ground.gene, pairs.bounds, pairs.point, features, shares.responsibility, parts)
        return parts

    def update_densities(self, shares: Shares) -> None:
        """Draw each cell's density towards its type's, by as much as the cells' spread allows."""
        molecules, volume = shares.tally[:, 0], shares.tally[:, 1]
        seen, expected = molecules.sum(0) + 5, self.density @ volume + 5
        # Nuclei may be denser or emptier than cytoplasm, but say how active a cell is.
        self.enrichment = float(np.clip(seen[1] / expected[1] / seen[0] * expected[0], 0.05, 20))
        n, v = molecules.sum(1), volume @ (1, self.enrichment)
        self.molecules, self.usual_density = n, (n.sum() + 1) / (v.sum() + 1)
        self.type_density = (n @ self.types + 5) / (v @ self.types + 5 / self.usual_density)
        typical = self.types @ self.type_density
        excess = ((n - typical * v) ** 2 - typical * v).sum() / (((typical * v) ** 2).sum() + 1e-9)
        weight = 1 / np.clip(excess, 0.05, 1)
        self.density = (n + weight) / (v + weight / typical)

    def update_genes(
        self, pairs: Pairs, features: np.ndarray, shares: Shares, *, retype: bool
    ) -> np.ndarray:
        """Learn types and profiles. Returns the pairs' new `shares`."""
        parts, responsibility = self.count(pairs, features, shares), shares.responsibility.copy()
        counts, sizes = parts[0] + parts[1], _totals(parts, 0)[..., 0]
        mix = sizes / (sizes.sum(0) + 1e-6)
        expected = sizes @ (counts / _totals(counts) if retype else self.expected)
        preference = (parts.sum(1) + _EVEN) / (expected + _EVEN)
        usual = sizes.sum(1) / (sizes.sum() + 1e-6)
        self.preference = preference / (usual @ preference + 1e-6)
        # As if each cell had the usual share of its molecules in its nucleus.
        worth = 1 / (mix.T @ self.preference).clip(0.5, 2)
        counts *= worth
        prior = gene_prior(counts)
        if retype:
            self.types = find_types(counts)
            self.update_densities(shares)
        else:
            self.types = update_types(counts, self.types, prior)
        totals = self.types.T @ counts + prior
        self.type_profiles = (totals / _totals(totals)).astype(np.float32)
        self.expected, without = expected_profiles(counts, self.types, prior)
        # Cells that lie on one another seem alike at first. Born ones could make types of lobes.
        seeded, untyped = counts[: len(self.ground.seeds)], totals.sum(0) / totals.sum()
        contrast = (seeded * np.log(without[: len(seeded)] / untyped)).sum() / (seeded.sum() + 1)
        self.has_types |= bool(contrast > _LEAST_CONTRAST)
        # A type counts for as many molecules as best predict those in nuclei, one by one.
        c, g = np.divmod(np.flatnonzero(parts[1] > 0.7), self.ground.genes)
        rest = (counts[c, g] - 1).clip(0) + _ALPHAS * without[c, g]
        size = _totals(counts, 0)[c, 0] - 1 + _ALPHAS
        alpha = _ALPHAS[np.argmax(np.log(rest / size) @ parts[1, c, g])]
        profiles = counts + alpha * self.expected
        total = _totals(profiles)
        self._profiles = profiles / total
        self._own = (worth + alpha * (self.expected - without)) / total
        self._pairs, self._responsibility, self._row = pairs, responsibility, np.arange(len(total))
        return self._shares(pairs, features, self._profiles, self._own, responsibility)

    def _shares(
        self,
        pairs: Pairs,
        features: np.ndarray,
        profiles: np.ndarray,
        own: np.ndarray,
        responsibility: np.ndarray,
    ) -> np.ndarray:
        profiles, own = (one.astype(np.float32, copy=False) for one in (profiles, own))
        near = (self.ground.gene, pairs.bounds, pairs.point, features)
        preference, out = self.preference.astype(np.float32), np.ones(len(pairs), np.float32)
        scale = 1 / (profiles @ preference.T + 1e-9)
        _shares(*near, profiles, own, responsibility, preference, scale, out)
        return out


def _totals(counts: np.ndarray, least: float = 1e-6) -> np.ndarray:
    """Over the genes. A product is several times as quick as a sum."""
    return (counts @ np.ones(counts.shape[-1], counts.dtype))[..., None] + least


@kernel(fastmath=True)
def _count(
    gene: np.ndarray,
    bounds: np.ndarray,
    point: np.ndarray,
    features: np.ndarray,
    responsibility: np.ndarray,
    counts: np.ndarray,  # out: (2, cells, genes)
) -> None:
    for c in range(len(bounds)):
        for p in span(bounds[c, 0], bounds[c, 1]):
            part = np.uint32(features[0, p] + features[1, p])
            # Subnormal numbers would slow every later product.
            counts[part, c, gene[point[p]]] += responsibility[p] * (responsibility[p] > 1e-6)


@kernel(fastmath=True)
def _shares(
    gene: np.ndarray,
    bounds: np.ndarray,
    point: np.ndarray,
    features: np.ndarray,
    profiles: np.ndarray,  # (cells, genes)
    own: np.ndarray,  # (cells, genes): what one molecule adds to `profiles`
    responsibility: np.ndarray,  # (pairs,): those behind `profiles`
    preference: np.ndarray,  # (2, genes)
    scale: np.ndarray,  # (cells, 2): what makes the shares sum to 1
    out: np.ndarray,
) -> None:
    for c in range(len(bounds)):
        for p in span(bounds[c, 0], bounds[c, 1]):
            g, part = gene[point[p]], np.uint32(features[0, p] + features[1, p])
            least = np.float32(0.02) * profiles[c, g]
            share = max(profiles[c, g] - own[c, g] * responsibility[p], least)
            out[p] = max(share * preference[part, g] * scale[c, part], np.float32(1e-8))
