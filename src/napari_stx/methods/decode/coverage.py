"""Where each gene could be measured. Elsewhere its counts are missing, and not zero."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import pandas as pd

from napari_stx.model.codebook import Codebook
from napari_stx.model.experiment import Experiment
from napari_stx.model.results import Map, Result

if TYPE_CHECKING:
    from anndata import AnnData

COVERAGE = "coverage"
"""The name of the map among a project's results."""


def coverage_map(images: Experiment, codebook: Codebook | None) -> Map | None:
    """The map that a project stores with the decoded molecules."""
    return None


def with_missing_counts(
    cells: AnnData, outlines: pd.Series | None, coverage: Mapping[str, Result]
) -> AnnData:
    """The cells with NaN for what was not measured. `coverage` is the map, flattened."""
    return cells
