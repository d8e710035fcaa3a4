"""Crops of labelled stains, changed as another tissue or microscope would change them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from napari_stx.methods.segment.learned.flows import flows_of
from napari_stx.methods.segment.learned.inputs import (
    WIDTH,
    above_floor,
    around,
    compress,
    usual_level,
    zoomed,
)
from napari_stx.simulate.textures import (
    fibres,
    fractal_noise,
    grains,
    log_uniform,
    patches,
    smooth_noise,
)

SIDE = 96
_SHAPE = SIDE, SIDE


@dataclass(frozen=True)
class Scene:
    """A (z, y, x) stain in units of its usual level, with labels; -1 where nobody has looked."""

    pixels: np.ndarray
    labels: np.ndarray
    width: float
    depth: float
    heights: np.ndarray
    """The plane of each label's centre."""
    places: np.ndarray
    """Some (z, y, x) within nuclei, about as many for each."""


def as_scene(pixels: np.ndarray, labels: np.ndarray, width: float, depth: float = 1.0) -> Scene:
    """A scene from (z, y, x) arrays whose nuclei are `width` pixels wide."""
    zoom = min(WIDTH / width, 1)
    small = [cv2.resize(p, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_AREA) for p in pixels]
    level = usual_level([above_floor(np.array(small))])
    at = np.nonzero(labels > 0)
    ids = labels[at]
    count = np.maximum(np.bincount(ids, minlength=1), 1)
    heights = np.bincount(ids, at[0], 1) / count
    places = np.array([np.array(labels.shape) // 2])
    if len(ids):
        turns = np.cumsum(1 / count[ids])
        places = np.transpose(at)[np.searchsorted(turns, np.linspace(0, turns[-1], 999, False))]
    pixels = np.nan_to_num((pixels - np.nanquantile(pixels[:, ::3, ::3], 0.01)) / level)
    return Scene(pixels.astype(np.float32), labels, width, depth, heights, places)


def usual_width(labels: np.ndarray) -> float:
    """The width of the median nucleus of (z, y, x) labels, by area and at its widest plane."""
    size = labels.max() + 1
    areas = np.max([np.bincount(plane[plane > 0], minlength=size) for plane in labels], 0)
    usual = np.quantile(areas, 0.35, weights=areas, method="inverted_cdf")
    return float(2 * np.sqrt(usual / np.pi))


class Crop(NamedTuple):
    """A plane's labels, and the pixels of the planes around it."""

    pixels: np.ndarray
    order: np.ndarray
    """Which of the planes the network is given at each of its offsets."""
    labels: np.ndarray
    rise: np.ndarray
    """The flow in z."""
    width: float


def crop(
    rng: np.random.Generator, scene: Scene, width: float, *, turn: bool, flat: bool = False
) -> Crop:
    """A random part of a scene, scaled to nuclei that are `width` wide. `flat` takes one plane."""
    zoom, shape = width / scene.width, np.array(scene.labels.shape)
    place = scene.places[rng.integers(len(scene.places))] + rng.uniform(
        -0.4, 0.4, 3
    ) * SIDE / zoom * (0, 1, 1)
    if rng.random() < (0.15 if shape[0] == 1 else 0.6):
        place = rng.random(3) * shape
    reach = np.minimum(SIDE / 2 / zoom, shape[1:] / 2)
    centre = np.clip(place[1:], reach - 0.5, shape[1:] - reach - 0.5)[::-1]
    angle = (
        rng.uniform(0, 2 * np.pi) if turn and rng.random() < 0.6 else rng.integers(4) * np.pi / 2
    )
    stretch = np.exp(rng.normal(0, 0.1)) if turn else 1
    cos, sin = np.cos(angle), np.sin(angle)
    linear = np.array([[cos, -sin], [sin, cos]]) * (stretch, rng.choice([-1, 1]) / stretch) / zoom
    matrix = np.c_[linear, centre - linear @ np.full(2, (SIDE - 1) / 2)]
    plane, depth = int(place[0]), scene.depth * zoom * rng.choice([-1, 1])
    planes, order = np.unique(
        around(plane, shape[0], np.inf if flat else depth), return_inverse=True
    )
    # Finer sampling and a mean, as prediction shrinks an image.
    fine = max(1, round(1 / zoom))
    finer = np.c_[linear / fine, centre - linear / fine @ np.full(2, (fine * SIDE - 1) / 2)]
    flags = cv2.WARP_INVERSE_MAP | cv2.INTER_LINEAR
    warped = (
        cv2.warpAffine(scene.pixels[z], finer, (fine * SIDE,) * 2, flags=flags) for z in planes
    )
    pixels = np.array([cv2.resize(one, _SHAPE, interpolation=cv2.INTER_AREA) for one in warped])
    x, y = np.rint(np.tensordot(matrix, _GRID, 1)).astype(int)
    within = (y >= 0) & (y < shape[1]) & (x >= 0) & (x < shape[2])
    labels = scene.labels[plane, y * within, x * within] * within
    rise = (scene.heights[labels.clip(0)] - plane) * depth / (WIDTH / 2) * (labels > 0) * (not flat)
    return Crop(pixels, order, labels, rise, width)


_GRID = np.array([*np.indices(_SHAPE)[::-1], np.ones(_SHAPE)])


def crowd(rng: np.random.Generator, own: Crop, other: Crop) -> Crop:
    """A flat crop, with those nuclei of another that fit among its own."""
    pixels, labels, extra, new = own.pixels, own.labels, other.pixels, other.labels
    count, taken = new.max() + 1, labels > 0
    area, hidden = (np.bincount(new.ravel(), by, count) for by in (None, taken.ravel()))
    sizes = np.bincount(labels.ravel())
    covering = np.bincount(new[taken], 1 / sizes[labels[taken]], count)
    fits = (hidden < 0.2 * area) & (covering < 0.25)
    fits[0] = False
    added = fits[new]
    near = cv2.dilate(added.view(np.uint8), np.ones((3, 3), np.uint8)) * (added | (new == 0))
    ground = np.median(extra[0][new == 0]) if (new == 0).any() else 0
    light = (extra - ground).clip(0) * cv2.GaussianBlur(near.astype(np.float32), (0, 0), 0.7)
    pixels = pixels + light - float(rng.random()) * np.minimum(pixels.clip(0), light)
    return own._replace(pixels=pixels, labels=np.where(added & ~taken, new + labels.max(), labels))


def restain(rng: np.random.Generator, part: Crop, noisy: float) -> Crop:
    """The same nuclei with other contrast, haze, debris, blur and noise.

    `noisy` is the chance that noise is added.
    """
    pixels, width = part.pixels, min(part.width, SIDE)
    if rng.random() < 0.5:
        pixels = pixels.clip(1e-6) ** log_uniform(rng, 0.65, 1.5)
    if rng.random() < 0.5:
        pixels = pixels * np.exp(
            float(rng.uniform(0, 0.55)) * smooth_noise(rng, _SHAPE, 1.5 * width)
        )
    if rng.random() < 0.25:
        glow = cv2.GaussianBlur(pixels.mean(0), (0, 0), min(width * rng.uniform(0.15, 0.6), 12))
        pixels = pixels + float(rng.uniform(0.1, 1)) * glow
    pixels = pixels + _clutter(rng, width)
    if rng.random() < 0.15:
        sigma = width * rng.uniform(0.03, 0.08)
        pixels = np.array([cv2.GaussianBlur(plane, (0, 0), sigma) for plane in pixels])
    if rng.random() < noisy:
        noise = rng.standard_normal(pixels.shape, np.float32)
        if rng.random() < 0.3:
            sigma = rng.uniform(0.5, 1.2)
            noise = np.array([cv2.GaussianBlur(plane, (0, 0), sigma) * 2 for plane in noise])
        variance = pixels.clip(0) + log_uniform(rng, 0.02, 2)
        pixels = (
            pixels
            + log_uniform(rng, *((0.008, 0.25) if len(pixels) == 1 else (0.012, 0.45)))
            * np.sqrt(variance)
            * noise
        )
    if rng.random() < 0.12 and 12 < width < 30:  # small nuclei, enlarged
        pixels = zoomed(pixels, int(SIDE * rng.uniform(0.4, 0.75)) / SIDE)
        pixels = zoomed(pixels, SIDE / pixels.shape[1])
    if rng.random() < 0.12:
        pixels = np.minimum(pixels, log_uniform(rng, 0.9, 2.5))
    if rng.random() < 0.12:
        pixels = np.maximum(pixels, float(rng.uniform(0, 0.2)))
    return part._replace(pixels=pixels * float(rng.lognormal(0, 0.45)))


def _clutter(rng: np.random.Generator, width: float) -> np.ndarray:
    clutter = np.zeros(_SHAPE, np.float32)
    if rng.random() < 0.45:
        haze = np.exp(
            float(rng.uniform(0.1, 0.45)) * fractal_noise(rng, _SHAPE, width / 15, 1.5 * width)
        )
        if rng.random() < 0.4:
            haze *= patches(rng, _SHAPE, 3 * width)
        clutter += log_uniform(rng, 0.03, 0.7) * haze
    if rng.random() < 0.12:  # uneven light, or the glow of dirt
        dome = smooth_noise(rng, _SHAPE, min(width * log_uniform(rng, 2.5, 12), 60))
        clutter += log_uniform(rng, 0.2, 1.5) * np.exp(0.5 * dome)
    if rng.random() < 0.2:
        sigma = max(0.5, width * rng.uniform(0.025, 0.06))
        clutter += log_uniform(rng, 0.1, 2) * grains(
            rng, _SHAPE, int(log_uniform(rng, 1, 60)), sigma
        )
    if rng.random() < 0.1:
        sigma = max(0.5, width * rng.uniform(0.03, 0.08))
        clutter += log_uniform(rng, 0.08, 0.8) * fibres(rng, _SHAPE, int(rng.integers(1, 5)), sigma)
    return clutter


def example(part: Crop) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The network's input, its right outputs, and how much each of those counts."""
    pixels, order, labels, rise, width = part
    given = compress(above_floor(pixels))[order]
    inside, known = labels > 0, labels >= 0
    wanted = np.array([inside, rise, *flows_of(labels * inside)], np.float32)
    # A small nucleus counts nearly as much as a large one.
    area = np.bincount(labels.clip(0).ravel())[labels.clip(0)]
    weight = np.clip(width / np.sqrt(area), 0.6, 2.5) * inside
    return given, wanted, np.array([np.maximum(weight, known), weight], np.float32)
