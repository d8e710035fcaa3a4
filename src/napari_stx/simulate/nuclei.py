"""Nuclear stains of every kind, with their labels, for training.

Each call draws another tissue and another microscope: loose or packed nuclei, round or spindly,
smooth or clumped, with the glow of those that are out of focus. Lengths are pixels.
"""

from __future__ import annotations

from typing import NamedTuple

import cv2
import numpy as np
from scipy import fft, special

from napari_stx.simulate.textures import log_uniform, patches, smooth_noise


class Stain(NamedTuple):
    """(z, y, x) light without noise, and the nuclei that a person would draw on it."""

    pixels: np.ndarray
    labels: np.ndarray
    depth: float
    """How many pixels apart the planes lie."""


def flat_stain(rng: np.random.Generator, side: int, width: float) -> Stain:
    """One layer of nuclei about `width` wide, some blurred, over the glow of deeper ones."""
    shape = 1, side, side
    blurs = log_uniform(rng, 0.012, 0.06), log_uniform(rng, 0.04, 0.11)
    labels, light = _nuclei(rng, shape, width, 1.0, 0.02 + 1.3 * blurs[0])
    sharp, soft = (cv2.GaussianBlur(light[0], (0, 0), max(0.4, width * by)) for by in blurs)
    blurred = np.clip(smooth_noise(rng, shape[1:], 2 * width) + float(rng.uniform(-2, 0.5)), 0, 1)
    pixels = sharp + blurred * (soft - sharp)
    for sigma, most in ((0.2, 0.8), (0.7, 1.2)):
        glow = cv2.GaussianBlur(light[0], (0, 0), min(sigma * width, 30))
        pixels += float(rng.random() ** 3 * most) * glow
    if rng.random() < 0.5:
        deeper = np.rot90(light[0], int(rng.integers(1, 4))).copy()
        deeper = cv2.GaussianBlur(deeper, (0, 0), min(width * rng.uniform(0.22, 0.5), 40))
        pixels += float(rng.uniform(0.1, 0.9)) * deeper
    return Stain(pixels[None], labels, 1.0)


