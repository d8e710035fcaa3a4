"""Codes that light one channel in each round, read letter by letter."""

from __future__ import annotations

import numpy as np

from napari_stx.methods.decode.smfish.laplacian import peaks, sample

_DARK = 0.3  # of a spot's brightest round: where a code has dark rounds, less than this is dark


def find_peaks(volume: np.ndarray, least: float) -> tuple[np.ndarray, np.ndarray]:
    """The z, y, x of peaks above `least`, as voxels and refined by a parabola along each axis."""
    volume = np.nan_to_num(volume)
    voxels = peaks(volume, volume > least)
    places, top = voxels.astype(float), sample(volume, voxels)
    for axis, step in enumerate(np.eye(3, dtype=int)):
        before, after = sample(volume, voxels - step), sample(volume, voxels + step)
        places[:, axis] += (after - before) / np.maximum(2 * (2 * top - before - after), 1e-9)
    return voxels, np.clip(places, 0, np.subtract(volume.shape, 1))


def call_letters(readings: np.ndarray, codes: np.ndarray) -> dict[str, np.ndarray]:
    """The word that each spot's brightest channels spell, from (spot, round, channel) light.

    A round that is NaN or tied is missing, and the call stands only if the others decide it.
    """
    light = np.fmax(readings, 0)
    lit = codes.any(2, keepdims=True)
    dark_level = _DARK * light.max((1, 2), keepdims=True) * (lit.any(0) & ~lit.all(0))
    light, codes = np.concatenate([light, dark_level], 2), np.concatenate([codes, ~lit], 2)
    second, best = np.moveaxis(np.sort(light, axis=2)[:, :, -2:], 2, 0)
    known = np.isfinite(readings).any(2) & (best > second)
    # An image that is missing may be the one that shone, if none of the others did.
    known &= np.isfinite(readings).all(2) | (best > _DARK * light.max((1, 2))[:, None])
    spelled = (light == best[:, :, None]) & known[:, :, None]

    flat = codes.reshape(len(codes), -1).T.astype(np.float32)
    word, matches = np.zeros((2, len(light)), np.int32)
    for start in range(0, len(light), 4096):
        part = slice(start, start + 4096)
        agreeing = spelled[part].reshape(-1, len(flat)).astype(np.float32) @ flat
        word[part] = agreeing.argmax(1)
        matches[part] = (agreeing == known[part].sum(1, keepdims=True)).sum(1)
    level = np.maximum((best * known).sum(1) / np.maximum(known.sum(1), 1), 1e-3)
    weakest = best.min(1, where=known, initial=1e3)
    return {
        "word": word,
        "reason": np.select([matches == 0, matches > 1], [1, 2], 0).astype(np.int8),
        "amplitude": level.astype(np.float32),
        "score": 3 * np.log(np.maximum(weakest, 1e-3) / 0.1),
        "margin": 1 + 8 * (1 - second / np.maximum(best, 1e-9)).min(1, where=known, initial=1),
        "weakest": (weakest / level).astype(np.float32),
        "surplus": (second.max(1, where=known, initial=0) / level).astype(np.float32),
        "offset": np.zeros(len(word), np.float32),
    }
