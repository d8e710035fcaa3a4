"""An axis drawn by moving one tick along it, for a figure that is drawn only once.

matplotlib makes five artists for each tick, and measures them all several times a draw.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axis import Tick
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox


def use_quick_axes(figure: Figure) -> None:
    """Replace each axis that has only major ticks and a label."""
    for axes in (one for one in figure.axes if one.axison):
        for axis in (axes.xaxis, axes.yaxis):
            formatter = axis.get_major_formatter()
            formatter.set_locs(list(axis.get_majorticklocs()))
            if axis.get_visible() and not (formatter.get_offset() or len(axis.get_minorticklocs())):
                axis.set_visible(False)
                axes.add_artist(_QuickAxis(axis)).set(clip_on=False, zorder=axis.get_zorder())


class _QuickAxis(Artist):
    def __init__(self, axis: Any) -> None:
        super().__init__()
        self._axis = axis

    def draw(self, renderer: Any) -> None:
        for tick in self._ticks():
            tick.draw(renderer)
        if self._axis.get_label_text():
            self.get_tightbbox(renderer)
            self._axis.label.draw(renderer)

    def get_tightbbox(self, renderer: Any = None) -> Bbox:
        """The room that it takes. This puts the label beside the ticks."""
        axis, label = self._axis, self._axis.label
        texts = (text for tick in self._ticks() for text in (tick.label1, tick.label2))
        boxes = [text.get_window_extent(renderer) for text in texts if text.get_visible()]
        box = Bbox.union([axis.axes.bbox, *boxes])
        if not label.get_text():
            return box
        pad, side = axis.labelpad * axis.axes.figure.dpi / 72, axis.get_label_position()
        edges = {"left": box.x0 - pad, "right": box.x1 + pad}
        edges |= {"bottom": box.y0 - pad, "top": box.y1 + pad}
        is_across = axis.axis_name == "x"
        (label.set_y if is_across else label.set_x)(edges[side])
        # As in matplotlib, a label that is longer than its axis does not squeeze the plot.
        own = label.get_window_extent(renderer)
        x, y = (box.intervalx, own.intervaly) if is_across else (own.intervalx, box.intervaly)
        return Bbox.union([box, Bbox.from_extents(x[0], y[0], x[1], y[1])])

    def _ticks(self) -> Iterator[Tick]:
        """The first tick, at each place in turn."""
        axis = self._axis
        tick, places = axis.majorTicks[0], axis.get_majorticklocs()
        low, high = sorted(axis.get_view_interval())
        slack = 1e-10 * (high - low)
        for place, text in zip(places, axis.major.formatter.format_ticks(places), strict=True):
            if low - slack <= place <= high + slack:
                tick.update_position(place)
                tick.label1.set_text(text)
                tick.label2.set_text(text)
                yield tick
