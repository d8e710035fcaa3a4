"""Cells learned from their nuclei and molecules, with no reference."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pandas as pd
from pydantic import PositiveFloat
from scipy.spatial import KDTree

from napari_stx.methods.assign.expand import expand
from napari_stx.methods.assign.hulls import draw_cells
from napari_stx.methods.assign.learn.fitting import fit_patch
from napari_stx.methods.assign.learn.trials import FEWEST
from napari_stx.methods.assign.learn.visible_bodies import draw_with_bodies
from napari_stx.methods.assign.patches import Patch, cut_patches, stitch
from napari_stx.methods.assign.samples import within_samples
from napari_stx.methods.assign.seeds import (
    Points,
    Seeds,
    centroid_seeds,
    centroids,
    checked_masks,
    seeded_points,
)
from napari_stx.methods.registry import method
from napari_stx.methods.segment.bodies import FEW_GENES
from napari_stx.methods.segment.sampling import stained_windows
from napari_stx.model.cells import Assignment
from napari_stx.model.errors import InputError
from napari_stx.model.labels import lazy
from napari_stx.model.parameters import Advanced
from napari_stx.model.raster import Masks, Raster, as_raster
from napari_stx.model.tasks import run_tasks
from napari_stx.model.work import not_measured, passed, record

_FARTHEST = 6  # nuclear radii
_RARE = 0.01  # of an even share: such a gene is not in use
_PATCH_MOLECULES = 250_000
_PATCH_CELLS = 3000
_PATCH_ENTRIES = 10_000_000  # cells times genes


@method(recommended=True, version=3)
@within_samples
def learn_cells(
    molecules: pd.DataFrame,
    masks: Masks,
    cell_stain: Raster | None = None,
    *,
    from_nuclei: bool = False,
    without_nuclei: bool = True,
    max_reach_um: Advanced[PositiveFloat | None] = None,
) -> Assignment:
    """Learn each cell's extent and genes, in depth too, and find the cells that have no nucleus.

    Each cell gets a shape, a density and a mix of genes, helped by the cells that resemble it. A
    molecule goes to the neighbour that best explains its place and its gene, or to the neuropil.
    Nuclei and a cell stain are evidence, whose weight is learned. Molecules in a body that
    `predict_nuclei` saw stay with it. Masks that already hold whole cells are used as they are.

    Parameters
    ----------
    molecules
        A table with x, y and gene. Its z is used if it varies.
    masks
        Nuclei, whole cells or both. A plain label image is taken as nuclei.
    cell_stain
        A stain that fills the cells or marks their membranes, flat or a volume.
    from_nuclei
        Set aside the masks' bodies and whole cells, such as a vendor's, and start from the nuclei.
    without_nuclei
        Also find cells whose nucleus lies outside the section or was missed. This needs more than
        six genes, and is not done in a culture whose bodies show.
    max_reach_um
        Molecules farther than this from the centre of every nucleus are background. By default,
        a cell reaches up to 6 nuclear radii from its own centre.

    Returns
    -------
    Assignment
        Counts, masks, outlines, and molecules with their ``cell_id`` and ``cell_probability``.
        ``obs["has_nucleus"]`` tells the two kinds of cell apart.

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
            raise InputError("The masks hold no nuclei to start from: run predict_nuclei first.")
        masks = Masks(masks.nuclei)
    if masks.cells is not None:
        return expand(molecules, masks)
    points, seeds, nucleus = _with_depth(molecules, *seeded_points(molecules, masks.widest))
    cell, probability, nuclei = nucleus, np.ones(len(points), np.float32), len(seeds)
    if len(seeds) and len(points):
        births = without_nuclei and not masks.bodies and _many_genes(points)
        stain = _usable(cell_stain)
        cell, probability = _fit(points, seeds, nucleus, max_reach_um, births, stain)
        seeds += _born_seeds(points, seeds, cell)
        record(cells_without_nucleus=len(seeds) - nuclei)
    draw = draw_with_bodies if masks.bodies else draw_cells
    result = draw(molecules, points, seeds, cell, probability, masks)
    result.cells.obs["has_nucleus"] = np.arange(len(seeds)) < nuclei
    return result


