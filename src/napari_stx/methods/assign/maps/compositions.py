"""Neighbourhood composition vectors."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import cv2
import numpy as np
import pandas as pd
from pydantic import Field

from napari_stx.methods.assign.grids import covering_grid, nearest_map
from napari_stx.methods.assign.neighbours import (
    compositions,
    pure_types,
    sample_compositions,
    usual_count,
)
from napari_stx.methods.assign.samples import within_samples
from napari_stx.methods.assign.scale import points_and_radius
from napari_stx.methods.assign.seeds import Points, gathered_seeds
from napari_stx.methods.assign.shapes import draw_cells
from napari_stx.methods.assign.typed import with_types
from napari_stx.methods.registry import method
from napari_stx.model.cells import Assignment
from napari_stx.model.molecules import as_molecules
from napari_stx.model.parameters import Seed
from napari_stx.model.results import RgbPicture
from napari_stx.model.work import record, track

if TYPE_CHECKING:
    from scipy.spatial import KDTree

_BATCH = 2_000_000  # neighbours


@method
@within_samples
def neighbourhood_vectors(
    molecules: pd.DataFrame,
    *,
    neighbours: Annotated[int, Field(ge=2, le=1000)] | None = None,
    types: Annotated[int, Field(ge=1, le=200)] | None = None,
    seed: Seed = 0,
) -> Assignment:
    """Describe each molecule by the genes of its neighbours, as a colour and as a type.

    Places with similar genes get similar colours. Nearby molecules of one type are gathered into
    units of about a cell's size, which then stand in for cells.

    Parameters
    ----------
    molecules
        A table with x, y and gene. Its z is used if it spans more than a cell.
    neighbours
        The molecules in a neighbourhood. By default a third of a usual cell's, from 10 to 100.
    types
        How many clusters. By default, as many as are not mixtures of the others.
    seed
        For the sample of neighbourhoods that is clustered.

    References
    ----------
    Petukhov et al. (2022) Cell segmentation in imaging-based spatial transcriptomics. Nature
    Biotechnology 40, 345-354.
    """
    from scipy.spatial import KDTree

    molecules = as_molecules(molecules)
    points, radius = points_and_radius(molecules)
    profiles, colour = np.zeros((0, len(points.genes))), np.zeros((0, 3), np.uint8)
    kind = cell = np.zeros(0, int)
    chance = np.zeros(0, np.float32)
    if len(points):
        tree = KDTree(points.zyx)
        size = min(neighbours or int(np.clip(usual_count(tree, radius) / 3, 10, 100)), len(points))
        sample = sample_compositions(points, tree, size, seed)
        profiles = pure_types(sample, types)
        record(neighbours=size, types=len(profiles))
        kind, chance, colour = _describe(points, tree, size, profiles, sample)
        cell = _gather(points.zyx, kind, radius)
    seeds = gathered_seeds(points.zyx, cell, np.arange(cell.max(initial=-1) + 1) + 1, radius / 5)
    grid = covering_grid(points, radius / 12, radius)
    result = draw_cells(molecules, points, seeds, cell, np.ones(len(cell)), grid, None)
    assert result.molecules is not None
    sure = np.zeros(len(molecules), np.float32)
    sure[points.rows] = chance
    result.molecules["cell_probability"] = sure
    result = with_types(result, points, cell, kind, profiles, radius)
    flat = replace(points, zyx=points.zyx * (0, 1, 1))
    picture = nearest_map(flat.zyx, colour, covering_grid(flat, radius / 6, radius / 2), radius / 2)
    colours = RgbPicture(picture, label="Neighbourhood composition")
    return replace(result, extras={**result.extras, "composition_map": colours})


def _describe(
    points: Points, tree: KDTree, size: int, profiles: np.ndarray, sample: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each molecule's type, the chance of that type, and its colour."""
    from scipy.special import softmax

    axes, low, high = _colour_axes(sample)
    weights = np.column_stack([axes, np.log(profiles).T]).astype(np.float32)
    kind, chance = np.empty(len(points), np.int16), np.empty(len(points), np.float32)
    colour, step = np.empty((len(points), 3), np.uint8), _BATCH // size
    for start in track(range(0, len(points), step), "Describing neighbourhoods"):
        rows = tree.indices[start : start + step]
        scores = compositions(points, tree, rows, size) @ weights
        kind[rows], chance[rows] = scores[:, 3:].argmax(1), softmax(scores[:, 3:], axis=1).max(1)
        place = ((scores[:, :3] - low) / (high - low + 1e-9)).clip(0, 1)
        # In CIELAB equal steps look equal. All are light, as black means no molecule.
        lab = (place[None, :, ::-1] * (105, 140, 140) + (120, 58, 58)).astype(np.uint8)
        colour[rows] = cv2.cvtColor(np.ascontiguousarray(lab), cv2.COLOR_LAB2RGB)[0]
    return kind, chance, colour


def _colour_axes(sample: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Genes x 3: the main axes once each gene's noise is evened out, and the range along each."""
    from sklearn.utils.extmath import randomized_svd

    mean = sample.mean(0)
    scale = np.sqrt(mean + mean.mean() / 10)
    found = randomized_svd((sample - mean) / scale, min(3, *sample.shape), random_state=0)[2]
    axes = np.pad((found / scale).T, ((0, 0), (0, 3 - len(found))))
    low, high = np.quantile(sample @ axes, [0.02, 0.98], axis=0)
    return axes, low, high


def _gather(zyx: np.ndarray, kind: np.ndarray, radius: float) -> np.ndarray:
    """Units by k-means within each type, from the centres of a grid's well-filled boxes."""
    from scipy.spatial import KDTree

    places = np.column_stack([zyx, kind * 100.0 * radius])
    cell = pd.DataFrame(places // (2 * radius)).groupby([0, 1, 2, 3]).ngroup().to_numpy()
    fewest = np.median(np.bincount(cell)[cell]) / 4
    for _ in track(range(4), "Gathering units"):
        held = cell >= 0
        size = np.bincount(cell[held])
        centres = np.column_stack([np.bincount(cell[held], along[held]) for along in places.T])
        kept = size >= min(fewest, size.max())
        centres = centres[kept] / size[kept, None]
        distance, cell = KDTree(centres).query(places, distance_upper_bound=2 * radius)
        cell[np.isinf(distance)] = -1
    return np.unique(np.append(cell, -1), return_inverse=True)[1][:-1] - 1
