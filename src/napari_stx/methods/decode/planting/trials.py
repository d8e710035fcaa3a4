"""Planting copies of molecules in a sample of windows, and judging the calls that they cause."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
import pandas as pd

from napari_stx.methods.decode.pixels import read_aligned
from napari_stx.model.experiment import Experiment, Image, Tile
from napari_stx.model.tasks import Arrays, run_tasks
from napari_stx.numerics.pairs import close_pairs
from napari_stx.numerics.windows import Window, even_windows

from .donors import cut_donors, radius_px
from .light import Light, draw_copies
from .neighbours import REACH, Optics, positions, surroundings

Decode = Callable[[np.ndarray, Any], Arrays]
"""``decode(pixels, fit)``, at the top of a module: the calls in aligned (image, z, y, x) pixels."""

_BUDGET_PX = 0.15 * 2048**2  # decoded at most, however large the slide
_ENOUGH = 1200  # plants for each tile: they fix a precision of 97% to half a point
_FEWEST_WINDOWS = 6  # as the plants of one share its donors and its tissue
_MOST_TRIED = 64
_PLANTINGS = 2  # in each window
_FEWEST_TRIED = 30  # sites in a planting: where calls are fewer, each is copied several times
_TRIES = 3  # at a free site for each copy
_SPACING = 7.0  # spot widths between plants, so that each meets only real neighbours
_DIMMEST = 1.6  # a logarithm: half of the copies are dimmed, by up to five times
_APART = 1e3  # words, as one more axis
_TOLERANCE_PX = 2.0  # a call is in place within this, or within the spot's width if that is more


class Trials(NamedTuple):
    """The outcome of planting. Both tables have the columns of calls, and the ``window``."""

    plants: pd.DataFrame
    """For each plant, the call that it is a copy of. ``call`` is its row in `calls`, or -1,
    and ``dimming`` the logarithm of its brightness against that call's."""
    calls: pd.DataFrame
    """The calls that plants caused: whether each is ``right``, and the ``share`` of its light that
    was planted. An error that takes two molecules is thus counted once, and not for each."""


def plant_molecules(
    experiment: Experiment, decode: Decode, fit: Any, optics: Optics, mend_hot_pixels: bool
) -> Trials | None:
    """Plant in windows from all over the slide, whatever the region. None if none has molecules."""
    images = experiment.signal
    side = int(np.clip(100 * optics.sigma, 128, max(256, 25 * optics.sigma)))
    if (longest := max(experiment.tiles[0].shape)) < 1.3 * side:
        side = max(side, longest)  # or the tile would be cut into little more than rims
    tiles = [tile for tile in experiment.tiles if any(image in tile.stacks for image in images)]
    windows = [(tile, window) for tile in tiles for window in even_windows(tile.shape, side)]
    order = np.random.default_rng(1).permutation(len(windows))[:_MOST_TRIED].tolist()
    task_bytes = (18 * len(images) + 60) * experiment.planes * side**2
    wanted = max(int(_BUDGET_PX / (1 + _PLANTINGS) / side**2), 4)
    done: list[Arrays] = []
    count = min(_FEWEST_WINDOWS, wanted)
    while order and count > 0:
        batch, order = order[:count], order[count:]
        jobs = [(*windows[i], images, decode, fit, optics, mend_hot_pixels, i) for i in batch]
        done += filter(None, run_tasks(_trial, jobs, "Planting molecules", task_bytes=task_bytes))
        planted = sum(len(one["plants"]) for one in done)
        needed = max(_ENOUGH * len(tiles) * len(done) / max(planted, 1), _FEWEST_WINDOWS)
        count = min(2 * math.ceil(needed / 2), wanted) - len(done)
    if not done:
        return None
    return Trials(*map(pd.DataFrame, _joined([(one["plants"], one["calls"]) for one in done])))


