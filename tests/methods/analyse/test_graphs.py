import numpy as np
import pandas as pd
import pytest
from gene_tissues import as_cells, planted_cells
from scipy.spatial.distance import cdist

from napari_stx import InputError, Work
from napari_stx.methods.analyse import graphs
from napari_stx.methods.analyse.genes.moran import moran
from napari_stx.methods.analyse.prepare import prepare

KINDS = ["nearest", "radius", "delaunay", "lattice"]


def graph_of(points, *arguments, obs=(), **keywords):
    data = prepare(as_cells(np.ones((len(points), 1)), points, **dict(obs)))
    return graphs.spatial_graph(data, *arguments, **keywords).toarray()


@pytest.mark.parametrize("axes", [2, 3])
def test_nearest_and_radius_equal_brute_force(axes):
    points = np.random.default_rng(0).random((60, axes))
    distances = cdist(points, points) + np.diag(np.full(60, np.inf))
    np.testing.assert_array_equal(graph_of(points), distances.argsort().argsort() < 6)
    np.testing.assert_array_equal(graph_of(points, radius_um=0.3), distances <= 0.3)


def test_lattices_are_recognised():
    row, column = np.divmod(np.arange(100), 10)
    assert graph_of(np.column_stack([row, column]))[55].sum() == 4
    hexagons = graph_of(np.column_stack([row * 0.75**0.5, column + row % 2 / 2]))
    assert (hexagons[55].sum(), hexagons[0].sum()) == (6, 2)


def test_delaunay_does_not_bridge_a_gap():
    points = np.random.default_rng(0).random((200, 2))
    points[100:, 0] += 2
    graph = graph_of(points, "delaunay")
    assert not graph[:100, 100:].any()
    assert 5 < graph.sum(axis=1).mean() < 6
    assert graph_of(points, "delaunay", radius_um=5)[:100, 100:].any()


@pytest.mark.parametrize("kind", KINDS)
def test_no_edge_joins_samples_that_overlap(kind):
    sample = np.arange(80) % 2
    graph = graph_of(np.random.default_rng(0).random((80, 2)), kind, obs={"sample": sample})
    assert graph.any()
    assert not graph[sample[:, None] != sample].any()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "points",
    [
        np.zeros((9, 2)),
        np.arange(9)[:, None] * [1, 2],
        [[0, 0], [0, 1], [1, 0], [1, 1], [1, 1]],
        [[0, 0, 0], [0, 1, 1], [1, 0, 0], [1, 1, 1]],
    ],
)
def test_degenerate_layouts_leave_no_cell_alone(kind, points):
    graph = graph_of(points, kind)
    assert graph.any(axis=1).all()
    assert not graph.diagonal().any()


def test_a_supplied_graph_keeps_its_weights_within_samples():
    cells = as_cells(np.ones((3, 1)), np.zeros((3, 2)), sample=["a", "a", "b"])
    cells.obsp["mine"] = np.arange(1.0, 10).reshape(3, 3)
    graph = graphs.spatial_graph(prepare(cells), obsp="mine").toarray()
    np.testing.assert_array_equal(graph, [[0, 2, 0], [4, 0, 0], [0, 0, 0]])
    with pytest.raises(InputError, match="they have mine"):
        graphs.spatial_graph(prepare(cells), obsp="other")


@pytest.fixture
def built(monkeypatch):
    """An entry for each graph that is built, from an empty cache."""
    calls, build = [], graphs._build
    monkeypatch.setattr(graphs, "_cache", type(graphs._cache)())
    monkeypatch.setattr(graphs, "_build", lambda *given: calls.append(1) or build(*given))
    return calls


def test_a_graph_is_built_once_and_callers_cannot_spoil_it(built):
    cells = planted_cells(50)
    graphs.spatial_graph(prepare(cells)).data[:] = 0
    with Work().active() as work:
        assert graphs.spatial_graph(prepare(cells.copy())).sum() == 300
    assert (len(built), work.measured["mean_neighbours"]) == (1, 6)


def test_other_positions_samples_or_options_give_another_graph(built):
    cells = planted_cells(50)
    graphs.spatial_graph(prepare(cells))
    cells.obsm["spatial"][0] += 1
    graphs.spatial_graph(prepare(cells))
    cells.obs["sample"] = np.arange(50) % 2
    for given in {}, {"neighbours": 4}, {"graph": "delaunay"}, {"radius_um": 20}:
        graphs.spatial_graph(prepare(cells), **given)
    assert len(built) == 6


def test_the_graph_used_longest_ago_makes_room(built, monkeypatch):
    monkeypatch.setattr(graphs, "_CACHED_EDGES", 700)
    data = prepare(planted_cells(50))
    for neighbours in 4, 5, 4, 6, 4:
        graphs.spatial_graph(data, neighbours=neighbours)
    assert (len(built), len(graphs._cache)) == (3, 2)
    assert graphs.spatial_graph(data, neighbours=20).nnz == 1000
    assert not graphs._cache


def test_spatial_neighbours_gives_the_graph_that_analyses_build():
    cells = planted_cells(80)
    cells.obsm["spatial"][3] = np.nan
    found = graphs.spatial_neighbours(cells, graph="delaunay")
    assert found.cells.equals(cells.obs_names) and not found.adjacency[3].nnz
    cells.obsp["kept"] = found.adjacency
    given, own = moran(cells, obsp="kept"), moran(cells, graph="delaunay")
    pd.testing.assert_frame_equal(given.table, own.table, check_exact=True)
    assert graphs.spatial_neighbours(cells[:0]).adjacency.shape == (0, 0)
