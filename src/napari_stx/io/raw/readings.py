"""The ways to read a set of file names as tiles, rounds, channels and planes.

Labels such as ``round3`` speak for themselves. Whatever else tells the files apart is a column,
which is given an axis that is still free; where that is open, each choice is one reading.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import permutations

from napari_stx.io.raw.names import LETTERS, SAMPLE, Name, number_in, role_of, wavelength
from napari_stx.model.errors import InputError

AXES = ("tile", "round", "channel", "z")
_LETTER_MEANS = {"r": "round", "h": "round", "t": "round", "c": "channel", "w": "channel"}
_MOST_CHANNELS = 8
_ROUND_WORDS = re.compile(r"round|cycle|hyb|first|second", re.I)


@dataclass
class Column:
    """Something that varies from name to name; "" where a name lacks it."""

    values: list[str]
    numeric: bool
    folder: bool
    early: bool
    """It stands before the labels."""
    sample: bool = False
    """It follows a word such as mouse."""
    axes: tuple[str, ...] = ()
    """All that it can be, if its label says so."""

    @property
    def names_sets(self) -> bool:
        """Whether it may tell samples or processed copies apart."""
        return self.sample or not (self.numeric or any(map(_ROUND_WORDS.search, self.values)))


@dataclass
class Reading:
    """For each axis, each file's label."""

    labels: dict[str, list[str]]
    numbers: str = ""
    doubtful: bool = False


def readings(
    names: Sequence[Name], within: Collection[str], numbers: Sequence[str]
) -> list[Reading]:
    """The possible readings, likeliest first. `within` are the axes that the files hold inside."""
    labels = {axis: [name.axes.get(axis, "") for name in names] for axis in AXES}
    spots = [not name.dyes or role_of(name.dyes[-1]) == "signal" for name in names]
    spots = spots if any(spots) else [True] * len(names)

    def most(values: Sequence[object]) -> bool:
        return 2 * sum(bool(v) for v, spot in zip(values, spots, strict=True) if spot) >= sum(spots)

    filled = {axis for axis in AXES if most(labels[axis])} | set(within)
    dyed = "channel" not in within and most([name.dyes for name in names])
    columns = []
    names = [replace(name, rest=[*name.rest]) for name in names]
    for letter in LETTERS:
        values = [name.letters.get(letter, "") for name in names]
        if not most(values):
            for name, value in zip(names, values, strict=True):
                name.rest += [(0, value, False)] if value else []
        elif (axis := _axis_of(letter, values, names, filled, dyed)) in filled:
            columns.append(Column([_plain(value) for value in values], True, False, letter != "t"))
        else:
            labels[axis] = values if axis == "channel" else [_plain(value) for value in values]
            filled.add(axis)
    filled |= {"channel"} if dyed else set()
    dyes = ["" if "channel" in within else "+".join(name.dyes) for name in names]
    columns += [column for column in _columns(names) if most(column.values)]
    if most(slices := [name.axes.get("slice", "") for name in names]):
        columns.append(Column(slices, True, False, False, axes=("z", "tile")))
    columns = _needed(columns, [*labels.values(), dyes])
    if numbers:
        return [_assign(labels, columns, _chosen(numbers, columns))]
    return _choices(labels, columns, filled)


def _plain(value: str) -> str:
    return str(number_in(value)) if value else ""


def _axis_of(letter: str, values: list[str], names: Sequence[Name], filled: set, dyed: bool) -> str:
    if letter == "c" and "round" not in filled:
        pairs = {(v, *n.dyes) for v, n in zip(values, names, strict=True) if v and n.dyes}
        # c counts cycles on files that hold their own channels, or if it does not follow the dye.
        counts = [len({pair[0] for pair in pairs}), len({pair[1:] for pair in pairs})]
        if "channel" in filled or len(pairs) > counts[1] or (dyed and len(pairs) > counts[0]):
            return "round"
    return _LETTER_MEANS.get(letter, "tile")


