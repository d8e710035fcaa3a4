"""The one plot of each kind of result."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from natsort import natsorted

from napari_stx.model.results import CellValues, Curves, GeneTable, Map, PairMatrix, Result
from napari_stx.report.figures.canvas import (
    bars,
    figure,
    heat_map,
    legend,
    message,
    name_rows,
    new_axes,
    short,
    significance,
)
from napari_stx.report.figures.tables import table_figure
from napari_stx.report.figures.tissue import cell_values_figure, map_figure
from napari_stx.report.palette import DIVERGING, SEQUENTIAL, colours, limits

if TYPE_CHECKING:
    from anndata import AnnData

_TOP_GENES = 20
_MOST_NAMES = 40
_MOST_CURVES = 10
_MOST_BANDS = 4


@figure
def result_figure(result: Result, cells: AnnData | None = None, unit: str = "um") -> Figure:
    """Draw any result. Values per cell are drawn over the tissue if `cells` is given."""
    if isinstance(result, Map):
        return map_figure(result, unit)
    if result.table.empty:
        return message("Nothing was found.")
    if isinstance(result, CellValues):
        return cell_values_figure(result, cells, unit)
    if isinstance(result, GeneTable):
        grouped = "group" in result.table and result.table["group"].nunique() > 1
        return _genes_by_group(result) if grouped else _genes(result)
    if isinstance(result, PairMatrix):
        return _pairs(result)
    if isinstance(result, Curves):
        return _curves(result)
    return table_figure(result.table, result.label)


def _genes(result: GeneTable) -> Figure:
    top = result.table.head(_TOP_GENES)
    fig, (axes,) = new_axes(height=1 + 0.15 * len(top))
    label, colour = significance(top, result.label or "statistic")
    bars(axes, top["gene"], top["statistic"].to_numpy(float), label, colour)
    return fig


def _genes_by_group(result: GeneTable) -> Figure:
    table = result.table.astype({"gene": str, "group": str})
    groups = list(table["group"].unique())
    table = table[table["group"].isin(groups[:_MOST_NAMES])]
    best = table.groupby("group", sort=False).head(max(1, 30 // len(groups)))
    best = best.iloc[np.argsort(pd.Index(groups).get_indexer(best["group"]), kind="stable")]
    return _matrix(table, "gene", "group", list(best["gene"].unique()), groups, result.label)


def _pairs(result: PairMatrix) -> Figure:
    table = result.table.astype({"first": str, "second": str})
    rows, columns = (list(table[side].unique()) for side in ("first", "second"))
    if result.labels and max(len(rows), len(columns)) <= _MOST_NAMES:
        rows, columns = natsorted(rows), natsorted(columns)
    # One order down and across, so that like meets like on the diagonal.
    columns = rows if set(rows) == set(columns) else columns
    domains = [f"Domain {i + 1}" for i in range(len(columns))]
    if columns == domains and not result.labels and len(rows) <= _MOST_NAMES:
        return _shares(_grid(table, "first", "second", rows, columns), rows, columns, result.label)
    return _matrix(table, "first", "second", rows, columns, result.label)


def _shares(values: np.ndarray, rows: list[str], columns: list[str], label: str) -> Figure:
    """Shares of domains, as stacked bars in the colours that the domains have on the tissue."""
    fig, (axes,) = new_axes(height=0.8 + 0.2 * max(len(rows), min(len(columns), 16)))
    values, palette = np.nan_to_num(values), colours(len(columns))
    for share, end, colour in zip(values.T, values.cumsum(axis=1).T, palette, strict=True):
        axes.barh(range(len(rows)), share, left=end - share, color=colour)
    name_rows(axes, rows)
    axes.set(xlabel=label, xlim=(0, 1))
    legend(axes, columns, palette)
    return fig


def _grid(
    table: pd.DataFrame, down: str, across: str, rows: list[str], columns: list[str]
) -> np.ndarray:
    statistic = table.drop_duplicates([down, across]).set_index([down, across])["statistic"]
    values = statistic.reindex(pd.MultiIndex.from_product([rows, columns])).to_numpy(float)
    return values.reshape(len(rows), -1)


def _matrix(
    table: pd.DataFrame, down: str, across: str, rows: list[str], columns: list[str], label: str
) -> Figure:
    whole = max(len(rows), len(columns))
    rows, columns = rows[:_MOST_NAMES], columns[:_MOST_NAMES]
    values = _grid(table, down, across, rows, columns)
    turned = 0.055 * max(len(short(name)) for name in columns)
    fig, (axes,) = new_axes(height=max(2.8, 0.8 + 0.12 * len(rows)) + turned)
    scale: dict[str, Any] = {"cmap": SEQUENTIAL}
    if (values < 0).any():
        low, high = limits(values, diverging=True)
        scale = {"cmap": DIVERGING, "vmin": low, "vmax": high}
    heat_map(axes, values, rows, columns, label or "statistic", **scale)
    axes.set_title(f"The first {_MOST_NAMES} of {whole:,}" * (whole > _MOST_NAMES))
    return fig


def _curves(result: Curves) -> Figure:
    fig, (axes,) = new_axes()
    names = list(result.table["curve"].unique())
    for name, colour in zip(names, colours(_MOST_CURVES), strict=False):
        curve = result.table[result.table["curve"] == name]
        axes.plot(curve["x"], curve["y"], color=colour, lw=1.3, marker="o" * (len(curve) == 1))
        if {"low", "high"} <= set(curve) and len(names) <= _MOST_BANDS:
            axes.fill_between(
                curve["x"], curve["low"], curve["high"], color=colour, alpha=0.18, lw=0
            )
    axes.set(xlabel=result.x_label, ylabel=result.label)
    if len(names) > 1:
        legend(axes, names, colours(len(names)), _MOST_CURVES)
    else:
        axes.set_title(str(names[0]))
    if result.table["x"].dtype.kind in "iu":
        axes.locator_params(axis="x", integer=True)
    return fig
