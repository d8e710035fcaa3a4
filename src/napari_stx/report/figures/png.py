"""A figure as a PNG for the report: drawn once with room to spare, and cropped to its ink.

matplotlib's own way measures every label three times before it draws one.
"""

from __future__ import annotations

import io

import cv2
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from napari_stx.report.figures.quick_axis import use_quick_axes

_DPI = 150
_SPARE, _MARGIN = 1.6, 0.1  # inches: beyond the figure's edges, for the longest names; around ink
_GROWTH = 1.12  # which makes a plot about as large as a layout would


def as_png(figure: Figure) -> bytes:
    """On white. The figure is of no other use afterwards."""
    figure.set_dpi(_DPI)
    canvas, layout = FigureCanvasAgg(figure), figure.get_layout_engine()
    use_quick_axes(figure)
    # The labels of a lone plot can run into nothing, so it needs no layout.
    plots = [axes for axes in figure.axes if axes.get_label() != "<colorbar>"]
    if len(plots) == 1 and not (figure.legends or figure.texts):
        figure.set_size_inches(*figure.get_size_inches() * _GROWTH)
    elif layout:
        layout.execute(figure)
    figure.set_layout_engine(None)
    paper = figure.bbox_inches.padded(_SPARE)
    figure.savefig(io.BytesIO(), format="raw", dpi=_DPI, bbox_inches=paper)
    pixels = np.asarray(canvas.buffer_rgba())
    left, top, width, height = cv2.boundingRect((pixels.view("u4") != 2**32 - 1).view("u1"))
    margin = round(_MARGIN * _DPI)
    rows = slice(max(top - margin, 0), top + height + margin)
    columns = slice(max(left - margin, 0), left + width + margin)
    cropped = cv2.cvtColor(pixels[rows, columns], cv2.COLOR_RGBA2BGR)
    return cv2.imencode(".png", cropped)[1].tobytes()
