"""From labels to flows that point to each nucleus's centre, and back.

As in Cellpose (Stringer et al. 2021), a nucleus is the set of pixels that flow to one place. Here
the flow runs down the ellipse with the nucleus's moments, and not up a field of diffused heat.
"""

from __future__ import annotations

import numpy as np

from napari_stx.methods.segment.learned.inputs import WIDTH
from napari_stx.numerics.components import components

_STEP = 2.2  # pixels
_PARTING = 0.5  # the flows of two nuclei differ by 2 or more where they touch


def flows_of(labels: np.ndarray) -> np.ndarray:
    """(2, y, x) vectors in a plane: of length one, but shorter near a centre and zero outside."""
    at = np.nonzero(labels)
    ids = labels[at]
    count = np.maximum(np.bincount(ids), 1)
    y, x = (axis - (np.bincount(ids, axis) / count)[ids] for axis in at)
    yy, xx, xy = ((np.bincount(ids, a * b) / count)[ids] for a, b in ((y, y), (x, x), (y, x)))
    yy, xx = yy + 1, xx + 1
    down = np.array([xy * x - xx * y, xy * y - yy * x])
    flows = np.zeros((2, *labels.shape), np.float32)
    flows[:, at[0], at[1]] = down / (np.hypot(*down) + 1e-9) * np.minimum(np.hypot(y, x) / 2.5, 1)
    return flows


def follow_flows(inside: np.ndarray, flows: np.ndarray, depth: float) -> np.ndarray:
    """Label the (z, y, x) voxels that are `inside` by where their (3, z, y, x) flows end.

    The flow in z is the way to the centre in half widths, and planes lie `depth` pixels apart.
    """
    at = np.nonzero(inside)
    steps = WIDTH / 2 / depth, _STEP, _STEP
    target = tuple(
        np.rint(place + step * flow[at]).astype(np.int32).clip(0, side - 1)
        for place, step, flow, side in zip(at, steps, flows, inside.shape, strict=True)
    )
    labels = np.full(inside.shape, -1, np.int32)
    own = labels[at] = np.arange(len(at[0]), dtype=np.int32)
    onward = labels[target]
    onward = np.where(onward < 0, labels[at[0], *target[1:]], onward)
    onward = np.where(onward < 0, own, onward)
    for _ in range(6):  # each round doubles the steps taken
        onward = onward[onward]
    # Pixels that stall on the border between two nuclei draw no others, and are no centre.
    drawn = np.bincount(onward, minlength=len(own)) >= 3
    sinks = np.zeros(inside.shape, bool)
    sinks[tuple(axis[drawn] for axis in at)] = True
    sinks[:, 1:] |= sinks[:, :-1]
    sinks[:, :, 1:] |= sinks[:, :, :-1]
    centres = _numbered(sinks)[at]
    labels[:] = 0
    labels[at] = centres[onward]
    return _joined(labels, flows) if len(labels) > 1 else labels


def _numbered(marked: np.ndarray) -> np.ndarray:
    """A number for each patch of a few (z, y, x) voxels, in which corners touch; 0 for the rest."""
    padded = np.ascontiguousarray(np.pad(marked, 1))
    at, numbers = np.flatnonzero(padded), np.zeros(padded.shape, np.int32)
    own = numbers.ravel()[at] = np.arange(1, len(at) + 1)
    onward = (np.indices((3, 3, 3)).reshape(3, -1).T[14:] - 1) @ padded.strides
    beside = numbers.take(at[:, None] + onward)
    pairs = np.nonzero(beside)
    numbers.ravel()[at] = components(own[pairs[0]], beside[pairs], len(at) + 1)[1:]
    return numbers[1:-1, 1:-1, 1:-1]


def _joined(labels: np.ndarray, flows: np.ndarray) -> np.ndarray:
    """Join pieces that lie on one another, unless the flows part where they meet.

    The middle of a tall nucleus looks the same in several planes, and may hold two centres.
    """
    z, y, x = np.nonzero((labels[1:] != labels[:-1]) & (labels[1:] > 0) & (labels[:-1] > 0))
    count, below, above = labels.max() + 1, labels[z, y, x], labels[z + 1, y, x]
    keys = np.minimum(below, above).astype(np.int64) * count + np.maximum(below, above)
    pairs, which, contact = np.unique(keys, return_inverse=True, return_counts=True)
    change = flows[:, z + 1, y, x] - flows[:, z, y, x]
    parting = np.bincount(which, change[0] + np.hypot(*change[1:])) / contact
    first, second = np.divmod(pairs[(parting < _PARTING) & (contact >= WIDTH)], count)
    return components(first, second, count).astype(np.int32)[labels]
