"""The spots of several images as one cloud of objects, and matches between such clouds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from napari_stx.methods.register.features import Features
from napari_stx.methods.register.intensity import Landmarks
from napari_stx.methods.register.point_sets import STILL_PX, Match, distinct, move, neighbours, vote
from napari_stx.model.experiment import Image

NEAR = 16
"""How far spots may lie from where a picture puts them, in units."""


@dataclass(frozen=True, eq=False)
class Cloud:
    """Objects, brightest first."""

    placed: np.ndarray
    raw: np.ndarray
    showings: np.ndarray
    """How many spots lie on each object."""

    @classmethod
    def of(cls, spots: Sequence[np.ndarray], placed: Sequence[np.ndarray], unit: float) -> Cloud:
        """From each image's table of spots, and where those lie in the common frame."""
        raw, points = (
            np.concatenate([np.zeros((0, 4)), *spots]),
            np.concatenate([np.zeros((0, 2)), *placed]),
        )
        kept, showings = distinct(points, raw[:, 3], 2 * unit)
        return cls(points[kept], raw[kept, :2], showings)

    def __getitem__(self, chosen: np.ndarray) -> Cloud:
        return Cloud(self.placed[chosen], self.raw[chosen], self.showings[chosen])


def match_clouds(
    mine: Cloud,
    theirs: Cloud,
    guess: np.ndarray,
    unit: float,
    turn: float | None = None,
    sharp: bool = False,
) -> Match | None:
    """Improve a guess: nearby, or with `turn` (radians) over all turns up to that."""
    moving, fixed = move(guess, mine.placed), theirs.placed
    if not len(moving):
        return None
    radius, angles = NEAR * unit, [0.0]
    if turn is not None:
        reach = turn * np.linalg.norm(np.ptp(moving, axis=0)) / 2
        count = min(int(np.ceil(reach / (2 * unit))), 25)
        radius = 1.5 * radius + 1.5 * reach
        angles = list(np.linspace(-turn, turn, 2 * count + 1))
    # Spots that have not moved on the camera count only if nothing else matches,
    # and the guess agrees that the tissue has not moved either.
    i, j = neighbours(mine.raw, theirs.raw, STILL_PX)
    match = vote(np.delete(moving, i, axis=0), fixed, radius, unit, angles, sharp=sharp)
    agree = np.abs(moving[i] - fixed[j]).max(1, initial=0) < 2 * unit
    if agree.any() and not match:
        kept = np.delete(moving, np.setdiff1d(i, i[agree]), axis=0)
        match = vote(kept, fixed, NEAR * unit, unit, sharp=True)
    return match and Match(match.matrix @ guess, match.spread, match.score)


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
        centres = np.array([move(rounds[image.round], raw.mean(0)) for image in images])
        moved = np.linalg.norm(centres[:, None] - centres, axis=2) > 2 * STILL_PX
        source = np.repeat(np.arange(len(images)), counts)
        i, j = neighbours(raw, raw, STILL_PX)
        stays = np.bincount(i[moved[source[i], source[j]]], minlength=len(raw))
        free = np.split(stays < np.maximum(moved.sum(1) / 2, 1)[source], np.cumsum(counts)[:-1])
        for image, kept in zip(images, free, strict=True):
            cleaned[image] = replace(features[image], spots=features[image].spots[kept])
    return cleaned


def as_landmarks(mine: Cloud, theirs: Cloud, match: Match) -> Landmarks:
    """The pairs of a match between clouds that are too sparse to confuse."""
    i, j = neighbours(move(match.matrix, mine.placed), theirs.placed, 2 * match.spread)
    return Landmarks(mine.raw[i], theirs.raw[j], match.matrix, match.spread / 4)
