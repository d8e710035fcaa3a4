"""Running a finder over every chunk of every tile, so that each molecule is reported once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from napari_stx.model import molecule_table
from napari_stx.model.experiment import Experiment, Image, Tile
from napari_stx.model.molecule_table import MoleculeTable, Part
from napari_stx.model.mosaic import bounds, boxes
from napari_stx.model.tasks import Arrays, Outputs, chunk_side, run_tasks
from napari_stx.model.warp import Warp
from napari_stx.numerics.windows import Chunk, even_windows, with_halo

Finder = Callable[..., Arrays]
"""``finder(tile, window, *settings)``, at the top of a module.

It returns arrays with one value for each call: ``z``, ``y`` and ``x`` in the window's pixels, an
integer ``word`` (which gene), and any others.
"""

MOST_SAMPLED = 2**19
"""How many of a slide's calls its models are fitted on."""

_SEAM_PX = 1.0  # how far two chunks may disagree about the place of one molecule, either way
_EDGE_PX = 2.0  # a spot closer than this to an image's edge is not wholly seen
_WINDOW_BYTES = 400e6  # the most that a stack's larger chunk may take, for its smaller halo
_ANYWHERE = (-np.inf, -np.inf, np.inf, np.inf)


class _Footprint(NamedTuple):
    """What a tile saw, without its pixels."""

    origin: tuple[int, int]
    shape: tuple[int, int]
    warps: tuple[Warp, ...]


def find_in_chunks(
    experiment: Experiment,
    finder: Finder,
    settings: tuple[Any, ...],
    *,
    halo: int,
    label: str,
    bytes_per_pixel: float,
) -> MoleculeTable:
    """The finder's arrays as columns, with x, y and z in the common frame, and the tile's name.

    Chunks are cut from whole tiles, so a region gives the same calls as the slide does there.
    ``field_y`` and ``field_x`` give the place in the tile, from -1 to 1. The calls stay in the
    tasks' checkpoints, and the parts are about equal runs of whole chunks.
    """
    tiles, images = experiment.tiles, experiment.signal
    is_light = experiment.planes == 1 or bytes_per_pixel * 512**2 <= _WINDOW_BYTES
    side = chunk_side(bytes_per_pixel, largest=512 if is_light else 256)
    wanted, edges = bounds(experiment), boxes(tiles)
    low, high = np.array([(s.start, s.stop) for s in wanted]).T
    views = [_footprint(tile, images) for tile in tiles]
    jobs, tile_of = [], []
    for index, tile in enumerate(tiles):
        for core in even_windows(tile.shape, side):
            start, stop = np.array([(s.start, s.stop) for s in core]).T + tile.origin
            if (start > high).any() or (stop < low).any() or not views[index].warps:
                continue
            near = np.flatnonzero(((edges[:, :2] < stop) & (edges[:, 2:] > start)).all(1))
            rivals = [views[i] for i in near], int(np.searchsorted(near, index))
            jobs.append((finder, tile, with_halo(core, halo, tile.shape), *rivals, settings))
            tile_of.append(index)
    task_bytes = bytes_per_pixel * (side + 2 * halo) ** 2
    found = run_tasks(_find, jobs, label, task_bytes=task_bytes)
    if not found:  # the finder still names the columns
        corner = with_halo((slice(0, 1), slice(0, 1)), halo, tiles[0].shape)
        tried = _find(finder, tiles[0], corner, views[:1], 0, settings)
        found, tile_of = Outputs([{name: values[:0] for name, values in tried.items()}]), [0]
    names = [tile.name for tile in tiles]
    named = pd.Categorical(names, list(dict.fromkeys(names)))[tile_of]
    return _as_table(found, _kept(found, experiment), named, experiment)


