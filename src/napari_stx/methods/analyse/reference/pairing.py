"""The tissue and a reference, side by side on the genes that they share."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import pandas as pd

from napari_stx.methods.analyse.expression import variable_genes
from napari_stx.methods.analyse.options import shared_help
from napari_stx.methods.analyse.prepare import Prepared, prepare
from napari_stx.methods.analyse.reference.matrices import totals
from napari_stx.model.errors import InputError
from napari_stx.model.reference import (
    Reference,
    as_sparse,
    label_column,
    match_names,
    named_like,
    recover_counts,
    usual_label_column,
)
from napari_stx.model.results import CellValues, Roles, Table
from napari_stx.model.work import not_measured, passed, progress, record, stop
from napari_stx.numerics.graphs import indicator_matrix

if TYPE_CHECKING:
    from anndata import AnnData
    from scipy.sparse import csr_matrix

F = TypeVar("F", bound=Callable[..., Any])

MOST_TYPES = 500
_ENOUGH_GENES = 10
_LEAST_OVERLAP = 0.25  # of the shorter of the two lists of genes
_FEW_CELLS = 10
_DEPTH_OF_MEANS = 100  # counts of a typical gene, for a table of means, which has no depth
_HELP = {
    "reference": """Dissociated cells of the same tissue: an .h5ad file, or a table of counts with a
    table of their labels beside it.""",
    "label_key": """The reference's column of cell types. By default, one with a usual name such as
    cell_type, or the only one with text.""",
    "most_genes": """If more genes than this are shared, the types' best markers are used, or with
    no types the most variable.""",
    "neighbours": "How many reference cells are averaged. The nearer ones weigh far more.",
    "size_weight": """How far values follow the cell's total: 0 not at all, 1 as raw counts do. The
    default is about as far as measured counts of a rare gene do, once scaled and logged.""",
    "groups": "A side with more cells than this is condensed to so many groups of similar cells.",
    "share_of": """Whether a weight is a type's share of the spot's cells, or of its molecules. They
    differ where one type has more molecules than another.""",
}


def reference_help(function: F) -> F:
    """`shared_help`, which also describes the parameters that methods with a reference share."""
    doc = inspect.cleandoc(function.__doc__ or "")
    names = set(inspect.signature(function).parameters) - set(doc.splitlines())
    entries = "".join(f"{name}\n    {text}\n" for name, text in _HELP.items() if name in names)
    function.__doc__ = doc.replace("{shared}", entries + "{shared}")
    return shared_help(function)


@dataclass(frozen=True, eq=False)
class Paired:
    """Counts of the same genes, in the usable cells of the tissue and of the reference."""

    data: Prepared
    genes: pd.Index
    tissue: csr_matrix
    reference: csr_matrix
    names: pd.Index
    """The names of the reference's cells."""
    labels: Any
    """Their types, as a Categorical; None if they have none."""
    every_gene: pd.Index
    everything: csr_matrix
    """The reference's counts of `every_gene`, shared or not."""

    @property
    def types(self) -> list[str]:
        return list(self.labels.categories)

    @cached_property
    def pooled(self) -> np.ndarray:
        """(types, genes): the reference's counts, summed."""
        return (indicator_matrix(self.labels.codes).astype(float) @ self.reference).toarray()

    @cached_property
    def profiles(self) -> np.ndarray:
        """(types, genes): the share of a type's molecules that each gene has. None is zero."""
        common = (self.pooled / self.pooled.sum(axis=1, keepdims=True)).mean(axis=0)
        padded = self.pooled + 0.1 + 0.1 * common * len(common)
        return padded / padded.sum(axis=1, keepdims=True)

    @property
    def overlap(self) -> Table:
        """Each gene of the panel, with its name in the reference; those that it lacks first."""
        panel = self.data.genes
        found = match_names(panel, self.every_gene)
        table = {
            "gene": panel,
            "in_reference": found >= 0,
            "reference_gene": np.where(found >= 0, self.every_gene[found], ""),
            "used": panel.isin(self.genes),
        }
        ranked = pd.DataFrame(table).sort_values("in_reference", kind="stable", ignore_index=True)
        label = f"The reference has {(found >= 0).sum():,} of the panel's {len(panel):,} genes"
        return Table(ranked, label=label, summary=label, roles=Roles(genes=("gene",)))

    def with_genes(self, columns: np.ndarray) -> Paired:
        """Only these of the shared genes."""
        tissue, reference = self.tissue[:, columns], self.reference[:, columns]
        return replace(self, genes=self.genes[columns], tissue=tissue, reference=reference)

    def with_cells(self, rows: np.ndarray) -> Paired:
        """Only these of the tissue's cells."""
        return replace(self, data=self.data.with_cells(rows), tissue=self.tissue[rows])

    def with_reference_cells(self, rows: np.ndarray) -> Paired:
        """Only these of the reference's cells."""
        labels = None if self.labels is None else self.labels[rows].remove_unused_categories()
        parts = {"reference": self.reference[rows], "everything": self.everything[rows]}
        return replace(self, names=self.names[rows], labels=labels, **parts)

    def without_empty(self) -> Paired:
        """Without the cells, on either side, that have none of the genes."""
        rows = np.flatnonzero(totals(self.reference) > 0)
        if len(rows) < len(self.names):
            return self.with_reference_cells(rows).without_empty()
        return self.with_cells(np.flatnonzero(totals(self.tissue) > 0))


