"""Spots and what is mistaken for them, through random optics, for training.

Lengths are pixels and planes, and seven molecules in ten are lower than one.
"""

from __future__ import annotations

from typing import NamedTuple

import cv2
import numpy as np
from scipy import special

from napari_stx.model.jit import kernel
from napari_stx.simulate.textures import (
    fibres,
    fractal_noise,
    grains,
    log_uniform,
    patches,
    smooth_noise,
)

# The point spread function is tabled in these steps of its sigmas, across and along the axis.
_RADII, _DEFOCUS = np.arange(0, 9, 0.1), np.arange(-7, 7.01, 0.2)


class Spots(NamedTuple):
    """(z, y, x) light without noise, and its points of light."""

    light: np.ndarray
    places: np.ndarray
    """Rows of z, y, x, and 1 for a molecule that a person would click or 0 for a stray probe."""
    sigma: float


def spot_field(rng: np.random.Generator, side: int, planes: int) -> Spots:
    """Sparse or crowded molecules, with the faint spots of stray probes among them.

    One plane is a projection, or a plane of a thick sample with molecules out of focus.
    """
    sigma, sigma_z = log_uniform(rng, 0.7, 2.4), log_uniform(rng, 0.3, 2.1)
    thick = planes > 1 or rng.random() < 0.35
    beyond = rng.uniform(0, 5) * sigma_z if thick else rng.uniform(0, 0.8) * sigma_z
    span = planes - 1 + 2 * beyond
    layers = max(1, span / (3.5 * sigma_z))
    count = int(log_uniform(rng, 0.0008, 0.06) * layers * (side / sigma) ** 2) + 1
    places = _scattered(rng, side, count, sigma)
    count = len(places)
    amplicons = rng.random() < 0.25
    heights = rng.lognormal(0, rng.uniform(*((0.35, 0.75) if amplicons else (0.15, 0.5))), count)
    widths = rng.lognormal(0, rng.uniform(*((0.1, 0.28) if amplicons else (0.01, 0.08))), count)
    if amplicons:
        widths *= heights ** rng.uniform(0, 0.25)
    if sigma < 1.6 and rng.random() < 0.15:
        widths *= np.where(rng.random(count) < rng.uniform(0.1, 0.4), rng.uniform(1.5, 2.6), 1)
    sites = rng.random(count) < 0.03 * rng.random() ** 2
    heights[sites] *= rng.uniform(2, 12, sites.sum())
    widths[sites] *= rng.uniform(1, 1.5, sites.sum())
    strays = int(min(count * log_uniform(rng, 0.7, 10), 0.1 * layers * (side / sigma) ** 2))
    strays *= rng.random() < 0.6
    faint = rng.lognormal(np.log(rng.uniform(0.08, 0.33)), rng.uniform(0.3, 0.5), strays)
    everything = np.c_[
        rng.uniform(-beyond, planes - 1 + beyond, count + strays),
        np.r_[places, rng.uniform(0, side, (strays, 2))],
        np.r_[heights, faint],
        sigma * np.r_[widths, rng.lognormal(0, 0.15, strays)],
        np.exp(rng.normal(0, 0.03 + (0.12 if amplicons else 0.05) * rng.random(), count + strays)),
        rng.uniform(0, np.pi, count + strays),
    ]
    spread = _point_spread(rng)
    light = np.zeros((planes, side, side), np.float32)
    _draw(light, everything, spread, sigma_z)
    z = everything[:, 0].clip(0, planes - 1)
    sharpness = np.interp((np.rint(z) - everything[:, 0]) / sigma_z, _DEFOCUS, spread[:, 0])
    shown = everything[:, 3] * sharpness
    seen = (sharpness > 0.35) & (shown > 0.13)
    molecule = seen & (shown > 0.2) & (np.arange(len(z)) < count)
    usual = np.quantile(shown[molecule], 0.7) if molecule.any() else 1
    return Spots(light / np.float32(usual), np.c_[z, everything[:, 1:3], molecule][seen], sigma)


def _scattered(rng: np.random.Generator, side: int, count: int, sigma: float) -> np.ndarray:
    """(y, x) places: even, gathered in cells, or with one cell that is packed."""
    places = rng.uniform(-2, side + 1, (count, 2))
    if rng.random() < 0.5:
        cells = patches(rng, (side + 4, side + 4), 20) + log_uniform(rng, 0.01, 0.3)
        places = places[rng.random(count) < cells[tuple(places.astype(int).T + 2)]]
    if rng.random() < 0.12:
        radius = log_uniform(rng, 4, 40)
        count = int(log_uniform(rng, 0.04, 0.3) * np.pi * (radius / sigma) ** 2)
        disc = radius * np.sqrt(rng.random(count)) * np.exp(2j * np.pi * rng.random(count))
        places = np.r_[places, rng.uniform(0, side, 2) + np.c_[disc.real, disc.imag]]
    return places


