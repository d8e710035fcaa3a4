"""Another tool's cells: one id through molecules, matrix, outlines and masks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import shapely
from natsort import natsorted

from napari_stx.io import polygons, text
from napari_stx.io.vendors import features, matrices
from napari_stx.io.vendors.combinations import Combinations
from napari_stx.model.cells import Assignment, count_cells
from napari_stx.model.errors import InputError
from napari_stx.model.labels import paint_outlines
from napari_stx.model.molecule_table import MoleculeTable
from napari_stx.model.raster import Masks
from napari_stx.model.work import not_measured, passed, stop
from napari_stx.numerics.mask_placement import misplacement

if TYPE_CHECKING:
    from anndata import AnnData

_LARGEST_ID = 2**24
_MOST_LABELS = 1000


@dataclass
class Cells:
    """Whichever of these a tool gives, each by the cells' names."""

    molecules: pd.DataFrame | MoleculeTable | None = None
    """With the categorical column ``cell`` if they are assigned; "" is no cell."""
    matrix: AnnData | None = None
    table: pd.DataFrame | None = None
    """x, y and further columns for ``obs``."""
    outlines: pd.Series | None = None
    nuclei: pd.Series | None = None
    proteins: pd.DataFrame | None = None
    """Columns for ``obs``, which a matrix has in its own."""


def whole_ids(names: Sequence[str]) -> np.ndarray:
    """The names as numbers if they can serve as labels of a mask, or else 1, 2, 3..."""
    plain = all(name.isdecimal() and len(name) < 9 and name[0] != "0" for name in names)
    if plain and max(map(int, names), default=0) < _LARGEST_ID:
        return np.array([int(name) for name in names], np.int64)
    return np.arange(1, len(names) + 1)


def link(given: Cells) -> Assignment | None:
    """Give the cells ids, and complete what is missing from the rest."""
    molecules = None if given.molecules is None else MoleculeTable.of(given.molecules)
    outlines, by_outline = given.outlines, molecules is not None and "cell" not in molecules
    if molecules is not None and by_outline and outlines is not None:
        molecules = _in_outlines(molecules, outlines, given.table)
    table = _positions(given, molecules)
    if not len(table):
        return None
    proteins = given.proteins if given.matrix is None else given.matrix.obs
    if proteins is not None and proteins.shape[1]:
        table = table.drop(columns=proteins.columns, errors="ignore").join(proteins)
    ids = pd.Series(whole_ids(list(table.index)), table.index)
    if molecules is not None and "cell" in molecules:
        lookup = ids.reindex(molecules.empty["cell"].cat.categories, fill_value=0).to_numpy()
        molecules = molecules.map(
            lambda part: {"cell_id": lookup[part["cell"].cat.codes]}, ["cell"]
        )
        molecules = molecules.without("cell")
    else:
        molecules = None
    if given.matrix is not None:
        cells = _from_matrix(given.matrix, table.assign(cell_id=ids), molecules)
        if molecules is not None:
            _check_sums(cells, molecules, by_outline)
    elif molecules is not None:
        cells = count_cells(molecules, table.set_axis(ids.to_numpy()))
        cells.obs_names = pd.Index(table.index, dtype=object)
    else:
        return None
    outlines, nuclei = (_by_id(shapes, ids) for shapes in (outlines, given.nuclei))
    return Assignment(cells, molecules, painted(outlines, nuclei), outlines, {}, nuclei)


def laid_on(given: Cells, molecules: pd.DataFrame | MoleculeTable) -> None:
    """Move the outlines onto the molecules, if they are mirrored, turned or shifted from them."""
    assert given.outlines is not None
    numbered = given.outlines.set_axis(np.arange(1, len(given.outlines) + 1))
    if move := misplacement(paint_outlines(numbered), molecules):
        given.outlines, given.nuclei = (
            None if shapes is None else move.outlines(shapes)
            for shapes in (given.outlines, given.nuclei)
        )


def _in_outlines(
    molecules: MoleculeTable, outlines: pd.Series, table: pd.DataFrame | None
) -> MoleculeTable:
    """With the ``cell`` whose outline holds each. That is worked out once, and kept."""
    names = pd.CategoricalDtype(["", *outlines.index])

    def cells(part: pd.DataFrame) -> dict[str, Any]:
        at = _containing(outlines, part, table)
        return {"cell": pd.Categorical.from_codes(at + 1, dtype=names)}

    placed = molecules.map(cells, [name for name in ("x", "y", "sample") if name in molecules])
    placed = MoleculeTable.collect(placed.parts())
    if "sample" in placed:
        pairs = Combinations(placed, ["cell", "sample"]).frame
        _refuse_mixed_samples(pairs[pairs["cell"] != ""])
    return placed


