"""The spots of every image in one window, found by the network and measured."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from napari_stx.methods.decode.pixels import values_at
from napari_stx.methods.decode.smfish.detection import (
    coincidences,
    grey_step_of,
    read_filled,
    unmixed,
)
from napari_stx.methods.decode.smfish.learned.autofluorescence import debris
from napari_stx.methods.decode.smfish.learned.calibration import Molecule
from napari_stx.methods.decode.smfish.learned.crowds import hidden_molecules
from napari_stx.methods.decode.smfish.learned.photometry import fit_peaks, shapes, summed_light
from napari_stx.model.experiment import Image, Tile
from napari_stx.model.tasks import Arrays
from napari_stx.numerics.networks.runtime import Network
from napari_stx.numerics.windows import Window

_PAIR = 1.1  # molecules that the network must expect of a peak, before a fit may split it


@dataclass(frozen=True, eq=False)
class Detector:
    """What is known of each image before its spots are sought."""

    network: Network
    images: tuple[Image, ...]
    molecules: Sequence[Molecule]
    crosstalk: np.ndarray
    count_clusters: bool


def detect(tile: Tile, window: Window, detector: Detector) -> Arrays:
    """Each spot's z, y, x, image (``word``), ``quality``, height, ``snr``, size and ``debris``."""
    stack, seen = read_filled(tile, detector.images, window)
    stack, found = unmixed(stack, detector.crosstalk), []
    for index, molecule in enumerate(detector.molecules):
        grey_step = grey_step_of(tile, detector.images[index])
        spots, stack[index] = _spots(stack[index], seen[index], detector, molecule, grey_step)
        found.append(spots | {"word": np.full(len(spots["y"]), index, np.int32)})
    rounds = len({image.round for image in detector.images})
    for spots, molecule in zip(found, detector.molecules, strict=True):
        places = np.column_stack([spots[axis] for axis in "zyx"])
        here, beside = coincidences(
            stack, seen, places, spots["word"], spots["intensity"], molecule.sigma
        )
        evidence = spots | {"everywhere": here, "by_chance": beside}
        spots["debris"] = debris(evidence, molecule, rounds=rounds, images=len(stack))
    return {name: np.concatenate([spots[name] for spots in found]) for name in found[0]}


def _spots(
    volume: np.ndarray, seen: np.ndarray, detector: Detector, molecule: Molecule, grey_step: float
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """One image's spots, and the filter's response to it where that stands out of the noise."""
    finder = molecule.finder(detector.network)
    peaks = finder(volume)
    peaks = peaks._replace(probability=molecule.posterior(peaks))
    places, quality = peaks.positions, peaks.probability
    crowded = np.zeros(len(places), bool)
    if detector.count_clusters:
        hidden, crowded = hidden_molecules(volume, peaks, molecule, finder.binning)
        places, quality = np.r_[places, hidden], np.r_[quality, np.full(len(hidden), np.nan)]
        crowded = np.r_[crowded, np.ones(len(hidden), bool)]
    heavy = np.zeros(len(places), bool)
    heavy[: len(peaks.expected)] = (peaks.expected > _PAIR) & (peaks.probability > 0.5)
    heavy &= ~crowded & (molecule.single > 0)
    at = np.flatnonzero(values_at(seen, places))
    fits = fit_peaks(
        volume,
        seen,
        places[at],
        molecule.filter,
        grey_step,
        (molecule.single, molecule.longest),
        heavy[at],
    )
    places, quality, alone = fits.positions, quality[at[fits.peak]], ~crowded[at[fits.peak]]
    size, bright = (
        np.ones(len(places)),
        alone & (fits.height > molecule.cluster) & detector.count_clusters,
    )
    size[bright] = summed_light(fits, bright, molecule.sigma) / molecule.light
    several = len(detector.images) > 1
    width = shapes(volume, places, molecule.sigma)[0] if several else np.zeros(len(places))
    spots = dict(zip("zyx", fits.positions.T, strict=True)) | {
        "quality": quality.astype(np.float32),
        "intensity": fits.height.astype(np.float32),
        "snr": fits.snr.astype(np.float32),
        "width": width.astype(np.float32),
        "cluster_size": np.rint(size).clip(1).astype(np.int32),
    }
    return spots, fits.evident
