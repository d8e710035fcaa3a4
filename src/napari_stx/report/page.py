"""The HTML report: one self-contained page, with no script in it."""

from __future__ import annotations

import base64
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
from matplotlib.figure import Figure

from napari_stx import __version__
from napari_stx.model.atomic import replacing
from napari_stx.model.errors import InputError
from napari_stx.model.experiment import Experiment
from napari_stx.model.molecules import passing
from napari_stx.model.results import CellValues, Curves, FittedModel, Table, families
from napari_stx.model.work import progress
from napari_stx.pipeline.plan import Planned
from napari_stx.pipeline.project import Project
from napari_stx.pipeline.store import plain_disk_errors
from napari_stx.pipeline.summaries import error_rate_text
from napari_stx.report.figures import quality
from napari_stx.report.figures.canvas import number
from napari_stx.report.figures.overview import overview_figure
from napari_stx.report.figures.results import result_figure

_LIBRARIES = ("numpy", "scipy", "pandas", "numba", "dask", "scikit-image", "anndata", "scanpy")
_ROWS = 12


@dataclass(frozen=True)
class Section:
    title: str
    text: str = ""
    figures: dict[str, Figure] = field(default_factory=dict)
    """By caption."""
    table: pd.DataFrame | None = None
    folded: dict[str, pd.DataFrame] = field(default_factory=dict)
    """Long tables, by title."""
    warnings: Sequence[str] = ()
    is_extra: bool = False
    """Whether it is a lesser part of the section before it."""


def write_report(project: Project) -> Path:
    """Write ``report.html`` into the project, and each sample's into its own, and return it."""
    project.follow_edits()
    steps = list(project.steps())
    if steps[0].record is None:
        raise InputError(f"{project.folder} has no results to report yet: run it first.")
    for sample in project.samples.values():
        write_report(sample)
    warnings = list(_warnings(project, steps))
    try:
        images = project.images
    except InputError as error:
        images = None
        warnings.append(f"The raw images could not be read, so their figures are left out. {error}")
    loader = jinja2.PackageLoader(__package__, ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    environment.filters |= {"png": _png, "brief": _brief}
    page = environment.get_template("page.html").render(
        name=project.folder.name,
        steps=steps,
        warnings=warnings,
        samples=list(project.samples),
        sections=[*_quality(project, images), *_analyses(project, steps)],
        recipe=project.recipe.to_yaml(),
        versions={"napari-stx": __version__} | {name: version(name) for name in _LIBRARIES},
        citations={s.method.name: s.method.references for s in steps if s.record and s.method},
    )
    path = project.folder / "report.html"
    with plain_disk_errors(project.folder), replacing(path) as target:
        target.write_text(page, "utf-8")
    return path


def _warnings(project: Project, steps: list[Planned]) -> Iterator[str]:
    if project.unit == "px":
        yield "The pixel size is unknown, so all lengths are in pixels."
    if project.recipe.region:
        yield "Only a region of the slide was worked on."
    for step in steps:
        if step.state == "out of date":
            yield f"The step {step.name} is out of date: its settings, inputs or code have changed."
        for warning in step.record.warnings if step.record else ():
            yield f"{step.name}: {warning}" if step.stage == "analyse" else warning
    for edit in project.unmatched_edits:
        yield f"The correction '{edit}' now finds nothing. It is kept; check that place."


def _quality(project: Project, images: Experiment | None) -> Iterator[Section]:
    progress("Drawing")
    calls, cells = project.calls, project.cells
    if (images or calls is not None) and not project.samples:
        overview = overview_figure(images, calls, project.outlines, project.unit)
        yield Section("Tissue", figures={"": overview})
    if images and (record := project.status("register").record):
        caption = "What remains after alignment. Under half a pixel is good."
        yield Section("Registration", record.summary, {caption: quality.residuals_figure(images)})
    if calls is not None:
        figures = {"Calls by gene. Controls should trail.": quality.gene_counts_figure(calls)}
        record = project.status("decode").record
        if record and "error_rate" in record.parameters:
            curve = quality.error_curve_figure(calls, record.parameters["error_rate"])
            figures["Calls against error rate. The dashed line is the target."] = curve
            figures["Calibration."] = quality.calibration_figure(record.measured, images)
        if len(calls["tile"].cat.categories) > 1:
            figures["Calls by tile."] = quality.tile_counts_figure(calls)
        if images and len(images.tiles) > 1:
            caption = "A dip or a peak near 0 would mean calls lost or doubled at seams."
            figures[caption] = quality.seams_figure(calls, images)
        reasons = calls["rejected"].value_counts().rename(index={"": "passed"})
        table = reasons[reasons > 0].rename_axis("verdict").reset_index(name="calls")
        counts = passing(calls)["gene"].value_counts().reset_index(name="calls")
        text = error_rate_text(record.measured) if record else ""
        yield Section("Molecules", text, figures, table, {"Calls of each gene": counts})
    if cells is not None:
        text = f"{cells.n_obs:,} cells and {cells.n_vars:,} genes."
        text += f" Corrections by the user: {len(project.edits)}." if project.edits else ""
        yield Section("Cells", text, {"": quality.cell_histograms(cells, project.unit)})


def _analyses(project: Project, steps: list[Planned]) -> Iterator[Section]:
    cells, results = project.cells, project.results
    records = {step.name: step.record for step in steps if step.stage == "analyse"}
    for head, names in families(results).items():
        for name in names:
            progress(f"Drawing {name}")
            result, record = results[name], records.get(name)
            text, table = record.summary if record else result.summary or result.label, None
            text = text or result.describe()
            if isinstance(result, Table) and not isinstance(result, CellValues | Curves):
                table, count = _excerpt(result), len(result.table)
                if len(table) < count:
                    text += f". The table shows {len(table)} of {count:,} rows."
            plotted = not isinstance(result, FittedModel)
            figures = {"": result_figure(result, cells, project.unit)} if plotted else {}
            warnings = record.warnings if record else ()
            yield Section(name, text, figures, table, warnings=warnings, is_extra=name != head)


def _excerpt(result: Table) -> pd.DataFrame:
    """The first rows; of a table with facets, such as marker genes, the first of each."""
    table, facet = result.table, result.roles.facet
    if not facet:
        return table.head(_ROWS)
    each = max(1, _ROWS // max(table[facet].nunique(), 1))
    return table.groupby(facet, observed=True).head(each).head(3 * _ROWS)


def _png(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=150, bbox_inches="tight")
    return base64.b64encode(buffer.getvalue()).decode()


def _brief(value: Any) -> str:
    """A value short enough for a table's cell."""
    if isinstance(value, float):
        return number(value)
    if isinstance(value, list):
        shown = ", ".join(map(_brief, value[:8]))
        return f"[{shown}{', …' * (len(value) > 8)}]"
    return "auto" if value is None else str(value)
