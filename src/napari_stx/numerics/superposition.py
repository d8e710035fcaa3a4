"""Whether groups of points are separate tissues on the same coordinates, by pair correlation.

Cells of one tissue keep their distance, and its molecules gather in its cells. Two tissues know
nothing of each other, so the correlation across them is flat. Across cell types, planes or random
labels it is not. The limits lie between those cases, and were checked on STARmap, MERFISH, IMC,
Xenium and Visium tables.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from scipy.spatial import KDTree
from scipy.special import pdtr

Verdict = Literal["apart", "one tissue", "unlikely", "unknown", "likely", "tissues"]
"""Groups that are "apart" do not overlap. The others do."""

_THINNED, _WINDOWS, _WINDOW_POINTS, _PROBES = 400_000, 3, 12_000, 3000
_OVERLAP = 0.2  # of a group's points, with another group's nearer than their own usually are
_CHANCE = 1e-5
_GATHERED = 0.2  # how much denser close neighbours are; real molecules have 0.3 to 1.5


class Windows(NamedTuple):
    """The rows in a few windows of a table."""

    rows: np.ndarray
    inner: np.ndarray
    """Which of those are far from the windows' edges."""


def sample_windows(places: np.ndarray, *, thin: bool) -> Windows:
    """Windows of all points or, with `thin`, of a random share of them."""
    rng, rows = np.random.default_rng(0), np.arange(len(places))
    if thin and len(rows) > _THINNED:
        rows = np.sort(rng.choice(len(rows), _THINNED, replace=False))
    if not len(rows):
        return Windows(rows, rows > 0)
    xy, small = places[rows, :2], len(rows) <= _WINDOWS * _WINDOW_POINTS
    size = len(rows) if small else _WINDOW_POINTS
    held, inner = np.zeros((2, len(rows)), bool)
    for centre in [np.median(xy, axis=0)] if small else rng.choice(xy, _WINDOWS):
        order = np.argpartition(np.maximum(*abs(xy - centre).T), (size // 3, size - 1))
        held[order[:size]] = inner[order[: size // 3]] = True
    return Windows(rows[held], inner[held])


def combined(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """A code from 0 for each pair of codes."""
    return pd.factorize(first.astype(np.int64) * (int(second.max(initial=0)) + 1) + second)[0]


class _Groups:
    """Points that are neighbours only within their group."""

    def __init__(self, places: np.ndarray, group: np.ndarray, probes: np.ndarray) -> None:
        self.points = np.column_stack([places, group * 100 * (np.ptp(places) + 1)])
        self.tree = KDTree(self.points, balanced_tree=False)
        self.probes = probes

    def spacing(self) -> float:
        """The median distance to the nearest neighbour."""
        return float(np.median(self.tree.query(self.points[self.probes], [2])[0]))

    def near(self, radius: float) -> np.ndarray:
        """How many others lie within `radius` of each probe."""
        return self.tree.query_ball_point(self.points[self.probes], radius, return_length=True) - 1

    def gathered(self, radius: float, group: np.ndarray) -> int:
        """In how many groups points are denser within `radius` of each other than around."""
        close, far = (np.bincount(group[self.probes], self.near(r)) for r in (radius, 4 * radius))
        return int((16 * close > (1 + _GATHERED * 0.75) * far).sum())

    def pairs(self, *radii: float) -> np.ndarray:
        """The sums of `near`."""
        probes = KDTree(self.points[self.probes])
        return probes.count_neighbors(self.tree, radii) - len(self.probes)


@dataclass(frozen=True)
class Evidence:
    """What the pairs of points say of one way to group them."""

    verdict: Verdict
    contrast: float = 1.0
    """The lower, the more the groups behave as tissues; 1 is not at all."""
    overlap: float = 0.0
    """The share of a usual group's points that lie among another group's."""


class Superposition:
    """Cells, or molecules with their `gene`, whose known samples are the codes `sample`."""

    def __init__(
        self, places: np.ndarray, inner: np.ndarray, sample: np.ndarray, gene: np.ndarray | None
    ) -> None:
        self.places, self.sample, self.gene = places - places.min(0), sample, gene
        # Molecules are compared over distances at which a window's edge would matter.
        rows = np.flatnonzero(inner | (gene is None))
        self.probes = np.random.default_rng(0).permutation(rows)[:_PROBES]
        self.pooled = self._groups(sample)

    def _groups(self, group: np.ndarray) -> _Groups:
        return _Groups(self.places, group, self.probes)

    def judge(self, codes: np.ndarray, *, ordered: bool = False) -> Evidence:
        """Weigh a grouping. Codes that are `ordered` may number the planes of one volume."""
        found = self._judge(self.pooled, self.sample, codes)
        if ordered and found.verdict not in ("apart", "one tissue") and codes.max() > 2:
            # Successive planes cut through the same cells.
            twos = combined(self.sample, codes // 2)
            if self._judge(self._groups(twos), twos, codes).verdict == "one tissue":
                return Evidence("one tissue")
        return found

    def _judge(self, pooled: _Groups, sample: np.ndarray, codes: np.ndarray) -> Evidence:
        group = combined(sample, codes)
        own = self._groups(group)
        spacing = own.spacing()
        widths = pd.DataFrame(self.places[:, :2]).groupby(group).std().min(axis=1).to_numpy()
        reach = spacing * (1.01 if self.gene is None else 6)  # molecules leave gaps between cells
        if not 0 < reach < np.median(np.nan_to_num(widths)[group]):
            return Evidence("apart")  # the rows of a lattice, or the molecules of single cells
        among = pd.Series(pooled.near(reach) > own.near(reach))
        shares = among.groupby(group[own.probes]).agg(["mean", "size"])
        if not (shares["mean"] - 0.5 / np.sqrt(shares["size"]) > _OVERLAP).any():
            return Evidence("apart")
        same = own.pairs(spacing / 2, 2 * spacing)
        across = pooled.pairs(spacing / 2, 2 * spacing) - same
        flat = across[1] / 4 ** self.places.shape[1]  # the close pairs of independent points
        if self.gene is not None:
            verdict, contrast = self._molecules(sample, group)
            # In one image, no two molecules are closer than the optics resolve.
            shun = across[0] < 0.7 * flat and pdtr(across[0], flat) < _CHANCE
            return Evidence("one tissue" if shun else verdict, contrast, among.mean())
        expected = same[1] * across[0] / max(across[1], 1)
        contrast = (same[0] + 1) / (expected + 1)
        if contrast < 0.5 and pdtr(same[0], expected) < _CHANCE and across[0] > 0.7 * flat:
            return Evidence("tissues", contrast, among.mean())
        close, far = pooled.pairs(*np.multiply(pooled.spacing(), (0.5, 2)))
        flat = far / 4 ** self.places.shape[1]
        spaced = close < 0.5 * flat and pdtr(close, flat) < _CHANCE
        return Evidence("one tissue" if spaced else "unknown", contrast, among.mean())

    def _molecules(self, sample: np.ndarray, group: np.ndarray) -> tuple[Verdict, float]:
        """Compare how molecules gather within the groups and across them, at several scales."""
        assert self.gene is not None
        contrasts, scales = [], []
        for gene, spacings in ((0 * self.gene, (2, 4, 8)), (self.gene, (1, 2, 4))):
            own, pooled = (self._groups(combined(one, gene)) for one in (group, sample))
            radii = np.multiply(own.spacing(), spacings)
            for radius in radii[(radii > 0) & (radii < np.ptp(self.places) / 25)]:
                same = own.pairs(radius, 4 * radius)
                across = pooled.pairs(radius, 4 * radius) - same
                if min(same[1], across[1]) < 16 * 200:  # too few close pairs to see a fifth more
                    continue
                within, between = (16 * close / far - 1 for close, far in (same, across))
                if within > _GATHERED:
                    contrasts.append(between / within)
                    scales.append((own, radius))
        by_gene = self._gene_contrast(sample, group)
        if by_gene > 0.5:
            return "one tissue", 1.0
        if not contrasts:
            return "unknown", 1.0
        contrast = float(np.median(contrasts))
        # Stray molecules are independent of cells too, but do not gather themselves.
        gathered = (own.gathered(radius, group) > 1 for own, radius in scales)
        if -0.2 < contrast < 0.5:
            if 2 * sum(gathered) <= len(scales):
                return "unlikely", abs(contrast)
            return ("tissues" if by_gene < 0.33 else "likely"), abs(contrast)
        # Molecules of two cell types, or of nucleus and cytoplasm, shun each other.
        return ("unknown" if -0.2 < contrast < 0.7 else "one tissue"), abs(contrast)

    def _gene_contrast(self, sample: np.ndarray, group: np.ndarray) -> float:
        """How far close molecules agree in gene across groups, over within; NaN if they do not.

        It is 1 for a nucleus and its cytoplasm, which seen from above are independent in density.
        """
        assert self.gene is not None
        sets = (group, sample, combined(group, self.gene), combined(sample, self.gene))
        own, pooled, own_gene, pooled_gene = map(self._groups, sets)
        far = np.ptp(self.places) / 6
        radii = min(own.spacing() * 8, far / 4), far
        same, same_gene = own.pairs(*radii), own_gene.pairs(*radii)
        across, across_gene = pooled.pairs(*radii) - same, pooled_gene.pairs(*radii) - same_gene
        if min(same_gene.min(), across_gene.min()) < 100:
            return np.nan
        within, between = (
            np.divide(*share) - 1 for share in (same_gene / same, across_gene / across)
        )
        return float(between / within) if within > 0.1 else np.nan
