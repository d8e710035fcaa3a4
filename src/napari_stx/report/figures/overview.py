"""The tissue at a glance: the nuclear stain, the molecules and the cells' outlines."""

from __future__ import annotations

import numpy as np
import pandas as pd
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from napari_stx.model.experiment import Experiment, Image
from napari_stx.model.molecule_table import MoleculeTable
from napari_stx.model.molecules import concatenated, is_counted
from napari_stx.model.mosaic import MosaicStack, bounds
from napari_stx.model.tile_overviews import TileOverviews, overview_level
from napari_stx.report.figures.canvas import figure, legend, new_axes, thinned, tissue_axes
from napari_stx.report.figures.dots import scatter
from napari_stx.report.palette import gene_colours

MOST_OUTLINES = 5000
_MOST_MOLECULES = 150_000
_LEAST_PIXELS = 1000
_FEW_TILES = 30


@figure
def overview_figure(
    images: Experiment | None,
    overviews: TileOverviews,
    calls: MoleculeTable | None,
    outlines: pd.Series | None,
    unit: str,
) -> Figure:
    """Whichever of the three exist. A whole slide's molecules are thinned, and say so."""
    fig, (axes,) = new_axes()
    fig.set_size_inches(9, 7)
    axes.set_facecolor("black")
    if images and (stains := images.with_role("nuclei")):
        pixels, extent = _projection(images, stains[0], overviews)
        low, high = np.quantile(pixels, (0.05, 0.999))
        axes.imshow(pixels, "gray", vmin=low, vmax=low + 1.8 * (high - low), extent=extent)
    if outlines is not None:
        import shapely

        rings = shapely.get_rings(shapely.get_parts(outlines.to_numpy(object)))
        lines = LineCollection([shapely.get_coordinates(ring) for ring in rings], rasterized=True)
        lines.set(color="white", linewidth=0.4, alpha=0.6)
        axes.add_collection(lines)
    if calls is not None:
        counts, palette = calls.gene_counts(), gene_colours(list(calls.genes))
        parts = calls.parts(["x", "y", "gene", "rejected", "is_control"])
        some = thinned(counts.sum(), _MOST_MOLECULES)
        shown = concatenated([part.take(np.flatnonzero(is_counted(part))[some]) for part in parts])
        size = float(np.clip(30_000 / max(len(shown), 1), 0.3, 8))
        scatter(axes, shown[["x", "y"]], size, facecolors=palette[shown["gene"].cat.codes])
        names = counts[counts > 0].sort_values(ascending=False, kind="stable").index
        legend(axes, names, palette[calls.genes.get_indexer(names)], 24)
        axes.set_title(f"{len(shown):,} of {counts.sum():,} molecules")
    axes.autoscale(tight=True)
    tissue_axes(axes, unit)
    return fig


def _projection(
    images: Experiment, image: Image, overviews: TileOverviews
) -> tuple[np.ndarray, tuple[float, float, float, float]]:
    """An image over the slide, and its left, right, bottom and top."""
    window, tiles = bounds(images), tuple(tile for tile in images.tiles if image in tile.stacks)
    level = max(0, int(np.log2(max(part.stop - part.start for part in window) / _LEAST_PIXELS)))
    coarse = overview_level(tiles[0].shape)
    # Enlarged a little, overviews still look sharp, and spare reading dozens of tiles.
    if level >= coarse or (level == coarse - 1 and len(tiles) > _FEW_TILES):
        step = 2 ** max(level, coarse)
        y, x = (np.arange(part.start, part.stop, step) + (step - 1) / 2 for part in window)
        pixels = overviews.placed(tiles, image, None, y, x)
    else:
        step = 2**level
        pixels = np.fmax.reduce(MosaicStack(tiles, image, window, step)[:, :, :])
    top, left = ((part.start - 0.5) * images.pixel_um for part in window)
    height, width = np.multiply(pixels.shape, step * images.pixel_um)
    return np.nan_to_num(pixels), (left, left + width, top + height, top)
