"""Decoding one window: passes that add and revise molecules, as the noise estimate falls."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from napari_stx.model.work import check_cancelled

from . import search
from .compiled import LANES
from .duplicates import merge_duplicates
from .residual import find_seeds, measure_noise
from .scoring import FIELDS, SHORTLIST, Dictionary
from .state import FilteredPSF, MoleculeModel, PursuitState, empty_state

_DENSITY = 0.01  # molecules per spot area that the odds start from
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
    psf: FilteredPSF
    model: MoleculeModel
    floor: np.ndarray
    """The least noise in each image: infinite for one that failed, which counts as missing."""

    @property
    def one_colour(self) -> np.ndarray:
        """Which words shine in one channel, in every one of several rounds."""
        steady = (self.codes == self.codes[:, :1]).all((1, 2)) & (self.codes.shape[1] > 1)
        return steady & (self.codes[:, 0].sum(1) == 1)

    def dictionary(self) -> Dictionary:
        """The codes, then "bright in every image" and "bright in every round of one channel"."""
        count, rounds, channels = self.codes.shape
        codes = self.codes.reshape(count, -1)
        colours = np.r_[np.eye(channels), np.ones((1, channels))]
        patterns = np.unique(np.tile(colours, rounds), axis=0)
        patterns = patterns[[p.sum() > 1 and not (codes == p).all(1).any() for p in patterns]]
        table = np.r_[codes, patterns > 0]
        weight = table.sum(1)
        images = np.argsort(~table, axis=1, kind="stable")[:, : weight.max()]
        prior = np.log(_DENSITY / np.r_[np.full(count, max(count, 10)), np.full(len(patterns), 10)])
        prior[:count] -= self.handicap
        stray = np.where(codes[weight[:count] == 1].any(0), 1e-4, 1.0)
        rivals = np.r_[self.rivals, np.ones(len(patterns))]
        padded = np.pad(table.T, ((0, 0), (0, -len(table) % LANES))).astype(np.float32, order="C")
        evidence, total = np.zeros(len(padded)), np.zeros(padded.shape[1], np.float32)
        scratch = evidence, total, np.zeros((SHORTLIST + 1, FIELDS))
        images = images.astype(np.uint32, order="C")
        return Dictionary(images, weight, padded, prior, rivals, count, stray, *scratch)


def pursue(
    residual: np.ndarray, decoder: Decoder, passes: int = 8, *, local_gains: bool = True
) -> dict[str, np.ndarray]:
    """Find the molecules in filtered, unmixed (image, z, y, x) pixels, which are used up.

    Returns arrays with a row for each: ``z``, ``y``, ``x``, ``word``, ``amplitude``, ``reading``
    (its height in each image) and those of `search.REPORT`. If a codeword has one colour
    throughout, so have the spots that are reported with words past the codebook's end.
    """
    words, state = decoder.dictionary(), empty_state(residual, decoder.psf, decoder.model)
    state.residual[np.isinf(decoder.floor)] = np.nan
    images, noted = len(residual), len(search.REPORT)
    report = np.zeros((len(state.word), noted + images), np.float32)
    tried, none = np.zeros(residual.shape[1:], np.float32), np.zeros((0, 3))

    def sweep(count: int, seeds: np.ndarray = none, last: bool = False) -> int:
        state.first.fill(-1)
        return search.sweep(state, words, count, seeds, last, report)

    count = 0
    for iteration in range(passes if min(residual.shape[2:]) >= 3 else 0):
        check_cancelled()
        measure_noise(state, decoder.floor)
        before, count = count, sweep(count, find_seeds(state, tried))
        if local_gains and iteration == 0:
            _local_gains(state, count, words)
        sweep(count)
        if count - before <= _SETTLED * count:
            break
    state.stale[:] = True
    sweep(count, last=True)
    found = dict(zip(search.REPORT, report[:count, :noted].T, strict=True))
    word, amplitude, position = state.word[:count], state.amplitude[:count], state.position[:count]
    brighter = found.pop("brighter").astype(int)
    duplicate = merge_duplicates(position, amplitude, brighter, state.psf, state.model.spread)
    steady = (words.weight[word] < images) & decoder.one_colour.any()
    kept = (word >= 0) & ((word < words.codewords) | steady) & ~duplicate
    found |= dict(zip("zyx", position.T, strict=True)) | {
        "word": word.astype(np.int32),
        "runner_up": found["runner_up"].astype(np.int32),
        "amplitude": amplitude.astype(np.float32),
        "reading": report[:count, noted:],
    }
    return {name: values[kept] for name, values in found.items()}


def _local_gains(state: PursuitState, count: int, words: Dictionary) -> None:
    """Rescale an image that is brighter or dimmer here than elsewhere, or drop a dead one."""
    word = state.word[:count]
    genes = (word >= 0) & (word < words.codewords) & (words.rivals[word] >= 1)
    rows = np.flatnonzero(genes & (words.weight[word] > 1))
    for image, heights in enumerate(state.height[rows].T):
        ratios = (heights / state.amplitude[rows])[heights > 0]
        gain = np.median(ratios) if len(ratios) >= 20 else 1.0
        if gain < 0.15:
            state.residual[image] = np.nan
        elif abs(np.log(gain)) > 0.1 + max(len(ratios), 1) ** -0.5:
            state.residual[image] /= gain
            state.height[:count, image] /= gain
