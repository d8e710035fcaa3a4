"""Teaching the network of nuclei a user's tissue, from a few corrected labels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path

import cv2
import numpy as np

from napari_stx.methods.segment.filters import planes
from napari_stx.methods.segment.learned import fit_segmenter, nuclei_network, taught_width
from napari_stx.methods.segment.learned.inputs import WIDTH, zoomed
from napari_stx.methods.segment.learned.scale import measure_width
from napari_stx.methods.segment.learned.segmenter import Segmenter
from napari_stx.methods.segment.sampling import stained_windows
from napari_stx.model.errors import InputError
from napari_stx.model.raster import Array, Raster, as_raster, load
from napari_stx.model.work import record
from napari_stx.training.fine_tuning import check_request, fine_tune
from napari_stx.training.nuclei.examples import Scene, as_scene, crop, example, restain, usual_width

_LEARNING_RATE = 5e-4  # as in the last stage of the shipped training
_TOLERATED = 1.4  # the shipped network was trained on widths within this factor, and a little more
_ONLY_NOISE = "The nuclear stain shows nothing but noise: check its channel."
_CRUMB = 0.03  # of a usual nucleus, which is less than prediction keeps
_CONTEXT = 3  # widths of stain around a region: half a crop, and a little more


def teach_nuclei(
    nuclear_stain: Raster | Array,
    labels: Raster | Array | Sequence[Raster],
    out: str | PathLike[str],
    *,
    model: str | PathLike[str] | None = None,
    steps: int = 400,
    seed: int = 0,
) -> Path:
    """Fine-tune the network of `predict_nuclei` on nuclei that you have corrected.

    If the labels show that the nuclei's width was measured wrongly, the model keeps theirs. This
    needs the ``train`` extra.

    Parameters
    ----------
    nuclear_stain
        The whole stain, flat or a volume, on which its brightness is measured.
    labels
        A label image on the stain's grid, or a `Raster` for each corrected region of it. 0 is
        background, and -1 is where nobody has looked. Nuclei that a region cuts are left out.
    out
        The .onnx file to write.
    model
        A taught model to start from, in place of the one that comes with napari-stx.
    steps
        How long to train.
    seed
        Of the examples that are drawn.

    Returns
    -------
    Path
        Of the model, for the ``model`` of `predict_nuclei`.

    Examples
    --------
    >>> import napari_stx as stx
    >>> sample = stx.simulate.experiment(128)
    >>> stain = sample.images.tiles[0].raw(sample.images.with_role("nuclei")[0])[0]
    >>> labels = stx.predict_nuclei(stain).nuclei  # to be corrected
    >>> stx.teach_nuclei(stain, labels, "mine.onnx", steps=2).name
    'mine.onnx'
    """
    path, stain = check_request(out, steps, seed), as_raster(nuclear_stain)
    network = nuclei_network(Path(model) if model else None)
    given = labels if isinstance(labels, list | tuple) else [labels]
    regions = [_region(stain, one) for one in given]
    if not any(ids.max() > 0 for ids, _ in regions):
        raise InputError("No whole nucleus is labelled: mark some that the region does not cut.")
    samples = [sample.pixels for sample in stained_windows(stain)]
    if not samples:
        raise InputError(_ONLY_NOISE)
    width, facts = taught_width(network, stain) or measure_width(samples), {}
    drawn = _width_of([ids for ids, _ in regions])
    if not width or not 1 / _TOLERATED < drawn / width < _TOLERATED:
        width, facts = drawn, {"width_px": str(drawn), "pixel_um": str(stain.pixel_um)}
    segmenter = fit_segmenter(stain, network, width * stain.pixel_um)
    if segmenter is None:
        raise InputError(_ONLY_NOISE)
    scenes = [_scene(stain, *region, segmenter) for region in regions if region[0].max() >= 0]
    record(nuclei=sum(len(np.unique(ids[ids > 0])) for ids, _ in regions))

    from napari_stx.training.nuclei.shipped import BATCH, Mixture, loss

    sizes = np.sqrt([np.count_nonzero(one.labels >= 0) * one.width**-2 for one in scenes])
    return fine_tune(
        network,
        partial(_example, scenes, sizes / sizes.sum()),
        Mixture([(0.0, scenes)]),
        loss,
        path,
        facts=facts,
        batch=BATCH,
        learning_rate=_LEARNING_RATE,
        steps=steps,
        seed=seed,
    )


def _region(stain: Raster, labels: Raster | Array) -> tuple[np.ndarray, np.ndarray]:
    """(z, y, x) labels in which each piece has its own id, and their corner in the stain."""
    from skimage.measure import label

    placed = labels if isinstance(labels, Raster) else replace(stain, data=labels)
    ids, whole = load(placed.data), stain.data.shape
    corner = np.rint(np.subtract(placed.origin_um, stain.origin_um) / stain.pixel_um).astype(int)
    fits = ids.ndim == len(whole) and ids.shape[:-2] == whole[:-2] and ids.size > 0
    fits &= np.isclose(placed.pixel_um, stain.pixel_um) if placed is labels else ids.shape == whole
    if not fits or (corner < 0).any() or (corner + ids.shape[-2:] > whole[-2:]).any():
        raise InputError(
            f"The labels, of shape {ids.shape}, do not lie on the stain, of shape {whole}: give "
            "them its planes and its pixel size."
        )
    if ids.dtype.kind not in "biu":
        raise InputError(f"The labels hold {ids.dtype}: give whole numbers, one for each nucleus.")
    known = planes(ids >= 0)
    ids = label(planes(ids).astype(np.int64) * known).astype(np.int32)
    # The centre of a nucleus that the region cuts is unknown, unless the image ends there too.
    rim = np.zeros(ids.shape[1:], bool)
    rim[:2], rim[-2:] = corner[0] > 0, corner[0] + len(rim) < whole[-2]
    rim[:, :2] |= corner[1] > 0
    rim[:, -2:] |= corner[1] + rim.shape[1] < whole[-1]
    sizes = np.bincount(ids.ravel())
    # Crumbs are what painting over a wrong nucleus has left of it.
    unknown = sizes < _CRUMB * np.median(sizes[ids[ids > 0]]) if ids.any() else sizes < 0
    unknown[ids[:, rim]], unknown[0] = True, False
    return np.where(known & ~unknown[ids] & ~rim, ids, -1), corner


def _width_of(regions: list[np.ndarray]) -> float:
    some = [ids for ids in regions if ids.max() > 0]
    counts = [len(np.unique(ids[ids > 0])) for ids in some]
    return float(np.exp(np.average(np.log([*map(usual_width, some)]), weights=counts)))


def _scene(stain: Raster, ids: np.ndarray, corner: np.ndarray, segmenter: Segmenter) -> Scene:
    """A region amid the stain around it, at the level and in the planes that prediction takes."""
    margin, end = int(_CONTEXT * segmenter.width), corner + ids.shape[1:]
    low, high = (corner - margin).clip(0), np.minimum(end + margin, stain.data.shape[-2:])
    pixels = planes(load(stain.data[..., low[0] : high[0], low[1] : high[1]])).astype(np.float32)
    ids = np.pad(ids, [(0, 0), *zip(corner - low, high - end, strict=True)], constant_values=-1)
    pixels[np.isinf(pixels)] = np.nan
    ids[np.isnan(pixels)] = -1
    binning, zoom = segmenter.binning, min(1, 2 * WIDTH / segmenter.width)
    groups = [slice(z, z + binning) for z in range(0, len(pixels), binning)]
    pixels = np.array([zoomed(pixels[group], zoom).mean(0) for group in groups])
    size, nearest = pixels.shape[:0:-1], cv2.INTER_NEAREST_EXACT
    middles = (ids[group][len(ids[group]) // 2] for group in groups)
    ids = np.array([cv2.resize(plane, size, interpolation=nearest) for plane in middles])
    width = WIDTH / segmenter.zoom * zoom
    scene = as_scene(pixels, ids, width, segmenter.depth * zoom * binning)
    pixels = np.nan_to_num((pixels - np.nanquantile(pixels, 0.01)) / segmenter.level)
    return replace(scene, pixels=pixels.astype(np.float32))


def _example(
    scenes: list[Scene], chances: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, ...]:
    scene = scenes[rng.choice(len(scenes), p=chances)]
    for _ in range(5):
        part = crop(rng, scene, WIDTH * 2 ** rng.uniform(-0.35, 0.35), turn=True)
        if (part.labels >= 0).mean() > 0.2:
            break
    if rng.random() < 0.3:
        return example(restain(rng, part, 0.5))
    return example(part._replace(pixels=part.pixels * float(rng.lognormal(0, 0.25))))
