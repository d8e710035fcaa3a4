"""The SuperPlot: cells as a violin, each replicate's mean as a dot, and the test of the dots."""

from __future__ import annotations

import textwrap
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from napari_stx.model.cell_table import in_words
from napari_stx.model.results import Comparison, counted
from napari_stx.report.figures import canvas
from napari_stx.report.figures.many_values import DOTS, overview_figure, probability
from napari_stx.report.palette import colours

INK = "ink"
"""The gid of black lines, which a dark theme draws in its text's colour."""
_MOST_VALUES = 4
_MOST_PLACES = 40
_MOST_BRACKETS = 6
_LEAST_FOR_VIOLIN = 10  # cells; a violin of fewer would invent a shape
_MOST_DRAWN = 60  # cells that are also drawn one by one
_HALF_WIDTH = 0.4
_WIDTH = 3.5  # inches: a journal's column


def comparison_figure(result: Comparison, width: float | None = None) -> Figure:
    """A panel for each of the first values in the table, and under them what the marks are.

    It is as wide as a journal's column, or two where the groups need that. With a `width` in inches
    it is for the dock, which gives the `caption` in larger letters.
    """
    if result.has_overview:
        return overview_figure(result, width)
    values = list(result.table["value"].unique())
    shown = values[:_MOST_VALUES]
    dots = result.rows_of(result.replicates, shown)
    places = _places(result, dots)
    whole, places = len(places), places.head(_MOST_PLACES)
    across = 2 if len(shown) > 1 and len(places) <= 3 and (width or 5) > 4.5 else 1
    down = -(-len(shown) // across)
    cuts = [f"The first {len(shown)} of {len(values)} values."] * (len(shown) < len(values))
    cuts += [f"The first {len(places)} of {whole} groups."] * (len(places) < whole)
    cuts += [] if width else [caption(result.of_values(shown))]
    width = width or float(np.clip(0.8 + 0.3 * len(places), _WIDTH if across == 1 else 4.6, 7.2))
    lines = textwrap.wrap(" ".join(cuts), int(width * 18))
    height = (3.0 if down == 1 else 2.5) * down + 0.125 * len(lines)
    fig, panels = canvas.new_axes(down, across, height)
    fig.set_figwidth(width)
    for axes, value in zip(panels, shown, strict=False):
        _panel(
            axes,
            result,
            value,
            places,
            (width / across - 0.7) / (np.ptp(places["x"].to_numpy()) + 1.2),
        )
    for axes in panels[len(shown) :]:
        axes.set_axis_off()
    fig.supxlabel("\n".join(lines), x=0.02, ha="left", size=6.5)
    return fig


def replicate_at(event: Any) -> dict[Any, Any] | None:
    """The row of `Comparison.replicates`, or in a volcano of the table, under a mouse event."""
    for dots in event.inaxes.collections if event.inaxes else ():
        if dots.get_gid() == DOTS and len(dots.rows):
            drawn = event.inaxes.transData.transform(dots.get_offsets())
            away = np.hypot(*(drawn - (event.x, event.y)).T)
            if away.min() < event.inaxes.figure.dpi / 10:
                return dots.rows.iloc[away.argmin()].to_dict()
    return None


def _places(result: Comparison, dots: pd.DataFrame) -> pd.DataFrame:
    """Each group's place along the axis, with a gap between facets."""
    order = result.group_order(dots)
    places = dots[["facet", "group"]].drop_duplicates()
    places = places.assign(
        gap=pd.factorize(places["facet"])[0], hue=order.get_indexer(places["group"])
    )
    places = places.sort_values(["gap", "hue"], ignore_index=True)
    return places.assign(x=places.index + 0.6 * places["gap"])


def _panel(axes: Axes, result: Comparison, value: str, places: pd.DataFrame, room: float) -> None:
    """`room` is the inches that each group has."""
    dots = result.rows_of(result.replicates, [value]).merge(places)
    cells = result.cells[result.cells["value"] == value].merge(places)
    tests = result.table[result.table["value"] == value]
    is_share, palette = value in result.shares, colours(places["hue"].max() + 1)
    low, high = _limits(cells, dots["mean"].to_numpy())
    bounded = low >= 0
    for (x, hue), numbers in cells.groupby(["x", "hue"])["cell"]:
        _cells(axes, x, numbers.to_numpy(), palette[hue], bounded)
    for x, means in dots.groupby("x")["mean"]:
        mean, ink = means.mean(), dict[str, Any](color="k", gid=INK, zorder=3)
        if len(means) > 1:
            axes.plot([x - 0.27, x + 0.27], [mean] * 2, lw=1.4, **ink)
        if _has_interval(result, len(means)):
            from scipy.special import stdtrit

            ends = mean + np.array([-1, 1]) * stdtrit(len(means) - 1, 0.975) * means.sem()
            ends = ends.clip(0 if bounded else -np.inf, 1 if is_share else np.inf)
            low, high = min(low, ends[0]), max(high, ends[1])
            axes.plot([x, x], ends, lw=0.9, **ink)
    _replicates(axes, dots, palette, room, tests["test"].str.contains("paired t").any())
    low = 0 if bounded else low
    span = (high - low) or 1
    top = _brackets(axes, result, tests, places, high + 0.06 * span, span, room)
    axes.set(xlim=(-0.6, places["x"].max() + 0.6), ylim=(low - 0.02 * span, top))
    axes.set_ylabel(textwrap.fill(result.axis_label(value), 36, max_lines=3, placeholder="…"))
    if is_share:
        axes.yaxis.set_major_formatter(PercentFormatter(1, symbol=""))
        axes.set_yticks([tick for tick in axes.get_yticks() if 0 <= tick <= min(top, 1.001)])
    _name_groups(axes, result, places, dots, room)


def _has_interval(result: Comparison, replicates: int) -> bool:
    """That of two would be 13 standard errors wide, and fields are not independent."""
    return replicates > 2 and result.replicate != "field"


def _limits(cells: pd.DataFrame, means: np.ndarray) -> tuple[float, float]:
    ends = np.r_[means, cells["cell"]]
    return (float(ends.min()), float(ends.max())) if len(ends) else (0.0, 1.0)


def _cells(axes: Axes, x: float, numbers: np.ndarray, colour: np.ndarray, bounded: bool) -> None:
    """A Gaussian density by Silverman's rule, cut at the extremes and reflected at zero."""
    if len(numbers) < _LEAST_FOR_VIOLIN or not np.ptp(numbers):
        _swarm(axes, x, numbers[canvas.thinned(len(numbers), _MOST_DRAWN)], colour, _HALF_WIDTH)
        return
    quartiles = np.ptp(np.quantile(numbers, [0.25, 0.75])) / 1.34
    width = 0.9 * min(numbers.std(), quartiles or np.inf) * len(numbers) ** -0.2
    width = max(width, np.ptp(numbers) / 100, 0.6 * (numbers == np.rint(numbers)).all())
    y = np.linspace(numbers.min(), numbers.max(), 160)
    centres = np.r_[numbers, -numbers] if bounded else numbers
    density = np.exp(-0.5 * ((y[:, None] - centres) / width) ** 2).sum(axis=1)
    half = _HALF_WIDTH * density / density.max()
    axes.fill_betweenx(y, x - half, x + half, fc=(*colour[:3], 0.3), ec=colour, lw=0.6)
    if len(numbers) <= _MOST_DRAWN:
        _swarm(axes, x, numbers, colour, np.interp(numbers, y, half))


def _swarm(axes: Axes, x: float, numbers: np.ndarray, colour: np.ndarray, reach: Any) -> None:
    """A faint dot for each cell, spread evenly within `reach` of the middle."""
    aside = (np.arange(len(numbers)) * 0.618 + 0.5) % 1 - 0.5
    axes.scatter(x + 1.5 * reach * aside, numbers, 6, [colour], alpha=0.7, lw=0)


def _replicates(
    axes: Axes, dots: pd.DataFrame, palette: np.ndarray, room: float, paired: bool
) -> None:
    """Side by side. A replicate that is paired keeps its place in every group, and is joined."""
    within = dots.groupby("facet" if paired else "x")["replicate"]
    rank, count = (
        within.transform(lambda names: pd.factorize(names)[0]),
        within.transform("nunique"),
    )
    x = dots["x"] + ((rank - (count - 1) / 2) * np.minimum(0.15, 0.6 / count)).astype(float)
    for _, one in dots.assign(x=x).groupby(["facet", "replicate"]) if paired else ():
        one = one.sort_values("x")
        axes.plot(one["x"], one["mean"], color=canvas.MUTED, lw=0.7, zorder=2.5)
    size = np.clip(70 * room, 12, 38)
    drawn: Any = axes.scatter(
        x,
        dots["mean"],
        size,
        palette[dots["hue"]],
        edgecolors="k",
        lw=0.6,
        zorder=4,
        gid=DOTS,
        clip_on=False,
    )
    drawn.rows = dots


def _brackets(
    axes: Axes,
    result: Comparison,
    tests: pd.DataFrame,
    places: pd.DataFrame,
    base: float,
    span: float,
    room: float,
) -> float:
    """Draw each p-value over its two groups, and return the height that they reach."""
    tests, top = tests[tests["pvalue"].notna()], base
    where = places.set_index(["facet", "group"])["x"]
    for facet, rows in tests.groupby(tests["facet"] if result.facet else np.full(len(tests), "")):
        for level, row in enumerate(rows.to_dict("records")):
            ends = [where.get((facet, row[side])) for side in ("reference", "group")]
            if None in ends:
                continue
            text = probability("p", row["pvalue"])
            if len(tests) > 1 or "statistic" in row:
                text += ("\n" if result.facet else ", ") + probability("q", row["qvalue"])
            if len(rows) > _MOST_BRACKETS or room < 0.25:
                # With no room for brackets, the q-value stands upright over its group.
                style: Any = {"size": 6, "ha": "center", "va": "bottom", "rotation": 90}
                if (rows["group"] == row["group"]).sum() == 1:
                    axes.text(ends[1], base, probability("q", row["qvalue"]), **style)
                    top = base + 0.35 * span
                continue
            step = span * (0.1 + 0.06 * text.count("\n"))
            y, tip = base + level * step, 0.015 * span
            axes.plot(np.repeat(ends, 2), [y - tip, y, y, y - tip], "k", lw=0.7, gid=INK)
            size = 8 if len(tests) == 1 else 6.5
            axes.text(np.mean(ends), y + tip / 2, text, size=size, ha="center", va="bottom")
            top = max(top, y + step)
    return top


def _name_groups(
    axes: Axes, result: Comparison, places: pd.DataFrame, dots: pd.DataFrame, room: float
) -> None:
    counts = dots.groupby("x")["cells"].agg(["size", "sum"]).reindex(places["x"], fill_value=0)
    letters = int(room * 14)
    names = [canvas.short(name) for name in places["group"]]
    if letters >= 6 and all(len(word) <= letters for name in names for word in name.split()):
        texts = [
            f"{textwrap.fill(name, letters, max_lines=3, placeholder='…')}\nn = {n}"
            + f"\n{counted(cells, 'cell')}" * (letters > 9)
            for name, (n, cells) in zip(places["group"], counts.to_numpy(), strict=True)
        ]
        axes.set_xticks(places["x"], texts, size=8)
    else:
        texts = [f"{name} (n = {n})" for name, n in zip(names, counts["size"], strict=True)]
        slant: Any = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
        axes.set_xticks(places["x"], texts, size=7, **(slant if room > 0.2 else {"rotation": 90}))
    if result.groups != "condition":
        axes.set_xlabel(canvas.short(in_words(result.groups)))
    if result.facet:
        middles = places.groupby("facet", sort=False)["x"].mean()
        fit = max(int(letters * len(places) / len(middles)), 4)
        titles = [textwrap.fill(name, fit, max_lines=2, placeholder="…") for name in middles.index]
        above = axes.secondary_xaxis("top")
        above.set_xticks(middles, titles, size=8)
        above.tick_params(length=0)
        above.spines[:].set_visible(False)
        above.set_xlabel(canvas.short(in_words(result.facet)), size=8)


def caption(result: Comparison) -> str:
    """What the marks are, which test was made, and what was left out."""
    table = result.table
    cells = result.cells[result.cells["value"].isin(table["value"])]
    sizes = cells.groupby(["value", "facet", "group"]).size()
    marks = ["violins"] * bool((sizes >= _LEAST_FOR_VIOLIN).any())
    marks += ["small dots"] * bool((sizes <= _MOST_DRAWN).any())
    lines = [f"{' and '.join(marks).capitalize()}: cells."] * bool(marks)
    dots = "Large dots: the mean of each" if len(result.cells) else "Dots: each"
    lines.append(f"{dots} {result.replicate} (n).")
    if (most := table[["replicates", "reference_replicates"]].to_numpy().max()) > 1:
        lines.append("Bars: mean and 95% CI." if _has_interval(result, most) else "Bars: mean.")
    if tests := " or ".join(dict.fromkeys(filter(None, table["test"]))):
        lines.append(f"p: two-sided {tests}.")
    if table.groupby("value")["pvalue"].count().max() > 1 or "statistic" in table:
        lines.append("q: false discovery rate.")
    return " ".join([*lines, *result.remarks()])
