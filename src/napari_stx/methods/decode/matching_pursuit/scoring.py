"""The log odds that a reading is a molecule of each codeword, against stray light and noise."""

from __future__ import annotations

from math import exp, log, sqrt
from typing import NamedTuple

import numpy as np

from .compiled import LANES, add_lanes, helper, inlined
from .state import DX, DY, DZ, SHARE, VALUE, VARIANCE, PursuitState

SHORTLIST = 5
WORD, SCORE, AMPLITUDE, SHIFT_Z, SHIFT_Y, SHIFT_X, OFFSET, FIELDS = range(8)
"""The columns of a ranking."""


class Dictionary(NamedTuple):
    """The pursuit's atoms: codewords, followed by the patterns of autofluorescence."""

    images: np.ndarray  # (words, greatest weight): the images that each shines in
    weight: np.ndarray  # (words,): how many those are
    table: np.ndarray  # (images, words padded to whole lanes): 1 where it shines
    prior: np.ndarray  # (words,): log odds
    rivals: np.ndarray  # (words,)
    codewords: int
    stray: np.ndarray  # (images,): 0 for an image that is a gene's whole code, else 1
    evidence: np.ndarray  # (images,); scratch, from here on
    total: np.ndarray  # (padded words,)
    ranking: np.ndarray  # (SHORTLIST + 1, FIELDS)


@helper
def rank(state: PursuitState, words: Dictionary, holder: int, thorough: bool) -> int:
    """Score the likeliest words and `holder` (unless -1) into `ranking`, best first; count them.

    Words that clearly cannot win are left out; if `thorough`, only those that cast no doubt.
    """
    reading, ranking, total, brightest = state.reading, words.ranking, words.total, 0.0
    for image in range(len(words.evidence)):
        ratio = max(reading[VALUE, image], 0.0) ** 2 / (4 * reading[VARIANCE, image])
        words.evidence[image] = log(1 + ratio) if ratio > 0.3 else ratio / (1 + 0.5 * ratio)
        brightest = max(brightest, words.evidence[image])
    for word in range(len(total)):
        total[word] = 0
    for image in range(len(words.evidence)):
        if reading[VARIANCE, image] < np.inf:
            evidence = np.float32(words.evidence[image] - 0.3 * brightest * reading[SHARE, image])
            for word in range(0, len(total), LANES):
                add_lanes(total, word, evidence, words.table, image * len(total) + word)
    n = _shortlist(words, holder, (1.5 if thorough else 0.5) * (brightest + 1))
    for i in range(n):
        _score(state, words, ranking[i])
        while i and ranking[i, SCORE] > ranking[i - 1, SCORE]:
            for k in range(FIELDS):
                ranking[i, k], ranking[i - 1, k] = ranking[i - 1, k], ranking[i, k]
            i -= 1
    return n


@inlined
def _shortlist(words: Dictionary, holder: int, slack: float) -> int:
    ranking, n = words.ranking, 0
    worst = words.total[holder] - slack if holder >= 0 else -np.inf
    for word in range(len(words.weight)):
        total = words.total[word]
        if total > worst:
            n = min(n + 1, SHORTLIST)
            i = n - 1
            while i and ranking[i - 1, SCORE] < total:
                ranking[i, WORD], ranking[i, SCORE] = ranking[i - 1, WORD], ranking[i - 1, SCORE]
                i -= 1
            ranking[i, WORD], ranking[i, SCORE] = word, total
            worst = max(worst, ranking[0, SCORE] - slack)
            if n == SHORTLIST:
                worst = max(worst, ranking[n - 1, SCORE])
    while n and ranking[n - 1, SCORE] < ranking[0, SCORE] - slack:
        n -= 1
    for i in range(n):
        if ranking[i, WORD] == holder:
            return n
    if holder < 0:
        return n
    ranking[n, WORD] = holder
    return n + 1


