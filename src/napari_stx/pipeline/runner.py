"""Bringing a project up to date: which steps to run, in order, under the writer's lock."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

from napari_stx.methods.registry import STAGES
from napari_stx.model.checks import CheckFailed
from napari_stx.model.dataset import Dataset
from napari_stx.model.errors import InputError
from napari_stx.model.experiment import Region
from napari_stx.model.parameters import USUAL_LABELS, Hint, label_columns
from napari_stx.model.work import Work, current
from napari_stx.pipeline import admission, executor, joining, naming, opening, reopening, study
from napari_stx.pipeline.contents import Contents
from napari_stx.pipeline.plan import Planned
from napari_stx.pipeline.recipe import Recipe
from napari_stx.pipeline.records import Record
from napari_stx.pipeline.sample_runs import SampleRuns, tell
from napari_stx.pipeline.shared_molecules import with_references
from napari_stx.pipeline.splitting import Splitting
from napari_stx.pipeline.store import RECIPE, STAGE_STEPS, Store, plain_disk_errors
from napari_stx.pipeline.suited import with_suited_analyses
from napari_stx.pipeline.upgrading import NOTICE, decodes_again

OnStep = Callable[[Planned], None]
"""Told of each step as it starts ("running") and ends ("done", "skipped" or "failed").

