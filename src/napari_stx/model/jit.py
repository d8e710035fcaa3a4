"""Compiling with numba, also where neither the install nor the home folder can be written."""

from __future__ import annotations

import atexit
import functools
import importlib
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from typing import Any

from napari_stx.model.work import waiting

_NOTICE = "Compiling for this computer, as on any first use. It may take a minute."
_NOTICE_SECONDS = 60
_ALWAYS: dict[str, Any] = {"no_cfunc_wrapper": True}  # which only calls from C need
_packages = {"napari_stx"}
"""Whose compiling is told of."""
_making = threading.Lock()


def kernel(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """``numba.njit(cache=True, nogil=True, **options)``, as ``@kernel`` or ``@kernel(...)``."""
    if function is None:
        return functools.partial(kernel, **options)
    return _Kernel(function, options)


class _Kernel:
    """Stands for numba's dispatcher, in Python and in other kernels, and makes it on first use.

    So a method can be listed or planned without importing numba.
    """

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        functools.update_wrapper(self, function)
        self.py_func, self.targetoptions = function, options

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.dispatcher(*arguments, **keywords)

    @property
    def _numba_type_(self) -> Any:
        return self._helper._numba_type_

    @functools.cached_property
    def dispatcher(self) -> Any:
        made = self._compiler(nogil=True)
        made._cache = _quick_cache()(self.py_func)
        return vars(self).setdefault("dispatcher", made)  # another thread may have been first

    @functools.cached_property
    def _helper(self) -> Any:
        """What another kernel calls. Inlined, it gives the same last digits from the cache."""
        return self._compiler(forceinline=True, no_cpython_wrapper=True)

    def _compiler(self, **options: Any) -> Any:
        with _making:
            _set_up()
            import numba

            return numba.njit(**self.targetoptions | options | _ALWAYS)(self.py_func)


def import_compiling(name: str) -> Any:
    """Import a library that compiles with numba, as napari does."""
    _set_up()
    _packages.add(name.partition(".")[0])
    return importlib.import_module(name)


@functools.cache
def _set_up() -> None:
    _ensure_cache()
    _tell_of_compiling()


@functools.cache
def _quick_cache() -> type:
    """numba's cache on disk, which loads machine code without first loading the whole compiler.

    That takes a third of a second, as it brings in SciPy's linear algebra.
    """
    import numba.cpython.hashing  # noqa: F401 (it gives symbols that machine code may name)
    from numba.core.caching import FunctionCache
    from numba.core.runtime import rtsys

    class QuickCache(FunctionCache):
        def load_overload(self, sig: Any, target_context: Any) -> Any:
            rtsys.initialize(target_context)
            with self._guard_against_spurious_io_errors():
                return self._load_overload(sig, target_context)

    return QuickCache


def _tell_of_compiling() -> None:
    """numba sends this event only for what it has not found in its cache."""
    from numba.core import event

    class Teller(event.Listener):
        told = -float("inf")

        def on_start(self, started: Any) -> None:
            package = str(started.data["dispatcher"].py_func.__module__).partition(".")[0]
            if package in _packages and time.monotonic() > self.told + _NOTICE_SECONDS:
                self.told = time.monotonic()
                waiting(_NOTICE)

        def on_end(self, ended: Any) -> None:
            pass

    event.register("numba:compile", Teller())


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
