"""Sharing among the workers what is in memory: the steps of a lone task, or an array's rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import islice
from typing import TypeVar

from napari_stx.model.tasks import Arrays, run_tasks
from napari_stx.model.threads import thread_limit
from napari_stx.model.work import (
    Work,
    check_cancelled,
    current,
    note,
    progress,
    record,
    track,
    warn,
)

Item = TypeVar("Item")
Result = TypeVar("Result")


def runs(count: int, length: int) -> list[slice]:
    """`count` rows in runs of at most this length."""
    length = max(length, 1)
    return [slice(start, min(start + length, count)) for start in range(0, count, length)]


def side_by_side(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    label: str = "",
    task_bytes: float = 0,
) -> list[Result]:
    """``[function(item) for item in items]``, on this process's threads.

    Unlike a task, `function` may be a closure, fill a shared array and return anything. It may
    warn, record and be cancelled as in a plain loop, but its results are not checkpointed. With no
    `label` there is no progress.
    """
    work, given = current(), list(items)
    if work.workers < 2 or len(given) < 2:  # threads take longer to start than a small item
        results = []
        with thread_limit(1):
            for item in track(given, label) if label else given:
                check_cancelled()
                results.append(function(item))
        return results
    done: dict[int, tuple[Result, Work]] = {}

    def task(index: int) -> Arrays:
        with replace(current()).active() as own:
            done[index] = function(given[index]), own
        return {}

    jobs = [(index,) for index in range(len(given))]
    with replace(work, scheduler=None, on_progress=work.on_progress if label else None).active():
        run_tasks(task, jobs, label, task_bytes=task_bytes, checkpoint=False)
    for _, (_, own) in sorted(done.items()):
        for message in own.warnings:
            warn(message)
        for check in own.checks:
            note(check)
        record(**own.measured)
    return [done[index][0] for index in range(len(given))]


def first_found(
    function: Callable[[Item], Result | None], items: Iterable[Item], count: int, label: str
) -> list[Result]:
    """The first `count` results that are not None. No more items are tried than in a plain loop."""
    found: list[Result] = []
    rest = iter(items)
    while some := list(islice(rest, count - len(found))):
        progress(label, len(found), count)
        found += (one for one in side_by_side(function, some) if one is not None)
    return found
