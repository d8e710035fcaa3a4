"""Short digests of values and files, by which stored results are known to be current."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def digest(*values: Any) -> str:
    """Of values that JSON can hold."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:12]


def files_digest(paths: Iterable[str | Path]) -> str:
    """Of the names, sizes and times of files, and of all that is inside those that are folders."""
    states = []
    for path in map(Path, paths):
        for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
            state = file.stat() if file.is_file() else None
            states.append((file.name, state and (state.st_size, state.st_mtime_ns)))
    return digest(states)
