"""The search behind `find_domains`, which is also where the mixture models start.

Averages over neighbours find domains but blur them, and make false ones of their borders. Single
cells are sharp but noisy. So each start cuts the averages into too many pieces, and the cells' own
evidence, under a Potts prior, decides which pieces to join and where the borders run.
The starts take the views of the tissue in turn, and the better half in each view vote.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from napari_stx.methods.analyse.domains.features import Features, averaging_graphs
from napari_stx.methods.analyse.domains.mixture import (
    TiedMixture,
    group_means,
    group_sizes,
    memberships,
    merge_best_pair,
    one_hot,
    split,
    ward,
)
from napari_stx.methods.analyse.domains.potts import sweep
from napari_stx.methods.analyse.domains.votes import consensus, keep_domains, tally
from napari_stx.methods.analyse.prepare import Prepared, prepare
from napari_stx.model.tasks import Arrays, run_tasks
from napari_stx.model.work import Work, check_cancelled, track
from napari_stx.numerics.graphs import indicator_matrix
from napari_stx.numerics.neighbours import kd_partition

MOST_CHOSEN = 20
"""The most domains that are chosen unasked."""

_SMOOTHNESS = 6.0
STARTS = 48
_SHARPNESS = 8.0  # turns averaged evidence into memberships
_BLURRING = 0.15  # with less smoothing, borders make no false domains that must be joined
# These three were set on the tissues that guided the design, which the benchmark names.
_RIDGE = 0.05
_PLACES_PER_COMPONENT = 70
_LEAST_EXPLAINED = 0.6  # of what the best start explains of the view that is blind to depth
_LEAST_GAIN = 0.06  # of what the best number of domains gains over none
_PARAMETERS = 20  # what a domain costs in a small tissue, as in the BIC
_MOST_PLACES = 30_000  # above this, the search runs on patches of cells
_STEPS = (2, 4, 8)  # rounds of averaging, which the starts take in turn
_AVERAGES_WEIGHT = 0.5  # against single cells, since neighbours' averages are not independent


class DomainSearch:
    """The moves on one tissue, each of whose places pools `pooled` cells."""

    def __init__(self, tissue: Features, smoothness: float | None, pooled: float = 1) -> None:
        self.tissue, self.pooled = tissue, pooled
        self.smoothness = usual_smoothness(tissue) if smoothness is None else smoothness
        self._leverage = np.einsum("ij,ij->i", tissue.profile, tissue.profile)
        self.averages = TiedMixture(self.averaged(tissue.components, 4), _RIDGE)

    def averaged(self, values: np.ndarray, steps: int) -> np.ndarray:
        """Averages over neighbours, of which patches need fewer rounds."""
        return self.tissue.smoothed(values, steps * self.tissue.smoothing / self.pooled**0.5)

    def evidence(self, members: np.ndarray) -> np.ndarray:
        """For each place, the log of how much likelier its own profile is in each domain.

        This is a linear regression of the labels on the profiles, without the place itself. Unlike
        a Gaussian's, its odds are bounded, so one odd cell cannot outvote its neighbours.
        """
        profile, sizes = self.tissue.profile, group_sizes(members)[:, None] + 1
        own = np.array(members.T, order="C")  # NumPy is slow along short rows.
        fitted = (own.astype(profile.dtype) @ profile) @ profile.T - self._leverage * own
        odds = np.maximum(1 + fitted / sizes, 0.1)
        return (np.log(odds / (sizes.T @ odds / sizes.sum())) * self.pooled**0.25).T

    def mean_field(self, members: np.ndarray, rounds: int) -> np.ndarray:
        """Memberships after some rounds of mean-field EM."""
        members = np.array(members, float, order="C")
        for _ in range(rounds):
            check_cancelled()
            evidence = np.ascontiguousarray(self.evidence(members))
            for _ in range(2):
                sweep(self.tissue.wide, evidence, members, self.smoothness)
        return members

    def redraw_borders(self, members: np.ndarray) -> np.ndarray:
        """Borders from the evidence alone, since the mean field moves them only a little."""
        pooled = self.averaged(self.evidence(members), 3)
        return self.mean_field(memberships(_SHARPNESS * pooled), 1)

    def refine(self, members: np.ndarray) -> np.ndarray:
        """A last fit, on as many components as there are independent averages to support."""
        support = len(members) * self.pooled**0.5 / (_PLACES_PER_COMPONENT * self.tissue.smoothing)
        leading = self.averages.features[:, : max(int(support), members.shape[1] + 4)]
        return self.mean_field(TiedMixture(leading).em(members, 10), 2)

    def score(self, members: np.ndarray) -> float:
        """How good a division is, per place."""
        field = self.evidence(members) + self.smoothness / 4 * (self.tissue.wide @ members)
        own = (members * field).sum() / len(members)
        return float(own + _AVERAGES_WEIGHT * self.averages.score(members))

    def merge_losses(self, members: np.ndarray) -> np.ndarray:
        """About how far `score` would fall if two domains were one, for each pair."""
        profile = self.tissue.profile
        border = members.T @ (self.tissue.wide @ members)
        apart = 0.5 * ward(*group_means(profile, members)) * self.pooled**0.25
        own = (apart - self.smoothness / 4 * (border + border.T)) / len(members)
        return own + _AVERAGES_WEIGHT * self.averages.merge_losses(members)

    def agglomerate(self, members: np.ndarray, count: int) -> Iterator[np.ndarray]:
        """The memberships as domains are joined, two at a time, until there are `count`."""
        yield members
        while members.shape[1] > count:
            members = merge_best_pair(members, self.merge_losses(members))
            if (members.shape[1] - count) % 3 == 0:
                members = self.redraw_borders(members)
            yield members

    def oversegment(self, count: int, turn: int, rng: np.random.Generator) -> np.ndarray:
        """A rough division, by a mixture of averages whose width depends on the turn."""
        averages = TiedMixture(self.averaged(self.tissue.components, _STEPS[turn]), _RIDGE)
        return averages.em(split(averages.features, count, rng), 8)


def usual_smoothness(tissue: Features) -> float:
    """The strength of the Potts prior that suits the tissue."""
    return _SMOOTHNESS * tissue.smoothing**0.5


def divide(
    data: Prepared,
    tissue: Features,
    count: int | None,
    rng: np.random.Generator,
    smoothness: float | None = None,
    starts: int = STARTS,
) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's domain, and the share of the vote for each (cells x domains)."""
    patch, places = _patches(data, tissue)
    pooled = len(tissue) / len(places)
    searches = [DomainSearch(view, smoothness, pooled) for view in places.by_view()[:starts]]
    count = count or _choose_count(places, smoothness, pooled, rng)
    if count == 1:
        return np.zeros(len(tissue), np.intp), np.ones((len(tissue), 1))
    turns = (divmod(start, len(searches)) for start in range(starts))
    jobs = [(searches[view], count, turn % 4, rng.integers(2**31)) for turn, view in turns]
    found = list(run_tasks(_start, jobs, "Finding domains", checkpoint=False))
    best = _voters(found, len(searches), _blind(places))
    # Borders are sharpest in the views of many genes.
    members = consensus(best, rng, partial(_refined, searches[::2]))
    support = tally(best, members)
    if places is not tissue:
        members = _refine_borders(DomainSearch(tissue, smoothness), members[patch])
    return members.argmax(axis=1), support[patch]


