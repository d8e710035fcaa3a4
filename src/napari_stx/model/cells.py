"""Cells, and the molecules that they hold.

Cells are an AnnData with raw counts in ``X``, (x, y) or (x, y, z) in ``obsm["spatial"]``, and in
``obs["cell_id"]`` the positive id that masks, outlines and molecules share. ``obs["sample"]``, if
present, separates tissues that must not be neighbours. Bins and spots have the same form.
Cells that come from images have ``obs["field"]``, and ``obs["at_edge"]`` if that edge cuts them.
``obs["has_nucleus"]``, if present, is false for cells that are known only by their molecules.
Proteins that another tool measured are columns of ``obs`` that begin with `PROTEIN`.
"""

from __future__ import annotations

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from napari_stx.model.buckets import Buckets
from napari_stx.model.molecule_table import MoleculeTable
from napari_stx.model.molecules import gene_names
from napari_stx.model.raster import Masks
from napari_stx.model.results import Result

if TYPE_CHECKING:
    from anndata import AnnData

PROTEIN = "protein_"
_BLOCK = 2**15  # cells that are counted at once


@dataclass(frozen=True, eq=False)
class Assignment:
    """What the assign stage gives."""

    cells: AnnData
    molecules: pd.DataFrame | MoleculeTable | None = None
    """The molecules that were given, in order, with ``cell_id``; a DataFrame if they were one."""
    masks: Masks | None = None
    outlines: pd.Series | None = None
    """Shapely polygons in (x, y), indexed by cell id."""
    extras: Mapping[str, Result] = field(default_factory=dict)
    """What the method learned on the way, such as cell types or maps."""
    nucleus_outlines: pd.Series | None = None
    """As `outlines`, if nuclei came as polygons, which are more exact than their mask."""


def is_whole(obs: pd.DataFrame) -> np.ndarray:
    """Which cells a summary per cell may use: those not known to be cut by the field's edge."""
    if "at_edge" not in obs:
        return np.ones(len(obs), bool)
    return ~obs["at_edge"].isin([True, "True", "true", "TRUE"]).to_numpy(bool)


def count_cells(molecules: pd.DataFrame | MoleculeTable, cells: pd.DataFrame) -> AnnData:
    """The count matrix of molecules that have a ``cell_id``.

    `cells` is indexed by cell id, with columns x, y and perhaps z; its other columns go to ``obs``.
    Rejected calls are not counted, and controls go to ``obs["control_counts"]``.

    Returns
    -------
    AnnData
        Cells by genes, with positions in ``obsm["spatial"]``.

    Examples
    --------
    >>> import napari_stx as stx
    >>> import pandas as pd
    >>> calls = pd.DataFrame({"x": 0, "y": 0, "gene": "Sst", "cell_id": [7, 7, 0]})
    >>> cells = pd.DataFrame({"x": 0, "y": 0}, index=[7])
    >>> stx.count_cells(stx.as_molecules(calls), cells).X.toarray().tolist()
    [[2]]
    """
    from anndata import AnnData
    from scipy import sparse

    if isinstance(molecules, MoleculeTable):
        names, parts = molecules.gene_names(), molecules.parts(["cell_id", "gene", "rejected"])
    else:
        names, parts = gene_names(molecules), iter([molecules])
    genes, controls, dealt = pd.Index(names, dtype=object), np.zeros(len(cells), int), Buckets()
    for part in parts:
        row, codes = cells.index.get_indexer(part["cell_id"]), part["gene"].cat.codes.to_numpy()
        column = np.append(genes.get_indexer(part["gene"].cat.categories), -1)[codes]
        inside = (row >= 0) & (codes >= 0) & (part["rejected"] == "").to_numpy()
        controls += np.bincount(row[inside & (column < 0)], minlength=len(cells))
        block = np.where(inside & (column >= 0), row // _BLOCK, -1)
        dealt.add(block, row=row.astype(np.int32), column=column.astype(np.int32))
    blocks = []
    for start in range(0, max(len(cells), 1), _BLOCK):
        none = np.zeros(0, np.int32)
        own = dealt.read([start // _BLOCK])[0] or {"row": none, "column": none}
        entries = np.ones_like(own["row"]), (own["row"] - start, own["column"])
        shape = min(_BLOCK, len(cells) - start), len(genes)
        blocks.append(sparse.csr_matrix(entries, shape).copy())  # without the room of duplicates
    counts = sparse.vstack(blocks, "csr")
    axes = [axis for axis in "xyz" if axis in cells]
    obs = cells.drop(columns=axes).assign(
        cell_id=cells.index.to_numpy(np.int64),
        total_counts=(counts @ np.ones(len(genes), np.int32)).astype(int),
        control_counts=controls,
    )
    obs.index = pd.Index([str(cell) for cell in cells.index], dtype=object)
    spatial = cells[axes].to_numpy(float)
    return AnnData(counts, obs=obs, var=pd.DataFrame(index=genes), obsm={"spatial": spatial})


def sharing_arrays(cells: AnnData) -> AnnData:
    """A copy that takes new columns and results, but shares the arrays, which may be gigabytes."""
    from anndata import AnnData

    if cells.is_view or cells.raw is not None:
        return cells.copy()
    named = {key: dict(getattr(cells, key)) for key in ("obsm", "varm", "obsp", "varp", "layers")}
    named["layers"].pop(None, None)  # X, in the newest anndata
    return AnnData(cells.X, cells.obs.copy(), cells.var.copy(), deepcopy(dict(cells.uns)), **named)
