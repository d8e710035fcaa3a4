"""Intensity-based registration of thumbnails: cross-correlation, then Lucas-Kanade tracking."""

from __future__ import annotations

import cv2
import numpy as np

from napari_stx.methods.register.point_sets import Landmarks, rigid
from napari_stx.numerics.blur import normalised_convolution
from napari_stx.numerics.quantiles import quantile

_PATCH = 25


def normalise(thumbnail: np.ndarray, without: int = 0) -> np.ndarray:
    """Local contrast normalisation, to uint8 around 128, so that no bright object dominates.

    Spots up to `without` pixels across (an odd number) are left out, and the haze remains.
    """
    valid = np.isfinite(thumbnail)
    low, high = (extreme.reduce(thumbnail, None) for extreme in (np.fmin, np.fmax))
    if not high > low:
        return np.full(thumbnail.shape, 128, np.uint8)
    pixels = (thumbnail - low) / (high - low)
    pixels[~valid] = 0

    scale = 1 + bool(without)
    if without:
        pixels = cv2.GaussianBlur(np.where(valid, pixels, np.median(pixels[valid])), (7, 7), 1)
        disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (without, without))
        pixels = cv2.morphologyEx(pixels, cv2.MORPH_OPEN, disc) * valid

    box = (8 * scale + 1,) * 2

    def smooth(image: np.ndarray) -> np.ndarray:
        fine = cv2.GaussianBlur(image, (6 * scale + 1,) * 2, scale)
        return np.array([fine, cv2.blur(cv2.blur(image, box), box)])

    if valid.all():
        fine, wide = smooth(pixels)
    else:
        fine, wide = normalised_convolution(smooth, pixels, valid.astype("f4"), ridge=1e-6)
    detail = (fine - wide) * valid
    power = np.abs(cv2.blur(detail * detail, (25, 25)))
    floor = 2 * quantile(power[::4, ::4], 0.75) + 0.01 * power.mean() + 1e-12
    return np.clip(detail / np.sqrt(power + np.float32(floor)) * 30 + 128.5, 0, 255).astype("u1")


def correlate(
    moving: np.ndarray, fixed: np.ndarray, factor: int, near: tuple[np.ndarray, float] | None = None
) -> np.ndarray | None:
    """The shift in raw pixels that lays one normalised image on another, if a peak stands out.

    `near`, a shift and a radius, limits the search.
    """
    shrink = 2 if max(fixed.shape) > 320 and min(*fixed.shape, *moving.shape) > 1 else 1
    small = [_shrunk(one.astype("f4") - 128, shrink) for one in (moving, fixed)]
    sides = np.maximum(small[0].shape, small[1].shape)
    size = [cv2.getOptimalDFTSize(2 * int(side)) for side in sides]
    padded = (
        cv2.copyMakeBorder(
            one, 0, size[0] - len(one), 0, size[1] - one.shape[1], cv2.BORDER_CONSTANT
        )
        for one in small
    )
    spectra = [cv2.dft(one) for one in padded]
    score: np.ndarray = cv2.idft(cv2.mulSpectrums(spectra[1], spectra[0], 0, conjB=True))
    y, x = (np.fft.fftfreq(n, 1 / n).astype("f4") for n in size)
    overlap = np.outer(
        *(np.clip(1 - abs(s) / n, 0.03, 1) for s, n in ((y, sides[0]), (x, sides[1])))
    )
    score /= np.sqrt(overlap)
    noise = 1.48 * quantile(np.abs(score[::3, ::3][overlap[::3, ::3] > 0.1]), 0.5)
    if near is None:
        score *= overlap > 0.15
    else:
        (at_y, at_x), radius = near[0] / (factor * shrink), near[1] / (factor * shrink)
        score *= np.outer(abs(y - at_y) <= radius + 1, abs(x - at_x) <= radius + 1)
    i, j = np.unravel_index(score.argmax(), score.shape)
    if score[i, j] <= 5.5 * noise:
        return None
    if near is None and max(abs(y[i]), abs(x[j])) <= 1:
        # What is fixed to the camera correlates alike at opposite shifts; moved tissue does not.
        maxima = score >= cv2.dilate(score, np.ones((5, 5), np.uint8))
        odd = (score - np.roll(score[::-1, ::-1], 1, (0, 1))) * maxima
        if odd.max() > max(9 * noise, 0.15 * score[i, j]):
            i, j = np.unravel_index(odd.argmax(), odd.shape)
    return np.array([y[i], x[j]], float) * factor * shrink


