"""The legend of the cells' colours: classes that can be picked and renamed, or a colour bar."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from qtpy.QtWidgets import QFrame, QWidget

from napari_stx.gui.layers import colouring
from napari_stx.gui.scene.scene import Scene
from napari_stx.gui.tables import TableView
from napari_stx.gui.widgets import Label, button, column, fill, row

_NEW = "New name (double-click)"


class LegendView(QWidget):
    def __init__(self, scene: Scene) -> None:
        super().__init__()
        self._scene = scene
        self._legend: colouring.Legend | None = None
        self._codes = np.zeros(0, int)
        self.table = TableView(several=True)
        self.table.chosen.connect(lambda rows: scene.cells.select(np.isin(self._codes, rows)))
        self.rename = button("Use the new names", self._rename, "Groups with one name are merged")
        self.table.model().dataChanged.connect(lambda: self.rename.show())
        self._bar = QFrame()
        self._bar.setFixedHeight(12)
        self._low, self._high = Label(wrap=False), Label(wrap=False)
        self._scale = column(self._bar, row(self._low, None, self._high), spacing=0)
        self.missing = Label(tone="quiet")
        fill(self, self.table, self.rename, self._scale, self.missing, margin=0)
        for part in (self.table, self.rename, self._scale):
            part.hide()

    def refresh(self) -> None:
        layer = self._scene.cells
        legend = layer.legend
        if legend is self._legend:
            return
        self._legend = legend
        self.rename.hide()
        self.missing.set_text(legend.note if legend else "")
        self.table.setVisible(bool(legend and legend.classes))
        self._scale.setVisible(bool(legend and not legend.classes))
        if legend is None or layer.source is None:
            return
        if not legend.classes:
            self._show_bar(legend)
            return
        self._codes = pd.Categorical(colouring.values_of(layer.cells, layer.source)).codes
        counts = np.bincount(self._codes[self._codes >= 0], minlength=len(legend.classes))
        frame = pd.DataFrame({"Group": legend.classes, "Cells": counts, _NEW: ""})
        renamable = [_NEW] if layer.source.where == "obs" else []
        self.table.show_frame(frame, editable=renamable, swatches=legend.colours)
        self.table.setFixedHeight(30 + 22 * min(len(frame), 7))

    def _show_bar(self, legend: colouring.Legend) -> None:
        rgb: Any = (255 * legend.colours[:, :3]).astype(int).tolist()
        stops = ", ".join(f"stop:{i / (len(rgb) - 1):.3f} rgb{tuple(c)}" for i, c in enumerate(rgb))
        self._bar.setStyleSheet(f"background: qlineargradient(x1:0, y1:0, x2:1, y2:0, {stops})")
        self._low.set_text(f"{legend.low:.4g}")
        self._high.set_text(f"{legend.high:.4g}")

    def _rename(self) -> None:
        session, source = self._scene.session, self._scene.cells.source
        typed = self.table.frame[self.table.frame[_NEW].str.strip() != ""]
        if source is None or typed.empty:
            return
        name = session.free_name("cell_types", source.name)
        names = dict(zip(typed["Group"], typed[_NEW].str.strip(), strict=True))
        session.apply("rename_labels", name, labels=source.name, names=names)
