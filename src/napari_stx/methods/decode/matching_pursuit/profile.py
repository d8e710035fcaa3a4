"""The spot's shape: a Gaussian, corrected by what it leaves around clear calls."""

from __future__ import annotations

import numpy as np

from napari_stx.model.tasks import Arrays

from .state import RING_STEP, ROWS_PER_PLANE, FilteredPSF

LEFTOVERS = "left", "dz", "ring", "brightness"

_RINGS = 26  # as far as about nine spot widths
_CORE = 3  # rings that, in focus, are left to a molecule's own height and size
_PROBES = 128  # voxels around each call
_MOST_CALLS = 1500
_FEWEST_CALLS = 15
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
    """What the fit left at some voxels around the brighter half of the calls.

    ``left`` is (call, voxel), as a share of the call's height, which is its ``brightness``.
    ``dz`` and ``ring`` are the voxel's.
    """
    rows = np.argsort(-calls["amplitude"], kind="stable")
    rows = rows[: min((len(rows) + 1) // 2, _MOST_CALLS)]
    word, probe = calls["word"][rows], np.arange(_PROBES, dtype=np.float32)
    step = RING_STEP * np.sqrt(psf.inner * np.exp(calls["size"][rows, None]), dtype=np.float32)
    turn, radius = 2.4 * probe, step * (probe * (_RINGS - 1) / (_PROBES - 1))  # the golden angle
    down = (np.arange(_PROBES) + word[:, None]) % (2 * psf.depth + 1) - psf.depth
    offsets = down.astype(np.float32), radius * np.sin(turn), radius * np.cos(turn)
    voxel, inside, apart = np.zeros(down.shape, np.intp), np.ones(down.shape, bool), []
    for axis, offset, length in zip("zyx", offsets, residual.shape[1:], strict=True):
        centre = calls[axis][rows, None].astype(np.float32)
        at = np.rint(centre + offset)
        inside &= (at >= 0) & (at < length)
        voxel = voxel * length + at.astype(np.intp)
        apart.append(at - centre)
    lit = np.fmax(calls["reading"][rows], 0) * codes.reshape(len(codes), -1)[word]
    lit /= np.maximum((lit**2).sum(1, keepdims=True), 1e-6)
    left = np.where(inside, np.float32(0), np.float32("nan"))
    for image in np.argsort(-lit).T[: np.count_nonzero(lit, axis=1).max(initial=0), :, None]:
        weight = np.take_along_axis(lit, image, 1)
        values = residual.take(image * residual[0].size + voxel, mode="clip")
        np.add(left, weight * values, out=left, where=weight > 0)
    ring = np.sqrt(apart[1] ** 2 + apart[2] ** 2) / step
    return dict(zip(LEFTOVERS, (left, apart[0], ring, calls["amplitude"][rows]), strict=True))


def refit_profile(psf: FilteredPSF, around: Arrays) -> FilteredPSF:
    """Add to `rings` the median of the brightest calls' `leftovers`, by radius and defocus."""
    if len(around["left"]) < _FEWEST_CALLS:
        return psf
    bright = np.argsort(-around["brightness"], kind="stable")[:_MOST_CALLS]
    left, dz, ring = (around[name][bright] for name in ("left", "dz", "ring"))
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
    middle = ranked.take(end[count > 0] - np.array([size // 2 + 1, (size + 1) // 2])).mean(0)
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
