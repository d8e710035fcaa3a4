"""Judging the registration: residuals by tile and round, and two rounds laid over each other."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from qtpy.QtWidgets import QCheckBox

from napari_stx.gui.layers.pictures import Picture, mosaic_picture
from napari_stx.gui.panels.panel import Panel
from napari_stx.gui.panels.plot import Plot
from napari_stx.gui.scene.scene import Scene
from napari_stx.gui.widgets import ComboBox, Label, column, labelled, row, scrolling
from napari_stx.model.experiment import Experiment, Tile
from napari_stx.model.tile_overviews import TileOverviews
from napari_stx.report.figures.quality import residuals_figure, seams_figure
from napari_stx.report.palette import HIGHLIGHT

ARROWS = "Residuals"
GREEN, MAGENTA = "Overlay, green", "Overlay, magenta"
_SPOTS = "all spots"
_MAGNIFIED = 100


class RegistrationPanel(Panel):
    """The overlay and the arrows last only while this tab is on show."""

    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._images: Experiment | None = None
        self._hidden: list[str] = []
        self.plot, self.seams, self.facts = Plot(scene), Plot(scene), Label(tone="quiet")
        self.plot.clicked.connect(self._on_click)
        self.first, self.second, self.channel, self.when = (ComboBox() for _ in range(4))
        self.when.set_items(("after registration", "before registration"))
        self.overlay = QCheckBox("Overlay two rounds: white is aligned")
        self.arrows = QCheckBox(f"Arrows of what remains, {_MAGNIFIED} times too long")
        for choice in (self.first, self.second, self.channel, self.when):
            choice.activated.connect(lambda _: self.update_layers(overlay=True))
        for box in (self.overlay, self.arrows):
            box.clicked.connect(lambda _: self.update_layers())
        rounds = row(labelled("Green", self.first), labelled("Magenta", self.second))
        overlay = column(self.overlay, rounds, labelled("Show", self.channel, self.when))
        page = column(self.plot, self.facts, overlay, self.arrows, self.seams, None)
        self.set_content(scrolling(page))
        self.session.switching.connect(self.on_leave)

    def placeholder(self) -> str:
        return "" if self.snapshot.images else "There are no raw images to align."

    def refresh(self) -> None:
        images, calls = self.snapshot.images, self.snapshot.calls
        assert images is not None
        self.seams.setVisible(calls is not None and len(images.tiles) > 1)
        if not self.seams.isHidden():
            self.seams.show_figure(lambda: seams_figure(calls, images))
        if images is self._images:
            return
        self._images = images
        rounds = list(dict.fromkeys([*images.rounds, *(image.round for image in images.images)]))
        for choice in (self.first, self.second):
            choice.set_items(rounds)
        if self.first.currentIndex() == self.second.currentIndex():
            self.second.setCurrentIndex(min(1, len(rounds) - 1))
        self.channel.set_items(dict.fromkeys([_SPOTS, *(image.channel for image in images.images)]))
        self.facts.set_text("Click a square to go to that tile and round.", "quiet")
        self.plot.show_figure(lambda: residuals_figure(images))
        self.update_layers()

    def visit(self, tile_at: int, round_at: int) -> None:
        """Go to a tile, and lay a round over the first."""
        images = self._images
        assert images is not None
        tile, name = images.tiles[tile_at], images.rounds[round_at]
        y, x = (np.array(tile.origin) + np.array(tile.shape) / 2) * images.pixel_um
        self.scene.go_to(y, x, width=1.05 * max(tile.shape) * images.pixel_um)
        warps = [warp for image, warp in tile.warps.items() if image.round == name]
        known = [warp.residual_px for warp in warps if np.isfinite(warp.residual_px)]
        flags = [flag for flag in dict.fromkeys([tile.flag, *(w.flag for w in warps)]) if flag]
        found = f"at worst {max(known):.2f} px apart" if known else "not measured"
        text = "; ".join([f"Tile {tile.name}, round {name}: {found}", *_focus(tile, name), *flags])
        self.facts.set_text(f"{text}.", "warning" if flags else "")
        if self.scene.viewer.dims.axis_labels[0] == "round":
            self.scene.viewer.dims.set_current_step(0, round_at)
        self.second.setCurrentText(name)
        if self.first.currentText() == name:
            self.first.setCurrentIndex(int(round_at == 0 and self.first.count() > 1))
        self.update_layers(overlay=True)

    def update_layers(self, *, overlay: bool = False) -> None:
        images, manager = self._images, self.scene.manager
        self.overlay.setChecked(overlay or self.overlay.isChecked())
        manager.remove(ARROWS)
        if images is not None and self.arrows.isChecked():
            width = max(images.tiles[0].shape) * images.pixel_um / 250
            style = {"edge_color": HIGHLIGHT, "edge_width": width, "vector_style": "arrow"}
            manager.annotate(ARROWS, "vectors", _arrows(images, self.second.currentText()), **style)
        if images is None or not self.overlay.isChecked():
            self._show_overlay([])
            return
        if self.when.currentIndex() == 1:
            images = replace(images, tiles=tuple(replace(t, warps={}) for t in images.tiles))
        rounds = self.first.currentText(), self.second.currentText()
        make = partial(
            _overlay, images, self.snapshot.overviews, rounds, self.channel.currentText()
        )
        self.session.side_worker.submit(make, self._show_overlay, key="overlay")

    def on_leave(self) -> None:
        if self.scene.is_attached and (self.overlay.isChecked() or self.arrows.isChecked()):
            self.overlay.setChecked(False)
            self.arrows.setChecked(False)
            self.update_layers()

    def _show_overlay(self, pictures: list[Picture]) -> None:
        manager, pictures = self.scene.manager, pictures if self.overlay.isChecked() else []
        self.scene.pictures.show("overlay", pictures)
        for picture in pictures:
            manager.layers()[picture.name].contrast_limits = picture.options["contrast_limits"]
        if pictures:
            others = (k for k, v in manager.layers().items() if v.visible)
            self._hidden += [name for name in others if name not in (GREEN, MAGENTA, ARROWS)]
        for name in self._hidden:
            manager.set_visible(name, not pictures)
        self.scene.is_overlaid = bool(pictures)
        self._hidden = self._hidden if pictures else []

    def _on_click(self, event: Any) -> None:
        images, figure = self._images, self.plot.figure
        if images and figure and event.inaxes is figure.axes[0] and event.inaxes.images:
            tile, cycle = round(event.ydata), round(event.xdata)
            if 0 <= tile < len(images.tiles) and 0 <= cycle < len(images.rounds):
                self.visit(tile, cycle)


def _focus(tile: Tile, cycle: str) -> list[str]:
    """What was corrected along z in a round's spots."""
    warps = [w for i, w in tile.warps.items() if i.round == cycle and i.role == "signal"]
    if not any(warp.dz or any(warp.tilt) for warp in warps):
        return []
    shifts, tilts = np.transpose([warp.focus(tile.shape) for warp in warps])
    span = dict.fromkeys(f"{round(shift, 1) + 0:+.1f}" for shift in (shifts.min(), shifts.max()))
    text = f"corrected for a focus shift of {' to '.join(span)} planes"
    return [text + f" and a tilt of {tilts.max():.1f} planes across the tile" * bool(tilts.any())]


def _overlay(
    images: Experiment, overviews: TileOverviews, rounds: tuple[str, str], channel: str
) -> list[Picture]:
    pictures = []
    for name, cycle, colormap in zip((GREEN, MAGENTA), rounds, ("green", "magenta"), strict=True):
        spots = (image for image in images.images if image.role in ("signal", "anchor"))
        chosen = spots if channel == _SPOTS else (i for i in images.images if i.channel == channel)
        wanted = [image for image in chosen if image.round == cycle]
        if wanted:
            pictures.append(
                mosaic_picture(name, images, wanted, overviews, merged=True, colormap=colormap)
            )
    return pictures


def _arrows(images: Experiment, cycle: str) -> np.ndarray:
    found = [np.zeros((0, 4))]
    for tile in images.tiles:
        for image, warp in tile.warps.items():
            if image.round == cycle:
                found.append(warp.arrows * (1, 1, _MAGNIFIED, _MAGNIFIED) + (*tile.origin, 0, 0))
    vectors = np.concatenate(found)
    return vectors[np.isfinite(vectors).all(1)].reshape(-1, 2, 2) * images.pixel_um
