"""The project folder: which results it holds, swapped in atomically by one writer at a time."""

from __future__ import annotations

import errno
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from napari_stx import __version__
from napari_stx.model.atomic import PARTIAL, replacing
from napari_stx.model.checks import Check
from napari_stx.model.errors import InputError
from napari_stx.pipeline.digests import digest
from napari_stx.pipeline.history import History
from napari_stx.pipeline.migrations import upgrade_record

FORMAT = 2
INDEX = "project.json"
RECIPE = "recipe.yaml"
_RECORD = "record.json"
_LOCK = ".lock"
_LITTER = {_LOCK, ".DS_Store", "Thumbs.db", "desktop.ini"}


@dataclass(frozen=True)
class Record:
    """How one stored result was made."""

    step: str
    method: str
    parameters: dict[str, Any]
    """All of them, defaults included."""
    key: str
    """A digest of the method, its parameters and its inputs."""
    code: str
    """With `key`, it names the result's folder: a digest of the method's version."""
    inputs: dict[str, str]
    """The digest of each input that it took."""
    outputs: dict[str, str]
    """A digest for each thing that it gives to later steps."""
    measured: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    summary: str = ""
    seconds: float = 0.0
    version: str = __version__
    files: list[str] = field(default_factory=list)
    """For the open step, the files that it read."""
    checks: list[Check] = field(default_factory=list)
    method_version: str = "1"
    format: int = FORMAT

    def __post_init__(self) -> None:
        checks = [Check(**one) if isinstance(one, dict) else one for one in self.checks]
        object.__setattr__(self, "checks", checks)

    @classmethod
    def wanted(
        cls,
        step: str,
        method: str,
        version: str,
        parameters: dict[str, Any],
        inputs: dict[str, str],
    ) -> Record:
        """The record of a result that is yet to be made."""
        key, code = digest(method, parameters, inputs), digest(version)[:6]
        return cls(step, method, parameters, key, code, inputs, {}, method_version=version)

    @property
    def stamp(self) -> str:
        """The digest by which later steps know the result."""
        return digest(self.key, self.code)


class Store:
    """Results live in ``steps/STEP/METHOD-DIGEST``, and ``project.json`` names the current ones."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.records: dict[str, Record] = {}
        self.history = History()
        self._lock = FileLock(folder / _LOCK, timeout=0)
        self.reload()

    @property
    def exists(self) -> bool:
        return (self.folder / INDEX).is_file()

    def reload(self) -> None:
        """Read which results are current, or check that the folder is free to become a project."""
        if not self.exists:
            self._check_free()
            return
        index = self._read_json(self.folder / INDEX)
        if not isinstance(index, dict) or index.get("product") != "napari-stx":
            raise self._taken(INDEX)
        if index["format"] > FORMAT:
            raise InputError(f"{self.folder} was made by a newer napari-stx: upgrade to open it.")
        paths = (self.folder / "steps" / step / name for step, name in index["steps"].items())
        found = [self._read_record(p / _RECORD) for p in paths if (p / _RECORD).exists()]
        self.records = {record.step: record for record in found}
        self.history = History.load(self.folder)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Hold the project, creating it if need be. A second writer is refused."""
        if not self.exists:
            self._check_free()
        with plain_disk_errors(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                held = self._lock.acquire()
            except Timeout:
                raise InputError(
                    f"Another run is writing to {self.folder}: wait, or choose another folder."
                ) from None
            with held:
                if self._lock.lock_counter == 1:
                    self.reload()
                if not self.exists:
                    self._write_index({})
                yield

    def path(self, record: Record) -> Path:
        """The folder of a result."""
        return self.folder / "steps" / record.step / f"{record.method}-{record.key}{record.code}"

    def checkpoints(self, record: Record) -> Path:
        """Where the tasks of a result's method keep their outputs."""
        return self.folder / "checkpoints" / record.step / f"{record.method}-{record.code}"

    def earlier(self, wanted: Record) -> Iterator[Record]:
        """What this step's method made last, even if another method has since taken its place."""
        return map(self._read_record, self.path(wanted).parent.glob(f"{wanted.method}-*/{_RECORD}"))

    @contextmanager
    def filling(self, record: Record) -> Iterator[Path]:
        """An empty folder for a result, which counts for nothing until `commit`."""
        folder = self.path(record)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        try:
            yield folder
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise

    def commit(self, record: Record, checkpoints_used: set[Path] | None = None) -> None:
        """Make a result current, then drop what its method made before."""
        folder = self.path(record)
        with replacing(folder / _RECORD) as target:
            target.write_text(json.dumps(asdict(record), indent=1), "utf-8")
        self._write_index(self.records | {record.step: record})
        for kept in (folder, self.checkpoints(record)):
            for other in kept.parent.glob(f"{record.method}-*"):
                if other != kept:
                    shutil.rmtree(other, ignore_errors=True)
        if checkpoints_used:
            for path in set(self.checkpoints(record).glob("*")) - checkpoints_used:
                path.unlink()

    def withdraw(self, step: str) -> None:
        """Stop counting a step's result as part of the project."""
        if step in self.records:
            self._write_index({k: v for k, v in self.records.items() if k != step})

    def _write_index(self, records: dict[str, Record]) -> None:
        steps = {name: self.path(record).name for name, record in records.items()}
        index = {"product": "napari-stx", "format": FORMAT, "steps": steps}
        # An unchanged index keeps its time, by which a project of samples knows that it is current.
        if not self.exists or self._read_json(self.folder / INDEX)["steps"] != steps:
            with replacing(self.folder / INDEX) as target:
                target.write_text(json.dumps(index, indent=1), "utf-8")
        self.records = records

    def _check_free(self) -> None:
        if self.folder.is_file():
            raise InputError(f"{self.folder} is a file: choose a new or empty folder for results.")
        for entry in self.folder.iterdir() if self.folder.is_dir() else ():
            if entry.name not in _LITTER and not entry.name.startswith(PARTIAL):
                raise self._taken(entry.name)

    def _taken(self, name: str) -> InputError:
        return InputError(
            f"{self.folder} holds {name} and is no napari-stx project: "
            "choose a new or empty folder for results."
        )

    def _read_record(self, path: Path) -> Record:
        return Record(**upgrade_record(self._read_json(path)))

    def _read_json(self, path: Path) -> Any:
        try:
            return json.loads(path.read_bytes())
        except (ValueError, RecursionError):
            raise InputError(f"{path} is damaged: restore it, or run into a new folder.") from None


@contextmanager
def plain_disk_errors(folder: Path) -> Iterator[None]:
    """Tell of a full disk or a forbidden folder in one sentence."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise InputError(
                f"The disk of {folder} is full: free some space, and the same command resumes."
            ) from error
        if error.errno in (errno.EACCES, errno.EROFS, errno.ENOTDIR):
            raise InputError(
                f"{error.filename or folder} cannot be used ({error.strerror}): check the path "
                "and its permissions."
            ) from error
        raise
