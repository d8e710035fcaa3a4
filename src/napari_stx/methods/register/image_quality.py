"""The verdict on each tile's images: which failed, wholly or in part, and are not measured."""

from __future__ import annotations

import warnings
import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import Literal

import cv2
import numpy as np

from napari_stx.methods.register.affine_model import AffineModel
from napari_stx.methods.register.features import Features, shrinkage
from napari_stx.methods.register.spots import CLEAR
from napari_stx.methods.register.summary import listed, overruled, way_out
from napari_stx.methods.register.warps import TileTransforms
from napari_stx.model.experiment import Image, Tile
from napari_stx.model.tasks import Arrays
from napari_stx.model.work import not_measured, passed, stop
from napari_stx.numerics.quantiles import quantile

ENOUGH_SPOTS = 40
"""With fewer clear spots, an image may show nothing but debris."""

_BLURRED = 1.5  # times the width of spots elsewhere, which leaves under half their height
_HOPELESS = 2.2  # the same, for one image alone, or for barcodes if all tiles share the blur
_RIM_PX, _RIM_SHARE = 32, 0.05  # of a tile: padding up to this is what drift leaves
_UNLIT = 20  # times the contrast that noise gives the haze: about twice the noise of a pixel
_SHARP_STAIN, _BLURRED_STAIN = 0.9, 0.6  # what blurs of about 1.5 and 4 px leave of its detail
_NOTABLE_DEPTH = 0.05  # of the tissue: a stack that lacks less loses hardly a molecule
_FAULTS = {
    "blank_image": ("are blank", "No image is blank where others show tissue."),
    "focus": ("are out of focus", "No image's spots are much wider than elsewhere."),
    "registration": (
        "could not be aligned with the other rounds",
        "Every round of spots was aligned wherever there is tissue.",
    ),
    "depth": (
        "lack over a quarter of the tissue's depth, as their focus has drifted",
        "Every stack reaches through the tissue that the first round shows.",
    ),
    "lost_tissue": (
        "lack what the other rounds show, as where tissue is lost, folded or under a bubble",
        "No round lacks tissue that the others show.",
    ),
}
"""By the check's name: what is wrong with such images, and that none is."""


def image_statistics(features: Mapping[Image, Features], model: AffineModel) -> Arrays:
    """Each image's clear spots and their width, and its haze; NaN if it is absent.

    Of the haze, that is the contrast, the level of its darkest parts, and the best correlation with
    that of another image.
    """
    table, details = np.full((5, len(model.images)), np.nan), []
    index = [model.images.index(image) for image in features]
    for at, found in zip(index, features.values(), strict=True):
        haze, known = found.haze, np.isfinite(found.haze)
        if not known.all():
            haze = np.where(known, haze, float(quantile(haze[known], 0.5)) if known.any() else 0)
        detail = (cv2.blur(haze, (3, 3)) - cv2.blur(haze, (15, 15)))[::2, ::2]
        contrast = quantile(abs(detail[known[::2, ::2]]), 0.75) if known[::2, ::2].any() else 0
        table[:3, at] = np.count_nonzero(found.spots[:, 3] > CLEAR), found.spot_sigma, contrast
        table[4, at] = quantile(haze[::2, ::2], 0.1)
        details.append(detail.ravel() / (np.linalg.norm(detail) + 1e-30))
    table[3, index] = (np.inner(details, details) - np.eye(len(index))).max(1)
    constant = [image in features and features[image].constant for image in model.images]
    checksum = np.zeros(len(model.images), np.int64)
    checksum[index] = [zlib.crc32(found.small.tobytes()) for found in features.values()]
    names = "spot_count", "spot_sigma", "contrast", "correlation", "floor", "constant", "checksum"
    return dict(zip(names, [*table, np.array(constant), checksum], strict=True))


def dead_blocks(
    features: Mapping[Image, Features], maps: TileTransforms, grid: tuple[int, ...]
) -> np.ndarray:
    """The aligned (image, rows, columns) blocks in which whole rows or columns have one value.

    A file that was cut short, padded or saturated has them, where a camera always gives noise.
    """
    model, factor = maps.model, shrinkage(maps.model.shape)
    dead = np.zeros((len(model.images), *grid), bool)
    lines = {image: _dead_lines(found.thumbnail) for image, found in features.items()}
    corners = np.indices([n + 1 for n in grid]).reshape(2, -1).T * np.divide(model.shape, grid)
    # What all images lack is outside the field.
    outside = [np.all([one[axis] for one in lines.values()], axis=0) for axis in (0, 1)]
    for image, pair in lines.items():
        index = model.images.index(image)
        for axis, flat in enumerate(pair):
            own = flat & ~outside[axis]
            if own.sum() * factor > max(_RIM_PX, _RIM_SHARE * max(model.shape)):
                raw = maps.to_raw(index, maps.to_fitted(corners))[:, axis] // factor
                hit = own[raw.astype(int).clip(0, len(own) - 1)].reshape(np.add(grid, 1))
                dead[index] |= hit[1:, 1:] | hit[1:, :-1] | hit[:-1, 1:] | hit[:-1, :-1]
    return dead


