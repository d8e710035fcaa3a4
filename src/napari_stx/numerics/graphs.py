"""Sparse adjacency matrices, (nodes, nodes): their weightings, and labels of their nodes."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy.sparse import csr_matrix, diags


def undirected(graph: csr_matrix) -> csr_matrix:
    """Neighbours in either direction are neighbours in both."""
    return graph.maximum(graph.T).tocsr()


def row_standardised(graph: csr_matrix) -> csr_matrix:
    """Weights that sum to one in each row, so that ``graph @ x`` is the neighbours' mean."""
    weights = graph.astype(float)
    weights.data /= np.repeat(np.asarray(weights.sum(axis=1)).ravel(), np.diff(weights.indptr))
    return weights


def smoothing_matrix(graph: csr_matrix) -> csr_matrix:
    """The matrix that averages each cell with its neighbours."""
    itself = np.full(graph.shape[0], graph.data.max() if graph.nnz else 1.0)
    return row_standardised(graph + diags(itself, shape=graph.shape))


def laplacian(weights: csr_matrix) -> csr_matrix:
    """For symmetric weights, the matrix L for which z'Lz sums w (z_i - z_j)^2 over the edges."""
    return (diags(np.asarray(weights.sum(axis=1)).ravel(), shape=weights.shape) - weights).tocsr()


def indicator_matrix(groups: np.ndarray, count: int = 0) -> csr_matrix:
    """(groups, rows) for groups numbered from 0. Its product with values sums them by group."""
    shape = (max(count, groups.max(initial=-1) + 1), len(groups))
    return csr_matrix((np.ones(len(groups), np.float32), (groups, np.arange(len(groups)))), shape)


def numbered_by_size(labels: np.ndarray) -> pd.Categorical:
    """Any labels as the categories "1", "2" and so on, from the most frequent."""
    codes, names = pd.factorize(labels)
    rank = np.argsort(np.argsort(-np.bincount(codes), kind="stable"))
    return pd.Categorical.from_codes(rank[codes], [str(i + 1) for i in range(len(names))])