def pair(
    cells: AnnData, reference: AnnData, label_key: str | None, most_genes: int, *, guess: bool
) -> Paired:
    """Match the genes, and record the overlap. `guess` looks for types if no column is named."""
    column = label_column(reference, label_key) if label_key else None
    column = column or (usual_label_column(reference) if guess else None)
    progress("Matching genes")
    read = Reference.of(reference, column)
    if read.labels is not None and len(types := read.labels.categories) > MOST_TYPES:
        raise InputError(
            f"The reference's {column!r} holds {len(types):,} types: "
            f"set label_key to a column of up to {MOST_TYPES} cell types."
        )
    data, tissue = tissue_counts(cells)
    values = as_sparse(read.counts)
    if read.stored_as == "means":
        values *= np.float32(_DEPTH_OF_MEANS / np.median(values.data))
    values, every_gene = named_like(data.genes, values, read.genes)
    found = match_names(data.genes, every_gene)
    _require_overlap(data.genes, every_gene, found >= 0, "shares")
    seen = (found >= 0) & (totals(values, 0)[found] > 0) & (totals(tissue, 0) > 0)
    _require_overlap(data.genes, every_gene, seen, "has counts in common with the cells for")
    shared = tissue[:, seen], values[:, found[seen]]
    paired = Paired(data, data.genes[seen], *shared, read.cells, read.labels, every_gene, values)
    paired = paired.without_empty()
    if len(paired.genes) > most_genes:
        paired = paired.with_genes(_informative_genes(paired, most_genes)).without_empty()
    missing = data.genes[found < 0]
    overlap = (found >= 0).sum() / min(len(data.genes), len(every_gene))
    lacks = f"The reference lacks {len(missing):,} of the {len(data.genes):,} genes"
    if overlap < _LEAST_OVERLAP:
        stop(
            "reference_overlap",
            f"{lacks}, such as {missing[0]}: give a --reference of the same species, with all of "
            "its genes.",
        )
    elif overlap < 0.5:
        not_measured("reference_overlap", f"{lacks}, such as {missing[0]}, which are not used.")
    else:
        passed("reference_overlap", f"The reference has {(found >= 0).sum():,} of the genes.")
    record(
        genes_shared=(found >= 0).sum(),
        genes_not_in_reference=len(missing),
        genes_used=len(paired.genes),
        cells_used=len(paired.data),
        cells_left_out=cells.n_obs - len(paired.data),
        reference_values=read.stored_as,
        reference_cells=len(paired.names),
        reference_cells_left_out=reference.n_obs - len(paired.names),
    )
    if column is not None:
        record(label_key=column, types=len(paired.types))
    return paired