def _joined(parts: Sequence[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """The records of plants and of calls, from several pairs of them."""
    plants, calls = zip(*parts, strict=True)
    starts = np.repeat(np.cumsum([0, *map(len, calls[:-1])]), list(map(len, plants)))
    joined = np.concatenate(plants, dtype=plants[0].dtype)
    joined["call"] += starts * (joined["call"] >= 0)
    return joined, np.concatenate(calls, dtype=calls[0].dtype)


def _trial(
    tile: Tile,
    window: Window,
    images: Sequence[Image],
    decode: Decode,
    fit: Any,
    optics: Optics,
    mend_hot_pixels: bool,
    seed: int,
) -> Arrays:
    """One window's `Trials`, as arrays of records; empty if it has none."""

    def calls_in(pixels: np.ndarray) -> dict[str, np.ndarray]:
        found = dict(decode(pixels, fit))
        for axis, span, length in zip("yx", window, tile.shape, strict=True):
            found[f"field_{axis}"] = 2 * (found[axis] + span.start + 0.5) / length - 1
        return found | dict(surroundings(found, optics))

    def table(calls: Arrays, rows: np.ndarray, **more: np.ndarray) -> np.ndarray:
        columns = {name: values[rows] for name, values in calls.items() if values.ndim == 1}
        columns |= more | {"window": np.full(len(rows), seed)}
        records = np.empty(len(rows), [(name, one.dtype) for name, one in columns.items()])
        for name, values in columns.items():
            records[name] = values
        return records

    pixels = read_aligned(tile, images, window, mend_hot_pixels=mend_hot_pixels)
    scratch, rng = pixels.copy(), np.random.default_rng(seed)
    before = calls_in(scratch)
    # Not at the tile's rim, which some rounds have not seen.
    seen = np.isfinite(pixels).any(1).sum(0)
    room = _room(seen >= np.median(seen), radius_px(optics))
    rows = np.flatnonzero(np.isin(before["word"], np.flatnonzero(optics.genes)))
    rows = rows[(before["score"][rows] > 0) & (before["margin"][rows] > 0)]
    rows = rows[room[*np.rint(positions(before)[rows, 1:]).astype(int).T]]
    donors = cut_donors(pixels, before, rows, optics) if len(rows) else []
    if not donors:
        return {}
    # No pixel may outshine its image's brightest, which in a saturated one is the camera's ceiling.
    ceiling = np.fmax.reduce(pixels.reshape(len(pixels), -1), axis=1)[:, None, None, None]
    plantings = []
    for _ in range(_PLANTINGS):
        copied, sites = _sites(before, rows, room, optics, rng)
        # Calls are the brighter molecules, so some copies are dimmed to stand for the rest.
        dimming = np.minimum(rng.uniform(-_DIMMEST, _DIMMEST, len(sites)), 0)
        copies = {
            "word": before["word"][copied],
            "amplitude": before["amplitude"][copied] * np.exp(dimming),
            "relative": _relative_heights(before, rows, rng)[copied],
        }
        light = draw_copies(copies, sites, donors, optics, rng)
        scratch[:] = pixels
        light.add_to(scratch, optics.mixing, ceiling)
        after = calls_in(scratch)
        partner, share = _judge(before, after, copies["word"], light, optics)
        caused = np.flatnonzero(share > 0.05)
        call = np.where(partner < 0, -1, np.searchsorted(caused, partner))
        plants = table(before, copied, call=call, dimming=dimming)
        right = np.isin(caused, partner)
        plantings.append((plants, table(after, caused, right=right, share=share[caused])))
    return dict(zip(Trials._fields, _joined(plantings), strict=True))


def _relative_heights(calls: Arrays, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """(calls, images) heights against the amplitude, shuffled among the `rows` of each word.

    A call's own heights are a set that could be read. Drawn apart, weak ones also meet.
    """
    relative, word = calls["reading"] / calls["amplitude"][:, None], calls["word"][rows]
    shuffled = np.argsort(word[:, None] + rng.random((len(rows), relative.shape[1])), axis=0)
    relative[rows[np.argsort(word, kind="stable")]] = np.take_along_axis(
        relative[rows], shuffled, 0
    )
    return np.nan_to_num(relative, nan=1).clip(0)


def _room(usable: np.ndarray, radius: int) -> np.ndarray:
    """The pixels around which all is `usable` as far as `radius`."""
    square = np.ones((2 * radius + 1,) * 2, np.uint8)
    return cv2.erode(usable.view(np.uint8), square, borderValue=(0,)) > 0


def _sites(
    calls: Arrays, rows: np.ndarray, room: np.ndarray, optics: Optics, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Which calls to copy, and the (y, x) pixel of each copy: near it, so mostly in its cell."""
    rows = np.resize(rng.permutation(rows), max(len(rows), _FEWEST_TRIED))
    copies, rows = len(rows), np.tile(rows, _TRIES)
    spacing = round(_SPACING * optics.sigma)
    distance = optics.sigma * np.sqrt(rng.uniform(_SPACING**2, (1.5 * REACH) ** 2, len(rows)))
    turn = rng.uniform(0, 2 * np.pi, len(rows))
    steps = distance[:, None] * np.c_[np.sin(turn), np.cos(turn)]
    sites = np.rint(positions(calls)[rows, 1:] + steps).astype(int)
    free, site_of = room.copy(), dict[int, int]()
    for i, (y, x) in enumerate(sites.clip(0, np.subtract(room.shape, 1)).tolist()):
        if i % copies not in site_of and free[y, x]:
            site_of[i % copies] = i
            free[max(y - spacing + 1, 0) : y + spacing, max(x - spacing + 1, 0) : x + spacing] = 0
    kept = list(site_of.values())
    return rows[kept], sites[kept]


def _judge(
    before: Arrays, after: Arrays, words: np.ndarray, light: Light, optics: Optics
) -> tuple[np.ndarray, np.ndarray]:
    """Each plant's call `after` planting, or -1; and each call's share of planted light.

    That share is 1 for a plant's own call, and 0 for one that was there `before`.
    """
    across = max(_TOLERANCE_PX, optics.sigma)
    unit = np.array([max(optics.sigma_z, 1), across, across])
    places = np.concatenate([light.places, positions(before), positions(after)]) / unit
    word = np.concatenate([words, before["word"], after["word"]])
    known = len(words) + len(before["word"])
    a, b, distance = close_pairs(np.c_[places, _APART * word], radius_px(optics) / across)
    pairs = np.flatnonzero((a < known) != (b < known))
    pairs = pairs[np.argsort(distance[pairs], kind="stable")]
    molecule, call = np.minimum(a, b)[pairs], np.maximum(a, b)[pairs] - known
    partner, claimed = np.full(known, -1), np.zeros(len(after["word"]), bool)
    for i, j in np.c_[molecule, call][distance[pairs] <= 1].tolist():
        if partner[i] < 0 and not claimed[j]:
            partner[i], claimed[j] = j, True
    partner = partner[: len(words)]

    share = np.zeros(len(claimed))
    rows = np.flatnonzero(~claimed & (after["word"] < len(optics.codes)))
    reading = np.fmax(after["reading"][rows], 0) * optics.codes[after["word"][rows]]
    planted = light.at(np.rint(positions(after)[rows]).astype(int)).clip(0, reading)
    share[rows] = planted.sum(1) / np.maximum(reading.sum(1), 1e-9)
    # A second or a misplaced call of a molecule is wholly that molecule's.
    call, nearest = np.unique(call, return_index=True)
    share[call] = (molecule[nearest] < len(words)) & ~claimed[call]
    share[partner[partner >= 0]] = 1
    return partner, share
