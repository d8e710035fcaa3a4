"""The cells' shapes: the points near them, and Fisher scoring of their terms."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from napari_stx.methods.assign.learn.ground import BLOCK, Ground
from napari_stx.methods.assign.learn.pairs import Pairs, span
from napari_stx.model.jit import kernel

# A shape's columns: its centre, and the terms of the logarithm of the matrix that makes it from a
# unit ball. A flat patch uses the first five.
CENTRE, SIZE, STRETCH, Z, DEPTH, TILT = [5, 0, 1], 2, slice(3, 5), 5, 6, slice(7, 9)
TERMS, FLAT_TERMS = 9, 5
_LONGEST_STEP = np.array([0.6, 0.6, 0.3, 0.3, 0.3, 0.6, 0.3, 0.3, 0.3])
_NEGLIGIBLE = 2e-3
_LANES = 32  # sums over a multiple of this many numbers have no slow remainder


class Step(NamedTuple):
    """A bounded Newton step for each shape, and what is known of the shape where it is."""

    change: np.ndarray  # (cells, 9)
    known: np.ndarray
    """(cells, 9): the share of the prior's variance that the data take away."""
    occam: np.ndarray
    """What each shape costs in log evidence, by Laplace's approximation."""


def unit_balls(shape: np.ndarray) -> np.ndarray:
    """(cells, 4, 3): each centre, and the symmetric matrix that makes its cell a unit ball."""
    (a, b), (c, d) = shape[:, STRETCH].T, shape[:, TILT].T
    balls, logarithm = np.empty((len(shape), 4, 3), np.float32), [shape[:, DEPTH], c, d, a, b, -a]
    balls[:, 0] = shape[:, CENTRE]
    _exponential(np.array(logarithm) / -8, np.exp(-shape[:, SIZE]), balls)
    return balls


