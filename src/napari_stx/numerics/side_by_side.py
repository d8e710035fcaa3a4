"""Sharing the steps of one task among the workers, when it has them to itself."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeVar

from napari_stx.model.tasks import Arrays, run_tasks
from napari_stx.model.work import current

Item = TypeVar("Item")
Result = TypeVar("Result")


def side_by_side(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """``[function(item) for item in items]``, on this process's threads.

    Unlike a task, `function` may be a closure and return anything. Nothing is kept or shown of it,
    so it must not warn or record.
    """
    work, given = current(), list(items)
    if work.workers < 2 or len(given) < 2:
        return [function(item) for item in given]
    results: dict[int, Result] = {}

    def task(index: int) -> Arrays:
        results[index] = function(given[index])
        return {}

    with replace(work, scheduler=None, on_progress=None).active():
        run_tasks(task, [(index,) for index in range(len(given))], "", checkpoint=False)
    return [results[index] for index in range(len(given))]
