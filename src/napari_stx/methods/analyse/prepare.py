"""From an AnnData to the cells, genes and values that an analysis works on.

A count that was not measured is NaN, and is never read as zero. What goes depends on what a method
`needs`:

- "matrix": the genes or the cells whose loss is least, so that no NaN is left.
- "each gene": only cells whose size cannot be told. NaN stays, for `Prepared.gene_by_gene`.
- "places": no cell, and every gene.

A cell's size is its total over the genes that all kept cells have.
"""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse import csr_matrix

from napari_stx.methods.analyse.depth import Depth
from napari_stx.methods.analyse.missing import complete_genes, gaps, missing_counts
from napari_stx.model.codebook import kind_of
from napari_stx.model.errors import InputError
from napari_stx.model.parameters import Names, as_names, label_columns
from napari_stx.model.results import counted
from napari_stx.model.work import current, not_measured, record, track
from napari_stx.numerics.neighbours import far_outside
from napari_stx.numerics.side_by_side import runs, side_by_side
from napari_stx.numerics.sparse_columns import dense_columns

if TYPE_CHECKING:
    from anndata import AnnData

SMALL_PANEL = 10
"""With fewer genes than this, a cell's total is expression and says little about its size."""

_CELLS_TESTED = 1_000_000  # over all the runs of `gene_by_gene`, if those are more than 16
_BLOCK = 2**25  # values that are dense at a time
_AT_ONCE = 2**20  # values that a task normalises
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
    unmeasured: np.ndarray
    """The rows of `cells` that have a place, and lack a count."""
    panel: Prepared | None = None
    """If genes were left out to make the matrix complete, the cells with those genes too."""
    depth: Depth | None = None
    """For tests in space, which `residuals.prepare_tests` prepares."""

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
        size: np.ndarray = self.size.astype(self.dtype)
        data = counts.data.astype(self.dtype)

        def normalise(rows: slice) -> None:
            ends = counts.indptr[rows.start : rows.stop + 1]
            part = data[ends[0] : ends[-1]]
            part /= np.repeat(size[rows], np.diff(ends))
            if self.normalise == "log":
                np.log1p(part, out=part)

        if self.normalise != "none":
            side_by_side(normalise, runs(len(self), _AT_ONCE * len(self) // max(counts.nnz, 1)))
        # Libraries tidy sparse matrices in place, so no part is shared with the user's X.
        return csr_matrix((data, counts.indices.copy(), counts.indptr.copy()), counts.shape)

    @property
    def _readable(self) -> csr_matrix:
        """`values`, or to spare a copy X itself if that is the same."""
        return self.counts if self.normalise == "none" else self.values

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
        return _samples(self.cells, self.rows)

    @cached_property
    def members(self) -> list[np.ndarray]:
        """The cells of each sample."""
        ends = np.cumsum(np.bincount(self.samples))
        return np.split(np.argsort(self.samples, kind="stable"), ends)[:-1]

    def dense(self, columns: slice | np.ndarray = slice(None)) -> np.ndarray:
        """A new array of the normalised values of some genes."""
        if not isinstance(self.raw, np.ndarray):
            return dense_columns(self._readable, columns).astype(self.dtype, copy=False)
        block: np.ndarray = np.array(self.raw[:, columns], self.dtype, order="C")
        if self.normalise != "none":
            block /= self.size.astype(self.dtype)[:, None]
        return np.log1p(block, out=block) if self.normalise == "log" else block

    def blocks(self, label: str, entries: int = _BLOCK) -> Iterator[tuple[slice, np.ndarray]]:
        """Runs of genes and their `dense` values, so that memory stays bounded; with progress."""
        for run in track(self._runs(entries), label):
            yield run, self.dense(run)

    def map_runs(
        self, function: Callable[[slice], None], label: str, in_turn: bool = False
    ) -> None:
        """Call a function for the runs of genes that `blocks` gives: on all workers, or in turn."""
        if in_turn:
            for run in track(self._runs(_BLOCK), label):
                function(run)
            return
        if not isinstance(self.raw, np.ndarray):
            self._readable.sum_duplicates()  # so that no two threads make it, or check its order
        side_by_side(function, self._runs(_BLOCK), label, task_bytes=16 * _BLOCK)

    def _runs(self, entries: int) -> list[slice]:
        return runs(len(self.genes), entries // len(self)) if len(self) else []

    def require_positive(self, what: str) -> None:
        """Refuse values below zero, such as z-scores."""
        if _signed(self.raw):
            raise InputError(f"{what} cannot take the negative values in X: give it counts.")

    def unscaled(self) -> Prepared:
        """The same cells and genes, with X as it was given for their values."""
        return replace(self, normalise="none")

    def with_genes(self, columns: np.ndarray) -> Prepared:
        """Only these genes. Cells keep the sizes that the whole panel gave them."""
        return replace(self, genes=self.genes[columns], raw=self.raw[:, columns], panel=None)

    def with_cells(self, rows: np.ndarray) -> Prepared:
        """Only these of the kept cells."""
        depth = self.depth and self.depth[rows]
        return replace(
            self, rows=self.rows[rows], raw=self.raw[rows], size=self.size[rows], depth=depth
        )

    def with_whole_panel(self) -> Prepared:
        """The same cells and sizes, with the genes that some of them lack put back."""
        if self.panel is None:
            return self
        raw = self.panel.raw[np.searchsorted(self.panel.rows, self.rows)]
        return replace(self, genes=self.panel.genes, raw=raw, panel=None)

    def measured_in(self, columns: np.ndarray) -> Prepared:
        """Only the cells in which all of these genes were measured."""
        lacking = missing_counts(self.raw[:, columns]).getnnz(axis=1) > 0
        if not lacking.any():
            return self
        not_measured(
            "missing_counts",
            f"{listed(self.genes[columns])}: {lacking.sum():,} of {len(self):,} cells lack a "
            "count, and are left out.",
        )
        return self.with_cells(~lacking)

    def gene_by_gene(
        self, test: Callable[[Prepared], dict[str, Any]], most: int | None = None
    ) -> dict[str, Any]:
        """Test each gene in the cells in which it was measured. Arrays have genes as last axis.

        `test` runs once for each set of cells, and at most `most` times: other genes get NaN.
        """
        if not len(self.unmeasured) or not (missing := missing_counts(self.raw)).nnz:
            return test(self)
        groups = [group for group in gaps(missing) if len(group[0]) < len(self)]
        groups = groups[: most or max(16, _CELLS_TESTED // len(self))]
        found: dict[str, Any] = {}
        for lacking, columns in groups or [(np.arange(len(self)), np.arange(len(self.genes)))]:
            described = dict(current().measured) if found else {}
            part = self.with_genes(columns).with_cells(np.delete(np.arange(len(self)), lacking))
            for name, values in test(part).items():
                text = values.dtype.kind in "UO"
                shape = *values.shape[:-1], len(self.genes)
                blank = np.full(shape, "", object) if text else np.full(shape, np.nan)
                found.setdefault(name, blank)[..., columns] = values
            record(**described)  # the largest group speaks for the run
        tested = np.isin(range(len(self.genes)), [i for _, columns in groups for i in columns])
        if len(partly := self.genes[tested & (missing.getnnz(axis=0) > 0)]):
            message = "not measured in every cell, and tested in the others alone"
            not_measured("missing_counts", f"{listed(partly)}: {message}.")
        if not tested.all():
            message = "not tested, as counts are missing in all cells or in too many sets of them"
            not_measured("missing_counts", f"{listed(self.genes[~tested])}: {message}.")
        return found

    @cached_property
    def strays(self) -> np.ndarray:
        """Whether each cell lies far outside its sample."""
        found = np.zeros(len(self), bool)
        for members in self.members:
            found[members] = far_outside(self.positions[members])
        return found

    def without_strays(self) -> Prepared:
        """For models of the tissue's whole extent, which one distant cell would stretch."""
        if not self.strays.any():
            return self
        not_measured(
            "stray_cells",
            f"Left out as far outside the tissue: {counted(int(self.strays.sum()), 'cell')}.",
        )
        return self.with_cells(~self.strays)

    def by_sample(self) -> Iterator[Prepared]:
        """The cells of each sample in turn."""
        return iter([self]) if len(self.members) == 1 else map(self.with_cells, self.members)

    def find_genes(self, names: Sequence[str]) -> np.ndarray:
        """The columns of genes that a user named, in any letter case."""
        known = {name.casefold(): i for i, name in enumerate(self.genes)}
        exact = {name: i for i, name in enumerate(self.genes)}
        for name in names:
            if name.casefold() not in known:
                if self.panel is not None and len(self.panel.find_genes([name])):
                    raise InputError(f"{name} was not measured in all cells: name another gene.")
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


def prepare(
    cells: AnnData,
    normalise: str | None = None,
    min_counts: int = 0,
    *,
    needs: Literal["matrix", "each gene", "places"] = "matrix",
) -> Prepared:
    """Leave out controls and unusable cells, choose the normalisation, and record both.

    A cell is unusable if a coordinate is missing, if it has no counts to scale, or if it lacks
    counts that the method `needs`.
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
    signed = _signed(matrix)
    is_counts = not signed and _whole(stored)
    normalise = normalise or ("log" if is_counts else "none")
    if signed and normalise != "none":
        raise InputError('X holds negative values, which cannot be scaled: use normalise="none".')

    genes = pd.Index([str(name) for name in cells.var_names[real]], dtype=object)
    usable, common = np.ones(cells.n_obs, bool), np.ones(len(genes), bool)
    if "spatial" in cells.obsm:
        usable &= np.isfinite(np.asarray(cells.obsm["spatial"], float)[:, :3]).all(axis=1)
    totals = np.asarray(matrix.sum(axis=1), float).ravel()
    unmeasured = np.flatnonzero(usable & ~np.isfinite(totals))
    scaled = normalise != "none" and len(genes) >= SMALL_PANEL
    if len(unmeasured) and needs == "places":
        totals[unmeasured] = totals[np.isfinite(totals)].max(initial=1)
    elif len(unmeasured):
        usable, common = _measured(cells, matrix, genes, usable, needs == "matrix", scaled)
        totals = np.asarray(matrix[:, common].sum(axis=1), float).ravel()
        scaled &= bool(common.sum() >= SMALL_PANEL)
    usable &= totals >= (min_counts or -np.inf)
    size = np.ones(len(totals))
    if scaled:
        usable &= totals > 0
        size = totals / (np.median(totals[usable]) if usable.any() else 1)
    rows = np.flatnonzero(usable)
    record(
        normalise=normalise,
        cells_used=len(rows),
        cells_left_out=len(usable) - len(rows),
        controls_left_out=int((~real).sum()),
    )
    if needs == "places":
        genes, matrix = genes[:0], np.zeros((cells.n_obs, 0))
    matrix = matrix if usable.all() else matrix[rows]
    data = Prepared(cells, rows, genes, matrix, is_counts, size[rows], normalise, unmeasured)
    if needs == "matrix" and not common.all():
        return replace(data.with_genes(common), panel=data)
    return data


def _measured(
    cells: AnnData, matrix: Any, genes: pd.Index, placed: np.ndarray, whole: bool, scaled: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Which of the placed cells to keep, and the genes that all of those have."""
    missing = missing_counts(matrix)
    rows = np.flatnonzero(placed & (missing.getnnz(axis=1) < len(genes)))
    if not len(rows):
        raise InputError("No count was measured in any cell: X holds only NaN.")
    missing = missing[rows]
    common = missing.getnnz(axis=0) == 0
    if whole or (scaled and common.sum() < max(SMALL_PANEL, len(genes) / 2)):
        common = complete_genes(missing, _samples(cells, rows), SMALL_PANEL)
        rows = rows[missing[:, common].getnnz(axis=1) == 0]
    if lost := placed.sum() - len(rows):
        message = f"{lost:,} of {placed.sum():,} cells lack counts, and are left out."
        not_measured("missing_counts", message)
    if whole and not common.all():
        message = f"{listed(genes[~common])}: not measured in every cell, and left out."
        not_measured("missing_counts", message)
    return np.isin(np.arange(len(placed)), rows), common


def listed(genes: pd.Index) -> str:
    """The first few names, for a message."""
    return ", ".join(genes[:5]) + f" and {len(genes) - 5:,} more" * (len(genes) > 5)


def length_name(owner: AnnData | pd.DataFrame, name: str) -> str:
    """A name for a length, which ends in the unit that these cells or molecules state."""
    notes = owner.attrs if isinstance(owner, pd.DataFrame) else owner.uns
    return f"{name}_um" if notes.get("unit", "um") == "um" else f"{name}_px"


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


def _samples(cells: AnnData, rows: np.ndarray) -> np.ndarray:
    if "sample" not in cells.obs:
        return np.zeros(len(rows), np.intp)
    return pd.factorize(cells.obs["sample"].iloc[rows], use_na_sentinel=False)[0]


def _signed(matrix: Any) -> bool:
    stored = matrix.data if sparse.issparse(matrix) else matrix.ravel("K")
    return bool(np.fmin.reduce(stored, initial=0) < 0)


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
