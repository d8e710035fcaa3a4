"""Barcoded spots planted at known places, for the decoder's tests."""

from itertools import product

import numpy as np

from napari_stx.methods.decode.matching_pursuit import matching_pursuit
from napari_stx.model.codebook import Codebook
from napari_stx.model.molecules import passing
from napari_stx.model.work import Work


def one_hot_codebook(genes=30, blanks=12, rounds=5, channels=4):
    """Words that differ in two rounds or more, because the last round is a check digit."""
    heads = np.array(list(product(range(channels), repeat=rounds - 1)))
    words = np.c_[heads, heads.sum(1) % channels]
    words = np.random.default_rng(0).permutation(words[np.ptp(words, axis=1) > 0])
    names = [f"G{i}" for i in range(genes)] + [f"Blank-{i}" for i in range(blanks)]
    return Codebook(tuple(names), np.eye(channels)[words[: len(names)]])


def on_a_grid(side, genes, pitch=12, seed=0):
    """Well separated (y, x) places, and a word for each."""
    rng = np.random.default_rng(seed)
    places = np.array(list(product(range(pitch, side - pitch + 1, pitch), repeat=2)), float)
    return places + rng.uniform(-1, 1, places.shape), rng.integers(genes, size=len(places))


def plant(shape, places, light, sigma=1.3, noise=5.0, seed=0):
    """(round, channel, *shape) pixels with spots of (spot, round, channel) height `light`."""
    sigmas = np.broadcast_to(sigma, (len(places), len(shape)))
    profiles = [
        np.exp(-((np.arange(n) - np.array(places)[:, [axis]]) ** 2) / (2 * sigmas[:, [axis]] ** 2))
        for axis, n in enumerate(shape)
    ]
    axes = "zyx"[-len(shape) :]
    formula = f"nrc,{','.join('n' + a for a in axes[:-1])}->rc{axes[:-1]}n"
    spots = np.einsum(formula, light, *profiles[:-1]) @ profiles[-1]
    return (spots + np.random.default_rng(seed).normal(100, noise, spots.shape)).astype("f4")


def decode(images, codebook, *, workers=1, accepted=(), **keywords):
    """The whole table, and what was recorded and found."""
    with Work(workers=workers, accepted=accepted).active() as work:
        return matching_pursuit(images, codebook, **keywords), work


def troubles(work):
    """The messages of the checks that did not simply pass, by name."""
    return {check.name: check.message for check in work.checks if check.outcome != "passed"}


def gene_calls(molecules):
    kept = passing(molecules)
    return kept[~kept["is_control"]]


def genes_at(molecules, place, within=2.0):
    kept = passing(molecules)
    near = np.hypot(kept["y"] - place[0], kept["x"] - place[1]) < within
    return sorted(kept.loc[near, "gene"])


def share_found(molecules, places, words):
    """The share of planted spots that have one call, of the right gene."""
    found = zip(places, words, strict=True)
    return np.mean([genes_at(molecules, place) == [f"G{word}"] for place, word in found])
