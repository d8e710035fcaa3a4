"""Each cell's share of foreign molecules, and its counts without them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy.sparse import csr_matrix

from napari_stx.methods.analyse.counts import ratio, samples_of
from napari_stx.methods.analyse.prepare import Prepared, prepare
from napari_stx.methods.analyse.purity.admixture import Admixture, contrast
from napari_stx.methods.analyse.purity.located import Located, SampleMolecules, can_locate
from napari_stx.methods.analyse.purity.pieces import (
    FEWEST_GENES,
    cut_pieces,
    entry_rows,
    means_by,
    normalised,
)
from napari_stx.methods.analyse.purity.surroundings import Surroundings, Types
from napari_stx.methods.assign.multinomial_mixture import gene_prior
from napari_stx.methods.registry import method
from napari_stx.model.cell_table import IDENTIFIERS, sample_columns
from napari_stx.model.molecule_table import MoleculeTable, in_parts
from napari_stx.model.parameters import Seed
from napari_stx.model.results import CellCounts, CellValues
from napari_stx.model.work import not_measured, progress, record
from napari_stx.numerics.neighbours import on_lattice
from napari_stx.numerics.side_by_side import side_by_side

if TYPE_CHECKING:
    from anndata import AnnData

# Chosen on simulated sections of brain and of amplicons, with seed 10.
_PIECE = 5  # molecules, at most
_FEWEST_CELLS = 10
_TYPED_CELLS, _FITTED_MOLECULES = 5000, 300_000
_LEAST_DISTANCE, _LEAST_CONTRAST = 0.05, 10.0  # between the two most unlike types; in all
_LEAST_LOCATED = 0.5  # the share of the counts that the molecules must account for
_UNLOCATED = "the table of molecules does not say where most of the counts lie"


class _Unmeasurable(Exception):
    """Why a sample's spillover cannot be told."""


@method(recommended=True, version=2)
@in_parts
def correct_spillover(cells: AnnData, molecules: pd.DataFrame, *, seed: Seed = 0) -> CellValues:
    """Score each cell's contamination by its neighbours and neuropil, and correct its counts.

    Cells are cut into pieces of a few molecules. Each piece is a mixture of its own cell and of a
    type nearby or the background, with a prior that is learned from where it lies. Types come from
    the data, sample by sample, and a cell may differ from its type. A molecule is at least as
    doubtful as its ``cell_probability`` says. The raw counts stay as they are.

    Parameters
    ----------
    cells
        With raw counts and positions, from any assignment or vendor.
    molecules
        With their ``cell_id``.
    seed
        Fixes which cells of a large sample the model is fitted on.

    Returns
    -------
    CellValues
        ``contamination``, the expected share of a cell's molecules that are not its own, and its
        ``corrected_total``. The extra ``counts`` leaves out each molecule that is more likely
        foreign than not. All are NaN where they could not be measured.

    References
    ----------
    Yang et al. (2020) Decontamination of ambient RNA in single-cell RNA-seq with DecontX. Genome
    Biology 21:57.

    Examples
    --------
    >>> import napari_stx as stx
    >>> tissue = stx.simulate.tissue(stray=0.5)
    >>> grown = stx.expand(tissue.molecules, tissue.masks().nuclei, distance_um=8)
    >>> found = stx.correct_spillover(grown.cells, grown.molecules)
    >>> bool(found.extras["counts"].cells.X.sum() < grown.cells.X.sum())
    True
    """
    data = prepare(cells, "none", needs="each gene")
    raw, samples = data.counts.astype(np.float32, copy=False), samples_of(cells.obs)[data.rows]
    own, (score, total) = np.full(raw.nnz, np.nan, np.float32), np.full((2, len(data)), np.nan)
    before, types, table = 0.0, {}, MoleculeTable.of(molecules)
    for name in samples.categories:
        chosen = np.asarray(samples == name)
        try:
            _check(data, table, chosen)
            sample, rng = SampleMolecules(data, table, name, chosen), np.random.default_rng(seed)
            for rows, shares, count in _foreign_shares(raw, sample, rng):
                counts, types[name] = _known(raw, rows), count
                row, sums = entry_rows(counts), np.ravel(counts.sum(1, dtype=float))
                at = np.arange(counts.nnz) + (raw.indptr[rows] - counts.indptr[:-1])[row]
                own[at] = raw.data[at] - np.rint(shares[1] * raw.data[at])
                score[rows] = ratio(np.bincount(row, shares[0] * counts.data, len(rows)), sums)
                total[rows] = np.bincount(row, np.nan_to_num(own[at]), len(rows))
                before += sums.sum()
        except _Unmeasurable as reason:
            where = f" in {name}" * (len(samples.categories) > 1)
            not_measured("spillover", f"Contamination is not measured{where}: {reason}.")
    record(types=types.get("", types))
    values = data.per_cell({"contamination": score, "corrected_total": total})
    if not np.isfinite(score).any():
        return CellValues(values, label="Contamination", summary="Not measured")
    corrected, kept = _as_cells(data, own, np.isfinite(total)), np.nansum(total) / before
    label, summary = "Counts corrected for spillover", f"{kept:.0%} of the counts are kept"
    return CellValues(
        values,
        label="Contamination",
        summary=f"A median of {np.nanmedian(score):.0%} of a cell's molecules are not its own; "
        f"the corrected counts keep {kept:.0%}",
        extras={"counts": CellCounts(corrected, label=label, summary=summary)},
    )


