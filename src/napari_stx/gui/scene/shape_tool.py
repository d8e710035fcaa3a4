"""Asking the user to draw one shape over the tissue."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from psygnal import Signal
from qtpy.QtCore import QObject

from napari_stx.gui.scene.manager import LayerManager
from napari_stx.gui.widgets import debounce

NAME = "Drawing"
_INSTRUCTIONS = {
    "rectangle": "Drag a rectangle",
    "polygon_lasso": "Drag an outline",
    "polyline": "Click along the line, and double-click its end",
    "line": "Drag a line",
}


class ShapeTool:
    """A Shapes layer that is there only while a shape is wanted."""

    changed = Signal()

    def __init__(self, manager: LayerManager, parent: QObject) -> None:
        self._manager = manager
        self._done: Callable[[np.ndarray], Any] | None = None
        self._prompt = ""
        self._timer = debounce(parent, self._finish, 0)

    @property
    def prompt(self) -> str:
        """What the user is asked to do; "" if nothing."""
        return self._prompt if self._done and self._manager.get(NAME) is not None else ""

    def draw(self, shape: str, purpose: str, done: Callable[[np.ndarray], Any]) -> None:
        """Let the user draw, and pass on the corners as (y, x) in the common frame."""
        self.stop()
        viewer = self._manager.viewer
        viewer.dims.ndisplay = 2
        options = {"data": None, "ndim": 2, "scale": (1.0, 1.0), "face_color": "#ffffff20"}
        options |= {"edge_color": "white", "edge_width": 2 / viewer.scene.camera.zoom}
        layer = self._manager.put(NAME, "shapes", "marks", options)
        layer.events.data.connect(self._on_data)
        viewer.layers.selection.active = layer
        layer.mode = f"add_{shape}"
        self._done, self._prompt = done, f"{_INSTRUCTIONS[shape]} {purpose}"
        self.changed.emit()

    def stop(self) -> None:
        self._done = None
        self._manager.remove(NAME)
        self.changed.emit()

    def _on_data(self, event: Any) -> None:
        if event.action == "added":
            # napari is still inside its mouse handler, where the layer must not be removed.
            self._timer.start()

    def _finish(self) -> None:
        layer, done = self._manager.get(NAME), self._done
        if layer is not None and done and len(layer.data):
            corners = np.array(layer.data[-1], float)
            self.stop()
            done(corners)
