"""Telling whether a project has gone on from the methods that were automatic when it was made."""

from __future__ import annotations

import json
from pathlib import Path

from napari_stx.pipeline.recipe import Recipe
from napari_stx.pipeline.store import INDEX

stored_recipe = Recipe.load


def method_used(folder: Path, stage: str) -> str:
    """What made a project's result of a stage, or "" if it has none that can be read."""
    try:
        return json.loads((folder / INDEX).read_bytes())["steps"][stage].partition("-")[0]
    except (OSError, ValueError, LookupError, TypeError):
        return ""
