"""Checking that the codebook is this experiment's, with its rounds and channels in order.

Each order is judged by the clear spots that spell a gene exactly. Error correction has no part in
that, and a blank counts as little as an unused word, so a code's symmetries do not hide a swap.
"""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations, permutations

import numpy as np

from napari_stx.methods.decode.spelling import Spelling, spell
from napari_stx.model.checks import Remedy
from napari_stx.model.code_order import OrderText, swapped
from napari_stx.model.codebook import Codebook
from napari_stx.model.work import not_measured, passed, stop

_FEWEST = 10  # spots: what a sign test needs to reach three standard errors
_ENOUGH = 50  # spots, to call a codebook foreign
_COMMON = 5  # spots of one word
_LEAST_FIT = 0.7  # the yardstick and the public ISS sets reach 0.99
_GOOD_FIT = 0.85  # for an order that is offered, since the best of many fits somewhat by chance
_STRAY = 0.02  # the share of clear spots that misreading may put on a word
_MOST_STEPS = 4


def check_order(
    heights: np.ndarray,
    codebook: Codebook,
    rounds: Sequence[str],
    channels: Sequence[str],
    tiles: Iterable[tuple[str, np.ndarray]] = (),
) -> None:
    """Stop if (spot, round, channel) heights spell far more genes in another order, or in none.

    `tiles` gives single tiles' names and heights. It is read only if no order mends the whole.
    """
    codes = codebook.codes > 0
    barcoded, blank = codes.sum((1, 2)) > 1, codebook.kinds == "blank"
    genes, blanks = codes[barcoded & ~blank], codes[barcoded & blank]
    if not len(genes):
        return
    spots, text = spell(heights, genes), OrderText(rounds, channels)
    total, usual = spots.counts.sum(), np.arange(genes[0].size).reshape(genes[0].shape)
    if total < _FEWEST:
        not_measured("code_order", "Too few spots are clear to check the codebook's order.")
        return

    def share(order: np.ndarray) -> float:
        return (spots.look_up(genes, [order])[0] >= 0) @ spots.counts / total

    best = _best_orders(spots, genes, usual)
    evidence = f"{share(usual):.0%} of {total:,} clear spots spell a gene"
    if best and not _misfit(spots, genes, blanks, best[0], _GOOD_FIT):
        written = usual if codebook.order is None else codebook.order
        steps = [text.describe(order) for order in best[:4]]
        values = [text.write(order.ravel()[written]) for order in best[:4]]
        flags = " or ".join(f"--code-order {shlex.quote(value)}" for value in values)
        evidence += f", but {share(best[0]):.0%} do if you {', or '.join(steps)}"
        if len(best) > 1:
            advice = f"These name the genes differently: find out which is right, and give {flags}."
            stop("code_order", f"{evidence}. {advice}")
        else:
            remedy = Remedy(steps[0][0].upper() + steps[0][1:], {"code_order": values[0]})
            stop("code_order", f"{evidence}. Give {flags}.", remedy)
    elif odd := _odd_tiles(tiles, genes, usual):
        name, order = next(iter(odd.items()))
        others = f" Also out of order: {', '.join(list(odd)[1:6])}." * (len(odd) > 1)
        stop(
            "tile_order",
            f"Tile {name}, unlike the rest, fits the codebook only if you {text.describe(order)}."
            f"{others} Correct the files' names, or give --exclude {shlex.quote(f'tile={name}')}.",
        )
    elif (misfit := _misfit(spots, genes, blanks, usual, _LEAST_FIT)) or best:
        evidence += f", and {misfit}" if misfit else ""
        if best:
            evidence += f". It helps only in part to {text.describe(best[0])}"
        stop(
            "codebook",
            f"{evidence}. Give this experiment's whole codebook with --codebook, and check which "
            "file is which round and channel.",
        )
    else:
        hidden = ", or ".join(map(text.describe, _hidden_swaps(spots, genes, usual)[:4]))
        limit = f" With this code they cannot tell whether to {hidden}." if hidden else ""
        passed("code_order", f"{evidence}, and no other order fits better.{limit}")


