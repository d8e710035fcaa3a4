"""The brightest channel of each round, at spots found once."""

from __future__ import annotations

import numpy as np
from pydantic import PositiveFloat

from napari_stx.methods.decode.classic.base_calling import call_bases, find_peaks
from napari_stx.methods.decode.classic.common import Filter, Reader, barcodes, decode
from napari_stx.methods.decode.error_rate import ErrorRate
from napari_stx.methods.registry import method
from napari_stx.model.codebook import Codebook
from napari_stx.model.errors import InputError
from napari_stx.model.experiment import Experiment, Tile
from napari_stx.model.molecule_table import MoleculeTable, in_parts
from napari_stx.model.parameters import Advanced
from napari_stx.model.raster import Array
from napari_stx.model.tasks import Arrays
from napari_stx.numerics.windows import Window


@method(version=3)
@in_parts
def per_round_maximum(
    images: Experiment | Array,
    codebook: Codebook,
    *,
    error_rate: ErrorRate = 0.05,
    filter: Filter = "band_pass",
    min_intensity: Advanced[PositiveFloat] = 0.25,
) -> MoleculeTable:
    """Per-round maximum: read each round's brightest channel at the spots of the anchor image.

    Without an anchor image, spots are found in the mean over rounds of the brightest channel.

    Parameters
    ----------
    images
        Aligned images: an experiment, or (round, channel, [z,] y, x) pixels.
    codebook
        Codes that light at most one channel in each round.
    error_rate
        The highest misidentification rate to accept: calls per blank codeword over calls per gene
        codeword.
    filter
        How the background is removed.
    min_intensity
        The faintest spot to read, as a share of the typical molecule.

    Returns
    -------
    DataFrame
        A row for each call, with its ``gene``, ``quality`` and ``intensity``, and why it is
        ``rejected``, if it is.

    References
    ----------
    Ke et al. (2013). In situ sequencing for RNA analysis in preserved tissue and cells. Nature
    Methods 10, 857-860.

    Examples
    --------
    >>> import napari_stx as stx
    >>> sample = stx.simulate.experiment(96)
    >>> sample.score(stx.per_round_maximum(sample.aligned, sample.codebook)).precision > 0.9
    True
    """
    if (barcodes(codebook).sum(2) > 1).any():
        raise InputError(
            "The codebook lights several channels in one round, which per_round_maximum cannot "
            "read: use matching_pursuit or decode_pixels."
        )
    return decode(images, codebook, filter, error_rate, _read_spots, min_intensity)


def _read_spots(tile: Tile, window: Window, reader: Reader, min_intensity: float) -> Arrays:
    stack = reader.read(tile, window)
    brightest = np.fmax.reduce(stack, axis=1)
    shining = np.isfinite(brightest).sum(0) * reader.codes.any(2).mean()
    amplitude = np.nansum(brightest, axis=0) / np.maximum(shining, 1)
    anchor, least = amplitude, min_intensity
    if anchors := [image for image in tile.stacks if image.role == "anchor"]:
        stain = reader.filtered(tile, anchors[:1], window)[0]
        if np.isfinite(stain).any():
            anchor, least = stain, 3 * float(np.nanmedian(np.abs(stain)))
    voxels, positions = find_peaks(anchor, least)
    bright = amplitude[tuple(voxels.T)] > min_intensity
    readings = np.moveaxis(stack[:, :, *voxels[bright].T], 2, 0)
    return dict(zip("zyx", positions[bright].T, strict=True)) | call_bases(readings, reader.codes)
