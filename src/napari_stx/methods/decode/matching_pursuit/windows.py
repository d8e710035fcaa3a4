"""Decoding one window of a slide with what its sample showed."""

from __future__ import annotations

import math
from weakref import WeakKeyDictionary

import numpy as np

from napari_stx.methods.decode.pixels import aligned_shape, read_aligned
from napari_stx.model.experiment import Image, Tile
from napari_stx.model.tasks import Arrays
from napari_stx.numerics.windows import Window

from .calibration import SampleFit
from .decoder import pursue

_FOR_CALIBRATION = ("reading", "raw_size", "size_error", "jitter")
_spare: WeakKeyDictionary[SampleFit, list[np.ndarray]] = WeakKeyDictionary()
"""Memory that earlier windows used, for as long as their fit lasts. To have the system clear fresh
memory for each window would cost as much as resampling it."""


def decode_window(
    tile: Tile, window: Window, images: tuple[Image, ...], fit: SampleFit, mend_hot_pixels: bool
) -> Arrays:
    """The calls in one window of a tile, at positions in the window's pixels."""
    shape, spare = aligned_shape(tile, images, window), _spare.setdefault(fit, [])
    size = math.prod(shape)
    try:
        block = spare.pop()
    except IndexError:
        block = np.empty(0, np.float32)
    if len(block) < size:
        block = np.empty(size + size // 4, np.float32)  # windows at a tile's edge are smaller
    pixels = block[:size].reshape(shape)
    read_aligned(tile, images, window, mend_hot_pixels=mend_hot_pixels, out=pixels)
    calls = decode_aligned(pixels, fit)
    spare.append(block)
    return {name: values for name, values in calls.items() if name not in _FOR_CALIBRATION}


def decode_aligned(pixels: np.ndarray, fit: SampleFit) -> Arrays:
    """The calls in aligned (image, z, y, x) pixels, which are used up, as `pursue` gives them."""
    fit.calibration.filter(pixels)
    fit.calibration.unmix(pixels)
    return pursue(pixels, fit.decoder)
