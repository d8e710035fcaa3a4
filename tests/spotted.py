"""Pictures of spots at known places."""

import numpy as np
import pandas as pd

from napari_stx import simulate
from napari_stx.simulate.optics import draw_spots

GRID = 14.3 + 16.1 * np.indices((7, 7)).reshape(2, -1).T


def picture(places, heights=200.0, *, shape=(128, 128), sigma=1.3, noise=5, seed=0):
    """A plane or a stack with spots at rows of ([z,] y, x)."""
    places = np.reshape(places, (-1, len(shape)))
    places = np.pad(places, ((0, 0), (3 - len(shape), 0)))
    heights = np.broadcast_to(heights, len(places))
    spots = draw_spots((1, *shape)[-3:], places, heights, (0.8, sigma)).reshape(shape)
    return spots + np.random.default_rng(seed).normal(100, noise, shape)


def f1(found, places, within=0.5):
    truth = pd.DataFrame(np.reshape(places, (-1, 2)), columns=["y", "x"]).assign(gene="a")
    return simulate.score(found.assign(gene="a"), truth, within_um=within).f1
