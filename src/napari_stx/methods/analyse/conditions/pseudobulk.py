"""The sum of each gene over sets of cells, and how much single cells vary about it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_matrix

from napari_stx.methods.analyse.prepare import SMALL_PANEL
from napari_stx.model.jit import kernel


@dataclass(frozen=True)
class Pseudobulk:
    """Each is (genes, sets), over the cells in which the gene was measured."""

    sums: np.ndarray
    cells: np.ndarray
    sizes: np.ndarray
    """The sum of the cells' sizes."""
    squares: np.ndarray
    products: np.ndarray
    """Of value and size."""
    squared_sizes: np.ndarray

    def __getitem__(self, sets: np.ndarray) -> Pseudobulk:
        return Pseudobulk(*(one[:, sets] for one in vars(self).values()))

    def __matmul__(self, members: np.ndarray) -> Pseudobulk:
        """The sums over larger sets, by a matrix (sets, larger sets)."""
        return Pseudobulk(*(one @ members for one in vars(self).values()))

    @property
    def rates(self) -> np.ndarray:
        """The value for each unit of size, or NaN."""
        return self.sums / np.where(self.sizes > 0, self.sizes, np.nan)

    def scatter(self, rates: np.ndarray) -> np.ndarray:
        """The sum of the cells' squared residuals from these rates."""
        return np.maximum(
            self.squares - 2 * rates * self.products + rates**2 * self.squared_sizes, 0
        )

    def fano(self) -> np.ndarray:
        """(genes,) how many times more than Poisson's the cells vary within their sets."""
        scatter = np.nansum(self.scatter(self.rates), axis=1)
        return np.maximum(scatter / np.maximum(self.sums.sum(axis=1), 1), 1)


def pseudobulk(values: csr_matrix, sets: np.ndarray, count: int, by_total: bool) -> Pseudobulk:
    """The sums over `count` sets. `sets` has each cell's, or -1.

    With `by_total` a cell's size is its total over the genes that all have, and otherwise 1.
    """
    size, common = np.ones(len(sets)), np.ones(values.shape[1], bool)
    if by_total:
        common[values.indices[~np.isfinite(values.data)]] = False
    if by_total and common.sum() >= SMALL_PANEL:
        known = values if common.all() else values[:, common]
        size = np.asarray(known.sum(axis=1), float).ravel()
    held, lacking = np.zeros((2, count, values.shape[1], 3))
    _add_up(values.indptr, values.indices, values.data, sets.astype(np.intp), size, held, lacking)
    kept = sets >= 0
    whole = np.array([np.bincount(sets[kept], size[kept] ** power, count) for power in range(3)])
    cells, sizes, squared_sizes = whole[:, None] - lacking.T
    sums, squares, products = held.T
    return Pseudobulk(sums, cells, np.where(cells > 0, sizes, 0), squares, products, squared_sizes)


@kernel
def _add_up(
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    sets: np.ndarray,
    size: np.ndarray,
    held: np.ndarray,
    lacking: np.ndarray,
) -> None:
    """Sum a CSR matrix into two arrays (sets, genes, 3).

    `held` gets the values, their squares and their products with `size`. Where a value is missing,
    `lacking` gets the powers 0, 1 and 2 of `size`.
    """
    for cell in range(len(sets)):
        if sets[cell] < 0:
            continue
        own, gaps, scale = held[sets[cell]], lacking[sets[cell]], size[cell]
        for entry in range(np.uint64(indptr[cell]), np.uint64(indptr[cell + 1])):
            gene, value = np.uint64(indices[entry]), np.float64(data[entry])
            if np.isfinite(value):
                own[gene, 0] += value
                own[gene, 1] += value * value
                own[gene, 2] += value * scale
            else:
                gaps[gene, 0] += 1
                gaps[gene, 1] += scale
                gaps[gene, 2] += scale * scale
