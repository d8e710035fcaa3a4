"""A figure as a PNG for the report: laid out once, drawn once, and cropped to what it shows."""

from __future__ import annotations

import io

import cv2
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

_DPI = 150
_SPARE, _MARGIN = 0.5, 0.1  # inches: drawn beyond the figure's edges, and kept around its ink


def as_png(figure: Figure) -> bytes:
    """On white. The figure keeps its present layout from then on."""
    figure.set_dpi(_DPI)
    canvas = FigureCanvasAgg(figure)
    if layout := figure.get_layout_engine():
        layout.execute(figure)
    figure.set_layout_engine(None)
    # Cropping by bbox_inches="tight" would measure and draw everything once more.
    figure.savefig(
        io.BytesIO(), format="raw", dpi=_DPI, bbox_inches=figure.bbox_inches.padded(_SPARE)
    )
    pixels = np.asarray(canvas.buffer_rgba())
    left, top, width, height = cv2.boundingRect((pixels.view("u4") != 2**32 - 1).view("u1"))
    margin = round(_MARGIN * _DPI)
    rows = slice(max(top - margin, 0), top + height + margin)
    columns = slice(max(left - margin, 0), left + width + margin)
    return cv2.imencode(".png", cv2.cvtColor(pixels[rows, columns], cv2.COLOR_RGBA2BGR))[
        1
    ].tobytes()
