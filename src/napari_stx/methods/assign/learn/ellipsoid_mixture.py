"""The model behind `learn_cells`: a mixture of ellipsoids that compete for space and molecules.

A cell is an ellipsoid. At each place, cells compete by their distance in units of their own size,
and the background stands at distance 1. The winner there sets the density and the genes of the
molecules, which form a Poisson process. Sizes and shapes climb its likelihood by Fisher scoring,
each pulled towards what its nucleus and the other cells of its type predict.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from napari_stx.methods.assign.multinomial_mixture import (
    expected_profiles,
    find_types,
    gene_prior,
    update_types,
)
from napari_stx.methods.assign.seeds import Points, Seeds
from napari_stx.model.tasks import Arrays
from napari_stx.model.work import check_cancelled
from napari_stx.numerics.jit import kernel

# A shape's columns: its centre, the log of its radius, its stretch, and the log of depth / radius.
CENTRE, SIZE, STRETCH, DEPTH = slice(0, 3), 3, slice(4, 6), 6
_EDGE = 7  # among derivatives, that by the log of the borders' sharpness
_SHARPNESS = (5.0, 8.0, 16.0)  # of borders: the least, the first guess and the most
_CANDIDATES = 6  # cells for each molecule
_ITERATIONS = 20
_RETYPE_AT = (0, 9)
_ALPHAS = np.array([1e5, 1e4, 3000, 1000, 300, 100, 30], np.float32)[:, None]  # Dirichlet weights
_MAX_BACKGROUND = 0.5  # the background is at most this share of the cells' density
_MAX_STRETCH = 0.45  # a cell is at most 2.5 times as long as it is wide
_STEP_SIZE = 0.6


def fit_patch(points: Points, nucleus: np.ndarray, seeds: Seeds, max_reach: float) -> Arrays:
    """Each molecule's likeliest cell (-1 for the background), its probability, and cell radii."""
    zyx = points.zyx
    cell, probability = nucleus.copy(), np.ones(len(zyx), np.float32)
    found = {"cell": cell, "probability": probability, "radius": seeds.radius}
    if not len(seeds):
        return found
    # In units of the usual nucleus, and round if it is a volume.
    radius = seeds.usual_radius
    unit = np.array([_depth_unit(seeds, zyx) or radius, radius, radius])
    zyx, centre = np.split(_closed_up(np.vstack([zyx, seeds.centre]), 4 * max_reach), [len(zyx)])
    origin = centre.mean(0)
    zyx, centre = (zyx - origin) / unit, (centre - origin) / unit
    limit = min(max_reach / radius, 2 * np.abs(np.vstack([zyx, centre])).max() + 6)
    tree, nearest = KDTree(centre), range(1, min(_CANDIDATES, len(seeds)) + 1)
    free = np.flatnonzero(nucleus < 0)
    distance, near = tree.query(zyx[free], nearest)
    free, near = free[distance[:, 0] < limit], near[distance[:, 0] < limit]
    if not len(free):
        return found

    shape = np.zeros((len(seeds), 7))
    shape[:, CENTRE], shape[:, STRETCH] = centre, seeds.stretch
    shape[:, SIZE] = np.log(seeds.radius / radius)
    shape[:, DEPTH] = np.log(np.maximum(seeds.half_depth / unit[0], 1e-3)) - shape[:, SIZE]
    grid = _quadrature(zyx, centre, limit, len(zyx) / len(seeds))
    distance, grid_near = tree.query(grid, nearest)
    grid, grid_near = grid[distance[:, 0] < limit], grid_near[distance[:, 0] < limit]
    owner = _nucleus_at(grid, grid_near, shape, flat=not zyx[:, 0].any())
    gene = np.unique(points.gene, return_inverse=True)[1]
    nuclear = np.zeros((len(seeds), gene.max() + 1), np.float32)
    np.add.at(nuclear, (nucleus[nucleus >= 0], gene[nucleus >= 0]), 1)

    volume = np.bincount(owner[owner >= 0], minlength=len(seeds))
    zyx = np.concatenate([zyx[free], grid[owner < 0]], dtype=np.float32)
    gene = np.concatenate([gene[free], np.full((owner < 0).sum(), -1)], dtype=np.int32)
    candidates = np.concatenate([near, grid_near[owner < 0]], dtype=np.int32)
    model = EllipsoidMixture(zyx, gene, candidates, shape, nuclear, volume, limit)
    posterior = model.fit()[: len(free)]
    background = (1 - posterior.sum(1)).clip(0)
    best = near[np.arange(len(free)), posterior.argmax(1)]
    # The background must outweigh all cells together.
    cell[free] = np.where(background > 0.5, -1, best)
    probability[free] = np.where(background > 0.5, background, posterior.max(1))
    return found | {"radius": np.exp(model.shape[:, SIZE]) * radius}


