"""SSAM's tissue domains: clusters of the cell types in a sliding window."""

from __future__ import annotations

import cv2
import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial import KDTree
from scipy.spatial.distance import pdist

from napari_stx.model.raster import Raster
from napari_stx.model.work import progress

_STEPS = 10  # of the window, per radius
_SAMPLE = 3000
_FIRST_CLUSTERS = 20
_MERGE_ABOVE = 0.6  # correlation


def domain_map(types: Raster, radius: float, wanted: int | None, seed: int) -> Raster:
    """Domains seen from above, from 1 by size; 0 where a window holds hardly any typed pixel."""
    progress("Finding domains")
    step = max(1, round(radius / _STEPS / types.pixel_um))
    data = types.data.reshape(-1, *types.data.shape[-2:])
    columns = np.arange(data.shape[2]) // step
    counts = np.zeros((-(-data.shape[1] // step), columns[-1] + 1, data.max() + 1), np.float32)
    for row, histogram in enumerate(counts):
        keys = columns * histogram.shape[1] + data[:, row * step : (row + 1) * step]
        histogram[:] = np.bincount(keys.ravel(), minlength=histogram.size).reshape(histogram.shape)
    shift = (step - 1) / 2 * types.pixel_um
    origin = (types.origin_um[0] + shift, types.origin_um[1] + shift)
    out = Raster(np.zeros(counts.shape[:2], np.uint8), step * types.pixel_um, origin_um=origin)
    typed = counts[..., 1:].sum(-1) > 0
    if not typed.any():
        return out
    half = max(1, round(radius / out.pixel_um))
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * half + 1,) * 2).astype(np.float32)
    planes = np.moveaxis(counts[..., 1:], -1, 0).copy()
    sums = [cv2.filter2D(plane, -1, disc, borderType=cv2.BORDER_CONSTANT) for plane in planes]
    windows = np.dstack(sums).clip(0)
    held = windows.sum(-1)
    inside = typed | (held > 0.4 * np.median(held[typed]))
    shares = windows[inside] / held[inside, None]
    sample = shares[np.random.default_rng(seed).permutation(len(shares))[:_SAMPLE]]
    labels = KDTree(_centroids(sample, wanted)).query(shares)[1]
    out.data[inside] = np.argsort(np.argsort(-np.bincount(labels), kind="stable"))[labels] + 1
    return out


def _centroids(shares: np.ndarray, wanted: int | None) -> np.ndarray:
    """Ward's clusters; unless their number is given, those that correlate are then merged."""

    def means(labels: np.ndarray) -> np.ndarray:
        return np.array([shares[labels == label].mean(0) for label in np.unique(labels)])

    if len(shares) < 2:
        return shares
    labels = fcluster(linkage(shares, "ward"), wanted or _FIRST_CLUSTERS, "maxclust")
    if wanted or labels.max() == 1:
        return means(labels)
    distances = np.nan_to_num(pdist(means(labels), "correlation")).clip(0)
    return means(fcluster(linkage(distances, "average"), 1 - _MERGE_ABOVE, "distance")[labels - 1])
