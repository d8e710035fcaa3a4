"""The nuclei of one patch: scale it, run the network, follow the flows, and scale back."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np

from napari_stx.methods.segment.filters import clean, planes
from napari_stx.methods.segment.learned.flows import follow_flows
from napari_stx.methods.segment.learned.inputs import (
    FLOW,
    LOGIT,
    PERIOD,
    WIDTH,
    above_floor,
    around,
    compress,
    zoomed,
)
from napari_stx.numerics.blur import gaussian_blur
from napari_stx.numerics.networks.runtime import Network
from napari_stx.numerics.side_by_side import side_by_side

# These were chosen with the labelled sets in view.
_SMALLEST = 0.04  # of a usual nucleus's area
_DARK = 0.25  # of the light in a nucleus's brightest plane
_END = 0.35  # of a nucleus's light; any more cuts into real nuclei (bbbc050)
_CLEAR, _HAZE, _LIT = 0.1, 4.0, 0.75  # see _beyond_ends; from three simulators of widefield stacks
_BRIGHTEST = 3.0  # times the usual stain
_EDGE = -0.4  # log odds; the outline that overlaps the true one best lies outside even odds
_SIDE, _HALO = 640, 24
_NEAREST_PLANES = 2.0  # pixels; planes are averaged until they lie nearly this far apart


@dataclass(frozen=True)
class Segmenter:
    """Labels the nuclei of one patch. Lengths are in the patch's pixels."""

    network: Network
    width: float
    level: float
    depth: float = 1.0
    threshold: float = 0.0
    """The least by which a nucleus rises above the floor."""
    padded: bool = False
    """Whether zeros were not imaged, because the camera gives none."""
    surest: float = 0.5
    """What a nucleus must exceed in the mean length of its flows, times their probability."""

    @property
    def block(self) -> int:
        """So many pixels become one period of the network, which makes all patches agree."""
        return max(2, round(PERIOD * self.width / WIDTH))

    @property
    def zoom(self) -> float:
        return PERIOD / self.block

    @property
    def binning(self) -> int:
        return max(1, int(_NEAREST_PLANES / (self.depth * self.zoom)))

    def __call__(self, patch: np.ndarray) -> np.ndarray:
        stack = planes(patch)
        fine = np.array(side_by_side(self._scaled, stack))
        starts = range(0, len(stack), self.binning)
        small = np.array([fine[z : z + self.binning].mean(0) for z in starts])
        signal, depth = above_floor(small), self.depth * self.zoom * self.binning
        given = compress(_dimmed(signal / np.float32(self.level)))
        shown = [around(z, len(given), depth) for z in range(len(given))]
        answer = np.stack(
            side_by_side(partial(self.network, given, side=_SIDE, halo=_HALO), shown), 1
        )
        answer[LOGIT] -= _EDGE
        labels = follow_flows((answer[LOGIT] > 0) & ~np.isnan(small), answer[FLOW], depth)
        labels = self._credible(labels, answer, signal)
        labels, logit = self._in_each_plane(labels, answer[LOGIT], len(stack))
        if len(stack) > 1:
            _trim(labels, logit, fine - np.fmin.reduce(small - signal), self.binning > 1)
        side_by_side(lambda plane: _fill_holes(*plane), zip(labels, logit, strict=True))
        return self._full_size(labels, logit, stack).reshape(patch.shape)

    def _imaged(self, pixels: np.ndarray) -> np.ndarray:
        return np.isfinite(pixels) & (pixels != 0) if self.padded else np.isfinite(pixels)

    def _scaled(self, plane: np.ndarray) -> np.ndarray:
        """A plane on the network's grid, in whole periods; NaN where it was not imaged."""
        if self.zoom <= 0.5:  # a hot pixel is then lost in the mean
            return self._block_means(plane)
        known = np.where(self._imaged(plane), plane, np.nan).astype(np.float32, copy=False)
        margins = [(0, -side % self.block) for side in plane.shape]
        pixels = np.pad(known, margins, constant_values=np.nan)
        mended = clean(pixels)
        np.copyto(pixels, mended, where=pixels > mended + self.level)
        return zoomed(pixels[None], self.zoom)[0]

    def _block_means(self, plane: np.ndarray) -> np.ndarray:
        """Shrink a plane one row of blocks at a time, which stays in the cache."""
        block, width = self.block, plane.shape[1]
        rows, columns = (-(-side // block) for side in plane.shape)
        shares = cv2.resize(
            np.eye(block, dtype="f4"), (block, PERIOD), interpolation=cv2.INTER_AREA
        )
        sums = np.empty((2, rows, PERIOD * columns, PERIOD), np.float32)
        for row in range(rows):
            some = plane[row * block : (row + 1) * block]
            strip, known = np.zeros((2, block, columns * block), np.float32), self._imaged(some)
            np.copyto(strip[0, : len(some), :width], some, where=known)
            strip[1, : len(some), :width] = known
            np.matmul((shares @ strip).reshape(2, -1, block), shares.T, out=sums[:, row])
        total, weight = sums.reshape(2, rows * PERIOD, columns * PERIOD)
        return np.divide(total, weight, out=np.full_like(total, np.nan), where=weight > 0)

    def _credible(self, labels: np.ndarray, answer: np.ndarray, signal: np.ndarray) -> np.ndarray:
        """Without specks, and without objects of which the network is unsure."""
        at = np.nonzero(labels)
        ids, count = labels[at], labels.max() + 1
        size = np.bincount(ids, minlength=count).clip(1)
        sure = _sureness(labels, answer)
        areas = np.bincount(at[0] * count + ids, minlength=count * len(labels))
        kept = areas.reshape(-1, count).max(0) > _SMALLEST * np.pi / 4 * WIDTH**2
        kept &= (sure > self.surest) & (
            np.bincount(ids, signal[at], count) >= self.threshold * size
        )
        labels[at] = ids * kept[ids]
        return labels

    def _in_each_plane(
        self, labels: np.ndarray, logit: np.ndarray, planes: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """From averaged planes back to all of them."""
        if self.binning == 1:
            return labels, logit
        at = np.clip((np.arange(planes) + 0.5) / self.binning - 0.5, 0, len(labels) - 1)
        near = np.rint(at).astype(int)
        far = near + np.sign(at - near).astype(int)
        share = np.abs(at - near).astype(np.float32)[:, None, None]
        ids = np.where(labels[near] > 0, labels[near], labels[far])
        return ids, (1 - share) * logit[near] + share * logit[far]

    def _full_size(self, labels: np.ndarray, logit: np.ndarray, stack: np.ndarray) -> np.ndarray:
        """Labels on the patch's own grid, with outlines from the interpolated probability."""
        out = np.zeros(stack.shape, np.min_scalar_type(labels.max()))
        size = [side // PERIOD * self.block for side in labels.shape[:0:-1]]
        y, x = (((np.arange(side) + 0.5) * self.zoom).astype(int) for side in stack.shape[1:])

        def enlarge(z: int) -> None:
            ids = labels[z].astype(np.float32)
            ids = np.where(ids > 0, ids, cv2.dilate(ids, np.ones((3, 3), np.uint8)))
            inside = cv2.resize(logit[z], size)[: len(y), : len(x)] > 0
            inside &= self._imaged(stack[z])
            np.multiply(ids.astype(out.dtype).take(x, 1).take(y, 0), inside, out=out[z])

        side_by_side(enlarge, np.flatnonzero(labels.any((1, 2))).tolist())
        return out


def _sureness(labels: np.ndarray, answer: np.ndarray) -> np.ndarray:
    """For each label, the mean length of its flows times their probability."""
    at = np.nonzero(labels)
    logit, _, flow_y, flow_x = (output[at] for output in answer)
    sure = np.hypot(flow_y, flow_x) / (1 + np.exp(-logit - _EDGE))
    return np.bincount(labels[at], sure, 1) / np.bincount(labels[at], minlength=1).clip(1)


def usual_sureness(network: Network, crops: list[np.ndarray]) -> float:
    """How sure the network is of the median nucleus in (1, y, x) crops at its own scale."""
    found = []
    for crop in crops:
        answer = network.whole(compress(_dimmed(crop))[around(0, 1, 1.0)])[:, None]
        answer[LOGIT] -= _EDGE
        labels = follow_flows(answer[LOGIT] > 0, answer[FLOW], 1.0)
        large = np.bincount(labels.ravel())[1:] > WIDTH**2 / 4
        found += _sureness(labels, answer)[1:][large].tolist()
    return float(np.median(found)) if len(found) >= 20 else 1.0


def _dimmed(signal: np.ndarray) -> np.ndarray:
    """A stain in units of its usual level, dimmed around what is brighter than training had."""
    top = cv2.blur(signal.max(0), (5, 5))
    if top.max() <= _BRIGHTEST:
        return signal
    top = cv2.dilate(top, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (WIDTH + 1,) * 2))
    return signal * cv2.blur(_BRIGHTEST / np.maximum(top, _BRIGHTEST), (9, 9))


def _trim(labels: np.ndarray, logit: np.ndarray, signal: np.ndarray, finely: bool) -> None:
    """Take from each nucleus the planes in which it is dark, as a flat one's are just above it.

    If the network saw only means of planes, it is done `finely`: voxel by voxel.
    """
    labels *= (logit > 0) & ~np.isnan(signal)
    at = np.nonzero(labels)
    count = labels.max() + 1
    section = at[0] * count + labels[at]
    light, area = (np.bincount(section, by, len(labels) * count) for by in (signal[at], None))
    mean = (light / (area + 5)).reshape(-1, count)
    smooth, level = gaussian_blur(signal, 0.8), mean.max(0).astype(np.float32)
    dark = (smooth[at] if finely else mean.ravel()[section]) < _DARK * level[labels[at]]
    dark |= _beyond_ends(labels, smooth, level)[at]
    labels[tuple(axis[dark] for axis in at)] = 0
    logit[tuple(axis[dark] for axis in at)] = -1


def _beyond_ends(labels: np.ndarray, signal: np.ndarray, level: np.ndarray) -> np.ndarray:
    """The dim voxels above and below the stain in each column, where a lens-shaped nucleus thins.

    `level` is each nucleus's, so that a bright grain of chromatin does not raise the bar. Haze
    does: in a column that is nowhere `_CLEAR`, light spreads far beyond the ends, and a voxel needs
    up to `_LIT` of the column's light.
    """
    held = np.where(labels > 0, signal, 0)
    top = np.minimum(held.max(0), level[labels])
    haze = (np.fmin.reduce(signal) - _CLEAR * top).clip(0)
    lit = (labels > 0) & (held >= np.minimum(_END * level[labels] + _HAZE * haze, _LIT * top))
    above, below = np.logical_or.accumulate(lit), np.logical_or.accumulate(lit[::-1])[::-1]
    return ~(above & below)


def _fill_holes(labels: np.ndarray, logit: np.ndarray) -> None:
    """Give each nucleus of a plane the background that it alone surrounds, such as a nucleolus."""
    count, gaps = cv2.connectedComponents((labels == 0).view(np.uint8), connectivity=4)
    ids, cross = labels.astype(np.float32), cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
    highest, lowest = cv2.dilate(ids, cross), cv2.erode(np.where(labels > 0, ids, np.inf), cross)
    rim = (gaps > 0) & (highest > 0)
    owner, other = np.zeros(count, np.float32), np.full(count, np.inf, np.float32)
    np.maximum.at(owner, gaps[rim], highest[rim])
    np.minimum.at(other, gaps[rim], lowest[rim])
    hole = owner == other
    hole[gaps[[0, -1]]] = hole[gaps[:, [0, -1]]] = False
    filled = hole[gaps]
    labels[filled], logit[filled] = owner[gaps[filled]], 1
