"""The Laplacian of Gaussian: its response to spots, its noise, and its peaks."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

_NOISE_WINDOW = 32  # in filter widths: large enough to know the noise to about a tenth


@dataclass(frozen=True)
class LoGFilter:
    """A Laplacian of Gaussian for spots of one shape. Widths are sigmas, in pixels and planes."""

    sigma: float
    sigma_z: float = 1.0
    texture: float = 0.5
    """From 0, where the background is only camera noise, to 1, where it has structure."""

    @property
    def width(self) -> float:
        """The filter's sigma. Wide averages more noise away, and narrow ignores more texture."""
        return self.sigma * (1.4 - 0.6 * self.texture)

    @property
    def window(self) -> int:
        """The side of the square over which noise is measured."""
        return int(_NOISE_WINDOW * max(self.width, 1)) | 1

    @cached_property
    def white_noise(self) -> float:
        """The spread of a plane's response to independent pixel noise of one."""
        return float(np.linalg.norm(self._kernel))

    def peak_response(self, sigma: float) -> float:
        """The response to a spot of height one and of this width. It is one for its own width."""
        return float((self._kernel * self._spot(sigma)).sum())

    def apply(self, stack: np.ndarray, *, across_planes: bool = True) -> np.ndarray:
        """The height of the spot that would explain each voxel of a (z, y, x) stack."""
        response = np.array([self._laplacian(plane, 1 / self._gain) for plane in stack])
        if len(stack) == 1 or not across_planes:
            return response
        planes = np.arange(len(stack))
        weights = np.exp(-0.5 * ((planes - planes[:, None]) / self.sigma_z) ** 2)
        weights /= (weights**2).sum(1, keepdims=True)
        return np.tensordot(weights.astype(np.float32), response, 1)

    @cached_property
    def _gain(self) -> float:
        return float(self._laplacian(self._spot(self.sigma), 1).max())

    @cached_property
    def _kernel(self) -> np.ndarray:
        return self._laplacian(self._spot(0.01), 1 / self._gain)

    def _spot(self, sigma: float) -> np.ndarray:
        reach = int(5 * self.width) + 3
        profile = np.exp(-0.5 * (np.arange(-reach, reach + 1) / sigma) ** 2)
        return np.outer(profile, profile).astype(np.float32)

    def _laplacian(self, plane: np.ndarray, scale: float) -> np.ndarray:
        smooth = cv2.GaussianBlur(plane, (0, 0), self.width, borderType=cv2.BORDER_REFLECT)
        return cv2.Laplacian(smooth, -1, scale=-scale, borderType=cv2.BORDER_REFLECT)


class LocalNoise:
    """Measures the local spread of responses, from camera noise and tissue texture alike.

    Only `seen` voxels count, and values far out are clipped so that sparse spots count little.
    """

    def __init__(self, log_filter: LoGFilter, seen: np.ndarray, least: float) -> None:
        # Neighbouring responses are so alike that one in each filter width tells as much as all.
        self._step, self._least = max(round(log_filter.width), 1), least
        side = log_filter.window // self._step | 1
        self._size = side, side
        self._seen = seen[:, :: self._step, :: self._step].astype(np.float32)
        self._cover = [np.maximum(cv2.blur(plane, self._size), 1e-6) for plane in self._seen]
        # By an edge the filter has fewer pixels to average over.
        blurred = (
            cv2.GaussianBlur(plane, (0, 0), 1.5 * log_filter.width, borderType=cv2.BORDER_CONSTANT)
            for plane in seen.astype(np.float32)
        )
        self._within = [np.maximum(plane, 0.1) for plane in blurred]

    def __call__(self, response: np.ndarray) -> np.ndarray:
        """The noise at each voxel."""
        spread, step = np.empty_like(response), self._step
        for z, cover in enumerate(self._cover):
            size = np.abs(response[z, ::step, ::step]) * self._seen[z]
            power = size * size
            # The constants make each estimate exact for Gaussian noise.
            variance = 2.19 * np.square(np.square(cv2.blur(np.sqrt(size), self._size) / cover))
            for _ in range(2):
                variance = cv2.blur(np.minimum(power, 4 * variance), self._size) / (0.92 * cover)
            coarse = np.sqrt(np.maximum(variance, self._least**2))
            spread[z] = cv2.resize(coarse, response.shape[:0:-1]) / self._within[z]
        return spread
