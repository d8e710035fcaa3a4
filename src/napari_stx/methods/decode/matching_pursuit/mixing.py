"""How codes become pixels, and the filter and unmixing that undo it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from napari_stx.methods.decode.matching_pursuit.state import FilteredPSF
from napari_stx.methods.decode.pixels import band_pass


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
