"""Stitching: register each overlap, fit the stage's axes, and solve by global least squares."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from napari_stx.methods.register.features import shrinkage
from napari_stx.methods.register.intensity import correlate, landmarks
from napari_stx.methods.register.near_points import neighbours
from napari_stx.methods.register.point_sets import vote
from napari_stx.model.work import check_cancelled, passed, stop, track

UNPLACED = "nothing in its overlaps matches its neighbours, so it lies where the stage put it"

_AXES = [np.diag([y, x])[:, ::order] for order in (1, -1) for y in (1.0, -1.0) for x in (1.0, -1.0)]
_SAMPLE = 8
_ENOUGH_SPOTS = 30

Edge = tuple[int, int]


@dataclass(frozen=True, eq=False)
class Outline:
    """What one tile offers to match."""

    name: str
    shape: tuple[int, int]
    spots: np.ndarray  # (spots, 2)
    clear: np.ndarray  # which of them are surely not noise
    thumbnail: np.ndarray


@dataclass(frozen=True, eq=False)
class Placement:
    """Where tiles lie, in pixels."""

    origins: np.ndarray
    doubtful: np.ndarray
    """Whether each tile overlaps others and yet matches none."""
    axes: np.ndarray
    """Takes a (y, x) step of the stage to one on the camera."""
    seams: int
    residual_px: float


def stitch_outlines(outlines: Sequence[Outline], stage: np.ndarray, unit: float) -> Placement:
    """Refine the stage's (y, x) positions on the overlaps."""
    seams = _Seams(outlines, stage, unit)
    axes = seams.find_axes()
    steps: dict[Edge, np.ndarray] = {}
    for _ in range(2):
        tried = axes
        for edge in track([e for e in seams.edges(axes, 0.01) if e not in steps], "Stitching"):
            if (step := seams.measure(edge, axes, 0.06)) is not None:
                steps[edge] = step
        axes = _fit_axes(steps, stage, axes)
        if np.abs(axes - tried).max() < 0.01:
            break
    expected = stage @ axes.T
    origins, errors = _solve(steps, expected)
    trusted = [edge for edge, error in zip(steps, errors, strict=True) if error < 5 * unit]
    rich = [edge for edge in seams.edges(axes, 0.05) if seams.is_rich(edge, axes)]
    _check_seams(rich, trusted, [outline.name for outline in outlines])
    tiles = np.arange(len(stage))
    doubtful = np.isin(tiles, seams.edges(axes, 0.03)) & ~np.isin(tiles, trusted)
    origins -= origins[0]  # so that the first tile needs no resampling
    origins -= np.rint(origins).min(0)
    residual = float(np.sqrt(np.mean(errors[errors < 5 * unit] ** 2))) if trusted else np.nan
    return Placement(origins, doubtful, axes, len(trusted), residual)


def _check_seams(rich: list[Edge], trusted: list[Edge], names: Sequence[str]) -> None:
    """Stop if overlaps with plenty to match show different tissue on their two sides.

    That must hold of most of them, or of two that alone would tie some tiles to the rest.
    """
    from scipy.cluster.hierarchy import DisjointSet

    groups = DisjointSet(range(len(names)))
    for edge in trusted:
        groups.merge(*edge)
    cut = [tile for edge in rich if not groups.connected(*edge) for tile in edge]
    failures = Counter(groups[tile] for tile in cut)
    matched = len(set(rich) & set(trusted))
    seen = f"{matched} of the {len(rich)} overlaps that hold spots match."
    if 2 * matched < len(rich) or max(failures.values(), default=0) > 1:
        worst = max(cut or [0], key=lambda tile: failures[groups[tile]] / groups.subset_size(tile))
        stop(
            "seams",
            f"Only {seen} Some tiles, such as {names[worst]}, do not lie where their positions "
            "say: check which tile each row of --positions names, or the order in --grid.",
        )
    elif rich:
        passed("seams", seen)


