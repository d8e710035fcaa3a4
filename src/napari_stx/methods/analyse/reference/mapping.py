"""Mapping reference cells to the tissue by a coupling between metacells of the two."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import numpy as np
import pandas as pd
from pydantic import Field

from napari_stx.methods.analyse.neighbours.labelled import members_of
from napari_stx.methods.analyse.reference.imputation import accuracy, chosen_genes, imputed_genes
from napari_stx.methods.analyse.reference.matrices import jointly_scaled, unit_rows
from napari_stx.methods.analyse.reference.pairing import Paired, with_checks
from napari_stx.model.parameters import Advanced, Names, as_names
from napari_stx.model.results import CellValues, Result, Table
from napari_stx.model.work import progress, record, track, warn
from napari_stx.numerics.graphs import indicator_matrix, row_standardised
from napari_stx.numerics.pca import varying_axes

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix

Groups = Advanced[Annotated[int, Field(ge=10, le=5000)]]

_COMPONENTS = 30
_SPATIAL_WEIGHT = 0.5  # the tissue's extent, beside expression as a vector of length one


@dataclass(frozen=True, eq=False)
class Metacells:
    """The cells of one data set, in groups that are few enough to pair all with all."""

    scores: np.ndarray
    """Each cell's expression, on components that both sides share, as a vector of length one."""
    group: np.ndarray

    @property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.group)

    @property
    def mean(self) -> csr_matrix:
        """The matrix that averages the cells of each group."""
        return row_standardised(indicator_matrix(self.group)).astype(np.float32)


Solver = Callable[[Paired, Metacells, Metacells], np.ndarray]
"""Gives the transport plan: (the tissue's metacells, the reference's)."""


@dataclass(frozen=True, eq=False)
class Coupling:
    """A plan between groups, which multiplies like weights of tissue cells by reference cells."""

    tissue: Metacells
    reference: Metacells
    plan: np.ndarray

    def __matmul__(self, values: np.ndarray) -> np.ndarray:
        weights = self.plan / self.plan.sum(axis=1, keepdims=True)
        return (weights @ (self.reference.mean @ values)).astype(np.float32)[self.tissue.group]


def solve(paired: Paired, solver: Solver, groups: int, seed: int) -> Coupling:
    """Condense both sides to at most so many groups, and find the plan between them."""
    progress("Grouping cells")
    tissue, reference = jointly_scaled(paired.tissue, paired.reference)
    axes = varying_axes(reference, _COMPONENTS)
    ours, theirs = unit_rows(tissue @ axes), unit_rows(reference @ axes)
    near = ~paired.data.strays
    places = paired.data.positions - paired.data.positions[near].mean(axis=0)
    places *= _SPATIAL_WEIGHT / (np.sqrt(places[near].var(axis=0).sum()) or 1)
    places[~near] = places[~near].clip(places[near].min(axis=0), places[near].max(axis=0))
    types = np.zeros(len(theirs), int) if paired.labels is None else paired.labels.codes
    sides = (
        Metacells(ours, _metacells(np.c_[ours, places], paired.data.samples, groups, seed)),
        Metacells(theirs, _metacells(theirs, types, groups, seed)),
    )
    return Coupling(*sides, solver(paired, *sides).astype(float) + 1e-300)


def map_cells(paired: Paired, solver: Solver, genes: Names, groups: int, seed: int) -> CellValues:
    """The types that land on each cell; with each reference cell's place, and the accuracy."""
    columns = chosen_genes(paired, genes) if as_names(genes) else None
    coupling = solve(paired, solver, groups, seed)
    record(tissue_groups=coupling.plan.shape[0], reference_groups=coupling.plan.shape[1])
    labels = paired.labels
    if labels is None:
        warn(
            "No column of the reference is clearly cell types, so it was clustered: set label_key."
        )
        found = _metacells(coupling.reference.scores, np.zeros(len(paired.names), int), 10, seed)
        labels = pd.Categorical.from_codes(found, [f"group_{i + 1}" for i in np.unique(found)])
    shares = coupling @ np.eye(len(labels.categories), dtype=np.float32)[labels.codes]
    extras: dict[str, Result] = {
        "places": _likeliest_places(paired, coupling, labels),
        "accuracy": accuracy(paired, lambda rest: solve(rest, solver, groups, seed), seed, folds=1),
        "overlap": paired.overlap,
    }
    if columns is not None:
        extras["imputed"] = imputed_genes(paired, coupling, columns)
    table = paired.data.per_cell(pd.DataFrame(shares, columns=labels.categories))
    return with_checks(CellValues(table, label="Share of the cells placed here", extras=extras))


def _metacells(points: np.ndarray, classes: np.ndarray, most: int, seed: int) -> np.ndarray:
    """Number about `most` groups of similar points, none of which spans two classes."""
    from sklearn.cluster import MiniBatchKMeans

    if len(points) <= most:
        return np.arange(len(points))
    group, used = np.empty(len(points), np.intp), 0
    for rows in track(members_of(classes), "Grouping cells"):
        count = max(len(rows) * most // len(points), 1)
        means = MiniBatchKMeans(
            count, init="random", n_init=1, batch_size=4096, max_iter=10, random_state=seed
        )
        group[rows] = used + means.fit_predict(points[rows].astype(np.float32))
        used += count
    return np.unique(group, return_inverse=True)[1]


def _likeliest_places(paired: Paired, coupling: Coupling, labels: pd.Categorical) -> Table:
    """For each reference cell, its likeliest cell of the tissue, and how sure that is."""
    tissue, reference, data = coupling.tissue, coupling.reference, paired.data
    posterior = coupling.plan / coupling.plan.sum(axis=0)
    home = (posterior / tissue.sizes[:, None]).argmax(axis=0)[reference.group]
    members = members_of(tissue.group)
    best = np.empty(len(home), np.intp)
    for group, rows in pd.Series(home).groupby(home).indices.items():
        among = members[group]
        best[rows] = among[(reference.scores[rows] @ tissue.scores[among].T).argmax(axis=1)]
    cells = data.cells.obs.iloc[data.rows[best]]
    table = {
        "reference_cell": paired.names.to_numpy(object),
        "type": np.asarray(labels, object),
        "probability": posterior[home, reference.group] / tissue.sizes[home],
        "cell": cells.index.to_numpy(object),
        **dict(zip("xyz", data.positions[best].T, strict=False)),
        **({"sample": cells["sample"].to_numpy(object)} if "sample" in cells else {}),
    }
    ranked = pd.DataFrame(table).sort_values("probability", ascending=False, kind="stable")
    return Table(ranked.reset_index(drop=True), label="The likeliest place of each reference cell")
