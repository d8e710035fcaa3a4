"""The bodies of cultured cells, from a cell stain or from the faint glow under the spots."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import islice

import cv2
import numpy as np
import pandas as pd

from napari_stx.methods.segment import filters
from napari_stx.methods.segment.body_outlines import joined_to, smoothed, without_cut_neighbours
from napari_stx.methods.segment.sampling import pixel_noise
from napari_stx.methods.segment.tiling import grow_slide, scattered
from napari_stx.model.experiment import Experiment
from napari_stx.model.labels import flatten, lazy
from napari_stx.model.mosaic import mosaic
from napari_stx.model.raster import Array, Masks, Raster, as_raster, load
from napari_stx.model.work import passed, progress, record
from napari_stx.numerics.blur import gaussian_blur, normalised_convolution
from napari_stx.numerics.side_by_side import first_found
from napari_stx.numerics.windows import Window

# The constants were chosen on pyIRIS's cells, simulated cultures and the yardstick's tissues.
_WORKING_RADIUS = 12  # pixels; wider nuclei are shrunk to about this
_REACH = 9  # nuclear radii
_SPOT = 9  # pixels; what is narrower is no glow
_FAINTEST = 0.1  # of the glow beside the nuclei
_BLUR, _EDGE = 0.35, 0.4  # nuclear radii, and the share of the glow within them
_SMOOTH = 0.15  # nuclear radii; a finer outline follows the noise and the spots
_EVEN = 0.6  # in its gaps, a glow kept 0.7 or more of its light, and crowded spots 0.2 to 0.6
_NEARNESS = 3.0  # the cost of the whole reach, against 1 for that glow
_IMAGES, _WINDOWS = 4, 3
_FEWEST_SPOTS = 30  # in the bodies; with fewer, a ground without spots proves nothing
FEW_GENES = 6
"""With no more, a cell's molecules follow those genes' expression, and not the cell's size."""
_Patches = list[tuple[np.ndarray, np.ndarray]]


def with_bodies(
    nuclei: Raster, width: float, cell_stain: Raster | Array | None, images: Experiment | None
) -> Masks:
    """Nuclei of `width` pixels, and their cells' bodies if these clearly show on an empty ground.

    Only the spots tell glass from tissue that is merely unstained, so this needs their `images`.
    With a few genes there are always bodies, if only the nuclei, for the molecules to grow alike.
    """
    spots = _from_above(_summed(images), nuclei)
    if spots is None or images is None:
        return Masks(nuclei)
    few = len(images.signal) <= FEW_GENES
    finder, doubt = _BodyFinder(width / 2), "the nuclei lie too close to leave empty ground"
    windows = islice(scattered(nuclei, int(np.clip(16 * width, 768, 2048))), 4 * _WINDOWS)

    def seeded(window: Window) -> tuple[Window, np.ndarray] | None:
        seeds = finder.seeds(nuclei.data[..., *window])
        return (window, seeds) if seeds.any() else None

    sample = first_found(seeded, windows, _WINDOWS, "Looking for cell bodies")
    sources = {"cell stain": _from_above(cell_stain, nuclei), "glow under the spots": spots}
    for name, glow in sources.items() if finder.has_room([one for _, one in sample]) else ():
        if glow is None:
            continue
        progress("Looking for cell bodies")
        patches = [(seeds, load(glow.data[window])) for window, seeds in sample]
        finder = finder.fitted(patches)
        under = (load(spots.data[window]) for window, _ in sample)
        if not (doubt := finder.doubt(patches, under, few)):
            record(bodies_from=name)
            passed("cell_bodies", f"The cells lie apart, and their bodies show in the {name}.")
            halo, cost = int(1.5 * _REACH * finder.radius), 24 + 80 / finder.factor**2
            label, align = "Outlining cells", finder.factor
            bodies = grow_slide(
                finder, [nuclei, glow], label, halo=halo, align=align, bytes_per_pixel=cost
            )
            return Masks(nuclei, bodies=bodies)
    way = "All cells will reach equally far" if few else "The molecules will shape the cells"
    passed("cell_bodies", f"{way}, as {doubt}.")
    return Masks(nuclei, bodies=nuclei if few else None)


