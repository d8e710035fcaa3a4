"""Measuring a spot in the residual, among its neighbours by least squares.

The filter is matched to the spot, so a filtered spot's height at a distance is also the overlap of
two spots that far apart. Least squares then needs the residual only at the spots' centres. For
spots of other sizes that holds roughly, and the fit still leaves nothing at their centres.
"""

from __future__ import annotations

from math import isnan, sqrt
from typing import Any

import numpy as np

from napari_stx.model.lanes import (
    first_less,
    helper,
    if_less,
    inlined,
    lane,
    load,
    maximum,
    splat,
    store,
)
from napari_stx.numerics.lane_math import greatest, load_strided

from .drawing import curvature, spot_at
from .state import (
    CURVE,
    DX,
    DY,
    DZ,
    INNER,
    LANES,
    OUTER,
    SHARE,
    TROUGH,
    VALUE,
    VARIANCE,
    PursuitState,
)

_COUPLED = 0.1  # the overlap above which a neighbour is refitted


@helper
def _taps(at: float, n: int) -> tuple[int, Any, Any]:
    """The first of up to three pixels, and their weights in a parabola's value and slope."""
    if n < 3:
        return 0, (1 - at, at, 0.0), (1.0 - n, n - 1.0, 0.0)
    middle = min(max(int(at + 0.5), 1), n - 2)
    t = at - middle
    return middle - 1, (0.5 * t * (t - 1), 1 - t * t, 0.5 * t * (t + 1)), (t - 0.5, -2 * t, t + 0.5)


@inlined
def _sample(state: PursuitState, molecule: int) -> float:
    """Interpolate every image at a molecule into `reading`, and return the greatest value."""
    images, planes, height, width = state.residual.shape
    at, out, pitch = state.position[molecule], state.reading, state.reading.shape[1]
    front, along, slope_along = _taps(at[0], planes)
    top, down, slope_down = _taps(at[1], height)
    left, across, slope_across = _taps(at[2], width)
    volume, brightest = planes * height * width, splat(0, LANES)
    for image in range(0, images, LANES):
        value = dz = dy = dx = curve = splat(0, LANES)
        for k in range(min(planes, 3)):
            for i in range(3):
                start = image * volume + ((front + k) * height + top + i) * width + left
                a = load_strided(state.flat, start, volume, images - image, LANES)
                b = load_strided(state.flat, start + 1, volume, images - image, LANES)
                c = load_strided(state.flat, start + 2, volume, images - image, LANES)
                here, weight = a * across[0] + b * across[1] + c * across[2], along[k] * down[i]
                value += here * weight
                dz += here * (slope_along[k] * down[i])
                dy += here * (along[k] * slope_down[i])
                dx += (a * slope_across[0] + b * slope_across[1] + c * slope_across[2]) * weight
                curve += (b - 0.5 * (a + c)) * weight + here * (along[k] * (1 if i == 1 else -0.5))
        store(out, VALUE * pitch + image, LANES, value)
        store(out, DZ * pitch + image, LANES, dz)
        store(out, DY * pitch + image, LANES, dy)
        store(out, DX * pitch + image, LANES, dx)
        store(out, CURVE * pitch + image, LANES, curve)
        brightest = maximum(value, brightest)
    return greatest(brightest)


@inlined
def _value_at(state: PursuitState, image: int, molecule: int) -> float:
    """One image's residual at a molecule, and 0 if it is missing."""
    _, planes, height, width = state.residual.shape
    at, flat, value = state.position[molecule], state.flat, 0.0
    front, along, _ = _taps(at[0], planes)
    top, down, _ = _taps(at[1], height)
    left, across, _ = _taps(at[2], width)
    for k in range(min(planes, 3)):
        for i in range(3):
            t = ((image * planes + front + k) * height + top + i) * width + left
            here = flat[t] * across[0] + flat[t + 1] * across[1] + flat[t + 2] * across[2]
            value += here * along[k] * down[i]
    return 0.0 if isnan(value) else value


@inlined
def elongation(state: PursuitState, molecule: int) -> float:
    """How far a drawn molecule's spot is from round: 0 if it is, and 1 for a ridge or an edge."""
    _, _, rows, columns = state.residual.shape
    at = state.position[molecule]
    y, x = min(max(int(at[1] + 0.5), 1), rows - 2), min(max(int(at[2] + 0.5), 1), columns - 2)
    upright = slanted = 0.0
    light = 1e-12
    for image in range(len(state.residual)):
        height, p = state.height[molecule, image], state.residual[image, int(at[0] + 0.5)]
        if height == 0:
            continue
        one = p[y - 1, x] + p[y + 1, x] - p[y, x - 1] - p[y, x + 1]
        other = p[y - 1, x - 1] + p[y + 1, x + 1] - p[y - 1, x + 1] - p[y + 1, x - 1]
        if not isnan(one + other):
            upright += 0.5 * height * one
            slanted += 0.25 * height * other
            light += height * height
    return sqrt(upright**2 + slanted**2) / light / curvature(state, molecule, 0.5)


@inlined
def _overlap(state: PursuitState, molecule: int, own: int, out: np.ndarray) -> None:
    """A molecule's spot at `own`, into (ROWS,) `out`.

    It has the spot's envelope for a variance, and if they are coupled, the reverse for a share.
    """
    shape, here, there = state.shape[molecule], state.position[molecule], state.position[own]
    dz, dy, dx = there[0] - here[0], there[1] - here[1], there[2] - here[2]
    out[VALUE], peak, out[VARIANCE] = spot_at(state, molecule, own)
    if out[VALUE] > _COUPLED:
        trough, square = shape[TROUGH] * out[VARIANCE], 0.5 * (dy * dy + dx * dx)
        slope = trough * shape[OUTER] - peak * shape[INNER]
        out[DZ], out[DY], out[DX] = (trough - peak) * dz / state.psf.axial, slope * dy, slope * dx
        out[CURVE] = square * (trough * shape[OUTER] ** 2 - peak * shape[INNER] ** 2) - slope
        out[SHARE] = spot_at(state, own, molecule)[0]


