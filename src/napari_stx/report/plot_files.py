"""Plots as files that a journal takes."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from napari_stx.io import export
from napari_stx.model.results import Comparison
from napari_stx.pipeline.project import Project
from napari_stx.pipeline.store import plain_disk_errors
from napari_stx.pipeline.study import free_name
from napari_stx.report.figures.results import result_figure

MOST_PLOTS = 24
"""Of one comparison."""


def write_figure(make: Callable[[], Figure], kind: str, path: Path) -> None:
    """At 300 dots an inch. Text stays text, which a drawing program can edit."""
    with rc_context({"svg.fonttype": "none", "pdf.fonttype": 42}):
        make().savefig(path, format=kind, dpi=300)


def _laid_out(result: Comparison) -> Figure:
    """Its figure, in one layout for all formats."""
    figure = result_figure(result)
    if layout := figure.get_layout_engine():
        layout.execute(figure)
    figure.set_layout_engine(None)
    return figure


def export_plots(project: Project, folder: Path) -> list[Path]:
    """Draw each value of each comparison into the ``plots`` of an export, and return the files."""
    stale, writers, stems = project.follow_edits(), dict[str, export.Writer](), list[str]()
    for name, result in () if "open" in stale else project.results.items():
        if not isinstance(result, Comparison) or name in stale:
            continue
        for value, one in result.plots(MOST_PLOTS).items():
            stem = f"{name}_{value}" if value else name
            stems.append(free_name(re.sub(r"[^\w+-]+", "_", stem), stems))
            make = cache(partial(_laid_out, one))
            for kind in ("png", "svg", "pdf"):
                writers[f"{stems[-1]}.{kind}"] = partial(write_figure, make, kind)
    place = folder.expanduser().resolve() / export.PLOTS
    if not (writers or (place / export.MANIFEST).exists()):  # or else earlier plots are removed
        return []
    with plain_disk_errors(folder):
        return export.export([export.Plan(place, writers, {})], project.recipe.data)
