"""Registration's fast passes, against plain ways to the same numbers."""

import numpy as np
import pytest
from scipy import ndimage

from napari_stx.methods.register.blocks import widened, window_sums
from napari_stx.methods.register.deformation import shifts_at
from napari_stx.methods.register.near_points import neighbours, pairs_within
from napari_stx.methods.register.point_sets import move, rigid, vote
from napari_stx.methods.register.spots import brightest, find_peaks


@pytest.mark.parametrize("extent", [(100, 100), (0, 5000), (2, 2)])
@pytest.mark.parametrize("radius", [0.75, 30])
def test_near_pairs_are_all_found_once(extent, radius):
    rng = np.random.default_rng(0)
    a, b = rng.uniform(-0.2, 1.2, (200, 2)) * extent, rng.random((300, 2)) * extent

    def near(some):
        return np.abs(some[:, None] - b).max(2) <= radius

    for found, wanted in (
        (neighbours(a, b, radius), near(a)),
        (pairs_within(b, radius), np.triu(near(b), 1)),
    ):
        assert sorted(np.transpose(found).tolist()) == np.argwhere(wanted).tolist()


@pytest.mark.parametrize("sigma", [0.8, 1.4, 3.0])
def test_peaks_lie_on_the_maxima_of_the_band(sigma):
    rng = np.random.default_rng(0)
    places = 9 + 20 * np.indices((5, 7)).reshape(2, -1).T + rng.random((35, 2))
    y, x = np.indices((99, 139))[..., None] - places.T[:, None, None]
    image = rng.poisson(100 + 900 * np.exp(-(y**2 + x**2) / (2 * sigma**2)).sum(2)).astype("u2")
    spots = find_peaks(image, sigma)
    spots = spots[spots[:, 3] > 10]
    assert len(spots) == len(places)
    assert np.abs(spots[:, None, :2] - places).max(2).min(0).max() < 0.3

    blur = max(0.85 * sigma, 0.9)
    radius = int(2.5 * blur + 0.5)
    band = ndimage.gaussian_filter(image * 1.0, blur, mode="mirror", radius=radius)
    band -= ndimage.uniform_filter(band, 2 * radius + 1, mode="mirror")
    noise = ndimage.maximum_filter(band, 3)[*np.rint(spots[:, :2]).astype(int).T] / spots[:, 3]
    assert noise == pytest.approx(noise[0], rel=1e-4)


def test_a_dim_corner_has_its_share_of_the_first_spots():
    spots = np.random.default_rng(0).uniform(1, 600, (5000, 4))
    spots[(spots[:, :2] < 205).all(1), 3] /= 1000
    assert (brightest(spots, 3000)[:900, :2] < 201).all(1).sum() == pytest.approx(100, abs=5)


@pytest.mark.parametrize("degrees", [0, 0.6])
def test_a_shift_that_fits_only_the_middle_does_not_end_the_search(degrees):
    points = np.random.default_rng(0).uniform(0, 1000, (3000, 2))
    moved = move(rigid(np.array([3, -2]), np.radians(degrees), 500), points)
    match = vote(points, moved, 30, 1, np.radians(np.linspace(-1, 1, 11)).tolist())
    assert match.throughout == (not degrees)
    assert np.abs(move(match.matrix, points) - moved).max() < 0.1


def test_filters_of_blocks():
    maps = np.random.default_rng(0).random((2, 9, 13)).astype("f4")
    sums = 25 * ndimage.uniform_filter(maps, (1, 5, 5), mode="constant")
    assert window_sums(maps, 5) == pytest.approx(sums, rel=1e-5)
    for within in (None, maps > 0.5):
        wanted = ndimage.binary_dilation(maps > 0.97, np.ones((1, 3, 3)), 2, within)
        assert np.array_equal(widened(maps > 0.97, 2, within), wanted)


@pytest.mark.parametrize("nodes", [(2, 2), (5, 9)])
def test_shifts_are_bilinear_and_flat_beyond_the_nodes(nodes):
    rng = np.random.default_rng(0)
    shifts, points = rng.normal(size=(2, *nodes)), rng.uniform(-30, 130, (200, 2))
    wanted = [
        ndimage.map_coordinates(one, points.T / 12, order=1, mode="nearest") for one in shifts
    ]
    np.testing.assert_allclose(shifts_at(shifts, 12, points).T, wanted, atol=1e-12)
