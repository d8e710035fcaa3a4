"""Exporting what is current in a project, and saying what is not."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import pandas as pd

from napari_stx.io.export import Plan, Writer, manifest, write_cells, write_csv
from napari_stx.io.export.matrix_market import matrix_files
from napari_stx.io.export.scanpy import write_with_tissue
from napari_stx.io.folder import split_pattern
from napari_stx.methods.decode.planting.detection import DETECTION, detection_map
from napari_stx.model.cell_table import MOST_GENES, cell_columns
from napari_stx.model.errors import InputError
from napari_stx.model.molecule_table import in_memory
from napari_stx.model.results import Map, Result, flatten
from napari_stx.model.work import current, note, warn
from napari_stx.pipeline import qc, split_cells, study
from napari_stx.pipeline.contents import Contents
from napari_stx.pipeline.digests import digest
from napari_stx.pipeline.image_exports import ImageFormat, image_files, qupath_files
from napari_stx.pipeline.kinds import KINDS
from napari_stx.pipeline.other_tools import Backdrops, group_columns, with_study, xenium_files
from napari_stx.pipeline.recipe import Recipe, Sample
from napari_stx.pipeline.result_kinds import keep_aside
from napari_stx.pipeline.sample_table import facts, sample_table
from napari_stx.pipeline.store import RECIPE, SAMPLES, Store, plain_disk_errors

if TYPE_CHECKING:
    from anndata import AnnData

IMAGE_FORMATS: tuple[ImageFormat, ...] = get_args(ImageFormat)


@dataclass(frozen=True)
class Extras:
    """What is large, and so is exported only when it is asked for."""

    images: ImageFormat | None = None
    spatialdata: bool = False

    def __post_init__(self) -> None:
        if self.images not in (None, *IMAGE_FORMATS):
            choices = " or ".join(IMAGE_FORMATS)
            raise InputError(f"Images cannot be exported as {self.images!r}: choose {choices}.")


def outdated(contents: Contents, recipe: Recipe) -> list[str]:
    """The stored steps that do not have the latest corrections."""
    records, opened = contents.coherent(), contents.status(recipe, "open")
    if opened.record and opened.record.is_study and "inputs" in opened.changes:
        return list(records)
    edits = contents.store.history.digest
    stale = (name for name, record in records.items() if record.inputs.get("edits", "") != edits)
    return [name for name in stale if name in recipe.analyses]


@contextmanager
def hearing(sample: str = "", heard: list[str] | None = None) -> Iterator[None]:
    """Add the block's warnings to `heard`, and then pass them on under a `sample`'s name."""
    work = replace(current())
    work.warnings = [] if heard is None else heard
    before = len(work.warnings)
    try:
        with work.active():
            yield
    finally:
        for message in work.warnings[before:]:
            warn(f"{sample}: {message}" if sample else message)
        for check in work.checks:
            note(check)


def _heard(writer: Writer, sample: str, heard: list[str], path: Path) -> None:
    with hearing(sample, heard):
        writer(path)


def export(
    contents: Contents, recipe: Recipe, folder: Path, stale: Collection[str], extras: Extras
) -> list[Path]:
    """Write a project's files, but for its `stale` steps, and each sample's into a folder.

    Within `hearing`, the manifest lists the warnings that were given since that began.
    """
    read = contents.files_read(recipe)
    for sample in contents.store.folder.glob(f"{SAMPLES}/[!.]*/{RECIPE}"):  # dropped ones too
        read |= Contents(Store(sample.parent)).files_read(Recipe.load(sample))
    planner, members = _Planner(extras, read), study.members(contents.store, recipe)
    if members and "open" not in stale:
        analyses = [name for name in recipe.analyses if name not in stale]
        if (joined := contents.cells(analyses, to_read=True)) is not None:
            planner.joined = joined, group_columns(joined, contents.results(analyses))
    plans: list[Plan] = []
    for name, member in members.items():
        own, taken = Contents(Store(member.folder)), [plan.folder.name for plan in plans]
        # A folder must not take the name of a file.
        place = folder / study.free_name(name + "_" * manifest.is_exported(name), taken)
        heard: list[str] = []
        with hearing(name, heard):
            without = outdated(own, member.recipe)
            plan = planner.plan(own, member.recipe, place, without, member.sample)
        writers = {file: partial(_heard, one, name, heard) for file, one in plan.writers.items()}
        plans.append(replace(plan, writers=writers))
    lone = (
        None
        if members or not recipe.data
        else Sample(recipe.data[0], study.sample_names(recipe.data)[0])
    )
    plans.insert(0, planner.plan(contents, recipe, folder, stale, lone, sum_up=True))
    places = {(plan.folder / name).parent for plan in plans for name in (*plan.writers, "*")}
    for place in {*places, *map(Path.resolve, places)} & _raw_folders(recipe, read):
        raise InputError(f"{place} is the raw data, which is never written to: choose another.")
    if folder.is_relative_to(own_samples := contents.store.folder / SAMPLES) and members:
        raise InputError(f"{own_samples} holds the samples' projects: choose another folder.")
    if not plans[0].writers:
        raise InputError("The project has no results to export yet: run it first.")
    if extras.images and not any(
        n.startswith(f"{manifest.IMAGES}/") for p in plans for n in p.writers
    ):
        warn("The data has no images to export.")
    if stale:
        what = "The joined samples" if "open" in stale else ", ".join(stale)
        warn(f"{what} could not be made again with the latest corrections, and are left out.")
    with plain_disk_errors(folder):
        return manifest.export([plan for plan in plans if plan.writers], read)


def _raw_folders(recipe: Recipe, read: Collection[Path]) -> set[Path]:
    """The folders that lead to the data's files. An export's manifest would hide those."""
    data = [*recipe.data, *(one.data for one in recipe.left_out)]
    roots = {split_pattern(path)[0] for path in (*data, *filter(None, [recipe.study]))}
    above = {
        folder
        for parent in {p.parent for p in (*read, *data)}
        for folder in (parent, *parent.parents)
    }
    return roots | {folder for folder in above if not roots.isdisjoint(folder.parents)}


@dataclass
class _Planner:
    """Plans each sample's folder, and then the whole project's, which sums the samples up."""

    extras: Extras
    inputs: Collection[Path]
    columns: dict[str, Mapping[str, Any]] = field(default_factory=dict)
    facts: dict[str, Mapping[str, Any]] = field(default_factory=dict)
    backdrops: dict[Any, Any] = field(default_factory=dict)
    joined: tuple[AnnData, list[str]] | None = None
    """A study's cells and their columns of groups, which its samples' own cells lack."""

    def plan(
        self,
        contents: Contents,
        recipe: Recipe,
        folder: Path,
        without: Collection[str],
        sample: Sample | None,
        *,
        sum_up: bool = False,
    ) -> Plan:
        """The files of one project, with its QC summary, but `without` these steps."""
        analyses = [name for name in recipe.analyses if name not in without]
        parts = {k: contents.edited(k, lazily=True) for k, kind in KINDS.items() if kind.corrected}
        parts["cells"] = contents.cells(analyses, to_read=True)
        results = contents.results(analyses)
        if parts["molecules"] is not None:
            decoded = contents.coherent().get("decode")
            if decoded and (rates := detection_map(parts["molecules"], decoded.measured)):
                results = flatten(DETECTION, rates) | results
            parts["molecules"] = split_cells.with_samples(
                parts["molecules"].passing(), parts["cells"]
            )
        writers: dict[str, Writer] = {}
        for name, part in () if "open" in without else (parts | {"results": results}).items():
            if part is not None and (files_of := KINDS[name].export):
                writers |= files_of(part, contents.unit)
        findings, cells = qc.summary(contents, recipe), parts["cells"]
        if writers:
            writers |= self._for_other_tools(contents, parts, results, sample)
        if self.extras.images:
            writers |= image_files(contents, self.extras.images)
        if sample:
            self.columns[sample.name] = sample.columns
            self.facts[sample.name] = facts(cells, parts["molecules"], findings)
            cells = None if cells is None else _named(cells, sample)
        if writers and cells is not None:
            writers[self._file(folder, "cells")] = partial(write_cells, cells)
            writers |= matrix_files(cells)
        if writers and sum_up and self.facts:
            table = sample_table(cells, parts["molecules"], self.columns, self.facts)
            writers[self._file(folder, "samples")] = partial(write_csv, table)
        why = "It is older than the corrections, and could not be made again."
        omitted = [("", name, "", "not exported", why) for name in without]
        if omitted:
            findings = pd.concat([findings, pd.DataFrame(omitted, columns=qc.COLUMNS)])
        if writers or without:
            writers.setdefault("qc.csv", partial(write_csv, findings))
        maps = {name: one for name, one in results.items() if isinstance(one, Map) and one.classes}
        notes = {"unit": contents.unit, "classes": {k: one.classes for k, one in maps.items()}}
        notes["qc"] = findings.to_dict("records")
        notes |= _too_wide(cells) if sum_up and cells is not None else {}
        made = [r.stamp for step, r in contents.coherent().items() if step in ("open", "register")]
        troubles = findings[findings["outcome"] != "passed"].itertuples()
        of_run = [f"{row.sample} {row.step}: {row.message}".strip() for row in troubles]
        stamp = digest(made, contents.gene_by_image)
        return Plan(folder, writers, notes, (of_run, current().warnings), stamp)

    def _for_other_tools(
        self,
        contents: Contents,
        parts: Mapping[str, Any],
        results: Mapping[str, Result],
        sample: Sample | None,
    ) -> dict[str, Writer]:
        writers: dict[str, Writer] = {}
        cells, outlines = parts["cells"], parts["outlines"]
        if cells is not None:
            writers["cells.h5ad"] = partial(
                write_with_tissue,
                cells,
                name=sample.name if sample else "sample",
                outlines=outlines,
                backdrop_of=Backdrops(contents, self.backdrops),
            )
            groups = group_columns(cells, results)
            if self.joined and sample:
                cells = with_study(cells, self.joined[0], sample.name)
                groups += self.joined[1]
            writers |= xenium_files(contents, cells, parts["molecules"], outlines, groups)
        writers |= qupath_files(contents, cells, outlines, parts["masks"])
        if self.extras.spatialdata:
            from napari_stx.io.spatialdata import write_spatialdata

            whole = {name: in_memory(part) for name, part in parts.items()}
            writers["spatialdata.zarr"] = partial(write_spatialdata, **whole, unit=contents.unit)
        return writers

    def _file(self, folder: Path, stem: str) -> str:
        name = manifest.unclaimed(folder, stem, self.inputs)
        if name != f"{stem}.csv":
            warn(f"{folder / stem}.csv is yours and is left as it is: ours is {name}.")
        return name


def _named(cells: AnnData, sample: Sample) -> AnnData:
    """One sample's cells with its name and its columns, and with the very same counts."""
    from anndata import AnnData

    obs = cells.obs.copy()
    for name, value in sample.columns.items():
        keep_aside(obs, name)
        obs[name] = value
    obs["sample"] = obs.get("sample", sample.name)
    return AnnData(cells.X, obs, cells.var, dict(cells.uns), obsm=dict(cells.obsm))


def _too_wide(cells: AnnData) -> dict[str, Any]:
    """Warn of what ``cells.csv`` has no room for, and give the manifest's note on it."""
    left_out = (one for one in cell_columns(cells).values() if not one.by_default)
    if not (wide := list(dict.fromkeys(one.result or "the genes" for one in left_out))):
        return {}
    warn(
        f"cells.csv has no columns for {' or '.join(wide)}, which would need more than "
        f"{MOST_GENES}: cells.h5ad has them."
    )
    return {"only_in_h5ad": wide}
