"""Which cells are neighbours in space. No edge joins two samples, or a cell to itself."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from napari_stx.methods.analyse.prepare import Prepared
from napari_stx.model.errors import InputError
from napari_stx.model.work import progress, record
from napari_stx.numerics.graphs import indicator_matrix as summing  # noqa: F401
from napari_stx.numerics.graphs import (
    laplacian,  # noqa: F401
    row_standardised,  # noqa: F401
    undirected,  # noqa: F401
)
from napari_stx.numerics.graphs import smoothing_matrix as smoothing  # noqa: F401
from napari_stx.numerics.neighbours import delaunay_edges as _delaunay
from napari_stx.numerics.neighbours import kd_partition as split_evenly  # noqa: F401
from napari_stx.numerics.neighbours import (
    kd_tree,  # noqa: F401
    on_lattice,
    spacing,
)
from napari_stx.numerics.neighbours import knn_edges as _nearest
from napari_stx.numerics.neighbours import radius_edges as edges_within

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix


def spatial_graph(
    data: Prepared,
    graph: str | None = None,
    neighbours: int = 6,
    radius_um: float | None = None,
    obsp: str = "",
) -> csr_matrix:
    """The graph that a method's shared parameters ask for, with what was measured recorded.

    Row i holds a 1 for each neighbour of cell i. Only "nearest" is not symmetric. A graph from
    ``obsp`` keeps its weights.
    """
    from scipy.sparse import csr_matrix

    progress("Finding neighbours")
    if obsp:
        return _supplied(data, obsp)
    tissues = [data.positions[members] for members in data.members]
    if graph is None and radius_um is not None:
        graph = "radius"
    elif graph is None:
        graph = "lattice" if tissues and all(map(on_lattice, tissues)) else "nearest"
    first, second, limits = [np.empty(0, np.intp)], [np.empty(0, np.intp)], []
    for members, points in zip(data.members, tissues, strict=True):
        if len(points) < 2:
            continue
        limit = radius_um or _longest_edge(points, graph)
        if graph in ("radius", "lattice"):
            i, j = edges_within(points, limit)
        else:
            i, j = _delaunay(points) if graph == "delaunay" else _nearest(points, neighbours)
            if np.isfinite(limit):
                short = np.linalg.norm(points[i] - points[j], axis=1) <= limit
                i, j = i[short], j[short]
        first.append(members[i])
        second.append(members[j])
        limits.append(limit)
    i, j = np.concatenate(first), np.concatenate(second)
    result = csr_matrix((np.ones(len(i)), (i, j)), shape=(len(data), len(data)))
    result.data[:] = 1
    record(graph=graph, mean_neighbours=round(result.nnz / max(len(data), 1), 2))
    if limits and np.isfinite(limits).all():
        record(radius_um=float(np.median(limits)))
    return result


def _longest_edge(points: np.ndarray, graph: str) -> float:
    if graph == "nearest":
        return np.inf
    if graph == "lattice":
        return 1.2 * spacing(points)  # short of a square's diagonal
    # Delaunay edges are pruned only where they span a gap or run along the hull.
    return spacing(points, 6) * (2 if graph == "delaunay" else 1.1)


def _supplied(data: Prepared, name: str) -> csr_matrix:
    from scipy.sparse import csr_matrix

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
