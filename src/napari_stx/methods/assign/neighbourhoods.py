"""Neighbourhood composition vectors (the genes around each molecule), and their clusters."""

from __future__ import annotations

import numpy as np
from scipy.sparse import csr_matrix

from napari_stx.methods.assign.multinomial_mixture import find_types, gene_prior
from napari_stx.methods.assign.seeds import Points
from napari_stx.model.work import progress

_SAMPLE = 6000
_SAMPLE_ENTRIES = 10_000_000  # neighbourhoods times genes
# The chi-squared distance of a type from any mixture of the others, per unit and per molecule.
_MIN_CHI2, _MIN_CHI2_PER_MOLECULE = 2.0, 0.2


def compositions(points: Points, rows: np.ndarray, size: int) -> csr_matrix:
    """The count of each gene among the `size` nearest molecules of these rows, themselves too."""
    near = points.tree.query(points.zyx[rows], range(1, size + 1))[1]
    entries = np.ones(near.size, np.float32), points.gene[near].ravel()
    return csr_matrix((*entries, np.arange(len(rows) + 1) * size), (len(rows), len(points.genes)))


def cluster_neighbourhoods(
    points: Points, radius: float, size: int | None, wanted: int | None, seed: int
) -> tuple[np.ndarray, np.ndarray, float]:
    """Profiles (types, genes), commonest first; the sample of (neighbourhoods, genes) that gave
    them; and the median number of molecules within `radius` of a molecule.

    Neighbourhoods that straddle two cells look like types of their own, so the type that a mixture
    of the others best explains is dropped, until all are distinct or `wanted` are left.
    """
    progress("Finding types")
    probes = points.zyx[np.random.default_rng(0).integers(len(points), size=500)]
    usual = float(np.median(points.tree.query_ball_point(probes, radius, return_length=True)))
    size = min(size or int(np.clip(usual / 3, 10, 100)), len(points))
    # Few enough that they seldom overlap.
    most = np.clip(_SAMPLE_ENTRIES // len(points.genes), 1000, _SAMPLE)
    count = int(np.clip(2 * len(points) // size, 1, most))
    rows = np.random.default_rng(seed).choice(len(points), min(count, len(points)), replace=False)
    counts = compositions(points, rows, size).toarray()
    totals = find_types(counts, wanted or 1).T.astype(float) @ counts + gene_prior(counts)
    totals = totals[np.argsort(-totals.sum(1), kind="stable")]
    return drop_mixtures(totals, float(counts.sum(1).mean()), wanted), counts, usual


def drop_mixtures(
    totals: np.ndarray, size: float, wanted: int | None = None, resolution: float = 1.0
) -> np.ndarray:
    """The genes' shares in the rows of (types, genes) that `size` molecules can tell apart."""
    from scipy.optimize import nnls

    shares, kept = totals / totals.sum(1, keepdims=True), list(range(len(totals)))
    molecules = totals.sum(1)
    while len(kept) > (wanted or 1):
        chi2 = []
        for row in kept:
            others = [other for other in kept if other != row]
            scale = np.sqrt(shares[row] + shares.mean(0) / 2 + 1e-12)
            mix, residual = nnls((shares[others] / scale).T, shares[row] / scale)
            variance = shares[row] / molecules[row] + mix**2 / molecules[others] @ shares[others]
            # Overlapping neighbourhoods count molecules about three times.
            chi2.append(size * (residual**2 - 3 * (variance / scale**2).sum()))
        if not wanted and min(chi2) * resolution > max(_MIN_CHI2, _MIN_CHI2_PER_MOLECULE * size):
            break
        del kept[int(np.argmin(chi2))]
    return shares[kept]
