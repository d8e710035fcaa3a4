"""The points on which `learn_cells` fits a patch: its molecules, and nodes that stand for space.

A Poisson process's likelihood holds the integral of its intensity, which is summed over the nodes.
Lengths are in units of the usual nucleus's radius, and a node is the unit of volume.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import cv2
import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from napari_stx.methods.assign.seeds import Points, Seeds

BLOCK = 2.0
"""The side of the squares by which points are sorted."""
_AROUND = 3  # blocks; the ground reaches so far from any nucleus or crowd
_CROWD = 5  # molecules in a block
_STEP = (0.4, 0.55)  # between nodes; the more molecules a cell has, the finer
_LAYER = 1.0  # the greatest step between nodes along z
_THICKEST = 4  # over a flat mask, lest z in another unit shred the cells


@dataclass(frozen=True, eq=False)
class Frame:
    """From the slide to a patch's coordinates, in which wide empty bands are narrowed.

    Wells therefore fit alike however far apart they lie.
    """

    unit: np.ndarray
    """The slide's length of one step along z, y and x."""
    knots: tuple[tuple[np.ndarray, np.ndarray], ...]
    """For each axis, rising places on the slide and in the patch, between which it is linear."""

    @classmethod
    def around(cls, zyx: np.ndarray, unit: np.ndarray, widest: float) -> Frame:
        """The frame of these places, with no band wider than `widest` left in y or x."""
        knots = []
        for along, step, most in zip(zyx.T, unit, (np.inf, widest, widest), strict=True):
            ordered = np.sort(along)
            wide = np.flatnonzero(np.diff(ordered) > most * step)
            margin = min(most, widest) * step / 2
            ends = np.column_stack([ordered[np.r_[0, wide + 1]], ordered[np.r_[wide, -1]]])
            ends += (-margin, margin)
            lengths = np.diff(ends, prepend=ends[:, :1]).ravel()
            knots.append((ends.ravel(), np.cumsum(lengths) / step))
        return cls(unit, tuple(knots))

    def to_patch(self, zyx: np.ndarray) -> np.ndarray:
        """Places (points, 3) on the slide, in the patch."""
        return np.array([np.interp(zyx[:, i], *self.knots[i]) for i in range(3)]).T

    def to_slide(self, zyx: np.ndarray) -> np.ndarray:
        """The reverse."""
        return np.column_stack([np.interp(zyx[:, i], *self.knots[i][::-1]) for i in range(3)])


@dataclass(frozen=True, eq=False)
class Ground:
    """Molecules and then nodes, both in the order of their blocks."""

    zyx: np.ndarray  # (points, 3), column by column
    block: np.ndarray  # (points,)
    gene: np.ndarray  # (molecules,)
    nucleus: np.ndarray  # (molecules,): the seed whose mask holds it, or -1
    source: np.ndarray  # (molecules,): its index among those given
    genes: int
    table: np.ndarray  # (rows, columns): the block there, or -1
    places: np.ndarray  # (blocks, 2): their rows and columns
    starts: np.ndarray  # (2, rows, columns + 1): the first molecule and node from there on
    seeds: Seeds
    """The nuclei, in the patch's coordinates."""
    frame: Frame
    deep: bool
    node_volume: float
    """An area, if the patch is flat."""

    def __len__(self) -> int:
        return len(self.block)

    @property
    def molecules(self) -> int:
        """How many of the points are molecules."""
        return len(self.gene)


def smoothing(places: np.ndarray, sigma: float) -> sparse.csr_array:
    """Gaussian weights between the blocks at these `places`, with 1 on the diagonal."""
    tree = KDTree(places * BLOCK)
    pairs = tree.sparse_distance_matrix(tree, 2.3 * sigma, output_type="ndarray")
    weights = np.exp(-0.5 * (pairs["v"] / sigma) ** 2).astype(np.float32)
    return sparse.csr_array((weights, (pairs["i"], pairs["j"])), (len(places),) * 2)


