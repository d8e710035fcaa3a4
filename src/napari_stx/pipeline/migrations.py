"""Reading what earlier releases stored. The files themselves are left as they are."""

from __future__ import annotations

from pathlib import Path
from typing import Any

Entries = dict[str, dict[str, Any]]


def upgrade_record(record: dict[str, Any]) -> dict[str, Any]:
    """In format 1, ``code`` digested a stage's source, and every method was of version 1."""
    return {"format": 1, "method_version": "1"} | record


def upgrade_results(entries: Entries, folder: Path) -> Entries:
    """Give results of format 1 the parents and roles that their names and columns stood for."""
    for name, entry in entries.items():
        options = entry["options"]
        if "parent" in options:
            continue
        parents = [other for other in entries if name.startswith(f"{other}_")]
        options["parent"] = max(parents, key=len, default="")
        if options.pop("rgb", False):
            entry["kind"] = "RgbPicture"
    return entries
