"""Describing the layers of raw images, stains, masks and maps."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from napari_stx.gui.layers.pyramid import Overview, Pyramid
from napari_stx.model.dataset import Dataset
from napari_stx.model.errors import InputError
from napari_stx.model.experiment import Experiment, Image
from napari_stx.model.mosaic import MosaicStack, bounds
from napari_stx.model.raster import Array, Raster, load
from napari_stx.model.results import Map
from napari_stx.model.tile_overviews import TileOverviews, overview_level
from napari_stx.numerics.windows import central_window
from napari_stx.report import palette
from napari_stx.report.contrast import Limits, contrast_limits
from napari_stx.report.missing import Coverage, class_colours

_COLORMAPS = ("green", "magenta", "cyan", "yellow", "bop orange", "red", "bop purple")
_LONGEST_TEXTURE = 4096
_PIECE = 320
_SAMPLED_TILES = 24
_STAIN_COLORMAPS = {"nuclei": "gray", "cells": "bop blue"}


@dataclass(frozen=True, eq=False)
class Picture:
    """All that is needed to make a layer, without reading another pixel."""

    name: str
    kind: str
    """"image" or "labels"."""
    role: str
    options: dict[str, Any] = field(default_factory=dict)
    """The layer's keywords, with `data`, and `scale` and `translate` in the common frame."""
    projected_contrast: Callable[[], Limits] | None = None
    """For a stack of raw images, reads what contrast its maximum projection needs."""


def pictures_of(
    dataset: Dataset, images: Experiment | None, overviews: TileOverviews
) -> Iterator[Picture]:
    """Stains first, then a layer for each channel, with an axis of rounds."""
    for name, raster in dataset.pictures.items():
        yield _raster_picture(name, raster, "other", visible=raster.data.shape[-1] == 3)
    for role, stain in (("cells", dataset.cell_stain), ("nuclei", dataset.nuclear_stain)):
        if stain is not None:
            name = "Nuclear stain" if role == "nuclei" else "Cell stain"
            yield _raster_picture(name, stain, role, colormap=_STAIN_COLORMAPS[role])
    if images is None:
        return
    stains: dict[tuple[str, str], Image] = {}
    for image in images.images:
        if image.role != "signal":
            stains.setdefault((image.role, image.channel), image)
    # Other stains take their colours from the end, so that they differ from those of the spots.
    spare = itertools.cycle(reversed(_COLORMAPS[:-1]))
    for (role, channel), image in stains.items():
        name = channel if role.startswith(channel.lower()) else f"{channel} ({role})"
        colormap = next(spare) if role == "stain" else _STAIN_COLORMAPS.get(role, "gray")
        shown = role in ("nuclei", "stain")
        yield mosaic_picture(name, images, [image], overviews, colormap=colormap, visible=shown)
    for channel, colormap in zip(images.channels, itertools.cycle(_COLORMAPS), strict=False):
        rounds = [Image(one, channel) for one in images.rounds]
        yield mosaic_picture(channel_layer(channel), images, rounds, overviews, colormap=colormap)


def channel_layer(channel: str) -> str:
    """The name of the layer that shows a channel of spots."""
    return f"Channel {channel}"


