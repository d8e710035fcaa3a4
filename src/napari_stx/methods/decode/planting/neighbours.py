"""What lies around each call: the company in which calls are doubled, blended or lost."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from napari_stx.model.tasks import Arrays
from napari_stx.numerics.pairs import close_pairs

REACH = 10.0
"""In spot widths: the neighbourhood whose density is measured."""


@dataclass(frozen=True, eq=False)
class Optics:
    """What planting must know of an experiment."""

    codes: np.ndarray
    """Boolean (word, image)."""
    genes: np.ndarray
    """Which words are barcodes of genes."""
    sigma: float
    """The spot's width, in pixels."""
    sigma_z: float
    """The same in planes, and 0 for flat images."""
    mixing: np.ndarray
    """(raw image, dye's image): the camera's counts for a typical molecule's light."""

    def in_widths(self, calls: Arrays) -> np.ndarray:
        """(calls, 3) positions in spot widths."""
        return positions(calls) / (self.sigma_z or 1.0, self.sigma, self.sigma)

    def shared(self, words: np.ndarray, others: np.ndarray) -> np.ndarray:
        """The share of each word's images that the other shines in. Past the codebook is all."""
        codes = np.concatenate([self.codes, np.ones_like(self.codes[:1])])
        own, other = (codes.take(one, 0, mode="clip") for one in (words, others))
        return (own & other).sum(1) / np.maximum(own.sum(1), 1)


def positions(calls: Arrays) -> np.ndarray:
    """(calls, 3): z, y and x."""
    return np.stack([calls[axis] for axis in "zyx"], axis=1).astype(float)


def pairs_within(places: np.ndarray, reach: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each ordered pair of rows that lie within `reach`, and their distance."""
    a, b, distance = close_pairs(places, reach)
    return np.concatenate([a, b]), np.concatenate([b, a]), np.tile(distance, 2)


def surroundings(calls: Arrays, optics: Optics) -> Arrays:
    """For each call of one window:

    - ``crowding`` and ``kin``: the calls within `REACH`, and those of its own word.
    - ``brighter_twin`` and ``dimmer_twin``: how close such calls of its word are, from 0 to 1 each.
    - ``overlap``: the light of other words in its images and at its place, against its own.
    """
    word, amplitude = calls["word"], calls["amplitude"]
    own, other, distance = pairs_within(optics.in_widths(calls), REACH)
    same, ratio = word[own] == word[other], amplitude[other] / amplitude[own]
    close = np.exp(-0.5 * (distance / 3) ** 2)
    shared, near = np.zeros(len(own)), ~same & (distance < 6)
    shared[near] = optics.shared(word[own[near]], word[other[near]])
    terms = {
        "crowding": None,
        "kin": same,
        "brighter_twin": close * same * (ratio > 1),
        "dimmer_twin": close * same * (ratio <= 1),
        "overlap": close**2 * shared * ratio,
    }
    return {k: np.bincount(own, v, len(word)).astype(np.float16) for k, v in terms.items()}
