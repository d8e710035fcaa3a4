"""Opening a viewer with the dock."""

from __future__ import annotations

from os import PathLike
from pathlib import Path

import napari

from napari_stx.gui.dock import Dock


def dock_of(viewer: napari.Viewer) -> Dock:
    """The viewer's dock, which is added if it is not there."""
    holder, dock = viewer.window.add_plugin_dock_widget("napari-stx", "Workflow")
    holder.show()
    return dock


def view(project_folder: str | PathLike[str] | None = None) -> None:
    """Show a project, or data, in a new viewer, and return when its window is closed."""
    viewer = napari.Viewer(title="napari-stx")
    dock = dock_of(viewer)
    if project_folder is not None:
        dock.session.open([Path(project_folder)])
    napari.run()