def _containing(
    outlines: pd.Series, molecules: pd.DataFrame, table: pd.DataFrame | None
) -> np.ndarray:
    """As `polygons.containing`, within each sample if cells and molecules name the same ones."""
    if table is None or "sample" not in table or "sample" not in molecules:
        return polygons.containing(outlines, molecules)
    samples = table.loc[~table.index.duplicated(), "sample"].astype(str).reindex(outlines.index)
    if not samples.isin(molecules["sample"].cat.categories).any():
        return polygons.containing(outlines, molecules)
    at = np.full(len(molecules), -1)
    for name, rows in molecules.groupby("sample", observed=True).indices.items():
        own = np.flatnonzero(samples == name)
        at[rows] = np.append(own, -1)[polygons.containing(outlines.iloc[own], molecules.iloc[rows])]
    return at


def _refuse_mixed_samples(held: pd.DataFrame) -> None:
    cells = held.groupby("cell", observed=True)
    if (cells["sample"].nunique() > 1).mean() > 0.1:
        raise InputError(
            "The samples share coordinates, so one set of outlines cannot fit them all: run each "
            "sample with its own outlines."
        )


def _by_id(shapes: pd.Series | None, ids: pd.Series) -> pd.Series | None:
    if shapes is None or not (known := shapes.index.isin(ids.index)).any():
        return None
    return shapes[known].set_axis(pd.Index(ids[shapes.index[known]].to_numpy(), name="cell_id"))


def painted(outlines: pd.Series | None, nuclei: pd.Series | None) -> Masks | None:
    """Lazy masks on one grid, from outlines by id."""
    cells = None if outlines is None else paint_outlines(outlines)
    inner = None if nuclei is None else paint_outlines(nuclei, cells)
    return Masks(inner, cells) if cells or inner else None


def _positions(given: Cells, molecules: MoleculeTable | None) -> pd.DataFrame:
    """Each cell's centre: as listed, else its outline's, else that of its molecules."""
    sources = [] if given.table is None else [given.table[~given.table.index.duplicated()]]
    if given.outlines is not None:
        centres = shapely.get_coordinates(shapely.centroid(given.outlines.to_numpy(object)))
        sources.append(pd.DataFrame(centres, given.outlines.index, ["x", "y"]))
    if molecules is not None and "cell" in molecules:
        means, spread = centres_of(molecules)
        # Cells in a section are all about one layer; only a thick sample gives them a depth.
        thick = not sources and means["z"].std() > spread + 1e-9
        sources.append(means if thick else means[["x", "y"]])
    if not sources:
        return pd.DataFrame()
    table = pd.concat([source for source in sources if len(source)] or sources)
    table = table[~table.index.duplicated()]
    if molecules is not None and "cell" in molecules and "sample" in molecules:
        first = Combinations(molecules, ["cell", "sample"]).frame.dropna().drop_duplicates("cell")
        sample = first.astype(object).set_index("cell")["sample"].reindex(table.index)
        # A cell without molecules goes with those that its table puts it with.
        peers = sample.groupby(table["sample"].astype(str)) if "sample" in table else None
        sample = sample if peers is None else sample.where(sample.notna(), peers.transform("first"))
        table["sample"] = sample.where(sample.notna(), "")
    if given.matrix is not None:
        names = given.matrix.obs_names
        if unplaced := int((~names.isin(table.index)).sum()):
            not_measured(
                "unlisted_cells",
                f"{unplaced} cells of the count matrix have no position, and are left out.",
            )
        table = table.loc[names[names.isin(table.index)]]
    return table


