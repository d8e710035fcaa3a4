"""Cell types from a labelled reference."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from napari_stx.methods.analyse.options import MostGenes
from napari_stx.methods.analyse.patterns.products import patches
from napari_stx.methods.analyse.reference.counts import totals
from napari_stx.methods.analyse.reference.novelty import novelty
from napari_stx.methods.analyse.reference.pairing import (
    Paired,
    pair_types,
    reference_help,
    with_checks,
)
from napari_stx.methods.analyse.reference.platform import efficiency_table
from napari_stx.methods.analyse.reference.type_model import TypeModel, fit_types
from napari_stx.methods.registry import method
from napari_stx.model.parameters import Fraction, Seed
from napari_stx.model.results import CellValues, Result
from napari_stx.model.work import check_cancelled, progress, record, warn

if TYPE_CHECKING:
    from anndata import AnnData

UNKNOWN = "unknown"
_TRAINING_CELLS = 8000
_LEAF_VALUES = 100_000  # leaves times types, in each tree


@method(recommended=True)
@reference_help
def transfer_labels(
    cells: AnnData,
    reference: AnnData,
    *,
    label_key: str | None = None,
    min_confidence: Fraction = 0.0,
    most_genes: MostGenes = 1000,
    seed: Seed = 0,
) -> CellValues:
    """Give each cell a type from a labelled scRNA-seq reference, or "unknown".

    Each gene's efficiency on the two platforms is learned along with the types' proportions, which
    need not be those of the reference. Cells that are like none of its types are "unknown". The
    extras are each label's confidence, the probability of every type, and the efficiencies.

    Parameters
    ----------
    min_confidence
        Cells whose best type is less probable than this are "unknown" too.
    most_genes
        If more genes than this are shared, the types' best markers are used.
    {shared}

    References
    ----------
    Cable et al. (2022) Robust decomposition of cell type mixtures in spatial transcriptomics.
    Nature Biotechnology 40, 517-526, for the genes' efficiencies.
    """
    from scipy.special import softmax

    paired = pair_types(cells, reference, label_key, most_genes)
    model = fit_types(paired, seed)
    progress("Scoring cells")
    likelihood = model.log_likelihood(paired.tissue)
    # The shares of similar types are poorly told apart, so they are trusted only in part.
    known, prior = likelihood[:, :-1], np.log(model.shares + 1 / len(model.shares))
    scores = known + prior
    if len(paired.names) > len(paired.types):
        # Counts are not as independent as the model has them, so it is far too sure of itself.
        drawn = _redrawn(paired, model, softmax(scores, axis=1), seed)
        scores = _learned(paired, *drawn, seed) + 0.15 * known + prior
    chances = softmax(scores, axis=1)
    novel = novelty(paired.tissue, model, likelihood, seed)
    confidence = chances.max(axis=1)
    chosen = np.where((novel > 0.5) | (confidence < min_confidence), -1, chances.argmax(axis=1))
    chances = np.c_[chances * (1 - novel[:, None]), novel]

    names, data = [*paired.types, UNKNOWN], paired.data
    labels = data.per_cell({"cell_type": pd.Categorical.from_codes(chosen % len(names), names)})
    share = np.mean(novel > 0.5)
    record(share_unknown=share, stray_share=model.stray, extra_dispersion=model.extra_dispersion)
    if share > 0.25:
        warn(
            f"{share:.0%} of the cells are like no type of the reference: "
            "check that it is of the same tissue."
        )
    sure = data.per_cell({"confidence": np.where(novel > 0.5, novel, confidence)}).fillna(0)
    extras: dict[str, Result] = {
        "confidence": CellValues(sure, label="Confidence"),
        "probability": CellValues(
            data.per_cell(pd.DataFrame(chances, columns=names)), label="Probability"
        ),
        "efficiency": efficiency_table(paired.genes, model.efficiency),
        "overlap": paired.overlap,
    }
    return with_checks(CellValues(labels.fillna(UNKNOWN), label="Cell type", extras=extras))


def _redrawn(
    paired: Paired, model: TypeModel, chances: np.ndarray, seed: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Reference cells as the tissue's platform would count them, their types, and genes' units."""
    rng, codes = np.random.default_rng(seed), paired.labels.codes
    each = max(min(_TRAINING_CELLS // len(paired.types), 500), 40)
    members = pd.Series(codes).groupby(codes).indices
    rows = np.concatenate([np.resize(rng.permutation(one), each) for one in members.values()])
    rates, types = paired.reference[rows].toarray() * model.efficiency, codes[rows]

    depth = np.log(rates.sum(axis=1))
    usual = depth.reshape(-1, each).mean(axis=1)
    gap = np.log(totals(paired.tissue)) - chances @ usual
    # Sizes count for less, the less the tissue's follow those of the reference.
    jitter = np.sqrt(max(gap.var() - np.var(depth - usual[types]), 0))
    rates *= np.exp(rng.normal(gap.mean(), jitter, (len(rows), 1)))
    rates += model.stray * (rates.sum(axis=1, keepdims=True) * model.average - rates)
    # A tissue that is measured more deeply than the reference is seen at the reference's depth.
    unit = np.maximum(np.exp(gap.mean()) * model.efficiency, 1)
    return rng.poisson(rates), types, unit


def _learned(
    paired: Paired, counts: np.ndarray, types: np.ndarray, unit: np.ndarray, seed: int
) -> np.ndarray:
    """Weighted log probabilities from a logistic regression and a forest, trained on `counts`.

    They see what the model cannot: genes that vary together within a type, subtypes, and sizes.
    """
    from sklearn.ensemble import ExtraTreesClassifier
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    progress("Learning the types")
    logs, kinds = np.log1p(counts / unit, dtype=np.float32), len(paired.types)
    regression = LogisticRegression(C=200 / len(logs), max_iter=100, tol=1e-3)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        regression.fit(logs, types)
    check_cancelled()
    forest = ExtraTreesClassifier(
        100, min_samples_leaf=3, max_leaf_nodes=_LEAF_VALUES // kinds, random_state=seed
    ).fit(logs, types)
    scores = np.empty((len(paired.data), kinds))
    for part in patches(paired.data, "Scoring cells"):
        logs = np.log1p(paired.tissue[part].toarray() / unit)
        linear = regression.decision_function(logs)
        linear = linear if linear.ndim == 2 else np.c_[np.zeros(len(linear)), linear]
        scores[part] = 0.4 * linear + 0.8 * np.log(forest.predict_proba(logs) + 0.05 / kinds)
    return scores
