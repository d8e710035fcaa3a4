"""Compiling with numba, also where neither the install nor the home folder can be written."""

from __future__ import annotations

import atexit
import functools
import os
import shutil
import tempfile
from collections.abc import Callable
from typing import Any

import numba


def kernel(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """``numba.njit(cache=True, nogil=True, **options)``, as ``@kernel`` or ``@kernel(...)``."""
    if function is None:
        return functools.partial(kernel, **options)
    ensure_cache()
    return numba.njit(cache=True, nogil=True, **options)(function)


@functools.cache
def ensure_cache() -> None:
    """Give numba a cache that lasts as long as this process, if it can write to no other.

    Without one, any module that asks for a cache fails on import, so call this before importing
    scanpy, umap or napari too. Set NUMBA_CACHE_DIR to keep compiled code between runs.
    """
    try:
        numba.njit(cache=True)(lambda: None)
    except RuntimeError:
        # A fresh private folder, because numba runs whatever it finds in its cache.
        folder = tempfile.mkdtemp(prefix="napari-stx-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        os.environ["NUMBA_CACHE_DIR"] = folder
        numba.config.reload_config()  # type: ignore[attr-defined]
