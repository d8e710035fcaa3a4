"""Taught models in a project. Each is named by its content, so any copy of it will do."""

from __future__ import annotations

import hashlib
import re
import shutil
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from napari_stx.model.atomic import replacing
from napari_stx.model.errors import InputError
from napari_stx.pipeline.entries import Step

MODELS = "models"
_NAME = re.compile(r"(nuclei|spots|cells)-(?P<digest>[0-9a-f]{12})\.(onnx|npz)")


def keep(model: Path, folder: Path, subject: str) -> Path:
    """Copy a model into a project's folder, and return its path there."""
    content = model.read_bytes()
    path = folder / MODELS / f"{subject}-{_digest(content)}{model.suffix}"
    if not (path.is_file() and path.read_bytes() == content):
        with replacing(path) as target:
            target.write_bytes(content)
    return path


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def _is_sound(model: Path) -> bool:
    """Whether a file is there, with the content that it is named by, if it is named so."""
    named = _NAME.fullmatch(model.name)
    return model.is_file() and (not named or named["digest"] == _digest(model.read_bytes()))


def check(models: Iterable[Path]) -> None:
    """Refuse a model that has changed since it was kept. Damaged weights still give answers."""
    for model in dict.fromkeys(models):
        if model.is_file() and not _is_sound(model):
            raise InputError(
                f"The model {model} is damaged: restore it from a copy, or undo the teaching "
                "(`napari-stx teach --undo`) and train again."
            )


def models_of(step: Step) -> dict[str, Path]:
    """By parameter, those of a step's models that some project has kept."""
    paths = {name: Path(str(step.parameters.get(name))) for name in ("model", "nuclei_model")}
    return {name: path for name, path in paths.items() if _NAME.fullmatch(path.name)}


def carry(steps: Iterable[Step], folder: Path) -> None:
    """Copy the models of some steps to where a recipe in this folder will find them."""
    for model in (model for step in steps for model in models_of(step).values()):
        if not (path := folder / MODELS / model.name).exists() and _is_sound(model):
            with replacing(path) as target:
                shutil.copy2(model, target)


def with_nearest_model(step: Step, folder: Path) -> Step:
    """A step of a recipe in this folder, with the copies of its models that lie beside that.

    The study of a sample's project is two folders up, and its copies come first.
    """
    folder = folder.resolve()
    homes = (folder, folder.parent.parent) if folder.parent.name == "samples" else (folder,)
    nearest = {
        name: str(path)
        for name, model in models_of(step).items()
        for home in homes
        if (path := home / MODELS / model.name).is_file()
    }
    return replace(step, parameters={**step.parameters, **nearest}) if nearest else step
