"""Outlines of cells and nuclei: GeoJSON, and tables of vertices or of geometries."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy
import shapely

from napari_stx.io import text
from napari_stx.io.columns import columns_of
from napari_stx.model.errors import InputError

_AT_ONCE = 1000  # outlines
_IDS = ("cellid", "entityid", "cell", "polyid", "polygonid", "label", "id", "index", "name")
_SHAPES = ("geometry", "cellshape", "wkt", "wkb", "polygon", "cellboundary", "shape")
_MOST_PIECES = 100  # of one cell, where only their closing tells them apart
_NUCLEI = ("nucleusshape", "nucleusgeometry", "nucleusboundary")


def is_header(cells: Sequence[str]) -> bool:
    """Whether a row names polygons, or their vertices."""
    columns = set(columns_of(cells))
    vertices = {"x", "y"} <= columns and "gene" not in columns and text.find(cells, _IDS)
    return bool(vertices or text.find(cells, _SHAPES + _NUCLEI))


def read_polygons(
    path: Path, per_field: bool | None = None, *, pieces: bool = False
) -> tuple[pd.Series, pd.Series | None]:
    """Valid outlines by name, and those of the nuclei if the file has them as well.

    With `per_field`, a name is the field's and the cell's; by default, if ids recur in fields.
    With `pieces`, all polygons of one name are kept, as a cell's nuclei, and not just the largest.
    """
    if path.name.lower().endswith(("json", "json.gz")):
        return _from_geojson(path, pieces)
    header = text.names_of(path, is_header)
    if not is_header(header):
        raise InputError(
            f"{path} holds no polygons: give the columns cell_id, x and y, with a row for each "
            "corner, or a column called geometry."
        )
    found, name = columns_of(header), text.find(header, _IDS)
    shapes, nuclei = text.find(header, _SHAPES), text.find(header, _NUCLEI)
    labels = [column for column in (name, found.get("tile")) if column]
    geometries = [column for column in (shapes, nuclei) if column]
    ring = text.find(header, ["labelid"]) if pieces else None  # Xenium numbers each nucleus.
    columns = labels + (geometries or [found["x"], found["y"]]) + ([ring] if ring else [])
    table = text.read_table(path, fits=is_header, columns=columns, text=labels)
    names = table[name] if name else text.labels(pd.Series(np.arange(len(table)) + 1, table.index))
    if name and "tile" in found and per_field is not False:
        paired = joined(table[found["tile"]], names)
        names = paired if per_field or paired.nunique() > 1.1 * names.nunique() else names
    if geometries:
        first, *second = (largest(_parsed(path, table[column]), names) for column in geometries)
        return first, second[0] if second else None
    corners = np.c_[text.numbers(table, found["x"]), text.numbers(table, found["y"])]
    rings = pd.factorize(table[ring])[0] if ring else None
    return from_vertices(corners, names, pieces, rings), None


def joined(outer: pd.Series, inner: pd.Series) -> pd.Series:
    """Two categorical columns as one, such as "3_17"; "" where the inner one is."""
    width = len(inner.cat.categories)
    pairs = outer.cat.codes.to_numpy(np.int64) * width + inner.cat.codes.to_numpy()
    codes, unique = pd.factorize(pairs)
    parts = outer.cat.categories[unique // width], inner.cat.categories[unique % width]
    names = np.array([f"{a}_{b}" if b else "" for a, b in zip(*parts, strict=True)], object)
    merged, categories = pd.factorize(names)
    return pd.Series(pd.Categorical.from_codes(merged[codes], list(categories)), inner.index)


def from_vertices(
    corners: np.ndarray, names: pd.Series, pieces: bool = False, rings: np.ndarray | None = None
) -> pd.Series:
    """An outline for each run of rows with one name. Unless `rings` number them, a closed ring
    also ends a run."""
    run = _runs(names.cat.codes.to_numpy())
    if rings is not None:
        run = _runs(run + _runs(rings))
    for _ in range(0 if rings is not None else _MOST_PIECES if pieces else 1):
        start = np.searchsorted(run, run)
        closes = (corners == corners[start]).all(1) & (np.arange(len(run)) > start + 2)
        run, before = _runs(run + np.cumsum(closes) - closes), run
        if np.array_equal(run, before):
            break
    kept = np.bincount(run)[run] >= 3
    _, first, ring = np.unique(run[kept], return_index=True, return_inverse=True)
    shapes = shapely.polygons(shapely.linearrings(corners[kept], indices=ring)) if len(ring) else []
    owners = names[kept].iloc[first].astype(str).to_numpy(object)
    return (united if pieces else largest)(np.array(shapes, object), owners)


def _runs(values: np.ndarray) -> np.ndarray:
    """The number of each run of equal values."""
    return np.cumsum(np.r_[True, values[1:] != values[:-1]][: len(values)]) - 1


def united(shapes: np.ndarray, names: Iterable[object]) -> pd.Series:
    """One valid outline for each name, of all its pieces."""
    pieces = largest(shapes, range(len(shapes)))
    owners = np.array([str(name) for name in names], object)[pieces.index.to_numpy(int)]
    pieces.index = pd.Index(owners, dtype=object)
    outlines, several = pieces[~pieces.index.duplicated()], pieces.index.duplicated(keep=False)
    if several.any():
        outlines.update(pieces[several].groupby(level=0).agg(lambda one: shapely.union_all([*one])))
    return outlines


def largest(shapes: np.ndarray, names: Iterable[object]) -> pd.Series:
    """One valid outline for each name: of its planes or pieces, the largest."""
    shapes = shapely.force_2d(shapes)
    broken = ~shapely.is_valid(shapes) & ~shapely.is_missing(shapes)
    shapes[broken] = [_areas(shapely.make_valid(shape)) for shape in shapes[broken]]
    area = np.nan_to_num(shapely.area(shapes))
    order = np.argsort(-area, kind="stable")
    index = pd.Index([str(name) for name in names], dtype=object)
    chosen = np.sort(order[~index[order].duplicated() & (area[order] > 0)])
    return pd.Series(shapes[chosen], index[chosen], dtype=object)


def _areas(shape: Any) -> Any:
    return shapely.union_all([part for part in shapely.get_parts(shape) if part.area])


def _parsed(path: Path, column: pd.Series) -> np.ndarray:
    values = np.array([v if isinstance(v, str | bytes) else None for v in column], object)
    binary = any(isinstance(v, bytes) for v in values[:100])
    try:
        return shapely.from_wkb(values) if binary else shapely.from_wkt(values)
    except (shapely.errors.ShapelyError, TypeError) as why:
        raise InputError(f"{path} has a faulty {column.name} ({why}): export it again.") from why


def _from_geojson(path: Path, pieces: bool) -> tuple[pd.Series, pd.Series | None]:
    content = text.read_json(path, 2**31)
    try:
        features = content
        if isinstance(content, dict):
            features = content.get("features", content.get("geometries", [content]))
        # QuPath exports the regions that were drawn along with the cells found in them.
        kinds = [(one.get("properties") or {}).get("objectType") for one in features]
        cells = [one for one, kind in zip(features, kinds, strict=True) if kind != "annotation"]
        features = cells or features
        names = [_name(one) for one in features]
        if None in names or (len(set(names)) < len(names) and not pieces):
            names = [str(number + 1) for number in range(len(features))]
        shapes = [_shape(one.get("geometry", one)) for one in features]
        nuclei = [_shape(one.get("nucleusGeometry")) for one in features]
    except (AttributeError, KeyError, TypeError, ValueError, shapely.errors.ShapelyError) as why:
        raise InputError(f"{path} is not GeoJSON of polygons ({why}): export it again.") from why
    inner = largest(np.array(nuclei, object), names) if any(nuclei) else None
    return (united if pieces else largest)(np.array(shapes, object), names), inner


def _name(feature: dict[str, Any]) -> str | None:
    fields = {**feature, **(feature.get("properties") or {})}
    column = _id_among(tuple(fields))
    return None if column is None else str(fields[column])


@lru_cache(maxsize=64)
def _id_among(fields: tuple[str, ...]) -> str | None:
    return text.find(fields, _IDS)


def _shape(geometry: dict[str, Any] | None) -> Any:
    return shapely.geometry.shape(geometry) if geometry else None


def scaled(outlines: pd.Series, scale: float | tuple[float, float]) -> pd.Series:
    """The outlines with x and y multiplied."""
    shapes = shapely.transform(outlines.to_numpy(object), lambda xy: xy * scale)
    return pd.Series(shapes, outlines.index, dtype=object)


def containing(outlines: pd.Series, molecules: pd.DataFrame) -> np.ndarray:
    """The place in `outlines` of the smallest that holds each molecule, or -1."""
    xy, found = molecules[["x", "y"]].to_numpy(), np.full(len(molecules), -1)
    tree = scipy.spatial.KDTree(xy, leafsize=64, balanced_tree=False, compact_nodes=False)
    shapes = outlines.to_numpy(object)
    low, high = shapely.bounds(shapes).reshape(-1, 2, 2).transpose(1, 0, 2)
    near = np.flatnonzero(((low <= tree.maxes) & (high >= tree.mins)).all(1))
    near = near[np.argsort(-shapely.area(shapes[near]), kind="stable")]
    for some in np.split(near, range(_AT_ONCE, len(near), _AT_ONCE)) if len(near) else ():
        reach = (high[some] - low[some]).max(1) / 2 * (1 + 1e-9)
        lists = tree.query_ball_point((low[some] + high[some]) / 2, reach, p=np.inf)
        rows = np.fromiter(chain.from_iterable(lists), int)
        owner = np.repeat(some, [len(one) for one in lists])
        shapely.prepare(shapes[some])
        held = shapely.intersects_xy(shapes[owner], xy[rows])
        shapely.destroy_prepared(shapes[some])
        found[rows[held]] = owner[held]
    return found
