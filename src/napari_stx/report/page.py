"""The HTML report: one self-contained page, with no script in it."""

from __future__ import annotations

import base64
import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import pandas as pd
from matplotlib.figure import Figure

from napari_stx import __version__
from napari_stx.methods.decode.planting.detection import detection_map
from napari_stx.model.atomic import replacing
from napari_stx.model.errors import InputError
from napari_stx.model.experiment import Experiment
from napari_stx.model.molecule_table import MoleculeTable
from napari_stx.model.results import CellValues, Comparison, Curves, FittedModel, Table, families
from napari_stx.model.tile_overviews import OVERVIEWS, TileOverviews
from napari_stx.model.work import progress
from napari_stx.pipeline.contents import Contents
from napari_stx.pipeline.opening import absent
from napari_stx.pipeline.overview import as_table, overview
from napari_stx.pipeline.plan import Planned
from napari_stx.pipeline.project import Project
from napari_stx.pipeline.spots import is_spot
from napari_stx.pipeline.store import INDEX, Store, plain_disk_errors
from napari_stx.pipeline.summaries import error_rate_text, quality_text
from napari_stx.report.figures import quality
from napari_stx.report.figures.canvas import number
from napari_stx.report.figures.measurements import is_measurement, measurements_figure
from napari_stx.report.figures.overview import MOST_OUTLINES, overview_figure
from napari_stx.report.figures.png import as_png
from napari_stx.report.figures.results import result_figure
from napari_stx.report.glossary import measured_label, result_title, step_title
from napari_stx.report.headings import headings
from napari_stx.report.missing import worth_showing
from napari_stx.report.plot_files import MOST_PLOTS
from napari_stx.report.summary import by_sample, state_of

if TYPE_CHECKING:
    from anndata import AnnData

_LIBRARIES = ("numpy", "scipy", "pandas", "numba", "dask", "scikit-image", "anndata")
_ROWS = 12
_SEAL = b"\n<!-- napari-stx replaces this page only while its digest is "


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
    name: str = ""
    """Of the result that it shows."""


