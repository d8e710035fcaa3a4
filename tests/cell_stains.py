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


def culture(seed, *, side=512, count=9, glow=0.5, strays=0.03):
    """Spread cells on unevenly lit glass: their labels, nuclei, an image of spots, and the spots.

    The cytoplasm thins towards the edge, and beside a nucleus adds `glow` times the glass's light.
    """
    rng, (y, x) = np.random.default_rng(seed), np.indices((side, side))
    nuclei = ellipses(seed, side=side, radius=12, count=count, spacing=3)
    depths = []
    for row, column in ndimage.center_of_mass(nuclei > 0, nuclei, range(1, nuclei.max() + 1)):
        place = x - column + 1j * (y - row)
        waves = [np.cos(k * np.angle(place) + rng.uniform(0, 7)) * 0.6 / k for k in (2, 3, 5)]
        depths.append(np.abs(place) / (rng.uniform(36, 48) * np.exp(sum(waves))))
    depth = np.min(depths, 0)
    cells = np.where(nuclei > 0, nuclei, (np.argmin(depths, 0) + 1) * (depth < 1))
    chance = np.where(cells > 0, 1, strays).ravel()
    spots = np.c_[np.divmod(rng.choice(side**2, 60 * count, p=chance / chance.sum()), side)]
    points = np.zeros((side, side))
    points[*spots.T] = 30 * rng.lognormal(0, 0.3, len(spots))
    body = (cells > 0) * (1.5 - 1.2 * depth) * rng.lognormal(0, 0.25, count + 1)[cells]
    light = 1 + glow * ndimage.gaussian_filter(body, 1.5) + ndimage.gaussian_filter(points, 1.3)
    light *= 1 - 0.3 * ((y / side - 0.5) ** 2 + (x / side - 0.5) ** 2)
    return cells, nuclei, (rng.poisson(200 * light) + 100).astype(np.uint16), spots
