"""Unmixing the images of a window."""

from __future__ import annotations

import numpy as np


def unmix(stack: np.ndarray, matrix: np.ndarray) -> None:
    """Replace the images of (image, z, y, x) pixels by `matrix` times them. NaN counts as 0."""
    flat = stack.reshape(len(stack), -1)
    # Small blocks stay in the cache, and keep BLAS from starting threads of its own.
    step = max(2**18 // matrix.size, 256)
    for start in range(0, flat.shape[1], step):
        block = flat[:, start : start + step]
        gaps = np.divmod(np.flatnonzero(np.isnan(block)), block.shape[1])
        block[gaps] = 0
        block[:] = matrix @ block
        block[gaps] = np.nan
