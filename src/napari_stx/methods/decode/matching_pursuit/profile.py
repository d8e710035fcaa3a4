"""The spot's shape: a Gaussian, corrected by what it leaves around clear calls."""

from __future__ import annotations

import numpy as np

from napari_stx.model.tasks import Arrays

from .state import RING_STEP, ROWS_PER_PLANE, FilteredPSF

_RINGS = 26  # as far as about nine spot widths
_CORE = 3  # rings that, in focus, are left to a molecule's own height and size
_PROBES = 128  # voxels around each call
_MOST_CALLS = 1500
_FEWEST_CALLS = 30
_LEAST_CORRECTION = 0.015  # of the height: neighbours that are not yet found leave about this much
_LARGEST = 6.0  # spot widths


def gaussian_psf(sigma: float, widths: tuple[float, float], axial: float) -> FilteredPSF:
    """A Gaussian spot after a difference of Gaussians of these `widths`. Flat if `axial` is 0."""
    inner, outer = (sigma**2 + width**2 for width in widths)
    depth = int(2.6 * axial**0.5 + 0.5)
    rings = np.zeros((2 * depth * ROWS_PER_PLANE + ROWS_PER_PLANE + 1, _RINGS), np.float32)
    smallest, largest = np.log1p(np.array([-0.6, _LARGEST**2 - 1]) * sigma**2 / inner).tolist()
    return FilteredPSF(sigma, inner, outer, axial or 1.0, depth, rings, 0, smallest, largest)


def leftovers(residual: np.ndarray, calls: Arrays, codes: np.ndarray, psf: FilteredPSF) -> Arrays:
    """What the fit left at some voxels around each call, as a share of the call's height.

    Arrays are (call, voxel): the share ``left``, and the voxel's ``dz`` and ``ring``.
    """
    step = RING_STEP * np.sqrt(psf.inner * np.exp(calls["size"]))[:, None]
    turn = 2.4 * np.arange(_PROBES)  # the golden angle
    radius = step * np.linspace(0, _RINGS - 1, _PROBES)
    down = (np.arange(_PROBES) + calls["word"][:, None]) % (2 * psf.depth + 1) - psf.depth
    offsets = down, radius * np.sin(turn), radius * np.cos(turn)
    at = np.rint([calls[axis][:, None] + by for axis, by in zip("zyx", offsets, strict=True)])
    voxel = np.clip(at, 0, np.reshape(residual.shape[1:], (3, 1, 1)) - 1).astype(int)
    dz, dy, dx = (to - calls[axis][:, None] for axis, to in zip("zyx", voxel, strict=True))
    lit = np.fmax(calls["reading"], 0) * codes.reshape(len(codes), -1)[calls["word"]]
    left = np.zeros(dz.shape)
    for image, heights in zip(residual, lit.T, strict=True):
        rows = np.flatnonzero(heights)
        left[rows] += heights[rows, None] * image[*voxel[:, rows]]
    left /= np.maximum((lit**2).sum(1), 1e-6)[:, None]
    ring = np.hypot(dy, dx) / step
    return {"left": np.where((voxel == at).all(0), left, np.nan), "dz": dz, "ring": ring}


def refit_profile(psf: FilteredPSF, calls: Arrays) -> FilteredPSF:
    """Add to `rings` the median of the brighter calls' `leftovers`, by radius and defocus."""
    if len(calls["word"]) < _FEWEST_CALLS:
        return psf
    bright = np.argsort(-calls["amplitude"], kind="stable")
    bright = bright[: min(len(bright) // 2, _MOST_CALLS)]
    left, dz, ring = (calls[name][bright] for name in ("left", "dz", "ring"))
    step = max(psf.axial**0.5, 1.0)
    side = int(np.ceil(psf.depth / step))
    shape, knots = (2 * side + 1, _RINGS), np.arange(-side, side + 1) * step
    seen = np.isfinite(left) & (ring < _RINGS - 0.5)
    at = np.rint(dz[seen] / step).clip(-side, side) + side, np.rint(ring[seen])
    bins = np.ravel_multi_index(np.array(at, int), shape)
    count = np.bincount(bins, minlength=shape[0] * _RINGS)
    change = np.zeros(len(count))
    # One sort ranks the values within every bin, once the bins' values are moved apart.
    ranked, end, size = (
        np.sort(left[seen].clip(-1, 1) + 4 * bins),
        np.cumsum(count),
        count[count > 0],
    )
    middle = ranked[end[count > 0] - [size // 2 + 1, (size + 1) // 2]].mean(0)
    change[count > 0] = middle - 4 * np.flatnonzero(count)
    change, count = change.reshape(shape), count.reshape(shape)
    # The troughs of other spots lower the median everywhere, as the farthest rings show.
    change = (change - np.median(change[:, -6:])) * count / (count + 10)

    planes = (np.arange(len(psf.rings)) - len(psf.rings) // 2) / ROWS_PER_PLANE
    rings = psf.rings + np.array([np.interp(planes, knots, one) for one in change.T]).T
    # A molecule's height, size and z are those of its peak, so the peak is left as it is.
    core = np.clip(_CORE + 1 - np.arange(_RINGS), 0, 2) / 2
    rings -= np.outer(np.maximum(1 - np.abs(planes) / step, 0), core * rings[len(rings) // 2])
    rings += np.outer(rings[::-1, 0] - rings[:, 0], core) / 2
    largest = np.abs(rings).max(1, keepdims=True)
    rings *= np.clip(2 * largest / _LEAST_CORRECTION - 2, 0, 1)
    used = np.flatnonzero(np.abs(rings[:, :-1]).max(0) > _LEAST_CORRECTION / 4)
    reach = int(used.max(initial=-1) + 1)
    rings[:, reach:] = 0
    return psf._replace(rings=rings.astype(np.float32), reach=reach)
