"""A scatter plot of very many dots, drawn as one picture and not dot by dot."""

from __future__ import annotations

from typing import Any

import cv2
import numpy as np
from matplotlib.artist import allow_rasterization
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.markers import MarkerStyle
from matplotlib.transforms import IdentityTransform

_FEW = 2000  # dots, which matplotlib draws as quickly
_SAMPLES_ACROSS = 4.5  # a dot, at least, for its edge to look smooth


class Dots(PathCollection):
    """Discs of one size with no edges. Opaque ones go through a supersampled z-buffer."""

    @allow_rasterization
    def draw(self, renderer: Any) -> None:
        self.update_scalarmappable()
        colours, places = np.asarray(self.get_facecolor()), np.asarray(self.get_offsets())
        if len(places) < _FEW or not self.get_visible() or (colours[:, 3] < 1).any():
            return super().draw(renderer)
        assert self.axes is not None
        corner, far = np.rint(self.axes.bbox.get_points()).astype(int)
        if (far > corner).all():
            places = self.get_offset_transform().transform(places) - corner + 0.5
            width = renderer.points_to_pixels(self.get_sizes()[0] ** 0.5)
            context = renderer.new_gc()
            renderer.draw_image(context, *corner, _picture(places, colours, width, far - corner))
            context.restore()
        self.stale = False
        return None


def scatter(axes: Axes, places: Any, area: float, **colour: Any) -> Dots:
    """Dots at (x, y), of an area in square points, coloured as a `PathCollection` is."""
    disc, places = MarkerStyle("o"), np.asarray(places, float).reshape(-1, 2)
    path = disc.get_path().transformed(disc.get_transform())
    dots = Dots([path], [area], offsets=places, offset_transform=axes.transData, **colour)
    dots.set(transform=IdentityTransform(), linewidth=0, rasterized=True, in_layout=False)
    axes.add_collection(dots, autolim=False)
    axes.update_datalim(places)
    axes.autoscale_view()
    return dots


def _picture(places: np.ndarray, colours: np.ndarray, width: float, size: np.ndarray) -> np.ndarray:
    """8-bit RGBA of a (width, height), from the bottom row up. Later dots cover earlier ones."""
    fine = int(np.clip(np.ceil(_SAMPLES_ACROSS / width), 2, 4))
    x, y = places.T * fine
    inside = np.flatnonzero((x >= 0) & (x < size[0] * fine) & (y >= 0) & (y < size[1] * fine))
    front = np.zeros(size[::-1] * fine, np.uint16 if len(places) < 2**16 else np.float32)
    front[y[inside].astype(int), x[inside].astype(int)] = inside + 1
    front = cv2.dilate(front, _disc(width * fine))
    palette = np.zeros((len(places) + 1, 4), np.uint8)
    palette[1:] = 255 * colours + 0.5
    pixels = palette.view(np.uint32).take(front.astype(np.intp)).view(np.uint8)
    mixed = cv2.resize(pixels.reshape(*front.shape, 4), size.tolist(), interpolation=cv2.INTER_AREA)
    return cv2.cvtColor(mixed, cv2.COLOR_mRGBA2RGBA)


def _disc(width: float) -> np.ndarray:
    reach = int(width / 2)
    y, x = np.ogrid[-reach : reach + 1, -reach : reach + 1]
    return (np.hypot(y, x) <= width / 2).astype(np.uint8)
