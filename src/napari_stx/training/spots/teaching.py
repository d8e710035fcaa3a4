"""Teaching the network of spots a user's images, from the spots of a few corrected regions."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from napari_stx.methods.decode.pixels import local_maxima
from napari_stx.methods.decode.smfish.detection import read_filled, unmixed
from napari_stx.methods.decode.smfish.genes import genes_of_images
from napari_stx.methods.decode.smfish.learned import spot_network
from napari_stx.methods.decode.smfish.learned.calibration import measure_molecules
from napari_stx.methods.decode.smfish.learned.inputs import OFFSETS
from napari_stx.methods.decode.smfish.learned.molecule import USUAL, Molecule
from napari_stx.methods.decode.smfish.learned.peaks import binned
from napari_stx.methods.decode.smfish.learned.photometry import fit_peaks
from napari_stx.model.errors import InputError
from napari_stx.model.experiment import Experiment, Region, as_experiment
from napari_stx.model.molecules import passing
from napari_stx.model.mosaic import bounds
from napari_stx.model.raster import Array
from napari_stx.model.work import record
from napari_stx.numerics.networks.runtime import Network
from napari_stx.simulate.spots import structures
from napari_stx.training.fine_tuning import check_request, fine_tune
from napari_stx.training.spots.examples import SIDE, cut, example

_LEARNING_RATE = 5e-4
_ENOUGH = 10  # spots, to say how bright they are


class _Patch(NamedTuple):
    """(z, y, x) pixels of one tile, where they were looked at, and the (z, y, x) of their spots."""

    pixels: np.ndarray
    known: np.ndarray
    places: np.ndarray


def teach_spots(
    images: Experiment | Array,
    spots: pd.DataFrame,
    out: str | PathLike[str],
    *,
    regions: Sequence[Region] | Mapping[str, Sequence[Region]] | None = None,
    model: str | PathLike[str] | None = None,
    remove_crosstalk: bool = True,
    spot_sigma_px: float | None = None,
    spot_sigma_planes: float | None = None,
    steps: int = 600,
    seed: int = 0,
) -> Path:
    """Fine-tune the network of `predict_spots` on regions in which you have marked every spot.

    All else in those regions is learned as no spot. A mark that is a little off is moved onto its
    spot. This needs the ``train`` extra.

    Parameters
    ----------
    images
        All of the aligned images, on which the size and height of spots are measured.
    spots
        The columns ``y``, ``x`` and in a stack ``z``, in the common frame. With several images,
        ``gene`` names each spot's as `predict_spots` does without a codebook.
    out
        The .onnx file to write.
    regions
        The top, left, bottom and right of each region: for all genes in the table, or by gene.
        By default the whole of their images.
    model
        A taught model to start from, in place of the one that comes with napari-stx.
    remove_crosstalk, spot_sigma_px, spot_sigma_planes
        As they will be given to `predict_spots`.
    steps
        How long to train.
    seed
        Of the examples that are drawn.

    Returns
    -------
    Path
        Of the model, for the ``model`` of `predict_spots`.

    Examples
    --------
    >>> import napari_stx as stx
    >>> sample = stx.simulate.experiment(96, code="smfish")
    >>> spots = stx.predict_spots(sample.aligned)  # to be corrected
    >>> stx.teach_spots(sample.aligned, spots, "mine.onnx", steps=2).name
    'mine.onnx'
    """
    path, experiment = check_request(out, steps, seed), as_experiment(images)
    network, names = spot_network(Path(model) if model else None), image_names(experiment)
    table = _checked(spots, names, experiment)
    if not isinstance(regions, Mapping):
        whole = np.array([(s.start, s.stop) for s in bounds(experiment)]).T * experiment.pixel_um
        regions = dict.fromkeys(table["gene"], [whole] if regions is None else regions)
    for name in (name for name in (*regions, *table["gene"].unique()) if name not in names):
        raise InputError(f"No image is named {name!r}: choose from {', '.join(names)}.")
    widths = spot_sigma_px, spot_sigma_planes
    molecules, crosstalk = measure_molecules(experiment, network, widths, remove_crosstalk)
    scenes, count = [], 0
    for name, boxes in regions.items():
        index, places = names.index(name), table.loc[table["gene"] == name, [*"zyx"]].to_numpy()
        molecule = molecules[index]
        margin = SIDE // 2 * molecule.finder(network).binning[1]
        patches = [
            patch._replace(places=_snapped(patch, molecule))
            for box in boxes
            for patch in _patches(experiment, index, crosstalk, box, places, margin)
        ]
        molecule = replace(molecule, unit=_unit(patches, molecule, network))
        scenes += [_scene(patch, molecule, network) for patch in patches]
        count += sum(len(patch.places) for patch in patches)
    if not count:
        raise InputError("No spot is marked within the regions and on the images: mark some.")
    record(spots=count)

    from napari_stx.training.spots.shipped import BATCH, Mixture, loss

    sizes, rng = np.sqrt([one.known.sum() for one in scenes]), np.random.default_rng(seed)
    return fine_tune(
        network,
        partial(_example, scenes, sizes / sizes.sum()),
        Mixture([structures(rng, 2 * SIDE) for _ in range(8)]),
        loss,
        path,
        facts={},
        batch=BATCH,
        learning_rate=_LEARNING_RATE,
        steps=steps,
        seed=seed,
    )


def image_names(experiment: Experiment) -> list[str]:
    """A name for each image of spots, from its channel and round."""
    return genes_of_images(experiment, None)[0]


def _checked(spots: pd.DataFrame, names: list[str], experiment: Experiment) -> pd.DataFrame:
    """The gene of each spot, and its z, y and x in pixels."""
    needed = ["y", "x", *["z"] * (experiment.planes > 1), *["gene"] * (len(names) > 1)]
    for column in (column for column in needed if column not in spots):
        raise InputError(f"The spots have no column {column!r}: give {', '.join(needed)}.")
    spots = passing(spots.fillna({"rejected": ""})) if "rejected" in spots else spots
    table = spots.reindex(columns=[*"zyx"]).apply(pd.to_numeric, errors="coerce").astype(float)
    table = table if experiment.planes > 1 else table.assign(z=0.0)
    if not np.isfinite(table.to_numpy()).all():
        raise InputError("Some spots have a position that is no number: correct or remove them.")
    table /= (experiment.plane_um, experiment.pixel_um, experiment.pixel_um)
    # A cluster is one point of light, however many rows it has.
    return table.assign(gene=spots["gene"].astype(str) if names[1:] else names[0]).drop_duplicates()


def _patches(
    experiment: Experiment,
    index: int,
    crosstalk: np.ndarray,
    region: Region,
    places: np.ndarray,
    margin: int,
) -> Iterator[_Patch]:
    """What each tile shows of a region and around it, read as detection reads it."""
    if np.size(region) != 4:
        raise InputError(f"A region cannot be {region!r}: list its top, left, bottom and right.")
    for tile in experiment.tiles:
        box = np.ceil(np.reshape(region, (2, 2)) / experiment.pixel_um - 1e-6) - tile.origin
        box = box.clip(0, tile.shape).astype(int)
        if (box[1] <= box[0]).any() or experiment.signal[index] not in tile.stacks:
            continue
        low, high = (box[0] - margin).clip(0), np.minimum(box[1] + margin, tile.shape)
        window = slice(low[0], high[0]), slice(low[1], high[1])
        stack, seen = read_filled(tile, experiment.signal, window)
        own = places - (0, *(tile.origin + low))
        ends = np.c_[[0, stack.shape[1]], box - low] - 0.5
        own = own[((own >= ends[0]) & (own < ends[1])).all(1)]
        # A spot just outside the region reaches into it, and nobody has marked that one.
        start, stop = box - low + np.array([2 * (box[0] > 0), -2 * (box[1] < tile.shape)])
        known = np.zeros_like(seen[index])
        known[:, start[0] : stop[0], start[1] : stop[1]] = True
        if (known := known & seen[index]).any():
            yield _Patch(unmixed(stack, crosstalk)[index], known, own)


def _snapped(patch: _Patch, molecule: Molecule) -> np.ndarray:
    """Each mark goes to the filter's nearest peak, unless another is nearer, and is then fitted."""
    from scipy.spatial import KDTree

    response, places = molecule.filter.apply(patch.pixels), patch.places.copy()
    peaks = local_maxima(response, response > 0)
    if not len(places) or not len(peaks):
        return places
    reach = np.maximum(1.5 * np.array([molecule.sigma_z, molecule.sigma, molecule.sigma]), 2)
    gap, nearest = KDTree(peaks / reach).query(places / reach)
    mutual = KDTree(places / reach).query(peaks[nearest] / reach)[1] == np.arange(len(places))
    places[mutual & (gap < 1)] = peaks[nearest[mutual & (gap < 1)]]
    return fit_peaks(patch.pixels, patch.known, places, molecule.filter, 0.0).positions


