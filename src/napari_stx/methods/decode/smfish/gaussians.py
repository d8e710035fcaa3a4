"""Least-squares fits of many overlapping Gaussians of one width."""

from __future__ import annotations

import numpy as np

from napari_stx.model.jit import kernel

Z, Y, X, HEIGHT, STRETCH, SKEW = range(6)
"""The columns of a table of spots. The last two are what a round spot leaves unexplained: the
heights of the patterns (x * x - y * y) and 2 * x * y, in sigmas, under its Gaussian."""

_Box = tuple[int, int, int, int, int, int]  # the first voxel along z, y and x, and the lengths


@kernel(fastmath=True)
def _profile(centre: float, sigma: float, size: int, out: np.ndarray) -> tuple[int, int]:
    """Put a Gaussian along one axis in (>= 7 sigma + 4,) `out`; return its start and length."""
    first = max(0, int(centre - 3.5 * sigma + 0.5))
    length = min(size, int(centre + 3.5 * sigma + 1.5)) - first
    # From one pixel to the next, a Gaussian changes by a ratio that shrinks by a constant factor.
    offset, curve = first - centre, 1 / (sigma * sigma)
    value, ratio = np.exp(-0.5 * offset * offset * curve), np.exp(-(offset + 0.5) * curve)
    factor = np.exp(-curve)
    for i in range(length):
        out[i], value, ratio = value, value * ratio, ratio * factor
    return first, length


@kernel(fastmath=True)
def _profiles(
    stack: np.ndarray, z: float, y: float, x: float, sigma: float, sigma_z: float, g: np.ndarray
) -> _Box:
    """Put a spot's Gaussians along z, y and x in the rows of `g`, and return the box they span."""
    z0, planes = _profile(z, sigma_z, stack.shape[0], g[0])
    y0, rows = _profile(y, sigma, stack.shape[1], g[1])
    x0, columns = _profile(x, sigma, stack.shape[2], g[2])
    return z0, y0, x0, planes, rows, columns


@kernel(fastmath=True)
def _add(stack: np.ndarray, box: _Box, g: np.ndarray, height: float) -> None:
    z0, y0, x0, planes, rows, columns = box
    for k in range(planes):
        for i in range(rows):
            share = height * g[0, k] * g[1, i]
            for j in range(columns):
                stack[z0 + k, y0 + i, np.uintp(x0 + j)] += share * g[2, j]


@kernel(fastmath=True)
def draw(stack: np.ndarray, spots: np.ndarray, sigma: float, sigma_z: float, scale: float) -> None:
    """Add (spots, 6) to a (z, y, x) stack, with their heights scaled: -1 takes them away."""
    g = np.empty((3, int(7 * max(sigma, sigma_z)) + 4))
    for n in range(len(spots)):
        box = _profiles(stack, spots[n, Z], spots[n, Y], spots[n, X], sigma, sigma_z, g)
        _add(stack, box, g, scale * spots[n, HEIGHT])


@kernel(fastmath=True)
def refine(residual: np.ndarray, spots: np.ndarray, sigma: float, sigma_z: float) -> None:
    """Move each of (spots, 6) by one Gauss-Newton step, over a flat background of its own.

    `residual` is the (z, y, x) stack without the spots, and is kept so.
    """
    g, per_pixel = np.empty((3, int(7 * max(sigma, sigma_z)) + 4)), 1 / sigma
    for n in range(len(spots)):
        z, y, x, height = spots[n, Z], spots[n, Y], spots[n, X], spots[n, HEIGHT]
        box = _profiles(residual, z, y, x, sigma, sigma_z, g)
        z0, y0, x0, planes, rows, columns = box
        voxels, background, row_sum, row_norm = planes * rows * columns, 0.0, 0.0, 0.0
        for k in range(planes):
            for i in range(rows):
                for j in range(columns):
                    background += residual[z0 + k, y0 + i, np.uintp(x0 + j)]
        background /= voxels
        for j in range(columns):
            row_sum, row_norm = row_sum + g[2, j], row_norm + g[2, j] * g[2, j]
        d_height = d_z = d_y = d_x = stretch = skew = mean = norm = norm_z = 0.0
        for k in range(planes):
            w = (z0 + k - z) / sigma_z
            for i in range(rows):
                level = slope = bend = 0.0  # the row's moments under the Gaussian
                for j in range(columns):
                    u = (x0 + j - x) * per_pixel
                    weighted = (residual[z0 + k, y0 + i, np.uintp(x0 + j)] - background) * g[2, j]
                    level, slope, bend = (
                        level + weighted,
                        slope + weighted * u,
                        bend + weighted * u * u,
                    )
                v, share = (y0 + i - y) * per_pixel, g[0, k] * g[1, i]
                d_height += share * level
                d_z += share * level * w
                d_y += share * level * v
                d_x += share * slope
                stretch += share * (bend - level * v * v)
                skew += share * slope * 2 * v
                mean += share * row_sum
                norm += share * share * row_norm
                norm_z += share * share * row_norm * w * w
        _add(residual, box, g, height)
        height = max(height + d_height / max(norm - mean * mean / voxels, 0.2 * norm), 0.0)
        if height > 0:
            z += sigma_z * min(max(d_z / (height * max(norm_z, 0.5 * norm)), -0.5), 0.5)
            y += sigma * min(max(2 * d_y / (height * norm), -0.5), 0.5)
            x += sigma * min(max(2 * d_x / (height * norm), -0.5), 0.5)
        z = spots[n, Z] = min(max(z, 0.0), residual.shape[0] - 1.0)
        y = spots[n, Y] = min(max(y, -0.49), residual.shape[1] - 0.51)
        x = spots[n, X] = min(max(x, -0.49), residual.shape[2] - 0.51)
        spots[n, HEIGHT], spots[n, STRETCH], spots[n, SKEW] = height, stretch / norm, skew / norm
        _add(residual, _profiles(residual, z, y, x, sigma, sigma_z, g), g, -height)
