"""The layer of a graph's edges, drawn between the cells for whatever is in view."""

from __future__ import annotations

from functools import partial

import cv2
import numpy as np

from napari_stx.gui.layers.cell_shapes import CellShapes
from napari_stx.gui.layers.rendered import Patch, pyramid
from napari_stx.gui.scene.manager import LayerManager
from napari_stx.gui.session import Session
from napari_stx.model.experiment import Region
from napari_stx.model.results import Graph
from napari_stx.report.figures.canvas import MOST_MARKS, thinned
from napari_stx.report.figures.tissue import undirected_edges

NAME = "Edges"


class GraphLayer:
    """Shows one graph at a time. Where too many edges are in view, it draws an even sample."""

    def __init__(self, manager: LayerManager, session: Session) -> None:
        self._manager, self._session = manager, session
        self.name = ""
        self._shown: tuple[CellShapes, np.ndarray] | None = None

    def show(self, name: str) -> None:
        """Draw the result of this name if it is a graph, and otherwise nothing."""
        now = self._session.snapshot
        graph, cells, shapes = now.results.get(name), now.cells, now.shapes
        self.name, self._shown = name * isinstance(graph, Graph), None
        self._manager.remove(NAME)

        def add(edges: np.ndarray) -> None:
            if shapes and self.name == name and shapes is self._session.snapshot.shapes:
                self._shown, finest = (shapes, edges), shapes.typical_radius / 150
                options = pyramid(partial(_render, shapes, edges), shapes.extent, finest)
                self._manager.put(NAME, "image", "edges", options)

        if isinstance(graph, Graph) and cells is not None:
            self._session.side_worker.submit(lambda: undirected_edges(graph, cells), add, key=NAME)

    def caption(self, view: Region) -> str:
        """How many edges are drawn in the view."""
        if self._shown is None or not self._manager.is_visible(NAME):
            return ""
        count = len(_edges_in(*self._shown, view))
        return f"{'A sample of ' * (count > MOST_MARKS)}{count:,} edges of {self.name}"


def _edges_in(shapes: CellShapes, edges: np.ndarray, region: Region) -> np.ndarray:
    """Of (edges, 2) rows of cells, the indices of those not wholly to one side of a region."""
    top, left, bottom, right = region
    beyond = ~(shapes.y >= top), ~(shapes.x >= left), ~(shapes.y <= bottom), ~(shapes.x <= right)
    outcodes = sum(side.view(np.uint8) << bit for bit, side in enumerate(beyond))
    return np.flatnonzero(np.bitwise_and(*np.take(outcodes, edges.T)) == 0)


def _render(shapes: CellShapes, edges: np.ndarray, patch: Patch) -> np.ndarray:
    near = _edges_in(shapes, edges, patch.grown(1))
    ends = edges[near[thinned(len(near))]]
    xy = np.stack([shapes.x[ends] - patch.left, shapes.y[ends] - patch.top], -1) / patch.step - 0.5
    alpha = np.zeros((patch.rows, patch.columns), np.uint8)
    cv2.polylines(alpha, [*(16 * xy).astype("i4")], False, (200,), 1, cv2.LINE_AA, shift=4)
    return np.dstack([np.full_like(alpha, 255)] * 3 + [alpha])
