"""When a project reads its data again, and how it keeps its results if that was only moved."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from napari_stx.io.folder import exists
from napari_stx.model.dataset import Dataset
from napari_stx.model.errors import InputError
from napari_stx.model.molecule_table import MoleculeTable
from napari_stx.model.work import current, stop
from napari_stx.pipeline import earlier_tables, joining, opening, sources, study
from napari_stx.pipeline.contents import Contents
from napari_stx.pipeline.kinds import KINDS
from napari_stx.pipeline.plan import Planned
from napari_stx.pipeline.recipe import Recipe
from napari_stx.pipeline.records import Record
from napari_stx.pipeline.steps import files_named
from napari_stx.pipeline.store import NAMES, RECIPE, Store

MISSING, CHANGED = "missing_data", "changed_data"
"""Checks that are accepted for one run only."""


def without_one_off(recipe: Recipe) -> Recipe:
    def kept(accept: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(name for name in accept if name not in (MISSING, CHANGED))

    samples = tuple(replace(one, accept=kept(one.accept)) for one in recipe.samples)
    return replace(recipe, accept=kept(recipe.accept), samples=samples)


def followed(store: Store, recipe: Recipe) -> Recipe:
    """A copy in which files that were named within the data have moved with it."""
    record = store.records.get("open")
    if record is None or not recipe.data:
        return recipe
    moves, found = sources.moves_of(record, {}, recipe.data[0]), {}
    for name, path in files_named("open", None, recipe.step("open").parameters).items():
        if not Path(path).exists() and (there := sources.relocated(Path(path), moves)).exists():
            found[name] = str(there)
    return recipe.with_parameters("open", **found)


def is_needed(store: Store, step: Planned, renew: str) -> bool:
    """Whether to read the data. Stops if that would replace results or misplace corrections."""
    record, wanted, found = step.record, step.wanted, step.files
    if record is None or wanted is None:
        return True
    asked = "damage" in step.changes or (renew != "nothing" and "parameters" in step.changes)
    if not asked and renew != "all":
        return False
    by_hand = _has_work_by_hand(store)
    elsewhere = record.parameters["data"] != wanted.parameters["data"]
    if found.missing and not elsewhere:
        if not (asked or found.changed or MISSING in current().accepted):
            return False
        if record.parameters.get("exclude") == wanted.parameters["exclude"]:
            stop(
                MISSING,
                f"{opening.absent(found)}, and running again would replace the results that were "
                "made with all of it: put the files back, or use `napari-stx relink`.",
            )
    elif found.changed and not record.read and ("images" in record.outputs or by_hand):
        stop(
            CHANGED,
            "The data's files have other times or sizes than when an earlier release read them. "
            "If they were only copied, `napari-stx relink` keeps the results. Other tissue "
            "needs a new project, or in a study a new name.",
        )
    elif found.share < sources.SAME_TISSUE and by_hand:
        stop(
            CHANGED,
            f"Most of {wanted.parameters['data'][0]} is not the data that this project's "
            "corrections and names were made on: use a new project for other tissue.",
        )
    # A file that has been added changes none that were read, so folders are listed anew.
    may_differ = "images" in record.outputs or earlier_tables.are_earlier(record)
    return bool(step.changes) or (may_differ and not found.missing)


def _has_work_by_hand(store: Store) -> bool:
    return bool(store.history.edits) or (store.folder / NAMES).exists()


def store(contents: Contents, recipe: Recipe, dataset: Dataset | None) -> None:
    """Make freshly opened data the project's, and note where unchanged files now are."""
    step = contents.status(recipe, "open")
    stored, wanted = step.record, step.wanted
    assert wanted is not None
    if wanted.is_study:
        if dataset is None or (
            stored and not stored.likeness and joining.equals(dataset, contents)
        ):
            assert stored is not None
            same = replace(stored, parameters=wanted.parameters, likeness=wanted.likeness)
            contents.store.commit(same)
        else:
            _fill(contents, opening.described(wanted, dataset), dataset)
        return
    if stored and not step.changes and (stored.read or not step.files.missing):
        stored = sources.renewed(stored, opening.moves(stored, recipe), wanted.parameters)
        contents.store.commit(stored)
    if dataset is None:
        return
    record = opening.fingerprinted(opening.record_of(dataset, recipe), dataset, stored)
    if dataset.images is None:
        record = replace(record, likeness=earlier_tables.READERS)
    unchanged = not (step.changes or step.files.missing)
    if stored and unchanged and earlier_tables.are_earlier(stored):
        _renew_tables(contents, record, stored, dataset)
    elif stored and unchanged and _adds_nothing(record, stored):
        contents.store.commit(replace(stored, likeness=record.likeness))
        contents.remember(stored, "dataset", dataset)
    else:
        _fill(contents, record, dataset)


