"""Cells learned from their nuclei and molecules, with no reference."""

from __future__ import annotations

import numpy as np
import pandas as pd
from pydantic import PositiveFloat

from napari_stx.methods.assign.expand import expand
from napari_stx.methods.assign.hulls import draw_hulls
from napari_stx.methods.assign.samples import within_samples_in_parts
from napari_stx.methods.assign.seeds import (
    POINT_COLUMNS,
    checked_masks,
    has_depth,
    measure_seeds,
    usable_points,
)
from napari_stx.methods.registry import method
from napari_stx.model.cells import Assignment
from napari_stx.model.errors import InputError
from napari_stx.model.molecule_table import MoleculeTable
from napari_stx.model.parameters import Advanced
from napari_stx.model.raster import Masks, Raster, as_raster
from napari_stx.model.work import not_measured, passed

_RARE = 0.01  # of an even share: such a gene is not in use
_SAMPLE = 1_000_000  # molecules


@method(recommended=True, version=3)
@within_samples_in_parts
def learn_cells(
    molecules: MoleculeTable,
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
    from napari_stx.methods.assign.learn.slide import Slide, fit_slide
    from napari_stx.methods.assign.learn.visible_bodies import draw_with_bodies

    masks = checked_masks(molecules, masks)
    if from_nuclei:
        if masks.nuclei is None:
            raise InputError("The masks hold no nuclei to start from: run predict_nuclei first.")
        masks = Masks(masks.nuclei)
    if masks.cells is not None:
        return expand(molecules, masks)
    some = molecules.sample(_SAMPLE, POINT_COLUMNS)
    deep = has_depth(masks.widest, some)
    slide = Slide(molecules, some, masks.widest, measure_seeds(masks.widest, deep=deep), deep)
    nuclei, births = len(slide.seeds), without_nuclei and not masks.bodies and _many_genes(some)
    stain = _usable(cell_stain) if nuclei and len(some) else None
    molecules, seeds = fit_slide(slide, max_reach_um, births, stain)
    del slide, some
    result = (draw_with_bodies if masks.bodies else draw_hulls)(molecules, seeds, masks)
    result.cells.obs["has_nucleus"] = np.arange(len(seeds)) < nuclei
    return result


def _many_genes(molecules: pd.DataFrame) -> bool:
    """With a few, a crowd of molecules is as likely a site of expression as it is a cell."""
    from napari_stx.methods.segment.bodies import FEW_GENES

    points = usable_points(molecules, deep=False)
    return (
        int(np.sum(np.bincount(points.gene) * len(points.genes) > _RARE * len(points))) > FEW_GENES
    )


def _usable(cell_stain: Raster | None) -> Raster | None:
    from napari_stx.methods.segment.sampling import stained_windows

    if cell_stain is None:
        return None
    if stained_windows(stain := as_raster(cell_stain), count=1):
        passed("cell_stain", "The cell stain helps to shape the cells.")
        return stain
    not_measured("cell_stain", "The cell stain shows nothing but noise, and is not used.")
    return None
