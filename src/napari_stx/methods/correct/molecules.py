"""The calls that a user has rejected, and the spots that a user has added."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from napari_stx.methods.correct.counts import in_sample
from napari_stx.model.edits import Edit
from napari_stx.model.molecule_table import MoleculeTable
from napari_stx.model.molecules import concatenated

ADDED = "added_by_user"
"""The column that marks the spots which count because a user said so."""


class Verdicts:
    """What edits say of calls. The last word on a call stands."""

    def __init__(self, calls: MoleculeTable | None, edits: Sequence[Edit]) -> None:
        self._calls = calls
        aimed = [edit for edit in edits if edit.kind in ("add", "reject") and edit.points]
        self._near = _near_any(calls, aimed) if calls is not None and aimed else pd.DataFrame()
        self._new: list[Edit] = []
        """The added spots that no call stands for. Their rows follow those of the calls."""
        self._counts: dict[int, bool] = {}

    @property
    def rejected(self) -> list[int]:
        """The rows of the rejected calls."""
        return [row for row, counts in self._counts.items() if not counts]

    def edit(self, edit: Edit) -> bool:
        """Add or reject a spot, and say whether that was possible."""
        calls = self._calls
        if calls is None or not edit.points or edit.name not in calls.genes:
            return False
        near = calls_near(self._near, edit, edit.radius)
        if self._new:
            near = pd.concat([near, calls_near(self._new_rows(), edit, edit.radius)])
        rows = same_spot(near, edit).tolist()
        if edit.kind == "add" and not rows:
            rows = [len(calls) + len(self._new)]
            self._new.append(edit)
        self._counts |= dict.fromkeys(rows, edit.kind == "add")
        return bool(rows)

    def with_added(
        self, cells_under: Callable[[pd.DataFrame], np.ndarray]
    ) -> tuple[MoleculeTable | None, np.ndarray]:
        """The calls with the added spots passing, and the rows that did not pass before."""
        calls = self._calls
        rows = np.array([row for row, counts in self._counts.items() if counts], int)
        if calls is None or not (len(rows) or self._new):
            return calls, rows
        found, new = len(calls), self._new_rows()
        spots = self._near[self._near["rejected"] != ""][[*"zyx"]]
        spots = pd.concat([one for one in (spots, new[[*"zyx"]]) if len(one)] or [spots])
        spots = spots[spots.index.isin(rows)]
        calls = _appended(calls, new) if self._new else calls
        placed: dict[str, Any] = {}
        if "cell_id" in calls and len(spots):
            placed = {"cell_id": cells_under(spots), "cell_probability": np.ones(len(spots))}
        placed = {name: values for name, values in placed.items() if name in calls}

        def mark(part: pd.DataFrame) -> dict[str, Any]:
            chosen = among(part, rows)
            reasons = with_reason(part["rejected"], "", chosen)
            columns = {"rejected": reasons, ADDED: chosen | (part.index >= found)}
            at = part.index.get_indexer(spots.index)
            for name, values in placed.items():
                columns[name] = part[name].to_numpy(copy=True)
                columns[name][at[at >= 0]] = values[at >= 0]
            return columns

        return calls.map(mark, ["rejected", *placed]), spots.index.to_numpy()

    def _new_rows(self) -> pd.DataFrame:
        assert self._calls is not None
        names = "gene", "y", "x", "z", "intensity", "snr", "sample"
        rows = [(e.name, *e.points[0], e.z or 0.0, e.intensity, e.snr, e.sample) for e in self._new]
        table = pd.DataFrame(rows, len(self._calls) + np.arange(len(rows)), names)
        return table.astype({"intensity": float, "snr": float})


def among(part: pd.DataFrame, rows: Sequence[int] | np.ndarray) -> np.ndarray:
    """Which of a part's rows have these numbers."""
    at, chosen = part.index.get_indexer(rows), np.zeros(len(part), bool)
    chosen[at[at >= 0]] = True
    return chosen


