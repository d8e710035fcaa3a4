"""Noticing that rounds or channels have been mixed up."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import combinations, permutations

import numpy as np

from napari_stx.model.codebook import Codebook
from napari_stx.model.work import warn

_MOST_PEAKS = 2000
_FAR_BETTER = 1.6


def check_order(
    peaks: np.ndarray, codebook: Codebook, rounds: Sequence[str], channels: Sequence[str]
) -> None:
    """Warn if the (peak, round, channel) heights spell far more genes in another order."""
    codes = codebook.codes[codebook.kinds == "gene"] > 0
    codes = codes[codes.sum((1, 2)) > 1]
    if not len(codes) or not len(peaks):
        return
    weight = int(np.median(codes.sum((1, 2))))
    heights = np.nan_to_num(peaks[:: len(peaks) // _MOST_PEAKS + 1]).reshape(-1, codes[0].size)
    brightest = np.argsort(-heights, axis=1)[:, :weight]
    # Random numbers for the images add up to a key for each set of them.
    keys = np.random.default_rng(0).integers(2**52, size=codes.shape[1:])
    words = (codes * keys).sum((1, 2))

    def spelled(axis: int, order: Sequence[int]) -> int:
        moved = np.take(keys, np.argsort(order), axis).ravel()
        return int(np.isin(moved[brightest].sum(1), words, kind="sort").sum())

    now = spelled(0, range(len(rounds)))
    if _FAR_BETTER * now > len(brightest):
        return
    tried = [
        (spelled(axis, order), axis, order)
        for axis, names in ((1, channels), (0, rounds))
        for order in _orders(len(names))
    ]
    best, axis, order = max(tried, key=lambda one: one[0])
    if best > _FAR_BETTER * now + 4 * np.sqrt(now + 4) and best > 0.1 * len(brightest):
        what, names = ("channels", channels) if axis else ("rounds", rounds)
        listed = ",".join(names[i] for i in order)
        bases = f", or there give these channels the bases of {','.join(names)}" * axis
        warn(
            f"The codebook fits far better with the {what} in the order {listed} "
            f"({best / len(brightest):.0%} of spots spell a gene, against "
            f"{now / len(brightest):.0%} now): check the order, and give it with --{what}{bases}."
        )


def check_repeats(peaks: np.ndarray, codebook: Codebook, rounds: Sequence[str]) -> None:
    """Warn if a round repeats another more exactly than two exposures could."""
    for a, b in combinations(range(len(rounds)), 2) if len(peaks) >= 100 else ():
        if (codebook.codes[:, a] == codebook.codes[:, b]).all(1).mean() > 0.75:
            continue
        pair = peaks[:, [a, b]][np.isfinite(peaks[:, [a, b]]).all((1, 2))]
        sizes = np.linalg.norm(pair, axis=0).prod(0)
        if sizes.all() and ((pair[:, 0] * pair[:, 1]).sum(0) > 0.998 * sizes).all():
            warn(f"Round {rounds[b]} looks like a copy of round {rounds[a]}: check their files.")


def _orders(n: int) -> Iterator[tuple[int, ...]]:
    """Every order of a few. Of many, those that people and programs mix up."""
    if n <= 5:
        yield from permutations(range(n))
        return
    usual = tuple(range(n))
    yield usual[::-1]
    for first in (0, 1):
        as_text = np.argsort([str(i + first) for i in usual])
        yield tuple(as_text)
        yield tuple(np.argsort(as_text))
    for start in range(1, n):
        yield usual[start:] + usual[:start]
    for a, b in combinations(usual, 2):
        yield tuple({a: b, b: a}.get(i, i) for i in usual)
