"""What a result, or a row of its table, looks like on the tissue."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from napari_stx.gui.layers.colouring import Source
from napari_stx.model.results import CellValues, Map, Result, families

if TYPE_CHECKING:
    import pandas as pd

    from napari_stx.gui.scene.scene import Scene

NAMING = ("gene", "ligand", "receptor", "first", "second", "curve")
"""The columns of a table that may name genes or groups of cells."""


def source_of(name: str, result: Result | None, column: str = "") -> Source | None:
    """What to colour cells by to show a result: this column of it, or else its first."""
    if not isinstance(result, CellValues) or result.embedding or not result.table.shape[1]:
        return None
    if result.is_column:
        return Source("obs", name)
    return Source("obsm", name, column or str(result.table.columns[0]))


def show_result(scene: Scene, name: str, column: str = "") -> None:
    """Show a result on the tissue. A table that describes groups of cells shows those groups."""
    result = scene.session.snapshot.results[name]
    source = source_of(name, result, column)
    if isinstance(result, Map):
        scene.show_map(name)
    elif not isinstance(result, CellValues) and (groups := _described(scene, name)) is not None:
        source = Source("obs", str(groups.name))
    if source:
        scene.cells.select(None)
        scene.cells.colour_by(source)


def show_row(scene: Scene, name: str, row: Mapping[str, Any]) -> None:
    """Show the genes, the groups of cells or the map that a row of a result names."""
    results, cells, index = scene.session.snapshot.results, scene.cells.cells, scene.molecules.index
    labels = getattr(results[name], "labels", "")
    keys = NAMING[:3] if labels else NAMING
    named = [str(row[key]) for key in keys if key in row]
    named += [part for whole in named for part in whole.split("+")]  # of a complex
    if genes := [gene for gene in named if index and gene in index.genes]:
        scene.molecules.choose(genes)
    if cells is None:
        return
    maps, pair = results.get(f"{name}_map"), str(row.get("pair"))
    if labels in cells.obs:
        groups = [str(row[key]) for key in ("first", "second") if key in row]
        scene.cells.colour_by(Source("obs", labels))
        scene.cells.select(cells.obs[labels].astype(str).isin(groups).to_numpy())
    elif isinstance(maps, CellValues) and pair in maps.table:
        show_result(scene, f"{name}_map", pair)
    elif genes := [gene for gene in named if gene in cells.var_names]:
        scene.cells.select(None)
        scene.cells.colour_by(Source("gene", genes[0]))
    elif (described := _described(scene, name)) is not None:
        domain = str(row.get("domain"))
        named += [domain, f"Domain {domain}"]
        chosen = [one for one in described.cat.categories if f"Domain {one}" in named]
        scene.cells.colour_by(Source("obs", str(described.name)))
        scene.cells.select(described.isin(chosen).to_numpy())


def _described(scene: Scene, name: str) -> pd.Series | None:
    """The groups of cells that a table is about: those it pairs, or those it is an extra of."""
    cells, results = scene.cells.cells, scene.session.snapshot.results
    by_head = families(results)
    head = next(head for head, names in by_head.items() if name in names)
    groups = None if cells is None else cells.obs.get(getattr(results[name], "labels", "") or head)
    return groups if groups is not None and groups.dtype == "category" else None
