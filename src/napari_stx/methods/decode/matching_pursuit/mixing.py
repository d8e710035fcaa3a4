"""The linear mixing model (gains, crosstalk and carry-over): inverting it, and estimating it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from napari_stx.methods.decode.pixels import band_pass
from napari_stx.model.tasks import Arrays
from napari_stx.model.work import record

from .sample import robust_noise, transient_peaks
from .state import FilteredPSF


@dataclass(frozen=True, eq=False)
class Calibration:
    """How a molecule's code becomes pixels."""

    sigma: float
    """The spot's width, in pixels."""
    sigma_z: float
    """The same in planes, and 0 for flat images."""
    gains: np.ndarray
    """(round, channel): the typical molecule's height above the background."""
    crosstalk: np.ndarray
    """(dye, channel): the share of each dye's light that each channel sees, after gains."""
    carry_over: float
    """The share of a round's light that is still there in the next."""
    noise: np.ndarray
    """(round, channel): the deviation from pixel to pixel where the image is quietest."""
    softness: float = 1.0
    """The filter's width, from sharp for bright spots (0.8) to gentle for dim ones (1.15)."""

    @property
    def widths(self) -> tuple[float, float]:
        """The sigmas of the band-pass filter's two Gaussians."""
        return 0.9 * self.softness**0.5 * self.sigma, 2 * self.softness * self.sigma

    @property
    def psf(self) -> FilteredPSF:
        """A spot after `filter`."""
        inner, outer = (self.sigma**2 + width**2 for width in self.widths)
        trough = inner / (outer - inner)
        curvature = (1 + trough) / inner - trough / outer
        axial = 2 * self.sigma_z**2 or 1.0
        radius, depth = int(2.9 * outer**0.5), int(2.6 * axial**0.5)
        return FilteredPSF(inner, outer, axial, trough, curvature, radius, depth)

    @property
    def filtered_noise(self) -> np.ndarray:
        """What `filter` leaves of `noise`, relative to the typical molecule."""
        narrow, wide = np.square(self.widths)
        passed = (1 / narrow + 1 / wide - 4 / (narrow + wide)) / (4 * np.pi)
        passed /= max(2 * np.sqrt(np.pi) * self.sigma_z, 1)
        return self.noise * np.sqrt(passed) * self._scale / self.gains

    @property
    def _scale(self) -> float:
        kept = self.sigma**2 * (1 / self.psf.inner - 1 / self.psf.outer)
        return (2**0.5 if self.sigma_z else 1) / kept

    def record(self, pixel_um: float) -> None:
        """Note what every decoder measures."""
        record(spot_sigma_um=self.sigma * pixel_um, gains=self.gains)
        record(crosstalk=self.crosstalk, carry_over=self.carry_over)

    def filter(self, pixels: np.ndarray) -> None:
        """Band-pass aligned (image, z, y, x) pixels in place. Spots keep their height."""
        band_pass(pixels, *self.widths, self.sigma_z, self._scale)

    def unmix(self, filtered: np.ndarray) -> None:
        """Turn filtered pixels, in place, into each dye's light, with the typical molecule at 1."""
        rounds = len(self.gains)
        mixing = np.kron(np.eye(rounds) + self.carry_over * np.eye(rounds, k=1), self.crosstalk)
        inverse = (np.linalg.pinv(mixing).T / self.gains.ravel()).astype(np.float32)
        flat = filtered.reshape(len(filtered), -1)
        # Small blocks stay in the cache, and keep BLAS from starting threads of its own.
        step = max(2**18 // inverse.size, 256)
        for start in range(0, flat.shape[1], step):
            block = flat[:, start : start + step]
            gaps = np.divmod(np.flatnonzero(np.isnan(block)), block.shape[1])
            block[gaps] = 0
            block[:] = inverse @ block
            block[gaps] = np.nan


def initial_gains(
    windows: Sequence[np.ndarray], known: Calibration, used: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Gains from each image's brighter peaks, and all images' heights at the peaks."""
    images, heights, readings = [np.zeros(0)], [np.zeros(0)], [np.zeros((0, used.size))]
    deviations = [np.zeros(used.size)]
    for pixels in windows:
        if sum(map(len, heights)) > 100 * used.size:
            break
        window = pixels.copy()
        known.filter(window)
        deviations.append(robust_noise(window))
        peaks, height = transient_peaks(window, len(used))
        images.append(peaks[:, 0])
        heights.append(height)
        readings.append(window[:, peaks[:, 1], peaks[:, 2], peaks[:, 3]].T)
    image, height = np.concatenate(images), np.concatenate(heights)
    noises = np.array(deviations)
    noise = noises.sum(0) / np.maximum((noises > 0).sum(0), 1)
    own = np.zeros(used.size)
    for index in np.unique(image).astype(int):
        mine = height[image == index]
        own[index] = np.median(mine[mine > 0.3 * np.quantile(mine, 0.9)])
    # An image with few spots or none must not have its noise, or its neighbour's leak, blown up.
    # Where there is noise, it is the measure: images may have been saved on different scales.
    noiseless = noise[own.argmax()] < 1e-3 * own.max()
    scale = np.maximum(noise, 1e-3 * (own.max() if noiseless else own))
    scale = np.where(noise > 0, scale, scale.max() or 1.0)
    lit = used.ravel() & (own > 0)
    usual = np.median(own[lit] / scale[lit]) if lit.any() else 20.0
    gains = np.maximum(own, usual * scale * np.where(lit, 0.5, 1.0))
    at_peaks = (np.concatenate(readings) / gains).reshape(-1, *used.shape)
    return gains.reshape(used.shape), at_peaks


def shrunk_median(values: np.ndarray, prior_count: float = 3.0) -> float:
    """The median, drawn towards 0 when there are few values."""
    values = values[np.isfinite(values)]
    count = len(values)
    return float(np.median(values)) * count / (count + prior_count) if count else 0.0


def refit_mixing(known: Calibration, codes: np.ndarray, calls: Arrays) -> Calibration:
    """Move what is left in the calls' dark images into the mixing, and equalise the bright."""
    lit, amplitude = codes[calls["word"]], calls["amplitude"][:, None, None]
    reading = calls["reading"].reshape(lit.shape)
    source = np.where(lit & (reading > 0.5 * amplitude), reading, np.nan)
    dark = np.where(lit, np.nan, reading)
    channels = range(lit.shape[2])
    leaks = np.array(
        [[shrunk_median(dark[:, :, c] / source[:, :, d]) for c in channels] for d in channels]
    )
    crosstalk = (np.eye(len(leaks)) + leaks) @ known.crosstalk
    own = np.diag(crosstalk).copy()
    carry_over = known.carry_over + shrunk_median(dark[:, 1:] / source[:, :-1])

    # Each height is its molecule's amplitude times its image's gain: median polish parts the two.
    heights = np.where(lit & (reading > 0.2 * amplitude), reading, np.nan)
    logs = np.log(heights).reshape(-1, known.gains.size)
    step = np.zeros(known.gains.size)
    seen = np.isfinite(logs)
    for _ in range(4 if len(logs) else 0):
        amplitudes = np.nansum(logs - step, axis=1) / (seen.sum(1) + 0.5)
        amplitudes -= np.median(amplitudes)
        step = np.array([shrunk_median(column - amplitudes, 1.0) for column in logs.T])
    shown = (seen.sum(0) >= 5).reshape(known.gains.shape)
    gains = known.gains * np.exp(step).reshape(shown.shape) * own
    gains = _impute_gains(gains, shown, known.noise)
    change = gains / known.gains
    change = np.exp(np.log(change).mean(0))
    crosstalk = np.clip(crosstalk * change[:, None] / own[:, None] / change, 0, None)
    np.fill_diagonal(crosstalk, 1)
    carry_over = float(np.clip(carry_over, 0, 0.9))
    return replace(known, gains=gains, crosstalk=crosstalk, carry_over=carry_over)


def _impute_gains(gains: np.ndarray, shown: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Gains for images that showed too few molecules: their channel's, or failing that others'."""
    gains = gains.copy()
    for channel, (column, sure) in enumerate(zip(gains.T, shown.T, strict=True)):
        if sure.any():
            column[~sure] = np.median(column[sure])
        elif shown.any():
            mine, theirs = np.median(noise[:, channel]), np.median(noise[shown])
            column[:] = np.median(gains[shown]) * (mine / theirs if mine and theirs else 1)
    return gains


def unlit_images(codes: np.ndarray, calls: Arrays) -> np.ndarray:
    """The images that are dark for nearly all the calls that should shine in them."""
    lit = codes.reshape(len(codes), -1)[calls["word"]] & np.isfinite(calls["reading"])
    shone = lit & (calls["reading"] > 0.3 * calls["amplitude"][:, None])
    return (lit.sum(0) >= 10) & (shone.sum(0) < 0.2 * lit.sum(0))


def tied_images(codes: np.ndarray, calls: Arrays) -> np.ndarray:
    """The images of rounds in which molecules shine in every channel, as they do in no other."""
    lit = codes[calls["word"]]
    reading = calls["reading"].reshape(lit.shape)
    own, other = np.where(lit, reading, 0).max(2), np.where(lit, np.inf, reading).min(2)
    shown = own > 0.5 * calls["amplitude"][:, None]
    ratios = np.where(shown, other, np.nan) / np.where(shown, own, 1)
    ties = np.array([shrunk_median(column) for column in ratios.T])
    return np.repeat((ties > 0.6) & (np.median(ties) < 0.3), lit.shape[2])
