"""Leading a fit into the parts of a tile that it has missed, and marking those that it still does.

Where tissue has moved further than the fit reaches, the deformation clings to chance pairs and
leaves a hole with steep walls. Such a hole is bridged from the sound parts around it, and then
follows the spots' votes.
"""

from __future__ import annotations

from copy import deepcopy
from dataclasses import dataclass
from itertools import compress

import numpy as np

from napari_stx.methods.register.blocks import widened
from napari_stx.methods.register.bundle_adjustment import BundleAdjustment, Pairs
from napari_stx.methods.register.local_votes import CERTAIN, SUGGESTIVE, NearSpots, Votes
from napari_stx.methods.register.point_sets import squared
from napari_stx.model.work import check_cancelled
from napari_stx.numerics.side_by_side import side_by_side

_BENT = 2.5  # units: a lesser deformation is within the fit's reach, and leaves no holes
_WIDE = 6  # units: the spread from which a last fit starts, to reach across a hole
_SEARCH = 5  # the log of how many steps a peak is chosen among, which a hole need not outdo
_SLIDING = 3  # units by which the brightest point of a smear may differ between images
_FEW_CELLS = 3  # of the votes' maps: chance marks one or two
_STRAY = 0.05  # of the spots that match across rounds: a channel that has less matches no other


@dataclass(frozen=True, eq=False)
class Survey:
    """The votes on a fit as it stands."""

    rounds: Votes
    channels: Votes
    bent: np.ndarray
    """(round, 1, 1): whether it is deformed enough to have holes."""

    @classmethod
    def of(cls, fit: BundleAdjustment) -> Survey:
        check_cancelled()
        model, image = fit.model, fit.image[: fit.spots]
        rank = np.where(fit.is_bead & fit.on_signal[fit.round], np.inf, fit.rank)[: fit.spots]
        near = NearSpots.of(fit.placed[: fit.spots], rank, model.shape, fit.unit)
        allowed = fit.allowed.take(fit.image_pair(near.a, near.b))
        allowed &= ~_dirt(fit, near)
        bent = [np.hypot(*field.shifts).max() > _BENT * fit.unit for field in fit.deformations]
        rounds, channels = side_by_side(
            lambda group: Votes(near, group[image], group.max() + 1, allowed),
            (model.round_of, model.channel_of),
        )
        return cls(rounds, channels, np.reshape(bent, (-1, 1, 1)))

    def missed(self, score: float) -> np.ndarray:
        """The (round, rows, columns) parts whose spots miss their partners."""
        holes = self.bent.any() and self.rounds.holes(score - _SEARCH) & self.bent
        return self.rounds.astray(score) | self.rounds.divided(score) | holes

    def trouble(self) -> int:
        """How many of the votes' cells are amiss, if more than by chance."""
        cells = int(self.missed(SUGGESTIVE).sum() + self.channels.astray(CERTAIN).sum())
        return cells * (cells >= _FEW_CELLS)

    def unfollowed(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each round and each channel, which (y, x) shares of the tile are still misaligned."""
        found = []
        for votes, sure, likely in (
            (self.rounds, self.missed(CERTAIN), self.missed(SUGGESTIVE)),
            (self.channels, self.channels.astray(CERTAIN), self.channels.apart),
        ):
            marked = widened(widened(sure, 8, likely | (votes.score < SUGGESTIVE)), 1)
            side = marked.shape[1]
            found.append(marked[:, *(places * side).astype(int).clip(0, side - 1).T])
        return found[0], found[1]

    def patchy_channels(self, fit: BundleAdjustment) -> set[str]:
        """The channels that match others in one patch only, as under a magnification not found."""
        names, channel = fit.model.channels, fit.model.channel_of[fit.image[: fit.spots]]
        across, within = (v.partner_rate(channel, len(names)) for v in (self.channels, self.rounds))
        patchy = (across < _STRAY * within) & (self.channels.score > SUGGESTIVE).any((1, 2))
        return set(compress(names, patchy)) & set(list(fit.start.colours)[1:])

    def pairs(self, unit: float) -> Pairs:
        """The pairs that the votes speak for, without those on the walls of holes."""
        likely = zip(self.rounds.likely(), self.channels.likely(), strict=True)
        a, b, together, posterior = map(np.concatenate, likely)
        wall = self.rounds.at_spots(widened(self.missed(SUGGESTIVE), 2))
        led = self.rounds.at_spots(self.rounds.apart)[a] & ~together
        kept = led | ~(wall[a] | wall[b])
        return Pairs(a[kept], b[kept], posterior[kept], posterior[kept] / unit**2)


def repair(fit: BundleAdjustment, deform: bool, codes: np.ndarray | None) -> Survey:
    """Refit for as long as that mends anything, and give the last votes."""
    survey, least = Survey.of(fit), np.inf
    for _ in range(3):
        if not 0 < survey.trouble() < 0.8 * least:
            break
        least = survey.trouble()
        for step in range(6):
            for index in np.flatnonzero(survey.missed(SUGGESTIVE).any((1, 2))):
                fit.deformations[index].stiffen()
            pairs = survey.pairs(fit.unit)
            for sweep in range(3):
                fit.step(pairs, deform, tune=sweep == 1, spread=2 * fit.unit)
            before, survey = survey.trouble(), Survey.of(fit)
            # A bridge first loosens the walls of its hole, which then looks larger.
            if not survey.trouble() or (step > 2 and survey.trouble() >= before):
                break
        fit.spread = max(fit.spread, 1.5 * fit.unit)
        fit.run(deform, codes)
        survey = Survey.of(fit)
    return survey


def refit_widely(
    fit: BundleAdjustment, survey: Survey, codes: np.ndarray | None
) -> tuple[BundleAdjustment, Survey]:
    """If holes remain in bent rounds, fit again with a far longer reach, and keep the better."""
    holed = np.flatnonzero((survey.missed(SUGGESTIVE) & survey.bent).any((1, 2)))
    if not (survey.trouble() and len(holed)):
        return fit, survey
    wide = deepcopy(fit)
    for index in holed:
        wide.deformations[index].stiffen()
    wide.spread = _WIDE * fit.unit
    wide.run(True, codes)
    votes = repair(wide, True, codes)
    gained = votes.rounds.partnered.sum() > survey.rounds.partnered.sum()
    return (wide, votes) if gained and 2 * votes.trouble() < survey.trouble() else (fit, survey)


def _dirt(fit: BundleAdjustment, near: NearSpots) -> np.ndarray:
    """The pairs that stay near one place on the camera, unless the tissue mostly does so too."""
    raw = (fit.raw / fit.unit).astype(np.float32)
    squares = squared(raw.take(near.b, axis=0) - raw.take(near.a, axis=0))
    on = np.flatnonzero(near.together)
    matched = on[fit.round[near.a[on]] != fit.round[near.b[on]]]
    has_moved = 2 * np.count_nonzero(squares[matched] > 1) > len(matched)
    return (squares < _SLIDING**2) & ~near.together & has_moved
