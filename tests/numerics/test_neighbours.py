import numpy as np
import pytest
from scipy.spatial.distance import cdist

from napari_stx import InputError
from napari_stx.numerics import neighbours


def test_approximate_neighbours_are_nearly_the_exact_ones(monkeypatch):
    scores = np.random.default_rng(0).normal(size=(12_000, 6)).astype(np.float32)
    exact = neighbours.knn_self(scores, 5)[1]
    monkeypatch.setattr(neighbours, "_EXACT_UP_TO", 0)
    assert (neighbours.knn_self(scores, 5)[1] == exact).mean() > 0.98


def test_a_radius_that_joins_everything_is_refused():
    with pytest.raises(InputError, match="smaller"):
        neighbours.radius_edges(np.random.default_rng(0).random((20_000, 2)), 2)


def test_knn_is_exact_in_batches_and_takes_what_there_is(monkeypatch):
    monkeypatch.setattr(neighbours, "_QUERIES", 7)
    among, queries = np.split(np.random.default_rng(0).normal(size=(25, 3)), [5])
    np.testing.assert_array_equal(
        neighbours.knn(among, queries, 9)[1], cdist(queries, among).argsort()
    )
