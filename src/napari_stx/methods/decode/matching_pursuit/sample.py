"""The sample of windows that calibration is fitted on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from napari_stx.methods.decode.pixels import read_aligned
from napari_stx.model.experiment import Experiment, Image, Tile
from napari_stx.model.tasks import Arrays, run_tasks
from napari_stx.model.work import current
from napari_stx.numerics.windows import Window, even_windows

from .peaks import find_peaks, roughly_filtered
from .state import ROOT_OF_NORMAL

_SPOTS_PER_IMAGE = 180  # enough to fix a gain to a few percent
_SPOTS_PER_WORD = 80  # so that genes of a quarter of the mean abundance show their strengths
_SPOTS_TO_SETTLE = 120  # for each image
_FEWEST_WINDOWS = 4  # so that no bubble or speck decides alone
_MOST_READ = 64
_BYTES_PER_TILE = 80 * 2**20  # beyond these, the words' strengths alone are no reason to read on


@dataclass(frozen=True, eq=False)
class Sample:
    """Windows from all over the slide, whatever the region, the richest in spots first."""

    windows: list[np.ndarray]
    """Aligned (image, z, y, x) pixels."""
    spot_rows: list[np.ndarray]
    """For each window, the row of each of its spots, in order."""
    noise: np.ndarray
    """Each image's noise from pixel to pixel in its quietest window, and 0 for a missing one."""
    seen: np.ndarray
    """Whether each image has any pixels in it."""
    hot_share: float

    def part(self, least_rows: int) -> list[np.ndarray]:
        """Views of just enough of it for a calibration to settle on: windows, or bands of them."""
        wanted = _SPOTS_TO_SETTLE * len(self.noise)
        totals = np.cumsum([len(rows) for rows in self.spot_rows])
        count = max(int(np.searchsorted(totals, wanted)) + 1, _FEWEST_WINDOWS)
        count = min(count, len(self.windows) // 2 + 2)
        spare = 1 - wanted / max(totals[:count].max(initial=0), wanted)
        bands = []
        for window, rows in zip(self.windows[:count], self.spot_rows, strict=False):
            if skipped := int(spare / 2 * len(rows)):
                top, bottom = rows[skipped], rows[-skipped]
                more = max(least_rows - (bottom - top), 0) // 2
                window = window[:, :, max(top - more, 0) : bottom + more + 1]
            bands.append(window)
        return bands


def read_sample(experiment: Experiment, words: int, mend_hot_pixels: bool) -> Sample:
    """Read windows until they hold enough spots."""
    images, planes = experiment.signal, experiment.planes
    side = 256 if planes == 1 else 128 if planes <= 16 else 96
    window_bytes = 4 * len(images) * planes * side**2
    most = int(np.clip(min(2**27, current().memory // 12) // window_bytes, 1, 20))
    tiles = [tile for tile in experiment.tiles if any(image in tile.stacks for image in images)]
    candidates = [(tile, window) for tile in tiles for window in even_windows(tile.shape, side)]
    order = np.random.default_rng(0).permutation(len(candidates))[:_MOST_READ].tolist()
    least = _SPOTS_PER_IMAGE * len(images)
    wanted = max(least, _SPOTS_PER_WORD * words)
    kept: list[Arrays] = []
    spots, read, count = 0, 0, _FEWEST_WINDOWS
    while read < len(order) and spots <= wanted:
        jobs = [(*candidates[i], images, mend_hot_pixels) for i in order[read : read + count]]
        kept += run_tasks(_read, jobs, "Sampling", task_bytes=3 * window_bytes, checkpoint=False)
        kept = sorted(kept, key=lambda one: -len(one["rows"]))[:most]
        spots, read = sum(len(one["rows"]) for one in kept), read + count
        if read * window_bytes >= _BYTES_PER_TILE * len(tiles):
            wanted = least
        count = 2 if spots * (1 + 2 / len(kept)) > wanted else 4
    noises = np.reshape([one["noise"] for one in kept], (-1, len(images))).min(0, initial=np.inf)
    return Sample(
        [one["pixels"] for one in kept],
        [one["rows"] for one in kept],
        np.where(np.isfinite(noises), noises, 0),
        np.reshape([one["seen"] for one in kept], (-1, len(images))).sum(0) > 0,
        float(np.mean([one["hot"] for one in kept])) if kept else 0.0,
    )


def map_windows(
    function: Callable[..., Arrays], windows: Sequence[np.ndarray], *settings: Any
) -> list[Arrays]:
    """``function(window, *settings)`` for each, on this machine's threads: the pixels are here."""
    jobs = [(window, *settings) for window in windows]
    task_bytes = 2 * max((window.nbytes for window in windows), default=0)
    with replace(current(), scheduler=None, on_progress=None).active():
        return list(run_tasks(function, jobs, "", task_bytes=task_bytes, checkpoint=False))


def _read(tile: Tile, window: Window, images: Sequence[Image], mend: bool) -> Arrays:
    from napari_stx.methods.decode.repair import hot_pixels

    pixels = read_aligned(tile, images, window, mend_hot_pixels=mend)
    some_planes = roughly_filtered(pixels[:, :: 1 + pixels.shape[1] // 4], 1.5)
    peaks = find_peaks(some_planes, len({image.round for image in images}))
    raw = tile.raw(next(image for image in images if image in tile.stacks), window)[0]
    return {
        "pixels": pixels,
        "rows": np.sort(peaks["y"]),
        "noise": _pixel_noise(pixels),
        "seen": np.isfinite(pixels[:, :, ::4, ::4]).any((1, 2, 3)),
        "hot": np.array(len(hot_pixels(raw)) / raw.size),
    }


def _pixel_noise(pixels: np.ndarray) -> np.ndarray:
    """Each image's noise from pixel to pixel, and infinity where it is mostly missing."""
    rows, columns = (n - n % 8 for n in pixels.shape[2:])
    down = pixels[:, :, 0:rows:8, :columns] - pixels[:, :, 1:rows:8, :columns]
    roots = np.sqrt(np.abs(down[..., ::2] - down[..., 1::2]) / 2).reshape(len(pixels), -1)
    seen = np.isfinite(roots).sum(1)
    noise = (np.fmax(roots, 0).sum(1) / np.maximum(seen, 1) / ROOT_OF_NORMAL) ** 2
    return np.where(seen > roots.shape[1] / 4, noise, np.inf)
