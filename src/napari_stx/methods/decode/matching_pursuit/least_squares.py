"""Filtered spots: their shape, taking them out of the images, and measuring one among others.

The filter is matched to the spot, so a filtered spot's height at a distance is also the overlap of
two spots that far apart. Least squares then needs the residual only at the spots' centres.
"""

from __future__ import annotations

from math import exp, isnan, sqrt
from typing import NamedTuple

import numpy as np

from napari_stx.methods.decode.matching_pursuit.compiled import LANES, add_lanes, helper, inlined

VALUE, DZ, DY, DX, VARIANCE, SHARE, ROWS = range(7)
"""The rows of a reading: a spot's height in each image, the slopes there, the height's variance,
and the share of the information that neighbours leave."""

MOST_NEIGHBOURS = 24
MOST_COUPLED = 5


class Shape(NamedTuple):
    """A filtered spot of height 1: the difference of two Gaussians, times a third along z."""

    inner: float
    outer: float
    """Variances, in square pixels."""
    trough: float
    """The height of the outer Gaussian."""
    deep: float
    """The variance along z."""
    curvature: float
    radius: int
    depth: int


class Model(NamedTuple):
    """How molecules vary. Heights are relative to the typical molecule's."""

    variation: float
    """Of a molecule's height from image to image, relative to its level."""
    spread: float
    """Of the logarithm of the level, between molecules."""
    dropout: float
    stray: float
    """How often an image holds light that no molecule accounts for."""
    jitter: float
    """How far, in pixels, a molecule's spot lies from its place in any one image."""
    leak: float
    """The crosstalk that unmixing leaves."""
    mismatch: float
    """The error of the spot's shape."""


class Field(NamedTuple):
    """The images less the molecules found so far, and those molecules."""

    residual: np.ndarray  # image, z, y, x
    flat: np.ndarray  # the same memory
    noise: np.ndarray  # cell row, cell column, image
    step: int  # the side of a cell
    place: np.ndarray  # molecule, zyx
    height: np.ndarray  # molecule, image
    level: np.ndarray
    word: np.ndarray  # -1 once a molecule is withdrawn
    first: np.ndarray  # each cell's first molecule, and
    following: np.ndarray  # the next in the same cell
    near: np.ndarray  # scratch, from here on
    overlap: np.ndarray
    coupled: np.ndarray
    system: np.ndarray
    there: np.ndarray
    lines: np.ndarray
    stamp: np.ndarray


@helper
def draw(field: Field, shape: Shape, molecule: int, sign: float) -> None:
    """Add a molecule's spots to the residual, times `sign`."""
    images, planes, height, width = field.residual.shape
    lines, stamp = field.lines, field.stamp
    z, y, x = field.place[molecule, 0], field.place[molecule, 1], field.place[molecule, 2]
    top, left = max(int(y + 0.5) - shape.radius, 0), max(int(x + 0.5) - shape.radius, 0)
    rows = min(int(y + 0.5) + shape.radius + 1, height) - top
    columns = min(int(x + 0.5) + shape.radius + 1, width) - left
    pitch = lines.shape[1]
    _gaussian(lines[0], columns, left - x, shape.inner, 1 + shape.trough)
    _gaussian(lines[1], columns, left - x, shape.outer, -shape.trough)
    _gaussian(lines[2], rows, top - y, shape.inner, 1.0)
    _gaussian(lines[3], rows, top - y, shape.outer, 1.0)
    for i in range(rows * pitch):
        stamp[i] = 0
    for i in range(rows):
        for j in range(0, columns, LANES):
            add_lanes(stamp, i * pitch + j, lines[2, i], lines, j)
            add_lanes(stamp, i * pitch + j, lines[3, i], lines, pitch + j)
    front = max(int(z + 0.5) - shape.depth, 0)
    for plane in range(front, min(int(z + 0.5) + shape.depth + 1, planes)):
        focus = sign * exp(-0.5 * (plane - z) ** 2 / shape.deep)
        for image in range(images):
            scale = np.float32(field.height[molecule, image] * focus)
            if scale != 0:
                start = ((image * planes + plane) * height + top) * width + left
                _add_rows(field.flat, start, width, scale, stamp, pitch, rows, columns)


@inlined
def _add_rows(
    flat: np.ndarray,
    start: int,
    width: int,
    scale: float,
    stamp: np.ndarray,
    pitch: int,
    rows: int,
    columns: int,
) -> None:
    """The stamp is zero past its columns, so lanes may overhang anything but the array's end."""
    for i in range(rows):
        at = start + i * width
        if at + pitch <= len(flat):
            for j in range(0, columns, LANES):
                add_lanes(flat, at + j, scale, stamp, i * pitch + j)
        else:
            for j in range(columns):
                flat[at + j] += scale * stamp[i * pitch + j]


