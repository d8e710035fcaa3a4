"""What the network of spots is shown. Training and prediction both prepare images here."""

from __future__ import annotations

import cv2
import numpy as np

from napari_stx.numerics.networks.runtime import arcsinh

OFFSETS = np.array([0, -1, 1, -2, 2])
"""The network sees a plane, and those this many above and below it."""
NEAR, DENSITY, ANY = 0, 1, 2
"""Its outputs, all logits: whether a molecule lies within `REACH` pixels and one plane of a voxel;
how much of a molecule lies in it; and whether any point of light lies so near, however faint."""
REACH = 1.6
WIDEST, DEEPEST = 2.3, 2.0
"""Images are shrunk until a spot's sigma is under this many pixels, and planes."""


def prepare(stack: np.ndarray, height: float) -> np.ndarray:
    """A (z, y, x) stack without its smooth background, compressed, in units of a spot's height."""
    box = 13, 13
    detail = (plane - cv2.blur(cv2.blur(plane, box), box) for plane in stack)
    return np.array([arcsinh(plane * np.float32(3 / height)) for plane in detail])


def around(plane: int, planes: int) -> np.ndarray:
    """The planes at `OFFSETS` from one. Past its ends a stack stays the same."""
    return np.clip(plane + OFFSETS, 0, planes - 1)
