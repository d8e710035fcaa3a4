"""From a function that labels one patch to the labels of a whole slide.

Patches overlap by a halo. An object belongs to the chunk that holds its centre, and is kept as a
box and runs of pixels, from which any chunk of the label image is painted when it is read.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import shapely
from dask.tokenize import tokenize

from napari_stx.methods.segment.packed import mask_of, pack, paint
from napari_stx.model.errors import InputError
from napari_stx.model.labels import lazy, lazy_labels, occupied_windows, window_at
from napari_stx.model.raster import Array, Raster, as_raster, load
from napari_stx.model.results import counted
from napari_stx.model.runs import encode
from napari_stx.model.tasks import Arrays, Outputs, chunk_side, run_tasks
from napari_stx.model.work import not_measured, passed, record, track
from napari_stx.numerics.components import components
from napari_stx.numerics.side_by_side import side_by_side
from napari_stx.numerics.windows import Chunk, Window, with_halo

Backend = Callable[..., np.ndarray]
"""Patches in, one label image out. It must pickle: a module's function, or a partial of one."""

_PAINTED = 1024  # labels are read in squares of this side, and a chunk is painted whole for each
_TOUCHING = 64  # pixels; a stage's error leaves such gaps between tiles that were meant to meet


def segment_slide(
    backend: Backend,
    rasters: Sequence[Raster],
    label: str,
    *,
    halo: int,
    align: int = 1,
    bytes_per_pixel: float = 64,
) -> Raster:
    """Label a slide patch by patch. Ids count from 1 in reading order of the objects' centres.

    `halo` covers an object and all that decides its shape; patches start at multiples of `align`.
    """
    side, outputs = _run(_own_objects, backend, rasters, label, halo, align, bytes_per_pixel, 0)
    names = ("low", "high", "centre", "depth")
    tables = [[part[name] for name in names] for part in outputs]
    low, high, centre, depth = (np.concatenate(column) for column in zip(*tables, strict=True))
    counts = [len(table[0]) for table in tables]
    kept = np.flatnonzero(~_duplicates(outputs, counts, low, high, depth))
    order = kept[np.lexsort(np.roll(centre[kept], 2, 1).T[::-1])]
    ids = np.zeros(len(low), np.uint32)
    ids[order] = np.arange(1, len(order) + 1)
    _check_count(len(order), "Nothing was found in the stain")
    token = tokenize(backend, [raster.data for raster in rasters], side, halo)
    labels = _mosaic(rasters[0], side, outputs, np.split(ids, np.cumsum(counts)[:-1]), token)
    return labels.within(_covering(rasters[0].boxes, low[kept], high[kept]))


def grow_slide(
    backend: Backend,
    rasters: Sequence[Raster],
    label: str,
    *,
    halo: int,
    align: int = 1,
    bytes_per_pixel: float = 64,
) -> Raster:
    """Reshape the labels in the first raster patch by patch, keeping their ids."""
    side, outputs = _run(_own_pixels, backend, rasters, label, halo, align, bytes_per_pixel, halo)
    token = tokenize(backend, [raster.data for raster in rasters], side, halo)
    labels = _mosaic(rasters[0], side, outputs, [part["id"] for part in outputs], token)
    boxes = rasters[0].boxes
    return labels.within(None if boxes is None else boxes + np.array([-1, -1, 1, 1]) * halo)


def _covering(boxes: np.ndarray | None, low: np.ndarray, high: np.ndarray) -> np.ndarray | None:
    """The stain's boxes, and those of any objects that reach beyond them."""
    if boxes is None:
        return None
    own = np.c_[low[:, -2:], high[:, -2:]]
    imaged = shapely.union_all(shapely.box(*boxes.T))
    shapely.prepare(imaged)
    return np.r_[boxes, own[~shapely.covers(imaged, shapely.box(*own.T))]]


def on_one_grid(nuclear_stain: Raster | Array, cell_stain: Raster | Array) -> tuple[Raster, Raster]:
    """Both stains as rasters, if their pixels correspond."""
    first, second = as_raster(nuclear_stain), as_raster(cell_stain)
    grids = [(one.data.shape, one.scale, one.translate) for one in (first, second)]
    if grids[0][0] != grids[1][0] or not np.allclose(grids[0][1:], grids[1][1:]):
        raise InputError(
            f"The nuclear and cell stains differ in shape, pixel size or origin ({grids[0]} and "
            f"{grids[1]}): give both on one grid."
        )
    return first, second


