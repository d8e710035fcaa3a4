"""What the methods that work from molecules start with: points, and the nuclei among them."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from napari_stx.model.errors import InputError
from napari_stx.model.labels import check_labels, labels_at, map_chunks
from napari_stx.model.molecule_table import MoleculeTable
from napari_stx.model.raster import Array, Masks, Raster, as_masks, load
from napari_stx.model.runs import encode
from napari_stx.model.tasks import Arrays
from napari_stx.numerics.mask_placement import misplacement

if TYPE_CHECKING:
    from scipy.spatial import KDTree

ANGLES = np.linspace(0, 2 * np.pi, 32, endpoint=False)
RAYS = np.column_stack([np.sin(ANGLES), np.cos(ANGLES)])
"""The (y, x) directions in which a cell's extent is measured."""
POINT_COLUMNS = ("z", "y", "x", "gene", "rejected")
"""What `usable_points` reads."""


@dataclass(frozen=True, eq=False)
class Points:
    """The calls that pass and have a position."""

    rows: np.ndarray
    """Their rows in the molecule table."""
    zyx: np.ndarray
    """(points, 3); z is 0 throughout where depth is not used."""
    gene: np.ndarray
    """Indices into `genes`, which include the controls."""
    genes: pd.Index

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def tree(self) -> KDTree:
        """For finding their neighbours."""
        from scipy.spatial import KDTree

        return KDTree(self.zyx)

    def __getitem__(self, index: Any) -> Points:
        return Points(self.rows[index], self.zyx[index], self.gene[index], self.genes)


def usable_points(molecules: pd.DataFrame, *, deep: bool) -> Points:
    """The points of a table from `as_molecules`, with their depth only if `deep`."""
    gene = molecules["gene"].cat.codes.to_numpy()
    usable = (molecules["rejected"] == "").to_numpy() & (gene >= 0)
    axes = "zyx" if deep else "yx"
    for axis in axes:
        usable &= np.isfinite(molecules[axis].to_numpy())
    rows = np.flatnonzero(usable)
    zyx = np.zeros((len(rows), 3))
    for axis in axes:
        zyx[:, "zyx".index(axis)] = molecules[axis].to_numpy()[rows]
    return Points(rows, zyx, gene[rows].astype(np.int32), molecules["gene"].cat.categories)


@dataclass(frozen=True, eq=False)
class Seeds:
    """Labelled objects, in order of id. Shapes are those of their projections along z."""

    id: np.ndarray
    centre: np.ndarray
    """(z, y, x); z is 0 where depth is not used."""
    radius: np.ndarray
    """That of the disc of equal area."""
    stretch: np.ndarray
    """The log of the long axis over the radius, times the cosine and sine of twice its angle."""
    half_depth: np.ndarray
    """0 where depth is not used."""
    support: np.ndarray
    """(seeds, rays): the support function, or how far each reaches along each of the `RAYS`."""

    def __len__(self) -> int:
        return len(self.id)

    @property
    def usual_radius(self) -> float:
        """The median radius, with less weight on specks."""
        return float(np.quantile(self.radius, 0.5, weights=self.radius, method="inverted_cdf"))

    def __getitem__(self, index: Any) -> Seeds:
        return Seeds(*(getattr(self, field.name)[index] for field in fields(self)))

    def __add__(self, other: Seeds) -> Seeds:
        pairs = ((getattr(self, field.name), getattr(other, field.name)) for field in fields(self))
        return Seeds(*map(np.concatenate, pairs))


def checked_masks(molecules: pd.DataFrame | MoleculeTable, masks: Masks | Raster | Array) -> Masks:
    """The masks, laid on the molecules. Stops if they are no labels, or cannot be laid there."""
    plain, placed = not isinstance(masks, Masks | Raster), as_masks(masks)
    placed = Masks(*(raster and _as_labels(raster) for raster in vars(placed).values()))
    labels = placed.widest
    if len(molecules) < 100:
        return placed
    yx = MoleculeTable.of(molecules).sample(100_000, ["y", "x"])
    shares = (yx - labels.origin_um) / labels.pixel_um / labels.data.shape[-2:]
    high = shares.quantile(0.995).to_numpy()
    scale = high.max() * labels.pixel_um
    if plain and (high.max() < 0.7 or high.min() > 1.4):
        raise InputError(
            f"The molecules span {scale:.3g} times the label image: if that is its pixel size, "
            f"pass Raster(labels, pixel_um={scale:.3g}), or else Raster(labels)."
        )
    spanned = high.min() > 1.4 or (high.max() < 0.7 and high.min() > 0.9 * high.max())
    if move := misplacement(labels, molecules, high.max() if spanned else None):
        return Masks(*(raster and move.raster(raster) for raster in vars(placed).values()))
    return placed


def _as_labels(raster: Raster) -> Raster:
    """Whole numbers, and flat if there is one plane. A black and white mask is split in pieces."""
    data = raster.data
    data = data[0] if data.ndim == 3 and len(data) == 1 else data
    if data.dtype.kind == "b":
        from scipy import ndimage

        data = ndimage.label(load(data))[0]
    elif data.dtype.kind == "f":
        if ((data := load(data)) % 1 != 0).any():
            raise InputError("The masks are not labels: give 0 for background and a number a cell.")
        data = data.astype(np.int64)
    if isinstance(data, np.ndarray):
        from napari_stx.numerics.instance_labels import as_instances

        data = as_instances(data, "The mask")
    else:  # Lazy masks come from a segmentation, or were judged when they were opened.
        check_labels(data, "The mask")
    return raster if data is raster.data else replace(raster, data=data, coarser=())


