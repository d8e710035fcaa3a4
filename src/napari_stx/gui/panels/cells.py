"""The Cells tab: colours, the selected cells' counts, and filters."""

from __future__ import annotations

import numpy as np
import pandas as pd
import shapely
from qtpy.QtCore import QSignalBlocker, Qt
from qtpy.QtWidgets import QSlider

from napari_stx.gui.layers import colouring
from napari_stx.gui.panels.cell_filters import CellFilters
from napari_stx.gui.panels.legend import LegendView
from napari_stx.gui.panels.panel import Panel
from napari_stx.gui.scene.scene import Scene
from napari_stx.gui.tables import TableView
from napari_stx.gui.widgets import ComboBox, Label, button, column, labelled, row, scrolling
from napari_stx.report.figures.canvas import length
from napari_stx.report.missing import gene_totals


class CellsPanel(Panel):
    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._sources: list[colouring.ColourBy | None] = []
        self._listed: object = None
        self._described: tuple[object, object] = (None, None)
        self.colour = ComboBox(searchable=True)
        self.colour.activated.connect(lambda at: scene.cells.colour_by(self._sources[at]))
        self.fill = QSlider(Qt.Orientation.Horizontal)
        self.fill.setRange(0, 20)
        self.fill.setFixedWidth(80)
        self.fill.valueChanged.connect(lambda twentieths: scene.cells.set_fill(twentieths / 20))
        self.legend, self.filters = LegendView(scene), CellFilters(scene)
        self.facts, self.counts = Label(), TableView()
        self.counts.setFixedHeight(140)
        self.counts.chosen.connect(self._choose_genes)
        self._clear = button("Clear", lambda: scene.cells.select(None))
        draw = scene.shape_tool.draw
        lasso = button("Lasso", lambda: draw("polygon_lasso", "around cells", self.lasso))
        colours = labelled("Colour by", self.colour, Label("Fill", wrap=False), self.fill)
        heading = row(Label("Selection", "heading", wrap=False), None, lasso, self._clear)
        selection = column(heading, self.facts, self.counts)
        filters = column(Label("Filters", "heading"), self.filters)
        self.set_content(scrolling(column(colours, self.legend, selection, filters, None)))
        scene.cells.changed.connect(self._invalidate)

    def placeholder(self) -> str:
        layer = self.scene.cells
        return "" if layer.shapes and len(layer.shapes.ids) else "Cells come with the Assign step."

    def refresh(self) -> None:
        layer = self.scene.cells
        if layer.cells is not self._listed:
            self._listed, self._sources = layer.cells, [None, *colouring.sources(layer.cells)]
            self.colour.set_items(str(source or "nothing") for source in self._sources)
        known = layer.source in self._sources
        self.colour.setCurrentIndex(self._sources.index(layer.source) if known else 0)
        with QSignalBlocker(self.fill):
            self.fill.setValue(round(20 * layer.fill))
        self.legend.refresh()
        self.filters.refresh()
        if self._described[0] is not layer.cells or self._described[1] is not layer.selected:
            self._described = layer.cells, layer.selected
            self._describe()

    def lasso(self, corners: np.ndarray) -> None:
        """Select the cells whose centres lie within an outline of (y, x) corners."""
        shapes = self.scene.cells.shapes
        if shapes is not None and len(corners) > 2:
            area = shapely.Polygon(corners[:, ::-1])
            self.scene.cells.select(shapely.contains_xy(area, shapes.x, shapes.y))

    def _choose_genes(self, rows: list[int]) -> None:
        self.scene.molecules.choose(self.counts.frame["Gene"].iloc[rows] if rows else None)

    def _describe(self) -> None:
        cells, selected = self.scene.cells.cells, self.scene.cells.selected
        assert cells is not None
        self._clear.setEnabled(selected is not None)
        self.counts.setVisible(selected is not None)
        if selected is None:
            self.legend.table.select([])
            self.facts.set_text("Click a cell or a group, or drag in a histogram.", "quiet")
            return
        rows = np.flatnonzero(selected)
        frame = gene_totals(cells, rows)
        lacking = frame.iloc[:, 2:].any(axis=1)
        frame = frame[(frame["Count"] > 0) | lacking]
        frame = frame.sort_values("Count", ascending=False, kind="stable")
        genes, counts = frame["Gene"], frame["Count"]
        index = self.snapshot.index
        swatches = index.colours[pd.Index(index.genes).get_indexer(genes)] if index else None
        self.counts.show_frame(frame, swatches=swatches)
        total = f"{counts.sum():,.0f} counts of {(counts > 0).sum():,} genes"
        if lacking.any():
            total = f"{total}, and " * bool(counts.sum()) + f"{lacking.sum():,} genes not measured"
            total += " in some" * (len(rows) > 1)
        if len(rows) > 1:
            self.facts.set_text(f"{len(rows):,} cells  ·  {total}", "")
            return
        cell = cells.obs.iloc[rows[0]]
        # Later columns are the results of analyses, which matter more than what the data gave.
        groups = [
            f"{k}: {v}" for k, v in cell[colouring.label_columns(cells)[-6:]].dropna().items()
        ]
        unit = length(self.snapshot.unit)
        size = [f"{cell['area']:,.0f} {unit}²"] if "area" in cell else []
        self.facts.set_text("  ·  ".join([f"Cell {cell.name}", total, *size, *groups]), "")
