"""Hough voting block by block: where a round's or a channel's spots find their partners.

The fit looks only near each spot, so it cannot see a corner that lies several pixels off. The
votes look further, and also find the holes in which spots have no partners at all.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from napari_stx.methods.register.blocks import convolved, widened
from napari_stx.methods.register.near_points import pairs_within
from napari_stx.methods.register.point_sets import poisson_llr, squared
from napari_stx.model.jit import kernel

SUGGESTIVE, CERTAIN = 9.0, 16.0
"""Log likelihood ratios, tuned on simulated MERFISH. Chance gives the first in few blocks."""

_BIN, _BINS = 4 / 3, 9  # a bin's width in units, and how many lie on each side of no step
_APART = 1.5  # units: spots further apart than this are not read as one
_SPOTS_PER_BLOCK, _MOST_BLOCKS = 10, 24
_PAIRS = 600_000
_SHARED = 0.56  # the variance of a count that takes half of each block beside it, over its mean


@dataclass(frozen=True, eq=False)
class NearSpots:
    """All pairs of spots within reach of the votes, each once."""

    places: np.ndarray
    """(spots, 2), as shares of the tile's sides."""
    voters: np.ndarray
    """The indices of the spots that count."""
    a: np.ndarray
    b: np.ndarray
    steps: np.ndarray
    """(pairs, 2), from `a` to `b`, in units."""
    together: np.ndarray
    """Whether each pair is close enough to be read as one object."""

    @classmethod
    def of(
        cls, points: np.ndarray, rank: np.ndarray, shape: tuple[int, int], unit: float
    ) -> NearSpots:
        """Of (y, x) `points`. In a crowd only the brightest count, whose `rank` is near 0 of 1."""
        radius = (_BINS + 0.49) * _BIN * unit
        crowding = (2 * radius * np.isfinite(rank).sum()) ** 2 / np.prod(shape)
        some = np.flatnonzero(rank <= np.sqrt(_PAIRS / (crowding + 1)))
        a, b = (some[ends] for ends in pairs_within(points[some], radius))
        scaled = (points / unit).astype(np.float32)
        steps = scaled.take(b, axis=0) - scaled.take(a, axis=0)
        return cls(points / shape, some, a, b, steps, squared(steps) < _APART**2)


