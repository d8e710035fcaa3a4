"""Label images of any size, chunk by chunk: look-ups, measurements, outlines and painting."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import cv2
import numpy as np
import pandas as pd
import shapely
from dask.tokenize import tokenize

from napari_stx.model.buckets import Buckets, RowValues
from napari_stx.model.molecule_table import MoleculeTable
from napari_stx.model.raster import Array, Raster, load
from napari_stx.model.runs import encode
from napari_stx.model.tasks import Arrays, Outputs, chunk_side, run_tasks
from napari_stx.model.work import stop

Window = tuple[slice, slice]
"""Rows and columns. A window holds all planes."""

_SIMPLIFY_PX = 0.75  # just enough to take the steps out of a diagonal edge
_EXACT_BELOW_PX = 400


def windows(shape: Sequence[int], side: int) -> list[Window]:
    """Squares that cover the last two axes, row by row."""
    rows, columns = ([slice(i, min(i + side, n)) for i in range(0, n, side)] for n in shape[-2:])
    return [(y, x) for y in rows for x in columns]


def window_at(place: Iterable[int], shape: Sequence[int], side: int) -> Window:
    """The one of `windows` in this row and column."""
    corner = (int(at) * side for at in place)
    y, x = (slice(at, min(at + side, n)) for at, n in zip(corner, shape[-2:], strict=True))
    return y, x


def occupied_windows(raster: Raster, side: int, halo: int = 0) -> list[Window]:
    """Those of `windows` that may have anything within `halo` pixels, or else the first."""
    occupied = raster.occupied(side, halo)
    occupied[:1, :1] |= not occupied.any()
    return [window_at(place, raster.data.shape, side) for place in np.argwhere(occupied)]


def windows_touching(boxes: np.ndarray, shape: Sequence[int], side: int) -> list[Window]:
    """Those of `windows` near any box of top, left, bottom and right, in fractional pixels."""
    grid = Raster(np.broadcast_to(False, tuple(shape[-2:])))
    return occupied_windows(grid.within(np.floor(boxes) + np.array([-1, -1, 2, 2])), side)


def lazy(raster: Raster) -> Array:
    """A raster's pixels as an array of which a slice reads nothing."""
    if isinstance(raster.data, np.ndarray) or hasattr(raster.data, "dask"):
        return raster.data
    import dask.array as da

    return da.from_array(raster.data, (-1, 1024, 1024)[-raster.data.ndim :], name=False)


def lazy_labels(
    blocks: Mapping[tuple[int, int], Callable[[], np.ndarray]],
    shape: Sequence[int],
    side: int,
    token: str,
    dtype: Any = np.uint32,
) -> Array:
    """A dask array of what the `blocks` return, by their chunks' top and left, and 0 elsewhere."""
    import dask.array as da

    return da.from_array(
        _Blocks(blocks, tuple(shape), np.dtype(dtype)),
        (-1, side, side)[-len(shape) :],
        name=f"labels-{token}",
        getitem=_Blocks.chunk,
        meta=np.empty((0,) * len(shape), dtype),
    )


def boxes_of(corners: Iterable[tuple[int, int]], side: int) -> np.ndarray:
    """The boxes of the chunks that have these tops and lefts."""
    return np.array([(top, left, top + side, left + side) for top, left in corners], np.int64)


@dataclass(frozen=True, eq=False)
class _Blocks:
    """What dask reads, so that its graph has no entry for each chunk of empty glass."""

    blocks: Mapping[tuple[int, int], Callable[[], np.ndarray]]
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def chunk(self, key: tuple[slice, ...]) -> np.ndarray:
        block = self.blocks.get((key[-2].start, key[-1].start))
        return block() if block else np.zeros([s.stop - s.start for s in key], self.dtype)


def map_chunks(function: Callable[..., Arrays], labels: Raster, label: str) -> Outputs:
    """Run ``function(block, (top, left))`` on each lazy chunk, as tasks called `label`."""
    data, parts = lazy(labels), occupied_windows(labels, _side(labels))
    jobs = [(data[..., y, x], (y.start, x.start)) for y, x in parts]
    return run_tasks(function, jobs, label, checkpoint=False)


def survey(labels: np.ndarray) -> dict[str, np.ndarray]:
    """Each positive id with its box, pixel count and summed positions, by run-length encoding."""
    return encode(labels).survey()


def crops(labels: np.ndarray, found: Arrays) -> Iterator[np.ndarray]:
    """The mask of each surveyed id within its box."""
    for label, low, high in zip(found["id"], found["low"], found["high"], strict=True):
        yield labels[tuple(map(slice, low, high))] == label


