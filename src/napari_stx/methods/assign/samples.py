"""What every assignment shares: samples kept apart, outliers left out, and a check of the yield."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np
import pandas as pd
import shapely

from napari_stx.methods.assign.parts import each_part
from napari_stx.model.cells import Assignment, count_cells
from napari_stx.model.errors import InputError
from napari_stx.model.labels import pixel_positions
from napari_stx.model.molecule_table import MoleculeTable, in_parts
from napari_stx.model.raster import as_masks
from napari_stx.model.results import counted
from napari_stx.model.work import current, not_measured, passed, record, stop, warn
from napari_stx.numerics.outliers import near_box

if TYPE_CHECKING:
    from anndata import AnnData

F = TypeVar("F", bound=Callable[..., Assignment])

_MAX_PROBES = 100_000
# Shares of a sample's molecules whose nearest is another sample's.
_TOUCHING, _OVERLAID = 0.01, 0.1
_FEWEST, _MOST_DUST = 20, 300  # molecules
_LEAST_HELD = 0.03  # nuclei alone hold over a tenth of the molecules in real tissue
_LOADED_BYTES = 250  # for each molecule: a whole table, and the least that methods make of it
_ALWAYS_LOADED = 10**6  # molecules


def within_samples(function: F) -> F:
    """Make a method give each cell one ``obs["sample"]``, and only molecules of that sample.

    The method gets the table from `as_molecules`, if that fits in memory. Samples that share
    coordinates are fitted side by side, so that they still share their types. It stops if hardly
    any molecule has a cell.
    """
    return _wrapped(function, loads=True)


def within_samples_in_parts(function: F) -> F:
    """As `within_samples`, for a method that takes and gives a `MoleculeTable` of any size."""
    return _wrapped(function, loads=False)


def _wrapped(function: F, *, loads: bool) -> F:
    @functools.wraps(function)
    def wrapper(molecules: MoleculeTable, *data: Any, **keywords: Any) -> Assignment:
        molecules = MoleculeTable.of(molecules)
        if loads:
            _check_size(function.__name__, len(molecules))
        given = inspect.signature(function).bind(molecules, *data, **keywords).arguments
        masks = given.get("masks")
        masked = masks is not None

        def assign(table: MoleculeTable) -> Assignment:
            return function(table.to_frame() if loads else table, *data, **keywords)

        samples = _Samples(molecules)
        far = _outliers(samples, masks)
        near = _with_places(molecules, far * np.nan)
        result = _by_sample(assign, near, samples, masked) if "sample" in near else assign(near)
        _check_yield(molecules, result.cells, masked)
        return replace(result, molecules=_with_places(_table(result), far))

    return cast(F, in_parts(wrapper))


def _table(result: Assignment) -> MoleculeTable:
    assert result.molecules is not None
    return MoleculeTable.of(result.molecules)


def _check_size(name: str, molecules: int) -> None:
    needed, allowed = molecules * _LOADED_BYTES, current().memory
    if molecules > _ALWAYS_LOADED and needed > allowed:
        raise InputError(
            f"{name} holds all {molecules:,} molecules in memory, which takes over "
            f"{needed / 1e9:.1f} GB of the {allowed / 1e9:.1f} GB allowed: use learn_cells or "
            "expand, which take any number, or run it on a region, or raise --memory."
        )


class _Samples:
    """A table's samples, if it has any, in order of appearance; and some of its molecules."""

    def __init__(self, table: MoleculeTable) -> None:
        self.table, self.columns = table, ["sample"] * ("sample" in table)
        found = (
            [part["sample"].unique() for part in table.parts(["sample"])] if self.columns else []
        )
        self.names = pd.Index([name for names in found for name in names], dtype=object).unique()
        some = table.sample(_MAX_PROBES * (10 if self.columns else 1), [*"xyz", *self.columns])
        self.xyz, self.sample = some[[*"xyz"]].to_numpy(), self.of(some)

    def of(self, part: pd.DataFrame) -> np.ndarray:
        """Each row's index into the `names`."""
        if not self.columns:
            return np.zeros(len(part), int)
        codes, names = pd.factorize(part["sample"], use_na_sentinel=False)
        return self.names.get_indexer(names.astype(object))[codes]


def _outliers(samples: _Samples, masks: Any) -> pd.DataFrame:
    """By row, the places of the few molecules that would stretch every map over empty space."""
    own = (samples.xyz[samples.sample == i] for i in range(max(len(samples.names), 1)))
    low, high = np.stack(list(map(near_box, own)), -1)

    def beyond(part: pd.DataFrame) -> pd.DataFrame:
        sample, found = samples.of(part) if samples.columns else 0, np.zeros(len(part), bool)
        for axis, along in enumerate(part[name].to_numpy() for name in "xyz"):
            found |= (along < low[axis, sample]) | (along > high[axis, sample])
        return part.iloc[np.flatnonzero(found), :3]

    parts = each_part(beyond, samples.table, [*"xyz", *samples.columns], "Looking for outliers")
    far = pd.concat([samples.table.empty[[*"xyz"]], *parts])
    if masks is not None and len(far):  # The masks may hold a cell out there.
        far = far[pixel_positions(as_masks(masks).widest, far)[:, 0] < 0]
    if len(far):
        not_measured(
            "far_molecules",
            f"{counted(len(far), 'molecule')} far from the tissue, such as at "
            f"x {far['x'].iloc[0]:.6g}, y {far['y'].iloc[0]:.6g}, got no cell.",
        )
    return far


