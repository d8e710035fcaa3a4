"""A molecule's spot: its shape, its height at a distance, and taking it out of the residual."""

from __future__ import annotations

from math import exp, log, sqrt

import numpy as np

from napari_stx.model.lanes import helper, inlined, load, load_some, minimum, ramp, splat, store
from napari_stx.numerics import lane_math

from .state import (
    FINE,
    GAUSSIAN_REACH,
    INNER,
    LANES,
    OUTER,
    PER_RING,
    RING_STEP,
    ROWS_PER_PLANE,
    SHAPE,
    TROUGH,
    PursuitState,
)

_LEAST_SHARE = 0.003  # of a spot's height: the profile is known no better


@helper
def resize(state: PursuitState, molecule: int, size: float) -> None:
    """Set a molecule's size, and the shape that follows."""
    psf, shape = state.psf, state.shape[molecule]
    state.size[molecule], inner = size, psf.inner * exp(size)
    shape[INNER], shape[OUTER] = 1 / inner, 1 / (inner + psf.outer - psf.inner)
    shape[TROUGH], shape[PER_RING] = inner / (psf.outer - psf.inner), 1 / (RING_STEP * sqrt(inner))


@helper
def curvature(state: PursuitState, molecule: int, blur: float) -> float:
    """A molecule's at its centre. Differences between pixels see it with a `blur` of about 0.5."""
    shape = state.shape[molecule]
    peak, trough = (
        shape[INNER] / (1 + blur * shape[INNER]),
        shape[OUTER] / (1 + blur * shape[OUTER]),
    )
    return peak + shape[TROUGH] * (peak - trough)


@helper
def _row(state: PursuitState, dz: float) -> int:
    """The row of the profile's table this many planes from the focus."""
    rows = len(state.profile)
    return min(max(int(dz * ROWS_PER_PLANE + 0.5 * rows), 0), rows - 1)


@helper
def spot_at(state: PursuitState, molecule: int, other: int) -> tuple[float, float, float]:
    """A molecule's spot at another's centre: its height, its peak's, and its trough's envelope."""
    psf, shape = state.psf, state.shape[molecule]
    here, there = state.position[molecule], state.position[other]
    dz, dy, dx = there[0] - here[0], there[1] - here[1], there[2] - here[2]
    focus, square = -0.5 * dz * dz / psf.axial, 0.5 * (dy * dy + dx * dx)
    envelope = exp(focus - square * shape[OUTER])
    peak = (1 + shape[TROUGH]) * exp(focus - square * shape[INNER])
    ring = min(int(sqrt(2 * square) * shape[PER_RING] * FINE + 0.5), psf.reach * FINE)
    return peak - shape[TROUGH] * envelope + state.profile[_row(state, dz), ring], peak, envelope


@inlined
def set_aside(state: PursuitState, molecule: int) -> None:
    """Move a molecule's light to the spare row, to be given back by `redraw`."""
    spare = len(state.word) - 1
    for axis in range(3):
        state.position[spare, axis] = state.position[molecule, axis]
    for field in range(SHAPE):
        state.shape[spare, field] = state.shape[molecule, field]
    state.size[spare], state.amplitude[spare] = state.size[molecule], state.amplitude[molecule]
    for image in range(state.height.shape[1]):
        state.height[spare, image], state.height[molecule, image] = state.height[molecule, image], 0


@helper
def redraw(state: PursuitState, molecule: int, change: float) -> None:
    """Return to the residual the light that a molecule had, and take out what it has now.

    They differ by a share `change`, and are drawn only as far out as that difference shows.
    """
    images, planes, height, width = state.residual.shape
    spare, stamp, flat = len(state.word) - 1, state.stamp, state.flat
    at, snr = state.position[molecule], 1e-9
    noise = state.noise[int(at[1] / state.step), int(at[2] / state.step)]
    for image in range(images):
        snr = max(
            snr, max(state.height[molecule, image], state.height[spare, image]) / noise[image]
        )
    least = max(state.faintest / (change * snr), _LEAST_SHARE)
    z, y, x = int(at[0] + 0.5), int(at[1] + 0.5), int(at[2] + 0.5)
    wider = molecule if state.size[molecule] > state.size[spare] else spare
    for plane in range(max(z - state.psf.depth, 0), min(z + state.psf.depth + 1, planes)):
        radius = _radius(state, wider, plane - at[0], least)
        if radius == 0:
            continue
        top, left = max(y - radius, 0), max(x - radius, 0)
        rows, columns = min(y + radius + 1, height) - top, min(x + radius + 1, width) - left
        for side in range(2 if state.amplitude[spare] else 1):
            _stamp(state, side, spare if side else molecule, plane, top, left, rows, columns)
        for image in range(images):
            taken, returned = state.height[molecule, image], state.height[spare, image]
            if taken == 0 and returned == 0:
                continue
            k = 0
            for j in range(left, left + columns, LANES):
                start = ((image * planes + plane) * height + top) * width + j
                for _ in range(rows):
                    pixels = load_some(flat, start, width - j, splat(0, LANES))
                    pixels -= taken * load(stamp, k, LANES)
                    pixels += returned * load(stamp, stamp.shape[1] + k, LANES)
                    store(flat, start, width - j, pixels)
                    start, k = start + width, k + LANES


@inlined
def _radius(state: PursuitState, molecule: int, dz: float, least: float) -> int:
    """How many pixels out a spot has `least` of its height, this many planes from the focus."""
    shape, rings, ring = state.shape[molecule], state.psf.rings[_row(state, dz)], state.psf.reach
    while ring and abs(rings[ring - 1]) < least:
        ring -= 1
    sigmas = 2 * log(max(shape[TROUGH], 0.5) / least) - dz * dz / state.psf.axial
    gaussians = sqrt(min(max(sigmas, 0.0), GAUSSIAN_REACH**2) / shape[OUTER])
    return int(max(gaussians, ring / shape[PER_RING]) + 0.5)


@inlined
def _stamp(
    state: PursuitState,
    side: int,
    molecule: int,
    plane: int,
    top: int,
    left: int,
    rows: int,
    columns: int,
) -> None:
    """Fill one `side` of `stamp` with a box of a spot of height 1, in strips one vector wide."""
    psf, shape, at, lines = state.psf, state.shape[molecule], state.position[molecule], state.lines
    dz, steps = plane - at[0], ramp(LANES)
    focus, row = -0.5 * dz * dz / psf.axial, _row(state, dz) * state.profile.shape[1]
    for i in range(0, rows, LANES):
        square = steps + (top + i - at[1])
        square *= square
        store(lines, i, LANES, square)
        store(lines[1], i, LANES, lane_math.exp(focus - square * (0.5 * shape[INNER])))
        store(lines[2], i, LANES, lane_math.exp(focus - square * (0.5 * shape[OUTER])))
    k, fine = side * state.stamp.shape[1], np.float32(shape[PER_RING] * FINE)
    for j in range(left, left + columns, LANES):
        square = steps + (j - at[2])
        square *= square
        peak = lane_math.exp(square * (-0.5 * shape[INNER])) * (1 + shape[TROUGH])
        trough = lane_math.exp(square * (-0.5 * shape[OUTER])) * shape[TROUGH]
        for i in range(rows):
            value = peak * lines[1, i] - trough * lines[2, i]
            if psf.reach:
                ring = lane_math.sqrt(square + lines[0, i]) * fine + 0.5
                value += lane_math.look_up(state.profile, row, minimum(ring, psf.reach * FINE))
            store(state.stamp, k, LANES, value)
            k += LANES
