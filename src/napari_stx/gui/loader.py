"""The half of the session that lives on its background thread."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import pandas as pd

from napari_stx.gui import snapshot
from napari_stx.gui.snapshot import Snapshot
from napari_stx.methods.registry import STAGES, Method, methods_of
from napari_stx.model.checks import CheckFailed
from napari_stx.model.errors import InputError
from napari_stx.model.results import counted
from napari_stx.model.work import Work
from napari_stx.pipeline import opening, qc, study
from napari_stx.pipeline.overview import Overview, of_member
from napari_stx.pipeline.plan import Planned, plan
from napari_stx.pipeline.project import Project
from napari_stx.pipeline.recipe import Recipe, Unchosen
from napari_stx.pipeline.records import Record
from napari_stx.pipeline.sample_runs import OnSample
from napari_stx.pipeline.steps import OPEN
from napari_stx.pipeline.store import Store
from napari_stx.pipeline.suited import with_suited_analyses


@dataclass(frozen=True, eq=False)
class Status:
    """What is known of a project besides its results."""

    steps: tuple[Planned, ...] = ()
    members: dict[str, study.Member] = field(default_factory=dict)
    """A study's samples, by name."""
    qc: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=qc.COLUMNS))
    opened: dict[str, Planned] = field(default_factory=dict)
    """The open step of each sample, or under "" that of the only one."""
    files: frozenset[Path] = frozenset()
    """The user's files that steps read."""
    of_samples: dict[str, tuple[Planned, ...]] = field(default_factory=dict)
    overviews: dict[str, Overview] = field(default_factory=dict)
    is_stored: bool = False
    """Whether the data has been opened into the project, or a study's samples joined."""

    @property
    def has_results(self) -> bool:
        made = (step.record.outputs for step in self.steps if step.record)
        return self.is_stored and any({"molecules", "cells", "masks"} & {*one} for one in made)

    @property
    def decoded(self) -> list[str]:
        """The samples whose spots have been found; "" is the only one."""
        every = (self.of_samples or {"": self.steps}).items()
        return [name for name, own in every if any(s.record for s in own if s.name == "decode")]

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
        self._preview: tuple[Planned, Snapshot] | None = None
        self._suited: object = None
        self._loading = threading.Lock()  # during a study's run, the side worker loads samples

    def of_project(self, project: Project, sample: str) -> Snapshot:
        with self._loading, Work().active():
            self._previewed = self._preview = None
            self._snapshot = snapshot.of_project(project, self._snapshot, sample)
            if self._snapshot.sample != sample:  # it was renamed
                self._snapshot = replace(self._snapshot, sample=sample)
            return self._snapshot

    def of_data(self, recipe: Recipe, sample: str) -> tuple[Planned, Snapshot]:
        """Open data without writing anything, unless it is open already."""
        wanted = recipe.data, recipe.step("open"), recipe.accept
        with self._loading:
            if self._previewed != wanted or self._preview is None:
                self._previewed, self._preview = wanted, None
                self._preview = _previewed(recipe)
            step, shown = self._preview
        check = step.stopped and replace(step.stopped, sample=sample)
        return replace(step, stopped=check), replace(shown, sample=sample)

    def of_member(self, member: study.Member, *, is_running: bool) -> Snapshot:
        """One sample, while the study is busy. Of one that is being run, just the raw data."""
        own, name = Project(member.folder, member.recipe), member.sample.name
        if is_running or own.status("open").record is None:
            return self.of_data(member.recipe, name)[1]
        return self.of_project(own, name)

    def suit(self, project: Project, opened: Record) -> None:
        """List the analyses that a run would choose. Until one has, they follow the channels."""
        recipe = project.recipe
        is_ours = self._suited == (recipe.analyses, recipe.compare_when_grouped)
        if is_ours and not project.status("open").record:
            recipe = replace(recipe, analyses=Recipe().analyses, compare_when_grouped=False)
        project.recipe = suited = with_suited_analyses(recipe, [opened])
        if isinstance(recipe.analyses, Unchosen):
            self._suited = suited.analyses, suited.compare_when_grouped

    def status(self, project: Project, sample: str) -> Status:
        """Data that is only previewed already tells its findings, and which steps it skips."""
        steps, findings, members = list(project.steps()), project.qc, members_of(project)
        samples = {k: list(Project(one.folder, one.recipe).steps()) for k, one in members.items()}
        every, is_stored = samples or {"": steps}, steps[0].record is not None
        opened = {name: own[0] for name, own in every.items()}
        if self._preview and sample in every and (own := every[sample])[0].state == "waiting":
            preview = own[0] = self._preview[0]
            recipe = members[sample].recipe if members else project.recipe
            if preview.record:
                own[1:] = plan(recipe, {"open": preview.record}, preview, "")
            rows = [*_findings(preview, sample), *findings.to_numpy().tolist()]
            findings = pd.DataFrame(rows, columns=qc.COLUMNS)
        records = (r for own in (steps, *every.values()) for s in own for r in (s.record, s.wanted))
        files = frozenset(Path(file) for record in records if record for file in record.files)
        return Status(
            (_joining(steps[0], samples), *steps[1:]) if samples else tuple(steps),
            members,
            findings,
            opened,
            files,
            {name: tuple(own) for name, own in samples.items()},
            {name: of_member(member) for name, member in members.items()},
            is_stored,
        )


