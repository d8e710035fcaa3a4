"""What a person has marked for a model to learn, kept in the project as TIFF and JSON."""

from __future__ import annotations

import itertools
import json
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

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

    def on(self, image: Raster | Lesson) -> Lesson:
        """The lesson on the same pixels as before, if those have since been given another size."""
        factor, marks = image.pixel_um / self.pixel_um, self.marks
        if self.subject == "spots":
            marks = marks * (image.plane_um / self.plane_um, factor, factor)
        top, left, bottom, right = (side * factor for side in self.region)
        sizes = {"pixel_um": image.pixel_um, "plane_um": image.plane_um}
        return replace(self, region=(top, left, bottom, right), marks=marks, **sizes)  # type: ignore[arg-type]

    def holds(self, places: np.ndarray, margin: float = 0) -> np.ndarray:
        """Which rows of z, y and x lie in its region, or within a margin of pixels around that."""
        edges = np.array([[-0.5 - margin], [margin - 0.5]]) * self.pixel_um
        low, high = np.reshape(self.region, (2, 2)) + edges
        return ((places[:, 1:] >= low) & (places[:, 1:] < high)).all(1)

    def overlaid(self, others: Iterable[Lesson]) -> Lesson:
        """A copy that has the marks of other lessons where they overlap it, the last on top."""
        marks = self.marks.copy()
        for other in (one.on(self) for one in others if one.image == self.image):
            if self.subject == "spots":
                theirs = other.marks[self.holds(other.marks) & other.holds(other.marks)]
                marks = np.r_[marks[~other.holds(marks)], theirs]
            elif overlap := self._overlap(other):
                window, theirs = overlap
                marks[window] = theirs if self.subject == "cells" else _joined(marks, *overlap)
        return replace(self, marks=marks)

    def yielding_to(self, later: Iterable[Lesson]) -> Lesson:
        """A copy that says nothing of the places of which later lessons speak."""
        marks = self.marks.copy()
        for other in (one.on(self) for one in later if one.image == self.image):
            if self.subject == "spots":
                marks = marks[~other.holds(marks)]
            elif overlap := self._overlap(other):
                ours, known = marks[overlap[0]], overlap[1] >= 0
                if self.subject == "nuclei":  # a part of a nucleus would pass for a whole one
                    marks[np.isin(marks, np.unique(ours[known & (ours > 0)]))] = -1
                ours[known] = -1 if self.subject == "nuclei" else 0
        return replace(self, marks=marks)

    def _overlap(self, other: Lesson) -> tuple[Any, np.ndarray] | None:
        """The window of this label image that another one covers, and the other's labels there."""
        shift = np.rint(np.subtract(other.region[:2], self.region[:2]) / self.pixel_um).astype(int)
        low, high = shift.clip(0), np.minimum(shift + other.marks.shape[-2:], self.marks.shape[-2:])
        if (high <= low).any() or other.marks.shape[:-2] != self.marks.shape[:-2]:
            return None
        (top, left), (bottom, right) = low - shift, high - shift
        return (..., *map(slice, low, high)), other.marks[..., top:bottom, left:right]

    def save(self, project: Path, *, backup: bool = True) -> Path | None:
        """Write it into a project's folder. This needs no lock, so it never waits for a run.

        With `backup`, other marks of the same region are set aside, and their file is returned.
        """
        import tifffile

        path, orders, is_new = project / LESSONS / self.name, [0], True
        for other in _files(project, self.subject):
            with suppress(InputError):
                order, kept = _read(other)
                orders.append(order)
                is_new &= other != path or not np.array_equal(kept.marks, self.marks)
        about = {key: value for key, value in vars(self).items() if key != "marks"}
        about["order"] = max(orders) + 1
        with atomic.replacing(path) as target:
            if self.subject == "spots":
                target.write_text(json.dumps(about | {"marks": self.marks.tolist()}), "utf-8")
            else:
                options = {"photometric": "minisblack", "compression": "zlib", "metadata": about}
                tifffile.imwrite(target, self.marks.astype(np.int32), **options)  # type: ignore[arg-type]
            return _set_aside(path) if backup and is_new and path.exists() else None

    @contextmanager
    def on_trial(self, project: Path) -> Iterator[None]:
        """Save it, and put back what was there if the block refuses its input."""
        path = project / LESSONS / self.name
        before = path.read_bytes() if path.exists() else None
        backup = self.save(project)
        try:
            yield
        except InputError:
            if before is None:
                atomic.remove(path)
            else:
                with atomic.replacing(path) as target:
                    target.write_bytes(before)
            if backup:
                atomic.remove(backup)
            raise


def _joined(marks: np.ndarray, window: Any, pasted: np.ndarray) -> np.ndarray:
    """A window's nuclei once others are pasted in. One that the edge cuts keeps its outer part."""
    ours, inside = marks[window], np.zeros(marks.shape[-2:], bool)
    inside[window] = True
    ids, index = np.unique(pasted, return_inverse=True)
    index = index.reshape(pasted.shape)
    new = np.where(ids > 0, max(marks.max(), 0) + np.cumsum(ids > 0), ids)
    rim = np.pad(np.zeros(np.subtract(ours.shape[-2:], 2).clip(0), bool), 1, constant_values=True)
    cut = rim[: ours.shape[-2], : ours.shape[-1]] & (pasted > 0) & (ours > 0)
    cut &= np.isin(ours, np.unique(marks[..., ~inside]))
    pairs, counts = np.unique(np.c_[index[cut], ours[cut]], axis=0, return_counts=True)
    matched: dict[int, int] = {}
    for at, outer in pairs[np.argsort(-counts)].tolist():
        if at not in matched and outer not in matched.values():
            new[at] = matched[at] = outer
    return np.where(pasted < 0, ours, new[index])


def reconciled(lessons: Sequence[Lesson]) -> list[Lesson]:
    """Lessons that do not contradict each other: where regions overlap, the later one is right."""
    return [one.yielding_to(lessons[at + 1 :]) for at, one in enumerate(lessons)]


def discard(project: Path, name: str) -> None:
    """Move a lesson's file to where no training reads it, and from where it can be fetched back."""
    files = {path.name: path for path in _files(project, "*")}
    if name not in files:
        raise InputError(f"There is no lesson {name}: choose from {', '.join(files) or 'none'}.")
    _set_aside(files[name])


def _set_aside(path: Path) -> Path:
    (removed := path.with_name("removed")).mkdir(exist_ok=True)
    names = (f"{time.strftime('%Y%m%d-%H%M%S')}-{n}-{path.name}" for n in itertools.count(1))
    target = next(removed / name for name in names if not (removed / name).exists())
    atomic.replace(path, target)
    return target


def read_lessons(project: Path, subject: str = "*") -> list[Lesson]:
    """A project's lessons, the last one saved last."""
    found = sorted(map(_read, _files(project, subject)), key=lambda one: one[0])
    return [lesson for _, lesson in found]


def _files(project: Path, subject: str) -> list[Path]:
    return sorted((project / LESSONS).glob(f"{subject}-{'[0-9a-f]' * 12}.*"))


def _read(path: Path) -> tuple[int, Lesson]:
    """A lesson's place in the order of saving, and the lesson."""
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
        lesson = Lesson(about["subject"], (top, left, bottom, right), marks, about["image"], *sizes)
        return int(about.get("order", 0)), lesson
    except Exception as error:  # each decompressor has errors of its own
        raise InputError(f"The lesson {path} is damaged: restore or remove it.") from error
