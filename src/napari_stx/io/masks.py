"""The user's own masks or polygons, laid on their data and checked against it."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import shapely

from napari_stx.io import folder, polygons
from napari_stx.io.labels import read_labels
from napari_stx.io.options import Options
from napari_stx.io.vendors.cells import Cells, laid_on, link, painted, whole_ids
from napari_stx.io.vendors.table import box_of, share_inside
from napari_stx.model.dataset import Dataset
from napari_stx.model.errors import InputError
from napari_stx.model.molecule_table import MoleculeTable
from napari_stx.model.mosaic import mosaic
from napari_stx.model.raster import Masks, Raster, load
from napari_stx.model.work import put_right
from napari_stx.numerics.mask_placement import check_foreign

_SURVEYED_PIXELS = 2**27


class ScaleError(InputError):
    """The masks and the data are not in one unit."""


class Extent(NamedTuple):
    """What the masks must lie on."""

    box: np.ndarray
    """Left, top, right and bottom."""
    noun: str
    slack: float
    """How small a share of the masks' reach it may have by chance."""


def with_masks(data: Dataset, path: Path, options: Options) -> Dataset:
    """The data with these masks in place of any cells that it had."""
    if not path.exists():
        raise InputError(f"{path} does not exist: check the path of the masks.")
    if data.images is None and data.molecules is None:
        raise InputError(f"There are no molecules to lay {path} on: leave out --masks.")
    outlined = folder.is_table(path.name) or path.suffix.lower().endswith("json")
    data = (_with_polygons if outlined else _with_labels)(data, path, options)
    data = _checked(data)
    masks = data.masks or (data.assignment and data.assignment.masks)
    kinds = [kind for kind in ("nuclei", "cells") if getattr(masks, kind, None)]
    plain = re.sub(r", [\d,]+ cells|, outlines", "", data.description)
    plain = plain.replace(", lengths in unknown units", "") if data.unit == "um" else plain
    description = f"{plain}; {' and '.join(kinds)} from {path.name}"
    return replace(data, description=description, files=(*data.files, path))


def _checked(data: Dataset) -> Dataset:
    """The data, if the masks are its own, with them turned onto its stain if they need it."""
    masks, images, stain = data.masks, data.images, data.nuclear_stain
    if masks is None:
        if data.assignment and data.assignment.masks:
            check_foreign(data.assignment.masks.widest, None, data.molecules)
        return data
    if images and (stains := images.with_role("nuclei")):
        stain = mosaic(images, stains[0])
    placed = not images or len(images.tiles) == 1 or images.placement != "stage"
    move = check_foreign(masks.nuclei or masks.widest, stain, data.molecules, placed=placed)
    if move is None:
        return data
    moved = (raster and move.raster(raster) for raster in (masks.nuclei, masks.cells))
    return replace(data, masks=Masks(*moved))


def _kind(path: Path, options: Options, usual: str) -> str:
    if options.masks_are != "auto":
        return options.masks_are
    if re.search("nucle|dapi", path.name, re.I):
        return "nuclei"
    return "cells" if re.search("cell(?!pose)|cyto", path.name, re.I) else usual


def _extent(data: Dataset) -> Extent | None:
    if images := data.images:
        size = np.max([np.add(tile.origin, tile.shape) for tile in images.tiles], axis=0)
        return Extent(np.r_[0, 0, size[::-1] * images.pixel_um], "images", 0.9)
    if data.molecules is None or not len(data.molecules):
        return None
    return Extent(box_of(data.molecules), "molecules", 0.8 if len(data.molecules) > 500 else 0.5)


def _scale_error(
    path: Path, extent: Extent, reach: np.ndarray, step: float, options: Options
) -> ScaleError:
    """`reach` is the masks' greatest x and y in their own units."""
    suggested = float(np.max(np.abs(extent.box[2:]) / np.maximum(np.abs(reach), 1e-9)))
    anyway = "" if options.mask_pixel_um else f" (or {step:.4g} to go on)"
    return ScaleError(
        f"{path} reaches to x {reach[0] * step:.5g}, y {reach[1] * step:.5g}, but the "
        f"{extent.noun} to x {extent.box[2]:.5g}, y {extent.box[3]:.5g}: give the masks' scale "
        f"with --mask-pixel-um, which seems to be about {suggested:.3g}{anyway}."
    )


