"""Decoding one window: passes that add and revise molecules, as the noise estimate falls."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from napari_stx.methods.decode.matching_pursuit import search
from napari_stx.methods.decode.matching_pursuit.compiled import LANES
from napari_stx.methods.decode.matching_pursuit.duplicates import merge_rims
from napari_stx.methods.decode.matching_pursuit.least_squares import (
    MOST_COUPLED,
    MOST_NEIGHBOURS,
    ROWS,
    Field,
    Model,
    Shape,
)
from napari_stx.methods.decode.matching_pursuit.residual import find_seeds, measure_noise
from napari_stx.methods.decode.matching_pursuit.scoring import FIELDS, SHORTLIST, Words
from napari_stx.model.work import check_cancelled

_DENSITY = 0.01  # molecules per spot area that the odds start from
_LEAST = -2.0  # the log odds that a molecule needs to stay in the fit
_SETTLED = 0.02  # a pass that adds less than this share of molecules is the last


@dataclass(frozen=True, eq=False)
class Decoder:
    """All that decoding a filtered and unmixed window needs."""

    codes: np.ndarray
    """Boolean (word, round, channel)."""
    handicap: np.ndarray
    """Log odds taken off each word."""
    rivals: np.ndarray
    """How common each word is against the mean gene, where it casts doubt on another's call."""
    shape: Shape
    model: Model
    floor: np.ndarray
    """The least noise in each image: infinite for one that failed, which counts as missing."""

    @property
    def one_colour(self) -> np.ndarray:
        """Which words shine in one channel, in every one of several rounds."""
        steady = (self.codes == self.codes[:, :1]).all((1, 2)) & (self.codes.shape[1] > 1)
        return steady & (self.codes[:, 0].sum(1) == 1)

    def words(self) -> Words:
        """The codes, then "bright in every image" and "bright in every round of one channel"."""
        count, rounds, channels = self.codes.shape
        codes = self.codes.reshape(count, -1)
        glows = np.unique(np.tile(np.r_[np.eye(channels), np.ones((1, channels))], rounds), axis=0)
        glows = glows[[glow.sum() > 1 and not (codes == glow).all(1).any() for glow in glows]]
        table = np.r_[codes, glows > 0]
        weight = table.sum(1)
        images = np.argsort(~table, axis=1, kind="stable")[:, : weight.max()]
        prior = np.log(_DENSITY / np.r_[np.full(count, max(count, 10)), np.full(len(glows), 10)])
        prior[:count] -= self.handicap
        stray = np.where(codes[weight[:count] == 1].any(0), 1e-4, 1.0)
        rivals = np.r_[self.rivals, np.ones(len(glows))]
        padded = np.pad(table.T, ((0, 0), (0, -len(table) % LANES))).astype(np.float32, order="C")
        hint, total = np.zeros(len(padded)), np.zeros(padded.shape[1], np.float32)
        scratch = hint, total, np.zeros((SHORTLIST + 1, FIELDS))
        images = images.astype(np.uint32, order="C")
        return Words(images, weight, padded, prior, rivals, count, stray, *scratch)


def pursue(
    residual: np.ndarray, decoder: Decoder, passes: int = 8, *, local_gains: bool = True
) -> dict[str, np.ndarray]:
    """Find the molecules in filtered, unmixed (image, z, y, x) pixels, which are used up.

    Returns arrays with a row for each: ``z``, ``y``, ``x``, ``word``, ``level``, ``reading`` (its
    height in each image) and those of `search.REPORT`. If a codeword has one colour throughout,
    so have the spots that are reported with words past the codebook's end.
    """
    shape, words = decoder.shape, decoder.words()
    field = _empty_field(np.ascontiguousarray(residual, np.float32), shape)
    field.residual[np.isinf(decoder.floor)] = np.nan
    images, room = len(residual), len(field.word)
    reading, stale = np.zeros((ROWS, images)), np.zeros(room, bool)
    report = np.zeros((room, len(search.REPORT)), np.float32)
    readings = np.zeros((room, images), np.float32)
    tried = np.zeros(residual.shape[1:], np.float32)
    none = np.zeros((0, 3))

    def sweep(count: int, seeds: np.ndarray = none, last: bool = False) -> int:
        field.first.fill(-1)
        tools = field, shape, decoder.model, words, reading
        return search.sweep(*tools, count, seeds, _LEAST, stale, last, report, readings)

    count = 0
    for turn in range(passes if min(residual.shape[2:]) >= 3 else 0):
        check_cancelled()
        measure_noise(field, decoder.floor)
        before, count = count, sweep(count, find_seeds(field, tried))
        if local_gains and turn == 0:
            _level_images(field, count, words)
        sweep(count)
        if count - before <= _SETTLED * count:
            break
    stale[:] = True
    sweep(count, last=True)
    found = dict(zip(search.REPORT, report[:count].T, strict=True))
    word, level, place = field.word[:count], field.level[:count], field.place[:count]
    rim = merge_rims(place, level, found.pop("brighter").astype(int), shape, decoder.model.spread)
    glow = (words.weight[word] < images) & decoder.one_colour.any()
    kept = (word >= 0) & ((word < words.codewords) | glow) & ~rim
    found |= dict(zip("zyx", place.T, strict=True)) | {
        "word": word.astype(np.int32),
        "runner_up": found["runner_up"].astype(np.int32),
        "level": level.astype(np.float32),
        "reading": readings[:count],
    }
    return {name: values[kept] for name, values in found.items()}


def _level_images(field: Field, count: int, words: Words) -> None:
    """Rescale an image that is brighter or dimmer here than elsewhere, or drop a dead one."""
    word = field.word[:count]
    rows = np.flatnonzero(
        (word >= 0)
        & (word < words.codewords)
        & (words.weight[word] > 1)
        & (words.rivals[word] >= 1)
    )
    for image, heights in enumerate(field.height[rows].T):
        ratios = (heights / field.level[rows])[heights > 0]
        gain = np.median(ratios) if len(ratios) >= 20 else 1.0
        if gain < 0.15:
            field.residual[image] = np.nan
        elif abs(np.log(gain)) > 0.1 + max(len(ratios), 1) ** -0.5:
            field.residual[image] /= gain
            field.height[:count, image] /= gain


def _empty_field(residual: np.ndarray, shape: Shape) -> Field:
    images, planes, rows, columns = residual.shape
    step = int(5 * shape.inner**0.5)
    cells = -(-rows // step), -(-columns // step)
    room = int((planes + 2) / 3 * rows * columns / (2 * shape.inner)) + 16
    pitch = (2 * shape.radius // LANES + 1) * LANES
    return Field(
        residual,
        residual.reshape(-1),
        np.ones((*cells, images), np.float32),
        step,
        place=np.zeros((room, 3)),
        height=np.zeros((room, images), np.float32),
        level=np.zeros(room),
        word=np.zeros(room, np.int64),
        first=np.zeros(cells, np.int64),
        following=np.zeros(room, np.int64),
        near=np.zeros(MOST_NEIGHBOURS, np.int64),
        overlap=np.zeros((MOST_NEIGHBOURS, ROWS)),
        coupled=np.zeros(MOST_COUPLED, np.int64),
        system=np.zeros((MOST_COUPLED + 1, MOST_COUPLED + 2)),
        there=np.zeros((ROWS, images)),
        lines=np.zeros((4, pitch), np.float32),
        stamp=np.zeros(pitch**2, np.float32),
    )
