"""How far the tiles of a grid overlap, when nothing records it."""

from __future__ import annotations

from collections.abc import Mapping

import cv2
import numpy as np

from napari_stx.model.raster import Array

_PAIRS = 8
_MATCH = 0.5


def measure_overlap(stacks: Mapping[tuple[int, int], Array]) -> float:
    """The share of a tile that its neighbour shows too; 0 for tiles cut from one picture.

    A strip along one tile's edge is sought in the near half of its neighbour. Both edges and both
    directions are tried, since the stage's axes may lie any way against the camera's.
    """
    pairs = [
        (stacks[row, column], stacks[after])
        for row, column in stacks
        for after in ((row, column + 1), (row + 1, column))
        if after in stacks
    ]
    shares = []
    for pair in pairs[:: max(len(pairs) // _PAIRS, 1)][:_PAIRS]:
        a, b = (_high_pass(stack[stack.shape[0] // 2]) for stack in pair)
        score, share = max(_match_edge(*two) for two in ((a, b), (b, a), (a.T, b.T), (b.T, a.T)))
        shares += [share] if score > _MATCH else []
    agreeing = [share for share in shares if abs(share - np.median(shares)) < 0.03]
    return float(np.median(agreeing)) if len(agreeing) >= min(2, len(pairs)) > 0 else 0.0


def _high_pass(plane: np.ndarray) -> np.ndarray:
    pixels = cv2.medianBlur(np.nan_to_num(plane.astype(np.float32)), 3)
    while max(pixels.shape) > 1024:
        pixels = cv2.pyrDown(pixels)
    detail = pixels - cv2.GaussianBlur(pixels, (0, 0), 4)
    # Without this, one bright spot would match any other.
    return np.tanh(detail / (2 * np.median(np.abs(detail)) + 1e-6)).astype(np.float32)


def _match_edge(left: np.ndarray, right: np.ndarray) -> tuple[float, float]:
    height, width = left.shape
    margin, strip = height // 16 + 1, max(width // 32, 6)
    if min(height, width) < 32:
        return 0.0, 0.0
    near = np.ascontiguousarray(left[:, width // 2 :])
    edge = np.ascontiguousarray(right[margin:-margin, :strip])
    if not edge.std():
        return 0.0, 0.0
    _, score, _, (column, _) = cv2.minMaxLoc(cv2.matchTemplate(near, edge, cv2.TM_CCOEFF_NORMED))
    return score, 1 - (width // 2 + column) / width
