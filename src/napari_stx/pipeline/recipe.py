"""The recipe: which data, and each step's method and parameters. It is plain YAML."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

import yaml
from pydantic_core import to_jsonable_python

from napari_stx.methods.registry import STAGES
from napari_stx.model.atomic import replacing
from napari_stx.model.errors import InputError
from napari_stx.model.experiment import Region
from napari_stx.model.parameters import Hint, as_names
from napari_stx.pipeline.steps import OPEN, candidates, files_named, results_named

FORMAT = 1
MAX_BYTES = 20 * 2**20
MAX_DEPTH = 20

_NAME = re.compile(r"\w[\w+-]{0,59}")
_RESERVED = {*STAGES, "molecules", "cells", "nuclei", "spatial", "cell_id", "sample", "region"}


@dataclass(frozen=True)
class Step:
    """A method (None for the one that suits the data), and any parameters that are set."""

    method: str | None = None
    parameters: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        plain = to_jsonable_python(dict(self.parameters), fallback=lambda value: value.tolist())
        object.__setattr__(self, "parameters", plain)

    def with_absolute_paths(self, stage: str, folder: Path = Path()) -> Step:
        """A copy in which files that are named relative to `folder` have their whole paths."""
        files = files_named(stage, self.method, self.parameters, folder)
        return replace(self, parameters={**self.parameters, **files}) if files else self


def _first_analyses() -> dict[str, Step]:
    return {"leiden": Step("leiden"), "moran": Step("moran")}


@dataclass(frozen=True)
class Recipe:
    """Everything needed to repeat a run."""

    data: tuple[Path, ...] = ()
    """One path, or one for each sample."""
    stages: Mapping[str, Step] = field(default_factory=dict)
    """The steps from open to assign, by stage. Those left out are default."""
    analyses: Mapping[str, Step] = field(default_factory=_first_analyses)
    """By the name of their result, in the order that they run."""
    region: Region | None = None
    accept: tuple[str, ...] = ()
    """The checks that must not stop the run."""

    def __post_init__(self) -> None:
        paths = [self.data] if isinstance(self.data, str | PathLike) else self.data
        object.__setattr__(self, "data", tuple(Path(p).expanduser().resolve() for p in paths))
        object.__setattr__(self, "accept", tuple(as_names(self.accept)))
        _check_names(self.analyses)
        stages = {
            k: step.with_absolute_paths(k) for k, step in self.stages.items() if step != Step()
        }
        analyses = {k: step.with_absolute_paths("analyse") for k, step in self.analyses.items()}
        object.__setattr__(self, "stages", stages)
        object.__setattr__(self, "analyses", analyses)
        if self.region is not None:
            object.__setattr__(self, "region", _as_region(self.region))

    def step(self, name: str) -> Step:
        """A stage's step, or an analysis by the name of its result."""
        return self.analyses.get(name) or self.stages.get(name) or Step()

    def with_step(self, name: str, step: Step) -> Recipe:
        """A copy with a stage's step, or the analysis of this name, set or added."""
        if name in STAGES[:-1]:
            return replace(self, stages={**self.stages, name: step})
        return self.with_analysis(name, step)

    def with_analysis(self, name: str, step: Step) -> Recipe:
        """A copy with an analysis set or added. It goes after any that its parameters name."""
        analyses, moved = {**self.analyses, name: step}, [name]
        later = list(analyses)[list(analyses).index(name) + 1 :]
        for other in later:
            if _takes(analyses[other], moved):
                moved.append(other)
        if _takes(step, [other for other in later if other not in moved]):
            analyses |= {key: analyses.pop(key) for key in moved}
        return replace(self, analyses=analyses)

    def with_parameters(self, name: str, /, **parameters: Any) -> Recipe:
        """A copy with some of a step's parameters changed."""
        step = self.step(name)
        return self.with_step(name, Step(step.method, {**step.parameters, **parameters}))

    def without(self, name: str) -> Recipe:
        """A copy that lacks an analysis."""
        return replace(self, analyses={k: v for k, v in self.analyses.items() if k != name})

    def for_data(self, data: Any) -> Recipe:
        """A copy for this data. Another slide's masks, positions and region do not carry over."""
        moved = replace(self, data=data)
        if moved.data == self.data or not self.data:
            return moved
        own = {name for name, one in OPEN.parameters.items() if Hint.OF_SLIDE in one.hints}
        kept = {k: v for k, v in self.step("open").parameters.items() if k not in own}
        return replace(moved, region=None, accept=()).with_step("open", Step(parameters=kept))

    def to_yaml(self) -> str:
        """The text of a recipe file."""
        data = [str(one) for one in self.data]
        document: dict[str, Any] = {"format": FORMAT, "data": data[0] if len(data) == 1 else data}
        if self.region:
            document["region"] = list(self.region)
        if self.accept:
            document["accept"] = list(self.accept)
        document |= {stage: _entry(self.step(stage)) for stage in STAGES[:-1]}
        document["analyse"] = {name: _entry(step) for name, step in self.analyses.items()}
        return yaml.safe_dump(document, sort_keys=False, allow_unicode=True)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the recipe as YAML."""
        with replacing(Path(path)) as target:
            target.write_text(self.to_yaml(), "utf-8")

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Recipe:
        """Read a recipe. Nothing in it is ever run as code."""
        path = Path(path)
        try:
            return _from_document(_read_yaml(path), path.parent)
        except InputError as error:
            raise InputError(f"In the recipe {path}: {error}") from None


def _takes(step: Step, analyses: list[str]) -> bool:
    methods = candidates("analyse", step.method) if analyses and step.method else ()
    return any(results_named(method, step.parameters, analyses) for method in methods)


def _check_names(analyses: Mapping[str, Step]) -> None:
    seen = set()
    for name, step in analyses.items():
        if not _NAME.fullmatch(name) or name.lower() in _RESERVED:
            raise InputError(
                f"A result cannot be named {name!r}: use up to 60 letters, digits, _, + or -, "
                f"and none of {', '.join(sorted(_RESERVED))}."
            )
        if name.lower() in seen:
            raise InputError(f"Two results are named {name!r} but for letter case: rename one.")
        if step.method is None:
            raise InputError(f"The analysis {name!r} has no method: name one.")
        seen.add(name.lower())


def _as_region(values: Any) -> Region:
    try:
        top, left, bottom, right = map(float, values)
        if top < bottom and left < right:
            return top, left, bottom, right
    except (TypeError, ValueError):
        pass
    raise InputError(f"The region cannot be {values!r}: give top, left, bottom and right.")


def _entry(step: Step) -> dict[str, Any]:
    return ({"method": step.method} if step.method else {}) | dict(step.parameters)


def _read_yaml(path: Path) -> Any:
    if not path.is_file():
        raise InputError("there is no such file; check the path.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"it is over {MAX_BYTES // 2**20} MB, so it is no recipe; check the path.")
    text, depth = path.read_bytes(), 0
    try:
        for event in yaml.parse(text, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH or isinstance(event, yaml.AliasEvent):
                raise InputError(f"it has an alias or over {MAX_DEPTH} levels; write values out.")
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise InputError(f"it is not plain YAML ({' '.join(str(error).split())}).") from None


def _mapping(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise InputError(f"{what} must be lines of 'name: value'.")
    return {str(key): item for key, item in (value or {}).items()}


def _step(entry: Any, stage: str, folder: Path, name: str | None = None) -> Step:
    parameters = _mapping({"method": entry} if isinstance(entry, str) else entry, name or stage)
    parameters = {key.replace("-", "_"): value for key, value in parameters.items()}
    chosen = parameters.pop("method", name)
    return Step(chosen and str(chosen), parameters).with_absolute_paths(stage, folder)


def _from_document(document: Any, folder: Path) -> Recipe:
    entries = {key.lower(): value for key, value in _mapping(document, "it").items()}
    if entries.get("format", FORMAT) != FORMAT:
        raise InputError(f"its format is {entries['format']}, not {FORMAT}; upgrade napari-stx.")
    known = ("format", "data", "region", "accept", *STAGES)
    for key in entries.keys() - known:
        raise InputError(f"{key!r} is none of {', '.join(known)}; correct or remove it.")
    data = entries.get("data") or []
    paths = [folder / Path(str(p)).expanduser() for p in (data if type(data) is list else [data])]
    stages = {stage: _step(entries.get(stage), stage, folder) for stage in STAGES[:-1]}
    recipe = Recipe(
        tuple(paths), stages, region=entries.get("region"), accept=entries.get("accept") or ()
    )
    if "analyse" not in entries:
        return recipe
    listed = _mapping(entries["analyse"], "analyse")
    return replace(recipe, analyses={n: _step(e, "analyse", folder, n) for n, e in listed.items()})
