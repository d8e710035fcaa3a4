import random

import anndata
import igraph
import numpy as np
import pytest
from scipy.sparse import csr_matrix, triu
from scipy.sparse.csgraph import connected_components
from sklearn.metrics import adjusted_rand_score

from napari_stx.methods.analyse.expression import principal_components
from napari_stx.methods.analyse.prepare import prepare
from napari_stx.numerics.leiden import leiden_clusters
from napari_stx.numerics.similar import knn_graph


def assert_as_good_as_igraphs(graph, resolution):
    edges, seeds = triu(graph).tocoo(), range(4)
    peer = igraph.Graph(graph.shape[0], np.c_[edges.row, edges.col].tolist())
    options = {"weights": edges.data.tolist(), "resolution": resolution}
    igraph.set_random_number_generator(random.Random(0))
    theirs = [peer.community_leiden("modularity", **options).membership for _ in seeds]
    ours = [leiden_clusters(graph, resolution, seed).codes.tolist() for seed in seeds]
    our, their = (np.mean([peer.modularity(x, **options) for x in all]) for all in (ours, theirs))
    assert our > their - 0.003
    agreement = np.mean([adjusted_rand_score(one, other) for one in ours for other in theirs])
    among_theirs = np.mean([adjusted_rand_score(theirs[i - 1], theirs[i]) for i in seeds])
    assert agreement > among_theirs - 0.08
    for labels in np.array(ours):
        inside = labels[edges.row] == labels[edges.col]
        within = csr_matrix(
            (edges.data[inside], (edges.row[inside], edges.col[inside])), graph.shape
        )
        assert connected_components(within)[0] == labels.max() + 1


@pytest.mark.parametrize("resolution", [0.2, 1, 20])
def test_a_continuum_is_cut_into_connected_clusters_as_well_as_by_igraph(resolution):
    assert_as_good_as_igraphs(knn_graph(np.random.default_rng(0).random((1500, 2)), 10), resolution)


def test_real_cells_are_clustered_as_by_igraph(real_data):
    cells = anndata.read_h5ad(real_data / "tables/starmap-mpfc/starmap_mpfc.h5ad")
    assert_as_good_as_igraphs(knn_graph(principal_components(prepare(cells), 30)[0], 15), 1)


def test_rare_types_get_their_own_clusters():
    kind = np.repeat(np.arange(4), [3000, 1950, 35, 15])
    scores = np.random.default_rng(0).normal(size=(5000, 30)) + 8 * np.eye(30)[kind]
    np.testing.assert_array_equal(leiden_clusters(knn_graph(scores, 15)).codes, kind)


def test_nodes_without_edges_stay_alone():
    assert list(leiden_clusters(csr_matrix((3, 3)))) == ["1", "2", "3"]
    assert list(leiden_clusters(csr_matrix([[0, 0, 0], [0, 0, 1.0], [0, 1, 0]]))) == ["2", "1", "1"]
