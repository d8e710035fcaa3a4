"""What the classic decoders share: filtered, unmixed pixels in, and rated molecules out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import cv2
import numpy as np
import pandas as pd

from napari_stx.methods.decode.blanks import add_blanks
from napari_stx.methods.decode.chunks import MOST_SAMPLED, Finder, find_in_chunks
from napari_stx.methods.decode.classic import filters
from napari_stx.methods.decode.error_rate import blank_halves, select_calls
from napari_stx.methods.decode.matching_pursuit.calibration import Calibration, calibrate
from napari_stx.methods.decode.pixels import read_aligned
from napari_stx.methods.decode.quality import fit_on_blanks, gene_probability
from napari_stx.model.codebook import Codebook
from napari_stx.model.errors import InputError
from napari_stx.model.experiment import Experiment, Image, Tile, as_experiment
from napari_stx.model.molecule_table import MoleculeTable
from napari_stx.model.molecules import as_molecules
from napari_stx.model.raster import Array
from napari_stx.model.work import check_cancelled, not_measured
from napari_stx.numerics.blur import normalised_convolution
from napari_stx.numerics.windows import Window

Filter = Literal["band_pass", "top_hat", "richardson_lucy"]

REASONS = ("", "not in the codebook", "ambiguous")
"""What a finder's ``reason`` indexes."""


@dataclass(frozen=True, eq=False)
class Reader:
    """Reads windows as each dye's light, with the typical molecule at about one."""

    images: tuple[Image, ...]
    codes: np.ndarray
    """Boolean (word, round, channel)."""
    calibration: Calibration
    filter: Filter
    unlit: np.ndarray
    """The images that failed, and count as missing."""

    def read(self, tile: Tile, window: Window) -> np.ndarray:
        """(round, channel, z, y, x) pixels. Rounds that no barcode uses count as missing."""
        stack = self.filtered(tile, self.images, window)
        self.calibration.unmix(stack)
        stack[self.unlit] = np.nan
        stack = stack.reshape(*self.codes.shape[1:], *stack.shape[1:])
        stack[~self.codes.any((0, 2))] = np.nan
        return stack

    def filtered(self, tile: Tile, images: Sequence[Image], window: Window) -> np.ndarray:
        """(image, z, y, x) pixels, in which a spot is as high as the calibration expects."""
        stack = read_aligned(tile, images, window)
        if self.filter == "band_pass":
            self.calibration.filter(stack)
            return stack
        sigma, sigma_z = self.calibration.sigma, self.calibration.sigma_z
        across = np.exp(-0.5 * (np.arange(-int(10 * sigma), int(10 * sigma) + 1) / sigma) ** 2)
        down = np.exp(-0.5 * (np.arange(-6, 7) / sigma_z) ** 2) if sigma_z else np.ones(1)
        spot = (down[:, None, None] * np.outer(across, across)).astype(np.float32)
        ours = self._sharpen(spot[len(spot) // 2]).max()
        self.calibration.filter(spot[None])
        for plane in stack.reshape(-1, *stack.shape[2:]):
            check_cancelled()
            plane[:] = self._sharpen(plane) * (spot.max() / ours)
        return stack

    def _sharpen(self, plane: np.ndarray) -> np.ndarray:
        sigma = self.calibration.sigma
        if self.filter == "top_hat":
            out = filters.top_hat(_smooth(plane, 0.6 * sigma), 3 * sigma)
        else:
            sharp = filters.richardson_lucy(filters.band_pass(plane, 0.1, 3 * sigma), sigma)
            out = _smooth(sharp, 0.8 * sigma)
        # Both filters turn noise into a level above zero.
        some = out[::3, ::3][np.isfinite(out[::3, ::3])]
        return out - np.median(some) if len(some) else out


def _smooth(plane: np.ndarray, sigma: float) -> np.ndarray:
    hole, blur = np.isnan(plane), partial(cv2.GaussianBlur, ksize=(0, 0), sigmaX=sigma)
    mean = normalised_convolution(blur, np.nan_to_num(plane), (~hole).astype("f4"))
    return np.where(hole, np.nan, mean)


def _sharpened(known: Calibration) -> Calibration:
    """These decoders cannot part spots that overlap, so only noise may soften their filter."""
    known = replace(known, softness=1.0)
    noise = known.filtered_noise[known.noise > 0]
    level = np.median(noise) if len(noise) else 0
    return replace(known, softness=float(np.interp(level, (0.04, 0.11), (0.8, 1.15))))


def barcodes(codebook: Codebook) -> np.ndarray:
    """Boolean codes, with those of genes that shine in one image left dark."""
    codes = codebook.codes > 0
    return codes & (codes.sum((1, 2), keepdims=True) > 1)


def decode(
    images: Experiment | Array,
    codebook: Codebook,
    filter: Filter,
    error_rate: float,
    finder: Finder,
    *settings: Any,
) -> MoleculeTable:
    """Run ``finder(tile, window, reader, *settings)`` over the slide, and rate its calls.

    Beside what `find_in_chunks` needs, the finder gives ``reason`` and the columns that
    `fit_on_blanks` uses. Its ``score`` and ``margin`` are rough log odds, which blanks correct.
    """
    experiment = as_experiment(images)
    if not codebook.is_barcoded:
        raise InputError("The codebook has one image per gene, not barcodes: use predict_spots.")
    codebook, _ = add_blanks(codebook)
    codes = barcodes(codebook)
    readable = codes.any((1, 2))
    if not readable.all():
        not_measured(
            "single_image_genes",
            "Genes that shine in only one image were left out: matching_pursuit reads them too.",
        )
    fit = calibrate(experiment, codebook)
    known = _sharpened(fit.calibration)
    known.record(experiment.pixel_um)
    calls = find_in_chunks(
        experiment,
        finder,
        (Reader(experiment.signal, codes[readable], known, filter, fit.unlit), *settings),
        halo=int(14 * known.sigma),
        label="Decoding",
        bytes_per_pixel=(12 * len(experiment.signal) + 60) * experiment.planes,
    )
    kept = np.array(codebook.names)[readable]
    names = pd.Categorical(kept, list(dict.fromkeys(kept.tolist())))
    some = calls.sample(MOST_SAMPLED)
    genes, blanks = codebook.kinds[readable] == "gene", blank_halves(names.categories)[0]
    weights = fit_on_blanks(some[some["reason"] == 0], genes, blanks[names.codes])

    def rated(part: pd.DataFrame) -> pd.DataFrame:
        judged, quality = (part["reason"] == 0).to_numpy(), np.zeros(len(part), np.float32)
        quality[judged] = gene_probability(part[judged], weights)
        table = part[["x", "y", "z", "tile"]].assign(
            intensity=part["amplitude"],
            gene=names[part["word"].to_numpy()],
            quality=quality,
            rejected=pd.Categorical.from_codes(part["reason"], REASONS),
        )
        return as_molecules(table)

    return select_calls(MoleculeTable.collect(map(rated, calls.parts())).numbered(), error_rate)
