"""Testing z'Mz, for a sparse symmetric M and every gene z, against shuffles within samples.

Moran's I, Geary's C and their relatives are all of this form. The mean and variance under
shuffling are exact (Mantel, 1967); the skewness is that for independent draws.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_matrix, diags, triu

from napari_stx.methods.analyse.prepare import Prepared
from napari_stx.numerics.jit import kernel
from napari_stx.numerics.permutations import null_distribution, permutation_pvalue
from napari_stx.numerics.pvalues import pearson3_sf


@dataclass(frozen=True)
class FormTest:
    """A value for each gene; NaN for a gene that is constant within every sample."""

    value: np.ndarray
    sum_of_squares: np.ndarray
    zscore: np.ndarray
    pvalue: np.ndarray
    """For the upper tail."""


class QuadraticForm:
    """A symmetric matrix with no entry between samples, ready to be applied many times."""

    def __init__(self, matrix: csr_matrix, members: list[np.ndarray]) -> None:
        from scipy.sparse.csgraph import reverse_cuthill_mckee

        self.members = members
        # Visiting neighbours in turn keeps their rows of values in the processor's cache.
        self.order = reverse_cuthill_mckee(matrix, symmetric_mode=True).astype(np.intp)
        matrix = matrix[self.order][:, self.order]
        diagonal = matrix.diagonal()
        above = triu(matrix, 1, format="csr")
        self.half = (2 * above + diags(diagonal)).tocsr()
        sample = np.empty(len(diagonal), np.intp)
        for index, cells in enumerate(members):
            sample[cells] = index
        self.samples = sample
        self._sums = _matrix_sums(above, diagonal, sample[self.order])

    def test(self, block: np.ndarray, permutations: int = 0, seed: int = 0) -> FormTest:
        """Test each column. `block` (cells, genes) is centred within samples, in place."""
        powers = centre(block, self.samples)
        value = self(np.arange(len(block)), block)
        mean, variance, third = _cumulants(self._sums, powers)
        squares = powers[0].sum(axis=0)
        # Shuffling may change nothing, as when every cell is a neighbour of every other.
        spread = np.sqrt(np.where(variance > 1e-9 * mean**2, variance, np.nan))
        zscore = (value - mean) / spread
        # A gene that rests on k of n cells has at most n^k arrangements.
        support = squares**2 / np.where(squares > 0, powers[2].sum(axis=0), 1)
        pvalue = np.maximum(pearson3_sf(zscore, third / spread**3), float(len(block)) ** -support)
        if permutations:
            null = null_distribution(self, (block,), self.members, permutations, seed)
            least = value - 1e-4 * spread  # so that rounding breaks no tie
            extreme = np.sum([(batch >= least).sum(axis=0) for batch in null], axis=0)
            pvalue = np.where(np.isnan(zscore), np.nan, permutation_pvalue(extreme, permutations))
        found = np.where(squares > 0, [value, squares, zscore, pvalue], np.nan)
        return FormTest(*found)

    def __call__(self, source: np.ndarray, block: np.ndarray) -> np.ndarray:
        """z'Mz for each column, when cell i takes the values in row ``source[i]``."""
        half = self.half
        weights = half.data.astype(block.dtype)
        return _apply(half.indptr, half.indices, weights, source[self.order], block)


def evaluate_form(
    data: Prepared, matrix: csr_matrix, label: str, permutations: int = 0, seed: int = 0
) -> FormTest:
    """Test every gene against one matrix."""
    found = np.full((4, len(data.genes)), np.nan)
    if matrix.nnz:
        form = QuadraticForm(matrix, data.members)
        for columns, block in data.blocks(label):
            found[:, columns] = list(vars(form.test(block, permutations, seed)).values())
    return FormTest(*found)


