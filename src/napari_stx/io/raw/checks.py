"""Faults in a set of images that are found before any long work."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from napari_stx.io.layout import Entry, is_excluded
from napari_stx.model.errors import InputError

Key = tuple[str, str, str]
"""A tile, a round and a channel."""


def refuse_damaged(entries: Iterable[Entry]) -> None:
    """Refuse the files that could not be read."""
    notes = list({entry.file: entry.note for entry in entries if entry.role == "missing"}.values())
    if notes:
        more = f" {len(notes) - 1} more are listed by `napari-stx inspect`." * (len(notes) > 1)
        raise InputError(notes[0] + more)


def refuse_unequal(root: Path, stacks: Mapping[Key, Sequence[Entry]], projected: bool) -> None:
    """Refuse two files for one place, and images that differ in size or depth."""
    for (tile, round_, channel), entries in stacks.items():
        first: dict[str, Entry] = {}
        for entry in entries:
            if (other := first.setdefault(entry.z, entry)) is not entry:
                raise InputError(
                    f"{root / other.file} and {entry.file} both seem to be tile {tile}, round "
                    f"{round_}, {channel}: correct the layout, or leave one out with --exclude."
                )
    entries = [entry for stack in stacks.values() for entry in stack]
    sizes = [entry.planes[0].source.shape for entry in entries]
    usual = Counter(sizes).most_common(1)[0][0]
    for entry, size in zip(entries, sizes, strict=True):
        if size != usual:
            raise InputError(
                f"{root / entry.file} is {size[0]} x {size[1]} pixels, but "
                f"{entries[sizes.index(usual)].file} is {usual[0]} x {usual[1]}: replace it, open "
                f'each on its own, or leave it out with --exclude "{entry.file}".'
            )
    if not projected:
        _refuse_uneven_depth(root, stacks)


def _refuse_uneven_depth(root: Path, stacks: Mapping[Key, Sequence[Entry]]) -> None:
    """All spot images share one depth; a stain or beads need only agree from tile to tile."""
    depths: dict[object, dict[Key, int]] = defaultdict(dict)
    for where, stack in stacks.items():
        group = "signal" if stack[0].role == "signal" else where[1:]
        depths[group][where] = sum(len(entry.planes) for entry in stack)
    for counts in depths.values():
        tally = Counter(counts.values())
        depth = max(tally, key=lambda n: (tally[n], n))
        for (tile, round_, channel), count in counts.items():
            if count != depth:
                raise InputError(
                    f"{root / stacks[tile, round_, channel][0].file} gives tile {tile}, round "
                    f"{round_}, {channel} {count} planes where the others have {depth}: restore "
                    "the planes, leave it out with --exclude, or choose --projection max."
                )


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
