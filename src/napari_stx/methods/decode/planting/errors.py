"""The errors that blanks cannot see, by a logistic model of the calls that plants caused."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from napari_stx.methods.decode.logistic import Logistic, arcsinh, columns_of, expit, fisher_scoring

# Columns of `_looks`: to be clear, or brighter than most, never counts against a call.
_NO_FAULT = (1, 2, 4)


def fit_unseen_errors(caused: pd.DataFrame, real: pd.DataFrame) -> Logistic:
    """The chance that a call has none of the faults that blanks cannot see.

    `caused` are the calls that plants caused, and `real` a sample of the slide's. The chance that
    one is right is this times its ``gene_probability``, so no error is counted twice.
    """
    right, share, ceiling = (
        caused[name].to_numpy(float) for name in ("right", "share", "gene_probability")
    )
    features = _looks(caused)
    prior = 5.0 * np.eye(features.shape[1])[0]
    weights = fit_logistic(features, right, share, ceiling, prior, rising=_NO_FAULT)
    # Plants say nothing of calls that are unlike them all, so the fit is not carried beyond them.
    limits = (features.min(0), features.max(0)) if len(features) else (-np.inf, np.inf)

    def looks(calls: pd.DataFrame) -> np.ndarray:
        return _looks(calls).clip(*limits)

    # A gene's molecules may cluster more than plants do. That makes no more pairs false.
    wrong = (share * (1 - right)) @ _is_paired(caused)
    allowed = (wrong + np.sqrt(wrong) + 1) / max(share.sum(), 1) * len(real)
    odds = looks(real[_is_paired(real)]) @ weights
    relief = 0.1 * bisect(range(60), False, key=lambda r: expit(-odds - 0.1 * r).sum() <= allowed)
    return Logistic(lambda calls: np.c_[looks(calls), _is_paired(calls)], np.r_[weights, relief])


def _is_paired(calls: pd.DataFrame) -> np.ndarray:
    return (calls["brighter_twin"].to_numpy() + calls["dimmer_twin"].to_numpy()) > 0.15


def _looks(calls: pd.DataFrame) -> np.ndarray:
    column = columns_of(calls)
    amplitude, kin = np.log(column("amplitude")), np.log(1 + column("kin"))
    brighter, dimmer = np.sqrt(column("brighter_twin")), np.sqrt(column("dimmer_twin"))
    columns = [
        np.ones(len(calls)),
        arcsinh(column("score") / 2) - 2.5,
        arcsinh(column("margin") / 2) - 2.5,
        np.minimum(amplitude, 0),
        np.maximum(amplitude, 0),
        np.clip(column("weakest"), 0, 1) - 0.7,
        np.log(1 + column("offset")) - 1,
        np.log(1 + column("overlap")),
        3 * brighter,
        3 * dimmer,
        (brighter + dimmer) * kin,
        kin,
        column("size"),
        np.log(1 + column("glow").clip(0)),
        column("twin"),
        np.log(1 + column("pieces")),
    ]
    return np.array(columns).T


def fit_logistic(
    features: np.ndarray,
    success: np.ndarray,
    weight: np.ndarray,
    most: ArrayLike,
    prior: np.ndarray,
    rising: Sequence[int] = (),
) -> np.ndarray:
    """The mode of the weights, where P(success) = `most` x expit(features @ weights).

    They are normal about `prior`, with a deviation of 2 for the first and 1 for the others.
    Those of the columns `rising` are not negative.
    """
    precision, ceiling = np.r_[0.25, np.ones(len(prior) - 1)], np.clip(most, 1e-6, 1 - 1e-6)

    def cost(log_odds: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        logistic = expit(log_odds)
        chance = ceiling * logistic
        loss = -weight @ np.log(np.where(success, chance, 1 - chance))
        link = weight * (1 - logistic) / (1 - chance)
        return loss, link * (chance - success), link * chance * (1 - logistic)

    return fisher_scoring(cost, features, prior, precision, rising)
