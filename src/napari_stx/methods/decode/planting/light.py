"""The light of planted copies: their donors' spots, in the images of their own words."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from napari_stx.model.tasks import Arrays

from .donors import Donor, radius_px
from .neighbours import Optics


class Light(NamedTuple):
    """Each plant's unmixed light, which is the product of its `heights` and its `spots`."""

    spots: Sequence[np.ndarray]
    """(spot, z, y, x) for each: its donor's."""
    heights: np.ndarray
    """(plant, image, spot): how bright each spot is in each image."""
    corners: np.ndarray
    """(plant, 3): the first voxel of its spots."""
    places: np.ndarray
    """(plant, 3): its true position."""

    def add_to(self, pixels: np.ndarray, mixing: np.ndarray, ceiling: np.ndarray) -> None:
        """Add the light, as the camera sees it up to its `ceiling`, to (image, z, y, x) pixels."""
        mixed = (mixing @ self.heights).astype(np.float32)
        for spots, heights, (z, y, x) in zip(self.spots, mixed, self.corners.tolist(), strict=True):
            count, planes, rows, columns = spots.shape
            patch = pixels[:, z : z + planes, y : y + rows, x : x + columns]
            light = (heights[:, :count] @ spots.reshape(count, -1)).reshape(patch.shape)
            light += patch
            patch[:] = np.minimum(light, ceiling, out=light)

    def at(self, voxels: np.ndarray) -> np.ndarray:
        """The (voxel, image) unmixed light at (voxel, 3) places."""
        light = np.zeros((len(voxels), self.heights.shape[1]))
        steps = voxels[:, None] - self.corners
        size = np.reshape([spots.shape[1:] for spots in self.spots], (-1, 3))
        for voxel, plant in np.argwhere(((steps >= 0) & (steps < size)).all(2)).tolist():
            values = self.spots[plant][:, *steps[voxel, plant]]
            light[voxel] += self.heights[plant, :, : len(values)] @ values
        return light


def draw_copies(
    copies: Arrays,
    sites: np.ndarray,
    donors: Sequence[Donor],
    optics: Optics,
    rng: np.random.Generator,
) -> Light:
    """The light of `copies` (``word``, ``amplitude``, ``relative`` heights) at (y, x) `sites`.

    Each gets the spots of a donor that is about as bright, since dim spots are often those that are
    wide or out of focus.
    """
    amplitude = copies["amplitude"][:, None]
    brightness = np.log([donor.amplitude for donor in donors])
    gap = brightness - np.maximum(np.log(amplitude), brightness.min()) - 0.2
    chosen = np.argmax(rng.gumbel(size=gap.shape) - 0.5 * (gap / 0.3) ** 2, axis=1)
    counts = np.array([len(donor.spots) for donor in donors])
    lit = optics.codes[copies["word"]]
    turn = (lit.cumsum(1) - 1) % counts[chosen, None]
    heights = lit * amplitude * copies["relative"]
    first = np.array([donor.first_plane for donor in donors])[chosen]
    return Light(
        [donors[one].spots for one in chosen],
        heights[..., None] * (turn[..., None] == np.arange(counts.max())),
        np.c_[first, sites - radius_px(optics)],
        np.array([donor.centre for donor in donors])[chosen] + np.c_[0 * first, sites],
    )
