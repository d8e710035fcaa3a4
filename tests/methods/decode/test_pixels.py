import numpy as np
import pytest
from planted_barcodes import plant
from scipy.ndimage import gaussian_filter

from napari_stx.methods.decode.pixels import band_pass, hot_pixels, read_aligned
from napari_stx.model.experiment import Experiment


def read(plane):
    experiment = Experiment.from_array(plane)
    return read_aligned(experiment.tiles[0], experiment.signal, experiment.tiles[0].whole)[0, 0]


@pytest.mark.parametrize("dtype", ["u2", "i4", "f8", ">u2"])
def test_hot_pixels_are_mended_and_sharp_spots_are_not(dtype):
    clean = plant((40, 40), [(20, 20), (30, 9.5)], np.full((2, 1, 1), 3000), 0.7)[0, 0].astype(
        dtype
    )
    plane = clean.copy()
    plane[5, 5] = plane[0, 30] = plane[0, 31] = 4000
    assert list(hot_pixels(plane)) == [30, 31, 205]
    np.testing.assert_allclose(read(plane), clean, atol=20)


def test_padding_is_missing_but_a_black_background_is_not():
    plane = np.random.default_rng(0).uniform(0.1, 0.2, (40, 40))
    plane[30:], plane[:, :4] = 0, 0
    np.testing.assert_array_equal(np.isnan(read(plane)), plane == 0)
    spot = np.rint(plant((40, 40), [(20, 20)], np.full((1, 1, 1), 99), noise=0)[0, 0] - 100)
    assert not np.isnan(read(spot)).any()


def test_band_pass_equals_scipy():
    plane = np.random.default_rng(0).normal(100, 10, (50, 60)).astype("f4")
    stack = plane[None, None].copy()
    band_pass(stack, 1.2, 3.0)
    expected = gaussian_filter(plane, 1.2, truncate=3) - gaussian_filter(plane, 3.0, truncate=3)
    np.testing.assert_allclose(stack[0, 0], expected, atol=1e-3)


def test_the_edge_of_what_is_missing_does_not_ring():
    stack = np.full((1, 1, 90, 90), 1000, "f4")
    stack[..., 50:], stack[..., :7, :] = np.nan, np.nan
    missing = np.isnan(stack)
    band_pass(stack, 1.2, 3.0)
    np.testing.assert_array_equal(np.isnan(stack), missing)
    assert np.nanmax(np.abs(stack)) < 1


@pytest.mark.filterwarnings("error")
def test_hot_pixels_are_found_beside_unknown_ones():
    plane = np.random.default_rng(0).normal(100, 3, (64, 64)).astype(np.float32)
    plane[:20], plane[40, 40] = np.nan, 5000
    assert hot_pixels(plane).tolist() == [40 * 64 + 40]
    assert not len(hot_pixels(plane * np.nan))
