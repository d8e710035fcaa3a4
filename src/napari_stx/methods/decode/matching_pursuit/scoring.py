"""The log odds that a reading is a molecule of each codeword, against stray light and noise.

The likeliest few words are scored side by side, each in one lane of a vector.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from napari_stx.model.lanes import (
    first_less,
    helper,
    if_less,
    inlined,
    load,
    maximum,
    minimum,
    splat,
    store,
)
from napari_stx.numerics.lane_math import exp, greatest, log, look_up, sqrt

from .dictionary import (
    AMPLITUDE,
    BLOCK,
    EXPECTED,
    FOCUS,
    HEIGHT,
    JITTER,
    OFFSET,
    RAW_SIZE,
    SCORE,
    SHIFT_X,
    SHIFT_Y,
    SHIFT_Z,
    SIZE,
    SIZE_ERROR,
    STRAY,
    STRENGTH,
    WORD,
    Dictionary,
)
from .drawing import curvature
from .state import CURVE, DX, DY, DZ, LANES, ROWS, SHARE, VALUE, VARIANCE, PursuitState

SHORTLIST = 5


@helper
def rank(
    state: PursuitState, words: Dictionary, own: int, holder: int, thorough: bool
) -> tuple[int, int]:
    """Score the likeliest words and `holder` (unless -1) into `ranking` and `facts`.

    Words that clearly cannot win are left out; if `thorough`, only those that cast no doubt.
    Returns how many lanes they take, and the best one.
    """
    ranking = words.ranking
    brightest, top = _correlate(state, words)
    count = _shortlist(words, holder, top - (1.5 if thorough else 0.5) * (brightest + 1))
    depth = 0
    for i in range(count):
        depth = max(depth, int(words.weight[int(ranking[WORD, i])]))
    _gather(state, words, depth)
    _score(state, words, own, depth)
    best = 0
    for i in range(1, count):
        if ranking[SCORE, i] > ranking[SCORE, best]:
            best = i
    return count, best


@helper
def _get(array: np.ndarray, row: int) -> Any:
    return load(array, row * LANES, LANES)


@helper
def _put(array: np.ndarray, row: int, value: Any) -> None:
    store(array, row * LANES, LANES, value)


@inlined
def _correlate(state: PursuitState, words: Dictionary) -> tuple[float, float]:
    """Sum each word's evidence in `total`. Returns the most of one image, and of one word."""
    reading, evidence, pitch = state.reading, words.evidence, len(words.evidence)
    most, zero = splat(0, LANES), splat(0, LANES)
    for image in range(0, pitch, LANES):
        value = maximum(load(reading, VALUE * pitch + image, LANES), 0)
        ratio = value * value / (4 * load(reading, VARIANCE * pitch + image, LANES))
        one = if_less(zero + 0.3, ratio, log(1 + ratio), ratio / (1 + 0.5 * ratio))
        store(evidence, image, LANES, one)
        most = maximum(one, most)
    brightest = greatest(most)
    for image in range(0, pitch, LANES):
        variance = load(reading, VARIANCE * pitch + image, LANES)
        one = load(evidence, image, LANES)
        one -= load(reading, SHARE * pitch + image, LANES) * (0.3 * brightest)
        store(evidence, image, LANES, if_less(variance, zero + np.inf, one, zero))
    top, (images, padded) = splat(-np.inf, BLOCK), words.table.shape
    for word in range(0, padded, BLOCK):
        total = load(words.padding, word, BLOCK)
        for image in range(images):
            total += evidence[image] * load(words.table, image * padded + word, BLOCK)
        store(words.total, word, BLOCK, total)
        top = maximum(total, top)
    return brightest, greatest(top)


@inlined
def _shortlist(words: Dictionary, holder: int, least: float) -> int:
    """List the few words whose `total` is greatest and above `least`, and then `holder`."""
    ranking, n, word = words.ranking, 0, 0
    while word < len(words.weight):
        skipped = first_less(splat(least, BLOCK), load(words.total, word, BLOCK))
        word += skipped
        if skipped == BLOCK:
            continue
        n = min(n + 1, SHORTLIST)
        i, total = n - 1, words.total[word]
        while i and ranking[SCORE, i - 1] < total:
            ranking[WORD, i], ranking[SCORE, i] = ranking[WORD, i - 1], ranking[SCORE, i - 1]
            i -= 1
        ranking[WORD, i], ranking[SCORE, i] = word, total
        if n == SHORTLIST:
            least = ranking[SCORE, n - 1]
        word += 1
    for i in range(n):
        if ranking[WORD, i] == holder:
            return n
    if holder < 0:
        return n
    ranking[WORD, n] = holder
    return n + 1


