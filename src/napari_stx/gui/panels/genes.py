"""The Genes tab: a searchable list with counts, which chooses what the molecule layer shows."""

from __future__ import annotations

import numpy as np
import pandas as pd
from qtpy.QtCore import QSignalBlocker, Qt
from qtpy.QtWidgets import QCheckBox, QLineEdit, QSlider

from napari_stx.gui.layers.colouring import ColourBy
from napari_stx.gui.panels.panel import Panel
from napari_stx.gui.scene.scene import Scene
from napari_stx.gui.tables import TableView
from napari_stx.gui.widgets import Label, button, column, labelled, row
from napari_stx.methods.decode.coverage import COVERAGE
from napari_stx.model.codebook import kind_of
from napari_stx.model.results import Table, extra_name
from napari_stx.report.missing import gene_totals


class GenesPanel(Panel):
    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._counts: object = None
        self.search = QLineEdit()
        self.search.setPlaceholderText("Search; Enter shows all that match")
        self.table = TableView(several=True)
        self.search.textChanged.connect(self._filter)
        self.search.returnPressed.connect(lambda: self._choose(self.table.listed))
        self.table.chosen.connect(self._choose)
        self._summary = Label(tone="quiet")
        self.dot_size = QSlider(Qt.Orientation.Horizontal)
        self.dot_size.setRange(4, 30)
        self.dot_size.valueChanged.connect(lambda tenths: scene.molecules.resize(tenths / 10))
        self.one_plane = QCheckBox("Only the molecules of the current plane")
        self.one_plane.setChecked(scene.one_plane)
        self.one_plane.toggled.connect(self._set_one_plane)
        points = button("Copy view as points", self._copy, "Make a Points layer of these molecules")
        show_all = button("Show all", lambda: scene.molecules.choose(None))
        dots = labelled("Dot size", self.dot_size, points)
        self._for_molecules = show_all, dots, self.one_plane
        search = row(self.search, show_all)
        self.set_content(column(search, self._summary, self.table, dots, self.one_plane))
        scene.molecules.changed.connect(self._invalidate)

    def placeholder(self) -> str:
        has_data = self.scene.molecules.index or self.snapshot.cells is not None
        return "" if has_data else "Genes are listed here once Decode has run."

    def refresh(self) -> None:
        layer = self.scene.molecules
        index = layer.index
        for widget in self._for_molecules:
            widget.setVisible(index is not None)
        if index is None:
            self._list_counted()
            return
        if index.counts is not self._counts:
            self._counts = index.counts
            kinds = [
                ("blank" if kind_of(name) == "blank" else "control") if one else "gene"
                for name, one in zip(index.genes, index.is_control, strict=True)
            ]
            order = np.lexsort((-index.counts, index.is_control))
            frame = pd.DataFrame({"Gene": index.genes, "Calls": index.counts, "Kind": kinds})
            lacking = self.snapshot.results.get(extra_name(COVERAGE, "missing_genes"))
            if isinstance(lacking, Table):
                in_part = frame["Gene"].isin(lacking.table["gene"])
                frame["Measured"] = np.where(in_part, "not everywhere", "")
            self.table.show_frame(frame.iloc[order])
            self.table.filter(self.search.text())
        self.table.set_swatches(index.colours[self.table.frame.index])
        self._mark_chosen()
        shown = layer.shown
        what = f"All {shown.sum():,} genes" if layer.chosen is None else f"{shown.sum():,} chosen"
        self._summary.set_text(f"{what}: {index.counts[shown].sum():,} molecules. Ctrl-click adds.")
        with QSignalBlocker(self.dot_size):
            self.dot_size.setValue(round(10 * layer.size))
        self.one_plane.setVisible(index.is_deep and self.scene.z is not None)

    def _list_counted(self) -> None:
        """Cells without molecules: their genes, which colour them."""
        cells = self.snapshot.cells
        if cells is not None and self.snapshot.shapes is not self._counts:
            self._counts = self.snapshot.shapes
            frame = gene_totals(cells).rename(columns={"Count": "Counts"})
            self.table.show_frame(frame.sort_values("Counts", ascending=False, kind="stable"))
            self.table.filter(self.search.text())
            self._summary.set_text(f"{cells.n_vars:,} genes. Click one to colour the cells by it.")

    def _mark_chosen(self) -> None:
        chosen = self.table.frame["Gene"].isin(self.scene.molecules.chosen or ())
        rows = np.flatnonzero(chosen).tolist()
        if set(rows) != set(self.table.rows()):
            self.table.select(rows)

    def _filter(self, text: str) -> None:
        self.table.filter(text)
        self._mark_chosen()

    def _choose(self, rows: list[int]) -> None:
        genes = self.table.frame["Gene"].iloc[rows]
        if self.scene.molecules.index:
            self.scene.molecules.choose(genes if rows else None)
        elif rows:
            self.scene.cells.colour_by(ColourBy("gene", genes.iloc[-1]))

    def _set_one_plane(self, only: bool) -> None:
        self.scene.one_plane = only
        self.scene.follow_plane()

    def _copy(self) -> None:
        self.session.notify(f"{self.scene.molecules.as_points(self.scene.view)} as points.")
