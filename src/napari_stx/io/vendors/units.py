"""Whether a table's positions can be micrometres."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy.spatial import KDTree

from napari_stx.io.options import Options
from napari_stx.model.checks import Remedy
from napari_stx.model.work import passed, stop
from napari_stx.numerics.superposition import sample_windows

_SPACING_UM = {"cells": (0.1, 2000.0), "molecules": (0.005, 100.0)}
"""Far beyond the pitches of arrays (0.5 to 200 um), and the spacings of real molecules."""
_SPAN_UM = (2.0, 150_000.0)  # a bacterium; twice a slide
_FEWEST = {"cells": 20, "molecules": 200}


def micrometres_per_unit(
    xy: np.ndarray,
    noun: str,
    stated: bool,
    options: Options,
    close: Callable[[], np.ndarray] | None = None,
) -> float:
    """The factor for positions of "cells" or "molecules", which may be `stated` to be micrometres.

    The pixel size overrides a stated unit only where that is impossible. If `xy` is a sample,
    `close` gives all points of a few places.
    """
    given = options.pixel_size_um
    step = 1.0 if stated else given or 1.0
    if not (stated or given) or len(xy) < _FEWEST[noun]:
        return step
    dense = close() if close else xy
    some = np.unique(dense[sample_windows(dense, thin=False).rows], axis=0)
    if len(some) < _FEWEST[noun]:
        return step
    # The upper quartile, since tissues on the same coordinates crowd each other.
    spacing = float(np.quantile(KDTree(some).query(some[::5], [2])[0], 0.75))
    span = float(
        np.ptp(np.quantile(xy[:: len(xy) // 10**5 + 1], [0.02, 0.98], axis=0), axis=0).max()
    )

    def possible(factor: float) -> bool:
        low, high = _SPACING_UM[noun]
        return low < spacing * factor < high and _SPAN_UM[0] < span * factor < _SPAN_UM[1]

    step = given if given and not possible(step) else step
    found = f"The {noun} lie {spacing * step:.3g} um apart and span {span * step:.3g} um"
    if possible(step):
        passed("units", f"{found}.")
        return step
    better = next((step * by for by in (1e-3, 1e3, 1e6) if possible(step * by)), None)
    stop(
        "units",
        f"{found}, as in no tissue: give the micrometres in one unit of x and y with --pixel-size"
        + (f", which seems to be {better:.6g}." if better else "."),
        Remedy(f"Use {better:.6g} um a unit", {"pixel_size_um": better}) if better else None,
    )
    return step