@kernel(fastmath=True)
def _exponential(eighths: np.ndarray, scale: np.ndarray, balls: np.ndarray) -> None:
    """By scaling and squaring, from the upper triangles (6, cells) of an eighth of each."""
    for c in range(len(balls)):
        # 1 + m + m * m / 2 is half of 1 + (1 + m) * (1 + m).
        zz, zy, zx = eighths[0, c] + 1, eighths[1, c], eighths[2, c]
        yy, yx, xx = eighths[3, c] + 1, eighths[4, c], eighths[5, c] + 1
        for turn in range(4):
            k, one = (1.0, 0.0) if turn else (0.5, 0.5)
            zz, zy, zx, yy, yx, xx = (
                k * (zz * zz + zy * zy + zx * zx) + one,
                k * (zz * zy + zy * yy + zx * yx),
                k * (zz * zx + zy * yx + zx * xx),
                k * (zy * zy + yy * yy + yx * yx) + one,
                k * (zy * zx + yy * yx + yx * xx),
                k * (zx * zx + yx * yx + xx * xx) + one,
            )
        for i, value in enumerate((zz, zy, zx, zy, yy, yx, zx, yx, xx)):
            balls[c, 1 + i // 3, i % 3] = value * scale[c]


def find_pairs(ground: Ground, shape: np.ndarray, reach: float, farthest: float = np.inf) -> Pairs:
    """The points within `reach` of each cell in its own units, and `farthest` in the ground's."""
    balls, inverse = unit_balls(shape), unit_balls(-shape)[:, 2:]
    half = np.minimum(reach * np.sqrt(np.einsum("cij,cij->ci", inverse, inverse)), farthest)
    low, high = (np.floor((balls[:, 0, 1:] + side * half) / BLOCK) for side in (-1, 1))
    boxes = np.hstack([low, high + 1]).clip(0, ground.table.shape * 2).astype(np.int64, order="C")
    limits = np.float32(reach**2), np.float32(min(farthest, 1e9) ** 2)
    bounds = np.empty((len(balls), 3), np.int64)
    point = _find_pairs(ground.zyx.T, ground.starts, balls, boxes, *limits, bounds)
    return Pairs(bounds, point, len(ground))


@kernel(fastmath=True)
def in_ball(ball: np.ndarray, z: float, y: float, x: float) -> tuple[float, float, float]:
    """A place in the units of one of the `unit_balls`, from its centre."""
    z, y, x = z - ball[0, 0], y - ball[0, 1], x - ball[0, 2]
    return (
        ball[1, 0] * z + ball[1, 1] * y + ball[1, 2] * x,
        ball[2, 0] * z + ball[2, 1] * y + ball[2, 2] * x,
        ball[3, 0] * z + ball[3, 1] * y + ball[3, 2] * x,
    )


@kernel(fastmath=True)
def _find_pairs(
    zyx: np.ndarray,  # (3, points)
    starts: np.ndarray,  # as the ground's
    balls: np.ndarray,
    boxes: np.ndarray,  # (cells, 4): top, left, bottom and right, in blocks
    reach: float,  # squared, as is the next
    farthest: float,
    bounds: np.ndarray,  # out
) -> np.ndarray:
    room, n = 1, 0
    for c in range(len(balls)):
        for kind in range(2):
            for row in range(boxes[c, 0], boxes[c, 2]):
                room += starts[kind, row, boxes[c, 3]] - starts[kind, row, boxes[c, 1]]
    point, near = np.empty(room, np.uint32), np.empty(zyx.shape[1], np.uint32)
    for c in range(len(balls)):
        bounds[c, 0], ball = n, balls[c]
        for kind in range(2):
            for row in range(boxes[c, 0], boxes[c, 2]):
                run = span(starts[kind, row, boxes[c, 1]], starts[kind, row, boxes[c, 3]])
                for i in run:
                    z, y, x = in_ball(ball, zyx[0, i], zyx[1, i], zyx[2, i])
                    aside = (zyx[1, i] - ball[0, 1]) ** 2 + (zyx[2, i] - ball[0, 2]) ** 2
                    near[i] = (z * z + y * y + x * x < reach) & (aside < farthest)
                for i in run:
                    point[np.uint64(n)] = i
                    n += near[i]
            bounds[c, kind + 1] = n
    return point[:n]


def newton_step(
    ground: Ground,
    pairs: Pairs,
    balls: np.ndarray,
    slopes: tuple[np.ndarray, np.ndarray],  # the derivative and the score by each log weight
    sharpness: float,
    away: np.ndarray,
    sd: np.ndarray,
) -> Step:
    """The step for shapes that lie `away` from their priors' means, of deviations `sd`."""
    gradient, matrix = np.zeros((len(balls), TERMS)), np.zeros((len(balls), TERMS, TERMS))
    near, terms = (ground.zyx.T, pairs.bounds, pairs.point), TERMS if ground.deep else FLAT_TERMS
    longest = np.diff(pairs.bounds[:, ::2]).max(initial=0) + _LANES
    scratch = np.empty((TERMS + 2, longest), np.float32)
    _shape_derivatives(*near, balls, *slopes, terms, scratch, gradient, matrix)
    # In units of the prior's deviations, where the prior's precision is the identity.
    away, scale = away / sd, sd * sharpness
    log_determinant = _invert(matrix, np.ascontiguousarray(scale), terms)
    change = np.einsum("cij,cj->ci", matrix, gradient * scale - away) * sd
    change /= np.abs(change / _LONGEST_STEP).max(1, keepdims=True, initial=1)
    return Step(change, 1 - np.einsum("cii->ci", matrix), ((away**2).sum(1) + log_determinant) / 2)


@kernel(fastmath=True, error_model="numpy")
def _shape_derivatives(
    zyx: np.ndarray,
    bounds: np.ndarray,
    point: np.ndarray,
    balls: np.ndarray,
    derivative: np.ndarray,
    score: np.ndarray,
    terms: int,
    scratch: np.ndarray,  # (11, pairs of one cell): the Jacobian, and two weights for it
    gradient: np.ndarray,  # out: (cells, 9), at a sharpness of 1
    information: np.ndarray,  # out: (cells, 9, 9), likewise
) -> None:
    zs, ys, xs, pull, weight = scratch[5], scratch[0], scratch[1], scratch[9], scratch[10]
    for c in range(len(balls)):
        n = np.uint64(0)
        for p in span(bounds[c, 0], bounds[c, 2]):
            zs[n], ys[n], xs[n] = zyx[0, point[p]], zyx[1, point[p]], zyx[2, point[p]]
            pull[n], weight[n] = derivative[p], score[p]
            n += np.uint64(abs(derivative[p]) + abs(score[p]) >= np.float32(_NEGLIGIBLE))
        padded = -(-np.int64(n) // _LANES) * _LANES
        for i in span(n, padded):
            zs[i] = ys[i] = xs[i] = pull[i] = weight[i] = 0
        _jacobian(balls[c], scratch, padded)
        for j in range(terms):
            total = np.float32(0)
            for i in range(padded):
                total += pull[i] * scratch[j, i]
            gradient[c, j] = total
            for k in range(j + 1):
                total = np.float32(0)
                for i in range(padded):
                    total += weight[i] * scratch[j, i] * scratch[k, i]
                information[c, j, k] = information[c, k, j] = total


@kernel(fastmath=True, error_model="numpy")
def _jacobian(ball: np.ndarray, scratch: np.ndarray, n: int) -> None:
    """In place, from the first `n` places, derivatives and scores. Short loops run on vectors."""
    zs, ys, xs, pull, weight = scratch[5], scratch[0], scratch[1], scratch[9], scratch[10]
    for i in range(n):
        zs[i], ys[i], xs[i] = in_ball(ball, zs[i], ys[i], xs[i])
    for i in range(n):
        squared = zs[i] * zs[i] + ys[i] * ys[i] + xs[i] * xs[i] + np.float32(1e-6)
        pull[i], weight[i] = pull[i] / np.sqrt(squared), weight[i] * weight[i] / squared
        scratch[2, i] = squared
    for i in range(n):
        z, y, x = zs[i], ys[i], xs[i]
        scratch[3, i], scratch[4, i] = y * y - x * x, (y + y) * x
        scratch[6, i], scratch[7, i], scratch[8, i] = z * z, (z + z) * y, (z + z) * x
    for i in range(n):
        z, y, x = zs[i], ys[i], xs[i]
        zs[i] = ball[1, 0] * z + ball[1, 1] * y + ball[1, 2] * x
        ys[i] = ball[2, 0] * z + ball[2, 1] * y + ball[2, 2] * x
        xs[i] = ball[3, 0] * z + ball[3, 1] * y + ball[3, 2] * x


@kernel(fastmath=True, error_model="numpy")
def _invert(matrices: np.ndarray, scale: np.ndarray, terms: int) -> np.ndarray:
    """Scale each, add the identity and invert it in place (Gauss-Jordan). Its log determinant."""
    out = np.empty(len(matrices))
    for c in range(len(matrices)):
        matrix, determinant = matrices[c], 1.0
        for j in range(TERMS):
            for k in range(TERMS):
                matrix[j, k] = matrix[j, k] * scale[c, j] * scale[c, k] + (j == k)
        for i in range(terms):
            pivot, matrix[i, i] = max(matrix[i, i], 1.0), 1
            determinant *= pivot
            for k in range(TERMS):
                matrix[i, k] /= pivot
            for j in range(terms):
                if j != i:
                    factor, matrix[j, i] = matrix[j, i], 0
                    for k in range(TERMS):
                        matrix[j, k] -= factor * matrix[i, k]
        out[c] = np.log(determinant)
    return out
