"""Estimating gains, crosstalk and carry-over: first from peaks, then from clear calls."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from napari_stx.methods.decode.matching_pursuit.mixing import Calibration
from napari_stx.methods.decode.matching_pursuit.sample import (
    noise_of,
    passing_peaks,
)
from napari_stx.model.tasks import Arrays


def first_gains(
    windows: Sequence[np.ndarray], known: Calibration, used: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Gains from each image's brighter peaks, and all images' heights at the peaks."""
    images, heights, readings = [np.zeros(0)], [np.zeros(0)], [np.zeros((0, used.size))]
    deviations = [np.zeros(used.size)]
    for pixels in windows:
        if sum(map(len, heights)) > 100 * used.size:
            break
        window = pixels.copy()
        known.filter(window)
        deviations.append(noise_of(window))
        peaks, height = passing_peaks(window, len(used))
        images.append(peaks[:, 0])
        heights.append(height)
        readings.append(window[:, peaks[:, 1], peaks[:, 2], peaks[:, 3]].T)
    image, height = np.concatenate(images), np.concatenate(heights)
    noises = np.array(deviations)
    noise = noises.sum(0) / np.maximum((noises > 0).sum(0), 1)
    own = np.zeros(used.size)
    for index in np.unique(image).astype(int):
        mine = height[image == index]
        own[index] = np.median(mine[mine > 0.3 * np.quantile(mine, 0.9)])
    # An image with few spots or none must not have its noise, or its neighbour's leak, blown up.
    # Where there is noise, it is the measure: images may have been saved on different scales.
    noiseless = noise[own.argmax()] < 1e-3 * own.max()
    scale = np.maximum(noise, 1e-3 * (own.max() if noiseless else own))
    scale = np.where(noise > 0, scale, scale.max() or 1.0)
    lit = used.ravel() & (own > 0)
    usual = np.median(own[lit] / scale[lit]) if lit.any() else 20.0
    gains = np.maximum(own, usual * scale * np.where(lit, 0.5, 1.0))
    at_peaks = (np.concatenate(readings) / gains).reshape(-1, *used.shape)
    return gains.reshape(used.shape), at_peaks


def shrunk_median(values: np.ndarray, doubt: float = 3.0) -> float:
    """The median, drawn towards 0 when there are few values."""
    values = values[np.isfinite(values)]
    return float(np.median(values)) * len(values) / (len(values) + doubt) if len(values) else 0.0


def _log(values: np.ndarray) -> np.ndarray:
    return np.log(np.where(values > 0, values, np.nan))


def corrected(known: Calibration, codes: np.ndarray, calls: Arrays) -> Calibration:
    """Move what is left in the calls' dark images into the mixing, and level their bright ones."""
    lit, level = codes[calls["word"]], calls["amplitude"][:, None, None]
    reading = calls["reading"].reshape(lit.shape)
    source = np.where(lit & (reading > 0.5 * level), reading, np.nan)
    dark = np.where(lit, np.nan, reading)
    channels = range(lit.shape[2])
    leaks = np.array(
        [[shrunk_median(dark[:, :, c] / source[:, :, d]) for c in channels] for d in channels]
    )
    crosstalk = (np.eye(len(leaks)) + leaks) @ known.crosstalk
    own = np.diag(crosstalk).copy()
    carry_over = known.carry_over + shrunk_median(dark[:, 1:] / source[:, :-1])

    # Each height is its molecule's level times its image's gain: a median polish parts the two.
    logs = _log(np.where(lit & (reading > 0.2 * level), reading, np.nan)).reshape(
        -1, lit[0:1].size or 1
    )
    step = np.zeros(known.gains.size)
    seen = np.isfinite(logs)
    for _ in range(4 if len(logs) else 0):
        levels = np.nansum(logs - step, axis=1) / (seen.sum(1) + 0.5)
        levels -= np.median(levels)
        step = np.array([shrunk_median(column - levels, 1.0) for column in logs.T])
    shown = (
        (seen.sum(0) >= 5).reshape(known.gains.shape)
        if len(logs)
        else np.zeros_like(known.gains, bool)
    )
    gains = known.gains * np.exp(step).reshape(shown.shape) * own
    gains = _like_the_rest(gains, shown, known.noise)
    change = gains / known.gains
    change = np.exp(np.log(change).mean(0))
    crosstalk = np.clip(crosstalk * change[:, None] / own[:, None] / change, 0, None)
    np.fill_diagonal(crosstalk, 1)
    carry_over = float(np.clip(carry_over, 0, 0.9))
    return replace(known, gains=gains, crosstalk=crosstalk, carry_over=carry_over)


def _like_the_rest(gains: np.ndarray, shown: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Gains for images that showed too few molecules: their channel's, or failing that others'."""
    gains = gains.copy()
    for channel, (column, sure) in enumerate(zip(gains.T, shown.T, strict=True)):
        if sure.any():
            column[~sure] = np.median(column[sure])
        elif shown.any():
            mine, theirs = np.median(noise[:, channel]), np.median(noise[shown])
            column[:] = np.median(gains[shown]) * (mine / theirs if mine and theirs else 1)
    return gains


def unlit_images(codes: np.ndarray, calls: Arrays) -> np.ndarray:
    """The images that are dark for nearly all the calls that should shine in them."""
    lit = codes.reshape(len(codes), -1)[calls["word"]] & np.isfinite(calls["reading"])
    shone = lit & (calls["reading"] > 0.3 * calls["amplitude"][:, None])
    return (lit.sum(0) >= 10) & (shone.sum(0) < 0.2 * lit.sum(0))


def tied_images(codes: np.ndarray, calls: Arrays) -> np.ndarray:
    """The images of rounds in which molecules shine in every channel, as they do in no other."""
    lit = codes[calls["word"]]
    reading = calls["reading"].reshape(lit.shape)
    own, other = np.where(lit, reading, 0).max(2), np.where(lit, np.inf, reading).min(2)
    shown = own > 0.5 * calls["amplitude"][:, None]
    ratios = np.where(shown, other, np.nan) / np.where(shown, own, 1)
    ties = np.array([shrunk_median(column) for column in ratios.T])
    return np.repeat((ties > 0.6) & (np.median(ties) < 0.3), lit.shape[2])
