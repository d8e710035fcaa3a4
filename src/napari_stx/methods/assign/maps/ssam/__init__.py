"""SSAM: maps of cell types and domains from the density of each gene."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated

import numpy as np
import pandas as pd
from pydantic import Field, PositiveFloat
from scipy.spatial import KDTree

from napari_stx.methods.assign.cell_types import cell_types, class_map, type_genes, type_names
from napari_stx.methods.assign.grids import covering_grid, in_pixels
from napari_stx.methods.assign.hulls import draw_cells
from napari_stx.methods.assign.maps.ssam.domains import domain_map
from napari_stx.methods.assign.maps.ssam.vector_field import (
    PIXELS_PER_BANDWIDTH,
    REACH,
    Classifier,
    log_shares,
    total_density,
    type_map,
)
from napari_stx.methods.assign.neighbourhoods import drop_mixtures
from napari_stx.methods.assign.samples import within_samples
from napari_stx.methods.assign.scale import points_and_radius
from napari_stx.methods.assign.seeds import Points, centroid_seeds
from napari_stx.methods.assign.signatures import match_genes
from napari_stx.methods.registry import method
from napari_stx.model.cells import Assignment
from napari_stx.model.molecules import gene_names
from napari_stx.model.parameters import Advanced, Seed
from napari_stx.model.raster import Raster
from napari_stx.model.results import CellValues, Map, Result, counted
from napari_stx.model.work import record
from napari_stx.numerics.leiden import leiden_clusters
from napari_stx.numerics.pca import randomized_pca
from napari_stx.numerics.similar import knn_graph

_BANDWIDTH = 0.37  # cell radii: the paper's 2.5 um, for cells of 7
_WINDOW = 12  # bandwidths
_SAMPLE, _SAMPLE_ENTRIES = 10_000, 20_000_000


@method(version=2)
@within_samples
def ssam(
    molecules: pd.DataFrame,
    signatures: pd.DataFrame | None = None,
    *,
    bandwidth_um: PositiveFloat | None = None,
    domains: Annotated[int, Field(ge=1, le=200)] | None = None,
    window_um: Advanced[PositiveFloat | None] = None,
    min_density: Advanced[PositiveFloat | None] = None,
    min_correlation: Advanced[Annotated[float, Field(ge=-1, le=1)]] = 0.3,
    resolution: Advanced[PositiveFloat] = 1.0,
    seed: Seed = 0,
) -> Assignment:
    """SSAM: map cell types and tissue domains from a kernel density estimate of each gene.

    The local maxima of the total density stand in for cells. Types come from the signatures or
    else from clustering the maxima, and every pixel gets the type that its genes correlate with
    best. Each molecule goes to the nearest maximum of its pixel's type.

    Parameters
    ----------
    molecules
        A table with x, y and gene. Its z is used if it spans more than a cell.
    signatures
        Mean counts, with a row for each known cell type and a column for each gene.
    bandwidth_um
        The standard deviation of the kernel. By default, about a third of a cell's radius.
    domains
        How many domains. By default, as many as have distinct mixes of types.
    window_um
        The radius over which types are mixed to find domains. By default, 12 bandwidths.
    min_density
        Places with fewer molecules under the kernel are left empty. By default, a fifth of what a
        usual maximum has, and at least 1.5.
    min_correlation
        Places that correlate less than this with every type are left empty.
    resolution
        Of the clustering, when there are no signatures: higher gives more types.
    seed
        For the samples and the clustering.

    Returns
    -------
    Assignment
        The maxima as cells. The extras are their types and domains, with maps of both.

    References
    ----------
    Park et al. (2021) Cell segmentation-free inference of cell types from in situ transcriptomics
    data. Nature Communications 12, 3545.

    Examples
    --------
    >>> import napari_stx as stx
    >>> tissue = stx.simulate.tissue(20, types=2)
    >>> stx.ssam(tissue.molecules, tissue.signatures).extras["cell_type_map"].classes
    ('Type 1', 'Type 2')
    """
    points, radius = points_and_radius(molecules, bandwidth_um and bandwidth_um / _BANDWIDTH)
    bandwidth, panel = radius * _BANDWIDTH, pd.Index(gene_names(molecules), dtype=object)
    if signatures is not None:
        found, known = match_genes(signatures, panel)
        panel = panel[found]
    gene = panel.get_indexer(points.genes)[points.gene]
    used = replace(points, gene=gene, genes=panel)[gene >= 0]

    grid = covering_grid(points, bandwidth / PIXELS_PER_BANDWIDTH, REACH * bandwidth)
    density, peaks = total_density(used.zyx, grid)
    heights = density.data[*peaks.T[-grid.data.ndim :]]
    min_density = min_density or _threshold(heights)
    peaks = peaks[heights >= min_density]
    steps = (grid.plane_um, grid.pixel_um, grid.pixel_um)
    maxima = peaks * steps + (grid.floor_um, *grid.origin_um)
    types = replace(grid, data=np.zeros(grid.data.shape, np.uint16))
    profiles = np.zeros((0, len(panel)))
    if len(maxima):
        vectors = _vectors(used, maxima, bandwidth, seed)
        profiles = _cluster(vectors, resolution, seed) if signatures is None else known
        profiles = profiles / (profiles.sum(1, keepdims=True) + 1e-12)
        dense = replace(grid, data=density.data >= min_density)
        types = type_map(used, dense, Classifier(vectors, profiles, min_correlation))
    names = type_names(len(profiles)) if signatures is None else [str(n) for n in signatures.index]
    window_um = window_um or _WINDOW * bandwidth
    regions = domain_map(types, window_um, domains, seed)
    record(bandwidth_um=bandwidth, min_density=min_density, window_um=window_um)
    record(types=len(names), domains=regions.data.max())
    result = _units(molecules, points, maxima, types, names, radius)
    cells, numbers = result.cells.obs_names, type_names(int(regions.data.max()))
    domain = pd.Categorical.from_codes(_class_at(regions, maxima), numbers)
    line = f"{counted(domain.dropna().unique().size, 'domain')} among {len(cells):,} cells"
    summary = "A map of the density of molecules"
    extras: dict[str, Result] = {
        "cell_type": cell_types(cells, _class_at(types, maxima), names),
        "cell_type_map": class_map(types, "cell_type", names),
        "domain": CellValues(pd.DataFrame({"domain": domain}, cells), label="Domain", summary=line),
        "domain_map": class_map(regions, "domain", numbers),
        "density_map": Map(density, label="Molecules under the kernel", summary=summary),
    }
    if signatures is None:
        extras["cell_type_genes"] = type_genes(profiles, names, panel)
    return replace(result, extras=extras)


def _threshold(heights: np.ndarray) -> float:
    """Weighted by height, since lone molecules make many low maxima."""
    if not len(heights):
        return 1.5
    return max(float(np.quantile(heights, 0.5, weights=heights, method="inverted_cdf")) / 5, 1.5)


def _vectors(points: Points, maxima: np.ndarray, bandwidth: float, seed: int) -> np.ndarray:
    """Each gene's density at a sample of the maxima: (maxima, genes)."""
    most = int(np.clip(_SAMPLE_ENTRIES // len(points.genes), 2000, _SAMPLE))
    chosen = maxima[np.random.default_rng(seed).permutation(len(maxima))[:most]]
    tree, reach = KDTree(points.zyx), REACH * bandwidth
    pairs = KDTree(chosen).sparse_distance_matrix(tree, reach, output_type="ndarray")
    vectors = np.zeros((len(chosen), len(points.genes)))
    weights = np.exp(-((pairs["v"] / bandwidth) ** 2) / 2)
    np.add.at(vectors, (pairs["i"], points.gene[pairs["j"]]), weights)
    return vectors


def _cluster(vectors: np.ndarray, resolution: float, seed: int) -> np.ndarray:
    """The summed vectors of each cluster that is no mixture of the others."""
    if min(vectors.shape) < 2:
        return vectors.sum(0, keepdims=True)
    size = float(np.median(vectors.sum(1)))
    logs = log_shares(vectors, size)
    scores = randomized_pca(logs - logs.mean(0), 20, seed).scores
    graph = knn_graph(scores, int(np.clip(len(logs) // 20, 2, 15)), seed)
    labels = np.asarray(leiden_clusters(graph, resolution, seed).codes)
    # A kernel's weights count about half of the molecules that it sees.
    totals = 2 * np.eye(labels.max() + 1)[labels].T @ vectors + 1e-3
    return drop_mixtures(totals, 2 * size, resolution=resolution)


def _class_at(classes: Raster, zyx: np.ndarray) -> np.ndarray:
    """The class under each position, from 0; -1 is none."""
    at = np.rint(in_pixels(zyx, classes)[:, -classes.data.ndim :]).astype(int)
    return classes.data[*at.clip(0, np.array(classes.data.shape) - 1).T].astype(int) - 1


def _units(
    molecules: pd.DataFrame,
    points: Points,
    maxima: np.ndarray,
    types: Raster,
    names: list[str],
    radius: float,
) -> Assignment:
    """Each molecule goes to the nearest maximum of the type that the map shows under it."""
    cluster, reach = _class_at(types, points.zyx), 2 * radius
    tree = KDTree(np.column_stack([maxima, _class_at(types, maxima) * 2 * reach]))
    places = np.column_stack([points.zyx, cluster * 2 * reach])
    distance, cell = tree.query(places, distance_upper_bound=reach)
    cell[np.isinf(distance)] = -1
    seeds = centroid_seeds(points.zyx, cell, np.arange(len(maxima)) + 1, radius / 5)
    seeds, grid = replace(seeds, centre=maxima), covering_grid(points, radius / 12, radius)
    columns = {"molecule_type": pd.Categorical.from_codes(cluster, names)}
    return draw_cells(molecules, points, seeds, cell, np.ones(len(cell)), grid, **columns)
