"""What is measured once for a whole slide: a sample of its stain, the noise and a first size."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import cv2
import numpy as np

from napari_stx.methods.segment.filters import clean, planes, shrink
from napari_stx.methods.segment.tiling import scattered
from napari_stx.model.raster import Raster, load
from napari_stx.numerics.blur import gaussian_blur
from napari_stx.numerics.otsu import otsu_threshold
from napari_stx.numerics.side_by_side import first_found
from napari_stx.numerics.windows import Window

_SIDE = 1024
_WINDOWS = 6
_SIGMAS = 1.5 * 2 ** (np.arange(13) / 2)
_CLEAR_OF_NOISE = 7  # standard deviations


@dataclass(frozen=True)
class Sample:
    """A window in which something is stained; of a volume, its plane of most contrast."""

    pixels: np.ndarray
    noise: float

    @cached_property
    def energy(self) -> np.ndarray:
        """How strong the round, bright things are at each scale."""
        energy = list(_blob_energy(self.pixels, self.noise))
        return np.pad(energy, (0, len(_SIGMAS) - len(energy)))


def sample_stain(stain: Raster) -> list[Sample]:
    """A few windows from all over the slide, the strongest first; none if it is only noise."""
    return sorted(stained_windows(stain), key=lambda sample: -sample.energy.max())


def stained_windows(stain: Raster, count: int = _WINDOWS) -> list[Sample]:
    """A few windows from all over the slide that show more than noise."""
    windows = scattered(stain, _SIDE // (stain.data.ndim - 1))
    return first_found(partial(_sample, stain), windows, count, "Measuring the stain")


def _sample(stain: Raster, window: Window) -> Sample | None:
    stack = planes(load(stain.data[..., *window]))
    raw = _without_padding(max(stack, key=_contrast) if len(stack) > 1 else stack[0])
    noise, pixels = pixel_noise(raw), clean(raw)
    return Sample(pixels, noise) if any(_blob_energy(pixels, noise)) else None


def blob_width(samples: list[Sample]) -> float:
    """The width in pixels of the round things that make up most of the stain."""
    energy = np.sum([sample.energy for sample in samples], 0)
    return float(2.2 * _SIGMAS[np.argmax(np.convolve(energy, [1, 2, 1], "same"))])


def stained_level(signals: list[np.ndarray]) -> float:
    """The median of what stands out, in images whose background is zero."""
    values = np.hstack([signal.ravel() for signal in signals])
    # On square roots, a few very bright things do not pass for all that is stained.
    roots = np.sqrt(values.clip(0))
    above = roots[roots > 0]
    if not above.size:
        return 0.0
    stained = above[above > otsu_threshold(roots)]
    return float(np.median(stained if stained.size else above) ** 2)


def grey_step(samples: list[Sample]) -> float:
    """The gap between an image's grey levels, if its background lies in bands of them; else 0."""
    values = np.hstack([sample.pixels[::4, ::4].ravel() for sample in samples])
    levels, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    common = levels[counts > 0.02 * counts.sum()]
    banded = len(common) >= 4 and np.sum(counts > 0.1 * counts.sum()) >= 2
    return float(np.median(np.diff(common))) if banded else 0.0


def pixel_noise(image: np.ndarray) -> float:
    """The white noise that would explain the roughness of an image's quieter parts."""
    image = np.where(np.isfinite(image), image, np.nan).astype(np.float32)
    if min(image.shape) < 3:
        return 0.0
    # Resampling smooths away the noise between neighbours, and small nuclei disturb the wider
    # measure, so that is used only up to a multiple of the narrow one.
    narrow = np.abs(np.diff(np.diff(image, axis=0), axis=1)) / 1.6
    wide = np.abs(gaussian_blur(image, 1) - gaussian_blur(image, 2))[1:, 1:] / 0.151
    side = min(16, *narrow.shape)
    narrow, wide = shrink(narrow, side), shrink(wide, side)
    imaged = narrow > 0
    if not imaged.any():
        return 0.0
    return float(min(1.25 * np.quantile(wide[imaged], 0.25), 4 * np.quantile(narrow[imaged], 0.25)))


def blurred_noise(noise: float, sigma: float) -> float:
    """What is left of white noise after a Gaussian of `sigma` pixels."""
    return float(noise / (2 * np.sqrt(np.pi) * sigma))


def _without_padding(plane: np.ndarray) -> np.ndarray:
    """NaN in place of zeros if they end in straight lines, as a dark background does not."""
    zero = plane == 0
    if not zero.any():
        return plane
    ends = [np.ascontiguousarray(z[1:] != z[:-1]).view(np.uint8) for z in (zero, zero.T)]
    line = np.ones((1, 33), np.uint8)
    straight = sum(cv2.morphologyEx(e, cv2.MORPH_OPEN, line).sum() for e in ends if e.size)
    return np.where(zero, np.nan, plane) if 2 * straight > sum(e.sum() for e in ends) else plane


def _contrast(plane: np.ndarray) -> float:
    small = shrink(clean(plane), 4)
    known = small[~np.isnan(small)]
    return float(known.std()) if known.size else 0.0


def _blob_energy(pixels: np.ndarray, noise: float) -> Iterator[float]:
    """At each scale, the peaks of curvature in the flatter direction, which edges lack."""
    known = pixels[~np.isnan(pixels)]
    if not known.size:
        return
    dark, rounding = np.quantile(known[::7], 0.05), 1e-5 * np.abs(known).max()
    edges = []
    for index, sigma in enumerate(_SIGMAS):
        if 4 * sigma > min(pixels.shape):
            break
        factor = 2 ** (index // 2)
        smooth = gaussian_blur(shrink(pixels, factor), sigma / factor)
        yy, xx, xy = (
            cv2.Sobel(smooth, -1, *order, scale=0.25) for order in ((0, 2), (2, 0), (1, 1))
        )
        mean, half = -(xx + yy) / 2, np.hypot((xx - yy) / 2, xy)
        flat, steep = (np.nan_to_num(c) * (sigma / factor) ** 2 for c in (mean - half, mean + half))
        spread = 0.7 * blurred_noise(noise, sigma)
        clear = (flat - _CLEAR_OF_NOISE * spread - rounding).clip(0)
        peaks = (clear > 0) & (clear == cv2.dilate(clear, np.ones((5, 5), np.uint8)))
        edges.append(cv2.dilate(steep - 3 * spread, np.ones((11, 11), np.uint8))[::2, ::2])
        if index >= 2:
            # A nucleus has a rim. The dome of uneven light bends a quarter as much at half scale.
            peaks &= edges[index - 2] > 0.4 * flat
        # A speck stands on a bright nucleus, so it counts for less than one on the background.
        height = np.maximum(smooth[peaks] - dark, clear[peaks]).astype(float)
        # By count, specks within nuclei would win, and by area, nests of nuclei.
        yield np.sum(clear[peaks] * (clear[peaks] / height)) * sigma**1.25
