import numpy as np
import shapely
from scipy.spatial.distance import cdist

from napari_stx.methods.analyse.domains.lisaclust import local_l
from napari_stx.methods.analyse.neighbours.outline import tissue_window


def test_local_l_equals_brute_force():
    rng = np.random.default_rng(0)
    points, codes = rng.random((200, 2)) * 100, rng.choice([0, 1, 3], 200)
    found, outline = local_l(points, codes, 3, np.array([8.0, 25])), tissue_window(points).outline
    for k, radius in enumerate((8, 25)):
        discs = shapely.buffer(shapely.points(points), radius, quad_segs=64)
        inside = shapely.area(shapely.intersection(discs, outline)) / outline.area
        for code in range(3):
            others = (codes == code) & ~np.eye(200, dtype=bool)
            count = (others & (cdist(points, points) <= radius)).sum(axis=1)
            expected = np.sqrt(count) - np.sqrt(inside * others.sum(axis=1))
            np.testing.assert_allclose(found[:, code, k], expected, atol=1e-3)
