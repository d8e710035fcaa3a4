"""Point-set registration by Hough voting, for sets that share only some of their members."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import cv2
import numpy as np

from napari_stx.methods.register.features import Features
from napari_stx.methods.register.near_points import distinct, neighbours, pairs_within
from napari_stx.model.experiment import Image
from napari_stx.model.jit import kernel

NEAR = 16
"""How far spots may lie from where a thumbnail puts them, in units."""
STILL_PX = 0.75
"""Spots of two rounds that are this close in raw pixels may be fixed to the camera."""

AMPLE = 60
"""A score beyond which fewer spots would have done."""

_PAIRS = 60_000
_WIDTHS = (3, 5, 9)
_BEYOND_CHANCE = 7
_MAGNIFICATION = 0.09  # the most by which one channel is expected to differ from another


def move(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    """(y, x) points under a 3 x 3 affine matrix."""
    return points @ matrix[:2, :2].T + matrix[:2, 2]


def squared(steps: np.ndarray) -> np.ndarray:
    """The squared lengths of (pairs, 2) steps."""
    return steps[:, 0] ** 2 + steps[:, 1] ** 2


def rigid(shift: np.ndarray, angle: float = 0, centre: np.ndarray | float = 0) -> np.ndarray:
    """The matrix that rotates about `centre` and then shifts."""
    matrix = np.eye(3)
    matrix[:2, :2] = [[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]
    matrix[:2, 2] = shift + (np.eye(2) - matrix[:2, :2]) @ np.broadcast_to(centre, 2)
    return matrix


def poisson_llr(count: np.ndarray | float, expected: np.ndarray | float) -> np.ndarray:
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
    throughout: bool = False
    """Whether it is sharp and ample out to all sides, so that no rotation or scale is left."""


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
    i, j, density = _near(moving, fixed, radius, _PAIRS)
    if len(i) < 3:
        return None
    centre, step = moving[: i.max() + 1].mean(0), max(unit, radius / 160)
    ends = moving.take(i, axis=0)
    ballot = _Ballot(fixed.take(j, axis=0) - ends, ends - centre, radius, step, density)
    best: tuple[int, float] = _WIDTHS[0 if sharp else -1], -_BEYOND_CHANCE
    chosen, throughout = None, False
    for angle in sorted(angles, key=abs):
        linear = rigid(np.zeros(2), angle)[:2, :2] - np.eye(2)
        tries = np.log(len(angles)) if angle else 0
        for peak in ballot.peaks(linear, best[0]):
            if peak.score - tries > _BEYOND_CHANCE and (peak.width, tries - peak.score) < best:
                best, chosen = (peak.width, tries - peak.score), (angle, linear, peak)
                throughout = not angle and ballot.holds_throughout(peak)
                break
        if throughout:
            break
    if chosen is None:
        return None
    angle, linear, peak = chosen
    reach = peak.width * step / 2
    steps, shift = ballot.steps - ballot.levers @ linear.T, peak.step
    steps = steps[squared(steps - shift) < (6 * reach) ** 2]
    for shrink in (1.5, 1, 1, 0.7):
        weight = np.exp(-squared(steps - shift) / (reach * shrink) ** 2)
        shift = weight @ steps / weight.sum()
    return Match(rigid(shift, angle, centre), 0.8 * reach, -best[1], throughout)


def vote_magnification(
    moving: PointSet, fixed: PointSet, centre: np.ndarray, unit: float, effort: float = 1
) -> np.ndarray | None:
    """The matrix that magnifies and shifts the raw `moving` points, if that beats any shift alone.

    `centre` is the middle of the raw image. With less `effort`, only the brightest points vote.
    """
    if min(len(moving.raw), len(fixed.raw)) < 3:
        return None
    reach = _MAGNIFICATION * float(np.linalg.norm(centre))
    radius, count = NEAR * unit + reach, min(int(np.ceil(reach / (4 * unit))), 25)
    i, j, density = _near(moving.placed, fixed.placed, radius, effort * _PAIRS)
    step = max(unit, radius / 50)
    steps = fixed.placed.take(j, axis=0) - moving.placed.take(i, axis=0)
    ballot = _Ballot(steps, moving.raw.take(i, axis=0) - centre, radius, step, density)
    peaks = []
    for scale in np.arange(-count, count + 1) * _MAGNIFICATION / count:
        peak = next(ballot.peaks(scale * np.eye(2), _WIDTHS[0]))
        peaks.append((peak.score - np.log(2 * count) * bool(scale), scale, peak.step))
    score, scale, shift = max(peaks, key=lambda peak: peak[0])
    if score < _BEYOND_CHANCE or not scale:
        return None
    return np.r_[np.c_[np.eye(2) * (1 + scale), shift - scale * centre], [[0, 0, 1]]]


def _near(
    moving: np.ndarray, fixed: np.ndarray, radius: float, most: float
) -> tuple[np.ndarray, np.ndarray, float]:
    """About `most` near pairs of the best points, and how many chance gives per square pixel."""
    area = np.prod([np.ptp(axis) + 2 * radius for axis in np.concatenate([moving, fixed]).T])
    share = min(1, np.sqrt(most * area / (len(moving) * len(fixed) * 4 * radius**2)))
    moving, fixed = moving[: int(len(moving) * share) + 1], fixed[: int(len(fixed) * share) + 1]
    return *neighbours(moving, fixed, radius), len(moving) * len(fixed) / area


def _within(points: np.ndarray, others: np.ndarray, radius: float) -> np.ndarray:
    if not len(others):
        return points[:0]
    down, across = (
        (mine > theirs.min() - radius) & (mine < theirs.max() + radius)
        for mine, theirs in zip(points.T, others.T, strict=True)
    )
    return points.compress(down & across, axis=0)


class _Peak(NamedTuple):
    width: int
    score: float
    step: np.ndarray
    chance: float
    """How many of its votes are expected by chance."""


@dataclass(frozen=True, eq=False)
class _Ballot:
    """The steps of near pairs, and where each starts from the centre: both (pairs, 2)."""

    steps: np.ndarray
    levers: np.ndarray
    radius: float
    bin: float
    density: float
    """The pairs that chance gives per square pixel."""

    def peaks(self, linear: np.ndarray, widest: int) -> Iterator[_Peak]:
        """The best peak of each width in turn, in what a (2, 2) map leaves of the steps."""
        half = int(self.radius / self.bin)
        side = 2 * half + 1
        votes = np.zeros((side, side), np.float32)
        total = _count_votes(self.steps, self.levers, linear, float(self.bin), votes)
        for width in _WIDTHS[: _WIDTHS.index(widest) + 1]:
            inner = cv2.boxFilter(votes, -1, (width,) * 2, normalize=False, borderType=0)
            outer = cv2.boxFilter(votes, -1, (3 * width,) * 2, normalize=False, borderType=2)
            around = (outer - inner) / 8
            at = divmod(int(((inner - around) / np.sqrt(np.abs(around) + 2)).argmax()), side)
            elsewhere = max(self.density * self.bin**2, (total - inner[at]) / side**2)
            chance = max(around[at], elsewhere * width**2)
            # The expected count is itself an estimate, which takes away a part of the evidence.
            score = 0.85 * float(poisson_llr(inner[at], chance)) - np.log(4 * (side / width) ** 2)
            yield _Peak(width, score, np.subtract(at, half) * self.bin, chance)

    def holds_throughout(self, peak: _Peak) -> bool:
        """Whether each side of the field has its share of a peak of the steps as they are."""
        if peak.width > _WIDTHS[0] or peak.score < AMPLE:
            return False
        off = np.abs(self.steps - peak.step).T
        close = np.maximum(*off) < peak.width * self.bin / 2
        fair = (close.sum() + peak.chance) / 2
        scores = [(axis - axis.mean()) / (axis.std() + 1e-9) for axis in self.levers.T]
        sides = (sign * score > 0.8 for score in scores for sign in (-1, 1))
        return all(np.count_nonzero(close & side) > fair * side.mean() for side in sides)


@kernel(error_model="numpy")
def _count_votes(
    steps: np.ndarray, levers: np.ndarray, linear: np.ndarray, width: float, votes: np.ndarray
) -> int:
    """Add each step, less `linear` times its lever, to square `votes` whose middle is no step."""
    side, scale, total = len(votes), 1 / width, 0
    for p in range(len(steps)):
        down, across = levers[p, 0], levers[p, 1]
        y = (steps[p, 0] - linear[0, 0] * down - linear[0, 1] * across) * scale + side / 2
        x = (steps[p, 1] - linear[1, 0] * down - linear[1, 1] * across) * scale + side / 2
        if 0 <= y < side and 0 <= x < side:
            votes[int(y), int(x)] += 1
            total += 1
    return total


@dataclass(frozen=True, eq=False)
class Landmarks:
    """Places that look alike in two images, as (y, x) in raw pixels."""

    moving: np.ndarray
    fixed: np.ndarray
    matrix: np.ndarray
    """The rigid transform that takes most of `moving` to `fixed`."""
    error: float
    """How far a place may be off, in pixels."""


@dataclass(frozen=True, eq=False)
class PointSet:
    """The spots of several images merged into objects, brightest first."""

    placed: np.ndarray  # (objects, 2), in the common frame
    raw: np.ndarray
    multiplicity: np.ndarray
    """How many spots lie on each object."""

    @classmethod
    def of(cls, spots: Sequence[np.ndarray], placed: Sequence[np.ndarray], unit: float) -> PointSet:
        """From each image's table of spots, and where those lie in the common frame."""
        raw = np.concatenate([np.zeros((0, 4)), *spots])
        points = np.concatenate([np.zeros((0, 2)), *placed])
        kept, multiplicity = distinct(points, raw[:, 3], 2 * unit)
        return cls(points.take(kept, axis=0), raw.take(kept, axis=0)[:, :2], multiplicity)

    def __getitem__(self, chosen: np.ndarray) -> PointSet:
        return PointSet(self.placed[chosen], self.raw[chosen], self.multiplicity[chosen])


