import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import map_coordinates

from napari_stx.model.experiment import Image, Tile
from napari_stx.model.warp import Warp, interpolate

IMAGE = Image("1", "a")
TURNED = np.array([[0.999, 0.02, -3.3], [-0.02, 1.001, 4.6]])
BEND = np.random.default_rng(0).normal(0, 1, (2, 4, 5))
WARPS = [Warp(), Warp(np.array([[1.0, 0, -4], [0, 1, 7]])), Warp(TURNED), Warp(TURNED, 0, BEND, 20)]


def waves(y, x):
    return np.sin(y / 5) + np.cos(x / 6)


def tile(warp, pixels=None):
    pixels = waves(*np.indices((60, 80)))[None] if pixels is None else pixels
    return Tile("1", {IMAGE: pixels}, warps={IMAGE: warp})


@pytest.mark.parametrize("warp", WARPS)
def test_pixels_come_from_where_to_raw_says_and_are_missing_beyond_the_image(warp):
    y, x = warp.to_raw(*np.indices((60, 80)))
    depth = np.minimum(np.minimum(y, 59 - y), np.minimum(x, 79 - x))
    aligned = tile(warp).read(IMAGE)[0]
    assert aligned.dtype == np.float32
    assert np.abs(aligned - waves(y, x))[depth > 2].max() < 0.03
    assert np.isfinite(aligned[depth > -0.4]).all()
    assert np.isnan(aligned[depth < -0.6]).all()


@pytest.mark.parametrize("warp", WARPS)
@given(st.integers(-30, 80), st.integers(-30, 100), st.integers(0, 40), st.integers(0, 40))
def test_any_window_equals_that_part_of_the_whole(warp, top, left, height, width):
    whole = tile(warp).read(IMAGE, (slice(-30, 120), slice(-30, 140)))
    part = tile(warp).read(IMAGE, (slice(top, top + height), slice(left, left + width)))
    np.testing.assert_allclose(
        part, whole[:, top + 30 :, left + 30 :][:, :height, :width], atol=0.02
    )


@pytest.mark.parametrize(
    "warp",
    [
        *WARPS[2:],
        Warp(np.array([[0.8, 0.6, -20.2], [-0.6, 0.8, 25.13]])),
        Warp(np.array([[-1.0, 0, 50.25], [0, -1, 90.25]])),
        Warp(np.array([[0, 1.3, 0.12], [0.7, 0, 0.12]]), 0, BEND, 17.5),
    ],
)
def test_any_turn_flip_or_bend_equals_bicubic_interpolation_up_to_the_rim(warp):
    pixels = np.random.default_rng(0).random((2, 60, 80), "f4")
    y, x = (at.astype("f4") for at in warp.to_raw(*np.indices((60, 80))))
    seen = (np.abs(y - 29.5) < 30) & (np.abs(x - 39.5) < 40)
    for found, plane in zip(tile(warp, pixels).read(IMAGE), pixels, strict=True):
        expected = cv2.remap(plane, x, y, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
        # OpenCV 4 rounds positions to a 32nd of a pixel.
        np.testing.assert_allclose(found, np.where(seen, expected, np.nan), atol=0.04)


def test_an_unknown_focus_and_a_read_only_target_are_refused():
    pixels = np.ones((2, 60, 80), "f4")
    with pytest.raises(ValueError, match="finite"):
        tile(Warp(dz=np.nan), pixels).read(IMAGE)
    pixels.flags.writeable = False
    with pytest.raises(ValueError, match="writable"):
        tile(Warp(dz=0.5), pixels).read(IMAGE, out=pixels)


def test_a_shift_by_whole_pixels_keeps_the_values_and_spreads_no_gap():
    pixels = np.random.default_rng(0).random((1, 60, 80), "f4")
    pixels[0, 20, 30] = np.nan
    aligned = tile(WARPS[1], pixels).read(IMAGE)
    np.testing.assert_array_equal(aligned[:, 4:, :-7], pixels[:, :-4, 7:])


def test_focus_drift_moves_planes_and_leaves_out_those_not_seen():
    pixels = np.arange(5, dtype="u2")[:, None, None] * np.ones((4, 4), "u2")
    aligned = tile(Warp(dz=1.25), pixels).read(IMAGE)[:, 0, 0]
    np.testing.assert_allclose(aligned, [1.25, 2.25, 3.25, 4, np.nan])


def test_a_tilt_moves_the_planes_of_each_pixel_by_its_own_amount_in_any_window():
    warp = Warp(dz=-1.3, tilt=(0.04, 0.013))
    z, y, x = np.indices((6, 60, 80))
    expected = z + warp.dz_at(y, x)
    expected = np.where(np.abs(expected - 2.5) > 3, np.nan, expected.clip(0, 5))
    aligned = tile(warp, z).read(IMAGE, (slice(7, 60), slice(21, 80)))
    exact = np.abs(np.abs(z + warp.dz_at(y, x) - 2.5) - 3)[:, 7:, 21:] > 1e-4
    np.testing.assert_allclose(aligned[exact], expected[:, 7:, 21:][exact], atol=1e-5)
    assert warp.focus((60, 80)) == pytest.approx((-1.3 + 3.387 / 2, 3.387))


def test_interpolation_equals_scipy():
    y, x = np.random.default_rng(0).uniform(-2, 7, (2, 50))
    expected = [map_coordinates(grid, [y, x], order=1, mode="nearest") for grid in BEND]
    np.testing.assert_allclose(interpolate(BEND, y, x), expected)
