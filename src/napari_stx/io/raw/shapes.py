"""One shape for stacks that differ a little, as stitched or refocused rounds do."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from napari_stx.io.layout import Entry
from napari_stx.io.raw.checks import Key
from napari_stx.io.stack import Stack
from napari_stx.io.summary import some
from napari_stx.model.checks import Check
from napari_stx.model.errors import InputError

Entries = Mapping[Key, Sequence[Entry]]


def alike(a: Sequence[int], b: Sequence[int]) -> bool:
    """Whether two sizes differ by no more than stitching explains. Binning would halve one."""
    return all(min(m, n) >= 0.85 * max(m, n) for m, n in zip(a, b, strict=True))


def equalise(
    root: Path, entries: Entries, stacks: dict[Key, Stack]
) -> tuple[dict[Key, Stack], list[Check]]:
    """The stacks, padded as missing to the largest, and a finding if any was."""
    _refuse_other_sizes(root, entries)
    rows, columns = np.max([stack.shape[1:] for stack in stacks.values()], axis=0).tolist()
    depths = _depths(root, entries, stacks)
    shapes = {key: (depths[key], rows, columns) for key in stacks}
    short = [key for key, stack in stacks.items() if stack.shape != shapes[key]]
    if not short:
        return stacks, []
    own, full = (
        " x ".join(map(str, s[s[0] == 1 :])) for s in (stacks[short[0]].shape, shapes[short[0]])
    )
    message = (
        f"Some images of round {some([*dict.fromkeys(key[1] for key in short)], 5)} are smaller "
        f"than others, such as {own} against {full}. They are aligned as they are, and what they "
        "do not cover counts as missing."
    )
    # Decoders take borders and planes of zeros as missing, so spots keep their grey levels.
    fills = {key: np.nan if entries[key][0].role in ("nuclei", "cells") else 0 for key in short}
    padded = {key: replace(stacks[key], padded_to=shapes[key], fill=fills[key]) for key in short}
    return stacks | padded, [Check("image_shapes", "put right", message)]


def _refuse_other_sizes(root: Path, entries: Entries) -> None:
    sizes = {e.planes[0].source.shape: e.file for stack in entries.values() for e in stack}
    usual = Counter(stack[0].planes[0].source.shape for stack in entries.values()).most_common()[0][
        0
    ]
    for stack in entries.values():
        for entry in stack:
            size, first = entry.planes[0].source.shape, stack[0].planes[0].source.shape
            if size != first or not alike(size, usual):
                other = usual if size == first else first
                raise InputError(
                    f"{root / entry.file} is {size[0]} x {size[1]} pixels, but {sizes[other]} is "
                    f"{other[0]} x {other[1]}: replace it, open each on its own, or leave it out "
                    f'with --exclude "{entry.file}".'
                )


def _depths(root: Path, entries: Entries, stacks: Mapping[Key, Stack]) -> dict[Key, int]:
    """All spot images share one depth; a stain or beads need only agree from tile to tile."""
    groups: dict[object, list[Key]] = defaultdict(list)
    for key, stack in entries.items():
        groups["signal" if stack[0].role == "signal" else key[1:]].append(key)
    depths: dict[Key, int] = {}
    for keys in groups.values():
        deepest = max(keys, key=lambda key: len(stacks[key]))
        depth, together = len(stacks[deepest]), defaultdict(set)
        for key in keys:
            together[key[:2]].add(len(stacks[key]))
        for key in keys:
            count, labels = len(stacks[key]), [entry.z for entry in entries[key]]
            # A gap among files of one plane each would move the planes beyond it.
            lost = len(labels) > 1 and (count < max(together[key[:2]]) or _has_gap(labels))
            if count < depth and (count == 1 or lost):
                flat = Counter(len(stacks[k]) for k in keys).most_common()[0][0] == 1
                odd, usual = (deepest, 1) if flat else (key, depth)
                raise InputError(
                    f"{root / entries[odd][0].file} gives tile {odd[0]}, round {odd[1]}, {odd[2]} "
                    f"{len(stacks[odd])} planes where the others have {usual}: restore the planes, "
                    "leave it out with --exclude, or choose --projection max."
                )
        depths |= dict.fromkeys(keys, depth)
    # A stain that was imaged with its round's spots keeps their depth.
    signal = {key[:2]: key for key in groups.get("signal", ())}
    for key in stacks:
        if (spots := signal.get(key[:2])) and len(stacks[key]) == len(stacks[spots]):
            depths[key] = max(depths[key], depths[spots])
    return depths


def _has_gap(labels: Sequence[str]) -> bool:
    try:
        steps = np.diff(np.array(labels, float))
    except ValueError:
        return True
    return bool(steps.max() > 1.5 * steps.min())
