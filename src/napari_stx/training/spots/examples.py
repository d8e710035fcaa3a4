"""Crops of spots over backgrounds, as cameras record them and as users have processed them."""

from __future__ import annotations

import cv2
import numpy as np

from napari_stx.methods.decode.smfish.learned.inputs import REACH, around, prepare
from napari_stx.simulate.textures import log_uniform, patches, smooth_noise

SIDE = 64
_SHAPE = SIDE, SIDE


def cut(
    rng: np.random.Generator,
    stack: np.ndarray,
    places: np.ndarray,
    corner: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """A square of a (..., y, x) array in one of its eight orientations, and (z, y, x) in it."""
    y, x = rng.integers(0, np.subtract(stack.shape[-2:], SIDE - 1)) if corner is None else corner
    stack, places = stack[..., y : y + SIDE, x : x + SIDE], places - (0, y, x, 0)
    if rng.random() < 0.5:
        stack, places = stack.swapaxes(-1, -2), places[:, [0, 2, 1, 3]]
    for axis in (1, 2):
        if rng.random() < 0.5:
            stack, places[:, axis] = np.flip(stack, axis - 3), SIDE - 1 - places[:, axis]
    return np.ascontiguousarray(stack), places


def in_depth(rng: np.random.Generator, picture: np.ndarray, planes: int) -> np.ndarray:
    """A flat picture as the planes of a stack that is focused on it somewhere."""
    if planes == 1:
        return picture[None]
    defocus = np.abs(np.arange(planes) - rng.uniform(-1, planes)) * log_uniform(rng, 0.15, 2)
    return np.array([cv2.GaussianBlur(picture, (0, 0), min(by, 5) + 0.1) for by in defocus])


def photograph(
    rng: np.random.Generator,
    light: np.ndarray,
    ground: np.ndarray,
    places: np.ndarray,
    sigma: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Noisy pixels, perhaps clipped, masked or filtered, and the molecules that are left."""
    noise = rng.standard_normal(light.shape, np.float32)
    if rng.random() < 0.35:  # resampled, denoised or compressed
        width = min(rng.uniform(0.4, 0.9), 0.6 * sigma)
        noise = np.array([cv2.GaussianBlur(plane, (0, 0), width) for plane in noise])
        noise /= max(float(noise.std()), 1e-6) * (1 + width)
    if rng.random() < 0.15:
        noise += log_uniform(rng, 0.1, 0.7) * rng.standard_normal(SIDE, np.float32)
    dark = log_uniform(rng, 0.05, 10)
    level = log_uniform(rng, 0.012, 0.21 * min(sigma, 1.6)) / (dark + 0.3) ** 0.5
    spread = level * np.sqrt((light + ground).clip(0) + dark)
    pixels = light + ground + spread * noise
    if rng.random() < 0.1:
        pixels[tuple(rng.integers(0, pixels.shape, (3, 3)).T)] += rng.uniform(0.3, 3, 3)
    if rng.random() < 0.25:  # the background was subtracted, and what fell below zero was lost
        smooth = np.array(
            [cv2.blur(plane, (int(rng.integers(9, 40)),) * 2) for plane in ground[:1]]
        )
        cutoff = min(float(rng.uniform(-0.5, 2.5)) * float(np.median(spread)), 0.45)
        pixels = (pixels - float(rng.uniform(0.8, 1.1)) * smooth - cutoff).clip(0)
        at = np.rint(places[:, :3]).astype(int).clip(0, np.subtract(pixels.shape, 1))
        places = places[pixels[tuple(at.T)] > 0.08]
    if rng.random() < 0.08:  # cut out along an outline
        kept = patches(rng, _SHAPE, log_uniform(rng, 15, 50)) > 0.5
        pixels = (pixels + log_uniform(rng, 0.1, 8)) * kept
        places = places[kept[tuple(np.rint(places[:, 1:3]).astype(int).clip(0, SIDE - 1).T)]]
    elif rng.random() < 0.12:
        pixels = np.minimum(pixels, np.quantile(ground, 0.9) + log_uniform(rng, 1.1, 4))
    if rng.random() < 0.08:
        step = log_uniform(rng, 0.02, 0.15)
        pixels = np.rint(pixels / step) * step
    return pixels.astype(np.float32), places


def uneven(rng: np.random.Generator) -> np.ndarray:
    """How the brightness of molecules varies over a crop, and differs from that of the slide."""
    return np.exp(0.15 * float(rng.random()) * smooth_noise(rng, _SHAPE, 30))


def example(
    pixels: np.ndarray,
    height: float,
    plane: int,
    places: np.ndarray,
    known: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The network's input for one plane, its right outputs, and where those count."""
    given = prepare(pixels, height)[around(plane, len(pixels))]
    within = (np.abs(places[:, :3] - (plane, 31.5, 31.5)) < (1, 32, 32)).all(1)
    z, y, x, molecule = places[within].T
    rows, columns = (np.rint(at).astype(int)[:, None] + np.arange(-2, 3) for at in (y, x))
    distance = (rows - y[:, None])[:, :, None] ** 2 + (columns - x[:, None])[:, None] ** 2
    index = ((rows[:, :, None] + 2) * (SIDE + 4) + columns[:, None] + 2).ravel()
    mass = np.exp(-distance / (2 * 0.55**2))
    mass *= (molecule * (1 - np.abs(z - plane)) / mass.sum((1, 2)))[:, None, None]
    near = distance < REACH**2
    parts = near * molecule[:, None, None], mass, near
    maps = [np.bincount(index, part.ravel(), (SIDE + 4) ** 2) for part in parts]
    wanted = np.reshape(maps, (-1, SIDE + 4, SIDE + 4))[:, 2:-2, 2:-2].clip(0, 1).astype(np.float32)
    return given, wanted, np.ones((1, *_SHAPE), np.float32) * (True if known is None else known)