def _known(raw: csr_matrix, rows: np.ndarray) -> csr_matrix:
    """The counts of some cells, with a stored 0 for each that was not measured."""
    counts = raw[rows]
    np.nan_to_num(counts.data, copy=False)
    return counts


def _check(data: Prepared, table: MoleculeTable, chosen: np.ndarray) -> None:
    counts = _known(data.counts, np.flatnonzero(chosen))
    genes, filled = (np.count_nonzero(counts.sum(axis)) for axis in (0, 1))
    if not data.is_counts:
        raise _Unmeasurable("X holds no whole numbers of molecules")
    if filled < _FEWEST_CELLS:
        raise _Unmeasurable(f"it takes {_FEWEST_CELLS} cells with molecules, not {filled}")
    if genes < FEWEST_GENES:
        raise _Unmeasurable(f"it takes {FEWEST_GENES} genes to tell cells apart, not {genes}")
    if on_lattice(data.positions[chosen]):
        raise _Unmeasurable("these are bins or spots on a grid, and not cells")
    if not can_locate(data, table):
        raise _Unmeasurable(_UNLOCATED)


def _foreign_shares(
    raw: csr_matrix, sample: SampleMolecules, rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
    """For each region of a sample: its cells, their `_shares`, and the number of types."""
    located = sample.for_fitting(_TYPED_CELLS, rng)
    wanted, held = _known(raw, located.cells), np.flatnonzero(located.row >= 0)
    seen = _sums(located, held, np.ones(len(held), np.float32), wanted)
    if (
        np.minimum(seen, wanted.data).sum(dtype=float) < _LEAST_LOCATED * wanted.sum()
        or not seen.any()
    ):
        raise _Unmeasurable(_UNLOCATED)
    tissue, held = _in_pieces(located)
    try:
        model, types = _fit(tissue, located.cells, rng)
    except _Unmeasurable:
        if not located.doubt[held].any():
            raise
        model = None
    count = len(types.shares) if model else 1
    if sample.region_count == 1:
        yield located.cells, _shares(located, held, _posterior(model, tissue), wanted), count
        return
    for done, located in enumerate(sample.regions()):
        progress("Correcting region by region", done, sample.region_count)
        wanted = _known(raw, located.cells)
        if not (located.row >= 0).any():
            yield located.cells, np.zeros((2, wanted.nnz)), count
            continue
        tissue, held = _in_pieces(located)
        if model:
            tissue.classify(types)
        yield located.cells, _shares(located, held, _posterior(model, tissue), wanted), count


def _shares(
    located: Located, held: np.ndarray, chance: np.ndarray, wanted: csr_matrix
) -> np.ndarray:
    """Of each stored count, the share that is expected to be foreign and that which probably is.

    `chance` is that of being foreign, for the molecules that are `held` by any cell.
    """
    chance = _with_doubt(chance, located.doubt[held])
    seen, expected, probable = (
        _sums(located, held, values, wanted)
        for values in (np.ones_like(chance), chance, chance > 0.5)
    )
    usual = means_by(located.row[held], chance[:, None], located.cells[-1] + 1)[located.cells, 0]
    expected = np.where(seen > 0, expected / seen.clip(1), usual[entry_rows(wanted)])
    return np.array([expected, probable / seen.clip(1)], np.float32)


def _sums(located: Located, held: np.ndarray, values: np.ndarray, wanted: csr_matrix) -> np.ndarray:
    """For each stored count of the cells, the sum of its molecules' values."""
    at = located.row[held], located.points.gene[held]
    shape = max(located.cells[-1], at[0].max(initial=0)) + 1, wanted.shape[1]
    entries = located.cells[entry_rows(wanted)], wanted.indices
    return np.ravel(csr_matrix((values, at), shape, np.float32)[entries])


def _with_doubt(chance: np.ndarray, doubt: np.ndarray) -> np.ndarray:
    """An assignment that went by the genes hides its errors from them, but knows its own doubt.

    The less the genes show beside that doubt, the more of what they show is a false alarm.
    """
    say = min(1.0, float(chance.mean()) / (float(doubt.mean()) + 1e-9))
    return doubt + say * (chance - doubt).clip(0)


def _in_pieces(located: Located) -> tuple[Surroundings, np.ndarray]:
    """The pieces, with a stored count for each molecule; and the cells' molecules in that order."""
    points, row = located.points, located.row
    piece = cut_pieces(points.zyx, row, _PIECE)
    cell = np.empty(piece.max() + 1, np.intp)
    cell[piece] = row
    by_cell, rank = np.argsort(cell, kind="stable"), np.empty_like(cell)
    rank[by_cell] = np.arange(len(cell))
    piece = rank[piece]
    order, ends = np.argsort(piece, kind="stable"), np.r_[0, np.bincount(piece).cumsum()]
    stored = np.ones(len(order), np.float32), points.gene[order], ends
    counts = csr_matrix(stored, (len(cell), len(points.genes)))
    return Surroundings(counts, cell[by_cell], means_by(piece, points.zyx)), order[row[order] >= 0]


def _fit(
    tissue: Surroundings, whole: np.ndarray, rng: np.random.Generator
) -> tuple[Admixture, Types]:
    """The model of a sample of the cells that are `whole`, and the types that classify them."""
    counts, held = tissue.counts, tissue.held
    cells = rng.permutation(np.intersect1d(tissue.cell[held], whole))[:_TYPED_CELLS]
    rows = np.flatnonzero(np.isin(tissue.cell, cells))
    types = Types.learn(*tissue.numbered(rows))
    tissue.classify(types)
    few = len(cells) * _FITTED_MOLECULES // np.diff(counts.indptr)[rows].sum()
    pieces = tissue.pieces(np.flatnonzero(np.isin(tissue.cell, cells[: few + _FEWEST_CELLS])))
    seen = contrast(pieces, types) @ np.ravel(pieces.counts.sum(1))
    if types.distances().max() < _LEAST_DISTANCE or seen < _LEAST_CONTRAST:
        raise _Unmeasurable("the cells are too much alike to tell their molecules apart")
    prior = gene_prior(np.asarray(pieces.counts.sum(0)))
    background = normalised(np.ravel(counts[: held.start].sum(0)) + prior)
    return Admixture.fit(pieces, types, background), types


def _posterior(model: Admixture | None, tissue: Surroundings) -> np.ndarray:
    """The chance that each molecule of a cell is foreign, which is 0 with no model."""
    if model is None:
        return np.zeros(tissue.counts[tissue.held].nnz, np.float32)
    label = "Correcting for spillover"
    parts = side_by_side(
        lambda rows: model.posterior(tissue.pieces(rows))[0], tissue.blocks(), label
    )
    return np.concatenate(parts)


def _as_cells(data: Prepared, own: np.ndarray, measured: np.ndarray) -> AnnData:
    """All cells and genes, with these stored counts. Controls keep theirs; other cells get NaN."""
    from anndata import AnnData

    cells, lacking = data.cells, np.ones(data.cells.n_obs, bool)
    lacking[data.rows[measured]] = False
    raw = csr_matrix(cells.X, dtype=np.float32, copy=True)
    raw.sum_duplicates()
    real = np.isin(cells.var_names.astype(str), data.genes)
    used = np.isin(np.arange(cells.n_obs), data.rows)
    raw.data[real[raw.indices] & np.repeat(used, np.diff(raw.indptr))] = own
    if lacking.any():
        gaps = csr_matrix(lacking[:, None], dtype=np.float32)
        raw = raw + gaps @ csr_matrix(np.full((1, cells.n_vars), np.nan, np.float32))
    raw.eliminate_zeros()
    kept = (*IDENTIFIERS, "sample", *sample_columns(cells.obs), "area", "field", "at_edge")
    notes = {key: cells.uns[key] for key in cells.uns.keys() & {"unit"}}
    places = {"spatial": np.array(cells.obsm["spatial"])}
    return AnnData(raw, cells.obs.filter(kept), cells.var.copy(), notes, obsm=places)
