"""Teaching a project's steps: the lesson to correct, the training, and the step that follows."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from napari_stx.model.atomic import replacing
from napari_stx.model.errors import InputError
from napari_stx.model.experiment import Experiment, Region
from napari_stx.model.molecules import passing
from napari_stx.model.mosaic import mosaic
from napari_stx.model.raster import Raster, load
from napari_stx.pipeline import models
from napari_stx.pipeline.contents import Contents
from napari_stx.pipeline.entries import Step
from napari_stx.pipeline.lessons import LESSONS, Lesson, read_lessons

_MOST_VOXELS = 2**26  # a lesson is held in memory, several times over


class Taught(NamedTuple):
    """The step that uses a subject's model."""

    stage: str
    method: str
    suffix: str


SUBJECTS = {
    "nuclei": Taught("segment", "predict_nuclei", ".onnx"),
    "spots": Taught("decode", "predict_spots", ".onnx"),
    "cells": Taught("segment", "classify_pixels", ".npz"),
}


def taught(subject: str) -> Taught:
    if subject not in SUBJECTS:
        raise InputError(f"{subject!r} cannot be taught: choose from {', '.join(SUBJECTS)}.")
    return SUBJECTS[subject]


def model_in_use(step: Step, subject: str) -> Path | None:
    """The model that a step has for this subject, unless that is the shipped one."""
    model = step.parameters.get("model") if step.method in (None, taught(subject).method) else None
    return Path(model) if model and Path(model).suffix == taught(subject).suffix else None


def with_model(step: Step, subject: str, model: Path | None) -> Step:
    """A step that uses this model, or the shipped one. Its other settings stay, if they apply."""
    method = taught(subject).method if model or subject != "cells" else taught("nuclei").method
    # The model knows the size of the nuclei that it was taught.
    dropped = ("model", "diameter_um") if model else ("model",)
    kept = step.parameters if step.method == method else {}
    kept = {name: value for name, value in kept.items() if name not in dropped}
    return Step(method, kept | ({"model": str(model)} if model else {}))


def check_model(model: Path, subject: str) -> None:
    """Refuse a file that is no model of this subject."""
    from napari_stx.methods.segment.ilastik.classifier import read_classifier
    from napari_stx.numerics.networks.runtime import read_network

    if model.suffix != (suffix := taught(subject).suffix):
        raise InputError(f"{model.name} is no model of {subject}: choose a {suffix} file.")
    read_classifier(model) if subject == "cells" else read_network(model, subject)


def pictures(contents: Contents, subject: str, image: str = "") -> dict[str, Raster]:
    """By name, the images on which a subject is marked. The first gives a lesson's grid."""
    if taught(subject).stage == "decode":
        from napari_stx.training.spots.teaching import image_names

        images = _spot_images(contents)
        names = image_names(images)
        if (name := image or names[0] * (len(names) == 1)) not in names:
            raise InputError(f"Say which image the spots are in: one of {', '.join(names)}.")
        return {name: mosaic(images, images.signal[names.index(name)])}
    wanted = ("nuclear_stain", "cell_stain")[: 1 if subject == "nuclei" else 2]
    found = {name: stain for name in wanted if (stain := contents.latest(name)) is not None}
    if not found:
        raise InputError("There is no stain to teach on: mark a channel as nuclei, under Open.")
    return found


def _spot_images(contents: Contents) -> Experiment:
    images, codebook = contents.latest("images"), contents.latest("codebook")
    if images is None or not images.signal or (codebook and codebook.is_barcoded):
        raise InputError("Spots can be taught only where each image shows one gene, as in smFISH.")
    return images


def draft(contents: Contents, subject: Any, region: Region | None, image: str = "") -> Lesson:
    """The lesson that is kept for a region, or else the present result there."""
    name, grid = next(iter(pictures(contents, subject, image).items()))
    if region is not None and np.shape(region) != (4,):
        raise InputError(f"The region cannot be {region!r}: give top, left, bottom and right.")
    part = within(grid, region)
    shape, (top, left) = part.data.shape, part.origin_um
    if min(shape[-2:]) < 8:
        raise InputError("The region holds next to nothing of the images: choose one over them.")
    if np.prod(shape, dtype=float) > _MOST_VOXELS:
        raise InputError(f"The region has {shape} pixels: choose one that you can check all over.")
    region = top, left, top + shape[-2] * grid.pixel_um, left + shape[-1] * grid.pixel_um
    image = name * (subject == "spots")
    lesson = Lesson(subject, region, np.zeros(0), image, grid.pixel_um, grid.plane_um)
    for kept in read_lessons(contents.store.folder, subject):
        if kept.name == lesson.name:
            return kept.on(grid)
    if subject == "spots":
        return replace(lesson, marks=_present_spots(contents, lesson))
    blank = np.zeros(shape, np.int32)
    return replace(lesson, marks=_present_nuclei(contents, part) if subject == "nuclei" else blank)


def within(raster: Raster, region: Sequence[float] | None) -> Raster:
    """`Raster.cropped`, for a region whose sides may lie exactly on pixels' centres."""
    return raster if region is None else raster.cropped([s - raster.pixel_um / 100 for s in region])