@inlined
def _score(state: PursuitState, words: Dictionary, out: np.ndarray) -> None:
    """Fill a (FIELDS,) row of the ranking: the log odds of its word against no molecule."""
    psf, model, reading, word = state.psf, state.model, state.reading, int(out[WORD])
    images = words.images[word, : words.weight[word]]
    variation, dropout = model.variation, model.dropout
    if word >= words.codewords:
        variation, dropout = 1.5 * variation, 0.1 * dropout
    amplitude = _amplitude(reading, images, variation)
    _shift(state, images, out)
    odds, offset = 1.0, 0.0
    for image in images:
        variance, value = reading[VARIANCE, image], reading[VALUE, image]
        if variance == np.inf:
            continue
        # The spot should peak at the molecule's place in each of its images.
        curvature = psf.curvature * max(value, 0.0)
        dy = reading[DY, image] - curvature * out[SHIFT_Y]
        dx = reading[DX, image] - curvature * out[SHIFT_X]
        dz = reading[DZ, image] - curvature * out[SHIFT_Z] / (psf.curvature * psf.axial)
        misfit = (dy * dy + dx * dx) / psf.curvature + 0.5 * dz * dz * psf.axial
        misfit /= variance + (curvature * model.jitter) ** 2 / psf.curvature
        centred = 1 / (1 + misfit / 6) ** 3
        offset += min(misfit, 20.0)

        lit_var = variance + (variation * amplitude) ** 2
        above = 1.0 if value < amplitude else max(amplitude / value, 0.3)  # a longer upper tail
        lit = sqrt(variance / lit_var) / (1 + above * (value - amplitude) ** 2 / (8 * lit_var)) ** 4
        tail = 1 / (1 + max(value, 0.0) / sqrt(variance))
        stray = model.stray * words.stray[image] * tail * sqrt(tail / reading[SHARE, image])
        dark = exp(-0.5 * min(value * value / variance, 60.0 if value > 0 else 4.0))
        odds *= dropout + lit * centred / (dark * centred + stray)
        odds = min(odds, 1e200)
    log_prior = -2.5 * log(1 + (log(amplitude) / model.spread) ** 2 / 4)
    if word >= words.codewords:
        log_prior = max(log_prior, -2.0)
    out[SCORE] = words.prior[word] + log_prior + log(odds + 1e-200)
    out[AMPLITUDE], out[OFFSET] = amplitude, offset / len(images)


@helper
def _amplitude(reading: np.ndarray, images: np.ndarray, variation: float) -> float:
    """The mean height in a word's (weight,) `images`, robust to dropouts and overlaps."""
    amplitude, scale = 0.0, 0.0
    for iteration in range(3):
        total = weights = 1e-30
        for image in images:
            value = max(reading[VALUE, image], 0.0)
            variance = reading[VARIANCE, image] + scale
            weight = 1 / (variance + (0.5 * (value - amplitude) ** 2 if iteration else 1.0))
            if iteration and value < 0.25 * amplitude and reading[VARIANCE, image] < 2 * scale:
                weight *= 0.2
            total += weight * value
            weights += weight
        amplitude = max(total / weights, 1e-3)
        scale = (variation * amplitude) ** 2
    return amplitude


@helper
def _shift(state: PursuitState, images: np.ndarray, out: np.ndarray) -> None:
    """One Newton step to where a word's (weight,) `images` peak, into its row of the ranking."""
    psf, model, reading = state.psf, state.model, state.reading
    dz = dy = dx = 0.0
    total = 1e-30
    for image in images:
        value = max(reading[VALUE, image], 0.0)
        gradient2 = reading[DY, image] ** 2 + reading[DX, image] ** 2
        blur = value * value * psf.curvature * model.jitter**2 + 0.1 * gradient2 / psf.curvature
        weight = value / (reading[VARIANCE, image] + blur)
        dz += weight * reading[DZ, image]
        dy += weight * reading[DY, image]
        dx += weight * reading[DX, image]
        total += weight * value
    dz, dy, dx = dz * psf.axial / total, dy / total / psf.curvature, dx / total / psf.curvature
    length = sqrt(dz * dz / psf.axial + (dy * dy + dx * dx) * psf.curvature)
    shrink = 1 / sqrt(1 + length * length)
    out[SHIFT_Z], out[SHIFT_Y], out[SHIFT_X] = dz * shrink, dy * shrink, dx * shrink
