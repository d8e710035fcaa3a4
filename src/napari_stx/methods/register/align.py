"""The registration methods."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress
from typing import Annotated

import numpy as np
from pydantic import Field

from napari_stx.methods.register.affine_model import AffineModel
from napari_stx.methods.register.consensus import fill_rounds, pool_chromatic, with_chromatic
from napari_stx.methods.register.features import extraction_bytes, measure_sigma
from napari_stx.methods.register.image_quality import ENOUGH_SPOTS, check_copies, find_unmeasured
from napari_stx.methods.register.orientation import (
    find_mirrored,
    onto_raw,
    report_mirrored,
    upright_tile,
)
from napari_stx.methods.register.stitch import UNPLACED, Outline, stitch_outlines
from napari_stx.methods.register.summary import report_colours, report_placement, report_warps
from napari_stx.methods.register.tile import Settings, align_tile, outline_tile
from napari_stx.methods.register.warps import TileTransforms
from napari_stx.methods.registry import method
from napari_stx.model.codebook import Codebook
from napari_stx.model.errors import InputError
from napari_stx.model.experiment import Experiment, Image, as_experiment
from napari_stx.model.parameters import Advanced, Names, as_names
from napari_stx.model.raster import Array
from napari_stx.model.tasks import Arrays, run_tasks
from napari_stx.model.warp import Warp
from napari_stx.model.work import current, record

_TRUSTABLE = ("blank_image", "depth", "focus", "lost_tissue", "mirrored", "registration")


@method(recommended=True, version=3)
def register_spots(
    images: Experiment | Array,
    codebook: Codebook | None = None,
    *,
    deform: bool = True,
    stitch: bool = True,
    max_rotation_deg: Advanced[Annotated[float, Field(ge=0, le=10)]] = 2.0,
    spot_sigma_px: Advanced[Annotated[float, Field(ge=0.5, le=20)] | None] = None,
    trust: Advanced[Names] = "",
) -> Experiment:
    """Bundle adjustment on the spots: align rounds, channels and tiles, from any stain or beads.

    Each round of a tile gets an affine map, and each channel one more that all tiles share. The
    frame is the first signal channel of the first round. No pixel is resampled until it is read.

    Parameters
    ----------
    images
        An experiment, or a (round, channel, [z,] y, x) array.
    codebook
        With barcodes, the last steps of the fit favour spots that spell a codeword.
    deform
        Add a smooth deformation to rounds whose held-out residuals call for one.
    stitch
        Refine stage positions on the overlaps between tiles.
    max_rotation_deg
        The largest rotation between rounds that the search on spots tries.
    spot_sigma_px
        The standard deviation of a spot, in pixels.
    trust
        The checks that must leave the images as they are, for you know them to be sound: any of
        blank_image, depth, focus, lost_tissue, mirrored and registration.

    Returns
    -------
    Experiment
        The same pixels, with an origin for each tile and a warp for each of its images.

    Examples
    --------
    >>> import napari_stx as stx
    >>> sample = stx.simulate.experiment(96, drift_px=5)
    >>> with stx.Work().active() as work:
    ...     aligned = stx.register_spots(sample.images, sample.codebook)
    >>> work.measured["median_residual_px"] < 0.2
    True
    """
    experiment, trusted = as_experiment(images), as_names(trust)
    if unknown := [name for name in trusted if name not in _TRUSTABLE]:
        raise InputError(f"There is no check {unknown[0]} to trust: use {', '.join(_TRUSTABLE)}.")
    trusted += [name for name in _TRUSTABLE if name in current().accepted]
    order, tiles = _frame_first(experiment), experiment.tiles
    stitch = stitch and experiment.placement == "stage" and len(tiles) > 1
    if len(order) < 2 and not stitch:
        tiles = tuple(replace(t, warps=dict.fromkeys(t.stacks, Warp())) for t in tiles)
        return _settled(replace(experiment, tiles=tiles))
    sigma = spot_sigma_px or measure_sigma(experiment)
    codes = _codes(experiment, order, codebook)
    settings = Settings(order, sigma, float(np.radians(max_rotation_deg)), deform, codes)
    fits = _each_tile(align_tile, experiment, settings, "Aligning tiles")
    model = AffineModel(order, tiles[0].shape)
    check_copies(tiles, fits, model)
    for kind in ("round", "channel", "image"):
        mirrored = find_mirrored(fits, model, kind)
        if mirrored and "mirrored" not in trusted:
            upright = replace(experiment, tiles=tuple(upright_tile(t, mirrored) for t in tiles))
            again = _each_tile(align_tile, upright, settings, "Aligning tiles again")
            turned = np.isin(model.rounds, [image.round for image in mirrored])
            matched = (f["aligned"][turned].any() and f["aligned"].sum() > 1 for f in again)
            if kind == "round" and not any(matched):
                continue  # the likeness was chance, and the rounds are reported as unaligned
            experiment, tiles, fits = upright, upright.tiles, again
        report_mirrored(mirrored, kind, "mirrored" in trusted)
    fits = _with_shared_magnification(experiment, fits, settings)
    record(spot_sigma_px=sigma)
    unmeasured = find_unmeasured(tiles, fits, model, codes is not None, trusted)
    if "lost_tissue" in trusted:
        fits = [{**fit, "lost": np.zeros_like(fit["lost"])} for fit in fits]
    maps = _pooled(experiment, fits, settings)
    origins = np.array([tile.origin for tile in tiles], float)
    if stitch:
        outlines = [
            Outline(t.name, t.shape, one.to_raw(0, fit["spots"]), fit["clear"], fit["thumbnail"])
            for t, one, fit in zip(tiles, maps, fits, strict=True)
        ]
        experiment, origins = _stitched(experiment, outlines, settings.unit)
    tiles = tuple(
        replace(tile, warps=one.warps(tile, origin - tile.origin, settings.unit), unmeasured=masks)
        for tile, one, origin, masks in zip(
            experiment.tiles, maps, origins, unmeasured, strict=True
        )
    )
    experiment = _settled(replace(experiment, tiles=tiles))
    report_warps(experiment)
    return replace(experiment, tiles=tuple(map(onto_raw, experiment.tiles)))


@method
def place_tiles(images: Experiment | Array, *, stitch: bool = True) -> Experiment:
    """Only place the tiles, for images whose rounds and channels are aligned already.

    Tiles move by whole pixels, so no image is resampled.

    Parameters
    ----------
    images
        An experiment, or a (round, channel, [z,] y, x) array.
    stitch
        Refine stage positions on the overlaps between tiles.

    Returns
    -------
    Experiment
        The same pixels, with an origin for each tile.

    Examples
    --------
    >>> import napari_stx as stx
    >>> sample = stx.simulate.experiment(128, tiles=(1, 2), overlap=0.25)
    >>> [tile.origin for tile in stx.place_tiles(sample.images).tiles]
    [(0, 0), (0, 96)]
    """
    experiment = as_experiment(images)
    if stitch and experiment.placement == "stage" and len(experiment.tiles) > 1:
        settings = Settings(_frame_first(experiment), measure_sigma(experiment))
        found = _each_tile(outline_tile, experiment, settings, "Reading tiles")
        outlines = [
            Outline(tile.name, tile.shape, one["spots"], one["clear"], one["thumbnail"])
            for tile, one in zip(experiment.tiles, found, strict=True)
        ]
        experiment, _ = _stitched(experiment, outlines, settings.unit)
    return _settled(experiment)


def _frame_first(experiment: Experiment) -> tuple[Image, ...]:
    present = experiment.images
    return tuple(dict.fromkeys([*(i for i in experiment.signal if i in present), *present]))


def _codes(
    experiment: Experiment, order: tuple[Image, ...], codebook: Codebook | None
) -> np.ndarray | None:
    shape = len(experiment.rounds), len(experiment.channels)
    if codebook is None or not codebook.is_barcoded or codebook.codes.shape[1:] != shape:
        return None
    flat = codebook.codes.reshape(len(codebook.names), -1)
    columns = dict(zip(experiment.signal, flat.T, strict=True))
    return np.transpose([columns.get(image, np.zeros(len(flat), "f4")) for image in order])


def _each_tile(
    task: Callable[..., Arrays], experiment: Experiment, settings: Settings, label: str
) -> list[Arrays]:
    tiles = experiment.tiles
    if len(tiles) == 1:
        return [task(tiles[0], settings)]  # its images are then the tasks
    jobs = [(replace(tile, origin=(0, 0), warps={}, flag=""), settings) for tile in tiles]
    return list(run_tasks(task, jobs, label, task_bytes=extraction_bytes(tiles[0])))


def _with_shared_magnification(
    experiment: Experiment, fits: list[Arrays], settings: Settings
) -> list[Arrays]:
    """Fit again the tiles that had too few spots to find a magnification that others show."""
    model = AffineModel(settings.images, experiment.tiles[0].shape)
    chromatic, errors = pool_chromatic(fits, model, settings.unit)
    apart = np.abs([fit["values"][model.chromatic] - chromatic for fit in fits])
    far = apart.reshape(len(fits), -1, 3, 2)[:, :, 1:].max((1, 2, 3)) > 3 * settings.unit
    if not far.any():
        return fits
    maps = zip(model.channels, model.as_matrices(chromatic), errors[::3], strict=True)
    colours = {
        name: matrix
        for name, matrix, error in maps
        if name in experiment.channels and error < 0.5 * settings.unit
    }
    some = replace(experiment, tiles=tuple(compress(experiment.tiles, far)))
    settings = replace(settings, colours=colours)
    again = iter(_each_tile(align_tile, some, settings, "Aligning tiles again"))
    return [next(again) if redone else fit for fit, redone in zip(fits, far, strict=True)]


def _pooled(
    experiment: Experiment, fits: Sequence[Arrays], settings: Settings
) -> list[TileTransforms]:
    tiles = experiment.tiles
    models = {tile.shape: AffineModel(settings.images, tile.shape) for tile in tiles}
    model = models[tiles[0].shape]
    chromatic, errors = pool_chromatic(fits, model, settings.unit)
    spots = np.nanmax([np.nan_to_num(fit["spot_count"]) for fit in fits], axis=0)
    codes = None if settings.codes is None else settings.codes * (spots >= ENOUGH_SPOTS)
    report_colours(model, chromatic, errors[::3] < 0.5 * settings.unit, codes)
    values = np.array([with_chromatic(fit, model, chromatic) for fit in fits])
    rounds = values[:, : model.own.start].reshape(len(tiles), -1, 3, 2)
    aligned = np.array([fit["aligned"] for fit in fits])
    origins = np.array([tile.origin for tile in tiles], float)
    values[:, : model.own.start] = fill_rounds(rounds, aligned, origins).reshape(len(tiles), -1, 2)
    parts = zip(fits, tiles, values, strict=True)
    return [TileTransforms(fit, models[tile.shape], rows) for fit, tile, rows in parts]


def _stitched(
    experiment: Experiment, outlines: Sequence[Outline], unit: float
) -> tuple[Experiment, np.ndarray]:
    """The experiment with whole origins, and the exact ones."""
    stage = np.array([tile.origin for tile in experiment.tiles], float)
    placement = stitch_outlines(outlines, stage, unit)
    whole = np.rint(placement.origins).astype(int).tolist()
    tiles = tuple(
        replace(tile, origin=(y, x), flag=UNPLACED if doubtful else "")
        for tile, (y, x), doubtful in zip(experiment.tiles, whole, placement.doubtful, strict=True)
    )
    experiment = replace(experiment, tiles=tiles)
    report_placement(experiment, placement)
    return experiment, placement.origins


def _settled(experiment: Experiment) -> Experiment:
    """Start the mosaic at (0, 0). Unrelated fields stay so, lest they be taken for neighbours."""
    top, left = np.min([tile.origin for tile in experiment.tiles], axis=0).tolist()
    tiles = tuple(
        replace(t, origin=(t.origin[0] - top, t.origin[1] - left)) for t in experiment.tiles
    )
    unknown = experiment.placement == "unknown"
    return replace(experiment, tiles=tiles, placement="unknown" if unknown else "exact")