def _closed_up(zyx: np.ndarray, widest: float) -> np.ndarray:
    """Narrow the empty bands in y and x in place, so that wells fit alike however far apart."""
    for along in zyx.T[1:]:
        ordered = np.sort(along)
        gaps = np.diff(ordered)
        if (wide := gaps > widest).any():
            shifts = np.r_[0, np.cumsum(gaps[wide] - widest)]
            along -= shifts[np.searchsorted(ordered[1:][wide], along, "right")]
    return zyx


def _depth_unit(seeds: Seeds, zyx: np.ndarray) -> float:
    """The usual half depth of a nucleus, or more if the section is so thin that it cuts them."""
    half = float(np.median(seeds.half_depth))
    return half * (2 if np.ptp(zyx[:, 0]) < 3 * half else 1) if len(zyx) else half


def _quadrature(zyx: np.ndarray, centre: np.ndarray, limit: float, per_cell: float) -> np.ndarray:
    """An even grid over the imaged places near nuclei, on which the density is integrated."""
    limit = max(limit, 1)
    blocks = np.unique(centre[:, 1:] // limit, axis=0)
    around = blocks[:, None] + np.indices((3, 3)).reshape(2, -1).T - 1
    blocks = np.unique(around.reshape(-1, 2), axis=0)
    low, high = np.minimum(zyx.min(0), centre.min(0)), np.maximum(zyx.max(0), centre.max(0))
    step = float(np.clip(4 / np.sqrt(per_cell), 0.3, 0.55))
    across, layers = int(np.ceil(limit / step)), int(np.ceil((high[0] - low[0] + 1e-9) / 1.5))
    within = (np.indices((across, across)).reshape(2, -1).T + 0.5) / across
    flat = ((blocks[:, None] + within) * limit).reshape(-1, 2)
    flat = flat[((flat >= low[1:]) & (flat <= high[1:])).all(1)]
    # Staggered depths see a thin section as well as many planes would.
    offset = np.arange(len(flat)) * 0.6180339887 % 1
    z = low[0] + (offset + np.arange(layers)[:, None]) / layers * (high[0] - low[0])
    return np.column_stack([z.ravel(), np.tile(flat, (layers, 1))])


def _nucleus_at(grid: np.ndarray, near: np.ndarray, shape: np.ndarray, flat: bool) -> np.ndarray:
    """The nearest nucleus if its ellipsoid holds the place, or else -1."""
    cz, cy, cx, zz, yy, yx, xx = _unit_balls(shape)[near[:, 0]].T
    z, y, x = (grid[:, 0] - cz) * (not flat), grid[:, 1] - cy, grid[:, 2] - cx
    inside = (zz * z) ** 2 + (yy * y + yx * x) ** 2 + (yx * y + xx * x) ** 2 < 1
    return np.where(inside, near[:, 0], -1)


def _unit_balls(shape: np.ndarray) -> np.ndarray:
    """Each centre, and the zz, yy, yx and xx terms of the map that makes its cell a unit ball."""
    stretch, scale = shape[:, STRETCH], np.exp(-shape[:, SIZE])
    amount = np.linalg.norm(stretch, axis=1) + 1e-9
    even, (a, b) = np.cosh(amount), stretch.T * np.sinh(amount) / amount
    terms = np.array([np.exp(-shape[:, DEPTH]), even - a, -b, even + a]) * scale
    return np.column_stack([shape[:, CENTRE], terms.T]).astype(np.float32)


@dataclass(eq=False)
class EllipsoidMixture:
    """Points are molecules outside nuclei and, with gene -1, grid nodes: the unit of volume."""

    zyx: np.ndarray  # (points, 3)
    gene: np.ndarray  # (points,)
    near: np.ndarray  # (points, candidates): the nearest cells
    nuclei: np.ndarray  # (cells, 7): their shapes
    nuclear: np.ndarray  # (cells, genes): the counts in nuclei
    nuclear_volume: np.ndarray  # (cells,)
    limit: float  # the largest radius

    def __post_init__(self) -> None:
        self.types = np.ones((len(self.nuclei), 1), np.float32)
        self.shape = self.nuclei.copy()
        self.shape[:, SIZE] = np.log(2) + self.nuclei[:, SIZE] / 2
        self.shape[:, DEPTH] = 0
        self.mean, self.sharpness = self.shape.copy(), _SHARPNESS[1]
        self.prior_sd = np.array([0.12, 0.12, 0.12, 0.1, 0.08, 0.08, 0.1])

    def fit(self) -> np.ndarray:
        """The responsibility (points, candidates) of each candidate cell for each point."""
        cells, genes = self.nuclear.shape
        profiles, own = np.ones((cells + 1, genes), np.float32), np.zeros_like(self.nuclear)
        density = np.append(np.ones(cells), 0.1)
        responsibility, previous = np.zeros((2, *self.near.shape), np.float32)
        for iteration in range(_ITERATIONS + 1):
            check_cancelled()
            counts, volume = np.zeros_like(profiles), np.zeros(cells + 1)
            gradient, information = np.zeros((2, cells + 1, 8))
            _e_step(
                *(self.zyx, self.gene, self.near, _unit_balls(self.shape), profiles, own, previous),
                *(density, responsibility, counts, volume, gradient, information, self.sharpness),
            )
            if iteration == _ITERATIONS:
                break
            if iteration:
                step = _STEP_SIZE * min(1, 2 - 1.6 * iteration / _ITERATIONS)
                self._scoring_step(gradient, information, step)
            density = self._densities(counts.sum(1), volume)
            # Expression settles sooner than shape, and costs more.
            if iteration % 3 == 0:
                counts[:-1] += self.nuclear
                profiles, own = self._profiles(counts, retype=iteration in _RETYPE_AT)
                previous[:] = responsibility
        return responsibility

    def _densities(self, molecules: np.ndarray, volume: np.ndarray) -> np.ndarray:
        """Molecules per unit of volume outside the nucleus, for each cell and the background."""
        usual = (molecules[:-1].sum() + 1) / (volume[:-1].sum() + 1)
        nuclear = self.nuclear.sum(1)
        # Nuclei may be denser or emptier than cytoplasm, but say how active a cell is.
        enrichment = (nuclear.sum() + 1) / (usual * self.nuclear_volume.sum() + 1)
        n, v = molecules[:-1] + nuclear, volume[:-1] + enrichment * self.nuclear_volume
        typical = self.types @ ((n @ self.types + 5) / (v @ self.types + 5 / usual))
        expected = typical * v
        excess = ((n - expected) ** 2 - expected).sum() / ((expected**2).sum() + 1e-9)
        weight = 1 / np.clip(excess, 0.05, 1)
        background = min((molecules[-1] + 0.5) / (volume[-1] + 5 / usual), _MAX_BACKGROUND * usual)
        return np.append((n + weight) / (v + weight / typical), background)

    def _profiles(self, counts: np.ndarray, retype: bool) -> tuple[np.ndarray, np.ndarray]:
        """Each gene's share in each cell and the background, and what one molecule adds to it."""
        cells, prior = counts[:-1], gene_prior(counts)
        self.types = find_types(cells) if retype else update_types(cells, self.types, prior)
        expected, without = expected_profiles(cells, self.types, prior)
        # A type counts for as many molecules as best predict those in nuclei, one by one.
        c, g = np.nonzero(self.nuclear)
        rest, size = cells[c, g] - 1 + _ALPHAS * without[c, g], cells.sum(1)[c] - 1 + _ALPHAS
        weight = _ALPHAS[np.argmax(np.log(rest / size) @ self.nuclear[c, g])]
        profiles = counts.copy()
        profiles[:-1] += weight * expected
        profiles[-1] += prior / prior.sum() * max(1000, 10 * prior.sum())
        total = profiles.sum(1, keepdims=True)
        return profiles / total, (1 + weight * (expected - without)) / total[:-1]

    def _scoring_step(self, gradient: np.ndarray, information: np.ndarray, rate: float) -> None:
        """One damped step for the shapes, and for what nuclei and types predict of them."""
        # Only the background resists when all cells grow together.
        common = (rate * gradient[:-1].sum(0) / (information[-1] + 10)).clip(-rate / 4, rate / 4)
        sharpness = self.sharpness * np.exp(2 * common[_EDGE])
        self.sharpness = float(np.clip(sharpness, *_SHARPNESS[::2]))
        gradient, information = gradient[:-1, :_EDGE], information[:-1, :_EDGE]
        shrink = 1 / (1 + information * self.prior_sd**2)
        residual = (gradient + information * (self.shape - self.mean)) * shrink
        weight = information * shrink
        sizes = np.column_stack([self.types, self.nuclei[:, SIZE]])
        self.mean[:, SIZE] += rate * _ridge_step(sizes, residual[:, SIZE], weight[:, SIZE])
        design, *terms = (table[:, STRETCH].ravel() for table in (self.nuclei, residual, weight))
        self.mean[:, STRETCH] += rate * _ridge_step(design[:, None], *terms).reshape(-1, 2)
        # A fixed point of the marginal likelihood, held back where cells are few or faint.
        known = (1 - shrink).sum(0)
        seen = ((residual * self.prior_sd**2) ** 2).sum(0)
        self.prior_sd = np.sqrt((seen + 20 * self.prior_sd**2) / (known + 20)).clip(0.03, 0.12)
        target = gradient + information * self.shape + self.mean / self.prior_sd**2
        target /= information + 1 / self.prior_sd**2
        self.shape += rate * (target - self.shape).clip(-0.25, 0.25)
        for shape in (self.shape, self.mean):
            shape[:, [SIZE, DEPTH]] += common[[SIZE, DEPTH]]
            shape[:, SIZE] = shape[:, SIZE].clip(self.nuclei[:, SIZE], np.log(self.limit))
            shape[:, STRETCH] = _clip_norm(shape[:, STRETCH], _MAX_STRETCH)
        # A cell stays around its nucleus, however well it could explain molecules elsewhere.
        room = (np.exp(self.shape[:, SIZE]) - np.exp(self.nuclei[:, SIZE]))[:, None] / 5 + 0.1
        shift = _clip_norm(self.shape[:, CENTRE] - self.nuclei[:, CENTRE], room)
        self.shape[:, CENTRE] = self.nuclei[:, CENTRE] + shift


def _clip_norm(vectors: np.ndarray, length: np.ndarray | float) -> np.ndarray:
    return vectors * np.minimum(1, length / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-9))


