"""The recipe: which data, and each step's method and parameters. It is plain YAML."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

import yaml
from pydantic_core import to_jsonable_python

from napari_stx.methods.registry import STAGES
from napari_stx.model.atomic import replacing
from napari_stx.model.checks import Check
from napari_stx.model.errors import InputError
from napari_stx.model.experiment import Region
from napari_stx.model.parameters import Hint, as_names
from napari_stx.pipeline.digests import digest
from napari_stx.pipeline.steps import OPEN, candidates, files_named, results_named

FORMAT = 2
MAX_BYTES = 20 * 2**20
MAX_DEPTH = 20

_OF_SLIDE = {name for name, one in OPEN.parameters.items() if Hint.OF_SLIDE in one.hints}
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

    @property
    def digest(self) -> str:
        return digest(self.method, self.parameters)

    @property
    def is_by_hand(self) -> bool:
        """Whether it is an analysis that holds the names that a person gave to these cells."""
        methods = candidates("analyse", self.method) if self.method and self.parameters else ()
        hints = {hint for one in methods for p in one.parameters.values() for hint in p.hints}
        return hints >= {Hint.OF_SLIDE, Hint.LABELS}

    def takes(self, analyses: list[str]) -> bool:
        """Whether it is an analysis whose parameters name one of these."""
        methods = candidates("analyse", self.method) if analyses and self.method else ()
        return any(results_named(method, self.parameters, analyses) for method in methods)

    def with_absolute_paths(self, stage: str, folder: Path = Path()) -> Step:
        """A copy in which files that are named relative to `folder` have their whole paths."""
        files = files_named(stage, self.method, self.parameters, folder)
        return replace(self, parameters={**self.parameters, **files}) if files else self


@dataclass(frozen=True)
class Sample:
    """One row of a study's table."""

    data: Path
    name: str = ""
    """By default it is taken from the path, and then kept."""
    columns: Mapping[str, Any] = field(default_factory=dict)
    """Its condition, animal, batch and so on, which become columns of ``obs``."""
    open: Mapping[str, Any] = field(default_factory=dict)
    """Parameters of the open step for this sample alone."""
    accept: tuple[str, ...] = ()
    project: Path | None = None
    """A project of the same data, whose results and corrections are copied in when it joins."""

    def __post_init__(self) -> None:
        plain = {
            "data": Path(self.data).expanduser().resolve(),
            "name": str(self.name),
            "columns": {str(k): v for k, v in to_jsonable_python(dict(self.columns)).items()},
            "open": Step(parameters=self.open).with_absolute_paths("open").parameters,
            "accept": tuple(as_names(self.accept)),
            "project": self.project and Path(self.project).expanduser().resolve(),
        }
        for name, value in plain.items():
            object.__setattr__(self, name, value)
        if "/" in self.name:
            raise InputError(f"A sample cannot be named {self.name!r}: leave out the slash.")
        for name in self.columns.keys() & {"sample", "cell_id", "sample_cell_id", "total_counts"}:
            raise InputError(f"Each cell has a {name} already: give that column another name.")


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
    samples: tuple[Sample, ...] = ()
    """A study's table, in the order of `data`. It is empty if the paths say all."""
    named: Mapping[str, str] = field(default_factory=dict)
    """For each step that names clusters, by its digest, a digest of those very clusters."""

    def __post_init__(self) -> None:
        paths = [self.data] if isinstance(self.data, str | PathLike) else self.data
        object.__setattr__(self, "data", tuple(Path(p).expanduser().resolve() for p in paths))
        rows = {one.data: one for one in self.samples}
        samples = tuple(rows.get(path) or Sample(path) for path in self.data) or tuple(self.samples)
        _check_samples(samples)
        object.__setattr__(self, "data", tuple(one.data for one in samples))
        object.__setattr__(self, "samples", samples if rows.keys() & set(self.data) else ())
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
            if analyses[other].takes(moved):
                moved.append(other)
        if step.takes([other for other in later if other not in moved]):
            analyses |= {key: analyses.pop(key) for key in moved}
        return replace(self, analyses=analyses)

    def with_parameters(self, name: str, /, **parameters: Any) -> Recipe:
        """A copy with some of a step's parameters changed."""
        step = self.step(name)
        return self.with_step(name, Step(step.method, {**step.parameters, **parameters}))

    def without(self, name: str) -> Recipe:
        """A copy that lacks an analysis."""
        return replace(self, analyses={k: v for k, v in self.analyses.items() if k != name})

    def renamed(self, name: str, new: str) -> Recipe:
        """A copy in which an analysis has another name, and takes the place of any of that name."""
        analyses = {new if k == name else k: v for k, v in self.analyses.items() if k != new}
        return replace(self, analyses=analyses)

    def for_data(self, data: Any) -> Recipe:
        """A copy for this data, or these `Sample` rows. What is of one slide stays with that slide.

        That is its masks, positions, exclusions, region, accepted checks and names.
        """
        rows = {one.data: one for one in self.samples or map(Sample, self.data)}
        if (
            listed := [one for one in data if isinstance(one, Sample)]
            if isinstance(data, list | tuple)
            else []
        ):
            for at, one in enumerate(listed):
                old = rows.get(one.data, one)
                listed[at] = replace(
                    one, open={**old.open, **one.open}, accept=old.accept + one.accept
                )
            moved = replace(self, data=(), samples=tuple(listed))
        else:
            moved = replace(self, data=data)
        if set(moved.data) <= set(self.data) or not self.data:
            return moved
        opening = self.step("open").parameters
        own = {k: v for k, v in opening.items() if k in _OF_SLIDE}
        samples = [
            replace(one, open=own | dict(one.open), accept=self.accept + one.accept)
            if one.data in rows
            else one
            for one in moved.samples or map(Sample, moved.data)
        ]
        plain = all(one == Sample(one.data) for one in samples) and not moved.samples
        named = {step.digest: "" for step in self.analyses.values() if step.is_by_hand}
        moved = replace(
            moved,
            region=None,
            accept=(),
            samples=() if plain else tuple(samples),
            named=named | dict(self.named),
        )
        return moved.with_step(
            "open", Step(parameters={k: opening[k] for k in opening if k not in own})
        )

    def remedied(self, check: Check, *, accept: bool = False) -> Recipe:
        """A copy with the remedy of a check that stopped the run, or with that check accepted."""
        if accept:
            return replace(self, accept=(*self.accept, check.name))
        if check.remedy is None:
            raise InputError(f"The check {check.name} has no remedy that a recipe can hold.")
        return self.with_parameters(check.remedy.step, **check.remedy.parameters)

    def merged(self, base: Recipe, theirs: Recipe) -> Recipe:
        """A copy that also has the changes that another writer made to `base`. Ours win."""

        def merge(mine: Any, was: Any, other: Any) -> Any:
            if not isinstance(mine, Mapping):
                return other if mine == was else mine
            values = {k: merge(mine.get(k), was.get(k), other.get(k)) for k in {**other, **mine}}
            return {key: value for key, value in values.items() if value is not None}

        return Recipe(
            **{k: merge(v, getattr(base, k), getattr(theirs, k)) for k, v in vars(self).items()}
        )

    def to_yaml(self) -> str:
        """The text of a recipe file."""
        data = [str(one) for one in self.data]
        document: dict[str, Any] = {"format": FORMAT, "data": data[0] if len(data) == 1 else data}
        if self.samples:
            rows = to_jsonable_python(self.samples)
            document = {
                "format": FORMAT,
                "samples": [{k: v for k, v in one.items() if v} for one in rows],
            }
        document |= {k: list(v) for k, v in (("region", self.region), ("accept", self.accept)) if v}
        document |= {stage: _entry(self.step(stage)) for stage in STAGES[:-1]}
        document["analyse"] = {name: _entry(step) for name, step in self.analyses.items()}
        if self.named:
            document["named"] = dict(self.named)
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


