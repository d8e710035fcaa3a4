"""Linear filters that allow for missing pixels, by normalised convolution.

Knutsson and Westin (1993). Normalized and differential convolution.
"""

from __future__ import annotations

from collections.abc import Callable

import cv2
import numpy as np

LinearFilter = Callable[[np.ndarray], np.ndarray]


def normalised_convolution(
    linear: LinearFilter, weighted: np.ndarray, weights: np.ndarray, *, ridge: float = 0.0
) -> np.ndarray:
    """The local weighted mean, from values already multiplied by their weights.

    `ridge` is added to the filtered weights. Far from any weight the mean is 0.
    """
    return linear(weighted) / np.maximum(linear(weights) + ridge, 1e-6)


def filter_known(linear: LinearFilter, image: np.ndarray) -> np.ndarray:
    """Filter the pixels that are not NaN; the others stay NaN.

    A filter that shrinks the image gives NaN only where it met no known pixel.
    """
    known = ~np.isnan(image)
    if known.all():
        return linear(image)
    total, weight = linear(np.where(known, image, 0)), linear(known.astype(np.float32))
    shown = known if known.shape == weight.shape else weight > 0
    return np.divide(total, weight, out=np.full_like(total, np.nan), where=shown)


def gaussian_blur(image: np.ndarray, sigma: float, depth: float = np.inf) -> np.ndarray:
    """The Gaussian mean of the known pixels of a (y, x) or (z, y, x) image.

    Planes lie `depth` pixels apart.
    """

    def linear(values: np.ndarray) -> np.ndarray:
        if values.ndim == 2:
            return cv2.GaussianBlur(values, (0, 0), sigma, borderType=cv2.BORDER_REFLECT)
        planes = np.stack([linear(plane) for plane in values])
        deep = sigma / depth
        if len(planes) == 1 or deep < 1 / 8:
            return planes
        weights = cv2.getGaussianKernel(2 * int(4 * deep + 0.5) + 1, deep)
        mixing = cv2.filter2D(np.eye(len(planes)), -1, weights, borderType=cv2.BORDER_REFLECT)
        return np.tensordot(mixing.astype(planes.dtype), planes, 1)

    return filter_known(linear, image)
