"""Giving back their tops to spots that passed the camera's ceiling."""

from __future__ import annotations

import math

import cv2
import numpy as np

_LARGEST = 400  # pixels: more is a fold or dirt, and no spot
_HIGHEST = 10.0  # times the ceiling
_MOST_DENSE = 200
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
    at, background = np.flatnonzero(clipped), float(np.median(plane[::8, ::8]))
    if background >= 0.8 * ceiling:
        return
    labels = cv2.connectedComponents(clipped.view(np.uint8))[1].ravel()[at]
    (rows, columns), (y, x) = plane.shape, np.divmod(at, plane.shape[1])
    inside = (y >= 2) & (y < rows - 2) & (x >= 2) & (x < columns - 2)
    at = at[inside & (np.bincount(labels)[labels] <= _LARGEST)]
    if not len(at):
        return
    down, across = np.nonzero(_STENCIL)
    around = at[:, None] + (down - 2) * columns + across - 2
    weights = _STENCIL[down, across].astype(float)
    logs = np.log(np.maximum((plane.take(around) - background) / (ceiling - background), 0.02))
    index = np.searchsorted(at, around)
    equation, tap = np.nonzero(at.take(index, mode="clip") == around)
    rise = _solve(weights[tap], (equation, index[equation, tap]), -logs @ weights)
    plane.flat[at] = background + (ceiling - background) * np.exp(rise.clip(0, np.log(_HIGHEST)))


def _solve(values: np.ndarray, places: tuple[np.ndarray, np.ndarray], b: np.ndarray) -> np.ndarray:
    """Solve a sparse system. A small one is quicker when dense, and spares us importing scipy."""
    if len(b) > _MOST_DENSE:
        from scipy.sparse import csc_array
        from scipy.sparse.linalg import spsolve

        return spsolve(csc_array((values, places)), b)
    matrix = np.zeros((len(b), len(b)))
    matrix[places] = values
    return np.linalg.solve(matrix, b)
