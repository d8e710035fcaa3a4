"""Regression of a type's expression on contact with other types, with bounds for leakage."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from napari_stx.methods.analyse.neighbours.labelled import Labelled, members_of
from napari_stx.methods.analyse.prepare import SMALL_PANEL, Prepared, prepare
from napari_stx.model.work import record, track
from napari_stx.numerics.graphs import indicator_matrix, row_standardised

if TYPE_CHECKING:
    from anndata import AnnData
    from scipy.sparse import csr_matrix

_FRAGMENT = 0.1  # of the median total


@dataclass(frozen=True, eq=False)
class Contrast:
    """For the cells of one type: (types that they may touch, genes), or (types,) for the counts."""

    touching: np.ndarray
    """How many of the cells touch the row's type, in samples where others do not."""
    apart: np.ndarray
    mean_touching: np.ndarray
    """The mean in the cells that touch."""
    detected: np.ndarray
    """The share of those in which it is above zero."""
    change: np.ndarray
    """Their mean less that of the others, within samples."""
    variance: np.ndarray
    """Of the change, if cells were shuffled within their type and sample; NaN if there is none."""
    kappa3: np.ndarray
    """The third cumulant, likewise."""
    lower: np.ndarray
    """The lowest change that leakage and scaling could explain; at most zero."""
    upper: np.ndarray


def scaled_counts(cells: AnnData, what: str) -> Prepared:
    """Counts scaled but not logged, so that a mixture of two cells lies between them.

    Fragments are left out, since scaling would blow their few molecules up.
    """
    data = prepare(cells)
    data.require_positive(what)
    if data.normalise == "log":
        data = replace(data, normalise="total").with_cells(data.size >= _FRAGMENT)
    record(normalise=data.normalise, cells_used=len(data), cells_left_out=cells.n_obs - len(data))
    return data


def contrasts(
    data: Prepared,
    values: csr_matrix,
    edges: csr_matrix,
    labelled: Labelled,
    max_leak: float,
    *,
    jointly: bool = False,
) -> Iterator[Contrast]:
    """A contrast for each type in turn, of `values` that are linear in the cells' molecules.

    `jointly` holds a cell's contacts with the other types equal, by one regression on them all.
    """
    count = len(labelled.names)
    by_type = (
        indicator_matrix(labelled.codes, count + 1).T.tocsr().multiply(data.size[:, None]).tocsr()
    )
    shares = row_standardised(edges)
    scaled = data.normalise == "total" and len(data.genes) >= SMALL_PANEL
    for code in track(range(count), "Comparing cells by their neighbours"):
        rows = np.flatnonzero((labelled.codes == code) & (np.diff(edges.indptr) > 0))
        samples = members_of(data.samples[rows])
        # How much of each cell's surroundings each type makes up, in molecules.
        around = (shares[rows] @ by_type).toarray()
        touches = around[:, :count] > 0
        touches[:, code] &= not jointly
        weights = _weights(touches, samples, jointly)
        found = _contrast(values[rows].astype(float), touches, weights, samples)
        if max_leak:
            shift = weights.T @ around
            shift /= np.where(shift.diagonal() > 0, shift.diagonal(), np.inf)[:, None]
            shift[:, code] = 0
            sources = by_type.T.multiply(np.asarray(shares[rows].sum(axis=0))).tocsr()
            totals = np.asarray(sources.sum(axis=1))
            foreign = (sources @ values).toarray() / np.where(totals > 0, totals, 1)
            found = _with_leakage_bounds(found, shift, foreign, max_leak, scaled)
        yield found


def _weights(touches: np.ndarray, samples: list[np.ndarray], jointly: bool) -> np.ndarray:
    """For each cell and each type, its weight in the difference that touching that type makes."""
    centred = touches.astype(float)
    for rows in samples:
        centred[rows] -= centred[rows].mean(axis=0)
    gram = centred.T @ centred
    inverse = np.linalg.pinv(gram if jointly else np.diag(gram.diagonal()), 1e-10, hermitian=True)
    return centred @ inverse * (gram.diagonal() > 0)


def _contrast(
    own: csr_matrix, touches: np.ndarray, weights: np.ndarray, samples: list[np.ndarray]
) -> Contrast:
    """The contrast with no allowance for leakage."""
    variance, kappa3 = np.zeros((2, touches.shape[1], own.shape[1]))
    touches, apart = touches.astype(float), np.zeros(touches.shape[1], int)
    for rows in samples:
        part, n = own[rows], len(rows)
        touches[np.ix_(rows, touches[rows].all(axis=0))] = 0
        apart += (touches[rows] == 0).sum(axis=0) * touches[rows].any(axis=0)
        mean, square, cube = (np.asarray(part.power(p).mean(axis=0)).ravel() for p in (1, 2, 3))
        m2, m3 = square - mean**2, cube - 3 * mean * square + 2 * mean**3
        m2[m2 < 1e-10 * square] = 0
        # The moments of a weighted sum of values that are drawn without replacement.
        variance += np.outer((weights[rows] ** 2).sum(axis=0), m2) * n / max(n - 1, 1)
        kappa3 += np.outer((weights[rows] ** 3).sum(axis=0), m3) * n**2 / max((n - 1) * (n - 2), 1)
    touching = touches.sum(axis=0).astype(int)
    shares = (touches / np.maximum(touching, 1)).T
    variance[variance == 0] = np.nan
    limits = np.zeros((2, *variance.shape))
    means = shares @ own, shares @ (own > 0), weights.T @ own
    return Contrast(touching, apart, *means, variance, kappa3, *limits)


def _with_leakage_bounds(
    found: Contrast, shift: np.ndarray, foreign: np.ndarray, max_leak: float, scaled: bool
) -> Contrast:
    """Add the changes that molecules from other types could bring about.

    If a share s of a cell's molecules came from a neighbour, each gene would move by s times the
    gap between the two. `shift` says how much more of each type lies around the touching cells.
    """
    lower, upper = found.lower.copy(), found.upper.copy()
    for row in np.flatnonzero(found.touching):
        change, variance = found.change[row], found.variance[row]
        baseline = np.maximum(found.mean_touching[row] - change, 0)
        moves = shift[row][:, None] * (foreign - baseline * scaled)
        rise, fall = moves.clip(min=0).sum(axis=0), moves.clip(max=0).sum(axis=0)
        # The neighbour's markers measure the leak, so they cannot vouch for themselves.
        marker = (foreign[row] > 2 * baseline) & (rise > 0) & (variance > 0)
        share = max_leak
        if marker.any():
            precision = (rise[marker] ** 2 / variance[marker]).sum()
            slope = (rise * change / variance)[marker].sum() / precision
            share = np.clip(2 * slope + 2 / np.sqrt(precision), 0, max_leak)
        suspect = (foreign[shift[row] != 0] > 2 * baseline).any(axis=0)
        upper[row], lower[row] = np.where(suspect, max_leak, share) * np.array([rise, fall])
        if scaled and len(baseline) >= SMALL_PANEL and baseline.any():
            # A true rise in one gene lowers the share of all the others.
            common = baseline >= np.median(baseline[baseline > 0])
            drift = 2 * np.median(change[common] / baseline[common]) * baseline
            upper[row] += drift.clip(min=0)
            lower[row] += drift.clip(max=0)
    return replace(found, lower=lower, upper=upper)
