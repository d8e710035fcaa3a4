"""The QC summary in the words and the order that the dock and the report share."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import pandas as pd

from napari_stx.pipeline.plan import Planned

OUTCOMES = {
    "stopped": ("Stopped", "error"),
    "failed": ("Failed", "error"),
    "accepted": ("Accepted", "error"),
    "not measured": ("Left out", "warning"),
    "put right": ("Put right", "warning"),
    "out of date": ("Out of date", "warning"),
    "not checked": ("Not checked", "warning"),
    "warning": ("To note", "quiet"),
    "passed": ("Passed", "good"),
}
"""The title and the tone of each outcome, the gravest first."""

_CAVEATS = {"accepted": "check accepted", "not measured": "part left out", "put right": "put right"}


@dataclass(frozen=True)
class Findings:
    """Those of one sample that have one outcome."""

    title: str
    tone: str
    lines: list[str]


def state_of(step: Planned) -> tuple[str, str]:
    """A step's state and its tone. It is plainly "done" only if all its checks passed."""
    if step.stopped:
        return "stopped", "error"
    if step.record and step.state == "done":
        for outcome, text in _CAVEATS.items():
            if any(check.outcome == outcome for check in step.record.checks):
                return text, OUTCOMES[outcome][1]
        if step.record.format == 1 and step.stage != "analyse":
            return "not checked", "warning"
    tones = {"done": "good", "running": "busy", "out of date": "warning", "failed": "error"}
    return step.state, tones.get(step.state, "quiet")


def by_sample(qc: pd.DataFrame) -> dict[str, list[Findings]]:
    """`Project.qc` under a heading for each sample. A lone sample's heading is ""."""
    whole = "All samples together" if (qc["sample"] != "").any() else ""
    return {
        str(sample or whole): list(_by_outcome(rows))
        for sample, rows in qc.groupby("sample", sort=False)
    }


def _by_outcome(rows: pd.DataFrame) -> Iterator[Findings]:
    for outcome, (title, tone) in OUTCOMES.items():
        found = rows.loc[rows["outcome"] == outcome, ["step", "check", "message"]].to_numpy()
        if len(found):
            lines = [f"{step}{f', {check}' * bool(check)}: {text}" for step, check, text in found]
            yield Findings(f"{title} ({len(lines)})", tone, lines)
