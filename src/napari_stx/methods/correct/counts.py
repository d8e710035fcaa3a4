"""The table of cells after corrections."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import sparse

from napari_stx.methods.correct.shapes import CellShapes, area_of, inside
from napari_stx.model.cells import count_cells
from napari_stx.model.edits import Edit
from napari_stx.model.molecule_table import MoleculeTable

if TYPE_CHECKING:
    from anndata import AnnData

_TOTALS = ("total_counts", "control_counts")


def in_sample(table: pd.DataFrame, sample: str) -> Any:
    """Which rows an edit of this sample may touch."""
    return (table["sample"] == sample).to_numpy() if sample and "sample" in table else True


def centres_of(cells: AnnData, shapes: CellShapes) -> pd.DataFrame:
    """The centre of each cell that remains, by id, with its sample."""
    spatial = np.asarray(cells.obsm["spatial"], float)
    table = pd.DataFrame(spatial, cells.obs["cell_id"].to_numpy(), list("xyz"[: spatial.shape[1]]))
    moved = {cell: shape.centroid.coords[0] for cell, shape in shapes.changed.items()}
    table = table.reindex(table.index.union(pd.Index(moved, dtype=int), sort=False))
    if moved:
        table.loc[list(moved), ["x", "y"]] = list(moved.values())
    for split in shapes.relabels if "z" in table else ():
        if split.area is not None and split.sources and {split.target, *split.sources} <= {*moved}:
            table.loc[split.target, "z"] = table.loc[split.sources[0], "z"]
    table = table.drop(index=list(shapes.deleted), errors="ignore").fillna(table.mean())
    return table.assign(sample=table.index.map(shapes.samples))


def recounted(
    cells: AnnData, molecules: MoleculeTable | None, shapes: CellShapes, touched: set[int]
) -> AnnData:
    """Touched cells are counted again. The rest keep their rows, which may be a vendor's own."""
    from anndata import AnnData

    if not (touched or shapes.changed or shapes.deleted):
        return cells.copy()
    centres = centres_of(cells, shapes)
    samples = centres.pop("sample")
    ids = cells.obs["cell_id"].to_numpy()
    old = pd.Index(ids).get_indexer(centres.index)
    obs = _rows(cells.obs, old, centres.index)
    if "sample" in obs:
        obs["sample"] = pd.Categorical(samples.replace("", None))
    merged_ids = ids.copy()
    for relabel in shapes.relabels:
        if relabel.area is None and relabel.only != "nuclei":
            merged_ids[np.isin(merged_ids, relabel.sources or ())] = relabel.target
    row = centres.index.get_indexer(merged_ids)
    kept = np.flatnonzero(row >= 0)
    ones = np.ones(len(kept), cells.X.dtype)
    gather = sparse.csr_matrix((ones, (row[kept], kept)), (len(old), cells.n_obs))
    counts = gather @ sparse.csr_matrix(cells.X)
    totals = {n: gather @ cells.obs[n].to_numpy() for n in _TOTALS if n in obs}
    if molecules is not None and "cell_id" in molecules:
        again = centres.index.isin(touched)
        own = molecules.where(lambda part: part["cell_id"].isin(touched), ["cell_id"])
        fresh = count_cells(own.to_frame(["gene", "is_control", "rejected", "cell_id"]), centres)
        columns = fresh.var_names.get_indexer(cells.var_names)
        recount = sparse.hstack([fresh.X, sparse.csr_matrix((len(old), 1))], "csr")[:, columns]
        counts = counts.multiply(~again[:, None]) + recount.multiply(again[:, None])
        totals = {name: np.where(again, fresh.obs[name], one) for name, one in totals.items()}
    for name, values in totals.items():
        obs[name] = values.astype(cells.obs[name].dtype)
    if "has_nucleus" in obs:  # A cell gains one by a merge, or by having one drawn.
        given = [one.target for one in shapes.relabels if one.only == "nuclei"]
        merged = gather @ cells.obs["has_nucleus"].to_numpy(int) > 0
        drawn = obs["has_nucleus"].isna() & ~centres.index.isin(given)
        obs["has_nucleus"] = pd.array(merged | centres.index.isin(given), "boolean")
        obs["has_nucleus"] = obs["has_nucleus"].mask(drawn)
    if "area" in obs:
        areas = obs["cell_id"].map({c: s.area for c, s in shapes.changed.items() if s.area})
        obs["area"] = areas.fillna(obs["area"].astype(float))
    made = AnnData(sparse.csr_matrix(counts, dtype=cells.X.dtype), obs, cells.var.copy())
    if not (touched or shapes.changed):
        made = cells[old].copy()  # Nothing but rows is lost, so layers and embeddings still hold.
    made.uns, made.obsm["spatial"] = dict(cells.uns), centres.to_numpy()
    return made


def _rows(obs: pd.DataFrame, old: np.ndarray, ids: pd.Index) -> pd.DataFrame:
    """The rows `old`, with a blank one for each -1, in types that can still be stored."""
    if (old < 0).any():
        kinds = {"b": "boolean", "i": "Int64", "u": "UInt64", "O": "category"}
        obs = obs.astype({k: kinds[t.kind] for k, t in obs.dtypes.items() if t.kind in kinds})
    names = [obs.index[at] if at >= 0 else f"drawn-{n}" for at, n in zip(old, ids, strict=True)]
    rows = obs.reset_index(drop=True).reindex(old).set_axis(pd.Index(names, dtype=object))
    return rows.assign(cell_id=ids.to_numpy())


def name_regions(cells: AnnData, edits: Sequence[Edit]) -> None:
    """Put the regions' names into ``obs["region"]``. Cells in none keep what the data gave."""
    if not edits:
        return
    x, y = np.asarray(cells.obsm["spatial"], float).T[:2]
    names = np.full(cells.n_obs, None, object)
    if "region" in cells.obs:
        names[:] = cells.obs["region"].astype(object).map(str, na_action="ignore")
    for edit in edits:
        names[inside(area_of(edit), y, x) & in_sample(cells.obs, edit.sample)] = edit.name
    listed = dict.fromkeys([*(edit.name for edit in edits), *pd.Series(names).dropna().unique()])
    cells.obs["region"] = pd.Categorical(names, list(listed))
