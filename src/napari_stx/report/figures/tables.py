"""Figures of plain tables: estimates with their intervals, or else bars."""

from __future__ import annotations

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure

from napari_stx.report.figures.canvas import (
    MAIN,
    MUTED,
    bars,
    message,
    name_rows,
    new_axes,
    significance,
)
from napari_stx.report.palette import colours

_MOST_BARS = 20
_MOST_INTERVALS = 30


def has_intervals(table: pd.DataFrame) -> bool:
    """Whether the first column of measurements comes with a ``low`` and a ``high``."""
    measures = list(table.select_dtypes("floating"))
    return {"low", "high"} <= set(measures[1:])


def kinds_of(table: pd.DataFrame) -> pd.Series | None:
    """What each row estimates, in a table of intervals. Kinds do not share an axis."""
    return table.get("parameter", table.get("effect")) if has_intervals(table) else None


def table_figure(table: pd.DataFrame, label: str) -> Figure:
    """The first column of measurements, named by the columns before it."""
    measures = table.select_dtypes("floating").columns
    if measures.empty:
        return message(label or "See the table.")
    if has_intervals(table):
        return _intervals(table, measures[0], label)
    top = table.head(_MOST_BARS)
    keys = top.iloc[:, : top.columns.get_loc(measures[0])].iloc[:, :2]
    names = [" · ".join(map(str, row)) for row in keys.to_numpy()] if keys.size else top.index
    fig, (axes,) = new_axes(height=1 + 0.15 * len(top))
    bars(axes, names, top[measures[0]].to_numpy(float), *significance(top, str(measures[0])))
    fig.suptitle(label, wrap=True)
    return fig


def _intervals(table: pd.DataFrame, measure: str, label: str) -> Figure:
    top = table.head(_MOST_INTERVALS)
    kinds = kinds_of(top)
    parts = [("", top)] if kinds is None else list(top.groupby(kinds, sort=False, observed=True))
    heights = [0.35 + 0.15 * len(rows) for _, rows in parts]
    fig, panels = new_axes(len(parts), height=0.9 + sum(heights))
    panels[0].get_gridspec().set_height_ratios([len(rows) + 1 for _, rows in parts])  # type: ignore[union-attr]
    keys = [
        key
        for key in top.columns[: top.columns.get_loc(measure)]
        if kinds is None or key != kinds.name
    ]
    for axes, (kind, rows) in zip(panels, parts, strict=True):
        _error_bars(axes, rows, measure)
        name_rows(axes, [_name(row) for _, row in rows[keys].iterrows()] if keys else rows.index)
        axes.set_title(str(kind).replace("_", " "))
    unsure = "changed" in top and not top["changed"].all()
    panels[-1].set_xlabel(measure.replace("_", " ") + " (hollow: the interval holds 0)" * unsure)
    cut = f" (the first {len(top)} of {len(table):,})" * (len(top) < len(table))
    fig.suptitle(label + cut, wrap=True)
    return fig


def _error_bars(axes: Axes, rows: pd.DataFrame, measure: str) -> None:
    """Domains have the colours that they have on the tissue."""
    places, colour = np.arange(len(rows)), to_rgba_array([MAIN] * len(rows))
    if "domain" in rows:
        numbers = rows["domain"].astype(str).str.extract(r"^(?:Domain )?([1-9]\d?)$")[0].fillna("1")
        colour = colours(99)[numbers.astype(int) - 1]
    sure = np.asarray(rows.get("changed", places >= 0), bool)
    axes.hlines(places, rows["low"], rows["high"], colour.tolist(), lw=np.where(sure, 2, 0.8))
    filled = np.c_[colour[:, :3], sure]
    axes.scatter(rows[measure], places, 18, facecolors=filled, edgecolors=[*colour], zorder=3)
    axes.axvline(0, color=MUTED, lw=0.6, ls=":")


def _name(keys: pd.Series) -> str:
    """A row's keys. A bare number says what it counts: "Domain 2"."""
    return " · ".join(
        f"{str(key).capitalize()} {text}" if text.isdecimal() else text
        for key, value in keys.items()
        if (text := str(value))
    )