class Votes:
    """The steps from each group's spots to the other groups', counted in each part of a tile.

    The groups are rounds or channels. Maps are (group, rows, columns).
    """

    def __init__(self, near: NearSpots, group: np.ndarray, groups: int, allowed: np.ndarray):
        """Count the `allowed` pairs. `group` has a number for each spot."""
        self._near, self._group = near, group
        on = np.flatnonzero(near.together)
        a, b = near.a.take(on), near.b.take(on)
        own, other = np.r_[a, b, near.voters], np.r_[b, a, near.voters]
        members = np.bincount(own * groups + group.take(other), None, len(group) * groups)
        members = members.reshape(-1, groups)
        self._own = members[np.arange(len(group)), group]
        shown = int(np.count_nonzero(np.bincount(group, self._own)))
        voters = np.count_nonzero(self._own) / max(shown, 1)
        side = int(np.clip(np.sqrt(voters / _SPOTS_PER_BLOCK), 1, _MOST_BLOCKS))
        self._shape = groups, 2 * side, 2 * side
        cell = (near.places * 2 * side).astype(int).clip(0, 2 * side - 1)
        self._cell = np.ravel_multi_index((group, *cell.T), self._shape)
        block = np.ravel_multi_index((group, *(cell // 2).T), (groups, side, side))
        others = (np.bincount(own, None, len(group))[:, None] - members).astype(np.float32)
        votes = np.zeros((groups, side, side, 2 * _BINS + 1, 2 * _BINS + 1), np.float32)
        self._bins = np.zeros((2, len(near.a)), np.int32)
        self._weights = np.zeros((2, len(near.a)), np.float32)
        nearby, pairs = np.zeros(len(group)), (near.a, near.b, near.steps, allowed)
        counted = self._bins, self._weights, votes.ravel(), nearby
        _cast_votes(*pairs, group, block, self._own, others, *counted)
        peaks = self._find_peaks(votes)
        score, apart, held = (one.repeat(2, 1).repeat(2, 2) for one in peaks)
        self.score = score
        """The log likelihood ratio of the commonest step, against chance."""
        self.apart = apart
        """Whether that step is too long for spots to be read as one."""
        self.held = held
        """Whether many spots lie on partners all the same: another group may be at fault."""
        self.partnered = np.bincount(np.r_[a, b], self._weights[:, on].ravel(), len(group)) > 0
        """Whether each spot lies on one of another group."""
        self._chance = -np.expm1(-nearby * np.pi * (_APART / ((2 * _BINS + 1) * _BIN)) ** 2)

    def astray(self, score: float) -> np.ndarray:
        """Where spots have their partners only elsewhere, with more evidence than `score`."""
        return self.apart & ~self.held & (self.score > score)

    def divided(self, score: float) -> np.ndarray:
        """Where groups lie in two camps, and no single one is to blame."""
        blamed = widened(self.astray(SUGGESTIVE).max(0, keepdims=True), 2)
        return self.apart & self.held & (self.score > score) & ~blamed

    def holes(self, score: float) -> np.ndarray:
        """Where spots have partners only by chance, though they have elsewhere.

        The other groups' spots must match each other there, or it may only be debris.
        """
        weight = (self._own > 0) / np.maximum(self._own, 1)
        spots, excess = (self._sum(weight * one) for one in (1, self.partnered - self._chance))
        rate = (excess.sum((1, 2)) / (spots.sum((1, 2)) + 1)).clip(0, 0.8)[self._group]
        chance = self._chance + 0.1 * rate
        gain = (chance + (1 - chance) * rate + 1e-9) / (chance + 1e-9)
        evidence = self._sum(weight * np.where(self.partnered, -np.log(gain), -np.log(1 - rate)))
        share = excess.sum((1, 2), keepdims=True).clip(0) / (excess.sum().clip(0) + 1)
        found = np.zeros(self._shape, bool)
        for sigma in (0.8, 1.4, 2.5):  # a few spots may not tell
            gaussian = np.exp(-0.5 * (np.arange(4 * sigma + 0.5) / sigma) ** 2)
            odds, seen = (convolved(one, tuple(gaussian)) for one in (evidence, excess))
            found |= (odds > score) & (seen < 0.5 * (seen.sum(0) - seen) * share / (1 - share))
        return found

    def partner_rate(self, labels: np.ndarray, count: int) -> np.ndarray:
        """For each of `count` labels of spots, the share that has partners beyond chance."""
        voters = np.bincount(labels, self._own > 0, count)
        return np.bincount(labels, self.partnered - self._chance, count) / (voters + 1)

    def likely(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The pairs whose steps stand out: the voter, its partner, and whether they are together.

        Also the probability that each is one object, shared among the object's pairs.
        """
        near, counts, block = (
            self._near,
            self._counts.take(self._bins),
            self._bins // self._counts.shape[1],
        )
        way, pair = kept = np.nonzero((counts > self._lowest.take(block)) & (self._weights > 0))
        posterior = self._weights[kept] * (1 - self._expected[block[kept]] / counts[kept])
        ends = np.array([near.a[pair], near.b[pair]])
        voter, partner = np.where(way, ends[::-1], ends)
        return voter, partner, near.together[pair], posterior.astype(float)

    def at_spots(self, marked: np.ndarray) -> np.ndarray:
        """The value of a map at each spot, for the spot's own group."""
        return marked.take(self._cell)

    def _sum(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._cell, values, np.prod(self._shape)).reshape(self._shape)

    def _find_peaks(self, votes: np.ndarray) -> tuple[np.ndarray, ...]:
        """Each block's `score`, `apart` and `held`, from (group, rows, columns, y, x) votes."""
        shape, bins = votes.shape[:3], votes.shape[-1]
        votes = convolved(votes, (1, 0.5), (1, 2)).reshape(-1, bins, bins)
        counts = self._counts = convolved(votes, (1, 1)).reshape(len(votes), -1)
        around = np.mgrid[-1:2, -1:2].reshape(2, 1, -1)
        each, top = np.arange(len(votes))[:, None], counts.argmax(1)
        best, most = np.array(np.divmod(top, bins))[..., None], counts[each[:, 0], top]
        # Clumps and fibres raise the steps beside a peak too, where true partners do not.
        beside = counts.reshape(votes.shape)[each, *(best + 4 * around).clip(0, bins - 1)]
        mean = votes.reshape(counts.shape) @ np.full(bins**2, 1 / bins**2, np.float32)
        expected = self._expected = np.maximum(9 * mean, np.sort(beside, axis=1)[:, -3]) + 1
        score = poisson_llr(most, expected) / _SHARED
        around = around + best
        peak = votes[each, *around.clip(0, bins - 1)]
        centre = (peak * (around - _BINS)).sum(2) / (peak.sum(1) + 1e-9) * _BIN
        # Where rounds lie in two camps, there are two peaks.
        self._lowest = np.where(score > SUGGESTIVE, (most + expected) / 2, np.inf)
        held = counts[:, bins**2 // 2] > (most + expected) / 2
        return tuple(one.reshape(shape) for one in (score, np.hypot(*centre) > _APART, held))


@kernel(error_model="numpy")
def _cast_votes(
    a: np.ndarray,
    b: np.ndarray,
    steps: np.ndarray,
    allowed: np.ndarray,
    group: np.ndarray,
    block: np.ndarray,
    own: np.ndarray,
    others: np.ndarray,
    bins: np.ndarray,
    weights: np.ndarray,
    votes: np.ndarray,
    nearby: np.ndarray,
) -> None:
    """Let both ends of each allowed pair of two groups vote, and note (2, pairs) bins and weights.

    An object has one vote, however many images it shows in: `own` counts the spots of its group on
    each spot, and (spots, groups) `others` those of any other than that group. `nearby` gets the
    objects around each spot.
    """
    side = 2 * _BINS + 1
    for p in range(len(a)):
        if not allowed[p] or group[a[p]] == group[b[p]]:
            continue
        down, across = (
            int(steps[p, 0] * (1 / _BIN) + side / 2),
            int(steps[p, 1] * (1 / _BIN) + side / 2),
        )
        voter, partner, step = a[p], b[p], down * side + across
        for way in range(2):
            share = 1 / others[partner, group[voter]]
            at, weight = block[voter] * side * side + step, share / own[voter]
            bins[way, p], weights[way, p] = at, weight
            votes[at] += weight
            nearby[voter] += share
            voter, partner, step = partner, voter, side * side - 1 - step
