"""Filters for flat or deep patches in which NaN marks pixels that were not imaged."""

from __future__ import annotations

import cv2
import numpy as np

from napari_stx.numerics.blur import filter_known


def planes(image: np.ndarray) -> np.ndarray:
    """A flat or deep image as (z, y, x)."""
    return image.reshape(-1, *image.shape[-2:])


def clean(patch: np.ndarray) -> np.ndarray:
    """Floats in which no pixel is brighter than all its neighbours, so none is a hot pixel."""
    image = np.asarray(patch, np.float32)
    known = np.isfinite(image)
    ring = np.array([[1, 1, 1], [1, 0, 1], [1, 1, 1]], np.uint8)
    whole = known.all() and min(image.shape[-2:]) > 1
    shown = image if whole else np.where(known, image, -np.inf)
    around = np.stack([cv2.dilate(plane, ring) for plane in planes(shown)]).reshape(image.shape)
    image = np.minimum(image, around, out=around)
    return image if whole else np.where(known & np.isfinite(image), image, np.nan)


def shrink(image: np.ndarray, factor: int) -> np.ndarray:
    """The mean of the known pixels in each square of `factor` pixels."""

    def filtered(values: np.ndarray) -> np.ndarray:
        margin = [(0, 0), *((0, -n % factor) for n in values.shape[-2:])]
        padded = np.pad(planes(values), margin, mode="edge")
        size = padded.shape[2] // factor, padded.shape[1] // factor
        small = np.stack([cv2.resize(p, size, interpolation=cv2.INTER_AREA) for p in padded])
        return small.reshape(*values.shape[:-2], *size[::-1])

    return image if factor == 1 else filter_known(filtered, image)


def enlarge(labels: np.ndarray, factor: int, shape: tuple[int, ...]) -> np.ndarray:
    """Labels of a shrunk image on the full grid, with smooth outer edges."""
    if factor == 1:
        return labels
    out = np.empty(planes(labels).shape[:1] + shape[-2:], labels.dtype)
    crop = np.s_[: shape[-2], : shape[-1]]
    for small, plane in zip(planes(labels), out, strict=True):
        around = cv2.dilate(small.astype(np.float64), np.ones((3, 3), np.uint8))
        grown = np.where(small > 0, small, around.astype(labels.dtype))
        inside = cv2.resize((small > 0).astype(np.float32), None, fx=factor, fy=factor)
        plane[:] = grown.repeat(factor, 0).repeat(factor, 1)[crop] * (inside[crop] > 0.499)
    return out.reshape(shape)


def background(image: np.ndarray, width: float) -> np.ndarray:
    """The grey opening of each plane, which removes bright things narrower than `width`."""
    margin = int(width / 3)
    box, reach = (np.ones((side, side), np.uint8) for side in (int(width) | 1, 2 * margin + 1))
    out = []
    for plane in planes(image):
        # The box may hang far over an edge, or a slope up to that edge would be left standing.
        padded = np.pad(plane, margin, constant_values=np.nan)
        known = ~np.isnan(padded)
        low = cv2.erode(np.where(known, padded, np.inf), box)
        low[cv2.dilate(known.view(np.uint8), reach) == 0] = -np.inf
        out.append(cv2.dilate(low, box)[margin:, margin:][: plane.shape[0], : plane.shape[1]])
    return np.where(np.isnan(image), np.nan, np.reshape(out, image.shape))


def fill_holes(mask: np.ndarray, largest: float) -> np.ndarray:
    """A mask without the holes of fewer than `largest` pixels in each plane."""
    out = []
    for plane in planes(mask):
        gaps = cv2.connectedComponents((~plane).view(np.uint8), connectivity=4)[1]
        small = np.bincount(gaps.ravel()) < largest
        for margin in (gaps[[0, -1]], gaps[:, [0, -1]]):
            small[margin] = False
        out.append(plane | small[gaps])
    return np.reshape(out, mask.shape)


def link_planes(labelled: list[np.ndarray]) -> np.ndarray:
    """A volume from the labels of each plane: an object goes on in the one it overlaps most.

    Half of the smaller must overlap. An IoU would cut the small caps off a ball.
    """
    out, count = np.zeros((len(labelled), *labelled[0].shape), np.int32), 0
    for z, plane in enumerate(labelled):
        above, plane = out[z - 1], plane.astype(np.int32)
        sizes, sizes_above = np.bincount(plane.ravel()), np.bincount(above.ravel())
        ids = np.r_[0, count + np.arange(1, len(sizes))]
        both = (plane > 0) & (above > 0)
        pairs, shared = np.unique(np.c_[plane[both], above[both]], axis=0, return_counts=True)
        for index in np.argsort(-shared, kind="stable"):
            new, old = pairs[index]
            free = ids[new] > count and old not in ids
            if free and 2 * shared[index] > min(sizes[new], sizes_above[old]):
                ids[new] = old
        out[z], count = ids[plane], count + len(sizes) - 1
    return out
