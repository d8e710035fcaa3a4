"""Running one function over many tiles or chunks under dask, with checkpoints."""

from __future__ import annotations

import json
import queue
import sys
import threading
from collections.abc import Callable, Container, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import dask.threaded
import numpy as np

from napari_stx.model import checkpoints
from napari_stx.model.checkpoints import Arrays as Arrays
from napari_stx.model.checks import Check
from napari_stx.model.errors import InputError
from napari_stx.model.resources import reuse_freed_memory
from napari_stx.model.threads import thread_limit
from napari_stx.model.work import Work, check_cancelled, current, note, progress, warn

_BASE_BYTES = 400 * 2**20  # the interpreter and its libraries
_REMARKS = "__remarks__"  # the array that carries what a task recorded and warned of


class Outputs:
    """The tasks' results in order. Checkpointed ones are read from disk at each look-up."""

    def __init__(self, items: Sequence[Arrays | Path]) -> None:
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> Arrays:
        return _read(self._items[index], lambda name: name != _REMARKS)

    def named(self, index: int, names: Container[str]) -> Arrays:
        """Some of one result's arrays. The others are not read."""
        return _read(self._items[index], names.__contains__)

    def only(self, index: int) -> Outputs:
        """One result, still unread, to hand to a later task."""
        return Outputs([self._items[index]])

    def __iter__(self) -> Iterator[Arrays]:
        return (self[index] for index in range(len(self)))


def chunk_side(bytes_per_pixel: float, *, largest: int = 1024) -> int:
    """The side of the largest chunk of which two fit in the memory allowed.

    It does not depend on the number of workers, so neither do results.
    """
    side = largest
    while side > 128 and 2 * side**2 * bytes_per_pixel > current().memory - _BASE_BYTES:
        side //= 2
    return side


def run_tasks(
    function: Callable[..., Arrays],
    jobs: Sequence[tuple[Any, ...]],
    label: str,
    *,
    task_bytes: float = 0,
    checkpoint: bool = True,
) -> Outputs:
    """Call ``function(*job)`` for each job, in parallel, with progress and cancellation.

    `function` lives at the top of a module and depends on its arguments alone: in a project, a job
    that has run before with equal arguments is not run again. So pass a job only what it needs (a
    `Tile`, not the `Experiment`). `task_bytes`, the peak memory of one call, limits how many run at
    once. Tasks may `warn`, and what they `record` under a name becomes a list in the jobs' order,
    wherever and whenever they ran.

    Returns
    -------
    Outputs
        Each job's arrays by name, in order.

    Examples
    --------
    >>> import napari_stx as stx
    >>> def square(x):
    ...     return {"square": x**2}
    >>> [int(one["square"]) for one in stx.run_tasks(square, [(2,), (3,)], "Squaring")]
    [4, 9]
    """
    work = current()
    paths: list[Path | None] = [None] * len(jobs)
    if checkpoint and work.checkpoints:
        paths = [work.checkpoints / name for name in checkpoints.file_names(function, jobs)]
        work.checkpoints_used.update(path for path in paths if path)
    results: dict[int, Arrays | Path] = {
        i: path for i, path in enumerate(paths) if path and checkpoints.is_whole(path)
    }
    calls: dict[int, Call] = {
        i: partial(_run_one, function, job, paths[i])
        for i, job in enumerate(jobs)
        if i not in results
    }

    def finished(index: int, result: Arrays | Path) -> None:
        results[index] = result
        progress(label, len(results), len(jobs))

    progress(label, len(results), len(jobs))
    if calls and work.scheduler:
        _on_cluster(calls, work, finished)
    elif calls:
        fitting = (work.memory - _BASE_BYTES) // max(task_bytes, 1)
        _on_threads(calls, int(max(1, min(work.workers, fitting))), work, finished)
    ordered = [results[i] for i in range(len(jobs))]
    _repeat_remarks(ordered, work)
    return Outputs(ordered)


def _read(result: Arrays | Path, wanted: Callable[[str], bool]) -> Arrays:
    if isinstance(result, Path):
        return checkpoints.load(result, wanted)
    return {name: array for name, array in result.items() if wanted(name)}


def _repeat_remarks(results: Sequence[Arrays | Path], work: Work) -> None:
    measured: dict[str, list[Any]] = {}
    for result in results:
        remarks = str(_read(result, _REMARKS.__eq__).get(_REMARKS, "[[], {}, []]"))
        warnings, values, checks = json.loads(remarks)
        for message in warnings:
            warn(message)
        for check in checks:
            note(Check(**check))
        for name, value in values.items():
            measured.setdefault(name, []).append(value)
    work.measured.update(measured)


Call = Callable[[], Arrays | Path]
Finished = Callable[[int, Arrays | Path], None]


def _run_one(
    function: Callable[..., Arrays], job: tuple[Any, ...], path: Path | None
) -> Arrays | Path:
    with replace(current()).active() as own:
        result = {name: np.asarray(value) for name, value in function(*job).items()}
    if own.warnings or own.measured or own.checks:
        result[_REMARKS] = np.array(
            json.dumps([own.warnings, own.measured, [*map(asdict, own.checks)]])
        )
    if path is None:
        return result
    checkpoints.save(path, result)
    return path


def _on_threads(calls: dict[int, Call], workers: int, work: Work, finished: Finished) -> None:
    # Tasks hear of cancellation, but show no progress. Only a lone one has workers of its own.
    each = work.workers if len(calls) == 1 else 1
    inner = replace(work, workers=each, checkpoints=None, on_progress=None)
    lock = threading.Lock()

    def task(index: int) -> None:
        with inner.active():
            check_cancelled()
            result = calls[index]()
        with lock, work.active():
            finished(index, result)

    graph = {f"task-{index:09d}": (partial(task, index),) for index in calls}
    # Leaving the block waits for running tasks, so none writes after an error or a cancel.
    with thread_limit(each), ThreadPoolExecutor(workers) as pool:
        # No callbacks: napari's are process-wide, and its cache would skip tasks of the same name.
        dask.threaded.get(graph, list(graph), pool=pool, chunksize=1, callbacks=())


def _on_cluster(calls: dict[int, Call], work: Work, finished: Finished) -> None:
    address = work.scheduler
    alone = partial(_alone, accepted=list(work.accepted), overviews=work.overviews)
    try:
        from distributed import Client
    except ImportError:
        raise InputError(
            "A scheduler needs dask.distributed: install it with `pip install distributed`."
        ) from None
    try:
        client = Client(address, set_as_default=False, timeout=10)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No dask scheduler answers at {address}: start one, or check the address."
        ) from error
    with client:
        futures = client.map(alone, list(calls.values()), pure=False)
        ended: queue.SimpleQueue[Any] = queue.SimpleQueue()
        pending = dict(zip(futures, calls, strict=True))
        for future in futures:
            future.add_done_callback(ended.put)
        while pending:
            check_cancelled()
            with suppress(queue.Empty):
                future = ended.get(timeout=0.5)
                finished(pending.pop(future), future.result())


def _alone(call: Call, **passed: Any) -> Arrays | Path:
    import distributed

    reuse_freed_memory()
    on_wait = partial(distributed.print, file=sys.stderr)  # which the client prints too
    with Work(workers=1, on_wait=on_wait, **passed).active():
        return call()
