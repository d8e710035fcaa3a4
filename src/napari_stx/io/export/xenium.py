"""Results for 10x Genomics' tools: cell groups for Xenium Explorer, and cells for Xenium Ranger.

Xenium's coordinates are ours, in micrometres, so nothing is moved.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from napari_stx.io.export import write_csv
from napari_stx.io.export.manifest import XENIUM, Writer
from napari_stx.model.cell_table import free_name
from napari_stx.model.molecule_table import MoleculeTable
from napari_stx.model.results import counted
from napari_stx.model.work import track, warn

TRANSCRIPT_ID = "transcript_id"
_Q20 = np.float32(0.99)


def ranger_name(cell_ids: pd.Series) -> pd.Series:
    """The names that Ranger lists as imported, beside its own new ones, in ``cell_id_map.csv``."""
    return "cell-" + cell_ids.astype(str)


def group_files(groups: Mapping[str, pd.Series], names: pd.Series) -> dict[str, Writer]:
    """A table of ``cell_id,group`` for each labelling. Cells with no name or label are left out."""
    writers: dict[str, Writer] = {}
    stems: set[str] = set()
    for name, labels in groups.items():
        stem = free_name(re.sub(r"[^\w+-]", "_", name).lower(), stems, "other")
        stems.add(stem)
        table = pd.DataFrame({"cell_id": names.array, "group": labels.array}).dropna()
        writers[f"{XENIUM}/{stem}_groups.csv"] = partial(write_csv, table)
    return writers


def ranger_files(molecules: MoleculeTable, outlines: pd.Series) -> dict[str, Writer]:
    """The transcript assignment and the polygons, in Baysor's form, for ``import-segmentation``.

    Ranger refuses a cell that is in only one of the two, and fails on one with no transcript of
    Q20, so such cells are left out and their transcripts are noise.
    """
    held = sound = np.zeros(0, np.int64)
    for part in molecules.parts(["cell_id", "quality", "is_control"]):
        cell = part["cell_id"].to_numpy()
        # A table with no scores has been filtered already.
        is_sound = ~(part["quality"].to_numpy() < _Q20) & ~part["is_control"].to_numpy()
        held, sound = (
            pd.unique(np.r_[held, cell[cell > 0]]),
            pd.unique(np.r_[sound, cell[is_sound]]),
        )
    polygons = _simple_polygons(outlines)
    polygons = polygons[polygons.index.isin(sound)].sort_index()
    every = outlines.index.union(held)
    if polygons.empty:
        warn("No cell has both an outline and a transcript of Q20, so Xenium Ranger gets no files.")
        return {}
    if lost := len(every) - len(polygons):
        warn(
            f"The files for Xenium Ranger leave out {counted(lost, 'cell')} with no outline or no "
            "transcript of Q20, which it would refuse."
        )
    assignment = partial(_write_assignment, molecules, polygons.index)
    return {
        f"{XENIUM}/segmentation.csv": assignment,
        f"{XENIUM}/segmentation_polygons.json": partial(_write_polygons, polygons),
    }


def _simple_polygons(outlines: pd.Series) -> pd.Series:
    """Each cell's largest part, with no holes and no crossings. One with no area is dropped."""
    import shapely

    shapes = shapely.make_valid(outlines.to_numpy(object, na_value=None))
    owners = outlines.index.to_numpy()
    for _ in range(2):  # a mended shape may be a collection that holds a multipolygon
        shapes, at = shapely.get_parts(shapes, return_index=True)
        owners = owners[at]
    area = shapely.area(shapes)
    order = np.argsort(-area, kind="stable")[: np.count_nonzero(area)]
    parts = pd.Series(shapely.polygons(shapely.get_exterior_ring(shapes[order])), owners[order])
    return parts[~parts.index.duplicated()]


def _write_assignment(molecules: MoleculeTable, cells: pd.Index, path: Path) -> None:
    import pyarrow as pa
    from pyarrow import csv

    names = pa.array([*ranger_name(cells.to_series()), ""])
    options = csv.WriteOptions(include_header=False, quoting_style="none")
    columns = [TRANSCRIPT_ID, "cell", "is_noise"]
    with path.open("wb") as file:
        file.write(f"{','.join(columns)}\n".encode())
        for index in track(range(len(molecules.sources)), "Writing transcripts"):
            part = molecules.part(index, [TRANSCRIPT_ID, "cell_id"])
            at = cells.get_indexer(part["cell_id"])
            values = [part[TRANSCRIPT_ID].to_numpy(np.uint64), names.take(at % len(names)), at < 0]
            csv.write_csv(pa.table(values, names=columns), file, options)


def _write_polygons(polygons: pd.Series, path: Path) -> None:
    """A GeometryCollection whose members have the number that ends their cell's name."""
    import shapely

    shapes = shapely.to_geojson(polygons.to_numpy(object))
    members = (
        f'{{"cell":{cell},{shape[1:]}' for cell, shape in zip(polygons.index, shapes, strict=True)
    )
    text = '{"type":"GeometryCollection","geometries":[\n' + ",\n".join(members) + "\n]}\n"
    path.write_text(text, "utf-8")
