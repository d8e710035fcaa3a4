"""Lengths measured from the molecules alone."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from napari_stx.methods.assign.patches import cut_patches
from napari_stx.methods.assign.seeds import Points, usable_points
from napari_stx.model.work import progress

_PROBES = 3000
_PATCHES, _PATCH_MOLECULES = 4, 150_000
_EDGE_SLOPE = -0.45  # the response's log-log slope where the width equals a disc's radius


def cell_radius(points: Points) -> float:
    """The radius of the smallest patches in which molecules of one gene gather, seen from above.

    Around a sample of molecules, those of the same gene are weighed with a difference of Gaussians
    of growing width. Cells, by their density or by their types, make its first peak or shoulder;
    layers and the tissue's edge come later.
    """
    progress("Measuring the size of cells")
    if len(points) < 2:
        return 1.0
    patches = [p.points for p in cut_patches(points.zyx, points.zyx[:0], 0, _PATCH_MOLECULES, 0)]
    rows = np.concatenate(patches[:: -(-len(patches) // _PATCHES)])
    yx = points.zyx[rows, 1:] - points.zyx[rows, 1:].min(0)
    probes = np.random.default_rng(0).permutation(len(rows))[:_PROBES]
    spacing = np.median(KDTree(yx).query(yx[probes], [min(4, len(yx))])[0])
    spacing = float(spacing or np.ptp(yx) / np.sqrt(len(yx)) or 1.0)
    widths = spacing * np.geomspace(0.5, 40, 40)
    radii = spacing * np.geomspace(0.25, 40 * 4, 72)
    by_gene = np.column_stack([yx, points.gene[rows] * 2 * radii[-1]])
    # The first ring holds each molecule itself, and any double calls of it.
    pairs = KDTree(by_gene[probes]).count_neighbors(KDTree(by_gene), radii, cumulative=False)[1:]
    middles = np.sqrt(radii[1:] * radii[:-1])[:, None] / widths
    narrow, wide = np.exp(-(middles**2) / 2), np.exp(-(middles**2) / 4.5)
    areas = np.diff(radii**2)
    weights = narrow / (areas @ narrow) - wide / (areas @ wide)
    response, noise = pairs @ weights, np.sqrt(2 * pairs @ weights**2)
    significant = (response[1:] > 4 * noise[1:]) & (response[:-1] > 4 * noise[:-1])
    significant &= widths[1:] > 1.3 * spacing  # smaller patches hold too few molecules to be seen
    log_slope = np.gradient(np.log(np.maximum(response, 1e-9)), np.log(widths))[1:]
    log_slope = np.where(significant, log_slope, np.inf)
    # Noise at small widths makes dips too, but the response soon climbs past them.
    later = np.maximum(response[np.minimum(np.arange(1, len(widths)) + 5, len(widths) - 1)], 0)
    for i in np.flatnonzero((log_slope < 0.2) & (later < 1.1 * response[1:])):
        if log_slope[i] < _EDGE_SLOPE or log_slope[i] == log_slope[max(i - 4, 0) : i + 5].min():
            # A small tissue's edge can hide the shoulder. The peak before it then bounds the
            # radius, unless it holds so few molecules that it may lie within a cell.
            peak = widths[1 + np.argmax(log_slope < 0.1)] if log_slope.min() < 0.1 else np.inf
            return float(min(widths[i + 1], max(1.6 * peak, 6 * spacing)))
    return 4 * spacing  # no such patches: room for some sixty molecules


def points_and_radius(molecules: pd.DataFrame, radius: float | None = None) -> tuple[Points, float]:
    """The usable points, with depth if it spans more than a cell, and the radius of a cell."""
    points = usable_points(molecules, deep=False)
    radius = radius or cell_radius(points)
    z = molecules["z"].to_numpy()[points.rows]
    z = z[np.isfinite(z)]
    if len(z) and np.ptp(np.quantile(z, [0.01, 0.99])) > 2 * radius:
        points = usable_points(molecules, deep=True)
    return points, radius
