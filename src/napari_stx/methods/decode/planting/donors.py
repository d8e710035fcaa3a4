"""Cutting real spots out of a window, free of their background and their neighbours."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from napari_stx.model.tasks import Arrays

from .neighbours import REACH, Optics, pairs_within, positions

_RADIUS = 5.0  # spot widths
_MOST = 48
_CLUTTER = 0.15  # a donor with more is left out, unless most are nearly as bad
# Between these, a donor gives way to its fit. Most simulated amplicons and real ones have less.
_SPOILT = 0.08, 0.16
_CHANCE_TWIN = 0.03  # beyond this, a second call of a spot's word may be a second molecule


class Donor(NamedTuple):
    """One molecule's spots, with their real size, rings, defocus, jitter and shot noise."""

    spots: np.ndarray
    """(its images, z, y, x), each scaled to a reading of 1."""
    first_plane: int
    centre: np.ndarray
    """Its plane, and the centre of its light from the middle of `spots`."""
    amplitude: float
    clutter: float
    """What was not round about its outskirts, against its peak."""


def radius_px(optics: Optics) -> int:
    """How far a donor's pixels reach from its middle."""
    return int(np.ceil(_RADIUS * optics.sigma))


def cut_donors(pixels: np.ndarray, calls: Arrays, rows: np.ndarray, optics: Optics) -> list[Donor]:
    """The most isolated of the calls in `rows`, from aligned (image, z, y, x) pixels.

    A spot that the decoder split must not be passed over, or splitting would go unseen. So calls of
    its own word do not count against it where that word is too rare for them to be molecules.
    """
    word, amplitude, count = calls["word"], calls["amplitude"], len(calls["word"])
    places = optics.in_widths(calls)
    own, other, distance = pairs_within(places, 2 * REACH)
    dz, dy, dx = (places[own] - places[other]).T
    same = word[own] == word[other]
    near = (np.hypot(dy, dx) < _RADIUS) & (np.abs(dz) < _RADIUS + 2)
    kin = np.bincount(own, same & ~near, count) * (_RADIUS / (2 * REACH)) ** 2
    chance = (kin + np.bincount(word)[word] / count * np.mean(calls["crowding"]) / 4) / 2
    twins = np.bincount(own, same & near, count) > 0
    lesser = np.bincount(own, same & near & (amplitude[other] > amplitude[own]), count) > 0
    rows = rows[~(lesser | (twins & (chance > _CHANCE_TWIN)))[rows]]
    # Light is not weighed against the donor's own, which would favour the bright.
    light = np.minimum(amplitude[other], 2) * np.exp(-0.5 * (distance / 3) ** 2) * ~same
    clutter = np.bincount(own, light * optics.shared(word[own], word[other]) ** 2, count)
    # Two molecules of a common gene may also have been called as one.
    rows = rows[np.argsort((clutter + 3 * chance)[rows], kind="stable")]
    rows = rows[: np.clip(len(rows) // 2, 10, _MOST)]
    lit = optics.codes[word[rows]] & (calls["reading"][rows] > 0.4 * amplitude[rows, None])
    weight = lit.sum(1)
    donors = [
        donor
        for count in sorted(set(weight[weight > 1].tolist()))
        for donor in _cut(pixels, calls, rows[weight == count], lit[weight == count], optics)
    ]
    typical = np.median([donor.clutter for donor in donors] or [0])
    return [donor for donor in donors if donor.clutter <= max(2 * typical, _CLUTTER)]


def _cut(
    pixels: np.ndarray, calls: Arrays, rows: np.ndarray, lit: np.ndarray, optics: Optics
) -> list[Donor]:
    """The usable donors among `rows`, which are all `lit` in as many images.

    They are cut at once. Arrays are (donor, image, z, pixel), or some of these axes.
    """
    radius, each = radius_px(optics), np.arange(len(rows))
    place = positions(calls)[rows]
    voxel = np.rint(place).astype(int)
    images = np.nonzero(lit)[1].reshape(len(rows), -1)
    spots, seen, first = _unmixed_patches(pixels, voxel, images, optics)
    spots /= calls["reading"][rows[:, None], images][..., None, None]
    plane, fitted_centre = voxel[:, 0] - first, (place - voxel)[:, 1:].astype(np.float32)
    grid = np.indices((2 * radius + 1,) * 2, np.float32).reshape(2, -1) - radius
    spots = _without_background(spots, grid)
    # What most of its images agree on is the molecule. Neighbours and noise differ between them.
    common = _median(np.moveaxis(spots, 1, -1)) * (seen.mean(1) > 0.5)[..., None]
    focus = common[each, plane]
    centre, usable = _centroids(focus, fitted_centre, grid)
    apart = _distances(centre, grid)
    profile = _radial_profile(common, apart) * np.clip(4 - 4 * apart / radius, 0, 1)[:, None]
    clutter = (focus - profile[each, plane]).std(1, where=apart > 0.6 * radius)
    peak = profile.max((1, 2))
    usable &= (peak > 0) & seen[each, :, plane].all(1)
    peak[~usable] = 1
    profile = _fading_from(plane, profile)[:, None]
    # What noise or a crowd has spoilt is harder to find than a molecule, so the fit stands in.
    own = np.interp(clutter / np.minimum(peak, 1), _SPOILT, (1, 0)).astype(np.float32)
    centre = np.c_[place[:, 0], own[:, None] * centre + (1 - own[:, None]) * fitted_centre]
    dz = np.arange(common.shape[1]) - (place[:, :1] - first[:, None])
    fitted = _gaussian(dz, _distances(fitted_centre, grid), calls["size"][rows], optics)[:, None]
    # A Wiener filter: lumps are kept where the spot stands well above the clutter.
    leeway, own = 0.6 * profile, own[:, None, None, None]
    lumps = own * leeway**2 / (leeway**2 + clutter[:, None, None, None] ** 2 + 1e-12)
    spots = np.clip(spots - profile, -leeway, leeway) * seen[..., None] * lumps
    spots += own * profile + (1 - own) * fitted
    spots = spots.reshape(*seen.shape, 2 * radius + 1, -1)
    amplitude, clutter = calls["amplitude"][rows], clutter / peak
    return [
        Donor(spots[i], int(first[i]), centre[i], float(amplitude[i]), float(clutter[i]))
        for i in each[usable]
    ]


def _unmixed_patches(
    pixels: np.ndarray, voxels: np.ndarray, images: np.ndarray, optics: Optics
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The light of (donor, image) `images` around `voxels`; which planes count; and the first."""
    radius, depth = radius_px(optics), int(np.ceil(_RADIUS * optics.sigma_z))
    planes = min(2 * depth + 1, pixels.shape[1])
    first = np.clip(voxels[:, 0] - depth, 0, pixels.shape[1] - planes)
    unmixing = np.linalg.pinv(optics.mixing).astype(np.float32)
    light = np.empty((*images.shape, planes, (2 * radius + 1) ** 2), np.float32)
    near = np.abs(first[:, None] + np.arange(planes) - voxels[:, :1]) <= depth
    seen = np.repeat(near[:, None], images.shape[1], 1)
    for i, (z, y, x) in enumerate(np.c_[first, voxels[:, 1:] - radius].tolist()):
        raw = pixels[:, z : z + planes, y : y + 2 * radius + 1, x : x + 2 * radius + 1].copy()
        if (gaps := np.isnan(raw)).any():
            raw[gaps] = 0
            seen[i] &= ~gaps[images[i]].any((2, 3))
        light[i].reshape(images.shape[1], -1)[:] = unmixing[images[i]] @ raw.reshape(len(raw), -1)
    return light, seen, first


def _median(values: np.ndarray) -> np.ndarray:
    """Along the last axis. Where that is short, a sort is several times as fast as `np.median`."""
    ranked, count = np.sort(values), values.shape[-1]
    return (ranked[..., count // 2] + ranked[..., (count - 1) // 2]) / 2


def _distances(centres: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """(donor, pixel), from (donor, 2) centres to (2, pixel) offsets."""
    return np.sqrt((grid[0] - centres[:, :1]) ** 2 + (grid[1] - centres[:, 1:]) ** 2)


def _centroids(
    focus: np.ndarray, centre: np.ndarray, grid: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The middle of each (donor, pixel) spot's core, by mean shift; and whether it has one."""
    radius, shines = grid.max(), np.ones(len(focus), bool)
    for _ in range(3):
        apart = _distances(centre, grid)
        top = focus.max(1, where=apart < 0.4 * radius, initial=-np.inf, keepdims=True)
        core = np.maximum(focus - 0.2 * top, 0) * np.exp(-0.5 * (apart / (0.5 * radius)) ** 2)
        shines &= core.any(1)
        centre = core @ grid.T / np.maximum(core.sum(1, keepdims=True), 1e-30)
    return centre, shines


def _gaussian(dz: np.ndarray, apart: np.ndarray, size: np.ndarray, optics: Optics) -> np.ndarray:
    """Spots of height 1 and of calls' `size`, at (donor, z) and (donor, pixel) distances."""
    variance = optics.sigma**2 * np.maximum(1 + 1.8 * np.expm1(size), 0.4)  # size is filtered
    down = np.exp(-0.5 * (dz / (optics.sigma_z or 1)) ** 2)
    return (down[..., None] * np.exp(-0.5 * apart**2 / variance[:, None])[:, None]).astype("f4")


def _fading_from(plane: np.ndarray, profile: np.ndarray) -> np.ndarray:
    """The profile, dimmed where its peak rises again away from `plane`, as for another molecule."""
    peaks, dz = profile.max(2), np.arange(profile.shape[1]) - plane[:, None]
    most = np.minimum(peaks, 1.2 * peaks[dz == 0][:, None])
    above = np.minimum.accumulate(np.where(dz > 0, most, np.inf), 1)
    below = np.minimum.accumulate(np.where(dz < 0, most, np.inf)[:, ::-1], 1)[:, ::-1]
    most = np.minimum(most, np.minimum(above, below))
    return profile * (most / np.maximum(peaks, 1e-12))[..., None]


def _without_background(patches: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """(..., pixel) at (2, pixel) offsets, less the sloping plane that their rim lies on."""
    outer = np.hypot(*grid) > 0.85 * grid.max()
    rim = patches.reshape(-1, len(outer)).compress(outer, 1)
    level = _median(rim)[:, None]
    rim -= level
    limit = 2 * _median(np.abs(rim))[:, None]
    slopes = rim.clip(-limit, limit) @ grid[:, outer].T / (grid[:, outer] ** 2).sum(1)
    return patches - (slopes @ grid + level).reshape(patches.shape)


def _radial_profile(planes: np.ndarray, apart: np.ndarray) -> np.ndarray:
    """(donor, z, pixel) with each pixel at the median of its ring, and none below 0."""
    ring = np.rint(2 * np.log2(1 + apart)).astype(int)  # wider as the light gets fainter
    # One sort ranks the pixels within every ring, once the rings' values are moved apart.
    planes, apart_by = planes.swapaxes(0, 1), 2.0 * float(np.ptp(planes)) + 1
    ranked = np.sort(planes + apart_by * ring) - apart_by * np.sort(ring)
    ranked = ranked.reshape(len(planes), -1)
    # From here on, the rings of all donors stand in one row.
    donor, rings = np.arange(len(ring))[:, None], ring.max() + 1
    ring, far = (ring + rings * donor).ravel(), 1e9 * donor
    size = np.bincount(ring)
    radii = np.bincount(ring, (apart + far).ravel())[size > 0] / size[size > 0]
    end, size = np.cumsum(size)[size > 0], size[size > 0]
    levels = (ranked[:, end - size // 2 - 1] + ranked[:, end - (size + 1) // 2]).clip(0) / 2
    # Inside a donor's first ring, the last ring of the one before is too far off to count.
    profile = [np.interp(apart + far, radii, level) for level in levels]
    return np.stack(profile, axis=1, dtype=np.float32)
