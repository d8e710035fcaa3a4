"""A first alignment of one tile's rounds and channels, good to a pixel or two."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from operator import call

import numpy as np

from napari_stx.methods.register.features import Features, total
from napari_stx.methods.register.intensity import correlate, landmarks, normalise
from napari_stx.methods.register.near_points import neighbours
from napari_stx.methods.register.point_sets import (
    AMPLE,
    NEAR,
    Landmarks,
    Match,
    PointSet,
    match_sets,
    move,
    rigid,
    vote,
    vote_magnification,
)
from napari_stx.model.experiment import Image
from napari_stx.model.work import check_cancelled
from napari_stx.numerics.side_by_side import side_by_side

_GUIDES = ("beads", "nuclei", "cells")
_FEW, _PLENTY = 4000, 20_000  # spots for a first and a second try
_OVERRULING = 16  # the score with which spots may contradict a stain

Evidence = tuple[Image, Image, Landmarks]
"""A moving image, a fixed one, and the places that they share."""
_Comparison = tuple[np.ndarray | None, Landmarks | None]


@dataclass
class CoarseFit:
    """Maps from raw pixels to a common frame, and the evidence for them."""

    rounds: dict[str, np.ndarray] = field(default_factory=dict)
    """A matrix for each round that could be aligned. The first is the identity."""
    colours: dict[str, np.ndarray] = field(default_factory=dict)
    """A matrix for each channel whose spots match those of other channels."""
    linked: set[str] = field(default_factory=set)
    """The rounds whose spots match those of other rounds."""
    landmarks: list[Evidence] = field(default_factory=list)
    spreads: list[float] = field(default_factory=list)
    """How blurred each match was."""


def copies(features: dict[Image, Features]) -> dict[Image, Image]:
    """Stains that only repeat another round's file, each with its original.

    Data sets fill in a stain that was imaged once, usually with the anchor.
    """
    anchored = {image.round for image in features if image.role == "anchor"}
    stains = [image for image in features if image.role in _GUIDES]
    stains.sort(key=lambda image: image.round not in anchored)
    found: dict[Image, Image] = {}
    rows = {image: np.nan_to_num(features[image].thumbnail[::8]) for image in stains}
    for index, image in enumerate(stains):
        # Two exposures differ by about as much as neighbouring pixels do.
        mine = rows[image][:, 1:]
        detail = np.abs(mine - rows[image][:, :-1]).sum()
        for other in stains[:index]:
            if np.abs(mine - rows[other][:, 1:]).sum() < 0.02 * detail:
                found.setdefault(image, found.get(other, other))
    return found


class CoarseSearch:
    """Adds rounds and channels one by one to those already aligned."""

    def __init__(self, features: dict[Image, Features], factor: int, unit: float, rotation: float):
        self.features, self.factor, self.unit, self.rotation = features, factor, unit, rotation
        self.size = factor * np.array(next(iter(features.values())).thumbnail.shape)
        self.known_colours: dict[str, np.ndarray] = {}
        """The channels' matrices, where other tiles have shown them."""
        self.refuted: set[str] = set()
        """The channels for which any match has proved false."""
        self.sharp: set[tuple[str, str]] = set()
        """Each ("round", name) or ("channel", name) for which a blurred match has proved false."""
        self._thumbnails: dict[tuple[object, ...], np.ndarray] = {}
        self._comparisons: dict[tuple[object, ...], _Comparison] = {}

    def run(self) -> CoarseFit:
        """Align what can be to the first image's round or, if that matches none, to another."""
        rounds = list(dict.fromkeys(image.round for image in self.features))
        counts = [self._count(round=name) for name in rounds]
        seeds = [r for r, n in zip(rounds, counts, strict=True) if n >= 0.05 * np.median(counts)]
        start = self._grow(seeds[0], rounds)
        if len(start.rounds) == 1 and len(seeds) > 2:
            start = max(start, self._grow(seeds[1], rounds), key=lambda one: len(one.rounds))
        return start

    def _grow(self, seed: str, rounds: list[str]) -> CoarseFit:
        start = self.start = CoarseFit({seed: np.eye(3)}, dict(self.known_colours))
        # Laid end to end, rounds that are not yet aligned pool what they show of colour shift.
        steps = np.outer(range(len(rounds)), (1.2 * self.size[0] + 8 * NEAR * self.unit, 0))
        places = dict(zip(rounds, map(rigid, steps), strict=True))
        ahead = [partial(self._look_ahead, name, seed) for name in rounds if name != seed]
        side_by_side(call, [partial(self._add_colours, places, first=True), *ahead])
        for _ in range(2):
            before = len(start.linked)
            for name in rounds:
                check_cancelled()
                if name != seed and name not in start.linked:
                    self._add_round(name)
            if len(start.linked) == before:
                break
        self._add_colours(start.rounds, first=False)
        self._add_colour_landmarks(seed)
        return start

    def _images(self, **wanted: str) -> list[Image]:
        images = list(self.features)
        for key, value in wanted.items():
            images = [image for image in images if getattr(image, key) == value]
        return images

    def _count(self, **wanted: str) -> int:
        return sum(len(self.features[image].spots) for image in self._images(**wanted))

    def _shown(self, round_: str, kind: str) -> list[Image]:
        """A round's first image of a guiding role; for any other kind, its signal and anchor."""
        if kind in _GUIDES:
            return self._images(round=round_, role=kind)[:1]
        return [
            image for image in self._images(round=round_) if image.role not in (*_GUIDES, "stain")
        ]

    def _normalised(self, images: list[Image], haze: bool = False) -> np.ndarray:
        key = haze, *images
        if key not in self._thumbnails:
            summed = total([self.features[image].thumbnail for image in images])
            without = haze * (2 * round(4 * self.unit / self.factor) + 3)
            self._thumbnails[key] = normalise(summed, without)
        return self._thumbnails[key]

    def _point_set(
        self, images: list[Image], places: Mapping[str, np.ndarray], most: int = _PLENTY
    ) -> PointSet:
        spots = [self.features[image].spots[: most // len(images)] for image in images]
        placed = [
            move(
                places[image.round] @ self.start.colours.get(image.channel, np.eye(3)), part[:, :2]
            )
            for image, part in zip(images, spots, strict=True)
        ]
        return PointSet.of(spots, placed, self.unit)

    def _add_colours(self, places: Mapping[str, np.ndarray], first: bool) -> None:
        channels = dict.fromkeys(image.channel for image in self.features)
        ranked = sorted(channels, key=lambda c: -self._count(channel=c, role="signal"))
        colours = self.start.colours
        if not colours:
            colours[ranked[0]] = np.eye(3)
        images = [image for image in self.features if image.round in places]
        for channel in ranked:
            if channel in colours or channel in self.refuted or not self._count(channel=channel):
                continue
            moving = self._point_set([i for i in images if i.channel == channel], places)
            fixed = self._point_set([i for i in images if i.channel in colours], places)
            # Beads are the same in every round, so aligning those shows no new magnification.
            beads = self._count(channel=channel, role="beads") == self._count(channel=channel)
            is_sharp = first or ("channel", channel) in self.sharp
            match = self._match_colour(moving, fixed, is_sharp, magnify=first or not beads)
            if match and self._credible(match, np.eye(3), moving.raw):
                colours[channel] = match.matrix
                self.start.spreads.append(match.spread)

    def _match_colour(
        self, moving: PointSet, fixed: PointSet, sharp: bool, magnify: bool
    ) -> Match | None:
        """A shift, or a magnification if that matches better: a shift then fits just one patch."""
        radius = NEAR * self.unit
        shifted = vote(moving.placed, fixed.placed, radius, self.unit, sharp=sharp)
        if not magnify or (shifted and shifted.throughout):
            return shifted
        score = shifted.score if shifted else 0
        effort = max(AMPLE / max(score, AMPLE), 0.2)
        matrix = vote_magnification(moving, fixed, (self.size - 1) / 2, self.unit, effort)
        if matrix is None:
            return shifted
        placed = moving.placed + move(matrix, moving.raw) - moving.raw
        magnified = vote(placed, fixed.placed, radius, self.unit, sharp=sharp)
        if not magnified or magnified.score < max(score, _OVERRULING):
            return shifted
        return replace(magnified, matrix=magnified.matrix @ matrix)

    def _add_colour_landmarks(self, seed: str) -> None:
        """Tie the other channels to the signal where the same structures show in both."""
        colours = self.start.colours
        tied = [i for i in self._images(round=seed, role="signal") if i.channel in colours]
        loose = [image for image in self._images(round=seed) if image.channel not in colours]

        def follow(pair: tuple[Image, Image]) -> Landmarks | None:
            moving, fixed = (self._normalised([image]) for image in pair)
            return landmarks(moving, fixed, self.factor, np.zeros(2), 0.7, min_count=8)

        pairs = list(product(loose, tied[:4]))
        for pair, found in zip(pairs, side_by_side(follow, pairs), strict=True):
            if found:
                self.start.landmarks.append((*pair, found))

    def _add_round(self, name: str) -> None:
        start = self.start
        others = [r for r in start.rounds if r != name]
        # A first try needs only the first and latest rounds, and any anchor.
        few = {*others[:2], *others[-2:], *(i.round for i in self._images(role="anchor"))}

        def link(guess: np.ndarray, wide: bool, most: int = _PLENTY) -> bool:
            mine = self._point_set(self._images(round=name), {name: np.eye(3)}, most // 2)
            rounds = set(others) & few if most == _FEW else set(others)
            images = [i for i in self.features if i.round in rounds]
            theirs = self._point_set(images, start.rounds, most)
            rotation = self.rotation if wide else None
            sharp = bool({("round", name), ("round", others[0])} & self.sharp)
            match = match_sets(mine, theirs, guess, self.unit, rotation, sharp)
            known = name in start.rounds
            if not match or (known and not self._credible(match, guess, mine.placed)):
                return False
            start.rounds[name] = match.matrix
            start.linked |= {name, others[0]}
            start.spreads.append(match.spread)
            return True

        for kind in () if name in start.rounds else (*_GUIDES, "signal", "specks", "haze"):
            if kind not in _GUIDES and name in start.rounds:
                break
            for guess, evidence in self._guesses(name, kind):
                if evidence:
                    start.rounds.setdefault(name, guess)
                # A thumbnail that has not moved may only show dirt on the camera.
                wide = not evidence or np.abs(guess[:2, 2]).max() < self.factor
                linked = link(guess, wide, _FEW) or link(guess, wide)
                if evidence and (kind in _GUIDES or not linked):
                    start.landmarks.append(evidence)
                if linked:
                    return
        guess = start.rounds.get(name, np.eye(3))
        if not link(guess, wide=False):
            link(guess, wide=True)

    def _credible(self, match: Match, expected: np.ndarray, points: np.ndarray) -> bool:
        """Whether a match agrees with what is expected, or is strong enough to overrule it."""
        apart = np.median(np.abs(move(match.matrix, points) - move(expected, points)), axis=0)
        return apart.max() < 2 * self.unit or match.score > _OVERRULING

    def _guesses(self, name: str, kind: str) -> Iterator[tuple[np.ndarray, Evidence | None]]:
        """The matrices that one kind of thumbnail suggests, each with its landmarks if any hold."""
        mine = self._shown(name, kind)
        theirs = [s for r in self.start.rounds if r != name and (s := self._shown(r, kind))]
        # The first round keeps errors from adding up; the latest looks most alike.
        for other in theirs[:1] + theirs[1:][-1:] if mine else []:
            onward = self.start.rounds[other[0].round]
            if kind == "specks":
                found = self._specks(mine, other)
            else:
                shift, found = self._compare(mine, other, kind)
                if shift is not None and not found:
                    yield onward @ rigid(shift), None
            if found:
                if kind in ("signal", "haze"):  # these differ between rounds, as a stain does not
                    found = replace(found, error=2 * found.error)
                yield onward @ found.matrix, (mine[0], other[0], found)
                return

    def _look_ahead(self, name: str, seed: str) -> None:
        """Make the first comparison that `_add_round` will ask for, which needs no other round."""
        for kind in (*_GUIDES, "signal"):
            if (mine := self._shown(name, kind)) and (theirs := self._shown(seed, kind)):
                self._compare(mine, theirs, kind)
                return

    def _compare(self, mine: list[Image], theirs: list[Image], kind: str) -> _Comparison:
        """The shift between two rounds' thumbnails, and the landmarks that follow from it."""
        key = kind, *mine, *theirs
        if key not in self._comparisons:
            moving, fixed = (self._normalised(one, kind == "haze") for one in (mine, theirs))
            shift, found = correlate(moving, fixed, self.factor), None
            if shift is not None:
                min_count = 3 if kind in _GUIDES else 12  # one spot looks much like any other
                found = landmarks(moving, fixed, self.factor, shift, min_count=min_count)
            self._comparisons[key] = shift, found
        return self._comparisons[key]

    def _specks(self, mine: list[Image], theirs: list[Image]) -> Landmarks | None:
        """Match what shines in every channel, which a crowd of unshared spots would drown."""
        sets = [self._point_set(images, {images[0].round: np.eye(3)}) for images in (mine, theirs)]
        ours, others = (c[c.multiplicity >= max(2, min(len(mine), len(theirs)))] for c in sets)
        match = match_sets(ours, others, np.eye(3), self.unit, self.rotation, sharp=True)
        if not match:
            return None
        # These sets are too sparse for a point to have a wrong partner.
        i, j = neighbours(move(match.matrix, ours.placed), others.placed, 2 * match.spread)
        return Landmarks(ours.raw[i], others.raw[j], match.matrix, match.spread / 4)
