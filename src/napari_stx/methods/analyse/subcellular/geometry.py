"""Where each molecule lies in its cell, and which molecules are close. All in the x-y plane."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd
import shapely

from napari_stx.methods.analyse.prepare import length_name
from napari_stx.model.errors import InputError
from napari_stx.model.jit import kernel
from napari_stx.model.molecules import as_molecules, gene_names
from napari_stx.model.work import record, track

_BATCH = 200_000  # molecules between reports of progress
_DISC_POINTS = 32


@dataclass(frozen=True, eq=False)
class MoleculeGeometry:
    """The accepted molecules of real genes in outlined cells: a value for each, sorted by cell."""

    genes: pd.Index
    cell_ids: pd.Index
    areas: np.ndarray
    """Of each cell."""
    radius: float
    gene: np.ndarray
    cell: np.ndarray
    to_outline: np.ndarray
    """Zero outside the outline."""
    to_nucleus: np.ndarray
    """Zero inside the nucleus, and NaN in a cell that has none."""
    close: np.ndarray
    """Other molecules within the radius, on the same side of the nuclear outline."""
    close_alike: np.ndarray
    """Those of them that are of the same gene."""
    ripley: np.ndarray
    """Molecules of the same gene within the radius, over the share of that disc inside the cell."""


def measure_molecules(
    molecules: pd.DataFrame,
    outlines: pd.Series,
    nucleus_outlines: pd.Series | None,
    radius: float | None,
) -> MoleculeGeometry:
    """Measure every molecule against its cell's outline, its nucleus and its other molecules."""
    if "cell_id" not in molecules:
        raise InputError("The molecules have no column 'cell_id': assign them to cells first.")
    radius_name, molecules = length_name(molecules, "radius"), as_molecules(molecules)
    cells = shapes_by_id(outlines, outlines.index)
    areas = np.nan_to_num(shapely.area(cells))
    ids, cells, areas = outlines.index[areas > 0], cells[areas > 0], areas[areas > 0]
    nuclei = shapes_by_id(nucleus_outlines, ids)
    nuclei[~shapely.intersects(shapely.envelope(cells), shapely.envelope(nuclei))] = None
    radius = radius or (float(np.sqrt(np.median(areas) / np.pi) / 4) if len(areas) else 1.0)

    genes = pd.Index(gene_names(molecules), dtype=object)
    lookup = np.append(genes.get_indexer(molecules["gene"].cat.categories), -1).astype(np.int32)
    gene, cell = lookup[molecules["gene"].cat.codes], ids.get_indexer(molecules["cell_id"])
    if len(ids) and (cell < 0).all() and (molecules["cell_id"] != 0).any():
        raise InputError("No molecule's cell_id names an outline: index the outlines by cell id.")
    x, y = molecules["x"].to_numpy(), molecules["y"].to_numpy()
    used = (gene >= 0) & (cell >= 0) & np.isfinite(x + y) & (molecules["rejected"] == "").to_numpy()
    rows = np.flatnonzero(used)
    rows = rows[np.argsort(cell[rows], kind="stable")]
    x, y, gene, cell = x[rows], y[rows], gene[rows], cell[rows]
    record(
        **{radius_name: radius},
        molecules_used=len(rows),
        cells_without_nucleus=int(shapely.is_missing(nuclei).sum()),
    )

    starts = np.searchsorted(cell, np.arange(len(ids) + 1))
    found = np.zeros((5, len(rows)), np.float32)
    cuts = np.unique(np.append(cell[::_BATCH], len(ids)))
    for first, last in track(list(pairwise(cuts)), "Measuring molecules"):
        edges = (*_edges(cells[first:last]), *_edges(nuclei[first:last]))
        _measure(x, y, gene, starts[first : last + 1], *edges, radius, found)
    return MoleculeGeometry(genes, ids, areas, radius, gene, cell, *found)


def shapes_by_id(outlines: pd.Series | None, ids: pd.Index) -> np.ndarray:
    """The polygons of these cells, and None for those that have none."""
    if outlines is None:
        return np.full(len(ids), None, object)
    if not outlines.index.is_unique:
        twice = outlines.index[outlines.index.duplicated()][0]
        raise InputError(f"Cell {twice} has two outlines: join them in one MultiPolygon.")
    shapes = outlines.reindex(ids).to_numpy(object, copy=True)
    shapes[pd.isna(shapes)] = None
    return shapes


