"""What the tests of genes in space test: each count, less what its cell's depth predicts.

The null hypothesis is that a gene's expected share of a cell's molecules is the same all over a
sample. Only a linear function of counts has a mean that is free of depth whatever their
distribution, so these are Pearson residuals, and not logs. Their variance and skew still depend on
depth, and are measured in strata of it. What leaks between adjacent cells is taken off.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

import numpy as np
from scipy.sparse import csr_matrix

from napari_stx.methods.analyse import leakage
from napari_stx.methods.analyse.depth import count_scale, measure_depth
from napari_stx.methods.analyse.prepare import SMALL_PANEL, Prepared, prepare
from napari_stx.model.jit import kernel
from napari_stx.model.work import record

if TYPE_CHECKING:
    from anndata import AnnData

_SHALLOW = 0.25  # of the median depth; added to each, so that a nearly empty cell is no outlier
_STRATA_PER_DOUBLING = 2
_LEAST_IN_END_STRATUM = 10
_GENES_FOR_LEAKAGE = 300


def prepare_tests(
    cells: AnnData, normalise: str | None, needs: Literal["matrix", "each gene"] = "each gene"
) -> Prepared:
    """`prepare`, with each cell's `depth` unless values are to be tested as they are."""
    data = prepare(cells, normalise, needs=needs)
    if normalise != "none" and len(data):
        counts = data.raw
        if len(data.unmeasured):
            counts = counts[:, np.isfinite(np.ones(len(data)) @ counts)]
        as_given = data.normalise == "none"
        log_scale = count_scale(counts) if as_given else None
        if counts.shape[1] >= SMALL_PANEL and not (as_given and log_scale is None):
            depth = measure_depth(counts, data.positions, data.members, log_scale)
            contacts = _contacts(replace(data, depth=depth))
            data = replace(data, depth=replace(depth, contacts=contacts))
    record(allows_for_depth=data.depth is not None)
    return data


def _contacts(data: Prepared) -> csr_matrix | None:
    """`Depth.contacts`, from the most abundant genes in part of the tissue."""
    places = leakage.side_by_side(data.positions, data.samples)
    part = data.with_cells(rows := leakage.windows(places))
    totals = np.ones(len(part)) @ part.raw
    abundant = np.argsort(-totals, kind="stable")[:_GENES_FOR_LEAKAGE]
    part = part.with_genes(abundant[np.isfinite(totals[abundant])])
    residuals = Residuals(part)
    block = residuals.uncentred(np.arange(len(part)))
    excess = residuals.centre_for_leakage(block)
    by_rank = leakage.measure_leakage(block, excess, places[rows])
    record(leakage_correlation=round(float(by_rank.max(initial=0)), 3))
    return leakage.contact_matrix(places, data.samples, by_rank) if by_rank.any() else None


