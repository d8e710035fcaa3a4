"""The demo: a simulated tissue, kept as raw images inside its project."""

from __future__ import annotations

from os import PathLike
from pathlib import Path

from napari_stx.model.atomic import replacing
from napari_stx.model.errors import InputError
from napari_stx.model.work import progress
from napari_stx.pipeline.project import Project
from napari_stx.pipeline.recipe import Recipe
from napari_stx.simulate import demo


def demo_project(folder: str | PathLike[str]) -> Project:
    """A project that is ready to run. One that an earlier demo left is opened as it is."""
    project = Project(folder)
    raw: Path = project.folder / "inputs" / "demo"
    if project.recipe.data not in ((), (raw,)):
        raise InputError(f"{project.folder} holds another project: choose a new folder.")
    if not raw.exists():
        project.recipe = Recipe((raw,))
        project.save()
        progress("Simulating a tissue")
        with replacing(raw) as target:
            demo().write(target)
    return project
