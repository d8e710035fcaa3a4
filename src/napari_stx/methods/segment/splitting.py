"""Splitting clumps of nuclei: watershed over-segmentation, then merging by ellipse fit."""

from __future__ import annotations

import heapq
import itertools

import numpy as np

from napari_stx.numerics.blur import gaussian_blur

# Evidence that two pieces are one nucleus is counted in misfit to an ellipse, which is about 0.05
# for half an ellipse, and for two discs that overlap by a quarter of their width.
_VALLEY_WEIGHT = 0.1
_SIZE_WEIGHT = 0.02
_CLEAR_ELLIPSE = 0.015

WIDEST = 3
"""No nucleus is more than this many usual widths wide."""


def basins(height: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """A label for the slopes of each peak within the mask."""
    from scipy import ndimage
    from skimage.segmentation import watershed

    height = np.where(mask, height, -np.inf)
    peaks = mask & (height == ndimage.maximum_filter(height, 3))
    seeds = ndimage.label(peaks, np.ones((3,) * mask.ndim))[0]
    return watershed(-height, seeds, mask=mask)


def split_clumps(
    mask: np.ndarray, brightness: np.ndarray, width: float, depth: float
) -> np.ndarray:
    """One label for each nucleus in a mask, given the usual `width` and plane spacing in pixels."""
    from scipy import ndimage

    if mask.all() or not mask.any():
        return np.zeros(mask.shape, np.int32)
    inside = ndimage.distance_transform_edt(mask, (depth, 1, 1)[-mask.ndim :]).astype(np.float32)
    # Nuclei meet where the mask narrows or the stain dims; deep in a clump only the stain tells.
    height = np.minimum(inside, width / 2) * np.sqrt(brightness)
    pieces = basins(gaussian_blur(height, max(0.7, width / 20), depth), mask)
    return _merge(pieces, brightness, np.pi * width**2 / 4)[pieces]


def _merge(pieces: np.ndarray, brightness: np.ndarray, usual_area: float) -> np.ndarray:
    """The label that each piece ends with.

    Neighbours are grouped, the likeliest pairs first. A group becomes one nucleus if its two
    halves are likelier as one, or if it is a clear ellipse whose parts were not.
    """
    sums, borders = _moments(pieces, brightness), _borders(pieces, brightness)
    label = np.arange(len(sums), dtype=np.int32)
    members = [[piece] for piece in range(len(sums))]
    whole = [True] * len(sums)
    # For each group, the misfit of the nuclei that it holds so far, times their pixels.
    misfits = np.r_[0, _ellipse_fit(sums[1:], pieces.ndim)[0]] * sums[:, 0]
    queue: list[tuple[float, float, int, int, int, int]] = []

    def offer(pairs: list[tuple[int, int]]) -> None:
        if not pairs:
            return
        first, second = sums[np.array(pairs).T]
        shared = np.array([borders[a][b] for a, b in pairs])
        scores = _compare(first, second, shared[:, 1] / shared[:, 0], pieces.ndim, usual_area)
        for (gain, misfit, size), (a, b) in zip(scores.tolist(), pairs, strict=True):
            if size < WIDEST**2:
                heapq.heappush(queue, (-gain, misfit, a, b, len(members[a]), len(members[b])))

    offer([(a, b) for a in borders for b in borders[a] if a < b])
    while queue:
        loss, misfit, a, b, *seen = heapq.heappop(queue)
        if seen != [len(members[a]), len(members[b])]:
            continue
        sums[a] += sums[b]
        misfits[a] += misfits[b]
        members[a], members[b] = members[a] + members[b], []
        clear = misfit < min(_CLEAR_ELLIPSE, misfits[a] / sums[a, 0] / 2)
        whole[a] = clear or (loss < 0 and whole[a] and whole[b])
        if whole[a]:
            label[members[a]], misfits[a] = a, misfit * sums[a, 0]
        for other, shared in borders.pop(b).items():
            del borders[other][b]
            if other != a:
                borders[a][other] = borders[other][a] = borders[a].get(other, 0) + shared
        offer([(a, other) for other in borders[a]])
    return label


def _ellipse_fit(sums: np.ndarray, ndim: int) -> tuple[np.ndarray, np.ndarray]:
    """How badly each piece fits an ellipse or ellipsoid, and that shape's area from above."""
    count = sums[..., :1]
    mean = sums[..., 2 : 2 + ndim] / count
    products = (sums[..., 2 + ndim :] / count).reshape(*mean.shape, ndim)
    covariance = products - mean[..., None] * mean[..., None, :] + np.eye(ndim) / 12
    # Of all shapes with the same covariance, the ellipse or ellipsoid has the most pixels.
    most = {2: 4 * np.pi, 3: 4 / 3 * np.pi * 5**1.5}[ndim] * np.sqrt(np.linalg.det(covariance))
    area = (ndim + 2) * np.pi * np.sqrt(np.linalg.det(covariance[..., -2:, -2:]))
    return 1 - count[..., 0] / most, area


def _compare(
    first: np.ndarray, second: np.ndarray, border: np.ndarray, ndim: int, usual_area: float
) -> np.ndarray:
    """For pairs of pieces, the evidence that they are one, and the misfit and size of that."""
    sums = np.stack([first, second, first + second])
    count, (misfit, area) = sums[..., 0], _ellipse_fit(sums, ndim)
    shape = (count[:2] * misfit[:2]).sum(0) / count[2] - misfit[2]
    valley = 1 - border / (sums[:2, :, 1] / count[:2]).min(0)
    size_cost = np.log(area / usual_area).clip(-2.5, 2.5) ** 2
    gain = shape - _VALLEY_WEIGHT * valley + _SIZE_WEIGHT * (size_cost[:2].max(0) - size_cost[2])
    return np.column_stack([gain, misfit[2], area[2] / usual_area])


def _moments(pieces: np.ndarray, brightness: np.ndarray) -> np.ndarray:
    """(pieces, 2 + ndim + ndim²): the sums of 1, brightness, positions and their products."""
    at = np.nonzero(pieces)
    ids = pieces[at]
    products = (a * b for a, b in itertools.product(at, at))
    terms = itertools.chain([None, brightness[at]], at, products)
    return np.column_stack([np.bincount(ids, term) for term in terms]).astype(float)


def _borders(pieces: np.ndarray, brightness: np.ndarray) -> dict[int, dict[int, np.ndarray]]:
    """For pieces that touch, the length of their border and the brightness summed along it."""
    pairs, values = [], []
    for axis in range(pieces.ndim):
        ids, light = np.moveaxis(pieces, axis, 0), np.moveaxis(brightness, axis, 0)
        meet = (ids[1:] != ids[:-1]) & (ids[1:] > 0) & (ids[:-1] > 0)
        pairs.append(np.sort([ids[1:][meet], ids[:-1][meet]], axis=0))
        values.append((light[1:][meet] + light[:-1][meet]) / 2)
    touching, which = np.unique(np.hstack(pairs).T, axis=0, return_inverse=True)
    totals = np.c_[np.bincount(which.ravel()), np.bincount(which.ravel(), np.hstack(values))]
    borders: dict[int, dict[int, np.ndarray]] = {}
    for (a, b), total in zip(touching.tolist(), totals, strict=True):
        borders.setdefault(a, {})[b] = borders.setdefault(b, {})[a] = total
    return borders
