import numpy as np
import pytest
from gene_tissues import as_cells
from reference_pairs import mixed
from scipy import optimize
from sklearn.decomposition import LatentDirichletAllocation

from napari_stx import simulate, stdeconvolve
from napari_stx.methods.analyse.deconvolution.stdeconvolve import allocate


def planted(topics, spots=200):
    rng = np.random.default_rng(topics)
    words, shares = rng.dirichlet([0.3] * 50, topics), rng.dirichlet([0.4] * topics, spots)
    counts = rng.poisson(300 * shares @ words * rng.gamma(20, 1 / 20, (spots, 50)))
    return as_cells(counts, np.zeros((spots, 2))), shares, words


@pytest.mark.parametrize("topics", [3, 6])
def test_planted_topics_and_their_number_are_found(topics):
    spots, shares, words = planted(topics)
    result = stdeconvolve(spots)
    assert result.table.shape[1] == topics
    np.testing.assert_allclose(result.table.sum(axis=1), 1, rtol=1e-5)
    assert result.table.mean().is_monotonic_decreasing
    agreement = np.corrcoef(shares.T, result.table.T)[:topics, topics:]
    true, found = optimize.linear_sum_assignment(-agreement)
    assert agreement[true, found].min() > 0.95
    genes = result.extras["genes"].table.pivot(index="group", columns="gene", values="statistic")
    assert abs(genes[spots.var_names].to_numpy()[found] - words).sum(axis=1).max() < 0.3


def test_inference_equals_scikit_learns():
    counts = planted(3, 30)[0].X.astype(float)
    model = LatentDirichletAllocation(3, mean_change_tol=1e-6, max_doc_update_iter=500, max_iter=3)
    theirs = model.set_params(random_state=0).fit(counts).transform(counts)
    ours = allocate(counts, model.exp_dirichlet_component_, 500) + 1 / 3
    np.testing.assert_allclose(ours / ours.sum(axis=1, keepdims=True), theirs, atol=1e-3)


def test_of_many_genes_the_overdispersed_are_used():
    spots = planted(3)[0]
    flat = np.random.default_rng(0).poisson(0.02 * spots.X.sum(axis=1)[:, None], (200, 100))
    wide = as_cells(np.c_[spots.X, flat], np.zeros((200, 2)))
    genes = stdeconvolve(wide, topics=3, most_genes=20).extras["genes"].table["gene"]
    assert genes.nunique() == 20 and set(genes) <= set(spots.var_names)


def test_rare_types_get_topics_of_their_own():
    cells = simulate.tissue(2000, genes=150, types=10, molecules_per_cell=130).to_anndata()
    cells.obs["cell_type"] = cells.obs["type"]
    spots, truth = mixed(cells, 800)
    shares = stdeconvolve(spots).table
    assert 10 <= shares.shape[1] <= 11
    assert min(shares.corrwith(truth[kind]).max() for kind in truth) > 0.7
