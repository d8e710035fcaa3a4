"""Where molecules end and noise or clutter begins, judged from one image's spots."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from napari_stx.methods.decode.smfish.calibration import ENOUGH
from napari_stx.methods.decode.smfish.detection import LOWEST_SNR
from napari_stx.methods.decode.smfish.laplacian import LoGFilter

_FALSE_SHARE = 0.005  # of the calls: what pure noise may add


class Threshold(NamedTuple):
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
        """The probability that spots are molecules, which is a half at the threshold."""
        return molecule_probability(snr, self.snr, self.steepness)


def molecule_probability(snr: np.ndarray, threshold: float, steepness: float) -> np.ndarray:
    """A logistic curve in the logarithm of the signal to noise."""
    return 0.5 + 0.5 * np.tanh(0.5 * steepness * np.log(snr / threshold))


def choose_threshold(
    snr: np.ndarray, height: np.ndarray, voxels: float, log_filter: LoGFilter, given: float | None
) -> Threshold:
    """The threshold for (spots,) that were found in so many voxels. `given` fixes its SNR."""
    threshold = given or _noise_threshold(snr, voxels, log_filter)
    steepness = threshold**2  # of a normal tail
    if not given:
        threshold, steepness = clutter_threshold(snr, height, threshold) or (threshold, steepness)
    heights = height[snr > threshold]
    if len(heights) < ENOUGH:
        faintest = 0.1 * float(np.median(heights)) if len(heights) and not given else 0.0
        return Threshold(threshold, steepness, faintest, 0.0, np.inf)
    single, cluster = single_and_cluster(heights)
    return Threshold(threshold, steepness, 0.0 if given else 0.25 * single, single, cluster)


def clutter_threshold(
    snr: np.ndarray, height: np.ndarray, least: float
) -> tuple[float, float] | None:
    """The SNR above `least` up to which spots are mostly clutter, and its steepness, if any are."""
    if (snr > least).sum() < 2 * ENOUGH:
        return None
    crossing, steepness = _mixture_crossing(snr)
    # If molecules are themselves faint, the mixture mistakes them for clutter.
    limit = least
    for _ in range(8):
        limit = max(limit, 0.7 * float(np.median(snr[snr > limit])))
    raised = min(crossing, limit)
    lost = height[(snr > least) & (snr <= raised)]
    # Clutter is dim, unlike molecules in a crowd, and it reaches down into the noise.
    dim = len(lost) and np.median(lost) < 0.7 * np.median(height[snr > raised])
    deep = (snr < 1.6 * LOWEST_SNR).sum() > 0.2 * (snr <= raised).sum()
    return (raised, steepness) if dim and deep else None


def single_and_cluster(heights: np.ndarray) -> tuple[float, float]:
    """The height of one molecule, and the height that one does not reach."""
    single, upper = np.percentile(heights, (50, 84))
    return single, single * max(1.7, (upper / single) ** 3.5)


def _noise_threshold(snr: np.ndarray, voxels: float, log_filter: LoGFilter) -> float:
    """The lowest threshold at which peaks of noise would be a negligible share of the calls."""
    candidates = np.arange(4.5, 8, 0.05)
    # Rice's density of high peaks in a Gaussian field, allowing for a noise that is only estimated.
    z = candidates / 1.06
    curvature = 1.5 / log_filter.width**2
    false = voxels * curvature * z * np.exp(-(z**2) / 2) / (2 * np.pi) ** 1.5
    calls = len(snr) - np.searchsorted(np.sort(snr), candidates)
    return float(candidates[np.argmax(false <= _FALSE_SHARE * np.maximum(calls, 1))])


def _mixture_crossing(snr: np.ndarray) -> tuple[float, float]:
    """Where log-normal molecules overtake a power law of clutter, and how steeply; by EM."""
    x = np.log(snr[:: len(snr) // 5000 + 1] / LOWEST_SNR)
    posterior = (x > np.median(x)) * 0.9 + 0.05
    grid = np.linspace(0, x.max(), 400)
    for _ in range(60):
        mean = np.average(x, weights=posterior)
        spread = max(np.average((x - mean) ** 2, weights=posterior) ** 0.5, 0.1)
        decay = max(np.average(x, weights=1 - posterior), 0.02)
        share = posterior.mean()
        offset = np.log(share / (1 - share) * decay / spread / np.sqrt(2 * np.pi))
        log_odds = offset + grid / decay - 0.5 * ((grid - mean) / spread) ** 2
        # A brighter spot is never more likely to be clutter.
        log_odds = np.maximum.accumulate(log_odds)
        posterior = np.clip(0.5 + 0.5 * np.tanh(np.interp(x, grid, log_odds) / 2), 1e-6, 1 - 1e-6)
    # A small share is only the faint end of the molecules themselves.
    crossing = grid[np.argmax(log_odds > 0)] if share < 0.85 else 0.0
    return LOWEST_SNR * float(np.exp(crossing)), max(1 / decay + (mean - crossing) / spread**2, 4)
