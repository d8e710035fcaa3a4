"""The linear mixing model (gains, crosstalk and carry-over): inverting it, and estimating it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from napari_stx.model.tasks import Arrays
from napari_stx.model.work import record

from .profile import gaussian_psf
from .state import FilteredPSF
from .strengths import image_gains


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
    shown: np.ndarray | bool = False
    """(round, channel): whether the image showed molecules. If not, its gain is a stand-in."""

    @property
    def widths(self) -> tuple[float, float]:
        """The sigmas of the band-pass filter's two Gaussians."""
        return 0.9 * self.softness**0.5 * self.sigma, 2 * self.softness * self.sigma

    @property
    def psf(self) -> FilteredPSF:
        """A Gaussian spot after `filter`."""
        axial = self.sigma_z and self.sigma_z**2 + self._along_z**2
        return gaussian_psf(self.sigma, self.widths, axial)

    @property
    def _along_z(self) -> float:
        return self.sigma_z and max(self.sigma_z, 0.4)

    @property
    def filtered_noise(self) -> np.ndarray:
        """What `filter` leaves of `noise`, relative to the typical molecule."""
        narrow, wide = np.square(self.widths)
        passed = (1 / narrow + 1 / wide - 4 / (narrow + wide)) / (4 * np.pi)
        passed /= max(2 * np.sqrt(np.pi) * self._along_z, 1)
        return self.noise * np.sqrt(passed) * self._scale / self.gains

    @cached_property
    def _scale(self) -> float:
        kept = self.sigma**2 * (1 / self.psf.inner - 1 / self.psf.outer)
        steps = np.arange(-30, 31) ** 2 / -2
        blur = np.exp(steps / max(self._along_z, 1e-3) ** 2)
        return blur.sum() / (blur @ np.exp(steps / max(self.sigma_z, 1e-3) ** 2)) / kept

    def record(self, pixel_um: float) -> None:
        """Note what every decoder measures."""
        record(spot_sigma_um=self.sigma * pixel_um, gains=self.gains)
        record(gains_measured=np.broadcast_to(self.shown, self.gains.shape))
        record(crosstalk=self.crosstalk, carry_over=self.carry_over)

    def filter(self, pixels: np.ndarray) -> None:
        """Band-pass aligned (image, z, y, x) pixels in place. Spots keep their height."""
        from napari_stx.methods.decode.band_pass import band_pass

        band_pass(pixels, *self.widths, self._along_z, self._scale)

    def filtered(self, pixels: np.ndarray) -> np.ndarray:
        """A copy after `filter`."""
        self.filter(copy := pixels.copy())
        return copy

    @cached_property
    def unmixing(self) -> np.ndarray:
        """The (dye's image, image) matrix that undoes gains, crosstalk and carry-over."""
        rounds = len(self.gains)
        mixing = np.kron(np.eye(rounds) + self.carry_over * np.eye(rounds, k=1), self.crosstalk)
        return (np.linalg.pinv(mixing).T / self.gains.ravel()).astype(np.float32)

    def unmix(self, filtered: np.ndarray) -> None:
        """Turn filtered pixels, in place, into each dye's light, with the typical molecule at 1."""
        from napari_stx.methods.decode.unmixing import unmix

        unmix(filtered, self.unmixing)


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

    step, seen = image_gains(codes, calls)
    shown = (seen >= 5).reshape(known.gains.shape)
    gains = known.gains * np.exp(step).reshape(shown.shape) * own
    gains = _impute_gains(gains, shown, known.noise)
    change = gains / known.gains
    change = np.exp(np.log(change).mean(0))
    crosstalk = np.clip(crosstalk * change[:, None] / own[:, None] / change, 0, None)
    np.fill_diagonal(crosstalk, 1)
    carry_over = float(np.clip(carry_over, 0, 0.9))
    return replace(known, gains=gains, crosstalk=crosstalk, carry_over=carry_over, shown=shown)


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
