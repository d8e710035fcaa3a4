import cv2
import numpy as np
import pytest
from scipy import ndimage

from napari_stx.numerics.blur import filter_known, gaussian_blur, normalised_convolution


@pytest.mark.parametrize("shape", [(20, 20), (4, 20, 20)])
def test_a_hole_stays_a_hole_and_darkens_nothing(shape):
    image = np.full(shape, 7, np.float32)
    image[..., 5:9, 5:] = np.nan
    np.testing.assert_allclose(gaussian_blur(image, 2, depth=2), image, rtol=1e-5)


def test_without_holes_it_is_the_plain_gaussian():
    image = np.random.default_rng(0).random((5, 30, 30), np.float32)
    expected = ndimage.gaussian_filter(image, (1, 2, 2))
    np.testing.assert_allclose(gaussian_blur(image, 2, depth=2), expected, atol=1e-4)


def test_shrinking_loses_only_blocks_without_a_known_pixel():
    image = np.array([[1, np.nan, np.nan, np.nan], [3, np.nan, np.nan, np.nan]], np.float32)
    small = filter_known(lambda a: cv2.resize(a, (2, 1), interpolation=cv2.INTER_AREA), image)
    np.testing.assert_array_equal(small, [[2, np.nan]])


def test_the_mean_follows_the_weights_and_is_zero_far_from_them():
    values, weights = np.zeros((2, 1, 7), np.float32)
    values[0, :2], weights[0, :2] = (2, 6), (3, 1)
    mean = normalised_convolution(lambda a: cv2.blur(a, (3, 1)), values * weights, weights)
    np.testing.assert_allclose(mean[0, [1, 2, 6]], [3, 6, 0], rtol=1e-6)
