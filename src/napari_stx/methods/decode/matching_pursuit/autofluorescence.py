"""Codewords of one colour in every round, which is also how autofluorescence looks.

No blank is like them. Instead they are held against the spots that keep another colour throughout.
"""

from __future__ import annotations

import numpy as np

_TOLERATED = 0.2  # such spots of another colour, for each call


def too_dim(word: np.ndarray, amplitude: np.ndarray, one_colour: np.ndarray) -> np.ndarray:
    """The calls of `one_colour` words that are no brighter than autofluorescence commonly is.

    Words past the end of `one_colour` are spots of the colours that no codeword keeps.
    """
    rejected = np.zeros(len(word), bool)
    background = np.sort(amplitude[word >= len(one_colour)])
    for one in np.flatnonzero(one_colour) if len(background) else ():
        rows = np.flatnonzero(word == one)
        rows = rows[np.argsort(-amplitude[rows], kind="stable")]
        brighter = len(background) - np.searchsorted(background, amplitude[rows])
        fine = np.flatnonzero(brighter <= _TOLERATED * np.arange(1, len(rows) + 1))
        rejected[rows[fine.max(initial=-1) + 1 :]] = True
    return rejected