@helper
def _gaussian(out: np.ndarray, n: int, start: float, variance: float, height: float) -> None:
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
def _sample(
    field: Field, start: int, stop: int, z: float, y: float, x: float, out: np.ndarray
) -> None:
    """Interpolate some images, and their slopes, into the columns of a reading."""
    _, planes, height, width = field.residual.shape
    p, tz = field.flat, _taps(z, planes)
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
def _overlap(shape: Shape, dz: float, dy: float, dx: float) -> tuple[float, float, float]:
    """A spot's height at an offset, its slope per pixel of offset, and its envelope."""
    focus, square = -0.5 * dz * dz / shape.deep, -0.5 * (dy * dy + dx * dx)
    envelope = exp(focus + square / shape.outer)
    peak, trough = (1 + shape.trough) * exp(focus + square / shape.inner), shape.trough * envelope
    return peak - trough, trough / shape.outer - peak / shape.inner, envelope


@helper
def find_neighbours(field: Field, shape: Shape, own: int, z: float, y: float, x: float) -> int:
    """List in `near` the other molecules that reach a place, and count them."""
    reach, count = sqrt(4 * shape.outer), 0
    rows, columns = field.first.shape
    for i in range(
        int(max(y - reach, 0) / field.step), min(int((y + reach) / field.step) + 1, rows)
    ):
        left = int(max(x - reach, 0) / field.step)
        for j in range(left, min(int((x + reach) / field.step) + 1, columns)):
            other = field.first[i, j]
            while other >= 0 and count < MOST_NEIGHBOURS:
                place = field.place[other]
                dz, dy, dx = z - place[0], y - place[1], x - place[2]
                inside = (dy * dy + dx * dx) / shape.outer + dz * dz / shape.deep < 4
                if inside and other != own and field.word[other] >= 0:
                    field.near[count] = other
                    height, slope, envelope = _overlap(shape, dz, dy, dx)
                    entry = field.overlap[count]
                    entry[VALUE], entry[DZ] = height, -height * dz / shape.deep
                    entry[DY], entry[DX], entry[VARIANCE] = slope * dy, slope * dx, envelope
                    count += 1
                other = field.following[other]
    return count


@helper
def measure(
    field: Field,
    shape: Shape,
    model: Model,
    own: int,
    z: float,
    y: float,
    x: float,
    out: np.ndarray,
) -> int:
    """Read a spot's height in each image, letting neighbours give up or take what they can.

    `own` is the molecule that already stands there, with heights of 0 if it is new.
    Missing images get infinite variance.
    Returns the number of neighbours.
    """
    images = field.residual.shape[0]
    count = find_neighbours(field, shape, own, z, y, x)
    _sample(field, np.int64(0), images, z, y, x, out)
    brightest = field.level[own] ** 2
    for image in range(images):
        if out[VALUE, image] > 0:
            brightest = max(brightest, out[VALUE, image] ** 2)
    for k in range(count):
        brightest += (field.level[field.near[k]] * field.overlap[k, VARIANCE]) ** 2
    noise = field.noise[int(y / field.step), int(x / field.step)]
    for image in range(images):
        if isnan(out[VALUE, image]):
            out[VALUE, image] = out[DZ, image] = out[DY, image] = out[DX, image] = 0
            out[VARIANCE, image], out[SHARE, image] = np.inf, 1
            continue
        variance, coupled = noise[image] ** 2 + model.leak**2 * brightest, np.int64(0)
        for k in range(count):
            height = field.height[field.near[k], image]
            if height != 0:
                variance += (model.mismatch * height * field.overlap[k, VARIANCE]) ** 2
                if field.overlap[k, VALUE] > 0.1 and coupled < MOST_COUPLED:
                    field.coupled[coupled] = k
                    coupled += 1
        out[VARIANCE, image], out[SHARE, image] = variance, 1
        if coupled:
            _share_light(field, shape, model, image, coupled, out)
        out[VALUE, image] += field.height[own, image]
    return count


@inlined
def _share_light(
    field: Field, shape: Shape, model: Model, image: int, n: int, out: np.ndarray
) -> None:
    """Refit one image's overlapping spots together, each neighbour held loosely to its level."""
    system = field.system
    for i in range(n):
        k = field.coupled[i]
        other = field.near[k]
        place, level = field.place[other], field.level[other]
        _sample(field, image, image + 1, place[0], place[1], place[2], field.there)
        there = field.there[VALUE, image]
        stiffness = out[VARIANCE, image] / (model.variation * level) ** 2
        system[i, i] = 1 + stiffness
        system[i, n] = system[n, i] = field.overlap[k, VALUE]
        system[i, n + 1] = 0 if isnan(there) else there
        system[i, n + 1] += stiffness * (level - field.height[other, image])
        for j in range(i):
            to = field.place[field.near[field.coupled[j]]]
            overlap = _overlap(shape, place[0] - to[0], place[1] - to[1], place[2] - to[2])[0]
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
                out[axis, image] -= system[i, n + 1] * field.overlap[field.coupled[i], axis]
    out[VALUE, image] = system[n, n + 1]
