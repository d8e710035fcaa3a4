"""Spatial components of expression, in several views, which the search takes in turn.

No one scaling suits all tissues. Pearson residuals are blind to depth and suit sparse spots, while
logs tame the markers of single cells. Many genes show faint programmes, and few genes the markers
of a thin layer. The views were set on the tissues that the benchmark names as guiding the design.
"""

from __future__ import annotations

import numpy as np
from scipy.sparse import csr_matrix

from napari_stx.methods.analyse.expression import gene_moments, most_varied
from napari_stx.methods.analyse.prepare import Prepared
from napari_stx.model.errors import InputError
from napari_stx.model.work import record
from napari_stx.numerics.graphs import indicator_matrix
from napari_stx.numerics.neighbours import kd_partition
from napari_stx.numerics.pca import eigen, one_thread, randomized_pca
from napari_stx.numerics.side_by_side import runs, side_by_side

COMPONENTS = 30
_MOST_GENES, _FREE_GENES = 2000, 600
_FITTED_ENTRIES = 2**25  # cells x genes, from which the axes are learnt
_PIECE_ENTRIES, _CACHED_ENTRIES = 2**21, 2**16
_BLOCK = 300  # cells
_DISPERSION, _LARGEST_RESIDUAL = 0.1, 8
_RESIDUALS, _VALUES = 0, -1
_VIEWS = (
    (_RESIDUALS, 1.0, True),
    (_RESIDUALS, 0.22, False),
    (_VALUES, 0.45, True),
    (_VALUES, 0.18, False),
)
"""The scaling; the share of the patterned genes that get full weight; and whether axes are learnt
within samples, which ignores what is left of a batch effect, but also a layer that fills a sample.
"""
_PATTERNED_Z, _FEWEST_PATTERNED = 4, 200


def informative_genes(data: Prepared) -> Prepared:
    """The genes that vary. Of too many counts, those most surely beyond Poisson noise.

    Dispersion for a gene's mean, the usual choice, picks rare genes by chance in sparse spots.
    """
    if _has_counts(data) and len(data.genes) > _MOST_GENES:
        counts, inverse = data.counts.astype(np.float32), 1 / data.size
        totals = np.asarray(counts.sum(axis=0), float).ravel() + 1e-9
        rates = totals / data.size.sum()
        chi_squared = counts.power(2).T @ inverse / rates - totals
        excess = (chi_squared - len(data)) / np.sqrt(2 * len(data) + inverse.sum() / rates)
        excess[counts.getnnz(axis=0) < 3] = -np.inf
        data = data.with_genes(np.sort(np.argsort(-excess, kind="stable")[:_MOST_GENES]))
    data = most_varied(data, _MOST_GENES)
    if not (varies := gene_moments(data)[1] > 0).any():
        raise InputError("The cells are all alike, so there are no domains to find: check X.")
    record(genes_used=int(varies.sum()))
    return data if varies.all() else data.with_genes(varies)


