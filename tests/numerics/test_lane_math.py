import numba
import numpy as np
import pytest

from napari_stx.model.lanes import load, store
from napari_stx.numerics import lane_math


@numba.njit
def _apply(values, index, out):
    for at in range(0, len(values), 8):
        some = load(values, at, 8)
        store(out[0], at, 8, lane_math.exp(some))
        store(out[1], at, 8, lane_math.log(some * some))
        store(out[2], at, 8, lane_math.sqrt(some * some))
        store(out[3], at, 8, lane_math.look_up(values, 2, load(index, at, 8)))
    store(out[4], 0, 8, lane_math.load_strided(values, 1, 3, 6, 8))
    return lane_math.greatest(load(values, 0, 32))


def test_lanes_agree_with_numpy():
    rng = np.random.default_rng(0)
    values = (np.geomspace(1e-9, 100, 800) * rng.choice([-1, 1], 800)).astype(np.float32)
    rng.shuffle(values)
    index, out = rng.uniform(0, 700, 800).astype(np.float32), np.zeros((5, 800), np.float32)
    assert _apply(values, index, out) == pytest.approx(values[:32].max())
    np.testing.assert_allclose(out[0], np.exp(values.clip(-40, 40)), rtol=1e-5)
    np.testing.assert_allclose(out[1], np.log(values**2), atol=1e-5)
    np.testing.assert_allclose(out[2], np.abs(values), rtol=1e-6)
    np.testing.assert_array_equal(out[3], values[2 + index.astype(int)])
    np.testing.assert_array_equal(out[4, :8], values[[1, 4, 7, 10, 13, 16, 16, 16]])
