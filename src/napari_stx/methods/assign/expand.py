"""Cells as nuclei grown by a fixed distance."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
from pydantic import NonNegativeFloat

from napari_stx.methods.assign.samples import within_samples_in_parts
from napari_stx.methods.assign.seeds import checked_masks
from napari_stx.methods.registry import method
from napari_stx.model.cells import Assignment, count_cells
from napari_stx.model.labels import (
    flatten,
    labels_under,
    measure_labels,
    pixel_positions,
    trace_outlines,
)
from napari_stx.model.molecule_table import MoleculeTable
from napari_stx.model.raster import Masks, Raster, load
from napari_stx.model.work import progress, record
from napari_stx.numerics.windows import Chunk, with_halo

_FARTHEST = 5  # nuclear radii; molecules beyond are taken as the stray background
_SAMPLE_WINDOWS, _SAMPLE_MOLECULES = 6, 1_000_000


@method
@within_samples_in_parts
def expand(
    molecules: MoleculeTable, masks: Masks, *, distance_um: NonNegativeFloat | None = None
) -> Assignment:
    """Nucleus expansion: grow each by a fixed distance, and give it the molecules that it covers.

    Growth stops half way to the next nucleus. Masks that already hold whole cells are used as
    they are, unless a distance is given. A flat mask holds for molecules at every depth.

    Parameters
    ----------
    molecules
        A table with x, y and gene.
    masks
        Nuclei, whole cells or both. A plain label image is taken as nuclei.
    distance_um
        How far a cell reaches beyond its nucleus; 0 counts only molecules in nuclei. By default,
        as far as molecules are twice as dense as far from any nucleus, within 1 to 5 nuclear radii.

    Returns
    -------
    Assignment
        Counts, molecules with their ``cell_id``, masks and outlines.

    Examples
    --------
    >>> import napari_stx as stx
    >>> tissue = stx.simulate.tissue(20)
    >>> stx.expand(tissue.molecules, tissue.masks().nuclei, distance_um=3).cells.shape
    (20, 40)
    """
    from napari_stx.methods.segment.tiling import grow_slide

    masks = checked_masks(molecules, masks)
    cells = masks.widest
    if masks.cells is None or distance_um is not None:
        cells = masks.nuclei or cells
        if distance_um is None:
            distance_um = _estimate_distance(molecules.passing(), cells)
        record(distance_um=distance_um)
        grow = partial(_expand_labels, distance=distance_um, scale=cells.scale)
        halo = int(distance_um / cells.pixel_um) + 1
        cells = grow_slide(grow, [cells], "Expanding nuclei", halo=halo, bytes_per_pixel=80)
    under = labels_under(cells, molecules)

    def columns(part: pd.DataFrame) -> dict[str, np.ndarray]:
        counted = (part["rejected"] == "").to_numpy() & part["gene"].notna().to_numpy()
        ids = under.at(part)["id"] * counted
        return {"cell_id": ids, "cell_probability": counted.astype(np.float32)}

    molecules = molecules.map(columns, ["rejected", "gene"])
    counts = count_cells(molecules, measure_labels(cells))
    return Assignment(counts, molecules, Masks(masks.nuclei, cells), trace_outlines(cells))


def _expand_labels(labels: np.ndarray, distance: float, scale: tuple[float, ...]) -> np.ndarray:
    """Give each pixel the nearest label, if that is within `distance`."""
    from skimage.segmentation import expand_labels

    return expand_labels(labels, distance, scale) if labels.any() else labels


def _estimate_distance(molecules: MoleculeTable, nuclei: Raster) -> float:
    """The distance up to which a molecule is more likely a cell's than a stray one."""
    areas = measure_labels(nuclei)["area"]
    if areas.empty:
        return 0.0
    radius = float(np.sqrt(areas.median() / np.pi)) / nuclei.pixel_um
    farthest = int(_FARTHEST * radius) + 1
    counts, pixels = _distance_histogram(molecules, nuclei, farthest)
    # Between packed cells there is no room for a background to be seen.
    background = counts[-1] / pixels[-1] if pixels[-1] > 0.02 * pixels.sum() else 0.0
    gain = np.cumsum(counts[:-1] - 2 * background * pixels[:-1])
    reach = np.argmax(gain >= 0.99 * gain.max()) if gain.max() > 0 else 0
    return max(float(reach), radius) * nuclei.pixel_um


def _imaged(nuclei: Raster, rows: slice, columns: slice) -> np.ndarray:
    """The pixels of a window that tiles cover: the glass between them would dilute the strays."""
    out = np.full((rows.stop - rows.start, columns.stop - columns.start), nuclei.boxes is None)
    if nuclei.boxes is not None:
        for top, left, bottom, right in (nuclei.boxes - (rows.start, columns.start) * 2).clip(0):
            out[top:bottom, left:right] = True
    return out


def _distance_histogram(molecules: MoleculeTable, nuclei: Raster, farthest: int) -> np.ndarray:
    """Molecules and pixels of a sample, by pixels from a nucleus; the last bin is all beyond."""
    out, rings = np.zeros((2, farthest + 2)), list[tuple[Chunk, np.ndarray]]()
    for chunk, ring in _rings(molecules.sample(_SAMPLE_MOLECULES, ["y", "x"]), nuclei, farthest):
        progress("Measuring how far cells reach", len(rings), _SAMPLE_WINDOWS)
        out[1] += np.bincount(ring[_imaged(nuclei, *chunk.core)], minlength=farthest + 2)
        rings.append((chunk, ring))
        if len(rings) == _SAMPLE_WINDOWS:
            break
    for part in molecules.parts(["y", "x"]):
        y, x = pixel_positions(nuclei, part).T
        for chunk, ring in rings:
            here, (rows, columns) = chunk.holds(y, x), chunk.core
            hit = ring[y[here] - rows.start, x[here] - columns.start]
            out[0] += np.bincount(hit, minlength=farthest + 2)
    return out


def _rings(
    molecules: pd.DataFrame, nuclei: Raster, farthest: int
) -> Iterator[tuple[Chunk, np.ndarray]]:
    """Scattered chunks that have molecules and nuclei, with each pixel's distance from these."""
    from scipy import ndimage

    from napari_stx.methods.segment.tiling import scattered

    y, x = pixel_positions(nuclei, molecules).T
    side, shape = 512, nuclei.data.shape
    occupied = np.zeros([n // side + 2 for n in shape[-2:]], bool)
    occupied[y // side, x // side] = True
    for rows, columns in scattered(nuclei, side):
        chunk = with_halo((rows, columns), farthest, shape)
        near = (slice(s.start // side, (s.stop - 1) // side + 1) for s in (rows, columns))
        if not occupied[*near].any() or not chunk.holds(y, x).any():
            continue
        labels = load(nuclei.data[..., *chunk.window])
        free = (flatten(labels) if labels.ndim == 3 else labels) == 0
        if free.all():
            continue
        ring = np.ceil(ndimage.distance_transform_edt(free)).astype(int).clip(0, farthest + 1)
        yield chunk, ring[chunk.inner]
