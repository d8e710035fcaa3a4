"""Kernels for shapes that are given by their radii along evenly spread rays."""

from __future__ import annotations

import numpy as np

from napari_stx.model.jit import kernel


@kernel(fastmath=True)
def extend(
    zyx: np.ndarray,  # (3, points)
    cell: np.ndarray,  # (points,)
    centre: np.ndarray,  # (cells, 3)
    rays: np.ndarray,  # (2, rays)
    reach: np.ndarray,  # in and out: (cells, rays + 2), along each ray, and down and up
) -> None:
    """Make each cell reach as far as its points."""
    for i in range(len(cell)):
        c = np.uint64(cell[i])
        z = np.float32(zyx[0, i] - centre[c, 0])
        y, x = np.float32(zyx[1, i] - centre[c, 1]), np.float32(zyx[2, i] - centre[c, 2])
        for k in range(rays.shape[1]):
            reach[c, k] = max(reach[c, k], rays[0, k] * y + rays[1, k] * x)
        reach[c, -2], reach[c, -1] = max(reach[c, -2], -z), max(reach[c, -1], z)


@kernel(fastmath=True, error_model="numpy")
def _radius_towards(radii: np.ndarray, row: int, y: float, x: float) -> float:
    """The radius of shape `row` in the direction of (y, x)."""
    # The angle in turns, to 2e-6 (Abramowitz and Stegun, 4.4.47), at a tenth of the library's cost.
    t = min(abs(y), abs(x)) / max(abs(y), abs(x), 1e-30)
    s = t * t
    angle = t * (0.159134 + s * (-0.052569 + s * (0.028670 + s * (-0.013549 + s * 0.003316))))
    angle = 0.25 - angle if abs(y) > abs(x) else angle
    angle = 0.5 - angle if x < 0 else angle
    angle = (1 - angle if y < 0 else angle) * radii.shape[1]
    ray = min(int(angle), radii.shape[1] - 1)
    following = radii[row, ray + 1 if ray + 1 < radii.shape[1] else 0]
    return radii[row, ray] + (following - radii[row, ray]) * (angle - ray)


@kernel(fastmath=True, error_model="numpy")
def draw_back(
    centre: np.ndarray,  # (cells, 2)
    radii: np.ndarray,  # (cells, rays)
    widest: np.ndarray,  # (cells,)
    rays: np.ndarray,  # (2, rays)
    cells: np.ndarray,  # (pairs,), as is the next
    neighbours: np.ndarray,
    out: np.ndarray,  # in and out, at first as `radii`
) -> None:
    """Draw each corner back to where it lies as deep in its own cell as in the neighbour."""
    for pair in range(len(cells)):
        a, b = cells[pair], neighbours[pair]
        down, across = centre[a, 0] - centre[b, 0], centre[a, 1] - centre[b, 1]
        for k in range(radii.shape[1]):
            own, share = radii[a, k], 1.0
            if (down + own * rays[0, k]) ** 2 + (across + own * rays[1, k]) ** 2 < widest[b] ** 2:
                for _ in range(4):
                    y, x = down + share * own * rays[0, k], across + share * own * rays[1, k]
                    other = _radius_towards(radii, b, y, x)
                    share += (np.sqrt(y * y + x * x) - share * other) / (other + own)
                    share = min(max(share, 0.2), 1.0)
                out[a, k] = min(out[a, k], share * own)


@kernel(fastmath=True, error_model="numpy")
def paint(
    places: np.ndarray,  # (cells, 4): y, x, and the lowest and highest z
    radii: np.ndarray,  # (cells, rays)
    boxes: np.ndarray,  # (cells, 2, 3): the first and last pixel that each may cover
    best: np.ndarray,  # scratch: (z, y, x), at first large
    out: np.ndarray,  # (z, y, x): 1 more than the row of the cell that a pixel lies deepest in
) -> None:
    """All is in pixels."""
    for c in range(len(places)):
        middle, scale = (places[c, 2] + places[c, 3]) / 2, 2 / (places[c, 3] - places[c, 2])
        for row in range(boxes[c, 0, 1], boxes[c, 1, 1]):
            for column in range(boxes[c, 0, 2], boxes[c, 1, 2]):
                y, x = row - places[c, 0], column - places[c, 1]
                ratio = (y * y + x * x) / _radius_towards(radii, c, y, x) ** 2
                for z in range(boxes[c, 0, 0], boxes[c, 1, 0] if ratio <= 1 else 0):
                    depth = ratio + ((z - middle) * scale) ** 2
                    if depth < best[z, row, column]:
                        best[z, row, column], out[z, row, column] = depth, c + 1
