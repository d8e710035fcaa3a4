"""Square and hexagonal bins."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
import shapely
from dask.tokenize import tokenize
from pydantic import PositiveFloat

from napari_stx.methods.assign.grids import covering_grid
from napari_stx.methods.assign.hulls import with_cells
from napari_stx.methods.assign.samples import within_samples
from napari_stx.methods.assign.scale import cell_radius
from napari_stx.methods.assign.seeds import usable_points
from napari_stx.methods.registry import method
from napari_stx.model.cells import Assignment, count_cells
from napari_stx.model.errors import InputError
from napari_stx.model.labels import Window, lazy_labels, windows
from napari_stx.model.parameters import Advanced
from napari_stx.model.raster import Masks, Raster
from napari_stx.model.results import Map, counted
from napari_stx.model.tasks import chunk_side
from napari_stx.model.work import record

_ROW = np.sqrt(0.75)  # between rows of hexagons, in widths
_MOST_PLANES = 1600


@method
@within_samples
def square_bins(
    molecules: pd.DataFrame,
    *,
    size_um: PositiveFloat | None = None,
    depth_um: Advanced[PositiveFloat | None] = None,
) -> Assignment:
    """Count molecules in a grid of squares, which then stand in for cells.

    The grid starts at the origin. Empty squares are left out.

    Parameters
    ----------
    molecules
        A table with x, y and gene.
    size_um
        The side of a square. By default, about the width of a cell, as the molecules show it.
    depth_um
        The height of a bin along z. By default a bin takes every depth.

    Returns
    -------
    Assignment
        The squares as cells, and the extra ``molecule_map``.

    Examples
    --------
    >>> import napari_stx as stx
    >>> bins = stx.square_bins(stx.simulate.tissue(20).molecules, size_um=10)
    >>> float(bins.cells.obs["area"].max())
    100.0
    """
    return _bin(molecules, size_um, depth_um, hexagonal=False)


@method
@within_samples
def hexagonal_bins(
    molecules: pd.DataFrame,
    *,
    size_um: PositiveFloat | None = None,
    depth_um: Advanced[PositiveFloat | None] = None,
) -> Assignment:
    """Count molecules in a honeycomb of hexagons, which then stand in for cells.

    One hexagon is centred on the origin. Empty hexagons are left out.

    Parameters
    ----------
    molecules
        A table with x, y and gene.
    size_um
        The distance between neighbouring centres. By default, about the width of a cell, as the
        molecules show it.
    depth_um
        The height of a bin along z. By default a bin takes every depth.

    Returns
    -------
    Assignment
        The hexagons as cells, and the extra ``molecule_map``.

    Examples
    --------
    >>> import napari_stx as stx
    >>> bins = stx.hexagonal_bins(stx.simulate.tissue(20).molecules, size_um=10)
    >>> round(bins.outlines.iloc[0].area, 1)
    86.6
    """
    return _bin(molecules, size_um, depth_um, hexagonal=True)


@dataclass(frozen=True)
class _Lattice:
    size: float
    depth: float | None
    hexagonal: bool

    def index(self, z: np.ndarray, y: np.ndarray, x: np.ndarray) -> list[np.ndarray]:
        """The layer, row and column of the bin at each position."""
        y, x, layer = y / self.size, x / self.size, np.floor(z / (self.depth or np.inf))
        row, column = np.floor(y), np.floor(x)
        if self.hexagonal:
            # The nearer of the nearest centres in the rows above and below.
            rows = [np.floor(y / _ROW) + step for step in (0, 1)]
            columns = [np.floor(x - row % 2 / 2 + 0.5) for row in rows]
            first, second = (
                (y - row * _ROW) ** 2 + (x - column - row % 2 / 2) ** 2
                for row, column in zip(rows, columns, strict=True)
            )
            row, column = np.where(first <= second, *rows), np.where(first <= second, *columns)
        return [part.astype(np.int64) for part in np.broadcast_arrays(layer, row, column)]

    def centres(self, layer: np.ndarray, row: np.ndarray, column: np.ndarray) -> pd.DataFrame:
        x, y = (column + row % 2 / 2, row * _ROW) if self.hexagonal else (column + 0.5, row + 0.5)
        depth = {"z": (layer + 0.5) * self.depth} if self.depth else {}
        return pd.DataFrame({"x": x * self.size, "y": y * self.size, **depth})

    def corners(self) -> np.ndarray:
        if not self.hexagonal:
            return np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) * self.size / 2
        angles = np.radians(np.arange(30, 360, 60))
        return np.column_stack([np.cos(angles), np.sin(angles)]) * self.size / np.sqrt(3)


def _bin(
    molecules: pd.DataFrame, size: float | None, depth: float | None, hexagonal: bool
) -> Assignment:
    points = usable_points(molecules, deep=depth is not None)
    lattice = _Lattice(size or float(f"{1.5 * cell_radius(points):.2g}"), depth, hexagonal)
    record(size_um=lattice.size)
    grid = covering_grid(points, lattice.size / 12, 1.2 * lattice.size)
    if depth:
        layers = points.zyx[:, 0] // depth if len(points) else np.zeros(1)
        planes, floor = 8 * int(np.ptp(layers) + 1), float(layers.min() + 1 / 16) * depth
        if planes > _MOST_PLANES:
            raise InputError(f"depth_um {depth} gives over {_MOST_PLANES // 8} layers: raise it.")
        shape = (planes, *grid.data.shape[-2:])
        empty = np.broadcast_to(np.uint8(0), shape)
        grid = replace(grid, data=empty, plane_um=depth / 8, floor_um=floor)
    # Half a pixel over, so that squares end where pixels do.
    top, left = np.add(grid.origin_um, grid.pixel_um / 2).tolist()
    grid = replace(grid, origin_um=(top, left))

    cell, bins = _number_bins(lattice.index(*points.zyx.T))
    index = pd.RangeIndex(1, len(bins) + 1, name="cell_id")
    table = lattice.centres(*bins.T).set_axis(index)
    corners = table[["x", "y"]].to_numpy()[:, None] + lattice.corners()
    outlines = pd.Series(shapely.polygons(corners), index, object)
    table["area"] = shapely.area(shapely.polygons(lattice.corners()))
    molecules = with_cells(molecules, points, index, cell, cell_probability=np.ones(len(cell)))
    cells = count_cells(molecules, table)
    ids, counts = (
        _lazy_bins(lattice, bins, table["y"].to_numpy(), values.to_numpy(dtype), grid)
        for values, dtype in ((index, np.uint32), (cells.obs["total_counts"], np.float32))
    )
    summary = f"A map of the molecules in {counted(len(bins), 'bin')}"
    extras = {"molecule_map": Map(counts, label="Molecules in a bin", summary=summary)}
    return Assignment(cells, molecules, Masks(cells=ids), outlines, extras)


def _number_bins(index: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The number of each point's bin, row by row, and the bins' (layer, row, column)."""
    layer, row, column = (part - part.min(initial=2**62) for part in index)
    key = (row * (column.max(initial=0) + 1) + column) * (layer.max(initial=0) + 1) + layer
    _, first, cell = np.unique(key, return_index=True, return_inverse=True)
    return cell, np.column_stack([part[first] for part in index])


