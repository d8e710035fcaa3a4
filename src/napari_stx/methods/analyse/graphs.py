"""Which cells are neighbours in space. No edge joins two samples, or a cell to itself."""

from __future__ import annotations

import hashlib
import threading
from collections import OrderedDict
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.sparse import csr_matrix

from napari_stx.methods.analyse import options
from napari_stx.methods.analyse.prepare import Prepared, length_name, prepare
from napari_stx.methods.registry import method
from napari_stx.model.errors import InputError
from napari_stx.model.results import Graph
from napari_stx.model.work import progress, record
from napari_stx.numerics.neighbours import (
    delaunay_edges,
    far_outside,
    knn_edges,
    on_lattice,
    radius_edges,
    spacing,
)

if TYPE_CHECKING:
    from anndata import AnnData

_CACHED_EDGES = 20_000_000  # 240 MB
_cache: OrderedDict[tuple[Any, ...], tuple[csr_matrix, dict[str, Any]]] = OrderedDict()
_cache_lock = threading.Lock()


@method
@options.shared_help
def spatial_neighbours(
    cells: AnnData,
    *,
    graph: options.GraphKind = None,
    neighbours: options.Neighbours = 6,
    radius_um: options.Radius = None,
    normalise: options.Normalise = None,
) -> Graph:
    """Build the graph of spatial neighbours: k-nearest, radius, Delaunay or lattice.

    Give its name as `obsp` to later analyses, so that all use one graph.

    Parameters
    ----------
    normalise
        As in the analyses. Unless it is "none", cells with no counts get no neighbours.
    {shared}

    Returns
    -------
    Graph
        An edge of weight 1 from each cell to each of its neighbours in the same sample.

    Examples
    --------
    >>> import napari_stx as stx
    >>> cells = stx.simulate.tissue().to_anndata()
    >>> stx.spatial_neighbours(cells, neighbours=8).describe()
    '200 cells with 8.0 neighbours on average'
    """
    data = prepare(cells, normalise, needs="places")
    edges = spatial_graph(data, graph, neighbours, radius_um).tocoo()
    ends = data.rows[edges.row], data.rows[edges.col]
    return Graph(csr_matrix((edges.data, ends), (cells.n_obs,) * 2), cells.obs_names)


def spatial_graph(
    data: Prepared,
    graph: str | None = None,
    neighbours: int = 6,
    radius_um: float | None = None,
    obsp: str = "",
) -> csr_matrix:
    """A new copy of the graph that a method's shared parameters ask for.

    Row i holds a 1 for each neighbour of cell i. Only "nearest" is not symmetric. A graph from
    ``obsp`` keeps its weights. Recently used graphs are kept by their content, and not built again.
    """
    progress("Finding neighbours")
    if obsp:
        return _supplied(data, obsp)
    digest = hashlib.sha256(data.positions.tobytes() + data.samples.tobytes()).digest()
    key = digest, data.positions.shape, graph, neighbours, radius_um
    adjacency, measured = _cache.get(key) or _build(data, graph, neighbours, radius_um)
    with _cache_lock:
        _cache[key] = adjacency, measured
        _cache.move_to_end(key)
        while sum(one.nnz + one.shape[0] for one, _ in _cache.values()) > _CACHED_EDGES:
            _cache.popitem(last=False)
        kept = key in _cache
    names = {"radius": length_name(data.cells, "radius")}
    record(**{names.get(name, name): value for name, value in measured.items()})
    return adjacency.copy() if kept else adjacency


def _build(
    data: Prepared, graph: str | None, neighbours: int, radius_um: float | None
) -> tuple[csr_matrix, dict[str, Any]]:
    """The adjacency matrix, and what was chosen and measured."""
    tissues = [data.positions[members] for members in data.members]
    if graph is None and radius_um is not None:
        graph = "radius"
    elif graph is None:
        graph = "lattice" if tissues and all(map(on_lattice, tissues)) else "nearest"
    first, second, limits = [np.empty(0, np.intp)], [np.empty(0, np.intp)], []
    for members, points in zip(data.members, tissues, strict=True):
        if graph == "delaunay" and (strays := far_outside(points)).any():
            members, points = members[~strays], points[~strays]  # or Qhull loses its precision
        if len(points) < 2:
            continue
        limit = radius_um or _longest_edge(points, graph)
        if graph in ("radius", "lattice"):
            i, j = radius_edges(points, limit)
        else:
            i, j = delaunay_edges(points) if graph == "delaunay" else knn_edges(points, neighbours)
            if np.isfinite(limit):
                short = np.linalg.norm(points[i] - points[j], axis=1) <= limit
                i, j = i[short], j[short]
        first.append(members[i])
        second.append(members[j])
        limits.append(limit)
    i, j = np.concatenate(first), np.concatenate(second)
    adjacency = csr_matrix((np.ones(len(i)), (i, j)), shape=(len(data), len(data)))
    adjacency.data[:] = 1
    measured = {"graph": graph, "mean_neighbours": round(adjacency.nnz / max(len(data), 1), 2)}
    if limits and np.isfinite(limits).all():
        measured["radius"] = float(np.median(limits))
    return adjacency, measured


def _longest_edge(points: np.ndarray, graph: str) -> float:
    if graph == "nearest":
        return np.inf
    if graph == "lattice":
        return 1.2 * spacing(points)  # short of a square's diagonal
    # Delaunay edges are pruned only where they span a gap or run along the hull.
    return spacing(points, 6) * (2 if graph == "delaunay" else 1.1)


def _supplied(data: Prepared, name: str) -> csr_matrix:
    if name not in data.cells.obsp:
        known = ", ".join(data.cells.obsp) or "none"
        raise InputError(f"The cells have no graph {name!r} in obsp: they have {known}.")
    edges = csr_matrix(data.cells.obsp[name], dtype=float)[data.rows][:, data.rows].tocoo()
    if not (np.isfinite(edges.data) & (edges.data >= 0)).all():
        raise InputError(f"The graph {name!r} has negative or missing weights: remove them.")
    i, j = edges.row, edges.col
    kept = (i != j) & (data.samples[i] == data.samples[j]) & (edges.data > 0)
    record(mean_neighbours=round(kept.sum() / max(len(data), 1), 2))
    return csr_matrix((edges.data[kept], (i[kept], j[kept])), shape=edges.shape)