def _renew_tables(contents: Contents, record: Record, stored: Record, dataset: Dataset) -> None:
    """Keep what an earlier release imported, unless today's readers give something else."""
    held = partial(contents.get, "open")
    offers_more = record.outputs.keys() - stored.outputs.keys() - {"picture", "codebook"}
    if not (offers_more or earlier_tables.differ(dataset, held)):
        contents.store.commit(replace(stored, likeness=record.likeness))
        return
    if _has_work_by_hand(contents.store) and earlier_tables.have_moved(dataset, held):
        stop(
            CHANGED,
            "An earlier release misplaced these molecules or cells, so the corrections and names "
            "that were made on them would now fall on others: run the data into a new project.",
        )
    _fill(contents, earlier_tables.superseding(record), dataset)


def _adds_nothing(record: Record, stored: Record) -> bool:
    """Whether the same files were read as the same images and genes."""
    same = all(record.outputs.get(k) == stored.outputs.get(k) for k in ("images", "codebook"))
    return same and {*record.files} <= {*stored.files}


def _fill(contents: Contents, record: Record, dataset: Dataset) -> None:
    work = current()
    measured = work.measured | record.measured
    record = replace(record, measured=measured, warnings=work.warnings, checks=work.checks)
    with contents.store.filling(record) as folder:
        for name in record.outputs:
            if (kind := KINDS[name]).save and kind.is_stored:
                kind.save(folder, kind.opened(dataset), measured["unit"])
    contents.store.commit(contents.store.sealed(record))
    if dataset.images is None and dataset.molecules is None:  # or the counts would be held twice
        contents.remember(record, "pictures", replace(dataset, assignment=None))
    else:
        contents.remember(record, "dataset", _with_stored_molecules(contents, dataset))


def _with_stored_molecules(contents: Contents, dataset: Dataset) -> Dataset:
    """So that the scratch file of those that were read can go."""
    if not isinstance(dataset.molecules, MoleculeTable):
        return dataset
    stored, made = contents.lazily("open", "molecules"), dataset.assignment
    made = replace(made, molecules=stored) if made and made.molecules is not None else made
    free = replace(stored, empty=stored.empty[dataset.molecules.columns])
    return replace(dataset, molecules=free, assignment=made)


def relink(store: Store, recipe: Recipe, place: Path, sample: str = "") -> Recipe:
    """Point results at the place that their data has moved to. Nothing runs again."""
    members = study.members(store, recipe)
    study.check_name(sample, members)
    if not members:
        return _relink(store, recipe, place)
    for name, member in members.items():
        if sample and name != sample and member.sample.data == place:
            raise InputError(f"{place} is the data of {name}: exchange them in the study's table.")
    rows, found = [], False
    for name, member in members.items():
        parts, own, row = member.sample.data.parts, Store(member.folder), member.sample
        below = [place.joinpath(*parts[at:]) for at in range(1, len(parts))]
        tried = [place] if sample else [path for path in [*below, place] if exists(path)]
        for path in tried if sample in ("", name) else ():
            # Without fingerprints, only its name tells one sample's copy from another's.
            if sample or path != place or opening.holds(own.records.get("open"), path):
                with suppress(*[InputError] * (not sample)), own.writing():
                    moved = _relink(own, member.recipe, path)
                    moved.save(own.folder / RECIPE)
                    opened = {k: moved.step("open").parameters[k] for k in row.open}
                    row, found = replace(row, data=path, open=opened), True
                    break
        rows.append(row)
    if not found:
        raise InputError(f"{place} holds none of the samples: choose the folder that they are in.")
    return _with_study_moved(replace(recipe, data=(), samples=tuple(rows)), recipe)


def _with_study_moved(recipe: Recipe, before: Recipe) -> Recipe:
    """If all samples have moved together, so has their study's folder, with all else in it."""
    old, first = before.study, before.data[0]
    if old is None or not first.is_relative_to(old) or first == old:
        return recipe
    new = Path(*recipe.data[0].parts[: -len(first.relative_to(old).parts)])
    moves = {old: new}
    if recipe.data != tuple(sources.relocated(path, moves) for path in before.data):
        return recipe
    left_out = (replace(one, data=sources.relocated(one.data, moves)) for one in recipe.left_out)
    files = files_named("open", None, recipe.step("open").parameters)
    moved = {k: sources.relocated(Path(path), moves) for k, path in files.items()}
    recipe = recipe.with_parameters("open", **{k: str(v) for k, v in moved.items() if v.exists()})
    return replace(recipe, study=new, left_out=tuple(left_out))


def _relink(store: Store, recipe: Recipe, data: Path) -> Recipe:
    record, recipe = store.records.get("open"), followed(store, replace(recipe, data=(data,)))
    if record is None:
        return recipe
    moves = opening.moves(record, recipe)
    found = sources.survey(record, moves)
    # Format 1 cannot tell a copy from other files of the same names, so the user's word counts.
    if found.share < sources.SAME_TISSUE if record.read else found.missing:
        first = (*found.missing, *found.changed)[0]
        why = "is missing" if found.missing else "differs"
        raise InputError(f"{data} is not this project's data, since {first} {why}: choose another.")
    files = files_named("open", None, recipe.step("open").parameters)
    paths = {name: path for name, path in files.items() if record.parameters.get(name)}
    store.commit(sources.renewed(record, moves, record.parameters | paths | {"data": [str(data)]}))
    return recipe