def _kept(found: Outputs, experiment: Experiment) -> list[np.ndarray]:
    """For each chunk, as packed bits: its calls in the region that no other chunk stands for."""
    top, left, bottom, right = np.divide(experiment.region or _ANYWHERE, experiment.pixel_um)
    kept, seams = [], []
    for index in range(len(found)):
        calls = found.named(index, ("z", "y", "x", "word", "share"))
        y, x, rows = calls["y"], calls["x"], np.flatnonzero(calls["share"] < 1)
        kept.append(np.packbits((y >= top) & (y <= bottom) & (x >= left) & (x <= right)))
        seams.append({name: values[rows] for name, values in calls.items()})
        seams[-1] |= {"row": rows.astype(np.int32), "chunk": np.full(len(rows), index, np.int32)}
    near = {name: np.concatenate([one.pop(name) for one in seams]) for name in list(seams[0])}
    repeated = _duplicates(near)
    for chunk, row in zip(*(near[k][repeated].tolist() for k in ("chunk", "row")), strict=True):
        kept[chunk][row // 8] &= 255 - (128 >> row % 8)
    return kept


def _as_table(
    found: Outputs, kept: list[np.ndarray], tiles: pd.Categorical, experiment: Experiment
) -> MoleculeTable:
    """The `kept` calls of the chunks, which lie in these `tiles`."""
    steps = {"z": experiment.plane_um, "y": experiment.pixel_um, "x": experiment.pixel_um}
    sizes = np.array([np.count_nonzero(np.unpackbits(bits)) for bits in kept])

    def read(chunks: np.ndarray, names: list[str]) -> pd.DataFrame:
        arrays = [found.named(chunk, names) for chunk in chunks]
        rows = [np.flatnonzero(np.unpackbits(kept[chunk])) for chunk in chunks]
        columns: dict[str, Any] = {"tile": tiles[chunks].repeat(sizes[chunks])}
        for name in arrays[0]:
            values = np.concatenate([one[name][at] for one, at in zip(arrays, rows, strict=True)])
            columns[name] = values.astype(float) * steps[name] if name in steps else values
        return pd.DataFrame({name: columns[name] for name in names}, copy=False)

    total, middles = int(sizes.sum()), sizes.cumsum() - (sizes + 1) // 2
    part = middles * -(-total // molecule_table.PART_ROWS) // max(total, 1)
    runs = (np.flatnonzero(part == index) for index in np.unique(part[sizes > 0]))
    columns = [*(name for name in found[0] if name != "share"), "tile"]
    parts = tuple(Part(int(sizes[run].sum()), partial(read, run)) for run in runs)
    return MoleculeTable(read(np.zeros(1, int), columns).iloc[:0], parts)


def _footprint(tile: Tile, images: Sequence[Image]) -> _Footprint:
    warps = (tile.warps.get(image) or Warp() for image in images if image in tile.stacks)
    return _Footprint(tile.origin, tile.shape, tuple(Warp(warp.matrix) for warp in warps))


def _find(
    finder: Finder, tile: Tile, chunk: Chunk, views: Sequence[_Footprint], own: int, settings: Any
) -> Arrays:
    calls = dict(finder(tile, chunk.window, *settings))
    y, x = calls["y"].astype(float) + chunk.corner[0], calls["x"].astype(float) + chunk.corner[1]
    # The share of the corners of a small box around each call that lie in this chunk's territory.
    corners = np.array(list(product((-_SEAM_PX, _SEAM_PX), repeat=2)))
    at_y = np.clip(y + corners[:, :1], 0, tile.shape[0] - 1)
    at_x = np.clip(x + corners[:, 1:], 0, tile.shape[1] - 1)
    mine = chunk.holds(at_y, at_x)
    if len(views) > 1:
        mine &= _best_tile(views, at_y + tile.origin[0], at_x + tile.origin[1]) == own
    calls |= {
        "y": y + tile.origin[0],
        "x": x + tile.origin[1],
        "field_y": (2 * (y + 0.5) / tile.shape[0] - 1).astype(np.float32),
        "field_x": (2 * (x + 0.5) / tile.shape[1] - 1).astype(np.float32),
        "share": mine.mean(0, dtype=np.float32),
    }
    return {name: values[mine.any(0)] for name, values in calls.items()}


def _best_tile(views: Sequence[_Footprint], y: np.ndarray, x: np.ndarray) -> np.ndarray:
    """The tile that saw each place in most images and, among equals, its `mosaic.owner`."""
    merit = np.zeros((len(views), *y.shape))
    for view, total in zip(views, merit, strict=True):
        v, u = y - view.origin[0], x - view.origin[1]
        rows, columns = view.shape
        down = np.clip(np.minimum(v + 0.5, rows - 0.5 - v), 0, None)
        depth = down * np.clip(np.minimum(u + 0.5, columns - 0.5 - u), 0, None)
        for warp in view.warps:
            raw_y, raw_x = warp.to_raw(v, u)
            seen = (raw_y >= _EDGE_PX) & (raw_y <= rows - 1 - _EDGE_PX)
            total += seen & (raw_x >= _EDGE_PX) & (raw_x <= columns - 1 - _EDGE_PX)
        total[:] = np.where(depth > 0, total + depth / (rows * columns), -1)
    return merit.argmax(0)


def _duplicates(calls: Arrays) -> np.ndarray:
    """Mark the lesser of two calls of one molecule that chunks made either side of a seam."""
    chunk, share = calls["chunk"], calls["share"]
    repeated = np.zeros(len(chunk), bool)
    # Along a diagonal, the calls of both upright and level seams are spread out.
    rows = np.lexsort((calls["y"] + calls["x"], calls["word"]))
    for gap in range(1, len(rows)):
        a, b = rows[:-gap], rows[gap:]
        dz, dy, dx = (calls[axis][b] - calls[axis][a] for axis in "zyx")
        close = (calls["word"][a] == calls["word"][b]) & (dy + dx < 4 * _SEAM_PX)
        if not close.any():
            break
        close &= (chunk[a] != chunk[b]) & (np.hypot(dy, dx) < 2 * _SEAM_PX) & (np.abs(dz) < 1.5)
        repeated[np.where(share[a] >= share[b], b, a)[close]] = True
    return repeated
