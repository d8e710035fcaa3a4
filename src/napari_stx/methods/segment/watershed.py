"""Whole cells, flooded from their nuclei over a cell stain."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from pydantic import PositiveFloat

from napari_stx.methods.registry import method
from napari_stx.methods.segment import filters
from napari_stx.methods.segment.learned import predict_nuclei
from napari_stx.methods.segment.sampling import (
    blurred_noise,
    grey_step,
    sample_stain,
    stained_level,
)
from napari_stx.methods.segment.tiling import grow_slide, on_one_grid
from napari_stx.model.labels import measure_labels
from napari_stx.model.parameters import Advanced
from napari_stx.model.raster import Masks, Raster
from napari_stx.model.work import not_measured, record
from napari_stx.numerics.blur import gaussian_blur

_WORKING_RADIUS = 10  # pixels; the cells of wider nuclei are found in a shrunk image
_NEARNESS = 0.4  # the cost of the whole reach, against 1 for the usual stain


@method(version=2)
def watershed_cells(
    nuclear_stain: Raster,
    cell_stain: Raster,
    *,
    membrane: bool | None = None,
    distance_um: PositiveFloat | None = None,
    diameter_um: Advanced[PositiveFloat | None] = None,
    nuclei_model: Advanced[Path | None] = None,
    cell_threshold: Advanced[PositiveFloat | None] = None,
) -> Masks:
    """Seeded watershed: grow nuclei over a stain of the cell (polyT, Nissl) or its membrane.

    Cells meet where a filling stain is dimmest or a membrane is brightest, and half way between
    their nuclei where the stain shows no border. Each cell has one nucleus, from `predict_nuclei`.

    Parameters
    ----------
    nuclear_stain
        DAPI or the like, flat or a volume.
    cell_stain
        The cell stain, on the same grid.
    membrane
        Whether the stain marks the cells' edges. By default, if it is mostly thin lines.
    distance_um
        The farthest that a cell reaches beyond its nucleus. By default 3 nuclear radii.
    diameter_um
        The width of a usual nucleus.
    nuclei_model
        A model that was taught your nuclei, in place of the one that comes with napari-stx.
    cell_threshold
        How far a filling stain rises above its background in a cell, in the image's own values.

    Returns
    -------
    Masks
        ``nuclei`` and ``cells``, lazy label images in which a cell has its nucleus's id.

    References
    ----------
    Meyer (1994) Topographic distance and watershed lines. Signal Processing 38, 113-125.

    Examples
    --------
    >>> import napari_stx as stx
    >>> images = stx.simulate.experiment(128, cell_stain=True).images
    >>> stains = [images.tiles[0].raw(images.with_role(role)[0])[0] for role in ("nuclei", "cells")]
    >>> int(stx.watershed_cells(*stains).cells.data.max())
    4
    """
    nuclear_stain, cell_stain = on_one_grid(nuclear_stain, cell_stain)
    nuclei = predict_nuclei(nuclear_stain, diameter_um=diameter_um, model=nuclei_model).widest
    areas = measure_labels(nuclei)["area"]
    if areas.empty:
        return Masks(nuclei, nuclei)
    samples = sample_stain(cell_stain)
    if not samples:
        not_measured(
            "cell_stain",
            "The cell stain shows nothing but noise, so cells are grown from their nuclei alone.",
        )
        return Masks(nuclei)
    pixel = nuclei.pixel_um
    radius = float(np.sqrt(areas.median() / np.pi)) / pixel
    reach = distance_um / pixel if distance_um else 3 * radius
    backend = _Watershed(radius, reach, nuclei.plane_um / pixel)
    signals = [backend.signal(sample.pixels) for sample in samples]
    usual = stained_level(signals)
    if membrane is None:
        membrane = _mostly_lines(signals, usual, radius / backend.factor)
    noise = float(np.median([sample.noise for sample in samples]))
    noise = blurred_noise(noise, backend.sigma * backend.factor)
    threshold = cell_threshold or max(usual / 3, 5 * noise, 1.25 * grey_step(samples))
    record(membrane=membrane, distance_um=backend.reach * pixel, cell_threshold=threshold)
    cells = grow_slide(
        replace(backend, usual=usual, threshold=threshold, membrane=membrane),
        [nuclei, cell_stain],
        "Growing cells",
        halo=int(4 * backend.reach + 2 * radius),
        align=backend.factor,
        bytes_per_pixel=32 + 80 / backend.factor**2,
    )
    return Masks(nuclei, cells)


def _mostly_lines(signals: list[np.ndarray], usual: float, radius: float) -> bool:
    bright = np.hstack([signal[signal > usual] for signal in signals])
    broad = np.hstack([filters.background(s, radius)[s > usual] for s in signals])
    return bool(broad.sum() < bright.sum() / 2)


@dataclass(frozen=True)
class _Watershed:
    """Grows the nuclei of one patch. Lengths are in the patch's pixels."""

    radius: float
    reach: float
    depth: float
    usual: float = 1.0
    threshold: float = 0.0
    membrane: bool = False

    @property
    def factor(self) -> int:
        return max(1, int(self.radius / _WORKING_RADIUS))

    @property
    def sigma(self) -> float:
        return max(1.0, self.radius / self.factor / 10)

    def signal(self, pixels: np.ndarray) -> np.ndarray:
        """The shrunk, blurred stain above its background."""
        small = filters.shrink(pixels, self.factor)
        smooth = gaussian_blur(small, self.sigma, self.depth / self.factor)
        widest = 2 * (self.reach + self.radius) / self.factor
        return np.nan_to_num(smooth - filters.background(smooth, widest))

    def __call__(self, nuclei: np.ndarray, stain: np.ndarray) -> np.ndarray:
        from scipy import ndimage
        from skimage.segmentation import watershed

        seeds = nuclei[..., :: self.factor, :: self.factor].astype(np.int32)
        if not seeds.any():
            return nuclei
        pixels = filters.clean(stain)
        signal = self.signal(pixels)
        steps = (self.depth, self.factor, self.factor)[-seeds.ndim :]
        far = ndimage.distance_transform_edt(seeds == 0, steps) / self.reach
        height = signal / self.usual
        if self.membrane:
            # The outside floods inwards too, and meets each cell on its membrane.
            outside = np.iinfo(np.int32).max
            cells = watershed(
                height + _NEARNESS * far.clip(0, 1), np.where(far > 1, outside, seeds)
            )
            cells[cells == outside] = 0
        else:
            stained = (seeds > 0) | (signal > self.threshold)
            stained = filters.fill_holes(stained, (self.radius / self.factor) ** 2)
            cost = np.where(seeds > 0, -np.inf, _NEARNESS * far - np.sqrt(height.clip(0)))
            cells = watershed(cost, seeds, mask=stained & (far <= 1))
        cells = filters.enlarge(cells, self.factor, nuclei.shape) * ~np.isnan(pixels)
        return np.where(nuclei > 0, nuclei, cells)
