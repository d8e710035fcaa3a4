"""What the methods that work from molecules start with: points, and the nuclei among them."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import cv2
import numpy as np
import pandas as pd
from scipy import ndimage
from scipy.spatial import KDTree

from napari_stx.model.errors import InputError
from napari_stx.model.labels import check_labels, crops, labels_at, map_chunks, survey
from napari_stx.model.raster import Array, Masks, Raster, as_masks, load
from napari_stx.model.tasks import Arrays
from napari_stx.numerics.instance_labels import as_instances
from napari_stx.numerics.mask_placement import misplacement

ANGLES = np.linspace(0, 2 * np.pi, 32, endpoint=False)
RAYS = np.column_stack([np.sin(ANGLES), np.cos(ANGLES)])
"""The (y, x) directions in which a cell's extent is measured."""

_MOMENTS = ("m00", "m01", "m10", "m02", "m11", "m20")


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


def checked_masks(molecules: pd.DataFrame, masks: Masks | Raster | Array) -> Masks:
    """The masks, laid on the molecules. Stops if they are no labels, or cannot be laid there."""
    plain, placed = not isinstance(masks, Masks | Raster), as_masks(masks)
    placed = Masks(*(raster and _as_labels(raster) for raster in vars(placed).values()))
    labels = placed.widest
    if len(molecules) < 100:
        return placed
    yx = molecules[["y", "x"]][:: len(molecules) // 100_000 + 1]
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
        data = ndimage.label(load(data))[0]
    elif data.dtype.kind == "f":
        if ((data := load(data)) % 1 != 0).any():
            raise InputError("The masks are not labels: give 0 for background and a number a cell.")
        data = data.astype(np.int64)
    if isinstance(data, np.ndarray):
        data = as_instances(data, "The mask")
    else:  # Lazy masks come from a segmentation, or were judged when they were opened.
        check_labels(data, "The mask")
    return raster if data is raster.data else replace(raster, data=data, coarser=())


def seeded_points(molecules: pd.DataFrame, labels: Raster) -> tuple[Points, Seeds, np.ndarray]:
    """The usable points, the labelled objects, and the index of the one under each point, or -1."""
    volume = labels.data.ndim == 3 and labels.data.shape[0] > 1
    deep = volume and bool(molecules["z"].max() > molecules["z"].min())
    seeds, points = measure_seeds(labels, deep=deep), usable_points(molecules, deep=deep)
    seed_index = labels_at(labels, molecules)[points.rows]
    return points, seeds, pd.Index(seeds.id).get_indexer(seed_index).astype(np.int32)


def measure_seeds(labels: Raster, *, deep: bool) -> Seeds:
    """The position, size and shape of each label, read chunk by chunk."""
    parts = map_chunks(_moments, labels, "Measuring nuclei")
    ids, sums, limits = (np.concatenate([p[k] for p in parts]) for k in ("id", "sums", "limits"))
    total = pd.DataFrame(sums).groupby(ids).sum().to_numpy()
    limit = pd.DataFrame(limits).groupby(ids).max().to_numpy()
    y, x, yy, yx, xx = (total[:, 1:] / total[:, :1]).T
    # A pixel's own variance keeps a line of pixels from being infinitely thin.
    yy, yx, xx = yy - y * y + 1 / 12, yx - y * x, xx - x * x + 1 / 12
    skew = np.column_stack([yy - xx, 2 * yx]) / (yy + xx)[:, None]
    size = np.linalg.norm(skew, axis=1, keepdims=True).clip(1e-9, 0.9)
    middle = np.column_stack([y, x])
    plane = labels.plane_um * deep
    z = (limit[:, 0] - limit[:, 1]) / 2 * plane + labels.floor_um * deep
    return Seeds(
        id=np.unique(ids),
        centre=np.column_stack([z, middle * labels.pixel_um + labels.origin_um]),
        radius=np.sqrt(total[:, 0] / np.pi) * labels.pixel_um,
        stretch=skew / size * np.arctanh(size) / 2,
        half_depth=(limit[:, 0] + limit[:, 1] + 1) / 2 * plane,
        support=(limit[:, 2:] - middle @ RAYS.T + np.abs(RAYS).sum(1) / 2) * labels.pixel_um,
    )


def _moments(block: Array, corner: tuple[int, int]) -> Arrays:
    """Raw image moments (labels, 6) and extents (labels, 2 + rays), which combine across chunks."""
    labels = load(block)
    found = survey(labels)
    sums, limits = np.zeros((len(found["id"]), 6)), np.zeros((len(found["id"]), 2 + len(RAYS)))
    for i, crop in enumerate(crops(labels, found)):
        projection = np.asarray(crop.any(0) if crop.ndim == 3 else crop, np.uint8)
        contours, _ = cv2.findContours(projection, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
        moments = cv2.moments(projection)
        sums[i] = [moments[name] for name in _MOMENTS]
        limits[i, 2:] = (np.concatenate(contours)[:, 0, ::-1] @ RAYS.T).max(0)
    start = found["low"][:, -2:] + corner
    (top, left), (n, y, x, yy, yx, xx) = start.T, sums.T
    limits[:, 2:] += start @ RAYS.T
    if labels.ndim == 3:
        limits[:, 0], limits[:, 1] = found["high"][:, 0] - 1, -found["low"][:, 0]
    # From each label's box to the slide, by the parallel axis theorem.
    sums[:, 3] = yy + 2 * y * top + n * top**2
    sums[:, 4] = yx + y * left + x * top + n * top * left
    sums[:, 5] = xx + 2 * x * left + n * left**2
    sums[:, 1:3] += n[:, None] * start
    return {"id": found["id"], "sums": sums, "limits": limits}


def centroid_seeds(zyx: np.ndarray, cell: np.ndarray, ids: np.ndarray, radius: float) -> Seeds:
    """Small discs at the mean position of each cell's molecules, for cells with no nucleus."""
    centre, radii = centroids(zyx, cell, len(ids))[0], np.full(len(ids), radius)
    support = np.tile(radii[:, None], len(RAYS))
    return Seeds(ids, centre, radii, np.zeros((len(ids), 2)), radii * zyx[:, 0].any(), support)


def centroids(points: np.ndarray, cell: np.ndarray, cells: int = 0) -> tuple[np.ndarray, ...]:
    """The mean (cells, axes) of each cell's (points, axes), and their number. -1 is no cell."""
    held = cell >= 0
    size = np.bincount(cell[held], minlength=cells)
    sums = np.column_stack([np.bincount(cell[held], along[held], cells) for along in points.T])
    return sums / size.clip(1)[:, None], size
