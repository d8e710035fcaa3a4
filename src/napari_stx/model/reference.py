"""The one reading of a single-cell reference: its cell types, its counts and its genes' names."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from napari_stx.model.errors import InputError
from napari_stx.model.work import put_right, stop

if TYPE_CHECKING:
    from anndata import AnnData
    from scipy.sparse import csr_matrix

LABELS = ("celltype", "celltypes", "type", "class", "label", "annotation", "subclass", "cluster")
"""The usual names of a column of cell types, best first, without case or punctuation."""

_UNLABELLED = ("", "nan", "none", "n/a", "na", "<na>", "unknown", "unassigned")
LARGEST_LOG = 20  # log2 of a million
_PROBED_CELLS = 200
_INVERSES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "scaled counts": lambda values: values,
    "logs of counts": np.expm1,
    "base-2 logs of counts": lambda values: np.expm1(values * np.log(2)),
    "base-10 logs of counts": lambda values: np.expm1(values * np.log(10)),
}


@dataclass(frozen=True, eq=False)
class Reference:
    """What every method sees of a reference's AnnData."""

    counts: Any
    """(cells, genes), dense or CSR. It may be the user's own matrix, so it is read-only."""
    stored_as: str
    """What the AnnData held: "counts", "logs of counts", or "means" with a row for each type."""
    cells: pd.Index
    labels: Any
    """The cells' types, as a Categorical; None if none were asked for."""
    genes: pd.MultiIndex
    """A level for each way in which ``var`` names the genes, its index first."""

    @classmethod
    def of(cls, reference: AnnData, column: str | None) -> Reference:
        """Find and recover the counts. With a `column` of types, unlabelled cells are left out."""
        _require_anndata(reference)
        counts, var = _stored_counts(reference)
        cells, labels = reference.obs_names, None if column is None else _types(reference, column)
        if labels is not None and not (known := labels.codes >= 0).all():
            counts, cells, labels = counts[known], cells[known], labels[known]
        if labels is not None and len(labels) == len(labels.categories) and _entries(counts).any():
            stored_as = "means"
        else:
            counts, stored_as = recover_counts(counts, "the reference", amounts=True)
        ids, texts = var.index.astype(str), var.select_dtypes(exclude=["number", "bool"])
        others = (np.where(one.isna(), ids, one.astype(str)) for _, one in texts.items())
        return cls(counts, stored_as, cells, labels, pd.MultiIndex.from_arrays([ids, *others]))


def usual_label_column(reference: AnnData) -> str | None:
    """The column of ``obs`` that has a usual name for cell types, or else the only one of text."""
    _require_anndata(reference)
    plain, texts = _by_plain_name(reference), _text_columns(reference)
    usual = [plain[name] for name in LABELS if name in plain]
    return usual[0] if usual else texts[0] if len(texts) == 1 else None


def label_column(reference: AnnData, label_key: str | None) -> str:
    """The column of the reference's ``obs`` that holds its cell types, named in any case."""
    _require_anndata(reference)
    if label_key in reference.obs:
        return str(label_key)
    named = _by_plain_name(reference).get(_plain(label_key))
    if found := named if label_key else usual_label_column(reference):
        return found
    problem = f"no column {label_key!r}" if label_key else "no column that is clearly cell types"
    choices = ", ".join(_text_columns(reference) or map(str, reference.obs))
    remedy = f"set label_key to one of {choices}"
    raise InputError(
        f"The reference has {problem}: "
        f"{remedy if choices else 'put them in its obs, or in a table beside its counts'}."
    )


def named_like(panel: pd.Index, values: Any, genes: pd.Index) -> tuple[Any, pd.Index]:
    """Name the columns of `values` by the level of `genes` that matches most of the panel.

    Columns of one name are summed: several ids can share a symbol, and the first is often empty.
    """
    from scipy.sparse import csr_matrix

    levels = (genes.get_level_values(level) for level in range(genes.nlevels))
    best = max(levels, key=lambda names: (match_names(panel, names) >= 0).sum())
    codes, names = pd.Index([str(name).strip() for name in best], dtype=object).factorize()
    if len(names) < len(codes):
        values = values @ csr_matrix((np.ones_like(codes, "f4"), (range(len(codes)), codes)))
    return values, names


def match_names(wanted: Iterable[str], known: Iterable[object]) -> np.ndarray:
    """Where each wanted gene stands among the known, in any letter case; -1 if nowhere."""
    # An exact name wins over one that differs in case, and the first over a repeat.
    backwards = list(enumerate(str(name).strip() for name in known))[::-1]
    exact, loose = {n: i for i, n in backwards}, {n.casefold(): i for i, n in backwards}
    return np.array([exact.get(gene, loose.get(gene.casefold(), -1)) for gene in wanted], int)


def as_sparse(matrix: Any) -> csr_matrix:
    """A copy in single precision, with no stored zeros."""
    from scipy.sparse import csr_matrix

    matrix = matrix if hasattr(matrix, "nnz") else np.asarray(matrix, np.float32)
    values = csr_matrix(matrix, dtype=np.float32, copy=True)
    values.sum_duplicates()
    values.eliminate_zeros()
    return values


