"""Whole cells with known masks, and strokes simulated from masks."""

import numpy as np
from scipy import ndimage
from skimage.segmentation import expand_labels, find_boundaries
from stained import ellipses, stain


def tissue(seed, *, side=320, zoom=1.0, photons=60):
    """Packed cells with gaps: their labels, a nuclear stain and a patchy membrane stain."""
    rng, size = np.random.default_rng(seed), round(side * zoom)
    centres = ellipses(seed, side=side, radius=19, count=side**2 // 1900, size_spread=0.2)
    cells = expand_labels(centres, 6)
    cells = ndimage.zoom(cells, size / side, order=0, grid_mode=True, mode="nearest")
    edges, nuclei = find_boundaries(cells), np.zeros_like(cells)
    room, (y, x) = ndimage.distance_transform_edt(~edges), np.indices(cells.shape)
    for label in np.unique(cells[cells > 0]):
        fits = np.argwhere((cells == label) & (room > 10 * zoom))
        if len(fits):
            row, column = rng.choice(fits)
            nuclei[np.hypot(y - row, x - column) < 8 * zoom] = label
    cells *= np.isin(cells, nuclei)
    edges = ndimage.distance_transform_edt(~find_boundaries(cells)) <= zoom - 1
    membrane = stain(edges.astype(int), seed, uneven=0, texture=0.5, grain=3, photons=photons)
    cytoplasm = stain(cells, seed + 1, uneven=0.3, texture=0.3, photons=photons / 6)
    return cells, stain(nuclei, seed), membrane + cytoplasm


def strokes_of(labels, count=6, seed=0):
    """Lines across `count` objects, their outlines, and as many lines on the background."""
    rng, strokes = np.random.default_rng(seed), np.zeros(labels.shape, np.uint8)
    edges = find_boundaries(labels)
    clear = ~ndimage.binary_dilation(edges)
    ids = np.unique(labels[labels > 0])
    for label in rng.choice(ids, min(count, len(ids)), replace=False):
        own, cross = labels == label, np.zeros(labels.shape, bool)
        y, x = np.argwhere(own).mean(0).astype(int)
        cross[y] = cross[:, x] = True
        strokes[cross & own] = 2
        strokes[find_boundaries(own)] = 3
        near = ndimage.binary_dilation(own, iterations=40)
        strokes[cross & near & clear & (labels == 0)] = 1
    return strokes
