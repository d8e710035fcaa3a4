"""How long work reports progress, records what it measured, and is cancelled.

Methods call the functions here; whoever runs them opens a `Work` to listen. With none open they
are silent, apart from warnings.
"""

from __future__ import annotations

import sys
import threading
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from dask.system import CPU_COUNT

from napari_stx.model.checks import Check, CheckFailed, Remedy
from napari_stx.model.errors import Cancelled
from napari_stx.model.resources import memory_limit
from napari_stx.model.threads import thread_limit

T = TypeVar("T")


@dataclass
class Work:
    """The resources that methods may use, and what they said while they ran.

    Examples
    --------
    >>> import napari_stx as stx
    >>> made = stx.simulate.experiment(128)
    >>> with stx.Work(workers=1).active() as work:
    ...     molecules = stx.matching_pursuit(made.images, made.codebook)
    >>> "spot_sigma_um" in work.measured
    True
    """

    workers: int = CPU_COUNT
    """How many cores to use."""
    memory: int = field(default_factory=lambda: memory_limit() // 2)
    """Bytes that all workers together may use."""
    scheduler: str | None = None
    """The address of a dask.distributed scheduler; None for this machine's threads."""
    checkpoints: Path | None = None
    on_progress: Callable[[str, int, int], None] | None = None
    """Called with a label, the steps done and the steps in all, from any thread."""
    cancel: threading.Event = field(default_factory=threading.Event)
    accepted: Collection[str] = ()
    """The names of the checks that must not stop the work."""
    on_wait: Callable[[str], None] | None = None
    """Told why nothing moves for now, from any thread. Without it, that goes to standard error."""
    overviews: Path | None = None
    """The folder in which to keep a small copy of each image that is read whole."""
    scratch: Path | None = None
    """A folder on whose disk large tables wait. Without one they stay in memory."""
    checks: list[Check] = field(default_factory=list, init=False)
    measured: dict[str, Any] = field(default_factory=dict, init=False)
    warnings: list[str] = field(default_factory=list, init=False)
    checkpoints_used: set[Path] = field(default_factory=set, init=False)

    @contextmanager
    def active(self) -> Iterator[Work]:
        """Listen to the methods that are called within the block."""
        token = _ACTIVE.set(self)
        try:
            with thread_limit(self.workers):
                yield self
        finally:
            _ACTIVE.reset(token)


_ACTIVE: ContextVar[Work | None] = ContextVar("work", default=None)


def current() -> Work:
    """The active work, or the defaults."""
    return _ACTIVE.get() or Work()


def check_cancelled() -> None:
    """Raise `Cancelled` if the user asked to stop. Call it between slow steps, in tasks too."""
    work = _ACTIVE.get()
    if work and work.cancel.is_set():
        raise Cancelled


def progress(label: str, done: int = 0, total: int = 0) -> None:
    """Report progress (a total of 0 is unknown), and stop if the user cancelled.

    Examples
    --------
    >>> import napari_stx as stx
    >>> with stx.Work(on_progress=print).active():
    ...     stx.progress("Fitting", 1, 4)
    Fitting 1 4
    """
    check_cancelled()
    work = _ACTIVE.get()
    if work and work.on_progress:
        work.on_progress(label, done, total)


def waiting(reason: str) -> None:
    """Say why nothing will move for a while. Unlike progress, it is heard from within a task."""
    work = _ACTIVE.get()
    if work and work.on_wait:
        work.on_wait(reason)
    else:
        print(reason, file=sys.stderr, flush=True)


def track(items: Collection[T], label: str) -> Iterator[T]:
    """Iterate with progress."""
    for done, item in enumerate(items):
        progress(label, done, len(items))
        yield item
    progress(label, len(items), len(items))


def record(**measured: Any) -> None:
    """Keep numbers, text or small arrays beside the result, for the user to see and override.

    Examples
    --------
    >>> import napari_stx as stx
    >>> with stx.Work().active() as work:
    ...     stx.record(radius_um=2.5)
    >>> work.measured
    {'radius_um': 2.5}
    """
    current().measured.update({name: _plain(value) for name, value in measured.items()})


def warn(message: str) -> None:
    """Tell the user, in plain words, of something that leaves the numbers right.

    Examples
    --------
    >>> import napari_stx as stx
    >>> with stx.Work().active() as work:
    ...     stx.warn("Round 3 is dim.")
    >>> work.warnings
    ['Round 3 is dim.']
    """
    work = _ACTIVE.get()
    if work is None:
        warnings.warn(message, stacklevel=2)
    elif message not in work.warnings:
        work.warnings.append(message)


def passed(name: str, message: str) -> None:
    """Note that a check found no trouble, with what it measured."""
    note(Check(name, "passed", message))


def put_right(name: str, message: str) -> None:
    """Say what was wrong with the input, and how it has been mended.

    Examples
    --------
    >>> import napari_stx as stx
    >>> with stx.Work().active() as work:
    ...     stx.put_right("mirrored", "Cy5 was mirrored, and is flipped back.")
    >>> print(work.checks[0])
    Put right. Cy5 was mirrored, and is flipped back.
    """
    note(Check(name, "put right", message))


def not_measured(name: str, message: str) -> None:
    """Say what has been left out, or marked as missing, because it could not be measured.

    Examples
    --------
    >>> import napari_stx as stx
    >>> with stx.Work().active() as work:
    ...     stx.not_measured("focus", "Tile 3 is blurred, and is left out.")
    >>> work.checks[0].outcome
    'not measured'
    """
    note(Check(name, "not measured", message))


def stop(name: str, message: str, remedy: Remedy | None = None) -> None:
    """Raise `CheckFailed` with the evidence and the remedy, unless the user accepts this check.

    Examples
    --------
    >>> import napari_stx as stx
    >>> with stx.Work(accepted=["depth"]).active() as work:
    ...     stx.stop("depth", "Most cells have no counts: check the masks.")
    >>> work.checks[0].outcome
    'accepted'
    """
    if name not in current().accepted:
        raise CheckFailed(Check(name, "stopped", message, remedy))
    note(Check(name, "accepted", message, remedy))


def note(check: Check) -> None:
    """Keep a finding with the active work. With none, trouble becomes one of Python's warnings."""
    work = _ACTIVE.get()
    if work is None and check.outcome != "passed":
        warnings.warn(str(check), stacklevel=3)
    elif work and check not in work.checks:
        work.checks.append(check)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