def check_repeats(heights: np.ndarray, codebook: Codebook, rounds: Sequence[str]) -> None:
    """Stop if a round repeats another more exactly than two exposures could."""
    known = np.isfinite(heights).all(2)
    light = np.where(known[..., None], heights, 0).transpose(2, 1, 0).astype(float, order="C")
    # (channel, round, round), over the spots that both rounds saw.
    products, squares = light @ light.swapaxes(1, 2), light**2 @ known.astype(float)
    alike = (products > 0.998 * np.sqrt(squares * squares.swapaxes(1, 2))).all(0)
    for a, b in np.argwhere(np.triu(alike, 1)):
        expected = (codebook.codes[:, a] == codebook.codes[:, b]).all(1).mean() > 0.75
        if not expected and np.count_nonzero(known[:, a] & known[:, b]) >= _ENOUGH:
            stop(
                "repeated_round",
                f"Round {rounds[b]} is a copy of round {rounds[a]}. Put the right files in its "
                "place, or leave out the wrong ones with --exclude.",
            )


def _misfit(
    spots: Spelling, genes: np.ndarray, blanks: np.ndarray, order: np.ndarray, least_fit: float
) -> str:
    """What shows that the codebook is another panel's even in this order, if anything does."""
    gene, blank = (spots.look_up(codes, [order])[0] for codes in (genes, blanks))
    # Misread spots scatter over many words, and a gene's recur. The root keeps one abundant gene
    # from deciding alone.
    common = (spots.counts >= _COMMON) & ((gene >= 0) | ~spots.misread)
    weight = np.sqrt(spots.counts) * common
    if spots.counts @ common >= _ENOUGH and weight @ (gene >= 0) < least_fit * weight.sum():
        strangers = np.count_nonzero(common & (gene < 0))
        return f"{strangers} of the {common.sum()} common words are no gene's"
    # A panel from the same family of codes fills many blanks, and a stray probe only one.
    of_gene = np.bincount(gene + 1, spots.counts, len(genes) + 1)[1:]
    of_blank = np.bincount(blank + 1, spots.counts * (gene < 0), len(blanks) + 1)[1:]
    busy = np.count_nonzero(of_blank >= max(np.median(of_gene), 0.2 * of_gene.mean(), 3))
    if busy >= max(0.2 * len(blanks), 3):
        return f"{busy} of {len(blanks)} blanks are as common as genes"
    return ""


def _best_orders(spots: Spelling, genes: np.ndarray, usual: np.ndarray) -> list[np.ndarray]:
    """The order that fits far better than `usual`, if any does, by hill climbing.

    There are several if equally simple ones fit as well, and name the genes differently.
    """
    families = _mix_ups(usual)
    family = np.repeat(np.arange(len(families)), [len(one) for one in families])
    moves, counts = np.concatenate(families), spots.counts
    best: list[np.ndarray] = []
    for _ in range(_MOST_STEPS):
        start = best[0] if best else usual
        orders = moves.reshape(len(moves), -1)[:, start]
        now = spots.look_up(genes, [start])[0] >= 0
        if counts[~now].sum() < _FEWEST:
            break
        names = spots.look_up(genes, list(orders))
        won, lost = (names >= 0) & ~now, (names < 0) & now
        gain = won @ counts - lost @ counts
        # McNemar's test. A small gain must not come from the misreadings of abundant genes.
        sure = np.where(gain > _STRAY * counts.sum(), gain, gain - won @ (counts * spots.misread))
        better = sure > 3 * np.sqrt((won | lost) @ counts)
        # The right order loses hardly any word, unlike one that only suits an unlisted gene.
        for weight in (counts, np.sqrt(counts)):
            better &= won @ weight > 3 * (lost @ weight)
        if not better.any():
            break
        top = np.flatnonzero(better)[gain[better].argmax()]
        differing = ((names >= 0) != (names[top] >= 0)) @ counts
        tied = better & (gain >= gain[top] - 2 * np.sqrt(differing))
        rows = np.flatnonzero(tied & (family == family[tied].min()))
        kept: list[int] = []
        for row in rows[np.argsort(-gain[rows], kind="stable")]:
            if all(_renames(names[row], names[other], counts) for other in kept):
                kept.append(row)
        best = [*orders[kept], *(moves[kept[0]].ravel()[other] for other in best[1:])]
    return best


