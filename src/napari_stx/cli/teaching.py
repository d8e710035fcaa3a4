"""The flags of ``napari-stx teach``, and the files that it reads."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import tifffile
from PIL import Image

from napari_stx.model.errors import InputError
from napari_stx.pipeline.lessons import Lesson
from napari_stx.pipeline.project import Project
from napari_stx.pipeline.recipe import Recipe
from napari_stx.pipeline.runner import OnStep
from napari_stx.pipeline.teaching import SUBJECTS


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
    source.add_argument("--built-in", action="store_true", help="go back to the built-in model")
    parser.add_argument("--region", help="of the marks: 'TOP,LEFT,BOTTOM,RIGHT' (default: all)")
    parser.add_argument("--image", default="", metavar="NAME", help="that the spots are in")
    parser.add_argument("--sample", default="", metavar="NAME", help="of a study, to learn from")
    parser.add_argument("--steps", type=int, metavar="N", help="how long to train")
    parser.add_argument("--seed", type=int, default=0)


def teach(project: Project, given: Namespace, on_step: OnStep) -> Path | None:
    """Do as the flags say, and return the model that is then in use."""
    if given.model or given.built_in:
        return project.use_model(given.subject, given.model, on_step=on_step)
    lesson = given.subject
    if given.marks:
        region = Recipe(region=given.region and given.region.split(",")).region
        lesson = project.lesson(given.subject, region, image=given.image, sample=given.sample)
        lesson = replace(lesson, marks=_read_marks(given.marks, lesson, project, given.sample))
    options = {"sample": given.sample, "steps": given.steps, "seed": given.seed}
    return project.teach(lesson, on_step=on_step, **options)


def _read_marks(path: Path, lesson: Lesson, project: Project, sample: str) -> np.ndarray:
    images = project.samples.get(sample, project).images
    columns = "zyx" if images and images.planes > 1 else "yx"
    try:
        if lesson.subject == "spots":
            table = pd.read_csv(path)[[*columns]]
            return table.reindex(columns=[*"zyx"], fill_value=0).to_numpy(float)
        if path.suffix.lower() in (".tif", ".tiff"):
            return tifffile.imread(path).squeeze()
        with Image.open(path) as image:
            return np.array(image)
    except (OSError, ValueError, KeyError):
        table_of = f"a CSV table with the columns {', '.join(columns)}"
        wanted = table_of if lesson.subject == "spots" else "a label image as TIFF or PNG"
        raise InputError(f"{path} cannot be read: give {wanted}.") from None