def landmarks(
    moving: np.ndarray,
    fixed: np.ndarray,
    factor: int,
    shift: np.ndarray,
    min_correlation: float = 0.6,
    min_count: int = 3,
) -> Landmarks | None:
    """Follow patches from one normalised image into another, by Lucas and Kanade's method.

    There is a result only if a fair share of them correlate by `min_correlation` and move together.
    """
    size = np.maximum(moving.shape, fixed.shape)
    moving, fixed = (
        np.pad(t, np.c_[[0, 0], size - t.shape], constant_values=128) for t in (moving, fixed)
    )
    step = np.rint(shift / factor).astype(int)
    low, high = np.maximum(step, 0) + 5, np.maximum(size + np.minimum(step, 0) - 5, 0)
    shared = np.zeros(fixed.shape, np.uint8)
    shared[low[0] : high[0], low[1] : high[1]] = 1
    if not shared.any():
        return None
    apart = max(5, np.sqrt(np.count_nonzero(shared)) / 22)
    # A patch's middle need not be exact, and so a large image is searched at half its size.
    shrink = 2 if min(fixed.shape) > 320 else 1
    small, shared = (_shrunk(one, shrink) for one in (fixed, shared))
    block = 7 if shrink == 1 else 3
    corners = cv2.goodFeaturesToTrack(
        small, 200, 0.08, apart / shrink, mask=shared, blockSize=block
    )
    if corners is None:
        return None
    start = corners.reshape(-1, 2) * shrink
    guess = start - (shift[::-1] / factor).astype("f4")
    end, status, _ = cv2.calcOpticalFlowPyrLK(
        fixed,
        moving,
        start,
        guess,
        winSize=(_PATCH, _PATCH),
        maxLevel=1,
        criteria=(cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 12, 0.01),
        flags=cv2.OPTFLOW_USE_INITIAL_FLOW,
    )
    alike = (_patches(fixed, start) * _patches(moving, end)).sum(1) > min_correlation
    good = alike & (status.ravel() > 0)
    if good.sum() < max(min_count, 0.15 * len(start)):
        return None
    start, end = ((p[good, ::-1] + 0.5).astype(float) * factor - 0.5 for p in (start, end))
    matrix, close = _fit_rigid(end, start, factor + 2.0)
    if close.sum() < max(min_count, 0.6 * len(close)):
        return None
    return Landmarks(end[close], start[close], matrix, 0.3 + 0.25 * factor)


def _shrunk(image: np.ndarray, factor: int) -> np.ndarray:
    return cv2.resize(image, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA)


def _patches(image: np.ndarray, xy: np.ndarray) -> np.ndarray:
    y, x = np.indices((_PATCH, _PATCH), np.float32).reshape(2, 1, -1) - _PATCH // 2
    patches = cv2.remap(image, xy[:, :1] + x, xy[:, 1:] + y, cv2.INTER_LINEAR, borderValue=128)
    patches = patches - patches.mean(1, keepdims=True, dtype="f4")
    return patches / (np.linalg.norm(patches, axis=1, keepdims=True) + 1e-6)


def _fit_rigid(
    moving: np.ndarray, fixed: np.ndarray, scale: float
) -> tuple[np.ndarray, np.ndarray]:
    centre, steps = moving.mean(0), fixed - moving
    tangent = (moving - centre)[:, ::-1] * (1, -1)
    shift, angle = np.median(steps, axis=0), 0.0
    for reach in scale * np.array([4, 2, 1, 1]):
        weight = 1 / (1 + np.square(steps - shift - angle * tangent).sum(1) / reach**2) ** 2
        shift = weight @ (steps - angle * tangent) / weight.sum()
        angle = weight @ ((steps - shift) * tangent).sum(1)
        angle /= weight @ np.square(tangent).sum(1) + (50 * scale) ** 2
    close = np.linalg.norm(steps - shift - angle * tangent, axis=1) < 2 * scale
    return rigid(shift, angle, centre), close
