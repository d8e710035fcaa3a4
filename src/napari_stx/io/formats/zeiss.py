"""Zeiss CZI. The tiles of a mosaic stay apart, since each round is registered tile by tile."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from napari_stx.io.formats import zeiss_subblocks
from napari_stx.io.formats.header import Header, PixelSource, check_planes, micrometres, unsupported
from napari_stx.io.formats.member import parse_xml
from napari_stx.io.formats.zeiss_subblocks import Subblock
from napari_stx.model.warp import Window

_UNPROCESSED = {
    "H": "phases of raw Airyscan, ApoTome or SIM data",
    "I": "directions of illumination",
    "V": "views",
    "R": "rotations",
    "B": "blocks of acquisition",
}


def headers(path: Path) -> list[Header]:
    """A header for each tile of each scene. A frame is a subblock's number times three colours."""
    stamp = PixelSource.of(path, "zeiss", (0, 0), "u1").stamp
    blocks = [*zeiss_subblocks.directory(str(path), stamp).values()]
    if not blocks:
        return []
    zeiss_subblocks.locate(path, max(blocks, key=lambda block: block.position))  # All there?
    _refuse_unprocessed(path, blocks)
    root = parse_xml(zeiss_subblocks.metadata(path))
    pixel, plane = (
        micrometres(root.findtext(f".//Scaling/Items/Distance[@Id='{axis}']/Value"), "m")
        for axis in "XZ"
    )
    listed = root.iterfind(".//Information/Image/Dimensions/Channels/Channel")
    names = [channel.get("Name", "") for channel in listed]
    planes = np.array([block.plane for block in blocks])
    first_time, last = planes[:, 0].min(), planes[:, :2].max(0)
    scenes = _grouped(blocks, "scene")
    shifts = _shifts(path, root, scenes, pixel or 0.0)
    found = []
    for scene, own in scenes.items():
        fused = _is_fused(own)
        for tile in [own] if fused else _grouped(own, "mosaic").values():
            # Two cameras may cover different parts of one tile.
            composed = fused or len({block.shape[:2] for block in tile}) > 1
            corner, shape = _box(tile if composed else tile[:1])
            source = PixelSource.of(path, "zeiss", shape, np.result_type(*{b.dtype for b in tile}))
            source.detail = "scene" if fused else "tile" * composed
            stage = {0: tuple((corner * pixel + shifts[scene]).tolist())} if pixel else {}
            frames = _frames(tile, first_time, last)
            found.append(Header(source, "TCZS", frames, names, pixel, plane, stage))
    return found


def _grouped(blocks: Iterable[Subblock], by: str) -> dict[int, list[Subblock]]:
    groups = defaultdict(list)
    for block in blocks:
        groups[getattr(block, by) or 0].append(block)
    return dict(sorted(groups.items()))


def _refuse_unprocessed(path: Path, blocks: list[Subblock]) -> None:
    """Refuse several images of one plane, which ZEN has yet to make into one."""
    first: dict[object, Subblock] = {}
    for block in blocks:
        twin = first.setdefault((block.scene, block.mosaic, block.plane), block)
        for axis, what in _UNPROCESSED.items():
            if twin.index.get(axis) != block.index.get(axis):
                count = len({one.index.get(axis) for one in blocks})
                raise unsupported(path, f"{count} {what}", "process or split it in ZEN")


def _is_fused(scene: list[Subblock]) -> bool:
    """Whether the subblocks are pieces of one picture, and not the frames of a camera."""
    places = {(block.mosaic, block.plane) for block in scene}
    sizes = {(block.plane, block.shape) for block in scene}
    return len(places) < len(scene) or len(sizes) > len({block.plane for block in scene})


def _box(blocks: Sequence[Subblock]) -> tuple[np.ndarray, list[int]]:
    """The corner and shape that hold the subblocks."""
    corners = np.array([block.corner for block in blocks])
    ends = corners + [block.shape[:2] for block in blocks]
    return corners.min(0), (ends.max(0) - corners.min(0)).tolist()


