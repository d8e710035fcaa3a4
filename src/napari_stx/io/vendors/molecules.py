"""Any table of x, y and gene."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path

import pandas as pd

from napari_stx.io import text
from napari_stx.io.columns import columns_of, is_header, named_columns, sample_columns
from napari_stx.io.options import Options
from napari_stx.io.vendors.batches import from_batches, raw_name
from napari_stx.io.vendors.combinations import Combinations
from napari_stx.io.vendors.tissues import MOST_SEARCHED, likeliest, sample_names, tissue_columns
from napari_stx.model import molecule_table
from napari_stx.model.errors import InputError
from napari_stx.model.molecule_table import MoleculeTable

_TEXT = ("gene", "cell", "tile", "sample", "is_control", "is_gene")
_SEARCHED = 2**19  # rows, for tissues


def read_molecules(
    path: Path, options: Options, *, one_slide: bool = True
) -> tuple[MoleculeTable, dict[str, str]]:
    """The molecules in the file's own units, and its columns by what they hold.

    The table has the column ``cell``, of the cells' names as text, if the file has ids. Unless
    it is known to be `one_slide`, its other columns are searched for tissues.
    """
    given = named_columns(options)
    wanted = given.pop("sample", None)
    fits = partial(is_header, given=given)
    header = text.header_of(text.head(path)[0], fits)
    columns = columns_of(header.cells, given)
    needed = ["x", "y", "gene", *(name for name, column in given.items() if column)]
    if absent := next((name for name in needed if name not in columns), None):
        raise InputError(
            f"{path} has no column for {absent} (it has {', '.join(header.cells[:12])[:200]}): "
            f"name it {absent}, or say which it is with --columns '{absent}=NAME'."
        )
    columns |= xenium_ids(header.cells)
    labels = [columns[name] for name in _TEXT if name in columns]
    own = samples = [columns["sample"]] if "sample" in columns else []
    others = [columns[name] for name in ("sample", "tile") if name in columns]
    if wanted is not None:
        others = samples = sample_columns(header.cells, wanted, path)
    elif not one_slide:
        first = text.first_rows(path, fits).drop(columns=["", *columns.values()], errors="ignore")
        repeated = [name for name in first if 2 * first[name].nunique() <= len(first)]
        # Twice as many are read, since some will prove to be constant.
        others += likeliest(first[repeated], 2 * MOST_SEARCHED["molecules"])
    wanted_columns = {"columns": [*columns.values(), *others], "text": labels + others}
    chunks = text.read_chunks(path, molecule_table.PART_ROWS, fits=fits, **wanted_columns)
    columns.pop("sample", None)
    molecules = from_batches(chunks, columns, others, options, path)
    raw = {raw_name(name): name for name in others}
    if wanted is None and not one_slide and others:
        some, known = (
            molecules.sample(_SEARCHED, ["x", "y", "gene", *raw]),
            next(iter(samples), None),
        )
        table, xy = some[list(raw)].rename(columns=raw), some[["x", "y"]].to_numpy()
        samples = tissue_columns(table, xy, known, some["gene"], options)
    if samples:
        groups = Combinations(molecules, [*map(raw_name, samples)])
        molecules = groups.labelled("sample", sample_names(groups.frame, list(groups.frame)))
    kept = {
        f"original_{name}" if name in molecules else name: raw_name(name)
        for name in (dict.fromkeys(own + samples) if samples != own else ())
        if name not in columns.values()
    }
    molecules = molecules.map(lambda part: {k: part[v] for k, v in kept.items()}, [*kept.values()])
    return molecules.without(*raw), columns


def xenium_ids(header: Collection[str]) -> dict[str, str]:
    """The column of Xenium's own ids, which Xenium Ranger asks for. MERSCOPE's names isoforms."""
    is_xenium = "transcript_id" in header and ("x_location" in header or "qv" in header)
    return {"transcript_id": "transcript_id"} if is_xenium else {}


def from_table(table: pd.DataFrame, columns: Mapping[str, str], options: Options) -> pd.DataFrame:
    """Molecules from a table in memory whose names have passed through `text.labels`."""
    path = table.attrs.get("path", "The table")
    return from_batches([table], columns, [], options, path).to_frame()


def scaled(molecules: MoleculeTable, step: float, z_step: float) -> MoleculeTable:
    """The molecules with their coordinates multiplied."""
    if step != 1:
        molecules = molecules.map(lambda part: part * step, ["x", "y"])
    return molecules if z_step == 1 else molecules.map(lambda part: part * z_step, ["z"])