def _with_depth(
    molecules: pd.DataFrame, points: Points, seeds: Seeds, nucleus: np.ndarray
) -> tuple[Points, Seeds, np.ndarray]:
    """Use z over a flat mask too. Each nucleus then starts at the depth of the molecules on it."""
    z = molecules["z"].to_numpy()[points.rows]
    known = np.isfinite(z)
    if seeds.half_depth.any() or not len(seeds) or not known.any() or not np.ptp(z[known]):
        return points, seeds, nucleus
    points.zyx[:, 0] = np.where(known, z, np.median(z[known]))
    centre, size = centroids(points.zyx[:, :1], nucleus, len(seeds))
    seeds.centre[:, 0] = np.where(size > 0, centre[:, 0], np.median(z[known]))
    return points, seeds, nucleus


def _many_genes(points: Points) -> bool:
    """With a few, a crowd of molecules is as likely a site of expression as it is a cell."""
    counts = np.bincount(points.gene)
    return int(np.sum(counts > _RARE * len(points) / len(points.genes))) > FEW_GENES


def _usable(cell_stain: Raster | None) -> Raster | None:
    if cell_stain is None:
        return None
    if stained_windows(stain := as_raster(cell_stain)):
        passed("cell_stain", "The cell stain helps to shape the cells.")
        return stain
    not_measured("cell_stain", "The cell stain shows nothing but noise, and is not used.")
    return None


def _born_seeds(points: Points, seeds: Seeds, cell: np.ndarray) -> Seeds:
    born = np.maximum(cell - len(seeds), -1)
    ids = seeds.id.max() + 1 + np.arange(born.max() + 1)
    found = centroid_seeds(points.zyx, born, ids, seeds.usual_radius / 4)
    return replace(found, half_depth=found.half_depth * seeds.half_depth.any())


def _fit(
    points: Points,
    seeds: Seeds,
    nucleus: np.ndarray,
    max_reach: float | None,
    births: bool,
    stain: Raster | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Each point's cell and its probability. Cells with no nucleus come after the seeds."""
    reach = max_reach or _FARTHEST * seeds.usual_radius
    most_cells = int(np.clip(_PATCH_ENTRIES // len(points.genes), 500, _PATCH_CELLS))
    cut = cut_patches(points.zyx, seeds.centre, 1.5 * reach, _PATCH_MOLECULES, most_cells)
    patches = [patch for patch in cut if len(patch.points)]
    jobs = [
        (
            points[p.points],
            p.local(nucleus),
            seeds[p.cells],
            reach,
            births,
            _under(stain, points, p),
        )
        for p in patches
    ]
    results = run_tasks(fit_patch, jobs, "Learning cells", task_bytes=1500 * _PATCH_MOLECULES)
    found = stitch(points.zyx, patches, results, len(seeds), FEWEST)
    cell, probability = found["cell"], found["probability"]
    probability = np.where(found["held"] & (cell < 0), 1 - probability, probability)  # of crumbs
    if max_reach:
        far = KDTree(seeds.centre).query(points.zyx)[0] >= max_reach
        cell[far & (nucleus < 0)], probability[far & (nucleus < 0)] = -1, 1
        born = cell >= len(seeds)
        cell[born] = len(seeds) + np.unique(cell[born], return_inverse=True)[1]
    record(max_reach_um=reach)
    return cell, probability


def _under(stain: Raster | None, points: Points, patch: Patch) -> Raster | None:
    """The part of the stain that a patch needs, still unread."""
    if stain is None:
        return None
    yx = points.zyx[patch.points, 1:]
    return replace(stain, data=lazy(stain)).cropped([*yx.min(0), *yx.max(0) + stain.pixel_um])
