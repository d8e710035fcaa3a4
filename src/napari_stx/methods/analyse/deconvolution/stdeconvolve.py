"""STdeconvolve: cell types as the topics of latent Dirichlet allocation."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import numpy as np
import pandas as pd
from pydantic import Field

from napari_stx.methods.analyse.deconvolution.proportions import mixture
from napari_stx.methods.analyse.options import MostGenes, shared_help
from napari_stx.methods.analyse.patterns.products import patches
from napari_stx.methods.analyse.reference.matrices import subsample, totals
from napari_stx.methods.analyse.reference.pairing import tissue_counts
from napari_stx.methods.analyse.tables import curves_table, loadings_table
from napari_stx.methods.registry import method
from napari_stx.model.errors import InputError
from napari_stx.model.parameters import Seed
from napari_stx.model.results import CellValues, Curves, Result, Roles
from napari_stx.model.work import check_cancelled, progress, record
from napari_stx.numerics.pca import varying_axes

if TYPE_CHECKING:
    from anndata import AnnData
    from scipy.sparse import csr_matrix

_FITTED_ENTRIES = 1_500_000
_MOST_TOPICS = 20
_LEAST_GAIN = 0.01
_GENE_PRIOR = 0.1


@method
@shared_help
def stdeconvolve(
    cells: AnnData,
    *,
    topics: Annotated[int, Field(ge=2, le=100)] | None = None,
    most_genes: MostGenes = 1000,
    seed: Seed = 0,
) -> CellValues:
    """STdeconvolve: split bins or spots into cell types with no reference, as topics of LDA.

    Parameters
    ----------
    topics
        How many to find. By default, more are added for as long as they predict withheld
        molecules clearly better, up to 20.
    most_genes
        If there are more genes than this, the most overdispersed are used.
    {shared}

    Returns
    -------
    CellValues
        Each topic's share of each spot's molecules, from the commonest topic. The extras are each
        spot's "main" topic, the "genes" by which to name topics, and the "perplexity" by number.

    References
    ----------
    Miller et al. (2022) Reference-free cell type deconvolution of multi-cellular pixel-resolution
    spatially resolved transcriptomics data. Nature Communications 13, 2339.
    Blei, Ng and Jordan (2003) Latent Dirichlet allocation. JMLR 3, 993-1022.

    Examples
    --------
    >>> import napari_stx as stx
    >>> list(stx.stdeconvolve(stx.simulate.tissue(100).to_anndata(), topics=3).table)
    ['topic_1', 'topic_2', 'topic_3']
    """
    data, counts = tissue_counts(cells)
    genes = _overdispersed(counts, most_genes)
    rows = np.flatnonzero(totals(counts[:, genes]) > 0)
    data, counts = data.with_genes(genes).with_cells(rows), counts[rows][:, genes]
    if min(counts.shape) < 2:
        raise InputError("Topics need two or more spots and genes with counts: use smaller bins.")
    fitted = counts[subsample(len(data), _FITTED_ENTRIES // len(genes), seed)].toarray()
    extras: dict[str, Result] = {}
    if topics is None:
        topics, extras["perplexity"] = _choose_topics(fitted[:: 1 + fitted.size // 500_000], seed)
    progress("Fitting topics")
    beta = fit_topics(fitted, min(topics, len(fitted)), seed, starts=4)
    parts = [allocate(counts[part].toarray(), beta) for part in patches(data, "Fitting spots")]
    weights = np.vstack(parts)
    order = np.argsort(-(weights / weights.sum(axis=1, keepdims=True)).sum(axis=0), kind="stable")
    names = [f"topic_{i + 1}" for i in range(len(order))]
    record(topics=len(names), genes_used=len(genes), cells_used=len(data))
    record(cells_left_out=cells.n_obs - len(data))
    table = pd.DataFrame(beta[order].T, data.genes, names)
    extras["genes"] = loadings_table(table, "Share of the topic")
    return mixture(data, weights[:, order], names, "Share of molecules", extras)


def _overdispersed(counts: csr_matrix, most: int) -> np.ndarray:
    """Genes with counts. If too many, those that depart most from an even share of each spot."""
    depth, sums = totals(counts), totals(counts, 0)
    seen = np.flatnonzero(sums > 0)
    if len(seen) <= most:
        return seen
    share = sums[seen] / sums.sum()
    squares = totals(counts.power(2).multiply(1 / np.maximum(depth, 1)[:, None]), 0)[seen]
    pearson = squares / share - sums[seen]
    common = counts.getnnz(axis=0)[seen] >= 0.05 * len(depth)
    return np.sort(seen[np.lexsort((-pearson, ~common))[:most]])


def allocate(counts: np.ndarray, beta: np.ndarray, rounds: int = 60) -> np.ndarray:
    """(spots, topics): the molecules of each, by variational inference given `beta`."""
    gamma = np.repeat(counts.sum(axis=1, keepdims=True) / len(beta), len(beta), axis=1)
    for _ in range(rounds):
        shares, ratio = _e_step(counts, beta, gamma)
        gamma = shares * (ratio @ beta.T)
    return gamma


def _e_step(
    counts: np.ndarray, beta: np.ndarray, gamma: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each spot's geometric mean share of each topic, and its counts over what those predict."""
    from scipy.special import digamma

    check_cancelled()
    logs = digamma(gamma + 1 / len(beta))
    shares = np.exp(np.maximum(logs - logs.max(axis=1, keepdims=True), -25))
    predicted = shares @ beta
    return shares, np.divide(counts, predicted, out=predicted)


