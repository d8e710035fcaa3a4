"""From the probabilities of background, inside and border to the cells of one patch."""

from __future__ import annotations

from dataclasses import dataclass

import cv2
import numpy as np

from napari_stx.methods.segment.filters import fill_holes, planes
from napari_stx.methods.segment.ilastik.classifier import Classifier
from napari_stx.methods.segment.ilastik.features import PERIOD, Features

_OUTSIDE = np.iinfo(np.int32).max
# Both were chosen on the Data Science Bowl's sample and on simulated membranes.
_SMALLEST = 12  # working pixels of inside
_LIKELY = 0.3
_NEARNESS = 1.0  # the cost of the whole reach, against 1 for a sure border


@dataclass(frozen=True)
class Labeller:
    """Seeded watersheds, in which cells and the background meet on the ridge of the border."""

    classifier: Classifier
    features: Features
    reach: float
    """How far a cell may reach beyond its nucleus, in the patch's pixels."""
    depth: float

    def from_inside(self, *stains: np.ndarray) -> np.ndarray:
        """Each patch of inside is a cell."""
        background, cores, ridge = self._classify(stains)
        return _flood(ridge, np.where(background, _OUTSIDE, cores))

    def from_nuclei(self, nuclei: np.ndarray, *stains: np.ndarray) -> np.ndarray:
        """Each nucleus has a cell, and what borders part from all nuclei is left out."""
        from scipy import ndimage

        if not nuclei.any():
            return nuclei
        background, cores, ridge = self._classify(stains, nuclei > 0)
        steps = (self.depth, 1, 1)[-nuclei.ndim :]
        far = ndimage.distance_transform_edt(nuclei == 0, steps) / self.reach
        orphan = np.bincount(cores[nuclei > 0], minlength=cores.max() + 1) == 0
        orphan[0] = False
        seeds = np.where(nuclei > 0, nuclei, (background | orphan[cores] | (far > 1)) * _OUTSIDE)
        # Within a cell nearness decides. On a border it must not, or the outside would lose.
        return _flood(np.where(cores > 0, _NEARNESS * (far - 1), ridge), seeds.astype(np.int32))

    def _classify(
        self, stains: tuple[np.ndarray, ...], nuclei: np.ndarray | bool = False
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The sure background, the labelled patches of inside, and how far a pixel is neither."""
        from scipy import ndimage

        shape, smallest = stains[0].shape, _SMALLEST / self.features.zoom**2
        found = [self._probabilities(one) for one in zip(*map(planes, stains), strict=True)]
        background, inside = (np.reshape([one[..., i] for one in found], shape) for i in (0, 1))
        missing = ~np.isfinite(stains).all(0)
        sure = (inside > 0.5) | nuclei
        # A cell unlike the painted ones may be sure nowhere, and is then seeded where it is likely.
        likely = ndimage.label((inside > _LIKELY) & (background < _LIKELY))[0]
        sure |= (likely > 0) & ~np.isin(likely, np.unique(likely[sure]))
        cores = fill_holes(sure, 4 * smallest) & ~missing
        cores = ndimage.label(cores)[0]
        widest = np.max([np.bincount(p.ravel(), None, cores.max() + 1) for p in planes(cores)], 0)
        cores *= (widest >= smallest)[cores]
        outside = ((background > 0.5) & (cores == 0)) | missing
        return outside, cores, 1 - np.maximum(background, inside)

    def _probabilities(self, stains: tuple[np.ndarray, ...]) -> np.ndarray:
        small = cv2.GaussianBlur(self.classifier(self.features(stains)), (0, 0), 1)
        size = [side // PERIOD * self.features.block for side in small.shape[1::-1]]
        return cv2.resize(small, size)[: stains[0].shape[0], : stains[0].shape[1]]


def _flood(height: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    from scipy import ndimage
    from skimage.segmentation import watershed

    # Only the rims of the seeds flood, which spares the queue most of the image.
    cells = watershed(height, seeds, mask=ndimage.binary_dilation(seeds == 0))
    cells = np.where(seeds > 0, seeds, cells)
    return np.where(cells == _OUTSIDE, 0, cells)
