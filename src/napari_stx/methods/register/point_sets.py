"""Finding the shift between two sets of points that share only some of their members."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

STILL_PX = 0.75
"""Spots of two rounds that are this close in raw pixels may be fixed to the camera."""

_PAIRS = 60_000
_WIDTHS = (3, 5, 9)
_BEYOND_CHANCE = 7


def neighbours(a: np.ndarray, b: np.ndarray, radius: float) -> tuple[np.ndarray, np.ndarray]:
    """The indices of all pairs of (y, x) points that differ by at most `radius` on both axes."""
    if not len(a) or not len(b):
        return np.zeros(0, int), np.zeros(0, int)
    # One sorted axis holds strips of height `radius`, end to end.
    span = np.abs(a[:, 1]).max() + np.abs(b[:, 1]).max() + radius + 1
    keys_a, keys_b = (np.floor(p[:, 0] / radius) * 2 * span + p[:, 1] for p in (a, b))
    order_a, order_b = np.argsort(keys_a), np.argsort(keys_b)
    wanted, keys_b = (keys_a[order_a] + [[-2 * span], [0], [2 * span]]).ravel(), keys_b[order_b]
    start = np.searchsorted(keys_b, wanted - radius)
    counts = np.searchsorted(keys_b, wanted + radius, "right") - start
    i = np.repeat(np.tile(order_a, 3), counts)
    j = order_b[np.repeat(start - np.cumsum(counts) + counts, counts) + np.arange(len(i))]
    near = np.abs(a[:, 0].take(i) - b[:, 0].take(j)) <= radius
    return i[near], j[near]


def distinct(
    points: np.ndarray, strength: np.ndarray, radius: float
) -> tuple[np.ndarray, np.ndarray]:
    """The index of one point for each object, the brightest first, and how many points it has.

    An object that shows in many images would otherwise turn one chance match into many.
    """
    i, j = neighbours(points, points, radius)
    total = np.bincount(i, strength[j], len(points))
    beaten = (strength[j] > strength[i]) | ((strength[j] == strength[i]) & (j < i))
    kept = np.flatnonzero(np.bincount(i[beaten], minlength=len(points)) == 0)
    kept = kept[np.argsort(-total[kept], kind="stable")]
    return kept, np.bincount(i, minlength=len(points))[kept]


def move(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    """(y, x) points under a 3 x 3 affine matrix."""
    return points @ matrix[:2, :2].T + matrix[:2, 2]


def rigid(shift: np.ndarray, angle: float = 0, centre: np.ndarray | float = 0) -> np.ndarray:
    """The matrix that turns about `centre` and then shifts."""
    matrix = np.eye(3)
    matrix[:2, :2] = [[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]
    matrix[:2, 2] = shift + (np.eye(2) - matrix[:2, :2]) @ np.broadcast_to(centre, 2)
    return matrix


def surprise(count: np.ndarray | float, expected: np.ndarray | float) -> np.ndarray:
    """The log likelihood ratio of an excess over a Poisson count; 0 if there is none."""
    count = np.maximum(count, expected)
    return count * np.log(count / expected) - count + expected


@dataclass(frozen=True, eq=False)
class Match:
    """A move that brings more points together than chance would."""

    matrix: np.ndarray
    spread: float
    """How far matched points may still lie apart."""
    score: float
    """Minus the logarithm of the chance of so good a match among unrelated points."""


def vote(
    moving: np.ndarray,
    fixed: np.ndarray,
    radius: float,
    unit: float,
    angles: Sequence[float] = (0.0,),
    sharp: bool = False,
) -> Match | None:
    """The commonest step from `moving` to `fixed` points (best first), if it is beyond chance.

    Chance is judged from the steps around it, since unrelated spots also crowd in the same cells.
    A blurred peak, as deformation leaves it, counts only if there is no sharp one, or not at all
    with `sharp`.
    """
    moving, fixed = _within(moving, fixed, radius), _within(fixed, moving, radius)
    if min(len(moving), len(fixed)) < 3:
        return None
    area = np.prod(np.ptp(np.r_[moving, fixed], axis=0) + 2 * radius)
    share = min(1, np.sqrt(_PAIRS * area / (len(moving) * len(fixed) * 4 * radius**2)))
    moving, fixed = moving[: int(len(moving) * share) + 1], fixed[: int(len(fixed) * share) + 1]
    i, j = neighbours(moving, fixed, radius)
    if len(i) < 3:
        return None
    centre, step = moving.mean(0), max(unit, radius / 160)
    floor = len(moving) * len(fixed) / area * step**2
    fixed, peaks = fixed[j], []
    for angle in angles:
        steps = (fixed - move(rigid(np.zeros(2), angle, centre), moving)[i]) / step
        tries = np.log(len(angles)) if angle else 0
        for width, score, place in _peaks(
            steps, int(radius / step), floor, _WIDTHS[: 1 if sharp else None]
        ):
            peaks.append((width, tries - score, angle, place))
    peaks = [peak for peak in peaks if -peak[1] > _BEYOND_CHANCE]
    if not peaks:
        return None
    width, doubt, angle, place = min(peaks, key=lambda peak: peak[:2])
    steps = fixed - move(rigid(np.zeros(2), angle, centre), moving)[i]
    shift, reach = place * step, width * step / 2
    for shrink in (1.5, 1, 1, 0.7):
        weight = np.exp(-np.square(steps - shift).sum(1) / (reach * shrink) ** 2)
        shift = weight @ steps / weight.sum()
    return Match(rigid(shift, angle, centre), 0.8 * reach, -doubt)


def _within(points: np.ndarray, others: np.ndarray, radius: float) -> np.ndarray:
    if not len(others):
        return points[:0]
    return points[((points > others.min(0) - radius) & (points < others.max(0) + radius)).all(1)]


def _peaks(
    steps: np.ndarray, half: int, floor: float, widths: Sequence[int]
) -> list[tuple[int, float, np.ndarray]]:
    """Each width, with the score and place of the best peak."""
    side = 2 * half + 1
    y, x = np.rint(steps.T).astype(int) + half
    inside = (np.minimum(y, x) >= 0) & (np.maximum(y, x) < side)
    votes = np.bincount((y * side + x)[inside], minlength=side**2).astype("f4").reshape(side, side)
    peaks = []
    for width in widths:
        inner = cv2.boxFilter(votes, -1, (width,) * 2, normalize=False, borderType=0)
        outer = cv2.boxFilter(votes, -1, (3 * width,) * 2, normalize=False, borderType=2)
        around = (outer - inner) / 8
        at = np.unravel_index(
            ((inner - around) / np.sqrt(np.abs(around) + 2)).argmax(), inner.shape
        )
        elsewhere = (inside.sum() - inner[at]) / side**2
        expected = max(around[at], max(floor, elsewhere) * width**2)
        # The expected count is itself an estimate, which takes away a part of the surprise.
        score = 0.85 * float(surprise(inner[at], expected)) - np.log(4 * (side / width) ** 2)
        peaks.append((width, score, np.subtract(at, half)))
    return peaks
