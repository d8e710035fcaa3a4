"""Single molecules, in images that each show one gene."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated

import numpy as np
import pandas as pd
from pydantic import Field

from napari_stx.methods.decode.chunks import find_in_chunks
from napari_stx.methods.decode.smfish.calibration import ENOUGH, calibrate, on_sample
from napari_stx.methods.decode.smfish.detection import LOWEST_SNR, Detector, bytes_per_pixel, detect
from napari_stx.methods.decode.smfish.genes import images_of_genes
from napari_stx.methods.decode.smfish.min_intensity import MinIntensity, thresholded
from napari_stx.methods.decode.smfish.table import by_image, record_spots, spot_table
from napari_stx.methods.decode.smfish.thresholds import Threshold, choose_threshold
from napari_stx.methods.registry import method
from napari_stx.model.codebook import Codebook
from napari_stx.model.experiment import Experiment, Tile, as_experiment
from napari_stx.model.molecule_table import MoleculeTable, in_parts
from napari_stx.model.parameters import Advanced
from napari_stx.model.raster import Array
from napari_stx.model.tasks import Arrays
from napari_stx.model.work import record, warn
from napari_stx.numerics.windows import Window


@method(version=2)
@in_parts
def find_spots(
    images: Experiment | Array,
    codebook: Codebook | None = None,
    *,
    min_snr: Annotated[float, Field(ge=2)] | None = None,
    min_intensity: MinIntensity = None,
    count_clusters: bool = True,
    reject_autofluorescence: bool = True,
    remove_crosstalk: Advanced[bool] = True,
    spot_sigma_px: Advanced[Annotated[float, Field(ge=0.5, le=20)] | None] = None,
    spot_sigma_planes: Advanced[Annotated[float, Field(ge=0.3, le=20)] | None] = None,
) -> MoleculeTable:
    """Laplacian of Gaussian: find single molecules in images that each show one gene.

    Peaks that stand out of the local noise are fitted with Gaussians of the measured width, and
    those that overlap are split.

    Parameters
    ----------
    images
        Aligned images, flat or in 3D.
    codebook
        The gene of each image. Without one, genes are named after their channel and round.
    min_snr
        How many times the local noise a spot must reach. By default it is chosen for each image,
        above both camera noise and faint clutter.
    min_intensity
        By gene, the peak height above the background from which a spot counts, in camera units.
        It takes the place of the automatic test of faint spots, and changing it reads no pixels.
    count_clusters
        Count a spot that is far too bright for one molecule as several, by its brightness.
    reject_autofluorescence
        Reject spots that show in every image. Turn it off if several probes mark one molecule.
    remove_crosstalk
        Subtract the measured share of each image from the other channels and from the next round.
    spot_sigma_px
        The standard deviation of a spot across the image, in pixels.
    spot_sigma_planes
        The standard deviation of a spot along z, in planes.

    Returns
    -------
    DataFrame
        A row for each molecule, with its ``intensity`` (peak height), ``snr`` and ``cluster_size``.

    References
    ----------
    Raj et al. 2008, Imaging individual mRNA molecules using multiple singly labeled probes.
    Holden et al. 2011, DAOSTORM: an algorithm for high-density super-resolution microscopy.

    Examples
    --------
    >>> import napari_stx as stx
    >>> sample = stx.simulate.experiment(96, code="smfish")
    >>> sample.score(stx.find_spots(sample.aligned, sample.codebook)).f1 > 0.8
    True
    """
    experiment, names, gene_of = images_of_genes(as_experiment(images), codebook)
    detector = calibrate(experiment, spot_sigma_px, spot_sigma_planes, remove_crosstalk)
    detector = replace(detector, lowest_snr=min(min_snr or LOWEST_SNR, LOWEST_SNR))
    trial = on_sample(experiment, _trial, "Choosing thresholds", replace(detector, passes=2))
    word, voxels = trial["word"], trial["voxels"].sum()
    cleaned = _shows_autofluorescence(trial, len(gene_of)) & reject_autofluorescence
    own = ~(trial["everywhere"] & cleaned[word])
    thresholds = []
    for i, log_filter in enumerate(detector.filters):
        snr, height = (trial[name][own & (word == i)] for name in ("snr", "intensity"))
        thresholds.append(choose_threshold(snr, height, voxels, log_filter, min_snr))
    detector = replace(detector, single=np.array([threshold.single for threshold in thresholds]))
    least = [threshold.snr for threshold in thresholds]
    record(min_snr=np.median(least), min_snr_by_image=by_image(experiment, least))
    record_spots(experiment, detector.filters, detector.single, detector.crosstalk)

    found = find_in_chunks(
        experiment,
        detect,
        (detector,),
        halo=max(log_filter.window for log_filter in detector.filters) * 2 // 3,
        label="Finding spots",
        bytes_per_pixel=bytes_per_pixel(len(gene_of), experiment.planes),
    )

    def rated(spots: pd.DataFrame) -> pd.DataFrame:
        spots = spots[gene_of[spots["word"]] >= 0]
        word = spots["word"].to_numpy()
        threshold = Threshold(*np.array(thresholds)[word].T)
        snr, height = spots["snr"].to_numpy(), spots["intensity"].to_numpy()
        faint = (snr < threshold.snr) | (height < threshold.faintest)
        reason = np.where(spots["everywhere"] & cleaned[word], 2, faint)
        several = count_clusters & (reason == 0) & (height > threshold.cluster)
        size = np.rint(np.divide(height, threshold.single, out=np.ones(len(word)), where=several))
        quality = np.minimum(threshold.quality(snr), np.where(reason, 0.5, 1))
        return spot_table(
            spots, pd.Categorical.from_codes(gene_of[word], names), quality, reason, size
        )

    table = MoleculeTable.collect(map(rated, found.parts())).numbered()
    return thresholded(table, min_intensity)


def _trial(tile: Tile, window: Window, detector: Detector) -> Arrays:
    planes = max(stack.shape[0] for stack in tile.stacks.values())
    voxels = planes * np.prod([side.stop - side.start for side in window])
    return {**detect(tile, window, detector), "voxels": np.array([voxels])}


def _shows_autofluorescence(trial: Arrays, images: int) -> np.ndarray:
    """For each image, whether spots that show everywhere are mostly debris rather than chance."""
    clear = trial["snr"] > 6
    spots, shared, expected = (
        np.bincount(trial["word"][clear & chosen], minlength=images)
        for chosen in (True, trial["everywhere"], trial["by_chance"])
    )
    if images == 2 and (shared > spots / 2).all():
        if shared.min() >= ENOUGH:
            warn(
                "Most spots show in both images, so they were taken for two probes on one molecule "
                "and none was rejected as autofluorescence."
            )
        return np.zeros(images, bool)
    return shared >= 2 * expected
