"""Knowing a file by its content, so that a copy is the same file and a damaged one is not."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from stat import S_ISREG
from typing import Any

from napari_stx.model.work import current, track

Fingerprints = dict[str, list[Any]]
"""By path: the size, the time of change, how many blocks were read (0 for all), and their hash."""

LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}
"""What file browsers leave in a folder."""

_WHOLE_BYTES = 2**30  # about a second of hashing
_BLOCKS, _BLOCK_BYTES = 16, 2**14


@dataclass(frozen=True)
class Survey:
    """How files compare with their fingerprints."""

    missing: tuple[Path, ...] = ()
    changed: tuple[Path, ...] = ()
    share: float = 1.0
    """Of the bytes, those in files that are there and the same."""


def take(
    paths: Iterable[Path], root: Path | None = None, known: Fingerprints | None = None
) -> Fingerprints:
    """Of files and folders. Beyond 1 GB in all, large files are sampled at 16 places.

    Those that are `known`, with the same size and time, are not read again.
    """
    states = {path: state for path in paths if (state := _state(path))}
    blocks = _BLOCKS * (sum(size for size, _ in states.values()) > _WHOLE_BYTES)

    def entry(path: Path) -> list[Any]:
        before = (known or {}).get(name(path))
        if before is not None and tuple(before[:2]) == states[path]:
            return before
        return [*states[path], blocks, _hash(path, states[path], blocks)]

    def name(path: Path) -> str:
        return str(path.relative_to(root) if root else path)

    pool = ThreadPoolExecutor(current().workers)
    try:
        entries = pool.map(entry, states)
        return {name(path): next(entries) for path in track(states, "Noting the files")}
    finally:
        pool.shutdown(cancel_futures=True)


def survey(known: Mapping[Path, list[Any]], aside: Collection[Path] = ()) -> Survey:
    """Compare files, wherever they now are. Only those with another time are read.

    Those `aside` do not count towards the share.
    """
    missing, changed, same = [], [], 0
    for path, (size, time, blocks, content) in known.items():
        state = _state(path)
        if state is None:
            missing.append(path)
        elif state == (size, time) or (state[0] == size and _hash(path, state, blocks) == content):
            same += size * (path not in aside)
        else:
            changed.append(path)
    total = sum(entry[0] for path, entry in known.items() if path not in aside)
    return Survey(tuple(missing), tuple(changed), same / total if total else 1.0)


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path] if path.is_file() else []
    found = (one for one in path.rglob("*") if one.name not in LITTER and one.name[:2] != "._")
    return sorted(filter(Path.is_file, found), key=Path.as_posix)


def _state(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        if S_ISREG((stat := path.stat()).st_mode):
            return stat.st_size, stat.st_mtime_ns
    stats = [file.stat() for file in _files(path)]
    return (sum(s.st_size for s in stats), max(s.st_mtime_ns for s in stats)) if stats else None


@functools.lru_cache(maxsize=2**17)
def _hash(path: Path, state: tuple[int, int], blocks: int) -> str:
    files, content = _files(path), hashlib.sha256()
    content.update("\n".join(file.relative_to(path).as_posix() for file in files).encode())
    for file in files[:: max(1, len(files) // 256) if blocks else 1]:
        with file.open("rb") as opened:
            size = file.stat().st_size
            if not blocks or size <= 16 * blocks * _BLOCK_BYTES:
                content.update(hashlib.file_digest(opened, "sha256").digest())
                continue
            for block in range(blocks):
                opened.seek((size - _BLOCK_BYTES) * block // (blocks - 1))
                content.update(opened.read(_BLOCK_BYTES))
    return content.hexdigest()[:16]


def retimed(known: Fingerprints) -> Fingerprints:
    """With the present times of the files that are the same, so that none is read again."""
    found = survey({Path(path): entry for path, entry in known.items()})
    others = {*found.missing, *found.changed}
    return {
        path: entry if Path(path) in others else [*(_state(Path(path)) or ()), *entry[2:]]
        for path, entry in known.items()
    }