@inlined
def _gather(state: PursuitState, words: Dictionary, depth: int) -> None:
    """Copy to `facts` what was read in the listed words' images. Any further ones are missing."""
    word, pitch = _get(words.ranking, WORD), state.reading.shape[1]
    weight, start = look_up(words.weight, 0, word), word * words.images.shape[1]
    for k in range(depth):
        facts, image, place = words.facts[k], look_up(words.images, k, start), splat(k, LANES)
        for row in range(ROWS):
            _put(facts, row, look_up(state.reading, row * pitch, image))
        _put(facts, VALUE, if_less(place, weight, _get(facts, VALUE), splat(0, LANES)))
        _put(facts, VARIANCE, if_less(place, weight, _get(facts, VARIANCE), splat(np.inf, LANES)))
        _put(facts, STRENGTH, look_up(words.strength, k, start))
        _put(facts, FOCUS, look_up(state.focus, 0, image))
        _put(facts, STRAY, look_up(words.stray, 0, image))


@inlined
def _score(state: PursuitState, words: Dictionary, own: int, depth: int) -> None:
    """Fill the ranking from the first `depth` of the facts: log odds against no molecule."""
    psf, model, out = state.psf, state.model, words.ranking
    zero, one, infinite = splat(0, LANES), splat(1, LANES), splat(np.inf, LANES)
    word = _get(out, WORD)
    codeword = if_less(word, zero + words.codewords, one, zero)
    variation, dropout = look_up(words.variation, 0, word), (0.1 + 0.9 * codeword) * model.dropout
    sharpness = curvature(state, own, 0.0)
    amplitude, log_prior = _brightness(words, depth, variation)
    shift_z, shift_y, shift_x = _shift(state, words, depth, sharpness)
    log_prior += _size(state, words, own, depth, codeword)
    log_odds, offset, wander, light = zero, zero, zero, zero + 1e-12
    for k in range(depth):
        facts = words.facts[k]
        variance, value = _get(facts, VARIANCE), _get(facts, VALUE)
        # The spot should peak at the molecule's place in each of its images.
        above = maximum(value, 0)
        curve = above * sharpness
        dy, dx = _get(facts, DY) - curve * shift_y, _get(facts, DX) - curve * shift_x
        dz, sideways = _get(facts, DZ) - above * shift_z * (1 / psf.axial), dy * dy + dx * dx
        wander += if_less(variance, infinite, sideways - variance * (2 * sharpness), zero)
        light += 2 * curve * curve
        misfit = sideways * (1 / sharpness) + dz * dz * (0.3 * psf.axial)
        misfit /= variance + curve * above * model.jitter**2
        offset += minimum(misfit, 20)
        astray = 1 + misfit * (1 / 6)

        expected = _get(facts, EXPECTED)
        excess, prior = value - expected, variation * variation * expected * expected
        precision = 1 / (variance + prior)
        _put(facts, HEIGHT, maximum(expected + prior * precision * excess, 1e-3 * expected))
        longer = if_less(value, expected, one, maximum(expected / value, 0.3))  # the upper tail
        fall = 1 / (1 + longer * excess * excess * precision * (1 / 8))
        lit = sqrt(variance * precision) * (fall * fall) * (fall * fall)
        snr = value / sqrt(variance)
        tail = 1 / (1 + maximum(snr, 0))
        stray = _get(facts, STRAY) * model.stray * tail * sqrt(tail / _get(facts, SHARE))
        dark = exp(-0.5 * minimum(snr * maximum(snr, -2), if_less(zero, snr, zero + 60, zero + 4)))
        odds = dropout + lit / (dark + stray * astray * astray * astray)
        log_odds += if_less(variance, infinite, log(odds), zero)
    unusual = log(amplitude) * (0.5 / model.spread)
    log_prior -= 2.5 * log(1 + unusual * unusual)
    log_prior = if_less(zero, codeword, log_prior, maximum(log_prior, -2))
    _put(out, SCORE, look_up(words.prior, 0, word) + log_prior + minimum(460, log_odds))
    _put(out, OFFSET, offset)
    _put(out, JITTER, wander / light)


