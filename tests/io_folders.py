"""Tiny data folders for the tests of readers."""

from itertools import product

import numpy as np
import tifffile

from napari_stx.io.open import open_data
from napari_stx.model.work import Work

SHAPE = (8, 10)


def mark(tile=0, round=0, channel=0, z=0):
    """The value that fills one plane, from which its place can be told."""
    return 1000 * tile + 100 * round + 10 * channel + z


def save(path, pixels, **keywords):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.asarray(pixels, np.uint16)
    if pixels.shape[-2:] != SHAPE and pixels.size < 100:
        pixels = pixels[..., None, None] * np.ones(SHAPE, np.uint16)
    tifffile.imwrite(path, pixels, **{"photometric": "minisblack", **keywords})
    return path


def fill(folder, name, tiles=1, rounds=3, channels=2, planes=1, **keywords):
    """One file for each plane, at the path that `name(tile, round, channel, z)` gives."""
    for place in product(*map(range, (tiles, rounds, channels, planes))):
        save(folder / name(*place), mark(*place), **keywords)
    return folder


def plain(folder, **sizes):
    return fill(folder, lambda t, r, c, z: f"tile{t + 1}_round{r + 1}_ch{c + 1}.tif", **sizes)


def opened(data, **keywords):
    """The dataset and its warnings."""
    with Work().active() as work:
        return open_data(data, **keywords), work.warnings


def findings(data, name, accepted=(), **keywords):
    """The dataset, and the findings of one check."""
    with Work(accepted=accepted).active() as work:
        return open_data(data, **keywords), [one for one in work.checks if one.name == name]


def marks(dataset):
    """What each (tile, round, channel, z) of the signal holds."""
    images = dataset.images
    found = [[tile.raw(image)[:, 0, 0] for image in images.signal] for tile in images.tiles]
    return np.reshape(found, (len(found), len(images.rounds), len(images.channels), -1))


def planted(tiles=1, rounds=3, channels=2, planes=1):
    return mark(*np.indices((tiles, rounds, channels, planes)))


def roles(dataset):
    return {image.channel: image.role for image in dataset.images.images}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8", newline="")
    return path
