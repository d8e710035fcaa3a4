"""Keeping the libraries' own threads within the number of workers.

Their pools belong to the whole process, so the lowest limit that any thread holds counts.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from threadpoolctl import ThreadpoolController

_WITH_POOLS = ("numpy", "scipy.linalg", "cv2", "pyarrow")
_lock = threading.Lock()
_limits: list[int] = []
_pools: dict[str, tuple[Callable[[int], Any], int]] = {}
"""By library: how to set its number of threads, and what that was before any limit."""
_applied: tuple[int, tuple[str, ...]] = 0, ()
_searched: tuple[str, ...] = ()
_blas: list[Any] = []


@contextmanager
def thread_limit(count: int) -> Iterator[None]:
    """A block in which BLAS, OpenCV and Arrow each use at most `count` threads."""
    with _lock:
        _limits.append(count)
        _apply()
    try:
        yield
    finally:
        with _lock:
            _limits.remove(count)
            _apply()


def _apply() -> None:
    global _applied
    limit, loaded = min(_limits, default=0), tuple(filter(sys.modules.get, _WITH_POOLS))
    if (limit, loaded) == _applied:
        return
    for name, read, write in _find_pools(loaded) if limit else ():
        _pools.setdefault(name, (write, read()))
    for write, usual in _pools.values():
        write(min(limit or usual, usual))
    if not limit:
        _pools.clear()
    _applied = limit, loaded


def _find_pools(loaded: tuple[str, ...]) -> Iterator[tuple[str, Any, Any]]:
    global _searched
    if loaded != _searched:  # which takes longer than a small task does
        _blas[:], _searched = ThreadpoolController().select(user_api="blas").lib_controllers, loaded
    for library in _blas:
        yield library.filepath, library.get_num_threads, library.set_num_threads
    if "cv2" in loaded:
        import cv2

        yield "cv2", cv2.getNumThreads, cv2.setNumThreads
    if "pyarrow" in loaded:
        import pyarrow

        yield "pyarrow", pyarrow.cpu_count, pyarrow.set_cpu_count
