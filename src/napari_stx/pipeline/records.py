"""How a stored result was made."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from napari_stx import __version__
from napari_stx.model.checks import Check
from napari_stx.pipeline.digests import digest
from napari_stx.pipeline.fingerprints import Fingerprints

FORMAT = 2
EACH_SAMPLE = "for_each_sample"
"""The parameter of a study's open step that holds the settings of its samples."""


@dataclass(frozen=True)
class Record:
    """The content of a result's ``record.json``."""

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
    """The user's files that it read."""
    checks: list[Check] = field(default_factory=list)
    accepted: list[str] = field(default_factory=list)
    """The checks that the user had accepted when it was made."""
    read: Fingerprints = field(default_factory=dict)
    """Of `files`."""
    written: Fingerprints = field(default_factory=dict)
    """Of the files in its own folder."""
    likeness: str = ""
    """For the open step, a digest of its images or its samples in which no path or time counts."""
    on_region: bool = False
    """Whether it is a trial on a part of the slide, which takes no whole result's place."""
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
        **others: Any,
    ) -> Record:
        """The record of a result that is yet to be made."""
        key, code = digest(method, parameters, inputs), digest(version)[:6]
        return cls(
            step, method, parameters, key, code, inputs, {}, method_version=version, **others
        )

    @property
    def stamp(self) -> str:
        """The digest by which later steps know the result."""
        return digest(self.key, self.code)

    @property
    def is_study(self) -> bool:
        """Whether it is the open step of a study, and so holds the samples' joined tables."""
        return EACH_SAMPLE in self.parameters
