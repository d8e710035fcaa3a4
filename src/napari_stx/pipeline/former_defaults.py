"""Keeping the methods that were automatic when a project was made.

Recipes of formats 1 and 2 do not say what "automatic" meant, but their projects' results do.
"""

from __future__ import annotations

import functools
import json
from dataclasses import replace
from pathlib import Path

from napari_stx.pipeline.recipe import FORMER_DEFAULTS, Recipe, read_recipe
from napari_stx.pipeline.store import INDEX, SAMPLES


def stored_recipe(path: Path) -> Recipe:
    """A recipe, with the former defaults that made the results beside it, or their study's."""
    (recipe, is_older), folder = read_recipe(path), path.absolute().parent
    if not is_older or not (folder / INDEX).is_file():
        return recipe
    study = folder.parents[1] if folder.parent.name == SAMPLES else folder
    changed = (study / INDEX).stat().st_mtime_ns if (study / INDEX).is_file() else None
    kept = {}
    for stage, former in FORMER_DEFAULTS.items():
        own = method_used(folder, stage)
        if own == former or (not own and changed and _any_sample_used(study, stage, changed)):
            kept[stage] = former
    return replace(recipe, former_defaults=kept)


def method_used(folder: Path, stage: str) -> str:
    """What made a project's result of a stage, or "" if it has none that can be read."""
    try:
        return json.loads((folder / INDEX).read_bytes())["steps"][stage].partition("-")[0]
    except (OSError, ValueError, LookupError, TypeError):
        return ""


@functools.lru_cache  # each of a study's samples asks
def _any_sample_used(study: Path, stage: str, changed: int) -> bool:
    samples = study.glob(f"{SAMPLES}/[!.]*")
    return any(method_used(sample, stage) == FORMER_DEFAULTS[stage] for sample in samples)
