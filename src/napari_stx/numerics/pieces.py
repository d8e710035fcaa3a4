"""Sharing out work on arrays that are in memory, and too large to be sent to a cluster."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeVar

from napari_stx.model.tasks import Arrays, run_tasks
from napari_stx.model.threads import thread_limit
from napari_stx.model.work import check_cancelled, current, track

Piece = TypeVar("Piece")
Answer = TypeVar("Answer")


def runs(count: int, length: int) -> list[slice]:
    """`count` rows in runs of at most this length."""
    length = max(length, 1)
    return [slice(start, min(start + length, count)) for start in range(0, count, length)]


def on_threads(
    function: Callable[[Piece], Answer],
    pieces: Iterable[Piece],
    label: str = "",
    task_bytes: float = 0,
) -> list[Answer]:
    """The function of each piece, from `run_tasks` on this machine. It may fill a shared array.

    It must record nothing. With no `label` there is no progress.
    """
    jobs, answers = list(enumerate(pieces)), dict[int, Answer]()
    if len(jobs) == 1 or current().workers == 1:  # Threads take longer to start than a small piece.
        with thread_limit(1):
            return [
                _checked(function, piece) for _, piece in (track(jobs, label) if label else jobs)
            ]

    def task(index: int, piece: Piece) -> Arrays:
        answers[index] = function(piece)
        return {}

    work = current()
    with replace(work, scheduler=None, on_progress=work.on_progress if label else None).active():
        run_tasks(task, jobs, label, task_bytes=task_bytes, checkpoint=False)
    return [answers[index] for index, _ in jobs]


def _checked(function: Callable[[Piece], Answer], piece: Piece) -> Answer:
    check_cancelled()
    return function(piece)
