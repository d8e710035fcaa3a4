"""Teaching a project's steps: the lesson to correct, its checks, and the training."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from napari_stx.model.atomic import replacing
from napari_stx.model.errors import InputError
from napari_stx.model.experiment import Experiment, Region
from napari_stx.model.molecules import passing
from napari_stx.model.mosaic import mosaic
from napari_stx.model.raster import Raster, load
from napari_stx.model.work import current
from napari_stx.pipeline import models
from napari_stx.pipeline.contents import Contents, Everything
from napari_stx.pipeline.digests import digest
from napari_stx.pipeline.entries import Step
from napari_stx.pipeline.lessons import LESSONS, Lesson, read_lessons, reconciled
from napari_stx.pipeline.recipe import Recipe
from napari_stx.pipeline.taught_steps import model_in_use, taught, with_model

_MOST_VOXELS = 2**26  # a lesson is held in memory, several times over


def check_model(model: Path, subject: str) -> None:
    """Refuse a file that is no model of this subject."""
    from napari_stx.methods.segment.ilastik.classifier import read_classifier
    from napari_stx.numerics.networks.runtime import read_network

    if model.suffix != (suffix := taught(subject).suffix):
        raise InputError(f"{model.name} is no model of {subject}: choose a {suffix} file.")
    models.check([model])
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


def unmarked(contents: Contents, subject: Any, region: Region | None, image: str = "") -> Lesson:
    """A lesson on the pixels of a region, with no marks."""
    name, grid = next(iter(pictures(contents, subject, image).items()))
    if region is not None and (np.shape(region) != (4,) or np.isnan(region).any()):
        raise InputError(f"The region cannot be {region!r}: give top, left, bottom and right.")
    part = within(grid, region)
    shape, (top, left) = part.data.shape, part.origin_um
    if min(shape[-2:]) < 8:
        raise InputError("The region holds next to nothing of the images: choose one over them.")
    if np.prod(shape, dtype=float) > _MOST_VOXELS:
        raise InputError(f"The region has {shape} pixels: choose one that you can check all over.")
    region = top, left, top + shape[-2] * grid.pixel_um, left + shape[-1] * grid.pixel_um
    marks = np.zeros((0, 3)) if subject == "spots" else np.zeros(shape, np.int32)
    return Lesson(subject, region, marks, name * (subject == "spots"), grid.pixel_um, grid.plane_um)


def draft(contents: Contents, recipe: Recipe, lesson: Lesson) -> Lesson:
    """An unmarked lesson with the present result, and over that the lessons that are kept."""
    kept = read_lessons(contents.store.folder, lesson.subject)
    if lesson.name in (names := [one.name for one in kept]):
        same, *later = kept[names.index(lesson.name) :]
        return same.on(lesson).overlaid(later)
    if lesson.subject != "cells":
        present = _present_spots if lesson.subject == "spots" else _present_nuclei
        # The user is about to look at all of it, which is a better check than any of these.
        with replace(current(), accepted=Everything()).active():
            lesson = replace(lesson, marks=present(contents, recipe, lesson))
    return lesson.overlaid(kept)


def within(raster: Raster, region: Sequence[float] | None) -> Raster:
    """`Raster.cropped`, for a region whose sides may lie exactly on pixels' centres."""
    return raster if region is None else raster.cropped([s - raster.pixel_um / 100 for s in region])


def _present_nuclei(contents: Contents, recipe: Recipe, lesson: Lesson) -> np.ndarray:
    """The stored or given nuclei, or the network's if those do not cover the region's pixels."""
    from napari_stx.methods.segment.learned import predict_nuclei

    part = within(pictures(contents, "nuclei")["nuclear_stain"], lesson.region)
    masks = contents.latest("masks")
    found = within(masks.nuclei, lesson.region) if masks and masks.nuclei else None
    if not (found and found.data.shape == part.data.shape and np.allclose(found.scale, part.scale)):
        model = model_in_use(step := recipe.step("segment"), "nuclei")
        models.check([model] if model else [])
        width = step.parameters.get("diameter_um")
        found = predict_nuclei(part, model=model, diameter_um=width).widest
    ids = load(found.data)
    return np.searchsorted(np.union1d(0, ids), ids).astype(np.int32)


def _present_spots(contents: Contents, recipe: Recipe, lesson: Lesson) -> np.ndarray:
    """The stored spots, or the network's if not all of the region was decoded."""
    from napari_stx.methods.decode.smfish.genes import genes_of_images
    from napari_stx.methods.decode.smfish.learned import predict_spots
    from napari_stx.training.spots.teaching import image_names

    images, codebook = _spot_images(contents), contents.latest("codebook")
    genes, gene_of = genes_of_images(images, codebook)
    index = image_names(images).index(lesson.image)
    if gene_of[index] >= 0 and _is_decoded(contents, recipe, lesson):
        calls, gene = contents.edited("molecules"), genes[gene_of[index]]
    else:
        model = model_in_use(step := recipe.step("decode"), "spots")
        models.check([model] if model else [])
        options = {**with_model(step, "spots", None).parameters, "model": model}
        calls, gene = predict_spots(replace(images, region=lesson.region), **options), lesson.image
    places = passing(calls[calls["gene"] == gene])[[*"zyx"]].to_numpy(float)
    return np.unique(places[lesson.holds(places)], axis=0)


