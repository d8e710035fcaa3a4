"""From the masks that other tools write to instance labels: 0, and one number for each cell."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy import ndimage

from napari_stx.model.labels import check_labels, survey
from napari_stx.model.raster import Array, load
from napari_stx.model.work import put_right, stop
from napari_stx.numerics.windows import central_window

_CHECK = "mask_labels"
_SIDE = 2048  # pixels of the window that is judged
_WHOLE_PIXELS = 2**28  # up to this size a binary mask is read whole
_MANY = 8  # more holes than a cell has, or pieces
_FAR = 5  # usual diameters; the pieces of one cell lie closer


def as_instances(data: Array, name: str) -> Array:
    """Whole numbers with their background as 0, and a binary mask split into its pieces.

    Stops if the values are those of a stain or of classes, or recur from cell to cell.
    """
    check_labels(data, name)
    plane, patches = _patches(data)
    if ground := _background(plane, patches, plane.shape == data.shape[-2:]):
        binary = len(np.unique(plane)) == 2
        data = (data != ground) if binary else data * (data != ground)
        put_right(_CHECK, f"{name} has {ground} for its background, which is taken as 0.")
        plane, patches = _patches(data)
    if len(np.unique(plane[plane > 0])) <= 1 and data.size <= _WHOLE_PIXELS:
        whole = load(data) if plane.any() or data.dtype.kind == "b" else plane
        if whole.any() and whole[whole > 0].min() == whole.max():
            pieces, count = ndimage.label(whole)
            return pieces if count > 1 else whole.astype(np.uint32)
    if len(patches) and patches["pixels"].median() >= 10:  # `check_labels` has judged specks.
        _check_recurrence(patches, name)
    return data if data.dtype.kind in "iu" else data.astype(np.uint32)


def _patches(data: Array) -> tuple[np.ndarray, pd.DataFrame]:
    """The middle of the mask, and the value, area and centre of each connected patch in it."""
    from skimage.measure import label

    middle = (*(n // 2 for n in data.shape[:-2]), *central_window(data.shape, _SIDE))
    plane = load(data[middle]).astype(np.int64)
    numbered = label(plane)
    found, values = survey(numbered), np.zeros(numbered.max(initial=0) + 1, np.int64)
    values[numbered] = plane
    y, x = (found["sums"] / found["pixels"][:, None]).T
    return plane, pd.DataFrame({"value": values[1:], "pixels": found["pixels"], "y": y, "x": x})


def _background(plane: np.ndarray, patches: pd.DataFrame, whole: bool) -> int:
    """The value that lies around or between the objects."""
    if not len(patches):
        return 0
    areas = patches.groupby("value")["pixels"].agg(["sum", "size"])
    value = int(areas["sum"].idxmax())
    if areas["sum"][value] <= np.count_nonzero(plane == 0) / 2:
        return 0
    others = ndimage.label(plane != value)[0]
    rim = np.r_[others[0], others[-1], others[:, 0], others[:, -1]]
    holes = np.delete(np.bincount(others.ravel()), np.r_[0, rim])
    holes = holes[holes >= 10]
    pieces = areas["size"][value]
    around = len(holes) >= max(_MANY, pieces) or (whole and len(holes) and (rim == 0).mean() > 0.9)
    between = plane.all() and pieces >= _MANY and areas["size"].median() == 1
    return value if around or between else 0


def _check_recurrence(patches: pd.DataFrame, name: str) -> None:
    usual = np.quantile(patches["pixels"], 0.75)
    cells = patches[patches["pixels"] > usual / 3]
    first = cells.groupby("value")[["y", "x"]].transform("first")
    far = np.hypot(*(cells[["y", "x"]] - first).to_numpy().T) > _FAR * 2 * np.sqrt(usual / np.pi)
    if far.sum() < max(_MANY, 0.03 * len(cells)):
        return
    count = cells["value"].nunique()
    if count <= _MANY:
        cause = "as classes do. Keep only the class of the nuclei, or give each cell its own number"
    else:
        cause = (
            "as when ids are saved in 8 bits or begin again in each field. Give each cell its own "
            "number, in 16 or 32 bits"
        )
    stop(_CHECK, f"{name} has {len(cells):,} separate objects that share {count} values, {cause}.")
