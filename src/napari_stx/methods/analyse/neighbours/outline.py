"""The outline of a tissue, drawn around its cells, and how much of a disc or ball lies in it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import shapely

from napari_stx.numerics.neighbours import far_outside, spacing

_GAP_RANK = 16  # about one disc in ten million that should hold 16 scattered cells is empty
_DEPTH_NODES = 12


@dataclass(frozen=True, eq=False)
class Window:
    """Where cells could have been seen: an outline in x and y, and a thick tissue's depths."""

    outline: shapely.Geometry
    depths: tuple[float, float] | None = None

    @property
    def size(self) -> float:
        """The area, or the volume."""
        return self.outline.area * (self.depths[1] - self.depths[0] if self.depths else 1)

    def covered(self, points: np.ndarray, radii: np.ndarray) -> np.ndarray:
        """The size of its part within each radius (columns) of each point inside it (rows)."""
        sides = _Sides(self.outline, points[:, :2], radii.max())
        if self.depths is None:
            return np.column_stack([sides.area(np.full(len(points), r)) for r in radii])
        found = np.zeros((len(points), len(radii)))
        nodes, weights = np.polynomial.legendre.leggauss(_DEPTH_NODES)
        for k, radius in enumerate(radii):
            low, high = (np.clip(depth - points[:, 2], -radius, radius) for depth in self.depths)
            for node, weight in zip(nodes, weights, strict=True):
                height = (low + high + node * (high - low)) / 2
                found[:, k] += (
                    weight * (high - low) / 2 * sides.area(np.sqrt(radius**2 - height**2))
                )
        return found


def tissue_window(points: np.ndarray, gap: float | None = None) -> Window:
    """The alpha shape of the cells, with a margin: empty discs wider than `gap` are not tissue."""
    from scipy.spatial import Delaunay, QhullError

    flat = np.unique(points[:, :2], axis=0)
    reach = gap / 2 if gap else spacing(flat, _GAP_RANK)
    near = np.flatnonzero(~far_outside(flat))  # or Qhull loses its precision
    try:
        triangles = near[Delaunay(flat[near] - flat[near].mean(axis=0)).simplices]
    except QhullError:  # fewer than three cells, or all on one line
        triangles = np.empty((0, 3), np.intp)
    corners = flat[triangles]
    sides = corners - np.roll(corners, 1, axis=1)
    doubled_area = abs(sides[:, 0, 0] * sides[:, 1, 1] - sides[:, 0, 1] * sides[:, 1, 0])
    kept = np.linalg.norm(sides, axis=2).prod(axis=1) < 2 * reach * doubled_area
    body = shapely.coverage_union_all(shapely.polygons(corners[kept]))
    strays = shapely.points(np.delete(flat, triangles[kept].ravel(), axis=0))
    # The outermost cells lie about half of a cell's width inside the edge.
    margin = 0.35 * spacing(flat, 6)
    outline = shapely.union_all(shapely.buffer(np.append(strays, body), margin, quad_segs=2))
    if points.shape[1] == 2:
        return Window(outline)
    planes = np.unique(points[~far_outside(points), 2])
    pad = np.ptp(planes) / (len(planes) - 1) / 2 if len(planes) > 1 else margin
    return Window(outline, (planes[0] - pad, planes[-1] + pad))


class _Sides:
    """The straight sides of an outline that pass near each point, as that point sees them."""

    def __init__(self, outline: shapely.Geometry, points: np.ndarray, reach: float) -> None:
        oriented = [shapely.geometry.polygon.orient(part) for part in shapely.get_parts(outline)]
        corners, ring = shapely.get_coordinates(shapely.get_rings(oriented), return_index=True)
        real = (np.diff(ring) == 0) & np.diff(corners, axis=0).any(axis=1)
        ends = np.stack([corners[:-1][real], corners[1:][real]], axis=1)
        boxes = shapely.box(*(points - reach).T, *(points + reach).T)
        self.point, side = shapely.STRtree(shapely.linestrings(ends)).query(boxes)
        start, along = ends[side, 0] - points[self.point], ends[side, 1] - ends[side, 0]
        length = np.hypot(*along.T)
        self.height = (start[:, 0] * along[:, 1] - start[:, 1] * along[:, 0]) / length
        self.ends = (start * along).sum(axis=1) / length + np.outer([0, 1], length)

    def area(self, radii: np.ndarray) -> np.ndarray:
        """Each point's disc, less what lies behind the sides that cut it.

        A side that faces away from the point gives back what a nearer one took.
        """
        cuts = np.flatnonzero(abs(self.height) < radii[self.point])
        point, height = self.point[cuts], self.height[cuts]
        radius = radii[point]
        half_chord = np.sqrt(radius**2 - height**2)
        start, end = np.clip(self.ends[:, cuts], -half_chord, half_chord)
        angle = np.arctan2(end, abs(height)) - np.arctan2(start, abs(height))
        behind = (np.sign(height) * radius**2 * angle - height * (end - start)) / 2
        return np.pi * radii**2 - np.bincount(point, behind, len(radii))
