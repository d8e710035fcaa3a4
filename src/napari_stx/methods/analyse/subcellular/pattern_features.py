"""What tells patterns of localisation apart, and the patterns simulated in a cell's outline."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import shapely

from napari_stx.methods.analyse.subcellular.geometry import signed_distances
from napari_stx.model.jit import kernel

PATTERNS = ("random", "foci", "nuclear", "nuclear rim", "cell edge", "polar")

_REFERENCE_POINTS, _SIMULATED_POINTS = 400, 4000
_RADII = np.array([0.02, 0.06, 0.15, 0.4])  # of Ripley's K, in radii of the cell
_EDGES = np.array([0.1, 0.25, 0.5])  # the shares of a cell that lie nearest an outline


@dataclass(frozen=True, eq=False)
class Cell:
    """A cell and its nucleus, seen from above. Points are (molecules, 2) arrays of x and y."""

    outline: shapely.Geometry
    nucleus: shapely.Geometry

    @cached_property
    def radius(self) -> float:
        return float(np.sqrt(self.outline.area / np.pi))

    @cached_property
    def reference(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Points that fill the cell evenly, their depth in it, and their distance to the rim."""
        return self._lattice(_REFERENCE_POINTS)

    @cached_property
    def sites(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The same, and fine enough to simulate on."""
        return self._lattice(_SIMULATED_POINTS)

    def _lattice(self, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        left, top, right, bottom = self.outline.bounds
        step = np.sqrt(max(self.outline.area, (right - left) * (bottom - top) / 100) / count)
        x, y = np.meshgrid(
            np.arange(left + step / 2, right, step), np.arange(top + step / 2, bottom, step)
        )
        inside = shapely.intersects_xy(self.outline, x, y)
        points = np.r_[np.c_[x[inside], y[inside]], self.outline.representative_point().coords]
        return points, *self.distances(points)

    def distances(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How deep points lie in the cell, and how far outside the nucleus (negative inside)."""
        return -signed_distances(points, self.outline), signed_distances(points, self.nucleus)


def features(cell: Cell, groups: list[np.ndarray]) -> np.ndarray:
    """(groups, features) for sets of molecules in one cell, each against an even spread in it."""
    even, even_depth, even_rim = cell.reference
    sizes = np.array([len(group) for group in groups])
    points, starts = np.concatenate(groups), np.r_[0, np.cumsum(sizes)]
    depth, rim = cell.distances(points)

    def means(values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values.astype(float), starts[:-1], axis=0).T / sizes

    def rank(values: np.ndarray, among: np.ndarray) -> np.ndarray:
        return np.searchsorted(np.sort(among), values) / len(among)

    nuclear, even_nuclear = means(rim < 0), np.mean(even_rim < 0)
    found = [np.log(sizes), nuclear, (nuclear - even_nuclear) / (1.01 - even_nuclear)]
    for ranks in (rank(depth, even_depth), rank(abs(rim), abs(even_rim)), rank(rim, even_rim)):
        found += [means(ranks), *means(ranks[:, None] < _EDGES)]
    found.append(means(rim < np.quantile(even_rim, 0.6 * even_nuclear)))  # well inside the nucleus
    # Whitening makes a long cell round, so that an offset along it is no larger than one across.
    covariance = np.cov(even.T, bias=True) + np.eye(2) * (0.01 * cell.radius) ** 2
    white = (points - even.mean(axis=0)) @ np.linalg.cholesky(np.linalg.inv(covariance))
    polarity, dispersion = np.hypot(*means(white)), means((white**2).sum(axis=1))
    found += [polarity, polarity * np.sqrt(sizes), dispersion, dispersion - polarity**2]
    close = _close(points, starts, _RADII * cell.radius)
    ripley = np.sqrt(means(close) / (sizes - 1)) / _RADII[:, None]  # L over its radius
    by_chance = np.repeat(sizes - 1, sizes)[:, None] * _RADII**2
    crowded = close >= 2 + 3 * by_chance + 3 * np.sqrt(by_chance)
    found += [*ripley, *(ripley[:-1] / (ripley[-1] + 0.1)), *means(crowded)[:-1]]
    return np.transpose(found)


def simulate(cell: Cell, pattern: str, count: int, rng: np.random.Generator) -> np.ndarray:
    """Molecules of which some follow the pattern, at a random strength, and the rest are random.

    Random is not uniform from above: a cell thins towards its edge, and its nucleus holds less RNA.
    """
    points, depth, rim = cell.sites
    thickness = (0.05 + np.minimum(depth / depth.max() / rng.uniform(0.3, 1), 1)) ** rng.uniform(
        0, 1.6
    )
    random = thickness ** (rng.random() < 0.7) * np.where(rim < 0, rng.uniform(0.1, 1.2), 1)
    step = np.sqrt(cell.outline.area / len(points))

    def draw(weights: np.ndarray, number: int) -> np.ndarray:
        weights = weights + 1e-12
        chosen = rng.choice(len(points), number, p=weights / weights.sum())
        return points[chosen] + rng.uniform(-step / 2, step / 2, (number, 2))

    if pattern == "random":
        return draw(random, count)
    number = round(count * (rng.uniform(0.25, 0.8) if pattern == "foci" else rng.uniform(0.45, 1)))
    width = cell.radius * rng.uniform(0.02, 0.12)
    if pattern == "foci":
        foci = draw(random, max(1, round(number / np.exp(rng.uniform(np.log(4), np.log(25))))))
        spread = rng.normal(0, cell.radius * rng.uniform(0, 0.04), (number, 2))
        placed = foci[rng.integers(len(foci), size=number)] + spread
    elif pattern == "nuclear":
        placed = draw((rim < 0) * abs(rim) ** rng.uniform(0, 0.5), number)
    elif pattern == "nuclear rim":
        placed = draw(np.exp(-0.5 * (rim / width - rng.uniform(0, 1.2)) ** 2), number)
    elif pattern == "cell edge":
        placed = draw(np.exp(-((depth / width) ** 2)), number)
    else:
        angle = np.arctan2(*(points - points.mean(axis=0)).T)
        towards = np.exp(rng.uniform(2, 8) * np.cos(angle - rng.choice(angle)))
        far = np.hypot(*(points - points.mean(axis=0)).T) ** rng.uniform(0, 2)
        placed = draw(random * towards * far, number)
    return np.r_[placed, draw(random, count - number)]


@kernel
def _close(points: np.ndarray, starts: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """(points, radii): how many others of its group lie within each of the rising radii."""
    found = np.zeros((len(points), len(radii)))
    for group in range(len(starts) - 1):
        for i in range(starts[group], starts[group + 1]):
            for j in range(starts[group], i):
                squared = (points[i, 0] - points[j, 0]) ** 2 + (points[i, 1] - points[j, 1]) ** 2
                for k in range(len(radii) - 1, -1, -1):
                    if squared > radii[k] ** 2:
                        break
                    found[i, k] += 1
                    found[j, k] += 1
    return found