def _present_nuclei(contents: Contents, part: Raster) -> np.ndarray:
    marks = np.zeros(part.data.shape, np.int32)
    masks = contents.get("segment", "masks") if "segment" in contents.coherent() else None
    if not (masks and masks.nuclei):
        return marks
    end = np.multiply(marks.shape[-2:], part.pixel_um) + part.origin_um
    found = within(masks.nuclei, (*part.origin_um, *end))
    y, x = np.rint(np.subtract(found.origin_um, part.origin_um) / part.pixel_um).astype(int)
    if (ids := load(found.data)).size and found.scale == part.scale:
        small = np.searchsorted(np.union1d(0, ids), ids)
        marks[..., y : y + ids.shape[-2], x : x + ids.shape[-1]] = small
    return marks


def _present_spots(contents: Contents, lesson: Lesson) -> np.ndarray:
    from napari_stx.methods.decode.smfish.genes import genes_of_images
    from napari_stx.training.spots.teaching import image_names

    images, calls = _spot_images(contents), contents.edited("molecules")
    genes, gene_of = genes_of_images(images, contents.latest("codebook"))
    if calls is None or (gene := gene_of[image_names(images).index(lesson.image)]) < 0:
        return np.zeros((0, 3))
    places = passing(calls[calls["gene"] == genes[gene]])[[*"zyx"]].to_numpy()
    return np.unique(places[_holds(lesson, places)], axis=0)


def _holds(lesson: Lesson, places: np.ndarray) -> np.ndarray:
    low, high = np.reshape(lesson.region, (2, 2)) - lesson.pixel_um / 2
    return ((places[:, 1:] >= low) & (places[:, 1:] < high)).all(1)


def checked(contents: Contents, lesson: Lesson) -> Lesson:
    """Refuse a lesson that does not fit its region, before it takes the place of one that does."""
    grid = next(iter(pictures(contents, lesson.subject, lesson.image).values()))
    marks, spots = np.asarray(lesson.marks), lesson.subject == "spots"
    if spots and (marks.shape[1:] != (3,) or not np.isfinite(marks.astype(float)).all()):
        raise InputError("The spots are not rows of three numbers: give z, y and x for each.")
    lesson = replace(lesson, marks=marks).on(grid)
    shape = within(grid, lesson.region).data.shape
    if not spots and (marks.shape != shape or marks.dtype.kind not in "biu"):
        raise InputError(
            f"The labels are {marks.dtype} of shape {marks.shape}: give whole numbers of the "
            f"region's shape, {shape}."
        )
    return lesson


def train(contents: Contents, step: Step, subject: str, home: Path, **options: Any) -> Path:
    """Train on all of a project's lessons of a subject, and keep the model in the folder `home`."""
    folder = contents.store.folder
    if not (lessons := read_lessons(folder, subject)):
        raise InputError(f"There is no lesson on {subject} yet: correct a region first.")
    images = pictures(contents, subject, lessons[0].image)
    lessons = [lesson.on(next(iter(images.values()))) for lesson in lessons]
    start, rasters = _start(folder, home, subject, step), [one.raster for one in lessons]
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, subject + taught(subject).suffix)
        if subject == "spots":
            _train_spots(_spot_images(contents), lessons, step, out, model=start, **options)
        elif subject == "nuclei":
            from napari_stx.training.nuclei.teaching import teach_nuclei

            teach_nuclei(images["nuclear_stain"], rasters, out, model=start, **options)
        else:
            from napari_stx.methods.segment.ilastik.teaching import teach_pixels

            stains = images.get("nuclear_stain"), images.get("cell_stain")
            teach_pixels(*stains, rasters, out, seed=options["seed"])
        model = models.keep(out, home, subject)
    began = start and models.keep(start, home, subject).name
    with replacing(folder / LESSONS / f"{subject}.json") as target:
        target.write_text(json.dumps(_starts(folder, subject) | {model.name: began}), "utf-8")
    return model


def _starts(folder: Path, subject: str) -> dict[str, str | None]:
    """For each model that these lessons have made, the one that it started from."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / LESSONS / f"{subject}.json").read_bytes()))
    return {}


def _start(folder: Path, home: Path, subject: str, step: Step) -> Path | None:
    """The model in use. If these lessons made it, the one before, so a removed lesson is gone."""
    model, starts = model_in_use(step, subject), _starts(folder, subject)
    if model is None or subject == "cells":
        return None
    if model.name not in starts:
        return model
    return home / models.MODELS / Path(name).name if (name := starts[model.name]) else None


def _train_spots(
    images: Experiment, lessons: Sequence[Lesson], step: Step, out: Path, **options: Any
) -> None:
    from napari_stx.training.spots.teaching import teach_spots

    places: dict[str, np.ndarray] = {}
    for lesson in lessons:  # where regions overlap, the later one is right
        old = places.get(lesson.image, np.zeros((0, 3)))
        new = lesson.marks[_holds(lesson, lesson.marks)]
        places[lesson.image] = np.r_[old[~_holds(lesson, old)], new]
    table = pd.concat(pd.DataFrame(v, columns=[*"zyx"]).assign(gene=k) for k, v in places.items())
    regions = {name: [one.region for one in lessons if one.image == name] for name in places}
    shared = ("remove_crosstalk", "spot_sigma_px", "spot_sigma_planes")
    options |= {k: v for k, v in with_model(step, "spots", None).parameters.items() if k in shared}
    teach_spots(images, table, out, regions=regions, **options)
