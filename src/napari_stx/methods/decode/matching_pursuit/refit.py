"""Learning from a sample's clear calls what molecules look like, and how they vary."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from napari_stx.model.tasks import Arrays

from .decoder import Decoder
from .duplicates import UNLIKE, usual_unlikeness
from .profile import refit_profile
from .state import MoleculeModel
from .strengths import fit_strengths, lend_to_blanks

BLANK_RIVAL = 0.02
_DIM = 0.5  # of the typical amplitude
_FEWEST_CALLS = 20


def first_model(sigma: float) -> MoleculeModel:
    """Wide, since nothing is known yet but the spot's width in pixels."""
    return MoleculeModel(
        variation=0.4,
        spread=1.0,
        dropout=0.05,
        stray=0.02,
        jitter=0.25 * sigma,
        leak=0.15,
        mismatch=0.08,
        size=0.0,
        smaller=0.15,
        larger=0.3,
        pieces=0.02,
        unlike=UNLIKE,
    )


def refit_decoder(
    decoder: Decoder, calls: Arrays, leftovers: Arrays, genes: np.ndarray, leak: float
) -> Decoder:
    """The decoder, with the spot, the words' strengths and the variation that the calls show."""
    count = len(calls["word"])
    common = np.bincount(calls["word"], minlength=len(genes)) / (count / genes.sum() + 1)
    rivals = np.where(genes, np.maximum(common, 1), BLANK_RIVAL)
    decoder = replace(decoder, model=decoder.model._replace(leak=float(leak)), rivals=rivals)
    if count < _FEWEST_CALLS:
        return decoder
    # Debris is mostly dim, and a word that learned from it would draw ever more.
    bright = calls["amplitude"] > _DIM * np.median(calls["amplitude"])
    shown = {name: calls[name][bright] for name in ("word", "amplitude", "reading")}
    strength, doubt, variation = fit_strengths(decoder.codes, shown)
    lend_to_blanks(strength, doubt, decoder.codes, genes)
    amplitudes = np.log(calls["amplitude"])
    spread = 1.48 * np.median(np.abs(amplitudes - np.median(amplitudes)))
    pieces = (calls["pieces"].sum() + 2) / (calls["pieces"].sum() + count + 100)

    # The better measured half. Clear calls are more alike than all, so spreads are widened.
    sharp = calls["size_error"] <= np.median(calls["size_error"])
    low, size, high = np.quantile(calls["raw_size"][sharp], (0.16, 0.5, 0.84))
    spreads = np.square([size - low, high - size]) - 0.2 * np.median(calls["size_error"][sharp])
    smaller, larger = 1.3 * np.sqrt(np.maximum(spreads, 0.03**2))
    wander = 3 * max(np.median(calls["jitter"][sharp]), 0) / decoder.psf.inner
    learned = {
        "variation": variation,
        "spread": max(spread, 0.3),
        "jitter": np.sqrt((wander + 0.017) * decoder.psf.inner),
        # Spots that break up are lumpy, and those that wander leave light beside them.
        "mismatch": np.hypot(0.03 + 0.25 * pieces**0.5, 0.5 * wander**0.5),
        "size": size,
        "smaller": smaller,
        "larger": larger,
        "pieces": pieces,
        "unlike": usual_unlikeness(calls, decoder.codes.reshape(len(genes), -1)),
    }
    model = decoder.model._replace(**{name: float(value) for name, value in learned.items()})
    psf = refit_profile(decoder.psf, leftovers)
    return replace(decoder, psf=psf, model=model, strength=strength, doubt=doubt)
