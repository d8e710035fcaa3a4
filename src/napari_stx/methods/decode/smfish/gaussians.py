"""Least-squares fits of many overlapping Gaussians of one width."""

from __future__ import annotations

import numpy as np

from napari_stx.numerics.jit import kernel

Z, Y, X, HEIGHT, STRETCH, SKEW = range(6)
"""The columns of a table of spots. The last two are what a round spot leaves unexplained: the
heights of the patterns (x * x - y * y) and 2 * x * y, in sigmas, under its Gaussian."""


@kernel(fastmath=True)
def _profile(centre: float, sigma: float, size: int, out: np.ndarray) -> tuple[int, int]:
    """Put a Gaussian along one axis in (>= 7 sigma + 4,) `out`; return its start and length."""
    first = max(0, int(centre - 3.5 * sigma + 0.5))
    length = min(size, int(centre + 3.5 * sigma + 1.5)) - first
    for i in range(length):
        out[i] = np.exp(-0.5 * ((first + i - centre) / sigma) ** 2)
    return first, length


@kernel(fastmath=True)
def draw(stack: np.ndarray, spots: np.ndarray, sigma: float, sigma_z: float, scale: float) -> None:
    """Add (spots, 6) to a (z, y, x) stack, with their heights scaled: -1 takes them away."""
    g = np.empty((3, int(7 * max(sigma, sigma_z)) + 4))
    for n in range(len(spots)):
        z0, planes = _profile(spots[n, Z], sigma_z, stack.shape[0], g[0])
        y0, rows = _profile(spots[n, Y], sigma, stack.shape[1], g[1])
        x0, columns = _profile(spots[n, X], sigma, stack.shape[2], g[2])
        for k in range(planes):
            for i in range(rows):
                height = scale * spots[n, HEIGHT] * g[0, k] * g[1, i]
                for j in range(columns):
                    stack[z0 + k, y0 + i, x0 + j] += height * g[2, j]


@kernel(fastmath=True)
def refine(residual: np.ndarray, spots: np.ndarray, sigma: float, sigma_z: float) -> None:
    """Move each of (spots, 6) by one Gauss-Newton step, over a flat background of its own.

    `residual` is the (z, y, x) stack without the spots, and is kept so.
    """
    g = np.empty((3, int(7 * max(sigma, sigma_z)) + 4))
    for n in range(len(spots)):
        z, y, x, height = spots[n, Z], spots[n, Y], spots[n, X], spots[n, HEIGHT]
        z0, planes = _profile(z, sigma_z, residual.shape[0], g[0])
        y0, rows = _profile(y, sigma, residual.shape[1], g[1])
        x0, columns = _profile(x, sigma, residual.shape[2], g[2])
        background = mean = 0.0
        for k in range(planes):
            for i in range(rows):
                for j in range(columns):
                    background += residual[z0 + k, y0 + i, x0 + j]
                    mean += g[0, k] * g[1, i] * g[2, j]
        voxels = planes * rows * columns
        background /= voxels
        d_height = d_z = d_y = d_x = stretch = skew = norm = norm_z = 0.0
        for k in range(planes):
            w = (z0 + k - z) / sigma_z
            for i in range(rows):
                v = (y0 + i - y) / sigma
                for j in range(columns):
                    u = (x0 + j - x) / sigma
                    gaussian = g[0, k] * g[1, i] * g[2, j]
                    weighted = (residual[z0 + k, y0 + i, x0 + j] - background) * gaussian
                    d_height += weighted
                    d_z += weighted * w
                    d_y += weighted * v
                    d_x += weighted * u
                    stretch += weighted * (u * u - v * v)
                    skew += weighted * 2 * u * v
                    norm += gaussian * gaussian
                    norm_z += (gaussian * w) ** 2
        draw(residual, spots[n : n + 1], sigma, sigma_z, 1.0)
        height = max(height + d_height / max(norm - mean * mean / voxels, 0.2 * norm), 0.0)
        if height > 0:
            z += sigma_z * min(max(d_z / (height * max(norm_z, 0.5 * norm)), -0.5), 0.5)
            y += sigma * min(max(2 * d_y / (height * norm), -0.5), 0.5)
            x += sigma * min(max(2 * d_x / (height * norm), -0.5), 0.5)
        spots[n, Z] = min(max(z, 0.0), residual.shape[0] - 1.0)
        spots[n, Y] = min(max(y, -0.49), residual.shape[1] - 0.51)
        spots[n, X] = min(max(x, -0.49), residual.shape[2] - 0.51)
        spots[n, HEIGHT], spots[n, STRETCH], spots[n, SKEW] = height, stretch / norm, skew / norm
        draw(residual, spots[n : n + 1], sigma, sigma_z, -1.0)
