"""Permutation tests whose p-values can fall below 1 / (permutations + 1)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from napari_stx.model.errors import InputError
from napari_stx.model.jit import kernel
from napari_stx.model.parameters import Advanced
from napari_stx.model.tasks import run_tasks
from napari_stx.numerics.permutations import permutation_pvalue
from napari_stx.numerics.pvalues import fdr, pearson3_sf

NullDraws = Advanced[Annotated[int, Field(ge=19, le=100_000)]]

MOST_VALUES = 150_000_000
_PER_TASK = 25


@dataclass(frozen=True)
class PermutationTest:
    """Observed values against shuffled ones. NaN marks those that no shuffle changes."""

    expected: np.ndarray
    zscore: np.ndarray
    greater: np.ndarray
    """The p-value for a value above chance."""
    less: np.ndarray

    @property
    def two_sided(self) -> np.ndarray:
        """Twice the smaller p-value."""
        return np.minimum(2 * np.minimum(self.greater, self.less), 1)

    def columns(self, pvalue: np.ndarray) -> dict[str, np.ndarray]:
        """Those of a result's table, with the p-values of one of the tails."""
        return {"statistic": self.zscore, "pvalue": pvalue, "qvalue": fdr(pvalue)}


def observed_and_null(
    statistic: Callable[..., np.ndarray],
    arguments: tuple[Any, ...],
    groups: np.ndarray,
    permutations: int,
    seed: int,
) -> np.ndarray:
    """``statistic(order, *arguments)`` for the cells as they are, and then for each shuffle."""
    observed = statistic(np.arange(len(groups)), *arguments)
    check_size(observed.size, permutations)
    null = shuffled(statistic, arguments, groups, range(permutations), seed)
    return np.concatenate([observed[None], null])


def shuffled(
    statistic: Callable[..., np.ndarray],
    arguments: tuple[Any, ...],
    groups: np.ndarray,
    draws: range,
    seed: int,
) -> np.ndarray:
    """The statistic for each of these shuffles within groups, which may be many and small."""
    rows = np.argsort(groups, kind="stable")
    starts = np.searchsorted(groups[rows], groups[rows])
    jobs = [
        (statistic, arguments, rows, starts, seed, draws[i : i + _PER_TASK])
        for i in range(0, len(draws), _PER_TASK)
    ]
    parts = run_tasks(_batch, jobs, "Shuffling cells", checkpoint=False)
    return np.concatenate([part["values"] for part in parts])


def _batch(
    statistic: Callable[..., np.ndarray],
    arguments: tuple[Any, ...],
    rows: np.ndarray,
    starts: np.ndarray,
    seed: int,
    draws: range,
) -> dict[str, np.ndarray]:
    uniforms = (np.random.default_rng([seed, draw]).random(len(rows)) for draw in draws)
    orders = (_fisher_yates(rows, starts, uniform) for uniform in uniforms)
    return {"values": np.array([statistic(order, *arguments) for order in orders])}


@kernel
def _fisher_yates(rows: np.ndarray, starts: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    """A permutation within groups, from the rows in order of group and where each one's starts."""
    order = np.empty_like(rows)
    for k in range(len(rows)):
        other = rows[starts[k] + int(uniform[k] * (k - starts[k] + 1))]
        order[rows[k]] = order[other]
        order[other] = rows[k]
    return order


def check_size(values: int, permutations: int) -> None:
    """Refuse more shuffled values than memory should hold."""
    if values * permutations > MOST_VALUES:
        raise InputError(
            f"{permutations:,} permutations of {values:,} values are over the limit of "
            f"{MOST_VALUES:,}: ask for fewer permutations, types, steps or genes."
        )


def permutation_test(values: np.ndarray) -> PermutationTest:
    """Test the first row of (1 + permutations, tests) against the others.

    Shuffles alone give no p-value below 1 / (shuffles + 1), which hundreds of tests would drown.
    So a value beyond them all gets its p-value from a Pearson III curve with their moments.
    """
    observed, null = values[0].astype(float), values[1:]
    count, mean = len(null), null.mean(axis=0, dtype=float)
    tie = 1e-6 * abs(observed)
    m2, m3, above, below = np.zeros((4, *observed.shape))
    for row in null:
        deviation = row - mean
        m2 += deviation * deviation
        m3 += deviation * deviation * deviation
        above += row >= observed - tie
        below += row <= observed + tie
    varies = m2 > count * (1e-6 * mean) ** 2
    sd = np.sqrt(np.where(varies, m2, np.nan) / count)
    # An effect that was taken off in full would show as rounding error.
    zscore, skewness = np.round((observed - mean) / sd, 12) + 0.0, m3 / count / sd**3
    untested = np.isnan(observed) | ((above == count) & (below == count))
    tails = []
    for sign, extreme in ((1, above), (-1, below)):
        empirical = permutation_pvalue(extreme, count)
        # The skew is itself an estimate, so it is raised by its standard error.
        fitted = discrete_sf(sign * zscore, sign * skewness + np.sqrt(6 / count))
        tails.append(np.where(extreme == 0, np.fmin(empirical, fitted), empirical))
    return PermutationTest(mean, zscore, *np.where(untested, np.nan, tails))


def discrete_sf(zscore: np.ndarray, skewness: np.ndarray) -> np.ndarray:
    """`pearson3_sf` with a continuity correction: half a Poisson count's skew is half an event."""
    return pearson3_sf(zscore - np.maximum(skewness, 0) / 2, skewness)