def deep_stain(rng: np.random.Generator, side: int, width: float) -> Stain:
    """A widefield or confocal stack through a section, a culture or an embryo."""
    confocal = rng.random() < 0.45
    # Focusing from one medium into another stretches the axis, most in deep confocal stacks.
    stretch = log_uniform(rng, 1, 1.9) if confocal else log_uniform(rng, 0.9, 1.15)
    step, layers = width / 14, int(rng.integers(12, 38))
    section = width * log_uniform(rng, 0.035, 0.3) if confocal else None
    # A thick optical section shows a nucleus while any of it is within, and people draw it so.
    blur = max((section or 0) / width - 0.07, 0)
    labels, light = _nuclei(rng, (layers, side, side), width, step / stretch, min(1.2 * blur, 0.13))
    stride = int(rng.choice([1, 1, 1, 2, 2, 3, 4]))
    cut = rng.random() < 0.6  # by the knife; or else the stack ends within thicker tissue
    first, last = rng.integers(-4, 3, 2) if cut else rng.integers(0, layers // 3, 2)
    focus = np.arange(first, layers - last, stride)
    pixels = _imaged(rng, light, focus, step, width, section)
    for _ in range(int(rng.random() + 1.7 * blur * width / step)):
        ends = np.pad(labels, [(1, 1), (0, 0), (0, 0)])
        labels = np.where(labels > 0, labels, np.maximum(ends[2:], ends[:-2]))
    within = (focus >= 0) & (focus < layers)
    return Stain(pixels, labels[focus.clip(0, layers - 1)] * within[:, None, None], stride * step)


def projected_stain(rng: np.random.Generator, side: int, width: float) -> Stain:
    """The maximum projection of a thin section, in which nuclei overlap and some are only caps."""
    step = width / 8
    layers = int(rng.integers(3, 11))
    section = width * log_uniform(rng, 0.04, 0.2) if rng.random() < 0.45 else None
    labels, light = _nuclei(rng, (layers, side, side), width, step, 0.04)
    pixels = _imaged(rng, light, np.arange(layers), step, width, section).max(0)
    totals = np.bincount(labels.ravel(), light.ravel())
    totals[0] = 0
    above = np.take_along_axis(labels, totals[labels].argmax(0)[None], 0)
    widest = np.max([np.bincount(plane.ravel(), minlength=len(totals)) for plane in labels], 0)
    shown = np.bincount(above.ravel(), minlength=len(totals))
    visible = (shown > 0.35 * widest) & (shown > 0.08 * width**2)
    return Stain(pixels[None], above * visible[above], 1.0)


def _imaged(
    rng: np.random.Generator,
    light: np.ndarray,
    focus: np.ndarray,
    step: float,
    width: float,
    section: float | None,
) -> np.ndarray:
    """Each layer's light is spread over a disc that grows with its distance from the focus.

    A widefield microscope keeps all of that light, and a pinhole little beyond `section`, the
    sigma of its optical section.
    """
    side = light.shape[1]
    padded = fft.next_fast_len(side + int(width), real=True)
    frequency = np.hypot(fft.fftfreq(padded)[:, None], fft.rfftfreq(padded))
    ring, rings = np.rint(frequency * 400).astype(int), np.arange(285) / 400
    reach = len(light) + 6
    defocus = np.arange(-reach, reach + 1)[:, None] * step
    cone = log_uniform(rng, *((0.08, 0.6) if section else (0.55, 2.4)))
    cone *= 1 + rng.uniform(-0.3, 0.3) * np.sign(defocus)
    phase = 2 * np.pi * rings * cone * np.abs(defocus) + 1e-6
    disc = rng.random()
    transfer = disc * 2 * special.j1(phase) / phase + (1 - disc) * np.exp(-(phase**2) / 8)
    transfer *= np.exp(-2 * (np.pi * rings * max(0.35, width * log_uniform(rng, 0.012, 0.05))) ** 2)
    if section:
        tails = log_uniform(rng, 0.02, 0.6) / (1 + np.abs(defocus) / section)
        transfer *= np.exp(-0.5 * (defocus / section) ** 2) + tails
    transfer[np.abs(transfer) < 1e-6] = 0
    margin = (padded - side) // 2
    margins = [(0, 0), *[(margin, padded - side - margin)] * 2]
    spectra = fft.rfft2(np.pad(light, margins, mode="reflect"))
    kernel, layers = transfer.astype(np.float32)[:, ring], np.arange(len(light))
    seen = [np.einsum("zyx,zyx->yx", spectra, kernel[layers - z + reach]) for z in focus]
    pixels = fft.irfft2(np.array(seen), (padded, padded))
    fading = np.exp(np.linspace(0, rng.normal(0, 0.4), len(focus), dtype=np.float32))
    return pixels[:, margin : margin + side, margin : margin + side].clip(0) * fading[:, None, None]


def _nuclei(
    rng: np.random.Generator, shape: tuple[int, int, int], width: float, step: float, margin: float
) -> tuple[np.ndarray, np.ndarray]:
    """Labels and dye. Where nuclei meet they are squeezed, with a dark seam or a bright overlap.

    People draw around the blur of an edge, so labels reach `margin` radii beyond the dye.
    """
    spacing = np.array([step, 1, 1])
    centres, inverses = _ellipsoids(rng, shape, width, step)
    bend = np.stack([smooth_noise(rng, shape, 0.25 * width / spacing) for _ in range(2)])
    bend *= width * log_uniform(rng, 0.015, 0.1)
    labels = np.zeros(shape, np.int32)
    nearest, second = np.full((2, *shape), 9, np.float32)
    for label, (centre, inverse) in enumerate(zip(centres, inverses, strict=True), 1):
        reach = 1.2 * np.linalg.norm(np.linalg.inv(inverse), axis=1) + 0.15 * width
        low, high = (np.ceil((centre + by) / spacing).clip(0, shape) for by in (-reach, reach))
        box = tuple(map(slice, low.astype(int), high.astype(int)))
        offset = np.indices((high - low).astype(int), np.float32)
        offset = ((offset.T + low) * spacing - centre).T.astype(np.float32)
        offset[1:] += bend[:, *box]
        radius = np.sqrt(np.square(np.tensordot(inverse.astype(np.float32), offset, 1)).sum(0))
        labels[box][(radius < nearest[box]) & (radius < 1 + margin)] = label
        second[box] = np.minimum(second[box], np.maximum(radius, nearest[box]))
        nearest[box] = np.minimum(nearest[box], radius)
    light = _chromatin(rng, labels * (nearest < 1), nearest, width / spacing)
    if rng.random() < 0.75:
        seam = np.exp(-(((second - nearest) / log_uniform(rng, 0.08, 0.3)) ** 2).clip(0, 20))
        light *= 1 - float(rng.uniform(0.15, 0.9)) * seam
    else:
        light *= 1 + float(rng.uniform(0.2, 0.9)) * (second < 1)
    if rng.random() < 0.4:  # the cytoplasm takes up some dye
        body = np.clip((float(rng.uniform(1.2, 1.6)) - nearest) * 3, 0, 1) * (nearest >= 1)
        light += log_uniform(rng, 0.02, 0.25) * body
    return labels, light


def _ellipsoids(
    rng: np.random.Generator, shape: tuple[int, int, int], width: float, step: float
) -> tuple[np.ndarray, np.ndarray]:
    """(nuclei, 3) centres, and (nuclei, 3, 3) matrices that map each nucleus onto a unit ball."""
    flat, side, thickness = shape[0] == 1, shape[1], shape[0] * step
    culture = not flat and rng.random() < 0.3
    height = log_uniform(rng, 0.3, 1) if culture else log_uniform(rng, 0.65, 1.4)
    layers = 1 if flat or culture else 0.5 + thickness / (width * height)
    tries = log_uniform(rng, 0.12, 1) if rng.random() < 0.3 else log_uniform(rng, 1, 6)
    tries *= 0.3 if not flat and tries < 1 else 1
    count = int(tries * layers * (side / width + 1) ** 2) + 1
    radius = width / 2 * rng.lognormal(0, rng.uniform(0.06, 0.3), count)
    radius *= np.where(rng.random(count) < 0.1 * rng.random(), rng.uniform(0.5, 1.8, count), 1)
    stretch = 1 + rng.exponential(log_uniform(rng, 0.1, 1.1), count).clip(0, 3.5)
    axes = radius[:, None] * np.c_[height * stretch**-0.25, stretch**0.5, stretch**-0.5]
    centres = rng.uniform(-0.3 * width, side + 0.3 * width, (count, 3))
    centres[:, 0] = rng.uniform(-0.2, 1.2, count) * thickness
    if flat or culture:
        middle = rng.uniform(0.3, 0.7) * thickness + rng.normal(0, 0.08 * width, count)
        centres[:, 0] = 0 if flat else middle
    y, x = centres[:, 1:].clip(0, side - 1).astype(int).T
    turn = smooth_noise(rng, shape[1:], 4 * width)[y, x] + rng.uniform(0, np.pi)
    turn += rng.normal(0, log_uniform(rng, 0.1, 3), count)
    tilt = rng.normal(0, 0 if flat or culture else 0.4, count)
    inverses = _rotations(tilt, (0, 1)) @ _rotations(turn, (1, 2)) / axes[:, :, None]
    wanted = patches(rng, shape[1:], 2.5 * width)[y, x] + 0.05 if rng.random() < 0.5 else 1
    # The gap between two nuclei, as a share of what it would be if they just touched.
    apart = np.linalg.norm((centres - centres[:, None]) @ inverses.transpose(0, 2, 1), axis=2)
    clash = apart * apart.T < rng.uniform(0.62, 1.05) * (apart + apart.T)
    kept = np.zeros(count, bool)
    for index in np.flatnonzero(rng.random(count) < wanted):
        kept[index] = not clash[index, kept].any()
    return centres[kept], inverses[kept]


def _rotations(angles: np.ndarray, axes: tuple[int, int]) -> np.ndarray:
    matrices, (a, b) = np.tile(np.eye(3), (len(angles), 1, 1)), axes
    matrices[:, a, a] = matrices[:, b, b] = np.cos(angles)
    matrices[:, a, b], matrices[:, b, a] = np.sin(angles), -np.sin(angles)
    return matrices


def _chromatin(
    rng: np.random.Generator, labels: np.ndarray, radius: np.ndarray, width: np.ndarray
) -> np.ndarray:
    """The dye in each nucleus: grain, chromocentres, dark nucleoli, and a rim or a dome."""

    def each(spread: float, usual: float) -> np.ndarray:
        return (usual * rng.lognormal(0, spread, labels.max() + 1)).astype(np.float32)[labels]

    def noise(low: float, high: float) -> np.ndarray:
        return smooth_noise(rng, labels.shape, width * log_uniform(rng, low, high))

    light = each(rng.uniform(0.1, 0.6), 1) * (labels > 0)
    light *= np.exp(each(0.3, log_uniform(rng, 0.04, 0.35)) * noise(0.015, 0.08))
    light *= np.exp(log_uniform(rng, 0.03, 0.22) * noise(0.12, 0.3))
    if rng.random() < 0.5:
        clumps = np.clip(2 * (noise(0.035, 0.09) - float(rng.uniform(1.1, 1.9))), 0, 1)
        light *= 1 + each(0.5, log_uniform(rng, 0.4, 3)) * clumps
    if rng.random() < 0.5:
        holes = np.clip(2 * (noise(0.07, 0.14) - float(rng.uniform(0.8, 1.6))), 0, 1)
        light *= 1 - float(rng.uniform(0.3, 0.85)) * holes * np.clip(4 * (0.85 - radius), 0, 1)
    if rng.random() < 0.3:  # some are vesicular: hollow, with their chromatin at the rim
        hollow = (rng.random(labels.max() + 1) < rng.uniform(0.2, 0.9))[labels]
        void = np.clip(1.5 * (noise(0.08, 0.25) + float(rng.uniform(0, 1.5))), 0, 1)
        void *= np.clip(6 * (float(rng.uniform(0.7, 0.9)) - radius), 0, 1)
        light *= 1 - float(rng.uniform(0.6, 0.97)) * void * hollow
    inside = radius.clip(0, 1)
    if rng.random() < 0.35:
        light *= 1 + each(0.6, log_uniform(rng, 0.2, 2)) * inside ** float(rng.uniform(3, 10))
    elif len(labels) == 1:
        light *= (1 - float(rng.uniform(0, 0.85)) * inside**2) ** 0.5
    return light
