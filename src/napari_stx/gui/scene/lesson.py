"""The layers on which a lesson is corrected, and the tools that correct it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from psygnal import Signal

from napari_stx.gui.scene.scene import Scene
from napari_stx.model.raster import Raster
from napari_stx.pipeline.lessons import Lesson

NAME, _EDGE = "Your corrections", "Edge of the region"
STROKES = {"background": 1, "inside": 2, "border": 3}
_STROKE_COLOURS = {None: "transparent", 0: "transparent", 1: "#56b4e9", 2: "#f0e442", 3: "#ff5fa2"}
_MODES = {"": "pan_zoom", "remove": "pan_zoom", "add": "add", "erase": "erase", "delete": "fill"}
_SPOT_PX, _SPOT_PLANES = 7, 6


class LessonLayers:
    """While a lesson is open, only its images and its marks are on show."""

    changed = Signal()

    def __init__(self, scene: Scene) -> None:
        self._scene, self._manager = scene, scene.manager
        self._opened: Lesson | None = None
        self._layer: Any = None
        self._hidden: list[str] = []
        self._pictures: list[str] = []
        self._last_label = 1
        self.tool = ""

    @property
    def is_open(self) -> bool:
        return self._opened is not None

    @property
    def lesson(self) -> Lesson | None:
        """As it has been corrected, even if the user has since deleted its layer."""
        if (lesson := self._opened) is None:
            return None
        marks = np.array(self._layer.data)
        if lesson.subject == "spots":
            marks = np.c_[np.zeros((len(marks), 3 - marks.shape[1])), marks]
            marks = marks * _steps(lesson) + (0, *lesson.region[:2])
        return replace(lesson, marks=marks)

    def open(self, lesson: Lesson, pictures: Mapping[str, Raster]) -> None:
        """Show a lesson over pictures that are in memory."""
        self.close()
        manager, viewer = self._manager, self._scene.viewer
        viewer.dims.ndisplay = 2
        self._scene.is_overlaid = True
        self._hidden = [name for name, layer in manager.layers().items() if layer.visible]
        for name in self._hidden:
            manager.set_visible(name, False)
        self._pictures = [f"Region: {name.replace('_', ' ')}" for name in pictures]
        colormaps = ["gray"] if len(pictures) == 1 else ["bop blue", "gray"]
        for name, picture, colours in zip(
            self._pictures, pictures.values(), colormaps, strict=True
        ):
            place: dict[str, Any] = {"scale": picture.scale, "translate": picture.translate}
            style = {"colormap": colours, "blending": "additive", **_contrast(picture.data)}
            style["projection_mode"] = "none"
            manager.put(name, "image", "marks", {"data": picture.data, **place, **style})
        corners = np.reshape(lesson.region, (2, 2)) - lesson.pixel_um / 2
        width = np.ptp(corners, axis=0).max()
        edge = {"face_color": "transparent", "edge_color": "gray", "edge_width": width / 300}
        manager.annotate(_EDGE, "shapes", [corners], shape_type="rectangle", **edge)
        is_spots = lesson.subject == "spots"
        self._layer = (self._points if is_spots else self._labels)(lesson, place)
        self._layer.editable, self._layer.visible, self._opened = True, True, lesson
        self.choose("")
        self._scene.go_to(*corners.mean(0), width=1.05 * width)

    def close(self) -> None:
        if self._opened is not None:
            self._opened, self._layer, self.tool = None, None, ""
            self._thicken(0)
            self._manager.remove(NAME, _EDGE, *self._pictures)
            for name in self._hidden:
                self._manager.set_visible(name)
            self._scene.is_overlaid = False

    def choose(self, tool: str) -> None:
        """Take up a tool; with "", dragging moves the view."""
        self.tool, layer = tool, self._manager.get(NAME)
        if layer is None or self._opened is None:
            return
        self._scene.viewer.layers.selection.active = layer
        layer.mode = _MODES.get(tool, "paint")
        if self._opened.subject != "spots":
            layer.n_edit_dimensions = layer.ndim if tool == "delete" else 2
            layer.selected_label = STROKES.get(tool, 0 if tool == "delete" else self._last_label)

    def click(self, y: float, x: float) -> None:
        """Remove the spot under the pointer, if that is the tool."""
        lesson, z = self.lesson, self._scene.z
        if self.tool == "remove" and lesson and lesson.count:
            gaps = (lesson.marks - (z or 0, y, x)) / _steps(lesson)
            distance = np.linalg.norm(gaps[:, z is None :], axis=1)
            if distance.min() < _SPOT_PX * 0.7:
                self._layer.remove([int(distance.argmin())])

    def _points(self, lesson: Lesson, place: dict[str, Any]) -> Any:
        ndim = len(place["scale"])
        points = ((lesson.marks - (0, *lesson.region[:2])) / _steps(lesson))[:, -ndim:]
        style = {"face_color": "transparent", "border_color": "#f0e442", "border_width": 0.08}
        options = {"data": points, "ndim": ndim, "size": _SPOT_PX, **style, **place}
        options["projection_mode"] = "rescale_linear"
        layer = self._manager.put(NAME, "points", "marks", options)
        if ndim == 3:  # a spot that is marked in the next plane must not look unmarked in this one
            self._thicken(_SPOT_PLANES * lesson.plane_um)
        layer.events.data.connect(lambda _: self.changed.emit())
        return layer

    def _thicken(self, depth: float) -> None:
        dims = self._scene.viewer.dims
        if dims.ndim > 2:
            dims.thickness = (*dims.thickness[:-3], depth, *dims.thickness[-2:])

    def _labels(self, lesson: Lesson, place: dict[str, Any]) -> Any:
        strokes = {"colormap": _STROKE_COLOURS, "opacity": 0.7}
        style = strokes if lesson.subject == "cells" else {"opacity": 1.0, "contour": 1}
        options = {"data": lesson.marks.astype(np.int32), **place, **style}
        layer = self._manager.put(NAME, "labels", "marks", options)
        layer.brush_size, layer.contiguous = max(2, max(lesson.marks.shape[-2:]) // 90), False
        self._last_label = int(lesson.marks.max()) + 1
        layer.mouse_drag_callbacks.insert(0, self._on_stroke)
        # Undoing announces no painting, but it does redraw.
        for event in (layer.events.paint, layer.events.set_data, layer.events.labels_update):
            event.connect(lambda _: self.changed.emit())
        return layer

    def _on_stroke(self, layer: Any, event: Any) -> Iterator[None]:
        """Choose the nucleus that a stroke paints, and afterwards fill what it has enclosed."""
        from scipy.ndimage import binary_fill_holes

        if self.tool not in ("new", "extend") or layer.mode != "paint":
            return
        place = np.rint(layer.world_to_data(event.position)).astype(int)
        place = tuple(place.clip(0, np.subtract(layer.data.shape, 1)))
        if self.tool == "new" or layer.data[place] > 0:
            self._last_label = int(
                layer.data.max() + 1 if self.tool == "new" else layer.data[place]
            )
        layer.selected_label = self._last_label
        yield
        while event.type == "mouse_move":
            yield
        painted = layer.data[place[:-2]] == self._last_label
        y, x = np.nonzero(binary_fill_holes(painted) & ~painted)
        if len(y):
            planes = (np.full(len(y), plane) for plane in place[:-2])
            layer.data_setitem((*planes, y, x), self._last_label)


def _steps(lesson: Lesson) -> np.ndarray:
    return np.array([lesson.plane_um, lesson.pixel_um, lesson.pixel_um])


def _contrast(pixels: np.ndarray) -> dict[str, Any]:
    known = pixels[np.isfinite(pixels)]
    low, high = np.percentile(known, (2, 99.9)).tolist() if known.size else (0, 1)
    return {"contrast_limits": (low, high if high > low else low + 1)}
