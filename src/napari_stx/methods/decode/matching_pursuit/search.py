"""The moves of the pursuit: add a molecule where light is left, then move, rename or withdraw."""

from __future__ import annotations

from math import exp, log, sqrt

import numpy as np

from napari_stx.methods.decode.matching_pursuit.compiled import helper, inlined, kernel
from napari_stx.methods.decode.matching_pursuit.least_squares import (
    VALUE,
    VARIANCE,
    Field,
    Model,
    Shape,
    draw,
    find_neighbours,
    measure,
)
from napari_stx.methods.decode.matching_pursuit.scoring import (
    LEVEL,
    OFFSET,
    SCORE,
    SHIFT_Z,
    WORD,
    Words,
    rank,
)

REPORT = (
    "score",
    "margin",
    "lead",
    "runner_up",
    "offset",
    "weakest",
    "surplus",
    "glow",
    "brighter",
)
"""What the last `sweep` notes about each molecule."""


@kernel
def sweep(
    field: Field,
    shape: Shape,
    model: Model,
    words: Words,
    reading: np.ndarray,
    count: int,
    seeds: np.ndarray,
    least: float,
    stale: np.ndarray,
    last: bool,
    report: np.ndarray,
    readings: np.ndarray,
) -> int:
    """Add molecules at `seeds` while their score passes `least`, then revisit the `stale` ones.

    Returns the new count of molecules.
    """
    for molecule in range(count):
        _enter(field, molecule)
    for seed in range(len(seeds)):
        for _ in range(min(3, len(field.word) - count)):
            for axis in range(3):
                field.place[count, axis] = seeds[seed, axis]
            if not _add(field, shape, model, words, reading, count, least):
                break
            _enter(field, count)
            _disturb(field, shape, count, stale)
            stale[count] = True
            count += 1
            if not _light_is_left(field, reading, count - 1):
                break
    for molecule in range(count):
        if not stale[molecule] or field.word[molecule] < 0:
            continue
        stale[molecule] = False
        place = field.place[molecule]
        near = measure(field, shape, model, molecule, place[0], place[1], place[2], reading)
        ranked = rank(words, shape, model, reading, field.word[molecule], last)
        if last:
            _note(field, words, reading, ranked, near, report[molecule], readings[molecule])
        _revise(field, shape, model, words, reading, molecule, least, stale)
    return count


@inlined
def _light_is_left(field: Field, reading: np.ndarray, molecule: int) -> bool:
    for image in range(field.height.shape[1]):
        bright = reading[VALUE, image] > 4 * sqrt(reading[VARIANCE, image])
        if bright and field.height[molecule, image] == 0:
            return True
    return False


@helper
def _enter(field: Field, molecule: int) -> None:
    i, j = int(field.place[molecule, 1] / field.step), int(field.place[molecule, 2] / field.step)
    field.following[molecule], field.first[i, j] = field.first[i, j], molecule


@helper
def _disturb(field: Field, shape: Shape, molecule: int, stale: np.ndarray) -> None:
    place = field.place[molecule]
    for k in range(find_neighbours(field, shape, molecule, place[0], place[1], place[2])):
        stale[field.near[k]] = True


@helper
def _move(field: Field, molecule: int, best: np.ndarray) -> float:
    moved = 0.0
    for axis in range(3):
        before = field.place[molecule, axis]
        after = min(max(before + best[SHIFT_Z + axis], 0.0), field.residual.shape[axis + 1] - 1.0)
        field.place[molecule, axis] = after
        moved += (after - before) ** 2
    return sqrt(moved)


@inlined
def _add(
    field: Field,
    shape: Shape,
    model: Model,
    words: Words,
    reading: np.ndarray,
    new: int,
    least: float,
) -> bool:
    place, best, word = field.place[new], words.ranking[0], np.int64(-1)
    field.level[new] = 0
    for image in range(field.height.shape[1]):
        field.height[new, image] = 0
    for _ in range(3):
        measure(field, shape, model, new, place[0], place[1], place[2], reading)
        rank(words, shape, model, reading, word, np.bool_(False))
        if best[SCORE] < least - 6:
            return False
        word = np.int64(best[WORD])
        if _move(field, new, best) * sqrt(shape.curvature) < 0.25:
            break
    if best[SCORE] < least + 0.5:
        return False
    _settle(field, shape, model, words, reading, new)
    return True