def plain_components(data: Prepared, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Some of the cells, and their principal components within samples."""
    part = data.with_cells(some := _some_blocks(data, rng))
    values = _scalings(part, _rates(part))[_RESIDUALS]
    _standardise(values, part.samples)
    with one_thread():
        return some, randomized_pca(values, COMPONENTS, int(rng.integers(2**31))).scores


def spatial_components(
    data: Prepared, weights: csr_matrix, rng: np.random.Generator
) -> list[np.ndarray]:
    """For each view, MULTISPATI's leading components (cells, components), of mean variance one."""
    some, rates = _some_blocks(data, rng), _rates(data)
    among, part = weights[some][:, some].astype(np.float32), data.with_cells(some)
    chance = np.sqrt(2 * np.square(among.data).sum()) / len(some) + 1e-6  # of Moran's I
    scalings, genes = _scalings(part, rates), len(data.genes)
    # Among many genes some mix of noise looks smooth, so only strong axes are mixed.
    too_many = genes > min(len(some) / 5, _FREE_GENES)
    seeds = [int(rng.integers(2**31)) if too_many else None for _ in _VIEWS]

    def learn(view: int) -> np.ndarray:
        kind, share, within = _VIEWS[view]
        values = scalings[kind].copy()
        factor = _standardise(values, part.samples * within)
        lagged = among @ values
        moran = np.einsum("ij,ij->j", values, lagged) / len(some)
        weights = _gene_weights(moran, chance, share)
        return factor[:, None] * _multispati(values, lagged, weights, seeds[view])

    with one_thread():
        axes = side_by_side(learn, range(len(_VIEWS)), "Finding components", 12 * len(some) * genes)
    views = [np.empty((len(data), one.shape[1]), np.float32) for one in axes]

    def score(rows: slice) -> None:
        scaled = _scalings(data.with_cells(np.r_[rows]), rates)
        for view, (kind, *_), one in zip(views, _VIEWS, axes, strict=True):
            view[rows] = scaled[kind] @ one

    side_by_side(score, runs(len(data), _PIECE_ENTRIES // genes), "Scoring cells")
    for view in views:
        view -= view.mean(axis=0, dtype=float)
        view /= view.std(dtype=float) or 1
    return views


def _has_counts(data: Prepared) -> bool:
    return data.is_counts and data.normalise == "log"


def _rates(data: Prepared) -> np.ndarray | None:
    """Each gene's count in a cell of median size, if X holds counts."""
    if not _has_counts(data):
        return None
    return (np.asarray(data.raw.sum(axis=0), float).ravel() / data.size.sum()).astype(np.float32)


def _scalings(data: Prepared, rates: np.ndarray | None) -> list[np.ndarray]:
    """New (cells, genes) arrays: Pearson residuals if there are counts, and normalised values."""
    values = data.dense().astype(np.float32, copy=False)
    if rates is None:
        return [values]
    sizes, residuals = data.size.astype(np.float32)[:, None], np.empty_like(values)
    for rows in runs(len(values), _CACHED_ENTRIES // len(rates)):
        expected = sizes[rows] * rates + 1e-9
        deviation = np.sqrt(expected * (1 + _DISPERSION * expected))
        excess = (sizes[rows] * np.expm1(values[rows]) - expected) / deviation
        excess.clip(-_LARGEST_RESIDUAL, _LARGEST_RESIDUAL, out=residuals[rows])
    return [residuals, values]


def _standardise(values: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """Centre each sample and scale each gene in place, and give the factors: 0 for a constant."""
    rounding = 1e-6 * np.maximum(values.max(axis=0), -values.min(axis=0))
    pieces = runs(len(values), _PIECE_ENTRIES // values.shape[1])
    by_sample = indicator_matrix(samples).astype(float).tocsc()
    sums = sum(by_sample[:, rows] @ values[rows] for rows in pieces)
    means = (sums / np.bincount(samples)[:, None]).astype(np.float32)
    for rows in pieces:
        values[rows] -= means[samples[rows]]
    deviation = np.sqrt(np.einsum("ij,ij->j", values, values) / len(values))
    factor = 1 / np.where(deviation > rounding, deviation, np.inf)
    values *= factor
    return factor


def _gene_weights(moran: np.ndarray, chance: float, share: float) -> np.ndarray:
    """One for the genes of highest Moran's I, so that no few rule, and less for the rest."""
    most = round(share * max(int(np.sum(moran > _PATTERNED_Z * chance)), _FEWEST_PATTERNED))
    strength = moran.clip(0) + chance
    return np.minimum(strength / np.sort(strength)[-most:][0], 1).astype(np.float32) ** 2


def _multispati(
    values: np.ndarray, lagged: np.ndarray, gene_weights: np.ndarray, seed: int | None
) -> np.ndarray:
    """(genes, components): the mixes of weighted genes that covary most between neighbours.

    With a `seed`, they are mixes of the leading principal axes, which it is used to find.
    """
    if seed is None:
        basis = np.diag(gene_weights)
        products = values.T @ lagged * np.outer(gene_weights, gene_weights)
    else:
        count = int(np.clip(len(values) // 20, COMPONENTS, 100))
        basis = gene_weights[:, None] * randomized_pca(values * gene_weights, count, seed).axes
        products = (values @ basis).T @ (lagged @ basis)
    return basis @ eigen(products + products.T, COMPONENTS)[1]


def _some_blocks(data: Prepared, rng: np.random.Generator) -> np.ndarray:
    """All cells, or if they are too many to hold densely, compact blocks of them at random."""
    share = _FITTED_ENTRIES / (len(data) * len(data.genes))
    if share >= 1:
        return np.arange(len(data))
    chosen = []
    for members in data.members:
        count = 1 + len(members) // _BLOCK
        block = kd_partition(data.positions[members], count)
        chosen.append(members[(rng.permutation(count) < share * count)[block]])
    return np.sort(np.concatenate(chosen))
