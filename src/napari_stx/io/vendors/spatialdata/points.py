"""A store's points as molecules, and their ids as the cells of its table."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from natsort import natsorted
from scipy.spatial import KDTree

from napari_stx.io import text
from napari_stx.io.columns import columns_of, named_columns, sample_columns
from napari_stx.io.options import Options
from napari_stx.io.vendors.cell_names import with_cell_names
from napari_stx.io.vendors.gene_names import named_rows
from napari_stx.io.vendors.merscope import PLANE_UM
from napari_stx.io.vendors.molecules import from_table, xenium_ids
from napari_stx.io.vendors.spatialdata.frames import Frames
from napari_stx.io.vendors.tissues import sample_names, tissue_columns
from napari_stx.model.errors import InputError
from napari_stx.model.molecule_table import MoleculeTable
from napari_stx.model.work import track, warn

ELEMENT, SYSTEM = "element", "coordinate_system"
_NEAREST = 16  # cells, among which a molecule's own must be
_APART = 1e12  # a length that parts coordinate systems in one search tree


def _columns(element: Any, options: Options) -> dict[str, str]:
    """What the element says of its columns. Its axes alone go with its transforms."""
    notes = element.attrs.get("spatialdata_attrs", {})
    stated = {axis: axis for axis in "xyz" if axis in element.columns}
    for name, key in (("gene", "feature_key"), ("cell", "instance_key")):
        stated |= {name: notes[key]} if notes.get(key) else {}
    given = {name: column for name, column in named_columns(options).items() if name != "sample"}
    return columns_of(element.columns, stated | given) | xenium_ids(element.columns)


def molecule_elements(store: Any, path: Path, options: Options) -> list[str]:
    """The sets of points that have genes, from the largest. Landmarks and the like have none."""
    names = [name for name in store.points if "gene" in _columns(store[name], options)]
    if store.points and not names and not store.tables:
        raise InputError(f"The points of {path} have no genes: give --columns 'gene=NAME'.")
    if store.points and not names:
        warn(f"The points of {path.name} are not used: name their genes with --columns gene=NAME.")
    return sorted(natsorted(names), key=lambda name: -len(store[name]))


def read_points(
    frames: Frames, path: Path, options: Options
) -> tuple[pd.DataFrame, dict[str, str]]:
    """All sets as one table in our frame, and its columns. Copies are left out."""
    columns = _columns(frames.store[frames.points[0]], options)
    tables: dict[str, pd.DataFrame] = {}
    boxes: dict[str, np.ndarray] = {}
    for name in track(frames.points, "Reading molecules"):
        own = _columns(frames.store[name], options)
        table = frames.store[name].compute().reset_index(drop=True)
        table = table.rename(columns={own[key]: columns[key] for key in own if key in columns})
        table.attrs, axes = {}, [columns["x"], columns["y"]]
        table[axes] = xy = frames.place(name, table[axes].to_numpy(float))
        box = np.array([xy.min(0, initial=np.inf), xy.max(0, initial=-np.inf)])
        near = [n for n, b in boxes.items() if (b[0] <= box[1]).all() and (box[0] <= b[1]).all()]
        near = [n for n in near if frames.system(n) == frames.system(name)]
        if first := next((n for n in near if _repeats(table, tables[n], axes)), None):
            warn(f"The points {name} repeat those of {first}, and are not counted twice.")
        else:
            tables[name], boxes[name] = table, box
    frames.points = natsorted(tables)
    if len(tables) == 1:
        return tables[frames.points[0]], columns
    table = pd.concat([tables.pop(name) for name in frames.points], keys=frames.points)
    element = pd.Categorical.from_codes(table.index.codes[0], table.index.levels[0])
    table = table.reset_index(drop=True).assign(**{ELEMENT: element})
    if "z" in columns:
        table[columns["z"]] = table[columns["z"]].fillna(0)
    return table, columns


def _repeats(table: pd.DataFrame, other: pd.DataFrame, axes: list[str]) -> bool:
    """Whether most of a set's points are exactly where those of another are."""
    some = table[axes].iloc[:: len(table) // 1000 + 1].round(3)
    same_x = other.loc[other[axes[0]].round(3).isin(some[axes[0]]), axes].round(3)
    return 2 * len(some.merge(same_x.drop_duplicates())) > len(some)


def as_molecules(
    table: pd.DataFrame, columns: dict[str, str], frames: Frames, path: Path, options: Options
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The molecules with their samples, and the rows of `table` that they are."""
    table.attrs = {"path": path}
    for name in {"gene", "cell", "tile", "sample", "is_control", "is_gene"} & set(columns):
        table[columns[name]] = text.labels(table[columns[name]])
    (table,), known = named_rows([table], columns, path), columns.pop("sample", None)
    table.index = pd.RangeIndex(len(table))
    molecules = from_table(table, columns, options)
    molecules["z"] *= options.plane_um or (PLANE_UM if frames.reader == "merscope" else 1)
    systems = {name: frames.system(name) for name in frames.points}
    if len(set(systems.values())) > 1:
        table[SYSTEM] = table[ELEMENT].map(systems).astype("category")
    if (wanted := named_columns(options).get("sample")) is not None:
        samples = sample_columns(map(str, table), wanted, path)
    elif SYSTEM in table:
        samples = [known, SYSTEM] if known else [SYSTEM]
    else:
        used = [column for name, column in columns.items() if name != "tile"]
        xy, genes = molecules[["x", "y"]].to_numpy(), molecules["gene"]
        samples = tissue_columns(table.drop(columns=used), xy, known, genes, options)
    if len(frames.points) > 1 and molecules["tile"].nunique() < len(frames.points):
        molecules["tile"] = sample_names(table, [ELEMENT, *filter(None, [columns.get("tile")])])
    if samples:
        molecules["sample"] = sample_names(table, samples)
    return molecules, table


def linked_cells(
    molecules: pd.DataFrame,
    ids: Iterable[pd.Series],
    cells: pd.DataFrame,
    keys: Iterable[pd.Series],
    systems: tuple[pd.Series, pd.Series] | None,
) -> pd.Series | None:
    """Each molecule's row of `cells`, by name; None if no column of ids is that of these cells.

    A store does not say which of the points' `ids` goes with which of the cells' `keys`, and each
    field may count from 1. So a pair is taken if the cells that it names lie where their molecules
    do, and an id that recurs means the nearest cell that has it.
    """
    places = np.c_[cells[["x", "y"]].to_numpy(), np.zeros(len(cells))]
    table = molecules[["x", "y"]].assign(apart=0.0)
    if systems:
        codes = pd.factorize(pd.concat([one.astype(object) for one in systems]))[0] * _APART
        table["apart"], places[:, 2] = codes[: len(table)], codes[len(table) :]
    tree, names = KDTree(places), [text.labels(key).to_numpy(object) for key in keys]
    best, found = (0, 0.0), None
    for column in ids:
        named = MoleculeTable.of(molecules[["x", "y", "gene"]].assign(cell=text.labels(column)))
        cell = with_cell_names(named, per_field=False).to_frame(["cell"])["cell"]
        groups = table.groupby([cell.cat.codes, molecules["tile"].cat.codes, "apart"])
        centres = groups.mean()
        own = cell.cat.categories.to_numpy(object)[centres.index.get_level_values(0)]
        nearest = list(range(1, min(_NEAREST, len(cells)) + 1))
        gaps, near = tree.query(np.c_[centres, centres.index.get_level_values(2)], nearest)
        for key in names:
            fits = (key[near] == own[:, None]) & (own != "")[:, None] & (gaps < _APART / 2)
            hit, first = fits.any(1), (np.arange(len(own)), fits.argmax(1))
            score = int(hit.sum()), -float(gaps[first][hit].sum())
            if 2 * score[0] > min((own != "").sum(), len(cells)) and score > best:
                index = pd.Index(key)
                rows = index.get_indexer(own) if index.is_unique else np.where(hit, near[first], -1)
                best, found = score, np.where(own == "", -1, rows)[groups.ngroup().to_numpy()]
    if found is None:
        return None
    return pd.Series(pd.Categorical.from_codes(found + 1, ["", *cells.index]), molecules.index)
