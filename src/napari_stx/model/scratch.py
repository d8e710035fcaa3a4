"""Frames that wait on disk while a step runs."""

from __future__ import annotations

import errno
import tempfile
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd


class ScratchFile:
    """A file with no name, which goes when nothing can read it any more, or the process is killed.

    It is on the disk of the folder `near`, since the usual temporary folder may be held in memory.
    That one serves only if `near` cannot be written to, as when a read-only project is looked at.
    """

    def __init__(self, near: Path) -> None:
        folder = next(one for one in (near, *near.absolute().parents) if one.is_dir())
        try:
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
                raise
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, _discard, self._file)

    def keep(self, frame: pd.DataFrame) -> Callable[[list[str]], pd.DataFrame]:
        """Write a frame, and give what reads chosen columns of it."""
        columns = {name: self._keep_column(column) for name, column in frame.items()}
        return lambda names: pd.DataFrame({name: columns[name]() for name in names}, copy=False)

    def _keep_column(self, column: pd.Series) -> Callable[[], Any]:
        dtype = column.dtype
        if isinstance(dtype, pd.CategoricalDtype):
            codes = self._keep_array(column.array.codes)
            return lambda: pd.Categorical.from_codes(codes(), dtype=dtype, validate=False)
        if isinstance(dtype, np.dtype) and dtype.kind in "biuf":
            return self._keep_array(column.to_numpy())
        return column.array.copy().copy  # Objects stay in memory, as nothing is pickled.

    def _keep_array(self, values: np.ndarray) -> Callable[[], np.ndarray]:
        return partial(self.read, self.append(values), len(values), values.dtype)

    def append(self, values: np.ndarray) -> int:
        """Write numbers, and give the byte at which they start."""
        with self._lock:
            start = self._file.seek(0, 2)
            self._file.write(np.ascontiguousarray(values).data)
        return start

    def read(self, start: int, length: int, dtype: np.dtype) -> np.ndarray:
        """So many numbers, from this byte on."""
        values = np.empty(length, dtype)
        with self._lock:
            self._file.seek(start)
            self._file.readinto(values.data)
        return values


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # Closing writes what a full disk has already refused.
        file.close()