def _refined(searches: list[DomainSearch], members: np.ndarray) -> np.ndarray:
    """The memberships after two rounds of fits, each the mean over these views."""
    for _ in range(2):
        agreed = one_hot(members.argmax(axis=1), members.shape[1])
        members = keep_domains(np.mean([one.refine(agreed) for one in searches], 0), agreed)
    return members


def _voters(found: list[Arrays], views: int, blind: Features) -> list[np.ndarray]:
    """The better half of each view's starts, without those whose domains are mostly depth."""
    fits = [group_means(blind.profile, one["members"]) for one in found]
    explained = np.array([sizes @ np.square(means).sum(axis=1) for sizes, means in fits])
    sound, best = explained >= _LEAST_EXPLAINED * explained.max(), []
    for view in range(views):  # Scores compare only within a view.
        own = [found[start] for start in range(view, len(found), views) if sound[start]]
        own.sort(key=lambda one: -one["score"])
        best += [one["members"] for one in own[: (len(own) + 1) // 2]]
    return best


def _blind(tissue: Features) -> Features:
    """The first view without the states, which tell shallow cells from deep ones."""
    return replace(tissue, views=[tissue.components.astype(float)], states=tissue.states[:, :0])


def _refine_borders(cells: DomainSearch, members: np.ndarray) -> np.ndarray:
    """The memberships that cells have from their patches, redrawn cell by cell."""
    for _ in track(range(3), "Refining borders"):
        pooled = cells.averaged(cells.evidence(members) + 0.5 * members, 3)
        members = keep_domains(cells.mean_field(memberships(_SHARPNESS * pooled), 1), members)
    return members


def count_domains(data: Prepared, tissue: Features, rng: np.random.Generator) -> int:
    """The number of domains beyond which one more adds little."""
    places = _patches(data, tissue)[1]
    return _choose_count(places, None, len(tissue) / len(places), rng)


def _choose_count(
    tissue: Features, smoothness: float | None, pooled: float, rng: np.random.Generator
) -> int:
    """Real tissue can always be cut finer, so each domain has a penalty on the score."""
    if not tissue.patterned:
        return 1
    search = DomainSearch(_blind(tissue), smoothness, pooled)
    jobs = [(search, turn, rng.integers(2**31)) for turn in range(len(_STEPS))]
    found = run_tasks(_scores, jobs, "Counting domains", checkpoint=False)
    gains, places = np.mean([one["gains"] for one in found], axis=0), len(tissue)
    chance = _PARAMETERS * tissue.smoothing * np.log(places) / places
    penalty = max(_LEAST_GAIN * gains.max(), chance)
    return 1 + int(np.argmax(gains - penalty * np.arange(len(gains))))


def _scores(search: DomainSearch, turn: int, seed: int) -> Arrays:
    """What one domain, two and so on gain over none."""
    count = min(MOST_CHOSEN + 10, 1 + len(search.tissue) // 25)
    rng = np.random.default_rng(seed)
    if search.tissue.smoothing < _BLURRING:
        # Unsmoothed spots grade into each other, so a mixture gains little from even true layers.
        counts = range(1, min(count, MOST_CHOSEN) + 1)
        fits = (search.mean_field(split(search.averages.features, k, rng), 3) for k in counts)
        scores = [(one * search.evidence(one)).sum() / len(one) for one in fits]
    else:
        merges = search.agglomerate(search.oversegment(count, turn, rng), 1)
        fits = (search.mean_field(one, 1) for one in merges if one.shape[1] <= MOST_CHOSEN)
        scores = [search.score(one) for one in fits][::-1]
    return {"gains": np.array(scores) - scores[0]}


def _start(search: DomainSearch, count: int, turn: int, seed: int) -> Arrays:
    rng = np.random.default_rng(seed)
    if (sharp := search.tissue.smoothing < _BLURRING) or turn == len(_STEPS):
        pieces = split(search.averages.features, count, rng)
        members = search.averages.em(pieces, 10 if sharp else 30)
    else:
        pieces = search.oversegment(count + max(3, count // 2), turn, rng)
        members = deque(search.agglomerate(pieces, count), 1)[0]
    members = search.mean_field(members, 3)
    return {"members": members, "score": np.array(search.score(members))}


def _patches(data: Prepared, tissue: Features) -> tuple[np.ndarray, Features]:
    """Each cell's patch and the tissue of patches; a small tissue is its own."""
    from anndata import AnnData

    if len(tissue) <= _MOST_PLACES:
        return np.arange(len(tissue)), tissue
    size = max(3, len(tissue) / _MOST_PLACES)
    patch, total = np.empty(len(tissue), np.intp), 0
    for cells in data.members:
        parts = int(np.ceil(len(cells) / size))
        patch[cells] = total + kd_partition(data.positions[cells], parts)
        total += parts
    mean = (
        indicator_matrix(patch).multiply(1 / np.bincount(patch)[:, None]).tocsr().astype(np.float32)
    )
    places = AnnData(np.ones((total, 1)), obsm={"spatial": mean @ data.positions})
    places.obs["sample"] = data.samples[np.unique(patch, return_index=True)[1]]
    with Work(workers=1).active():  # what is recorded should describe the cells
        near, wide = averaging_graphs(prepare(places))
    views, states = [mean @ view for view in tissue.views], mean @ tissue.states
    return patch, replace(tissue, views=views, states=states, near=near, wide=wide)
