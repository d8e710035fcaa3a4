"""How far each cell bulges from its ellipsoid, or falls short of it, from place to place."""

from __future__ import annotations

import numpy as np

from napari_stx.methods.assign.learn.ground import Ground
from napari_stx.methods.assign.learn.likelihood import Shares
from napari_stx.methods.assign.learn.pairs import Pairs, span
from napari_stx.model.jit import kernel

# The constants were chosen on simulated sections and sheets, and on one real section.
_BULGE = 0.24  # the deviation of a cell's surface from its ellipsoid, in its radii
_WIDTH = 0.45  # likewise
_STEP, _LONGEST_STEP = 0.6, 0.3
_LEAVE_OUT = 0.7  # of a molecule's leverage, which is taken as the same throughout its cell


class Bulges:
    """A smooth field about each cell, under a normal prior, that adds to its pairs' depths.

    Each cell's evidence is gathered on a lattice of its own, and read back by linear
    interpolation. A molecule reads what all the others say, and not itself.
    """

    def __init__(
        self, ground: Ground, pairs: Pairs, radius: np.ndarray, fitted: np.ndarray
    ) -> None:
        """`fitted` is how many of each ellipsoid's terms the data have set."""
        self.pairs, self.fitted = pairs, np.ascontiguousarray(fitted)
        self.field, self.corners = np.zeros(len(pairs), np.float32), 8 if ground.deep else 4
        self.part = np.empty((3, len(pairs)), np.float32)
        self.corner = np.zeros(len(pairs), np.uint32)
        self.sides = np.empty((len(radius), 3), np.uint32)
        near, out = (ground.zyx.T, pairs.bounds, pairs.point), (self.corner, self.part, self.sides)
        _lay_lattices(*near, (1 / (_WIDTH * radius)).astype(np.float32), *out)

    def update(self, shares: Shares, sharpness: float) -> None:
        """One damped Newton step."""
        longest = np.diff(self.pairs.bounds[:, ::2]).max()
        lattice = np.empty((self.sides.prod(1).max(), 2), np.float32)
        scratch = lattice, np.empty((self.corners + 5, longest), np.float32)
        evidence = shares.derivative, shares.score, np.float32(sharpness), self.fitted
        lattices = self.corner, self.part, self.sides
        _update(self.pairs.bounds, *lattices, *evidence, *scratch, self.field)


@kernel(fastmath=True)
def _lay_lattices(
    zyx: np.ndarray,
    bounds: np.ndarray,
    point: np.ndarray,
    scale: np.ndarray,  # (cells,): from the ground to the lattice
    corner: np.ndarray,  # out: (pairs,), the first corner of the cube that holds each
    part: np.ndarray,  # out: (3, pairs), its place in that cube
    sides: np.ndarray,  # out: (cells, 3)
) -> None:
    for c in range(len(bounds)):
        own = span(bounds[c, 0], bounds[c, 2])
        for axis in range(3):
            low, high = np.float32(1e30), np.float32(0)
            for p in own:
                part[axis, p] = zyx[axis, point[p]] * scale[c]
                low, high = min(low, part[axis, p]), max(high, part[axis, p])
            side = sides[c, axis] = int(high - min(low, high)) + 2
            for p in own:
                whole = np.int32(part[axis, p] - low)
                corner[p] = corner[p] * side + whole
                part[axis, p] -= low + np.float32(whole)


@kernel(fastmath=True, error_model="numpy")
def _update(
    bounds: np.ndarray,
    corner: np.ndarray,
    part: np.ndarray,
    sides: np.ndarray,
    derivative: np.ndarray,
    score: np.ndarray,
    sharpness: float,
    fitted: np.ndarray,
    lattice: np.ndarray,  # scratch: (places, 2), for the targets and the information
    scratch: np.ndarray,  # (5 + corners, pairs of one cell)
    field: np.ndarray,  # in and out
) -> None:
    target, information, value = scratch[0], scratch[1], scratch[2]
    weights, offsets = scratch[5:], np.empty(8, np.uint32)
    for c in range(len(bounds)):
        first, molecules = np.uint64(bounds[c, 0]), np.uint64(bounds[c, 1] - bounds[c, 0])
        own, total = span(0, bounds[c, 2] - bounds[c, 0]), np.float32(0)
        for i in own:
            information[i] = (score[first + i] * sharpness) ** 2
            target[i] = derivative[first + i] * sharpness + information[i] * field[first + i]
            total += information[i]
        # A molecule also gives back its own pull on the ellipsoid.
        leverage = np.float32(_LEAVE_OUT * fitted[c] * sharpness / (total + sharpness**2))
        for i in own:
            value[i] = -leverage * derivative[first + i] * np.float32(i < molecules)
        for k in range(len(weights)):
            offsets[k] = ((k >> 2) * sides[c, 1] + (k >> 1 & 1)) * sides[c, 2] + (k & 1)
            z, y, x = np.float32(~k >> 2 & 1), np.float32(~k >> 1 & 1), np.float32(~k & 1)
            for i in own:
                p = first + i
                weights[k, i] = abs((z - part[0, p]) * (y - part[1, p]) * (x - part[2, p]))
        places = sides[c, 0] * sides[c, 1] * sides[c, 2]
        _smooth(corner[first : bounds[c, 2]], offsets, molecules, lattice[:places], scratch)
        longest = np.float32(_LONGEST_STEP)
        for i in own:
            change = min(max(value[i] - field[first + i], -longest), longest)
            field[first + i] += np.float32(_STEP) * change


@kernel(fastmath=True, error_model="numpy")
def _smooth(
    corner: np.ndarray,
    offsets: np.ndarray,  # from the first corner of a cube to each
    molecules: int,
    lattice: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """Gather one cell's targets and information on its lattice, and add what its pairs read."""
    target, information, value, corners = scratch[0], scratch[1], scratch[2], len(scratch) - 5
    for i in range(len(lattice)):
        lattice[i, 0] = lattice[i, 1] = 0
    for i in range(len(corner)):
        for k in range(corners):
            lattice[corner[i] + offsets[k], 0] += scratch[5 + k, i] * target[i]
            lattice[corner[i] + offsets[k], 1] += scratch[5 + k, i] * information[i]
    for i in span(molecules, len(corner)):
        target[i] = information[i] = 0
    for k in range(corners):
        for i in range(len(corner)):
            at = corner[i] + offsets[k]
            scratch[3, i], scratch[4, i] = lattice[at, 0], lattice[at, 1]
        for i in range(len(corner)):
            weight = scratch[5 + k, i]
            rest = scratch[4, i] - weight * information[i] + np.float32(_BULGE**-2)
            value[i] += weight * (scratch[3, i] - weight * target[i]) / rest
