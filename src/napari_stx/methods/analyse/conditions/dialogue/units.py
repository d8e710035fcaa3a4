"""The units over which types covary, and how to break that while keeping all else."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.linalg import block_diag, orth

from napari_stx.methods.analyse.prepare import Prepared
from napari_stx.numerics.graphs import indicator_matrix
from napari_stx.numerics.neighbours import kd_partition
from napari_stx.numerics.similar import knn

_MOST_PATCHES = 400
_SIGNS = np.array([-1, 1], np.float32)
_DEPTH_GENES = 200
_ALIKE = 0.1  # sd of log depth; so little may be a programme's doing, and moves no normalised gene


@dataclass(frozen=True, eq=False)
class Units:
    """Replicates, or patches of tissue."""

    name: str
    of_cell: np.ndarray
    strata: np.ndarray
    """(units,) only differences within one of these count."""
    surrogate: Callable[[np.ndarray, np.random.Generator], np.ndarray]
    """One type's (units, components), made independent of the other types'."""

    def __len__(self) -> int:
        return len(self.strata)

    @property
    def count(self) -> int:
        """Of those that hold cells."""
        return len(np.unique(self.of_cell))


def depth(data: Prepared, units: Units, types: np.ndarray) -> np.ndarray:
    """Orthonormal columns for the units' log depth and its square, each if it varies enough.

    Depth moves all genes in all types, and so is no programme. It is the median over genes of a
    unit's counts against those expected of its types, since a programme moves the total too.
    """
    genes = np.argsort(-np.ravel(data.counts.sum(axis=0)))[:_DEPTH_GENES]
    counts, by_type = data.counts[:, genes], indicator_matrix(types)
    by_unit = indicator_matrix(units.of_cell, len(units))
    means = (by_type @ counts).toarray() / np.maximum(np.bincount(types), 1)[:, None]
    found, expected = (by_unit @ counts).toarray(), (by_unit @ by_type.T) @ means
    ratios = pd.DataFrame(np.log((abs(found) + 1) / (abs(expected) + 1))).median(axis=1)
    ratios = ratios.where(np.bincount(units.of_cell, minlength=len(units)) > 0)
    ratios -= ratios.groupby(units.strata).transform("mean")
    powers = pd.DataFrame({1: ratios, 2: ratios**2})
    powers = (powers - powers.groupby(units.strata).transform("mean")).fillna(0)
    return orth((powers * (powers.std(ddof=0) > _ALIKE)).to_numpy()).astype(np.float32)


def replicates(replicate: pd.Series, group: pd.Series) -> Units:
    """Each replicate's cells in each group. Those of one replicate get one random sign.

    A shuffle would be beaten by any replicate that strays further in all types, as a deep one does.
    """
    own = pd.factorize(replicate)[0]
    slot = pd.Series(pd.factorize(group)[0]).groupby(own).rank(method="dense").to_numpy(int) - 1
    count, slots = own.max() + 1, slot.max() + 1

    def surrogate(values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        signed = values * np.repeat(rng.choice(_SIGNS, (count, 1)), slots, axis=0)
        return signed - signed.mean(axis=0)

    return Units("replicates", own * slots + slot, np.zeros(count * slots, np.intp), surrogate)


def patches(data: Prepared, cells: int) -> Units:
    """Compact patches of at least about so many cells.

    Neighbouring patches are alike, so a shuffle would be too easy to beat. Instead the waves on
    each sample's graph of patches get random signs (Wagner and Dray, 2015).
    """
    cells = max(cells, len(data) // _MOST_PATCHES)
    of_cell = np.zeros(len(data), np.intp)
    bases: list[np.ndarray] = []
    for rows in data.members:
        own = kd_partition(data.positions[rows], count := max(1, len(rows) // cells))
        of_cell[rows] = own + sum(map(len, bases))
        centres = indicator_matrix(own) @ data.positions[rows] / np.bincount(own)[:, None]
        graph = np.zeros((count, count))
        np.put_along_axis(graph, knn(centres, centres, 6)[1], 1, axis=1)
        graph = np.maximum(graph, graph.T)
        bases.append(np.linalg.eigh(np.diag(graph.sum(axis=1)) - graph)[1])
    waves = block_diag(*bases).astype(np.float32)

    def surrogate(values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return waves @ (waves.T @ values * rng.choice(_SIGNS, (len(waves), 1)))

    strata = np.repeat(range(len(bases)), list(map(len, bases)))
    return Units("patches", of_cell, strata, surrogate)
