"""Otsu's threshold, without scikit-image's filters, which are slow to import."""

from __future__ import annotations

import cv2
import numpy as np


def otsu_threshold(values: np.ndarray) -> float:
    """The middle of the last of 256 bins that belongs to the darker class of finite values."""
    low, span = float(values.min()), float(np.ptp(values))
    bins = np.minimum((values.ravel() - low) / (span or 1) * 256, 255).astype(np.uint8)
    return low + (cv2.threshold(bins, 0, 1, cv2.THRESH_OTSU)[0] + 0.5) * span / 256
