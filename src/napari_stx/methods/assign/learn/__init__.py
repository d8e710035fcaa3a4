"""Cells learned from their nuclei and molecules, with no reference."""

from __future__ import annotations

import numpy as np
import pandas as pd
from pydantic import PositiveFloat

from napari_stx.methods.assign.expand import expand
from napari_stx.methods.assign.hulls import draw_cells
from napari_stx.methods.assign.learn.ellipsoid_mixture import fit_patch
from napari_stx.methods.assign.learn.visible_bodies import draw_with_bodies
from napari_stx.methods.assign.patches import cut_patches
from napari_stx.methods.assign.samples import within_samples
from napari_stx.methods.assign.seeds import Points, Seeds, checked_masks, seeded_points
from napari_stx.methods.registry import method
from napari_stx.model.cells import Assignment
from napari_stx.model.errors import InputError
from napari_stx.model.parameters import Advanced
from napari_stx.model.raster import Masks
from napari_stx.model.tasks import run_tasks
from napari_stx.model.work import record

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
    background. Molecules in a nucleus, or in a body that `predict_nuclei` saw, stay with it. Masks
    that already hold whole cells are used as they are. A cell needs a nucleus: `baysor` also finds
    those that have none.

    Parameters
    ----------
    molecules
        A table with x, y and gene. Its z is used if the masks are a volume.
    masks
        Nuclei, whole cells or both. A plain label image is taken as nuclei.
    from_nuclei
        Set aside the masks' bodies and whole cells, such as a vendor's, and start from the nuclei.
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
            raise InputError("The masks hold no nuclei to start from: run predict_nuclei first.")
        masks = Masks(masks.nuclei)
    if masks.cells is not None:
        return expand(molecules, masks)
    points, seeds, nucleus = seeded_points(molecules, masks.widest)
    cell, probability = nucleus, np.ones(len(points), np.float32)
    if len(seeds) and len(points):
        max_reach_um = max_reach_um or _FARTHEST * seeds.usual_radius
        cell, probability, radius = _fit(points, seeds, nucleus, max_reach_um)
        record(max_reach_um=max_reach_um, cell_radius_um=np.median(radius))
    draw = draw_with_bodies if masks.bodies else draw_cells
    return draw(molecules, points, seeds, cell, probability, masks)


def _fit(
    points: Points, seeds: Seeds, nucleus: np.ndarray, max_reach: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    most_cells = int(np.clip(_PATCH_ENTRIES // len(points.genes), 500, _PATCH_CELLS))
    margin = 1.5 * max_reach
    patches = list(cut_patches(points.zyx, seeds.centre, margin, _PATCH_MOLECULES, most_cells))
    jobs = [(points[p.points], p.local(nucleus), seeds[p.cells], max_reach) for p in patches]
    results = run_tasks(fit_patch, jobs, "Learning cells", task_bytes=600 * _PATCH_MOLECULES)
    cell, radius = nucleus.copy(), seeds.radius.copy()
    probability = np.ones(len(points), np.float32)
    for patch, result in zip(patches, results, strict=True):
        owned = patch.holds(points.zyx[patch.points]) & (nucleus[patch.points] < 0)
        cell[patch.points[owned]] = np.append(patch.cells, -1)[result["cell"][owned]]
        probability[patch.points[owned]] = result["probability"][owned]
        owned = patch.holds(seeds.centre[patch.cells])
        radius[patch.cells[owned]] = result["radius"][owned]
    return cell, probability, radius
