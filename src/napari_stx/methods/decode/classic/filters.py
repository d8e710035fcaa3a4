"""Filters that bring out spots. Each works on the last two axes, and keeps NaN as missing."""

from __future__ import annotations

from collections.abc import Callable

import cv2
import numpy as np

from napari_stx.model.errors import InputError
from napari_stx.model.raster import Array, load


def top_hat(image: Array, radius_px: float) -> np.ndarray:
    """The white top-hat: the light in features too small to hold a disc of `radius_px`.

    Parameters
    ----------
    image
        Pixels whose last two axes are y and x. NaN is missing, and stays so.
    radius_px
        At least 1, and more than the radius of a spot.

    Returns
    -------
    ndarray
        Float32, of the image's shape.

    Examples
    --------
    >>> import napari_stx as stx
    >>> stx.top_hat([[10, 10, 50, 10, 10]], 1).tolist()
    [[0.0, 0.0, 40.0, 0.0, 0.0]]
    """
    if not radius_px >= 1:
        raise InputError(f"The radius cannot be {radius_px}: give at least 1 pixel.")
    steps = np.arange(-int(radius_px), int(radius_px) + 1)
    disc = (np.hypot(steps, steps[:, None]) <= radius_px).astype(np.uint8)

    def one(plane: np.ndarray, hole: np.ndarray) -> np.ndarray:
        floor = cv2.erode(np.where(hole, np.inf, plane), disc)
        return plane - cv2.dilate(np.where(hole, -np.inf, floor), disc)

    return _by_plane(image, one)


def band_pass(image: Array, narrow_px: float, wide_px: float) -> np.ndarray:
    """The difference of two Gaussians, which removes both pixel noise and background.

    Parameters
    ----------
    image
        Pixels whose last two axes are y and x. NaN is missing, and stays so.
    narrow_px, wide_px
        The two sigmas: about that of a spot, and two or three times as much.

    Returns
    -------
    ndarray
        Float32, of the image's shape, with the background at 0.

    Examples
    --------
    >>> import napari_stx as stx
    >>> (stx.band_pass([[10, 10, 50, 10, 10]], 0.5, 2) > 0).tolist()
    [[False, False, True, False, False]]
    """
    from napari_stx.methods.decode.band_pass import band_pass as filter_stack

    if not 0 < narrow_px < wide_px:
        raise InputError(f"The sigmas cannot be {narrow_px} and {wide_px}: give 0 < narrow < wide.")
    out = _floats(image)
    filter_stack(out.reshape(-1, 1, *out.shape[-2:]), narrow_px, wide_px)
    return out


def richardson_lucy(image: Array, sigma_px: float, iterations: int = 20) -> np.ndarray:
    """Richardson-Lucy deconvolution, which undoes a Gaussian blur.

    Parameters
    ----------
    image
        Pixels whose last two axes are y and x. NaN is missing, and negative values count as 0.
    sigma_px
        The width of the blur.
    iterations
        More give a sharper image, with more noise.

    Returns
    -------
    ndarray
        Float32, of the image's shape.

    References
    ----------
    Richardson (1972). Bayesian-based iterative method of image restoration.
    Lucy (1974). An iterative technique for the rectification of observed distributions.

    Examples
    --------
    >>> import napari_stx as stx
    >>> stx.richardson_lucy([[0, 5, 24, 40, 24, 5, 0]], 1).round().tolist()
    [[0.0, 0.0, 6.0, 86.0, 6.0, 0.0, 0.0]]
    """
    if not sigma_px > 0:
        raise InputError(f"The sigma cannot be {sigma_px}: give a positive number of pixels.")

    def blur(plane: np.ndarray) -> np.ndarray:
        return cv2.GaussianBlur(plane, (0, 0), sigma_px, borderType=cv2.BORDER_REFLECT)

    def one(plane: np.ndarray, hole: np.ndarray) -> np.ndarray:
        light = np.fmax(plane, 0)
        # A floor keeps dark pixels from sinking to subnormal numbers, which are very slow.
        least = max(1e-7 * float(light.max()), 1e-20)
        estimate = np.full_like(light, light.mean() + least)
        for _ in range(iterations):
            ratio = light / blur(estimate)
            ratio[hole] = 1
            estimate = np.maximum(estimate * blur(ratio), least)
        return estimate

    return _by_plane(image, one)


def _floats(image: Array) -> np.ndarray:
    out = np.array(load(image), np.float32, order="C")
    if out.ndim < 2:
        raise InputError(f"The image has shape {out.shape}: its last two axes must be y and x.")
    return out


def _by_plane(image: Array, one: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> np.ndarray:
    out = _floats(image)
    for plane in out.reshape(-1, *out.shape[-2:]):
        hole = np.isnan(plane)
        plane[:] = np.where(hole, np.nan, one(plane, hole))
    return out