class Residuals:
    """Of the counts. If the cells have no `depth`, the values less each sample's mean."""

    def __init__(self, data: Prepared) -> None:
        self.data = data
        self.source = data if data.depth is None else data.unscaled()
        """What the residuals are made of."""
        self.strata = data.samples
        """Cells of one sample and of like depth share a number."""
        self.weight, self.exposure = np.ones((2, len(data)))
        """A count times its `weight` is expected to be its sample's mean times its `exposure`."""
        if data.depth is None:
            return
        self.strata, first = np.empty(len(data), np.intp), 0
        for cells in data.members:
            depth = data.depth[cells]
            total = np.maximum(depth.total, depth.total.mean() / 1000 or 1)
            weight = 1 / np.sqrt(total + _SHALLOW * np.median(total))
            exposure = weight * depth.stable_total
            self.weight[cells] = weight / depth.unit
            self.exposure[cells] = exposure / exposure.mean() if exposure.any() else 1
            self.strata[cells] = first + _strata(total)
            first = self.strata[cells].max() + 1

    def blocks(
        self, label: str, entries: int = 2**25
    ) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Runs of genes, their residuals (cells, genes), and `centre`'s powers by stratum."""
        for columns, block in self.source.blocks(label, entries):
            yield columns, *self.of(block)

    def of(self, block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The residuals and their powers, for a block of `source`, which is used up."""
        data = self.data
        if data.depth is not None:
            self._weigh(block, slice(None))
            # A gene that a sample has in one cell can show no pattern there.
            for cells, lone in zip(data.members, _detected(block, data.samples) == 1, strict=True):
                block[np.ix_(cells, lone)] = 0
        if data.depth is not None and data.depth.contacts is not None:
            excess = self.centre_for_leakage(block)
            block = leakage.without_leakage(block, excess, data.depth.contacts)
        return block, centre(block, data.samples, self.strata, self.exposure)

    def centre_for_leakage(self, block: np.ndarray) -> np.ndarray:
        """Centre weighed counts in place. Gives each gene's share of variance beyond Poisson's."""
        unit = 1 if self.data.depth is None else self.data.depth.unit
        poisson = (self.weight * unit).astype(block.dtype) @ block
        squares = centre(block, self.data.samples, self.strata, self.exposure)[0].sum(axis=0)
        block[:, squares == 0] = 0
        return np.maximum(squares - poisson, 0) / np.where(squares > 0, squares, 1)

    def uncentred(self, rows: np.ndarray) -> np.ndarray:
        """All genes of some cells, before their expected values are taken off."""
        data = self.data.with_cells(rows)
        return data.dense() if data.depth is None else self._weigh(data.unscaled().dense(), rows)

    def _weigh(self, block: np.ndarray, rows: np.ndarray | slice) -> np.ndarray:
        if self.data.depth is not None and self.data.depth.log_scale:
            np.expm1(block * self.data.depth.log_scale, out=block)
        block *= self.weight[rows, None].astype(block.dtype)
        return block


def _strata(total: np.ndarray) -> np.ndarray:
    ordered, end = np.sort(total), min(_LEAST_IN_END_STRATUM, (len(total) + 1) // 2)
    ratio = total.clip(ordered[end - 1], ordered[-end]) / np.median(total)
    return np.unique(np.round(_STRATA_PER_DOUBLING * np.log2(ratio)), return_inverse=True)[1]


def centre(
    block: np.ndarray,
    samples: np.ndarray,
    strata: np.ndarray | None = None,
    exposure: np.ndarray | None = None,
) -> np.ndarray:
    """Subtract each sample's means, times each cell's `exposure`, in place.

    Gives the sums of the powers 2, 3, 4 and 6 in each stratum, or else in each sample.
    """
    strata = samples if strata is None else strata
    exposure = np.ones(len(block)) if exposure is None else exposure
    sizes, owner = np.bincount(samples), owners(samples, strata)
    powers = np.zeros((4, len(owner), block.shape[1]))
    means = np.zeros((len(sizes), block.shape[1]))
    _centre(block, samples, strata, exposure, sizes, means, powers)
    # What is left of a constant is rounding.
    rounding = np.bincount(strata)[:, None] * (8 * np.finfo(block.dtype).eps * means[owner]) ** 2
    powers[:, powers[0] <= rounding] = 0
    return powers


def owners(samples: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """The sample of each stratum."""
    owner = np.zeros(strata.max(initial=-1) + 1, np.intp)
    owner[strata] = samples
    return owner


@kernel
def _detected(block: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """(samples, genes): in how many cells `block` (cells, genes) is not zero."""
    found = np.zeros((samples.max() + 1, block.shape[1]), np.int32)
    for i in range(len(block)):
        row, count = block[i], found[samples[i]]
        for g in range(len(row)):
            count[g] += row[g] != 0
    return found


@kernel
def _centre(
    block: np.ndarray,
    samples: np.ndarray,
    strata: np.ndarray,
    exposure: np.ndarray,
    sizes: np.ndarray,
    means: np.ndarray,
    powers: np.ndarray,
) -> None:
    """`block` is (cells, genes). Fills `means` (samples, genes), `powers` (4, strata, genes)."""
    count, genes = block.shape
    # Summed from one of the sample's own rows, a constant's mean is exact.
    anchor = np.full(len(sizes), -1)
    for i in range(count):
        s = samples[i]
        if anchor[s] < 0:
            anchor[s] = i
        row, base, mean = block[i], block[anchor[s]], means[s]
        for g in range(genes):
            mean[g] += np.float64(row[g]) - base[g]
    for s in np.flatnonzero(sizes):
        for g in range(genes):
            means[s, g] = means[s, g] / sizes[s] + block[anchor[s], g]
    for i in range(count):
        s, scale = strata[i], exposure[i]
        row, mean = block[i], means[samples[i]]
        p2, p3, p4, p6 = powers[0, s], powers[1, s], powers[2, s], powers[3, s]
        for g in range(genes):
            z = row[g] - scale * mean[g]
            row[g] = z
            cube = z * z * z
            p2[g] += z * z
            p3[g] += cube
            p4[g] += cube * z
            p6[g] += cube * cube