def centre(block: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """Subtract each sample's means in place; give its sums of the powers 2, 3, 4 and 6."""
    sizes = np.bincount(samples)
    powers = np.zeros((4, len(sizes), block.shape[1]))
    means = np.zeros(powers.shape[1:])
    _centre(block, samples, sizes, means, powers)
    # What is left of a constant is rounding.
    powers[:, powers[0] <= sizes[:, None] * (8 * np.finfo(block.dtype).eps * means) ** 2] = 0
    return powers


def _matrix_sums(above: csr_matrix, diagonal: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """What the cumulants need to know of each sample's part of the matrix."""
    sizes = np.bincount(samples)
    ones = np.ones(len(samples))
    trace = np.bincount(samples, diagonal)
    own = diagonal - (trace / sizes)[samples]
    rows = above @ ones + ones @ above
    squared = above.power(2)
    squares = squared @ ones + ones @ squared
    # Centred values have no part along the constant vector, which dominates a dense graph.
    mean_row = (np.bincount(samples, rows) / sizes)[samples]
    centring = (6 * rows * (above @ rows) - 3 * mean_row * rows**2 + mean_row**3) / sizes[samples]
    per_cell = (
        ones,
        diagonal,
        rows,
        rows**2,
        squares,
        own**2,
        own * rows,
        own**3,
        own * squares,
        2 * own * (above @ own),
        2 * (above.power(3) @ ones),
        6 * ((above @ above).multiply(above) @ ones) - centring,
    )
    return np.array([np.bincount(samples, values) for values in per_cell])[:, :, None]


def _cumulants(sums: np.ndarray, powers: np.ndarray) -> tuple[np.ndarray, ...]:
    """The mean, variance and third cumulant of the form, summed over independent samples."""
    n, trace, total, rows2, squares, own2, own_rows, own3, own_squares, own_own, cubes, loops = sums
    p2, p3, p4, p6 = powers
    pairs = np.maximum(n * (n - 1), 1)
    triples = np.maximum(pairs * (n - 2), 1)
    quadruples = np.maximum(triples * (n - 3), 1)
    mean = -total * p2 / pairs
    second = (
        2 * squares * (p2**2 - p4) / pairs
        + 4 * (rows2 - squares) * (2 * p4 - p2**2) / triples
        + (total**2 - 4 * rows2 + 2 * squares) * (3 * p2**2 - 6 * p4) / quadruples
        + own2 * (n * p4 - p2**2) / pairs
        - 4 * own_rows * (p4 / pairs + (2 * p4 - p2**2) / triples)
    )
    m2, m3, m4, m6 = p2 / n, p3 / n, p4 / n, p6 / n
    third = (
        own3 * (m6 - 3 * m4 * m2 + 2 * m2**3)
        + 12 * own_squares * (m4 - m2**2) * m2
        + (6 * own_own + 4 * cubes) * m3**2
        + 8 * loops * m2**3
    )
    return (mean + trace * m2).sum(axis=0), (second - mean**2).sum(axis=0), third.sum(axis=0)


@kernel
def _centre(
    block: np.ndarray, samples: np.ndarray, sizes: np.ndarray, means: np.ndarray, powers: np.ndarray
) -> None:
    """`block` is (cells, genes). Fills `means` (samples, genes), `powers` (4, samples, genes)."""
    count, genes = block.shape
    # Summed from one of the sample's own rows, a constant's mean is exact.
    anchor = np.full(len(sizes), -1)
    for i in range(count):
        s = samples[i]
        if anchor[s] < 0:
            anchor[s] = i
        row, base, mean = block[i], block[anchor[s]], means[s]
        for g in range(genes):
            mean[g] += np.float64(row[g]) - base[g]
    for s in np.flatnonzero(sizes):
        for g in range(genes):
            means[s, g] = means[s, g] / sizes[s] + block[anchor[s], g]
    for i in range(count):
        s = samples[i]
        row, mean = block[i], means[s]
        p2, p3, p4, p6 = powers[0, s], powers[1, s], powers[2, s], powers[3, s]
        for g in range(genes):
            z = row[g] - mean[g]
            row[g] = z
            cube = z * z * z
            p2[g] += z * z
            p3[g] += cube
            p4[g] += cube * z
            p6[g] += cube * cube


@kernel
def _apply(
    indptr: np.ndarray,
    indices: np.ndarray,
    weights: np.ndarray,
    source: np.ndarray,
    block: np.ndarray,
) -> np.ndarray:
    """z'Mz (genes,) for `block` (cells, genes), from the CSR arrays of M's doubled upper half."""
    genes = block.shape[1]
    total = np.zeros(genes)
    lag = np.zeros(genes, block.dtype)
    for i in range(len(source)):
        for edge in range(indptr[i], indptr[i + 1]):
            weight, other = weights[edge], block[source[indices[edge]]]
            for g in range(genes):
                lag[g] += weight * other[g]
        own = block[source[i]]
        for g in range(genes):
            total[g] += lag[g] * own[g]
            lag[g] = 0
    return total
