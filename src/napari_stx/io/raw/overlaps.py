"""Whether two images show the same tissue, and where: cross-correlation of thumbnails."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np

from napari_stx.io.stack import Stack
from napari_stx.model.errors import InputError
from napari_stx.model.work import check_cancelled

_SIDE = 384
_BAND = 1024  # rows that are read at a time
PROOF = 1.8
"""The score that needs no support. Set on unrelated nuclei of the 2018 Data Science Bowl."""


class Match(NamedTuple):
    """Where one image lies best on another."""

    step: np.ndarray
    """From the first's origin to the second's, as (y, x) shares of the side."""
    score: float = 0.0
    """The correlation's height, over the best at shifts where no match can lie."""
    likeness: float = np.nan
    """The correlation of their objects there; NaN if either shows only noise."""


class _Thumbnail(NamedTuple):
    detail: np.ndarray
    objects: np.ndarray | None


class Matcher:
    """Compares planes, and keeps the latest thumbnails."""

    def __init__(self) -> None:
        self._thumbnail = lru_cache(32)(_thumbnail)
        self.match = lru_cache(None)(self._match)

    def _match(self, first: Stack, second: Stack, apart: bool) -> Match:
        """The best shift: with `apart` along an axis, where a neighbour lies, or else near zero."""
        check_cancelled()
        a, b = self._thumbnail(first), self._thumbnail(second)
        if not a or not b:
            return Match(np.zeros(2))
        shape = np.minimum(a.detail.shape, b.detail.shape)
        fixed, moving = (t.detail[: shape[0], : shape[1]] for t in (a, b))
        # Dividing by the products' own size keeps a few bright objects from passing for many.
        score = _correlate(fixed, moving) / np.sqrt(np.abs(_correlate(fixed**2, moving**2)) + 1)
        y, x = np.ix_(*(np.abs(np.arange(1 - n, n)) / n for n in shape))
        far, near = np.maximum(y, x), np.minimum(y, x)
        # Diagonal shifts are not sought, and show what chance gives with objects like these.
        score /= score[near > (0.2 if apart else 0.45)].max() + 1e-6
        score *= (far > 0.15) & (near < 0.15) if apart else far < 0.4
        step = np.unravel_index(score.argmax(), score.shape) - shape + 1
        likeness = np.nan
        if a.objects is not None and b.objects is not None:
            low, high = np.maximum(step, 0), shape + np.minimum(step, 0)
            here = a.objects[tuple(map(slice, low, high))]
            likeness = correlation(here, b.objects[tuple(map(slice, low - step, high - step))])
        return Match(step / shape, float(score.max()), likeness)


def proven(matches: Sequence[Match]) -> np.ndarray:
    """Which matches of neighbours are beyond chance, alone or with others of the same length."""
    steps = np.sort(np.abs(np.reshape([match.step for match in matches], (-1, 2))))
    excess = np.array([max(match.score - 1, 0) for match in matches])
    agree = np.abs(steps[:, None] - steps).max(2) < 0.03
    return (excess > 0) & (agree @ excess > PROOF - 1)


def correlation(a: np.ndarray, b: np.ndarray) -> float:
    """The correlation of two band-passed images."""
    return float((a * b).sum() / (np.linalg.norm(a) * np.linalg.norm(b) + 1e-30))


def band_pass(pixels: np.ndarray, narrow: float) -> np.ndarray:
    """A difference of Gaussians."""
    return cv2.GaussianBlur(pixels, (0, 0), narrow) - cv2.GaussianBlur(pixels, (0, 0), 3 * narrow)


def despeckled(pixels: np.ndarray) -> np.ndarray:
    """A plane as float32, without hot pixels."""
    if pixels.dtype not in (np.uint8, np.uint16):
        pixels = np.nan_to_num(pixels.astype(np.float32), posinf=0, neginf=0)
    return cv2.medianBlur(pixels, 3).astype(np.float32)


def _thumbnail(plane: Stack) -> _Thumbnail | None:
    """None for a plane that is tiny, flat or damaged."""
    factor = -(-max(plane.shape) // _SIDE)
    rows, columns = (n // factor for n in plane.shape[1:])
    if min(rows, columns) < 32:
        return None
    bands, step = [], max(_BAND // factor, 1)
    for top in range(0, rows, step):
        count = min(step, rows - top)
        try:
            band = plane[0, top * factor : (top + count) * factor, : columns * factor]
        except InputError:
            return None
        bands.append(cv2.resize(despeckled(band), (columns, count), interpolation=cv2.INTER_AREA))
    small = np.concatenate(bands)
    if not np.ptp(small):
        return None
    detail, objects = (band_pass(small - small.mean(), narrow) for narrow in (0.7, 2))
    # Noise has less contrast in the coarser band, and objects have more.
    shown = objects.std() > detail.std()
    # The edge of a border of zeros would match any other.
    filled = np.outer(small.any(1), small.any(0)).astype(np.uint8)
    detail *= cv2.erode(filled, np.ones((11, 11), np.uint8))
    detail = np.tanh(detail / (3 * np.abs(detail).mean() + 1e-30))
    for axis in (0, 1):  # So would a camera's stripes.
        detail -= detail.mean(axis, keepdims=True)
    return _Thumbnail(detail, objects if shown else None)


def _correlate(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The sum of products at every shift, from 1 - n to n - 1 along each axis."""
    size = [cv2.getOptimalDFTSize(2 * n - 1) for n in a.shape]
    spectra = [
        cv2.dft(np.pad(one, [(0, n - m) for n, m in zip(size, a.shape, strict=True)]))
        for one in (a, b[::-1, ::-1])
    ]
    sums = cv2.idft(cv2.mulSpectrums(spectra[0], spectra[1], 0), flags=cv2.DFT_SCALE)
    return sums[: 2 * a.shape[0] - 1, : 2 * a.shape[1] - 1]
