"""Small, aligned pictures of a tile's rounds, and how alike they are around each block."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import cv2
import numpy as np

from napari_stx.methods.register.blocks import widened, window_sums
from napari_stx.methods.register.features import shrinkage, total
from napari_stx.methods.register.warps import TileTransforms
from napari_stx.model.experiment import Image
from napari_stx.numerics.blur import filter_known

BLOCK = 4
"""The pixels of a picture along a block's side."""
Gram = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


def sample_places(image: Image, maps: TileTransforms, blocks: tuple[int, int]) -> np.ndarray:
    """The (y, x) at which each pixel of an aligned picture lies in an image's unaligned one."""
    shape = np.array(maps.model.shape)
    size = np.multiply(blocks, BLOCK)
    extent = shape - shape % shrinkage(maps.model.shape)
    # One block more on each side lets linear interpolation reach the edges.
    nodes = np.moveaxis(np.indices((blocks[0] + 2, blocks[1] + 2)), 0, -1)
    centres = (nodes.reshape(-1, 2) - 0.5) * shape / blocks - 0.5
    raw = maps.to_raw(maps.model.images.index(image), maps.to_fitted(centres))
    at = ((raw + 0.5) * size / extent - 0.5).astype("f4").reshape(nodes.shape)
    return cv2.resize(at, None, fx=BLOCK, fy=BLOCK)[BLOCK:-BLOCK, BLOCK:-BLOCK]


def aligned_pictures(
    layers: Sequence[Sequence[np.ndarray]], places: Sequence[np.ndarray]
) -> np.ndarray:
    """The sum of each round's thumbnails, small and aligned; NaN beyond them."""
    pictures = []
    for layer, at in zip(layers, places, strict=True):
        small = cv2.resize(total(layer), at.shape[1::-1], interpolation=cv2.INTER_AREA)
        y, x = cv2.split(at)
        out = cv2.remap(small, x, y, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)
        out[(np.minimum(y, x) <= -1) | (y >= at.shape[0]) | (x >= at.shape[1])] = np.nan
        pictures.append(out)
    return np.array(pictures)


def band_passed(pictures: np.ndarray, narrow: float, wide: float) -> np.ndarray:
    """A difference of Gaussians."""
    return blurred_pictures(pictures, narrow) - blurred_pictures(pictures, wide)


def blurred_pictures(pictures: np.ndarray, sigma: float) -> np.ndarray:
    """The Gaussian mean of the known pixels of each."""
    blur = partial(cv2.GaussianBlur, ksize=(0, 0), sigmaX=sigma)
    return np.array([filter_known(blur, picture) for picture in pictures])


def local_gram(bands: np.ndarray) -> Gram:
    """Around each block: the rounds' products, energies and correlations, and which are seen."""
    count, rows, columns = len(bands), bands.shape[1] // BLOCK, bands.shape[2] // BLOCK
    unknown = np.isnan(bands)
    scaled = bands / (np.fmax.reduce(np.abs(bands), None, initial=0) + np.float32(1e-30))
    scaled[unknown] = 0
    # With the blocks along the last axis, numpy's loops over them are long.
    split = scaled.reshape(count, rows, BLOCK, columns, BLOCK).transpose(0, 2, 4, 1, 3)
    split = split.reshape(count, BLOCK**2, -1)
    gram = np.empty((count, count, rows * columns), np.float32)
    for r in range(count):
        gram[r, r:] = gram[r:, r] = np.einsum("pb,rpb->rb", split[r], split[r:])
    gram = window_sums(gram.reshape(count, count, rows, columns), 3)
    energy = gram[range(count), range(count)] + 1e-12
    blind = unknown.view(np.uint32).reshape(count, rows, BLOCK, columns).any(2)  # 4 pixels at once
    return gram, energy, gram / np.sqrt(energy * energy[:, None]), ~widened(blind, 1)
