"""From an AnnData to the cells, genes and values that an analysis works on."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse import csr_matrix

from napari_stx.model.codebook import kind_of
from napari_stx.model.errors import InputError
from napari_stx.model.parameters import Names, as_names, label_columns
from napari_stx.model.work import record, track

if TYPE_CHECKING:
    from anndata import AnnData

SMALL_PANEL = 10
"""With fewer genes than this, a cell's total is expression and says little about its size."""

_DOUBLE_UP_TO = 10_000_000  # cells x genes; larger matrices are held in single precision


@dataclass(frozen=True, eq=False)
class Prepared:
    """The usable cells and the real genes of an AnnData. Treat every array as read-only."""

    cells: AnnData
    rows: np.ndarray
    """Which rows of `cells` are kept. Everything below has a row for each of these."""
    genes: pd.Index
    raw: Any
    """X as it was given: a NumPy array or a CSR matrix."""
    is_counts: bool
    size: np.ndarray
    """Each cell's total over the median total; ones where nothing is scaled."""
    normalise: str

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def dtype(self) -> type:
        return np.float64 if len(self) * len(self.genes) <= _DOUBLE_UP_TO else np.float32

    @cached_property
    def counts(self) -> csr_matrix:
        """X as it was given, always sparse."""
        return csr_matrix(self.raw)

    @cached_property
    def values(self) -> csr_matrix:
        """Normalised expression, as scanpy's ``normalize_total`` and ``log1p`` give it."""
        counts = self.counts
        data = counts.data.astype(self.dtype)
        if self.normalise != "none":
            data /= np.repeat(self.size.astype(self.dtype), np.diff(counts.indptr))
        if self.normalise == "log":
            np.log1p(data, out=data)
        # Libraries tidy sparse matrices in place, so no part is shared with the user's X.
        return type(counts)((data, counts.indices.copy(), counts.indptr.copy()), counts.shape)

    @cached_property
    def positions(self) -> np.ndarray:
        """(x, y), or (x, y, z) if z varies."""
        if "spatial" not in self.cells.obsm:
            raise InputError('The cells have no positions: put x and y in obsm["spatial"].')
        positions = np.asarray(self.cells.obsm["spatial"], float)[self.rows, :3]
        flat = positions.shape[1] == 3 and (positions[:, 2] == positions[:1, 2]).all()
        return np.ascontiguousarray(positions[:, :2] if flat else positions)

    @cached_property
    def samples(self) -> np.ndarray:
        """Each cell's sample, numbered from 0 in order of appearance."""
        if "sample" not in self.cells.obs:
            return np.zeros(len(self), np.intp)
        return pd.factorize(self.cells.obs["sample"].iloc[self.rows], use_na_sentinel=False)[0]

    @cached_property
    def members(self) -> list[np.ndarray]:
        """The cells of each sample."""
        ends = np.cumsum(np.bincount(self.samples))
        return np.split(np.argsort(self.samples, kind="stable"), ends)[:-1]

    def dense(self, columns: slice | np.ndarray = slice(None)) -> np.ndarray:
        """A new array of the normalised values of some genes."""
        if not isinstance(self.raw, np.ndarray):
            whole = isinstance(columns, slice) and len(self.genes[columns]) == len(self.genes)
            return (self.values if whole else self.values[:, columns]).toarray()
        block: np.ndarray = np.array(self.raw[:, columns], self.dtype, order="C")
        if self.normalise != "none":
            block /= self.size.astype(self.dtype)[:, None]
        return np.log1p(block, out=block) if self.normalise == "log" else block

    def blocks(self, label: str, entries: int = 2**25) -> Iterator[tuple[slice, np.ndarray]]:
        """Runs of genes and their `dense` values, so that memory stays bounded; with progress."""
        step = max(1, entries // max(len(self), 1))
        starts = range(0, len(self.genes) if len(self) else 0, step)
        # Cutting columns out of rows reads the whole matrix each time.
        transpose = len(starts) > 20 and not isinstance(self.raw, np.ndarray)
        by_gene = self.values.tocsc() if transpose else None
        for start in track(starts, label):
            run = slice(start, min(start + step, len(self.genes)))
            yield run, self.dense(run) if by_gene is None else by_gene[:, run].toarray("C")

    def require_positive(self, what: str) -> None:
        """Refuse values below zero, such as z-scores."""
        if min(self.raw.shape) and self.raw.min() < 0:
            raise InputError(f"{what} cannot take the negative values in X: give it counts.")

    def unscaled(self) -> Prepared:
        """The same cells and genes, with X as it was given for their values."""
        return replace(self, normalise="none")

    def with_genes(self, columns: np.ndarray) -> Prepared:
        """Only these genes. Cells keep the sizes that the whole panel gave them."""
        return replace(self, genes=self.genes[columns], raw=self.raw[:, columns])

    def with_cells(self, rows: np.ndarray) -> Prepared:
        """Only these of the kept cells."""
        return replace(self, rows=self.rows[rows], raw=self.raw[rows], size=self.size[rows])

    def by_sample(self) -> Iterator[Prepared]:
        """The cells of each sample in turn."""
        return iter([self]) if len(self.members) == 1 else map(self.with_cells, self.members)

    def find_genes(self, names: Sequence[str]) -> np.ndarray:
        """The columns of genes that a user named, in any letter case."""
        known = {name.casefold(): i for i, name in enumerate(self.genes)}
        exact = {name: i for i, name in enumerate(self.genes)}
        for name in names:
            if name.casefold() not in known:
                close = difflib.get_close_matches(name.casefold(), known, 1)
                remedy = f"did you mean {self.genes[known[close[0]]]}?" if close else "check it."
                raise InputError(f"The cells have no gene named {name!r}: {remedy}")
        return np.array([exact.get(name, known[name.casefold()]) for name in names], np.intp)

    def labels(self, name: Names) -> pd.Categorical:
        """A column of ``obs`` for the kept cells, as the categories that occur."""
        return labels_of(self.cells, name)[self.rows].remove_unused_categories()

    def per_cell(self, columns: Any) -> pd.DataFrame:
        """A table for the kept cells (a dict or a data frame), with NaN rows for all others."""
        table = pd.DataFrame(columns).set_axis(self.rows).reindex(range(self.cells.n_obs))
        return table.set_axis(self.cells.obs_names)


def prepare(cells: AnnData, normalise: str | None = None, min_counts: int = 0) -> Prepared:
    """Leave out controls and unusable cells, choose the normalisation, and record both.

    A cell is unusable if a coordinate or a value is missing, or if it has no counts to scale.
    """
    if not hasattr(cells, "obsm"):
        raise InputError(
            f"The cells cannot be a {type(cells).__name__}: give an AnnData, such as the .cells of "
            "a project or of an assignment."
        )
    if cells.X is None and cells.n_obs and cells.n_vars:
        raise InputError("The cells have no expression: put the counts in X.")
    matrix: Any = np.zeros(cells.shape) if cells.X is None else cells.X
    if hasattr(matrix, "to_memory"):
        matrix = matrix.to_memory()
    matrix = sparse.csr_matrix(matrix) if sparse.issparse(matrix) else np.asarray(matrix)
    matrix = matrix.astype(np.float32) if matrix.dtype == np.float16 else matrix
    if sparse.issparse(matrix) and not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    real = ~_controls(cells.var)
    matrix = matrix if real.all() else matrix[:, real]

    stored: Any = matrix.data if sparse.issparse(matrix) else matrix.ravel("K")
    signed = bool(np.fmin.reduce(stored, initial=0) < 0)
    is_counts = not signed and _whole(stored)
    normalise = normalise or ("log" if is_counts else "none")
    if signed and normalise != "none":
        raise InputError('X holds negative values, which cannot be scaled: use normalise="none".')

    totals = np.asarray(matrix.sum(axis=1), float).ravel()
    usable = np.isfinite(totals) & (totals >= (min_counts or -np.inf))
    if "spatial" in cells.obsm:
        usable &= np.isfinite(np.asarray(cells.obsm["spatial"], float)[:, :3]).all(axis=1)
    size = np.ones(len(totals))
    if normalise != "none" and real.sum() >= SMALL_PANEL:
        usable &= totals > 0
        size = totals / (np.median(totals[usable]) if usable.any() else 1)
    rows = np.flatnonzero(usable)
    record(
        normalise=normalise,
        cells_used=len(rows),
        cells_left_out=len(usable) - len(rows),
        controls_left_out=int((~real).sum()),
    )
    genes = pd.Index([str(name) for name in cells.var_names[real]], dtype=object)
    matrix = matrix if usable.all() else matrix[rows]
    return Prepared(cells, rows, genes, matrix, is_counts, size[rows], normalise)


def labels_of(cells: AnnData, names: Names) -> pd.Categorical:
    """The first of these columns of ``obs`` that the cells have, as categories named by text."""
    name = next(iter(label_columns(names, cells.obs)), ", ".join(as_names(names)))
    if name not in cells.obs:
        known = ", ".join(map(str, cells.obs.select_dtypes(exclude="number"))) or "none yet"
        raise InputError(f"The cells have no labels {name!r}: run leiden, or choose from {known}.")
    labels = pd.Categorical(cells.obs[name])
    if labels.categories.dtype.kind == "f" and not _whole(labels.categories.to_numpy()):
        raise InputError(f"{name!r} holds measurements, not labels: choose a column of classes.")
    return labels.rename_categories([str(label) for label in labels.categories])


def _controls(var: pd.DataFrame) -> np.ndarray:
    controls = np.array([kind_of(str(name)) != "gene" for name in var.index], bool)
    if "is_control" in var:
        controls |= var["is_control"].isin([True]).to_numpy()
    if "feature_types" in var:
        kinds = var["feature_types"].astype(str)
        controls |= kinds.str.contains("control|codeword|blank", case=False).to_numpy(bool)
    return controls


def _whole(values: np.ndarray) -> bool:
    if values.dtype.kind != "f":
        return True
    parts = (values[start : start + 2**16] for start in range(0, len(values), 2**16))
    return not any((part > np.floor(part)).any() for part in parts)
