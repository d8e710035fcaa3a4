"""Summing and drawing what was not measured, so that it never passes for zero."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from napari_stx.methods.decode.coverage import COVERAGE
from napari_stx.model.results import Map, Result
from napari_stx.report.palette import colours

if TYPE_CHECKING:
    from anndata import AnnData


@dataclass(frozen=True, eq=False)
class Coverage(Map):
    """Classes of places by the genes that they lack. The first lacks none."""


def worth_showing(results: Mapping[str, Result]) -> dict[str, Result]:
    """A project's results, without the coverage map if everything was measured."""
    results = dict(results)
    if isinstance(found := results.get(COVERAGE), Map) and found.classes:
        words = {name: getattr(found, name) for name in ("classes", "label", "summary")}
        results[COVERAGE] = Coverage(found.raster, **words)
        if len(found.classes) == 1:
            del results[COVERAGE]
    return results


def class_colours(result: Map) -> np.ndarray:
    """RGBA for a map's classes. Coverage is clear where all was measured, and greyish elsewhere."""
    palette = colours(len(result.classes))
    if isinstance(result, Coverage):
        palette[:, :3] = 0.2 * palette[:, :3] + 0.4
        palette[0] = 0.92, 0.95, 0.97, 0
    return palette


def split(counts: Any) -> tuple[Any, Any]:
    """Counts with 0 for NaN, and where the NaN were. Sparse counts give sparse matrices."""
    if not isinstance(counts, np.ndarray) and not np.isnan(counts.data).any():
        return counts, type(counts)(counts.shape, dtype=bool)
    missing = counts != counts
    if isinstance(counts, np.ndarray):
        return np.where(missing, 0, counts), missing
    counts = counts.copy()
    counts.data[np.isnan(counts.data)] = 0
    return counts, missing


def gene_totals(cells: AnnData, rows: Any = None) -> pd.DataFrame:
    """Each gene's count in those of these cells in which it was measured; NaN if there is none."""
    counts, missing = split(cells.X if rows is None else cells.X[rows])
    totals, lacking = np.ravel(counts.sum(0)), np.ravel(missing.sum(0))
    table = pd.DataFrame({"Gene": cells.var_names, "Count": totals})
    if lacking.any():
        table["Count"] = table["Count"].mask(lacking == counts.shape[0])
        table["Cells not measured"] = lacking
    return table


def cell_totals(cells: AnnData) -> pd.DataFrame:
    """Each cell's counts and genes; NaN for a cell in which some gene was not measured.

    A gene that a whole sample lacks is left out for all cells, so that their totals compare.
    """
    counts, missing = split(cells.X)
    if missing.sum():
        samples = cells.obs.get("sample", pd.Series(0, cells.obs_names))
        groups = samples.groupby(samples, observed=True, dropna=False).indices.values()
        shared = np.all([np.ravel(missing[rows].sum(0)) < len(rows) for rows in groups], axis=0)
        if shared.any():
            counts, missing = counts[:, shared], missing[:, shared]
    totals = {"counts": np.ravel(counts.sum(1)), "genes": np.ravel((counts > 0).sum(1))}
    table = pd.DataFrame(totals, cells.obs_names, dtype=float)
    table[np.ravel(missing.sum(1)) > 0] = np.nan
    return table
