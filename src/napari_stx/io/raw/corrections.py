"""Applying what the user corrected, excluded or put in another order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from natsort import natsorted

from napari_stx.io.formats import read_headers
from napari_stx.io.layout import EDITABLE, ROLES, Entry, is_excluded, matches
from napari_stx.io.options import Options
from napari_stx.io.raw.names import role_of
from napari_stx.io.raw.series import split
from napari_stx.model.errors import InputError


def _edits(entries: Sequence[Entry], options: Options) -> Iterator[tuple[Entry, Mapping[str, Any]]]:
    by_file = defaultdict(list)
    for entry in entries:
        by_file[entry.file].append(entry)
    for edit in options.layout:
        file = str(edit.get("file", ""))
        if set(edit) - {"file", "part", *EDITABLE} or edit.get("role", "ignore") not in ROLES:
            raise InputError(
                f"The layout has the correction {dict(edit)}: give a file and any of "
                f"{', '.join(EDITABLE)}, with a role among {', '.join(ROLES)}."
            )
        named = by_file.get(file) or [entry for entry in entries if matches(entry.file, file)]
        named = [entry for entry in named if edit.get("part", entry.part) == entry.part]
        if not named and edit.get("role") != "ignore":
            raise InputError(f"The layout corrects {file}, which is not there: remove that entry.")
        yield from ((entry, edit) for entry in named)


def relabel(root: Path, entries: list[Entry], options: Options) -> list[Entry]:
    """Apply exclusions and new labels, reading the surplus files that are now wanted."""
    wanted = {
        entry.file
        for entry, edit in _edits([*entries], options)
        if not entry.planes and entry.role == "ignore" and edit.get("role", "ignore") != "ignore"
    }
    entries = [entry for entry in entries if entry.file not in wanted]
    for file in sorted(wanted):
        entries += split(file, read_headers(root / file, file), options.axes)
    for entry, edit in _edits(entries, options):
        for name in set(edit) & {"tile", "round", "channel", "z"}:
            setattr(entry, name, str(edit[name]))
        if "channel" in edit:
            entry.aliases, entry.number = (), None
        if edit.get("role", "ignore") != "ignore" and entry.planes:
            entry.role, entry.note = "", ""
    known = next((entry for entry in entries if entry.used and entry.tile), Entry("", tile="1"))
    for entry in entries:
        if entry.used:
            entry.tile, entry.round = entry.tile or known.tile, entry.round or known.round or "1"
            entry.channel = entry.channel or Path(entry.file).stem
        if entry.role != "ignore" and is_excluded(entry, options.exclude):
            entry.role, entry.note, entry.excluded = "ignore", "excluded", True
    return entries


def apply_roles(entries: Sequence[Entry], options: Options) -> None:
    """Apply the roles of single files, which overrule those of their channels."""
    latest = {id(e): (e, edit["role"]) for e, edit in _edits(entries, options) if "role" in edit}
    for entry, role in latest.values():
        settled = entry.excluded or entry.role == role or not (entry.planes or role == "ignore")
        if not settled:
            entry.excluded = role == "ignore"
            entry.role, entry.note = role, "left out" * entry.excluded
    if options.rounds:
        rounds, _ = round_order([e for e in entries if e.used or e.excluded], options.rounds)
        for entry in entries:
            if entry.role == "signal" and entry.round not in rounds:
                entry.role, entry.note = "ignore", "not among the rounds"


def excluded_signal(entries: Sequence[Entry]) -> list[Entry]:
    """The entries that would be signal, had the user not left them out."""
    stains = {entry.channel for entry in entries if entry.used and entry.role != "signal"}
    return [
        entry
        for entry in entries
        if entry.excluded and entry.channel not in stains and role_of(entry.channel) == "signal"
    ]


def round_order(entries: Sequence[Entry], given: Sequence[str]) -> tuple[list[str], list[int]]:
    """The rounds in the codebook's order, and the codebook's rounds that were not imaged."""
    present = natsorted({entry.round for entry in entries})
    if not given:
        return present, []
    listed = [label.strip() for label in given]
    rounds = [label for label in listed if label != "-"]
    if not rounds or len(set(rounds)) < len(rounds) or not set(rounds) & set(present):
        raise InputError(
            f"--rounds '{','.join(given)}' does not fit: list some of {', '.join(present)}."
        )
    return rounds, [at for at, label in enumerate(listed) if label == "-"]