def write_report(project: Project) -> Path:
    """Write ``report.html`` into the project, and each sample's into its own, and return it.

    If a page of that name is the user's, or has been changed, it is ``report-2.html`` and so on.
    """
    if not _has_run(project):
        raise InputError(f"{project.folder} has no results to report yet: run it first.")
    stale = project.follow_edits()
    samples = {name: write_report(own) for name, own in project.samples.items() if _has_run(own)}
    notes: list[str] = []
    sections = _sections(project, stale, notes)
    steps = list(project.steps())
    loader = jinja2.PackageLoader(__package__, ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    environment.filters |= {"png": _png, "brief": _brief, "in_words": measured_label}
    page = environment.get_template("page.html").render(
        name=project.folder.name,
        summary=by_sample(project.qc),
        steps=[
            (step, step_title(step.name, getattr(step.record, "method", "")), state_of(step))
            for step in steps
            if not (project.samples and step.stage != "analyse" and step.state == "skipped")
        ],
        sample_table=_sample_table(project) if project.samples else None,
        warnings=list(dict.fromkeys(notes)),
        samples={k: path.relative_to(project.folder).as_posix() for k, path in samples.items()},
        sections=sections,
        recipe=project.recipe.to_yaml(),
        versions={"napari-stx": __version__} | {name: version(name) for name in _LIBRARIES},
        citations={s.method.name: s.method.references for s in steps if s.record and s.method},
    )
    with plain_disk_errors(project.folder):
        names = (f"report{f'-{n}' * (n > 1)}.html" for n in itertools.count(1))
        path = next(filter(_is_replaceable, map(project.folder.joinpath, names)))
        with replacing(path) as target:
            target.write_bytes(_sealed(page.encode()))
    return path


def _sample_table(project: Project) -> pd.DataFrame:
    """Each sample's counts and QC, and what the user has set or corrected in it."""
    table = as_table(overview(project))
    own = [project.samples.get(name) for name in table["sample"]]
    thresholds = [one.min_intensity if one else {} for one in own]
    for gene in dict.fromkeys(gene for one in thresholds for gene in one):
        table[f"{gene} threshold"] = [one.get(gene, "automatic") for one in thresholds]
    if any(corrections := [len(one.edits) if one else 0 for one in own]):
        table["corrections"] = corrections
    return table


def _has_run(project: Project) -> bool:
    exists = (project.folder / INDEX).is_file()
    return exists and (project.status("open").record is not None or not project.qc.empty)


def _sealed(page: bytes) -> bytes:
    return page + _SEAL + hashlib.sha256(page).hexdigest().encode() + b" -->\n"


def _is_replaceable(path: Path) -> bool:
    """Whether there is nothing there, or a report as it was written."""
    if not path.is_file():
        return not path.exists()
    content = path.read_bytes()
    return content == _sealed(content.rpartition(_SEAL)[0])


def _sections(project: Project, stale: list[str], notes: list[str]) -> list[Section]:
    """All that can be drawn. `notes` gets what could not, and what else a reader should know."""
    steps = list(project.steps())
    if steps[0].record is None:
        return []
    if project.unit == "px":
        notes.append("The pixel size is unknown, so all lengths are in pixels.")
    if project.recipe.region:
        notes.append("Only a region of the slide was worked on.")
    if stale:
        what = "the joined samples" if "open" in stale else ", ".join(stale)
        notes.append(f"Left out, for want of a run with the latest corrections: {what}.")
    if "open" in stale:
        return []
    left_out = {*stale, *(step.name for step in steps if "damage" in step.changes)}
    if left_out & project.recipe.analyses.keys():
        analyses = {k: v for k, v in project.recipe.analyses.items() if k not in left_out}
        project = Project(project.folder, replace(project.recipe, analyses=analyses))

    @contextmanager
    def noting(what: str) -> Iterator[None]:
        try:
            yield
        except (InputError, OSError) as error:
            notes.append(f"{what} could not be read, so their figures are left out. {error}")

    images, sections = None, list[Section]()
    with noting("The raw images"):
        if steps[0].files.missing and "images" in steps[0].record.outputs:
            raise InputError(f"{absent(steps[0].files)}.")
        images = project.images
    progress("Drawing")
    # Each is read once, and within whichever part first needs it.
    contents = Contents(Store(project.folder))
    calls = cache(partial(contents.edited, "molecules", lazily=True))
    cells = cache(lambda: project.cells)
    for part in (
        _tissue(project, images, calls, cells),
        _registration(project, images),
        _molecules(project, images, calls),
        _cells(project, cells),
    ):
        with noting("Some results"):
            sections.extend(part)
    with noting("Some results"):
        # A study is made for its comparisons, and each sample's own page has its images.
        at = 0 if project.samples else len(sections)
        sections[at:at] = _analyses(project, cells(), steps)
        notes.extend(
            f"The correction '{edit}' now finds nothing. It is kept; check that place."
            for edit in project.unmatched_edits
        )
    return sections


def _tissue(
    project: Project,
    images: Experiment | None,
    calls: Callable[[], MoleculeTable | None],
    cells: Callable[[], AnnData | None],
) -> Iterator[Section]:
    if not project.samples and (images or calls() is not None):
        outlines = project.outlines if getattr(cells(), "n_obs", 0) <= MOST_OUTLINES else None
        overviews = TileOverviews(project.folder / OVERVIEWS)
        figure = overview_figure(images, overviews, calls(), outlines, project.unit)
        yield Section("Tissue", figures={"": figure})


def _registration(project: Project, images: Experiment | None) -> Iterator[Section]:
    if images and (record := project.status("register").record):
        caption = "What remains after alignment. Under half a pixel is good."
        yield Section("Registration", record.summary, {caption: quality.residuals_figure(images)})


def _molecules(
    project: Project, images: Experiment | None, read: Callable[[], MoleculeTable | None]
) -> Iterator[Section]:
    if (calls := read()) is None:
        return
    figures = {}
    if not is_spot(calls.empty):
        figures["Calls by gene. Controls should trail."] = quality.gene_counts_figure(calls)
    record = project.status("decode").record
    if record and "error_rate" in record.parameters:
        curve = quality.error_curve_figure(calls, record.parameters["error_rate"])
        figures["Calls against error rate. The dashed line is the target."] = curve
        figures["Calibration."] = quality.calibration_figure(record.measured, images)
    # Fields of different samples have nothing in common but their names.
    if not project.samples and len(calls.count("tile")) > 1:
        figures["Molecules by field."] = quality.tile_counts_figure(calls)
    if images and len(images.tiles) > 1:
        caption = "A dip or a peak near 0 would mean calls lost or doubled at seams."
        figures[caption] = quality.seams_figure(calls, images)
    counts, text = quality.passing_counts(calls).reset_index(name="calls"), ""
    if record and (text := error_rate_text(record.measured)):
        text = ". ".join(filter(None, (text, quality_text(calls, record.measured))))
    yield Section("Molecules", text, figures, _verdicts(calls), {"Calls of each gene": counts})
    if record and (found := detection_map(calls, record.measured)):
        figures = {
            "By gene.": quality.detection_figure(calls, record.measured),
            "Over the tissue.": result_figure(found, unit=project.unit),
        }
        text = f"{found.summary}. Molecules that no probe bound are not counted."
        rates = found.extras["genes"]
        genes = {"Detection rate of each gene": rates.table.rename(columns=headings(rates))}
        yield Section("Detection rate", text, figures, None, genes)


def _verdicts(calls: MoleculeTable) -> pd.DataFrame:
    """How many calls passed, and were rejected for each reason; of spots, for each gene."""
    if is_spot(calls.empty):
        parts = [part.value_counts().reset_index() for part in calls.parts(["gene", "rejected"])]
        counts = pd.concat(parts, ignore_index=True).query("count > 0")
        verdicts = counts["rejected"].astype(str).replace("", "counted")
        table = counts["count"].groupby([counts["gene"], verdicts], observed=True).sum()
        return table.unstack(fill_value=0).reset_index()
    reasons = calls.count("rejected").sort_values(ascending=False).rename(index={"": "passed"})
    return reasons[reasons > 0].rename_axis("verdict").reset_index(name="calls")


def _cells(project: Project, read: Callable[[], AnnData | None]) -> Iterator[Section]:
    if (cells := read()) is not None:
        text = f"{cells.n_obs:,} cells and {cells.n_vars:,} genes."
        text += f" Corrections by the user: {len(project.edits)}." if project.edits else ""
        yield Section("Cells", text, {"": quality.cell_histograms(cells, project.unit)})


def _analyses(project: Project, cells: AnnData | None, steps: list[Planned]) -> Iterator[Section]:
    results = worth_showing(project.results)
    records = {step.name: step.record for step in steps if step.stage == "analyse"}
    listed = families(results).items()
    for head, names in sorted(listed, key=lambda one: not isinstance(results[one[0]], Comparison)):
        for name in names:
            progress(f"Drawing {name}")
            result, record = results[name], records.get(name)
            text, table = record.summary if record else result.summary or result.label, None
            text = text or result.describe()
            if isinstance(result, Table) and not isinstance(result, CellValues | Curves):
                table, count = _excerpt(result).rename(columns=headings(result)), len(result.table)
                if len(table) < count:
                    text = (
                        text.removesuffix(".")
                        + f". The table shows {len(table)} of {count:,} rows."
                    )
            figures = {}
            if isinstance(result, Comparison):
                figures = {k: result_figure(one) for k, one in result.plots(MOST_PLOTS).items()}
            elif is_measurement(result, cells):
                figures[""] = measurements_figure(cells, name)
            elif type(result) is Table and isinstance(results.get(result.parent), Comparison):
                pass  # its rows are the dots of the comparison's own plots
            elif not isinstance(result, FittedModel):
                figures[""] = result_figure(result, cells, project.unit)
            checks = [str(c) for c in record.checks if c.outcome != "passed"] if record else []
            warnings = [*checks, *record.warnings] if record else ()
            yield Section(
                result_title(name), text, figures, table, {}, warnings, name != head, name
            )


def _excerpt(result: Table) -> pd.DataFrame:
    """The first rows; of a table with facets, such as marker genes, the first of each."""
    table, facet = result.table, result.roles.facet
    if not facet:
        return table.head(_ROWS)
    each = max(1, _ROWS // max(table[facet].nunique(), 1))
    return table.groupby(facet, observed=True).head(each).head(3 * _ROWS)


def _png(figure: Figure) -> str:
    return base64.b64encode(as_png(figure)).decode()


def _brief(value: Any) -> str:
    """A value short enough for a table's cell."""
    if isinstance(value, float):
        return "" if math.isnan(value) else number(value)
    if isinstance(value, list):
        shown = ", ".join(map(_brief, value[:8]))
        return f"[{shown}{', …' * (len(value) > 8)}]"
    if isinstance(value, dict):
        return "; ".join(f"{key}: {_brief(item)}" for key, item in value.items())
    return "auto" if value is None else str(value)