def _frames(tile: list[Subblock], first_time: int, last: np.ndarray) -> np.ndarray:
    """Times and channels are counted over the whole file, so that a gap moves no round."""
    where = np.array([block.plane for block in tile])
    where -= first_time, 0, where[:, 2].min()
    colours = np.arange(min(max(block.shape[2] for block in tile), 3))
    shape = last[0] - first_time + 1, last[1] + 1, where[:, 2].max() + 1, len(colours)
    check_planes(shape)
    frames = np.full(shape, -1, np.int64)
    frames[tuple(where.T)] = np.array([3 * block.number for block in tile])[:, None] + colours
    return frames


def _shifts(
    path: Path, root: ElementTree.Element, scenes: dict[int, list[Subblock]], pixel_um: float
) -> dict[int, np.ndarray]:
    """From the pixels of each scene to the stage, in micrometres.

    Pixels may be counted from the stage's origin, from the file's corner or from each scene's.
    """
    corners = {scene: tuple(_box(blocks)[0]) for scene, blocks in scenes.items()}
    piled = len(set(corners.values())) < len(scenes)
    shifts: dict[int, np.ndarray] = {}
    for scene, blocks in scenes.items():
        if shifts and not piled:
            shifts[scene] = shifts[min(shifts)]
            continue
        listed = root.findtext(f".//Dimensions/S/Scenes/Scene[@Index='{scene}']/CenterPosition")
        centre, part = _centre_um(path, blocks[0]), blocks[:1]
        if centre is None and listed and piled:
            centre, part = np.array(listed.split(",")[1::-1], float), blocks
        corner, shape = _box(part)
        middle = (corner + np.divide(shape, 2)) * pixel_um
        shifts[scene] = np.zeros(2) if centre is None else centre - middle
    return shifts


def _centre_um(path: Path, block: Subblock) -> np.ndarray | None:
    """Where the middle of a subblock lay on the stage, if its tags say."""
    xml = zeiss_subblocks.locate(path, block)[0]
    try:
        tags = parse_xml(xml)
        stage = [float(tags.findtext(f"Tags/Stage{axis}Position", "")) for axis in "YX"]
        offset = [float(tags.findtext(f"Tags/RoiCenterOffset{axis}", "0")) for axis in "YX"]
    except (ElementTree.ParseError, ValueError):
        return None
    return np.add(stage, offset) if any(stage) else None


def read(source: PixelSource, frames: Sequence[int], window: Window) -> Iterator[np.ndarray]:
    """Windows of planes."""
    blocks = zeiss_subblocks.directory(source.path, source.stamp)
    for number, colours in groupby(frames, lambda frame: frame // 3):
        if source.detail:
            pixels = _composed(source, blocks.values(), blocks[number], window)
        else:
            pixels = zeiss_subblocks.pixels(source, blocks[number])[window]
        # A grey channel beside a coloured one has the same pixels in each colour.
        yield from (np.array(pixels[..., frame % 3 % pixels.shape[2]]) for frame in colours)


def _composed(
    source: PixelSource, blocks: Iterable[Subblock], like: Subblock, window: Window
) -> np.ndarray:
    """A window of the plane that `like` is a piece of. Pieces with a higher index lie on top."""
    whole = source.detail == "scene"
    pieces = [b for b in blocks if b.scene == like.scene and (whole or b.mosaic == like.mosaic)]
    sides = [side.indices(n)[:2] for side, n in zip(window, source.shape, strict=True)]
    low, high = np.transpose(sides) + _box(pieces)[0]
    out = np.zeros((*(high - low), min(like.shape[2], 3)), source.dtype)
    for block in sorted((b for b in pieces if b.plane == like.plane), key=lambda b: b.mosaic or 0):
        corner = np.array(block.corner)
        start, stop = np.maximum(low, corner), np.minimum(high, corner + block.shape[:2])
        if (start < stop).all():
            target, inside = (
                tuple(map(slice, start - zero, stop - zero)) for zero in (low, corner)
            )
            out[target] = zeiss_subblocks.pixels(source, block)[inside][..., :3]
    return out