def _odd_tiles(
    tiles: Iterable[tuple[str, np.ndarray]], genes: np.ndarray, usual: np.ndarray
) -> dict[str, np.ndarray]:
    """The tiles that need an order of their own. There are many, so the bar is higher."""
    odd = {}
    for name, heights in tiles:
        spots = spell(heights, genes)
        unread, least = spots.look_up(genes, [usual])[0] < 0, 0.1 * spots.counts.sum()
        if spots.counts @ unread > least and (best := _best_orders(spots, genes, usual)):
            read = spots.look_up(genes, best[:1])[0] >= 0
            # Debris in an empty tile spells a word or two, which some order makes genes.
            if (read & unread).sum() >= _COMMON and spots.counts @ ~read < 2 * least:
                odd[name] = best[0]
    return odd


def _renames(names: np.ndarray, others: np.ndarray, counts: np.ndarray) -> bool:
    """Whether two readings give more than stray spots different genes."""
    changed = (names != others) & (names >= 0) & (others >= 0)
    return bool(changed @ counts > _STRAY * counts.sum())


def _hidden_swaps(spots: Spelling, genes: np.ndarray, usual: np.ndarray) -> list[np.ndarray]:
    """The swaps that would rename genes, and yet leave the spots on genes' words."""
    swaps = _mix_ups(usual)[0]
    now, *names = spots.look_up(genes, [usual, *swaps])
    return [
        swap
        for swap, new in zip(swaps, names, strict=True)
        if _renames(now, new, spots.counts) and ((now >= 0) & (new < 0)) @ spots.counts < _FEWEST
    ]


def _mix_ups(usual: np.ndarray) -> list[list[np.ndarray]]:
    """Families of orders, the simplest first. A complement is an order of the channels."""
    rounds, channels = (np.arange(n) for n in usual.shape)
    pairs = list(combinations(usual.ravel(), 2))
    in_a_round = [a // len(channels) == b // len(channels) for a, b in pairs]
    by_channel = [usual[:, order] for order in _permutations(len(channels))]
    return [
        [usual.take(swapped(rounds, a, b), 0) for a, b in combinations(rounds.tolist(), 2)]
        + [usual.take(swapped(channels, a, b), 1) for a, b in combinations(channels.tolist(), 2)]
        + [swapped(usual, *pair) for pair, near in zip(pairs, in_a_round, strict=True) if near],
        by_channel
        + [usual[order, :] for order in _permutations(len(rounds))]
        + [order[::-1] for order in by_channel],
        # Bits that were numbered along the other axis, and any two bits.
        [usual.T.reshape(usual.shape), usual.reshape(usual.shape[::-1]).T]
        + [swapped(usual, *pair) for pair, near in zip(pairs, in_a_round, strict=True) if not near],
    ]


def _permutations(n: int) -> Iterator[Sequence[int]]:
    """Every order of a few. Of many, those that people and programs mix up."""
    if n <= 6:
        yield from permutations(range(n))
        return
    usual = tuple(range(n))
    yield usual
    yield usual[::-1]
    for first in (0, 1):
        as_text = np.argsort([str(i + first) for i in usual])
        yield tuple(as_text)
        yield tuple(np.argsort(as_text))
    for start in range(1, n):
        yield usual[start:] + usual[:start]
