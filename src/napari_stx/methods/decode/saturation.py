"""Giving back their tops to spots that passed the camera's ceiling."""

from __future__ import annotations

import math

import cv2
import numpy as np

_LARGEST = 400  # pixels: more is a fold or dirt, and no spot
_HIGHEST = 10.0  # times the ceiling
_LAPLACIAN = np.array([[0, 1, 0], [1, -4, 1], [0, 1, 0]], np.float32)
_STENCIL = cv2.filter2D(np.pad(_LAPLACIAN, 1), -1, _LAPLACIAN, borderType=cv2.BORDER_CONSTANT)


def is_full_scale(value: float) -> bool:
    """Whether it is the most that a camera of 8 bits or more can give."""
    return value >= 255 and math.log2(value + 1) % 1 == 0


def restore_peaks(plane: np.ndarray) -> None:
    """Continue the flanks of a float plane's clipped spots over their flat tops, in place.

    A flat top is fitted as a ring of spots, and its colours no longer unmix. The logarithm of a
    spot is close to a paraboloid, which is what biharmonic interpolation gives.
    """
    ceiling = float(plane.max())
    clipped = plane == ceiling
    if not (is_full_scale(ceiling) or np.count_nonzero(clipped[1:] & clipped[:-1]) >= 4):
        return
    _, labels, boxes, _ = cv2.connectedComponentsWithStats(clipped.view(np.uint8))
    wanted = clipped & (boxes[:, cv2.CC_STAT_AREA] <= _LARGEST)[labels]
    wanted[:2] = wanted[-2:] = wanted[:, :2] = wanted[:, -2:] = False
    at, background = np.flatnonzero(wanted), float(np.median(plane[::8, ::8]))
    if not len(at) or background >= 0.8 * ceiling:
        return
    from scipy.sparse import csc_array
    from scipy.sparse.linalg import spsolve

    down, across = np.nonzero(_STENCIL)
    around = at[:, None] + (down - 2) * plane.shape[1] + across - 2
    weights = np.broadcast_to(_STENCIL[down, across].astype(float), around.shape)
    logs = np.log(np.maximum((plane.flat[around] - background) / (ceiling - background), 0.02))
    rows, taps = np.nonzero(wanted.ravel()[around])
    entries = weights[rows, taps], (rows, np.searchsorted(at, around[rows, taps]))
    rise = spsolve(csc_array(entries), -(weights * logs).sum(1))
    plane.flat[at] = background + (ceiling - background) * np.exp(rise.clip(0, np.log(_HIGHEST)))