@inlined
def _brightness(words: Dictionary, depth: int, variation: Any) -> tuple[Any, Any]:
    """The amplitude, robust to dropouts and overlaps, and the log prior of the defocus fitted."""
    zero = splat(0, LANES)
    total, weights, infinite = zero, zero + 1e-30, zero + np.inf
    for k in range(depth):
        facts = words.facts[k]
        weight = _get(facts, SHARE) / sqrt(_get(facts, STRENGTH))
        weight = if_less(_get(facts, VARIANCE), infinite, weight, zero)
        total += weight * maximum(_get(facts, VALUE), 0)
        weights += weight * _get(facts, STRENGTH)
    amplitude, defocus, gained = maximum(total / weights, 1e-3), zero, zero + 1
    for steps_left in range(3, -1, -1):
        for k in range(depth):
            facts = words.facts[k]
            focused = exp(defocus * _get(facts, FOCUS))
            _put(facts, EXPECTED, amplitude * _get(facts, STRENGTH) * focused)
        if not steps_left:
            break
        aa, ad, dd, a, d = zero + 1e-3, zero, zero + 1, zero, zero - defocus
        for k in range(depth):
            facts = words.facts[k]
            variance, value = _get(facts, VARIANCE), maximum(_get(facts, VALUE), 0)
            expected, slope = _get(facts, EXPECTED), _get(facts, FOCUS)
            scale, excess = variation * variation * expected * expected, value - expected
            weight = expected / (variance + scale + 0.3 * excess * excess)
            dropped = maximum(value - 0.25 * expected, variance - 2 * scale)
            weight = if_less(dropped, zero, 0.2 * weight, weight)
            a += weight * excess
            d += weight * excess * slope
            aa += weight * expected
            ad += weight * expected * slope
            dd += weight * expected * slope * slope
        inverse = 1 / aa
        gained = dd - ad * ad * inverse
        deeper = (d - a * ad * inverse) / gained
        defocus += deeper
        amplitude = maximum(amplitude * maximum(1 + (a - ad * deeper) * inverse, 0.3), 1e-3)
    _put(words.ranking, AMPLITUDE, amplitude)
    return amplitude, -0.5 * (defocus * defocus + log(gained))


@inlined
def _size(state: PursuitState, words: Dictionary, own: int, depth: int, codeword: Any) -> Any:
    """Fit the size by the spot's curvature, and return how unusual that is, as a log."""
    psf, model, out, zero = state.psf, state.model, words.ranking, splat(0, LANES)
    curve, information = zero, zero + 1e-9
    for k in range(depth):
        facts = words.facts[k]
        value = maximum(_get(facts, VALUE), 0)
        weight = value / (_get(facts, VARIANCE) + 0.01 * value * value)
        curve += weight * _get(facts, CURVE)
        information += weight * value
    ratio = curve / (information * curvature(state, own, 0.5))
    excess = (state.size[own] - model.size) - 1.1 * log(minimum(maximum(ratio, 0.4), 2))
    usual = if_less(zero, excess, zero + model.larger**2, zero + model.smaller**2)
    usual, error = if_less(zero, codeword, usual, zero + 0.5**2), 1.5 / information
    unusual = excess * excess / (usual + error)
    prior = usual * (4 + unusual) * (1 / 5)  # Student's t
    size = model.size + excess * prior / (prior + error)
    _put(out, RAW_SIZE, model.size + excess)
    _put(out, SIZE_ERROR, error)
    _put(out, SIZE, minimum(maximum(size, psf.smallest), psf.largest))
    return zero - log(1 + 0.25 * unusual)


@inlined
def _shift(
    state: PursuitState, words: Dictionary, depth: int, sharpness: float
) -> tuple[Any, Any, Any]:
    """One Newton step in z, y and x to where the word's images peak."""
    axial, jitter = state.psf.axial, state.model.jitter
    dz = dy = dx = splat(0, LANES)
    total = splat(1e-20, LANES)
    for k in range(depth):
        facts = words.facts[k]
        value, down, across = maximum(_get(facts, VALUE), 0), _get(facts, DY), _get(facts, DX)
        blur = value * value * (sharpness * jitter**2)
        blur += (down * down + across * across) * (0.1 / sharpness)
        weight = value / (_get(facts, VARIANCE) + blur)
        dz += weight * _get(facts, DZ)
        dy += weight * down
        dx += weight * across
        total += weight * value
    dz, dy, dx = dz / total * axial, dy / (total * sharpness), dx / (total * sharpness)
    shrink = 1 / sqrt(1 + dz * dz * (1 / axial) + (dy * dy + dx * dx) * sharpness)
    dz, dy, dx = dz * shrink, dy * shrink, dx * shrink
    _put(words.ranking, SHIFT_Z, dz)
    _put(words.ranking, SHIFT_Y, dy)
    _put(words.ranking, SHIFT_X, dx)
    return dz, dy, dx
