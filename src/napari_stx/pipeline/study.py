"""The samples of a study, each with a project of its own that stays with its tissue."""

from __future__ import annotations

import functools
import itertools
import re
import shutil
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from napari_stx.io.samples import MOST_SAMPLES
from napari_stx.model.atomic import remove, replacing
from napari_stx.model.errors import InputError
from napari_stx.pipeline import opening
from napari_stx.pipeline.digests import digest
from napari_stx.pipeline.history import EDITS
from napari_stx.pipeline.plan import Change, Planned, plan
from napari_stx.pipeline.recipe import Recipe, Sample, Step
from napari_stx.pipeline.records import EACH_SAMPLE, Record
from napari_stx.pipeline.steps import OPEN, all_parameters
from napari_stx.pipeline.store import FRAME, INDEX, NAMES, RECIPE, SAMPLES, STAGE_STEPS, Store


@dataclass(frozen=True)
class Member:
    """One sample of a study."""

    sample: Sample
    """Its row of the table, with its name filled in."""
    folder: Path
    """Its identity. The name may change, and so may the data's path."""
    recipe: Recipe


def members(store: Store, recipe: Recipe) -> dict[str, Member]:
    """By name; none if the project is of one sample and no study.

    A sample has the folder that was made from its path, or else from a copy of its files. Any other
    gets a new one: corrections never pass to other tissue, and wait for a sample that is dropped.
    """
    opened = store.records.get("open")
    if not (recipe.samples or len(recipe.data) > 1 or (opened and opened.is_study)):
        return {}
    samples = recipe.samples or [Sample(path) for path in recipe.data]
    root = store.folder / SAMPLES
    free = {
        file.parent: _data_of(file, file.read_bytes())
        for file in sorted(root.glob(f"[!.]*/{RECIPE}"))
    }
    homes = {data[0]: folder for folder, data in free.items() if {*data} & {*recipe.data}}
    for path in recipe.data:
        for folder in () if path in homes else sorted(free.keys() - set(homes.values())):
            record = Store(folder).records.get("open")
            if opening.holds(record, path) or opening.may_hold(record, path):
                homes[path] = folder
                break
    taken = [*(path.name for path in root.glob("*")), *(one.name for one in samples)]
    found: dict[str, Member] = {}
    for sample, suggested in zip(samples, sample_names(recipe.data), strict=True):
        others = [name for name in taken if name != sample.name or (root / name).exists()]
        folder = homes.get(sample.data) or root / free_name(sample.name or suggested, others)
        taken.append(folder.name)
        named = [*found, *(one.name for one in samples)]
        sample = replace(sample, name=sample.name or free_name(folder.name, named))
        own = replace(recipe, data=(sample.data,), samples=(), analyses={}, named={})
        own = replace(own, accept=(*recipe.accept, *sample.accept))
        found[sample.name] = Member(sample, folder, own.with_parameters("open", **sample.open))
    return found


@functools.lru_cache(maxsize=MOST_SAMPLES)
def _data_of(recipe: Path, content: bytes) -> tuple[Path, ...]:
    return Recipe.load(recipe).data


def sample_names(paths: Sequence[Path]) -> list[str]:
    """Each path's last part, or the last in which they all differ: a and b for a/raw and b/raw."""
    parts = [(*path.parts[1:-1], path.stem if path.is_file() else path.name) for path in paths]
    depths = range(1, min(map(len, parts), default=0) + 1)
    single = ([one[-depth] for one in parts] for depth in depths)
    joined = (["-".join(one[-depth:]) for one in parts] for depth in depths)
    distinct = (n for n in itertools.chain(single, joined) if len({*map(str.lower, n)}) == len(n))
    return next(distinct, [path.name for path in paths])


def free_name(name: str, taken: Iterable[str]) -> str:
    """A name that every system allows for a folder, and that differs from these in any case."""
    stem = re.sub(r'[<>:"/\\|?*\x00-\x1f]|^\.|[. ]$', "_", name[:80])
    stem += "_" * bool(re.fullmatch(r"(?i)(con|prn|aux|nul|com\d|lpt\d)(\..*)?", stem))
    used = {one.casefold() for one in taken}
    names = (stem + f"-{n}" * (n > 1) for n in itertools.count(1))
    return next(one for one in names if one.casefold() not in used)


