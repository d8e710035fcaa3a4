"""What opening a user's data gives."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import pandas as pd

from napari_stx.model.cells import Assignment
from napari_stx.model.codebook import Codebook
from napari_stx.model.experiment import Experiment
from napari_stx.model.molecule_table import MoleculeTable, in_memory
from napari_stx.model.raster import Masks, Raster


@dataclass(frozen=True, eq=False)
class Dataset:
    """Whichever of these the data holds. A run enters at the stage that they allow."""

    description: str
    """One line on what was recognised: "4 rounds x 4 channels, 9 tiles of 200 x 200"."""
    files: tuple[Path, ...]
    """Every file that is read. A change in one puts results out of date."""
    unit: Literal["um", "px"] = "um"
    images: Experiment | None = None
    codebook: Codebook | None = None
    molecules: pd.DataFrame | MoleculeTable | None = None
    """A DataFrame, except on its way from a reader into a project."""
    masks: Masks | None = None
    assignment: Assignment | None = None
    """Cells that another tool has made."""
    nuclear_stain: Raster | None = None
    cell_stain: Raster | None = None
    pictures: Mapping[str, Raster] = field(default_factory=dict)
    """Further images, which are only shown: (y, x), or (y, x, 3) for colour."""
    layout: pd.DataFrame | None = None
    """For raw images, a row for each stack: its file, tile, round, channel and role."""

    def loaded(self) -> Dataset:
        """With its molecules as DataFrames, which share their columns."""
        made = in_memory(self.assignment)
        if not isinstance(self.molecules, MoleculeTable):
            return self if made is self.assignment else replace(self, assignment=made)
        whole = getattr(made, "molecules", None)
        table = (
            self.molecules if whole is None else replace(self.molecules, whole=dict(whole.items()))
        )
        return replace(self, molecules=table.to_frame(), assignment=made)
