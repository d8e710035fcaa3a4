"""One molecule, one call: joining the pieces in which a large or lumpy spot was fitted.

Pieces have the right word, so no blank would show them up. A call is weighed as a piece of a
brighter call of its word, against being another molecule of that gene. Pieces lie close, are dim,
and rise and fall with the whole from image to image; another molecule is the likelier the more of
that gene there is around. How often spots break up at all is measured on the calls themselves.
"""

from __future__ import annotations

import numpy as np

from napari_stx.model.tasks import Arrays
from napari_stx.numerics.pairs import close_pairs

from .state import FilteredPSF, MoleculeModel

# Lengths are in spot widths. The weights were set on simulated amplicons and single molecules.
_FARTHEST = 7.0
_AROUND = 22.0
_PACKED = 3.0
_UNRESOLVED = 1.6
_SURE = 20.0  # odds
_PRIOR_CALLS = 300
UNLIKE = -2.2
"""`usual_unlikeness` where heights vary by a quarter."""


def _light(calls: Arrays) -> np.ndarray:
    return calls["amplitude"] * np.exp(calls["size"])


def find_wholes(
    calls: Arrays, lit: np.ndarray, psf: FilteredPSF, model: MoleculeModel
) -> tuple[np.ndarray, np.ndarray]:
    """The brightest call of each call's molecule, and its chance of being a piece of another.

    `lit` is (word, image).
    """
    count, light = len(calls["word"]), _light(calls)
    z, y, x = calls["z"] * 1.5 / psf.axial**0.5, calls["y"] / psf.sigma, calls["x"] / psf.sigma
    y += calls["word"] * (y.max(initial=0) + 2 * _AROUND)  # each word has a field of its own
    a, b, distance = close_pairs(np.column_stack([z, y, x]), _AROUND)
    density, close = _density(a, b, distance, count), distance <= _FARTHEST
    a, b, distance = np.minimum(a, b)[close], np.maximum(a, b)[close], distance[close]
    piece, whole = np.where(light[a] <= light[b], (a, b), (b, a))
    odds = np.exp(_log_odds(calls, lit, piece, whole, distance, density[whole], model))
    total = np.bincount(piece, odds, count)
    share = model.pieces
    for _ in range(8):
        prior = share / (share + 0.3)
        chance = 1 - 1 / (1 + total * prior)
        share = (chance.sum() + _PRIOR_CALLS * model.pieces) / (count + _PRIOR_CALLS)

    # A piece joins its likeliest whole, and any of like brightness that it is surely part of.
    best = np.zeros(count)
    np.maximum.at(best, piece, odds)
    sure = (odds * prior > _SURE) & (light[piece] > 0.3 * light[whole])
    linked = (chance[piece] >= 0.5) & ((odds == best[piece]) | sure)
    molecule, ends = np.arange(count), np.array([piece[linked], whole[linked]])
    while np.diff(molecule[ends], axis=0).any():  # connected components, by spreading labels
        np.minimum.at(molecule, ends, molecule[ends[::-1]])
    order = np.lexsort((light, molecule))
    return order[np.searchsorted(molecule[order], molecule, side="right") - 1], chance


def join_pieces(calls: Arrays, root: np.ndarray, chance: np.ndarray) -> dict[str, np.ndarray]:
    """One call for each molecule that `find_wholes` gave, in its middle and with all its light.

    ``twin`` is added, the chance that it is a piece all the same, and ``pieces``, the number of
    further ones that it is expected to have had.
    """
    count, light = len(root), _light(calls)
    kept = root == np.arange(count)
    joined = {**calls, "score": calls["score"].copy()}
    whole_light = np.maximum(np.bincount(root, light, count), 1e-30)
    for axis in "zyx":
        joined[axis] = np.bincount(root, light * calls[axis], count) / whole_light
    joined["amplitude"] = np.bincount(root, calls["amplitude"], count).astype(np.float32)
    np.maximum.at(joined["score"], root, calls["score"])
    joined |= {
        "twin": chance.astype(np.float32),
        "pieces": np.bincount(root, chance, count).astype(np.float32),
    }
    return {name: values[kept] for name, values in joined.items()}


def usual_unlikeness(calls: Arrays, lit: np.ndarray) -> float:
    """How much two molecules of one word and brightness differ from image to image."""
    order = np.lexsort((calls["amplitude"], calls["word"]))
    same = np.diff(calls["word"][order]) == 0
    pairs = _unlikeness(calls, lit, order[1:][same], order[:-1][same])
    return float(np.median(np.r_[pairs, [UNLIKE] * 5]))


def _unlikeness(calls: Arrays, lit: np.ndarray, some: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The log of the squared sine of the angle between two calls' heights in their images."""
    a, b = (
        np.nan_to_num(calls["reading"][one]) * lit[calls["word"][one]] for one in (some, others)
    )
    return np.log(1.001 - (a * b).sum(1) ** 2 / ((a**2).sum(1) * (b**2).sum(1) + 1e-30))


def _density(a: np.ndarray, b: np.ndarray, distance: np.ndarray, count: int) -> np.ndarray:
    """How dense each call's word is in a ring around it, from the pairs of calls `a` and `b`."""
    # The pieces of one large spot must not pass for a crowd, so only calls that stand apart count.
    apart, packed, ring = np.ones(count), distance < _PACKED, distance > _FARTHEST
    apart[a[packed]] = apart[b[packed]] = 0
    around = np.bincount(a, apart[b] * ring, count) + np.bincount(b, apart[a] * ring, count)
    return (around + 1) / (np.pi * (_AROUND**2 - _FARTHEST**2))


def _log_odds(
    calls: Arrays,
    lit: np.ndarray,
    piece: np.ndarray,
    whole: np.ndarray,
    distance: np.ndarray,
    density: np.ndarray,
    model: MoleculeModel,
) -> np.ndarray:
    """That each of `piece` is part of its `whole`, where spots often break up."""
    unlike = _unlikeness(calls, lit, piece, whole) - model.unlike
    unlike[lit[calls["word"][piece]].sum(1) < 3] = 0  # too few images to tell by
    dimness = -np.log(calls["amplitude"][piece])
    swamped = np.maximum(dimness + np.log(calls["amplitude"][whole]) - 2, 0)
    odds = -2.35 - 1.35 * (distance + unlike) - 1.25 * np.log(density)
    odds += np.maximum(dimness, -0.5) * np.clip(1.2 / model.spread**2, 2, 3) + 4 * swamped
    odds += 2 * calls["size"][whole] - 0.7 * np.minimum(np.arcsinh(calls["score"][piece]), 4)
    # Molecules seldom lie in a heap, and pieces do.
    heaped, count = (distance < 5) & (unlike < -1.5), len(calls["word"])
    heap = np.bincount(piece, heaped, count) + np.bincount(whole, heaped, count)
    odds += 2 * np.clip(np.maximum(heap[piece], heap[whole]) - 1, 0, 3) * (unlike < 0)
    # Where all spots are of one size, two that look like any other are two molecules.
    usual = np.maximum(calls["size"][piece], calls["size"][whole]) < model.size + 0.15
    plain = usual & (dimness < 1) & (swamped == 0) & (distance > 2.2)
    odds -= plain * np.interp(model.larger, (0.08, 0.16), (3, 0))
    return np.where(distance < _UNRESOLVED, 30, odds)
