"""Cell bodies that show in the images, as evidence: they add to a cell, and never bound it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import shapely

from napari_stx.methods.assign.hulls import cell_table, painted_hulls
from napari_stx.methods.assign.seeds import RAYS, Seeds
from napari_stx.methods.segment.bodies import FEW_GENES
from napari_stx.model.cells import Assignment, count_cells
from napari_stx.model.labels import labels_under, measure_labels, trace_outlines
from napari_stx.model.molecule_table import MoleculeTable
from napari_stx.model.raster import Masks, Raster
from napari_stx.model.work import record

_MOST_BEYOND = 0.1  # of a cell's molecules, if its body is to be its outline
_MOST_MISSED = 0.25  # of all cells' molecules, likewise
_INNER = 0.75  # of the molecules outside nuclei; the others are too often strays, or in lamellae
_DEFAULT_REACH = 1.2  # nuclear radii, or some 5 um
_FEWEST, _PROBES = 20, 100_000  # molecules


def draw_with_bodies(molecules: MoleculeTable, seeds: Seeds, masks: Masks) -> Assignment:
    """As `draw_hulls`, but a molecule in a body goes to that cell. The others keep their cells.

    A body that holds nearly all of its cell's molecules is its outline. Any other grows by their
    hull; but with a few genes, by the usual reach, lest a cell's size follow their expression.
    """
    assert masks.bodies is not None
    index = pd.Index(seeds.id, np.int64, name="cell_id")
    under = labels_under(masks.bodies, molecules)

    def in_body(part: pd.DataFrame) -> dict[str, np.ndarray]:
        body, own = under.at(part)["id"], part["cell_id"].to_numpy()
        inside = index.get_indexer(body) >= 0
        inside &= (part["rejected"] == "").to_numpy() & part["gene"].notna().to_numpy()
        probability = np.where(inside, 1, part["cell_probability"].to_numpy())
        return {"cell_id": np.where(inside, body, own), "cell_probability": probability}

    molecules = molecules.map(in_body, ["cell_id", "cell_probability", "rejected", "gene"])
    held, beyond = np.zeros((2, len(seeds)), int)
    for part in molecules.parts(["cell_id"]):
        cell, outside = index.get_indexer(part["cell_id"]), under.at(part)["id"] != part["cell_id"]
        held += np.bincount(cell + 1, minlength=len(seeds) + 1)[1:]
        beyond += np.bincount(cell[outside] + 1, minlength=len(seeds) + 1)[1:]
    shaped = grows = beyond > _MOST_BEYOND * held
    reach: np.ndarray = np.zeros(len(seeds))
    if len(molecules.gene_names()) <= FEW_GENES and len(seeds):
        area = measure_labels(masks.bodies)["area"].reindex(index).to_numpy()
        grows, shaped = _too_small(area, seeds, beyond, held), np.zeros(len(seeds), bool)
        reach = _usual_reach(molecules, seeds) * grows
    record(bodies_grown=int(grows.sum()))
    drawn = painted_hulls(molecules, seeds, Masks(masks.nuclei, masks.bodies), reach, shaped)
    cells = _within_tiles(drawn, masks.widest.boxes)
    counts, outlines = (
        count_cells(molecules, cell_table(seeds)),
        trace_outlines(cells).reindex(index),
    )
    counts.obs.insert(0, "area", shapely.area(outlines.to_numpy()))
    return Assignment(counts, molecules, Masks(masks.nuclei, cells), outlines)


def _too_small(area: np.ndarray, seeds: Seeds, beyond: np.ndarray, held: np.ndarray) -> np.ndarray:
    """The bodies that are little more than nuclei; or all, if the rest miss many molecules."""
    small = area < 1.5 * np.pi * seeds.radius**2
    missed = beyond[~small].sum()
    return small | (missed - 2 * np.sqrt(missed) > _MOST_MISSED * held[~small].sum())


def _usual_reach(molecules: MoleculeTable, seeds: Seeds) -> float:
    """How far cells reach beyond their nuclei, from the molecules of all of them together."""
    some = molecules.sample(_PROBES, ["y", "x", "cell_id"]).query("cell_id > 0")
    own = seeds[pd.Index(seeds.id).get_indexer(some["cell_id"])]
    outside = ((some[["y", "x"]].to_numpy() - own.centre[:, 1:]) @ RAYS.T - own.support).max(1)
    outside = outside[outside > 0]
    radius = seeds.usual_radius
    reach = _DEFAULT_REACH * radius
    if len(outside) >= _FEWEST:
        # The ring that holds the inner molecules is the same share of the cytoplasm's area.
        ring = (radius + np.quantile(outside, _INNER)) ** 2 - radius**2
        reach = float(np.sqrt(ring / _INNER + radius**2) - radius)
    record(reach_um=reach)
    return reach


def _within_tiles(cells: Raster, boxes: np.ndarray | None) -> Raster:
    """The cells without what lies between the tiles, but for a seam of a pixel or two."""
    if boxes is None or len(boxes) < 2:
        return cells
    data = cells.data
    data = data.map_blocks(
        _clipped, boxes + np.array([-1, -1, 1, 1]), dtype=data.dtype, meta=data._meta
    )
    return replace(cells, data=data).within(cells.boxes)


def _clipped(block: np.ndarray, boxes: np.ndarray, block_info: Any = None) -> np.ndarray:
    corner = [start for start, _ in block_info[0]["array-location"][-2:]]
    imaged = np.zeros(block.shape[-2:], bool)
    for top, left, bottom, right in (boxes - corner * 2).clip(0):
        imaged[top:bottom, left:right] = True
    return block * imaged
