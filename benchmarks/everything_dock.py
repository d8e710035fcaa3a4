"""The dock's main actions in a real viewer, for everything.py. The last line printed is JSON.

Each is timed until the dock is idle again. The canvas is not repainted, since without a graphics
card that would outweigh all else.
"""

import json
import os
import shutil
import sys
import time
from functools import partial
from pathlib import Path

from common import measure

os.environ["NAPARI_CONFIG"] = ""


class Driver:
    def __init__(self):
        self.rows = {}
        self.time("start napari", self._start_napari)
        self.time("open the dock", self._open_dock)

    def _start_napari(self):
        import napari

        self.viewer, self.dock = napari.Viewer(), None
        self.viewer.window.resize(1400, 900)

    def _open_dock(self):
        from napari_stx.gui.app import dock_of

        self.dock = dock_of(self.viewer)
        self.session, self.scene = self.dock.session, self.dock.scene
        self.session.notified.connect(lambda text, is_error: is_error and self._fail(text))

    def _fail(self, text):
        print(text, file=sys.stderr, flush=True)
        os._exit(1)

    def _wait(self):
        from qtpy.QtWidgets import QApplication

        for _ in range(2):
            QApplication.processEvents()
            if self.dock:
                self.dock.window().setUpdatesEnabled(False)
                self.viewer.window._qt_viewer.canvas.on_draw(None)  # chooses the layers' levels
            while self.dock and not self.dock.is_idle:
                time.sleep(0.005)
                QApplication.processEvents()

    def time(self, name, action, *arguments):
        _, wall, cpu, peak = measure(lambda: (action(*arguments), self._wait()))
        self.rows[name] = {"wall s": wall, "CPU s": cpu, "peak MB": peak * 1e9 / 2**20}

    def look_around(self):
        top, left, bottom, right = self.scene.view
        y, x, width = (top + bottom) / 2, (left + right) / 2, (bottom - top) / 8
        self.time("zoom in", partial(self.scene.go_to, y, x, width=width))
        self.time("pan", self.scene.go_to, y + width, x)
        self.time("zoom out", self.viewer.reset_view)

    def explore(self, out):
        from napari_stx.gui.layers.colouring import ColourBy
        from napari_stx.gui.panels.export_bar import export

        gene = self.scene.molecules.index.genes[0]
        self.time("change gene", self.scene.molecules.choose, [gene])
        self.time("recolour", self.scene.cells.colour_by, ColourBy("gene", gene))
        for name in ("genes", "cells", "results"):
            self.time(f"{name} tab", self.dock.tabs.setCurrentWidget, getattr(self.dock, name))
        self.time("an analysis", self.session.apply, "neighbourhood_enrichment", "timed")
        self.time("export", export, self.session, out)


def main(kind, folder, project):
    user = Driver()
    if kind != "tissue":
        data = project.with_name("data")  # so that its project is a new one
        shutil.copytree(folder / "data", data, copy_function=os.link)
        user.time("drop", user.session.open, [data])
    if kind == "barcodes":
        user.time("Run", user.session.run)
    user.time("open project", user.session.open, [project])
    user.look_around()
    if kind != "slide":
        user.explore(project.with_name("export"))
    user.viewer.close()
    print(json.dumps(user.rows))


if __name__ == "__main__":
    main(sys.argv[1], *map(Path, sys.argv[2:]))