def _with_places(table: MoleculeTable, places: pd.DataFrame) -> MoleculeTable:
    """The table with other coordinates in the rows that `places` has."""

    def moved(part: pd.DataFrame) -> pd.DataFrame:
        part, own = part.copy(), places[places.index.isin(part.index)]
        part.loc[own.index] = own
        return part

    return table.map(moved, list(places.columns)) if len(places) else table


def _check_yield(molecules: MoleculeTable, cells: AnnData, masked: bool) -> None:
    from napari_stx.methods.segment.bodies import FEW_GENES

    held = int(cells.obs["total_counts"].sum() + cells.obs["control_counts"].sum())
    count = sum(int((part["rejected"] == "").sum()) for part in molecules.parts(["rejected"]))
    # In a control with no probes, the few spots are dust, and need not lie in cells.
    few = cells.n_vars <= FEW_GENES and count < max(_MOST_DUST, 2 * cells.n_obs)
    if count < _FEWEST or (masked and cells.n_obs and few and held < _LEAST_HELD * count):
        return
    found = f"Cells hold {held:,} of the {count:,} molecules ({held / count:.1%})"
    if held >= _LEAST_HELD * count:
        passed("molecules_in_cells", f"{found}.")
    elif masked:
        stop(
            "molecules_in_cells",
            f"{found}: check that the masks hold nuclei and lie on the molecules, or use baysor or "
            "ssam, which need none.",
        )
    else:
        stop("molecules_in_cells", f"{found}: raise the method's length, such as bandwidth_um.")


def _by_sample(
    assign: Callable[[MoleculeTable], Assignment],
    molecules: MoleculeTable,
    samples: _Samples,
    masked: bool,
) -> Assignment:
    names = samples.names
    if _overlap(samples.xyz[:, :2], samples.sample) <= (_OVERLAID if masked else _TOUCHING):
        return _vote_samples(assign(molecules), samples)
    if masked:
        raise InputError(
            f"The samples, such as {names[0]} and {names[1]}, share coordinates, so one mask "
            "cannot fit them all: run each sample with its own masks."
        )
    whole = molecules.to_frame()  # as every method that needs no masks holds it
    shifts = _side_by_side(whole[["x", "y"]].to_numpy(), sample := samples.of(whole))
    moved = MoleculeTable.of(whole.assign(x=whole["x"] + shifts[sample]))
    result = assign(moved)
    record(map_shift_um=dict(zip(map(str, names), shifts.tolist(), strict=True)))
    warn("The samples share coordinates, so maps show them side by side, and there is no mask.")
    return _unshift(_vote_samples(result, _Samples(moved)), whole["x"], shifts)


def _overlap(xy: np.ndarray, sample: np.ndarray) -> float:
    from scipy.spatial import KDTree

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


def _vote_samples(result: Assignment, samples: _Samples) -> Assignment:
    """Each cell in the sample of most of its molecules, or of the nearest, and without others'."""
    from scipy import sparse
    from scipy.spatial import KDTree

    molecules, cells, names = _table(result), result.cells, samples.names
    index, shape = pd.Index(cells.obs["cell_id"]), (cells.n_obs, max(len(names), 1))
    votes = sparse.csr_array(shape, dtype=int)
    for part in molecules.parts(["cell_id", "sample"]):
        held = (row := index.get_indexer(part["cell_id"])) >= 0
        votes += sparse.csr_array(
            (np.ones(held.sum(), int), (row[held], samples.of(part)[held])), shape
        )
    own, empty, given = np.zeros(cells.n_obs, np.intp), np.diff(votes.indptr) == 0, votes.tocoo()
    order = np.lexsort((-given.col, given.data))
    own[given.row[order]] = given.col[order]
    xy = samples.xyz[:, :2]
    if shape[1] > 1 and empty.any() and len(placed := np.flatnonzero(np.isfinite(xy).all(1))):
        nearest = KDTree(xy[placed]).query(cells.obsm["spatial"][empty, :2])[1]
        own[empty] = samples.sample[placed[nearest]]
    cells.obs["sample"] = pd.Categorical.from_codes(own, [str(name) for name in names] or [""])
    if (given.col == own[given.row]).all():
        return result
    columns = [name for name in ("cell_id", "cell_probability") if name in molecules]

    def without_strays(part: pd.DataFrame) -> dict[str, pd.Series]:
        row = index.get_indexer(part["cell_id"])
        stray = (row >= 0) & (np.append(own, 0)[row] != samples.of(part))
        return {name: part[name].mask(stray, 0) for name in columns}

    molecules = molecules.map(without_strays, [*columns, "sample"])
    counts = count_cells(molecules, pd.DataFrame(index=index))
    cells.X = counts.X
    for name in ("total_counts", "control_counts"):
        cells.obs[name] = counts.obs[name].to_numpy()
    return replace(result, molecules=molecules)


def _unshift(result: Assignment, x: pd.Series, shifts: np.ndarray) -> Assignment:
    assert result.outlines is not None
    shift = shifts[result.cells.obs["sample"].cat.codes]
    result.cells.obsm["spatial"] = centres = np.array(result.cells.obsm["spatial"])
    centres[:, 0] -= shift
    shapes = result.outlines.to_numpy(object, copy=True)
    corners, owner = shapely.get_coordinates(shapes, return_index=True)
    corners[:, 0] -= shift[owner]
    outlines = pd.Series(shapely.set_coordinates(shapes, corners), result.outlines.index, object)
    molecules = _table(result).to_frame().assign(x=x)
    return replace(result, molecules=molecules, masks=None, outlines=outlines)
