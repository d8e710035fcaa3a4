"""Cells learned from their nuclei and molecules, with no reference."""

from __future__ import annotations

import numpy as np
import pandas as pd
from pydantic import PositiveFloat
from scipy.spatial import KDTree

from napari_stx.methods.assign.expand import expand
from napari_stx.methods.assign.hulls import draw_cells
from napari_stx.methods.assign.learn.ellipsoid_mixture import (
    CENTRE,
    DEPTH,
    SIZE,
    STRETCH,
    EllipsoidMixture,
    unit_balls,
)
from napari_stx.methods.assign.patches import cut_patches
from napari_stx.methods.assign.samples import within_samples
from napari_stx.methods.assign.seeds import Points, Seeds, checked_masks, seeded_points
from napari_stx.methods.registry import method
from napari_stx.model.cells import Assignment
from napari_stx.model.errors import InputError
from napari_stx.model.parameters import Advanced
from napari_stx.model.raster import Masks
from napari_stx.model.tasks import Arrays, run_tasks
from napari_stx.model.work import record, warn

_CANDIDATES = 6  # cells for each molecule
_FARTHEST = 6  # nuclear radii
_PATCH_MOLECULES = 500_000
_PATCH_CELLS = 6000
_PATCH_ENTRIES = 10_000_000  # cells times genes


@method(recommended=True)
@within_samples
def learn_cells(
    molecules: pd.DataFrame,
    masks: Masks,
    *,
    from_nuclei: bool = False,
    max_reach_um: Advanced[PositiveFloat | None] = None,
) -> Assignment:
    """Learn each cell's extent and genes from its nucleus outwards, as a mixture of ellipsoids.

    Each cell gets a size, a shape, a density and a mix of genes, helped by the cells that resemble
    it. A molecule goes to the neighbour that best explains its place and its gene, or to the
    background. Molecules in a nucleus stay with it, and masks that already hold whole cells are
    used as they are. A cell needs a nucleus: `baysor` also finds those that have none.

    Parameters
    ----------
    molecules
        A table with x, y and gene. Its z is used if the masks are a volume.
    masks
        Nuclei, whole cells or both. A plain label image is taken as nuclei.
    from_nuclei
        Set aside whole cells that the masks hold, such as a vendor's, and start from their nuclei.
    max_reach_um
        Molecules farther than this from the centre of every nucleus are background. By default,
        6 nuclear radii.

    Returns
    -------
    Assignment
        Counts, masks, outlines, and molecules with their ``cell_id`` and ``cell_probability``.

    Examples
    --------
    >>> import napari_stx as stx
    >>> tissue = stx.simulate.tissue(20)
    >>> found = stx.learn_cells(tissue.molecules, tissue.masks().nuclei)
    >>> bool((found.molecules["cell_id"] == tissue.molecules["cell_id"]).mean() > 0.8)
    True
    """
    masks = checked_masks(molecules, masks)
    if from_nuclei:
        if masks.nuclei is None:
            raise InputError("The masks hold no nuclei to start from: run find_nuclei first.")
        masks = Masks(masks.nuclei)
    if masks.cells is not None:
        return expand(molecules, masks)
    points, seeds, nucleus = seeded_points(molecules, masks.widest)
    cell, probability = nucleus, np.ones(len(points), np.float32)
    if not len(seeds):
        warn("The masks hold no nuclei, so no molecule has a cell: baysor and ssam need none.")
    elif len(points):
        max_reach_um = max_reach_um or _FARTHEST * seeds.usual_radius
        cell, probability, radius = _fit(points, seeds, nucleus, max_reach_um)
        record(max_reach_um=max_reach_um, cell_radius_um=np.median(radius))
    return draw_cells(molecules, points, seeds, cell, probability, masks)


