"""A task's arrays in a file, which is named after the task's function and arguments."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from dask.tokenize import tokenize

from napari_stx.model.atomic import replacing

Arrays = Mapping[str, np.ndarray]
"""What a task returns: named arrays with no objects in them, which are stored without pickle."""

_SMALL = "__small__"  # one record of all small arrays, as each member costs more than their bytes
_SMALL_BYTES = 2**17


def file_names(function: Callable[..., Any], jobs: Sequence[tuple[Any, ...]]) -> list[str]:
    """Each job's file. An argument that jobs share is digested once."""
    tokens: dict[int, str] = {}
    for job in jobs:
        tokens |= {id(part): tokenize(part) for part in job if id(part) not in tokens}
    name = f"{function.__module__}.{function.__qualname__}"
    return [f"{tokenize(' '.join([name, *(tokens[id(p)] for p in job)]))}.npz" for job in jobs]


def save(path: Path, arrays: Arrays) -> None:
    """Write all or nothing. It does not wait for the disk, since `is_whole` notices a loss."""
    small = {name: array for name, array in arrays.items() if array.nbytes <= _SMALL_BYTES}
    # A large array leaves an empty field, which keeps its place in the order.
    fields = [(n, a.dtype, a.shape if n in small else (0,)) for n, a in arrays.items()]
    record = np.zeros((), fields)
    for name, array in small.items():
        record[name] = array
    members = {_SMALL: record} | {name: arrays[name] for name in arrays if name not in small}
    with (
        replacing(path, synced=False) as target,
        zipfile.ZipFile(target, "w", compresslevel=1) as archive,
    ):
        for name, array in members.items():
            # Labels shrink a hundredfold, and measured values hardly at all.
            is_exact = array.dtype.kind in "biu"
            archive.compression = zipfile.ZIP_DEFLATED if is_exact else zipfile.ZIP_STORED
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def load(path: Path, wanted: Callable[[str], bool]) -> dict[str, np.ndarray]:
    """The arrays whose names are wanted."""
    with np.load(path, allow_pickle=False) as stored:
        record = stored[_SMALL]
        names = filter(wanted, record.dtype.names)
        return {name: stored[name] if name in stored else record[name].copy() for name in names}


def is_whole(path: Path) -> bool:
    """Whether it is there and undamaged."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None and f"{_SMALL}.npy" in archive.namelist()
    except (OSError, EOFError, zipfile.BadZipFile, zlib.error):
        return False