def _ridge_step(design: np.ndarray, residual: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """The change of a linear prediction after a cautious Newton step."""
    hessian = design.T @ (design * weight[:, None]) + 30 * np.eye(design.shape[1])
    return (design @ np.linalg.solve(hessian, design.T @ residual)).clip(-0.25, 0.25)


@kernel(fastmath=True, error_model="numpy")
def _e_step(
    zyx: np.ndarray,  # (points, 3)
    gene: np.ndarray,  # (points,)
    near: np.ndarray,  # (points, candidates)
    affine: np.ndarray,  # (cells, 7), from `_unit_balls`
    profiles: np.ndarray,  # (cells + 1, genes)
    own: np.ndarray,  # (cells, genes): what one molecule adds to `profiles`
    previous: np.ndarray,  # (points, candidates): the responsibilities behind `profiles`
    density: np.ndarray,  # (cells + 1,)
    responsibility: np.ndarray,  # out: (points, candidates)
    counts: np.ndarray,  # out: (cells + 1, genes)
    volume: np.ndarray,  # out: (cells + 1,)
    gradient: np.ndarray,  # out: (cells + 1, 8)
    information: np.ndarray,  # out: (cells + 1, 8), the diagonal of the Fisher information
    sharpness: float,
) -> None:
    """Share out each molecule and place, and sum the likelihood's derivatives for each shape.

    The last row of the per-cell arrays is the background; in `information` it is all cells at once.
    That is the expected information: from the density at places, and from the genes of molecules.
    """
    n = near.shape[1]
    weight, rate, ball, jacobian = np.empty(n), np.empty(n), np.empty((n, 4)), np.empty(7)
    for i in range(len(gene)):
        g = gene[i]
        weights, total = 1.0, density[-1] * (1.0 if g < 0 else profiles[-1, g])
        background, spatial = total, density[-1]
        for k in range(n):
            c = near[i, k]
            y, x = zyx[i, 1] - affine[c, 1], zyx[i, 2] - affine[c, 2]
            z = (zyx[i, 0] - affine[c, 0]) * affine[c, 3]
            y, x = affine[c, 4] * y + affine[c, 5] * x, affine[c, 5] * y + affine[c, 6] * x
            u = np.sqrt(z * z + y * y + x * x) + 1e-6
            weight[k] = rate[k] = 0.0
            if sharpness * (u - 1) < 8:
                ball[k, 0], ball[k, 1], ball[k, 2], ball[k, 3] = z, y, x, u
                weight[k] = np.exp(sharpness * (1 - u))
                # A molecule is no evidence for its own cell.
                share = 1.0 if g < 0 else max(profiles[c, g] - own[c, g] * previous[i, k], 1e-9)
                rate[k] = density[c] * share
                weights += weight[k]
                total += weight[k] * rate[k]
                spatial += weight[k] * density[c]
        if g < 0:
            volume[-1] += 1 / weights
        else:
            counts[-1, g] += background / total
        growth = deepening = sharpening = 0.0
        for k in range(n):
            c, prior = near[i, k], weight[k] / weights
            responsibility[i, k] = posterior = weight[k] * rate[k] / total
            if prior + posterior < 1e-3:
                continue
            z, y, x, u = ball[k, 0], ball[k, 1], ball[k, 2], ball[k, 3]
            if g < 0:
                volume[c] += prior
                derivative = prior * (total / weights - rate[k]) * sharpness / u
                score = derivative * np.sqrt(weights / total)
            else:
                counts[c, g] += posterior
                derivative = (posterior - prior) * sharpness / u
                score = (posterior - weight[k] * density[c] / spatial) * sharpness / u
            jacobian[0] = z * affine[c, 3]
            jacobian[1] = affine[c, 4] * y + affine[c, 5] * x
            jacobian[2] = affine[c, 5] * y + affine[c, 6] * x
            jacobian[3], jacobian[4] = u * u, y * y - x * x
            jacobian[5], jacobian[6] = 2 * y * x, z * z
            growth += score * u * u
            deepening += score * z * z
            sharpening += score * u * (1 - u)
            gradient[c, _EDGE] += derivative * u * (1 - u)
            for j in range(7):
                gradient[c, j] += derivative * jacobian[j]
                information[c, j] += (score * jacobian[j]) ** 2
        information[-1, SIZE] += growth**2
        information[-1, DEPTH] += deepening**2
        information[-1, _EDGE] += sharpening**2
