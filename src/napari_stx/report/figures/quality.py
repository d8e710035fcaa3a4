"""Figures by which to judge registration, decoding and cells."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter, StrMethodFormatter

from napari_stx.methods.decode.error_rate import error_curve
from napari_stx.methods.decode.planting.detection import DETECTION, gene_rates
from napari_stx.model.experiment import Experiment
from napari_stx.model.molecule_table import MoleculeTable
from napari_stx.model.molecules import is_counted
from napari_stx.model.mosaic import boxes, owner
from napari_stx.report.figures import canvas
from napari_stx.report.figures.canvas import MAIN, MUTED, SECOND, figure, message, new_axes
from napari_stx.report.missing import cell_totals
from napari_stx.report.palette import SEQUENTIAL

if TYPE_CHECKING:
    from anndata import AnnData

Calls: TypeAlias = pd.DataFrame | MoleculeTable
_COUNTED = ["rejected", "is_control"]


def passing_counts(calls: Calls) -> pd.Series:
    """The calls that pass, of each gene and each control, most first."""
    counts = MoleculeTable.of(calls).count("gene", lambda p: p["rejected"] == "", ["rejected"])
    return counts.sort_values(ascending=False, kind="stable").rename_axis("gene")


@figure
def residuals_figure(images: Experiment) -> Figure:
    """The worst misalignment that remains, in pixels, by tile (rows) and round (columns)."""
    rows = [
        (tile.name, image.round, warp.residual_px)
        for tile in images.tiles
        for image, warp in tile.warps.items()
        if image.role == "signal"
    ]
    table = pd.DataFrame(rows, columns=["tile", "round", "residual"]).astype({"residual": float})
    worst = table.groupby(["tile", "round"])["residual"].max().unstack()
    table = worst.reindex(index=[tile.name for tile in images.tiles], columns=list(images.rounds))
    if not table.notna().any(axis=None):
        return message("No residuals were measured.")
    fig, (axes,) = new_axes(height=float(np.clip(1.5 + 0.15 * len(table), 2.2, 5)))
    values = table.to_numpy(float)
    scale: dict[str, Any] = {"cmap": SEQUENTIAL, "vmin": 0, "vmax": max(1.0, np.nanmax(values))}
    canvas.heat_map(axes, table, "residual (px)", **scale)
    axes.set(xlabel="round", ylabel="tile")
    for (y, x), value in np.ndenumerate(values) if max(values.shape) <= 10 else ():
        colour = "white" if value < 0.6 * scale["vmax"] else "black"
        text = f"{value:.2f}" if np.isfinite(value) else ""
        axes.text(x, y, text, c=colour, size=7, ha="center", va="center", gid=canvas.FIXED_COLOUR)
    return fig


@figure
def calibration_figure(measured: Mapping[str, Any], images: Experiment | None = None) -> Figure:
    """The gains and the crosstalk that the decoder recorded."""
    if measured.get("gains") is None or measured.get("crosstalk") is None:
        return message("This method measures no gains or crosstalk.")
    crosstalk = np.array(measured["crosstalk"], float)
    gains = np.array(measured["gains"], float).reshape(-1, len(crosstalk))
    rounds, channels = ([str(i + 1) for i in range(n)] for n in gains.shape)
    if images:
        rounds, channels = list(images.rounds), list(images.channels)
    fig, (left, right) = new_axes(1, 2, height=2.6)
    scale: dict[str, Any] = {"cmap": SEQUENTIAL, "vmin": 0, "vmax": 1}
    # An image that showed no molecules has only a stand-in, which follows its noise.
    shown = np.reshape(measured.get("gains_measured", gains > 0), gains.shape).astype(bool)
    relative = np.where(shown, gains / (gains[shown].max(initial=0) or 1), np.nan)
    canvas.heat_map(left, pd.DataFrame(relative, rounds, channels), "", **scale)
    left.set(title="Spot brightness", xlabel="channel", ylabel="round")
    canvas.heat_map(right, pd.DataFrame(crosstalk, channels, channels), "", **scale)
    right.set(title="Crosstalk", xlabel="seen in", ylabel="dye")
    return fig


@figure
def error_curve_figure(calls: Calls, target: float | None = None) -> Figure:
    """How many gene calls each error rate admits."""
    curve = error_curve(calls)
    if curve.empty or curve["error_rate"].isna().all():
        return message("With no blank codewords, the error rate cannot be measured.")
    fig, (axes,) = new_axes(height=2.6)
    # A target beyond the last threshold admits no more calls.
    targets = np.append(curve["target"], max(curve["target"].max(), target or 0))
    axes.plot(targets, np.pad(curve["calls"], (0, 1), "edge"), color=MAIN, label="target")
    axes.plot(curve["error_rate"], curve["calls"], color=SECOND, lw=1, label="measured on blanks")
    if target is not None:
        axes.axvline(target, color=MUTED, ls="--", lw=1)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel="calls per blank / calls per gene", ylabel="gene calls")
    axes.set_ylim(bottom=0)
    axes.legend(frameon=False, loc="lower right", fontsize=8)
    return fig


@figure
def gene_counts_figure(calls: Calls) -> Figure:
    """The calls of each gene and each control, most first."""
    counts = passing_counts(calls)
    if not counts.sum():
        return message("There are no calls.")
    colour = np.where(counts.index.isin(MoleculeTable.of(calls).gene_names()), MAIN, SECOND)
    fig, (axes,) = new_axes(height=2.6)
    axes.scatter(np.arange(len(counts)) + 1, counts.to_numpy(), c=colour, s=10, lw=0)
    axes.set_yscale("symlog", linthresh=1, linscale=0.3)
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.set(xlabel="rank", ylabel="calls", ylim=(-0.5, 2 * counts.max()))
    axes.set_title("Commonest: " + ", ".join(str(name)[:14] for name in counts.index[:3]))
    canvas.legend(axes, ["gene", "control"], [MAIN, SECOND])
    return fig


@figure
def detection_figure(calls: Calls, measured: Mapping[str, Any]) -> Figure:
    """Each gene's detection rate with its interval, lowest first. `measured` is the decoder's."""
    table = gene_rates(calls, measured).dropna()
    fig, (axes,) = new_axes(height=2.6)
    rank = np.arange(len(table)) + 1
    axes.vlines(rank, table["low"], table["high"], color=MUTED, lw=0.8, alpha=0.6)
    axes.scatter(rank, table[DETECTION], color=MAIN, s=10, lw=0, zorder=3)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.locator_params(axis="x", integer=True)
    axes.set(xlabel="genes, with 95% intervals", ylabel="detection rate", ylim=(0, 1))
    axes.set_title("Lowest: " + ", ".join(str(name)[:14] for name in table["gene"][:3]))
    return fig


@figure
def tile_counts_figure(calls: Calls) -> Figure:
    """The molecules of each tile."""
    counts = MoleculeTable.of(calls).count("tile", is_counted, _COUNTED)
    fig, (axes,) = new_axes(height=2.6)
    if len(counts) <= 16:
        canvas.bars(axes, counts.index, counts.to_numpy(), "molecules")
        axes.set_ylabel("field")
    else:
        axes.bar(np.arange(len(counts)) + 1, counts.to_numpy(), width=1, color=MAIN)
        axes.set(xlabel="field, in order", ylabel="molecules")
    return fig


@figure
def seams_figure(calls: Calls, images: Experiment) -> Figure:
    """Density by distance to a seam. A dip or a peak at 0 means lost or doubled calls."""
    from scipy.spatial import KDTree

    if len(images.tiles) < 2:
        return message("One tile has no seams.")
    edges = boxes(images.tiles)
    low, high = edges[:, :2].min(0), edges[:, 2:].max(0)
    step = max(2, int(np.sqrt(np.prod(high - low) / 1e6)))
    y, x = (np.arange(low[k] + step / 2 - 0.5, high[k], step) for k in (0, 1))
    owners = np.concatenate(
        [owner(images.tiles, y[i : i + 32, None], x[None]) for i in range(0, len(y), 32)]
    )
    seams = []
    for shift, first, second in (
        ((1, 0), owners[:-1], owners[1:]),
        ((0, 1), owners[:, :-1], owners[:, 1:]),
    ):
        differ = (first != second) & (first >= 0) & (second >= 0)
        seams.append(np.argwhere(differ) + np.divide(shift, 2))
    if not len(np.concatenate(seams)):
        return message("The tiles do not touch, so there are no seams.")
    found = np.zeros(owners.size)
    for part in MoleculeTable.of(calls).parts(["y", "x", *_COUNTED]):
        places = part[["y", "x"]].to_numpy()[is_counted(part)] / images.pixel_um
        at = np.floor((places + 0.5 - low) / step).astype(int)
        at = at[((at >= 0) & (at < owners.shape)).all(1)]
        found += np.bincount(at @ (len(x), 1), minlength=owners.size)
    reach = min(images.tiles[0].shape) / 4 / step
    tree = KDTree(np.concatenate(seams))
    distance = tree.query(np.argwhere(owners >= 0), distance_upper_bound=reach)[0]
    bins = np.linspace(0, reach, int(np.clip(reach, 2, 13)))
    area = np.histogram(distance, bins)[0] * (step * images.pixel_um) ** 2
    count = np.histogram(distance, bins, weights=found[owners.ravel() >= 0])[0]
    middle, area = (bins[1:] + bins[:-1]) / 2 * step * images.pixel_um, np.where(area, area, np.nan)
    fig, (axes,) = new_axes(height=2.6)
    axes.errorbar(middle, count / area, np.sqrt(count) / area, color=MAIN, marker="o", ms=3)
    unit = canvas.length(images.unit)
    axes.set(xlabel=f"distance to a seam ({unit})", ylabel=f"molecules per {unit}²")
    axes.set_ylim(bottom=0)
    return fig


def cell_measures(cells: AnnData) -> pd.DataFrame:
    """Counts, genes (unless the panel has only a few) and, if known, area."""
    table = cell_totals(cells)
    if cells.n_vars <= 3:
        del table["genes"]
    if "area" in cells.obs:
        table["area"] = cells.obs["area"]
    return table


def bin_edges(measure: pd.Series) -> Any:
    """About 40 bins. Each takes equally many whole numbers, or the bars would form a comb."""
    values = measure.dropna().to_numpy(float)
    if not len(values) or (values % 1).any():
        return np.histogram_bin_edges(values, 40)
    width = np.ceil((np.ptp(values) + 1) / 40)
    return np.arange(values.min() - 0.5, values.max() + width, width)


@figure
def cell_histograms(cells: AnnData, unit: str = "um") -> Figure:
    """One histogram for each of `cell_measures`."""
    table = cell_measures(cells)
    fig, panels = new_axes(table.shape[1], 1, height=1.25 * table.shape[1])
    for axes, name in zip(panels, table, strict=True):
        axes.hist(table[name].dropna(), bins=bin_edges(table[name]), color=MAIN)
        axes.set(
            xlabel=f"area ({canvas.length(unit)}²)" if name == "area" else name, ylabel="cells"
        )
    if lacking := table["counts"].isna().sum():
        panels[0].set_title(f"Without {lacking:,} cells that were not fully measured")
    return fig
