"""What the network of nuclei is shown. Training and prediction both prepare images here."""

from __future__ import annotations

import cv2
import numpy as np

from napari_stx.methods.segment.sampling import stained_level
from napari_stx.numerics.blur import filter_known
from napari_stx.numerics.networks.runtime import arcsinh

WIDTH = 18
"""Images are scaled so that a usual nucleus is this many pixels wide."""
PERIOD = 8
OFFSETS = np.array([0, -1.5, 1.5, -3, 3, -6, 6, -10, 10])
"""The network sees a plane, and those this many pixels above and below it."""
LOGIT, FLOW = 0, slice(1, 4)
"""Its outputs: whether a pixel is in a nucleus, and the way to that one's centre in z, y and x."""
OCTAVES = np.arange(-2, 2.01, 0.5)
"""The classes of the network of scale: log2 of the nuclei's width over `WIDTH`. The first and last
stand for all beyond them, and one more class follows for no nucleus."""
_FAR = np.finfo(np.float32).max


def above_floor(stack: np.ndarray) -> np.ndarray:
    """A (z, y, x) stack less the darkest light within two nuclei's widths. NaN becomes 0."""
    rows, columns = stack.shape[1:]
    lowest = np.fmin.reduce([filter_known(_smooth, plane) for plane in stack])
    lowest = np.pad(lowest, [(0, -rows % PERIOD), (0, -columns % PERIOD)], "edge")
    lowest[np.isnan(lowest)] = _FAR
    low = cv2.erode(lowest, np.ones((PERIOD, PERIOD), np.uint8))[4::PERIOD, 4::PERIOD]
    low = cv2.erode(low, np.ones((9, 9), np.uint8))
    low[low == _FAR] = 0  # too far from any known pixel for the blur to carry it there
    floor = cv2.resize(_smooth(low), None, fx=PERIOD, fy=PERIOD)[:rows, :columns]
    signal = stack - floor
    signal[np.isnan(signal)] = 0
    return signal


def _smooth(plane: np.ndarray) -> np.ndarray:
    return cv2.blur(plane, (3, 3))


def usual_level(signals: list[np.ndarray]) -> float:
    """How far the stain usually rises, in planes or stacks from `above_floor`."""
    planes = [plane for one in signals for plane in one.reshape(-1, *one.shape[-2:])]
    return stained_level([_smooth(plane)[::2, ::2] for plane in planes]) or 1.0


def around(plane: int, planes: int, depth: float) -> np.ndarray:
    """Which planes of a stack lie nearest to `OFFSETS` from one, when they are `depth` apart."""
    return np.clip(plane + np.rint(OFFSETS / depth), 0, planes - 1).astype(int)


def compress(signal: np.ndarray) -> np.ndarray:
    """A signal in units of the usual level, on a scale where dim and bright nuclei both show."""
    return arcsinh(3 * signal) / 1.5


def zoomed(stack: np.ndarray, zoom: float) -> np.ndarray:
    """The planes of a stack at another magnification, from the pixels that are not NaN."""
    size = [max(round(side * zoom), 1) for side in stack.shape[:0:-1]]
    mode = cv2.INTER_AREA if zoom < 1 else cv2.INTER_LINEAR

    def resize(planes: np.ndarray) -> np.ndarray:
        return np.array([cv2.resize(plane, size, interpolation=mode) for plane in planes])

    return stack if zoom == 1 else filter_known(resize, stack)
