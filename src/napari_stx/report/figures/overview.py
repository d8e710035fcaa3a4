"""The tissue at a glance: the nuclear stain, the molecules and the cells' outlines."""

from __future__ import annotations

import numpy as np
import pandas as pd
import shapely
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from napari_stx.model.experiment import Experiment
from napari_stx.model.molecules import passing
from napari_stx.model.mosaic import bounds, mosaic
from napari_stx.report.figures.canvas import figure, legend, new_axes, thinned, tissue_axes
from napari_stx.report.figures.dots import scatter
from napari_stx.report.palette import gene_colours

_MOST_OUTLINES = 5000


@figure
def overview_figure(
    images: Experiment | None, calls: pd.DataFrame | None, outlines: pd.Series | None, unit: str
) -> Figure:
    """Whichever of the three exist. A whole slide's molecules are thinned, and say so."""
    fig, (axes,) = new_axes()
    fig.set_size_inches(9, 7)
    axes.set_facecolor("black")
    if images and (stains := images.with_role("nuclei")):
        side = max(part.stop - part.start for part in bounds(images))
        stain = mosaic(images, stains[0], level=max(0, int(np.log2(side / 1000))))
        pixels = np.nan_to_num(np.asarray(stain))
        pixels = pixels.max(0) if pixels.ndim == 3 else pixels
        top, left = np.subtract(stain.origin_um, stain.pixel_um / 2)
        bottom, right = np.add((top, left), np.multiply(pixels.shape, stain.pixel_um))
        low, high = np.quantile(pixels, (0.05, 0.999))
        extent = left, right, bottom, top
        axes.imshow(pixels, "gray", vmin=low, vmax=low + 1.8 * (high - low), extent=extent)
    if outlines is not None and len(outlines) <= _MOST_OUTLINES:
        rings = shapely.get_rings(shapely.get_parts(outlines.to_numpy(object)))
        lines = LineCollection([shapely.get_coordinates(ring) for ring in rings], rasterized=True)
        lines.set(color="white", linewidth=0.4, alpha=0.6)
        axes.add_collection(lines)
    if calls is not None:
        counts = calls["gene"].value_counts(sort=False)
        palette = gene_colours(list(counts.index))
        genes = passing(calls)
        genes = genes[~genes["is_control"]]
        shown = genes.iloc[thinned(len(genes), 150_000)]
        size = float(np.clip(30_000 / max(len(shown), 1), 0.3, 8))
        colour = palette[shown["gene"].cat.codes]
        scatter(axes, shown[["x", "y"]], size, facecolors=colour)
        ranked = genes["gene"].value_counts()
        names = ranked.index[ranked > 0]
        legend(axes, names, palette[counts.index.get_indexer(names)], 24)
        axes.set_title(f"{len(shown):,} of {len(genes):,} molecules")
    axes.autoscale(tight=True)
    tissue_axes(axes, unit)
    return fig
