"""DAOSTORM's loop over one stack: seed at peaks, fit Gaussians, split, and search the residual."""

from __future__ import annotations

from typing import NamedTuple

import cv2
import numpy as np

from napari_stx.methods.decode.pixels import local_maxima, values_at
from napari_stx.methods.decode.smfish.gaussians import HEIGHT, SKEW, STRETCH, X, Y, draw, refine
from napari_stx.methods.decode.smfish.laplacian import LocalNoise, LoGFilter
from napari_stx.model.work import check_cancelled

_SWEEPS = 3
_ROUNDING = 1e-5  # of the brightest pixel: what float32 makes of an image with no noise


class SpotFit(NamedTuple):
    """The spots of one stack."""

    positions: np.ndarray
    """Rows of z, y, x."""
    height: np.ndarray
    snr: np.ndarray
    """The part of the filter's response that no neighbour could explain, over the noise."""
    evident: np.ndarray
    """The filter's response to the whole stack where it stands out of the noise, or else zero."""


def fit_spots(
    stack: np.ndarray,
    seen: np.ndarray,
    log_filter: LoGFilter,
    *,
    single: float,
    lowest_snr: float,
    passes: int,
    grey_step: float,
) -> SpotFit:
    """Fit the spots in the `seen` voxels of a finite (z, y, x) stack.

    `single` is the usual height of one molecule, or 0 if that is unknown. A spot that is both too
    bright and too long for one molecule is split in two.
    """
    widths = log_filter.sigma, log_filter.sigma_z
    residual = np.array(stack, np.float32)
    noise_of = local_noise(residual, seen, log_filter, grey_step)
    response = whole = log_filter.apply(residual)
    noise = noise_of(response)
    spots = np.zeros((0, 6))
    for iteration in range(passes + 1):
        check_cancelled()
        draw(residual, spots, *widths, 1.0)
        if iteration < passes:
            # Crowded spots pass for noise until they are fitted, so any of a fair height is tried.
            faintest = np.clip(lowest_snr * noise, 0.2 * single, 0.5 * single or np.inf)
            faintest = np.maximum(faintest, _wings(spots, seen.shape, log_filter))
            seeds = local_maxima(response, seen & (response > faintest))
            if single:
                spots = split(spots, is_pair(spots, single, values_at(noise, spots)), widths[0])
            new = np.c_[seeds, values_at(response, seeds), np.zeros((len(seeds), 2))]
            spots = np.r_[spots, new]
        draw(residual, spots, *widths, -1.0)
        settle(residual, spots, log_filter)
        response = log_filter.apply(residual)
        signal = spots[:, HEIGHT] + values_at(response, spots)
        if iteration < passes:
            # Faint fits may be texture, and so still count towards the noise.
            clear = (4.5 + 5.5 * log_filter.texture) * values_at(noise_of(response), spots)
            clutter = residual.copy()
            draw(clutter, spots[signal < clear], *widths, 1.0)
            noise = noise_of(log_filter.apply(clutter))
        share = own_share(spots, log_filter)
        snr = signal * share / values_at(noise, spots)
        plausible = (spots[:, HEIGHT] * share > 0.4 * single) & (single > 0)
        plausible &= iteration < passes - 1
        kept = ((snr > 0.75 * lowest_snr) | plausible) & values_at(seen, spots)
        kept &= spots[:, HEIGHT] > values_at(_wings(spots, seen.shape, log_filter), spots)
        draw(residual, spots[~kept], *widths, 1.0)
        spots, snr = spots[kept], snr[kept]
    return SpotFit(spots[:, :3], spots[:, HEIGHT], snr, np.where(whole > 3 * noise, whole, 0))


def settle(residual: np.ndarray, spots: np.ndarray, log_filter: LoGFilter, rounds: int = 2) -> None:
    """Fit the places and heights of spots, given the stack without them. Both are updated."""
    for _ in range(rounds):
        # The smooth background is held out, so that its slopes do not pull at the spots.
        background = _smooth(residual, log_filter.sigma)
        residual -= background
        for _ in range(_SWEEPS):
            refine(residual, spots, log_filter.sigma, log_filter.sigma_z)
        residual += background


def local_noise(
    stack: np.ndarray, seen: np.ndarray, log_filter: LoGFilter, grey_step: float
) -> LocalNoise:
    """What measures the noise of responses. `grey_step` bounds it where pixels count no photon."""
    rounding = _ROUNDING * float(np.abs(stack).max())
    least = max(rounding, 0.7 * grey_step * log_filter.white_noise, 1e-15)
    return LocalNoise(log_filter, seen, least)


def _smooth(stack: np.ndarray, sigma: float) -> np.ndarray:
    side = int(8 * sigma) | 1
    return np.array([cv2.blur(cv2.blur(plane, (side, side)), (side, side)) for plane in stack])


def _wings(spots: np.ndarray, size: tuple[int, ...], log_filter: LoGFilter) -> np.ndarray:
    """The light that spots which are not quite Gaussian may leave around them."""
    heights = np.zeros(size, np.float32)
    draw(heights, spots, 2.5 * log_filter.sigma, 1.5 * log_filter.sigma_z, 0.12)
    return heights


def is_pair(spots: np.ndarray, single: float, noise: np.ndarray, gap: float = 0.5) -> np.ndarray:
    """Whether each fit is both too bright for one molecule, and longer than `half_gap` `gap`."""
    pattern = np.hypot(spots[:, STRETCH], spots[:, SKEW])
    return (pattern > 2 * noise) & (half_gap(spots) > gap) & (spots[:, HEIGHT] > 1.3 * single)


def half_gap(spots: np.ndarray) -> np.ndarray:
    """Two equal spots at a distance h either side of a fit leave a pattern of height h * h / 4."""
    pattern = np.hypot(spots[:, STRETCH], spots[:, SKEW])
    return 2 * np.sqrt(pattern / np.maximum(spots[:, HEIGHT], 1e-30))


def split(spots: np.ndarray, long: np.ndarray, sigma: float) -> np.ndarray:
    """The spots that are not `long`, then one half of each that is, then the other halves."""
    half = half_gap(spots)
    halves = spots[long]
    halves[:, HEIGHT] *= 0.55
    angle = np.arctan2(halves[:, SKEW], halves[:, STRETCH]) / 2
    step = np.zeros_like(halves)
    step[:, Y], step[:, X] = sigma * np.minimum(half[long], 1.2) * (np.sin(angle), np.cos(angle))
    return np.r_[spots[~long], halves + step, halves - step]


def own_share(spots: np.ndarray, log_filter: LoGFilter) -> np.ndarray:
    """How much of each spot would be left if a brighter neighbour grew and moved to cover it."""
    from scipy.spatial import KDTree

    positions = spots[:, :3] / (log_filter.sigma_z, log_filter.sigma, log_filter.sigma)
    i, j = KDTree(positions).query_pairs(4.0, output_type="ndarray").T
    gap = ((positions[i] - positions[j]) ** 2).sum(1) / 2
    share = np.ones(len(spots))
    fainter = np.where(spots[i, HEIGHT] < spots[j, HEIGHT], i, j)
    np.minimum.at(share, fainter, np.where(gap > 0.4, 1 - (1 + gap) * np.exp(-gap), 0))
    return np.sqrt(share)
