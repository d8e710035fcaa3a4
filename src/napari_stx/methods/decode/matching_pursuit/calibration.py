"""What belongs to the whole experiment, fitted once on a sample: gains, crosstalk and so on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from napari_stx.methods.decode.failed_images import check_images
from napari_stx.methods.decode.order import check_order, check_repeats
from napari_stx.model.codebook import Codebook
from napari_stx.model.errors import InputError
from napari_stx.model.experiment import Experiment
from napari_stx.model.tasks import Arrays
from napari_stx.model.work import progress, record

from . import mixing
from .autofluorescence import glow_colours
from .decoder import Decoder, pursue
from .mixing import Calibration
from .peaks import Peaks, find_peaks
from .profile import LEFTOVERS, leftovers
from .refit import BLANK_RIVAL, first_model, refit_decoder
from .sample import map_windows, read_sample
from .tile_spots import tile_spots
from .widths import spot_widths

_LEAK = 0.04
_MOST_FITS = 6
_FEWEST_SPOTS = 60  # of clear calls in each image, for a part of the sample to stand for it all
_NARROWEST = 40  # spot widths: a band of a window that is mostly inside and not rim


@dataclass(frozen=True, eq=False)
class SampleFit:
    """A calibration, the decoder that goes with it, and what else the sample showed."""

    calibration: Calibration
    decoder: Decoder
    hot_share: float
    unlit: np.ndarray
    """Whether each image lacks the spots that it should have, and so counts as missing."""

    @property
    def halo(self) -> int:
        """How far, in pixels, light can change a call."""
        return int(14 * self.calibration.sigma)

    def record(self, experiment: Experiment) -> None:
        """Note what was measured."""
        known = self.calibration
        known.record(experiment.pixel_um)
        record(noise=known.noise, hot_pixel_share=self.hot_share)
        model = self.decoder.model
        record(size_spread=model.larger / 2, split_share=model.pieces)
        record(strength_spread=self.decoder.doubt.max() ** 0.5)
        if known.sigma_z:
            record(spot_sigma_z_um=known.sigma_z * experiment.plane_um)


def calibrate(
    experiment: Experiment,
    codebook: Codebook,
    *,
    handicap: np.ndarray | None = None,
    sigma: float | None = None,
    sigma_z: float | None = None,
    mend_hot_pixels: bool = True,
    **given: Any,
) -> SampleFit:
    """Decode a sample, correct the calibration by its clear calls, and repeat until it settles.

    It stops if the sample does not fit the codebook.
    The widths, and any fields of `Calibration` that are `given` and not None, are kept as they are.
    """
    grid = rounds, channels = len(experiment.rounds), len(experiment.channels)
    if codebook.codes.shape[1:] != grid:
        raise InputError(
            "The codebook has {} rounds of {} channels".format(*codebook.codes.shape[1:])
            + f", but the images have {rounds} of {channels}: give this experiment's codebook."
        )
    given = {name: value for name, value in given.items() if value is not None}
    for name, row in (("gains", "round"), ("crosstalk", "dye"), ("noise", "round")):
        if name in given:
            rows = channels if row == "dye" else rounds
            if [len(one) for one in given[name]] != [channels] * rows:
                raise InputError(
                    f"{name} does not fit the images: give {rows} rows, one for each {row}, "
                    f"of {channels} numbers, one for each channel."
                )
            given[name] = np.array(given[name], float)
    if np.linalg.matrix_rank(given.get("crosstalk", np.eye(channels))) < channels:
        raise InputError(
            "With this crosstalk the dyes cannot be told apart: give each dye's row a 1 for its "
            "own channel and less for the others, or leave it to be measured."
        )
    sample = read_sample(experiment, len(codebook.names), mend_hot_pixels)
    windows, unlit = sample.windows, np.zeros(rounds * channels, bool)
    widths = spot_widths(windows, rounds)
    sigma, sigma_z = sigma or widths[0], widths[1] and (sigma_z or widths[1])
    quiet = sample.noise.reshape(grid)
    known = Calibration(sigma, sigma_z, np.ones(grid), np.eye(channels), 0.0, quiet)
    codes, genes = codebook.codes > 0, codebook.kinds != "blank"
    peaks = Peaks.of(map_windows(_peaks, windows, known), rounds * channels)
    spots = peaks.spots().reshape(-1, *grid)
    check_repeats(spots, codebook, experiment.rounds)
    tiles = tile_spots(experiment, known)
    check_order(spots, codebook, experiment.rounds, experiment.channels, tiles)
    first = peaks.gains(codes[genes].any(0).ravel())
    known = replace(replace(known, gains=first.reshape(grid)), **given)
    known = replace(known, softness=_softness(known, len(peaks.image), windows))
    map_windows(_filter, windows, known)
    decoder = Decoder(
        codes,
        np.zeros(len(codes)) if handicap is None else handicap,
        np.where(genes, 1.0, BLANK_RIVAL),
        known.psf,
        first_model(sigma),
        known.filtered_noise.ravel(),
        np.ones((len(codes), rounds * channels)),
        np.zeros(len(codes)),
        np.zeros((0, rounds * channels)),
    )
    part, last = sample.part(int(_NARROWEST * sigma)), False
    for iteration in range(_MOST_FITS if windows else 0):
        progress("Calibrating", iteration)
        # The words' strengths need the whole sample, and all else settles on a part of it.
        every, around, glows = _clear_calls(windows if last else part, known, decoder)
        if codes[every["word"]].sum() < _FEWEST_SPOTS * rounds * channels:
            part = windows  # it was cut to size by its peaks, which in tissue are mostly texture
        calls = {name: every[name][genes[every["word"]]] for name in every}
        unlit |= mixing.tied_images(codes, calls)
        calls["reading"][:, unlit] = np.nan  # or a tie would be taken for crosstalk
        before, known = known, replace(mixing.refit_mixing(known, codes, calls), **given)
        change = max(
            np.abs(known.crosstalk - before.crosstalk).max(),
            0.3 * np.abs(np.log(known.gains / before.gains)).max(),
        )
        rescaled = (before.gains / known.gains).ravel()
        every["reading"][:] *= np.where(unlit, np.nan, rescaled)
        decoder = replace(decoder, glows=glow_colours(glows * rescaled, codes))
        decoder = refit_decoder(decoder, every, around, genes, max(change / 2, _LEAK))
        unlit |= mixing.unlit_images(codes, calls) & (iteration > 0)
        decoder = replace(decoder, floor=np.where(unlit, np.inf, known.filtered_noise.ravel()))
        if last:
            break
        last = (iteration > 0 and change < 0.05) or iteration == _MOST_FITS - 2
    known = replace(known, shown=known.shown & ~unlit.reshape(grid))
    check_images(experiment.signal, codebook, sample.seen, unlit)
    return SampleFit(known, decoder, sample.hot_share, unlit)


def _softness(known: Calibration, spots: int, windows: Sequence[np.ndarray]) -> float:
    """A sharp filter parts close spots, and a gentle one finds dim ones.

    As in Wiener's filter, the balance follows the power of the spots against that of the noise.
    """
    noise = known.filtered_noise[known.noise > 0]
    if not spots or not len(noise):
        return 0.8
    volume = 2 * np.pi * known.sigma**2 * max(2.5 * known.sigma_z, 1)
    power = spots * volume / sum(window.size for window in windows) / np.median(noise) ** 2
    return float(np.interp(np.log(power), np.log((5, 40)), (1.2, 0.8)))


def _peaks(pixels: np.ndarray, calibration: Calibration) -> Arrays:
    return find_peaks(calibration.filtered(pixels), len(calibration.gains))


def _filter(pixels: np.ndarray, calibration: Calibration) -> Arrays:
    calibration.filter(pixels)
    return {}


def _decode(filtered: np.ndarray, calibration: Calibration, decoder: Decoder) -> Arrays:
    pixels = filtered.copy()
    calibration.unmix(pixels)
    calls = pursue(pixels, decoder, sampling=True)
    barcode, certain = calls["word"] < len(decoder.codes), calls["score"] > 3
    glow, clear = calls["reading"][certain & ~barcode], certain & barcode & (calls["margin"] > 2)
    clear &= ~decoder.one_colour.take(calls["word"], mode="clip")
    calls = {name: values[clear] for name, values in calls.items()}
    return {**calls, **leftovers(pixels, calls, decoder.codes, decoder.psf), "glows": glow}


def _clear_calls(
    windows: Sequence[np.ndarray], calibration: Calibration, decoder: Decoder
) -> tuple[Arrays, Arrays, np.ndarray]:
    """With their `leftovers`, and the readings of autofluorescence.

    Blanks count, so as to be learned as genes are.
    """
    found = map_windows(_decode, windows, calibration, decoder)
    calls = {name: np.concatenate([one[name] for one in found]) for name in found[0]}
    return calls, {name: calls.pop(name) for name in LEFTOVERS}, calls.pop("glows")
