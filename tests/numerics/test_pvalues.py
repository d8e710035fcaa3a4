import numpy as np
from scipy import stats

from napari_stx.numerics.pvalues import cauchy_combination, fdr, pearson3_sf


def test_the_skewed_tail_is_pearsons():
    scores = np.array([-1.0, 1.5, 2, 6])
    np.testing.assert_allclose(pearson3_sf(scores, np.array(0.8)), stats.pearson3.sf(scores, 0.8))


def test_fdr_skips_what_was_not_tested():
    np.testing.assert_allclose(fdr(np.array([0.01, np.nan, 0.5])), [0.02, np.nan, 0.5])
    pvalues = np.random.default_rng(0).random((5, 9)).round(1).T ** 3
    np.testing.assert_allclose(fdr(pvalues).ravel(), stats.false_discovery_control(pvalues.ravel()))


def test_the_cauchy_combination_keeps_tiny_pvalues():
    found = cauchy_combination(np.array([[1e-40, 0.3, np.nan], [1, 0.3, np.nan]]))
    np.testing.assert_allclose(found, [2e-40, 0.3, np.nan])
