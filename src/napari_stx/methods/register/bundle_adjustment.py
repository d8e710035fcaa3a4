"""Bundle adjustment: fitting all images of a tile at once, so that their shared spots coincide.

A raw point moves by its channel's affine map, then by its round's affine map and deformation
field, and by a small shift of its own image. Correspondences are soft: each pair is weighted by the
posterior probability that it is one object, and the scale of "near" is annealed as the fit
improves.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from napari_stx.methods.register.affine_model import AffineModel
from napari_stx.methods.register.coarse import CoarseFit
from napari_stx.methods.register.deformation import DeformationField, grid, shifts_at, sum_on_nodes
from napari_stx.methods.register.features import Features
from napari_stx.methods.register.near_points import pairs_within
from napari_stx.methods.register.normal_equations import normal_equations
from napari_stx.methods.register.point_sets import squared
from napari_stx.model.experiment import Image
from napari_stx.model.work import check_cancelled

_PAIRS = 120_000
_LEADING = 1000  # spots of an image that lead the fit until it has settled; all then refine it
_INNER, _OUTER = 2.5, 4.5  # in spreads: where matches lie, and the ring that measures chance
_ENOUGH = 300  # pairs of signal, which fix a round to a twentieth of a pixel
_GLASS = 0.003  # the weight that beads keep beside those: enough to tie what nothing else does


@dataclass(frozen=True, eq=False)
class Pairs:
    """Points that may be the same object."""

    a: np.ndarray
    b: np.ndarray
    posterior: np.ndarray
    """The probability that they are."""
    precision: np.ndarray
    """Posterior over variance."""
    firmness: float = 1.0
    """The share of the precision that would remain if posteriors followed the fit."""


class BundleAdjustment:
    """The points of one tile, and the maps that are being fitted to them."""

    def __init__(
        self, features: dict[Image, Features], model: AffineModel, start: CoarseFit, unit: float
    ):
        self.model, self.start, self.unit = model, start, unit
        groups = [(model.images.index(image), found.spots) for image, found in features.items()]
        self.spots = sum(len(part) for _, part in groups)
        ends = [(image, marks.moving) for image, _, marks in start.landmarks]
        ends += [(image, marks.fixed) for _, image, marks in start.landmarks]
        groups += [(model.images.index(i), np.pad(yx, ((0, 0), (0, 2)))) for i, yx in ends]
        table = np.concatenate([part for _, part in groups])
        self.raw, self.depth, self.strength = table[:, :2].copy(), table[:, 2], table[:, 3]
        self.image = np.concatenate([np.full(len(part), index) for index, part in groups])
        self.rank = np.concatenate([np.arange(len(p)) / max(len(p), 1) for _, p in groups])
        self._index = np.concatenate([np.arange(len(part)) for _, part in groups])[: self.spots]
        stops = np.cumsum([len(part) for _, part in groups])
        self._parts = [(i, slice(e - len(p), e)) for (i, p), e in zip(groups, stops, strict=True)]
        self.round = model.round_of[self.image]
        beads = np.array([image.role == "beads" for image in model.images])
        self.is_bead, across = beads[self.image], model.round_of[:, None] != model.round_of
        self._across_tissue = across & ~beads & ~beads[:, None]
        self.on_signal = np.zeros(len(model.rounds), bool)
        """The rounds whose own spots align them, so that they need no beads."""
        self.basis = model.basis(self.raw)
        self.guess = model.encode(start)
        self.values = self.guess.copy()
        self.prior = model.prior(start, unit)
        self.normal = np.zeros((len(self.values),) * 2)
        step, nodes = grid(model.shape)
        self.deformations = [DeformationField(np.zeros((2, *nodes)), step) for _ in model.rounds]
        self._homogeneous = np.column_stack([self.raw, np.ones(len(self.raw))])
        self._members = [
            [part for index, part in self._parts if model.round_of[index] == r]
            for r in range(len(model.rounds))
        ]
        self._deformed = np.zeros_like(self.raw)
        self._coloured = self.raw.copy()  # in the first channel's pixels
        self.allowed = model.comparable(start)
        # One blurred match must not loosen the hold of all the sharp ones.
        self.spread = float(np.median(start.spreads or [1.2 * unit]))
        self._place()

    def run(self, deform: bool, codes: np.ndarray | None) -> None:
        """Fit from where the points now lie. `codes` is (gene, image)."""
        deforming, settled, held = any(field.length for field in self.deformations), 0, 0
        for iteration in range(40):
            check_cancelled()
            pairs = (
                self.match(self.spread, codes)
                if settled
                else self.match(self.spread, most=_LEADING)
            )
            before = self.placed
            if settled:
                self._tighten_prior()
            tune = iteration % 2 == 0 or bool(settled and not deforming)
            self.step(pairs, deform, tune, self.spread)
            if not deforming and any(field.length for field in self.deformations):
                # Parts of the field may lie further out than the search has looked.
                deforming, settled, self.spread = True, 0, max(self.spread, 2.5 * self.unit)
                continue
            # A fit that is still on its way keeps its reach, for a while.
            moving = np.count_nonzero(squared(self.placed - before) > (0.2 * self.spread) ** 2)
            if moving > 0.01 * len(before) and (held := held + 1) <= 5:
                continue
            held = 0
            wanted = np.clip(1.3 * self._scatter(pairs), 0.25 * self.unit, 0.7 * self.unit)
            lowest = self.spread * (0.7 if deforming else 0.55)
            settled += wanted > lowest
            self.spread = min(max(wanted, lowest), self.spread)
            if settled > 1 + deforming:
                break

    def step(self, pairs: Pairs, deform: bool, tune: bool, spread: float) -> None:
        """Bring closer the pairs, which are good to `spread`. `tune` tries other stiffnesses."""
        self._fit_affine(pairs)
        if deform:
            self._fit_deformations(pairs, tune, spread)

    def gaps(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """The steps from points `a` to points `b`, as they now lie."""
        return self.placed.take(b, axis=0) - self.placed.take(a, axis=0)

    def candidates(
        self, spread: float, most: float = np.inf
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Near spots of comparable images, and their squared distances in spreads.

        Only the first `most` of each image count.
        """
        radius = _OUTER * spread
        crowding = (self.spots * radius) ** 2 * 4 / np.prod(self.model.shape)
        some = np.flatnonzero(
            (self.rank[: self.spots] ** 2 * crowding <= _PAIRS) & (self._index < most)
        )
        a, b = (some.take(one) for one in pairs_within(self.placed.take(some, axis=0), radius))
        squares = squared(self.gaps(a, b))
        kept = np.flatnonzero(self.allowed.take(self.image_pair(a, b)) & (squares < radius**2))
        return a.take(kept), b.take(kept), squares.take(kept) / spread**2

    def image_pair(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """The place of each pair of points in a flattened (image, image) table."""
        return self.image.take(a) * len(self.model.images) + self.image.take(b)

    def tally(
        self, key: np.ndarray, squares: np.ndarray, size: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each key: the close candidates, and how many of them chance explains."""
        close, ring = np.bincount(key + size * (squares >= _INNER**2), None, 2 * size).reshape(
            2, -1
        )
        return close, ring * _INNER**2 / (_OUTER**2 - _INNER**2)

    def match(self, spread: float, codes: np.ndarray | None = None, most: float = np.inf) -> Pairs:
        """The likely pairs of spots, followed by the landmarks."""
        a, b, squares = self.candidates(spread, most)
        count = len(self.model.images)
        key = self.image_pair(a, b)
        close, expected = self.tally(key, squares, count**2)
        # Each pair of images shares its own fraction of spots, from all to none. Where there are
        # too few to tell, it is like that of other pairs of the same kind.
        kinds = self.model.pair_kinds.ravel()
        usual = _odds(np.bincount(kinds, close), np.bincount(kinds, expected), 0)
        ratio = _odds(close, expected, usual[kinds])
        odds = np.minimum(ratio * _INNER**2 / 2, 30).take(key) * np.exp(squares.astype("f4") / -2)
        kept = np.flatnonzero(odds > 0.01)
        a, b, key, squares, odds = (one.take(kept) for one in (a, b, key, squares, odds))
        posterior = odds / (1 + odds)
        firmness = 1 - (posterior * (1 - posterior)) @ squares / (2 * posterior.sum() + 1e-9)
        shared = np.bincount(key, posterior, count**2).reshape(count, count) * self._across_tissue
        ends = shared.sum(0) + shared.sum(1)
        self.on_signal = np.bincount(self.model.round_of, ends) > _ENOUGH
        if codes is not None:
            posterior *= np.where(self._decoded(a, b, posterior, codes), 1, 0.2)
        c, d, weight, error = self._landmarks(spread)
        precision = np.r_[posterior / spread**2, weight / error**2]
        a, b, posterior = map(np.concatenate, ((a, c), (b, d), (posterior, weight)))
        return Pairs(a, b, posterior, precision * self.glass_weight(a, b), max(firmness, 0.4))

    def glass_weight(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Little for pairs of beads that are not needed, as beads on the glass leave the tissue."""
        spare = self.is_bead & self.on_signal[self.round]
        return np.where(spare[a] & spare[b], _GLASS, 1)

    def _landmarks(self, spread: float) -> tuple[np.ndarray, ...]:
        """Each pair's two points, its robust weight and its error."""
        a, b = np.arange(self.spots, len(self.raw)).reshape(2, -1)
        found = [marks for *_, marks in self.start.landmarks]
        error = np.repeat([f.error for f in found], np.array([len(f.fixed) for f in found], int))
        reach = 2 * np.maximum(spread, error)
        return a, b, 1 / (1 + squared(self.gaps(a, b)) / reach**2) ** 2, error

    def _decoded(
        self, a: np.ndarray, b: np.ndarray, posterior: np.ndarray, codes: np.ndarray
    ) -> np.ndarray:
        """Whether each pair is two bits of the codeword that its first spot and partners spell."""
        count = len(self.model.images)
        leads = np.bincount(a, minlength=self.spots) > 0
        first = np.flatnonzero(leads)
        rows = np.where(leads, leads.cumsum() - 1, len(first))
        amplitude = np.sqrt(self.strength) * codes.any(0).take(self.image)
        seen = np.zeros((len(first) + 1, count), np.float32)  # the last row takes the others
        seen[rows[first], self.image[first]] = amplitude[first]
        for own, other in ((a, b), (b, a)):
            at = rows.take(own) * count + self.image.take(other)
            seen.ravel()[at] = posterior * amplitude.take(other)
        words = (codes / (np.linalg.norm(codes, axis=1, keepdims=True) + 1e-9)).astype(np.float32)
        blocks = np.array_split(seen, len(seen) * len(words) // 2**17 + 1)  # within the cache
        best = np.concatenate([(block @ words.T).argmax(1) for block in blocks])
        along, length = (
            np.einsum("ij,ij->i", seen, one) for one in (words.take(best, axis=0), seen)
        )
        row, lit = rows.take(a), codes > 0
        gene = best.take(row) * count
        fits = (along > 0.75 * np.sqrt(length)).take(row)
        return fits & lit.take(gene + self.image.take(a)) & lit.take(gene + self.image.take(b))

    def _scatter(self, pairs: Pairs) -> float:
        weight = pairs.precision * (pairs.a < self.spots)
        squares = squared(self.gaps(pairs.a, pairs.b))
        return float(np.sqrt(weight @ squares / (2 * weight.sum() + 1e-9)))

    def _place(self) -> None:
        self.placed = np.empty_like(self.raw)
        maps, colours = self.model.matrices(self.values), self.model.colour_matrices(self.values)
        for index, part in self._parts:
            np.matmul(self._homogeneous[part], maps[index, :2].T, out=self.placed[part])
            np.matmul(self._homogeneous[part], colours[index, :2].T, out=self._coloured[part])
        self.placed += self._deformed

    def _tighten_prior(self) -> None:
        """Most images have no shift of their own, and those that have one keep it."""
        own = self.model.own
        seen = 1 / (squared(self.values[own]) / 2 + (0.03 * self.unit) ** 2)
        self.prior[own] = np.maximum(self.model.prior(self.start, self.unit)[own], seen)

    def _fit_affine(self, pairs: Pairs) -> None:
        """One Gauss-Newton step for the (rows, 2) `values`."""
        a, b, count = pairs.a, pairs.b, len(self.model.images)
        firmness = np.where(a < self.spots, pairs.firmness, 1)
        normal, gradient = normal_equations(
            a, b, self.image, self.basis, self.gaps(a, b), pairs.precision, firmness, count
        )
        design = self.model.design
        self.normal = design.T @ normal @ design
        gradient = design.T @ gradient
        gradient += self.prior[:, None] * (self.guess - self.values)
        self.values += np.linalg.solve(self.normal + np.diag(self.prior), gradient)
        self._place()

    def _fit_deformations(self, pairs: Pairs, tune: bool, spread: float) -> None:
        if not (tune or any(field.length for field in self.deformations)):
            return
        across = np.flatnonzero(self.round.take(pairs.a) != self.round.take(pairs.b))
        own, other = (
            np.concatenate([one.take(across) for one in ends])
            for ends in ((pairs.a, pairs.b), (pairs.b, pairs.a))
        )
        posterior, precision = (
            np.tile(one.take(across), 2) for one in (pairs.posterior, pairs.precision)
        )
        # A spot with many partners is still one measurement.
        precision /= np.maximum(np.bincount(own, posterior), 1).take(own)
        firm = precision * np.where(own < self.spots, pairs.firmness, 1)
        nodes = self.deformations[0].nearest(self._coloured)
        rounds = self.round.take(own).astype(np.int16)
        stops = np.bincount(rounds, minlength=len(self.deformations)).cumsum()
        by_round = np.split(np.argsort(rounds, kind="stable"), stops[:-1])
        # The first round goes last, so that one deformed round is not shared out among the rest.
        for field, chosen, mine in reversed(
            list(zip(self.deformations, by_round, self._members, strict=True))
        ):
            if not (tune or field.length):
                continue
            sums = np.zeros((3, field.shifts[0].size))
            sum_on_nodes(chosen, own, other, precision, firm, self.placed, nodes, sums)
            # While matches are vague, a supple fit would chase chance ones.
            field.update(sums, 40 * spread, tune)
            for part in mine if field.length else ():
                shifts = shifts_at(field.shifts, field.step, self._coloured[part])
                self.placed[part] += shifts - self._deformed[part]
                self._deformed[part] = shifts


def _odds(close: np.ndarray, expected: np.ndarray, usual: np.ndarray | float) -> np.ndarray:
    """True neighbours for each chance one, counting only a clear excess."""
    return (np.maximum(close - expected - 2 * np.sqrt(expected), 0) + usual) / (expected + 1)
