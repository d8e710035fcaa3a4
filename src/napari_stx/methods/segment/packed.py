"""A patch's objects as boxes and runs of pixels, which are small and quick to paint."""

from __future__ import annotations

import numpy as np

from napari_stx.model.runs import Runs
from napari_stx.model.tasks import Arrays


def pack(runs: Runs, found: Arrays, offset: np.ndarray, chosen: np.ndarray) -> Arrays:
    """The `chosen` of the objects that a survey of `runs` has `found`, moved by `offset`.

    A row of "runs" is a first pixel within its object's box, and a length.
    """
    label = runs.label
    rows = np.column_stack([runs.first - found["low"].take(label, axis=0), runs.length])
    counts = np.bincount(label, minlength=len(chosen))[chosen]
    return {
        "id": found["id"][chosen],
        "pixels": found["pixels"][chosen],
        "low": found["low"][chosen] + offset,
        "high": found["high"][chosen] + offset,
        "runs": rows.astype(np.min_scalar_type(rows.max(initial=0))).compress(chosen[label], 0),
        "starts": np.r_[0, counts.cumsum()],
    }


def paint(out: np.ndarray, corner: np.ndarray, objects: Arrays, ids: np.ndarray) -> None:
    """Write each object's id, unless that is 0, into an image that starts at `corner`."""
    near = (objects["low"] < corner + out.shape) & (objects["high"] > corner)
    some = np.flatnonzero(near.all(1) & (ids > 0))
    _fill(out, corner, objects, some, ids[some])


def mask_of(objects: Arrays, index: int, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """One object's mask between two corners."""
    mask = np.zeros(high - low, bool)
    _fill(mask, low, objects, np.array([index]), np.ones(1, bool))
    return mask


def _fill(
    out: np.ndarray, corner: np.ndarray, objects: Arrays, some: np.ndarray, values: np.ndarray
) -> None:
    starts = objects["starts"]
    counts = starts[some + 1] - starts[some]
    *within, length = objects["runs"].take(_ranges(starts[some], counts), axis=0).T
    lows = (objects["low"][some] - corner).T
    *line, x = (low.repeat(counts) + part for low, part in zip(lows, within, strict=True))
    left = x.clip(0, out.shape[-1])
    length = (x + length).clip(0, out.shape[-1]) - left
    for at, side in zip(line, out.shape, strict=False):
        length *= (at >= 0) & (at < side)
    first = np.ravel_multi_index((*line, left), out.shape, "clip")
    out.reshape(-1)[_ranges(first, length)] = values.astype(out.dtype).repeat(counts).repeat(length)


def _ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The whole numbers of many ranges, end to end."""
    found = (starts - lengths.cumsum() + lengths).repeat(lengths)
    found += np.arange(len(found))
    return found
