"""The molecules in and around some cells. Of a large sample, a region at a time is in memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from napari_stx.methods.analyse.counts import samples_of
from napari_stx.methods.analyse.prepare import Prepared
from napari_stx.methods.analyse.purity.pieces import gene_points
from napari_stx.methods.assign.seeds import Points
from napari_stx.model.molecule_table import MoleculeTable
from napari_stx.model.molecules import concatenated
from napari_stx.numerics.neighbours import kd_partition, spacing

_AT_ONCE = 3_000_000  # molecules
_WINDOWS = 12  # over which a large sample's model is fitted
_MARGIN = 2.5  # times the distance to a cell's sixth neighbour
_COLUMNS = ("x", "y", "z", "gene", "is_control", "rejected", "cell_id", "cell_probability")


@dataclass(frozen=True, eq=False)
class Located:
    """Some cells, and the molecules of those and of their surroundings."""

    cells: np.ndarray
    """Their rows of the counts, rising."""
    points: Points
    """With the columns of the counts as genes."""
    row: np.ndarray
    """That of each molecule's cell, or -1."""
    doubt: np.ndarray
    """One less its ``cell_probability``."""


class SampleMolecules:
    """Reads the molecules of the sample whose cells are `chosen`, and has this name."""

    def __init__(self, data: Prepared, table: MoleculeTable, name: str, chosen: np.ndarray) -> None:
        self._data, self._chosen, self._cells = data, chosen, np.flatnonzero(chosen)
        self._ids = pd.Index(data.cells.obs["cell_id"].iloc[data.rows])
        self._table = _of_sample(table, name) if "sample" in data.cells.obs else table
        self._columns = [column for column in _COLUMNS if column in table]
        self._yx = data.positions[self._cells][:, 1::-1]
        self.region_count = min(max(-(-len(self._table) // _AT_ONCE), 1), len(self._cells))

    def for_fitting(self, cells: int, rng: np.random.Generator) -> Located:
        """All the sample if it is one region, or else about so many cells in scattered windows."""
        if self.region_count == 1:
            return self._located(self._cells, self._table.to_frame(self._columns))
        count = max(len(self._cells) // cells, self.region_count) * _WINDOWS
        window = kd_partition(self._yx, count)
        drawn = rng.permutation(window.max() + 1)[:_WINDOWS]
        return self._around([np.flatnonzero(window == one) for one in drawn])

    def regions(self) -> Iterator[Located]:
        """Each cell is in one."""
        region = kd_partition(self._yx, self.region_count)
        return (self._around([np.flatnonzero(region == one)]) for one in range(self.region_count))

    def _around(self, groups: Sequence[np.ndarray]) -> Located:
        margin, members = _MARGIN * spacing(self._yx[groups[0]], 6), np.concatenate(groups)
        boxes = (
            np.r_[self._yx[one].min(0) - margin, self._yx[one].max(0) + margin] for one in groups
        )
        frames = [self._table.box(box, self._columns) for box in boxes]
        twice = pd.Index(np.concatenate([frame.index for frame in frames])).duplicated()
        return self._located(self._cells[np.sort(members)], concatenated(frames)[~twice])

    def _located(self, cells: np.ndarray, molecules: pd.DataFrame) -> Located:
        ((_, points),), genes = gene_points(molecules), self._data.genes
        column = genes.get_indexer(points.genes).astype(np.int32)[points.gene]
        row = self._ids.get_indexer(molecules["cell_id"].to_numpy()[points.rows])
        # A study's table may not part the molecules of other tissues' cells from ours.
        kept = (column >= 0) & np.append(self._chosen, True)[row]
        points = Points(points.rows, points.zyx, column, genes)[kept]
        doubt = np.zeros(len(points), np.float32)
        if "cell_probability" in molecules:
            doubt = 1 - molecules["cell_probability"].to_numpy(np.float32)[points.rows]
        return Located(cells, points, row[kept], np.nan_to_num(doubt).clip(0, 1))


def can_locate(data: Prepared, table: MoleculeTable) -> bool:
    """Whether each molecule names one row and one column of the counts."""
    if "cell_id" not in table or "cell_id" not in data.cells.obs:
        return False
    return bool(data.cells.obs["cell_id"].iloc[data.rows].is_unique and data.genes.is_unique)


def _of_sample(table: MoleculeTable, name: str) -> MoleculeTable:
    """Its own molecules, or else those of its slide, or else those of no sample."""
    if "sample" not in table:
        return table
    for key in (name, name.partition("/")[0], ""):
        own = table.where(lambda part, key=key: samples_of(part) == key, ["sample"])  # type: ignore[misc]
        if len(own):
            break
    return own
