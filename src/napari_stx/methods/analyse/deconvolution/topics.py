"""Cell types as the topics of latent Dirichlet allocation."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import numpy as np
import pandas as pd
from pydantic import Field

from napari_stx.methods.analyse.deconvolution.weights import mixture
from napari_stx.methods.analyse.options import MostGenes, shared_help
from napari_stx.methods.analyse.patterns.products import patches
from napari_stx.methods.analyse.reference.counts import some, totals
from napari_stx.methods.analyse.reference.links import principal_axes
from napari_stx.methods.analyse.reference.pairing import tissue_counts
from napari_stx.methods.analyse.significance import curves_table, loadings_table
from napari_stx.methods.registry import method
from napari_stx.model.errors import InputError
from napari_stx.model.parameters import Seed
from napari_stx.model.results import CellValues, Curves, Result, Roles
from napari_stx.model.work import check_cancelled, progress, record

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
    """Split each bin or spot into topics, which stand for cell types, with no reference.

    Gives each topic's share of each spot's molecules, from the commonest topic. The extras are
    each spot's main topic, and each topic's genes, by which to name it.

    Parameters
    ----------
    topics
        How many to find. By default, more are added for as long as they predict withheld
        molecules clearly better, up to 20.
    most_genes
        If there are more genes than this, the most overdispersed are used.
    {shared}

    References
    ----------
    Miller et al. (2022) Reference-free cell type deconvolution of multi-cellular pixel-resolution
    spatially resolved transcriptomics data. Nature Communications 13, 2339.
    Blei, Ng and Jordan (2003) Latent Dirichlet allocation. JMLR 3, 993-1022.
    """
    data, counts = tissue_counts(cells)
    genes = _overdispersed(counts, most_genes)
    rows = np.flatnonzero(totals(counts[:, genes]) > 0)
    data, counts = data.with_genes(genes).with_cells(rows), counts[rows][:, genes]
    if min(counts.shape) < 2:
        raise InputError("Topics need two or more spots and genes with counts: use smaller bins.")
    fitted = counts[some(len(data), _FITTED_ENTRIES // len(genes), seed)].toarray()
    extras: dict[str, Result] = {}
    if topics is None:
        topics, extras["perplexity"] = _how_many(fitted[:: 1 + fitted.size // 500_000], seed)
    progress("Fitting topics")
    words = fit_topics(fitted, min(topics, len(fitted)), seed, starts=4)
    parts = [allocate(counts[part].toarray(), words) for part in patches(data, "Fitting spots")]
    weights = np.vstack(parts)
    order = np.argsort(-(weights / weights.sum(axis=1, keepdims=True)).sum(axis=0), kind="stable")
    names = [f"topic_{i + 1}" for i in range(len(order))]
    record(topics=len(names), genes_used=len(genes), cells_used=len(data))
    record(cells_left_out=cells.n_obs - len(data))
    table = pd.DataFrame(words[order].T, data.genes, names)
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


def allocate(counts: np.ndarray, words: np.ndarray, rounds: int = 60) -> np.ndarray:
    """How many of each spot's molecules each topic has, by variational inference."""
    held = np.repeat(counts.sum(axis=1, keepdims=True) / len(words), len(words), axis=1)
    for _ in range(rounds):
        shares, ratio = _expect(counts, words, held)
        held = shares * (ratio @ words.T)
    return held


def _expect(
    counts: np.ndarray, words: np.ndarray, held: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each spot's geometric mean share of each topic, and its counts over what those predict."""
    from scipy.special import digamma

    check_cancelled()
    logs = digamma(held + 1 / len(words))
    shares = np.exp(np.maximum(logs - logs.max(axis=1, keepdims=True), -25))
    predicted = shares @ words
    return shares, np.divide(counts, predicted, out=predicted)


def fit_topics(counts: np.ndarray, topics: int, seed: int, starts: int = 1) -> np.ndarray:
    """Topics by genes: the best of several fits, which start from clusters of the spots."""
    from sklearn.cluster import MiniBatchKMeans

    roots = np.sqrt(counts / np.maximum(counts.sum(axis=1, keepdims=True), 1))
    # On axes of equal variance, a rare type gets a cluster before a common one gets two.
    scores = (roots - roots.mean(axis=0)) @ principal_axes(roots, max(topics - 1, 1))
    scores /= scores.std(axis=0) + 1e-9
    fits = []
    for start in range(starts):
        clusters = MiniBatchKMeans(topics, n_init=3, random_state=seed + start).fit_predict(scores)
        member = np.eye(topics, dtype=np.float32)[clusters]
        # Spots start with many molecules of every topic, or the prior would settle them at once.
        held, words = (member + 1) * counts.sum(axis=1, keepdims=True), _words(member.T @ counts)
        for _ in range(150):
            shares, ratio = _expect(counts, words, held)
            held, words = shares * (ratio @ words.T), _words(words * (shares.T @ ratio))
        fits.append((_perplexity(counts, held, words), start, words))
    return min(fits)[2]


def _words(counts: np.ndarray) -> np.ndarray:
    return (counts + _GENE_PRIOR) / (counts + _GENE_PRIOR).sum(axis=1, keepdims=True)


def _perplexity(counts: np.ndarray, held: np.ndarray, words: np.ndarray) -> float:
    predicted = (held + 1 / len(words)) @ words
    logs = np.log(predicted / predicted.sum(axis=1, keepdims=True))
    return float(np.exp(-(counts * logs).sum(dtype=float) / max(counts.sum(), 1)))


def _how_many(counts: np.ndarray, seed: int) -> tuple[int, Curves]:
    """Topics are added until three in a row each bring under 1% of the gain so far."""
    withheld = np.random.default_rng(seed).binomial(counts.astype(int), 0.2).astype(np.float32)
    rest = counts - withheld
    scores = [_perplexity(withheld, np.ones((len(rest), 1)), _words(rest.sum(axis=0)[None]))]
    best = 1
    for topics in range(2, min(_MOST_TOPICS, *counts.shape) + 1):
        progress("Choosing how many topics", topics, _MOST_TOPICS)
        words = fit_topics(rest, topics, seed)
        scores.append(_perplexity(withheld, allocate(rest, words), words))
        gain = np.log(scores[best - 1] / scores[-1]) / (topics - best)
        if gain > _LEAST_GAIN * np.log(scores[0] / scores[-1]) > 0:
            best = topics
        elif topics - best >= 3:
            break
    table = curves_table(range(1, len(scores) + 1), {"withheld molecules": scores})
    roles = Roles(value="y", facet="curve")
    return max(best, 2), Curves(table, label="Perplexity", x_label="Topics", roles=roles)
