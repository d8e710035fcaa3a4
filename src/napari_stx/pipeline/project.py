"""A project: a recipe, the results that it has made, and the means to bring them up to date."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from napari_stx.io.export import Writer, export
from napari_stx.methods.registry import STAGES, find_method
from napari_stx.model.codebook import Codebook
from napari_stx.model.dataset import Dataset
from napari_stx.model.edits import Edit
from napari_stx.model.errors import InputError
from napari_stx.model.experiment import Experiment, Region
from napari_stx.model.molecules import passing
from napari_stx.model.raster import Masks
from napari_stx.model.results import Map, Result
from napari_stx.model.work import Work, current
from napari_stx.pipeline import executor, samples
from napari_stx.pipeline.contents import Contents
from napari_stx.pipeline.digests import digest
from napari_stx.pipeline.history import History
from napari_stx.pipeline.kinds import KINDS
from napari_stx.pipeline.plan import Planned
from napari_stx.pipeline.recipe import Recipe, Step
from napari_stx.pipeline.runner import OnStep, Runner
from napari_stx.pipeline.store import RECIPE, Store, plain_disk_errors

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
        stored = self.folder / RECIPE
        self.recipe = recipe or (Recipe.load(stored) if stored.exists() else Recipe())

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
        calls = self.calls
        return None if calls is None else passing(calls)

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
        """Each sample's own project, if there are several."""
        members = samples.members(self.folder, self.recipe)
        return {name: Project(*member) for name, member in members.items()}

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
            self.recipe.save(self.folder / RECIPE)

    def run(
        self, until: str | None = None, *, work: Work | None = None, on_step: OnStep | None = None
    ) -> Project:
        """Run whatever is not current, up to and including a stage.

        If `until` names an analysis, the other analyses run only if it needs them.
        """
        Runner(self._contents, self.recipe, work or current(), on_step).run(until)
        return self

    def apply(
        self,
        method: str | Callable[..., Any],
        /,
        name: str | None = None,
        *,
        work: Work | None = None,
        on_step: OnStep | None = None,
        **parameters: Any,
    ) -> Result | None:
        """Add a method to the recipe and run it. An analysis returns its result.

        A method of an earlier stage takes that stage's place. Results that drew on what is
        replaced are made again. If the method fails, the recipe stays as it was.
        """
        found = find_method(method if isinstance(method, str) else method.__name__)
        step = Step(found.name, parameters)
        name = (name or found.name) if found.stage == "analyse" else found.stage
        with self._store.writing():
            before, had = self.recipe, self._contents.coherent()
            if found.stage == "analyse":
                self.recipe = before.with_analysis(name, step)
            else:
                self.recipe = before.with_step(name, step)
            runner = Runner(self._contents, self.recipe, work or current(), on_step, thorough=False)
            try:
                self._refuse_if_skipped(name)
                runner.run(name)
            except Exception:
                self.recipe = before
                self.save()
                raise
            if name == "segment" and "open" in had and "cells" in had["open"].outputs:
                runner.run("assign")  # or the imported cells would stand beside other masks
            for other in [*STAGES[:-1], *self.recipe.analyses]:
                if other in had and other not in self._contents.coherent():
                    runner.run(other)
        return self.results.get(name)

    def preview(self, stage: str, region: Region) -> Any:
        """What "decode", "segment" or "assign" would give in a region, with the recipe's settings.

        `region` is the top, left, bottom and right. Earlier stages that the step needs are run if
        they have no result yet; its own result is not stored.
        """
        if stage not in STAGES[2:-1]:
            raise InputError(f"{stage!r} has no preview: choose from {', '.join(STAGES[2:-1])}.")
        if "open" not in self._store.records:
            self.run("open")
        self._refuse_if_skipped(stage)
        for source in set(self.status(stage).sources.values()) - set(self._contents.coherent()):
            self.run(source)
        step = self.status(stage)
        if step.wanted is None:
            raise InputError(step.message)
        return executor.compute(self._contents, step, replace(self.recipe, region=region).region)

    def _refuse_if_skipped(self, name: str) -> None:
        step = self.status(name)
        if step.state == "skipped" and (step.stage == "analyse" or not self.samples):
            assert step.method is not None
            raise InputError(step.message.replace("Skipped:", f"{step.method.name} cannot run:"))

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
        """Correct molecules or cells, and save that. Analyses become out of date."""
        if self.samples:
            raise InputError(
                f"Make corrections in a sample's project, in {self.folder / samples.FOLDER}."
            )
        with self._store.writing():
            before, scale = self._store.history, self._contents.scale_um
            edits = tuple(replace(edit.at_pixel_size(scale), pixel_um=scale) for edit in edits)
            self._store.history = before.add(*edits)
            try:
                for edit in set(edits) & set(self.unmatched_edits):
                    raise InputError(f"There is nothing to {edit}: aim at a molecule or cells.")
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

    def follow_edits(self) -> None:
        """Run again the analyses that were made before the latest corrections."""
        runner = Runner(self._contents, self.recipe, current(), thorough=False)
        had, opened = self._contents.coherent(), self.status("open")
        joined, wanted = opened.record, opened.wanted
        if self.samples and joined and wanted and joined.inputs != wanted.inputs:
            runner.run("open")  # joins the samples anew, with their corrections
        for name, record in had.items():
            stale = record.inputs.get("edits", "") != self._store.history.digest
            if name in self.recipe.analyses and (stale or name not in self._contents.coherent()):
                runner.run(name)

    def export(self, folder: str | PathLike[str], *, spatialdata: bool = False) -> list[Path]:
        """Write the results as CSV, h5ad, OME-TIFF and GeoJSON, and return the files.

        With `spatialdata`, a SpatialData store is added. Each sample's masks go in its own folder.
        """
        folder = Path(folder).expanduser().resolve()
        if folder in self.recipe.data:
            raise InputError(
                f"{folder} is the raw data, which is never written to: choose another."
            )
        self.follow_edits()
        parts = {name: getattr(self, name) for name, kind in KINDS.items() if kind.export}
        writers: dict[str, Writer] = {}
        for name, part in parts.items():
            if part is not None and (files_of := KINDS[name].export):
                writers |= files_of(part, self.unit)
        if not writers:
            raise InputError("The project has no results to export yet: run it first.")
        maps = {name: one for name, one in parts.pop("results").items() if isinstance(one, Map)}
        if spatialdata:
            from napari_stx.io.spatialdata import write_spatialdata

            writers["spatialdata.zarr"] = partial(write_spatialdata, **parts, unit=self.unit)
        classes = {name: one.classes for name, one in maps.items() if one.classes}
        with plain_disk_errors(folder):
            files = export(folder, writers, {"unit": self.unit, "classes": classes})
        for name, sample in self.samples.items():
            files += sample.export(folder / name)
        return files
