"""Columns of a CSR matrix as an array. To cut out a run of them, SciPy reads every entry twice."""

from __future__ import annotations

import numpy as np
from scipy.sparse import csr_matrix

from napari_stx.model.jit import kernel


def dense_columns(matrix: csr_matrix, columns: slice | np.ndarray) -> np.ndarray:
    """A new array (rows, columns)."""
    run = range(matrix.shape[1])[columns] if isinstance(columns, slice) else None
    if run is None or run.step != 1:
        return matrix[:, columns].toarray()
    if len(run) == matrix.shape[1]:
        return matrix.toarray()
    matrix.sum_duplicates()
    block = np.zeros((matrix.shape[0], len(run)), matrix.dtype)
    _fill(matrix.indptr, matrix.indices, matrix.data, run.start, block)
    return block


@kernel
def _fill(
    indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, first: int, block: np.ndarray
) -> None:
    """`block` is (rows, columns from `first`). Each row's indices are sorted."""
    for row in range(len(block)):
        low, high, end = indptr[row], indptr[row + 1], indptr[row + 1]
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if indices[middle] < first else (low, middle)
        while low < end and indices[low] < first + block.shape[1]:
            block[row, indices[low] - first] = data[low]
            low += 1