def mosaic_picture(
    name: str,
    experiment: Experiment,
    images: Sequence[Image],
    overviews: TileOverviews,
    *,
    merged: bool = False,
    **options: Any,
) -> Picture:
    """Images over the whole slide. Several lie along a first axis, or merge into their maximum."""
    window = bounds(replace(experiment, region=None))
    tiles_of = [tuple(tile for tile in experiment.tiles if one in tile.stacks) for one in images]
    depths = [t[0].stacks[one].shape[0] for one, t in zip(images, tiles_of, strict=True) if t]
    planes = experiment.planes if len(images) > 1 else max(depths, default=1)

    def read(frame: int, level: int, rows: slice, columns: slice) -> np.ndarray:
        if not tiles_of[frame]:
            return np.zeros((1, 0, 0))
        return MosaicStack(tiles_of[frame], images[frame], window, 2**level)[:, rows, columns]

    def read_overview(frame: int, plane: int | None, rows: slice, columns: slice) -> np.ndarray:
        y, x = (
            side.start + (np.r_[part] + 0.5) * 2**coarse - 0.5
            for side, part in zip(window, (rows, columns), strict=True)
        )
        return overviews.placed(tiles_of[frame], images[frame], plane, y, x)

    def samples(frames: Iterable[int], projected: bool = False) -> Iterator[np.ndarray]:
        stacks = [[tile.stacks[images[frame]] for tile in tiles_of[frame]] for frame in frames]
        return _samples(stacks, overviews, projected)

    def merging(read: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
        def read_merged(frame: int, *where: Any) -> np.ndarray:
            parts = ((read(k, *where) - low) / span for k, (low, span) in levels.items())
            return functools.reduce(np.fmax, parts)

        return read_merged if merged else read

    role, coarse = images[0].role, overview_level(experiment.tiles[0].shape)
    # Each image is brought to one brightness, or a dim dye would pass for a misaligned one.
    levels = _brightness(
        {k: samples([k]) for k, one in enumerate(tiles_of) if merged and one}, role
    )

    frames = 1 if merged else len(images)
    height, width = (side.stop - side.start for side in window)
    is_quick = all(overviews.has(tile.stacks[images[0]]) for tile in tiles_of[0][::-_SAMPLED_TILES])
    overview = Overview(coarse, merging(read_overview), is_quick)
    pyramid = Pyramid(merging(read), (frames, planes, height, width), coarse, overview)
    axes = [frames > 1, planes > 1, True, True]
    pixel = experiment.pixel_um
    place = {
        "scale": (1, experiment.plane_um, pixel, pixel),
        "translate": (1, 0, *(side.start * pixel for side in window)),
        "axis_labels": ("round", "z", "y", "x"),
    }
    options |= {key: tuple(itertools.compress(value, axes)) for key, value in place.items()}
    options |= _levels(pyramid.levels(*axes[:2])) | {"blending": "additive"}
    if merged:
        return Picture(name, "image", role, options | {"contrast_limits": (0.15, 1.0)})
    some = range(0, len(images), len(images) // 4 + 1)

    def projected() -> Limits:
        return contrast_limits(samples(some, True), role)

    options["contrast_limits"] = contrast_limits(samples(some), role)
    return Picture(name, "image", role, options, projected if planes > 1 else None)


def _samples(
    stacks: list[list[Array]], overviews: TileOverviews, projected: bool
) -> Iterator[np.ndarray]:
    """Pieces of some images, from each one's stacks: many that are kept, or a few that are read."""
    spread = [one for own in stacks for one in own[:: len(own) // _SAMPLED_TILES + 1]]
    found = (overviews.sample(one, projected) for one in spread)
    kept = [one for one in found if one is not None]
    if len(kept) >= _SAMPLED_TILES / 2:
        return iter(kept)
    few = [
        own[at] for own in stacks for at in sorted({len(own) * k // 4 for k in (1, 2, 3) if own})
    ]
    few = few[:2] if projected else few
    return (_pixels(one, central_window(one.shape, 1024), projected) for one in few)


def _brightness(samples: dict[int, Any], role: str) -> dict[int, tuple[float, float]]:
    """Each image's background and range. One with next to nothing in it stays dark."""
    limits = {k: contrast_limits(one, role) for k, one in samples.items()}
    least = max((high - low for low, high in limits.values()), default=1) / 5
    return {k: (low, max(high - low, least)) for k, (low, high) in limits.items()}


def labels_picture(name: str, raster: Raster, **options: Any) -> Picture:
    """A mask, under its own ids."""
    options |= {"scale": raster.scale, "translate": raster.translate}
    return Picture(name, "labels", "masks", _levels([raster.data, *raster.coarser]) | options)


def map_picture(name: str, result: Map) -> Picture:
    """A map of numbers, classes or colours."""
    if result.classes:
        colours: dict[Any, Any] = dict(enumerate(class_colours(result), 1))
        colormap = {None: np.zeros(4), 0: np.zeros(4), **colours}
        features = {"index": list(colours), "class": list(result.classes)}
        picture = labels_picture(name, result.raster, colormap=colormap, features=features)
        faint = {"opacity": 0.4} if isinstance(result, Coverage) else {}
        return replace(picture, role="map", options=picture.options | faint)
    style = {} if result.raster.rgb else {"colormap": palette.SEQUENTIAL}
    return _raster_picture(name, result.raster, "map", blending="translucent", opacity=0.8, **style)


def image_picture(name: str, raster: Raster) -> Picture:
    """An image in colour or in grey, dimmed so that white marks show on bright glass."""
    style = {} if raster.rgb else {"colormap": "gray"}
    while raster.rgb and max((raster.data, *raster.coarser)[-1].shape) > _LONGEST_TEXTURE:
        last = (raster.data, *raster.coarser)[-1]
        raster = replace(raster, coarser=(*raster.coarser, last[::4, ::4]))
    return _raster_picture(name, raster, "other", blending="translucent", opacity=0.65, **style)


def _raster_picture(name: str, raster: Raster, role: str, **options: Any) -> Picture:
    stored, shape = (raster.data, *raster.coarser), raster.data.shape
    if raster.rgb or (shape[2:] == (3,) and raster.data.dtype == np.uint8):
        place = {"scale": (raster.pixel_um,) * 2, "translate": raster.origin_um}
        return Picture(name, "image", role, _levels(stored) | place | {"rgb": True} | options)
    # Stored levels may shrink by more than half, and then only those before them are of use.
    halving = [abs(level.shape[-1] - shape[-1] / 2**k) <= 1 for k, level in enumerate(stored)]

    def read(frame: int, level: int, rows: slice, columns: slice) -> np.ndarray:
        pixels = load(stored[level][..., rows, columns])
        return pixels if pixels.ndim == 3 else pixels[None]

    whole: Any = (1, 1, *shape) if len(shape) == 2 else (1, *shape)
    pyramid = Pyramid(read, whole, deepest=[*halving, False].index(False) - 1)
    options = {"blending": "additive"} | options | _levels(pyramid.levels(False, len(shape) == 3))
    options |= {"scale": raster.scale, "translate": raster.translate}
    options["contrast_limits"] = contrast_limits(_scattered(stored[-1], False), role)

    def projected() -> Limits:
        return contrast_limits(_scattered(stored[-1], True), role)

    is_stack = role != "map" and whole[1] > 1
    return Picture(name, "image", role, options, projected if is_stack else None)


def _levels(levels: Sequence[Array]) -> dict[str, Any]:
    return {"data": list(levels) if len(levels) > 1 else levels[0], "multiscale": len(levels) > 1}


def _scattered(stack: Array, projected: bool) -> Iterator[np.ndarray]:
    """Pieces from all over an image, since one part of a tissue may be far dimmer than the rest."""
    rows, columns = (
        [slice(at, at + _PIECE) for at in np.linspace(0, n - _PIECE, 11, dtype=int)[1::2].tolist()]
        if n > 5 * _PIECE
        else [slice(None)]
        for n in stack.shape[-2:]
    )
    return (_pixels(stack, window, projected) for window in itertools.product(rows, columns))


def _pixels(stack: Array, window: Sequence[slice], projected: bool) -> np.ndarray:
    """A window of a stack's middle plane, or of its maximum projection.

    A damaged file is left for the run to name.
    """
    try:
        if stack.ndim == 3 and projected:
            return np.fmax.reduce(load(stack[(slice(None), *window)]))
        return load(stack[(*(side // 2 for side in stack.shape[:-2]), *window)])
    except InputError:
        return np.zeros((0, 0))
