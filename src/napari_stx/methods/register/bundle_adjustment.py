"""Fitting all images of a tile at once, so that the spots which they share coincide.

A raw point moves by its round's affine map and bend, its channel's affine map, and a small shift
of its own image. Which neighbours are the same object is not known, so each pair is weighted by
the chance that it is, and the scale of "near" shrinks as the fit improves.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from napari_stx.methods.register.affine_model import Layout
from napari_stx.methods.register.coarse import Start
from napari_stx.methods.register.deformation import Bend, grid
from napari_stx.methods.register.features import Features
from napari_stx.methods.register.point_sets import neighbours
from napari_stx.model.experiment import Image
from napari_stx.model.work import check_cancelled

_PAIRS = 120_000
_INNER, _OUTER = 2.5, 4.5  # in spreads: where matches lie, and the ring that measures chance


@dataclass(frozen=True, eq=False)
class Pairs:
    """Points that may be the same object."""

    a: np.ndarray
    b: np.ndarray
    belief: np.ndarray
    """The chance that they are."""
    precision: np.ndarray
    """Belief over variance."""
    firmness: float = 1.0
    """The share of the precision that would remain if beliefs followed the fit."""

    def __add__(self, other: Pairs) -> Pairs:
        names = ("a", "b", "belief", "precision")
        a, b, belief, precision = (np.r_[getattr(self, n), getattr(other, n)] for n in names)
        return Pairs(a, b, belief, precision, self.firmness)


class Adjustment:
    """The points of one tile, and the maps that are being fitted to them."""

    def __init__(self, features: dict[Image, Features], layout: Layout, start: Start, unit: float):
        self.layout, self.start, self.unit = layout, start, unit
        groups = [(layout.images.index(image), found.spots) for image, found in features.items()]
        self.spots = sum(len(part) for _, part in groups)
        for side in (0, 1):
            groups += [
                (
                    layout.images.index(images[side]),
                    np.pad((f.moving, f.fixed)[side], ((0, 0), (0, 2))),
                )
                for *images, f in start.landmarks
            ]
        table = np.concatenate([part for _, part in groups])
        self.raw, self.depth, self.strength = table[:, :2].copy(), table[:, 2], table[:, 3]
        self.image = np.concatenate([np.full(len(part), index) for index, part in groups])
        self.rank = np.concatenate([np.arange(len(p)) / max(len(p), 1) for _, p in groups])
        ends = np.cumsum([len(part) for _, part in groups])
        self._parts = [(i, slice(e - len(p), e)) for (i, p), e in zip(groups, ends, strict=True)]
        self.round = layout.round_of[self.image]
        self.basis = layout.basis(self.raw)
        self.guess = layout.encode(start)
        self.values = self.guess.copy()
        self.prior = layout.prior(start, unit)
        self.normal = np.zeros((len(self.values),) * 2)
        step, nodes = grid(layout.shape)
        self.bends = [Bend(np.zeros((2, *nodes)), step) for _ in layout.rounds]
        self._bent = np.zeros_like(self.raw)
        self._allowed = layout.comparable(start)
        # One blurred match must not loosen the hold of all the sharp ones.
        self.spread = float(np.median(start.spreads or [1.2 * unit]))
        self._place()

    def run(self, deform: bool, codes: np.ndarray | None) -> None:
        """Fit from the coarse start. `codes` is (gene, image)."""
        bending, settled, held = False, 0, 0
        for turn in range(40):
            check_cancelled()
            pairs = self.match(self.spread, codes if settled else None)
            before = self.placed
            if settled:
                self._tighten_prior()
            self._fit_affine(pairs)
            if deform:
                self._fit_bends(pairs, tune=turn % 2 == 0)
            if not bending and any(bend.length for bend in self.bends):
                # Parts of the field may lie further out than the search has looked.
                bending, settled, self.spread = True, 0, max(self.spread, 2.5 * self.unit)
                continue
            # A fit that is still on its way keeps its reach, for a while.
            moving = np.count_nonzero(_squares(self.placed - before) > (0.2 * self.spread) ** 2)
            if moving > 0.01 * len(before) and (held := held + 1) <= 5:
                continue
            held = 0
            wanted = np.clip(1.3 * self._scatter(pairs), 0.25 * self.unit, 0.7 * self.unit)
            lowest = self.spread * (0.7 if bending else 0.55)
            settled += wanted > lowest
            self.spread = min(max(wanted, lowest), self.spread)
            if settled > 1 + bending:
                break

    def gaps(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """The steps from points `a` to points `b`, as they now lie."""
        return self.placed.take(b, axis=0) - self.placed.take(a, axis=0)

    def candidates(self, spread: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Near spots of comparable images, and their squared distances in spreads."""
        radius = _OUTER * spread
        crowding = (self.spots * radius) ** 2 * 4 / np.prod(self.layout.shape)
        some = np.flatnonzero(self.rank[: self.spots] ** 2 * crowding <= _PAIRS)
        points = self.placed[some]
        a, b = neighbours(points, points, radius)
        once = a < b
        a, b = some[a[once]], some[b[once]]
        squares = _squares(self.gaps(a, b))
        kept = self._allowed[self.image[a], self.image[b]] & (squares < radius**2)
        return a[kept], b[kept], squares[kept] / spread**2

    def tally(
        self, key: np.ndarray, squares: np.ndarray, size: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each key: the close candidates, and how many of them chance explains."""
        close = squares < _INNER**2
        ring = np.bincount(key[~close], minlength=size)
        return np.bincount(key[close], minlength=size), ring * _INNER**2 / (_OUTER**2 - _INNER**2)

    def match(self, spread: float, codes: np.ndarray | None = None) -> Pairs:
        """The likely pairs of spots, followed by the landmarks."""
        a, b, squares = self.candidates(spread)
        count = len(self.layout.images)
        key = self.image[a] * count + self.image[b]
        close, chance = self.tally(key, squares, count**2)
        # Each pair of images shares its own fraction of spots, from all to none. Where there are
        # too few to tell, it is like that of other pairs of the same kind.
        kinds = self.layout.kinships.ravel()
        usual = _odds(np.bincount(kinds, close), np.bincount(kinds, chance), 0)
        ratio = _odds(close, chance, usual[kinds])
        odds = np.minimum(ratio[key] * _INNER**2 / 2, 30) * np.exp(-squares / 2)
        kept = odds > 0.01
        a, b, squares, belief = a[kept], b[kept], squares[kept], odds[kept] / (1 + odds[kept])
        firmness = 1 - (belief * (1 - belief)) @ squares / (2 * belief.sum() + 1e-9)
        if codes is not None:
            belief *= np.where(self._decoded(a, b, belief, codes), 1, 0.2)
        spots = Pairs(a, b, belief, belief / spread**2, max(firmness, 0.4))
        return spots + self._landmarks(spread)

    def _landmarks(self, spread: float) -> Pairs:
        a, b = np.arange(self.spots, len(self.raw)).reshape(2, -1)
        found = [marks for *_, marks in self.start.landmarks]
        error = np.repeat([f.error for f in found], np.array([len(f.fixed) for f in found], int))
        reach = 2 * np.maximum(spread, error)
        belief = 1 / (1 + _squares(self.gaps(a, b)) / reach**2) ** 2
        return Pairs(a, b, belief, belief / error**2)

    def _decoded(
        self, a: np.ndarray, b: np.ndarray, belief: np.ndarray, codes: np.ndarray
    ) -> np.ndarray:
        """Whether each pair is two bits of the codeword that its first spot and partners spell."""
        count = len(self.layout.images)
        first, row = np.unique(a, return_inverse=True)
        rows = np.full(self.spots, -1)
        rows[first] = np.arange(len(first))
        level = np.sqrt(self.strength)
        seen = np.zeros((len(first) + 1, count), np.float32)  # the last row takes the others
        seen[rows[first], self.image[first]] = level[first]
        for own, other in ((a, b), (b, a)):
            seen[rows[own], self.image[other]] = belief * level[other]
        seen = seen[:-1] * codes.any(0)
        seen /= np.linalg.norm(seen, axis=1, keepdims=True) + 1e-9
        words = codes / (np.linalg.norm(codes, axis=1, keepdims=True) + 1e-9)
        blocks = np.array_split(seen, len(seen) * len(words) // 2**21 + 1)
        best = np.concatenate([(block @ words.T).argmax(1) for block in blocks])
        fits = (seen * words[best]).sum(1) > 0.75
        gene = best[row]
        return fits[row] & (codes[gene, self.image[a]] > 0) & (codes[gene, self.image[b]] > 0)

    def _scatter(self, pairs: Pairs) -> float:
        weight = pairs.belief * (pairs.a < self.spots)
        return float(
            np.sqrt(weight @ _squares(self.gaps(pairs.a, pairs.b)) / (2 * weight.sum() + 1e-9))
        )

    def _place(self) -> None:
        self.placed = self.raw + self._bent
        maps = self.layout.per_image(self.values)
        for index, part in self._parts:
            self.placed[part] += self.basis[part] @ maps[index]

    def _tighten_prior(self) -> None:
        """Most images have no shift of their own, and those that have one keep it."""
        own = self.layout.own
        seen = 1 / (_squares(self.values[own]) / 2 + (0.03 * self.unit) ** 2)
        self.prior[own] = np.maximum(self.layout.prior(self.start, self.unit)[own], seen)

    def _fit_affine(self, pairs: Pairs) -> None:
        a, b, count, size = pairs.a, pairs.b, len(self.layout.images), len(self.raw)
        pulls = self.gaps(a, b).T * pairs.precision
        stiff = pairs.precision * np.where(a < self.spots, pairs.firmness, 1)
        force = np.stack([np.bincount(a, p, size) - np.bincount(b, p, size) for p in pulls], 1)
        held = np.bincount(a, stiff, size) + np.bincount(b, stiff, size)
        normal, gradient = np.zeros((count, 3, count, 3)), np.zeros((count, 3, 2))
        key = self.image[a] * count + self.image[b]
        left, right = self.basis.take(a, axis=0).T * stiff, self.basis.take(b, axis=0).T
        for i, j in np.ndindex(3, 3):
            normal[:, i, :, j] -= np.bincount(key, left[i] * right[j], count**2).reshape(count, -1)
        normal += normal.transpose(2, 3, 0, 1)
        for index, part in self._parts:
            normal[index, :, index] += self.basis[part].T * held[part] @ self.basis[part]
            gradient[index] += self.basis[part].T @ force[part]
        design = self.layout.design
        self.normal = design.T @ normal.reshape(3 * count, -1) @ design
        slope = design.T @ gradient.reshape(-1, 2) + self.prior[:, None] * (
            self.guess - self.values
        )
        self.values += np.linalg.solve(self.normal + np.diag(self.prior), slope)
        self._place()

    def _fit_bends(self, pairs: Pairs, tune: bool) -> None:
        first, second = self.round[pairs.a], self.round[pairs.b]
        across = first != second
        # The first round goes last, so that one deformed round is not shared out among the rest.
        for index, bend in reversed(list(enumerate(self.bends))):
            if not (tune or bend.length):
                continue
            chosen = np.flatnonzero(across & ((first == index) | (second == index)))
            a, b, leads = pairs.a[chosen], pairs.b[chosen], first[chosen] == index
            own, other = np.where(leads, a, b), np.where(leads, b, a)
            # A spot with many partners is still one measurement.
            partners = np.bincount(own, pairs.belief[chosen])[own]
            firmness = np.where(own < self.spots, pairs.firmness, 1)
            precision = pairs.precision[chosen] / np.maximum(partners, 1) * firmness
            residuals = self.gaps(own, other) / firmness[:, None]
            # While matches are vague, a supple fit would chase chance ones.
            bend.update(self.raw[own], residuals, precision, 40 * self.spread, tune)
            if bend.length:
                mine = self.round == index
                shifts = bend.at(self.raw[mine])
                self.placed[mine] += shifts - self._bent[mine]
                self._bent[mine] = shifts


def _odds(close: np.ndarray, chance: np.ndarray, usual: np.ndarray | float) -> np.ndarray:
    """True neighbours for each chance one, counting only a clear excess."""
    return (np.maximum(close - chance - 2 * np.sqrt(chance), 0) + usual) / (chance + 1)


def _squares(steps: np.ndarray) -> np.ndarray:
    return steps[:, 0] ** 2 + steps[:, 1] ** 2
