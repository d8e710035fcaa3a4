"""A label image as runs of pixels along x, from which all its labels are measured at once."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np


class Runs(NamedTuple):
    """The runs of each positive id, id by id."""

    id: np.ndarray
    """Rising."""
    starts: np.ndarray
    """Each id's first run."""
    first: np.ndarray
    """(runs, axes): each run's first pixel."""
    length: np.ndarray

    @property
    def label(self) -> np.ndarray:
        """Each run's index into `id`."""
        return np.repeat(np.arange(len(self.id)), np.diff(self.starts, append=len(self.length)))

    def survey(self) -> dict[str, np.ndarray]:
        """Each id with its box, pixel count and summed positions."""
        last = self.first.copy()
        last[:, -1] += self.length - 1
        return {
            "id": self.id,
            "low": np.minimum.reduceat(self.first, self.starts),
            "high": np.maximum.reduceat(last, self.starts) + 1,
            "pixels": np.add.reduceat(self.length, self.starts),
            "sums": np.add.reduceat((self.first + last) * self.length[:, None] // 2, self.starts),
        }

    def projected(self) -> Runs:
        """Each label's projection along z, in runs that do not overlap."""
        if self.first.shape[1] == 2 or not len(self.id):
            return self._replace(first=self.first[:, -2:])
        (_, y, x), label = self.first.T, self.label
        line = (label * (y.max() + 1) + y) * (x + self.length).max()
        order = np.argsort(line + x, kind="stable")
        start, stop = (line + x)[order], (line + x + self.length)[order]
        start[1:] = np.maximum(start[1:], np.maximum.accumulate(stop)[:-1])
        kept, length = order[start < stop], (stop - start)[start < stop]
        first = np.column_stack([y[kept], (x + self.length)[kept] - length])
        return Runs(self.id, label[kept].searchsorted(np.arange(len(self.id))), first, length)


def encode(labels: np.ndarray) -> Runs:
    """The run-length encoding of a flat image or a volume."""
    flat = labels.ravel()
    begins = np.ones(flat.size, bool)
    np.not_equal(flat[1:], flat[:-1], out=begins[1:])
    begins[:: max(1, labels.shape[-1])] = True
    first = np.flatnonzero(begins)
    length = np.diff(first, append=flat.size)
    runs = np.flatnonzero(flat[first] > 0)
    runs = runs[np.argsort(flat[first[runs]], kind="stable")]
    first, length = first[runs], length[runs]
    ids, starts = np.unique(flat[first], return_index=True)
    places = np.stack(np.unravel_index(first, labels.shape), axis=-1)
    return Runs(ids.astype(np.int64), starts, places, length)
