"""A layered tissue: cells with shapes and types, and the molecules that they hold."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import shapely
from scipy.spatial import KDTree

from napari_stx.model.cells import count_cells
from napari_stx.model.molecules import as_molecules
from napari_stx.model.raster import Masks, Raster

if TYPE_CHECKING:
    from anndata import AnnData

_ANGLES = np.linspace(0, 2 * np.pi, 32, endpoint=False)


@dataclass(frozen=True, eq=False)
class Tissue:
    """The truth about a tissue. Lengths are micrometres."""

    cells: pd.DataFrame
    """Indexed by cell id, from 1: x, y (and z in a thick tissue), type, layer and area_um2."""
    molecules: pd.DataFrame
    """With the true ``cell_id`` (0 for strays) and ``in_nucleus``."""
    signatures: pd.DataFrame
    """Types x genes: the mean counts in a cell of average size."""
    size_um: tuple[float, float]
    depth_um: float
    cell_radii: np.ndarray
    """(cell, direction): how far each outline lies from its cell's centre."""
    nucleus_radii: np.ndarray

    def masks(self, pixel_um: float = 0.5, planes: int = 1) -> Masks:
        """Nucleus and cell labels. Several planes span the tissue's depth."""
        shape = (planes, *(int(np.ceil(side / pixel_um - 1e-6)) for side in self.size_um))
        nuclei, cells = np.zeros(shape, np.int32), np.zeros(shape, np.int32)
        plane_um = self.depth_um / (planes - 1) if planes > 1 else 1.0
        for row, (y, x) in enumerate(self.cells[["y", "x"]].to_numpy()):
            reach = self.cell_radii[row].max()
            box = (np.add.outer((y, x), (-reach, reach)) / pixel_um).astype(int) + np.array([0, 1])
            rows, columns = (slice(*ends) for ends in box.T.clip(0, shape[1:]).T)
            i, j = np.ogrid[rows, columns]
            dy, dx = i * pixel_um - y, j * pixel_um - x
            angle, distance = np.arctan2(dy, dx), np.hypot(dy, dx)
            cells[:, rows, columns][:, distance <= _radius(self.cell_radii, row, angle)] = row + 1
            width = np.ones(1)
            if planes > 1:
                dz = np.arange(planes) * plane_um - self.cells["z"].iloc[row]
                width = _section_width(dz, self.depth_um)
            inside = distance < _radius(self.nucleus_radii, row, angle) * width[:, None, None]
            nuclei[:, rows, columns][inside] = row + 1
        labels = (nuclei, cells) if planes > 1 else (nuclei[0], cells[0])
        return Masks(*(Raster(data, pixel_um, plane_um) for data in labels))

    def outlines(self, *, nuclei: bool = False) -> pd.Series:
        """Shapely polygons in (x, y), indexed by cell id."""
        radii = self.nucleus_radii if nuclei else self.cell_radii
        rays = radii[..., None] * np.c_[np.cos(_ANGLES), np.sin(_ANGLES)]
        corners = self.cells[["x", "y"]].to_numpy()[:, None] + rays
        return pd.Series(shapely.polygons(corners), self.cells.index)

    def to_anndata(self) -> AnnData:
        """The true counts, with ``obs["type"]`` and ``obs["layer"]``."""
        return count_cells(self.molecules, self.cells)


