"""Aligned sections on one another, a colour for each."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from napari_stx.methods.analyse.counts import samples_of
from napari_stx.model.results import CellValues, Result
from napari_stx.report.figures import canvas
from napari_stx.report.figures.dots import scatter
from napari_stx.report.palette import colours

if TYPE_CHECKING:
    from anndata import AnnData


def is_alignment(result: Result | None, cells: AnnData | None) -> bool:
    """Whether a result has the places of these cells' sections in a common frame."""
    is_frame = isinstance(result, CellValues) and list(result.table) == ["x", "y", "z"]
    return is_frame and cells is not None and "sample" in cells.obs


def overlaid(result: CellValues, cells: AnnData, most: int) -> pd.DataFrame:
    """Up to `most` placed cells: ``x``, ``y``, ``z``, their ``row`` and their ``section``.

    They are shuffled, so that no section hides the others.
    """
    table = result.table.reindex(cells.obs_names).reset_index(drop=True)
    table = table.assign(row=table.index, section=samples_of(cells.obs)).dropna()
    depths = table.groupby("section", observed=True)["z"].median().sort_values(kind="stable")
    table["section"] = table["section"].cat.set_categories(list(depths.index))
    return table.iloc[np.random.default_rng(0).permutation(len(table))[:most]]


@canvas.figure
def overlay_figure(result: CellValues, cells: AnnData, unit: str = "um") -> Figure:
    """The cells in the common frame."""
    table = overlaid(result, cells, canvas.MOST_MARKS)
    sections = table["section"].cat
    palette, size = colours(len(sections.categories)), np.clip(2e4 / max(len(table), 1), 0.8, 20)
    fig, (axes,) = canvas.new_axes(height=3.8)
    scatter(axes, table[["x", "y"]], size, facecolors=palette[sections.codes])
    canvas.tissue_axes(axes, unit)
    canvas.legend(axes, sections.categories, palette)
    return fig
