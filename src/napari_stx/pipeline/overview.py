"""A line for each sample: how far it has come, what was found in it, and whether that is sound."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import pandas as pd

from napari_stx.model.codebook import kind_of
from napari_stx.model.errors import InputError
from napari_stx.pipeline import qc, study
from napari_stx.pipeline.contents import Contents
from napari_stx.pipeline.digests import digest
from napari_stx.pipeline.project import Project
from napari_stx.pipeline.recipe import Recipe
from napari_stx.pipeline.store import STAGE_STEPS, Store

_WORST_FIRST = (
    *("failed", "stopped", "out of date", "waiting", "accepted"),
    *("not measured", "not checked", "warning", "put right"),
)
_MOST_GENES = 6
_counted: dict[str, tuple[int | None, dict[str, int] | None]] = {}


@dataclass(frozen=True)
class Overview:
    """One sample. A count is None until its step has run."""

    name: str
    columns: Mapping[str, Any] = field(default_factory=dict)
    outcome: str = "waiting"
    """The worst of its QC summary; else "waiting" until it has its cells, and then "passed"."""
    message: str = ""
    """The finding that has that outcome."""
    fields: int | None = None
    cells: int | None = None
    spots: Mapping[str, int] | None = None
    """The molecules that pass, by gene, with the user's corrections."""

    @property
    def state(self) -> Literal["done", "failed", "waiting"]:
        if self.outcome in ("failed", "stopped"):
            return "failed"
        return "waiting" if self.outcome in ("waiting", "out of date") else "done"


def overview(project: Project) -> list[Overview]:
    """Of each sample of a study, or of the only one. Each result is counted only once."""
    members = study.members(Store(project.folder), project.recipe)
    if not members:
        return [_of_sample("", {}, Store(project.folder), project.recipe)]
    return [of_member(member) for member in members.values()]


def of_member(member: study.Member) -> Overview:
    """Of one sample of a study."""
    return _of_sample(
        member.sample.name, member.sample.columns, Store(member.folder), member.recipe
    )


def _of_sample(name: str, columns: Mapping[str, Any], store: Store, recipe: Recipe) -> Overview:
    contents = Contents(store)
    steps = [step for _, step in zip(STAGE_STEPS, contents.steps(recipe), strict=False)]
    findings = [row[2:] for row in qc.findings(steps, contents)]
    findings += [("waiting", "") for step in steps if step.state == "waiting"]
    findings += [("failed", failure)] if (failure := study.failure(store.folder, recipe)) else []
    ranked = [one for outcome in _WORST_FIRST for one in findings if one[0] == outcome]
    outcome, message = ranked[0] if ranked else ("passed", "")
    opened = store.records.get("open")
    try:
        counts = _counts(contents)
    except InputError as error:
        outcome, message, counts = "failed", str(error), (None, None)
    fields = opened.measured.get("fields") if opened else None
    return Overview(name, columns, outcome, message, fields, *counts)


def _counts(contents: Contents) -> tuple[int | None, dict[str, int] | None]:
    made = [(r.stamp, r.outputs) for name, r in contents.coherent().items() if name in STAGE_STEPS]
    key = digest(str(contents.store.folder), made, contents.store.history.digest)
    if key not in _counted:
        cells, spots = contents.edited("cells"), None
        if (calls := contents.edited("molecules", lazily=True)) is not None:
            counts = calls.gene_counts().items()
            spots = {str(gene): int(n) for gene, n in counts if n or kind_of(str(gene)) == "gene"}
        _counted[key] = None if cells is None else cells.n_obs, spots
    return _counted[key]


def as_table(samples: list[Overview]) -> pd.DataFrame:
    """A row of text for each sample. A large panel's spots are summed."""
    genes = list(dict.fromkeys(gene for one in samples for gene in one.spots or ()))
    rows = []
    for one in samples:
        spots = {f"{gene} spots": count for gene, count in (one.spots or {}).items()}
        if len(genes) > _MOST_GENES:
            spots = {"spots": sum(spots.values())} if spots else {}
        counts = {"fields": one.fields, "cells": one.cells, **spots}
        rows.append(
            {"sample": one.name}
            | {name: str(value) for name, value in one.columns.items() if value is not None}
            | {name: f"{count:,}" for name, count in counts.items() if count is not None}
        )
    table = pd.DataFrame(rows, dtype=object).fillna("")
    return table.assign(QC=[one.outcome for one in samples])
