"""Faults in a set of images that are found before any long work."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from napari_stx.io.layout import Entry, is_excluded
from napari_stx.io.raw.names import role_of
from napari_stx.io.summary import some
from napari_stx.model.checks import Check
from napari_stx.model.errors import InputError

Key = tuple[str, str, str]
"""A tile, a round and a channel."""


def refuse_damaged(entries: Iterable[Entry]) -> None:
    """Refuse the files that could not be read."""
    notes = list({entry.file: entry.note for entry in entries if entry.role == "missing"}.values())
    if notes:
        more = f" {len(notes) - 1} more are listed by `napari-stx inspect`." * (len(notes) > 1)
        raise InputError(notes[0] + more)


def refuse_twins(root: Path, stacks: Mapping[Key, Sequence[Entry]]) -> None:
    """Refuse two files for one place."""
    for (tile, round_, channel), entries in stacks.items():
        first: dict[str, Entry] = {}
        for entry in entries:
            if (other := first.setdefault(entry.z, entry)) is not entry:
                raise InputError(
                    f"{root / other.file} and {entry.file} both seem to be tile {tile}, round "
                    f"{round_}, {channel}: correct the layout, or leave one out with --exclude."
                )


def unused(entries: Sequence[Entry]) -> list[Check]:
    """Name the images that are not used: apart, those that may hold molecules."""
    files: dict[bool, dict[str, list[str]]] = {False: {}, True: {}}
    for entry in entries:
        if entry.role == "ignore":
            place = f"tile {entry.tile}, round {entry.round}, {entry.channel}"
            spare = entry.spare and not entry.excluded
            files[spare].setdefault(entry.note, []).append(entry.file or place)
    findings = []
    for spare, by_note in files.items():
        reasons = [f"{some([*dict.fromkeys(names)], 3)} ({why})" for why, names in by_note.items()]
        if reasons:
            message = f"Not used: {some(reasons, 6, '; ')}."
            findings.append(Check("unused_images", "passed" if spare else "not measured", message))
    lost = [e.file for e in entries if _may_hold_spots(e)]
    if lost and not any(entry.role == "signal" for entry in entries):
        message = (
            f"No image of spots is left to decode, since {some([*dict.fromkeys(lost)], 3)} could "
            "not be placed: name the files alike, as in fov1_round1_Cy5.tif, or leave them out "
            "with --exclude."
        )
        findings.append(Check("unused_images", "stopped", message))
    return findings or [Check("unused_images", "passed", "Every image is used.")]


def _may_hold_spots(entry: Entry) -> bool:
    """Whether an image was set aside for its name or shape, and not for what it shows."""
    aside = entry.role == "ignore" and not (entry.spare or entry.excluded)
    return aside and role_of(entry.channel or Path(entry.file).name) == "signal"


def find_missing(
    entries: Sequence[Entry], expected: Collection[tuple[str, str]], exclude: Sequence[str]
) -> list[Entry]:
    """An entry for each expected round and channel that a tile lacks without excuse."""
    files = {(e.tile, e.round, e.channel): e.file for e in entries if e.used or e.excluded}
    tiles = dict.fromkeys(entry.tile for entry in entries if entry.used)
    missing: list[Entry] = []
    for tile in tiles:
        for round_, channel in expected:
            if (tile, round_, channel) in files or (tile, round_, "") in files:
                continue
            if ("1", round_, "") in files and "1" not in tiles:  # A damaged file of many tiles.
                continue
            name = _likely_name((tile, round_, channel), files) if len(missing) < 200 else ""
            entry = Entry(name, "", tile, round_, channel, role="missing", note="not found")
            if is_excluded(entry, exclude):
                entry.role, entry.note, entry.excluded = "ignore", "excluded", True
            missing.append(entry)
    return missing


def refuse_missing(root: Path, missing: Sequence[Entry], entries: Sequence[Entry]) -> None:
    """Refuse to go on without these of the `entries`."""
    absent = [entry for entry in missing if not entry.excluded]
    if absent:
        first = absent[0]
        place = f"tile={first.tile} round={first.round} channel={first.channel}"
        more = f", with {len(absent) - 1} more" * (len(absent) > 1)
        what = root / first.file if first.file else f"An image in {root}"
        # A place that holds all that are missing, and nothing else, spares a flag for each.
        axes = ("tile", "round", "channel")
        shared = {a: getattr(first, a) for a in axes if len({getattr(e, a) for e in absent}) == 1}
        spared = any(entry.used and shared.items() <= vars(entry).items() for entry in entries)
        whole = " ".join(f"{a}={value}" for a, value in shared.items() if more and not spared)
        raise InputError(
            f"{what} (tile {first.tile}, round {first.round}, {first.channel}) is missing{more}: "
            f'restore it, or go on without it by --exclude "{whole or first.file or place}".'
        )


def skipped_rounds(entries: Iterable[Entry]) -> list[str]:
    """A warning if the rounds' numbers skip just one, as when a folder was not copied."""
    numbers = {int(e.round) for e in entries if e.round.isdecimal() and len(e.round) < 4}
    absent = set(range(min(numbers), max(numbers))) - numbers if numbers else set()
    if len(absent) != 1 or len(numbers) < 3:
        return []
    return [f"There is no round {absent.pop()}: if it was imaged, add its files."]


def _likely_name(wanted: Key, files: Mapping[Key, str]) -> str:
    """The name that a missing file would have, by analogy with three that are there."""
    for key, file in files.items():
        differing = [axis for axis in range(3) if key[axis] != wanted[axis]]
        steps = [files.get((*key[:a], wanted[a], *key[a + 1 :])) for a in differing]  # type: ignore[arg-type]
        if len(differing) != 2 or None in steps:
            continue
        base = _words(file)
        edits = sorted(_edit(base, _words(str(step))) for step in steps if step != file)
        if len(edits) == 1 or (len(edits) == 2 and edits[0][1] <= edits[1][0]):
            for start, stop, words in reversed(edits):
                base[start:stop] = words
            return "" if "".join(base) in files.values() else "".join(base)
    return ""


def _words(name: str) -> list[str]:
    return re.findall(r"\d+|[^\W\d_]+|.", name)


def _edit(old: list[str], new: list[str]) -> tuple[int, int, list[str]]:
    """The span of `old` that differs, and what `new` has there."""
    start, end, most = 0, 0, min(len(old), len(new))
    while start < most and old[start] == new[start]:
        start += 1
    while end < most - start and old[-1 - end] == new[-1 - end]:
        end += 1
    return start, len(old) - end, new[start : len(new) - end]