def lay_ground(points: Points, nucleus: np.ndarray, seeds: Seeds) -> Ground:
    """The ground near nuclei and crowds of molecules. Lone molecules beyond it are left out."""
    radius, deep = seeds.usual_radius, bool(np.ptp(points.zyx[:, 0]))
    unit = np.array([_depth_unit(seeds, points.zyx[:, 0]), radius, radius])
    frame = Frame.around(np.vstack([points.zyx, seeds.centre]), unit, 8 * _AROUND * BLOCK)
    zyx, centre = frame.to_patch(points.zyx), frame.to_patch(seeds.centre)
    lengths = {"radius": seeds.radius / radius, "support": seeds.support / radius}
    seeds = replace(seeds, centre=centre, half_depth=seeds.half_depth / unit[0], **lengths)
    table, places = _blocks(zyx, centre)
    block = table[*block_at(zyx).T]
    source = np.flatnonzero(block >= 0)
    source = source[_order(block[source])]
    zyx, block = zyx[source], block[source]
    step = float(np.clip(4 / np.sqrt(len(source) / len(seeds) + 1), *_STEP))
    nodes, node_block, volume = _nodes(zyx, block, centre, places, step)
    sizes = np.zeros((2, table.shape[0], table.shape[1] + 1), np.int64)
    sizes[:, *places.T] = [np.bincount(one, minlength=len(places)) for one in (block, node_block)]
    used = np.bincount(points.gene[source], minlength=1) > 0
    return Ground(
        zyx=np.concatenate([zyx.T, nodes.T], 1, dtype=np.float32).copy().T,
        block=np.concatenate([block, node_block]).astype(np.uint32),
        gene=(np.cumsum(used) - 1).astype(np.uint32)[points.gene[source]],
        nucleus=nucleus[source],
        source=source,
        genes=int(used.sum()),
        table=table,
        places=places,
        starts=sizes.cumsum().reshape(sizes.shape) - sizes,
        seeds=seeds,
        frame=frame,
        deep=deep,
        node_volume=volume,
    )


def block_at(zyx: np.ndarray, side: float = BLOCK) -> np.ndarray:
    """The row and column of each place in the patch."""
    return (zyx[:, 1:] / side).astype(np.int64)


def _order(block: np.ndarray) -> np.ndarray:
    """NumPy sorts small whole numbers by radix, which is far faster."""
    return np.argsort(block.astype(np.min_scalar_type(block.max(initial=0))), kind="stable")


def _depth_unit(seeds: Seeds, z: np.ndarray) -> float:
    """The usual half depth of a nucleus, or more if the section is so thin that it cuts them."""
    thickness = float(np.ptp(np.quantile(z, [0.01, 0.99])))
    if not seeds.half_depth.any():
        return max(seeds.usual_radius, thickness / _THICKEST)
    half = float(np.quantile(seeds.half_depth, 0.75))
    return half * (2 if thickness < 2 * half else 1)


def _blocks(zyx: np.ndarray, centre: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    at, seeded = block_at(zyx), block_at(centre)
    shape = np.maximum(at.max(0), seeded.max(0)) + _AROUND + 1
    crowded = np.bincount(np.ravel_multi_index(at.T, shape), minlength=shape.prod()) >= _CROWD
    middles = crowded.reshape(shape).view(np.uint8)
    middles[*seeded.T] = 1
    near = cv2.dilate(middles, np.ones((2 * _AROUND + 1,) * 2, np.uint8)) > 0
    table = np.full(shape, -1, np.int32)
    table[near] = np.arange(near.sum())
    return table, np.argwhere(near)


def _nodes(
    zyx: np.ndarray, block: np.ndarray, centre: np.ndarray, places: np.ndarray, step: float
) -> tuple[np.ndarray, np.ndarray, float]:
    """An even grid over the imaged part of the blocks, its blocks, and the volume of a node.

    Its depths are quantiles of the molecules' own. It so follows the section's faces, imaged
    planes that lie apart, and detection that fades with depth.
    """
    across = round(BLOCK / step)
    within = (np.indices((across, across)).reshape(2, -1).T + 0.5) / across
    flat = ((places[:, None] + within) * BLOCK).reshape(-1, 2)
    inside = np.ones(len(flat), bool)
    for axis in (1, 2):
        seen, along = np.r_[zyx[:, axis], centre[:, axis]], flat[:, axis - 1]
        inside &= (along >= seen.min()) & (along <= seen.max())
    flat, area = flat.compress(inside, 0), (BLOCK / across) ** 2
    own = np.flatnonzero(inside) // across**2
    if not len(zyx) or not np.ptp(zyx[:, 0]):
        return np.column_stack([np.full(len(flat), centre[0, 0]), flat]), own, area
    level = _level(zyx[:, 0], block, places)
    depths = np.sort(zyx[:, 0] - level[block])
    thickness = max(float(np.ptp(np.quantile(depths, [0.01, 0.99]))), _LAYER / 2)
    layers = int(np.ceil(thickness / _LAYER))
    # Staggered depths see a thin section as well as many planes would.
    row, column = (flat * across / BLOCK).astype(int).T
    offset = (row * 0.7548776662 + column * 0.5698402910) % 1
    z = depths[((offset + np.arange(layers)[:, None]) / layers * len(depths)).astype(int)]
    nodes = np.column_stack([(z + level[own]).T.ravel(), flat.repeat(layers, 0)])
    return nodes, own.repeat(layers), area * thickness / layers


def _level(z: np.ndarray, block: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The height of the section in each block if it is tilted or wavy, or else 0."""
    weights, z = smoothing(places, 2 * BLOCK), z - z.mean()
    sums, count = (weights @ np.bincount(block, one, len(places)) for one in (z, None))
    level = sums / (count + 1)
    return level * (level[block].var() > 0.25 * z.var())
