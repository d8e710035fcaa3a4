"""The half of the session that lives on its background thread."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace

from napari_stx.gui import snapshot
from napari_stx.gui.snapshot import Snapshot
from napari_stx.methods.registry import STAGES, Method, methods_of
from napari_stx.model.errors import InputError
from napari_stx.model.work import Work
from napari_stx.pipeline import opening
from napari_stx.pipeline.plan import Planned, plan
from napari_stx.pipeline.project import Project
from napari_stx.pipeline.recipe import Recipe
from napari_stx.pipeline.steps import OPEN


class Loader:
    """Reads one project, and remembers enough not to read anything twice."""

    def __init__(self) -> None:
        self.on_step: Callable[[Planned], None] | None = None
        self._snapshot = Snapshot()
        self._previewed: object = None
        self._preview: Planned | None = None

    def of_project(self, project: Project, sample: str) -> Snapshot:
        with Work().active():
            self._snapshot = snapshot.of_project(project, self._snapshot, sample)
        return self._snapshot

    def of_data(self, recipe: Recipe, sample: str) -> tuple[Planned, Snapshot] | None:
        """Open data without writing anything; None if that would give the same as last time."""
        if self._previewed == (recipe.data, recipe.step("open")):
            return None
        self._previewed, self._preview = (recipe.data, recipe.step("open")), None
        try:
            with Work().active() as work:
                dataset = opening.read(recipe)
                opened = replace(snapshot.of_dataset(dataset), sample=sample)
        except InputError as error:
            failed = Planned("open", "open", "failed", str(error), OPEN)
            return failed, Snapshot(layout=getattr(error, "layout", None))
        record = opening.record_of(dataset, recipe)
        record = replace(record, measured=work.measured, warnings=work.warnings)
        self._preview = Planned("open", "open", "done", record.summary, OPEN, record=record)
        return self._preview, opened

    def steps(self, project: Project) -> list[Planned]:
        """The steps' states. Data that is only previewed already tells which will be skipped."""
        opened, preview = project.status("open"), self._preview
        if opened.record or project.samples or preview is None or preview.record is None:
            return list(project.steps())
        return [opened, *plan(project.recipe, {"open": preview.record}, preview, "")]


def shown_sample(project: Project, wanted: str) -> str:
    """The sample to show. All of them, "", can be shown only once they have been joined."""
    joined = project.status("open").record is not None
    return wanted or ("" if joined else next(iter(project.samples), ""))


def catalogue() -> dict[str, tuple[Method, ...]]:
    """Each stage's methods. The first call imports them all."""
    return {stage: methods_of(stage) for stage in STAGES[1:]}


def throttled(report: Callable[[str, int, int], None]) -> Callable[[str, int, int], None]:
    """`report`, for each new label and otherwise five times a second."""
    last = ("", 0.0)

    def throttle(label: str, done: int, total: int) -> None:
        nonlocal last
        if label != last[0] or time.monotonic() - last[1] > 0.2:
            last = label, time.monotonic()
            report(label, done, total)

    return throttle
