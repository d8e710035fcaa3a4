import os
import subprocess
import sys

import numpy as np
from sklearn.manifold import trustworthiness

from napari_stx import Work
from napari_stx.numerics import umap
from napari_stx.numerics.similar import knn_self

PEER = """
import sys, numpy as np
from umap.umap_ import UMAP
points = np.load(sys.argv[1])
model = UMAP(8, min_dist=0.5, n_epochs=100, init=points[:, :2], random_state=0)
model.compatibility_layout = True  # the paper's, where there is a choice
places = model.fit_transform(points)
np.savez(sys.argv[2], graph=model.graph_.toarray(), places=places, ab=(model._a, model._b))
"""


def blobs(count):
    rng = np.random.default_rng(0)
    return (rng.normal(size=(count, 5)) + 5 * np.eye(5)[np.arange(count) % 3]).astype(np.float32)


def test_the_graph_is_umap_learns_and_the_layout_is_as_good(tmp_path):
    points = blobs(60)
    np.save(tmp_path / "points.npy", points)
    # Compiling umap-learn takes minutes, and so few points take seconds in plain Python.
    command = [sys.executable, "-c", PEER, tmp_path / "points.npy", tmp_path / "peer.npz"]
    subprocess.run(command, check=True, env=os.environ | {"NUMBA_DISABLE_JIT": "1"})
    with np.load(tmp_path / "peer.npz") as stored:
        peer = dict(stored)
    graph = umap.fuzzy_graph(*knn_self(points, 8))
    acting = graph.multiply(graph >= 1 / 100).toarray()  # in any of the epochs
    np.testing.assert_allclose(acting, peer["graph"], atol=1e-3)
    np.testing.assert_allclose(umap._curve(0.5), peer["ab"], rtol=1e-5)
    ours, theirs = umap.layout(graph, points[:, :2], 0.5, 100, 0), peer["places"]
    assert trustworthiness(points, ours) > trustworthiness(points, theirs) - 0.015
    our, their = (np.median(knn_self(places, 5)[0]) for places in (ours, theirs))
    assert 0.8 < our / their < 1.25


def test_the_layout_does_not_depend_on_the_workers(monkeypatch):
    monkeypatch.setattr(umap, "_POINTS", 64)
    points, found = blobs(300), []
    points[:20] = points[0]  # more equal points than there are neighbours
    for workers in (1, 3):
        with Work(workers=workers).active():
            found.append(
                umap.layout(umap.fuzzy_graph(*knn_self(points, 8)), points[:, :2], 0, 20, 0)
            )
    np.testing.assert_array_equal(*found)
    assert np.isfinite(found).all()
