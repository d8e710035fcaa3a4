"""Cells as GeoJSON that QuPath 0.4 and later imports as detections."""

from __future__ import annotations

import json
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import shapely

from napari_stx.model.cell_table import MOST_GENES, CellColumn, cell_columns
from napari_stx.model.colours import byte_colours
from napari_stx.model.parameters import USUAL_LABELS, label_columns
from napari_stx.model.raster import Raster
from napari_stx.model.work import progress, warn
from napari_stx.numerics.side_by_side import runs

if TYPE_CHECKING:
    from anndata import AnnData

MOST_VALUES = 10_000_000
"""Of all cells' measurements together, as QuPath holds the whole file in memory to import it."""

_DECIMALS = 2  # QuPath snaps corners to a hundredth of a pixel
_NAMESPACE = uuid.uuid5(uuid.NAMESPACE_OID, "napari-stx cell")
_AT_ONCE = 500_000  # values


@dataclass(frozen=True, eq=False)
class Detections:
    """What QuPath is told of each cell, but for its shapes."""

    ids: np.ndarray
    centres: np.ndarray
    """(x, y) or (x, y, z), in the common frame."""
    classes: pd.Categorical | None = None
    measurements: Mapping[str, CellColumn] = field(default_factory=dict)
    metadata: Mapping[str, CellColumn] = field(default_factory=dict)


def detections_of(cells: AnnData) -> Detections:
    """The cells' types or clusters as classes, their numbers as measurements, the rest as text."""
    columns = cell_columns(cells)
    text = {name: one for name, one in columns.items() if one.kind == "label" and one.by_default}
    ids = cells.obs["cell_id"].to_numpy(np.int64)
    if not np.array_equal(cells.obs_names, ids.astype(str)):  # another tool's names for its cells
        text["obs_name"] = CellColumn(cells.obs_names.array.__getitem__, "", "label")
    labels = label_columns(USUAL_LABELS, cells.obs.columns)
    classes = pd.Categorical(cells.obs[labels[0]]) if labels else None
    centres = np.asarray(cells.obsm["spatial"], float)
    return Detections(ids, centres, classes, _measurements(cells, _exact(columns, ids)), text)


def detections_of_labels(labels: pd.DataFrame) -> Detections:
    """Masks that are not cells yet, from a table of their ``cell_id``, centres and sizes."""
    numbers = {str(n): CellColumn(one.array.__getitem__, "", "number") for n, one in labels.items()}
    ids = labels["cell_id"].to_numpy(np.int64)
    return Detections(ids, labels.filter([*"xyz"]).to_numpy(float), None, _exact(numbers, ids))


def _exact(numbers: dict[str, CellColumn], ids: np.ndarray) -> dict[str, CellColumn]:
    """Without ids that the 32-bit floats of QuPath's measurements would round."""
    rounded = ids.max(initial=0) > 2**24
    return {name: one for name, one in numbers.items() if not (rounded and name == "cell_id")}