An analysis is "running" again for each warning that it gives on the way, with that as the message.
"""

Renew = Literal["all", "settings", "nothing"]
"""Which stored stages may be replaced: any that is out of date, those whose settings have been
changed, or none but the one that is asked for. What is missing or damaged is always made."""

_FEW_FIELDS = 4  # which the viewer reads quickly enough without overviews


@dataclass
class Runner:
    """One request to run a project. Afterwards `recipe` is the one that was saved."""

    contents: Contents
    recipe: Recipe
    work: Work
    on_step: OnStep | None = None
    """Without it, warnings and findings become Python's warnings."""
    renew: Renew = "all"
    applied: str = ""
    """The step that the user has just set. Its name is changed if the data has a column of it."""
    keeps_decoding: bool = False
    """Whether what an earlier version has aligned and decoded stands, even if all is renewed."""
    _ran: set[str] = field(default_factory=set)

    def run(self, until: str | None) -> None:
        self._check(self._needed(until))
        if self.renew == "all" and until != "open" and not self.keeps_decoding:
            self._announce_decoding()
        opened, folder = self._own_work(), self.contents.store.folder
        with self._reporting("open"), opened.active(), plain_disk_errors(folder):
            dataset = self._read(until)
        with self.contents.store.writing():
            region, scale = self._saved_region(), self.contents.scale_um
            self._save(naming.secure(self.contents, self.recipe))
            with self._reporting("open"), opened.active():
                reopening.store(self.contents, self.recipe, dataset)
            if region and region == self.recipe.region and scale and self.contents.scale_um:
                # Like corrections, it stays on the same pixels if they get another size.
                scaled = [side * (self.contents.scale_um / scale) for side in region]
                self.recipe = replace(self.recipe, region=scaled)  # type: ignore[arg-type]
            if dataset or self.renew == "all":
                self.contents.store.clear_stop("open")
            del dataset  # The analyses read the stored cells, which may be gigabytes.
            self.recipe = with_suited_analyses(self.recipe, self._opened(), until)
            until = self._spare_columns(until)
            self._save(reopening.without_one_off(self.recipe))
            self._tell(self._status("open"))
            # Which analyses draw on which is known only once the data is open.
            names = self._needed(until)[1:]
            for step in self._steps(names):
                if step.name in names and self._must_run(step, until):
                    with self._reporting(step.name), self._own_work().active():
                        executor.check_lengths(self.contents, step)
            for name in names:
                self._update(self._status(name), until)
                self._tell(self._status(name))

    def _announce_decoding(self) -> None:
        """While the user can still cancel, and lose nothing."""
        if not decodes_again(self.contents.store.folder, self.recipe):
            return
        if self.on_step:
            self.on_step(replace(self._status("open"), state="running", message=NOTICE))
        else:
            warnings.warn(NOTICE, stacklevel=2)

    def _opened(self) -> Iterator[Record]:
        """The record of each sample's open step."""
        for one in self.contents.joined().values() or [self.contents]:
            yield one.store.records["open"]

    def _needed(self, until: str | None) -> list[str]:
        names = [*STAGE_STEPS, *self.recipe.analyses]
        if until in (None, "analyse"):
            return names
        if until not in names:
            raise InputError(f"There is no stage {until!r}: choose from {', '.join(STAGES)}.")
        if until in STAGES:
            return names[: names.index(until) + 1]
        wanted = {until, *STAGES}
        for step in reversed(list(self.contents.steps(self.recipe))):
            if step.name in wanted:
                wanted |= set(step.sources.values())
        return [name for name in names if name in wanted]

    def _steps(self, names: list[str]) -> Iterator[Planned]:
        """As far as the last of these, so that no later stage is imported."""
        count = STAGES.index(names[-1]) + 1 if names and names[-1] in STAGES else None
        return itertools.islice(self.contents.steps(self.recipe), count if names else 0)

    def _check(self, names: list[str]) -> None:
        """Refuse a mistake in a late step before an early one has taken an hour."""
        for step in self._steps(names):
            if step.name in names and step.state == "failed" and not step.stopped:
                self._tell(step)
                raise InputError(step.message)

    def _read(self, until: str | None) -> Dataset | None:
        """Open the data, unless what is stored will do. A refusal here has written nothing."""
        if members := study.members(self.contents.store, self.recipe):
            return self._join(members, until)
        self.recipe = reopening.followed(self.contents.store, self.recipe)
        step = self._status("open")
        if not reopening.is_needed(self.contents.store, step, self.renew):
            return None
        self._tell(replace(step, state="running", message=""))
        return opening.reread(self.recipe, self.contents.store, step.record)

    def _join(self, members: dict[str, study.Member], until: str | None) -> Dataset | None:
        store, last = self.contents.store, until if until in STAGE_STEPS else "assign"
        self._tell(replace(self._status("open"), state="running", message=""))
        self._refuse_unopened(members, last)
        with store.writing():
            self._save(naming.secure(self.contents, self.recipe))
            self.recipe = admission.with_pieces(store, self.recipe, members.values())
            admission.admit(store, members.values())
            self._save(study.with_own_settings(store, self.recipe))
            members = study.members(store, self.recipe)
            stored = {name: Contents(Store(member.folder)) for name, member in members.items()}
            self._run_samples(members, stored, last)
        step = self._status("open")
        if step.record and step.record.likeness and not step.changes & {"inputs", "damage"}:
            return None
        return joining.join(members, stored, assigned=last == "assign")

    def _refuse_unopened(self, members: dict[str, study.Member], last: str) -> None:
        """Leave the project as it is if no new sample opens, and nothing else is left to do."""
        opened, runs = self.contents.store.records.get("open"), SampleRuns()
        for name, member in members.items():
            if member.sample.project or member.folder.exists():
                if last != "open" and study.has_work(member, last):
                    return
            elif not opening.holds(opened, member.sample.data):
                with runs.attempt(name), self._own_work(member.recipe).active():
                    opening.read(member.recipe)
                    return
        runs.refuse(len(members))

    def _run_samples(
        self, members: dict[str, study.Member], stored: dict[str, Contents], last: str
    ) -> None:
        """All are opened first, so that a mistake in the last shows before the first has run."""
        runs = SampleRuns(members)

        def run(name: str, until: str) -> None:
            member, work = members[name], _labelled(self.work, name)
            own = Runner(stored[name], member.recipe, work, partial(tell, name), self.renew)
            own.keeps_decoding = self.keeps_decoding
            with runs.attempt(name), stored[name].store.writing():
                member.recipe.save(member.folder / RECIPE)
                member.given.save(member.folder / study.GIVEN)
                (own.apply if self.applied == until else own.run)(until)

        for name, member in members.items():
            if last == "open" or stored[name].status(member.recipe, "open").state != "done":
                run(name, "open")
        runs.refuse_copies(stored)
        runs.match_channels(stored)
        for name in members if last != "open" else ():
            if name not in runs.failures:
                run(name, last)
        if last not in ("open", "register"):
            for name, member in with_references(members, stored).items():
                members[name] = member
                runs.failures.pop(name, None)
                run(name, last)
        runs.finish()

    def apply(self, name: str) -> None:
        """Run a step that the user has just set, and then what drew on its former result."""
        had, self.applied = self.contents.coherent(), name
        self.run(name)
        self.follow(had)

    def follow(self, had: dict[str, Record]) -> None:
        """Make again those of the steps that were there whose inputs have since been replaced."""
        applied, self.applied = self.applied, ""
        if applied == "segment" and "open" in had and "cells" in had["open"].outputs:
            self.run("assign")  # or the imported cells would stand beside other masks
        for other in [*STAGE_STEPS, *self.recipe.analyses]:
            is_unsplit = other in self.recipe.analyses and "" != applied == self.recipe.split
            if other in had and (is_unsplit or other not in self.contents.coherent()):
                self.run(other)
        self.applied = applied

    def _spare_columns(self, until: str | None) -> str | None:
        """Rename each new analysis that would hide a column that came with the data."""
        records = self.contents.store.records
        new = [name for name in self._needed(until) if name not in (*STAGES, *records)]
        cells = self.contents.get("open", "cells") if new else None
        taken = () if cells is None else (*cells.obs, *cells.obsm, *cells.obsp)
        spared = {name: spared_name(name) for name in new if name in taken}
        for name in spared:
            self.recipe = self.recipe.renamed(name, spared[name])
        self.applied = spared.get(self.applied, self.applied)
        return until and spared.get(until, until)

    def _must_run(self, step: Planned, until: str | None) -> bool:
        if step.state == "skipped":
            return False
        stored = step.stage != "analyse" and step.name in self.contents.coherent()
        if self.renew == "nothing" and stored and step.name != self.applied:
            return "damage" in step.changes
        if step.name == self.applied and self.recipe.step(step.name).is_by_hand:
            return True
        asked = step.name == self.applied or (step.name == until and self.renew != "nothing")
        return not step.is_current(asked=asked, any_version=self._lets_stand(step))

    def _lets_stand(self, step: Planned) -> bool:
        """Whether an earlier version's result will do, as it must once its pixels are gone."""
        if self.renew != "all" or (self.keeps_decoding and step.stage in ("register", "decode")):
            return True
        of_pixels = "version" in step.changes and step.stage in ("register", "decode", "segment")
        return of_pixels and bool(self._status("open").files.missing)

    def _update(self, step: Planned, until: str | None) -> None:
        if step.state == "skipped":
            self.contents.store.withdraw(step.name)
        elif self._must_run(step, until):
            step = step if step.name == self.applied else self._with_labels_kept(step)
            with self._reporting(step.name), plain_disk_errors(self.contents.store.folder):
                if step.state == "failed" and not step.stopped:
                    raise InputError(step.message)
                self._tell(replace(step, state="running", message=""))
                work = self._warning_early(step) if step.stage == "analyse" else self._own_work()
                by_hand = None
                if self.recipe.step(step.name).is_by_hand:
                    anew = step.name == self.applied
                    by_hand = naming.Naming(self.contents, self.recipe, step.name, anew)
                split = Splitting(self.contents, step) if step.name == self.recipe.split else None
                executor.execute(self.contents, step, self.recipe.region, work, by_hand or split)
                if by_hand:
                    self._save(by_hand.recipe)
        if step.name in self.contents.store.stops and not self._status(step.name).changes:
            self.contents.store.clear_stop(step.name)

    def _with_labels_kept(self, step: Planned) -> Planned:
        """Format 1 chose default labels by other rules. Name its choice, lest a new run differ."""
        record, method = step.record, step.method
        if not (record and method and record.format == 1 and "more results" in step.changes):
            return step
        cells = self.contents.cells([key.partition(":")[2] for key in record.inputs if ":" in key])
        for name, parameter in method.parameters.items():
            if cells is not None and Hint.LABELS in parameter.hints and name in record.parameters:
                for column in label_columns(record.parameters[name], cells.obs.columns)[:1]:
                    if record.parameters[name] == USUAL_LABELS:
                        self._save(self.recipe.with_parameters(step.name, **{name: column}))
        return self._status(step.name)

    def _own_work(self, recipe: Recipe | None = None) -> Work:
        store = self.contents.store
        opened = store.records.get("open")
        is_slide = opened and opened.measured.get("fields", 0) > _FEW_FIELDS
        return replace(
            self.work,
            accepted=(*self.work.accepted, *(recipe or self.recipe).accept),
            overviews=store.folder / "overviews" if is_slide else None,
            scratch=store.folder,
        )

    def _warning_early(self, step: Planned) -> Work:
        """Work that passes warnings on as they come, while the user can still cancel."""
        passed_on: list[str] = []

        def on_progress(label: str, done: int, total: int) -> None:
            for warning in current().warnings[len(passed_on) :]:
                passed_on.append(warning)
                self._tell(replace(step, state="running", message=warning))
            if self.work.on_progress:
                self.work.on_progress(label, done, total)

        return replace(self._own_work(), on_progress=on_progress)

    def _status(self, name: str) -> Planned:
        return self.contents.status(self.recipe, name)

    def _saved_region(self) -> Region | None:
        path = self.contents.store.folder / RECIPE
        return Recipe.load(path).region if self.recipe.region and path.exists() else None

    def _save(self, recipe: Recipe) -> None:
        self.recipe = recipe
        recipe.save(self.contents.store.folder / RECIPE)

    def _tell(self, step: Planned) -> None:
        if self.on_step:
            self.on_step(step)
        elif step.state == "running":
            self._ran.add(step.name)
        elif step.name in self._ran and step.record and step.state != "failed":
            self._ran.remove(step.name)
            troubles = (check for check in step.record.checks if check.outcome != "passed")
            for message in (*troubles, *step.record.warnings):
                warnings.warn(f"{step.name}: {message}", stacklevel=2)

    @contextmanager
    def _reporting(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            step, check = self._status(name), None
            if isinstance(error, CheckFailed):
                check = error.check
                if step.wanted and self.contents.store.exists and not check.sample:
                    self.contents.store.note_stop(step.wanted, check)
            self._tell(replace(step, state="failed", message=str(error), stopped=check))
            raise


def spared_name(name: str) -> str:
    """What an analysis is called if the data came with a column of its name."""
    return f"{name[:56]}_stx"


def _labelled(work: Work, sample: str) -> Work:
    def on_progress(label: str, done: int, total: int) -> None:
        if work.on_progress:
            work.on_progress(f"{sample}: {label}", done, total)

    return replace(work, on_progress=on_progress)
