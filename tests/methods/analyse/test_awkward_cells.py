"""Every analysis of cells here finishes on the smallest and emptiest inputs."""

import numpy as np
import pandas as pd
import pytest
from gene_tissues import as_cells, planted_cells
from scipy import sparse

from napari_stx import InputError
from napari_stx.methods.registry import methods_of
from napari_stx.model.results import CellValues, flatten

METHODS = [
    one
    for one in methods_of("analyse")
    if one.function.__module__.split(".")[3] in ("celltypes", "genes", "patterns")
    and one.name not in ("along_path", "rename_labels")
]
RNG = np.random.default_rng(0)
MATRICES = {
    "no cells": np.zeros((0, 3)),
    "no genes": np.zeros((4, 0)),
    "no counts": np.zeros((5, 20)),
    "one cell": np.ones((1, 12)),
    "constant": np.full((12, 2), 3),
    "five by two": RNG.poisson(2, (5, 2)),
    "some empty": RNG.poisson(2, (30, 12)) * (np.arange(30) % 3 > 0)[:, None] * (np.arange(12) > 0),
}
each_method = pytest.mark.parametrize("one", METHODS, ids=lambda one: one.name)


def applied(one, cells):
    genes = list(cells.var_names)
    sets = [{"A": genes[:1] or ["absent"], "B": genes[1:3] or ["absent"]}]
    return one.function(cells, *sets * ("gene_sets" in one.inputs))


@pytest.mark.filterwarnings("ignore:No two genes", "error::RuntimeWarning")
@pytest.mark.parametrize("case", MATRICES)
@each_method
def test_awkward_input(one, case):
    matrix = sparse.csr_matrix(MATRICES[case].astype(np.int32))
    count = matrix.shape[0]
    positions = np.random.default_rng(0).random((count, 2))
    sample = np.arange(count) > 27  # a second sample of two cells, or none
    cells = as_cells(matrix, positions, leiden=np.arange(count) % 2, sample=sample)
    if one.name == "score_gene_sets" and not matrix.nnz:
        with pytest.raises(InputError, match="hold no counts"):
            applied(one, cells)
        return
    for result in flatten("", applied(one, cells)).values():
        if isinstance(result, CellValues):
            assert result.table.index.equals(cells.obs_names)
        if "pvalue" in result.table and case in ("constant", "no counts"):
            assert not (result.table["pvalue"] < 0.5).any()


@each_method
def test_dense_and_sparse_agree_and_neither_is_altered(one):
    cells = planted_cells(120, copies=3, others=5)
    cells.obs["leiden"] = np.arange(120) % 3
    counts = cells.X.toarray()
    first = applied(one, cells).table
    np.testing.assert_array_equal(cells.X.toarray(), counts)
    cells.X = counts.astype(float)
    pd.testing.assert_frame_equal(applied(one, cells).table, first, atol=1e-6)
    np.testing.assert_array_equal(cells.X, counts)
    assert (list(cells.obs), list(cells.obsm), list(cells.uns)) == (["leiden"], ["spatial"], [])
