"""The probability that a call has the right gene, by a logistic model calibrated on blanks."""

from __future__ import annotations

import numpy as np
import pandas as pd

from napari_stx.methods.decode.logistic import Logistic, arcsinh, columns_of, expit, fisher_scoring

_MOST_FITTED = 200_000
# Where there are few blank calls to learn from, these weights of `_features` hold: the decoder's
# own odds, trusted a little less, and less again for calls that are dimmer than most. Dim
# calls of words that keep to one colour are the likeliest to be the tissue's own light. Spots
# that are too sharp, not round, or under other light are doubted too.
_PRIOR = np.array([-0.5, 1.0, 0.0, 0.0, 0.7, 0.0, 0.0, 0.0, 0.0, 0.0, 1.0, 2.0, -3.0, -1.0, -1.0])
_PRIOR_SD = np.array([1.5, 0.3, 0.5, 0.5, 1.0, 1.0, 1.0, 1.0, 1.0, 0.5, 0.7, 1.5, 2.0, 1.0, 1.0])


def colour_sameness(codes: np.ndarray) -> np.ndarray:
    """For (word, round, channel) codes: 1 if a colour shines in every round, and 0 if in half."""
    rounds = np.count_nonzero(codes, axis=1).max(1)
    return np.clip(2 * rounds / codes.shape[1] - 1, 0, 1).astype(np.float32) ** 0.5


def fit_on_blanks(calls: pd.DataFrame, genes: np.ndarray, blanks: np.ndarray) -> np.ndarray:
    """The weights of `gene_probability`, from the calls of the words that are marked.

    A wrong call is as likely to land on a blank as on a gene. So among calls that look alike, the
    ratio of calls per blank to calls per gene is the share that is wrong. Its logit is fitted as a
    linear function of the calls' features, which their own name and abundance have no part in.

    `calls` has the columns ``word``, ``score`` and ``margin`` (log odds against no molecule and
    against other words), ``amplitude``, ``weakest``, ``surplus``, ``offset`` and maybe
    ``off_mean`` (the mean height in the images that should be dark), ``sameness`` (the
    `colour_sameness` of the word), ``size``, ``elongation``, ``glow`` and ``overlap``.
    """
    word = calls["word"].to_numpy()
    if not (blanks.any() and genes.any()):
        return _PRIOR
    rows = np.flatnonzero((genes | blanks)[word])
    rows = rows[:: len(rows) // _MOST_FITTED + 1]
    return _fit(_features(calls.iloc[rows]), blanks[word[rows]], blanks.sum() / genes.sum())


def gene_probability(calls: pd.DataFrame, weights: np.ndarray) -> np.ndarray:
    """The probability that each call has the right gene, with the weights of `fit_on_blanks`."""
    return expit(Logistic(_features, weights).log_odds(calls))


def _features(calls: pd.DataFrame) -> np.ndarray:
    column = columns_of(calls)
    score, margin, amplitude = column("score"), column("margin"), np.log(column("amplitude"))
    odds = np.minimum(score, margin) - np.log(1 + np.exp(-np.abs(score - margin).clip(0, 30)))
    columns = [
        np.ones(len(calls)),
        4 * arcsinh(odds / 4),  # no model is right about its far tail
        arcsinh(score / 2),
        arcsinh(margin / 2),
        np.minimum(amplitude, 0),
        np.maximum(amplitude, 0),
        np.clip(column("weakest"), 0, 1) - 0.7,
        np.minimum(column("surplus"), 2),
        3 * np.maximum(column("off_mean", 0), 0),
        np.log(1 + column("offset")) - 1,
        np.minimum(amplitude, 0) * column("sameness", 0),
        np.clip(column("size", 0), -0.3, 0.3),
        np.clip(column("elongation", 0.15), 0, 0.6) - 0.15,
        np.log(1 + np.clip(column("glow", 0), 0, 10)),
        np.log(1 + np.clip(column("overlap", 0), 0, 10)),
    ]
    return np.array(columns).T


def _fit(features: np.ndarray, is_blank: np.ndarray, ratio: float) -> np.ndarray:
    """The weights of (calls, features); a blank's odds are `ratio` times P(error)."""

    def cost(log_odds: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        error = expit(-log_odds)
        odds, right = ratio * error, 1 - error
        blank = odds / (1 + odds)
        loss = np.log(1 + odds).sum() - np.log(odds[is_blank]).sum()
        return loss, right * (is_blank - blank), right**2 * blank * (1 - blank)

    return fisher_scoring(cost, features, _PRIOR, _PRIOR_SD**-2.0)
