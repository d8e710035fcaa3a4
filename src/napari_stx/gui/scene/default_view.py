"""What is shown, and what steps back, when new results arrive."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from napari_stx.gui.layers.colouring import Source, label_columns
from napari_stx.gui.layers.pictures import Picture, labels_picture
from napari_stx.gui.scene import cells
from napari_stx.gui.scene.links import source_of
from napari_stx.gui.snapshot import Snapshot

if TYPE_CHECKING:
    import pandas as pd
    from anndata import AnnData

    from napari_stx.gui.scene.scene import Scene

SAMPLES = "Sample names"


def choose_colours(scene: Scene, before: Snapshot, now: Snapshot) -> None:
    """A new grouping of cells, or else a new value for each, is shown as soon as it is made."""
    if now.cells is None:
        return
    known = label_columns(before.cells) if before.cells is not None else []
    new = [name for name in label_columns(now.cells) if name not in known]
    latest = [name for name in scene.session.recipe.analyses if name in new][-1:]
    new = (
        latest
        or [name for name in new if name in now.results]
        or [name for name in new if now.cells.obs[name].nunique() > 1 and now.calls is None]
    )
    made = (name for name in scene.session.recipe.analyses if name not in before.results)
    values = [one for name in made if (one := source_of(name, now.results.get(name)))]
    if values and before.cells is not None and not new:
        scene.cells.source = values[0]
    if new:
        scene.cells.source = Source("obs", min(new, key=lambda name: name == "sample"))
    if before.cells is None:
        scene.cells.fill = 0.3 if now.calls is not None else 0.85


def hide_superseded(scene: Scene, before: Snapshot, now: Snapshot) -> None:
    """Hide what a new result supersedes."""
    if now.calls is not None and before.calls is None:
        stained = any(picture.role == "nuclei" for picture in now.pictures)
        for picture in now.pictures if stained else ():
            if picture.role == "signal":
                scene.manager.set_visible(picture.name, False)
    if now.cells is not None and before.cells is None:
        for name in scene.pictures.names("masks"):
            scene.manager.set_visible(name, False)
            if scene.viewer.layers.selection.active is scene.manager.get(name):
                scene.viewer.layers.selection.active = scene.manager.get(cells.NAME)
    old = {picture.name for picture in before.maps}
    if new := [picture.name for picture in now.maps if picture.name not in old]:
        scene.show_map(new[0])


def name_samples(scene: Scene, now: Snapshot) -> None:
    """Write each sample's name above it, if they are side by side."""
    scene.manager.remove(SAMPLES)
    if spread := now.spread:
        left, top, right, bottom = spread.boxes.T
        text = {"string": "name", "color": "white", "size": 10, "anchor": "center"}
        options = {
            "data": np.c_[top - 0.07 * max(*(right - left), *(bottom - top)), (left + right) / 2],
            "scale": (1.0, 1.0),
            "features": {"name": _captions(spread.names, now.cells)},
            "face_color": "transparent",
            "border_width": 0,
        }
        scene.manager.put(SAMPLES, "points", "marks", options | {"text": text}).editable = False


def _captions(samples: pd.Index, cells: AnnData | None) -> list[str]:
    """Each sample's name, with its group if a column of the cells puts samples into groups."""
    if cells is not None and "sample" in cells.obs:
        for name in cells.obs.select_dtypes("category").columns.drop("sample", errors="ignore"):
            if 1 < len(cells.obs[name].cat.categories) < len(samples):
                pairs = cells.obs[["sample", name]].drop_duplicates().astype(str).to_numpy()
                if len(groups := dict(pairs)) == len(pairs) == len(samples):
                    return [f"{sample}: {groups.get(sample)}" for sample in samples]
    return list(samples)


def mask_pictures(snapshot: Snapshot) -> Iterator[Picture]:
    masks = snapshot.masks
    if masks and masks.cells:
        yield labels_picture("Cell masks", masks.cells, opacity=0.5, visible=snapshot.cells is None)
    if masks and masks.nuclei:
        yield labels_picture("Nucleus masks", masks.nuclei, opacity=1.0, contour=2)
