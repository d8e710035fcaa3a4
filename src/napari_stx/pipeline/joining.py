"""Joining the projects of several samples into one set of tables."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from napari_stx.methods.registry import STAGES
from napari_stx.model.cells import Assignment
from napari_stx.model.dataset import Dataset
from napari_stx.model.errors import InputError
from napari_stx.model.molecule_table import MoleculeTable, in_memory
from napari_stx.model.pieces import typed
from napari_stx.model.results import counted
from napari_stx.model.work import not_measured, note, record, warn
from napari_stx.pipeline.contents import Contents
from napari_stx.pipeline.digests import digest
from napari_stx.pipeline.result_kinds import keep_aside
from napari_stx.pipeline.shared_molecules import BORROWED
from napari_stx.pipeline.study import Member

_MOST_MISSING = 10**8  # each takes eight bytes in a sparse matrix
_ABSENT = {"cell_id": 0, "added_by_user": False}  # in a sample that lacks the column
_DERIVED = {"field", "at_edge"}  # a study that lacks them gets them when its cells are read


def join(members: Mapping[str, Member], samples: Mapping[str, Contents], assigned: bool) -> Dataset:
    """One table with a ``sample`` column. Ids are made unique; each sample keeps its own frame."""
    units = {project.unit for project in samples.values()}
    if len(units) > 1:
        raise InputError("Only some samples have a known pixel size: give it with --pixel-size.")
    _pass_on_findings(samples)
    molecules, cells, outlines = {}, {}, []
    first_id = 0
    for name, project in samples.items():
        calls, found, shapes = (
            project.edited("molecules", lazily=True),
            project.cells([]),
            project.edited("outlines"),
        )
        if calls is not None and "cell_id" in calls:
            calls = calls.map(partial(_cell_ids_after, first_id), ["cell_id"])
        if calls is not None:
            molecules[name] = calls
        if shapes is not None:
            outlines.append(shapes.set_axis(shapes.index + first_id))
        if found is not None:
            found.obs["sample_cell_id"] = found.obs["cell_id"]
            found.obs["cell_id"] += first_id
            first_id = int(np.max(found.obs["cell_id"].to_numpy(), initial=first_id))
            cells[name] = found
        elif assigned:
            not_measured(
                "no_cells", f"The sample {name} has no cells, so the analyses leave it out."
            )
    table = _join_molecules(molecules) if molecules else None
    shapes = pd.concat(outlines) if outlines else None
    unit: Any = units.pop()
    record(folders={name: member.folder.name for name, member in members.items()})
    return Dataset(
        f"{len(samples)} samples: {', '.join(samples)}",
        (),
        unit,
        molecules=table,
        assignment=Assignment(_join_cells(cells, members), table, outlines=shapes)
        if cells
        else None,
    )


def _pass_on_findings(samples: Mapping[str, Contents]) -> None:
    for name, project in samples.items():
        for step in filter(None, map(project.store.records.get, STAGES)):
            for message in step.warnings:
                warn(f"{name}: {message}")
            for check in step.checks:
                note(replace(check, sample=name))
    for stage in STAGES[1:-1]:
        made = {
            name: one.store.records[stage]
            for name, one in samples.items()
            if stage in one.store.records
        }
        # A parameter that an earlier release did not have is no difference, nor is a loan.
        shared = set.intersection(*(set(one.parameters) for one in made.values())) if made else ()
        known = sorted({*shared} - {BORROWED})
        ways = {
            name: {key: digest(one.parameters[key]) for key in known} for name, one in made.items()
        }
        methods = {one.method: name for name, one in made.items()}
        if len(methods) > 1:
            used = ", ".join(f"{name} has {method}" for method, name in methods.items())
            warn(
                f"The samples differ in the settings of {stage} ({used}): choose one method for "
                "the whole study before you compare these samples."
            )
        elif len(ways) > 1:
            usual = pd.DataFrame(ways.values(), columns=known).mode().head(1).to_dict("records")
            for name, own in ways.items():
                if odd := [key for key in known if own[key] != usual[0][key]]:
                    warn(
                        f"The samples differ in the settings of {stage}: {name} has its own "
                        f"{', '.join(odd)}. Use one for the whole study before you compare them."
                    )


def equals(joined: Dataset, contents: Contents) -> bool:
    """Whether a study holds these very tables already, as far as corrections can change them."""
    calls, cells = contents.get("open", "molecules"), contents.get("open", "cells")
    made = joined.assignment.cells if joined.assignment else None
    if (calls is None, cells is None) != (joined.molecules is None, made is None):
        return False

    def same(old: pd.DataFrame, new: pd.DataFrame, columns: Iterable[str]) -> bool:
        return len(old) == len(new) and all(
            name in old and old[name].astype(object).equals(new[name].astype(object))
            for name in columns
            if name in new
        )

    if joined.molecules is not None and not same(
        calls, in_memory(joined.molecules), ("x", "rejected", "cell_id")
    ):
        return False
    return made is None or (
        cells.obs_names.equals(made.obs_names)
        and same(cells.obs, made.obs, {*made.obs.select_dtypes(exclude="number")} - _DERIVED)
        and np.array_equal(cells.obsm["spatial"], made.obsm["spatial"], equal_nan=True)
    )


def _cell_ids_after(last: int, part: pd.DataFrame) -> dict[str, np.ndarray]:
    ids = part["cell_id"].to_numpy(np.int64)
    return {"cell_id": np.where(ids, ids + last, 0)}


def _join_molecules(tables: Mapping[str, MoleculeTable]) -> MoleculeTable:
    """One after another, each with the columns of all. They stay in the samples' projects."""
    genes = pd.CategoricalDtype(list(dict.fromkeys(g for t in tables.values() for g in t.genes)))
    samples = pd.CategoricalDtype(list(tables))
    types = _common_types([table.empty for table in tables.values()])
    types |= {"gene": genes, "sample": samples}

    def column(name: str, sample: str, part: pd.DataFrame) -> dict[str, Any]:
        if name == "sample":
            return {name: pd.Categorical([sample], dtype=samples).repeat(len(part))}
        if name == "gene":
            return {name: part[name].cat.set_categories(genes.categories)}
        absent = pd.Series(_ABSENT.get(name, np.nan), part.index, object)
        return {name: part.get(name, absent).astype(types[name])}

    alike = []
    for sample, table in tables.items():
        for name, dtype in types.items():
            if name in ("gene", "sample") or name not in table or table.empty[name].dtype != dtype:
                table = table.map(partial(column, name, sample), [name] * (name in table))
        alike.append(table)
    parts = tuple(part for table in alike for part in table.sources)
    return MoleculeTable(alike[0].empty[list(types)], parts).numbered()


