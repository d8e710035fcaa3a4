"""What a person has marked for a model to learn, kept in the project as TIFF and JSON."""

from __future__ import annotations

import json
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from napari_stx.model import atomic
from napari_stx.model.errors import InputError
from napari_stx.model.experiment import Region
from napari_stx.model.raster import Raster
from napari_stx.pipeline.digests import digest

LESSONS = "lessons"
Subject = Literal["nuclei", "spots", "cells"]


@dataclass(frozen=True, eq=False)
class Lesson:
    """The right answer in one region. `Project.lesson` gives one to correct.

    ========  ===================================================================================
    nuclei    `marks` is a label image; 0 is background, and -1 is where nobody has looked
    spots     `marks` has a row of z, y, x for each spot of the `image`, in the common frame
    cells     `marks` holds strokes: 1 on background, 2 inside cells, 3 on borders, 0 unpainted
    ========  ===================================================================================
    """

    subject: Subject
    region: Region
    """From the centre of its first pixel to that of the first one beyond it."""
    marks: np.ndarray
    image: str = ""
    pixel_um: float = 1.0
    plane_um: float = 1.0

    @property
    def name(self) -> str:
        """Of its file. A lesson on the same pixels of the same image takes its place."""
        box = np.round(np.divide(self.region, self.pixel_um), 2) + 0.0
        suffix = ".json" if self.subject == "spots" else ".tif"
        return f"{self.subject}-{digest(box.tolist(), self.image)}{suffix}"

    @property
    def count(self) -> int:
        """Of its nuclei, its spots or its painted pixels."""
        if self.subject == "spots":
            return len(self.marks)
        marked = self.marks[self.marks > 0]
        return len(np.unique(marked) if self.subject == "nuclei" else marked)

    @property
    def raster(self) -> Raster:
        return Raster(self.marks, self.pixel_um, self.plane_um, self.region[:2])

    def on(self, image: Raster) -> Lesson:
        """The lesson on the same pixels as before, if those have since been given another size."""
        factor, marks = image.pixel_um / self.pixel_um, self.marks
        if self.subject == "spots":
            marks = marks * (image.plane_um / self.plane_um, factor, factor)
        top, left, bottom, right = (side * factor for side in self.region)
        sizes = {"pixel_um": image.pixel_um, "plane_um": image.plane_um}
        return replace(self, region=(top, left, bottom, right), marks=marks, **sizes)  # type: ignore[arg-type]

    def save(self, project: Path) -> None:
        """Write it into a project's folder. This needs no lock, so it never waits for a run."""
        import tifffile

        about = {key: value for key, value in vars(self).items() if key != "marks"}
        with atomic.replacing(project / LESSONS / self.name) as target:
            if self.subject == "spots":
                target.write_text(json.dumps(about | {"marks": self.marks.tolist()}), "utf-8")
            else:
                options = {"photometric": "minisblack", "compression": "zlib", "metadata": about}
                tifffile.imwrite(target, self.marks.astype(np.int32), **options)  # type: ignore[arg-type]

    def discard(self, project: Path) -> None:
        """Move its file to where no training reads it, and from where it can be fetched back."""
        if (path := project / LESSONS / self.name).exists():
            (removed := path.with_name("removed")).mkdir(exist_ok=True)
            atomic.replace(path, removed / f"{time.strftime('%Y%m%d-%H%M%S')}-{self.name}")


def read_lessons(project: Path, subject: str = "*") -> list[Lesson]:
    """A project's lessons, the last one saved last."""
    paths = (project / LESSONS).glob(f"{subject}-{'[0-9a-f]' * 12}.*")
    return [_read(path) for path in sorted(paths, key=lambda one: (one.stat().st_mtime_ns, one))]


def _read(path: Path) -> Lesson:
    import tifffile

    try:
        if path.suffix == ".json":
            about = json.loads(path.read_bytes())
            marks = np.array(about["marks"], float).reshape(-1, 3)
        else:
            with tifffile.TiffFile(path) as file:
                about, marks = (file.shaped_metadata or ())[0], file.asarray()
        top, left, bottom, right = map(float, about["region"])
        sizes = float(about["pixel_um"]), float(about["plane_um"])
        return Lesson(about["subject"], (top, left, bottom, right), marks, about["image"], *sizes)
    except Exception as error:  # each decompressor has errors of its own
        raise InputError(f"The lesson {path} is damaged: restore or remove it.") from error
