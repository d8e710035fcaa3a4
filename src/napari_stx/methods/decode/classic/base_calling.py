"""Base calling, for codes that light one channel in each round."""

from __future__ import annotations

import numpy as np

from napari_stx.methods.decode.pixels import local_maxima, values_at

_DARK = 0.3  # of a spot's brightest round: where a code has dark rounds, less than this is dark


def find_peaks(volume: np.ndarray, least: float) -> tuple[np.ndarray, np.ndarray]:
    """The z, y, x of peaks above `least`, as voxels and refined by a parabola along each axis."""
    volume = np.nan_to_num(volume)
    voxels = local_maxima(volume, volume > least)
    positions, top = voxels.astype(float), values_at(volume, voxels)
    for axis, step in enumerate(np.eye(3, dtype=int)):
        before, after = values_at(volume, voxels - step), values_at(volume, voxels + step)
        positions[:, axis] += (after - before) / np.maximum(2 * (2 * top - before - after), 1e-9)
    return voxels, np.clip(positions, 0, np.subtract(volume.shape, 1))


def call_bases(readings: np.ndarray, codes: np.ndarray) -> dict[str, np.ndarray]:
    """The word that each spot's brightest channels spell, from (spot, round, channel) light.

    A round that is NaN or tied is missing, and the call stands only if the others decide it.
    """
    intensity = np.fmax(readings, 0)
    lit = codes.any(2, keepdims=True)
    dark_threshold = _DARK * intensity.max((1, 2), keepdims=True) * (lit.any(0) & ~lit.all(0))
    intensity = np.concatenate([intensity, dark_threshold], 2)
    codes = np.concatenate([codes, ~lit], 2)
    second, best = np.moveaxis(np.sort(intensity, axis=2)[:, :, -2:], 2, 0)
    known = np.isfinite(readings).any(2) & (best > second)
    # An image that is missing may be the one that shone, if none of the others did.
    known &= np.isfinite(readings).all(2) | (best > _DARK * intensity.max((1, 2))[:, None])
    spelled = (intensity == best[:, :, None]) & known[:, :, None]

    flat = codes.reshape(len(codes), -1).T.astype(np.float32)
    word, matches = np.zeros((2, len(intensity)), np.int32)
    for start in range(0, len(intensity), 4096):
        part = slice(start, start + 4096)
        agreeing = spelled[part].reshape(-1, len(flat)).astype(np.float32) @ flat
        word[part] = agreeing.argmax(1)
        matches[part] = (agreeing == known[part].sum(1, keepdims=True)).sum(1)
    amplitude = np.maximum((best * known).sum(1) / np.maximum(known.sum(1), 1), 1e-3)
    weakest = best.min(1, where=known, initial=1e3)
    return {
        "word": word,
        "reason": np.select([matches == 0, matches > 1], [1, 2], 0).astype(np.int8),
        "amplitude": amplitude.astype(np.float32),
        "score": 3 * np.log(np.maximum(weakest, 1e-3) / 0.1),
        "margin": 1 + 8 * (1 - second / np.maximum(best, 1e-9)).min(1, where=known, initial=1),
        "weakest": (weakest / amplitude).astype(np.float32),
        "surplus": (second.max(1, where=known, initial=0) / amplitude).astype(np.float32),
        "offset": np.zeros(len(word), np.float32),
    }