class _Seams:
    def __init__(self, outlines: Sequence[Outline], stage: np.ndarray, unit: float) -> None:
        self.outlines, self.stage, self.unit = outlines, stage, unit
        self.shape = np.max([outline.shape for outline in outlines], axis=0)

    def edges(self, axes: np.ndarray, overlap: float) -> list[Edge]:
        """The pairs of tiles that share a side, and at least this fraction of their width."""
        places = self.stage @ axes.T / self.shape
        i, j = neighbours(places, places, 1 - overlap)
        kept = (i < j) & (np.abs(places[i] - places[j]).min(1) < 0.7)
        return sorted(zip(i[kept].tolist(), j[kept].tolist(), strict=True))

    def is_rich(self, edge: Edge, axes: np.ndarray) -> bool:
        """Whether both tiles have many clear spots where they are said to overlap."""
        step = axes @ (self.stage[edge[1]] - self.stage[edge[0]])
        fixed, moving = (self.outlines[index] for index in edge)
        moved = fixed.spots[fixed.clear] - step, moving.spots[moving.clear] + step
        return all(((m > 0) & (m < self.shape)).all(1).sum() >= _ENOUGH_SPOTS for m in moved)

    def find_axes(self) -> np.ndarray:
        """The flip or transposition under which most of the richest seams match, then refined."""
        best: dict[Edge, np.ndarray] = {}
        found, counts = _AXES[0], [len(outline.spots) for outline in self.outlines]
        for axes in _AXES:
            edges = sorted(self.edges(axes, -0.1), key=lambda e: -min(counts[e[0]], counts[e[1]]))
            # Seams in one direction say nothing of the other axis, so take both kinds.
            upright = {e: np.abs(self.stage[e[0]] - self.stage[e[1]]).argmax() for e in edges}
            sample = [
                e for k in (0, 1) for e in [e for e in edges if upright[e] == k][: _SAMPLE // 2]
            ]
            steps = {e: s for e in sample if (s := self.measure(e, axes, 0.25)) is not None}
            if len(steps) > len(best) and len(steps) >= min(2, len(sample)):
                best, found = steps, axes
            if len(steps) == len(sample) > 0:
                break
        return _fit_axes(best, self.stage, found)

    def measure(self, edge: Edge, axes: np.ndarray, reach: float) -> np.ndarray | None:
        """The step from one tile's origin to another's, within `reach` tiles of the stage's."""
        check_cancelled()
        fixed, moving = (self.outlines[index] for index in edge)
        step = axes @ (self.stage[edge[1]] - self.stage[edge[0]])
        radius = max(reach * self.shape.min(), min(24 * self.unit, 0.25 * self.shape.min()))
        match = vote(moving.spots + step, fixed.spots, radius, self.unit)
        if match and match.score > 6 + 5 * match.spread / self.unit:
            step = step + match.matrix[:2, 2]
            i, j = neighbours(moving.spots + step, fixed.spots, 4 * match.spread)
            steps = fixed.spots[j] - moving.spots[i]
            for spread in match.spread * np.array([1, 0.7, 0.5, 0.5]):
                weight = np.exp(-np.square(steps - step).sum(1) / (2 * spread**2)) + 1e-12
                step = weight @ steps / weight.sum()
            return step
        factor = shrinkage(fixed.shape)
        if factor != shrinkage(moving.shape):
            return None
        shift = correlate(moving.thumbnail, fixed.thumbnail, factor, (step, radius))
        if shift is None or _correlation(moving.thumbnail, fixed.thumbnail, shift / factor) < 0.6:
            return None
        found = landmarks(moving.thumbnail, fixed.thumbnail, factor, shift, 0.7)
        if not found:
            return None
        step = np.median(found.fixed - found.moving, axis=0)
        # Nuclei can look alike by chance, which spots in the same overlap would give away.
        placed = moving.spots + step
        shared = placed[((placed > 0) & (placed < fixed.shape)).all(1)]
        near = neighbours(shared, fixed.spots, factor + self.unit)[0]
        return step if len(shared) < 20 or len(np.unique(near)) > len(shared) / 4 else None


def _correlation(moving: np.ndarray, fixed: np.ndarray, shift: np.ndarray) -> float:
    """The correlation of two thumbnails over their overlap; 0 if that is too thin to tell."""
    step = np.rint(shift).astype(int)
    low, high = np.maximum(step, 0), np.minimum(fixed.shape, moving.shape + step)
    if (high - low).min() < 12:
        return 0.0
    a = fixed[tuple(map(slice, low, high))] - 128.0
    b = moving[tuple(map(slice, low - step, high - step))] - 128.0
    return float((a * b).sum() / (np.linalg.norm(a) * np.linalg.norm(b) + 1e-9))


def _fit_axes(steps: dict[Edge, np.ndarray], stage: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """Correct the axes for a small rotation or scale, by reweighted least squares."""
    if not steps:
        return axes
    first, second = np.transpose(list(steps))
    moved, seen = stage[second] - stage[first], np.array(list(steps.values()))
    fitted, ridge = axes, 0.02 * np.mean(moved**2) + 1e-6
    for _ in range(8):
        errors = np.linalg.norm(seen - moved @ fitted.T, axis=1)
        weighted = moved.T / (1 + (errors / (2 * np.median(errors) + 1)) ** 2)
        normal = weighted @ moved + ridge * np.eye(2)
        fitted = fitted + np.linalg.solve(normal, weighted @ (seen - moved @ fitted.T)).T
    return fitted


def _solve(steps: dict[Edge, np.ndarray], expected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Origins that agree with the steps, or else with the stage; and each step's error."""
    if not steps:
        return expected.copy(), np.zeros(0)
    from scipy import sparse
    from scipy.sparse.linalg import spsolve

    ends = np.array(list(steps))
    rows = np.repeat(np.arange(len(ends)), 2)
    signs = np.tile([-1.0, 1.0], len(ends))
    incidence = sparse.csr_array((signs, (rows, ends.ravel())), (len(ends), len(expected)))
    wanted = np.array(list(steps.values())) - incidence @ expected
    errors = np.linalg.norm(wanted, axis=1)
    # Starting from the stage lets it decide between seams that contradict each other.
    for scale in np.geomspace(2 * np.median(errors) + 1, 1, 8):
        weighted = incidence.T @ sparse.diags_array(1 / (1 + (errors / scale) ** 2))
        normal = weighted @ incidence + 1e-6 * sparse.eye_array(len(expected))
        moves = spsolve(normal.tocsc(), weighted @ wanted)
        errors = np.linalg.norm(incidence @ moves - wanted, axis=1)
    return expected + moves, errors