def _is_decoded(contents: Contents, recipe: Recipe, lesson: Lesson) -> bool:
    record = contents.coherent().get("decode")
    if record is None or "region" not in record.inputs:
        return record is not None
    if recipe.region is None or record.inputs["region"] != digest(recipe.region):
        return False
    beyond = np.subtract(lesson.region, recipe.region) * (-1, -1, 1, 1)
    return bool((beyond <= lesson.pixel_um).all())


def checked(contents: Contents, lesson: Lesson) -> Lesson:
    """Refuse a new lesson that makes no sense, before it takes the place of one that does."""
    lesson = _fitting(contents, replace(lesson, marks=np.asarray(lesson.marks)))
    if not lesson.count:
        raise InputError(
            "Nothing is marked in the region: check the marks, or widen it to take in some "
            f"{lesson.subject}."
        )
    return lesson


def _fitting(contents: Contents, lesson: Lesson) -> Lesson:
    """The lesson on the images' present grid, if its marks suit its region and its subject."""
    grid = next(iter(pictures(contents, lesson.subject, lesson.image).values()))
    marks, spots = lesson.marks, lesson.subject == "spots"
    if spots and (
        marks.shape[1:] != (3,) or marks.dtype.kind not in "iuf" or not np.isfinite(marks).all()
    ):
        raise InputError("The spots are not rows of three numbers: give z, y and x for each.")
    lesson = lesson.on(grid)
    shape = within(grid, lesson.region).data.shape
    if spots:
        _check_places(lesson, (1, *shape)[-3], contents.unit)
    elif marks.shape != shape or marks.dtype.kind not in "biu":
        raise InputError(
            f"The labels are {marks.dtype} of shape {marks.shape}: give whole numbers of the "
            f"region's shape, {shape}."
        )
    elif lesson.subject == "cells" and (wrong := marks[(marks < 0) | (marks > 3)]).size:
        raise InputError(
            f"The strokes hold the label {wrong[0]}: paint only with 1 for background, 2 for "
            "inside and 3 for border."
        )
    return lesson


def _check_places(lesson: Lesson, planes: int, unit: str) -> None:
    """Refuse spots outside their region, since the real ones would be learned as background."""

    def fit(places: np.ndarray) -> np.ndarray:
        z = places[:, 0] / lesson.plane_um
        return lesson.holds(places, margin=1) & ((planes == 1) | ((z >= -1) & (z <= planes)))

    if (inside := fit(marks := lesson.marks)).all():
        return
    steps, corner = (lesson.plane_um, lesson.pixel_um, lesson.pixel_um), (0, *lesson.region[:2])
    scaled = f"multiply y and x by {lesson.pixel_um:g} um"
    shifted = "add the region's top to y and its left to x"
    guesses = {
        "z seems to count planes: give it in micrometres": marks * (lesson.plane_um, 1, 1),
        f"They seem to be in pixels: {scaled}": marks * steps,
        "y and x seem to be swapped: y counts rows": marks[:, [0, 2, 1]],
        f"They seem to count from its corner: {shifted}": marks + corner,
        f"They seem to be pixels from its corner: {scaled}, and {shifted}": marks * steps + corner,
    }
    otherwise = f"Give positions in {unit} on the slide, and only those within the region"
    # A few strays are no sign of other units.
    likely = (k for k, v in guesses.items() if inside.mean() < 0.9 and fit(v).all())
    raise InputError(
        f"{np.sum(~inside)} of the {len(marks)} spots lie outside the region "
        f"{','.join(f'{side:g}' for side in lesson.region)}. {next(likely, otherwise)}."
    )


def _kept(contents: Contents, subject: str) -> list[Lesson]:
    """What a training learns from. A lesson that is refused is named."""
    lessons, folder = [], contents.store.folder
    for lesson in read_lessons(folder, subject):
        try:
            lessons.append(_fitting(contents, lesson))
        except InputError as error:
            path = folder / LESSONS / lesson.name
            raise InputError(f"Correct or remove the lesson {path}. {error}") from None
    if not lessons:
        raise InputError(f"There is no lesson on {subject} yet: correct a region first.")
    return reconciled(lessons)


def train(contents: Contents, step: Step, subject: str, home: Path, **options: Any) -> Path:
    """Train on all of a project's lessons of a subject, and keep the model in the folder `home`."""
    folder, lessons = contents.store.folder, _kept(contents, subject)
    images = pictures(contents, subject, lessons[0].image)
    start, rasters = _start(folder, home, subject, step), [one.raster for one in lessons]
    models.check([start] if start else [])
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
            width = step.parameters.get("diameter_um")
            teach_pixels(*stains, rasters, out, diameter_um=width, seed=options["seed"])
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

    table = pd.concat(
        pd.DataFrame(one.marks, columns=[*"zyx"]).assign(gene=one.image) for one in lessons
    )
    names = dict.fromkeys(one.image for one in lessons)
    regions = {name: [one.region for one in lessons if one.image == name] for name in names}
    shared = ("remove_crosstalk", "spot_sigma_px", "spot_sigma_planes")
    options |= {k: v for k, v in with_model(step, "spots", None).parameters.items() if k in shared}
    teach_spots(images, table, out, regions=regions, **options)
