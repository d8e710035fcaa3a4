"""What every image format is reduced to."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from napari_stx.model.errors import InputError

StagePosition = tuple[float, float]
"""(y, x) of the stage, along the image's rows and columns if the file says how those lie."""

PIXEL_RANGE_UM = 0.005, 25.0
"""From the grid of a super-resolved picture to the largest camera pixel, unmagnified."""
PLANE_RANGE_UM = 0.005, 100.0
MOST_PLANES = 10**7

_MICROMETRES = {"nm": 1e-3, "um": 1.0, "mm": 1e3, "cm": 1e4, "m": 1e6}
_SPELLINGS = {"micro": "um", "\\u00b5m": "um", "\xb5m": "um", "\u03bcm": "um", "nano": "nm"}
_SPELLINGS |= {"milli": "mm", "centi": "cm", "meter": "m"}


@dataclass
class PixelSource:
    """Planes of one size in one file, and how to reach them.

    With `strides` the pixels lie raw in the file, and a frame is the offset of a plane's first
    byte. Otherwise a frame is whatever number the format's ``read`` takes.
    """

    path: str
    kind: str
    shape: tuple[int, int]
    dtype: str
    stamp: tuple[int, int]
    """The file's size and time of change."""
    strides: tuple[int, int] | None = None
    detail: str = ""
    """What else the format needs, such as the array's path within a store."""
    name: str = ""
    """The path within the data folder, for messages."""

    @classmethod
    def of(cls, path: Path, kind: str, shape: Sequence[int], dtype: object) -> PixelSource:
        """A source for the file as it is now."""
        size, stamp = (int(shape[0]), int(shape[1])), _stamp(path)
        return cls(str(path), kind, size, np.dtype(dtype).str, stamp)  # type: ignore[call-overload]

    def restamped(self) -> PixelSource:
        """With the file's present stamp, under which readers keep what they have decoded."""
        return replace(self, stamp=_stamp(Path(self.path)))

    def packed(self, offset: int, shape: Sequence[int]) -> np.ndarray:
        """Declare that planes lie end to end from `offset`, and give their frames."""
        item = np.dtype(self.dtype).itemsize
        self.strides = (self.shape[1] * item, item)
        plane, count = self.shape[0] * self.strides[0], math.prod(shape)
        if offset + count * plane > self.stamp[0]:
            raise ValueError(f"it has {self.stamp[0]} of {offset + count * plane} bytes")
        return (offset + np.arange(count, dtype=np.int64) * plane).reshape(shape)


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


@dataclass
class Header:
    """One series of a file."""

    source: PixelSource
    axes: str
    """A letter for each axis of `frames`: P (tile), T, C, Z, S (colour), or Q if it is unknown."""
    frames: np.ndarray
    """The frame of each plane; -1 where the plane is in another file."""
    channels: Sequence[str] = ()
    pixel_um: float | None = None
    plane_um: float | None = None
    stage_um: dict[int, StagePosition] = field(default_factory=dict)
    """By index along P."""
    name: str = ""
    tile: int | None = None
    """The series' number among the positions of an acquisition that spans several files."""
    stated_um: dict[str, float | None] = field(default_factory=dict)
    """The "pixel_size" and "plane_step" as the file has them, possible or not."""
    sidecars: tuple[Path, ...] = ()
    """Other files that describe this one."""
    spare: str = ""
    """Why the series is not to be used, if it is a copy of another in the file."""
    magnification: float | None = None
    """The objective's, divided by the camera's binning."""

    def __post_init__(self) -> None:
        self.stated_um = self.stated_um or {
            "pixel_size": self.pixel_um,
            "plane_step": self.plane_um,
        }
        # Resolution tags often hold 0, or a screen's or printer's dots per inch.
        self.pixel_um = _within(self.pixel_um, *PIXEL_RANGE_UM)
        self.plane_um = _within(self.plane_um, *PLANE_RANGE_UM)

    @property
    def nbytes(self) -> int:
        """The size of its pixels, without compression."""
        item = np.dtype(self.source.dtype).itemsize
        return self.frames.size * math.prod(self.source.shape) * item


def _within(length: float | None, least: float, most: float) -> float | None:
    return length if length and least <= length < most else None


def check_planes(shape: Iterable[int], series: str = "it") -> None:
    """Refuse a series of more planes than any microscope writes, before they are listed."""
    if math.prod(map(int, shape)) > MOST_PLANES:
        raise ValueError(f"{series} claims over {MOST_PLANES} planes")


def numbered(shape: Sequence[int]) -> np.ndarray:
    """Frames that count up through the axes."""
    return np.arange(math.prod(shape), dtype=np.int64).reshape(shape)


def micrometres(value: object, unit: object) -> float | None:
    """A length from metadata, or None if the value or its unit is unknown."""
    spelt = str(unit).strip().lower()
    spelt = next((short for long, short in _SPELLINGS.items() if spelt.startswith(long)), spelt)
    try:
        return float(value) * _MICROMETRES[spelt]  # type: ignore[arg-type]
    except (TypeError, ValueError, KeyError):
        return None


def unsupported(path: Path | str, what: str, remedy: str) -> InputError:
    """The message for a sound file that holds `what`, which no reader here takes."""
    return InputError(f"{path} holds {what}, which napari-stx does not read: {remedy}.")
