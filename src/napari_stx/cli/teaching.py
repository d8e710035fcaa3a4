"""The flags of ``napari-stx teach``, and the files that it reads."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from napari_stx.io import text
from napari_stx.io.columns import PIXELS, columns_of
from napari_stx.model.errors import InputError
from napari_stx.pipeline import study
from napari_stx.pipeline.lessons import Lesson, read_lessons
from napari_stx.pipeline.project import Project
from napari_stx.pipeline.recipe import Recipe
from napari_stx.pipeline.runner import OnStep
from napari_stx.pipeline.taught_steps import SUBJECTS


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("project", metavar="PROJECT")
    parser.add_argument("subject", choices=SUBJECTS, help="cells are taught by painted strokes")
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--marks",
        type=Path,
        metavar="FILE",
        help="a new lesson: a label image of the region, or for spots a CSV table of y, x and z",
    )
    source.add_argument("--model", type=Path, metavar="FILE", help="use it, and train nothing")
    source.add_argument("--undo", action="store_true", help="go back to the step before teaching")
    source.add_argument("--list", action="store_true", help="name the lessons that are kept")
    source.add_argument("--remove", metavar="LESSON", help="leave it out of the next training")
    parser.add_argument("--region", help="of the marks: 'TOP,LEFT,BOTTOM,RIGHT' (default: all)")
    parser.add_argument("--image", default="", metavar="NAME", help="that the spots are in")
    parser.add_argument("--sample", default="", metavar="NAME", help="of a study, to learn from")
    parser.add_argument("--steps", type=int, metavar="N", help="how long to train")
    parser.add_argument("--seed", type=int, default=0)


def teach(project: Project, given: Namespace, on_step: OnStep) -> str:
    """Do as the flags say, and return what to tell the user."""
    for flag in ("region", "image"):
        if getattr(given, flag) and not given.marks:
            raise InputError(f"--{flag} says where new marks are: add --marks, or leave it out.")
    if given.list:
        return _listing(project, given.subject, given.sample)
    if given.remove:
        project.remove_lesson(given.remove, sample=given.sample)
        return f"{given.remove} is moved to lessons/removed. Train again for a model without it."
    if given.model or given.undo:
        model = project.use_model(given.subject, given.model, on_step=on_step)
    else:
        options = {"sample": given.sample, "steps": given.steps, "seed": given.seed}
        lesson = _new_lesson(project, given) if given.marks else given.subject
        model = project.teach(lesson, on_step=on_step, **options)
    return f"The model is {model}." if model else f"No taught model of {given.subject} is in use."


def _listing(project: Project, subject: str, sample: str) -> str:
    study.check_name(sample, project.samples)
    lines = [
        f"{one.name}  {','.join(f'{side:g}' for side in one.region)}  {one.count:,} marked  "
        f"{one.image} {name}".strip()
        for name, own in (project.samples or {"": project}).items()
        if sample in ("", name)
        for one in read_lessons(own.folder, subject)
    ]
    return "\n".join(lines) or f"There is no lesson on {subject}."


def _new_lesson(project: Project, given: Namespace) -> Lesson:
    region = Recipe(region=given.region and given.region.split(",")).region
    place = {"image": given.image, "sample": given.sample}
    if given.subject != "spots":
        return project.lesson(given.subject, region, marks=_read_labels(given.marks), **place)
    lesson = project.lesson("spots", region, marks=np.zeros((0, 3)), **place)
    (grid,) = project.pictures_of(lesson, sample=given.sample).values()
    return project.lesson("spots", region, marks=read_spots(given.marks, grid.scale), **place)


def read_spots(path: Path, scale: tuple[float, ...]) -> np.ndarray:
    """Rows of z, y and x, for an image with these steps. Columns that say so are in pixels."""
    axes = "zyx"[-len(scale) :]

    def fits(cells: list[str]) -> bool:
        return {*axes} <= columns_of(cells).keys()

    if not fits(names := text.names_of(path, fits)):
        raise InputError(f"{path} is no table of spots: give it the columns {', '.join(axes)}.")
    columns = columns_of(names)
    genes = [name for name in names if text.key(name) == "gene"]
    table = text.read_table(path, fits=fits, text=genes)
    if genes and table[genes[0]].nunique() > 1:
        raise InputError(f"{path} holds several genes: give only the spots of one image.")
    places = np.zeros((len(table), 3))
    for axis, step in zip(axes, scale, strict=True):
        factor = step if text.key(columns[axis]).endswith(PIXELS) else 1
        places[:, "zyx".index(axis)] = text.numbers(table, columns[axis]) * factor
    return places


def _read_labels(path: Path) -> np.ndarray:
    try:
        if path.suffix.lower() in (".tif", ".tiff"):
            return tifffile.imread(path).squeeze()
        with Image.open(path) as image:
            return np.array(image)
    except (OSError, ValueError, KeyError):
        raise InputError(f"{path} cannot be read: give a label image as TIFF or PNG.") from None
