"""What alignment keeps of an image: its brightest spots, a thumbnail and a focus profile."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from math import prod

import cv2
import numpy as np

from napari_stx.methods.register.spots import (
    Planes,
    brightest,
    clear_widths,
    depths,
    find_peaks,
    scales,
)
from napari_stx.model.experiment import Experiment, Image, Role, Tile
from napari_stx.model.raster import Array, load
from napari_stx.model.tasks import Arrays, chunk_side, run_tasks
from napari_stx.model.tile_overviews import keep_overview
from napari_stx.numerics.quantiles import quantile
from napari_stx.numerics.windows import Chunk, Window, central_window, even_windows, with_halo

SPOTTED = ("signal", "anchor", "beads")
"""The roles of images that show spots."""
FOCUS_BLOCKS = 6
"""How many blocks `Features.focus` has along each side."""

_USUAL_SIGMA = 1.3
_WITH_DEPTH = 1000  # spots of an image, which fix its focus to a few hundredths of a plane
_LARGEST_CHUNK = 2560
_STRIP = 64  # rows, which stay in the cache while all planes are compared with them


@dataclass(frozen=True, eq=False)
class Features:
    """One image of one tile, in raw pixels."""

    spots: np.ndarray
    """Rows of y, x, z and strength in units of noise.

    z is whole at the ends of a stack, and NaN for the dimmer spots of a crowd.
    """
    thumbnail: np.ndarray
    """The projection, shrunk by `shrinkage`; NaN over padding."""
    focus: np.ndarray
    """(planes, rows, columns): the contrast in each block of each plane."""
    spot_sigma: float
    """The width of the sharper spots, as debris is wide; NaN if they are too few to tell."""

    @property
    def constant(self) -> bool:
        """Whether all pixels are the same, as when the camera gave no frame or was saturated."""
        if self.focus.any() or len(self.spots):
            return False
        pixels = self.thumbnail[np.isfinite(self.thumbnail)]
        return bool((pixels == pixels[:1]).all())

    @cached_property
    def small(self) -> np.ndarray:
        """The thumbnail, at most 256 pixels across."""
        step = -(-max(self.thumbnail.shape) // 256)
        size = [-(-side // step) for side in self.thumbnail.shape[::-1]]
        return cv2.resize(self.thumbnail, size, interpolation=cv2.INTER_AREA)

    @cached_property
    def haze(self) -> np.ndarray:
        """The same without its spots."""
        unknown = ~np.isfinite(self.small)
        small = np.where(unknown, np.fmax.reduce(self.small, None, initial=0), self.small)
        opened = cv2.morphologyEx(small, cv2.MORPH_OPEN, np.ones((5, 5), np.uint8))
        opened[unknown] = np.nan
        return opened


def total(pictures: Sequence[np.ndarray]) -> np.ndarray:
    """The sum of some thumbnails, which may be the only one itself."""
    return reduce(np.add, pictures)


def shrinkage(shape: tuple[int, int]) -> int:
    """How many pixels of a tile make one of its thumbnail, along each axis."""
    side = max(shape)
    return min(max(min(-(-side // 512), 4), -(-side // 1024)), min(shape))


def extraction_bytes(tile: Tile) -> float:
    """The peak memory of `extract_features`, when its tasks run in turn."""
    per_pixel = _bytes_per_pixel(tile)
    chunk = min(chunk_side(per_pixel, largest=_LARGEST_CHUNK) ** 2, prod(tile.shape))
    thumbnails = 12 * len(tile.stacks) * prod(tile.shape) / shrinkage(tile.shape) ** 2
    return float(chunk * per_pixel + thumbnails)


def extract_features(tile: Tile, sigma: float) -> dict[Image, Features]:
    """Read each image once, chunk by chunk."""
    factor, per_pixel = shrinkage(tile.shape), _bytes_per_pixel(tile)
    side = chunk_side(per_pixel, largest=_LARGEST_CHUNK)
    cores = even_windows(tile.shape, side, factor)
    chunks = [with_halo(core, int(8 * sigma) + 4, tile.shape) for core in cores]
    across = len({columns.start for _, columns in cores})
    spotted = sum(image.role in ("signal", "anchor") for image in tile.stacks)  # beads are few
    most = int(max(600, min(prod(tile.shape) / 700, 3000, 50_000 / max(spotted, 1))))
    jobs = [
        (stack, chunk, sigma, factor, image.role, most)
        for image, stack in tile.stacks.items()
        for chunk in chunks
    ]
    task_bytes = per_pixel * min(side**2, prod(tile.shape))
    outputs = iter(
        run_tasks(_read, jobs, "Finding spots", task_bytes=task_bytes, checkpoint=len(chunks) > 1)
    )
    found = {}
    for image in tile.stacks:
        parts = [next(outputs) for _ in chunks]
        spots, small, focus = ([part[k] for part in parts] for k in ("spots", "thumbnail", "focus"))
        rows = [small[i : i + across] for i in range(0, len(small), across)]
        thumbnail = np.block(rows) if len(small) > 1 else small[0]
        kept = brightest(np.concatenate(spots), most) if len(spots) > 1 else spots[0]
        widths = np.concatenate([part["widths"] for part in parts])
        width = float(quantile(widths, 0.3)) if len(widths) >= 25 else np.nan
        found[image] = Features(kept, thumbnail, np.sum(focus, axis=0), width)
    return found


def measure_sigma(experiment: Experiment) -> float:
    """The typical width of bright spots, from the middle of a few images."""
    tiles = experiment.tiles
    picks = dict.fromkeys(len(tiles) * k // 4 for k in (2, 1, 3, 0))
    stacks = [s for k in picks for i, s in tiles[k].stacks.items() if i.role == "signal"]
    widths = []
    for stack in stacks[:: len(stacks) // 7 + 1]:
        middle = central_window(stack.shape, 384)
        planes = load(stack[(slice(None, None, stack.shape[0] // 12 + 1), *middle)])
        flat = _project(planes)
        flat = flat[_filled(flat)]
        spots = find_peaks(flat, 1.5)
        widths += list(scales(flat, spots[np.argsort(-spots[:, 3])[:30]]))
    if len(widths) < 5:
        return _USUAL_SIGMA
    # Clumps and granules are wider than spots, so the narrower half says more.
    return round(float(quantile(np.array(widths), np.linspace(0.1, 0.6, 11)).mean()), 2)


def _bytes_per_pixel(tile: Tile) -> int:
    return 32 + 2 * max(s.shape[0] * np.dtype(s.dtype).itemsize for s in tile.stacks.values())


def _read(stack: Array, chunk: Chunk, sigma: float, factor: int, role: Role, most: int) -> Arrays:
    planes = _planes(stack, chunk.window)
    keep_overview(stack, planes, chunk.window)
    flat = _project(planes)
    filled = _filled(flat)
    spots, widths = np.zeros((0, 4)), np.zeros(0)
    if role in SPOTTED:
        spots = find_peaks(flat[filled], sigma)
        spots[:, :2] += [side.start for side in filled]
        spots = brightest(spots[chunk.holds(*(np.rint(spots[:, :2]) + chunk.corner).T)], most)
        spots[:_WITH_DEPTH, 2] = depths(planes, spots[:_WITH_DEPTH], sigma)
        spots[_WITH_DEPTH:, 2] = np.nan
        if role == "signal":
            widths = clear_widths(flat, spots, sigma)
        spots[:, :2] += chunk.corner
    focus = _contrast(planes, chunk.window, stack.shape[1:])
    thumbnail = _shrink(flat, chunk.inner, filled, factor)
    return {"spots": spots, "thumbnail": thumbnail, "focus": focus, "widths": widths}


def _planes(stack: Array, window: Window) -> Planes:
    """A window of a stack; with no copy if that is all of a file which can be mapped."""
    is_whole = tuple(side.stop - side.start for side in window) == stack.shape[1:]
    views = stack.mapped() if is_whole and hasattr(stack, "mapped") else None
    return views or load(stack[(slice(None), *window)])


def _contrast(planes: Planes, window: Window, shape: tuple[int, ...]) -> np.ndarray:
    """The sums of squares about the mean, of some pixels in each block of each plane."""
    step = max(4, min(shape) // 128)
    down, across = (
        (np.arange(part.start, part.stop, step) * FOCUS_BLOCKS // side == np.c_[:FOCUS_BLOCKS])
        for part, side in zip(window, shape, strict=True)
    )
    count, found = np.maximum(np.outer(down.sum(1), across.sum(1)), 1), []
    for plane in planes:
        some = _project(plane[None, ::step, ::step]).astype(float)
        some -= some[0, 0]
        sums, squares = (down @ one @ across.T for one in (some, some**2))
        found.append(squares - sums**2 / count)
    return np.array(found)


def _project(planes: Planes) -> np.ndarray:
    """The maximum over planes: of 8 or 16 bits as they are, or else as finite float32."""
    flat = planes[0]
    if len(planes) > 1:
        flat = np.empty(flat.shape, flat.dtype)
        for top in range(0, len(flat), _STRIP):
            strip, *others = (one[top : top + _STRIP] for one in (flat, *planes))
            np.fmax(others[0], others[1], out=strip)
            for other in others[2:]:
                np.fmax(strip, other, out=strip)
    if flat.dtype in (np.uint8, np.uint16):
        return flat
    flat = flat.astype(np.float32, order="C")
    np.copyto(flat, 0, where=~np.isfinite(flat))
    return flat


def _shrink(flat: np.ndarray, inner: Window, filled: Window, factor: int) -> np.ndarray:
    small = cv2.medianBlur(flat, 3)[inner]  # without hot pixels
    if small.dtype == np.uint8 or small[::8, ::8].max() < 256:
        small = small.astype(np.float32)  # or rounding would lose faint detail
    # OpenCV halves an image several times as fast as it quarters one.
    for step in (2, 2) if factor == 4 else (factor,):
        size = small.shape[1] // step, small.shape[0] // step
        small = cv2.resize(small, size, interpolation=cv2.INTER_AREA)
    small = small.astype(np.float32, copy=False)
    for axis, (part, good) in enumerate(zip(inner, filled, strict=True)):
        start = np.arange(part.start, part.stop, factor)
        small.swapaxes(0, axis)[(start < good.start) | (start + factor > good.stop)] = np.nan
    return small


def _filled(flat: np.ndarray) -> Window:
    """The window within any border of zeros, whose edge would otherwise pass for structure."""
    if all(edge.any() for edge in (flat[0], flat[-1], flat[:, 0], flat[:, -1])):
        return slice(0, flat.shape[0]), slice(0, flat.shape[1])
    rows, columns = np.flatnonzero(flat.any(1)), np.flatnonzero(flat.any(0))
    if not len(rows):
        return slice(0, 0), slice(0, 0)
    return slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)
