"""Edits of nuclei, and what follows for their cells. Only the mask around an edit is read."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import shapely

from napari_stx.methods.correct.masks import relabelled
from napari_stx.methods.correct.shapes import (
    CellShapes,
    Relabel,
    area_of,
    inside,
    polygons,
    sides_of,
)
from napari_stx.model.edits import Edit
from napari_stx.model.labels import survey, trace_outlines
from napari_stx.model.molecule_table import MoleculeTable
from napari_stx.model.raster import Masks, Raster, load

_NEIGHBOURHOOD = 8  # radii of a drawn nucleus, within which its neighbours are looked at
_REACH = 0.25, 0.9
"""A new cell's least and greatest reach, as quantiles of its neighbours'. Set on simulations."""
_GRID = 128  # places along a new cell's width, at which the nearest nucleus is found
_THINNEST = 0.2  # of a drawn nucleus's radius: half the width of what is too thin to be another


def edit_nuclei(masks: Masks, shapes: CellShapes, edit: Edit, calls: MoleculeTable | None) -> bool:
    """Make an edit of nuclei, and say whether it found what it was aimed at."""
    points = shapely.points(np.reshape(edit.points, (-1, 2))[:, ::-1])
    if edit.kind in ("delete", "merge"):
        under = (_aimed_at(_around(masks, shapes, one), one, one, edit.radius) for one in points)
        cells = sorted(set(under) - {0})
        if edit.kind == "merge":
            return shapes.merge(cells)
        shapes.delete(cells)
        return bool(cells)
    if edit.kind == "split":
        return len(points) > 2 and _split(masks, shapes, edit, points)
    if (area := area_of(edit)).is_empty:
        return False
    if edit.kind == "erase":
        shapes.relabels.append(Relabel(area, None, 0, only="nuclei"))
        return True
    nuclei = _around(masks, shapes, area.buffer(_NEIGHBOURHOOD * _radius(area)))
    cell = _aimed_at(nuclei, points[0], area) if len(points) else 0
    if cell or not len(points):
        _paint(masks, shapes, edit, nuclei, cell, calls)
    return bool(cell or not len(points))


def _around(masks: Masks, shapes: CellShapes, geometry: Any) -> pd.DataFrame:
    """By id, the present `shape` of each nucleus near a geometry, and its planes in a volume."""
    margin = 48 * masks.widest.pixel_um
    while True:
        left, top, right, bottom = np.add(geometry.bounds, (-margin, -margin, margin, margin))
        parts = (one and one.cropped((top, left, bottom, right)) for one in vars(masks).values())
        raster = relabelled(Masks(*parts), shapes.relabels).nuclei
        if raster is None or not raster.data.size:
            return pd.DataFrame({"shape": pd.Series(dtype=object)})
        labels = load(raster.data)
        nuclei = trace_outlines(replace(raster, data=labels)).to_frame("shape")
        inner = shapely.box(left, top, right, bottom).buffer(-2 * raster.pixel_um)
        whole = shapely.contains(inner, nuclei["shape"].to_numpy())
        if (whole | ~shapely.intersects(geometry, nuclei["shape"].to_numpy())).all():
            break
        margin *= 2
    if labels.ndim == 3:
        found = survey(labels)
        nuclei["start"], nuclei["stop"] = found["low"][:, 0], found["high"][:, 0]
    return nuclei[whole]


def _aimed_at(nuclei: pd.DataFrame, point: Any, stroke: Any, reach: float = 0) -> int:
    """The nucleus at a point, or else the one that has the most of a stroke; or 0."""
    outlines = nuclei["shape"].to_numpy()
    if not len(outlines):
        return 0
    distance = shapely.distance(outlines, point)
    if distance.min() <= reach:
        return int(nuclei.index[distance.argmin()])
    shared = shapely.intersection(outlines, stroke)
    held = shapely.area(shared) if stroke.area else shapely.length(shared)
    return int(nuclei.index[held.argmax()]) if held.any() else 0


def _split(masks: Masks, shapes: CellShapes, edit: Edit, points: np.ndarray) -> bool:
    line = shapely.LineString(points[1:])
    nuclei = _around(masks, shapes, line.union(points[0]))
    if not (cell := _aimed_at(nuclei, points[0], line)):
        return False
    nucleus = nuclei.at[cell, "shape"]
    pieces = [nucleus.intersection(side).area for side in sides_of(nucleus, edit)]
    # If a later segmentation has parted them itself, the line only grazes one of the two.
    if len(pieces) < 2 or pieces[1] < 0.1 * nucleus.area:
        return False
    return shapes.split(cell, edit, polygons(shapes.shape(cell).union(nucleus)))


def _paint(
    masks: Masks,
    shapes: CellShapes,
    edit: Edit,
    nuclei: pd.DataFrame,
    cell: int,
    calls: MoleculeTable | None,
) -> None:
    """Enlarge a nucleus, or draw one. Those that are mostly covered become part of it."""
    area, outlines = area_of(edit), nuclei["shape"].to_numpy()
    share = pd.Series(shapely.area(shapely.intersection(outlines, area)), nuclei.index)
    share /= shapely.area(outlines)
    covered = list(dict.fromkeys([cell] * bool(cell) + share.index[share > 0.5].tolist()))
    others = nuclei["shape"].drop(covered)
    width, pixel = _THINNEST * _radius(area), masks.widest.pixel_um
    for other in others.index[share[others.index] > 0.1]:
        rest = others[other].difference(area).buffer(-width).buffer(width + pixel)
        rim = polygons(others[other].buffer(pixel).intersection(area.buffer(3 * width)) - rest)
        shapes.relabels += [Relabel(rim, (other,), 0, only="nuclei")] * (not rim.is_empty)
        others[other] = polygons(others[other] - rim)
    territory = area
    if covered:
        shapes.merge(covered)
        target = covered[0]
        if not cell:  # it is drawn anew, or a later segmentation has found it too
            shapes.relabels.append(Relabel(None, (target,), 0, only="nuclei"))
    else:
        under = shapes.at([area.representative_point().coords[0][::-1]], replace(edit, radius=0))
        if under and under[0] not in _around(masks, shapes, shapes.shape(under[0])).index:
            target = under[0]
        else:
            target = shapes.new_id(edit.sample)
            least, most = _reach(nuclei["shape"], shapes, area)
            territory = _territory(area, others, most, pixel)
            territory = polygons(territory & (area.buffer(least) | _hull(area, territory, calls)))
    shapes.paint(territory, target, edit.sample, only="cells")
    planes = None
    if "start" in nuclei and len(like := nuclei.loc[covered] if covered else nuclei):
        middle = 0 if covered else 0.5
        planes = round(like["start"].quantile(middle)), round(like["stop"].quantile(1 - middle))
    shapes.relabels.append(Relabel(area, None, target, only="nuclei", planes=planes))


def _reach(nuclei: pd.Series, shapes: CellShapes, area: Any) -> np.ndarray:
    """How far the neighbouring cells reach beyond their nuclei; with none, a nuclear radius."""
    reaches = []
    for cell, nucleus in nuclei.items():
        if (outline := shapes.shape(cell)).area:
            rim = shapely.line_interpolate_point(
                outline.boundary, np.arange(32) / 32, normalized=True
            )
            reaches.append(np.quantile(shapely.distance(rim, nucleus), _REACH))
    return np.median(reaches, 0) if reaches else np.full(2, _radius(area))


def _territory(area: Any, others: pd.Series, reach: float, pixel: float) -> Any:
    """What lies within reach of a nucleus, and nearer to it than to any other."""
    from scipy.spatial import KDTree

    grown, rivals = area.buffer(reach), shapely.union_all(others.to_numpy()).difference(area)
    if rivals.is_empty:
        return grown
    left, top, right, bottom = grown.buffer(pixel).bounds
    step = max(right - left, bottom - top) / _GRID
    y, x = np.mgrid[top:bottom:step, left:right:step]
    rims = (shapely.get_coordinates(one.segmentize(step)) for one in (area, rivals))
    own, other = (KDTree(rim).query(np.dstack([x, y]))[0] for rim in rims)
    nearer = trace_outlines(Raster(np.uint8(own <= other), step, origin_um=(top, left)))
    return polygons((shapely.union_all(nearer.to_numpy()) & grown) - rivals | area)


def _hull(area: Any, territory: Any, calls: MoleculeTable | None) -> Any:
    """The convex hull of a nucleus and the molecules in its territory, with a margin."""
    if calls is None:
        return territory
    left, top, right, bottom = territory.bounds
    near = calls.box((top, left, bottom, right), ["x", "y", "rejected"])
    held = near[inside(territory, near["y"].to_numpy(), near["x"].to_numpy())]
    places = held.loc[held["rejected"] == "", ["x", "y"]].to_numpy()
    hull = shapely.multipoints(np.r_[places, shapely.get_coordinates(area)]).convex_hull
    # A hull of n points falls short of the shape that they came from by about 1 / sqrt(n).
    return hull.buffer(_radius(hull) / np.sqrt(len(places) + 8))


def _radius(area: Any) -> float:
    return float(np.sqrt(area.area / np.pi))
