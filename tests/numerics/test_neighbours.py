import numpy as np
import pytest

from napari_stx import InputError
from napari_stx.numerics import neighbours


def test_a_radius_that_joins_everything_is_refused():
    with pytest.raises(InputError, match="smaller"):
        neighbours.radius_edges(np.random.default_rng(0).random((20_000, 2)), 2)
