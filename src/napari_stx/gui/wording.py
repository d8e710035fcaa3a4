"""What steps say, in the dock's terms where they speak of the command line."""

from __future__ import annotations

import re

from napari_stx.pipeline.records import Record
from napari_stx.pipeline.steps import OPEN
from napari_stx.report.summary import OUTCOMES

_COMMANDS = {"`napari-stx relink`": "Project > Relink the data", "`napari-stx run`": "Run"}
_RUN_IT = "Run the step, and it offers the ways to go on."


def for_dock(message: str) -> str:
    """A message that names fields and menus where it named flags and commands."""

    def field(flag: re.Match[str]) -> str:
        name = flag[1].replace("-", "_")
        known = name in OPEN.parameters or f"{name}_um" in OPEN.parameters
        return f"“{name.removesuffix('_um').replace('_', ' ').capitalize()}”" if known else flag[0]

    message = re.sub(r"If you know better, go on with --accept \w+\..*", _RUN_IT, message)
    for command, entry in _COMMANDS.items():
        message = message.replace(command, entry)
    return re.sub(r"(?<!\S)--([a-z][a-z-]+)", field, message)


def troubles(record: Record | None) -> list[str]:
    """A line for each finding that did not pass, the gravest first, and for each warning."""
    lines = [
        f"{title}{f' in {check.sample}' * bool(check.sample)}: {check.message}"
        for outcome, (title, _) in OUTCOMES.items()
        for check in (record.checks if record else ())
        if check.outcome == outcome != "passed"
    ]
    return [f"⚠ {for_dock(line)}" for line in (*lines, *(record.warnings if record else ()))]
