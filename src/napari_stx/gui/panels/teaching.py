"""The Teach tab: correct a region, train a model on it, and have the slide redone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from qtpy.QtWidgets import QPushButton

from napari_stx.gui.panels.panel import Panel
from napari_stx.gui.scene import molecules
from napari_stx.gui.scene.lesson import LessonLayers
from napari_stx.gui.scene.scene import Scene
from napari_stx.gui.tables import TableView
from napari_stx.gui.widgets import (
    ComboBox,
    Label,
    ask_file,
    button,
    column,
    debounce,
    labelled,
    row,
)
from napari_stx.model.errors import Cancelled
from napari_stx.model.raster import load
from napari_stx.pipeline.entries import Step
from napari_stx.pipeline.lessons import LESSONS, Lesson, discard, read_lessons
from napari_stx.pipeline.project import Project
from napari_stx.pipeline.runner import OnStep
from napari_stx.pipeline.taught_steps import SUBJECTS, consequence, model_in_use, model_parameter
from napari_stx.training.fine_tuning import install_hint

_TITLES = {"nuclei": "Nuclei", "spots": "Spots", "cells": "Whole cells, from painted strokes"}
_COUNTED = {"nuclei": "nuclei", "spots": "spots", "cells": "painted pixels"}
_WHERE = {
    "nuclei": "Take about 30 nuclei, with mistakes among them.",
    "spots": "Take 100 spots or more, with mistakes among them.",
    "cells": "Take a few cells and some background.",
}
_AIM = {
    "nuclei": "Put every nucleus right, but for those that the edge cuts. The rest is learned as "
    "background.",
    "spots": "Give every spot one ring, and nothing else. The rest is learned as background.",
    "cells": "Paint a few thin strokes of each kind. What is unpainted does not count.",
}
_TOOLS = {
    "nuclei": {
        "new": ("New nucleus", "Draw right around a nucleus, also to part it from another."),
        "extend": ("Extend", "Paint outwards from a nucleus, or on in its next plane."),
        "erase": ("Erase", "Paint over what is no nucleus."),
        "delete": ("Delete", "Click a nucleus."),
    },
    "spots": {
        "add": ("Add a spot", "Click a spot that has no ring."),
        "remove": ("Remove a spot", "Click a ring that holds no spot."),
    },
    "cells": {
        "background": ("Background", "Paint where there is no cell."),
        "inside": ("Inside", "Paint within cells, over their nuclei too."),
        "border": ("Border", "Paint along the line where two cells meet."),
        "erase": ("Erase", "Paint over a wrong stroke."),
    },
}


class TeachingPanel(Panel):
    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self.layers = LessonLayers(scene)
        self._folder, self._sample = Path(), ""
        self._saved, self._is_backed_up = np.zeros(0), False
        self._lessons: list[Lesson] = []
        self._autosave = debounce(self, self._save, 400)
        self.layers.changed.connect(lambda: self._autosave.start())
        self.subject, self.image = ComboBox(), ComboBox()
        for choice in (self.subject, self.image):
            choice.activated.connect(self._start_over)
        self._model, self._where = Label(), Label(tone="quiet")
        self._aim, self._trouble = Label(tone="quiet"), Label(tone="warning")
        self._consequence = Label(tone="warning")
        self.other = button("Use a model…", self._use_other, "From another slide's models folder")
        about = "Put the step back as it was. The model and your corrections stay in the project"
        self.undo = button("Undo teaching", partial(self._use, None), about)
        self.draw = button("Draw a region", self._draw)
        self.tools: dict[tuple[str, str], QPushButton] = {}
        for subject, tools in _TOOLS.items():
            for name, (title, instruction) in tools.items():
                self.tools[subject, name] = button(title, partial(self._toggle, name), instruction)
                self.tools[subject, name].setCheckable(True)
        about = "Learn from all the regions below, and redo the slide"
        self.train = button("Train", self._train, about, "main")
        self.remove = button("Remove region", self._remove, "Leave it out of the next training")
        self.table = TableView()
        self.table.chosen.connect(self._revisit)
        parts = (
            labelled("Teach", self.subject, self.image),
            self._model,
            self._consequence,
            row(self.other, self.undo, None),
            row(Label("1  Choose", "heading", wrap=False), None, self.draw),
            self._where,
            Label("2  Correct", "heading"),
            row(*self.tools.values()),
            self._aim,
            row(Label("3  Train, and redo the slide", "heading", wrap=False), None, self.train),
            self._trouble,
            self.table,
            row(None, self.remove),
        )
        self.set_content(column(*parts))
        self._show_state()  # or all subjects' tools together would set the dock's width
        self.session.planned.connect(self._show_state)
        self.session.switching.connect(self._close)

    @property
    def chosen(self) -> Any:
        """The subject."""
        return next((k for k, v in _TITLES.items() if v == self.subject.currentText()), "nuclei")

    def placeholder(self) -> str:
        if self.session.sample_names and not self.snapshot.sample:
            return "Choose one sample, below, to teach on. The model then serves all of them."
        hint = "Nuclei, cells and smFISH spots can be taught here, once their images are open."
        return "" if self._offered() else hint

    def refresh(self) -> None:
        from napari_stx.training.spots.teaching import image_names

        if self._sample != self.snapshot.sample:
            self._close()
        self._sample, images = self.snapshot.sample, self.snapshot.images
        self.subject.set_items(_TITLES[subject] for subject in self._offered())
        self.image.set_items(image_names(images) if images and images.signal else [])
        self._list()
        self._show_state()

    def on_leave(self) -> None:
        self.scene.shape_tool.stop()
        self._close()

    def _offered(self) -> list[str]:
        now = self.snapshot
        roles, barcoded = (
            {one.role for one in now.pictures},
            now.codebook and now.codebook.is_barcoded,
        )
        has = {"nuclei": "nuclei" in roles, "spots": "signal" in roles and not barcoded}
        return [name for name in _TITLES if has.get(name, roles & {"nuclei", "cells"})]

    def _show_state(self) -> None:
        session, subject, is_open = self.session, self.chosen, self.layers.is_open
        stage, is_free = SUBJECTS[subject].stage, not session.running
        step, planned = session.recipe.step(stage), session.step(stage)
        model = model_in_use(step, subject)
        self._model.set_text(self._in_use(model))
        self._consequence.set_text(consequence(planned, step, subject) if planned else "")
        self.image.setVisible(subject == "spots" and self.image.count() > 1)
        self._where.set_text(_WHERE[subject])
        for (owner, name), tool in self.tools.items():
            tool.setVisible(owner == subject)
            tool.setEnabled(is_open)
            tool.setChecked(name == self.layers.tool)
        instruction = _TOOLS[subject].get(self.layers.tool, ("", ""))[1]
        self._aim.set_text(f"{_AIM[subject]}\n{instruction}".strip(), "" if is_open else "quiet")
        hint = install_hint() if subject != "cells" else None
        failed = planned is not None and planned.state == "failed"
        self._trouble.set_text(hint or f"{stage.capitalize()} has stopped: see Run." * failed)
        for one in (self.draw, self.other, self.table):
            one.setEnabled(is_free)
        self.undo.setEnabled(is_free and model is not None)
        self.train.setEnabled(is_free and not hint and (is_open or bool(self._lessons)))
        self.remove.setEnabled(is_free and is_open)

    def _in_use(self, model: Path | None) -> str:
        """What has made the results on show, which a cancelled run leaves behind the recipe."""
        planned = self.session.step(SUBJECTS[self.chosen].stage)
        record = planned.record if planned else None
        used = record and model_in_use(Step(record.method, record.parameters), self.chosen)
        if model and model.name != (used and used.name):
            return f"The slide is not yet redone with the taught model {model.name}: see Run."
        if used:
            return f"In use: the taught model {used.name}."
        if planned and planned.spared:
            return "In use: the masks or cells that were given."
        method = record.method if record else planned and planned.method and planned.method.name
        is_shipped = not method or model_parameter(method, self.chosen)
        return f"In use: {'the built-in model' if is_shipped else method}."

    def _list(self) -> None:
        sample, subject = self._sample, self.chosen

        def show(lessons: list[Lesson]) -> None:
            if subject != self.chosen:
                return
            self._lessons = lessons
            places = (
                "{} at y {:.0f}, x {:.0f}".format(one.image or "Region", *one.region)
                for one in self._lessons
            )
            counts = [f"{one.count:,} {_COUNTED[subject]}" for one in self._lessons]
            self.table.show_frame(pd.DataFrame({"Corrected": list(places), "Holds": counts}))
            self._show_state()

        self.session.ask(lambda project: _lessons(project, sample, subject), show, "teach")

    def _start_over(self) -> None:
        self.on_leave()
        self._lessons = []
        self.table.show_frame(pd.DataFrame())
        self.refresh()

    def _draw(self) -> None:
        self._close()
        self.scene.shape_tool.draw("rectangle", "around what you will correct", self.drawn)

    def drawn(self, corners: np.ndarray) -> None:
        """Open the lesson of the region that holds these (y, x) corners."""
        region: Any = (*corners.min(0).tolist(), *corners.max(0).tolist())
        subject, image, sample = self.chosen, self.image.currentText(), self._sample
        self._open(lambda project: project.lesson(subject, region, image=image, sample=sample))

    def _revisit(self, rows: list[int]) -> None:
        if rows:
            listed, sample = self._lessons[rows[0]], self._sample
            self._close()  # which may save the very lesson

            def find(project: Project) -> Lesson:
                kept = _lessons(project, sample, listed.subject)
                at = next((i for i, one in enumerate(kept) if one.name == listed.name), None)
                return listed if at is None else kept[at].overlaid(kept[at + 1 :])

            self._open(find)

    def _open(self, find: Callable[[Project], Lesson]) -> None:
        sample = self._sample

        def read(project: Project) -> Any:
            lesson = find(project)
            lazy = project.pictures_of(lesson, sample=sample)
            pictures = {name: replace(one, data=load(one.data)) for name, one in lazy.items()}
            folder = project.samples.get(sample, project).folder
            return folder, lesson.on(next(iter(pictures.values()))), pictures

        def show(found: Any) -> None:
            if self.isVisible() and (found[1].subject, sample) == (self.chosen, self._sample):
                self._folder, lesson, pictures = found
                self.layers.open(lesson, pictures)
                self._saved = getattr(self.layers.lesson, "marks", lesson.marks)
                self._is_backed_up = False
                self._show_state()

        self.session.call(read, show)

    def _toggle(self, tool: str) -> None:
        self.layers.choose("" if tool == self.layers.tool else tool)
        self._show_state()

    def _save(self, *, unchanged_too: bool = False) -> bool:
        """Keep the open lesson in the project. False if the disk has refused it."""
        self._autosave.stop()
        lesson = self.layers.lesson
        if lesson is None or (np.array_equal(lesson.marks, self._saved) and not unchanged_too):
            return True
        with self.session.reporting_errors():
            marks = lesson.marks
            if lesson.subject == "spots" and not (held := lesson.holds(marks)).all():
                self.session.notify("Rings outside the region do not count.")
                marks = marks[held]
            # What was there on opening is set aside, and not the state after each stroke.
            replace(lesson, marks=marks).save(self._folder, backup=not self._is_backed_up)
            self._saved, self._is_backed_up = lesson.marks, True
            self._list()
            return True
        return False

    def _close(self) -> None:
        if self.layers.is_open:
            self._save()
            self.layers.close()
            self._show_state()

    def _remove(self) -> None:
        if (lesson := self.layers.lesson) is not None:
            self._close()
            with self.session.reporting_errors():
                if (self._folder / LESSONS / lesson.name).exists():
                    discard(self._folder, lesson.name)
            self._list()

    def _train(self) -> None:
        if self._save(unchanged_too=True):
            subject, sample = self.chosen, self._sample
            self._redo(lambda p, on_step: p.teach(subject, sample=sample, on_step=on_step))

    def _use_other(self) -> None:
        if path := ask_file(self, "Choose a model", f"Model (*{SUBJECTS[self.chosen].suffix})"):
            self._use(path)

    def _use(self, model: Path | None) -> None:
        subject = self.chosen
        self._redo(lambda project, on_step: project.use_model(subject, model, on_step=on_step))

    def _redo(self, task: Callable[[Project, OnStep], Path | None]) -> None:
        self._close()
        shown = [molecules.NAME] if self.chosen == "spots" else ["Nucleus masks", "Cell masks"]

        def job(project: Project, on_step: OnStep) -> str:
            try:
                model = task(project, on_step)
            except Cancelled:
                return "Cancelled. Your corrections are kept."
            return f"The slide is redone {'with' if model else 'without'} the taught model."

        def done(message: str) -> None:
            for name in shown:
                self.scene.manager.set_visible(name)
            self.session.notify(message)

        self.session.run_task(job, done)


def _lessons(project: Project, sample: str, subject: str) -> list[Lesson]:
    return read_lessons(project.samples.get(sample, project).folder, subject)
