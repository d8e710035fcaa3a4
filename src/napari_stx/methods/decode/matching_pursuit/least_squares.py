"""Subtracting spots from the residual, and measuring one among its neighbours by least squares.

The filter is matched to the spot, so a filtered spot's height at a distance is also the overlap of
two spots that far apart. Least squares then needs the residual only at the spots' centres.
"""

from __future__ import annotations

from math import exp, isnan, sqrt

import numpy as np

from .compiled import LANES, add_lanes, helper, inlined
from .state import DX, DY, DZ, SHARE, VALUE, VARIANCE, FilteredPSF, PursuitState


@helper
def draw(state: PursuitState, molecule: int, sign: float) -> None:
    """Add a molecule's spots to the residual, times `sign`."""
    images, planes, height, width = state.residual.shape
    psf, lines, stamp, flat = state.psf, state.lines, state.stamp, state.flat
    z, y, x = state.position[molecule, 0], state.position[molecule, 1], state.position[molecule, 2]
    top, left = max(int(y + 0.5) - psf.radius, 0), max(int(x + 0.5) - psf.radius, 0)
    rows = min(int(y + 0.5) + psf.radius + 1, height) - top
    columns = min(int(x + 0.5) + psf.radius + 1, width) - left
    pitch = lines.shape[1]
    _gaussian(lines[0], columns, left - x, psf.inner, 1 + psf.trough)
    _gaussian(lines[1], columns, left - x, psf.outer, -psf.trough)
    _gaussian(lines[2], rows, top - y, psf.inner, 1.0)
    _gaussian(lines[3], rows, top - y, psf.outer, 1.0)
    for i in range(rows * pitch):
        stamp[i] = 0
    for i in range(rows):
        for j in range(0, columns, LANES):
            add_lanes(stamp, i * pitch + j, lines[2, i], lines, j)
            add_lanes(stamp, i * pitch + j, lines[3, i], lines, pitch + j)
    front = max(int(z + 0.5) - psf.depth, 0)
    for plane in range(front, min(int(z + 0.5) + psf.depth + 1, planes)):
        focus = sign * exp(-0.5 * (plane - z) ** 2 / psf.axial)
        for image in range(images):
            scale = np.float32(state.height[molecule, image] * focus)
            if scale == 0:
                continue
            start = ((image * planes + plane) * height + top) * width + left
            for i in range(rows):
                at = start + i * width
                # The stamp is zero past its columns, so lanes may overhang all but the array's end.
                if at + pitch <= len(flat):
                    for j in range(0, columns, LANES):
                        add_lanes(flat, at + j, scale, stamp, i * pitch + j)
                else:
                    for j in range(columns):
                        flat[at + j] += scale * stamp[i * pitch + j]


@helper
def _gaussian(out: np.ndarray, n: int, start: float, variance: float, height: float) -> None:
    """Fill the first `n` of (pitch,) `out` from `start` pixels off centre, and zero the rest."""
    value = height * exp(-0.5 * start * start / variance)
    ratio, decay = exp(-(start + 0.5) / variance), exp(-1 / variance)
    for i in range(len(out)):
        out[i] = value if i < n else 0.0
        value *= ratio
        ratio *= decay


@helper
def _taps(at: float, n: int) -> tuple[int, float, float, float, float, float, float]:
    """The first of up to three pixels, and their weights in a parabola's value and slope."""
    if n < 3:
        return 0, 1 - at, at, 0.0, 1.0 - n, n - 1.0, 0.0
    middle = min(max(int(at + 0.5), 1), n - 2)
    t = at - middle
    return middle - 1, 0.5 * t * (t - 1), 1 - t * t, 0.5 * t * (t + 1), t - 0.5, -2 * t, t + 0.5


@helper
def _sample(state: PursuitState, start: int, stop: int, molecule: int, out: np.ndarray) -> None:
    """Interpolate some images at a molecule, with their gradients, into (ROWS, images) `out`."""
    z, y, x = state.position[molecule, 0], state.position[molecule, 1], state.position[molecule, 2]
    _, planes, height, width = state.residual.shape
    p, tz = state.flat, _taps(z, planes)
    i, a0, a1, a2, b0, b1, b2 = _taps(y, height)
    j, c0, c1, c2, d0, d1, d2 = _taps(x, width)
    of_value, of_slope = (tz[1], tz[2], tz[3]), (tz[4], tz[5], tz[6])
    one, two, row = np.uint64(1), np.uint64(2), np.uint64(width)  # unsigned, so never wrapped
    for image in range(start, stop):
        value = dz = dy = dx = 0.0
        for k in range(min(planes, 3)):
            t = np.uint64(((image * planes + tz[0] + k) * height + i) * width + j)
            u, v = t + row, t + row + row
            left = a0 * p[t] + a1 * p[u] + a2 * p[v]
            middle = a0 * p[t + one] + a1 * p[u + one] + a2 * p[v + one]
            right = a0 * p[t + two] + a1 * p[u + two] + a2 * p[v + two]
            down = b0 * (c0 * p[t] + c1 * p[t + one] + c2 * p[t + two])
            down += b1 * (c0 * p[u] + c1 * p[u + one] + c2 * p[u + two])
            down += b2 * (c0 * p[v] + c1 * p[v + one] + c2 * p[v + two])
            here = c0 * left + c1 * middle + c2 * right
            value += of_value[k] * here
            dz += of_slope[k] * here
            dy += of_value[k] * down
            dx += of_value[k] * (d0 * left + d1 * middle + d2 * right)
        out[VALUE, image], out[DZ, image], out[DY, image], out[DX, image] = value, dz, dy, dx


