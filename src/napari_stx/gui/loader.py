"""The half of the session that lives on its background thread."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import pandas as pd

from napari_stx.gui import snapshot
from napari_stx.gui.snapshot import Snapshot
from napari_stx.methods.registry import STAGES, Method, methods_of
from napari_stx.model.checks import CheckFailed
from napari_stx.model.errors import InputError
from napari_stx.model.work import Work
from napari_stx.pipeline import opening, qc
from napari_stx.pipeline.plan import Planned, plan
from napari_stx.pipeline.project import Project
from napari_stx.pipeline.recipe import Recipe
from napari_stx.pipeline.steps import OPEN


@dataclass(frozen=True, eq=False)
class Status:
    """What is known of a project besides its results."""

    steps: tuple[Planned, ...] = ()
    samples: tuple[str, ...] = ()
    qc: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=qc.COLUMNS))
    opened: dict[str, Planned] = field(default_factory=dict)
    """The open step of each sample, or under "" that of the only one."""
    files: frozenset[Path] = frozenset()
    """The user's files that steps read."""

    @property
    def missing(self) -> list[str]:
        """The samples that have lost some of their raw data."""
        return [name for name, step in self.opened.items() if step.files.missing]


class Loader:
    """Reads one project, and remembers enough not to read anything twice."""

    def __init__(self) -> None:
        self.on_step: Callable[[Planned], None] = lambda step: None
        self._snapshot = Snapshot()
        self._previewed: object = None
        self._preview: Planned | None = None

    def of_project(self, project: Project, sample: str) -> Snapshot:
        self._previewed = self._preview = None
        with Work().active():
            self._snapshot = snapshot.of_project(project, self._snapshot, sample)
        return self._snapshot

    def of_data(self, recipe: Recipe, sample: str) -> tuple[Planned, Snapshot] | None:
        """Open data without writing anything; None if that would give the same as last time."""
        wanted = recipe.data, recipe.step("open"), recipe.accept, sample
        if self._previewed == wanted:
            return None
        self._previewed, self._preview = wanted, None
        try:
            with Work(accepted=recipe.accept).active() as work:
                dataset = opening.read(recipe)
                opened = replace(snapshot.of_dataset(dataset), sample=sample)
        except InputError as error:
            check = replace(error.check, sample=sample) if isinstance(error, CheckFailed) else None
            self._preview = Planned("open", "open", "failed", str(error), OPEN, stopped=check)
            return self._preview, Snapshot(layout=getattr(error, "layout", None))
        record = opening.record_of(dataset, recipe)
        checks = [replace(check, sample=sample) for check in work.checks]
        record = replace(record, measured=work.measured, warnings=work.warnings, checks=checks)
        self._preview = Planned("open", "open", "done", record.summary, OPEN, record=record)
        return self._preview, opened

    def status(self, project: Project, sample: str) -> Status:
        """Data that is only previewed already tells its findings, and which steps it skips."""
        steps, preview, findings = list(project.steps()), self._preview, project.qc
        samples = {name: list(own.steps()) for name, own in project.samples.items()}
        every = samples or {"": steps}
        opened = {name: own[0] for name, own in every.items()}
        if preview and steps[0].state == "waiting":
            if preview.record and not samples:
                steps[1:] = plan(project.recipe, {"open": preview.record}, preview, "")
            steps[0] = preview
            rows = [*_findings(preview, sample), *findings.to_numpy().tolist()]
            findings = pd.DataFrame(rows, columns=qc.COLUMNS)
        # A study runs its samples in its open step, so that is where their stops are shown.
        for name, own in reversed(samples.items()):
            for check in (replace(step.stopped, sample=name) for step in own if step.stopped):
                steps[0] = replace(steps[0], state="failed", stopped=check)
        records = (
            r for own in (steps, *samples.values()) for s in own for r in (s.record, s.wanted)
        )
        files = frozenset(Path(file) for record in records if record for file in record.files)
        return Status(tuple(steps), tuple(samples), findings, opened, files)


def _findings(preview: Planned, sample: str) -> list[list[str]]:
    """The rows of the QC summary for data that is only previewed."""
    if record := preview.record:
        found = [(check.name, str(check.outcome), check.message) for check in record.checks]
        found += [("", "warning", warning) for warning in record.warnings]
    elif check := preview.stopped:
        found = [(check.name, "stopped", check.message)]
    else:
        found = [("", "failed", preview.message)]
    return [[sample, "open", *row] for row in found]


def shown_sample(project: Project, wanted: str) -> str:
    """The sample to show. All of them, "", can be shown only once they have been joined."""
    joined = project.status("open").record is not None
    return wanted or ("" if joined else next(iter(project.samples), ""))


def opened_sample(project: Project, sample: str) -> Project:
    """A sample's own project. Data that has only been looked at gets one first."""
    if project.samples.get(sample, project).status("open").record is None:
        # Only the study knows which corrections a new sample brings with it.
        project.run("open", on_step=lambda _: None)
    return project.samples.get(sample, project)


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