def fit_topics(counts: np.ndarray, topics: int, seed: int, starts: int = 1) -> np.ndarray:
    """`beta` (topics, genes): the best of several fits, which start from clusters of the spots."""
    from sklearn.cluster import MiniBatchKMeans

    roots = np.sqrt(counts / np.maximum(counts.sum(axis=1, keepdims=True), 1))
    # On axes of equal variance, a rare type gets a cluster before a common one gets two.
    scores = (roots - roots.mean(axis=0)) @ varying_axes(roots, max(topics - 1, 1))
    scores /= scores.std(axis=0) + 1e-9
    fits = []
    for start in range(starts):
        clusters = MiniBatchKMeans(topics, n_init=3, random_state=seed + start).fit_predict(scores)
        member = np.eye(topics, dtype=np.float32)[clusters]
        # Spots start with many molecules of every topic, or the prior would settle them at once.
        gamma, beta = (member + 1) * counts.sum(axis=1, keepdims=True), _m_step(member.T @ counts)
        for _ in range(150):
            shares, ratio = _e_step(counts, beta, gamma)
            gamma, beta = shares * (ratio @ beta.T), _m_step(beta * (shares.T @ ratio))
        fits.append((_perplexity(counts, gamma, beta), start, beta))
    return min(fits)[2]


def _m_step(counts: np.ndarray) -> np.ndarray:
    return (counts + _GENE_PRIOR) / (counts + _GENE_PRIOR).sum(axis=1, keepdims=True)


def _perplexity(counts: np.ndarray, gamma: np.ndarray, beta: np.ndarray) -> float:
    predicted = (gamma + 1 / len(beta)) @ beta
    logs = np.log(predicted / predicted.sum(axis=1, keepdims=True))
    return float(np.exp(-(counts * logs).sum(dtype=float) / max(counts.sum(), 1)))


def _choose_topics(counts: np.ndarray, seed: int) -> tuple[int, Curves]:
    """Topics are added until three in a row each bring under 1% of the gain so far."""
    withheld = np.random.default_rng(seed).binomial(counts.astype(int), 0.2).astype(np.float32)
    rest = counts - withheld
    scores = [_perplexity(withheld, np.ones((len(rest), 1)), _m_step(rest.sum(axis=0)[None]))]
    best = 1
    for topics in range(2, min(_MOST_TOPICS, *counts.shape) + 1):
        progress("Choosing how many topics", topics, _MOST_TOPICS)
        beta = fit_topics(rest, topics, seed)
        scores.append(_perplexity(withheld, allocate(rest, beta), beta))
        gain = np.log(scores[best - 1] / scores[-1]) / (topics - best)
        if gain > _LEAST_GAIN * np.log(scores[0] / scores[-1]) > 0:
            best = topics
        elif topics - best >= 3:
            break
    table = curves_table(range(1, len(scores) + 1), {"withheld molecules": scores})
    roles = Roles(value="y", facet="curve")
    return max(best, 2), Curves(table, label="Perplexity", x_label="Topics", roles=roles)