@helper
def _overlap(psf: FilteredPSF, dz: float, dy: float, dx: float) -> tuple[float, float, float]:
    """A spot's height at an offset, its gradient per pixel of offset, and its envelope."""
    focus, square = -0.5 * dz * dz / psf.axial, -0.5 * (dy * dy + dx * dx)
    envelope = exp(focus + square / psf.outer)
    peak, trough = (1 + psf.trough) * exp(focus + square / psf.inner), psf.trough * envelope
    return peak - trough, trough / psf.outer - peak / psf.inner, envelope


@helper
def find_neighbours(state: PursuitState, own: int) -> int:
    """List in `near` the other molecules that reach one, with their `overlap`, and count them."""
    z, y, x = state.position[own, 0], state.position[own, 1], state.position[own, 2]
    psf, step, (rows, columns) = state.psf, state.step, state.first.shape
    reach, count = sqrt(4 * psf.outer), 0
    for i in range(int(max(y - reach, 0) / step), min(int((y + reach) / step) + 1, rows)):
        for j in range(int(max(x - reach, 0) / step), min(int((x + reach) / step) + 1, columns)):
            other = state.first[i, j]
            while other >= 0 and count < len(state.near):
                position = state.position[other]
                dz, dy, dx = z - position[0], y - position[1], x - position[2]
                inside = (dy * dy + dx * dx) / psf.outer + dz * dz / psf.axial < 4
                if inside and other != own and state.word[other] >= 0:
                    state.near[count] = other
                    height, gradient, envelope = _overlap(psf, dz, dy, dx)
                    entry = state.overlap[count]
                    entry[VALUE], entry[DZ] = height, -height * dz / psf.axial
                    entry[DY], entry[DX], entry[VARIANCE] = gradient * dy, gradient * dx, envelope
                    count += 1
                other = state.following[other]
    return count


@helper
def measure(state: PursuitState, own: int) -> int:
    """Fill `reading` for a molecule, letting neighbours give up or take what light they can.

    A new molecule has heights of 0. Missing images get infinite variance.
    Returns the number of neighbours.
    """
    images, model, out = state.residual.shape[0], state.model, state.reading
    y, x, count = state.position[own, 1], state.position[own, 2], find_neighbours(state, own)
    _sample(state, np.int64(0), images, own, out)
    brightest = state.amplitude[own] ** 2
    for image in range(images):
        if out[VALUE, image] > 0:
            brightest = max(brightest, out[VALUE, image] ** 2)
    for k in range(count):
        brightest += (state.amplitude[state.near[k]] * state.overlap[k, VARIANCE]) ** 2
    noise = state.noise[int(y / state.step), int(x / state.step)]
    for image in range(images):
        if isnan(out[VALUE, image]):
            out[VALUE, image] = out[DZ, image] = out[DY, image] = out[DX, image] = 0
            out[VARIANCE, image], out[SHARE, image] = np.inf, 1
            continue
        variance, coupled = noise[image] ** 2 + model.leak**2 * brightest, np.int64(0)
        for k in range(count):
            height = state.height[state.near[k], image]
            if height != 0:
                variance += (model.mismatch * height * state.overlap[k, VARIANCE]) ** 2
                if state.overlap[k, VALUE] > 0.1 and coupled < len(state.coupled):
                    state.coupled[coupled] = k
                    coupled += 1
        out[VARIANCE, image], out[SHARE, image] = variance, 1
        if coupled:
            _refit_overlaps(state, image, coupled)
        out[VALUE, image] += state.height[own, image]
    return count


@inlined
def _refit_overlaps(state: PursuitState, image: int, n: int) -> None:
    """Solve for one image's overlapping spots, each neighbour held loosely to its amplitude."""
    psf, model, system, out = state.psf, state.model, state.system, state.reading
    for i in range(n):
        k = state.coupled[i]
        other = state.near[k]
        at, amplitude = state.position[other], state.amplitude[other]
        _sample(state, image, image + 1, other, state.there)
        there = state.there[VALUE, image]
        stiffness = out[VARIANCE, image] / (model.variation * amplitude) ** 2
        system[i, i] = 1 + stiffness
        system[i, n] = system[n, i] = state.overlap[k, VALUE]
        system[i, n + 1] = 0 if isnan(there) else there
        system[i, n + 1] += stiffness * (amplitude - state.height[other, image])
        for j in range(i):
            to = state.position[state.near[state.coupled[j]]]
            overlap = _overlap(psf, at[0] - to[0], at[1] - to[1], at[2] - to[2])[0]
            system[i, j] = system[j, i] = overlap
    system[n, n], system[n, n + 1] = 1.001, out[VALUE, image]
    for i in range(n):
        for j in range(i + 1, n + 1):
            factor = system[j, i] / system[i, i]
            for k in range(i + 1, n + 2):
                system[j, k] -= factor * system[i, k]
    out[SHARE, image] = system[n, n]
    out[VARIANCE, image] /= system[n, n]
    for i in range(n, -1, -1):
        for j in range(i + 1, n + 1):
            system[i, n + 1] -= system[i, j] * system[j, n + 1]
        system[i, n + 1] /= system[i, i]
        if i < n:
            for axis in range(DZ, DX + 1):
                out[axis, image] -= system[i, n + 1] * state.overlap[state.coupled[i], axis]
    out[VALUE, image] = system[n, n + 1]
