"""What a microscope does to a scene: misalignment, blur and noise."""

from __future__ import annotations

from dataclasses import replace

import cv2
import numpy as np
from scipy import ndimage

from napari_stx.model.warp import Warp

CAMERA_OFFSET = 100
_READ_NOISE = 2.0


def random_warp(
    rng: np.random.Generator, size: int, shift: float, degrees: float, bend: float, focus: float
) -> Warp:
    """A round's misalignment, each part at most as large as given."""
    angle = np.radians(rng.uniform(-degrees, degrees))
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    middle = np.full(2, (size - 1) / 2)
    matrix = np.c_[rotation, middle - rotation @ middle + rng.uniform(-shift, shift, 2)]
    coarse = rng.uniform(-1, 1, (2, 4, 4))
    field = np.array([cv2.resize(one, (33, 33), interpolation=cv2.INTER_CUBIC) for one in coarse])
    nodes = field * bend / np.abs(field).max() if bend else None
    return Warp(matrix, rng.uniform(-focus, focus), nodes, (size - 1) / 32)


def colour_matrix(rng: np.random.Generator, size: int, shift: float) -> np.ndarray:
    """A channel's offset and magnification, which each move the field's edge by up to `shift`."""
    middle = (size - 1) / 2
    scale = 1 + rng.uniform(-shift, shift) / middle
    return np.c_[np.eye(2) * scale, middle * (1 - scale) + rng.uniform(-shift, shift, 2)]


def compose(warp: Warp, colour: np.ndarray) -> Warp:
    """A round's warp as one channel sees it."""
    return replace(warp, matrix=colour @ np.vstack([warp.matrix, (0, 0, 1)]))


def draw_spots(
    shape: tuple[int, ...], places: np.ndarray, heights: np.ndarray, widths: tuple[float, float]
) -> np.ndarray:
    """A (z, y, x) stack of Gaussians at rows of (z, y, x), with sigmas along z and across."""
    reach = int(np.ceil(4 * widths[1]))
    near = (places[:, 1:] > -reach) & (places[:, 1:] < np.add(shape[1:], reach))
    seen = near.all(1) & (heights > 0)
    places, heights = places[seen], heights[seen]
    pixels, profiles = [], []
    for axis in (1, 2):
        at = np.round(places[:, axis, None]).astype(int) + np.arange(-reach, reach + 1)
        profile = np.exp(-0.5 * ((at - places[:, axis, None]) / widths[1]) ** 2)
        profiles.append(profile * (at >= 0) * (at < shape[axis]))
        pixels.append(np.clip(at, 0, shape[axis] - 1))
    index = (pixels[0][:, :, None] * shape[2] + pixels[1][:, None, :]).ravel()
    patches = profiles[0][:, :, None] * profiles[1][:, None, :]
    stack = np.empty(shape, np.float32)
    for z, plane in enumerate(stack):
        focused = heights * np.exp(-0.5 * ((z - places[:, 0]) / widths[0]) ** 2)
        weights = (patches * focused[:, None, None]).ravel()
        plane[:] = np.bincount(index, weights, plane.size).reshape(plane.shape)
    return stack


def resample(scene: np.ndarray, origin: tuple[int, int], size: int, warp: Warp) -> np.ndarray:
    """The raw (z, y, x) field that shows a smooth scene from `origin` through `warp`."""
    raw = np.indices((size, size), np.float32)
    inverse = np.linalg.inv(warp.matrix[:, :2]).astype(np.float32)
    at = np.tensordot(inverse, raw - warp.matrix[:, 2, None, None].astype(np.float32), 1)
    for _ in range(0 if warp.bend is None else 2):
        at += np.tensordot(inverse, raw - np.array(warp.to_raw(*at), np.float32), 1)
    y, x = at[0] + origin[0], at[1] + origin[1]
    planes = np.array(
        [cv2.remap(p, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_CONSTANT) for p in scene]
    )
    if not warp.dz:
        return planes
    return ndimage.shift(planes, (warp.dz, 0, 0), order=1, mode="nearest")


def blur(stack: np.ndarray, sigma: float) -> np.ndarray:
    """Each plane of a stack, smoothed."""
    return np.array([cv2.GaussianBlur(plane.astype(np.float32), (0, 0), sigma) for plane in stack])


def add_noise(rng: np.random.Generator, photons: np.ndarray, noise: float) -> np.ndarray:
    """Camera counts, with shot and read noise scaled by `noise`."""
    spread = noise * np.sqrt(np.maximum(photons, 0) + _READ_NOISE**2)
    counts = photons + spread * rng.standard_normal(photons.shape, np.float32) + CAMERA_OFFSET
    return np.clip(np.rint(counts), 0, 2**16 - 1).astype(np.uint16)
