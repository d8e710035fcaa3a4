"""Neighbourhood composition vectors."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated

import cv2
import numpy as np
import pandas as pd
from pydantic import Field
from scipy.spatial import KDTree
from scipy.special import softmax

from napari_stx.methods.assign.cell_types import type_names, with_types
from napari_stx.methods.assign.grids import covering_grid, nearest_map
from napari_stx.methods.assign.hulls import draw_cells
from napari_stx.methods.assign.neighbourhoods import cluster_neighbourhoods, compositions
from napari_stx.methods.assign.samples import within_samples
from napari_stx.methods.assign.scale import points_and_radius
from napari_stx.methods.assign.seeds import Points, centroid_seeds, centroids
from napari_stx.methods.registry import method
from napari_stx.model.cells import Assignment
from napari_stx.model.parameters import Seed
from napari_stx.model.results import RgbPicture
from napari_stx.model.work import record, track
from napari_stx.numerics.pca import randomized_pca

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
    """Neighbourhood composition vectors: colour and type each molecule by its neighbours' genes.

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

    Returns
    -------
    Assignment
        The units as cells. The extras are their types, and the picture ``composition_map``.

    References
    ----------
    Petukhov et al. (2022) Cell segmentation in imaging-based spatial transcriptomics. Nature
    Biotechnology 40, 345-354.

    Examples
    --------
    >>> import napari_stx as stx
    >>> found = stx.neighbourhood_vectors(stx.simulate.tissue(20).molecules, types=3)
    >>> found.extras["cell_type_map"].classes
    ('1', '2', '3')
    """
    points, radius = points_and_radius(molecules)
    profiles, colour = np.zeros((0, len(points.genes))), np.zeros((0, 3), np.uint8)
    cluster = cell = np.zeros(0, int)
    probability = np.zeros(0, np.float32)
    if len(points):
        profiles, sample, _ = cluster_neighbourhoods(points, radius, neighbours, types, seed)
        size = int(sample[0].sum())
        record(neighbours=size, types=len(profiles))
        cluster, probability, colour = _classify(points, size, profiles, sample)
        cell = _kmeans_units(points.zyx, cluster, radius)
    seeds = centroid_seeds(points.zyx, cell, np.arange(cell.max(initial=-1) + 1) + 1, radius / 5)
    molecule_type = pd.Categorical.from_codes(cluster, type_names(len(profiles)))
    columns = {"cell_probability": probability, "molecule_type": molecule_type}
    grid = covering_grid(points, radius / 12, radius)
    result = draw_cells(molecules, points, seeds, cell, np.ones(len(cell)), grid, **columns)
    result = with_types(result, points, cell, cluster, profiles, radius)
    picture = nearest_map(replace(points, zyx=points.zyx * (0, 1, 1)), colour, radius)
    summary = "A picture in which places with similar genes have similar colours"
    colours = RgbPicture(picture, label="Neighbourhood composition", summary=summary)
    return replace(result, extras={**result.extras, "composition_map": colours})


def _classify(
    points: Points, size: int, profiles: np.ndarray, sample: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each molecule's type, the probability of that type, and its colour."""
    axes, low, high = _colour_axes(sample)
    weights = np.column_stack([axes, np.log(profiles).T]).astype(np.float32)
    cluster, probability = np.empty(len(points), np.int16), np.empty(len(points), np.float32)
    colour, step = np.empty((len(points), 3), np.uint8), _BATCH // size
    for start in track(range(0, len(points), step), "Describing neighbourhoods"):
        rows = points.tree.indices[start : start + step]
        scores = compositions(points, rows, size) @ weights
        cluster[rows] = scores[:, 3:].argmax(1)
        probability[rows] = softmax(scores[:, 3:], axis=1).max(1)
        place = ((scores[:, :3] - low) / (high - low + 1e-9)).clip(0, 1)
        # In CIELAB equal steps look equal. All are light, as black means no molecule.
        lab = (place[None, :, ::-1] * (105, 140, 140) + (120, 58, 58)).astype(np.uint8)
        colour[rows] = cv2.cvtColor(np.ascontiguousarray(lab), cv2.COLOR_LAB2RGB)[0]
    return cluster, probability, colour


def _colour_axes(sample: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Principal axes (genes, 3) once each gene's noise is evened out, and the range along each."""
    mean = sample.mean(0)
    scale = np.sqrt(mean + mean.mean() / 10)
    found = randomized_pca((sample - mean) / scale, 3).axes.T
    axes = np.pad((found / scale).T, ((0, 0), (0, 3 - len(found))))
    low, high = np.quantile(sample @ axes, [0.02, 0.98], axis=0)
    return axes, low, high


def _kmeans_units(zyx: np.ndarray, cluster: np.ndarray, radius: float) -> np.ndarray:
    """Units by k-means within each type, from the centres of a grid's well-filled boxes."""
    places = np.column_stack([zyx, cluster * 100.0 * radius])
    cell = pd.DataFrame(places // (2 * radius)).groupby([0, 1, 2, 3]).ngroup().to_numpy()
    min_molecules = np.median(np.bincount(cell)[cell]) / 4
    for _ in track(range(4), "Gathering units"):
        centres, size = centroids(places, cell)
        centres = centres[size >= min(min_molecules, size.max())]
        distance, cell = KDTree(centres).query(places, distance_upper_bound=2 * radius)
        cell[np.isinf(distance)] = -1
    return np.unique(np.append(cell, -1), return_inverse=True)[1][:-1] - 1