def _fit(
    points: Points, seeds: Seeds, nucleus: np.ndarray, max_reach: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    most_cells = int(np.clip(_PATCH_ENTRIES // len(points.genes), 500, _PATCH_CELLS))
    margin = 1.5 * max_reach
    patches = list(cut_patches(points.zyx, seeds.centre, margin, _PATCH_MOLECULES, most_cells))
    jobs = [(points[p.points], p.local(nucleus), seeds[p.cells], max_reach) for p in patches]
    results = run_tasks(_fit_patch, jobs, "Learning cells", task_bytes=600 * _PATCH_MOLECULES)
    cell, radius = nucleus.copy(), seeds.radius.copy()
    probability = np.ones(len(points), np.float32)
    for patch, result in zip(patches, results, strict=True):
        owned = patch.holds(points.zyx[patch.points]) & (nucleus[patch.points] < 0)
        cell[patch.points[owned]] = np.append(patch.cells, -1)[result["cell"][owned]]
        probability[patch.points[owned]] = result["probability"][owned]
        owned = patch.holds(seeds.centre[patch.cells])
        radius[patch.cells[owned]] = result["radius"][owned]
    return cell, probability, radius


def _fit_patch(points: Points, nucleus: np.ndarray, seeds: Seeds, max_reach: float) -> Arrays:
    """Each molecule's likeliest cell (-1 for the background), its probability, and cell radii."""
    zyx = points.zyx
    cell, probability = nucleus.copy(), np.ones(len(zyx), np.float32)
    found = {"cell": cell, "probability": probability, "radius": seeds.radius}
    if not len(seeds):
        return found
    # In units of the usual nucleus, and round if it is a volume.
    radius = seeds.usual_radius
    unit = np.array([_depth_unit(seeds, zyx) or radius, radius, radius])
    origin = seeds.centre.mean(0)
    zyx, centre = (zyx - origin) / unit, (seeds.centre - origin) / unit
    limit = min(max_reach / radius, 2 * np.abs(np.vstack([zyx, centre])).max() + 6)
    tree, nearest = KDTree(centre), range(1, min(_CANDIDATES, len(seeds)) + 1)
    free = np.flatnonzero(nucleus < 0)
    distance, near = tree.query(zyx[free], nearest)
    free, near = free[distance[:, 0] < limit], near[distance[:, 0] < limit]
    if not len(free):
        return found

    shape = np.zeros((len(seeds), 7))
    shape[:, CENTRE], shape[:, STRETCH] = centre, seeds.stretch
    shape[:, SIZE] = np.log(seeds.radius / radius)
    shape[:, DEPTH] = np.log(np.maximum(seeds.half_depth / unit[0], 1e-3)) - shape[:, SIZE]
    grid = _quadrature(zyx, centre, limit, len(zyx) / len(seeds))
    distance, grid_near = tree.query(grid, nearest)
    grid, grid_near = grid[distance[:, 0] < limit], grid_near[distance[:, 0] < limit]
    owner = _nucleus_at(grid, grid_near, shape, flat=not zyx[:, 0].any())
    gene = np.unique(points.gene, return_inverse=True)[1]
    nuclear = np.zeros((len(seeds), gene.max() + 1), np.float32)
    np.add.at(nuclear, (nucleus[nucleus >= 0], gene[nucleus >= 0]), 1)

    model = EllipsoidMixture(
        np.concatenate([zyx[free], grid[owner < 0]]).astype(np.float32),
        np.concatenate([gene[free], np.full((owner < 0).sum(), -1)]).astype(np.int32),
        np.concatenate([near, grid_near[owner < 0]]).astype(np.int32),
        shape,
        nuclear,
        np.bincount(owner[owner >= 0], minlength=len(seeds)),
        limit,
    )
    posterior = model.fit()[: len(free)]
    background = (1 - posterior.sum(1)).clip(0)
    best = posterior.argmax(1)[:, None]
    probability[free] = np.take_along_axis(posterior, best, 1)[:, 0]
    # The background must outweigh all cells together.
    cell[free] = np.where(background > 0.5, -1, np.take_along_axis(near, best, 1)[:, 0])
    probability[free] = np.where(background > 0.5, background, probability[free])
    return found | {"radius": np.exp(model.shape[:, SIZE]) * radius}


def _depth_unit(seeds: Seeds, zyx: np.ndarray) -> float:
    """The usual half depth of a nucleus, or more if the section is so thin that it cuts them."""
    half = float(np.median(seeds.half_depth))
    return half * (2 if np.ptp(zyx[:, 0]) < 3 * half else 1) if len(zyx) else half


def _quadrature(zyx: np.ndarray, centre: np.ndarray, limit: float, per_cell: float) -> np.ndarray:
    """An even grid over the imaged places near nuclei, on which the density is integrated."""
    limit = max(limit, 1)
    blocks = np.unique(centre[:, 1:] // limit, axis=0)
    around = blocks[:, None] + np.indices((3, 3)).reshape(2, -1).T - 1
    blocks = np.unique(around.reshape(-1, 2), axis=0)
    low, high = np.minimum(zyx.min(0), centre.min(0)), np.maximum(zyx.max(0), centre.max(0))
    step = float(np.clip(4 / np.sqrt(per_cell), 0.3, 0.55))
    across, layers = int(np.ceil(limit / step)), int(np.ceil((high[0] - low[0] + 1e-9) / 1.5))
    within = (np.indices((across, across)).reshape(2, -1).T + 0.5) / across
    flat = ((blocks[:, None] + within) * limit).reshape(-1, 2)
    flat = flat[((flat >= low[1:]) & (flat <= high[1:])).all(1)]
    # Staggered depths see a thin section as well as many planes would.
    offset = np.arange(len(flat)) * 0.6180339887 % 1
    z = low[0] + (offset + np.arange(layers)[:, None]) / layers * (high[0] - low[0])
    return np.column_stack([z.ravel(), np.tile(flat, (layers, 1))])


def _nucleus_at(grid: np.ndarray, near: np.ndarray, shape: np.ndarray, flat: bool) -> np.ndarray:
    """The nearest nucleus if its ellipsoid holds the place, or else -1."""
    cz, cy, cx, zz, yy, yx, xx = unit_balls(shape)[near[:, 0]].T
    z, y, x = (grid[:, 0] - cz) * (not flat), grid[:, 1] - cy, grid[:, 2] - cx
    inside = (zz * z) ** 2 + (yy * y + yx * x) ** 2 + (yx * y + xx * x) ** 2 < 1
    return np.where(inside, near[:, 0], -1)
