"""Keeping the recipe that the dock edits in step with the project's, which runs also change."""

from __future__ import annotations

from dataclasses import replace

from napari_stx.model.parameters import Hint
from napari_stx.pipeline.recipe import Recipe
from napari_stx.pipeline.steps import OPEN
from napari_stx.pipeline.study import free_name


class RecipeEdits:
    """The user's changes. Only they pass to the project, so no old recipe replaces a newer one."""

    def __init__(self) -> None:
        self._changes: list[tuple[Recipe, Recipe]] = []
        self.handed = 0
        """How many the project has had."""

    def add(self, before: Recipe, after: Recipe) -> None:
        self._changes.append((before, after))

    def hand_to(self, recipe: Recipe) -> Recipe:
        """The project's recipe with the changes that it lacks. Call it on the project's thread."""
        start, self.handed = self.handed, len(self._changes)
        return self.replayed(recipe, start, self.handed)

    def replayed(self, recipe: Recipe, start: int, stop: int | None = None) -> Recipe:
        for before, after in self._changes[start:stop]:
            recipe = after if recipe == before else after.merged(before, recipe)
            if list(after.analyses) != list(before.analyses):
                first = {k: recipe.analyses[k] for k in after.analyses if k in recipe.analyses}
                recipe = replace(recipe, analyses=first | dict(recipe.analyses))
        return recipe


def with_methods_of(recipe: Recipe, loaded: Recipe) -> Recipe:
    """`loaded` for the data of `recipe`, which keeps its samples and the names given to its cells.

    If `loaded` was made for other data, so does all else that is of one slide, such as its masks.
    """
    new = loaded.for_data(recipe.data)
    if set(loaded.data) != set(recipe.data):
        own = {
            name: value
            for name, value in recipe.step("open").parameters.items()
            if name in OPEN.parameters and Hint.OF_SLIDE in OPEN.parameters[name].hints
        }
        new = new.with_parameters("open", **own | dict(new.step("open").parameters))
        new = replace(new, samples=recipe.samples, accept=(*recipe.accept, *new.accept))
    analyses, kept = dict(new.analyses), list[str]()
    for name, step in reversed(list(recipe.analyses.items())):
        if step.is_by_hand or any(recipe.analyses[other].takes([name]) for other in kept):
            kept.insert(0, name)
    for name in kept:
        step = recipe.analyses[name]
        if step.is_by_hand and analyses.get(name, step) != step:
            analyses[free_name(name, [*analyses, *kept])] = analyses.pop(name)
        analyses.setdefault(name, step)
    named = {**new.named, **recipe.named}
    new = replace(new, former_defaults={**recipe.former_defaults, **new.former_defaults})
    return replace(new, samples=new.samples or recipe.samples, analyses=analyses, named=named)