def with_reason(reasons: Any, reason: str, chosen: np.ndarray) -> pd.Categorical:
    """A copy of the column ``rejected``, in which the `chosen` rows have this reason."""
    reasons = pd.Categorical(reasons)
    reasons = reasons.set_categories(reasons.categories.union([reason], sort=False))
    reasons[chosen] = reason
    return reasons


def _near_any(calls: MoleculeTable, edits: Sequence[Edit]) -> pd.DataFrame:
    """By row, the calls that these edits could be aimed at. Each part is read once at most."""
    names = [n for n in (*"zyx", "gene", "sample", "cluster_size", "rejected") if n in calls]
    boxes = [np.tile(e.points[0], 2) + e.radius * np.array([-1, -1, 1, 1]) for e in edits]
    touched, found = np.array([calls.touching(box) for box in boxes]), [calls.empty[names]]
    for index in np.flatnonzero(touched.any(0)).tolist():
        part = calls.part(index, names)
        own = compress(edits, touched[:, index])
        rows = np.concatenate([calls_near(part, edit, edit.radius).index for edit in own])
        found.append(part.loc[np.unique(rows)])
    return concatenated(found).set_axis(np.concatenate([one.index for one in found]))


def calls_near(calls: pd.DataFrame, edit: Edit, reach: float) -> pd.DataFrame:
    """The places of the calls of an edit's gene in a square around its point, by row."""
    (y, x), *_ = edit.points
    down = calls["y"].to_numpy()
    near = calls.iloc[np.flatnonzero((down >= y - reach) & (down <= y + reach))]
    own = (near["gene"] == edit.name) & ((near["x"] - x).abs() <= reach)
    return near[own & in_sample(near, edit.sample)].filter([*"zyx", "cluster_size", "rejected"])


def same_spot(near: pd.DataFrame, edit: Edit) -> pd.Index:
    """Of some calls, the one that an edit is aimed at, with the other molecules of its cluster."""
    places = near[["z", "y", "x"]].to_numpy(float)
    across = np.linalg.norm(places[:, 1:] - edit.points[0], axis=1)
    # Depth is known less well than position.
    distance = across if edit.z is None else np.hypot(across, (places[:, 0] - edit.z) / 3)
    if not (distance <= edit.radius).any():  # the planes may have been given another step
        distance = across * (2 if edit.kind == "add" else 10)
    if not (distance <= edit.radius).any():
        return near.index[:0]
    nearest = int(np.nanargmin(distance))
    if "cluster_size" in near and near["cluster_size"].iloc[nearest] > 1:
        return near.index[(places == places[nearest]).all(1)]
    return near.index[[nearest]]


def _appended(calls: MoleculeTable, new: pd.DataFrame) -> MoleculeTable:
    """The calls and then the new ones, in the calls' own types. What is unknown is missing."""
    from scipy.spatial import distance

    last = max(part.to_numpy().max(initial=0) for part in calls.parts(["molecule_id"]))
    new = new.assign(molecule_id=last + 1 + np.arange(len(new)), rejected="", cluster_size=1)
    if len(some := calls.sample(100_000, ["y", "x", "tile"])):
        nearest = [distance.cdist([yx], some[["y", "x"]]).argmin() for yx in new[["y", "x"]].values]
        new["tile"] = some["tile"].to_numpy()[nearest]
    columns = {}
    for name, dtype in calls.empty.dtypes.items():
        blank = 0 if dtype.kind in "biu" else np.nan
        values = new[name] if name in new else pd.Series(blank, new.index)
        # A stored table knows its other categories only once its parts are read.
        is_open = dtype == "category" and name != "gene"
        columns[name] = values.replace("", None) if name == "sample" else values
        columns[name] = columns[name].astype("category" if is_open else dtype)
    added = MoleculeTable.of(pd.DataFrame(columns))
    return MoleculeTable(calls.empty, calls.sources + added.sources)
