"""What all figures share: size, style, and names that stay text."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ParamSpec

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.ticker import FixedLocator, Formatter

from napari_stx.report.palette import DISTINCT

P = ParamSpec("P")

MAIN, SECOND, MUTED = DISTINCT[0], DISTINCT[6], "#999999"
FIXED_COLOUR = "fixed-colour"
"""The gid of text on a coloured ground, which no theme may recolour."""
MOST_MARKS = 50_000
"""Dots or lines, beyond which a sample is drawn."""
_LONGEST_NAME = 22


def figure(draw: Callable[P, Figure]) -> Callable[P, Figure]:
    """Finish a figure, so that a name with dollar signs is not taken for a formula."""

    @functools.wraps(draw)
    def finished(*args: P.args, **kwargs: P.kwargs) -> Figure:
        fig = draw(*args, **kwargs)
        for text in _texts(fig):
            text.set_parse_math(False)
            text.set_fontsize(min(float(text.get_fontsize()), 9))
        return fig

    return finished


def _texts(artist: Artist) -> Iterator[Text]:
    """Those made so far. Ticks are slow to make, and later ones copy the first one's size."""
    if isinstance(artist, Text):
        yield artist
    if isinstance(artist, Axis):
        parts = [artist.label, artist.offsetText, *artist.majorTicks]
    else:
        parts = artist.get_children()
    for part in parts:
        yield from _texts(part)


def _name_ticks(axis: Axis, names: Any, keys: pd.DataFrame | None, step: int = 1) -> None:
    axis.set_major_locator(FixedLocator(range(0, len(names), step)))
    axis.set_major_formatter(NameFormatter(names, keys))
    if any("$" in str(name) for name in names):
        axis.get_major_ticks()  # makes them now, so that `figure` keeps them from being formulas


def short(name: Any) -> str:
    """A name that leaves room for the plot. Its two ends tell it best from its like."""
    text, half = str(name), _LONGEST_NAME // 2
    return text if len(text) <= _LONGEST_NAME + 1 else f"{text[:half]}…{text[-half:]}"


class NameFormatter(Formatter):
    """Labels the whole numbers of an axis. `keys` has a row of the plotted table for each."""

    def __init__(self, names: Iterable[Any], keys: pd.DataFrame | None = None) -> None:
        self._names = dict(enumerate(map(str, names)))
        self._keys = dict(enumerate(() if keys is None else keys.to_dict("records")))

    def __call__(self, x: float, pos: int | None = None) -> str:
        return short(self._names.get(round(x), ""))

    def key_at(self, place: float) -> dict[str, Any]:
        """By column, the values that lie under a click."""
        return self._keys.get(round(place), {})


def new_axes(rows: int = 1, columns: int = 1, height: float = 3.0) -> tuple[Figure, list[Axes]]:
    """A figure that fits a dock. It belongs to no window, so any thread may make one."""
    fig = Figure((4.6, height), layout="constrained")
    axes = list(fig.subplots(rows, columns, squeeze=False).flat)
    for one in axes:
        one.spines[["top", "right"]].set_visible(False)
        one.tick_params(labelsize=8)
    return fig, axes


def message(text: str) -> Figure:
    """A figure that says why there is nothing to plot."""
    fig, (axes,) = new_axes(height=1)
    axes.set_axis_off()
    axes.text(0.5, 0.5, text, ha="center", va="center", wrap=True)
    return fig


def legend(axes: Axes, names: Iterable[Any], colours: Iterable[Any], most: int = 16) -> None:
    """Coloured dots with their names, beside the axes."""
    pairs = list(zip(names, colours, strict=False))
    dots = [Line2D([], [], marker="o", ls="", color=colour) for _, colour in pairs[:most]]
    labels = [f" {short(name)}" for name, _ in pairs[:most]]
    title = f"first {most} of {len(pairs)}" if len(pairs) > most else None
    axes.legend(
        dots, labels, title=title, frameon=False, fontsize=7, handletextpad=0,
        loc="upper left", bbox_to_anchor=(1, 1),
    )  # fmt: skip


def bars(axes: Axes, names: Any, values: Any, label: str, colour: Any = MAIN) -> None:
    """Named bars, the first at the top."""
    axes.barh(range(len(values)), np.where(np.isfinite(values), values, 0), color=colour)
    axes.set_xlabel(label)
    name_rows(axes, names)


def name_rows(axes: Axes, names: Any, keys: pd.DataFrame | None = None) -> None:
    """Name the heights 0, 1 and so on, from the top."""
    _name_ticks(axes.yaxis, names, keys)
    axes.set_ylim(max(len(names), 1) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)


def heat_map(axes: Axes, matrix: pd.DataFrame, label: str, **scale: Any) -> None:
    """A matrix with named rows and columns. Undefined entries are crossed."""
    values = np.ma.masked_invalid(matrix.to_numpy(float))
    picture = axes.imshow(values, aspect="auto", interpolation="nearest", **scale)
    for axis, names in ((axes.yaxis, matrix.index), (axes.xaxis, matrix.columns)):
        _name_ticks(axis, names, names.to_frame(), -(-len(names) // 40))
    axes.tick_params(length=0, labelsize=7)
    if matrix.shape[1] * max(map(len, matrix.columns), default=0) > 36:
        axes.tick_params(axis="x", labelrotation=90)
    y, x = np.nonzero(np.isnan(values.data))
    if len(y):
        axes.scatter(x, y, marker="x", s=10, color=MUTED, linewidths=0.7)
        label += "\n(x: undefined)"
    axes.figure.colorbar(picture, ax=axes, label=label, shrink=0.85).ax.tick_params(labelsize=7)


def tissue_axes(axes: Axes, unit: str) -> None:
    """x and y as in the viewer: to one scale, with y downwards."""
    axes.set(xlabel=f"x ({length(unit)})", ylabel=f"y ({length(unit)})", aspect="equal")
    axes.yaxis.set_inverted(True)


def length(unit: str) -> str:
    """A unit as it is printed."""
    return "µm" if unit == "um" else "px"


def number(value: float) -> str:
    """Three digits, or a large number whole."""
    return f"{value:.3g}" if abs(value) < 1000 else f"{value:,.0f}"


def thinned(count: int, most: int = MOST_MARKS) -> slice:
    """Every so many rows, so that no more than `most` are drawn."""
    return slice(None, None, max(1, -(-count // most)))
