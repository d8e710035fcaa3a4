"""Describing the layers of raw images, stains, masks and maps."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from napari_stx.gui.layers.pyramid import Pyramid
from napari_stx.model.dataset import Dataset
from napari_stx.model.errors import InputError
from napari_stx.model.experiment import Experiment, Image
from napari_stx.model.mosaic import MosaicStack, bounds
from napari_stx.model.raster import Array, Raster, load
from napari_stx.model.results import Map
from napari_stx.numerics.windows import central_window
from napari_stx.report import palette
from napari_stx.report.missing import Coverage, class_colours

_COLORMAPS = ("green", "magenta", "cyan", "yellow", "bop orange", "red", "bop purple")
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


def pictures_of(dataset: Dataset, images: Experiment | None) -> Iterator[Picture]:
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
    for (role, channel), image in stains.items():
        name = channel if role.startswith(channel.lower()) else f"{channel} ({role})"
        colormap, shown = _STAIN_COLORMAPS.get(role, "gray"), role == "nuclei"
        yield mosaic_picture(name, images, [image], colormap=colormap, visible=shown)
    for channel, colormap in zip(images.channels, itertools.cycle(_COLORMAPS), strict=False):
        rounds = [Image(one, channel) for one in images.rounds]
        yield mosaic_picture(f"Channel {channel}", images, rounds, colormap=colormap)


def mosaic_picture(
    name: str,
    experiment: Experiment,
    images: Sequence[Image],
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

    def samples(frames: Iterable[int]) -> Iterator[np.ndarray]:
        for frame in frames:
            tiles = tiles_of[frame]
            for k in range(1, 4) if len(tiles) > 3 else [0] if tiles else []:
                yield _central_pixels(tiles[len(tiles) * k // 4].stacks[images[frame]])

    def read_merged(frame: int, level: int, rows: slice, columns: slice) -> np.ndarray:
        stacks = ((read(k, level, rows, columns) - low) / span for k, (low, span) in levels.items())
        return functools.reduce(np.fmax, stacks)

    role = images[0].role
    # Each image is brought to one brightness, or a dim dye would pass for a misaligned one.
    merging = [k for k, tiles in enumerate(tiles_of) if merged and tiles]
    levels = _brightness({k: samples([k]) for k in merging}, role)

    frames = 1 if merged else len(images)
    height, width = (side.stop - side.start for side in window)
    pyramid = Pyramid(read_merged if merged else read, (frames, planes, height, width), deepest=3)
    axes = [frames > 1, planes > 1, True, True]
    pixel = experiment.pixel_um
    place = {
        "scale": (1, experiment.plane_um, pixel, pixel),
        "translate": (1, 0, *(side.start * pixel for side in window)),
        "axis_labels": ("round", "z", "y", "x"),
    }
    options |= {key: tuple(itertools.compress(value, axes)) for key, value in place.items()}
    options |= _levels(pyramid.levels(*axes[:2])) | {"blending": "additive"}
    some = samples(range(0, len(images), len(images) // 4 + 1))
    contrast = {"contrast_limits": (0.15, 1.0)} if merged else _contrast(some, role)
    return Picture(name, "image", role, options | contrast)


def _brightness(samples: dict[int, Any], role: str) -> dict[int, tuple[float, float]]:
    """Each image's background and range. One with next to nothing in it stays dark."""
    limits = {k: _contrast(one, role)["contrast_limits"] for k, one in samples.items()}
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
    return Picture(name, "image", role, options | _contrast([_central_pixels(stored[-1])], role))


def _levels(levels: Sequence[Array]) -> dict[str, Any]:
    return {"data": list(levels) if len(levels) > 1 else levels[0], "multiscale": len(levels) > 1}


def _central_pixels(stack: Array) -> np.ndarray:
    """Some pixels from the middle of a stack. A damaged file is left for the run to name."""
    try:
        plane = (stack.shape[0] // 2,) if stack.ndim == 3 else ()
        return load(stack[(*plane, *central_window(stack.shape, 1024))])[::2, ::2].ravel()
    except InputError:
        return np.zeros(0)


def _contrast(samples: Iterable[np.ndarray], role: str) -> dict[str, Any]:
    values = np.concatenate([np.zeros(0), *samples])
    values = values[np.isfinite(values)]
    if not len(values) or values.min() == values.max():
        return {"contrast_limits": (0.0, max(1.0, values.max(initial=0)))}
    ends = {"signal": (50, 99.95), "map": (0.5, 99.5)}.get(role, (5, 99.9))
    low, high = np.percentile(values, ends).tolist()
    high = high if high > low else float(values.max())
    low = low if high > low else float(values.min())
    # A stain is a backdrop, which must not outshine the molecules on it.
    headroom = 1.5 if role in _STAIN_COLORMAPS else 1
    return {"contrast_limits": (low, low + headroom * (high - low))}
