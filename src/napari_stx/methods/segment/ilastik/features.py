"""What the forest is shown of each pixel. Teaching and classifying both prepare images here."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from napari_stx.methods.segment.filters import clean
from napari_stx.methods.segment.learned.inputs import compress, zoomed
from napari_stx.methods.segment.sampling import sample_stain, stained_level
from napari_stx.model.raster import Raster
from napari_stx.numerics.blur import gaussian_blur

PERIOD = 16
_SIGMAS = (0.7, 1.5, 3, 6, 12)  # working pixels
PER_STAIN = 5 * len(_SIGMAS) - 1


@dataclass(frozen=True)
class Features:
    """Smoothing, gradient and Hessian at several scales, whatever the exposure and pixel size."""

    exposures: tuple[tuple[float, float], ...]
    """Each stain's `exposure`."""
    block: int
    """So many pixels become `PERIOD` working pixels, which makes all patches agree."""

    @property
    def zoom(self) -> float:
        return PERIOD / self.block

    @property
    def halo(self) -> int:
        return int(3 * _SIGMAS[-1] / self.zoom)

    def __call__(self, planes: Sequence[np.ndarray]) -> np.ndarray:
        """The (features, y, x) of one plane of each stain, in working pixels."""
        found: list[np.ndarray] = []
        for plane, (dark, level) in zip(planes, self.exposures, strict=True):
            margins = [(0, -side % self.block) for side in plane.shape]
            small = zoomed(np.pad(clean(plane), margins, "symmetric")[None], self.zoom)[0]
            found += _at_each_scale(compress((small - dark) / level))
        return np.nan_to_num(np.array(found, np.float32), copy=False)


def exposure(stain: Raster) -> tuple[float, float] | None:
    """A slide's dark level, and how far the stain usually rises above it; None for mere noise."""
    smooth = [gaussian_blur(sample.pixels, 1.5)[::2, ::2] for sample in sample_stain(stain)]
    if not smooth:
        return None
    values = np.hstack([one[~np.isnan(one)] for one in smooth])
    dark = float(np.quantile(values, 0.05))
    return dark, stained_level([values - dark]) or 1.0


def _at_each_scale(image: np.ndarray) -> Iterator[np.ndarray]:
    finer = None
    for sigma in _SIGMAS:
        smooth = gaussian_blur(image, sigma)
        y, x, yy, xx, xy = (
            cv2.Sobel(smooth, -1, *order, scale=0.25)
            for order in ((0, 1), (1, 0), (0, 2), (2, 0), (1, 1))
        )
        mean, half = (xx + yy) / 2, cv2.magnitude((xx - yy) / 2, xy)
        yield from (smooth, cv2.magnitude(y, x), mean - half, mean + half)
        if finer is not None:
            yield finer - smooth
        finer = smooth
