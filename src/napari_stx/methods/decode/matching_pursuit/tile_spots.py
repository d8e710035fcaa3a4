"""A few spots from each tile, to show whether its files are in the order of the others'."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from napari_stx.methods.decode.pixels import read_aligned
from napari_stx.model.experiment import Experiment, Image, Tile
from napari_stx.model.mosaic import bounds, boxes
from napari_stx.model.tasks import Arrays, run_tasks

from .mixing import Calibration
from .peaks import Peaks, find_peaks

_MOST_SPOTS = 400


def tile_spots(experiment: Experiment, known: Calibration) -> Iterator[tuple[str, np.ndarray]]:
    """Each tile's name, and (spot, round, channel) heights from its middle, within the region."""
    if len(experiment.tiles) < 2:
        return
    images, edges = experiment.signal, boxes(experiment.tiles)
    low, high = np.array([(s.start, s.stop) for s in bounds(experiment)]).T
    wanted = ((edges[:, :2] < high) & (edges[:, 2:] > low)).all(1)
    tiles = [tile for tile, inside in zip(experiment.tiles, wanted, strict=True) if inside]
    # A sixteenth of a tile keeps the cost to a few percent of decoding it.
    side = int(
        np.clip(min(experiment.tiles[0].shape) // 4, 128, 256 if experiment.planes == 1 else 128)
    )
    jobs = [(tile, images, known, side) for tile in tiles]
    task_bytes = 8 * len(images) * experiment.planes * side**2
    found = run_tasks(_spots, jobs, "Sampling", task_bytes=task_bytes, checkpoint=False)
    for tile, one in zip(tiles, found, strict=True):
        yield tile.name, one["heights"]


def _spots(tile: Tile, images: Sequence[Image], known: Calibration, side: int) -> Arrays:
    rows, columns = (slice(max(n - side, 0) // 2, min((n + side) // 2, n)) for n in tile.shape)
    pixels = read_aligned(tile, images, (rows, columns))
    known.filter(pixels)
    peaks = Peaks.of([find_peaks(pixels, len(known.gains))], len(images))
    heights = peaks.spots().reshape(-1, *known.gains.shape)
    return {"heights": heights[:: len(heights) // _MOST_SPOTS + 1].astype(np.float32)}
