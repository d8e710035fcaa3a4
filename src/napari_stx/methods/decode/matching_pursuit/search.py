"""Greedy selection and backfitting: add a molecule, then move, relabel or withdraw each."""

from __future__ import annotations

from math import exp, log, sqrt

import numpy as np

from napari_stx.model.lanes import helper, inlined, kernel

from .dictionary import (
    AMPLITUDE,
    EXPECTED,
    HEIGHT,
    JITTER,
    OFFSET,
    RAW_SIZE,
    SCORE,
    SHIFT_Z,
    SIZE,
    SIZE_ERROR,
    WORD,
    Dictionary,
)
from .drawing import curvature, redraw, resize, set_aside
from .least_squares import elongation, measure
from .reference import reference
from .scoring import rank
from .state import VALUE, VARIANCE, PursuitState

REPORT = (
    "score",
    "margin",
    "lead",
    "runner_up",
    "offset",
    "weakest",
    "surplus",
    "off_mean",
    "glow",
    "raw_size",
    "size_error",
    "jitter",
    "elongation",
    "amplitude",
    "size",
    "z",
    "y",
    "x",
)
"""What the last `sweep` notes about each molecule."""

_Z = REPORT.index("z")
_LEAST = -2.0  # the log odds that a molecule needs to stay in the fit
_HOPELESS = -6.0  # a seed with less is not followed to its peak
_WIDE = 0.3  # a size this much above the usual one
_MOST_STACKED = 3  # molecules from one seed
# Changes as shares of a molecule's light, set on simulated sections and crowded phantoms.
_SLIGHT = 0.03  # is not drawn, and makes no neighbour stale
_ARRIVED = 0.15  # a new molecule takes a step this short without being measured again
_UNSETTLED = 0.3  # a molecule that changed this much is revisited


@kernel
def sweep(
    state: PursuitState, words: Dictionary, count: int, seeds: np.ndarray, report: np.ndarray
) -> int:
    """Add molecules at (seeds, 3) voxels, revisit the `stale` ones, and return the new count.

    A stale molecule without a word gives its light back. The last sweep has rows in `report`, and
    fills them: (molecules, REPORT followed by the height in each image).
    """
    state, words = reference(state), reference(words)
    for molecule in range(count):
        _enter(state, molecule)
    # One loop does both, so that what it calls is compiled once.
    seed, stacked, revisited = 0, 0, -1
    while True:
        new = seed < len(seeds) and count < len(state.word) - 1
        if new:
            own = count
            _start(state, own, seeds[seed])
        else:
            own = revisited = _next_stale(state, revisited + 1, count)
            if own == count:
                return count
        state.stale[own] = False
        near, best = 0, -1
        if new or state.word[own] >= 0:
            near, ranked, best = _fit(state, words, own, len(report) > 0)
            if len(report):
                _note(state, words, own, ranked, best, near, report[own])
            if not words.ranking[SCORE, best] >= _LEAST + 0.5 * new:
                best = -1
        if best >= 0 or not new:
            _settle(state, words, own, best, near)
        if new:
            stacked += 1
            if best >= 0:
                _enter(state, own)
                count += 1
            if best < 0 or stacked == _MOST_STACKED or not _light_is_left(state, own):
                seed, stacked = seed + 1, 0


@inlined
def _start(state: PursuitState, new: int, seed: np.ndarray) -> None:
    for axis in range(3):
        state.position[new, axis] = seed[axis]
    state.word[new], state.amplitude[new] = -1, 0
    resize(state, new, state.model.size)
    for image in range(state.height.shape[1]):
        state.height[new, image] = state.expected[new, image] = state.seen[new, image] = 0


@inlined
def _next_stale(state: PursuitState, molecule: int, count: int) -> int:
    while molecule < count and not state.stale[molecule]:
        molecule += 1
    return molecule


@inlined
def _light_is_left(state: PursuitState, molecule: int) -> bool:
    for image in range(state.height.shape[1]):
        bright = state.reading[VALUE, image] > 4 * sqrt(state.reading[VARIANCE, image])
        if bright and state.height[molecule, image] == 0:
            return True
    return False


@helper
def _enter(state: PursuitState, molecule: int) -> None:
    at = state.position[molecule]
    i, j = int(at[1] / state.step), int(at[2] / state.step)
    state.following[molecule], state.first[i, j] = state.first[i, j], molecule


@inlined
def _fit(state: PursuitState, words: Dictionary, own: int, thorough: bool) -> tuple[int, int, int]:
    """Measure and rank a molecule, and walk a new one to its peak, all but the last step.

    Returns the number of neighbours and of words ranked, and the best word's lane.
    """
    ranking, at, word, steps = words.ranking, state.position[own], state.word[own], 0
    while True:
        near = measure(state, own)
        ranked, best = rank(state, words, own, word, thorough)
        square = 0.0
        for axis in range(3):
            end = state.residual.shape[axis + 1] - 1.0
            shift = ranking[SHIFT_Z + axis, best]
            ranking[SHIFT_Z + axis, best] = shift = min(max(shift, -at[axis]), end - at[axis])
            square += shift**2
        steps += 1
        arrived = steps == 3 or square * curvature(state, own, 0.0) < _ARRIVED**2
        if arrived or state.word[own] >= 0 or not ranking[SCORE, best] > _HOPELESS:
            return near, ranked, best
        word = int(ranking[WORD, best])
        for axis in range(3):
            at[axis] += ranking[SHIFT_Z + axis, best]