def blank_like(raster: Raster) -> Raster:
    """The lazy label image of a slide in which nothing was found."""
    _check_count(0, "The stain shows nothing but noise")
    shape = raster.data.shape
    blank = lazy_labels({}, shape, 1024, tokenize(shape))
    return replace(raster, data=blank).within(raster.boxes)


def _check_count(count: int, why_none: str) -> None:
    record(count=count)
    if count:
        passed("nothing_segmented", f"The segmentation found {counted(count, 'object')}.")
    else:
        not_measured(
            "nothing_segmented",
            f"{why_none}, so there are no cells. If there is tissue, name the right channel with "
            "--channels 'NAME=nuclei', or set the method's diameter and threshold.",
        )


def scattered(raster: Raster, side: int) -> Iterator[Window]:
    """Whole windows that cover the tissue, in a fixed order whose first few are a fair sample.

    Each well or core is cut by itself, so the sample is the same however far apart they lie.
    """
    pieces = list(_pieces(raster))
    grids = [piece.occupied(side) for _, piece in pieces]
    occupied = np.concatenate([grid.ravel() for grid in grids])
    starts = np.cumsum([0, *(grid.size for grid in grids)])
    order = np.random.default_rng(0).permutation(len(occupied))
    for index in order[occupied[order]]:
        at = np.searchsorted(starts, index, "right") - 1
        corner, piece = pieces[at]
        window = window_at(divmod(index - starts[at], grids[at].shape[1]), piece.data.shape, side)
        y, x = (
            slice(first + max(0, span.stop - side), first + span.stop)
            for first, span in zip(corner, window, strict=True)
        )
        yield y, x


def _pieces(raster: Raster) -> Iterator[tuple[Sequence[int], Raster]]:
    """The corner and footprint of each group of tiles that touch, in the order of the tiles."""
    boxes, piece = raster.boxes, np.zeros(1, int)
    if boxes is not None and len(boxes) > 1:
        shapes = shapely.box(*boxes.T)
        pairs = shapely.STRtree(shapes).query(shapes, "dwithin", _TOUCHING)
        piece = components(pairs[0], pairs[1], len(boxes))
    if boxes is None or not piece.any():
        yield (0, 0), raster
        return
    for index in range(piece.max() + 1):
        own = boxes[piece == index]
        low, high = own[:, :2].min(0), own[:, 2:].max(0)
        yield low.tolist(), Raster(np.broadcast_to(0, high - low)).within(own - np.tile(low, 2))


def _run(
    task: Callable[..., Arrays],
    backend: Backend,
    rasters: Sequence[Raster],
    label: str,
    halo: int,
    align: int,
    bytes_per_pixel: float,
    growth: int,
) -> tuple[int, Outputs]:
    shape = rasters[0].data.shape
    per_column = bytes_per_pixel * int(np.prod(shape[:-2]))
    # A chunk narrower than its halo would cost much time and save little memory.
    side = max(halo, chunk_side(2 * per_column, largest=2048 if halo > 192 else 1024))
    arrays = [lazy(raster) for raster in rasters]
    cores = occupied_windows(rasters[0], side, growth)
    chunks = [with_halo(core, halo, shape, align) for core in cores]
    jobs = [(backend, [array[..., *chunk.window] for array in arrays], chunk) for chunk in chunks]
    return side, run_tasks(task, jobs, label, task_bytes=per_column * (side + 2 * halo) ** 2)


def _load(patch: Array) -> np.ndarray:
    """A patch's pixels. Those of a dask array are read block by block, straight into place."""
    if not hasattr(patch, "dask") or patch.numblocks[-2:] == (1, 1):
        return load(patch)
    out = np.empty(patch.shape, patch.dtype)

    def fill(window: tuple[slice, ...]) -> None:
        y, x = window
        out[..., y, x] = load(patch[..., y, x])

    edges = (itertools.pairwise(np.cumsum([0, *sizes]).tolist()) for sizes in patch.chunks[-2:])
    side_by_side(fill, itertools.product(*(itertools.starmap(slice, one) for one in edges)))
    return out


