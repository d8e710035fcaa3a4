"""Settings for a process that runs one command. They are made before any library is loaded."""

from __future__ import annotations

import argparse
import atexit
import gc
import os
from collections.abc import Sequence

_THREADS = (
    *("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"),
    *("NUMBA_NUM_THREADS", "DASK_NUM_WORKERS", "ZARR_THREADING__MAX_WORKERS"),
)


def tune(arguments: Sequence[str]) -> None:
    """Keep every library within ``--workers``, and spare the time that garbage collection takes."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--workers", nargs="?")
    workers = parser.parse_known_args(arguments)[0].workers or ""
    for name in _THREADS if workers.isdecimal() and int(workers) > 0 else ():
        os.environ.setdefault(name, str(min(int(workers), os.cpu_count() or 1)))
    # Or OpenBLAS's idle threads spin for a tenth of a second after each call, on a worker's core.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "18")
    # Imports make half a million objects that all stay.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
