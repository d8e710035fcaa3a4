"""Matching pursuit with a dictionary of codewords: the default decoder.

`calibration` fits a `decoder.Decoder` on a sample of the slide. `decoder.pursue` then fits each
window, with the compiled loops of `search`, `scoring` and `least_squares`.
"""

from __future__ import annotations

from typing import Annotated, Any

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat

from napari_stx.methods.decode.blanks import add_blanks
from napari_stx.methods.decode.chunks import find_in_chunks
from napari_stx.methods.decode.error_rate import ErrorRate, select_calls
from napari_stx.methods.decode.planting.neighbours import Optics, surroundings
from napari_stx.methods.decode.planting.recovery import check_recovery
from napari_stx.methods.decode.planting.trials import plant_molecules
from napari_stx.methods.registry import method
from napari_stx.model.codebook import Codebook
from napari_stx.model.errors import InputError
from napari_stx.model.experiment import Experiment, Tile, as_experiment
from napari_stx.model.molecule_table import MoleculeTable, in_parts
from napari_stx.model.parameters import Advanced, Fraction
from napari_stx.model.raster import Array
from napari_stx.model.tasks import Arrays
from napari_stx.numerics.windows import Window

from .calibration import SampleFit, calibrate
from .rating import barcoded_genes, rate_calls
from .windows import decode_aligned, decode_window

_CLOSE_BLANK = 3.0  # log odds against an added blank that is closer to a gene than genes are


@method(recommended=True, version=3)
@in_parts
def matching_pursuit(
    images: Experiment | Array,
    codebook: Codebook,
    *,
    error_rate: ErrorRate = 0.05,
    spot_sigma_um: Advanced[PositiveFloat | None] = None,
    spot_sigma_z_um: Advanced[PositiveFloat | None] = None,
    gains: Advanced[list[list[PositiveFloat]] | None] = None,
    crosstalk: Advanced[list[list[NonNegativeFloat]] | None] = None,
    carry_over: Advanced[Fraction | None] = None,
    noise: Advanced[list[list[NonNegativeFloat]] | None] = None,
    flat_field: Advanced[Annotated[list[float], Field(min_length=5, max_length=5)] | None] = None,
    mend_hot_pixels: Advanced[bool] = True,
) -> MoleculeTable:
    """Matching pursuit: fit spots and their barcodes together, so that overlapping ones separate.

    Parameters
    ----------
    images
        Aligned images: an experiment, or (round, channel, [z,] y, x) pixels. NaN is missing.
    codebook
        The images that each gene shines in. Unused codewords are added if it has too few blanks.
    error_rate
        The highest misidentification rate to accept: calls per blank codeword over calls per gene
        codeword. Calls that are probably wrong are left out at any rate.
    spot_sigma_um
        The width of a spot, as the sigma of a Gaussian.
    spot_sigma_z_um
        The same along z, for stacks.
    gains
        The typical molecule's height above the background: a row of channels for each round.
    crosstalk
        The share of each dye (rows) that each channel (columns) sees, after the gains.
    carry_over
        The share of a round's light that is still there in the next round.
    noise
        The least noise from pixel to pixel, laid out as the gains. More is measured locally.
    flat_field
        The coefficients of y, x, y², yx and x² in the logarithm of the brightness, where y and x
        run from -1 to 1 across a tile.
    mend_hot_pixels
        Replace lone pixels that are too sharp to be light.

    Returns
    -------
    DataFrame
        A row for each call, with its ``gene``, ``quality``, ``gene_probability``,
        ``detectability``, ``intensity`` and ``runner_up``. ``rejected`` says why it does not count,
        and is empty if it does.

    References
    ----------
    Mallat and Zhang (1993). Matching pursuits with time-frequency dictionaries. IEEE Transactions
    on Signal Processing 41, 3397-3415.

    Examples
    --------
    >>> import napari_stx as stx
    >>> sample = stx.simulate.experiment(96)
    >>> sample.score(stx.matching_pursuit(sample.aligned, sample.codebook)).f1 > 0.9
    True
    """
    experiment = as_experiment(images)
    if spot_sigma_um and not 0.5 <= spot_sigma_um / experiment.pixel_um <= 20:
        raise InputError(
            f"spot_sigma_um is {spot_sigma_um / experiment.pixel_um:.3g} pixels: give a width of "
            "0.5 to 20 pixels, or leave it to be measured."
        )
    codebook, close = add_blanks(codebook)
    fit = calibrate(
        experiment,
        codebook,
        handicap=_CLOSE_BLANK * close,
        sigma=spot_sigma_um and spot_sigma_um / experiment.pixel_um,
        sigma_z=spot_sigma_z_um and spot_sigma_z_um / experiment.plane_um,
        gains=gains,
        crosstalk=crosstalk,
        carry_over=carry_over,
        noise=noise,
        mend_hot_pixels=mend_hot_pixels,
    )
    fit.record(experiment)
    optics = _optics(fit, codebook)
    trials = plant_molecules(experiment, decode_aligned, fit, optics, mend_hot_pixels)
    if trials:
        check_recovery(trials.plants, float(np.median(fit.decoder.floor)))
    calls = find_in_chunks(
        experiment,
        _find,
        (optics, experiment.signal, fit, mend_hot_pixels),
        halo=fit.halo,
        label="Decoding",
        bytes_per_pixel=(6 * len(experiment.signal) + 60) * experiment.planes,
    )
    molecules = rate_calls(calls, codebook, trials, fit.decoder.one_colour, flat_field)
    return select_calls(molecules, error_rate)


def _optics(fit: SampleFit, codebook: Codebook) -> Optics:
    known, codes = fit.calibration, fit.decoder.codes.reshape(len(codebook.names), -1)
    unmixing = np.eye(codes.shape[1], dtype=np.float32)
    known.unmix(unmixing[:, None, None])
    mixing = np.linalg.pinv(unmixing)
    return Optics(codes, barcoded_genes(codebook), known.sigma, known.sigma_z, mixing)


def _find(tile: Tile, window: Window, optics: Optics, *settings: Any) -> Arrays:
    calls = decode_window(tile, window, *settings)
    return {**calls, **surroundings(calls, optics)}
