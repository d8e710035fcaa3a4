"""Where results go unless the user chooses."""

from __future__ import annotations

import itertools
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from napari_stx.io.samples import read_samples
from napari_stx.model.atomic import PARTIAL, replacing
from napari_stx.model.errors import InputError
from napari_stx.pipeline import api, opening
from napari_stx.pipeline.project import Project
from napari_stx.pipeline.recipe import Sample
from napari_stx.pipeline.store import INDEX, NAMES, RECIPE


def project_at(path: Path) -> Path | None:
    """The project that a folder is, or that a project's own file belongs to."""
    folder = path.parent if path.name in (INDEX, RECIPE) else path
    return folder if (folder / INDEX).is_file() else None


def default_project(data: Sequence[Path], name: str = "") -> Project:
    """The project that this data already has, or else a new one beside its folder.

    A lone file's folder counts as raw data, so its project goes under the home folder, as does
    that of data on a disk that cannot be written to.
    """
    name = name or (data[0].name if data[0].is_dir() else data[0].stem)
    name += f"-and-{len(data) - 1}-more" if len(data) > 1 else ""
    for project in _numbered(_parent(data), name):
        if project_at(project.folder) is None:
            if data:
                project.recipe = api.with_data(project, project.recipe, data)
            return project
        joined = (sample.project for sample in project.recipe.samples)
        if data and set(data) <= {*project.recipe.data, *joined}:
            return project
    raise AssertionError


def study_project(table: Path) -> Project:
    """The project of a table of samples, which is beside it unless that is among the data."""
    rows = [Sample(**row) for row in read_samples(table)]
    for project in _numbered(_parent([row.data for row in rows], table.parent), table.stem):
        # A study of other data is refused, and the next name is tried.
        with suppress(*[InputError] * bool(project_at(project.folder))):
            project.recipe = api.with_data(project, project.recipe, rows)
            return project
    raise AssertionError


def _parent(data: Sequence[Path], beside: Path | None = None) -> Path:
    beside = beside or (data[0].parent if data and data[0].is_dir() else None)
    if beside and os.access(beside, os.W_OK) and not any(map(beside.is_relative_to, data)):
        return beside
    return Path.home() / "napari-stx"


def _numbered(parent: Path, name: str) -> Iterator[Project]:
    for number in itertools.count(1):
        try:
            yield Project(parent / (f"{name}-stx" if number == 1 else f"{name}-stx{number}"))
        except InputError:
            continue


def strays(data: Path) -> list[Project]:
    """The projects that this data may have: those near it whose own data is gone or far away."""
    found = []
    for parent in dict.fromkeys((data.parent, _parent([data]))):
        for index in sorted(parent.glob(f"*-stx*/{INDEX}")):
            with suppress(InputError, OSError):
                project = Project(index.parent)
                for old in project.recipe.data if len(project.recipe.data) == 1 else ():
                    if not old.exists() or data.parent == parent != old.parent:
                        found.append(project)
    return found


def reunited(data: Path, projects: Sequence[Project]) -> Project | None:
    """The one of these projects that was made from a copy of this data, relinked to it."""
    for project in projects:
        if opening.holds(project.status("open").record, data):
            with suppress(InputError, OSError):
                project.relink(data)
            return project
    return None


def with_corrections(data: Path) -> Path:
    """The project of this data if that holds corrections or names, and else the data."""
    if project_at(data) is None:
        own = default_project([data])
        if own.recipe.data == (data,) and (own.edits or (own.folder / NAMES).exists()):
            return own.folder
    return data


def copied(project: Project, folder: Path) -> Project:
    """A copy of a project, with its results, corrections and names."""
    if folder.is_relative_to(project.folder):
        raise InputError(f"{folder} lies in the project itself: choose a folder outside it.")
    project.save()
    litter = shutil.ignore_patterns(".lock", f"{PARTIAL}*")
    with replacing(folder) as target:
        shutil.copytree(project.folder, target, ignore=litter)
    return Project(folder)


def chosen_project(folder: Path, data: Sequence[Path]) -> Project:
    """A project in a folder of the user's choice, which must be free for this data."""
    project = Project(folder)
    for path in data:
        if project.folder.is_relative_to(path):
            raise InputError(f"{folder} lies in the raw data, which is never written to: move up.")
    if project_at(project.folder) and project.recipe.data != tuple(data):
        raise InputError(f"{folder} holds the results of other data: choose an empty folder.")
    return project
