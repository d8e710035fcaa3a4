"""The connected components of a small graph, without the import of SciPy's linear algebra."""

from __future__ import annotations

import numpy as np


def components(first: np.ndarray, second: np.ndarray, count: int) -> np.ndarray:
    """For each of `count` nodes its component, numbered from 0 in order of their lowest nodes."""
    root = np.arange(count)
    while not np.array_equal(a := root[first], b := root[second]):
        np.minimum.at(root, np.maximum(a, b), np.minimum(a, b))
        while not np.array_equal(onward := root[root], root):
            root = onward
    return np.cumsum(root == np.arange(count))[root] - 1
