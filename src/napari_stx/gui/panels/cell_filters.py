"""Histograms of the cells, which both filter and select them."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.backend_bases import MouseButton
from matplotlib.widgets import SpanSelector
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QGridLayout, QWidget
from superqt import QRangeSlider

from napari_stx.gui.panels.plot import Plot
from napari_stx.gui.scene.scene import Scene
from napari_stx.gui.widgets import Label, button, fill, row
from napari_stx.model.edits import Edit
from napari_stx.report.figures.quality import bin_edges, cell_histograms, cell_measures
from napari_stx.report.palette import DISTINCT

_STEPS = 1000


class CellFilters(QWidget):
    """Sliders hide cells at once. Dragging in a histogram selects, and a selection shows there."""

    def __init__(self, scene: Scene) -> None:
        super().__init__()
        self._scene = scene
        self._shapes: object = None
        self._measures = pd.DataFrame()
        self._marks: list[Any] = []
        self._brushes: list[Any] = []
        self.plot = Plot(scene)
        self.plot.drawn.connect(self._on_drawn)
        self.sliders: dict[str, Any] = {}
        self._rows: dict[str, tuple[Label, Label]] = {}
        holder = QWidget()
        grid = QGridLayout(holder)
        grid.setContentsMargins(0, 0, 0, 0)
        grid.setColumnMinimumWidth(2, 105)
        for line, name in enumerate(("counts", "genes", "area")):
            slider: Any = QRangeSlider(Qt.Orientation.Horizontal)
            self.sliders[name] = slider
            slider.setRange(0, _STEPS)
            slider.setValue((0, _STEPS))
            slider.wheelEvent = lambda event: event.ignore()
            slider.valueChanged.connect(self._filter)
            title, span = self._rows[name] = Label(name.capitalize(), wrap=False), Label(wrap=False)
            for place, widget in enumerate((title, slider, span)):
                grid.addWidget(widget, line, place)
        self._kept = Label(tone="quiet", wrap=False)
        self.delete = button("Delete the hidden", self._delete, "As a correction: Undo reverts it")
        self.missing = Label(tone="quiet")
        fill(self, holder, row(self._kept, None, self.delete), self.missing, self.plot, margin=0)

    def refresh(self) -> None:
        layer = self._scene.cells
        if layer.shapes is self._shapes:
            self._mark()
            return
        cells, unit, shapes = layer.cells, self._scene.session.snapshot.unit, layer.shapes
        self._shapes, self._measures = shapes, pd.DataFrame()
        worker = self._scene.session.side_worker
        worker.submit(lambda: cell_measures(cells), self._on_measured, key="cell measures")
        self.plot.show_figure(lambda: cell_histograms(cells, unit))

    def brush(self, name: str, low: float, high: float) -> None:
        """Select the cells whose measure lies in a range."""
        if name in self._measures:
            within = self._measures[name].between(low, high).to_numpy()
            self._scene.cells.select(within & (low < high))

    def _on_measured(self, measures: pd.DataFrame) -> None:
        if self._shapes is not self._scene.cells.shapes:
            return
        for name, slider in self.sliders.items():
            slider.setValue((0, _STEPS))
            for widget in (slider, *self._rows[name]):
                widget.setVisible(name in measures and bool(measures[name].notna().any()))
        self._measures = measures
        self._filter()

    def _limits(self, name: str) -> tuple[float, float]:
        low, high = self._measures[name].min(), self._measures[name].max()
        first, last = self.sliders[name].value()
        return low + (high - low) * first / _STEPS, high - (high - low) * (1 - last / _STEPS)

    def _filter(self) -> None:
        if self._measures.empty or self._shapes is not self._scene.cells.shapes:
            return
        kept = np.ones(len(self._measures), bool)
        for name, values in self._measures.items():
            low, high = self._limits(name)
            kept &= ~((values < low) | (values > high)).to_numpy()
            self._rows[name][1].set_text(f"{np.ceil(low):,.0f} to {np.floor(high):,.0f}")
        self._kept.set_text(f"{kept.sum():,} of {len(kept):,} cells shown")
        lacking = self._measures["counts"].isna().sum()
        note = f"{lacking:,} cells were not fully measured, so Counts and Genes never hide them."
        self.missing.set_text(note * bool(lacking))
        self.delete.setEnabled(not kept.all())
        if not kept.all() or self._scene.cells.kept is not None:
            self._scene.cells.keep(None if kept.all() else kept)

    def _delete(self) -> None:
        layer = self._scene.cells
        if layer.shapes is not None and layer.kept is not None:
            self._scene.session.edit(Edit("delete", layer.shapes.inner_points(~layer.kept)))

    def _on_drawn(self) -> None:
        assert self.plot.figure is not None
        self._marks, self._brushes = [], []
        for axes, name in zip(self.plot.figure.axes, self._measures, strict=False):
            axes.set_autoscale_on(False)
            select = partial(self.brush, name)
            style = {"color": DISTINCT[1], "alpha": 0.3}
            brush = SpanSelector(axes, select, "horizontal", props=style, button=MouseButton.LEFT)
            self._brushes.append(brush)
        self._mark()

    def _mark(self) -> None:
        figure, selected = self.plot.figure, self._scene.cells.selected
        if figure is None or self._measures.empty:
            return
        while self._marks:
            self._marks.pop().remove()
        for axes, (name, values) in zip(figure.axes, self._measures.items(), strict=False):
            if selected is not None:
                counts, edges = np.histogram(values[selected].dropna(), bin_edges(values))
                self._marks.append(axes.stairs(counts, edges, fill=True, color=DISTINCT[1]))
            if selected is not None and selected.sum() == 1:
                self._marks.append(axes.axvline(values[selected].iloc[0], color=DISTINCT[1]))
            for limit, end in zip(self._limits(name), (values.min(), values.max()), strict=True):
                if limit != end and np.isfinite(end):
                    self._marks.append(axes.axvspan(end, limit, color="grey", alpha=0.5, lw=0))
        self.plot.canvas.draw_idle()
