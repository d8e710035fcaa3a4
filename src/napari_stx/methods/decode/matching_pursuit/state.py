"""What the compiled loops of the pursuit work on: the models of a spot, and the state."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .compiled import LANES

VALUE, DZ, DY, DX, VARIANCE, SHARE, ROWS = range(7)
"""The rows of a reading: a spot's height in each image, its gradient, the height's variance, and
the share of the information that neighbours leave."""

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


def empty_state(residual: np.ndarray, psf: FilteredPSF, model: MoleculeModel) -> PursuitState:
    """The state before any molecule is found in (images, z, y, x) pixels."""
    residual = np.ascontiguousarray(residual, np.float32)
    images, planes, rows, columns = residual.shape
    step = int(5 * psf.inner**0.5)
    cells = -(-rows // step), -(-columns // step)
    capacity = int((planes + 2) / 3 * rows * columns / (2 * psf.inner)) + 16
    pitch = (2 * psf.radius // LANES + 1) * LANES
    return PursuitState(
        psf,
        model,
        residual,
        residual.reshape(-1),
        np.ones((*cells, images), np.float32),
        step,
        position=np.zeros((capacity, 3)),
        height=np.zeros((capacity, images), np.float32),
        amplitude=np.zeros(capacity),
        word=np.zeros(capacity, np.int64),
        stale=np.zeros(capacity, bool),
        reading=np.zeros((ROWS, images)),
        first=np.zeros(cells, np.int64),
        following=np.zeros(capacity, np.int64),
        near=np.zeros(MOST_NEIGHBOURS, np.int64),
        overlap=np.zeros((MOST_NEIGHBOURS, ROWS)),
        coupled=np.zeros(MOST_COUPLED, np.int64),
        system=np.zeros((MOST_COUPLED + 1, MOST_COUPLED + 2)),
        there=np.zeros((ROWS, images)),
        lines=np.zeros((4, pitch), np.float32),
        stamp=np.zeros(pitch**2, np.float32),
    )