def exact_counts(matrix: Any) -> tuple[csr_matrix, str] | None:
    """The counts behind scaled or logged values, and what those were, if they can be told.

    A cell's smallest value is nearly always one molecule. The right inverse is the one that makes
    its other values whole multiples of that.
    """
    values = as_sparse(matrix)
    probe = values[:: max(1, values.shape[0] // _PROBED_CELLS)]
    small = values.data.max() <= LARGEST_LOG
    for name, inverse in list(_INVERSES.items())[: None if small else 1]:
        multiples = _over_smallest(probe, inverse)
        # Large numbers are whole to within rounding, whatever they are.
        telling = multiples[(multiples > 1.001) & (multiples < 20)]
        if len(telling) and np.mean(abs(telling - telling.round()) < 0.03) > 0.6:
            values.data = _over_smallest(values, inverse).round()
            return values, name
    return None


def recover_counts(matrix: Any, whose: str, *, amounts: bool = False) -> tuple[Any, str]:
    """Undo scaling and logs, and say what the values were. Counts are returned as they are.

    Stops if the counts cannot be told, unless `amounts` in proportion to them will do.
    """
    if _are_whole(_entries(matrix)):
        return matrix, "counts"
    if found := exact_counts(matrix):
        return found
    values = as_sparse(matrix)
    small = values.data.max() <= LARGEST_LOG
    inverse = _inverse_with_equal_totals(values) if small else _INVERSES["scaled counts"]
    if amounts and inverse:
        put_right(
            "raw_counts",
            f"The values of {whose} are not counts. Any logs are undone, and the amounts are "
            "scaled so that a usual one is 1.",
        )
    else:
        stop(
            "raw_counts",
            f"The values of {whose}, up to {values.data.max():.3g}, are not counts and cannot be "
            "turned back into them, but this method models counts: put those in layers['counts'].",
        )
    values.data = (inverse or np.expm1)(values.data).astype(np.float32)
    values.data /= np.median(values.data)
    return values, "logs" if small else "scaled values"


def _inverse_with_equal_totals(values: csr_matrix) -> Callable[[Any], Any] | None:
    """Cells are scaled to one total before logs are taken, which tells the base of the logs."""
    probe = values[:: max(1, values.shape[0] // _PROBED_CELLS)]
    starts = probe.indptr[:-1][np.diff(probe.indptr) > 0]
    totals = {f: np.add.reduceat(f(probe.data.astype(float)), starts) for f in _INVERSES.values()}
    spread = {inverse: sums.std() / sums.mean() for inverse, sums in totals.items()}
    best, second = sorted(spread, key=spread.__getitem__)[:2]
    return best if spread[best] < min(0.1, spread[second] / 2) else None


def _over_smallest(values: csr_matrix, inverse: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """The inverse of each stored value, over the smallest of its row."""
    data, lengths = inverse(values.data), np.diff(values.indptr)
    smallest = np.minimum.reduceat(data, values.indptr[:-1][lengths > 0])
    return (data / np.repeat(smallest, lengths[lengths > 0])).astype(np.float32)


def _stored_counts(reference: AnnData) -> tuple[Any, pd.DataFrame]:
    """The first matrix of whole numbers, or else the first with no negative ones; and its genes."""
    layers = [name for name in reference.layers if re.search("count|raw|umi", name or "", re.I)]
    stored = [reference.layers.get("counts"), reference.X, *map(reference.layers.get, layers)]
    places: list[tuple[Any, Any]] = [(one, reference.var) for one in stored if one is not None]
    if reference.raw is not None:
        places.append((reference.raw.X, reference.raw.var))
    fallback = None
    for matrix, var in places:
        matrix = matrix.to_memory() if hasattr(matrix, "to_memory") else matrix
        matrix = matrix.tocsr() if hasattr(matrix, "nnz") else np.asarray(matrix)
        if np.isfinite(entries := _entries(matrix)).all() and entries.min(initial=0) >= 0:
            if _are_whole(entries):
                return matrix, var
            fallback = fallback or (matrix, var)
    if fallback is None:
        raise InputError(
            "The reference has negative or missing values, as after scaling: "
            'give it raw counts in X, in layers["counts"] or in raw.'
        )
    return fallback


def _entries(matrix: Any) -> np.ndarray:
    return np.asarray(matrix.data if hasattr(matrix, "nnz") else matrix, np.float32)


def _are_whole(values: np.ndarray) -> bool:
    return bool((values == np.floor(values)).all())


def _types(reference: AnnData, column: str) -> pd.Categorical:
    given = pd.Categorical(reference.obs[column]).remove_unused_categories()
    names = given.categories
    if names.dtype.kind == "f" and (names % 1 == 0).all():
        names = names.astype(int)
    spelt = [" ".join(str(name).split()) for name in names]
    types = pd.Index([n for n in dict.fromkeys(spelt) if n.casefold() not in _UNLABELLED], object)
    if names.dtype.kind == "f" or not len(types):
        raise InputError(
            f"The reference's {column!r} holds {'measurements' if len(types) else 'no types'}: "
            "set label_key to a column of cell types."
        )
    return pd.Categorical.from_codes(np.append(types.get_indexer(spelt), -1)[given.codes], types)


def _require_anndata(reference: object) -> None:
    if not hasattr(reference, "obs"):
        raise InputError(
            f"The reference is a {type(reference).__name__}, not an AnnData: "
            "read its file with napari_stx.io.reference.read_reference."
        )


def _plain(name: object) -> str:
    return re.sub(r"[\W_]", "", str(name).casefold())


def _by_plain_name(reference: AnnData) -> dict[str, str]:
    return {_plain(name): str(name) for name in reference.obs}


def _text_columns(reference: AnnData) -> list[str]:
    return [str(name) for name in reference.obs.select_dtypes(exclude=["number", "bool"])]
