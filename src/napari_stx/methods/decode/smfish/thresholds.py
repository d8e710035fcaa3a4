"""Where molecules end and noise or clutter begins, judged from one image's spots."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from napari_stx.methods.decode.smfish.calibration import ENOUGH
from napari_stx.methods.decode.smfish.detection import LOWEST_SNR
from napari_stx.methods.decode.smfish.laplacian import SpotFilter

_FALSE_SHARE = 0.005  # of the calls: what pure noise may add


class Cut(NamedTuple):
    """What makes a spot a molecule in one image."""

    snr: float
    steepness: float
    """How fast the odds of being a molecule grow with the logarithm of the signal to noise."""
    faintest: float
    """Anything lower is a stray probe, or what unmixing left."""
    single: float
    """The height of one molecule; 0 if it is unknown."""
    cluster: float
    """The height that one molecule does not reach."""

    def quality(self, snr: np.ndarray) -> np.ndarray:
        """The chance that spots are molecules, which is a half at the threshold."""
        return 0.5 + 0.5 * np.tanh(0.5 * self.steepness * np.log(snr / self.snr))


def choose_cut(
    snr: np.ndarray, height: np.ndarray, voxels: float, shape: SpotFilter, given: float | None
) -> Cut:
    """The cut for the spots that were found in so many voxels. `given` fixes the threshold."""
    threshold = given or _above_noise(snr, voxels, shape)
    steepness = threshold**2  # of a normal tail
    if not given and (snr > threshold).sum() >= 2 * ENOUGH:
        crossing, slope = _above_clutter(snr)
        # If molecules are themselves faint, the mixture mistakes them for clutter.
        limit = threshold
        for _ in range(8):
            limit = max(limit, 0.7 * float(np.median(snr[snr > limit])))
        raised = min(crossing, limit)
        lost = height[(snr > threshold) & (snr <= raised)]
        # Clutter is dim, unlike molecules in a crowd, and it reaches down into the noise.
        dim = len(lost) and np.median(lost) < 0.7 * np.median(height[snr > raised])
        if dim and (snr < 1.6 * LOWEST_SNR).sum() > 0.2 * (snr <= raised).sum():
            threshold, steepness = raised, slope
    heights = height[snr > threshold]
    if len(heights) < ENOUGH:
        faintest = 0.1 * float(np.median(heights)) if len(heights) and not given else 0.0
        return Cut(threshold, steepness, faintest, 0.0, np.inf)
    single, upper = np.percentile(heights, (50, 84))
    cluster = single * max(1.7, (upper / single) ** 3.5)
    return Cut(threshold, steepness, 0.0 if given else 0.25 * single, single, cluster)


def _above_noise(snr: np.ndarray, voxels: float, shape: SpotFilter) -> float:
    """The lowest threshold at which peaks of noise would be a negligible share of the calls."""
    levels = np.arange(4.5, 8, 0.05)
    # Rice's density of high peaks in a Gaussian field, allowing for a noise that is only estimated.
    z = levels / 1.06
    bending = 1.5 / shape.width**2
    false = voxels * bending * z * np.exp(-(z**2) / 2) / (2 * np.pi) ** 1.5
    calls = len(snr) - np.searchsorted(np.sort(snr), levels)
    return float(levels[np.argmax(false <= _FALSE_SHARE * np.maximum(calls, 1))])


def _above_clutter(snr: np.ndarray) -> tuple[float, float]:
    """Where log-normal molecules overtake a power law of faint clutter, and how steeply."""
    x = np.log(snr[:: len(snr) // 5000 + 1] / LOWEST_SNR)
    molecule = (x > np.median(x)) * 0.9 + 0.05
    grid = np.linspace(0, x.max(), 400)
    for _ in range(60):
        mean = np.average(x, weights=molecule)
        spread = max(np.average((x - mean) ** 2, weights=molecule) ** 0.5, 0.1)
        decay = max(np.average(x, weights=1 - molecule), 0.02)
        share = molecule.mean()
        offset = np.log(share / (1 - share) * decay / spread / np.sqrt(2 * np.pi))
        odds = offset + grid / decay - 0.5 * ((grid - mean) / spread) ** 2
        odds = np.maximum.accumulate(odds)  # a brighter spot is never more likely to be clutter
        molecule = np.clip(0.5 + 0.5 * np.tanh(np.interp(x, grid, odds) / 2), 1e-6, 1 - 1e-6)
    # A small share is only the faint end of the molecules themselves.
    crossing = grid[np.argmax(odds > 0)] if share < 0.85 else 0.0
    return LOWEST_SNR * float(np.exp(crossing)), max(1 / decay + (mean - crossing) / spread**2, 4)
