import numpy as np
import pytest

from napari_stx import InputError
from napari_stx.numerics import neighbours


def test_a_radius_that_joins_everything_is_refused():
    with pytest.raises(InputError, match="smaller"):
        neighbours.radius_edges(np.random.default_rng(0).random((20_000, 2)), 2)


@pytest.mark.parametrize(("count", "parts"), [(1000, 1), (1000, 37), (101, 100), (5, 9), (0, 3)])
def test_patches_are_even_and_their_boxes_do_not_overlap(count, parts):
    points = np.random.default_rng(0).random((count, 2)) * (5, 1)
    patch = neighbours.kd_partition(points, parts)
    sizes = np.bincount(patch)
    assert len(sizes) == min(count, parts) and set(sizes) <= {count // parts, count // parts + 1}
    for one in range(len(sizes)):
        own = points[patch == one]
        inside = ((points >= own.min(axis=0)) & (points <= own.max(axis=0))).all(axis=1)
        assert inside.sum() == len(own)
