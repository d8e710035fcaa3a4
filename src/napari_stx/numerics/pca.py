"""Principal component analysis. Axes are columns, and the one of most variance comes first."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from napari_stx.model.threads import thread_limit
from napari_stx.model.work import check_cancelled
from napari_stx.numerics.side_by_side import runs, side_by_side

_BLOCK = 2**20  # values
_SHARES = 8  # tasks, each with its own sum of products


class Components(NamedTuple):
    """`scores` is (rows, components), and `axes` is (features, components)."""

    scores: np.ndarray
    axes: np.ndarray


def one_thread() -> AbstractContextManager[object]:
    """A block for eigensolvers, whose threads slow them fifty times over on a busy machine."""
    import scipy.linalg  # noqa: F401 (so that its library is limited too)

    return thread_limit(1)


def eigen(matrix: np.ndarray, count: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The highest eigenvalues of a symmetric matrix, and their eigenvectors."""
    values, vectors = np.linalg.eigh(matrix)
    return values[::-1][:count], vectors[:, ::-1][:, :count]


def principal_axes(centred: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` axes of (rows, features) whose columns have a mean of zero."""
    return eigen(centred.T @ centred, count)[1]


def varying_axes(values: np.ndarray, count: int) -> np.ndarray:
    """`principal_axes` in single precision, without a centred copy or axes that lack variance."""
    mean = values.mean(axis=0, dtype=float)
    covariance = (values.T @ values).astype(float) / len(values) - np.outer(mean, mean)
    with one_thread():
        variances, axes = eigen(covariance, max(count, 1))
    return axes[:, : max((variances > 1e-5 * variances[0]).sum(), 1)].astype(np.float32)


def pca(values: Any, count: int, scales: np.ndarray | None = None) -> Components:
    """Exact components of dense or CSR (rows, features), each feature times its one of `scales`.

    Signs are as scanpy gives them. Only a few rows at a time are made dense.
    """
    rows, features = values.shape
    scales = np.ones(features) if scales is None else scales
    blocks = runs(rows, max(_BLOCK // features, 1024))

    def dense(block: slice) -> np.ndarray:
        return values[block] if isinstance(values, np.ndarray) else values[block].toarray()

    # Products are taken about a point near the mean, or single precision would lose the variance.
    spread = values[:: 1 + rows // 1000]
    near = np.asarray(spread.mean(axis=0), np.result_type(values.dtype, np.float32)).ravel()

    def moments(share: list[slice]) -> np.ndarray:
        sums = np.zeros((features + 1, features))
        for block in share:
            check_cancelled()
            shifted = dense(block) - near
            sums[:-1] += shifted.T @ shifted
            sums[-1] += np.ones(len(shifted), shifted.dtype) @ shifted
        return sums

    shares = [blocks[first::_SHARES] for first in range(min(_SHARES, len(blocks)))]
    sums = np.sum(side_by_side(moments, shares, "Principal components"), axis=0) / rows
    covariance = (sums[:-1] - np.outer(sums[-1], sums[-1])) * np.outer(scales, scales)
    with thread_limit(1):
        axes = eigen(covariance, count)[1]
    axes = axes * np.sign(axes[abs(axes).argmax(axis=0), np.arange(count)])
    weights = (axes * scales[:, None]).astype(near.dtype)
    scores = np.empty((rows, count), np.float32)

    def project(block: slice) -> None:
        scores[block] = (dense(block) - near) @ weights - sums[-1] @ weights

    side_by_side(project, blocks)
    return Components(scores, axes)


def randomized_pca(centred: np.ndarray, count: int, seed: int = 0) -> Components:
    """Up to `count` components by randomized SVD (Halko et al., 2011), for many features."""
    from sklearn.utils.extmath import randomized_svd

    left, singular, right = randomized_svd(centred, min(count, *centred.shape), random_state=seed)
    return Components(left * singular, right.T)


def whiten(features: np.ndarray) -> np.ndarray:
    """Centred and uncorrelated, with unit variance along every axis that has some."""
    features = features - features.mean(axis=0, dtype=float).astype(features.dtype)
    variances, axes = np.linalg.eigh((features.T @ features).astype(float) / len(features))
    scales = np.sqrt(abs(variances) + 0.01 * variances.mean() + 1e-12)
    return features @ (axes / scales).astype(features.dtype)
