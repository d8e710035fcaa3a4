import numpy as np
from scipy import sparse
from sklearn.decomposition import PCA

from napari_stx.numerics.pca import pca, principal_axes, randomized_pca, varying_axes

VALUES = np.random.default_rng(0).normal(3, [1, 8, 2, 4, 0], (200, 5))


def test_every_solver_finds_the_axes_of_the_svd():
    centred = VALUES - VALUES.mean(axis=0)
    truth = np.linalg.svd(centred)[2][:3]
    solved = pca(VALUES, 3), pca(sparse.csr_matrix(VALUES), 3), randomized_pca(centred, 3)
    for scores, axes in solved:
        np.testing.assert_allclose(scores, centred @ axes, atol=1e-4)
    for axes in principal_axes(centred, 3), varying_axes(VALUES, 3), *(one.axes for one in solved):
        np.testing.assert_allclose(abs(truth @ axes), np.eye(3), atol=1e-5)


def test_an_axis_without_variance_is_left_out():
    assert varying_axes(VALUES, 5).shape == (5, 4)


def test_many_rows_far_from_zero_are_scaled_and_solved_as_by_scikit_learn(monkeypatch):
    monkeypatch.setattr("napari_stx.numerics.pca._BLOCK", 0)
    values = np.random.default_rng(0).normal(1e4, [1, 8, 2], (10_000, 3)).astype(np.float32)
    scales = np.array([9, 0.5, 1])
    expected = PCA(2, svd_solver="full").fit_transform(values * scales)
    np.testing.assert_allclose(pca(values, 2, scales).scores, expected, atol=1e-3)
