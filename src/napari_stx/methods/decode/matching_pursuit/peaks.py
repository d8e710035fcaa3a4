"""The clear peaks of filtered windows, found without the codebook."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from napari_stx.model.tasks import Arrays

_SIGNIFICANT = 6.0


def roughly_filtered(pixels: np.ndarray, sigma: float) -> np.ndarray:
    """A band-passed copy, for when only a guess at the spots' width is known."""
    from napari_stx.methods.decode.band_pass import band_pass

    out = pixels.copy()
    band_pass(out, sigma, 2 * sigma)
    return out


def find_peaks(filtered: np.ndarray, rounds: int) -> Arrays:
    """The clear peaks in (image, z, y, x) pixels, but not those that stay on, as tissue does.

    Each has its ``image``, ``z``, ``y``, ``x``, ``height``, and (peak, image) ``readings``.
    ``noise`` is each image's.
    """
    noise = _robust_noise(filtered)
    tops = []
    for volume, deviation in zip(filtered, noise.tolist(), strict=True):
        flat = np.fmax.reduce(volume, initial=0)
        rows = np.flatnonzero(flat > max(_SIGNIFICANT * deviation, 0.02 * flat.max()))
        around = cv2.dilate(flat, None)  # type: ignore[call-overload]
        tops.append(rows[flat.take(rows) >= around.take(rows)])
    image = np.repeat(np.arange(len(tops)), list(map(len, tops)))
    y, x = np.divmod(np.concatenate(tops), filtered.shape[3])
    columns = np.fmax(filtered[image, :, y, x], 0)
    z, height = columns.argmax(1), columns.max(1)
    readings, channels = filtered[:, z, y, x], len(filtered) // rounds
    series = readings.reshape(rounds, channels, len(z))[:, image % channels, np.arange(len(z))]
    transient = np.fmin.reduce(series, axis=0) < 0.25 * height
    transient |= transient.sum() <= 0.1 * len(z)  # as with a single round
    peaks = {"image": image, "z": z, "y": y, "x": x, "height": height, "readings": readings.T}
    return {name: values[transient] for name, values in peaks.items()} | {"noise": noise}


def _robust_noise(filtered: np.ndarray) -> np.ndarray:
    """Each image's noise from its median absolute deviation, and 0 for a missing one."""
    sizes = np.abs(filtered[:, :, 1::5, 1::5]).reshape(len(filtered), -1)
    sizes = np.sort(sizes, axis=1)  # NaN goes last
    middle = np.isfinite(sizes).sum(1) // 2
    median = sizes[np.arange(len(sizes)), middle] if sizes.size else middle * 0.0
    return 1.48 * np.nan_to_num(median)


@dataclass(frozen=True, eq=False)
class Peaks:
    """The clear peaks of a sample."""

    image: np.ndarray
    """The image that each was found in."""
    readings: np.ndarray
    """(peak, image): every image's filtered height there."""
    noise: np.ndarray
    """Each image's, after the filter."""

    @classmethod
    def of(cls, found: Sequence[Arrays], images: int) -> Peaks:
        """From what `find_peaks` gave for each window."""
        image = np.concatenate([np.zeros(0, int), *(one["image"] for one in found)])
        readings = np.concatenate(
            [np.zeros((0, images), "f4"), *(one["readings"] for one in found)]
        )
        noises = np.reshape([one["noise"] for one in found], (-1, images))
        return cls(image, readings, noises.sum(0) / np.maximum((noises > 0).sum(0), 1))

    def gains(self, used: np.ndarray | None = None) -> np.ndarray:
        """Each image's, from its brighter peaks.

        The images that are `used` set the usual brightness. By default those with most light do.
        """
        own, light = np.zeros((2, len(self.noise)))
        heights = self.readings[np.arange(len(self.image)), self.image]
        for index in np.flatnonzero(np.bincount(self.image)):
            mine = np.sort(heights[self.image == index])
            high = np.interp(0.9 * (len(mine) - 1), np.arange(len(mine)), mine)
            own[index], light[index] = np.median(mine[mine > 0.3 * high]), len(mine)
        # An image with few spots or none must not have its noise, or a neighbour's leak, blown up.
        # Where there is noise, it is the measure: images may have been saved on different scales.
        noiseless = self.noise[own.argmax()] < 1e-3 * own.max()
        scale = np.maximum(self.noise, 1e-3 * (own.max() if noiseless else own))
        scale = np.where(self.noise > 0, scale, scale.max() or 1.0)
        light *= own / scale
        lit = (light > 0.1 * light.max() if used is None else used) & (own > 0)
        usual = np.median(own[lit] / scale[lit]) if lit.any() else 20.0
        return np.maximum(own, usual * scale * np.where(lit | (used is None), 0.5, 1.0))

    def spots(self) -> np.ndarray:
        """(spot, image) heights over the gains. A spot counts once, in its brightest image."""
        heights = self.readings / self.gains().astype(np.float32)
        return heights[np.where(np.isnan(heights), 0, heights).argmax(1) == self.image]