def _measurements(cells: AnnData, columns: Mapping[str, CellColumn]) -> dict[str, CellColumn]:
    """As many as `MOST_VALUES` allows: results in order, and then the most abundant genes."""
    numbers = [name for name, one in columns.items() if one.kind in ("number", "flag")]
    genes = [name for name, one in columns.items() if one.kind == "gene"]
    if genes:
        counts = cells.X
        totals = np.nansum(counts, 0) if isinstance(counts, np.ndarray) else _totals(counts.tocsr())
        genes = [genes[at] for at in np.argsort(-totals, kind="stable")]
    room = max(MOST_VALUES // max(cells.n_obs, 1), 20)
    results = [name for name in numbers if columns[name].by_default]
    results = results[: max(room // 2, room - len(genes))]
    kept = {*results, *genes[: min(room - len(results), MOST_GENES)]}
    if left := len(numbers) + len(genes) - len(kept):
        warn(
            f"QuPath's detections have {len(kept)} measurements, with the "
            f"{len(kept) - len(results)} most abundant genes, and no room for {left:,} more: "
            "cells.h5ad has all."
        )
    return {name: one for name, one in columns.items() if name in kept}


def _totals(counts: Any) -> np.ndarray:
    totals = np.zeros(counts.shape[1])
    for some in runs(counts.nnz, _AT_ONCE):  # as bincount copies both into 64 bits
        totals += np.bincount(counts.indices[some], np.nan_to_num(counts.data[some]), len(totals))
    return totals


def write_detections(
    cells: Detections,
    outlines: pd.Series | None,
    nuclei: pd.Series | None,
    grid: Raster,
    path: Path,
) -> None:
    """Cell objects in the pixels of `grid`, a few at a time. A cell with no outline is a point."""
    step = max(1, _AT_ONCE // (50 + len(cells.measurements) + len(cells.metadata)))
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write('{"type":"FeatureCollection","features":[')
        separator = "\n"
        for start in range(0, len(cells.ids), step):
            progress("Writing QuPath's detections", start, len(cells.ids))
            for feature in _features(cells, slice(start, start + step), outlines, nuclei, grid):
                file.write(separator + feature)
                separator = ",\n"
        file.write("\n]}\n")


def _features(
    cells: Detections,
    rows: slice,
    outlines: pd.Series | None,
    nuclei: pd.Series | None,
    grid: Raster,
) -> Iterator[str]:
    ids, centres = cells.ids[rows], cells.centres[rows]
    outer, inner = (_in_pixels(shapes, ids, grid) for shapes in (outlines, nuclei))
    is_cell = ~shapely.is_missing(outer)
    points = ~is_cell & np.isfinite(centres[:, :2]).all(1)
    outer[points] = shapely.points(_pixels(centres[points, :2], grid))
    for cell, whole, outline, nucleus, plane, group, numbers, text in zip(
        ids.tolist(),
        is_cell,
        shapely.to_geojson(outer),
        shapely.to_geojson(inner),
        _planes(centres, grid),
        _classes(cells.classes, rows, len(ids)),
        _members(cells.measurements, rows, len(ids)),
        _members(cells.metadata, rows, len(ids)),
        strict=True,
    ):
        if outline is None:
            continue
        shapes = f'"geometry":{outline[:-1]}{plane}}}'
        if whole and nucleus:
            shapes += f',"nucleusGeometry":{nucleus[:-1]}{plane}}}'
        yield (
            f'{{"type":"Feature","id":"{uuid.uuid5(_NAMESPACE, str(cell))}",{shapes},'
            f'"properties":{{"objectType":"{"cell" if whole else "detection"}","name":"{cell}",'
            f'"cell_id":{cell}{group},"measurements":{{{numbers}}},"metadata":{{{text}}}}}}}'
        )


def _pixels(xy: np.ndarray, grid: Raster) -> np.ndarray:
    """QuPath counts from the first pixel's corner, half a pixel before its centre."""
    return ((xy - grid.origin_um[::-1]) / grid.pixel_um + 0.5).round(_DECIMALS)


def _in_pixels(outlines: pd.Series | None, ids: np.ndarray, grid: Raster) -> np.ndarray:
    """Polygons that are valid at QuPath's precision, or None for those that have no area."""
    shapes = np.full(len(ids), None, object)
    if outlines is not None:
        at = outlines.index.get_indexer(ids)
        shapes[at >= 0] = outlines.to_numpy(object)[at[at >= 0]]
    shapes = shapely.transform(shapes, lambda xy: _pixels(xy, grid))
    is_polygon = np.isin(shapely.get_type_id(shapes), (3, 6))
    for row in np.flatnonzero(
        ~shapely.is_missing(shapes) & ~(is_polygon & shapely.is_valid(shapes))
    ):
        parts = shapely.get_parts(shapely.get_parts(shapely.make_valid(shapes[row])))
        shapes[row] = shapely.union_all(parts[shapely.area(parts) > 0], grid_size=10.0**-_DECIMALS)
        if shapes[row].geom_type == "GeometryCollection":  # slivers have collapsed into lines
            parts = shapely.get_parts(shapes[row])
            shapes[row] = shapely.multipolygons(parts[shapely.area(parts) > 0])
    shapes[~(shapely.area(shapes) > 0)] = None
    return shapes


def _planes(centres: np.ndarray, grid: Raster) -> list[str]:
    """In a volume an object has one plane: that of its centre, or else the middle one."""
    if grid.rgb or grid.data.ndim == 2:
        return [""] * len(centres)
    count = len(grid.data)
    z = centres[:, 2] if centres.shape[1] > 2 else np.full(len(centres), np.nan)
    planes = np.nan_to_num(np.rint((z - grid.floor_um) / grid.plane_um), nan=count // 2)
    return [f',"plane":{{"c":-1,"z":{int(at)},"t":0}}' for at in planes.clip(0, count - 1)]


def _classes(classes: pd.Categorical | None, rows: slice, count: int) -> list[str]:
    if classes is None:
        return [""] * count
    members = []
    shades = byte_colours(len(classes.categories))
    for category, shade in zip(classes.categories, shades, strict=True):
        # To QuPath a colon leads a subclass, and no part of a name may be blank or have two lines.
        parts = (" ".join(part.split()) for part in str(category).split(":"))
        group = {"name": ": ".join(filter(None, parts)), "color": shade}
        members.append(f',"classification":{json.dumps(group)}' if group["name"] else "")
    members.append("")
    return [members[code] for code in classes.codes[rows]]


def _members(columns: Mapping[str, CellColumn], rows: slice, count: int) -> list[str]:
    """Each cell's values as the inside of a JSON object.

    What is missing is left out, which QuPath shows as NaN. JSON itself has no NaN or infinity.
    """
    import pyarrow as pa
    import pyarrow.compute as pc

    members = [pa.repeat("", count)]
    for name, column in columns.items():
        values = pd.Series(column.read(rows))
        if column.kind == "label":
            quoted = values.astype(object).map(lambda one: json.dumps(str(one)), na_action="ignore")
            written = pa.array(quoted.astype(object), pa.string(), from_pandas=True)
        else:
            if column.kind == "flag":
                values = values.astype(str).map({"False": 0, "True": 1})
            numbers = values.to_numpy(np.float32, na_value=np.nan)
            written = pa.array(numbers, mask=~np.isfinite(numbers)).cast(pa.string())
        members.append(pc.binary_join_element_wise(f",{json.dumps(name)}", written, ":"))
    joined = pc.binary_join_element_wise(*members, "", null_handling="replace")
    return [one[1:] for one in joined.to_pylist()]
