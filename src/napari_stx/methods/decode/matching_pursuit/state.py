"""What the compiled loops of the pursuit work on: the models, the dictionary and the state."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

VALUE, DZ, DY, DX, VARIANCE, SHARE, ROWS = range(7)
"""The rows of a reading: a spot's height in each image, its gradient, the height's variance, and
the share of the information that neighbours leave."""

WORD, SCORE, AMPLITUDE, SHIFT_Z, SHIFT_Y, SHIFT_X, OFFSET, FIELDS = range(8)
"""The columns of a ranking."""

SHORTLIST = 5
MOST_NEIGHBOURS = 24
MOST_COUPLED = 5


class FilteredPSF(NamedTuple):
    """A band-passed spot of height 1: the difference of two Gaussians, times a third along z."""

    inner: float
    outer: float
    axial: float
    """The three variances, in square pixels and planes."""
    trough: float
    """The height of the outer Gaussian."""
    curvature: float
    radius: int
    depth: int


class MoleculeModel(NamedTuple):
    """How molecules vary. Heights are relative to the typical molecule's."""

    variation: float
    """Of a molecule's height from image to image, relative to its amplitude."""
    spread: float
    """Of the logarithm of the amplitude, between molecules."""
    dropout: float
    stray: float
    """How often an image holds light that no molecule accounts for."""
    jitter: float
    """How far, in pixels, a molecule's spot lies from its position in any one image."""
    leak: float
    """The crosstalk that unmixing leaves."""
    mismatch: float
    """The error of the spot's shape."""


class Dictionary(NamedTuple):
    """The pursuit's atoms: codewords, followed by the patterns of autofluorescence."""

    images: np.ndarray  # (words, greatest weight): the images that each shines in
    weight: np.ndarray  # (words,): how many those are
    table: np.ndarray  # (images, words padded to whole lanes): 1 where it shines
    prior: np.ndarray  # (words,): log odds
    rivals: np.ndarray  # (words,)
    codewords: int
    stray: np.ndarray  # (images,): 0 for an image that is a gene's whole code, else 1
    evidence: np.ndarray  # (images,); scratch, from here on
    total: np.ndarray  # (padded words,)
    ranking: np.ndarray  # (SHORTLIST + 1, FIELDS)


class PursuitState(NamedTuple):
    """The images less the molecules found so far, and those molecules."""

    psf: FilteredPSF
    model: MoleculeModel
    residual: np.ndarray  # (images, z, y, x)
    flat: np.ndarray  # the same memory
    noise: np.ndarray  # (cell rows, cell columns, images)
    step: int  # the side of a cell
    position: np.ndarray  # (molecules, 3): z, y, x
    height: np.ndarray  # (molecules, images)
    amplitude: np.ndarray  # (molecules,)
    word: np.ndarray  # (molecules,): -1 once withdrawn
    stale: np.ndarray  # (molecules,): whether to revisit it
    first: np.ndarray  # (cell rows, cell columns): each cell's first molecule
    following: np.ndarray  # (molecules,): the next in the same cell
    reading: np.ndarray  # (ROWS, images): of the molecule last measured
    near: np.ndarray  # (MOST_NEIGHBOURS,); scratch, from here on
    overlap: np.ndarray  # (MOST_NEIGHBOURS, ROWS)
    coupled: np.ndarray  # (MOST_COUPLED,)
    system: np.ndarray  # (MOST_COUPLED + 1, MOST_COUPLED + 2)
    there: np.ndarray  # (ROWS, images)
    lines: np.ndarray  # (4, pitch): a spot's width in whole lanes
    stamp: np.ndarray  # (pitch * pitch,)
