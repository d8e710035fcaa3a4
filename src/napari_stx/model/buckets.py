"""Molecules dealt to the blocks of a slide and back to their rows, without being held at once.

A table may come in any order. So one pass deals its rows to blocks, tasks work through these a few
at a time, and what they find is dealt back to the table's parts.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from napari_stx.model.molecule_table import MoleculeTable
from napari_stx.model.scratch import ScratchFile
from napari_stx.model.tasks import Arrays, run_tasks
from napari_stx.model.work import current

_HELD_BYTES = 2**25  # in a project, more than this goes to disk
_WAVE_BYTES = 2**25  # of the buckets that are read at once, for each worker
_PUT_ROWS = 2**20

Column = Callable[[int, int], np.ndarray]
"""Reads from one row to another."""


class Buckets:
    """Rows of named columns, gathered under whole-number keys. Each key's keep their order."""

    def __init__(self) -> None:
        self._runs: list[tuple[np.ndarray, np.ndarray, dict[str, Column]]] = []
        self._file: ScratchFile | None = None
        self.bytes = 0

    def add(self, keys: np.ndarray, **columns: np.ndarray) -> None:
        """Add rows, each under its key. Those with a negative key are left out."""
        if not len(keys) or (last := int(keys.max())) < 0:
            return
        if keys[0] < 0 or (keys[1:] < keys[:-1]).any():
            # NumPy sorts small whole numbers by radix, which is far faster.
            small = keys.clip(-1).astype(np.min_scalar_type(-last - 1))
            order = np.argsort(small, kind="stable")[np.count_nonzero(keys < 0) :]
            keys, columns = keys[order], {name: one[order] for name, one in columns.items()}
        starts = np.r_[0, np.flatnonzero(keys[1:] != keys[:-1]) + 1]
        self.bytes += sum(values.nbytes for values in columns.values())
        kept = {name: self._keep(values) for name, values in columns.items()}
        self._runs.append((keys[starts], np.r_[starts, len(keys)], kept))

    @property
    def keys(self) -> list[int]:
        """Those that have rows, rising."""
        return sorted({key for keys, _, _ in self._runs for key in keys.tolist()})

    def read(self, keys: Sequence[int]) -> list[Arrays]:
        """The columns under each of these keys, which rise and are neighbours; none if no rows."""
        pieces: list[dict[str, list[np.ndarray]]] = [{} for _ in keys]
        place = dict(zip(keys, pieces, strict=True))
        for own, starts, columns in self._runs:
            first, last = own.searchsorted(keys[0]), own.searchsorted(keys[-1], "right")
            for name, column in columns.items() if first < last else ():
                values, cuts = column(starts[first], starts[last]), starts[first : last + 1]
                for i, key in enumerate(own[first:last].tolist()):
                    part = values[cuts[i] - cuts[0] : cuts[i + 1] - cuts[0]]
                    place[key].setdefault(name, []).append(part)
        return [{name: np.concatenate(parts) for name, parts in one.items()} for one in pieces]

    def map(
        self,
        function: Callable[..., Arrays],
        job: Callable[[int, Arrays], tuple[Any, ...]],
        label: str,
        **options: Any,
    ) -> Iterator[tuple[int, Arrays, Arrays]]:
        """`run_tasks` on ``job(key, columns)``, in waves: each key, its columns and result."""
        work, keys = current(), self.keys
        most = work.memory // 8 if work.scheduler else _WAVE_BYTES * work.workers
        each = self.bytes * work.workers / max(len(keys), 1) + 1
        length = work.workers * int(max(min(most, work.memory // 8) // each, 1))
        for start in range(0, len(keys), length):
            wave, within = keys[start : start + length], copy(work)
            contents = self.read(wave)
            if tell := work.on_progress:
                within.on_progress = partial(_tell, tell, start, len(keys))
            with within.active():
                outputs = run_tasks(function, list(map(job, wave, contents)), label, **options)
            yield from zip(wave, contents, outputs, strict=True)

    def _keep(self, values: np.ndarray) -> Column:
        if self.bytes <= _HELD_BYTES or not (near := current().scratch):
            return lambda start, stop: values[start:stop]
        file = self._file = self._file or ScratchFile(near)
        at, dtype = file.append(values), values.dtype
        return lambda start, stop: file.read(at + start * dtype.itemsize, stop - start, dtype)


def _tell(
    tell: Callable[[str, int, int], None], before: int, total: int, label: str, done: int, _: int
) -> None:
    tell(label, before + done, total)


class RowValues:
    """Values for some rows of a table, which are put in any order and read part by part."""

    def __init__(self, table: MoleculeTable, **fill: np.generic) -> None:
        """`fill` gives the columns, with their types and their values in all other rows."""
        self._starts, self._fill, self._buckets = table.starts, fill, Buckets()
        self._waiting: list[Arrays] = []
        self._waiting_rows, self._lock = 0, threading.Lock()

    def put(self, rows: np.ndarray, **columns: np.ndarray) -> None:
        """Add values, by their rows' numbers in the table."""
        typed = {k: columns[k].astype(fill.dtype, copy=False) for k, fill in self._fill.items()}
        self._waiting.append({"row": rows, **typed})
        self._waiting_rows += len(rows)
        if self._waiting_rows > _PUT_ROWS:
            self._flush()

    def _flush(self) -> None:
        """Many `put`s are dealt at once, since each dealing costs a read for every part."""
        with self._lock:
            waiting, self._waiting, self._waiting_rows = self._waiting, [], 0
            if waiting:
                joined = {
                    name: np.concatenate([one[name] for one in waiting]) for name in waiting[0]
                }
                part = self._starts.searchsorted(rows := joined.pop("row"), "right") - 1
                self._buckets.add(part, row=(rows - self._starts[part]).astype(np.uint32), **joined)

    def given(self, part: pd.DataFrame) -> Arrays:
        """All that was put for one part of the table, with each value's ``row`` in that part."""
        none = {name: np.full(0, fill) for name, fill in {"row": 0, **self._fill}.items()}
        if not len(part):
            return none
        self._flush()
        return self._buckets.read([int(self._starts.searchsorted(part.index[0]))])[0] or none

    def at(self, part: pd.DataFrame) -> dict[str, np.ndarray]:
        """The columns of one part of the table."""
        given, out = self.given(part), {k: np.full(len(part), v) for k, v in self._fill.items()}
        rows = given["row"].astype(np.intp)
        for name, values in out.items():
            values[rows] = given[name]
        return out