def _unit(patches: list[_Patch], molecule: Molecule, network: Network) -> float:
    """The height that prediction will measure, once the network finds the user's spots."""
    marked, found = list[float](), list[float]()
    for pixels, known, places in patches:
        response, peaks = molecule.filter.apply(pixels), molecule.finder(network)(pixels)
        for heights, some in ((marked, places), (found, peaks.positions[peaks.probability > 0.5])):
            at = tuple(np.rint(some).astype(int).clip(0, np.subtract(pixels.shape, 1)).T)
            heights += response[at][known[at]].tolist()
    if len(marked) < _ENOUGH or (own := float(np.quantile(marked, USUAL))) <= 0:
        return molecule.unit
    # The ratio, since a region may be brighter than the slide.
    was = float(np.quantile(found, USUAL)) if len(found) >= _ENOUGH else 0.0
    return molecule.unit * own / was if was > 0 else own


def _scene(patch: _Patch, molecule: Molecule, network: Network) -> _Patch:
    """A patch on the network's grid, in units of a spot's height, and no smaller than a crop."""
    finder = molecule.finder(network)
    pixels = binned(patch.pixels, finder.binning) / np.float32(molecule.unit)
    known = binned(patch.known.astype(np.float32), finder.binning) > 0.49
    margins = [(0, 0), *((0, max(SIDE - side, 0)) for side in pixels.shape[1:])]
    places = (patch.places + 0.5) / finder.steps - 0.5
    return _Patch(np.pad(pixels, margins, "reflect"), np.pad(known, margins), places)


def _example(
    scenes: list[_Patch], chances: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, ...]:
    pixels, known, places = scenes[rng.choice(len(scenes), p=chances)]
    centre = rng.random(3) * pixels.shape
    if len(places) and rng.random() < 0.5:
        centre = places[rng.integers(len(places))] + rng.uniform(-1, 1, 3) * (1, 24, 24) + 0.5
    plane = int(np.clip(centre[0], 0, len(pixels) - 1))
    corner = (centre[1:].astype(int) - SIDE // 2).clip(0, np.subtract(pixels.shape[1:], SIDE))
    first, window = max(plane - OFFSETS.max(), 0), tuple(slice(at, at + SIDE) for at in corner)
    both = np.r_[pixels[first : plane + OFFSETS.max() + 1, *window], known[None, plane, *window]]
    places = np.c_[places - (first, *corner), np.ones(len(places))]
    both, places = cut(rng, both, places, np.zeros(2, int))
    # Fresh noise, or the network would know each spot by the noise around it.
    noise = rng.standard_normal(both[:-1].shape, np.float32) * float(rng.uniform(0, 0.06))
    return example(both[:-1] + noise, rng.lognormal(0, 0.2), plane - first, places, both[-1])
