"""Turning the decoder's odds into the chance that a call is right, by what the blanks show."""

from __future__ import annotations

import numpy as np
import pandas as pd

_MOST_FITTED = 200_000
_ROWS_AT_ONCE = 1_000_000
# Where there are few blank calls to learn from, these weights of `_looks` hold: the decoder's own
# odds, trusted a little less, and less again for calls that are dimmer than most.
_PRIOR = np.array([-0.5, 1.0, 0.0, 0.0, 0.7, 0.0, 0.0, 0.0, 0.0, 0.0])
_DOUBT = np.array([1.5, 0.3, 0.5, 0.5, 1.0, 1.0, 1.0, 1.0, 1.0, 0.5])


def call_quality(calls: pd.DataFrame, genes: np.ndarray, blanks: np.ndarray) -> np.ndarray:
    """The chance that each call is right. `genes` and `blanks` mark the words to fit on.

    A wrong call is as likely to land on a blank as on a gene. So among calls that look alike, the
    ratio of calls per blank to calls per gene is the share that is wrong. Its logit is fitted as a
    linear function of how the calls look, which their own name and abundance have no part in.

    `calls` has the columns ``word``, ``score`` and ``margin`` (log odds against no molecule and
    against other words), ``amplitude``, ``weakest``, ``surplus``, ``offset`` and maybe ``off_mean``.
    """
    word, weights = calls["word"].to_numpy(), _PRIOR
    if blanks.any() and genes.any():
        rows = np.flatnonzero((genes | blanks)[word])
        rows = rows[:: len(rows) // _MOST_FITTED + 1]
        weights = _fit(_looks(calls.iloc[rows]), blanks[word[rows]], blanks.sum() / genes.sum())
    quality = np.empty(len(calls), np.float32)
    for start in range(0, len(calls), _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        quality[part] = 1 - _wrong(_looks(calls.iloc[part]), weights)
    return quality


def _looks(calls: pd.DataFrame) -> np.ndarray:
    score, margin = calls["score"].to_numpy(float), calls["margin"].to_numpy(float)
    odds = -np.logaddexp(-score, -margin)
    level = np.log(calls["amplitude"].to_numpy(float))
    columns = [
        np.ones(len(calls)),
        4 * np.arcsinh(odds / 4),  # no model is right about its far tail
        np.arcsinh(score / 2),
        np.arcsinh(margin / 2),
        np.minimum(level, 0),
        np.maximum(level, 0),
        np.clip(calls["weakest"].to_numpy(float), 0, 1) - 0.7,
        np.minimum(calls["surplus"].to_numpy(float), 2),
        3 * np.maximum(calls.get("off_mean", np.zeros(len(calls))), 0),
        np.log1p(calls["offset"].to_numpy(float)) - 1,
    ]
    return np.stack(columns, axis=1)


def _wrong(looks: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(np.clip(looks @ weights, -30, 30)))


def _fit(looks: np.ndarray, is_blank: np.ndarray, ratio: float) -> np.ndarray:
    """Fisher scoring, where the odds of a blank are `ratio` times the chance of being wrong."""

    def cost(weights: np.ndarray) -> float:
        odds = ratio * _wrong(looks, weights)
        misfit = np.log1p(odds).sum() - np.log(odds[is_blank]).sum()
        return float(misfit + 0.5 * (((weights - _PRIOR) / _DOUBT) ** 2).sum())

    weights, best = _PRIOR, cost(_PRIOR)
    for _ in range(30):
        wrong = _wrong(looks, weights)
        blank = ratio * wrong / (1 + ratio * wrong)
        slope = looks * (wrong - 1)[:, None]
        gradient = slope.T @ (is_blank - blank) - (weights - _PRIOR) / _DOUBT**2
        information = (slope.T * (blank * (1 - blank))) @ slope + np.diag(_DOUBT**-2.0)
        step = np.linalg.solve(information, gradient)
        while (trial := cost(weights + step)) > best and np.abs(step).max() > 1e-4:
            step /= 2
        if trial > best - 1e-3:
            break
        weights, best = weights + step, trial
    return weights
