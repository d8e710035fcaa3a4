"""Permutation tests within samples. A seed gives the same draws for any number of workers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from napari_stx.model.tasks import run_tasks

_PER_TASK = 10


def permutation_pvalue(extreme: np.ndarray, permutations: int) -> np.ndarray:
    """The p-value, given how many shuffles were at least as extreme in a tail named beforehand."""
    return (extreme + 1) / (permutations + 1)


def shuffle_within(members: Sequence[np.ndarray], rng: np.random.Generator) -> np.ndarray:
    """A permutation of the cells that keeps each in its sample, given each sample's cells."""
    order = np.empty(sum(map(len, members)), np.intp)
    for cells in members:
        order[cells] = rng.permutation(cells)
    return order


def null_distribution(
    statistic: Callable[..., np.ndarray],
    arguments: tuple[Any, ...],
    members: Sequence[np.ndarray],
    permutations: int,
    seed: int,
) -> list[np.ndarray]:
    """``statistic(order, *arguments)`` for each shuffle, in batches of (shuffles, ...)."""
    draws = range(permutations)
    jobs = [
        (statistic, arguments, members, seed, draws[i:][:_PER_TASK]) for i in draws[::_PER_TASK]
    ]
    return [part["values"] for part in run_tasks(_batch, jobs, "Shuffling cells", checkpoint=False)]


def _batch(
    statistic: Callable[..., np.ndarray],
    arguments: tuple[Any, ...],
    members: Sequence[np.ndarray],
    seed: int,
    draws: range,
) -> dict[str, np.ndarray]:
    orders = (shuffle_within(members, np.random.default_rng([seed, draw])) for draw in draws)
    return {"values": np.array([statistic(order, *arguments) for order in orders])}
