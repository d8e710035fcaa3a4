from itertools import permutations, product

import numpy as np
import pytest
from scipy import linalg, sparse

from napari_stx.methods.analyse.quadratic import QuadraticForm
from napari_stx.numerics.graphs import laplacian


@pytest.mark.parametrize("build", [lambda weights: weights, laplacian])
@pytest.mark.parametrize("sizes", [(7,), (4, 3, 2, 1)])
def test_the_zscore_equals_that_over_every_shuffle(build, sizes):
    rng = np.random.default_rng(0)
    blocks = [np.triu(rng.random((size, size)) ** 3, 1) for size in sizes]
    matrix = build(sparse.csr_matrix(linalg.block_diag(*[one + one.T for one in blocks])))
    members = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    values = rng.exponential(size=(sum(sizes), 1))
    tested = QuadraticForm(matrix, members).test(values)
    shuffles = values[[np.concatenate(p) for p in product(*map(permutations, members))], 0]
    every = np.einsum("si,ij,sj->s", shuffles, matrix.toarray(), shuffles)
    assert tested.value[0] == pytest.approx(every[0])
    assert tested.zscore[0] == pytest.approx((every[0] - every.mean()) / every.std())
