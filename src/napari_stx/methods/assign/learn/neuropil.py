"""What lies between the cell bodies: processes, stray molecules and misreads.

Its intensity is a mixture of genes of its own and of each cell type's, whose amounts vary smoothly
over the tissue. It is fitted by EM, with the counts smoothed between the ground's blocks.
"""

from __future__ import annotations

import numpy as np

from napari_stx.methods.assign.learn.expression import Expression
from napari_stx.methods.assign.learn.ground import Ground, smoothing
from napari_stx.methods.assign.learn.likelihood import DENSITY, RATE
from napari_stx.model.jit import kernel

# The constants were chosen on simulated sections, one real section and real cultured cells.
_SIGMA = 1.5  # nuclear radii
_DENSEST = 0.5  # of the cells' usual density
_MOST_VARIED = 3.0  # times its mean, lest it take the thin rims of cells that lie on bare glass
_MIX_MOLECULES = 30  # what the whole patch's mix of sources counts for in one place
_EXCESS = (0.01, 0.2)  # bounds on the squared coefficient of variation of its density


class Neuropil:
    """`totals` (3, points) has its weight, the rate of the point's gene, and its density."""

    def __init__(self, ground: Ground, density: float) -> None:
        self.ground, self.weights = ground, smoothing(ground.places, _SIGMA)
        counts = np.bincount(ground.gene, minlength=ground.genes) + 0.5
        self.usual = (counts / counts.sum()).astype(np.float32)
        self.profiles = self.usual[None]
        self.totals = np.ones((3, len(ground)), np.float32)
        self.amounts = np.full((len(ground.places), 1), density, np.float32)
        self._spread()

    def update(self, responsibility: np.ndarray, expression: Expression) -> None:
        """One step, given its `responsibility` for each point."""
        types, cell_density = expression.type_profiles, expression.usual_density
        ground, own = self.ground, self.profiles[:1]
        if len(types) + 1 != len(self.profiles):
            mix = np.r_[len(types), np.ones(len(types))] / (2 * len(types))
            self.amounts = (self.amounts.sum(1, keepdims=True) * mix).astype(np.float32)
        self.profiles = np.vstack([own, types], dtype=np.float32)
        counts, genes = np.zeros_like(self.amounts), np.zeros(ground.genes)
        nodes = np.s_[ground.molecules :]
        sources = self.amounts, self.profiles.T.copy()
        _share_out(ground.gene, ground.block, responsibility, *sources, counts, genes)
        counts = counts * self.amounts.astype(float)
        volume = np.bincount(ground.block[nodes], responsibility[nodes], len(counts))
        usual = (counts.sum(0) + 0.5 / counts.shape[1]) / (volume.sum() + 5 / cell_density)
        counts, volume = self.weights @ counts, self.weights @ volume
        # The whole patch counts for as many molecules as the spread between places allows.
        expected = usual.sum() * volume
        excess = ((counts.sum(1) - expected) ** 2 - expected / 2).sum() / (expected @ expected + 1)
        weight = 1 / np.clip(excess, *_EXCESS)
        # Amid cells it is as dense as where its molecules are, and not diluted by holes or glass.
        typical = usual.sum() * (1 + expression.has_types * np.clip(excess, 0, _MOST_VARIED))
        density = (counts.sum(1) + weight) / (volume + weight / typical)
        density = np.minimum(density, min(_DENSEST * cell_density, _MOST_VARIED * typical))
        amounts = counts + _MIX_MOLECULES * usual / usual.sum()
        amounts *= (density / amounts.sum(1))[:, None]
        self.amounts = amounts.astype(np.float32)
        genes += self.usual * max(300, 3 * ground.genes)
        self.profiles[0] = genes / genes.sum()
        self._spread()

    def _spread(self) -> None:
        ground, profiles = self.ground, self.profiles.T.copy()
        self.totals[RATE] = self.totals[DENSITY] = self.amounts.sum(1).take(ground.block)
        _rates(ground.gene, ground.block, self.amounts, profiles, self.totals[RATE])


@kernel(fastmath=True)
def _rates(
    gene: np.ndarray, block: np.ndarray, amounts: np.ndarray, profiles: np.ndarray, out: np.ndarray
) -> None:
    for i in range(len(gene)):
        total = np.float32(0)
        for k in range(amounts.shape[1]):
            total += amounts[block[i], k] * profiles[gene[i], k]
        out[i] = total


@kernel(fastmath=True, error_model="numpy")
def _share_out(
    gene: np.ndarray,  # (molecules,)
    block: np.ndarray,  # (points,)
    responsibility: np.ndarray,  # (points,)
    amounts: np.ndarray,  # (blocks, sources)
    profiles: np.ndarray,  # (genes, sources)
    counts: np.ndarray,  # out: (blocks, sources), for each unit of the amounts
    genes: np.ndarray,  # out: the counts of the first source
) -> None:
    for i in range(len(gene)):
        if responsibility[i] > 1e-3:
            b, g, total = block[i], gene[i], np.float32(0)
            for k in range(amounts.shape[1]):
                total += amounts[b, k] * profiles[g, k]
            part = responsibility[i] / total
            for k in range(amounts.shape[1]):
                counts[b, k] += profiles[g, k] * part
            genes[g] += amounts[b, 0] * profiles[g, 0] * part