def pair_types(
    cells: AnnData, reference: AnnData, label_key: str | None, most_genes: int
) -> Paired:
    """`pair`, for the methods that tell the reference's types apart."""
    column = label_column(reference, label_key)
    paired = pair(cells, reference, column, most_genes, guess=False)
    sizes = pd.Series(paired.labels).value_counts()
    if len(sizes) < 2:
        raise InputError(
            f"The reference's {column!r} has one type, {sizes.index[0]}: "
            "set label_key to a column with several."
        )
    if sizes.max() == 1 or sizes.min() >= _FEW_CELLS:
        return paired
    lost = _unrecognised(paired, sizes.index[sizes < _FEW_CELLS])
    few = f"have under {_FEW_CELLS} cells"
    if not lost:
        passed("rare_types", f"The reference's types that {few} are recognised from them.")
        return paired
    found = (
        f"{len(lost)} of the reference's types ({', '.join(lost[:5])}{', ...' * (len(lost) > 5)}) "
        f"{few}, too few to recognise even those"
    )
    if len(sizes) - len(lost) < 2:
        stop("rare_types", f"{found}: give a larger --reference, or a coarser label_key.")
        return paired
    not_measured("rare_types", f"{found}. They are left out, and such cells get the nearest type.")
    rows = np.flatnonzero(~paired.labels.isin(lost))
    record(types=len(sizes) - len(lost), reference_cells=len(rows))
    record(reference_cells_left_out=reference.n_obs - len(rows))
    return paired.with_reference_cells(rows)


def _unrecognised(paired: Paired, rare: pd.Index) -> list[str]:
    """Those of the `rare` types whose cells, each left out in turn, mostly fit another better."""
    codes, types, counts = paired.labels.codes, paired.labels.categories, paired.reference
    sums = np.vstack([totals(counts[codes == code], 0) for code in range(len(types))])
    prior = sums.sum(0) / sums.sum() + 0.1  # so that a gene not yet seen rules out no type

    def log_shares(summed: np.ndarray) -> np.ndarray:
        return np.log((summed + prior) / (summed + prior).sum(1, keepdims=True))

    profiles, lost = log_shares(sums), []
    for code in types.get_indexer(rare):
        own = counts[codes == code].toarray()
        fits = own @ profiles.T
        fits[:, code] = (own * log_shares((sums[code] - own).clip(0))).sum(1)
        if len(own) == 1 or np.mean(fits.argmax(1) == code) < 0.5:
            lost.append(str(types[code]))
    return lost


def with_checks(result: CellValues) -> CellValues:
    """The result, whose summary goes on with those of its extras "overlap" and "accuracy"."""
    lines = [result.extras[key].summary for key in ("overlap", "accuracy") if key in result.extras]
    return result.noting(*(line[0].lower() + line[1:] for line in lines))


def tissue_counts(cells: AnnData) -> tuple[Prepared, csr_matrix]:
    """The usable cells and real genes, and their counts."""
    data = prepare(cells, "none")
    data.require_positive("This method")
    counts = recover_counts(as_sparse(data.raw), "the cells")[0]
    if not counts.nnz:
        raise InputError("The cells have no counts: assign molecules to cells or bins first.")
    return data, counts


def ranked_markers(profiles: np.ndarray) -> np.ndarray:
    """For each type, the genes in order of how much they set it apart from the average type."""
    gain = np.sqrt(profiles) * np.log(profiles / profiles.mean(axis=0))
    return np.argsort(-gain, axis=1, kind="stable")


def _informative_genes(paired: Paired, most: int) -> np.ndarray:
    if paired.labels is not None:
        return np.sort(pd.unique(ranked_markers(paired.profiles).T.ravel())[:most])
    from anndata import AnnData

    # The genes are named by their numbers.
    return variable_genes(prepare(AnnData(paired.reference), "log"), most).genes.to_numpy(int)


def _require_overlap(panel: pd.Index, known: pd.Index, found: np.ndarray, verb: str) -> None:
    needed = int(np.clip(len(panel) // 2 + 1, 4, _ENOUGH_GENES))
    if found.sum() < needed:
        lacking = panel[~found] if not found.all() else panel
        raise InputError(
            f"The reference {verb} only {found.sum()} of the panel's {len(panel):,} genes, and "
            f"{needed} are needed: give a reference of this tissue whose genes (such as "
            f"{', '.join(known[:3])}) are named like the panel's ({', '.join(lacking[:3])})."
        )
