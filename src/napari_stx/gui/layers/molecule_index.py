"""Molecules sorted into a grid, so that drawing a view costs what the view holds."""

from __future__ import annotations

from typing import Any

import cv2
import numpy as np
import pandas as pd

from napari_stx.gui.layers.rendered import Patch
from napari_stx.model.codebook import kind_of
from napari_stx.model.experiment import Region
from napari_stx.model.jit import kernel
from napari_stx.report.palette import gene_colours

MOST_DOTS = 150_000
"""With more molecules than this in view, their density is drawn instead."""

_DENSITY_SAMPLE = 1_000_000


class MoleculeIndex:
    """The calls of one table. `show` chooses which of them are counted, drawn and picked."""

    def __init__(self, calls: pd.DataFrame) -> None:
        self.genes = [str(name) for name in calls["gene"].cat.categories]
        y, x, z = (calls[axis].to_numpy(float) for axis in "yxz")
        codes = calls["gene"].cat.codes.to_numpy().astype(np.int32)
        self.extent: Region = (y.min(), x.min(), y.max(), x.max()) if len(y) else (0, 0, 1, 1)
        top, left, bottom, right = map(float, self.extent)
        self._side = int(np.clip(np.sqrt(len(y) / 300), 1, 256))
        self._cell = max(bottom - top, right - left, 1e-6) * (1 + 1e-6) / self._side
        self._starts, self._rows, self._y, self._x, self._gene = _counting_sort(
            y, x, codes, top, left, self._cell, self._side
        )
        self.is_deep = bool(len(z) and z.min() < z.max())
        self._z = z.astype(np.float32)[self._rows] if self.is_deep else np.zeros(0, np.float32)
        self.colours = gene_colours(self.genes)
        self.is_control = _bincount(codes, calls["is_control"].to_numpy(bool), len(self.genes)) > 0
        self.is_control |= np.array([kind_of(name) != "gene" for name in self.genes], bool)
        self._visible = np.zeros(len(y), bool)
        self.keep(self.passing(calls))
        self.show(~self.is_control)
        # Compile now, away from the GUI thread.
        for most in (-1, MOST_DOTS):
            self.draw(Patch(top - 9, left - 9, 1.0, 4, 4), most=most)

    def passing(self, calls: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        """For `keep`: which of these same calls pass, and how many of each gene."""
        kept = (calls["rejected"] == "").to_numpy()[self._rows]
        return kept, _bincount(self._gene, kept, len(self.genes))

    def keep(self, passing: tuple[np.ndarray, np.ndarray]) -> None:
        """Count only these calls, from the next `show` on."""
        self.kept, self.counts = passing, passing[1]

    def show(self, genes: np.ndarray, depths: tuple[float, float] | None = None) -> None:
        """Choose genes by a mask over `genes`, and perhaps a range of z."""
        low, high = depths if depths and self.is_deep else (np.nan, np.nan)
        self._counts = _mark_visible(
            self._starts, self._gene, self.kept[0], genes, self._z, low, high, self._visible
        )

    def count(self, region: Region) -> int:
        """How many shown molecules lie in a region."""
        return _count(*self._within(region), self._counts)

    def rows(self, region: Region, most: int) -> np.ndarray:
        """The table's rows for the shown molecules in a region: an even sample, if too many."""
        stride = -(-max(self.count(region), 1) // most)
        return self._rows[_gather(*self._within(region), stride)]

    def nearest(self, y: float, x: float, reach: float) -> int | None:
        """The table's row for the nearest shown molecule, if one is within reach."""
        near = _gather(*self._within((y - reach, x - reach, y + reach, x + reach)), 1)
        if not len(near):
            return None
        y, x = y - self.extent[0], x - self.extent[1]
        distance = np.hypot(self._y[near] - y, self._x[near] - x)
        return int(self._rows[near[distance.argmin()]]) if distance.min() <= reach else None

    def draw(
        self, patch: Patch, size: float = 1.0, spot: float = 0.0, most: int = MOST_DOTS
    ) -> np.ndarray:
        """An RGBA picture: a dot for each molecule, or where they are too many, their density.

        Dots shrink as they crowd, and grow up to the radius `spot` as the view closes in.
        """
        region = patch.grown(8 * size)
        count, pixels = self.count(region), patch.rows * patch.columns
        dots = count <= min(most, pixels // 2 + 8)
        budget = min(_DENSITY_SAMPLE, 4 * pixels + 1)
        found = _gather(*self._within(region), 1 if dots else max(1, count // budget))
        top, left = patch.top - self.extent[0], patch.left - self.extent[1]
        molecules = found, self._y, self._x, self._gene, self.colours, top, left
        if dots:
            widest = np.clip(spot / patch.step, 3.0, 5.5)
            radius = size * np.clip(np.sqrt(0.045 * pixels / max(count, 1)), 1.0, widest)
            return _draw_dots(*molecules, patch.step, patch.rows, patch.columns, radius)
        rows, columns = -(-patch.rows // 3), -(-patch.columns // 3)
        sums = _sum_colours(*molecules, 3 * patch.step, rows, columns)
        sums = cv2.GaussianBlur(sums, (0, 0), 0.8)
        shaded = cv2.resize(_shade(sums), (3 * columns, 3 * rows), interpolation=cv2.INTER_LINEAR)
        return shaded[: patch.rows, : patch.columns]

    def _within(self, region: Region) -> tuple[Any, ...]:
        box = np.array(region, float) - np.tile(self.extent[:2], 2)
        # Rounded as the positions were, so that a molecule on the very edge is inside.
        box = box.astype(np.float32).astype(float)
        cells = np.clip(box // self._cell, 0, self._side - 1).astype(np.int64)
        return self._starts, self._side, cells, box, self._y, self._x, self._visible


@kernel
def _counting_sort(
    y: Any, x: Any, codes: Any, top: float, left: float, cell: float, side: int
) -> Any:
    starts = np.zeros(side * side + 1, np.int64)
    for i in range(len(y)):
        starts[int((y[i] - top) / cell) * side + int((x[i] - left) / cell) + 1] += 1
    starts = np.cumsum(starts)
    at = starts.copy()
    rows, gene = np.empty(len(y), np.uint32), np.empty(len(y), np.int32)
    down, across = np.empty(len(y), np.float32), np.empty(len(y), np.float32)
    for i in range(len(y)):
        bucket = int((y[i] - top) / cell) * side + int((x[i] - left) / cell)
        j = at[bucket]
        at[bucket] += 1
        rows[j], down[j], across[j], gene[j] = i, y[i] - top, x[i] - left, codes[i]
    return starts, rows, down, across, gene


@kernel
def _bincount(codes: Any, counted: Any, size: int) -> Any:
    counts = np.zeros(size + 1, np.int64)
    for i in range(len(codes)):
        counts[codes[i]] += counted[i]
    return counts[:size]


@kernel
def _mark_visible(
    starts: Any, gene: Any, kept: Any, genes: Any, z: Any, low: float, high: float, visible: Any
) -> Any:
    counts = np.zeros(len(starts) - 1, np.int64)
    flat = np.isnan(low)
    for bucket in range(len(counts)):
        count = 0
        for i in range(np.uint64(starts[bucket]), np.uint64(starts[bucket + 1])):
            shown = kept[i] & genes[np.uint32(gene[i])] if gene[i] >= 0 else False
            if not flat:
                shown &= low <= z[i] < high
            visible[i] = shown
            count += shown
        counts[bucket] = count
    return counts


@kernel
def _count(
    starts: Any, side: int, cells: Any, box: Any, y: Any, x: Any, visible: Any, counts: Any
) -> int:
    total = 0
    for row in range(cells[0], cells[2] + 1):
        for column in range(cells[1], cells[3] + 1):
            bucket = row * side + column
            if cells[0] < row < cells[2] and cells[1] < column < cells[3]:
                total += counts[bucket]
                continue
            for i in range(starts[bucket], starts[bucket + 1]):
                total += visible[i] and box[0] <= y[i] <= box[2] and box[1] <= x[i] <= box[3]
    return total


@kernel
def _gather(
    starts: Any, side: int, cells: Any, box: Any, y: Any, x: Any, visible: Any, stride: int
) -> Any:
    found, count = np.empty(1024, np.int64), 0
    for row in range(cells[0], cells[2] + 1):
        first, last = starts[row * side + cells[1]], starts[row * side + cells[3] + 1]
        needed = count + (last - first) // stride + 1
        if needed > len(found):
            found = np.concatenate((found[:count], np.empty(2 * needed - count, np.int64)))
        for i in range(first, last, stride):
            if visible[i] and box[0] <= y[i] <= box[2] and box[1] <= x[i] <= box[3]:
                found[count] = i
                count += 1
    return found[:count]


@kernel
def _draw_dots(
    found: Any, y: Any, x: Any, gene: Any, colours: Any, top: float, left: float,
    step: float, rows: int, columns: int, radius: float,
) -> Any:  # fmt: skip
    out = np.zeros((rows, columns, 4), np.uint8)
    # A dark rim parts a dot from a spot or a cell of a like colour, once there is room for it.
    rim = 1.0 if radius >= 2.5 else 0.0
    reach = radius + rim + 1.5
    for i in found:
        down, across = (y[i] - top) / step - 0.5, (x[i] - left) / step - 0.5
        for r in range(max(0, int(down - reach) + 1), min(rows, int(down + reach) + 1)):
            for c in range(max(0, int(across - reach) + 1), min(columns, int(across + reach) + 1)):
                distance = np.hypot(r - down, c - across)
                cover = min(1.0, max(0.0, radius + rim + 0.5 - distance))
                light = min(1.0, max(0.0, radius + 0.5 - distance)) if rim else 1.0
                # Clear pixels take the colour too, or interpolation would darken each rim.
                if 255 * cover >= out[r, c, 3]:
                    for k in range(3):
                        out[r, c, k] = 255 * light * colours[gene[i], k]
                    out[r, c, 3] = 255 * cover
    return out


@kernel
def _sum_colours(
    found: Any, y: Any, x: Any, gene: Any, colours: Any, top: float, left: float,
    step: float, rows: int, columns: int,
) -> Any:  # fmt: skip
    sums = np.zeros((rows, columns, 4), np.float32)
    for i in found:
        r, c = (y[i] - top) / step, (x[i] - left) / step
        if 0 <= r < rows and 0 <= c < columns:
            for k in range(4):
                sums[int(r), int(c), k] += colours[gene[i], k]
    return sums


@kernel
def _shade(sums: Any) -> Any:
    """Opacity follows density. The hue is the genes' mean, pushed away from grey."""
    counts = sums[:, :, 3]
    typical = (counts * counts).sum() / max(counts.sum(), 1e-6)
    out = np.zeros(sums.shape, np.uint8)
    for r in range(sums.shape[0]):
        for c in range(sums.shape[1]):
            if counts[r, c] > 0:
                red, green, blue = sums[r, c, 0], sums[r, c, 1], sums[r, c, 2]
                grey = 0.6 * min(red, green, blue)
                for k in range(3):
                    out[r, c, k] = 255 * (sums[r, c, k] - grey) / (max(red, green, blue) - grey)
                out[r, c, 3] = 255 * min(1.0, 0.6 * counts[r, c] / typical)
    return out
