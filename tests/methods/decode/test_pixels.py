import numpy as np
import pytest
from planted_barcodes import plant
from scipy.ndimage import gaussian_filter, minimum_filter

from napari_stx.methods.decode.band_pass import band_pass
from napari_stx.methods.decode.pixels import read_aligned
from napari_stx.methods.decode.repair import hot_pixels
from napari_stx.methods.decode.unmixing import unmix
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


@pytest.mark.parametrize("shape", [(3, 3), (9, 17), (64, 16), (70, 101)])
def test_every_hot_pixel_is_found_wherever_it_lies(shape):
    rng = np.random.default_rng(0)
    plane = rng.normal(100, 3, shape).astype("f4")
    plane[::2, ::2] += rng.exponential(200, shape)[::2, ::2]
    around = np.pad(plane, 1, "reflect")
    top = np.minimum(
        np.maximum(around[:-2, 1:-1], around[2:, 1:-1]),
        np.maximum(around[1:-1, :-2], around[1:-1, 2:]),
    )
    rise = top - minimum_filter(plane, 3)
    expected = np.flatnonzero(plane > top + 5 * (rise + rise[::8, ::8].mean()))
    assert len(expected)
    np.testing.assert_array_equal(hot_pixels(plane), expected)


def test_lone_photons_are_not_hot():
    counts = np.zeros((128, 128), "u2")
    counts[::8, ::8] = 1
    counts[:24][::8, ::8] = 0
    counts[:24] = np.indices((24, 128)).sum(0) % 2  # a slack of just under one count
    np.testing.assert_array_equal(read(counts), counts)


@pytest.mark.parametrize("side", [30, 150])
def test_few_or_many_spots_are_restored_below_any_ceiling(side):
    places = np.mgrid[15:side:30, 15:side:30].reshape(2, -1).T + 0.3
    true = plant((side, side), places, np.full((len(places), 1, 1), 9000), sigma=2)[0, 0]
    np.testing.assert_allclose(read(np.minimum(true, 3000)), true, rtol=0.06)


def test_padding_is_missing_but_a_black_background_is_not():
    plane = np.random.default_rng(0).uniform(0.1, 0.2, (40, 40))
    plane[30:], plane[:, :4] = 0, 0
    np.testing.assert_array_equal(np.isnan(read(plane)), plane == 0)
    spot = np.rint(plant((40, 40), [(20, 20)], np.full((1, 1, 1), 99), noise=0)[0, 0] - 100)
    assert not np.isnan(read(spot)).any()


@pytest.mark.parametrize("shape", [(50, 60), (1, 1), (3, 97), (33, 5), (64, 64)])
def test_band_pass_equals_scipy(shape):
    plane = np.random.default_rng(0).normal(100, 10, shape).astype("f4")
    stack = plane[None, None].copy()
    band_pass(stack, 1.2, 3.0)
    expected = gaussian_filter(plane, 1.2, truncate=3) - gaussian_filter(plane, 3.0, truncate=3)
    np.testing.assert_allclose(stack[0, 0], expected, atol=1e-3)


def test_planes_are_smoothed_and_one_beyond_the_focus_range_gets_its_neighbours_light():
    stack = np.random.default_rng(0).normal(100, 10, (2, 6, 20, 41)).astype("f4")[..., ::-1]
    stack[1, :2], stack[1, :, 4, 5] = np.nan, np.nan
    flat = stack.copy()
    band_pass(flat, 1.2, 3.0)
    band_pass(stack, 1.2, 3.0, 0.8, scale=2)
    along = np.exp(-0.5 * (np.subtract.outer(range(6), range(6)) / 0.8) ** 2)
    expected = np.einsum("zk,ikyx->izyx", 2 * along / along.sum(1).max(), np.nan_to_num(flat))
    expected[1, 0], expected[1, :, 4, 5] = np.nan, np.nan
    np.testing.assert_allclose(stack, expected, atol=1e-3)


def test_unmixing_is_a_product_in_which_missing_pixels_are_dark_and_stay_missing():
    rng = np.random.default_rng(0)
    stack = rng.normal(size=(5, 3, 7, 11)).astype("f4")
    stack[rng.random(stack.shape) < 0.1] = np.nan
    matrix = np.tril(rng.normal(size=(5, 5)))
    expected = np.tensordot(matrix, np.nan_to_num(stack), 1) + 0 * stack
    unmix(stack, matrix)
    np.testing.assert_allclose(stack, expected, atol=1e-5)
    with pytest.raises(ValueError, match="cannot unmix 4 images"):
        unmix(stack[:4], matrix)


def test_an_unknown_weight_is_not_taken_for_none():
    unmix(stack := np.ones((2, 3), "f4"), np.array([[1, np.nan], [0, 1]]))
    np.testing.assert_array_equal(stack, [[np.nan] * 3, [1] * 3])


@pytest.mark.parametrize(
    "change", [lambda s: band_pass(s, 1, 2), lambda s: unmix(s, np.eye(1) * 2)]
)
def test_read_only_pixels_are_not_written_to(change):
    stack = np.ones((1, 1, 5, 5), "f4")
    stack.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        change(stack)
    assert (stack == 1).all()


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