def check_labels(data: Array, name: str) -> None:
    """Stop unless, in the middle of an image, most values make one patch each, as labels do."""
    from skimage.measure import label

    middle = (slice(max(n // 2 - 512, 0), n // 2 + 512) for n in data.shape[-2:])
    plane = load(data[(*(n // 2 for n in data.shape[:-2]), *middle)])
    patches, count = label(plane.astype(np.int64), return_num=True)
    sizes, values = np.bincount(patches.ravel()), np.zeros(count + 1, np.int64)
    values[patches] = plane
    by_value = pd.Series(sizes[1:]).groupby(values[1:]).agg(["max", "sum"])
    whole = (by_value["max"] > 2) & (3 * by_value["max"] >= by_value["sum"])
    # Ids may recur, as from field to field, but then in patches as large as cells.
    if len(by_value) > 2 and count > 50 and whole.mean() < 0.5 and np.median(sizes[1:]) < 10:
        stop(
            "mask_labels",
            f"{name} is no label image, but looks like a stain or a map of probabilities: "
            f"{len(by_value):,} values lie in {count:,} specks. Give --masks an image with 0 for "
            "background and one number for each cell, or segment the stain.",
        )


def flatten(labels: np.ndarray) -> np.ndarray:
    """Planes seen from above: in each column, the id that goes on for the most planes."""
    best, longest = np.zeros_like(labels[0]), np.zeros(labels.shape[1:], np.int32)
    run, previous = np.zeros_like(longest), labels[0]
    for plane in labels:
        run = np.where(plane == previous, run + 1, 1) * (plane > 0)
        best = np.where(run > longest, plane, best)
        longest, previous = np.maximum(longest, run), plane
    return best


def pixel_positions(
    raster: Raster, molecules: pd.DataFrame, deep: bool | None = None
) -> np.ndarray:
    """The index of the pixel under each molecule, as rows of (z,) y, x; -1 outside the raster.

    Unless `deep` says otherwise, molecules whose z is absent or 0 throughout get only y and x.
    """
    if deep is None:
        deep = raster.data.ndim == 3 and "z" in molecules and molecules["z"].any()
    axes = "zyx" if deep else "yx"
    out = np.empty((len(molecules), len(axes)), np.int32, "F")
    outside = np.zeros(len(molecules), bool)
    for axis in range(-len(axes), 0):
        position = molecules[axes[axis]].to_numpy(float)
        index = np.floor((position - raster.translate[axis]) / raster.scale[axis] + 0.5)
        inside = (index >= 0) & (index < raster.data.shape[axis])
        out[:, axis] = np.where(inside, index, -1)
        outside |= ~inside
    out[outside] = -1
    return out


def labels_at(labels: Raster, molecules: pd.DataFrame) -> np.ndarray:
    """The id under each molecule, and 0 outside the raster.

    A flat mask holds for every z. Molecules without z see a volume from above.
    """
    out = np.zeros(len(molecules), np.int64)
    for rows, ids in _looked_up(labels, [pixel_positions(labels, molecules)]):
        out[rows] = ids
    return out


def labels_under(labels: Raster, molecules: MoleculeTable) -> RowValues:
    """As `labels_at`, for a table in parts. The column is ``id``."""
    deep = labels.data.ndim == 3 and any(part["z"].any() for part in molecules.parts(["z"]))
    parts = molecules.parts(list("zyx" if deep else "yx"))
    found = RowValues(molecules, id=np.int64(0))
    for rows, ids in _looked_up(labels, (pixel_positions(labels, part, deep) for part in parts)):
        found.put(rows, id=ids)
    return found


def _looked_up(labels: Raster, parts: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, ...]]:
    """From `pixel_positions` in parts: chunk by chunk, the rows that have a label, and theirs."""
    side, shape, data, dealt, start = _side(labels), labels.data.shape, lazy(labels), Buckets(), 0
    across = -(-shape[-1] // side)
    for index in parts:
        (top, y), (left, x) = (np.divmod(index[:, axis], side) for axis in (-2, -1))
        places = {"y": y.astype(np.uint16), "x": x.astype(np.uint16)}
        places = {"z": index[:, 0].copy(), **places} if index.shape[1] == 3 else places
        dealt.add(top * across + left, row=np.arange(start, start + len(index)), **places)
        start += len(index)

    def job(chunk: int, own: Arrays) -> tuple[Any, ...]:
        index = [own[axis] for axis in "zyx" if axis in own]
        return data[..., *window_at(divmod(chunk, across), shape, side)], index

    for _, own, result in dealt.map(_look_up, job, "Placing molecules", checkpoint=False):
        held = np.flatnonzero(result["id"])
        yield own["row"][held], result["id"][held]


def measure_labels(labels: Raster) -> pd.DataFrame:
    """The centroid (x, y, and z in a volume) and size of each label, indexed by ``cell_id``.

    ``area`` is that of the label's projection along z; a volume also gives ``volume``.
    """
    axes = list("zyx"[-labels.data.ndim :])
    parts = map_chunks(_measure, labels, "Measuring cells")
    rows = np.concatenate([part["table"] for part in parts])
    table = pd.DataFrame(rows, columns=["cell_id", "pixels", "projection", *axes])
    sums = table.groupby("cell_id").sum()
    out = sums[axes].div(sums["pixels"], axis=0) * labels.scale + labels.translate
    out = out[axes[::-1]].assign(area=sums["projection"] * float(labels.pixel_um) ** 2)
    if "z" in axes:
        out["volume"] = sums["pixels"] * float(np.prod(labels.scale))
    return out


def trace_outlines(labels: Raster) -> pd.Series:
    """The valid outer outline of each label in (x, y), indexed by ``cell_id``.

    Outlines stay within a pixel of the pixels' edges. A volume gives each label's projection
    along z, and a label in several pieces gives a MultiPolygon.
    """
    corner = np.array(labels.origin_um[::-1]) - labels.pixel_um / 2

    def placed(shapes: np.ndarray) -> np.ndarray:
        return _valid(shapely.transform(shapes, lambda xy: xy * labels.pixel_um + corner))

    parts = map_chunks(_trace, labels, "Tracing outlines")
    ids, count = np.unique(np.concatenate([part["id"] for part in parts]), return_counts=True)
    out, pieces = np.empty(len(ids), object), dict[int, list[shapely.Geometry]]()
    for part in parts:
        blob, ends = part["wkb"].tobytes(), [0, *part["ends"].tolist()]
        shapes = shapely.from_wkb(np.array([blob[a:b] for a, b in pairwise(ends)], object))
        cut = part["on_edge"] | (count[rows := ids.searchsorted(part["id"])] > 1)
        out[rows[~cut]] = placed(shapes[~cut])
        for row, shape in zip(rows[cut].tolist(), shapes[cut], strict=True):
            pieces.setdefault(row, []).append(shape)
            if len(pieces[row]) == count[row]:
                out[row] = shapely.union_all(pieces.pop(row))
        whole = [row for row in rows[cut].tolist() if row not in pieces]
        out[whole] = placed(_simplified(out[whole]))
    return pd.Series(out, pd.Index(ids, np.int64, name="cell_id"), object)


def paint_outlines(outlines: pd.Series, like: Raster | None = None) -> Raster:
    """Polygons in (x, y), indexed by positive id, as a lazy flat label image.

    The grid is that of `like`, or else one that covers the polygons, with 20 pixels across the
    usual cell. A pixel takes the polygon that holds its centre, and the smaller where two overlap.
    """
    shapes, ids = outlines.to_numpy(object), outlines.index.to_numpy(np.int64)
    kept = np.flatnonzero(shapely.area(shapes) > 0)
    kept = kept[np.lexsort((ids[kept], -shapely.area(shapes[kept])))]
    shapes, ids = shapes[kept], ids[kept]
    like = like or _covering_grid(shapes)
    shape, step, side = like.data.shape[-2:], like.pixel_um, chunk_side(16)
    origin = np.array(like.origin_um[::-1])
    shapes = shapely.transform(shapes, lambda xy: (xy - origin) / step)
    dtype = np.uint32 if ids.max(initial=0) < 2**32 else np.int64
    tree, blocks = shapely.STRtree(shapes), {}
    for y, x in windows_touching(shapely.bounds(shapes)[:, [1, 0, 3, 2]], shape, side):
        near = np.sort(tree.query(shapely.box(x.start, y.start, x.stop, y.stop)))
        blocks[y.start, x.start] = partial(_paint, shapes[near], ids[near].astype(dtype), (y, x))
    token = tokenize(ids, shapely.get_coordinates(shapes), shape, side)
    data = lazy_labels(blocks, shape, side, token, dtype)
    return Raster(data, step, like.plane_um, like.origin_um).within(boxes_of(blocks, side))


def _side(labels: Raster) -> int:
    return chunk_side(16 * int(np.prod(labels.data.shape[:-2])))


def _look_up(block: Array, index: list[np.ndarray]) -> Arrays:
    found = load(block)[..., *np.array(index)]
    return {"id": (flatten(found) if found.ndim == 2 else found).clip(0)}


def _measure(block: Array, corner: tuple[int, int]) -> Arrays:
    labels = load(block)
    found, flat = (runs := encode(labels)).survey(), runs.projected()
    pixels, projection = found["pixels"], np.add.reduceat(flat.length, flat.starts)
    sums = found["sums"] + pixels[:, None] * (0, *corner)[-labels.ndim :]
    return {"table": np.column_stack([found["id"], pixels, projection, sums])}


def _trace(block: Array, corner: tuple[int, int]) -> Arrays:
    """Outlines in pixels. Those at the chunk's edge are left exact, so that their parts join."""
    labels = load(block)
    found = survey(labels)
    low, high = found["low"][:, -2:], found["high"][:, -2:]
    on_edge = ((low == 0) | (high == labels.shape[-2:])).any(1)
    rings, owner = list[np.ndarray](), list[int]()
    for row, crop in enumerate(crops(labels, found)):
        projection = np.asarray(crop.any(0) if crop.ndim == 3 else crop).view(np.uint8)
        # Contours run through pixel centres; on a doubled grid those round to pixel corners.
        doubled = cv2.resize(projection, None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)
        own, _ = cv2.findContours(doubled, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        rings += own
        owner += [row] * len(own)
    shapes = np.empty(len(low), object)
    if rings:
        ring = np.repeat(np.arange(len(rings)), list(map(len, rings)))
        xy = (np.concatenate(rings)[:, 0] + 1) // 2 + (low + corner)[owner, ::-1][ring]
        parts = shapely.polygons(shapely.linearrings(xy, indices=ring))
        shapes[owner], split = parts, np.bincount(owner)[owner] > 1
        if split.any():
            shapely.multipolygons(parts[split], np.compress(split, owner), out=shapes)
    shapes = _valid(shapes)
    shapes[~on_edge] = _simplified(shapes[~on_edge])
    blobs = shapely.to_wkb(shapes)
    return {
        "id": found["id"],
        "on_edge": on_edge,
        "wkb": np.frombuffer(b"".join(blobs), np.uint8),
        "ends": np.cumsum([len(blob) for blob in blobs], dtype=np.int64),
    }


def _fill_holes(shape: shapely.Geometry) -> shapely.Geometry:
    """A valid shape without holes."""
    parts = shapely.get_parts(shapely.get_parts(shapely.make_valid(shape)))
    rings = shapely.get_exterior_ring(parts[shapely.area(parts) > 0])
    return shapely.union_all(shapely.polygons(rings))


def _valid(shapes: np.ndarray) -> np.ndarray:
    for row in np.flatnonzero(~shapely.is_valid(shapes)):
        shapes[row] = _fill_holes(shapes[row])
    return shapes


def _simplified(shapes: np.ndarray) -> np.ndarray:
    plain = shapely.get_type_id(shapes) == shapely.GeometryType.POLYGON
    for row in np.flatnonzero(~plain | (shapely.get_num_interior_rings(shapes) > 0)):
        shapes[row] = _fill_holes(shapes[row])
    # The same corners in the same order, wherever the seams fell, simplify alike.
    shapes = shapely.normalize(shapely.simplify(shapely.normalize(shapes), 0))
    large = np.flatnonzero(shapely.area(shapes) >= _EXACT_BELOW_PX)
    simpler = shapely.simplify(shapes[large], _SIMPLIFY_PX)
    shapes[large] = np.where(shapely.is_valid(simpler), simpler, shapes[large])
    return shapes


def _covering_grid(shapes: np.ndarray) -> Raster:
    if not len(shapes):
        return Raster(np.zeros((1, 1), np.uint8))
    step = float(np.sqrt(np.median(shapely.area(shapes))) / 20)
    left, top, right, bottom = np.round(shapely.total_bounds(shapes) / step).astype(int).tolist()
    grid = np.broadcast_to(np.uint8(0), (bottom - top + 1, right - left + 1))
    return Raster(grid, step, origin_um=(top * step, left * step))


def _paint(shapes: np.ndarray, ids: np.ndarray, window: Window) -> np.ndarray:
    rows, columns = (np.arange(side.start, side.stop) for side in window)
    out = np.zeros((len(rows), len(columns)), ids.dtype)
    # Copies, because GEOS's prepared shapes cannot be shared between threads.
    for shape, label in zip(shapely.from_wkb(shapely.to_wkb(shapes)), ids, strict=True):
        left, top, right, bottom = shape.bounds
        y = slice(np.searchsorted(rows, top), np.searchsorted(rows, bottom, "right"))
        x = slice(np.searchsorted(columns, left), np.searchsorted(columns, right, "right"))
        shapely.prepare(shape)
        out[y, x][shapely.intersects_xy(shape, columns[None, x], rows[y, None])] = label
    return out
