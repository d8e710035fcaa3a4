"""A factor for each sample and gene: on counts it multiplies, and to other values it adds."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from napari_stx.methods.analyse.prepare import Prepared
from napari_stx.numerics.graphs import indicator_matrix
from napari_stx.numerics.side_by_side import runs

_LARGEST = np.log(20)  # a gene that a sample all but lacks cannot be scaled back


class Factors:
    """Factors being fitted to some cells of each sample, and the values that they give."""

    def __init__(self, data: Prepared) -> None:
        self.data, self.samples = data, data.samples
        self.sizes = np.bincount(self.samples)[:, None].astype(np.float32)
        self._by_sample = indicator_matrix(self.samples)
        self._given = data.dense().astype(np.float32)
        self._is_log = data.normalise == "log"
        if self._is_log:
            np.expm1(self._given, out=self._given)
        else:
            self._unit = _deviation(self._given)
            self._given /= self._unit
        self.logs = np.zeros((len(self.sizes), len(data.genes)), np.float32)

    @property
    def logs(self) -> np.ndarray:
        """(samples, genes): log factors, or else shifts in units of each gene's deviation."""
        return self._logs

    @logs.setter
    def logs(self, logs: np.ndarray) -> None:
        self._logs = logs.astype(np.float32)
        if not self._is_log:
            self.values, self.slope = self._given + self._logs[self.samples], np.ones_like(logs)
            return
        scaled = self._given * np.exp(self._logs)[self.samples]
        scaled /= _growth(scaled, self._given, self.samples).astype(np.float32)[:, None]
        self.values = np.log1p(scaled)
        self.slope = self.means(scaled / (1 + scaled)) + 1e-3
        """(samples, genes): how the mean of `values` moves with the log factor."""

    @property
    def shifts(self) -> np.ndarray:
        """What `with_factors` takes."""
        return self.logs if self._is_log else self.logs * self._unit

    def means(self, values: np.ndarray) -> np.ndarray:
        return self._by_sample @ values / self.sizes

    def remove(self, excess: np.ndarray) -> None:
        """Lower each sample's mean values by so much, with Newton's steps."""
        target = self.means(self.values) - excess
        for _ in range(3):
            step = np.clip((target - self.means(self.values)) / self.slope, -1.5, 1.5)
            self.logs = np.clip(self.logs + step, -_LARGEST, _LARGEST)


def with_factors(data: Prepared, shifts: np.ndarray) -> Prepared:
    """All the cells with the fitted `Factors.shifts` applied. Counts stay sparse."""
    if data.normalise != "log":
        values = data.dense() + shifts[data.samples]
        return replace(data, raw=values, normalise="none", is_counts=False, panel=None)
    raw = data.counts.astype(data.dtype)
    factors = np.exp(shifts)
    for rows in runs(len(data), 2**14):  # At once, the indices would take twice the counts' memory.
        ends = raw.indptr[rows.start : rows.stop + 1]
        part = slice(ends[0], ends[-1])
        raw.data[part] *= factors[np.repeat(data.samples[rows], np.diff(ends)), raw.indices[part]]
    size = data.size * _growth(raw, data.counts, data.samples)
    return replace(data, raw=raw, size=size, panel=None)


def _growth(after: np.ndarray, before: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """How each cell's total has changed, against its sample's. So depth is one of the factors."""
    totals = [np.asarray(one.sum(axis=1), float).ravel() + 1e-6 for one in (after, before)]
    change = np.log(totals[0] / totals[1])
    return np.exp(change - (np.bincount(samples, change) / np.bincount(samples))[samples])


def _deviation(values: np.ndarray) -> np.ndarray:
    deviation = values.std(axis=0)
    return np.where(deviation > 0, deviation, 1)