def _previewed(recipe: Recipe) -> tuple[Planned, Snapshot]:
    try:
        with Work(accepted=recipe.accept).active() as work:
            dataset = opening.read(recipe).loaded()
            opened = snapshot.of_dataset(dataset)
    except InputError as error:
        check = error.check if isinstance(error, CheckFailed) else None
        step = Planned("open", "open", "failed", str(error), OPEN, stopped=check)
        return step, Snapshot(layout=getattr(error, "layout", None))
    record = opening.record_of(dataset, recipe)
    measured = work.measured | record.measured
    record = replace(record, measured=measured, warnings=work.warnings, checks=work.checks)
    return Planned("open", "open", "done", record.summary, OPEN, record=record), opened


def _joining(step: Planned, samples: Mapping[str, Sequence[Planned]]) -> Planned:
    """A study's open step, without the findings that the samples' later steps show."""
    for name, (own, *_) in samples.items():
        if own.state == "failed":
            check = own.stopped and replace(own.stopped, sample=name)
            return replace(step, state="failed", message=f"{name}: {own.message}", stopped=check)
    if step.state != "failed":
        like = ((name, own.record) for name, (own, *_) in samples.items() if own.record)
        first = next((f" {name}: {record.summary}" for name, record in like), "")
        step = replace(step, message=f"{counted(len(samples), 'sample')}.{first}")
    if step.record is None:
        return step
    later = [(name, s.record) for name, (_, *own) in samples.items() for s in own if s.record]
    checks = {(name, check.message) for name, record in later for check in record.checks}
    warnings = {f"{name}: {text}" for name, record in later for text in record.warnings}
    record = replace(
        step.record,
        checks=[one for one in step.record.checks if (one.sample, one.message) not in checks],
        warnings=[text for text in step.record.warnings if text not in warnings],
    )
    return replace(step, record=record)


def members_of(project: Project) -> dict[str, study.Member]:
    return study.members(Store(project.folder), project.recipe)


def with_overviews(
    project: Project, report: Callable[[str, Planned, Overview | None], None]
) -> OnSample:
    """Passes on the samples' steps that run or fail, each with the counts that it leaves."""
    members, ran = functools.cache(lambda: members_of(project)), set()

    def on_sample(name: str, step: Planned) -> None:
        if step.state == "running":
            ran.add((name, step.name))
            report(name, step, None)
        elif step.state == "failed" or (name, step.name) in ran:
            ran.discard((name, step.name))
            member = members().get(name)
            report(name, step, of_member(member) if member else None)

    return on_sample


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


def shown_sample(project: Project, wanted: str | None) -> str:
    """The sample to show. All of them, "", can be shown only once they have been joined.

    That view has no images, so unless it is asked for, samples that have some are shown singly.
    """
    members = members_of(project)
    if wanted in members or not members:
        return wanted if wanted and members else ""
    name, first = next(iter(members.items()))
    own, joined = (Store(folder).records.get("open") for folder in (first.folder, project.folder))
    return "" if joined and (wanted == "" or (own and "images" not in own.outputs)) else name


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
