"""Decoding one window: passes that add and revise molecules, as the noise estimate falls."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from napari_stx.model.work import check_cancelled

from .dictionary import BLOCK, FACTS, FIELDS, Dictionary
from .duplicates import find_wholes, join_pieces
from .state import LANES, FilteredPSF, MoleculeModel, PursuitState, empty_state
from .strengths import fit_focus

_DENSITY = 0.02  # molecules per spot area that the odds start from
_ALTERED = ("variation", "evidence", "total", "ranking", "facts")  # by decoding a window
_NO_SEEDS, _NO_REPORT = np.zeros((0, 3), np.int32), np.zeros((0, 0), np.float32)
_MOST_PASSES = 8
_SETTLED = 0.02  # a pass that adds less than this share of molecules is the last
_NEGLIGIBLE = 0.005  # and so is one after which, at the same rate of decline, the next would
# Of the noise. The profile learns from what a sample leaves, so that is drawn further out.
_FAINTEST = 0.03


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
    strength: np.ndarray
    """(word, image): its molecules' height there, against their amplitude."""
    doubt: np.ndarray
    """The variance of the logarithm of each word's strengths."""
    glows: np.ndarray
    """(colour, image): the strengths of the kinds of autofluorescence that were seen."""

    @property
    def one_colour(self) -> np.ndarray:
        """Which words shine in one channel, in every one of several rounds."""
        steady = (self.codes == self.codes[:, :1]).all((1, 2)) & (self.codes.shape[1] > 1)
        return steady & (self.codes[:, 0].sum(1) == 1)

    def dictionary(self) -> Dictionary:
        """The atoms, with scratch of their own for one window."""
        atoms = self._atoms()
        return atoms._replace(**{name: getattr(atoms, name).copy() for name in _ALTERED})

    @lru_cache(maxsize=2)  # noqa: B019 (a decoder holds no pixels)
    def _atoms(self) -> Dictionary:
        """The codes, "bright in every image", "in every round of one channel" and the `glows`."""
        count, rounds, channels = self.codes.shape
        codes = self.codes.reshape(count, -1)
        colours = np.r_[np.eye(channels), np.ones((1, channels))]
        patterns = np.unique(np.tile(colours, rounds), axis=0)
        patterns = patterns[[p.sum() > 1 and not (codes == p).all(1).any() for p in patterns]]
        patterns = np.r_[patterns, self.glows]
        table = np.r_[codes, patterns > 0]
        weight = table.sum(1)
        images = np.argsort(~table, axis=1, kind="stable")[:, : weight.max()]
        prior = np.log(_DENSITY / np.r_[np.full(count, max(count, 10)), np.full(len(patterns), 10)])
        prior[:count] -= self.handicap
        padded = np.pad(table.T, ((0, 0), (0, -len(table) % BLOCK)))
        variation = np.sqrt(self.model.variation**2 + self.doubt)
        arrays = {
            "images": images,
            "weight": weight,
            "table": padded,
            "padding": np.where(np.arange(padded.shape[1]) < len(table), 0, -np.inf),
            "strength": np.take_along_axis(np.r_[self.strength, patterns], images, 1),
            "variation": np.r_[variation, np.full(len(patterns), 0.5)],
            "prior": prior,
            "rivals": np.r_[self.rivals, np.ones(len(patterns))],
            "stray": np.where(codes[weight[:count] == 1].any(0), 1e-4, 1.0),
            "evidence": np.zeros(len(padded) + -len(padded) % LANES),
            "total": np.full(padded.shape[1] + BLOCK, -np.inf),
            "ranking": np.zeros((FIELDS, LANES)),
            "facts": np.zeros((weight.max(), FACTS, LANES)),
        }
        floats = {name: values.astype(np.float32, order="C") for name, values in arrays.items()}
        return Dictionary(codewords=count, **floats)