def _check_samples(samples: Sequence[Sample]) -> None:
    for what, values in (
        ("name", [one.name.casefold() for one in samples]),
        ("data", [one.data for one in samples]),
    ):
        for value, count in Counter(filter(None, values)).items():
            if count > 1:
                raise InputError(f"Two samples have the {what} {value}: give each its own.")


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


def _texts(value: Any) -> tuple[str, ...]:
    return tuple(as_names([*map(str, value)] if isinstance(value, list) else str(value or "")))


def _sample(row: Any, folder: Path) -> Sample:
    row, known = _mapping(row, "each sample"), Sample.__dataclass_fields__
    if row.keys() - known or not row.get("data"):
        raise InputError(f"each sample has data, and may have {', '.join(list(known)[1:])}.")
    paths = {k: folder / Path(str(row[k])).expanduser() for k in ("data", "project") if row.get(k)}
    opened = _step(row.get("open"), "open", folder).parameters
    columns, accept = _mapping(row.get("columns"), "columns"), _texts(row.get("accept"))
    return Sample(paths["data"], row.get("name", ""), columns, opened, accept, paths.get("project"))


def _from_document(document: Any, folder: Path) -> Recipe:
    entries = {key.lower(): value for key, value in _mapping(document, "it").items()}
    if entries.get("format", FORMAT) not in (1, FORMAT):
        raise InputError(f"its format is {entries['format']}, not {FORMAT}; upgrade napari-stx.")
    known = ("format", "data", "region", "accept", "samples", "named", *STAGES)
    for key in entries.keys() - known:
        raise InputError(f"{key!r} is none of {', '.join(known)}; correct or remove it.")
    data = entries.get("data") or []
    paths = [folder / Path(str(p)).expanduser() for p in (data if type(data) is list else [data])]
    stages = {stage: _step(entries.get(stage), stage, folder) for stage in STAGES[:-1]}
    if not isinstance(rows := entries.get("samples") or [], list):
        raise InputError("samples must be a list, with an entry that starts '- data:' for each.")
    samples = tuple(_sample(row, folder) for row in rows)
    named = {key: str(value) for key, value in _mapping(entries.get("named"), "named").items()}
    accept = _texts(entries.get("accept"))
    recipe = Recipe(
        tuple(paths),
        stages,
        region=entries.get("region"),
        accept=accept,
        samples=samples,
        named=named,
    )
    if "analyse" not in entries:
        return recipe
    listed = _mapping(entries["analyse"], "analyse")
    return replace(recipe, analyses={n: _step(e, "analyse", folder, n) for n, e in listed.items()})
