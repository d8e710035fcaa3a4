"""Bringing a project up to date: which steps to run, in order, under the writer's lock."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from napari_stx.methods.registry import STAGES
from napari_stx.model.dataset import Dataset
from napari_stx.model.errors import InputError
from napari_stx.model.work import Work, current
from napari_stx.pipeline import executor, joining, opening, samples
from napari_stx.pipeline.contents import Contents
from napari_stx.pipeline.plan import Planned
from napari_stx.pipeline.recipe import Recipe
from napari_stx.pipeline.store import RECIPE, Store, plain_disk_errors

OnStep = Callable[[Planned], None]
"""Told of each step as it starts ("running") and ends ("done", "skipped" or "failed").

An analysis is "running" again for each warning that it gives on the way, with that as the message.
"""


@dataclass(frozen=True)
class Runner:
    """One request to run a project."""

    contents: Contents
    recipe: Recipe
    work: Work
    on_step: OnStep | None = None
    thorough: bool = True
    """Whether to look for new raw files, and to remake what another version of a method made."""

    def run(self, until: str | None) -> None:
        names = self._needed(until)
        self._check(names)
        opened = replace(self.work, accepted=self.recipe.accept)
        with self._reporting("open"):
            dataset = self._read(names, opened)
        with self.contents.store.writing():
            self.recipe.save(self.contents.store.folder / RECIPE)
            if dataset:
                executor.store_opened(self.contents, dataset, self.recipe, opened)
            self._tell(self._status("open"))
            # Which analyses draw on which is known only once the data is open.
            for name in self._needed(until)[1:]:
                self._update(self._status(name), asked=name == until)
                self._tell(self._status(name))

    def _needed(self, until: str | None) -> list[str]:
        names = [*STAGES[:-1], *self.recipe.analyses]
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

    def _check(self, names: list[str]) -> None:
        """Refuse a mistake in a late step before an early one has taken an hour."""
        count = None if names[-1] not in STAGES else len(names)
        for step in itertools.islice(self.contents.steps(self.recipe), count):
            if step.name in names and step.state == "failed":
                self._tell(step)
                raise InputError(step.message)

    def _read(self, names: list[str], work: Work) -> Dataset | None:
        """Open the data, unless what is stored will do. A refusal here has written nothing."""
        recipe, step = self.recipe, self._status("open")
        several = len(recipe.data) > 1
        # A file that has been added changes none that were read, so folders are listed anew.
        listed = several or (step.record is not None and "images" in step.record.outputs)
        relist = self.thorough and listed and all(path.exists() for path in recipe.data)
        if not relist and step.is_current(any_version=not self.thorough):
            return None
        self._tell(replace(step, state="running", message=""))
        with work.active():
            if not several:
                return opening.read(recipe)
            folder, last = self.contents.store.folder, [n for n in names if n in STAGES][-1]
            members = samples.members(folder, recipe)
            for _, own in members.values():
                opening.read(own)
            stored = {name: Contents(Store(path)) for name, (path, _) in members.items()}
            with self.contents.store.writing():
                recipe.save(folder / RECIPE)
                for name, (_, own) in members.items():
                    Runner(stored[name], own, _labelled(work, name)).run(last)
            return joining.join(stored, assigned=last == "assign")

    def _status(self, name: str) -> Planned:
        return self.contents.status(self.recipe, name)

    def _update(self, step: Planned, asked: bool) -> None:
        if step.state == "skipped":
            self.contents.store.withdraw(step.name)
        elif not step.is_current(asked=asked, any_version=not self.thorough):
            with self._reporting(step.name), plain_disk_errors(self.contents.store.folder):
                if step.state == "failed":
                    raise InputError(step.message)
                self._tell(replace(step, state="running", message=""))
                work = self._warning_early(step) if step.stage == "analyse" else self.work
                executor.execute(
                    self.contents,
                    step,
                    self.recipe.region,
                    replace(work, accepted=self.recipe.accept),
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

        return replace(self.work, on_progress=on_progress)

    def _tell(self, step: Planned) -> None:
        if self.on_step:
            self.on_step(step)

    @contextmanager
    def _reporting(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._tell(replace(self._status(name), state="failed", message=str(error)))
            raise


def _labelled(work: Work, sample: str) -> Work:
    def on_progress(label: str, done: int, total: int) -> None:
        if work.on_progress:
            work.on_progress(f"{sample}: {label}", done, total)

    return replace(work, on_progress=on_progress)