def pursue(
    residual: np.ndarray, decoder: Decoder, *, sampling: bool = False
) -> dict[str, np.ndarray]:
    """Find the molecules in filtered, unmixed (image, z, y, x) pixels, which are used up.

    Returns arrays with a row for each: ``z``, ``y``, ``x``, ``word``, ``amplitude``, ``size``,
    ``reading`` (its height in each image), and those of `search.REPORT` and `join_pieces`. If a
    codeword has one colour throughout, so have the spots whose words are past the codebook's end.
    When `sampling` it is quicker, adapts nothing to the window, and gives all autofluorescence.
    """
    from . import search
    from .residual import find_seeds, measure_noise

    words, faintest = decoder.dictionary(), _FAINTEST / 4 if sampling else _FAINTEST
    state = empty_state(residual, decoder.psf, decoder.model, faintest)
    state.residual[np.isinf(decoder.floor)] = np.nan
    images, noted = len(residual), len(search.REPORT)
    tried = np.zeros(residual.shape[1:], np.float32)

    def sweep(count: int, seeds: np.ndarray = _NO_SEEDS, report: np.ndarray = _NO_REPORT) -> int:
        state.first.fill(-1)
        return search.sweep(state, words, count, seeds, report)

    count, added, passes = 0, 0, 2 if sampling else _MOST_PASSES
    for iteration in range(passes if min(residual.shape[2:]) >= 3 else 0):
        check_cancelled()
        measure_noise(state, decoder.floor)
        before, count = count, sweep(count, find_seeds(state, tried))
        if not sampling and iteration == 0:
            _local_gains(state, count, words)
        sweep(count)
        if not sampling and iteration == 0:
            _local_focus(state, count, words, decoder)
        earlier, added = added, count - before
        if added <= _SETTLED * count or added**2 <= _NEGLIGIBLE * count * earlier:
            break
    word, report = state.word[:count], np.zeros((count, noted + images), np.float32)
    state.stale[:count] = word >= 0
    sweep(count, report=report)
    steady = (words.weight[word] < images) & (word < len(words.weight) - len(decoder.glows))
    steady = (steady & decoder.one_colour.any()) | sampling
    kept = (word >= 0) & ((word < words.codewords) | steady)
    calls = dict(zip(search.REPORT, report[kept, :noted].T.copy(), strict=True))
    ends = zip("zyx", residual.shape[1:], strict=True)
    calls |= {axis: calls[axis].astype(float).clip(0, n - 1) for axis, n in ends} | {
        "word": word[kept].astype(np.int32),
        "runner_up": calls["runner_up"].astype(np.int32),
        "reading": report[kept, noted:],
    }
    root, chance = find_wholes(calls, words.table.T > 0, decoder.psf, decoder.model)
    if sampling:  # Faint pieces stand for rings and halos, which the profile is to learn.
        faint = calls["amplitude"] < 0.3 * calls["amplitude"][root]
        pieces, state.stale[:count] = np.flatnonzero(kept)[faint], False
        word[pieces], state.stale[pieces] = -1, True
        sweep(count)
    return join_pieces(calls, root, chance)


def _local_gains(state: PursuitState, count: int, words: Dictionary) -> None:
    """Rescale an image that is brighter or dimmer here than elsewhere, or drop a dead one."""
    word = state.word[:count]
    genes = (word >= 0) & (word < words.codewords) & (words.rivals[word] >= 1)
    rows = np.flatnonzero(genes & (words.weight[word] > 1))
    heights = state.height[rows, : len(state.residual)].T.copy()
    lit = heights > 0
    expected = state.expected[rows, : len(heights)].T
    ratios = np.sort(np.divide(heights, expected, np.full_like(heights, np.inf), where=lit), axis=1)
    for image, seen in enumerate(lit.sum(1).tolist()):
        gain = float(ratios[image, seen // 2]) if seen >= 20 else 1.0
        if gain < 0.15:
            state.residual[image] = np.nan
        elif abs(np.log(gain)) > 0.1 + max(seen, 1) ** -0.5:
            state.residual[image] /= gain
            state.height[:count, image] /= gain


def _local_focus(state: PursuitState, count: int, words: Dictionary, decoder: Decoder) -> None:
    """Learn how the images differ in focus here, and expect less of other variation."""
    word = state.word[:count]
    rows = np.flatnonzero((word >= 0) & (word < words.codewords))
    images = len(state.residual)
    seen, lit = state.seen[rows, :images], state.height[rows, :images] > 0
    focus, explained = fit_focus(seen, state.amplitude[rows], lit, word[rows])
    state.focus[:images] = 1.2 * focus  # the molecules that were found first vary least
    if explained:
        left = max(decoder.model.variation**2 - explained, 0.25**2)
        words.variation[: words.codewords] = np.sqrt(left + decoder.doubt)
        state.stale[:count] = word >= 0
