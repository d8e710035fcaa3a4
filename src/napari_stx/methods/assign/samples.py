"""Keeping the samples of one table of molecules apart."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar, cast

import numpy as np
import pandas as pd
import shapely
from scipy.spatial import KDTree

from napari_stx.model.cells import Assignment, count_cells
from napari_stx.model.errors import InputError
from napari_stx.model.molecules import as_molecules
from napari_stx.model.work import record, warn

F = TypeVar("F", bound=Callable[..., Assignment])

_MAX_PROBES = 100_000
# Shares of a sample's molecules whose nearest is another sample's.
_TOUCHING, _OVERLAID = 0.01, 0.1


def within_samples(function: F) -> F:
    """Make a method give each cell one ``obs["sample"]``, and only molecules of that sample.

    The method gets the table from `as_molecules`. Samples that share coordinates are fitted side by
    side, so that they still share their types.
    """

    @functools.wraps(function)
    def wrapper(molecules: pd.DataFrame, *data: Any, **keywords: Any) -> Assignment:
        molecules = as_molecules(molecules)
        if "sample" not in molecules:
            return function(molecules, *data, **keywords)
        sample, names = pd.factorize(molecules["sample"], use_na_sentinel=False)
        xy = molecules[["x", "y"]].to_numpy()
        given = inspect.signature(function).bind(molecules, *data, **keywords).arguments
        masked = given.get("masks") is not None
        if _overlap(xy, sample) <= (_OVERLAID if masked else _TOUCHING):
            return _vote_samples(function(molecules, *data, **keywords), sample, names)
        if masked:
            raise InputError(
                f"The samples, such as {names[0]} and {names[1]}, share coordinates, so one mask "
                "cannot fit them all: run each sample with its own masks."
            )
        shifts = _side_by_side(xy, sample)
        result = function(molecules.assign(x=xy[:, 0] + shifts[sample]), *data, **keywords)
        record(map_shift_um=dict(zip(map(str, names), shifts.tolist(), strict=True)))
        warn("The samples share coordinates, so maps show them side by side, and there is no mask.")
        return _unshift(_vote_samples(result, sample, names), molecules["x"], shifts)

    return cast(F, wrapper)


def _overlap(xy: np.ndarray, sample: np.ndarray) -> float:
    rows = np.flatnonzero(np.isfinite(xy).all(1))
    rows = rows[:: len(rows) // _MAX_PROBES + 1]
    if len(np.unique(sample[rows])) < 2:
        return 0.0
    pairs = sample[rows][KDTree(xy[rows]).query(xy[rows], 2)[1]]
    mixed = (pairs != sample[rows, None]).any(1)
    return float(pd.Series(mixed).groupby(sample[rows]).mean().max())


def _side_by_side(xy: np.ndarray, sample: np.ndarray) -> np.ndarray:
    """How far to move each sample along x. The first stays."""
    groups = pd.DataFrame(np.where(np.isfinite(xy), xy, np.nan)).groupby(sample)
    low, high = groups.min().fillna(0).to_numpy(), groups.max().fillna(0).to_numpy()
    room = high[:, 0] - low[:, 0] + ((high - low).max() / 2 or 1.0)
    return low[0, 0] + np.cumsum(room) - room - low[:, 0]


def _vote_samples(result: Assignment, sample: np.ndarray, names: pd.Index) -> Assignment:
    """Each cell in the sample of most of its molecules, or of the nearest, and without others'."""
    molecules, cells = result.molecules, result.cells
    assert molecules is not None
    row = pd.Index(cells.obs["cell_id"]).get_indexer(molecules["cell_id"])
    held, width = row >= 0, max(len(names), 1)
    votes = pd.Series(row[held] * width + sample[held]).value_counts(sort=False)
    voted, winner = np.divmod(votes.sort_values(ascending=False, kind="stable").index, width)
    own, empty = np.zeros(cells.n_obs, np.intp), np.ones(cells.n_obs, bool)
    own[voted[~voted.duplicated()]], empty[voted] = winner[~voted.duplicated()], False
    xy = molecules[["x", "y"]].to_numpy()
    if width > 1 and empty.any() and len(placed := np.flatnonzero(np.isfinite(xy).all(1))):
        own[empty] = sample[placed[KDTree(xy[placed]).query(cells.obsm["spatial"][empty, :2])[1]]]
    cells.obs["sample"] = pd.Categorical.from_codes(own, [str(name) for name in names] or [""])
    if (stray := held & (np.append(own, 0)[row] != sample)).any():
        columns = molecules.columns.intersection(["cell_id", "cell_probability"])
        molecules = molecules.assign(**{name: molecules[name].mask(stray, 0) for name in columns})
        counts = count_cells(molecules, pd.DataFrame(index=pd.Index(cells.obs["cell_id"])))
        cells.X = counts.X
        for name in ("total_counts", "control_counts"):
            cells.obs[name] = counts.obs[name].to_numpy()
    return replace(result, molecules=molecules)


def _unshift(result: Assignment, x: pd.Series, shifts: np.ndarray) -> Assignment:
    assert result.molecules is not None and result.outlines is not None
    shift = shifts[result.cells.obs["sample"].cat.codes]
    result.cells.obsm["spatial"] = centres = np.array(result.cells.obsm["spatial"])
    centres[:, 0] -= shift
    shapes = result.outlines.to_numpy(object, copy=True)
    corners, owner = shapely.get_coordinates(shapes, return_index=True)
    corners[:, 0] -= shift[owner]
    outlines = pd.Series(shapely.set_coordinates(shapes, corners), result.outlines.index, object)
    return replace(result, molecules=result.molecules.assign(x=x), masks=None, outlines=outlines)
