"""Keeping the viewer in step with the session."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from napari import Viewer
from psygnal import Signal
from qtpy.QtCore import QTimer
from qtpy.QtWidgets import QOpenGLWidget, QWidget

from napari_stx.gui.layers.colouring import Legend
from napari_stx.gui.scene import cells, default_view, molecules, view_state
from napari_stx.gui.scene.images import PictureLayers
from napari_stx.gui.scene.manager import LayerManager
from napari_stx.gui.scene.shape_tool import ShapeTool
from napari_stx.gui.session import Session
from napari_stx.gui.snapshot import Snapshot
from napari_stx.model.experiment import Region

REGION = "Region"
_CLICK_PX = 4
_REACH_PX = 7


class Scene:
    """All of the project's layers, the camera, and clicks on the tissue."""

    clicked = Signal(float, float)
    """(y, x) in the common frame."""
    restyled = Signal()

    def __init__(self, viewer: Viewer, session: Session, dock: QWidget) -> None:
        self.viewer, self.session, self._dock = viewer, session, dock
        self.manager = LayerManager(viewer, self._make_gl_current)
        self.pictures = PictureLayers(self.manager, dock, session.fail)
        self.molecules = molecules.MoleculeLayer(self.manager)
        self.cells = cells.CellLayer(self.manager)
        self.shape_tool = ShapeTool(self.manager, dock)
        self.one_plane = True
        """Whether a stack shows only the molecules of the current plane."""
        self.is_attached = True
        self.is_overlaid = False
        """Whether layers are hidden for the moment, so that the view should not be saved."""
        self._shown = Snapshot()
        self._saved: dict[str, Any] = {}
        self._region: Region | None = None
        self._legend: Legend | None = None
        self._extent: np.ndarray | None = None
        self._points_caption = ""
        self._caption, self._autosave = QTimer(dock), QTimer(dock)
        for timer, slot, wait in (
            (self._caption, self._write_caption, 100),
            (self._autosave, self.save, 2000),
        ):
            timer.setSingleShot(True)
            timer.setInterval(wait)
            timer.timeout.connect(slot)
        session.switching.connect(self.save)
        session.opened.connect(self._on_opened)
        session.planned.connect(self._show_region)
        session.loaded.connect(self._on_loaded)
        for signal in (self.molecules.changed, self.cells.changed, self.shape_tool.changed):
            signal.connect(self._on_view)
        self.cells.changed.connect(self._on_cells)
        self._events = (
            (viewer.scene.camera.events.center, self._on_view),
            (viewer.scene.camera.events.zoom, self._on_view),
            (viewer.layers.events, self._on_layers),
            (viewer.events.theme, self._on_theme),
            (viewer.dims.events.point, self.follow_plane),
            (viewer.dims.events.ndisplay, self._on_ndisplay),
        )
        for emitter, listener in self._events:
            emitter.connect(listener)
        viewer.mouse_drag_callbacks.append(self._on_press)

    @property
    def view(self) -> Region:
        """The part of the common frame that is on the screen."""
        camera = self.viewer.scene.camera
        centre = np.array(camera.center[-2:]) - self.manager.offset[1:]
        half = np.array(self.viewer.canvas.size) / camera.zoom / 2
        return (*(centre - half).tolist(), *(centre + half).tolist())

    @property
    def z(self) -> float | None:
        """The depth of the slider, if the data has planes."""
        dims = self.viewer.dims
        deep = dims.ndim > 2 and dims.axis_labels[-3] == "z" and dims.ndisplay == 2
        return dims.point[-3] - self.manager.offset[0] if deep else None

    def go_to(self, y: float, x: float, z: float | None = None, *, width: float = 0) -> None:
        """Centre the view on a place, and zoom to show this much around it."""
        camera = self.viewer.scene.camera
        camera.center = (camera.center[0], *(self.manager.offset[1:] + np.array([y, x])))
        if width:
            camera.zoom = min(self.viewer.canvas.size) / width
        if z is not None and self.z is not None:
            self.viewer.dims.set_point(-3, z + self.manager.offset[0])

    def molecule_at(self, y: float, x: float) -> int | None:
        """The row of the visible molecule under the pointer."""
        layer, index = self.manager.get(molecules.NAME), self.molecules.index
        if layer is None or index is None or not layer.visible:
            return None
        return index.nearest(y, x, _REACH_PX / self.viewer.scene.camera.zoom)

    def show_cell(self, row: int) -> None:
        """Select a cell, and go to it."""
        if shapes := self.cells.shapes:
            self.cells.select_one(row)
            z = None if shapes.z is None else shapes.z[row]
            self.go_to(shapes.y[row], shapes.x[row], z, width=12 * shapes.typical_radius)

    def show_map(self, name: str) -> None:
        """Show one map. Cells lose their fill, which would blend with it into a false colour."""
        if self.cells.source is not None:
            self.cells.colour_by(None)
        for other in self.pictures.names("maps"):
            self.manager.set_visible(other, other == name)

    def follow_plane(self, event: Any = None) -> None:
        """Cut molecules and cells at the slider's plane."""
        z = self.z
        half = self.viewer.dims.range[-3].step / 2 if z is not None else 0
        self.molecules.cut((z - half, z + half) if z is not None and self.one_plane else None)
        self.cells.cut(z)
        self._on_view()

    def save(self) -> None:
        """Keep the view in the project, for when it is next opened."""
        settled = (
            self.is_attached
            and self._shown.stamps
            and self.manager.layers()
            and not self.is_overlaid
        )
        if settled and self.session.folder and self.session.is_saved:
            view_state.save(self.session.folder, self)

    def detach(self) -> None:
        """Leave the layers as they are, and stop listening to the viewer."""
        self.is_attached = False
        self._caption.stop()
        for emitter, slot in self._events:
            emitter.disconnect(slot)
        self.viewer.mouse_drag_callbacks.remove(self._on_press)
        self.pictures.close()
        self.viewer.canvas.overlays.text.visible = False

    def _make_gl_current(self) -> None:
        # Without this, removing a Labels layer that was painted on can crash the next draw.
        for canvas in self._dock.window().findChildren(QOpenGLWidget):
            canvas.makeCurrent()

    def _on_opened(self) -> None:
        self.pictures.close()
        self.manager.clear()
        self.shape_tool.stop()
        self._shown, self._region, self._extent = Snapshot(), None, None
        self.molecules.load(self._shown)
        self.cells.load(self._shown)
        self.manager.project = str(self.session.folder) if self.session.folder else None
        self._saved = view_state.restore_choices(self.session.folder, self)

    def _on_loaded(self, now: Snapshot) -> None:
        before, self._shown = self._shown, now
        self.manager.unit = now.unit
        if now.pictures is not before.pictures:
            self.pictures.show("raw", now.pictures)
        if now.masks is not before.masks:
            self.pictures.show("masks", default_view.mask_pictures(now))
        if now.maps is not before.maps:
            self.pictures.show("maps", now.maps)
        if now.cells is not before.cells:
            if not self._saved:
                default_view.choose_colours(self, before, now)
            self.cells.load(now)
        if now.index is not before.index:
            self.molecules.load(now)
        if now.spread is not before.spread:
            default_view.name_samples(self, now)
        self._show_region()
        if not self._saved:
            default_view.hide_superseded(self, before, now)
        canvas = self.viewer.canvas
        canvas.overlays.scale_bar.visible = True
        if canvas.background_color_override is None:
            # Fluorescence, and the colours chosen to go with it, want black in either theme.
            canvas.background_color_override = "black"
        self._frame()
        self.follow_plane()

    def _frame(self) -> None:
        """Bring the data into view if it is new, or has moved as it does with a new pixel size."""
        layers = list(self.manager.layers().values())
        if not layers:
            return
        before, self._extent = self._extent, self.viewer.layers.get_extent(layers).world[:, -2:]
        if before is not None and np.allclose(before, self._extent, atol=np.ptp(before, 0) / 3):
            return
        if not view_state.restore_camera(self._saved, self):
            self.viewer.reset_view(layers=layers)
            if self.viewer.dims.axis_labels[0] == "round":
                self.viewer.dims.set_current_step(0, 0)
        self._saved = {}

    def _show_region(self) -> None:
        region = self.session.recipe.region
        if region == self._region or not self._shown.stamps:
            return
        self._region = region
        self.manager.remove(REGION)
        if region:
            corners = np.reshape(region, (2, 2))
            options = {"data": [corners], "scale": (1.0, 1.0), "shape_type": "rectangle"}
            options |= {"face_color": "transparent", "edge_color": "#f0e442"}
            width = np.ptp(corners, axis=0).max() / 200
            layer = self.manager.put(REGION, "shapes", "marks", options | {"edge_width": width})
            layer.editable = False

    def _on_ndisplay(self, event: Any) -> None:
        """A flat picture of molecules makes no sense in 3D, where points take its place."""
        flat = self.viewer.dims.ndisplay == 2
        if self.molecules.index is None:
            return
        self.follow_plane()
        for name in (molecules.NAME, cells.NAME):
            self.manager.set_visible(name, flat)
        self.manager.remove(molecules.POINTS)
        self._points_caption = "" if flat else self.molecules.as_points(self.molecules.index.extent)

    def _on_cells(self) -> None:
        """Coloured cells take the place of maps, and a lone selected cell shows its molecules."""
        if self.cells.legend is not self._legend and self.cells.legend and not self._saved:
            for name in self.pictures.names("maps"):
                self.manager.set_visible(name, False)
        self._legend = self.cells.legend
        shapes, selected = self.cells.shapes, self.cells.selected
        if shapes is None or selected is None or selected.sum() > 1:
            self.molecules.mark_cell(None)
        else:
            row = int(selected.argmax())
            y, x, reach = shapes.y[row], shapes.x[row], 5 * shapes.radius[row]
            self.molecules.mark_cell(shapes.ids[row], (y - reach, x - reach, y + reach, x + reach))

    def _on_theme(self, event: Any) -> None:
        self.restyled.emit()

    def _on_layers(self, event: Any) -> None:
        if event.type in ("visible", "removed", "opacity", "contrast_limits", "colormap"):
            self._on_view()

    def _on_view(self, event: Any = None) -> None:
        coloured = self.cells.legend and getattr(self.manager.get(cells.NAME), "visible", False)
        self.molecules.fade_when_dense(bool(coloured))
        self._caption.start()
        self._autosave.start()

    def _write_caption(self) -> None:
        dims, images = self.viewer.dims, self._shown.images
        lines = [self.shape_tool.prompt, self._points_caption or self.molecules.caption(self.view)]
        if self.cells.legend and getattr(self.manager.get(cells.NAME), "visible", False):
            lines.append(f"Cells by {self.cells.legend.title}")
        channels = (self.manager.get(p.name) for p in self._shown.pictures if p.role == "signal")
        if images and dims.axis_labels[0] == "round" and any(c and c.visible for c in channels):
            lines.append(
                f"Round {images.rounds[min(dims.current_step[0], len(images.rounds) - 1)]}"
            )
        text = self.viewer.canvas.overlays.text
        text.text, text.font_size, text.visible = "\n".join(filter(None, lines)), 10, any(lines)

    def _on_press(self, viewer: Viewer, event: Any) -> Iterator[None]:
        """A click is a press and a release in one place, while no tool of napari's is in use."""
        start, place = np.array(event.pos), np.array(event.position[-2:]) - self.manager.offset[1:]
        mode = getattr(viewer.layers.selection.active, "mode", "pan_zoom")
        plain = event.button == 1 and mode == "pan_zoom" and viewer.dims.ndisplay == 2
        yield
        while event.type == "mouse_move":
            plain &= np.abs(event.pos - start).max() <= _CLICK_PX
            yield
        if plain:
            self.clicked.emit(*place.tolist())
