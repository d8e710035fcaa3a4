"""Which cells and genes to keep when some counts were not measured.

`missing` is a boolean CSR matrix (cells, genes) with an entry for each such count.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.sparse import csr_matrix

from napari_stx.model.work import not_measured
from napari_stx.numerics.graphs import indicator_matrix

if TYPE_CHECKING:
    from anndata import AnnData


def missing_counts(matrix: Any) -> csr_matrix:
    """`missing`, for a dense or sparse matrix."""
    if isinstance(matrix, np.ndarray):
        return csr_matrix(~np.isfinite(matrix))
    matrix = csr_matrix(matrix)
    parts = ~np.isfinite(matrix.data), matrix.indices.copy(), matrix.indptr.copy()
    missing = csr_matrix(parts, matrix.shape)
    missing.eliminate_zeros()
    return missing


def measured_molecules(molecules: pd.DataFrame, cells: AnnData) -> pd.DataFrame:
    """The molecules whose cell has a count of their gene, with the cells' unit in ``attrs``.

    A gene that could be read in only a part of a cell would seem to gather there.
    """
    missing = missing_counts(cells.X)
    if missing.nnz and "cell_id" in molecules:
        row = pd.Index(cells.obs["cell_id"]).get_indexer(molecules["cell_id"])
        column = cells.var_names.get_indexer(molecules["gene"])
        lacking = (row >= 0) & (column >= 0) & np.asarray(missing[row, column]).ravel()
        if lacking.any():
            message = "molecules are left out, as their gene was not measured all over their cell"
            not_measured("missing_counts", f"{lacking.sum():,} {message}.")
        molecules = molecules[~lacking]
    molecules = molecules.copy(deep=False)
    molecules.attrs["unit"] = cells.uns.get("unit", "um")
    return molecules


def complete_genes(missing: csr_matrix, samples: np.ndarray, enough: int) -> np.ndarray:
    """The genes that leave the most values, once each cell that lacks one of them has gone.

    No sample is given up for a gene, as long as the samples share `enough` genes.
    """
    cells, genes = missing.shape
    lacking = (indicator_matrix(samples).astype(float) @ missing).toarray()
    absent = (lacking == np.bincount(samples)[:, None]).any(axis=0)
    first = absent.sum() if (~absent).sum() >= min(enough, genes / 2) else 0
    # Genes go in turn, the least measured first. A cell is complete when its last gap has gone.
    order = np.lexsort((-lacking.sum(axis=0), ~absent if first else np.zeros(genes)))
    rank = np.argsort(order)
    turns = csr_matrix((rank[missing.indices] + 1, missing.indices, missing.indptr), missing.shape)
    complete = np.bincount(turns.max(axis=1).toarray().ravel(), minlength=genes + 1).cumsum()
    values = complete * np.arange(genes, -1, -1)
    return rank >= first + values[first:].argmax() if cells else np.ones(genes, bool)


def gaps(missing: csr_matrix) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each set of cells that some genes lack, and those genes. The largest groups come first."""
    by_gene, groups = missing.tocsc(), dict[bytes, tuple[np.ndarray, list[int]]]()
    for gene, cells in enumerate(np.split(by_gene.indices, by_gene.indptr[1:-1])):
        groups.setdefault(cells.tobytes(), (cells, []))[1].append(gene)
    ranked = sorted(groups.values(), key=lambda group: (-len(group[1]), len(group[0])))
    return [(cells, np.array(genes)) for cells, genes in ranked]
