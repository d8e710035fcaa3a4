"""Codebooks for simulated experiments."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations, count
from math import ceil
from typing import Literal

import numpy as np

from napari_stx.model.codebook import Codebook
from napari_stx.model.errors import InputError

Code = Literal["iss", "merfish", "smfish"]


def make_codebook(
    rng: np.random.Generator,
    code: Code,
    genes: Sequence[str],
    blanks: int,
    rounds: int | None,
    channels: int,
) -> Codebook:
    """Codes for genes and blanks. If `rounds` is None, the fewest that hold them are used."""
    names = [*genes, *(f"Blank{i + 1:02d}" for i in range(blanks))]
    words = {"iss": _iss_codes, "merfish": _mhd4_codes, "smfish": _one_hot_codes}[code]
    fewest = {"iss": 4, "merfish": ceil(16 / channels), "smfish": ceil(len(names) / channels)}[code]
    for length in [rounds] if rounds else count(fewest):
        codes = words(length, channels)
        if len(codes) >= len(names):
            order = np.arange(len(codes)) if code == "smfish" else rng.permutation(len(codes))
            return Codebook(tuple(names), codes[order[: len(names)]])
    raise InputError(
        f"{rounds} rounds of {channels} channels hold fewer than {len(names)} {code} codes: "
        "give more rounds, or fewer genes."
    )


def _iss_codes(rounds: int, channels: int) -> np.ndarray:
    """One channel per round. The last is a check digit, so any two codes differ in two rounds."""
    if channels < 2:
        raise InputError("An ISS code needs two channels or more.")
    free = np.indices((channels,) * (rounds - 1)).reshape(rounds - 1, -1).T
    words = np.c_[free, (free.sum(1) + 1) % channels]
    return np.eye(channels)[words[np.ptp(words, axis=1) > 0]]


def _mhd4_codes(rounds: int, channels: int) -> np.ndarray:
    """The words of weight four in an extended Hamming code, which differ in at least four bits."""
    bits = rounds * channels
    words = [w for w in combinations(range(bits), 4) if w[0] ^ w[1] ^ w[2] == w[3]]
    return np.eye(bits)[np.array(words, int).reshape(-1, 4)].sum(1).reshape(-1, rounds, channels)


def _one_hot_codes(rounds: int, channels: int) -> np.ndarray:
    return np.eye(rounds * channels).reshape(-1, rounds, channels)