def _summed(images: Experiment | None) -> Raster | None:
    """The sum of the first few images of spots that every tile has in full."""
    if images is None:
        return None
    whole = (
        image
        for image in images.signal
        if all(image in t.stacks and not np.any(t.unmeasured.get(image)) for t in images.tiles)
    )
    parts = [mosaic(images, image) for image in islice(whole, _IMAGES)]
    return replace(parts[0], data=sum(map(_mean_plane, parts))) if parts else None


def _mean_plane(raster: Raster) -> Array:
    import dask.array as da

    return da.nanmean(lazy(raster), 0, np.float32) if raster.data.ndim == 3 else lazy(raster)


def _from_above(image: Raster | Array | None, nuclei: Raster) -> Raster | None:
    """A flat image, if it lies on the grid of the nuclei."""
    if image is None:
        return None
    image = as_raster(image)
    grids = [(*one.data.shape[-2:], one.pixel_um, *one.origin_um) for one in (image, nuclei)]
    return replace(image, data=_mean_plane(image)) if np.allclose(grids[0], grids[1]) else None


@dataclass(frozen=True)
class _BodyFinder:
    """Outlines the cells of one patch, as seen from above. `radius` is a nucleus's, in pixels."""

    radius: float
    usual: float = np.inf
    """How far the glow beside a nucleus rises above the ground."""
    roughness: float = 0.0
    """The standard deviation of the ground."""
    highest: float = np.inf
    """What the ground does not exceed, so that a colony is not taken for ground."""

    @property
    def factor(self) -> int:
        return max(1, round(self.radius / _WORKING_RADIUS))

    @property
    def unit(self) -> float:
        """The radius in working pixels."""
        return self.radius / self.factor

    @property
    def threshold(self) -> float:
        return max(_FAINTEST * self.usual, 3 * self.roughness)

    def __call__(self, nuclei: np.ndarray, glow: np.ndarray) -> np.ndarray:
        seeds = self.seeds(nuclei)
        if not seeds.any():
            return nuclei
        signal = self._signal(glow)[0]
        cells = self._flood(seeds, signal)
        cells[self._fringe(cells > 0, signal) & (seeds == 0)] = 0
        cells = joined_to(seeds, cells)
        cells = without_cut_neighbours(seeds, cells, signal / self.usual, self.unit)
        cells = joined_to(seeds, np.where(seeds > 0, seeds, smoothed(cells, _SMOOTH * self.unit)))
        cells = filters.enlarge(cells, self.factor, glow.shape)
        cells = smoothed(cells, self.factor) if self.factor > 1 else cells
        return np.where(nuclei > 0, nuclei, cells)

    def seeds(self, nuclei: Array) -> np.ndarray:
        small = load(nuclei)[..., :: self.factor, :: self.factor]
        return (flatten(small) if small.ndim == 3 else small).astype(np.int32)

    def has_room(self, seeds: list[np.ndarray]) -> bool:
        """A first test that reads no image, and spares packed tissue the others."""
        far = [self._radii_from(one > 0).ravel() > 1 for one in seeds]
        return bool(far) and np.hstack(far).mean() > 1 / 3

    def fitted(self, patches: _Patches) -> _BodyFinder:
        """With the brightness of the cells and of the ground, from (seeds, glow) patches."""
        finder = _BodyFinder(self.radius)
        far = np.hstack([self._radii_from(seeds > 0).ravel() for seeds, _ in patches])
        for _ in range(2):
            found = [np.reshape(finder._signal(glow), (2, -1)) for _, glow in patches]
            signal, ground = np.hstack(found)
            beside = signal[(far > 0.25) & (far < 0.75) & ~np.isnan(signal)]
            usual = float(np.quantile(beside, 0.6)) if beside.size else 0.0
            empty = (far > 1) & (signal < usual / 3)
            if usual <= 0 or not empty.any():
                return _BodyFinder(self.radius)
            low, middle = np.quantile(signal[empty], [0.16, 0.5]).tolist()
            highest = float(np.quantile(ground[empty], 0.99)) + usual / 4
            finder = _BodyFinder(self.radius, usual, middle - low, highest)
        return finder

    def doubt(self, patches: _Patches, spot_images: Iterable[np.ndarray], few_genes: bool) -> str:
        """Why the (seeds, glow) patches do not show bodies on an empty ground, or nothing."""
        if not 8 * self.roughness < self.usual < np.inf:
            return "no cell bodies stand out from the ground"
        found = [self._survey(*one, image) for one, image in zip(patches, spot_images, strict=True)]
        cells, spots = zip(*found, strict=True)
        (size, free), (count, area) = np.hstack(cells), np.sum(spots, 0)
        if np.quantile(size, 0.15) < 1.5:
            return "too many nuclei show no body around them"
        # A few genes cannot shape cells, so a rough border between neighbours is the lesser evil.
        if np.median(free) < (1 / 6 if few_genes else 1 / 3):
            return "the cells are packed, or their edges do not show"
        # On the ground, spots must be few; and no denser beside the bodies than far from them.
        density = count / area.clip(1)
        missed = count[1] - density[2] * area[1] - 2 * np.sqrt(count[1])
        outside = count[1:].sum() - 2 * np.sqrt(count[1:].sum())
        if missed > 0.05 * count[0] or outside > min(
            0.2 * density[0] * area[1:].sum(), count[0] / 2
        ):
            return "many spots lie outside the bodies that show"
        if few_genes and self._is_patchy(patches):
            return "what glows is the spots themselves"
        # A control with no probes must get its cells in the same way as the other samples.
        if not few_genes and count[0] < _FEWEST_SPOTS:
            return "too few spots stand out to tell glass from tissue"
        return ""

    def _survey(
        self, seeds: np.ndarray, glow: np.ndarray, spot_image: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each cell's area in nuclei and the share of its outline that meets open ground; and the
        spots and the area in the bodies, beside them and far from them."""
        signal = self._signal(glow)[0]
        cells, ids = self._flood(seeds, signal), np.unique(seeds[seeds > 0])
        ground = _disc(cv2.MORPH_OPEN, (signal < self.threshold) & (cells == 0), self.unit / 2)
        known = np.where(np.isnan(signal), np.inf, cells).astype(np.float32)
        highest = _disc(cv2.MORPH_DILATE, np.where(np.isinf(known), 0, known), 1)
        rim = (_disc(cv2.MORPH_ERODE, known, 1) < cells) | (highest > cells)
        free = rim & (_disc(cv2.MORPH_DILATE, ground, 2) > 0)
        area, nucleus, outline, open_outline = (
            np.bincount(one.ravel(), minlength=ids[-1] + 1)[ids]
            for one in (cells, seeds, cells[rim], cells[free])
        )
        zone = np.digitize(self._radii_from(signal > self.threshold), [1e-9, 1.5])
        y, x = _spots(spot_image) // self.factor
        spots = [np.bincount(one, minlength=3) for one in (zone[y, x], zone[~np.isnan(signal)])]
        return np.array([area / nucleus, open_outline / outline.clip(1)]), np.array(spots)

    def _radii_from(self, mask: np.ndarray) -> np.ndarray:
        return cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, 5) / self.unit

    def _signal(self, glow: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The shrunk glow without its spots above the ground, and that ground."""
        small = gaussian_blur(filters.shrink(filters.clean(glow), self.factor), 0.7)
        smooth = gaussian_blur(filters.background(small, max(3, _SPOT / self.factor)), 0.7)
        ground = np.minimum(filters.background(smooth, _REACH * self.unit), self.highest)
        for _ in range(2 if self.usual < np.inf else 0):
            # An opening runs under a dome of uneven light. The mean of the empty places does not.
            rise = np.nan_to_num(smooth - ground, nan=np.inf)
            empty = rise < max(self.threshold, self.usual / 8)
            dome = _dome(smooth, empty)
            weighted = np.where(empty, smooth - dome, 0) + 1e-3 * np.nan_to_num(ground - dome)
            weights = (empty + 1e-3 * np.isfinite(ground)).astype(np.float32)
            ground = dome + normalised_convolution(self._wide_blur, weighted, weights)
        return smooth - ground, ground

    def _wide_blur(self, image: np.ndarray) -> np.ndarray:
        side = int(4 * self.unit) | 1
        return cv2.blur(cv2.blur(image, (side, side)), (side, side))

    def _fringe(self, body: np.ndarray, signal: np.ndarray) -> np.ndarray:
        """The blur beyond a sharp edge, which lies at half of its height. A lamella has none."""
        rim = self._radii_from(~body) < _BLUR
        height = _disc(cv2.MORPH_DILATE, np.nan_to_num(signal), _BLUR * self.unit)
        return rim & (signal < _EDGE * height)

    def _is_patchy(self, patches: _Patches) -> bool:
        """Whether the glow around the usual nucleus has gaps, as that of crowded spots has."""
        evenness = []
        for seeds, glow in patches:
            signal = self._signal(glow)[0]
            near = _disc(cv2.MORPH_DILATE, seeds.astype(np.float32), self.unit / 2)
            # A closing fills gaps, but not the glass beside a nucleus that lies at its cell's edge.
            filled = _disc(cv2.MORPH_CLOSE, np.nan_to_num(signal), self.unit / 2)
            ring = (near > 0) & (seeds == 0) & ~np.isnan(signal) & (filled > self.threshold)
            by_cell = pd.Series(signal[ring] / filled[ring]).groupby(near[ring])
            evenness += list(by_cell.quantile(0.1))
        return bool(evenness) and np.median(evenness) < _EVEN

    def _flood(self, seeds: np.ndarray, signal: np.ndarray) -> np.ndarray:
        from skimage.segmentation import watershed

        far = self._radii_from(seeds > 0)
        # Where the glow was not imaged, a cell keeps the surroundings of its nucleus.
        body = (seeds > 0) | (signal > self.threshold) | (np.isnan(signal) & (far < 1))
        body = filters.fill_holes(body, 3 * self.unit**2) & (far <= _REACH)
        cost = _NEARNESS * far / _REACH - np.sqrt(np.nan_to_num(signal / self.usual).clip(0, 4))
        return watershed(np.where(seeds > 0, -np.inf, cost), seeds, mask=body)


def _dome(image: np.ndarray, empty: np.ndarray) -> np.ndarray:
    """The quadratic through the empty places. A local mean alone lies too high in dark corners."""
    y, x = np.indices(image.shape, np.float32) / max(image.shape) - 0.5
    terms = np.stack([np.ones_like(y), y, x, y * y, x * x, y * x], -1)
    known, values = (one[::4, ::4][empty[::4, ::4]].astype(float) for one in (terms, image))
    # The ridge keeps it flat where the empty places are too few to show a shape.
    ridge = np.diag([1e-9, *[1e-5 * image.size / 16] * 5])
    return terms @ np.linalg.solve(known.T @ known + ridge, known.T @ values).astype(np.float32)


def _disc(operation: int, image: np.ndarray, radius: float) -> np.ndarray:
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * round(radius) + 1,) * 2)
    return cv2.morphologyEx(image.view(np.uint8) if image.dtype == bool else image, operation, disc)


def _spots(glow: np.ndarray) -> np.ndarray:
    """The (2, spots) rows and columns of the small peaks that stand well clear of the noise."""
    pixels = filters.clean(glow)
    response = np.nan_to_num(gaussian_blur(pixels, 1) - gaussian_blur(pixels, 2))
    peaks = response == cv2.dilate(response, np.ones((5, 5), np.uint8))
    return np.array(np.nonzero(peaks & (response > 1.5 * pixel_noise(glow))))
