"""The words that the pursuit chooses from, laid out for `scoring`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .state import LANES, ROWS

BLOCK = 4 * LANES
"""How many words are compared with a reading at once."""
(
    WORD,
    SCORE,
    AMPLITUDE,
    SIZE,
    SHIFT_Z,
    SHIFT_Y,
    SHIFT_X,
    OFFSET,
    RAW_SIZE,
    SIZE_ERROR,
    JITTER,
    FIELDS,
) = range(12)
"""The rows of a ranking."""
STRENGTH, FOCUS, STRAY, EXPECTED, HEIGHT, FACTS = range(ROWS, ROWS + 6)
"""What is known of a word in one of its images, after the rows of the reading. The height is the
posterior mean."""


class Dictionary(NamedTuple):
    """The pursuit's atoms: codewords, followed by the patterns of autofluorescence.

    What lanes look up is float32, even if it counts.
    """

    images: np.ndarray  # (words, greatest weight): the images that each shines in, and then others
    weight: np.ndarray  # (words,): how many it shines in
    table: np.ndarray  # (images, words padded to whole blocks): 1 where it shines
    padding: np.ndarray  # (padded words,): 0 for a word, and else minus infinity
    strength: np.ndarray  # (words, greatest weight): its height in those, against its amplitude
    variation: np.ndarray  # (words,): of its molecules' heights about that
    prior: np.ndarray  # (words,): log odds
    rivals: np.ndarray  # (words,)
    codewords: int
    stray: np.ndarray  # (images,): 0 for an image that is a gene's whole code, else 1
    evidence: np.ndarray  # (padded images,); scratch, from here on
    total: np.ndarray  # (padded words and a block more,)
    ranking: np.ndarray  # (FIELDS, LANES)
    facts: np.ndarray  # (greatest weight, FACTS, LANES)
