"""Giving a project's cells and molecules the samples that `split_slide` has found."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from napari_stx.model.molecule_table import MoleculeTable
from napari_stx.model.pieces import OWN_COLUMNS, SLIDES, slides_of
from napari_stx.model.results import CellCounts, Result, Table, extra_name
from napari_stx.pipeline.result_kinds import keep_aside

if TYPE_CHECKING:
    from anndata import AnnData


_FARTHEST = 5  # times the usual distance from a cell to its tenth neighbour


def pieces_table(results: Mapping[str, Result], step: str) -> pd.DataFrame | None:
    """A row for each piece, if the step has its result."""
    pieces = results.get(extra_name(step, "pieces"))
    return pieces.table if isinstance(pieces, Table) else None


def lay_on(cells: AnnData, step: str, results: Mapping[str, Result], is_study: bool) -> None:
    """Make the pieces the samples, with their columns. Former samples become ``obs["slide"]``.

    A piece that has no value in a column keeps its slide's.
    """
    obs, table = cells.obs, pieces_table(results, step)
    assert table is not None
    cells.uns[SLIDES] = "slide" * ("sample" in obs)
    if "sample" in obs:
        keep_aside(obs, "slide")
        obs["slide"] = obs["sample"]
    rows = pd.Index(table["sample"]).get_indexer(obs[step].astype(object))
    samples = obs[step]
    if is_study and table["slide"].nunique() == 1:  # a study tells a cell's project by its sample
        samples = samples.cat.rename_categories(lambda name: f"{table['slide'].iloc[0]}/{name}")
    obs["sample"] = samples
    for name in table.columns.drop(list(OWN_COLUMNS)):
        own = pd.Series(table[name].array.take(rows, allow_fill=True), obs.index)
        if name in obs and own[rows >= 0].isna().any() and _is_of_slides(cells, name):
            is_number = own.dtype.kind == obs[name].dtype.kind == "f"
            both = own.astype(object).where(own.notna(), obs[name].astype(object))
            labels = both.map(str, na_action="ignore").astype("category")
            obs[name] = both.astype(float) if is_number else labels
        else:
            if name in obs and not _is_of_slides(cells, name):
                keep_aside(obs, name)
            obs[name] = own
    for name, result in results.items():
        if isinstance(result, CellCounts) and name not in cells.layers:
            _attach_with_gaps(cells, name, result.cells)


def _attach_with_gaps(cells: AnnData, name: str, other: AnnData) -> None:
    """Counts that were made for the cells in pieces. Those of all other cells are missing."""
    from scipy import sparse

    used = cells.obs["sample"].notna().to_numpy()
    if cells.obs_names[used].equals(other.obs_names) and cells.var_names.equals(other.var_names):
        gap = sparse.csr_matrix(np.full((1, cells.n_vars), np.nan, np.float32))
        rows = np.where(used, np.cumsum(used) - 1, other.n_obs)
        cells.layers[name] = sparse.vstack([sparse.csr_matrix(other.X), gap], "csr")[rows]


def _is_of_slides(cells: AnnData, name: str) -> bool:
    values, slides = cells.obs[name], slides_of(cells)
    return bool(
        values.groupby(np.zeros(len(values)) if slides is None else slides, observed=True)
        .nunique()
        .le(1)
        .all()
    )


def with_samples(molecules: Any, cells: AnnData | None) -> Any:
    """A DataFrame or a `MoleculeTable` in its cells' samples, if those are pieces.

    A molecule in no cell goes with the nearest, unless it lies far out on the glass.
    """
    if cells is None or SLIDES not in cells.uns:
        return molecules
    samples_of = _sample_finder(cells)
    if isinstance(molecules, MoleculeTable):
        given = [name for name in ("x", "y", "cell_id", "sample") if name in molecules]
        return molecules.map(lambda part: {"sample": samples_of(part)}, given)
    framed = molecules.assign(sample=samples_of(molecules))
    framed.attrs = molecules.attrs
    return framed


def _sample_finder(cells: AnnData) -> Callable[[pd.DataFrame], Any]:
    from napari_stx.numerics.neighbours import kd_tree, spacing

    xy, slides = np.asarray(cells.obsm["spatial"], float)[:, :2], slides_of(cells)
    ids = pd.Index(cells.obs["cell_id"])

    @cache
    def nearest_on(slide: str | None) -> Callable[[np.ndarray], Any]:
        own = np.isfinite(xy).all(1) & (True if slide is None else np.asarray(slides == slide))
        if not own.any():
            return lambda places: -1
        reach = _FARTHEST * spacing(xy[own], min(10, int(own.sum()) - 1) or 1)
        tree, rows = kd_tree(xy[own]), np.append(np.flatnonzero(own), -1)
        return lambda places: rows[tree.query(places, distance_upper_bound=reach)[1]]

    def samples_of(molecules: pd.DataFrame) -> Any:
        rows, places = np.full(len(molecules), -1), molecules[["x", "y"]].to_numpy()
        if "cell_id" in molecules:
            rows = ids.get_indexer(molecules["cell_id"])
        free = (rows < 0) & np.isfinite(places).all(1)
        apart = slides is not None and "sample" in molecules
        for slide in molecules["sample"].dropna().unique() if apart else [None]:
            asked = free & (np.asarray(molecules["sample"] == slide) if apart else True)
            if asked.any():
                rows[asked] = nearest_on(slide)(places[asked])
        return cells.obs["sample"].array.take(rows, allow_fill=True)

    return samples_of


def within_pieces(inputs: Mapping[str, Any], cells: AnnData) -> dict[str, Any]:
    """An analysis's inputs, without the debris and the pieces that are left out."""
    found = dict(inputs)
    if SLIDES not in cells.uns:
        return found
    if inputs.get("molecules") is not None:
        molecules = with_samples(inputs["molecules"], cells)
        found["molecules"] = (
            molecules.where(lambda part: part["sample"].notna(), ["sample"])
            if isinstance(molecules, MoleculeTable)
            else molecules[molecules["sample"].notna()]
        )
    if inputs.get("cells") is not None and cells.obs["sample"].isna().any():
        found["cells"] = cells[cells.obs["sample"].notna()].copy()
    if inputs.get("regions") is not None and (slides := slides_of(cells)) is not None:
        # Analyses look a region up by its sample, or by the first part of that name.
        regions, pairs = inputs["regions"], set(zip(slides, cells.obs["sample"], strict=True))
        own = [
            regions[regions["sample"] == slide].assign(sample=name)
            for slide, name in sorted(one for one in pairs if pd.notna(one[1]))
            if slide not in ("", name, name.partition("/")[0])
        ]
        found["regions"] = pd.concat([regions, *own]).sort_index(kind="stable")
    return found
