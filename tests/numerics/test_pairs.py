import numpy as np
import pytest
from scipy.spatial import KDTree

from napari_stx.numerics.pairs import close_pairs


@pytest.mark.parametrize(("count", "reach"), [(0, 1), (1, 1), (300, 2), (300, 20)])
def test_the_pairs_are_those_of_a_search_tree(count, reach):
    points = np.random.default_rng(0).integers(0, (4, 30, 20), (count, 3))
    a, b, distance = close_pairs(points, reach)
    pairs = sorted(zip(np.minimum(a, b), np.maximum(a, b), strict=True))
    assert pairs == sorted(KDTree(points).query_pairs(reach))
    np.testing.assert_allclose(distance, np.linalg.norm(points[a] - points[b], axis=1))
