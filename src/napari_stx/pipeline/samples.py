"""The samples of a study: their names, and the folders of their own projects."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from napari_stx.model.errors import InputError
from napari_stx.pipeline.recipe import Recipe

FOLDER = "samples"
"""Of a project: it holds each sample's own project."""


def sample_names(paths: Sequence[Path]) -> list[str]:
    """Each path's last part, or the last in which they all differ: a and b for a/raw and b/raw."""
    for depth in range(1, min(len(path.parts) for path in paths)):
        names = [
            path.stem if depth == 1 and path.is_file() else path.parts[-depth] for path in paths
        ]
        if len({name.lower() for name in names}) == len(paths):
            return names
    raise InputError(
        f"The samples {', '.join(map(str, paths))} need names that differ: rename one."
    )


def members(folder: Path, recipe: Recipe) -> dict[str, tuple[Path, Recipe]]:
    """Each sample's folder and recipe, if there are several."""
    names = sample_names(recipe.data) if len(recipe.data) > 1 else []
    return {
        name: (folder / FOLDER / name, replace(recipe, data=(path,), analyses={}))
        for name, path in zip(names, recipe.data, strict=False)
    }


def renumbered(shapes: Mapping[str, pd.Series | None], cells: Any) -> pd.Series | None:
    """Each sample's shapes under the ids of the joined cells; None if no sample has any."""
    owners, parts = cells.obs["sample"].astype(str).str.partition("/")[0], []
    for name, own in shapes.items():
        if own is not None:
            ids = cells.obs[owners == name].set_index("sample_cell_id")["cell_id"]
            known = own[own.index.isin(ids.index)]
            parts.append(known.set_axis(ids[known.index].to_numpy()))
    return pd.concat(parts) if parts else None
