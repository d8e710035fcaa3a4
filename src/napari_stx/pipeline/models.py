"""Taught models in a project. Each is named by its content, so any copy of it will do."""

from __future__ import annotations

import hashlib
import re
import shutil
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from napari_stx.model.atomic import replacing
from napari_stx.pipeline.entries import Step

MODELS = "models"
_NAME = re.compile(r"[a-z]+-[0-9a-f]{12}\.(onnx|npz)")


def keep(model: Path, folder: Path, subject: str) -> Path:
    """Copy a model into a project's folder, and return its path there."""
    content = model.read_bytes()
    path = folder / MODELS / f"{subject}-{hashlib.sha256(content).hexdigest()[:12]}{model.suffix}"
    if not (path.is_file() and path.read_bytes() == content):
        with replacing(path) as target:
            target.write_bytes(content)
    return path


def model_of(step: Step) -> Path | None:
    """The model that a step names, if some project has kept it."""
    path = Path(str(step.parameters.get("model")))
    return path if _NAME.fullmatch(path.name) else None


def carry(steps: Iterable[Step], folder: Path) -> None:
    """Copy the models of some steps to where a recipe in this folder will find them."""
    for model in filter(None, map(model_of, steps)):
        if model.is_file() and not (path := folder / MODELS / model.name).exists():
            with replacing(path) as target:
                shutil.copy2(model, target)


def with_nearest_model(step: Step, folder: Path) -> Step:
    """A step of a recipe in this folder, with the copy of its model that lies beside that.

    The study of a sample's project is two folders up.
    """
    model, folder = model_of(step), folder.resolve()
    for home in (folder.parent.parent, folder) if folder.parent.name == "samples" else (folder,):
        if model and (path := home / MODELS / model.name).is_file():
            return replace(step, parameters={**step.parameters, "model": str(path)})
    return step
