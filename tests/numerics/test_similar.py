import numpy as np
import pytest
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from napari_stx import Work
from napari_stx.numerics import similar


def test_approximate_neighbours_are_nearly_the_exact_ones_for_any_workers(monkeypatch):
    scores = np.random.default_rng(0).normal(size=(12_000, 6)).astype(np.float32)
    scores[:24] += 10  # a rare type
    exact = KDTree(scores).query(scores[:2000], 5)[1]
    monkeypatch.setattr(similar, "_EXACT_UP_TO", 0)
    with Work(workers=1).active():
        found = similar.knn_self(scores, 5)[1]
    assert (found[:2000] == exact).mean() > 0.98 and (found[:24] == exact[:24]).all()
    with Work(workers=3).active():
        np.testing.assert_array_equal(similar.knn_self(scores, 5)[1], found)


@pytest.mark.parametrize(("rows", "count"), [(5, 9), (1024, 1), (2061, 70)])
def test_knn_is_exact_in_batches_and_takes_what_there_is(monkeypatch, rows, count):
    monkeypatch.setattr(similar, "_QUERIES", 7)
    among, queries = np.split(np.random.default_rng(0).normal(1e4, 1, (rows + 20, 3)), [rows])
    distances, found = similar.knn(among, queries, count)
    np.testing.assert_array_equal(found, cdist(queries, among).argsort()[:, :count])
    np.testing.assert_allclose(distances, np.sort(cdist(queries, among))[:, :count])


def test_a_mutual_choice_weighs_twice_as_much():
    graph = similar.knn_graph(np.array([[0.0], [1], [3]]), 1).toarray()
    np.testing.assert_array_equal(graph, [[0, 1, 0], [1, 0, 0.5], [0, 0.5, 0]])
