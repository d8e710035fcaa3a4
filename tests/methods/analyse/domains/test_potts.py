from itertools import product

import numpy as np
import pytest
from gene_tissues import as_cells
from scipy import sparse, stats
from scipy.special import softmax

import napari_stx
from napari_stx.methods.analyse.domains.potts import estimate_smoothness, sweep
from napari_stx.methods.analyse.graphs import spatial_graph
from napari_stx.methods.analyse.prepare import prepare
from napari_stx.model.work import Work

GRID = np.indices((50, 50)).reshape(2, -1).T


def field(smoothness, rng):
    graph = spatial_graph(prepare(as_cells(np.ones((len(GRID), 1)), GRID)))
    members = np.eye(3)[rng.integers(3, size=len(GRID))]
    for _ in range(150):
        sweep(graph, np.zeros(members.shape), members, smoothness, rng)
    return graph, members


def test_draws_follow_the_exact_distribution():
    rng = np.random.default_rng(0)
    edges = np.array([[0, 1, 1, 0], [1, 0, 1, 0], [1, 1, 0, 1], [0, 0, 1, 0]], float)
    evidence, states = rng.normal(size=(4, 2)), np.eye(2)[list(product(range(2), repeat=4))]
    exact = softmax([(x * (evidence + 0.8 / 2 * edges @ x)).sum() for x in states])
    members, graph, seen = states[0].copy(), sparse.csr_matrix(edges), np.zeros(16)
    for _ in range(20_000):
        sweep(graph, evidence, members, 0.8, rng)
        seen[int(members[:, 1] @ [8, 4, 2, 1])] += 1
    np.testing.assert_allclose(seen / seen.sum(), exact, atol=0.015)


@pytest.mark.parametrize("smoothness", [0, 0.4, 0.9])
def test_the_smoothness_of_a_field_is_recovered(smoothness):
    found = estimate_smoothness(*field(smoothness, np.random.default_rng(0)))
    assert found == pytest.approx(smoothness, abs=0.08)


def test_hmrf_estimates_it_through_noise_and_its_doubt_is_its_error_rate():
    rng = np.random.default_rng(0)
    members = field(0.8, rng)[1]
    cells = as_cells(2.5 * members + rng.normal(size=members.shape), GRID)
    with Work().active() as work:
        result = napari_stx.hmrf(cells, n_domains=3)
    assert work.measured["smoothness"] == pytest.approx(0.8, abs=0.2)
    check_doubt(result, members)


def test_bayesspace_has_the_error_rate_that_it_states_under_its_own_model():
    rng = np.random.default_rng(0)
    members = field(1.0, rng)[1]
    noise = stats.multivariate_t(np.zeros(3), df=4).rvs(len(GRID), rng)
    cells = as_cells(2 * members + noise, GRID)
    check_doubt(napari_stx.bayesspace(cells, n_domains=3, smoothness=2, iterations=300), members)


def check_doubt(result, members):
    table = np.eye(3)[result.table["domain"].cat.codes].T @ members
    errors = 1 - table.max(axis=1).sum() / len(members)
    assert errors < 0.12
    assert result.extras["uncertainty"].table["uncertainty"].mean() == pytest.approx(errors, 0.3)
