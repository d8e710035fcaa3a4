"""SSAM's vector field: each gene's kernel density on a grid, one chunk at a time."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.ndimage import maximum_filter

from napari_stx.methods.assign.grids import in_pixels
from napari_stx.methods.assign.seeds import Points
from napari_stx.model.labels import Window
from napari_stx.model.raster import Raster
from napari_stx.model.tasks import Arrays, chunk_side, run_tasks
from napari_stx.numerics.windows import points_by_window

PIXELS_PER_BANDWIDTH = 2.5
REACH = 3  # bandwidths
_CHUNK_ENTRIES = 2**23


class Classifier:
    """Gives a density vector the type with whose own it has the highest Pearson correlation."""

    def __init__(self, sample: np.ndarray, profiles: np.ndarray, min_correlation: float) -> None:
        """From a `sample` of (vectors, genes), and the (types, genes) `profiles`."""
        self.total, self.min_correlation = float(np.median(sample.sum(1))), min_correlation
        # This is taken off each gene, so that genes common to all types do not decide.
        self.baseline = log_shares(sample, self.total).mean(0).astype(np.float32)
        centroids = log_shares(profiles, self.total)
        self.centroids = _standardised(centroids - centroids.mean(0)).astype(np.float32)

    def predict(self, vectors: np.ndarray) -> np.ndarray:
        """The type of each of the (vectors, genes), from 1; 0 where none is close."""
        if len(self.centroids) == 1:
            return np.ones(len(vectors), int)
        found = _standardised(log_shares(vectors, self.total) - self.baseline)
        correlations = found @ self.centroids.T
        return (correlations.argmax(1) + 1) * (correlations.max(1) >= self.min_correlation)


def log_shares(vectors: np.ndarray, total: float) -> np.ndarray:
    """Rows scaled to a common sum, then log(1 + x)."""
    return np.log1p(vectors * (total / (vectors.sum(1, keepdims=True) + 1e-12)))


def _standardised(rows: np.ndarray) -> np.ndarray:
    rows = rows - rows.mean(1, keepdims=True)
    return rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-12)


def total_density(zyx: np.ndarray, grid: Raster) -> tuple[Raster, np.ndarray]:
    """The density of all molecules, each of which adds 1 at its own place, and its local maxima."""
    pixels = in_pixels(zyx, grid)
    planes = int(np.prod(grid.data.shape[:-2]))
    side = chunk_side(40 * planes, largest=256)
    halo = REACH * PIXELS_PER_BANDWIDTH + 2
    chunks = list(points_by_window(pixels[:, 1:], grid.data.shape, side, halo))
    jobs = [(pixels[rows], window, _across_planes(grid)) for window, rows in chunks]
    out, peaks = np.zeros((planes, *grid.data.shape[-2:]), np.float32), [np.zeros((0, 3), int)]
    results = run_tasks(_total, jobs, "Estimating density", checkpoint=False)
    for (window, _), result in zip(chunks, results, strict=True):
        out[:, *window] = result["density"]
        peaks.append(result["peaks"] + (0, window[0].start, window[1].start))
    found = np.concatenate(peaks)
    return replace(grid, data=out.reshape(grid.data.shape)), found[np.lexsort(found.T[::-1])]


def type_map(points: Points, dense: Raster, classifier: Classifier) -> Raster:
    """The type, from 1, at each pixel that is true in `dense`; 0 where none is close."""
    pixels, shape, across = in_pixels(points.zyx, dense), dense.data.shape, _across_planes(dense)
    wanted = dense.data.reshape(-1, *shape[-2:])
    side = int(np.clip(np.sqrt(_CHUNK_ENTRIES / len(points.genes) / len(wanted)), 16, 96))
    chunks = list(points_by_window(pixels[:, 1:], shape, side, REACH * PIXELS_PER_BANDWIDTH + 1))
    jobs = [
        (pixels[rows], points.gene[rows], window, across, wanted[:, *window], classifier)
        for window, rows in chunks
    ]
    memory = 40 * _CHUNK_ENTRIES
    results = run_tasks(_types, jobs, "Mapping types", task_bytes=memory, checkpoint=False)
    out = np.zeros(wanted.shape, np.uint16)
    for (window, _), result in zip(chunks, results, strict=True):
        out[:, *window] = result["types"]
    return replace(dense, data=out.reshape(shape))


def _gaussian(targets: np.ndarray, sources: np.ndarray, width: float) -> np.ndarray:
    steps = (targets[:, None] - sources) / width
    return (np.exp(-(steps**2) / 2) * (np.abs(steps) <= REACH)).astype(np.float32)


def _across_planes(grid: Raster) -> np.ndarray:
    planes = np.arange(int(np.prod(grid.data.shape[:-2])))
    return _gaussian(planes, planes, PIXELS_PER_BANDWIDTH * grid.pixel_um / grid.plane_um)


def _kde(
    pixels: np.ndarray, gene: np.ndarray, genes: int, window: Window, across: np.ndarray
) -> np.ndarray:
    """(z, y, x, gene). A Gaussian is separable, so this is three matrix products."""
    at = np.rint(pixels).astype(int)
    at[:, 0] = at[:, 0].clip(0, len(across) - 1)
    low, high = at.min(0) * (0, 1, 1), at.max(0) + 1
    field = np.zeros((len(across), *(high - low)[1:], genes), np.float32)
    np.add.at(field, (*(at - low).T, gene), 1)
    down, along = (
        _gaussian(np.arange(side.start, side.stop), np.arange(a, b), PIXELS_PER_BANDWIDTH)
        for side, a, b in zip(window, low[1:], high[1:], strict=True)
    )
    order: Any = ["einsum_path", (1, 3), (1, 2), (0, 1)]
    return np.einsum("Zz,Yy,Xx,zyxg->ZYXg", across, down, along, field, optimize=order)


def _total(pixels: np.ndarray, window: Window, across: np.ndarray) -> Arrays:
    y, x = (slice(side.start - 1, side.stop + 1) for side in window)
    density = _kde(pixels, np.zeros(len(pixels), int), 1, (y, x), across)[..., 0]
    peaks = (density == maximum_filter(density, 3)) & (density > 0)
    return {"density": density[:, 1:-1, 1:-1], "peaks": np.argwhere(peaks[:, 1:-1, 1:-1])}


def _types(
    pixels: np.ndarray,  # (molecules, 3)
    gene: np.ndarray,  # (molecules,)
    window: Window,
    across: np.ndarray,  # (planes, planes): the kernel along z
    wanted: np.ndarray,  # (planes, rows, columns) of the window
    classifier: Classifier,
) -> Arrays:
    types = np.zeros(wanted.shape, np.uint16)
    if wanted.any():
        field = _kde(pixels, gene, len(classifier.baseline), window, across)
        types[wanted] = classifier.predict(field[wanted])
    return {"types": types}
