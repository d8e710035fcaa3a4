"""A project: a recipe, the results that it has made, and the means to bring them up to date."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from napari_stx.methods.registry import STAGES, find_method
from napari_stx.model.checks import Check
from napari_stx.model.codebook import Codebook
from napari_stx.model.dataset import Dataset
from napari_stx.model.edits import Edit
from napari_stx.model.errors import InputError
from napari_stx.model.experiment import Experiment, Region
from napari_stx.model.molecule_table import in_memory
from napari_stx.model.molecules import passing
from napari_stx.model.parameters import as_names
from napari_stx.model.raster import Masks, Raster
from napari_stx.model.results import Result
from napari_stx.model.work import Work, current, warn
from napari_stx.pipeline import (
    executor,
    exporting,
    models,
    naming,
    qc,
    reopening,
    split_cells,
    spots,
    study,
    taught_steps,
    teaching,
)
from napari_stx.pipeline.contents import Contents
from napari_stx.pipeline.digests import digest
from napari_stx.pipeline.history import History
from napari_stx.pipeline.image_exports import ImageFormat
from napari_stx.pipeline.kinds import KINDS
from napari_stx.pipeline.lessons import Lesson, Subject, discard, read_lessons
from napari_stx.pipeline.plan import Planned
from napari_stx.pipeline.recipe import Recipe, Step
from napari_stx.pipeline.runner import OnStep, Renew, Runner
from napari_stx.pipeline.store import RECIPE, SAMPLES, Store, plain_disk_errors

if TYPE_CHECKING:
    from anndata import AnnData


class Project:
    """A folder of results. Nothing is written until something is run or saved.

    `recipe` may be replaced at any time; `steps` then says what is out of date. The results
    (`molecules`, `cells` and so on) are None until made, and always belong together: when a step
    runs again, what was made from its former result is left out until that too has run again.
    """

    def __init__(self, folder: str | PathLike[str], recipe: Recipe | None = None) -> None:
        self.folder = Path(folder).expanduser().resolve()
        self._store = Store(self.folder)
        self._contents = Contents(self._store)
        self._saved = self._stored_recipe()
        self.recipe = recipe or self._saved

    def __repr__(self) -> str:
        return f"Project({str(self.folder)!r})"

    @property
    def unit(self) -> str:
        """Of lengths: "um", or "px" if the pixel size is unknown."""
        return self._contents.unit

    @property
    def dataset(self) -> Dataset | None:
        """The data as opened. This reads the user's files, and fails if they are gone."""
        return self._contents.dataset() if "open" in self._store.records else None

    @property
    def images(self) -> Experiment | None:
        """The raw images, aligned once they are registered."""
        return self._contents.latest("images")

    @property
    def codebook(self) -> Codebook | None:
        return self._contents.latest("codebook")

    @property
    def calls(self) -> pd.DataFrame | None:
        """Every call, with the reason for those that are rejected."""
        calls = self._contents.edited("molecules")
        return None if calls is None else calls.copy(deep=False)

    @property
    def molecules(self) -> pd.DataFrame | None:
        """The calls that pass, with their cells once they are assigned."""
        calls, cells = self.calls, self.cells if self.recipe.split else None
        return None if calls is None else split_cells.with_samples(passing(calls), cells)

    @property
    def spots(self) -> pd.DataFrame | None:
        """With no barcodes, a row for each spot or cluster; in a study, ask each sample.

        It has a peak ``height``, and is ``counted`` now or not. With no threshold, those count that
        are ``automatic``. A threshold decides on the ``judged``, and never on those ``by_user``.
        """
        return spots.spot_table(self._contents)

    @property
    def min_intensity(self) -> dict[str, float]:
        """By gene, the thresholds that are in the stored counts; in a study, ask each sample."""
        record = self._contents.coherent().get("decode")
        return dict(record.parameters.get(spots.PARAMETER) or {}) if record else {}

    @property
    def masks(self) -> Masks | None:
        return self._contents.edited("masks")

    @property
    def outlines(self) -> pd.Series | None:
        """Shapely polygons in (x, y), by cell id."""
        return self._contents.edited("outlines")

    @property
    def cells(self) -> AnnData | None:
        """A copy of the counts, with each per-cell result in ``obs`` or ``obsm``."""
        return self._contents.cells(list(self.recipe.analyses))

    @property
    def results(self) -> dict[str, Result]:
        """Every result by name. An analysis NAME may add extras, named NAME_EXTRA."""
        return self._contents.results(list(self.recipe.analyses))

    @property
    def samples(self) -> dict[str, Project]:
        """In a study, each sample's own project by its name."""
        members = study.members(self._store, self.recipe)
        return {name: Project(member.folder, member.recipe) for name, member in members.items()}

    @property
    def qc(self) -> pd.DataFrame:
        """What passed, was put right and was left out: sample, step, check, outcome and message."""
        return qc.summary(self._contents, self.recipe)

    def stamp(self, name: str) -> str | None:
        """A digest that changes whenever `images`, `molecules`, `results` or the like does."""
        records = self._contents.coherent()
        stamps = [record.outputs[name] for record in records.values() if name in record.outputs]
        if KINDS[name].corrected and stamps:
            makers = [r.outputs["cells"] for r in records.values() if "cells" in r.outputs]
            stamps += [*makers, self._store.history.digest]
        if name == "results" and stamps:
            stamps += self.recipe.analyses
        return digest(stamps) if stamps else None

    def steps(self) -> Iterator[Planned]:
        """The stages up to assign, then each analysis, with their states."""
        return self._contents.steps(self.recipe)

    def status(self, name: str) -> Planned:
        """One step, by its stage or, for an analysis, its name."""
        return self._contents.status(self.recipe, name)

    def save(self) -> None:
        """Create the folder if need be, and write the recipe into it."""
        with self._store.writing():
            self.refresh()
            self.recipe.save(self.folder / RECIPE)
            self._saved = self.recipe

    def refresh(self) -> None:
        """Take in what another program has done to the project. Every change starts with this."""
        self._store.reload()
        stored = self._stored_recipe()
        if stored != self._saved:
            self.recipe, self._saved = self.recipe.merged(self._saved, stored), stored

    def _stored_recipe(self) -> Recipe:
        if not (path := self.folder / RECIPE).exists():
            return Recipe()
        if self._store.records and not path.read_bytes().strip(b"\0 \r\n"):
            raise InputError(f"{path} is empty: restore it, or remove it and run the data again.")
        return Recipe.load(path)

    @contextmanager
    def _running(
        self, renew: Renew, work: Work | None = None, on_step: OnStep | None = None
    ) -> Iterator[Runner]:
        self.refresh()
        runner = Runner(self._contents, self.recipe, work or current(), on_step, renew)
        try:
            yield runner
        finally:
            if self._store.exists:  # so that another slide's project need not stay where it is
                with suppress(OSError):
                    models.carry(runner.recipe.stages.values(), self.folder)
            self.recipe, self._saved = runner.recipe, self._stored_recipe()

    def run(
        self, until: str | None = None, *, work: Work | None = None, on_step: OnStep | None = None
    ) -> Project:
        """Run whatever is not current, up to and including a stage.

        If `until` names an analysis, the other analyses run only if it needs them, and a stage only
        if its settings have changed. If it names that, "segment" or "assign", molecules that an
        earlier version decoded are kept. A check that stops the run raises `CheckFailed`.
        """
        renew: Renew = "all" if until is None or until in STAGES else "settings"
        with self._running(renew, work, on_step) as runner:
            self._check_models(runner.recipe, until)
            runner.keeps_decoding = until in ("segment", "assign")
            runner.run(until)
        return self

    def _check_models(self, recipe: Recipe, until: str | None) -> None:
        stages = STAGES[: STAGES.index(until) + 1] if until in STAGES else STAGES
        recipes = [recipe, *(one.recipe for one in study.members(self._store, recipe).values())]
        steps = (one.step(stage) for one in recipes for stage in stages)
        models.check(model for step in steps for model in models.models_of(step).values())

    def apply(
        self,
        method: str | Callable[..., Any],
        /,
        name: str | None = None,
        *,
        work: Work | None = None,
        on_step: OnStep | None = None,
        accept: str | Sequence[str] = (),
        **parameters: Any,
    ) -> Any:
        """Add a method to the recipe and run it. An analysis returns its `Result`.

        It uses what is stored: no earlier stage runs again. A method of a stage takes that stage's
        place, and results that drew on what is replaced are made again. `accept` names checks that
        must not stop it. If the method fails, the recipe stays as it was.
        """
        found = find_method(method if isinstance(method, str) else method.__name__)
        step, analysis = Step(found.name, parameters), found.stage == "analyse"
        name = (name or found.name) if analysis else found.stage
        return self._apply(name, step, on_step, work, accept, analysis=analysis)

    def _apply(
        self,
        name: str,
        step: Step,
        on_step: OnStep | None,
        work: Work | None = None,
        accept: str | Sequence[str] = (),
        *,
        analysis: bool = False,
    ) -> Any:
        with self._store.writing(), self._running("nothing", work, on_step) as runner:
            before = runner.recipe = naming.secure(self._contents, runner.recipe)
            if name in before.analyses and step.is_by_hand and step.takes([name]):
                names = (f"{name}{number}" for number in itertools.count(2))
                name = next(one for one in names if one not in before.analyses)
            had, runner.applied = self._contents.coherent(), name
            try:
                chosen = (
                    before.with_analysis(name, step) if analysis else before.with_step(name, step)
                )
                runner.recipe = replace(chosen, accept=(*before.accept, *as_names(accept)))
                if step.method:
                    self._refuse_if_skipped(runner.recipe, name)
                self._check_models(runner.recipe, None if name == "register" else name)
                runner.run(name)
            except Exception:
                runner.recipe = before
                before.save(self.folder / RECIPE)
                raise
            runner.follow(had)
        return self.results.get(runner.applied)

    def set_min_intensity(
        self,
        thresholds: Mapping[str, float | None],
        *,
        sample: str = "",
        share: bool = False,
        work: Work | None = None,
        on_step: OnStep | None = None,
    ) -> None:
        """Count a gene's spots from this peak height on, or with None automatically.

        Cells, counts and analyses follow, and other genes keep their thresholds. In a study it
        holds for every sample that has none of its own. Name a `sample` to give it its own, or with
        `share` to make it give up its own and set this one for the study.
        """
        with self._store.writing(), self._running("nothing", work, on_step) as runner:
            own = bool(sample) and not share
            recipe = spots.with_thresholds(self._contents, runner.recipe, thresholds, sample, own)
            runner.recipe = recipe
            recipe.save(self.folder / RECIPE)
            runner.apply("decode")

    def remedy(self, check: Check, *, accept: bool = False) -> None:
        """Change the recipe as a check that stopped the run suggests, or else accept that check.

        In a study, the opening of the data and the acceptance concern the check's sample alone.
        """
        mends = {} if accept or check.remedy is None else check.remedy.parameters
        if check.sample and (accept or (check.remedy and check.remedy.step == "open")):
            accepted = [check.name] * accept
            self.recipe = study.with_settings(
                self._store, self.recipe, check.sample, mends, accepted
            )
        else:
            self.recipe = self.recipe.remedied(check, accept=accept)

    def relink(self, data: str | PathLike[str], sample: str = "") -> None:
        """Say where the raw data has moved to. Results are kept, and other data is refused.

        In a study, `data` is one `sample`'s, or else a folder that the samples were moved into.
        """
        with self._store.writing():
            self.refresh()
            place = Path(data).expanduser().resolve()
            self.recipe = reopening.relink(self._store, self.recipe, place, sample)
            self.save()

    def preview(self, stage: str, region: Region) -> Any:
        """What "decode", "segment" or "assign" would give in a region, with the recipe's settings.

        `region` is the top, left, bottom and right. Earlier stages that the step needs are run if
        they have no result yet; its own result is not stored.
        """
        if stage not in STAGES[2:-1]:
            raise InputError(f"{stage!r} has no preview: choose from {', '.join(STAGES[2:-1])}.")
        if "open" not in self._store.records:
            self.run("open")
        self._refuse_if_skipped(self.recipe, stage)
        self._check_models(self.recipe, stage)
        for source in set(self.status(stage).sources.values()) - set(self._contents.coherent()):
            self.run(source)
        step = self.status(stage)
        if step.wanted is None:
            raise InputError(step.message)
        with replace(current(), accepted=self.recipe.accept).active():
            executor.check_lengths(self._contents, step)
            within = replace(self.recipe, region=region).region
            return in_memory(executor.compute(self._contents, step, within))

    def _refuse_if_skipped(self, recipe: Recipe, name: str) -> None:
        step = self._contents.status(recipe, name)
        if step.state == "skipped" and (step.stage == "analyse" or not self.samples):
            assert step.method is not None
            raise InputError(step.message.replace("Skipped:", f"{step.method.name} cannot run:"))

    @property
    def lessons(self) -> list[Lesson]:
        """What has been marked for models to learn. In a study, each sample has its own."""
        return read_lessons(self.folder)

    def lesson(
        self,
        subject: Subject,
        region: Region | None = None,
        *,
        marks: np.ndarray | None = None,
        image: str = "",
        sample: str = "",
    ) -> Lesson:
        """The present "nuclei", "spots" or strokes on "cells" of a region, to correct and `teach`.

        It has what other lessons have corrected there, or else the `marks` that are given. For
        spots, `image` names one of several. In a study, name the `sample`.
        """
        own = self._aligned(sample)
        lesson = teaching.unmarked(own._contents, subject, region, image)
        if marks is not None:
            return replace(lesson, marks=np.asarray(marks))
        return teaching.draft(own._contents, own.recipe, lesson)

    def remove_lesson(self, name: str, *, sample: str = "") -> None:
        """Leave the lesson of this `Lesson.name` out of later trainings. Its file is set aside."""
        with plain_disk_errors(self.folder):
            discard(self._learner(sample).folder, name)

    def pictures_of(self, lesson: Lesson, *, sample: str = "") -> dict[str, Raster]:
        """By name, the images under a lesson, as far as its region reaches."""
        found = teaching.pictures(self._aligned(sample)._contents, lesson.subject, lesson.image)
        return {name: teaching.within(one, lesson.on(one).region) for name, one in found.items()}

    def teach(
        self,
        lesson: Lesson | Subject,
        *,
        sample: str = "",
        steps: int | None = None,
        seed: int = 0,
        on_step: OnStep | None = None,
    ) -> Path:
        """Keep a lesson, train on all of its subject, and run the step again with the new model.

        With only a subject, the lessons that are kept are used. A lesson stays if the training is
        cancelled, and changes nothing if it is refused. A study learns from one `sample`, and uses
        the model for all. Returns its file.
        """
        own = self._aligned(sample)
        subject = lesson.subject if isinstance(lesson, Lesson) else lesson
        stage = taught_steps.taught(subject).stage
        options = {"seed": seed} | ({} if steps is None else {"steps": steps})
        new = teaching.checked(own._contents, lesson) if isinstance(lesson, Lesson) else None
        self._announce(subject, on_step)
        with (
            plain_disk_errors(self.folder),
            self._store.writing(),
            new.on_trial(own.folder) if new else nullcontext(),
            replace(current(), accepted=own.recipe.accept).active(),
        ):
            step = own._present_step(stage)
            model = teaching.train(own._contents, step, subject, self.folder, **options)
        step = self._with_model(subject, model)
        # Saved first, so that the model stays in use if a check stops the step.
        self.recipe = self.recipe.with_step(stage, step)
        self.save()
        self._apply(stage, step, on_step)
        return model

    def use_model(
        self,
        subject: Subject,
        model: str | PathLike[str] | None = None,
        *,
        on_step: OnStep | None = None,
    ) -> Path | None:
        """Run a step with another slide's model, which is copied in.

        With none, the step goes back to what it was before this subject was taught.
        """
        stage = taught_steps.taught(subject).stage
        path = Path(model).expanduser() if model else None
        if path:
            teaching.check_model(path, subject)
        with self._store.writing():
            self.refresh()
            if path:
                self._announce(subject, on_step)
                step = self._with_model(subject, path := models.keep(path, self.folder, subject))
            else:
                step = taught_steps.untaught(self.folder, self._present_step(stage), subject)
                step = models.with_nearest_model(step, self.folder)
            self._apply(stage, step, on_step)
        return path

    def _announce(self, subject: str, on_step: OnStep | None) -> None:
        """Say what a model would replace, while the user can still cancel."""
        stage = taught_steps.taught(subject).stage
        for one in self.samples.values() or [self]:
            planned = one.status(stage)
            if message := taught_steps.consequence(planned, one.recipe.step(stage), subject):
                told = replace(planned, state="running", message=message)
                return on_step(told) if on_step else warn(message)
        return None

    def _with_model(self, subject: str, model: Path) -> Step:
        step = self._present_step(taught_steps.taught(subject).stage)
        taught_steps.remember(self.folder, step, subject, model)
        return taught_steps.with_model(step, subject, model)

    def _present_step(self, stage: str) -> Step:
        """A stage's step. If it is automatic by an earlier release's rule, its method is named."""
        step = self.recipe.step(stage)
        return replace(step, method=step.method or self.recipe.former_defaults.get(stage))

    def _learner(self, sample: str) -> Project:
        """The project that keeps a sample's lessons."""
        self.refresh()
        study.check_name(sample, self.samples)
        if self.samples and not sample:
            raise InputError(f"Name the sample to learn from: one of {', '.join(self.samples)}.")
        return self.samples.get(sample, self)

    def _aligned(self, sample: str) -> Project:
        """The project of one sample, once its images are where they will stay."""
        own = self._learner(sample)
        if "register" not in own._contents.coherent() and own.status("register").state != "skipped":
            self.run("register", on_step=lambda _: None)
        return self.samples.get(sample, self)

    @property
    def edits(self) -> tuple[Edit, ...]:
        """The corrections in force. Molecules, cells, outlines and masks all have them."""
        return self._contents.edits

    @property
    def undone_edits(self) -> tuple[Edit, ...]:
        """The corrections that `redo` would restore, the next one last."""
        return self._store.history.undone

    @property
    def unmatched_edits(self) -> tuple[Edit, ...]:
        """Corrections whose molecule or cell is not there since a re-run. They are kept."""
        return self._contents.corrected().unmatched if self.edits else ()

    def edit(self, *edits: Edit) -> None:
        """Correct molecules, cells or nuclei, and save that. Analyses become out of date."""
        with self._store.writing():
            self.refresh()
            if self.samples:
                raise InputError(
                    f"Make corrections in a sample's project, in {self.folder / SAMPLES}."
                )
            before, scale = self._store.history, self._contents.scale_um
            try:
                for edit in (replace(one.at_pixel_size(scale), pixel_um=scale) for one in edits):
                    edit = spots.measured(self._contents, edit)
                    self._store.history = self._store.history.add(edit)
                for edit in set(self.edits[len(before.edits) :]) & set(self.unmatched_edits):
                    aim = "a molecule or cells" if edit.part == "cell" else "nuclei"
                    raise InputError(f"There is nothing to {edit}: aim at {aim}.")
            except BaseException:
                self._store.history = before
                raise
            self._store.history.save(self.folder)

    def undo(self) -> None:
        """Take back the last correction, if there is one."""
        self._change_history(History.undo)

    def redo(self) -> None:
        """Restore the correction that was last taken back, if there is one."""
        self._change_history(History.redo)

    def _change_history(self, change: Callable[[History], History]) -> None:
        with self._store.writing():
            self._store.history = change(self._store.history)
            self._store.history.save(self.folder)

    def follow_edits(self) -> list[str]:
        """Run again the analyses that were made before the latest corrections.

        Returns those that could not be, as in a project that cannot be written to.
        """
        with self._running("nothing") as runner:
            had, opened = self._contents.coherent(), self._store.records.get("open")
            stale = exporting.outdated(self._contents, self.recipe)
            if opened and opened.is_study and ("open" in stale or not opened.likeness):
                with _telling():
                    runner.run("open")  # joins the samples anew, with their corrections
            for name in filter(had.__contains__, list(runner.recipe.analyses)):
                if name in stale or name not in self._contents.coherent():
                    with _telling():
                        runner.run(name)
        lost = [
            name for name in self.recipe.analyses if name in had.keys() - self._contents.coherent()
        ]
        return exporting.outdated(self._contents, self.recipe) + lost

    def export(
        self,
        folder: str | PathLike[str],
        *,
        images: ImageFormat | None = None,
        spatialdata: bool = False,
    ) -> list[Path]:
        """Write the results for spreadsheets, scanpy, R, QuPath and Xenium, and return the files.

        `images` adds the stitched images as "ome-tiff" or "ome-zarr", and `spatialdata` a store.
        No file is replaced that the project has read, or that has changed since it was exported.
        """
        extras, folder = exporting.Extras(images, spatialdata), Path(folder).expanduser().resolve()
        with exporting.hearing():
            for sample in (one for one in self.samples.values() if one.recipe.analyses):
                sample.follow_edits()
            stale = self.follow_edits()
            return exporting.export(self._contents, self.recipe, folder, stale, extras)


@contextmanager
def _telling() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        warn(str(error))
