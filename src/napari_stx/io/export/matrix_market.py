"""Counts as a 10x feature-barcode folder, which Seurat and DropletUtils read in R."""

from __future__ import annotations

import gzip
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from napari_stx.io.export import write_cells
from napari_stx.io.export.manifest import MATRIX, Writer
from napari_stx.model.cell_table import free_name
from napari_stx.model.results import counted
from napari_stx.model.work import warn

if TYPE_CHECKING:
    from anndata import AnnData

# Seurat reads barcodes with R's read.table, which heeds quotes and comments and guesses at types.
_PLAIN = re.compile(r"(?!NA$)\w[^\t\r\n\"'#]*")
_WHOLE = re.compile(r"0|[1-9]\d{0,4}|(?!\d*0{5}$)[1-9]\d{5,8}")  # R prints 100000 as 1e+05


def matrix_files(cells: AnnData) -> dict[str, Writer]:
    """The matrix of genes by cells, the names of both, and the table of the cells."""
    barcodes = _barcodes(cells)
    features = [f"{name}\t{name}\tGene Expression" for name in _features(cells.var_names)]
    return {
        f"{MATRIX}/matrix.mtx.gz": partial(_write_matrix, cells),
        f"{MATRIX}/features.tsv.gz": partial(_write_lines, features),
        f"{MATRIX}/barcodes.tsv.gz": partial(_write_lines, barcodes),
        f"{MATRIX}/metadata.csv": partial(write_cells, cells, barcodes=barcodes),
    }


def _barcodes(cells: AnnData) -> list[str]:
    """The cells' names, or cell-ID if R would change any, as it rounds a number of 38 digits."""
    names = [str(name) for name in cells.obs_names]
    are_numbers = pd.to_numeric(pd.Series(names, dtype=object), errors="coerce").notna().all()
    if all(map((_WHOLE if are_numbers else _PLAIN).fullmatch, names)):
        return names
    return [f"cell-{cell}" for cell in cells.obs["cell_id"]]


def _features(genes: Iterable[str]) -> list[str]:
    """The genes' names, with what would break R's table replaced."""
    names = [str(gene) for gene in genes]
    taken = set(names)
    for at, gene in enumerate(names):
        safe = "NA." if gene == "NA" else re.sub(r"[\t\r\n]", " ", gene).replace('"', "'")
        if safe != gene:
            names[at] = free_name(safe, taken, "gene")
            taken.add(names[at])
            warn(f"R cannot read the gene {gene!r}: in {MATRIX}/ it is called {names[at]!r}.")
    return names


@contextmanager
def _compressed(path: Path) -> Iterator[gzip.GzipFile]:
    """With no date or name in it, so that the same counts give the same file."""
    with path.open("wb") as file, gzip.GzipFile("", "wb", 1, file, mtime=0) as packed:
        yield packed


def _write_lines(lines: Iterable[str], path: Path) -> None:
    with _compressed(path) as file:
        file.write("".join(f"{line}\n" for line in lines).encode())


def _write_matrix(cells: AnnData, path: Path) -> None:
    """A count that was not measured is an entry of NaN, since one that is left out is a zero."""
    from scipy import sparse
    from scipy.io import mmwrite

    counts = sparse.csr_matrix(cells.X).T
    if (counts.data == np.rint(counts.data)).all():
        whole = np.promote_types(np.min_scalar_type(int(abs(counts.data).max(initial=0))), np.int32)
        counts.data = counts.data.astype(whole, copy=False)  # of the transpose alone
    elif gaps := int(np.isnan(counts.data).sum()):
        warn(
            f"{MATRIX}/matrix.mtx.gz has NaN for {counted(gaps, 'count')} that could not be "
            "measured: in R, leave out those genes or cells before you normalise."
        )
    with _compressed(path) as file:
        mmwrite(file, counts, symmetry="general")