@inlined
def _revise(
    field: Field,
    shape: Shape,
    model: Model,
    words: Words,
    reading: np.ndarray,
    molecule: int,
    least: float,
    stale: np.ndarray,
) -> None:
    best = words.ranking[0]
    changed = best[SCORE] < least or int(best[WORD]) != field.word[molecule]
    error = best[SHIFT_Z] ** 2 / shape.deep
    error += (best[SHIFT_Z + 1] ** 2 + best[SHIFT_Z + 2] ** 2) * shape.curvature
    for image in range(field.height.shape[1]):
        if field.height[molecule, image] != 0:
            height = _height(model, reading, image, best[LEVEL])
            error = max(error, ((height - field.height[molecule, image]) / best[LEVEL]) ** 2)
    if not changed and error < 0.02**2:
        return
    draw(field, shape, molecule, 1.0)
    if changed or error > 0.05**2:
        _disturb(field, shape, molecule, stale)
        stale[molecule] = True
    if best[SCORE] < least:
        field.word[molecule] = -1
    else:
        _move(field, molecule, best)
        _settle(field, shape, model, words, reading, molecule)


@helper
def _height(model: Model, reading: np.ndarray, image: int, level: float) -> float:
    loose = (model.variation * level) ** 2
    trust = loose / (loose + reading[VARIANCE, image])
    return max(level + trust * (reading[VALUE, image] - level), 1e-3 * level)


@helper
def _settle(
    field: Field, shape: Shape, model: Model, words: Words, reading: np.ndarray, molecule: int
) -> None:
    """Give a molecule the best word of the ranking, and take its light out of the images."""
    word, level = int(words.ranking[0, WORD]), words.ranking[0, LEVEL]
    field.word[molecule], field.level[molecule] = word, level
    for image in range(field.height.shape[1]):
        field.height[molecule, image] = 0
    for image in words.images[word, : words.weight[word]]:
        field.height[molecule, image] = _height(model, reading, image, level)
    draw(field, shape, molecule, -1.0)


@inlined
def _note(
    field: Field,
    words: Words,
    reading: np.ndarray,
    ranked: int,
    neighbours: int,
    out: np.ndarray,
    values: np.ndarray,
) -> None:
    best, against, runner_up, lead = words.ranking[0], 1e-13, -1.0, 30.0
    word, level = int(best[WORD]), best[LEVEL]
    for i in range(ranked - 1, 0, -1):
        other, gap = int(words.ranking[i, WORD]), best[SCORE] - words.ranking[i, SCORE]
        against += words.rivals[other] * exp(-gap)
        if other < words.codewords:
            runner_up = other
            lead = gap if words.rivals[other] >= 1 else lead
    weakest, surplus, glow, brighter = 1.0, 0.0, 0.0, -1
    for image in range(len(values)):
        value, noise = reading[VALUE, image], sqrt(reading[VARIANCE, image])
        values[image] = value if noise < np.inf else np.nan
        if words.table[image, word]:
            weakest = min(weakest, (value + min(noise, level)) / level)
        else:
            surplus = max(surplus, (value - 2 * noise) / level)
            glow += min(max(value / level, -0.5), 1.0) / (len(values) - words.weight[word])
    for k in range(neighbours):
        other = field.near[k]
        if field.word[other] == word and field.level[other] > level:
            brighter, level = other, field.level[other]
    out[0], out[1], out[2], out[3] = best[SCORE], -log(against), lead, runner_up
    out[4], out[5], out[6], out[7], out[8] = best[OFFSET], weakest, surplus, glow, brighter
