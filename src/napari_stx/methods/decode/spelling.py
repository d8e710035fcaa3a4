"""The words that spots spell by themselves, with no codebook to correct them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np

_CLEAR = 0.2  # the gap between a spot's lit and dark images, as a share of its height
_BRIGHT = 0.2  # its weakest lit image, as a share of the gain
_FAR_MORE = 5
_MOST_WORDS = 2000
_MOST_GUESSES = 64
_AT_ONCE = 2**20


@dataclass(frozen=True, eq=False)
class Spelling:
    """The distinct words that the clear spots spell."""

    words: np.ndarray
    """(word, guess, image): 1 where it shines. A failed round has a guess for each channel."""
    counts: np.ndarray
    """The spots that spell each."""

    @cached_property
    def misread(self) -> np.ndarray:
        """Which words are one letter, or one moved bit, from a word that is far more common."""
        words = self.words[:, 0]
        common = np.flatnonzero(self.counts > _FAR_MORE)
        distance = words.sum(1)[:, None] + words[common].sum(1) - 2 * words @ words[common].T
        return ((distance <= 2) & (self.counts[common] > _FAR_MORE * self.counts[:, None])).any(1)

    def look_up(self, codes: np.ndarray, orders: Sequence[np.ndarray]) -> np.ndarray:
        """(order, word): which of the boolean `codes` each word is in each order, or -1."""
        # Random numbers for the codebook's places add up, exactly, to a key for each set of them.
        keys = np.random.default_rng(0).integers(2**44, size=self.words.shape[2]).astype(float)
        known, first = np.unique(codes.reshape(-1, len(keys)) @ keys, return_index=True)
        known, first = np.r_[known, np.inf], np.r_[first, -1]
        moved = keys[np.argsort(np.reshape(orders, (len(orders), -1)))]
        words, found = self.words.reshape(-1, len(keys)), []
        for part in np.array_split(moved, len(moved) * len(words) // _AT_ONCE + 1):
            spelled = part @ words.T
            at = np.searchsorted(known, spelled)
            code = np.where(known[at] == spelled, first[at], -1)
            found.append(code.reshape(len(part), *self.words.shape[:2]).max(2))
        return np.concatenate(found)


def spell(heights: np.ndarray, codes: np.ndarray) -> Spelling:
    """Read (spot, round, channel) heights as on or off, and keep the spots that leave no doubt.

    Of the boolean `codes` only the shape of a word is used, which no order changes: how many images
    it lights, and whether a round can have two of them.
    """
    heights = np.fmax(heights, 0)
    _, rounds, channels = heights.shape
    failed = np.zeros(rounds, bool)
    if channels > 1 and codes.sum(2).max() == 1 and len(heights):
        # A letter is as sure as its lead, which crosstalk and haze do not add to.
        heights = np.maximum(heights - np.sort(heights)[:, :, -2:-1], 0)
        lead = np.quantile(heights.max(2), 0.75, axis=0)
        failed = codes.any(2).all(0) & (lead < _CLEAR * lead.max())
        heights[:, failed] = 0
    flat = heights.reshape(len(heights), rounds * channels)
    weights = np.unique(codes[:, ~failed].sum((1, 2)))
    weights = weights[weights > 1]
    if not len(weights) or channels ** int(failed.sum()) > _MOST_GUESSES:
        return Spelling(np.zeros((0, 1, flat.shape[1])), np.zeros(0, int))
    ranked = np.pad(-np.sort(-flat), ((0, 0), (0, 1)))
    height = np.maximum(ranked.cumsum(1)[:, weights - 1] / weights, 1e-9)
    gaps = (ranked[:, weights - 1] - ranked[:, weights]) / height
    weakest = np.take_along_axis(ranked, weights[gaps.argmax(1), None] - 1, 1)
    clear = (gaps.max(1) > _CLEAR) & (weakest[:, 0] > _BRIGHT)
    lit = flat >= weakest
    if rounds > 2:  # one colour throughout is how autofluorescence looks
        clear &= np.diff(lit.reshape(heights.shape)[:, ~failed], axis=1).any((1, 2))
    lit = np.ascontiguousarray(lit[clear])
    as_bytes = lit.view(f"S{lit.shape[1]}")[:, 0]  # far quicker to sort than rows
    _, first, counts = np.unique(as_bytes, return_index=True, return_counts=True)
    commonest = np.argsort(-counts, kind="stable")[:_MOST_WORDS]
    words, counts = lit[first[commonest]], counts[commonest]
    letters = np.array(list(product(range(channels), repeat=failed.sum())), int)
    guesses = np.zeros((len(letters), rounds, channels))
    guesses[:, failed] = np.eye(channels)[letters]
    return Spelling(words[:, None] + guesses.reshape(len(letters), -1), counts)
