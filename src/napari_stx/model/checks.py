"""What a step found when it looked for trouble, and what it did about it.

A step that has evidence of trouble does the first of these that it can: `put_right`, `not_measured`
or `stop`, which are in `napari_stx.model.work`.
"""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from napari_stx.model.errors import InputError

Outcome = Literal["passed", "put right", "not measured", "stopped", "accepted"]
"""A check is "accepted" if it would have stopped the run, but the user said to go on."""


@dataclass(frozen=True)
class Remedy:
    """A change to the recipe that would mend what a check found. The dock offers it as a button."""

    label: str
    """The button's text: "Swap c0 and c3"."""
    parameters: Mapping[str, Any] = field(default_factory=dict)
    """Plain values, which are laid over those that the step has."""
    step: str = "open"


@dataclass(frozen=True)
class Check:
    """One finding."""

    name: str
    """The kind of trouble, by which a user accepts it: "code_order"."""
    outcome: Outcome
    message: str
    """The evidence and what was done, in plain sentences."""
    remedy: Remedy | None = None
    sample: str = ""
    """In a study, the sample that it concerns."""

    def __post_init__(self) -> None:
        if isinstance(self.remedy, Mapping):  # as it is read from JSON
            object.__setattr__(self, "remedy", Remedy(**self.remedy))

    def __str__(self) -> str:
        return (
            f"{self.sample}: " * bool(self.sample) + f"{self.outcome.capitalize()}. {self.message}"
        )


class CheckFailed(InputError):
    """A check has stopped the run. `check` holds the evidence and the remedy."""

    def __init__(self, check: Check) -> None:
        super().__init__(check)
        self.check = check

    def __str__(self) -> str:
        check = self.check
        advice = f"{check.message} If you know better, go on with --accept {check.name}."
        if not check.sample:
            return advice
        alone = f"For this sample alone, add --sample {shlex.quote(check.sample)}."
        return f"{check.sample}: {advice} {alone}"
