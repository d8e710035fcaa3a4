"""The odds that a reading is a molecule of each codeword, against stray light and noise."""

from __future__ import annotations

from math import exp, log, sqrt
from typing import NamedTuple

import numpy as np

from napari_stx.methods.decode.matching_pursuit.compiled import LANES, add_lanes, helper, inlined
from napari_stx.methods.decode.matching_pursuit.least_squares import (
    DX,
    DY,
    DZ,
    SHARE,
    VALUE,
    VARIANCE,
    Model,
    Shape,
)

SHORTLIST = 5
WORD, SCORE, LEVEL, SHIFT_Z, SHIFT_Y, SHIFT_X, OFFSET, FIELDS = range(8)
"""The columns of a ranking."""


class Words(NamedTuple):
    """Codewords, followed by the patterns of autofluorescence."""

    images: np.ndarray  # word, the images that it shines in
    weight: np.ndarray  # how many those are
    table: np.ndarray  # image, word: 1 where it shines; padded to whole lanes
    prior: np.ndarray  # log odds
    rivals: np.ndarray
    codewords: int
    stray: np.ndarray  # 0 for an image that is a gene's whole code, else 1
    hint: np.ndarray  # scratch, from here on
    total: np.ndarray
    ranking: np.ndarray


@helper
def rank(
    words: Words, shape: Shape, model: Model, reading: np.ndarray, holder: int, thorough: bool
) -> int:
    """Score the likeliest words and `holder` (unless -1) into `ranking`, best first; count them.

    Words that clearly cannot win are left out; if `thorough`, only those that cast no doubt.
    """
    ranking, total, brightest = words.ranking, words.total, 0.0
    for image in range(len(words.hint)):
        ratio = max(reading[VALUE, image], 0.0) ** 2 / (4 * reading[VARIANCE, image])
        words.hint[image] = log(1 + ratio) if ratio > 0.3 else ratio / (1 + 0.5 * ratio)
        brightest = max(brightest, words.hint[image])
    for word in range(len(total)):
        total[word] = 0
    for image in range(len(words.hint)):
        if reading[VARIANCE, image] < np.inf:
            hint = np.float32(words.hint[image] - 0.3 * brightest * reading[SHARE, image])
            for word in range(0, len(total), LANES):
                add_lanes(total, word, hint, words.table, image * len(total) + word)
    n = _shortlist(words, holder, (1.5 if thorough else 0.5) * (brightest + 1))
    for i in range(n):
        _score(words, shape, model, reading, ranking[i])
        while i and ranking[i, SCORE] > ranking[i - 1, SCORE]:
            for k in range(FIELDS):
                ranking[i, k], ranking[i - 1, k] = ranking[i - 1, k], ranking[i, k]
            i -= 1
    return n


@inlined
def _shortlist(words: Words, holder: int, slack: float) -> int:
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
def _score(words: Words, shape: Shape, model: Model, reading: np.ndarray, out: np.ndarray) -> None:
    word = int(out[WORD])
    images = words.images[word, : words.weight[word]]
    variation, dropout = model.variation, model.dropout
    if word >= words.codewords:
        variation, dropout = 1.5 * variation, 0.1 * dropout
    level = _level(reading, images, variation)
    _shift(shape, model, reading, images, out)
    odds, offset = 1.0, 0.0
    for image in images:
        variance, value = reading[VARIANCE, image], reading[VALUE, image]
        if variance == np.inf:
            continue
        # The spot should peak at the molecule's place in each of its images.
        bend = shape.curvature * max(value, 0.0)
        dy = reading[DY, image] - bend * out[SHIFT_Y]
        dx = reading[DX, image] - bend * out[SHIFT_X]
        dz = reading[DZ, image] - bend * out[SHIFT_Z] / (shape.curvature * shape.deep)
        off = (dy * dy + dx * dx) / shape.curvature + 0.5 * dz * dz * shape.deep
        off /= variance + (bend * model.jitter) ** 2 / shape.curvature
        centred = 1 / (1 + off / 6) ** 3
        offset += min(off, 20.0)

        wide = variance + (variation * level) ** 2
        above = 1.0 if value < level else max(level / value, 0.3)  # the upper tail is longer
        lit = sqrt(variance / wide) / (1 + above * (value - level) ** 2 / (8 * wide)) ** 4
        tail = 1 / (1 + max(value, 0.0) / sqrt(variance))
        stray = model.stray * words.stray[image] * tail * sqrt(tail / reading[SHARE, image])
        dark = exp(-0.5 * min(value * value / variance, 60.0 if value > 0 else 4.0))
        odds *= dropout + lit * centred / (dark * centred + stray)
        odds = min(odds, 1e200)
    usual = -2.5 * log(1 + (log(level) / model.spread) ** 2 / 4)
    if word >= words.codewords:
        usual = max(usual, -2.0)
    out[SCORE] = words.prior[word] + usual + log(odds + 1e-200)
    out[LEVEL], out[OFFSET] = level, offset / len(images)


@helper
def _level(reading: np.ndarray, images: np.ndarray, variation: float) -> float:
    """The mean height over a word's images, with little weight on dropouts and overlaps."""
    level, scale = 0.0, 0.0
    for turn in range(3):
        total = weights = 1e-30
        for image in images:
            value = max(reading[VALUE, image], 0.0)
            wide = reading[VARIANCE, image] + scale
            weight = 1 / (wide + (0.5 * (value - level) ** 2 if turn else 1.0))
            if turn and value < 0.25 * level and reading[VARIANCE, image] < 2 * scale:
                weight *= 0.2
            total += weight * value
            weights += weight
        level = max(total / weights, 1e-3)
        scale = (variation * level) ** 2
    return level


@helper
def _shift(
    shape: Shape, model: Model, reading: np.ndarray, images: np.ndarray, out: np.ndarray
) -> None:
    """One Newton step towards the place where a word's images peak."""
    dz = dy = dx = 0.0
    total = 1e-30
    for image in images:
        value = max(reading[VALUE, image], 0.0)
        slope = reading[DY, image] ** 2 + reading[DX, image] ** 2
        blur = value * value * shape.curvature * model.jitter**2 + 0.1 * slope / shape.curvature
        weight = value / (reading[VARIANCE, image] + blur)
        dz += weight * reading[DZ, image]
        dy += weight * reading[DY, image]
        dx += weight * reading[DX, image]
        total += weight * value
    dz, dy, dx = dz * shape.deep / total, dy / total / shape.curvature, dx / total / shape.curvature
    length = sqrt(dz * dz / shape.deep + (dy * dy + dx * dx) * shape.curvature)
    shrink = 1 / sqrt(1 + length * length)
    out[SHIFT_Z], out[SHIFT_Y], out[SHIFT_X] = dz * shrink, dy * shrink, dx * shrink