def _dead_lines(thumbnail: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The flat rows and columns; none if the rest is often flat too, as when it was clipped."""
    some = np.nan_to_num(thumbnail[:, ::16]), np.nan_to_num(thumbnail[::16]).T
    rows, columns = ((one == one[:, :1]).all(1) for one in some)
    if not (rows.any() or columns.any()):
        return rows, columns
    pixels = np.nan_to_num(thumbnail)
    rows, columns = np.ptp(pixels, axis=1) == 0, np.ptp(pixels, axis=0) == 0
    rest = pixels[::2][~rows[::2]][:, ~columns]
    noisy = np.count_nonzero(np.diff(rest, 2)) > 0.5 * rest.size
    return rows & noisy, columns & noisy


def check_copies(tiles: Sequence[Tile], fits: Sequence[Arrays], model: AffineModel) -> None:
    """Stop if two images of spots in one tile have the same pixels, noise and all."""
    copies, where = {}, []
    for tile, fit in zip(tiles, fits, strict=True):
        first: dict[int, Image] = {}
        for image, spots, key in zip(model.images, fit["spot_count"], fit["checksum"], strict=True):
            if image.role == "signal" and spots >= 3 and first.setdefault(key, image) != image:
                copies[image] = first[key]
                where.append(tile.name)
    if not copies:
        passed("repeated_round", "No image of spots is a copy of another.")
        return
    copy, original = next(iter(copies.items()))
    more = f", and {len(copies) - 1} more are copies too" * (len(copies) > 1)
    stop(
        "repeated_round",
        f"In {listed('tile', where)}, the image of {copy} has the same pixels as that of "
        f"{original}{more}. Put the right files in their place, or leave them out with --exclude.",
    )


def find_unmeasured(
    tiles: Sequence[Tile],
    fits: Sequence[Arrays],
    model: AffineModel,
    barcoded: bool,
    trusted: Collection[str],
) -> list[dict[Image, np.ndarray]]:
    """Each tile's masks of what failed. It reports them, and stops if most cannot be aligned."""

    def table(name: str) -> np.ndarray:
        return np.array([fit[name] for fit in fits])

    signal = np.array([image.role == "signal" for image in model.images])
    present = np.array([[image in tile.stacks for image in model.images] for tile in tiles])
    spots, aligned = table("spot_count"), table("aligned")
    # An empty field has nothing to align, and loses nothing by it.
    filled = (aligned.sum(1) > 1) | (np.nan_to_num(spots) >= ENOUGH_SPOTS).any(1)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # medians of nothing
        blank = _blank(np.where(signal, table("contrast"), np.nan), table("floor"), spots, model)
        blank &= filled[:, None] & (table("correlation") < 0.3)
        widths = np.where(signal, table("spot_sigma"), np.nan)
        blurred = _blurred(widths, table("stain_sharpness"), model, barcoded)
    # A stain that has a round to itself may share nothing with the spots, and stays as it lies.
    spotted = np.isin(model.round_of, model.round_of[signal])
    unaligned = ~np.take_along_axis(aligned, model.round_of[table("original")], 1)
    wholly = {
        "blank_image": (blank | table("constant")) & signal,
        "focus": blurred & signal,
        "registration": unaligned & filled[:, None] & spotted,
    }
    masks: list[dict[Image, np.ndarray]] = [{} for _ in tiles]
    counted = present & signal & filled[:, None]
    for name, (trouble, none) in _FAULTS.items():
        found = {}
        for t, i in np.argwhere(present).tolist():
            whole = name in wholly and wholly[name][t, i]
            mask = np.ones((1, 1), bool) if whole else _part(name, fits[t], i, model, barcoded)
            if (mask & ~masks[t].get(model.images[i], np.False_)).any():
                found[t, i] = mask
        if not found and name == "depth" and table("missed_depth").max() > _NOTABLE_DEPTH:
            _report_depth(table("missed_depth"), tiles, model, present & signal)
            continue
        if not found:
            passed(name, none)
            continue
        where = _where(found, tiles, model, present & signal)
        if name in trusted:
            overruled(name, f"The images of {where} {trouble}.")
            continue
        if name == "registration" and _mostly(wholly[name], counted, aligned):
            stop(
                name,
                f"The images of {where} {trouble}. Check that the rounds show the same fields or, "
                "if they are aligned already, apply the method place_tiles.",
            )
            continue
        area = np.mean([mask.mean() for mask in found.values()])
        part = "They count" if area == 1 else f"That part, {area:.0%} of their area, counts"
        not_measured(
            name, f"The images of {where} {trouble}. {part} as not measured. {way_out(name)}"
        )
        for (t, i), mask in found.items():
            masks[t][model.images[i]] = mask | masks[t].get(model.images[i], False)
    return masks


def _report_depth(
    missed: np.ndarray, tiles: Sequence[Tile], model: AffineModel, signal: np.ndarray
) -> None:
    """Say which stacks lack some planes of tissue. Those planes read as NaN; the rest counts."""
    where = _where(np.argwhere(missed > _NOTABLE_DEPTH).tolist(), tiles, model, signal)
    not_measured(
        "depth",
        f"The focus of {where} has drifted, so that the stacks lack up to {missed.max():.0%} of "
        "the tissue's depth. Those planes count as not measured, and molecules in them may be "
        "missed. Image more planes above and below the tissue.",
    )


def _part(check: str, fit: Arrays, index: int, model: AffineModel, barcoded: bool) -> np.ndarray:
    """The blocks of one image that fail a check."""
    round_ = model.round_of[fit["original"][index]]
    if not fit["aligned"][round_]:
        return fit["dead"][index] & (check == "blank_image")
    if model.images[index].role != "signal":
        return fit["lost_stain"][round_] & (check == "lost_tissue")
    if check == "registration":  # only barcodes are read across images
        return fit["astray"][index] & barcoded
    if check == "depth":  # a barcode is still read from its other rounds
        return fit["shallow"][index] & (not barcoded)
    if check == "blank_image":
        return fit["dead"][index]
    return fit["defocused" if check == "focus" else "lost"][round_]


def _mostly(unaligned: np.ndarray, counted: np.ndarray, aligned: np.ndarray) -> bool:
    """Whether over half of the `counted` images are unaligned, or no two rounds match anywhere."""
    return bool(2 * (unaligned & counted).sum() > counted.sum() or aligned.sum(1).max() < 2)


def _by_channel(
    values: np.ndarray, model: AffineModel, method: Literal["lower", "higher"]
) -> np.ndarray:
    """For each image, the median of (tile, image) values over its whole channel."""
    groups = (values[:, model.channel_of == c] for c in range(len(model.channels)))
    medians = [np.nanquantile(group, 0.5, method=method) for group in groups]
    return np.take(medians, model.channel_of)


def _blank(
    contrast: np.ndarray, floor: np.ndarray, spots: np.ndarray, model: AffineModel
) -> np.ndarray:
    """Images with no spots and none of their channel's usual haze, nor its background.

    Haze may be a gene's scattered light, but the background stays where the gene is off.
    """
    unlit = floor < _by_channel(floor, model, "higher") - _UNLIT * contrast
    relative = contrast / np.nanmedian(contrast, axis=1, keepdims=True)
    return (relative < 0.25 * _by_channel(relative, model, "higher")) & (spots < 3) & unlit


def _blurred(
    widths: np.ndarray, sharpness: np.ndarray, model: AffineModel, barcoded: bool
) -> np.ndarray:
    """Images whose spots are far too wide, and whole rounds where most are or the stain is."""
    signal = np.array([image.role == "signal" for image in model.images])
    own = np.nanquantile(widths, 0.5, axis=0, method="lower")
    usual, stains = _by_channel(widths, model, "lower"), sharpness[:, model.round_of]
    # Each gene's probes give spots of their own size. Only a soft stain, or a round's several
    # genes together, lets other rounds be the measure.
    alone = np.bincount(model.round_of, signal)[model.round_of] < 2
    blurred = widths > _HOPELESS * np.where((stains > _SHARP_STAIN) & (not barcoded), own, usual)
    by_itself = barcoded | (stains > _SHARP_STAIN) | (np.isnan(stains) & alone)
    wide = blurred | (widths > _BLURRED * np.where(by_itself, own, usual))
    for index, stain in enumerate(sharpness.T):
        mine = (model.round_of == index) & signal
        known, count = np.isfinite(widths[:, mine]).sum(1), wide[:, mine].sum(1)
        # Beside a sharp stain, a few images of wide blobs are only rare genes among debris.
        voters = np.where(stain > _SHARP_STAIN, mine.sum(), known)
        most = np.where(known > 0, 2 * count > voters, stain < _BLURRED_STAIN)
        blurred[:, mine] |= most[:, None]
    return blurred


def _where(
    found: Collection[Sequence[int]],
    tiles: Sequence[Tile],
    model: AffineModel,
    signal: np.ndarray,
) -> str:
    """Such as "round 2 (Cy5), round 4 in tiles 3, 7"."""
    images = sorted({i for _, i in found})
    parts = []
    for index in dict.fromkeys(model.round_of[images]):
        whole = np.flatnonzero(signal.any(0) & (model.round_of == index))
        channels = [model.images[i].channel for i in whole if i in images]
        some = f" ({', '.join(channels)})" * (0 < len(channels) < len(whole))
        parts.append(f"round {model.rounds[index]}{some}")
    names = listed("tile", (tiles[t].name for t, _ in found))
    return ", ".join(parts) + f" in {names}" * (len(tiles) > 1)
