"""From painted strokes to a classifier's file."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from napari_stx.methods.segment.filters import planes
from napari_stx.methods.segment.ilastik.classifier import (
    BACKGROUND,
    BORDER,
    INSIDE,
    MOST_PER_CLASS,
    write_classifier,
)
from napari_stx.methods.segment.ilastik.features import PERIOD, Features, exposure
from napari_stx.methods.segment.learned.scale import measure_width
from napari_stx.methods.segment.sampling import sample_stain
from napari_stx.methods.segment.tiling import on_one_grid
from napari_stx.model.errors import InputError
from napari_stx.model.labels import windows
from napari_stx.model.raster import Array, Raster, as_raster, load
from napari_stx.model.work import track
from napari_stx.numerics.windows import with_halo

_WORKING_WIDTH = 24  # pixels; the images of wider nuclei are shrunk


def teach_pixels(
    nuclear_stain: Raster | Array | None,
    cell_stain: Raster | Array | None,
    strokes: Raster | Array | Sequence[Raster | Array],
    out: str | Path,
    *,
    diameter_um: float | None = None,
    seed: int = 0,
) -> Path:
    """Make a model for `classify_pixels` from painted strokes.

    Only the surroundings of the strokes are read, and a few windows that give the exposure.

    Parameters
    ----------
    nuclear_stain, cell_stain
        The slide's stains, flat or volumes, on one grid. Either may be None.
    strokes
        One label image or several: 0 is unpainted, 1 background, 2 inside a cell and 3 its border.
        An array has the stains' shape. A `Raster` may be a crop, which its origin places.
    out
        The .npz file to write.
    diameter_um
        The width of a usual nucleus, which sets the scale of the features. By default it is
        measured in the nuclear stain. With no such stain, the image is taken at its full size.
    seed
        Seeds the choice of pixels and the forest.

    Returns
    -------
    Path
        `out`.

    Examples
    --------
    >>> import numpy as np
    >>> import napari_stx as stx
    >>> images = stx.simulate.experiment(128).images
    >>> stain = images.tiles[0].raw(images.with_role("nuclei")[0])[0]
    >>> strokes = 1 + (np.array(stx.predict_nuclei(stain)) > 0)
    >>> stx.teach_pixels(stain, None, strokes, "pixels.npz").name
    'pixels.npz'
    """
    out, stains = Path(out), named_stains(nuclear_stain, cell_stain)
    if out.suffix != ".npz":
        raise InputError(f"A pixel classifier cannot be saved as {out.name}: end its name in .npz.")
    if not 0 <= seed < 2**31 or (diameter_um is not None and not 0 < diameter_um < np.inf):
        raise InputError("The diameter or the seed is out of range: give positive numbers.")
    rasters, exposures = list(stains.values()), []
    for name, stain in stains.items():
        if (measured := exposure(stain)) is None:
            raise InputError(
                f"The {name.replace('_', ' ')} shows nothing but noise: choose another channel."
            )
        exposures.append(measured)
    pixel_um = rasters[0].pixel_um
    width = diameter_um / pixel_um if diameter_um else None
    if not width and "nuclear_stain" in stains:
        width = measure_width([sample.pixels for sample in sample_stain(rasters[0])])
    block = max(PERIOD, round(PERIOD * (width or 0) / _WORKING_WIDTH))
    features = Features(tuple(exposures), block)
    several = strokes if isinstance(strokes, list | tuple) else [strokes]
    found = [part for one in several for part in _painted(one, rasters, features)]
    classes = np.concatenate([np.empty(0, np.uint8), *(part[1] for part in found)])
    if not {INSIDE} < set(classes.tolist()):
        raise InputError(
            "The strokes on the image are too few to learn from: paint inside some cells with "
            f"label {INSIDE}, the background with {BACKGROUND} and borders with {BORDER}."
        )
    order = np.random.default_rng(seed).permutation(len(classes))
    kept = np.hstack([order[classes[order] == one][:MOST_PER_CLASS] for one in np.unique(classes)])
    write_classifier(
        out,
        features=np.concatenate([part[0] for part in found])[kept],
        classes=classes[kept],
        stains=list(stains),
        sizes_um=np.array([1, block / PERIOD]) * pixel_um,
        seed=seed,
    )
    return out


def named_stains(
    nuclear_stain: Raster | Array | None, cell_stain: Raster | Array | None
) -> dict[str, Raster]:
    """Those of the stains that there are, on one grid."""
    if nuclear_stain is None and cell_stain is None:
        raise InputError(
            "There is no stain to classify: name one with --channels 'NAME=cells' or 'NAME=nuclei'."
        )
    if nuclear_stain is not None and cell_stain is not None:
        nuclear_stain, cell_stain = on_one_grid(nuclear_stain, cell_stain)
    given = {"nuclear_stain": nuclear_stain, "cell_stain": cell_stain}
    return {name: as_raster(stain) for name, stain in given.items() if stain is not None}


def _painted(
    strokes: Raster | Array, stains: list[Raster], features: Features
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The (pixels, features) and the classes of the painted pixels, a window at a time."""
    shape, corner = stains[0].data.shape, _corner(strokes, stains[0])
    data = strokes.data if isinstance(strokes, Raster) else strokes
    for window in track(windows(data.shape, 512), "Reading the strokes"):
        paint = planes(load(data[..., *window]))
        at = np.argwhere(paint)
        classes = paint[*at.T]
        if not np.isin(classes, (BACKGROUND, INSIDE, BORDER)).all():
            raise InputError(
                f"The strokes hold the label {classes.max()}: paint only with {BACKGROUND} for "
                f"background, {INSIDE} for inside and {BORDER} for border."
            )
        at += corner + np.array([0, window[0].start, window[1].start])
        on_image = ((at >= 0) & (at < (1, *shape)[-3:])).all(1)
        for z in np.unique(at[on_image, 0]).tolist():
            mine = on_image & (at[:, 0] == z)
            yx = at[mine, 1:]
            rows, columns = map(slice, yx.min(0).tolist(), (yx.max(0) + 1).tolist())
            chunk = with_halo((rows, columns), features.halo, shape, features.block)
            pixels = [load(stain.data[(z, *chunk.window)[-len(shape) :]]) for stain in stains]
            yx -= chunk.corner
            imaged = np.isfinite([plane[*yx.T] for plane in pixels]).all(0)
            y, x = ((yx[imaged] + 0.5) * features.zoom).astype(int).T
            yield features(pixels)[:, y, x].T, classes[mine][imaged].astype(np.uint8)


def _corner(strokes: Raster | Array, stain: Raster) -> np.ndarray:
    """The z, y and x of the stain's pixel that lies under the first of the strokes."""
    shape = np.shape(strokes.data if isinstance(strokes, Raster) else strokes)
    if not isinstance(strokes, Raster) and shape == stain.data.shape:
        return np.zeros(3, int)
    placed = isinstance(strokes, Raster) and len(shape) == stain.data.ndim
    if not placed or not np.allclose(strokes.scale, stain.scale):
        raise InputError(
            f"The strokes, of shape {shape}, are not on the stain's grid: give an array of shape "
            f"{stain.data.shape}, or a Raster with the same axes and pixel size."
        )
    steps = np.subtract(strokes.translate, stain.translate) / stain.scale
    return np.rint([0, *steps][-3:]).astype(int)