@inlined
def _find_neighbours(state: PursuitState, own: int) -> int:
    """List in `near` the other molecules that reach one, with their `overlap`, and count them."""
    z, y, x = state.position[own, 0], state.position[own, 1], state.position[own, 2]
    psf, step, (rows, columns) = state.psf, state.step, state.first.shape
    reach, count = sqrt(4 * max(1 / state.shape[own, OUTER], 1.5 * psf.outer)), 0
    for i in range(int(max(y - reach, 0) / step), min(int((y + reach) / step) + 1, rows)):
        for j in range(int(max(x - reach, 0) / step), min(int((x + reach) / step) + 1, columns)):
            other = state.first[i, j]
            while other >= 0 and count < len(state.near):
                position = state.position[other]
                dz, dy, dx = z - position[0], y - position[1], x - position[2]
                outer = min(state.shape[other, OUTER], state.shape[own, OUTER])
                inside = (dy * dy + dx * dx) * outer + dz * dz / psf.axial < 4
                if inside and other != own and state.word[other] >= 0:
                    state.near[count] = other
                    _overlap(state, other, own, state.overlap[count])
                    count += 1
                other = state.following[other]
    return count


@helper
def measure(state: PursuitState, own: int) -> int:
    """Fill `reading` for a molecule, letting neighbours give up or take what light they can.

    A new molecule has heights of 0. Missing images get infinite variance.
    Returns the number of neighbours.
    """
    model, out, pitch = state.model, state.reading, state.reading.shape[1]
    brightest = max(_sample(state, own), state.amplitude[own]) ** 2
    y, x, count = state.position[own, 1], state.position[own, 2], _find_neighbours(state, own)
    for k in range(count):
        brightest += (state.amplitude[state.near[k]] * state.overlap[k, VARIANCE]) ** 2
    noise, own_curve = (
        state.noise[int(y / state.step), int(x / state.step)],
        curvature(state, own, 0.5),
    )
    zero, infinite = splat(0, LANES), splat(np.inf, LANES)
    for image in range(0, pitch, LANES):
        variance, shared = load(noise, image, LANES), zero
        variance = variance * variance + model.leak**2 * brightest
        for k in range(count):
            height = load(state.height, state.near[k] * pitch + image, LANES)
            error = height * (model.mismatch * state.overlap[k, VARIANCE])
            variance += error * error
            if state.overlap[k, VALUE] > _COUPLED:
                shared += height
        variance = if_less(load(out, VALUE * pitch + image, LANES), infinite, variance, infinite)
        store(out, VARIANCE * pitch + image, LANES, variance)
        store(out, SHARE * pitch + image, LANES, splat(1, LANES))
        for row in range(VARIANCE):
            known = if_less(variance, infinite, load(out, row * pitch + image, LANES), zero)
            store(out, row * pitch + image, LANES, known)
        shared = if_less(variance, infinite, shared, zero)
        for k in range(first_less(zero, shared), LANES):
            if lane(shared, k):
                _refit_overlaps(state, own, image + k, count)
        height = if_less(variance, infinite, load(state.height, own * pitch + image, LANES), zero)
        value, curve = VALUE * pitch + image, CURVE * pitch + image
        store(out, value, LANES, load(out, value, LANES) + height)
        store(out, curve, LANES, load(out, curve, LANES) + height * own_curve)
    return count


@inlined
def _refit_overlaps(state: PursuitState, own: int, image: int, count: int) -> None:
    """Solve for one image's overlapping spots, each neighbour held loosely to what it expects."""
    model, system, out, n = state.model, state.system, state.reading, 0
    for k in range(count):
        lit = state.height[state.near[k], image] != 0
        if lit and state.overlap[k, VALUE] > _COUPLED and n < len(state.coupled):
            state.coupled[n] = k
            n += 1
    for i in range(n):
        k = state.coupled[i]
        other = state.near[k]
        expected = state.expected[other, image]
        stiffness = out[VARIANCE, image] / (model.variation * expected) ** 2
        lacking = expected - state.height[other, image]
        system[i, i] = 1 + stiffness
        system[n, i], system[i, n] = state.overlap[k, VALUE], state.overlap[k, SHARE]
        system[i, n + 1] = _value_at(state, image, other) + stiffness * lacking
        for j in range(i):
            system[i, j] = system[j, i] = spot_at(state, state.near[state.coupled[j]], other)[0]
    system[n, n], system[n, n + 1] = 1.001, out[VALUE, image]
    for i in range(n):
        for j in range(i + 1, n + 1):
            factor = system[j, i] / system[i, i]
            for k in range(i + 1, n + 2):
                system[j, k] -= factor * system[i, k]
    out[SHARE, image] = system[n, n] = min(max(system[n, n], 1e-3), 1.001)
    out[VARIANCE, image] /= system[n, n]
    for i in range(n, -1, -1):
        for j in range(i + 1, n + 1):
            system[i, n + 1] -= system[i, j] * system[j, n + 1]
        system[i, n + 1] /= system[i, i]
        if i < n:
            for axis in range(DZ, CURVE + 1):
                out[axis, image] -= system[i, n + 1] * state.overlap[state.coupled[i], axis]
    out[VALUE, image] = system[n, n + 1]
