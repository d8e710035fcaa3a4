"""Joining the projects of several samples into one set of tables."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from napari_stx.methods.registry import STAGES
from napari_stx.model.cells import Assignment
from napari_stx.model.dataset import Dataset
from napari_stx.model.errors import InputError
from napari_stx.model.molecules import as_molecules
from napari_stx.model.work import warn
from napari_stx.pipeline.contents import Contents
from napari_stx.pipeline.history import EDITS
from napari_stx.pipeline.store import INDEX


def join(samples: Mapping[str, Contents], assigned: bool) -> Dataset:
    """One table with a ``sample`` column. Ids are made unique; each sample keeps its own frame."""
    units = {project.unit for project in samples.values()}
    if len(units) > 1:
        raise InputError("Only some samples have a known pixel size: give it with --pixel-size.")
    molecules, cells, outlines = {}, {}, []
    first_id = 0
    for name, project in samples.items():
        for record in filter(None, map(project.store.records.get, STAGES)):
            for message in record.warnings:
                warn(f"{name}: {message}")
        calls, found, shapes = (
            project.edited("molecules"),
            project.cells([]),
            project.edited("outlines"),
        )
        if calls is not None and "cell_id" in calls:
            calls = calls.assign(cell_id=np.where(calls["cell_id"], calls["cell_id"] + first_id, 0))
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
            warn(f"The sample {name} has no cells, so the analyses leave it out.")
    table = _join_molecules(molecules) if molecules else None
    shapes = pd.concat(outlines) if outlines else None
    unit: Any = units.pop()
    return Dataset(
        f"{len(samples)} samples: {', '.join(samples)}",
        tuple(file for project in samples.values() for file in _files(project)),
        unit,
        molecules=table,
        assignment=Assignment(_join_cells(cells), table, outlines=shapes) if cells else None,
    )


def _files(sample: Contents) -> list[Path]:
    """The files that change whenever a sample's results should."""
    store = sample.store
    return [store.folder / INDEX, store.folder / EDITS, *map(Path, store.records["open"].files)]


def _join_molecules(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    genes = list(
        dict.fromkeys(g for table in tables.values() for g in table["gene"].cat.categories)
    )
    joined = pd.concat([as_molecules(table, genes) for table in tables.values()], ignore_index=True)
    codes = np.repeat(np.arange(len(tables)), [len(table) for table in tables.values()])
    joined["sample"] = pd.Categorical.from_codes(codes, list(tables))
    if "cell_id" in joined:
        joined["cell_id"] = joined["cell_id"].fillna(0).astype(np.int64)
    return as_molecules(joined.drop(columns="molecule_id"))


def _join_cells(cells: Mapping[str, Any]) -> Any:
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
    # A gene that one panel lacks was not measured there, which is not a count of zero.
    joined = anndata.concat(cells, join="inner", index_unique="-")
    joined.obs["sample"] = joined.obs["sample"].astype("category")
    if dropped := len({gene for one in cells.values() for gene in one.var_names}) - joined.n_vars:
        warn(f"{dropped} genes are not in every sample, so the joined cells leave them out.")
    return joined