def centres_of(molecules: MoleculeTable) -> tuple[pd.DataFrame, float]:
    """The mean place of each cell's molecules, and their usual spread in z."""
    names = molecules.empty["cell"].cat.categories.astype(object).rename("cell")
    # Depths count from one of them, or rounding would swallow a small spread.
    sums, level = np.zeros((5, len(names))), next(molecules.parts(["z"]))["z"].iloc[:1].sum()
    for part in molecules.parts(["cell", "x", "y", "z"]):
        part = part if not part["cell"].hasnans else part.dropna(subset="cell")
        codes = part["cell"].cat.codes.to_numpy(np.int64)
        values = None, part["x"], part["y"], part["z"] - level, (part["z"] - level) ** 2
        sums += [np.bincount(codes, one, len(names)) for one in values]
    held = (sums[0] > 0) & (names != "")
    count, x, y, z, square = sums[:, held]
    means = pd.DataFrame({"x": x / count, "y": y / count, "z": level + z / count}, names[held])
    variance = (square - z * z / count).clip(0) / np.maximum(count - 1, 1)
    return means.loc[natsorted(means.index)], pd.Series(np.sqrt(variance)).median()


def _from_matrix(matrix: AnnData, table: pd.DataFrame, molecules: MoleculeTable | None) -> AnnData:
    """The tool's own counts, with its controls set apart."""
    cells = matrix[table.index]
    named: Any = ()
    if molecules is not None:
        counts = molecules.count("gene", lambda part: part["is_control"], ["is_control"])
        named = counts.index[counts > 0]
    control = features.controls_of(cells, named)
    controls = features.totals(cells.X[:, control])
    cells = cells[:, ~control].copy()
    cells.var = cells.var.drop(columns="control", errors="ignore")
    totals = features.totals(cells.X)
    axes = [axis for axis in "xyz" if axis in table]
    obs = table.drop(columns=axes).assign(total_counts=totals, control_counts=controls)
    cells.obs = obs.set_axis(cells.obs_names)
    cells.obsm["spatial"] = table[axes].to_numpy(float)
    return cells


def _check_sums(cells: AnnData, molecules: MoleculeTable, by_outline: bool) -> None:
    """Compare each cell's total in the matrix with its molecules in the table."""
    if not matrices.are_counts(cells.X) or np.isnan(cells.X.sum()):
        return
    ids, ours = pd.Index(cells.obs["cell_id"]), np.zeros(cells.n_obs, np.int64)
    for part in molecules.parts(["rejected", "gene", "cell_id"]):
        counted = (part["rejected"] == "") & part["gene"].isin(cells.var_names)
        rows = ids.get_indexer(part["cell_id"][counted])
        ours += np.bincount(rows[rows >= 0], minlength=len(ours))
    theirs = cells.obs["total_counts"].to_numpy()
    found = (
        f"The vendor's matrix counts {int(theirs.sum()):,} molecules, and its table has "
        f"{ours.sum():,} in those cells"
    )
    # A flat outline only approximates a cell that was segmented plane by plane.
    slack = 0.5 if by_outline else 0.05
    if (excess := (ours - theirs).clip(0).sum()) > slack * ours.sum():
        stop(
            "vendor_counts",
            f"{found}, of which the matrix lacks {int(excess):,}: give files of one segmentation, "
            "or move the matrix out of the folder to count from the table.",
        )
    elif ours.sum() < (1 - slack) * theirs.sum():
        not_measured(
            "vendor_counts",
            f"{found}, so they do not add up. The cells keep the matrix's counts; what is made "
            "from molecules, such as a new assignment, lacks the rest.",
        )
    else:
        passed("vendor_counts", f"{found}.")


def further_columns(table: pd.DataFrame) -> pd.DataFrame:
    """The numbers and labels of a table of cells, without those that we work out ourselves."""
    table = table.drop(columns=["", "x", "y", "z", "cell_id", "total_counts"], errors="ignore")
    kept = {}
    for name, values in table.items():
        if pd.api.types.is_numeric_dtype(values) and values.notna().any():
            kept[name] = values
        elif 1 < values.nunique() < min(_MOST_LABELS, len(values)):
            kept[name] = values.astype("category")
    return pd.DataFrame(kept, table.index)


def cell_table(table: pd.DataFrame, names: pd.Series, x: str, y: str, scale: float) -> pd.DataFrame:
    """A vendor's table of cells by name, with its centres as x and y and its other columns kept."""
    kept = further_columns(table.drop(columns=[x, y], errors="ignore"))
    kept = kept.assign(x=text.numbers(table, x) * scale, y=text.numbers(table, y) * scale)
    kept.attrs, kept.index = {}, pd.Index(names.astype(str).to_numpy(object), dtype=object)
    return kept