def has_depth(labels: Raster, molecules: pd.DataFrame) -> bool:
    """Whether both the mask and the molecules have depth."""
    volume = labels.data.ndim == 3 and labels.data.shape[0] > 1
    return volume and bool(molecules["z"].max() > molecules["z"].min())


def seeded_points(molecules: pd.DataFrame, labels: Raster) -> tuple[Points, Seeds, np.ndarray]:
    """The usable points, the labelled objects, and the index of the one under each point, or -1."""
    deep = has_depth(labels, molecules)
    seeds, points = measure_seeds(labels, deep=deep), usable_points(molecules, deep=deep)
    seed_index = labels_at(labels, molecules)[points.rows]
    return points, seeds, pd.Index(seeds.id).get_indexer(seed_index).astype(np.int32)


def measure_seeds(labels: Raster, *, deep: bool) -> Seeds:
    """The position, size and shape of each label, read chunk by chunk."""
    parts = map_chunks(_moments, labels, "Measuring nuclei")
    ids = np.unique(np.concatenate([part["id"] for part in parts]))
    total, planes = np.zeros((len(ids), 6)), np.full((len(ids), 2), -np.inf)
    for part in parts:
        rows = ids.searchsorted(part["id"])
        total[rows] += part["sums"]
        planes[rows] = np.maximum(planes[rows], part["planes"])
    y, x, yy, yx, xx = (total[:, 1:] / total[:, :1]).T
    # A pixel's own variance keeps a line of pixels from being infinitely thin.
    yy, yx, xx = yy - y * y + 1 / 12, yx - y * x, xx - x * x + 1 / 12
    skew = np.column_stack([yy - xx, 2 * yx]) / (yy + xx)[:, None]
    size = np.linalg.norm(skew, axis=1, keepdims=True).clip(1e-9, 0.9)
    middle = np.column_stack([y, x])
    support = np.full((len(ids), len(RAYS)), -np.inf, np.float32)
    for part in parts:
        rows = ids.searchsorted(part["id"])
        own = part["support"] + (part["corner"] - middle[rows]) @ RAYS.T + np.abs(RAYS).sum(1) / 2
        support[rows] = np.maximum(support[rows], own * labels.pixel_um)
    plane = labels.plane_um * deep
    z = (planes[:, 0] - planes[:, 1]) / 2 * plane + labels.floor_um * deep
    return Seeds(
        id=ids,
        centre=np.column_stack([z, middle * labels.pixel_um + labels.origin_um]),
        radius=np.sqrt(total[:, 0] / np.pi) * labels.pixel_um,
        stretch=skew / size * np.arctanh(size) / 2,
        half_depth=(planes.sum(1) + 1) / 2 * plane,
        support=support,
    )


def _moments(block: Array, corner: tuple[int, int]) -> Arrays:
    """Raw image moments (labels, 6) and extents, which combine across chunks.

    The planes are the highest and minus the lowest, and the support is from the chunk's corner.
    """
    runs = encode(load(block))
    z = runs.first[:, 0] * (runs.first.shape[1] == 3)
    planes = np.maximum.reduceat(np.column_stack([z, -z]), runs.starts)
    runs = runs.projected()
    n, middle = runs.length.astype(float), runs.first + np.outer(runs.length - 1, (0, 0.5))
    y, x = (middle + corner).T
    moments = n * np.array([np.ones_like(n), y, x, y * y, y * x, x * x + (n * n - 1) / 12])
    rays = np.vstack([RAYS.T, abs(RAYS[:, 1])]).astype(np.float32)
    along = rays.T @ np.array([*middle.T, (n - 1) / 2], np.float32)
    return {
        "id": runs.id,
        "sums": np.add.reduceat(moments, runs.starts, 1).T,
        "planes": planes,
        "support": np.maximum.reduceat(along, runs.starts, 1).T,
        "corner": np.array(corner),
    }


def centroid_seeds(zyx: np.ndarray, cell: np.ndarray, ids: np.ndarray, radius: float) -> Seeds:
    """Small discs at the mean position of each cell's molecules, for cells with no nucleus."""
    return disc_seeds(centroids(zyx, cell, len(ids))[0], ids, radius, deep=bool(zyx[:, 0].any()))


def disc_seeds(centre: np.ndarray, ids: np.ndarray, radius: float, *, deep: bool) -> Seeds:
    """Discs of one radius, or balls if `deep`."""
    radii, support = np.full(len(ids), radius), np.full((len(ids), len(RAYS)), radius, np.float32)
    return Seeds(ids, centre, radii, np.zeros((len(ids), 2)), radii * deep, support)


def centroids(points: np.ndarray, cell: np.ndarray, cells: int = 0) -> tuple[np.ndarray, ...]:
    """The mean (cells, axes) of each cell's (points, axes), and their number. -1 is no cell."""
    held = cell >= 0
    size = np.bincount(cell[held], minlength=cells)
    sums = np.column_stack([np.bincount(cell[held], along[held], cells) for along in points.T])
    return sums / size.clip(1)[:, None], size