def tissue(
    cells: int = 200,
    *,
    genes: int = 40,
    types: int = 6,
    layers: int = 4,
    molecules_per_cell: float = 60,
    marker_fold: float = 12,
    mixing: float = 0.25,
    stray: float = 0.03,
    cell_um: float = 14,
    depth_um: float = 0,
    size_um: tuple[float, float] | None = None,
    seed: int = 0,
) -> Tissue:
    """Make a tissue with no images. A million molecules take about a second.

    Parameters
    ----------
    cells
        How many cells. With `size_um`, as many as fit are made instead.
    genes, types, layers
        How many of each. Type k is at home in layer k; further types are scattered throughout.
    molecules_per_cell
        The mean count. Cells vary with their area and by chance.
    marker_fold
        How much more of its markers a type holds. One gene in ``types + 1`` marks no type.
    mixing
        The share of cells whose type is not that of their layer.
    stray
        Molecules that belong to no cell, as a share of those that do.
    cell_um
        The mean distance between neighbouring cells.
    depth_um
        The thickness of the one sheet of cells; 0 is flat.
    size_um
        Height and width.
    seed
        The same seed gives the same tissue.

    Returns
    -------
    Tissue
        Cells, molecules and signatures, which also give masks, outlines and an AnnData.

    Examples
    --------
    >>> import napari_stx as stx
    >>> stx.simulate.tissue(50, genes=12).to_anndata().shape
    (50, 12)
    """
    rng = np.random.default_rng(seed)
    centres, size_um = _centres(rng, cells, cell_um, size_um)
    cell_radii, nucleus_radii = _shapes(rng, centres, cell_um)
    count = len(centres)
    down, across = (centres / size_um).T
    fold = 0.05 * np.sin(5 * across + rng.uniform(0, 2 * np.pi))
    layer = np.clip((down + fold) * layers, 0, layers - 1).astype(int)
    other_type = rng.integers(layers if types > layers else 0, types, count)
    cell_type = np.where(rng.random(count) < mixing, other_type, layer % types)
    signatures = _signatures(rng, types, genes, marker_fold) * molecules_per_cell
    table = pd.DataFrame(centres[:, ::-1], pd.RangeIndex(1, count + 1, name="cell_id"), ["x", "y"])
    if depth_um:
        table["z"] = depth_um * rng.uniform(0.4, 0.6, count)
    table["type"] = pd.Categorical.from_codes(cell_type, signatures.index)
    table["layer"] = pd.Categorical.from_codes(layer, [f"Layer {i + 1}" for i in range(layers)])
    table["area_um2"] = np.pi * (cell_radii**2).mean(1)

    area = table["area_um2"].to_numpy()
    expected = molecules_per_cell * area / area.mean() * rng.gamma(16, 1 / 16, count)
    row = np.repeat(np.arange(count), rng.poisson(expected))
    angle = rng.uniform(0, 2 * np.pi, len(row))
    distance = np.sqrt(rng.random(len(row))) * _radius(cell_radii, row, angle)
    strays = round(stray * len(row))
    y, x = (
        np.r_[centres[row, axis] + distance * wave(angle), rng.uniform(0, size_um[axis], strays)]
        for axis, wave in enumerate((np.sin, np.cos))
    )
    z = depth_um * rng.uniform(0.1, 0.9, len(y))
    width = _section_width(z[: len(row)] - table["z"].to_numpy()[row], depth_um) if depth_um else 1
    nuclear = distance < _radius(nucleus_radii, row, angle) * width
    source = np.r_[cell_type[row], rng.choice(cell_type, strays)]
    gene = np.empty(len(y), np.int32)
    for one, means in enumerate(signatures.to_numpy()):
        own = source == one
        gene[own] = rng.choice(genes, own.sum(), p=means / means.sum() if means.any() else None)
    molecules = pd.DataFrame({"x": x, "y": y, "z": z})
    molecules["gene"] = pd.Categorical.from_codes(gene, signatures.columns)
    molecules["cell_id"] = np.pad(row + 1, (0, strays))
    molecules["in_nucleus"] = np.pad(nuclear, (0, strays))
    inside = (y >= 0) & (x >= 0) & (y < size_um[0]) & (x < size_um[1])
    molecules = as_molecules(molecules[inside])
    return Tissue(table, molecules, signatures, size_um, depth_um, cell_radii, nucleus_radii)


def _centres(
    rng: np.random.Generator, cells: int, cell_um: float, size_um: tuple[float, float] | None
) -> tuple[np.ndarray, tuple[float, float]]:
    """A jittered hexagonal lattice with a few gaps."""
    pitch = np.array([np.sqrt(0.75), 1]) * cell_um
    side = float(np.sqrt(cells / 0.93 * pitch.prod()))
    grid = np.ceil(side / pitch) if size_um is None else np.maximum(1, np.round(size_um / pitch))
    height, width = size_um or grid * pitch
    i, j = np.indices(tuple(grid.astype(int))).reshape(2, -1)
    places = np.c_[i + 0.5, j + 0.3 + 0.4 * (i % 2)] + rng.uniform(-0.2, 0.2, (len(i), 2))
    count = cells if size_um is None else int(np.ceil(0.93 * len(i)))
    chosen = np.sort(rng.choice(len(i), count, replace=False))
    return places[chosen] * (height, width) / grid, (float(height), float(width))


def _shapes(
    rng: np.random.Generator, centres: np.ndarray, cell_um: float
) -> tuple[np.ndarray, np.ndarray]:
    """Ellipses, flattened where they would pass half way to a neighbour."""
    count = len(centres)
    angle = _ANGLES - rng.uniform(0, np.pi, (count, 1))
    stretch = rng.uniform(1, 1.25, (count, 1))
    size = rng.uniform(0.88, 1.12, (count, 1))
    ellipse = size / np.hypot(np.cos(angle) / stretch, np.sin(angle) * stretch)
    radii = 0.58 * cell_um * ellipse
    rays = np.array([np.sin(_ANGLES), np.cos(_ANGLES)])
    for neighbour in KDTree(centres).query(centres, range(1, min(count, 10) + 1))[1].T[1:]:
        step = centres[neighbour] - centres
        bisector = 0.49 * (step**2).sum(1, keepdims=True) / np.maximum(step @ rays, 1e-9)
        radii = np.minimum(radii, bisector)
    return radii, np.minimum(0.25 * cell_um * ellipse, 0.92 * radii)


def _signatures(rng: np.random.Generator, types: int, genes: int, fold: float) -> pd.DataFrame:
    marks = np.arange(genes) % (types + 1)
    means = rng.lognormal(0, 0.4, genes) * np.where(marks == np.arange(types)[:, None], fold, 1)
    means[:, marks == types] *= 2
    return pd.DataFrame(
        means / means.sum(1, keepdims=True),
        [f"Type {i + 1}" for i in range(types)],
        [f"Gene{i + 1:0{len(str(genes))}d}" for i in range(genes)],
    )


def _radius(radii: np.ndarray, row: np.ndarray | int, angle: np.ndarray) -> np.ndarray:
    place = angle / _ANGLES[1]
    before = np.floor(place).astype(int)
    low, high = (radii[row, at % len(_ANGLES)] for at in (before, before + 1))
    return low + (high - low) * (place - before)


def _section_width(dz: np.ndarray, depth_um: float) -> np.ndarray:
    """A nucleus's width this far from its middle plane, as a share of its widest."""
    return np.sqrt(np.clip(1 - (dz / (0.38 * depth_um)) ** 2, 0, None))