def _with_labels(data: Dataset, path: Path, options: Options) -> Dataset:
    file, extent = read_labels(path), _extent(data)
    widest = file.arrays.get("cells", next(iter(file.arrays.values())))
    size = np.array(widest.shape[:-3:-1], float)
    own = data.images.pixel_um if data.images else options.pixel_size_um or 1.0
    # What the file says of its pixels may be stale, or the data may be in pixels itself.
    transforms = [(file.pixel_um, file.origin or (0.0, 0.0))] if file.pixel_um else []
    transforms += [(own, (0.0, 0.0)), (own, file.origin or (0.0, 0.0))]
    if given := options.mask_pixel_um:
        transforms = [(given, file.origin or (0.0, 0.0)), (given, (0.0, 0.0))]
    if extent:
        labelled = size if data.images or given else _labelled_extent(widest)
        fits = partial(_touches, extent, size) if given else partial(_fits, extent, size, labelled)
        fitting = [one for one in transforms if fits(*one)]
        if not fitting:
            raise _scale_error(path, extent, size, transforms[0][0], options)
        transforms = fitting
    step, origin = transforms[0]
    plane = options.plane_um or file.plane_um or (data.images.plane_um if data.images else step)
    masks = {
        name or _kind(path, options, "nuclei"): Raster(array, step, plane, origin)
        for name, array in file.arrays.items()
    }
    unit = "um" if step == file.pixel_um and not data.images else data.unit
    return replace(data, masks=Masks(**masks), assignment=None, unit=unit)


def _labelled_extent(labels: np.ndarray) -> np.ndarray:
    """The greatest x and y that have a label; for a huge mask, its size."""
    if labels.size > _SURVEYED_PIXELS:
        return np.array(labels.shape[:-3:-1], float)
    held = load(labels > 0).reshape(-1, *labels.shape[-2:])
    return np.array([np.flatnonzero(held.any((0, axis))).max(initial=0) + 1.0 for axis in (1, 2)])


def _touches(extent: Extent, size: np.ndarray, step: float, origin: tuple[float, float]) -> bool:
    corner = np.array(origin[::-1])
    return bool((corner <= extent.box[2:]).all() and (corner + size * step >= extent.box[:2]).all())


def _fits(
    extent: Extent, size: np.ndarray, labelled: np.ndarray, step: float, origin: tuple[float, float]
) -> bool:
    reach = (extent.box[2:] - origin[::-1]) / step
    beyond = (reach / size).min() > (1.1 if extent.noun == "images" else 1.25)
    return not beyond and (reach / labelled).max() >= extent.slack


def _with_polygons(data: Dataset, path: Path, options: Options) -> Dataset:
    outlines, nuclei = polygons.read_polygons(path)
    if not len(outlines):
        raise InputError(f"{path} holds no polygon with an area: export the outlines again.")
    scale = _polygon_scale(data, path, outlines, options)
    given = Cells(data.molecules, outlines=polygons.scaled(outlines, scale))
    given.nuclei = None if nuclei is None else polygons.scaled(nuclei, scale)
    whole = nuclei is not None or _kind(path, options, "cells") == "cells"
    if whole and data.molecules is not None:
        given.molecules = _with_own_ids(data, outlines.index)
        laid_on(given, data.molecules)
        return replace(data, masks=None, assignment=link(given))
    ids = pd.Series(whole_ids(list(outlines.index)), outlines.index)
    outer, inner = (
        None if shapes is None else shapes.set_axis(ids.reindex(shapes.index, fill_value=0))
        for shapes in (given.outlines, given.nuclei)
    )
    masks = painted(outer, inner) if whole else painted(None, outer)
    return replace(data, masks=masks, assignment=None)


def _with_own_ids(data: Dataset, names: pd.Index) -> pd.DataFrame | MoleculeTable | None:
    """The molecules, still in the cells that their table gave if those are the outlined ones."""
    made = data.assignment
    if not made or made.molecules is None or made.outlines is not None:
        return data.molecules
    listed = made.cells.obs_names
    if listed.isin(names).mean() < 0.9 or names.isin(listed).mean() < 0.5:
        return data.molecules
    ids, cells = pd.Index(made.cells.obs["cell_id"]), pd.Categorical(["", *listed], ["", *listed])
    named = MoleculeTable.of(made.molecules).map(
        lambda part: {"cell": cells.take(ids.get_indexer(part["cell_id"]) + 1)}, ["cell_id"]
    )
    return named.without("cell_id")


def _polygon_scale(
    data: Dataset, path: Path, outlines: pd.Series, options: Options
) -> tuple[float, float]:
    """The factors for x and y. Polygons may be in the data's units or in its pixels."""
    extent, pixel = _extent(data), data.images.pixel_um if data.images else options.pixel_size_um
    steps = [options.mask_pixel_um] if options.mask_pixel_um else sorted({1.0, pixel or 1.0})[::-1]
    if extent is None:
        return steps[0], steps[0]
    for sign in (1, -1):
        for step in steps:
            placed = polygons.scaled(outlines, (step, sign * step))
            reach = shapely.total_bounds(placed.to_numpy(object))[2:]
            too_small = len(placed) >= 20 and (extent.box[2:] > 2 * np.abs(reach)).all()
            share = share_inside(placed, extent.box)
            if (share > 0.7 and not too_small) or (options.mask_pixel_um and share):
                if sign < 0:
                    put_right(
                        "mask_placement", f"The y of {path.name} was mirrored, and is flipped back."
                    )
                return step, sign * step
    reach = shapely.total_bounds(outlines.to_numpy(object))[2:]
    raise _scale_error(path, extent, reach, steps[0], options)
