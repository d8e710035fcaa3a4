"""Random fields, lines and grains: what tissue looks like apart from its molecules and nuclei."""

from __future__ import annotations

from collections.abc import Sequence

import cv2
import numpy as np


def log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    """A number whose logarithm is uniform."""
    return float(low * (high / low) ** rng.random())


def smooth_noise(
    rng: np.random.Generator, shape: Sequence[int], sigma: float | Sequence[float]
) -> np.ndarray:
    """White noise under a Gaussian of `sigma` pixels along each axis, scaled to a variance of 1."""
    bases = []
    for side, width in zip(shape, np.broadcast_to(sigma, len(shape)), strict=True):
        width = max(width, 0.3)
        step = max(1.2 * width, 1.0)
        nodes = np.arange(-2 * step, side + 2 * step, step) if side > 1 else np.zeros(1)
        basis = np.exp(-0.5 * ((np.arange(side)[:, None] - nodes) / width) ** 2)
        basis[basis < 1e-4] = 0  # subnormal numbers are slow
        bases.append((basis / np.linalg.norm(basis, axis=1, keepdims=True)).astype(np.float32))
    field = rng.standard_normal([basis.shape[1] for basis in bases], np.float32)
    for basis in bases:
        field = np.tensordot(field, basis, (0, 1))
    return field


def fractal_noise(
    rng: np.random.Generator, shape: Sequence[int], finest: float, coarsest: float
) -> np.ndarray:
    """Smooth noise of three scales, of which the coarse are the stronger, with a variance of 1."""
    sigmas = np.geomspace(finest, coarsest, 3)
    weights = sigmas ** rng.uniform(0.2, 1.1)
    weights /= np.linalg.norm(weights)
    parts = (float(w) * smooth_noise(rng, shape, s) for w, s in zip(weights, sigmas, strict=True))
    return np.sum(list(parts), 0)


def patches(rng: np.random.Generator, shape: Sequence[int], sigma: float) -> np.ndarray:
    """Regions of one on a ground of zero, with outlines that are sharp or soft."""
    field = fractal_noise(rng, shape, sigma / 6, sigma) + float(rng.uniform(-0.7, 1))
    return np.clip(0.5 + field * log_uniform(rng, 1, 20), 0, 1)


def fibres(rng: np.random.Generator, shape: Sequence[int], count: int, sigma: float) -> np.ndarray:
    """Bent lines of a height near 1 on a flat image."""
    image = np.zeros(shape, np.float32)
    for _ in range(count):
        length = int(log_uniform(rng, 5 * sigma, 2 * max(shape)) / 2) + 2
        turns = rng.normal(0, log_uniform(rng, 0.02, 0.25), length)
        heading = rng.uniform(0, 2 * np.pi) + np.cumsum(turns)
        path = 2 * np.cumsum(np.c_[np.cos(heading), np.sin(heading)], 0)
        path += rng.random(2) * shape[::-1] - path[length // 2]
        line = np.zeros(shape, np.uint8)
        cv2.polylines(line, [np.rint(16 * path).astype(np.int32)], False, 255, 1, cv2.LINE_AA, 4)
        image += line * np.float32(rng.lognormal(0, 0.4) / 255)
    return cv2.GaussianBlur(image, (0, 0), sigma) * float(2 * sigma)


def grains(rng: np.random.Generator, shape: Sequence[int], count: int, sigma: float) -> np.ndarray:
    """Specks of a height near 1 on a flat image."""
    image = np.zeros(shape, np.float32)
    image[tuple(rng.integers(0, shape, (count, 2)).T)] = rng.lognormal(0, 0.5, count)
    return cv2.GaussianBlur(image, (0, 0), sigma) * float(2 * np.pi * sigma**2)