def _point_spread(rng: np.random.Generator) -> np.ndarray:
    """A (defocus, radius) table with a top of one: Gaussian, confocal or widefield.

    The last two are Born and Wolf's scalar model, with spherical aberration.
    """
    kind = rng.random()
    if kind < 0.25:
        return np.exp(-0.5 * (_DEFOCUS[:, None] ** 2 + _RADII**2))
    power = 2 if kind < 0.45 else 1
    pupil = (np.arange(48) + 0.5) / 48
    aberration = rng.normal(0, 0.35) * 6 * (pupil**4 - pupil**2)
    # These factors make the sigmas of the nearest Gaussian one.
    phase = 2.35 * _DEFOCUS[:, None] / power**0.5 * pupil**2 + aberration
    field = (np.exp(1j * phase) * pupil) @ special.j0(1.35 / power**0.5 * np.outer(pupil, _RADII))
    spread = np.abs(field) ** (2 * power)
    spread = spread / spread.max()
    halo = log_uniform(rng, 0.005, 0.15) * np.exp(-0.5 * (_RADII / rng.uniform(1.8, 3.5)) ** 2)
    spread += halo * np.exp(-0.5 * (_DEFOCUS[:, None] / 3) ** 2)
    return spread / spread.max() * np.clip((_RADII[-1] - _RADII) / 3, 0, 1)


@kernel(fastmath=True)
def _draw(light: np.ndarray, spots: np.ndarray, spread: np.ndarray, sigma_z: float) -> None:
    """Add rows of (z, y, x, height, sigma, stretch, angle) to a (z, y, x) stack."""
    for z, y, x, height, sigma, stretch, angle in spots:
        cos, sin, reach = np.cos(angle), np.sin(angle), (9 if height > 0.4 else 5) * sigma
        for i in range(max(0, int(y - reach)), min(light.shape[1], int(y + reach) + 1)):
            for j in range(max(0, int(x - reach)), min(light.shape[2], int(x + reach) + 1)):
                along, across = cos * (i - y) + sin * (j - x), cos * (j - x) - sin * (i - y)
                at = np.sqrt((along / stretch) ** 2 + (across * stretch) ** 2) / sigma * 10
                ring = int(at)
                if ring + 1 >= spread.shape[1]:
                    continue
                for k in range(light.shape[0]):
                    row = min(max(int((k - z) / sigma_z * 5 + 35.5), 0), spread.shape[0] - 1)
                    low, high = spread[row, ring], spread[row, ring + 1]
                    light[k, i, j] += height * (low + (at - ring) * (high - low))


def structures(rng: np.random.Generator, side: int) -> np.ndarray:
    """A flat picture of one kind of autofluorescence, with a contrast near one."""
    shape, kind = (side, side), rng.integers(8)
    if kind == 7:  # grainy tissue
        grain = smooth_noise(rng, shape, log_uniform(rng, 0.9, 2.5))
        grain = np.exp(float(rng.uniform(0.2, 0.5)) * grain) * patches(rng, shape, 20)
        return 0.2 * cv2.GaussianBlur(grain, (0, 0), 0.7)
    if kind == 0:  # mottled tissue
        mottle = fractal_noise(rng, shape, log_uniform(rng, 1.2, 4), log_uniform(rng, 5, 25))
        return 0.6 * np.exp(float(rng.uniform(0.2, 0.6)) * mottle)
    if kind == 1:  # membranes and the rims of cells
        contour = fractal_noise(rng, shape, log_uniform(rng, 2, 6), log_uniform(rng, 6, 20))
        lines = np.exp(-np.square(contour / log_uniform(rng, 0.08, 0.5)).clip(0, 30))
        return _beaded(rng, cv2.GaussianBlur(lines, (0, 0), rng.uniform(0.8, 1.8)))
    if kind == 2:
        return _beaded(
            rng, fibres(rng, shape, int(log_uniform(rng, 1, 16)), log_uniform(rng, 0.9, 3.5))
        )
    if kind == 3:  # the edges of tissue, cells and folds
        edged = cv2.GaussianBlur(patches(rng, shape, log_uniform(rng, 12, 50)), (0, 0), 1.0)
        return _beaded(rng, edged)
    if kind == 4:  # blobs
        sigma = log_uniform(rng, 3, 9)
        blobs = grains(rng, shape, int(log_uniform(rng, 1, 12)), sigma)
        blobs = blobs * np.exp(0.3 * smooth_noise(rng, shape, sigma)) - float(rng.uniform(0.2, 0.4))
        blobs = np.clip(blobs * log_uniform(rng, 1, 8), 0, 1)
        return 2 * _beaded(rng, cv2.GaussianBlur(blobs, (0, 0), rng.uniform(1.2, 2.5)))
    if kind == 5:  # short, drawn-out flecks
        flecks = smooth_noise(rng, shape, (log_uniform(rng, 1.3, 2.5), log_uniform(rng, 5, 10)))
        turn = cv2.getRotationMatrix2D((side / 2, side / 2), rng.uniform(0, 180), 1)
        flecks = cv2.warpAffine(flecks, turn, shape, borderMode=cv2.BORDER_REFLECT)
        return _beaded(
            rng, cv2.GaussianBlur((flecks - float(rng.uniform(0.5, 2))).clip(0), (0, 0), 1)
        )
    return grains(rng, shape, int(log_uniform(rng, 2, 40)), log_uniform(rng, 4.5, 10))


def _beaded(rng: np.random.Generator, picture: np.ndarray) -> np.ndarray:
    beads = smooth_noise(rng, picture.shape, log_uniform(rng, 1.3, 6))
    return picture * np.exp(log_uniform(rng, 0.04, 0.4) * beads)
