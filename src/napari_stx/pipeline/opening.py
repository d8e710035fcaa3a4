"""The open step: reading the user's data, and noting what it offers to later steps."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from dask.tokenize import tokenize

from napari_stx.model.codebook import Codebook
from napari_stx.model.dataset import Dataset
from napari_stx.model.errors import InputError
from napari_stx.model.experiment import Experiment
from napari_stx.pipeline.digests import digest, files_digest
from napari_stx.pipeline.kinds import KINDS
from napari_stx.pipeline.plan import Planned, compare
from napari_stx.pipeline.recipe import Recipe
from napari_stx.pipeline.steps import OPEN, all_parameters
from napari_stx.pipeline.store import Record


def read(recipe: Recipe) -> Dataset:
    """Open the data of a recipe for one sample."""
    if not recipe.data:
        raise InputError("No data is chosen: give a folder of images, or a table.")
    return OPEN.function(recipe.data[0], **OPEN.validate(recipe.step("open").parameters))


def plan_open(recipe: Recipe, record: Record | None) -> Planned:
    """The open step's state, from the sizes and times of the files that it read."""
    try:
        wanted = _wanted(recipe, record.files if record else [])
    except InputError as error:
        return Planned("open", "open", "failed", str(error), OPEN, record=record)
    if record is None:
        return Planned("open", "open", "waiting", "", OPEN, wanted=wanted)
    changes = compare(record, wanted, OPEN)
    # Data that is out of reach, as on an unplugged disk, has not changed for all that we know.
    if not all(path.exists() for path in recipe.data):
        changes -= {"inputs", "version"}
    state: Any = "out of date" if changes else "done"
    return Planned("open", "open", state, record.summary, OPEN, {}, wanted, record, changes)


def record_of(dataset: Dataset, recipe: Recipe) -> Record:
    """The open step's record. Each output has its own digest: new masks leave decoding current."""
    wanted = _wanted(recipe, [str(path) for path in dataset.files])
    images, outputs = digest(tokenize(dataset.images)), {}
    for name, kind in KINDS.items():
        value = kind.opened(dataset)
        if isinstance(value, Codebook):
            outputs[name] = digest(value.names, value.codes.tolist())
        elif value is not None:
            outputs[name] = images if isinstance(value, Experiment) else wanted.stamp
    measured: dict[str, Any] = {"unit": dataset.images.unit if dataset.images else dataset.unit}
    # What positions were multiplied by, so that corrections can follow a change of it.
    given = wanted.parameters["pixel_size_um"] or float(dataset.unit == "px")
    measured["scale_um"] = dataset.images.pixel_um if dataset.images else given
    return replace(wanted, outputs=outputs, summary=dataset.description, measured=measured)


def _wanted(recipe: Recipe, files: list[str]) -> Record:
    parameters = all_parameters(OPEN, recipe.step("open").parameters)
    parameters["data"] = [str(path) for path in recipe.data]
    if len(recipe.data) > 1:
        steps = {name: [step.method, step.parameters] for name, step in recipe.stages.items()}
        parameters["for_each_sample"] = steps | {"region": list(recipe.region or ())}
    inputs = {"files": files_digest(files)}
    return replace(Record.wanted("open", OPEN.name, OPEN.version, parameters, inputs), files=files)
