"""What the nuclei say: which points lie in them, and the cells' first shapes."""

from __future__ import annotations

import numpy as np
from scipy.spatial import KDTree

from napari_stx.methods.assign.learn.ellipsoids import (
    CENTRE,
    DEPTH,
    SIZE,
    STRETCH,
    TERMS,
    Z,
    find_pairs,
)
from napari_stx.methods.assign.learn.ground import Ground
from napari_stx.methods.assign.learn.pairs import Pairs
from napari_stx.methods.assign.seeds import RAYS

# The constants were chosen on simulated sections and sheets, and on one real section.
_FIRST_RADII, _PROBES = (1.8, 4.0), 20_000
_SHIFT, _LOOSE = 1.3, 0.5  # of a cut nucleus's centre, and its deviation, for what is hidden
_TOUCHING = 0.2  # a nucleus so near the outermost molecule is taken as cut
_CORE = 0.7  # of a nucleus's radius
_COLUMN = 5.0  # the log depth of a flat mask's nucleus, which reaches through any section


class NuclearFeatures:
    """Whether a pair lies in the core of its cell's nucleus, or in its rim.

    A molecule is in the nucleus whose mask holds it, and a node in one whose ellipsoid does.
    """

    def __init__(self, ground: Ground) -> None:
        seeds, shape = ground.seeds, np.zeros((len(ground.seeds), TERMS))
        shape[:, CENTRE], shape[:, STRETCH] = seeds.centre, seeds.stretch
        shape[:, SIZE], shape[:, DEPTH] = np.log(seeds.radius), _COLUMN
        np.log(seeds.half_depth / seeds.radius, out=shape[:, DEPTH], where=seeds.half_depth > 0)
        cells = np.arange(len(seeds), dtype=np.int32)
        nucleus = np.full(len(ground), -1, np.int32)
        for reach in (1, (1 + _CORE) / 2, _CORE):  # Where two overlap, the deeper has the node.
            core = find_pairs(ground, shape, reach)
            nucleus[core.point] = core.spread(cells)
        nucleus[: ground.molecules] = ground.nucleus
        self._part = 2 * nucleus + 1
        """Twice its nucleus for a point in a core, and one more in a rim."""
        self._part[core.point[nucleus[core.point] == core.spread(cells)]] -= 1

    def describe(self, pairs: Pairs, cell: np.ndarray, features: np.ndarray) -> None:
        """Fill in the first two `features` of pairs whose rows are these `cell`s."""
        part = self._part.take(pairs.point) - pairs.spread(2 * cell.astype(np.int32))
        features[0], features[1] = part == 0, part == 1


def first_radius(ground: Ground) -> float:
    """About as far from the nearest nucleus as molecules are half as dense as they are beside it.

    From too small a start, the neuropil would take the outer cytoplasm and keep it.
    """
    rows = np.random.default_rng(0).integers(len(ground), size=min(4 * len(ground), _PROBES))
    rows.sort()
    axes = slice(0 if ground.seeds.half_depth.any() else 1, 3)
    distance = KDTree(ground.seeds.centre[:, axes]).query(ground.zyx[rows, axes])[0]
    order = np.argsort(distance)
    distance, is_node = distance[order], rows[order] >= ground.molecules
    beside = is_node[distance < _FIRST_RADII[0]]
    gain = np.cumsum(np.where(is_node, -0.5 * (~beside).sum() / (beside.sum() + 1), 1))
    return float(np.clip(distance[np.argmax(gain >= 0.95 * gain.max())], *_FIRST_RADII))


def nuclear_shapes(ground: Ground) -> tuple[np.ndarray, np.ndarray]:
    """The nuclei as shapes, and how unsure their centres are.

    What a face of the section or the field's edge cuts is larger, and farther out, than it seems.
    """
    seeds, zyx = ground.seeds, ground.zyx[: ground.molecules]
    x, y, left, top = seeds.support[:, :: len(RAYS) // 4].T
    half = np.column_stack([seeds.half_depth, (y + top) / 2, (x + left) / 2])
    low, high = zyx.min(0) + _TOUCHING, zyx.max(0) - _TOUCHING
    low[0], high[0] = np.quantile(zyx[:, 0], [0.02, 0.98])
    side = (seeds.centre + half > high) * 1.0 - (seeds.centre - half < low)
    hidden = (1 - half).clip(0) * (side != 0) * (half > 0)
    shape, sd, whole = np.zeros((len(seeds), TERMS)), np.zeros((len(seeds), TERMS)), 1 - hidden
    shape[:, CENTRE], sd[:, CENTRE] = seeds.centre + _SHIFT * side * hidden, _LOOSE * hidden
    shape[:, SIZE] = np.log(seeds.radius) * whole.min(1)
    shape[:, STRETCH] = seeds.stretch * whole[:, 1:].min(1, keepdims=True) ** 4
    if ground.deep and not seeds.half_depth.any():  # A flat mask says nothing about depth.
        sd[:, Z] = max(zyx[:, 0].std(), 0.3)
    return shape, sd
