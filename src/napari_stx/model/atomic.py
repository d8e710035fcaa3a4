"""Writing a file so that readers see all of it or none of it."""

import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from napari_stx.model.errors import InputError

PARTIAL = ".partial-"
_WAITS_S = (0.02, 0.05, 0.1, 0.2, 0.5, 1, 1, 2, 2, 3)


class ReplaceRefused(InputError, PermissionError):
    """The system kept refusing to replace a file or folder. Both versions still exist."""


@contextmanager
def replacing(path: Path, *, synced: bool = True) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of `path` if the block succeeds.

    A file that is `synced` is on the disk by then, and so outlasts a power cut.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = _beside(path)
    written = False
    try:
        yield partial
        written = True
        if synced and not partial.is_dir():
            _retry(_sync, partial)
        replace(partial, path)
    except BaseException as error:
        if not (written and isinstance(error, ReplaceRefused)):
            with suppress(OSError):
                remove(partial)
        raise


def replace(source: Path, target: Path) -> None:
    """Move a file or a folder into the place of `target`, on the same disk.

    Windows refuses while a virus scanner or an indexer has either open, so this tries for ten
    seconds before it raises `ReplaceRefused`.
    """
    # No system puts a folder over another in one step, so the old one first steps aside.
    old = _beside(target)
    try:
        if source.is_dir() and target.exists():
            _retry(os.replace, target, old)
        try:
            _retry(os.replace, source, target)
        except BaseException:
            if old.exists():
                _retry(os.replace, old, target)
            raise
    except PermissionError as error:
        raise ReplaceRefused(
            f"{target} cannot be replaced: close any program that has it open, check its "
            f"permissions, and try again. The new version is kept as {source}"
            + (f", and the old one as {old}." if old.exists() else ".")
        ) from error
    with suppress(OSError):
        remove(old)


def remove(path: Path) -> None:
    """Remove a file or a folder, if it is there."""
    if path.is_dir():
        _retry(shutil.rmtree, path)
    else:
        _retry(lambda file: file.unlink(missing_ok=True), path)


def _beside(path: Path) -> Path:
    return path.with_name(f"{PARTIAL}{uuid.uuid4().hex[:8]}-{path.name}")


def _sync(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _retry(action: Callable[..., None], *paths: Path) -> None:
    for wait in _WAITS_S:
        with suppress(PermissionError):
            return action(*paths)
        time.sleep(wait)
    return action(*paths)
