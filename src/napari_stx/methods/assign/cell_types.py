"""Types of molecules and of cells, as results."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from napari_stx.methods.assign.grids import nearest_map
from napari_stx.methods.assign.seeds import Points
from napari_stx.model.cells import Assignment
from napari_stx.model.raster import Raster
from napari_stx.model.results import CellValues, GeneTable, Map, Result, Roles, counted


def type_names(count: int) -> list[str]:
    """Names for types that were found in the data."""
    return [str(i + 1) for i in range(count)]


def cell_types(cells: pd.Index, cluster: np.ndarray, names: Sequence[str]) -> CellValues:
    """The type of each cell, from indices into `names`; -1 is none."""
    labels = pd.Categorical.from_codes(cluster, list(names))
    return CellValues(pd.DataFrame({"cell_type": labels}, cells), label="Cell type")


def type_genes(profiles: np.ndarray, names: Sequence[str], genes: pd.Index) -> GeneTable:
    """Each type's genes, led by those that it holds most in excess of the average type."""
    excess = profiles - profiles.sum(0) / max(len(profiles), 1)
    order = np.argsort(-excess, axis=1, kind="stable")
    table = {
        "group": np.repeat(np.array(names, object), len(genes)),
        "gene": genes.to_numpy(object)[order.ravel()],
        "statistic": np.take_along_axis(excess, order, 1).ravel(),
        "share": np.take_along_axis(profiles, order, 1).ravel(),
    }
    roles = Roles(genes=("gene",), groups=("group",), value="statistic", facet="group")
    label = "Share of molecules, above the average type's"
    return GeneTable(pd.DataFrame(table), label=label, roles=roles, parent="cell_type")


def class_map(raster: Raster, of: str, names: Sequence[str]) -> Map:
    """The map that goes with the result `of`, such as "cell_type"."""
    noun = of.replace("_", " ")
    summary = f"A map of {counted(len(names), noun)}"
    return Map(raster, label=noun.capitalize(), classes=tuple(names), summary=summary, parent=of)


def with_types(
    result: Assignment,
    points: Points,
    cell: np.ndarray,
    cluster: np.ndarray,
    profiles: np.ndarray,
    radius: float,
) -> Assignment:
    """Add a map of the points' clusters (-1 for none), and as each cell's type its commonest."""
    names, held = type_names(len(profiles)), (cell >= 0) & (cluster >= 0)
    votes = np.zeros((result.cells.n_obs, len(names) + 1), np.int32)
    np.add.at(votes, (cell[held], cluster[held] + 1), 1)
    picture = nearest_map(points, (cluster + 1).astype(np.uint8), radius)
    extras: dict[str, Result] = {
        "cell_type": cell_types(result.cells.obs_names, votes.argmax(1) - 1, names),
        "cell_type_map": class_map(picture, "cell_type", names),
        "cell_type_genes": type_genes(profiles, names, points.genes),
    }
    return replace(result, extras=extras)
