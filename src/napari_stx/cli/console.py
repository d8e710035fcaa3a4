"""Progress bars, and a line for each step."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from tqdm import tqdm

from napari_stx.model.work import Work
from napari_stx.pipeline.plan import Planned

_BAR = "{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}]"


class Console:
    """Steps go to standard output, and bars to standard error."""

    def __init__(self) -> None:
        self.failed: set[str] = set()
        """The samples of which a step has failed."""
        self._bar: Any = None
        self._label = ""
        self._running = ""
        self._warned: set[tuple[str, str]] = set()
        self._told: set[tuple[str, str, str]] = set()
        self._lock = threading.Lock()

    @contextmanager
    def watching(self, work: Work) -> Iterator[Work]:
        """Show the progress of what runs in the block."""
        try:
            with replace(work, on_progress=self._progress, on_wait=self._say).active() as watched:
                yield watched
        finally:
            self._close()

    def step(self, step: Planned) -> None:
        """Print how a step ended."""
        self._close()
        ran, self._running = self._running == step.name, step.name * (step.state == "running")
        if step.state == "running" and step.message:
            self._warned.add((step.name, step.message))
            print(f"{step.name:9} Warning: {step.message}", flush=True)
        if step.state in ("running", "failed"):
            return
        record = step.record if step.state != "skipped" else None
        note = ""
        if record and step.stage != "open":
            note = f" [{record.method}, " + (f"{record.seconds:.1f} s]" if ran else "kept]")
        print(f"{step.name:9} {step.message}{note}")
        for check in record.checks if record else ():
            if check.outcome != "passed":
                print(f"{'':9} Check: {check}")
        for warning in record.warnings if record else ():
            if (step.name, warning) not in self._warned:
                print(f"{'':9} Warning: {warning}")

    def sample_step(self, sample: str, step: Planned) -> None:
        """Print how a sample's step ended, once. Its findings follow when all are joined."""
        (self.failed.add if step.state == "failed" else self.failed.discard)(sample)
        if step.state != "running" and (sample, step.name, step.message) not in self._told:
            self._told.add((sample, step.name, step.message))
            self._close()
            print(f"{step.name:9} {sample}: {step.message}", flush=True)

    def _progress(self, label: str, done: int, total: int) -> None:
        with self._lock:
            if self._bar is None or label != self._label or total != self._bar.total:
                self._close()
                self._label = label
                self._bar = tqdm(
                    desc=f"{self._running:9} {label}",
                    total=total,
                    initial=done,
                    leave=False,
                    bar_format=_BAR if total else "{desc} [{elapsed}]",
                    # A cluster's log gets a line now and then, not a flicker.
                    **({} if sys.stderr.isatty() else {"mininterval": 30, "delay": 5}),
                )
            self._bar.update(done - self._bar.n)

    def _say(self, reason: str) -> None:
        with self._lock:
            self._close()
            print(reason, file=sys.stderr, flush=True)

    def _close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