def signed_distances(points: np.ndarray, shape: shapely.Geometry) -> np.ndarray:
    """How far each (x, y) lies from a polygon's outline: negative inside."""
    return _signed(np.ascontiguousarray(points, float), _edges(np.array([shape]))[0])


def _edges(shapes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every ring's sides, (sides, 4) as x, y, x, y; and where each shape's sides start."""
    parts, shape = shapely.get_parts(shapes, return_index=True)
    rings, part = shapely.get_rings(parts, return_index=True)
    corners, ring = shapely.get_coordinates(rings, return_index=True)
    joined = ring[:-1] == ring[1:]
    owner = shape[part[ring[:-1][joined]]]
    sides = np.hstack([corners[:-1], corners[1:]])[joined]
    return sides, np.searchsorted(owner, np.arange(len(shapes) + 1))


@kernel
def _inside(x: float, y: float, sides: np.ndarray) -> bool:
    inside = False
    for k in range(len(sides)):
        x0, y0, x1, y1 = sides[k, 0], sides[k, 1], sides[k, 2], sides[k, 3]
        if (y0 > y) != (y1 > y) and x < x0 + (y - y0) * (x1 - x0) / (y1 - y0):
            inside = not inside
    return inside


@kernel
def _distance(x: float, y: float, sides: np.ndarray) -> float:
    least = np.inf
    for k in range(len(sides)):
        dx, dy = sides[k, 2] - sides[k, 0], sides[k, 3] - sides[k, 1]
        px, py = x - sides[k, 0], y - sides[k, 1]
        t = min(max((px * dx + py * dy) / (dx * dx + dy * dy + 1e-300), 0.0), 1.0)
        least = min(least, (px - t * dx) ** 2 + (py - t * dy) ** 2)
    return np.sqrt(least)


@kernel
def _signed(points: np.ndarray, sides: np.ndarray) -> np.ndarray:
    found = np.empty(len(points))
    for i in range(len(points)):
        x, y = points[i]
        found[i] = _distance(x, y, sides) * (-1 if _inside(x, y, sides) else 1)
    return found


@kernel
def _share_inside(x: float, y: float, radius: float, sides: np.ndarray) -> float:
    """The share of a disc that lies in a shape, from points laid out as a sunflower's seeds."""
    count = 0
    for k in range(_DISC_POINTS):
        reach, angle = radius * np.sqrt((k + 0.5) / _DISC_POINTS), 2.399963 * k
        count += _inside(x + reach * np.cos(angle), y + reach * np.sin(angle), sides)
    return max(count / _DISC_POINTS, 0.25)


@kernel
def _count_close(
    x: np.ndarray,
    y: np.ndarray,
    gene: np.ndarray,
    order: np.ndarray,
    radius: float,
    found: np.ndarray,
) -> None:
    """Sweep one cell's molecules in order of x."""
    for a in range(len(order)):
        i = order[a]
        for b in range(a + 1, len(order)):
            j = order[b]
            if x[j] - x[i] > radius:
                break
            if (x[j] - x[i]) ** 2 + (y[j] - y[i]) ** 2 <= radius**2:
                together, alike = (found[1, i] == 0) == (found[1, j] == 0), gene[i] == gene[j]
                for k in (i, j):
                    found[2, k] += together
                    found[3, k] += together and alike
                    found[4, k] += alike


@kernel
def _measure(
    x: np.ndarray,
    y: np.ndarray,
    gene: np.ndarray,
    starts: np.ndarray,
    cell_sides: np.ndarray,
    cell_starts: np.ndarray,
    nucleus_sides: np.ndarray,
    nucleus_starts: np.ndarray,
    radius: float,
    found: np.ndarray,
) -> None:
    """Fill `found` (5, molecules), the last arrays of `MoleculeGeometry`, for a run of cells."""
    for c in range(len(starts) - 1):
        first, last = starts[c], starts[c + 1]
        outline = cell_sides[cell_starts[c] : cell_starts[c + 1]]
        nucleus = nucleus_sides[nucleus_starts[c] : nucleus_starts[c + 1]]
        for i in range(first, last):
            if _inside(x[i], y[i], outline):
                found[0, i] = _distance(x[i], y[i], outline)
            if not len(nucleus):
                found[1, i] = np.nan
            elif not _inside(x[i], y[i], nucleus):
                found[1, i] = _distance(x[i], y[i], nucleus)
        _count_close(x, y, gene, first + np.argsort(x[first:last]), radius, found)
        for i in range(first, last):
            if found[4, i] and found[0, i] < radius:
                found[4, i] /= _share_inside(x[i], y[i], radius, outline)
