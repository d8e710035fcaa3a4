"""Nuclei from a nuclear stain, with no trained model."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from pydantic import PositiveFloat

from napari_stx.methods.registry import method
from napari_stx.methods.segment import filters
from napari_stx.methods.segment.sampling import (
    Sample,
    blob_width,
    blurred_noise,
    grey_step,
    sample_stain,
    stained_level,
)
from napari_stx.methods.segment.splitting import WIDEST, basins, split_clumps
from napari_stx.methods.segment.tiling import blank_like, segment_slide
from napari_stx.model.parameters import Advanced
from napari_stx.model.raster import Masks, Raster, as_raster
from napari_stx.model.work import record, stop
from napari_stx.numerics.blur import gaussian_blur

_WORKING_WIDTH = 18  # pixels; wider nuclei are found in a shrunk image
_NARROWEST = 0.3  # usual widths; anything narrower is debris
_DIMMEST = 0.2  # of a usual nucleus's brightness
# Nuclei this wide exist, in oocytes and expanded tissue, but are imaged with finer pixels than any
# camera has of its own.
_WIDEST_UM, _CAMERA_PITCH_UM = 60.0, 2.0
_NARROWEST_UM = 0.3  # a bacterium's nucleoid is wider


@method
def find_nuclei(
    nuclear_stain: Raster,
    *,
    diameter_um: PositiveFloat | None = None,
    threshold: Advanced[PositiveFloat | None] = None,
) -> Masks:
    """Local thresholds and a watershed: find nuclei, and split those that touch by their shape.

    Each nucleus is outlined against its own brightness and the background around it. Clumps are
    cut where they narrow or dim, and pieces are joined again if they make a better ellipse, or
    a more usual size, together.

    Parameters
    ----------
    nuclear_stain
        DAPI or the like, flat or a volume. NaN marks pixels that were not imaged.
    diameter_um
        The width of a usual nucleus; those from a third to three times as wide are found. Raise
        it if nuclei fall to pieces, and lower it if neighbours are joined.
    threshold
        How far the dimmest nucleus rises above its background, in the image's own values. By
        default a fifth of what a usual nucleus does, and clear of the noise.

    Returns
    -------
    Masks
        ``nuclei``, a lazy label image on the stain's grid, with ids from 1 in reading order.

    Examples
    --------
    >>> import napari_stx as stx
    >>> sample = stx.simulate.experiment(128)
    >>> stain = sample.images.tiles[0].raw(sample.images.with_role("nuclei")[0])[0]
    >>> int(stx.find_nuclei(stain).nuclei.data.max())
    4
    """
    stain = as_raster(nuclear_stain)
    samples = sample_stain(stain)
    if not samples and not (diameter_um and threshold):
        return Masks(nuclei=blank_like(stain))
    width = diameter_um / stain.pixel_um if diameter_um else nucleus_width(samples)
    if not diameter_um:
        check_width(width, stain.pixel_um)
    backend = _Segmenter(
        width, threshold or _threshold(samples, width), stain.plane_um / stain.pixel_um
    )
    record(diameter_um=width * stain.pixel_um, threshold=backend.threshold)
    nuclei = segment_slide(
        backend,
        [stain],
        "Finding nuclei",
        halo=int((WIDEST + 2) * width),
        align=backend.factor,
        bytes_per_pixel=24 + 80 / backend.factor**2,
    )
    return Masks(nuclei=nuclei)


def nucleus_width(samples: list[Sample]) -> float:
    """The usual width in pixels of the nuclei that a first guess at it finds."""
    width = blob_width(samples)
    for _ in range(5):
        backend, guess = _Segmenter(width, _threshold(samples, width)), width
        areas, free = np.hstack([_sizes(backend(one.pixels)) for one in samples[:3]])
        if areas.any():
            # Debris is small, and the pieces of a clump are only as wide as the guess made them.
            weights = areas * (free**2 + 1e-3)
            usual = np.quantile(areas, 0.4, weights=weights, method="inverted_cdf")
            width = float(np.clip(2 * np.sqrt(usual / np.pi), guess / 2, guess * 2))
        if 0.88 < width / guess < 1.2:
            break
    return width


def check_width(width: float, pixel_um: float) -> None:
    """Stop if nuclei that are `width` pixels wide are impossible in micrometres."""
    diameter = width * pixel_um
    if diameter < _NARROWEST_UM or (diameter > _WIDEST_UM and pixel_um >= _CAMERA_PITCH_UM):
        stop(
            "pixel_size",
            f"With pixels of {pixel_um:.4g} um the nuclei are {diameter:.3g} um wide: give "
            "--pixel-size as the camera's pitch divided by the magnification. Nuclei of 8 um "
            f"would make it {8 / width:.2g}.",
        )


def _sizes(labels: np.ndarray) -> np.ndarray:
    """The area of each label, and the share of its edge that borders on background."""
    count = labels.max() + 1
    edge, free = np.zeros((2, count))
    for view in (labels, labels[::-1], labels.T, labels.T[::-1]):
        ends = view[1:] != view[:-1]
        edge += np.bincount(view[1:][ends], minlength=count)
        free += np.bincount(view[1:][ends], view[:-1][ends] == 0, count)
    return np.array([np.bincount(labels.ravel()), free / edge.clip(1)])[:, 1:]


def _threshold(samples: list[Sample], width: float) -> float:
    backend = _Segmenter(width, 0.0)
    usual = stained_level([backend.signal(sample.pixels)[1] for sample in samples])
    noise = float(np.median([sample.noise for sample in samples]))
    # In an image of few grey levels, one step up is a contour of the background.
    contour = 1.25 * grey_step(samples)
    return max(_DIMMEST * usual, contour, 8 * blurred_noise(noise, backend.sigma * backend.factor))


@dataclass(frozen=True)
class _Segmenter:
    """Labels the nuclei of one patch. Lengths are in the patch's pixels."""

    width: float
    threshold: float
    depth: float = 1.0

    @property
    def factor(self) -> int:
        return max(1, int(self.width / _WORKING_WIDTH))

    @property
    def sigma(self) -> float:
        """The blur, in shrunk pixels, that evens out a nucleus's texture."""
        return max(1.0, self.width / self.factor / 10)

    def signal(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The shrunk stain above its background, slightly and more strongly blurred."""
        small, depth = filters.shrink(pixels, self.factor), self.depth / self.factor
        fine, coarse = (gaussian_blur(small, s, depth) for s in (0.4 * self.sigma, self.sigma))
        floor = filters.background(coarse, WIDEST * self.width / self.factor)
        return np.nan_to_num(fine - floor), np.nan_to_num(coarse - floor)

    def __call__(self, patch: np.ndarray) -> np.ndarray:
        pixels = filters.clean(patch)
        width, depth = self.width / self.factor, self.depth / self.factor
        fine, coarse = self.signal(pixels)
        mask = filters.fill_holes(_stained(fine, coarse, self.threshold), width**2 / 3)
        labels = split_clumps(mask, np.maximum(fine, self.threshold / 4), width, depth)
        count = labels.max() + 1
        areas = [np.bincount(plane.ravel(), minlength=count) for plane in filters.planes(labels)]
        labels[(np.max(areas, 0) < np.pi / 4 * (_NARROWEST * width) ** 2)[labels]] = 0
        # Haze may be as bright as a nucleus, but has no edge.
        edged = coarse - gaussian_blur(coarse, 0.3 * width, depth) > 0.2 * self.threshold
        labels[np.bincount(labels[edged], minlength=count)[labels] == 0] = 0
        return filters.enlarge(labels, self.factor, patch.shape) * ~np.isnan(pixels)


def _stained(fine: np.ndarray, coarse: np.ndarray, threshold: float) -> np.ndarray:
    """On each hill that rises above the threshold, what is half as bright as its top's mean."""
    basin = basins(coarse, coarse > threshold / 4)
    peak = np.zeros(basin.max() + 1, np.float32)
    np.maximum.at(peak, basin.ravel(), coarse.ravel())
    top = basin * (fine > 0.3 * peak[basin])
    total, count = (np.bincount(top.ravel(), w, len(peak)) for w in (fine.ravel(), None))
    edge = np.where((peak > threshold) & (count > 0), total / count.clip(1) / 2, np.inf)
    return (basin > 0) & (fine > edge[basin])
