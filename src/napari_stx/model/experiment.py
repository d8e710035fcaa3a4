"""The images of an experiment: lazy pixels, by tile, round and channel."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from napari_stx.model.errors import InputError
from napari_stx.model.raster import Array, load
from napari_stx.model.warp import Warp, Window

Role = Literal["signal", "nuclei", "cells", "beads", "anchor", "stain"]
"""Spots to decode; a nuclear stain; a whole-cell stain; fiducial beads; all spots at once; any
other stain, such as an antibody, which is only measured."""

Region = tuple[float, float, float, float]
"""Top, left, bottom and right, in the common frame."""


class Image(NamedTuple):
    """One channel of one round, which each tile has a stack of."""

    round: str
    channel: str
    role: Role = "signal"

    def __str__(self) -> str:
        return f"round {self.round}, {self.channel}"


@dataclass(frozen=True, eq=False)
class Tile:
    """One field of view. It is small and picklable, so it is what a task is given."""

    name: str
    stacks: Mapping[Image, Array]
    """Lazy raw (z, y, x) pixels. An image that is missing or excluded has no entry."""
    origin: tuple[int, int] = (0, 0)
    """The row and column of the mosaic at which the aligned tile starts."""
    warps: Mapping[Image, Warp] = field(default_factory=dict)
    flag: str = ""
    """Why the tile's place is in doubt, if it is."""
    unmeasured: Mapping[Image, np.ndarray] = field(default_factory=dict)
    """For each image that failed anywhere, a boolean grid of equal blocks over the aligned tile."""

    @property
    def shape(self) -> tuple[int, int]:
        """Rows and columns."""
        rows, columns = next(iter(self.stacks.values())).shape[1:]
        return rows, columns

    @property
    def whole(self) -> Window:
        """The window that holds all of the tile."""
        return slice(0, self.shape[0]), slice(0, self.shape[1])

    def raw(self, image: Image, window: Window | None = None) -> np.ndarray:
        """(z, y, x) pixels as the camera recorded them."""
        return load(self.stacks[image][(slice(None), *(window or self.whole))])

    def read(
        self,
        image: Image,
        window: Window | None = None,
        prepare: Callable[[np.ndarray, Window], np.ndarray] | None = None,
        out: np.ndarray | None = None,
    ) -> np.ndarray:
        """Aligned float32 (z, y, x) pixels, NaN where the image does not reach or is `unmeasured`.

        `window` may overhang the tile. `prepare` is given the raw pixels and their window, to mend
        what is fixed to the camera before the one resampling. `out` is filled, if it is given.
        """
        window = window or self.whole
        warp = self.warps.get(image) or Warp()
        source = warp.source(window, self.shape)
        raw = self.raw(image, source)
        raw = prepare(raw, source) if prepare and raw.size else raw
        out = warp.resample(raw, source, window, out)
        if image in self.unmeasured:
            out[:, self.lacks(image, *np.ogrid[window])] = np.nan
        return out

    def lacks(self, image: Image, y: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Whether an image is absent or `unmeasured` at aligned positions."""
        blocks = self.unmeasured.get(image, np.full((1, 1), image not in self.stacks))
        rows, columns = (
            np.clip(at * count // side, 0, count - 1).astype(int)
            for at, count, side in zip((y, x), blocks.shape, self.shape, strict=True)
        )
        return blocks[rows, columns]


@dataclass(frozen=True, eq=False)
class Experiment:
    """All tiles of one sample. Registration returns a copy whose tiles have origins and warps."""

    tiles: tuple[Tile, ...]
    rounds: tuple[str, ...]
    """The rounds with signal, in the codebook's order. Stains may have further rounds."""
    channels: tuple[str, ...]
    """The channels with signal, in the codebook's order."""
    pixel_um: float = 1.0
    plane_um: float = 1.0
    unit: Literal["um", "px"] = "px"
    """With "px" the pixel size is unknown, and every length called _um is in pixels."""
    placement: Literal["stage", "exact", "unknown"] = "exact"
    """Whether origins come from a stage or grid (whose axes may differ from the camera's), are
    known, or only lay unrelated fields side by side."""
    region: Region | None = None
    """The part to work on, when the user tunes on a region."""

    @property
    def images(self) -> tuple[Image, ...]:
        """Every image that any tile has."""
        return tuple(dict.fromkeys(image for tile in self.tiles for image in tile.stacks))

    @property
    def signal(self) -> tuple[Image, ...]:
        """The images of a flattened code, round by round. A tile need not have them all."""
        return tuple(Image(r, c) for r in self.rounds for c in self.channels)

    @property
    def planes(self) -> int:
        """The number of planes in the deepest stack."""
        return max(stack.shape[0] for stack in self.tiles[0].stacks.values())

    def with_role(self, role: Role) -> tuple[Image, ...]:
        """The images of one role, in the order of their rounds."""
        return tuple(image for image in self.images if image.role == role)

    def to_dask(self, tile: int = 0) -> Array:
        """A tile's aligned signal as a lazy (round, channel, z, y, x) array; NaN where missing."""
        import dask
        import dask.array as da

        field = self.tiles[tile]
        shape = (self.planes, *field.shape)
        stacks = [
            da.from_delayed(dask.delayed(field.read)(image), shape, np.float32)
            if image in field.stacks
            else da.full(shape, np.nan, dtype=np.float32)
            for image in self.signal
        ]
        return da.stack(stacks).reshape(len(self.rounds), len(self.channels), *shape)

    @classmethod
    def from_array(
        cls,
        signal: Array,
        *,
        nuclei: Array | Sequence[Array] | None = None,
        pixel_um: float | None = None,
        plane_um: float = 1.0,
    ) -> Experiment:
        """One tile, from (y, x), (round, channel, y, x) or (round, channel, z, y, x) pixels.

        `nuclei` holds a nuclear stain for each of the first rounds.
        """
        if signal.ndim == 2:
            signal = signal[None, None]
        if signal.ndim not in (4, 5):
            raise InputError(
                f"The images have shape {signal.shape}: give (round, channel, y, x) or "
                "(round, channel, z, y, x)."
            )
        rounds, channels = (tuple(str(i + 1) for i in range(n)) for n in signal.shape[:2])
        found = {
            Image(rounds[r], channels[c]): signal[r, c] for r, c in np.ndindex(signal.shape[:2])
        }
        if nuclei is not None:
            found |= {Image(r, "nuclei", "nuclei"): s for r, s in zip(rounds, nuclei, strict=False)}
        stacks = {image: s[None] if s.ndim == 2 else s for image, s in found.items()}
        unit: Literal["um", "px"] = "um" if pixel_um else "px"
        return cls((Tile("1", stacks),), rounds, channels, pixel_um or 1.0, plane_um, unit)


def as_experiment(images: Experiment | Array) -> Experiment:
    """A plain array becomes one tile whose lengths are pixels."""
    return images if isinstance(images, Experiment) else Experiment.from_array(images)
