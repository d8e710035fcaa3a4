"""The place, height, width and summed light of the spots that the network found."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from napari_stx.methods.decode.pixels import values_at
from napari_stx.methods.decode.smfish.calibration import spot_depths, spot_widths
from napari_stx.methods.decode.smfish.fitting import half_gap, is_pair, local_noise, settle, split
from napari_stx.methods.decode.smfish.gaussians import HEIGHT, draw
from napari_stx.methods.decode.smfish.laplacian import LoGFilter


class Fits(NamedTuple):
    """Gaussians of one width, fitted to one stack."""

    positions: np.ndarray
    """Rows of z, y, x."""
    peak: np.ndarray
    """Which of the peaks each came from."""
    height: np.ndarray
    snr: np.ndarray
    length: np.ndarray
    """How far apart two spots would lie, in sigmas either side, to look as long."""
    residual: np.ndarray
    """The stack without them."""
    evident: np.ndarray
    """The filter's response to the whole stack where it stands out of the noise, or else zero."""


def fit_peaks(
    stack: np.ndarray,
    seen: np.ndarray,
    peaks: np.ndarray,
    log_filter: LoGFilter,
    grey_step: float,
    single: tuple[float, float] = (0.0, 0.0),
    may_split: np.ndarray | bool = False,
) -> Fits:
    """Fit all (peaks, 3) of a finite (z, y, x) stack together.

    Those that `may_split` become two if they exceed the height and length of a `single` molecule.
    """
    widths = log_filter.sigma, log_filter.sigma_z
    residual, whole = np.array(stack, np.float32), log_filter.apply(stack)
    spots = np.c_[peaks, values_at(whole, peaks).clip(0), np.zeros((len(peaks), 2))]
    draw(residual, spots, *widths, -1.0)
    settle(residual, spots, log_filter)
    noise = local_noise(stack, seen, log_filter, grey_step)(log_filter.apply(residual))
    long = may_split & is_pair(spots, single[0], values_at(noise, spots), single[1])
    peak = np.arange(len(peaks))
    if long.any():
        draw(residual, spots[long], *widths, 1.0)
        spots, peak = split(spots, long, widths[0]), np.r_[peak[~long], peak[long], peak[long]]
        peaks = np.r_[peaks[~long], spots[(~long).sum() :, :3]]
        draw(residual, spots[(~long).sum() :], *widths, -1.0)
        settle(residual, spots, log_filter)
    # An edge or a brighter neighbour can pull a fit away, which does not mislead the network.
    pulled = np.hypot(*(spots[:, 1:3] - peaks[:, 1:]).T) > 0.6 * log_filter.sigma
    pulled |= np.abs(spots[:, 0] - peaks[:, 0]) > log_filter.sigma_z
    positions, height = np.where(pulled[:, None], peaks, spots[:, :3]), spots[:, HEIGHT]
    snr = height / values_at(noise, positions)
    return Fits(
        positions,
        peak,
        height,
        snr,
        half_gap(spots),
        residual,
        np.where(whole > 3 * noise, whole, 0),
    )


def shapes(stack: np.ndarray, peaks: np.ndarray, sigma: float) -> tuple[np.ndarray, np.ndarray]:
    """Each spot's own sigma in pixels and in planes, for spots that are about `sigma` wide."""
    narrow = LoGFilter(sigma, texture=1)
    wide = replace(narrow, texture=0)
    fine, coarse = (one.apply(stack, across_planes=False) for one in (narrow, wide))
    ratio = values_at(coarse, peaks) / np.maximum(values_at(fine, peaks), 1e-30)
    voxels = np.rint(peaks).astype(int)
    return spot_widths(ratio, narrow, wide), spot_depths(coarse, voxels)


def summed_light(fits: Fits, chosen: np.ndarray, sigma: float) -> np.ndarray:
    """The light of some spots in their planes, as the height of a Gaussian that holds as much.

    What the fit left within four sigmas is added to it, less the median of a ring around that.
    """
    reach = int(np.ceil(5 * sigma))
    dy, dx = np.indices((2 * reach + 1,) * 2).reshape(2, -1) - reach
    radius = np.hypot(dy, dx)
    z, y, x = np.rint(fits.positions[chosen]).astype(int).T[..., None]
    rows, columns = fits.residual.shape[1:]
    left = fits.residual[z, np.clip(y + dy, 0, rows - 1), np.clip(x + dx, 0, columns - 1)]
    left = left - np.median(left[:, (radius > 4 * sigma) & (radius <= reach)], 1, keepdims=True)
    return fits.height[chosen] + left[:, radius <= 4 * sigma].sum(1) / (2 * np.pi * sigma**2)