def plan_join(recipe: Recipe, record: Record | None, found: Collection[Member]) -> Planned:
    """The state of a study's open step, which runs each sample and joins their tables."""
    try:
        parameters = all_parameters(OPEN, recipe.step("open").parameters)
    except InputError as error:
        return Planned("open", "open", "failed", str(error), OPEN, record=record)
    stores = [Store(member.folder) for member in found]
    held = digest([_held(member, store) for member, store in zip(found, stores, strict=True)])
    steps = {name: [step.method, step.parameters] for name, step in recipe.stages.items()}
    parameters["data"] = [str(path) for path in recipe.data]
    parameters[EACH_SAMPLE] = steps | {"region": list(recipe.region or ())}
    wanted = Record.wanted("open", OPEN.name, OPEN.version, {}, {"files": held}, likeness=held)
    wanted = replace(wanted, parameters=parameters)
    if record is None or not record.is_study:
        return Planned("open", "open", "waiting", "", OPEN, wanted=wanted)
    changes: set[Change] = set()
    # Format 1 has no likeness. It gets one when its tables are found to equal a new join's.
    unknown = not record.likeness and record.parameters["data"] == parameters["data"]
    if held != record.likeness and not unknown:
        changes.add("inputs")
    if any(_is_behind(one.recipe, store) for one, store in zip(found, stores, strict=True)):
        changes.add("parameters")
    state: Any = "out of date" if changes else "done"
    return Planned(
        "open", "open", state, record.summary, OPEN, {}, wanted, record, frozenset(changes)
    )


def _is_behind(recipe: Recipe, store: Store) -> bool:
    opened = opening.plan_open(recipe, store.records.get("open"))
    steps = itertools.chain([opened], plan(recipe, store.records, opened, ""))
    stopped = (check["name"] not in recipe.accept for _, check in store.stops.values())
    return any(stopped) or any(step.state in ("out of date", "failed") for step in steps)


def _held(member: Member, store: Store) -> list[Any]:
    outputs = [store.records[step].outputs for step in STAGE_STEPS if step in store.records]
    return [member.sample.name, member.sample.columns, outputs, store.history.digest]


def admit(store: Store, found: Collection[Member]) -> None:
    """Copy in the projects that join a study. The study's own becomes a sample, if it was one."""
    opened = store.records.get("open")
    for member in found:
        source = (
            store.folder if opening.holds(opened, member.sample.data) else member.sample.project
        )
        if source and not member.folder.exists() and (source / INDEX).is_file():
            with replacing(member.folder) as target:
                _copy_project(Store(source), target)
                member.recipe.save(target / RECIPE)
    if opened and not opened.is_study:
        if not any(opening.holds(opened, member.sample.data) for member in found):
            raise InputError(
                f"{store.folder} holds the results of {opened.parameters['data'][0]}: make that "
                "one of the samples, or choose another folder."
            )
        for name in (EDITS, FRAME, NAMES):
            remove(store.folder / name)
        store.forget(STAGE_STEPS)


def _copy_project(source: Store, target: Path) -> None:
    copy = Store(target)
    with copy.writing():
        for record in filter(None, map(source.records.get, STAGE_STEPS)):
            shutil.copytree(source.path(record), copy.path(record))
            copy.commit(record)
        for name in (EDITS, FRAME, NAMES):
            if (path := source.folder / name).exists():
                (shutil.copytree if path.is_dir() else shutil.copy2)(path, target / name)


def with_projects(recipe: Recipe) -> Recipe:
    """A copy in which each sample whose data is a project has that project's data and settings.

    Stages that the recipe leaves open are set as in the first such project, and the steps that
    name cells are added.
    """
    samples = list(recipe.samples or map(Sample, recipe.data))
    joining = [i for i, one in enumerate(samples) if (one.data / INDEX).is_file()]
    for at in joining if recipe.samples or len(samples) > 1 else ():
        folder, own = samples[at].data, Recipe.load(samples[at].data / RECIPE)
        if len(own.data) != 1 or own.samples:
            raise InputError(f"{folder} is a study: list the projects in its folder {SAMPLES}.")
        opened = {**own.step("open").parameters, **samples[at].open}
        samples[at] = replace(
            samples[at], data=own.data[0], project=folder, open=opened, accept=own.accept
        )
        stages = {name: step for name, step in own.stages.items() if name != "open"}
        analyses = dict(recipe.analyses)
        for name, step in _naming_steps(own).items():
            clash = name in analyses and analyses[name] != step and step.is_by_hand
            analyses.setdefault(
                free_name(name, analyses) if clash and step not in analyses.values() else name, step
            )
        named = {step.digest: "" for step in own.analyses.values() if step.is_by_hand}
        recipe = replace(
            recipe,
            data=(),
            samples=tuple(samples),
            stages=stages | dict(recipe.stages),
            analyses=analyses,
            named=named | dict(recipe.named),
        )
    return recipe


def _naming_steps(recipe: Recipe) -> dict[str, Step]:
    """The analyses that hold a person's names, after those that they draw on."""
    wanted: list[str] = []
    for name, step in reversed(list(recipe.analyses.items())):
        if step.is_by_hand or any(recipe.analyses[other].takes([name]) for other in wanted):
            wanted.append(name)
    return {name: recipe.analyses[name] for name in reversed(wanted)}
