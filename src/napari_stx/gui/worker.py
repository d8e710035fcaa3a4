"""Work off the GUI thread, whose answers come back on it."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from qtpy.QtCore import QObject, Qt, Signal, Slot

from napari_stx.gui.wording import for_dock
from napari_stx.model.errors import Cancelled, InputError

_log = logging.getLogger(__name__)


class _Relay(QObject):
    arrived = Signal(object)

    def __init__(self) -> None:
        super().__init__()
        self.arrived.connect(self._call, Qt.ConnectionType.QueuedConnection)

    @Slot(object)
    def _call(self, function: Callable[[], None]) -> None:
        function()


# One relay outlives every dock, so that no job ever signals a widget that is gone.
_relay = functools.cache(_Relay)


def explain(error: BaseException) -> str:
    """A sentence for the user. The traceback of a fault of ours goes to the log."""
    if isinstance(error, Cancelled):
        return "Cancelled. Finished work is kept, and Run resumes."
    if isinstance(error, InputError | OSError):
        return for_dock(str(error))
    _log.error("napari-stx failed", exc_info=error)
    return f"Unexpected {type(error).__name__}: {error}"


class SerialWorker:
    """One background thread. Its jobs run in order, and are answered on the GUI thread."""

    def __init__(self, on_error: Callable[[BaseException], None]) -> None:
        self.pending = 0
        self._on_error = on_error
        self._relay = _relay()
        self._pool = ThreadPoolExecutor(1, "napari-stx")
        self._latest: dict[Hashable, object] = {}

    def submit(
        self,
        job: Callable[[], Any],
        done: Callable[[Any], Any],
        *,
        key: Hashable = None,
        failed: Callable[[BaseException], Any] | None = None,
        must_run: bool = False,
    ) -> None:
        """Queue a job. A later one with the same key takes its place, and it goes unanswered.

        A `must_run` job is done even after `discard_pending`.
        """
        token = object()
        key = token if key is None else key
        self._latest[key] = token
        self.pending += 1

        def answer(callback: Callable[[Any], Any], value: Any) -> None:
            self.pending -= 1
            if self._latest.get(key) is token:
                del self._latest[key]
                callback(value)

        def work() -> None:
            try:
                outcome = done, job() if must_run or self._latest.get(key) is token else None
            except (Exception, Cancelled) as error:
                outcome = failed or self._on_error, error
            self._relay.arrived.emit(functools.partial(answer, *outcome))

        self._pool.submit(work)

    def on_gui_thread(self, callback: Callable[..., Any]) -> Callable[..., None]:
        """`callback`, made safe to call from a job. It falls silent after `discard_pending`."""
        latest = self._latest

        def deliver(*values: Any) -> None:
            if self._latest is latest:
                callback(*values)

        return lambda *values: self._relay.arrived.emit(functools.partial(deliver, *values))

    def discard_pending(self) -> None:
        """Skip the jobs that wait, and ignore whatever the running one says."""
        self._latest = {}