def _lazy_bins(
    lattice: _Lattice, bins: np.ndarray, y: np.ndarray, values: np.ndarray, grid: Raster
) -> Raster:
    """A raster with each bin's value. The bins are sorted by `y`."""
    shape, blocks = grid.data.shape, {}
    side = chunk_side(100 * int(np.prod(shape[:-2])))
    # Tasks get one column of the grid, since all of it would be copied when they are pickled.
    frame = replace(grid, data=grid.data[..., :1, :1])
    for window in windows(shape, side):
        ends = np.array([window[0].start, window[0].stop]) * grid.pixel_um + grid.origin_um[0]
        near = slice(*np.searchsorted(y, ends + np.array([-1, 1]) * lattice.size))
        corner = window[0].start, window[1].start
        blocks[corner] = partial(_paint, lattice, bins[near], values[near], window, frame)
    token = tokenize(repr(lattice), bins, values, shape, side)
    return replace(grid, data=lazy_labels(blocks, shape, side, token, values.dtype))


def _paint(
    lattice: _Lattice, bins: np.ndarray, values: np.ndarray, window: Window, grid: Raster
) -> np.ndarray:
    z, y, x = np.ogrid[: len(grid.data), window[0], window[1]]
    zyx = (at * grid.scale[i] + grid.translate[i] for at, i in ((z, 0), (y, -2), (x, -1)))
    index = np.stack(lattice.index(*zyx))
    low, high = index.min((1, 2, 3)), index.max((1, 2, 3))
    table, seen = np.zeros(high - low + 1, values.dtype), ((bins >= low) & (bins <= high)).all(1)
    table[*(bins[seen] - low).T] = values[seen]
    out = table[*(index - low[:, None, None, None])]
    return out if grid.data.ndim == 3 else out[0]