def _own_objects(backend: Backend, patches: list[Array], chunk: Chunk) -> Arrays:
    labels = backend(*map(_load, patches))
    runs = encode(labels)
    found = runs.survey()
    offset = np.array((0, *chunk.corner)[-labels.ndim :])
    pixels = found["pixels"][:, None]
    centre = (found["sums"] + pixels * offset) / pixels
    start, end = np.array([(side.start, side.stop) for side in chunk.core]).T - 0.5
    depth = np.minimum(centre[:, -2:] - start, end - centre[:, -2:]).min(1)
    # Two patches may put a centre on either side of their seam: both keep it, and one is dropped.
    mine = depth >= -(found["high"] - found["low"])[:, -2:].min(1) / 4
    return {**pack(runs, found, offset, mine), "centre": centre[mine], "depth": depth[mine]}


def _own_pixels(backend: Backend, patches: list[Array], chunk: Chunk) -> Arrays:
    labels = backend(*map(_load, patches))[..., *chunk.inner]
    offset = np.array((0, *(side.start for side in chunk.core))[-labels.ndim :])
    runs = encode(labels)
    return pack(runs, runs.survey(), offset, np.ones(len(runs.id), bool))


def _duplicates(
    outputs: Outputs, counts: list[int], low: np.ndarray, high: np.ndarray, depth: np.ndarray
) -> np.ndarray:
    """Of objects from two chunks that mostly overlap, the one that lies less deep in its chunk."""
    chunk = np.repeat(np.arange(len(counts)), counts)
    index = np.arange(len(chunk)) - np.cumsum([0, *counts])[chunk]
    boxes = shapely.box(low[:, -1], low[:, -2], high[:, -1], high[:, -2])
    pairs = shapely.STRtree(boxes).query(boxes).T
    pairs = pairs[chunk[pairs[:, 0]] < chunk[pairs[:, 1]]]
    read = functools.lru_cache(16)(outputs.__getitem__)

    def mask(i: int, start: np.ndarray, stop: np.ndarray) -> np.ndarray:
        return mask_of(read(chunk[i]), index[i], start, stop)

    rivals = []
    for pair in track(pairs.tolist(), "Joining chunks") if len(pairs) else ():
        start, stop = low[pair].max(0), high[pair].min(0)
        if (start < stop).all():
            shared = (mask(pair[0], start, stop) & mask(pair[1], start, stop)).sum()
            if 2 * shared > min(read(chunk[i])["pixels"][index[i]] for i in pair):
                rivals.append(sorted(pair, key=lambda i: -depth[i]))
    dropped = np.zeros(len(chunk), bool)
    for winner, loser in sorted(rivals, key=lambda pair: -depth[pair[0]]):
        dropped[loser] |= not dropped[winner]
    return dropped


def _mosaic(like: Raster, side: int, outputs: Outputs, ids: list[np.ndarray], token: str) -> Raster:
    shape, side = like.data.shape, min(side, _PAINTED)
    dtype = np.uint32 if max(part.max(initial=0) for part in ids) < 2**32 else np.int64
    sources: dict[tuple[int, ...], list[tuple[Outputs, np.ndarray]]] = {}
    for index, part in enumerate(outputs):
        if len(part["low"]):
            first, last = part["low"].min(0)[-2:] // side, (part["high"].max(0)[-2:] - 1) // side
            for place in itertools.product(*map(range, first, last + 1)):
                sources.setdefault(place, []).append((outputs.only(index), ids[index]))
    blocks = {}
    for place, parts in sources.items():
        y, x = window_at(place, shape, side)
        blocks[y.start, x.start] = functools.partial(_paint, parts, shape[:-2], (y, x), dtype)
    return replace(like, data=lazy_labels(blocks, shape, side, token, dtype))


def _paint(
    sources: list[tuple[Outputs, np.ndarray]], planes: tuple[int, ...], window: Window, dtype: Any
) -> np.ndarray:
    start = np.array([*(0 for _ in planes), *(side.start for side in window)])
    stop = np.array([*planes, *(side.stop for side in window)])
    out = np.zeros(stop - start, dtype)
    for (part,), ids in sources:
        paint(out, start, part, ids)
    return out
