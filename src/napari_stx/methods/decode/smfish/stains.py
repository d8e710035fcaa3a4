"""Images that were given as spots, and show a nuclear stain."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress

import cv2
import numpy as np

from napari_stx.methods.decode.smfish.calibration import ENOUGH, on_sample
from napari_stx.methods.decode.smfish.detection import read_filled
from napari_stx.model.checks import Remedy
from napari_stx.model.experiment import Experiment, Image, Tile
from napari_stx.model.tasks import Arrays
from napari_stx.model.work import current, passed, put_right, stop
from napari_stx.numerics.otsu import otsu_threshold
from napari_stx.numerics.windows import Window

_CHECK = "stain_as_spots"


def find_stains(experiment: Experiment) -> list[Image]:
    """The signal images to leave out: bright, convex bodies that are not made of spots.

    The limits were set on the labelled nuclei and the real spots of the benchmarks.
    """
    if experiment.with_role("nuclei"):
        _check_swaps(experiment)
        return []
    images = experiment.signal
    by_channel = _stained(experiment, images).reshape(len(experiment.rounds), -1)
    found = list(compress(images, (by_channel | (by_channel.mean(0) > 0.7)).ravel()))
    if not found:
        passed(_CHECK, "No image of spots looks like a nuclear stain.")
        return []
    whole = [c for c in experiment.channels if all(i in found for i in images if i.channel == c)]
    names = [*whole, *(f"{i.round}/{i.channel}" for i in found if i.channel not in whole)]
    evidence = f"{', '.join(names)} shows smooth, round bodies and no spots, like a nuclear stain."
    flag = f"add {','.join(f'{name}=nuclei' for name in names)} to --channels"
    if _CHECK in current().accepted or len(found) == len(images):
        lone = len(experiment.images) == 1
        remedy = Remedy("It is the nuclear stain", {"channels": "nuclei"}) if lone else None
        stop(
            _CHECK,
            f"{evidence} If it is one, {'give --channels nuclei' if lone else flag}.",
            remedy,
        )
        return []
    put_right(
        _CHECK,
        f"{evidence} It is left out. To find cells with it, {flag}; to count it as a gene, use "
        f"--accept {_CHECK}.",
    )
    return found


def _stained(experiment: Experiment, images: Sequence[Image]) -> np.ndarray:
    totals = on_sample(experiment, _measure, "Looking for stains", images)["bodies"].sum(0)
    area, convex, spots, repeated = totals.T
    return (convex > 0.5 * area) & ((spots < 5e-4 * area) | (repeated > 0.8 * area))


def _check_swaps(experiment: Experiment) -> None:
    """Stop if a named stain shows no nuclei but spots, and a gene of its round shows nuclei."""
    named = experiment.with_role("nuclei")
    spots = on_sample(experiment, _count_spots, "Looking at stains", named)["spots"].sum(0)
    for stain in compress(named, spots >= ENOUGH):
        genes = [image for image in experiment.signal if image.round == stain.round]
        if not genes or _stained(experiment, [stain])[0]:
            continue
        if any(others := list(_stained(experiment, genes))):
            stop(
                _CHECK,
                f"The image of {genes[others.index(True)]} shows nuclei, and that of {stain} shows "
                "spots. Swap the names of their files or, if all rounds are so, mend --channels.",
            )
            return
    passed(_CHECK, "No nuclear stain has changed places with an image of spots.")


def _count_spots(tile: Tile, window: Window, images: Sequence[Image]) -> Arrays:
    """Peaks that are far sharper than the dips of noise and texture."""
    counts = np.zeros((1, len(images)))
    for index, image in enumerate(images):
        if image in tile.stacks:
            plane = np.nan_to_num(tile.raw(image, window).max(0).astype(np.float32))
            fine = cv2.GaussianBlur(plane, (0, 0), 1.2)
            peaks, dips = _curvature(fine), _curvature(-fine)
            tops = peaks[peaks == cv2.dilate(peaks, np.ones((5, 5), np.uint8))]
            counts[0, index] = np.count_nonzero(tops > 3 * np.quantile(dips[::2, ::2], 0.99))
    return {"spots": counts}


def _measure(tile: Tile, window: Window, images: Sequence[Image]) -> Arrays:
    stack, _ = read_filled(tile, images, window)
    planes = stack.max(1)
    table = np.array([(*_bodies(plane), 0) for plane in planes], float)
    # A stain shows the same detail in every round, and genes do not.
    for channel in {image.channel for image in compress(images, table[:, 1])}:
        same = [i for i, image in enumerate(images) if image.channel == channel]
        detail = [cv2.Laplacian(cv2.GaussianBlur(planes[i], (0, 0), 1.5), -1) for i in same]
        unit = np.array([one.ravel() / (np.linalg.norm(one) + 1e-30) for one in detail])
        table[same, 3] = table[same, 0] * (unit @ unit.T - np.eye(len(same))).max(1)
    return {"bodies": table[None]}


def _bodies(plane: np.ndarray) -> tuple[float, ...]:
    """The area of bright bodies, the part of it that is like nuclei, and the sharp spots.

    All are weighted by the bodies' contrast, so that empty windows count for little.
    """
    fine = cv2.GaussianBlur(plane, (0, 0), 1.2)
    smooth = cv2.morphologyEx(fine, cv2.MORPH_OPEN, np.ones((7, 7), np.uint8))
    inside = smooth > otsu_threshold(np.minimum(smooth, np.quantile(smooth[::3, ::3], 0.99)))
    if inside.all() or not inside.any():
        return 0, 0, 0
    ground = np.median(smooth[~inside])
    contrast = float(np.median(smooth[inside]) - ground)
    # A stain is exposed to stand out, unlike the cells' own glow.
    if contrast < max(4 * smooth[~inside].std(), ground):
        return inside.sum() * contrast**2, 0, 0
    narrow, wide = _curvature(fine), _curvature(cv2.GaussianBlur(plane, (0, 0), 2.4))
    # Noise and texture bend the picture up as often as down, and spots only down.
    dips = _curvature(-fine)
    noise = np.where(inside, *(np.quantile(dips[part], 0.99) for part in (inside, ~inside)))
    peaks = (narrow == cv2.dilate(narrow, np.ones((5, 5), np.uint8))) & (narrow > 3.5 * wide)
    # The rims of nuclei are sharp too, and chromatin has grains of up to a third of their contrast.
    near = cv2.blur(inside.astype(np.float32), (7, 7))
    least = np.select([near > 0.99, near < 0.01], [0.05, 0.02], np.inf) * contrast
    spots = np.count_nonzero(peaks & (narrow > np.maximum(3 * noise, least)))
    outlines = cv2.findContours(inside.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[
        0
    ]
    area, hull = np.array(
        [[cv2.contourArea(c) for c in (o, cv2.convexHull(o))] for o in outlines]
    ).T
    nuclear = (area > 0.75 * hull) & (area > 80) & (area < 0.3 * plane.size)
    return tuple(contrast**2 * np.array([area.sum(), area[nuclear].sum(), spots]))


def _curvature(plane: np.ndarray) -> np.ndarray:
    """How much a plane falls off in the direction in which it falls least: none along an edge."""
    yy, xx, xy = (cv2.Sobel(plane, -1, *order, scale=0.25) for order in ((0, 2), (2, 0), (1, 1)))
    return -(yy + xx) / 2 - np.hypot((yy - xx) / 2, xy)
