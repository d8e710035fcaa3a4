"""How a taught model enters a step, and how the step goes back to what it was."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from napari_stx.model.atomic import replacing
from napari_stx.model.errors import InputError
from napari_stx.pipeline.entries import Step
from napari_stx.pipeline.models import MODELS
from napari_stx.pipeline.plan import Planned

_BEFORE = "steps-before.json"


class Taught(NamedTuple):
    """The step that uses a subject's model."""

    stage: str
    method: str
    suffix: str
    shared: tuple[str, ...] = ()
    """The settings that `method` takes over from a method that it replaces."""


_OF_SPOTS = "remove_crosstalk", "spot_sigma_px", "spot_sigma_planes", "count_clusters"
SUBJECTS = {
    "nuclei": Taught("segment", "predict_nuclei", ".onnx"),
    "spots": Taught("decode", "predict_spots", ".onnx", (*_OF_SPOTS, "reject_autofluorescence")),
    "cells": Taught("segment", "classify_pixels", ".npz", ("diameter_um", "distance_um")),
}
_SEEDED = "classify_pixels", "watershed_cells"


def taught(subject: str) -> Taught:
    if subject not in SUBJECTS:
        raise InputError(f"{subject!r} cannot be taught: choose from {', '.join(SUBJECTS)}.")
    return SUBJECTS[subject]


def model_parameter(method: str | None, subject: str) -> str:
    """The parameter by which a method takes a subject's model; "" if it takes none."""
    if subject == "nuclei" and method in _SEEDED:
        return "nuclei_model"
    return "model" * (method == taught(subject).method or (not method and subject != "cells"))


def model_in_use(step: Step, subject: str) -> Path | None:
    """The model that a step has for this subject, unless that is the shipped one."""
    model = step.parameters.get(model_parameter(step.method, subject))
    return Path(model) if model else None


def with_model(step: Step, subject: str, model: Path | None) -> Step:
    """A step that uses this model, or the shipped one. Its method changes only if it takes none."""
    method, kept = step.method, dict(step.parameters)
    if not model_parameter(method, subject):
        method = taught(subject).method
        kept = {name: value for name, value in kept.items() if name in taught(subject).shared}
        if subject == "cells" and (nuclei := model_in_use(step, "nuclei")):
            kept["nuclei_model"] = str(nuclei)
    kept.pop(name := model_parameter(method, subject), None)
    if model and subject == "nuclei":  # it knows the size of the nuclei that it was taught
        kept.pop("diameter_um", None)
    return Step(method or taught(subject).method, kept | ({name: str(model)} if model else {}))


def consequence(planned: Planned, step: Step, subject: str) -> str:
    """What a model of this subject would replace in a step, if that is more than another model."""
    method, stage = planned.method.name if planned.method else step.method, planned.stage
    if planned.spared:
        change = f"replaces the masks or cells that were given with those of the {stage} step"
    elif not model_parameter(method, subject):
        change = f"changes the {stage} step from {method} to {taught(subject).method}"
    elif subject == "nuclei" and step.parameters.get("diameter_um"):
        change = f"clears the diameter_um of the {stage} step, as it knows its nuclei's size"
    else:
        return ""
    return f"A model of {subject} {change}. Undoing the teaching restores that."


def remember(home: Path, step: Step, subject: str, model: Path) -> None:
    """Note what a step was before it had any model of this subject, for `untaught`."""
    former = model_in_use(step, subject)
    if before := _before(home, former) if former else step:
        with replacing(home / MODELS / _BEFORE) as target:
            target.write_text(json.dumps(_notes(home) | {model.name: asdict(before)}), "utf-8")


def untaught(home: Path, step: Step, subject: str) -> Step:
    """A step as it was before this subject was taught, with what has been taught or set since."""
    if (model := model_in_use(step, subject)) is None:
        return step
    before = _before(home, model)
    if subject == "cells":
        return _without_classifier(home, step, before or Step())
    bare, own = with_model(step, subject, None), taught(subject).method
    if before is None:
        return bare
    if bare.method == own and not model_parameter(before.method, subject):
        return before
    cleared = {k: v for k, v in before.parameters.items() if k == "diameter_um"}
    # An automatic step stays so, since naming its method would overrule masks that were given.
    method = None if bare.method == own and not before.method else bare.method
    return Step(method, cleared | dict(bare.parameters))


def _without_classifier(home: Path, step: Step, before: Step) -> Step:
    """The former method, with the nuclei's model that is in use now."""
    nuclei = model_in_use(step, "nuclei")
    if nuclei is None:
        return untaught(home, before, "nuclei")
    remember(home, before, "nuclei", nuclei)
    after = with_model(before, "nuclei", nuclei)
    width = {k: v for k, v in step.parameters.items() if k == "diameter_um"}
    return Step(after.method, {**after.parameters, **width})


def _notes(home: Path) -> dict[str, dict]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((home / MODELS / _BEFORE).read_bytes()))
    return {}


def _before(home: Path, model: Path) -> Step | None:
    with suppress(KeyError, TypeError, ValueError):
        return Step(**_notes(home)[model.name])
    return None
