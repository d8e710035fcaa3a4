"""Choosing where the tiles lie, from the best evidence that there is."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

import cv2
import numpy as np
from natsort import natsorted

from napari_stx.io.layout import Entry
from napari_stx.io.options import Options
from napari_stx.io.raw import positions
from napari_stx.io.stack import Stack
from napari_stx.model.errors import InputError

Placement = Literal["stage", "exact", "unknown"]
_MAX_PAIRS = 8  # of neighbours, on which the overlap is measured
_MIN_CORRELATION = 0.5


def place(
    entries: Sequence[Entry],
    stacks: Mapping[str, Stack],
    table: Path | None,
    pixel_um: float | None,
    options: Options,
) -> tuple[dict[str, tuple[int, int]], Placement, str]:
    """Each tile's origin, how sure that is, and a warning if one is due.

    `stacks` has one image of each tile. Excluded tiles keep their place, so the rest do not move.
    """
    placed = [e for e in reversed(entries) if e.tile and (e.used or e.excluded)]
    names, shape = natsorted({e.tile for e in placed}), next(iter(stacks.values())).shape[1:]
    stage = {entry.tile: entry.stage_um for entry in placed if entry.stage_um}
    cells = {entry.tile: entry.cell for entry in placed if entry.cell}
    staged = set(stacks) <= set(stage) and len(set(stage.values())) == len(stage)
    if staged and pixel_um and len(stage) > 1:
        staged = not _coincide(np.array([*stage.values()]) / pixel_um, shape)
    placement: Placement = "stage"
    warning = ""
    if len(names) == 1:
        places, placement = np.zeros((1, 2)), "exact"
    elif table:
        places = positions.read_positions(table, names, pixel_um)
        if _coincide(places, shape):
            raise InputError(
                f"{table} puts the tiles on top of each other: check --pixel-size, or name the "
                "columns' unit, as in x_mm and y_mm. For rows and columns of tiles, use --grid."
            )
    elif staged and pixel_um and not options.grid:
        names = natsorted(stage)
        places = np.array([stage[name] for name in names]) / pixel_um
        # Tiles that abut to the pixel were cut from one picture.
        steps = (places - places.min(0)) / shape
        placement = "exact" if np.allclose(steps, steps.round(), 0, 1e-4) else "stage"
    elif options.grid or len(cells) == len(names):
        grid = options.grid
        at = positions.grid_cells(grid, names) if grid else positions.ranks(cells, names)
        overlap = options.overlap
        if overlap is None:
            pairs = zip(names, at.tolist(), strict=True)
            overlap = _measure_overlap({(y, x): stacks[n] for n, (y, x) in pairs if n in stacks})
            warning = (
                "" if overlap else "The tiles seem not to overlap: if they do, give --overlap."
            )
        places, placement = at * np.multiply(shape, 1 - overlap), "stage" if overlap else "exact"
    else:
        places, placement = positions.side_by_side(len(names), shape), "unknown"
        remedy = "--pixel-size" if staged else "--positions or --grid"
        warning = (
            f"The tiles' places are unknown, so they lie apart: if they overlap, give {remedy}."
        )
    whole = np.round(places - places.min(0)).astype(int).tolist()
    return {name: (y, x) for name, (y, x) in zip(names, whole, strict=True)}, placement, warning


def _coincide(places: np.ndarray, shape: tuple[int, ...]) -> bool:
    """Whether tiles nearly cover their neighbours, so that most would count for nothing."""
    places = places / shape
    some = places[:: len(places) // 100 + 1]
    return bool(np.median([np.partition(np.abs(places - p).max(1), 1)[1] for p in some]) < 0.1)


def _measure_overlap(stacks: Mapping[tuple[int, int], Stack]) -> float:
    """The share of a tile that its neighbour shows too; 0 for tiles cut from one picture.

    A strip along one tile's edge is sought in the near half of its neighbour. Both edges and both
    directions are tried, since the stage's axes may lie any way against the camera's.
    """
    pairs = [
        (stacks[row, column], stacks[after])
        for row, column in stacks
        for after in ((row, column + 1), (row + 1, column))
        if after in stacks
    ]
    shares = []
    for pair in pairs[:: max(len(pairs) // _MAX_PAIRS, 1)][:_MAX_PAIRS]:
        a, b = (_high_pass(stack[stack.shape[0] // 2]) for stack in pair)
        score, share = max(_match_edge(*two) for two in ((a, b), (b, a), (a.T, b.T), (b.T, a.T)))
        shares += [share] if score > _MIN_CORRELATION else []
    agreeing = [share for share in shares if abs(share - np.median(shares)) < 0.03]
    return float(np.median(agreeing)) if len(agreeing) >= min(2, len(pairs)) > 0 else 0.0


def _high_pass(plane: np.ndarray) -> np.ndarray:
    pixels = cv2.medianBlur(np.nan_to_num(plane.astype(np.float32)), 3)
    while max(pixels.shape) > 1024:
        pixels = cv2.pyrDown(pixels)
    detail = pixels - cv2.GaussianBlur(pixels, (0, 0), 4)
    # Without this, one bright spot would match any other.
    return np.tanh(detail / (2 * np.median(np.abs(detail)) + 1e-6)).astype(np.float32)


def _match_edge(left: np.ndarray, right: np.ndarray) -> tuple[float, float]:
    height, width = left.shape
    margin, strip = height // 16 + 1, max(width // 32, 6)
    if min(height, width) < 32:
        return 0.0, 0.0
    near = np.ascontiguousarray(left[:, width // 2 :])
    edge = np.ascontiguousarray(right[margin:-margin, :strip])
    if not edge.std():
        return 0.0, 0.0
    _, score, _, (column, _) = cv2.minMaxLoc(cv2.matchTemplate(near, edge, cv2.TM_CCOEFF_NORMED))
    return score, 1 - (width // 2 + column) / width
