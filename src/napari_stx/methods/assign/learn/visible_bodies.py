"""Cell bodies that show in the images, as evidence: they add to a cell, and never bound it."""

from __future__ import annotations

import numpy as np
import pandas as pd

from napari_stx.methods.assign.hulls import cell_table, draw_cells, with_cells
from napari_stx.methods.assign.seeds import Points, Seeds
from napari_stx.model.cells import Assignment, count_cells
from napari_stx.model.labels import labels_at, trace_outlines
from napari_stx.model.raster import Masks
from napari_stx.model.work import record

_MOST_BEYOND = 0.1  # of a cell's molecules, if its body is to be its outline


def draw_with_bodies(
    molecules: pd.DataFrame,
    points: Points,
    seeds: Seeds,
    cell: np.ndarray,
    probability: np.ndarray,
    masks: Masks,
) -> Assignment:
    """As `draw_cells`, but a molecule in a body goes to that cell. The others keep their `cell`.

    A body that holds nearly all of its cell's molecules is its outline. Any other grows by their
    hull.
    """
    assert masks.bodies is not None
    index = pd.Index(seeds.id, np.int64, name="cell_id")
    body = index.get_indexer(labels_at(masks.bodies, molecules)[points.rows])
    cell, probability = np.where(body < 0, cell, body), np.where(body < 0, probability, 1)
    held, beyond = (
        np.bincount(one + 1, minlength=len(seeds) + 1) for one in (cell, cell[body < 0])
    )
    grows = beyond > _MOST_BEYOND * held
    record(bodies_grown=int(grows[1:].sum()))
    shaping, kept = np.where(grows[cell + 1], cell, -1), Masks(masks.nuclei, masks.bodies)
    drawn = draw_cells(molecules, points, seeds, shaping, probability, kept).masks
    assert drawn is not None
    outlines = trace_outlines(drawn.widest).reindex(index)
    molecules = with_cells(
        molecules, points, seeds.id, cell, cell_probability=probability.clip(0, 1)
    )
    return Assignment(
        count_cells(molecules, cell_table(seeds, outlines)), molecules, drawn, outlines
    )
