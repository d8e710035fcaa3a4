import numpy as np
import pytest
from scipy.sparse import csr_matrix

from napari_stx.numerics.sparse_columns import dense_columns


@pytest.mark.parametrize("columns", [*np.s_[:, :3, 2:5, 6:20, 4:4, ::2], np.array([5, 1])])
def test_columns_are_the_dense_matrixs(columns):
    values = np.random.default_rng(0).poisson(0.4, (30, 8)).astype(float)
    unsorted = csr_matrix(values[:, ::-1])[:, np.arange(8)[::-1]]
    np.testing.assert_array_equal(dense_columns(unsorted, columns), values[:, columns])