def _common_types(tables: list[pd.DataFrame]) -> dict[str, Any]:
    """For each column of any table, a type that holds all their values, and gaps if it needs to."""
    types: dict[str, Any] = {}
    for name in dict.fromkeys(name for table in tables for name in table):
        own = [table[name].dtype for table in tables if name in table]
        if any(dtype == "category" for dtype in own):
            types[name] = "category"
        elif all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in own):
            has_gaps = len(own) < len(tables) and name not in _ABSENT
            number = np.result_type(*own)
            types[name] = {"b": "boolean", "f": number}.get(number.kind, float)
            types[name] = types[name] if has_gaps else number
        else:
            types[name] = own[0] if len(set(own)) == 1 else object
    return types


def _join_cells(cells: dict[str, Any], members: Mapping[str, Member]) -> Any:
    import anndata

    if len({one.obsm["spatial"].shape[1] for one in cells.values()}) > 1:
        raise InputError(
            "Some samples are 2D and others 3D: project the stacks, or run them apart."
        )
    for name, one in cells.items():
        inner = one.obs.get("sample")
        one.obs["sample"] = name if inner is None else [f"{name}/{part}" for part in inner]
        if any("region" in other.obs for other in cells.values()) and "region" not in one.obs:
            one.obs["region"] = pd.Categorical([None] * one.n_obs, pd.Index([], object))
    _add_missing_genes(cells)
    joined = anndata.concat(cells, join="inner", index_unique="-")
    joined.obs["sample"] = joined.obs["sample"].astype("category")
    # A column that only some samples have is kept, with gaps.
    for column in {c: None for one in cells.values() for c in one.obs if c not in joined.obs}:
        parts = {name: one.obs[column] for name, one in cells.items() if column in one.obs}
        values = [part.set_axis(part.index + f"-{name}") for name, part in parts.items()]
        known = pd.concat(values)
        joined.obs[column] = known.astype("boolean") if known.dtype == bool else known
    if "at_edge" in joined.obs and "field" in joined.obs:
        joined.obs["field"] = joined.obs["field"].astype("category")
    table = pd.DataFrame([members[name].sample.columns for name in cells], dtype=object)
    rows = np.repeat(np.arange(len(cells)), [one.n_obs for one in cells.values()])
    for column in table:
        keep_aside(joined.obs, column)
        joined.obs[column] = typed(table[column]).iloc[rows].array
    return joined


def _add_missing_genes(cells: dict[str, Any]) -> None:
    """A gene that one panel lacks was not measured there, which is not a count of zero."""
    import anndata
    from scipy import sparse

    genes = pd.Index(
        [gene for one in cells.values() for gene in one.var_names], dtype=object
    ).unique()
    lacking = {name: genes.difference(one.var_names, sort=False) for name, one in cells.items()}
    roomy = sum(len(lacking[name]) * one.n_obs for name, one in cells.items()) <= _MOST_MISSING
    for name, absent in lacking.items():
        if not len(absent):
            continue
        fate = "Their counts there are missing" if roomy else "The joined cells leave them out"
        listed = ", ".join(absent[:5]) + ", ..." * (len(absent) > 5)
        not_measured("panels", f"{name} lacks {counted(len(absent), 'gene')} ({listed}). {fate}.")
        if roomy:
            one = cells[name]
            gaps = np.full((one.n_obs, len(absent)), np.nan, np.float32)
            counts = sparse.hstack([sparse.csr_matrix(one.X, dtype=np.float32), gaps], "csr")
            var = pd.DataFrame(index=one.var_names.append(absent))
            cells[name] = anndata.AnnData(counts, obs=one.obs, var=var, obsm=dict(one.obsm))
