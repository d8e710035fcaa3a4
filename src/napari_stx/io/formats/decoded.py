"""Compressed pieces of files, kept decoded for the windows beside the one that was read.

A strip spans the whole image, so without this each chunk of a row would decode it again.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from napari_stx.io.formats.header import PixelSource
from napari_stx.model.array_cache import ArrayCache

_pieces = ArrayCache(2**28)  # a row of chunks of 16 stacks of 7 x 2048 x 2048


def decoded(
    source: PixelSource, number: int, decode: Callable[[], np.ndarray], *, keep: bool = True
) -> np.ndarray:
    """What `decode` gives for a piece of a file, which `number` tells from its others.

    It must not be written to. There is no need to `keep` a piece that one window holds.
    """
    key = source.path, source.stamp, number
    if (piece := _pieces.get(key)) is not None:
        return piece
    return _pieces.put(key, decode()) if keep else decode()
