"""The width of the spots in a sample, across and along z."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .peaks import find_peaks, roughly_filtered


def spot_widths(windows: Sequence[np.ndarray], rounds: int) -> tuple[float, float]:
    """The sigma of the brighter spots in pixels, and in planes (0 for a single plane)."""
    sigma, sigma_z = 1.5, float(bool(windows) and windows[0].shape[1] > 1)
    for _ in range(4):
        reach = max(round(2.2 * sigma), 3)
        patches: list[np.ndarray] = []
        columns: list[np.ndarray] = []
        for pixels in windows:
            if sum(map(len, patches)) < 150:
                patch, column = _cut_spots(pixels, roughly_filtered(pixels, sigma), rounds, reach)
                patches.append(patch)
                columns.append(column)
        if not sum(map(len, patches)):
            break
        before, sigma = sigma, _fit_width(np.concatenate(patches))
        if sigma_z:
            sigma_z = _fit_depth(np.concatenate(columns))
        if abs(np.log(sigma / before)) < 0.3:
            break
    return sigma, sigma_z


def _cut_spots(
    pixels: np.ndarray, filtered: np.ndarray, rounds: int, reach: int
) -> tuple[np.ndarray, np.ndarray]:
    """Patches around the brighter peaks, and their filtered heights through z, scaled to 1."""
    found = find_peaks(filtered, rounds)
    peaks, heights = np.c_[*(found[axis] for axis in ("image", *"zyx"))], found["height"]
    snr = heights / np.maximum(found["noise"][found["image"]], 1e-3 * heights.max(initial=0))
    inside = ((peaks[:, 2:] >= reach) & (peaks[:, 2:] < np.array(pixels.shape[2:]) - reach)).all(1)
    if inside.any():
        inside &= snr >= 0.4 * np.quantile(snr[inside], 0.9)
    image, z, y, x = peaks[inside].T[:, :, None, None]
    steps = np.arange(-reach, reach + 1)
    patches = pixels[image, z, y + steps[:, None], x + steps]
    patches = (patches - patches.mean((1, 2), keepdims=True)) / heights[inside, None, None]
    planes = z + np.arange(-6, 7)
    columns = filtered[image, np.clip(planes, 0, pixels.shape[1] - 1), y, x]
    columns = np.where((planes >= 0) & (planes < pixels.shape[1]), columns, np.nan)[:, 0]
    whole = np.isfinite(patches).all((1, 2))
    return patches[whole], (columns / heights[inside, None])[whole]


def _fit_width(patches: np.ndarray) -> float:
    """Fit a Gaussian on a flat background to the median patch, which has no neighbours."""
    typical = np.median(patches, axis=0).ravel()
    steps = np.arange(patches.shape[1]) - patches.shape[1] // 2
    sigmas = np.geomspace(0.6, 12, 300)
    shapes = np.exp(-np.add.outer(steps**2, steps**2).ravel() / (2 * sigmas[:, None] ** 2))
    shapes -= shapes.mean(1, keepdims=True)
    best = sigmas[np.argmax(shapes @ typical / np.linalg.norm(shapes, axis=1))]
    # Peaks lie anywhere within their pixel, which blurs the median by a pixel's own variance.
    return float(max(np.sqrt(best**2 - 1 / 12), 0.8))


def _fit_depth(columns: np.ndarray) -> float:
    seen = np.isfinite(columns).mean(0) > 0.25  # or a few spots' neighbours would set the width
    typical, steps = np.nanmedian(columns[:, seen], axis=0), np.arange(-6, 7)[seen]
    sigmas = np.geomspace(0.3, 8, 100)
    errors = (np.exp(-(steps**2) / (2 * sigmas[:, None] ** 2)) - typical) ** 2
    return float(sigmas[errors.sum(1).argmin()])