@helper
def _settle(state: PursuitState, words: Dictionary, own: int, best: int, near: int) -> None:
    """Redraw a molecule as one lane of the ranking has it, if that shows. Lane -1 withdraws it."""
    change, amplitude = 1.0, state.amplitude[own]
    if best >= 0:
        change, settled = _change(state, words, own, best)
        if change < _SLIGHT:
            return
        state.stale[own], amplitude = not settled, max(amplitude, words.ranking[AMPLITUDE, best])
    for k in range(near):
        other = state.near[k]
        if change * amplitude * state.overlap[k, VARIANCE] > _SLIGHT * state.amplitude[other]:
            state.stale[other] = True
    set_aside(state, own)
    state.word[own] = -1
    if best >= 0:
        _adopt(state, words, own, best)
    redraw(state, own, change)


@inlined
def _change(state: PursuitState, words: Dictionary, own: int, best: int) -> tuple[float, bool]:
    """The share of a molecule's light that a lane would alter, and whether that will settle it."""
    ranking, word = words.ranking, int(words.ranking[WORD, best])
    resized = 0.4 * abs(ranking[SIZE, best] - state.size[own])
    moved = ranking[SHIFT_Z + 1, best] ** 2 + ranking[SHIFT_Z + 2, best] ** 2
    moved = moved * curvature(state, own, 0.0) + ranking[SHIFT_Z, best] ** 2 / state.psf.axial
    change = sqrt(moved + resized**2)
    # A size is reached in many steps, and a wide spot that is left too narrow breaks into pieces.
    sized = resized < _SLIGHT and ranking[SIZE, best] < state.model.size + _WIDE
    if word != state.word[own]:
        return 1.0, sized and change < _UNSETTLED and state.word[own] < 0
    for k in range(int(words.weight[word])):
        step = words.facts[k, HEIGHT, best] - state.height[own, int(words.images[word, k])]
        change = max(change, abs(step) / ranking[AMPLITUDE, best])
    return min(change, 1.0), sized and change < _UNSETTLED


@inlined
def _adopt(state: PursuitState, words: Dictionary, own: int, best: int) -> None:
    """Give a molecule without light the word, place, size and heights of a lane."""
    ranking, facts = words.ranking, words.facts
    word, amplitude = int(ranking[WORD, best]), ranking[AMPLITUDE, best]
    state.word[own], state.amplitude[own] = word, amplitude
    for axis in range(3):
        state.position[own, axis] += ranking[SHIFT_Z + axis, best]
    resize(state, own, ranking[SIZE, best])
    for k in range(int(words.weight[word])):
        image, known = int(words.images[word, k]), facts[k, VARIANCE, best] < (0.3 * amplitude) ** 2
        state.height[own, image] = facts[k, HEIGHT, best]
        state.expected[own, image] = facts[k, EXPECTED, best]
        state.seen[own, image] = facts[k, VALUE, best] if known else np.nan


@helper
def _note(
    state: PursuitState,
    words: Dictionary,
    own: int,
    ranked: int,
    best: int,
    near: int,
    out: np.ndarray,
) -> None:
    reading, ranking, values = state.reading, words.ranking, out[len(REPORT) :]
    word, amplitude = int(ranking[WORD, best]), ranking[AMPLITUDE, best]
    against, runner_up, closest, lead = 1e-13, -1, np.inf, np.inf
    for i in range(ranked):
        other, gap = int(ranking[WORD, i]), float(ranking[SCORE, best] - ranking[SCORE, i])
        if i != best:
            against += words.rivals[other] * exp(-np.float64(gap))
            if other < words.codewords and gap < closest:
                runner_up, closest = other, gap
            if other < words.codewords and words.rivals[other] >= 1:
                lead = min(lead, gap)
    weakest, surplus, off_mean, glow = 1.0, 0.0, 0.0, 0.0
    for k in range(int(words.weight[word])):
        expected, noise = words.facts[k, EXPECTED, best], sqrt(words.facts[k, VARIANCE, best])
        weakest = min(weakest, (words.facts[k, VALUE, best] + min(noise, expected)) / expected)
    for image in range(len(values)):
        value, noise = reading[VALUE, image], sqrt(reading[VARIANCE, image])
        values[image] = value if noise < np.inf else np.nan
        if not words.table[image, word]:
            surplus = max(surplus, (value - 2 * noise) / amplitude)
            off_mean += min(max(value / amplitude, -0.5), 1.0) / (len(values) - words.weight[word])
    for k in range(near):
        other = state.near[k]
        if state.word[other] >= words.codewords:
            glow += state.amplitude[other] * state.overlap[k, VARIANCE] / amplitude
    out[0], out[1], out[2] = ranking[SCORE, best], -log(against), lead if lead < np.inf else 30.0
    out[3], out[4] = runner_up, ranking[OFFSET, best] / words.weight[word]
    out[5], out[6], out[7], out[8] = weakest, surplus, off_mean, glow
    out[9], out[10] = ranking[RAW_SIZE, best], ranking[SIZE_ERROR, best]
    out[11], out[12] = ranking[JITTER, best], elongation(state, own)
    out[13], out[14] = amplitude, ranking[SIZE, best]
    for axis in range(3):
        out[_Z + axis] = state.position[own, axis] + ranking[SHIFT_Z + axis, best]
