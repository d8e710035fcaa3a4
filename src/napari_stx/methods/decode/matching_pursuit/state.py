"""What the compiled loops of the pursuit work on: the models of a spot, and the state."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

LANES = 8
"""How many images, pixels or words are worked on side by side."""
VALUE, DZ, DY, DX, CURVE, VARIANCE, SHARE, ROWS = range(8)
"""The rows of a reading: a spot's height in each image, its gradient and curvature, the height's
variance, and the share of the information that neighbours leave."""

ROOT_OF_NORMAL = 0.8222
"""The mean of ``sqrt(abs(x))`` for a standard normal x, by which noise is measured."""
MOST_NEIGHBOURS = 24
MOST_COUPLED = 5
ROWS_PER_PLANE = 8
RING_STEP = 0.3
"""From one ring of the profile to the next, in sigmas of the filtered spot's peak."""
GAUSSIAN_REACH = 3.3
"""How far the Gaussians are drawn at most, in sigmas of the trough."""
FINE = 4
"""The entries to a ring in the table that spots are drawn from."""
INNER, OUTER, TROUGH, PER_RING, SHAPE = range(5)
"""A molecule's shape: 1 / variance of its peak and its trough, the trough's height, and rings to a
pixel."""


class FilteredPSF(NamedTuple):
    """A band-passed spot of height 1: the difference of two Gaussians, times a third along z, plus
    a table of what the real spot has beyond that, such as rings and the light out of focus.

    A molecule's size is the logarithm of the factor by which it widens `inner`. What that adds,
    it adds to `outer` too, as a blur does.
    """

    sigma: float
    """The width of the spot before the filter, in pixels."""
    inner: float
    outer: float
    axial: float
    """The three variances, in square pixels and planes."""
    depth: int
    """How many planes it reaches, either way."""
    rings: np.ndarray
    """(defocus, radius): `ROWS_PER_PLANE` rows to a plane, with the focus in the middle row."""
    reach: int
    """How many of the rings are not 0."""
    smallest: float
    largest: float
    """The limits of a molecule's size."""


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
    size: float
    """The typical molecule's."""
    smaller: float
    larger: float
    """The spread of sizes, below and above it."""
    pieces: float
    """The share of fitted spots that are only a piece of a molecule."""
    unlike: float
    """The log of the usual squared sine between the heights of two molecules of one word."""


class PursuitState(NamedTuple):
    """The images less the molecules found so far, and those molecules.

    Except in the residual, images are padded to whole lanes with ones of infinite noise. The last
    row of the molecules is spare: it keeps how one was drawn while that one changes.
    """

    psf: FilteredPSF
    model: MoleculeModel
    residual: np.ndarray  # (images, z, y, x)
    flat: np.ndarray  # the same memory
    noise: np.ndarray  # (cell rows, cell columns, images)
    step: int  # the side of a cell
    faintest: float  # the least light that is drawn, against the noise
    profile: np.ndarray  # the rings, interpolated `FINE` times
    focus: np.ndarray  # (images,): the change of log height with a molecule's depth in its plane
    position: np.ndarray  # (molecules, 3): z, y, x
    height: np.ndarray  # (molecules, images)
    expected: np.ndarray  # (molecules, images): the heights that its word and amplitude predict
    seen: np.ndarray  # (molecules, images): the heights that were measured
    amplitude: np.ndarray  # (molecules,)
    size: np.ndarray  # (molecules,)
    shape: np.ndarray  # (molecules, SHAPE)
    word: np.ndarray  # (molecules,): -1 once withdrawn
    stale: np.ndarray  # (molecules,): whether to revisit it
    first: np.ndarray  # (cell rows, cell columns): each cell's first molecule
    following: np.ndarray  # (molecules,): the next in the same cell
    reading: np.ndarray  # (ROWS, images): of the molecule last measured
    near: np.ndarray  # (MOST_NEIGHBOURS,); scratch, from here on
    overlap: np.ndarray  # (MOST_NEIGHBOURS, ROWS)
    coupled: np.ndarray  # (MOST_COUPLED,)
    system: np.ndarray  # (MOST_COUPLED + 1, MOST_COUPLED + 2)
    lines: np.ndarray  # (3, pitch): a spot's width in whole lanes
    stamp: np.ndarray  # (2, pitch * pitch)


def empty_state(
    residual: np.ndarray, psf: FilteredPSF, model: MoleculeModel, faintest: float
) -> PursuitState:
    """The state before any molecule is found in (images, z, y, x) pixels."""
    residual = np.ascontiguousarray(residual, np.float32)
    images, planes, rows, columns = residual.shape
    padded, step = images + -images % LANES, int(5 * psf.inner**0.5)
    cells = -(-rows // step), -(-columns // step)
    capacity = int((planes + 2) / 3 * rows * columns / (2 * psf.inner)) + 16
    widest = psf.inner * np.exp(psf.largest)
    gaussians = GAUSSIAN_REACH * (widest + psf.outer - psf.inner) ** 0.5
    radius = int(max(gaussians, psf.reach * RING_STEP * widest**0.5)) + 1
    pitch = (2 * radius // LANES + 1) * LANES
    rings = np.arange(psf.rings.shape[1])
    between = np.maximum(1 - np.abs(np.arange(psf.reach * FINE + 1) / FINE - rings[:, None]), 0)
    return PursuitState(
        psf,
        model,
        residual,
        residual.reshape(-1),
        np.full((*cells, padded), np.inf, np.float32),
        step,
        faintest,
        profile=(psf.rings @ between).astype(np.float32),
        focus=np.zeros(padded, np.float32),
        position=np.empty((capacity, 3)),
        height=np.empty((capacity, padded), np.float32),
        expected=np.empty((capacity, padded), np.float32),
        seen=np.empty((capacity, padded), np.float32),
        amplitude=np.empty(capacity),
        size=np.empty(capacity),
        shape=np.empty((capacity, SHAPE)),
        word=np.empty(capacity, np.int64),
        stale=np.zeros(capacity, bool),
        reading=np.zeros((ROWS, padded), np.float32),
        first=np.empty(cells, np.int64),
        following=np.empty(capacity, np.int64),
        near=np.zeros(MOST_NEIGHBOURS, np.int64),
        overlap=np.zeros((MOST_NEIGHBOURS, ROWS)),
        coupled=np.zeros(MOST_COUPLED, np.int64),
        system=np.zeros((MOST_COUPLED + 1, MOST_COUPLED + 2)),
        lines=np.zeros((3, pitch), np.float32),
        stamp=np.zeros((2, pitch**2), np.float32),
    )
