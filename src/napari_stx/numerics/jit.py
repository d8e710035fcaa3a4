"""Compiling with numba, also where neither the install nor the home folder can be written."""

from __future__ import annotations

import atexit
import functools
import importlib
import os
import shutil
import tempfile
from collections.abc import Callable
from typing import Any


def kernel(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """``numba.njit(cache=True, nogil=True, **options)``, as ``@kernel`` or ``@kernel(...)``."""
    if function is None:
        return functools.partial(kernel, **options)
    return import_compiling("numba").njit(cache=True, nogil=True, **options)(function)


def import_compiling(name: str) -> Any:
    """Import a library that compiles with numba, as scanpy, umap and napari do."""
    _ensure_cache()
    return importlib.import_module(name)


@functools.cache
def _ensure_cache() -> None:
    """Give numba a cache that lasts as long as this process, if it can write to no other.

    Without one, any module that asks for a cache fails on import. Set NUMBA_CACHE_DIR to keep
    compiled code between runs.
    """
    import numba

    try:
        numba.njit(cache=True)(lambda: None)
    except RuntimeError:
        # A fresh private folder, because numba runs whatever it finds in its cache.
        folder = tempfile.mkdtemp(prefix="napari-stx-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        os.environ["NUMBA_CACHE_DIR"] = folder
        numba.config.reload_config()  # type: ignore[attr-defined]
