"""Whole cells on any stain, by a pixel classifier that was taught with painted strokes."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import numpy as np
from pydantic import PositiveFloat

from napari_stx.methods.registry import method
from napari_stx.methods.segment.ilastik.classifier import Classifier, read_classifier
from napari_stx.methods.segment.ilastik.features import PER_STAIN, PERIOD, Features, exposure
from napari_stx.methods.segment.ilastik.objects import Labeller
from napari_stx.methods.segment.ilastik.teaching import named_stains
from napari_stx.methods.segment.learned import predict_nuclei
from napari_stx.methods.segment.tiling import blank_like, grow_slide, segment_slide
from napari_stx.model.errors import InputError
from napari_stx.model.parameters import Advanced
from napari_stx.model.raster import Masks, Raster
from napari_stx.model.work import not_measured, record, warn

_LABEL = "Classifying pixels"
_REACH = 64  # working pixels, which is 5 nuclear radii or more


@method
def classify_pixels(
    nuclear_stain: Raster | None = None,
    cell_stain: Raster | None = None,
    *,
    model: Path,
    distance_um: Advanced[PositiveFloat | None] = None,
    diameter_um: Advanced[PositiveFloat | None] = None,
    nuclei_model: Advanced[Path | None] = None,
) -> Masks:
    """ilastik: find cells on any stain, by a random forest that was taught with painted strokes.

    The forest sorts pixels into background, inside and border. With both stains, or with a
    `nuclei_model`, each nucleus from `predict_nuclei` grows to its cell's border. Otherwise each
    patch of inside is an object.

    Parameters
    ----------
    nuclear_stain
        DAPI or the like, flat or a volume.
    cell_stain
        Any stain that shows the cells or their edges, on the same grid.
    model
        The .npz file of a classifier that was taught with strokes, on this slide or one like it.
    distance_um
        The farthest that a cell reaches beyond its nucleus; with one stain, beyond its centre.
    diameter_um
        The width of a usual nucleus, where cells grow from nuclei.
    nuclei_model
        A model that was taught your nuclei, in place of the one that comes with napari-stx.

    Returns
    -------
    Masks
        Lazy label images: ``cells`` if the model was taught on a cell stain or they grow from
        nuclei, and ``nuclei`` if there is a nuclear stain. A cell has its nucleus's id.

    References
    ----------
    Berg et al. (2019). ilastik: interactive machine learning for (bio)image analysis. Nature
    Methods 16, 1226-1232.

    Examples
    --------
    >>> import numpy as np
    >>> import napari_stx as stx
    >>> images = stx.simulate.experiment(128).images
    >>> stain = images.tiles[0].raw(images.with_role("nuclei")[0])[0]
    >>> strokes = 1 + (np.array(stx.predict_nuclei(stain)) > 0)
    >>> model = stx.teach_pixels(stain, None, strokes, "pixels.npz")
    >>> int(stx.classify_pixels(stain, model=model).nuclei.data.max())
    4
    """
    classifier, stains = read_classifier(model), named_stains(nuclear_stain, cell_stain)
    for name in set(classifier.stains) - set(stains):
        raise InputError(
            f"{model.name} was taught with a {name.replace('_', ' ')}, and there is none here: "
            "name its channel with --channels, or teach a model without it."
        )
    shown = [stains[name] for name in classifier.stains]
    first, block = shown[0], _block(classifier, shown[0].pixel_um)
    seeded = bool(nuclei_model) or (len(stains) == 2 and "cell_stain" in classifier.stains)
    if seeded and "nuclear_stain" not in stains:
        raise InputError("There is no nuclear stain for the nuclei_model: leave that out.")
    find_nuclei = partial(predict_nuclei, diameter_um=diameter_um, model=nuclei_model)
    exposures = {name: exposure(stains[name]) for name in classifier.stains}
    if exposures.get("nuclear_stain", True) is None:
        return Masks(blank_like(first))
    if exposures.get("cell_stain", True) is None:
        blank = "The cell stain shows nothing but noise"
        if not seeded:
            raise InputError(f"{blank}: check its channel.")
        not_measured("cell_stain", f"{blank}, so cells are grown from their nuclei alone.")
        return Masks(find_nuclei(stains["nuclear_stain"]).widest)
    features = Features(tuple(filter(None, exposures.values())), block)
    reach = distance_um / first.pixel_um if distance_um else _REACH * (2 - seeded) / features.zoom
    record(distance_um=reach * first.pixel_um)
    labeller = Labeller(classifier, features, reach, first.plane_um / first.pixel_um)
    # The features of one plane are held at a time.
    per_plane = 12 * PER_STAIN * len(shown) * features.zoom**2
    cost = 64 + per_plane / int(np.prod(first.data.shape[:-2]))
    halo = int((1 + seeded) * reach) + features.halo
    if not seeded:
        found = segment_slide(
            labeller.from_inside, shown, _LABEL, halo=halo, align=block, bytes_per_pixel=cost
        )
        return Masks(cells=found) if "cell_stain" in classifier.stains else Masks(found)
    nuclei = find_nuclei(stains["nuclear_stain"]).widest
    cells = grow_slide(
        labeller.from_nuclei, [nuclei, *shown], _LABEL, halo=halo, align=block, bytes_per_pixel=cost
    )
    return Masks(nuclei, cells)


def _block(classifier: Classifier, pixel_um: float) -> int:
    """How many of this slide's pixels make `PERIOD` of those that the classifier knows."""
    taught_um, working_um = classifier.taught_at
    if (taught_um == 1) != (pixel_um == 1):  # lengths in pixels cannot be compared with others
        warn(
            "The pixel size of this slide or of the painted one seems to be unknown, so they are "
            "taken to be the same. If they differ, give both with --pixel-size."
        )
        pixel_um = taught_um
    if not 1 / 4 <= pixel_um / taught_um <= 4:
        raise InputError(
            f"The model was taught on pixels of {taught_um:.3g} um, and these are {pixel_um:.3g} "
            "um: check the pixel size, or teach a model on this slide."
        )
    return round(PERIOD * working_um / pixel_um)