def match_sets(
    mine: PointSet,
    theirs: PointSet,
    guess: np.ndarray,
    unit: float,
    rotation: float | None = None,
    sharp: bool = False,
) -> Match | None:
    """Improve a guess: nearby, or with `rotation` (radians) over all rotations up to that."""
    moving, fixed = move(guess, mine.placed), theirs.placed
    if not len(moving):
        return None
    radius, angles = NEAR * unit, [0.0]
    if rotation is not None:
        reach = rotation * np.linalg.norm(np.ptp(moving, axis=0)) / 2
        count = min(int(np.ceil(reach / (2 * unit))), 25)
        radius = 1.5 * radius + 1.5 * reach
        angles = list(np.linspace(-rotation, rotation, 2 * count + 1))
    # Spots that have not moved on the camera count only if nothing else matches,
    # and the guess agrees that the tissue has not moved either.
    i, j = neighbours(mine.raw, theirs.raw, STILL_PX)
    match = vote(np.delete(moving, i, axis=0), fixed, radius, unit, angles, sharp=sharp)
    agree = np.abs(moving[i] - fixed[j]).max(1, initial=0) < 2 * unit
    if agree.any() and not match:
        kept = np.delete(moving, np.setdiff1d(i, i[agree]), axis=0)
        match = vote(kept, fixed, NEAR * unit, unit, sharp=True)
    return match and replace(match, matrix=match.matrix @ guess)


def without_dirt(
    features: dict[Image, Features], rounds: Mapping[str, np.ndarray]
) -> dict[Image, Features]:
    """Drop the spots that stay put on the camera through most moves of the tissue."""
    cleaned = dict(features)
    for channel in {image.channel for image in features}:
        images = [i for i in features if i.channel == channel and i.round in rounds]
        counts = [len(features[image].spots) for image in images]
        if not sum(counts):
            continue
        raw = np.concatenate([features[image].spots[:, :2] for image in images])
        middle = raw.mean(0)
        centres = np.array([move(rounds[image.round], middle) for image in images])
        moved = np.linalg.norm(centres[:, None] - centres, axis=2) > 2 * STILL_PX
        source = np.repeat(np.arange(len(images)), counts)
        pairs = np.array(pairs_within(raw, STILL_PX))
        stays = np.bincount(pairs[:, moved[*source[pairs]]].ravel(), minlength=len(raw))
        free = np.split(stays < np.maximum(moved.sum(1) / 2, 1)[source], np.cumsum(counts)[:-1])
        for image, kept in zip(images, free, strict=True):
            cleaned[image] = replace(features[image], spots=features[image].spots[kept])
    return cleaned