def _columns(names: Sequence[Name]) -> list[Column]:
    """Bare numbers by their place in the name, and the words of each folder and of the file."""
    stems = Counter(
        stem
        for name in names
        for stem in {re.sub(r"\d+$", "", w) for _, w, _ in name.rest if w[-1].isdecimal()}
    )
    everywhere = Counter(word for name in names for word in {w for _, w, _ in name.rest})
    found: dict[tuple[int, int], Column] = {}
    for row, name in enumerate(names):
        seen: Counter[int] = Counter()
        for height, word, early in name.rest:
            stem = re.sub(r"\d+$", "", word)
            numeric = not stem or (stem != word and 2 * stems[stem] > len(names))
            if not numeric and everywhere[word] == len(names):
                continue
            seen[height] += numeric
            place = -height, seen[height] if numeric else 0
            if place not in found:
                sample = bool(re.fullmatch(SAMPLE, stem))
                found[place] = Column([""] * len(names), numeric, height > 0, early, sample)
            value = _plain(word) if numeric else f"{found[place].values[row]}_{word}".lstrip("_")
            found[place].values[row] = value
    return [found[place] for place in sorted(found)]


def _needed(columns: list[Column], known: list[list[str]]) -> list[Column]:
    """Drop what tells no further files apart, such as dates and serial numbers."""

    def distinct(chosen: list[Column]) -> int:
        return len(set(zip(*known, *(column.values for column in chosen), strict=True)))

    total = distinct(columns)
    for column in sorted(columns, key=lambda c: (-len(set(c.values)), c.folder, not c.numeric)):
        others = [other for other in columns if other is not column]
        # A word that only some names have marks a copy, such as "_filtered", and is not an axis.
        if distinct(others) == total or len(set(column.values) - {""}) < 2:
            columns = others
    return columns


def _chosen(numbers: Sequence[str], columns: list[Column]) -> list[str]:
    axes = [axis.strip().lower() for axis in numbers]
    if len(axes) != len(columns) or not set(axes) <= set(AXES):
        examples = ", ".join(next(filter(None, column.values)) for column in columns)
        raise InputError(
            f"The file names have {len(columns)} unlabelled parts ({examples or 'none'}), which "
            f"--numbers '{','.join(numbers)}' does not fit: give tile, round, channel or z for "
            "each."
        )
    return axes


def _assign(labels: dict[str, list[str]], columns: list[Column], axes: Sequence[str]) -> Reading:
    labels = dict(labels)
    for column, axis in zip(columns, axes, strict=True):
        pairs = zip(labels[axis], column.values, strict=True)
        labels[axis] = [f"{new}_{old}" if new and old else new or old for old, new in pairs]
    return Reading(labels, ",".join(axes))


def _choices(labels: dict[str, list[str]], columns: list[Column], filled: set) -> list[Reading]:
    free = [axis for axis in ("round", "tile", "channel", "z") if axis not in filled]
    settled: dict[int, str] = {}
    for at, column in enumerate(columns):
        values = set(column.values) - {""}
        colours = len(values) <= _MOST_CHANNELS and all(map(wavelength, values))
        if "channel" in free and (colours or not (column.numeric or column.folder)):
            settled[at] = free.pop(free.index("channel"))
        elif "round" in free and column.folder and column.numeric:
            settled[at] = free.pop(free.index("round"))
    unsettled = [at for at in range(len(columns)) if at not in settled]
    found = []
    for axes in permutations(free, len(unsettled)):
        if all(_may_be(columns[at], a, filled) for at, a in zip(unsettled, axes, strict=True)):
            chosen = settled | dict(zip(unsettled, axes, strict=True))
            found.append(_assign(labels, columns, [chosen[at] for at in range(len(columns))]))
    found = found or [
        _assign(labels, columns, [settled.get(i, "tile") for i in range(len(columns))])
    ]
    # Samples and processed copies must not be pooled unasked, nor taken for rounds.
    for reading in found:
        reading.doubtful = any(
            column.names_sets and (axis == "round" or (column.folder and "round" in filled))
            for column, axis in zip(columns, reading.numbers.split(","), strict=False)
        )
    return found


def _may_be(column: Column, axis: str, filled: set) -> bool:
    if column.axes:
        return axis in column.axes
    if axis == "channel":
        return len(set(column.values)) <= _MOST_CHANNELS and not column.folder
    if axis == "z":
        return column.numeric and not column.early and not column.folder and "round" in filled
    return True
