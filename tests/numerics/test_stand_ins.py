"""Small functions that give the numbers of a library's, without its import or its overhead."""

import numpy as np
import pytest
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from skimage.filters import threshold_otsu

from napari_stx.numerics.components import components
from napari_stx.numerics.networks.runtime import arcsinh
from napari_stx.numerics.otsu import otsu_threshold
from napari_stx.numerics.quantiles import quantile, quantile_where

VALUES = np.random.default_rng(0).gamma(2, 50, (4, 250)).astype("f4")


@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_quantiles(share):
    assert quantile(VALUES, share) == pytest.approx(np.quantile(VALUES, share))
    where = np.c_[[0, 100, 200, np.inf]] < VALUES
    wanted = [np.quantile(row[some], share) for row, some in zip(VALUES[:3], where, strict=False)]
    assert quantile_where(VALUES, where, share) == pytest.approx([*wanted, 0])


@pytest.mark.parametrize("edges", [0, 120, 400])
def test_components(edges):
    ends = np.random.default_rng(0).integers(200, size=(2, edges))
    wanted = connected_components(coo_array((np.ones(edges), ends), (200, 200)), False)[1]
    assert np.array_equal(components(*ends, 200), wanted)


@pytest.mark.parametrize("values", [VALUES, np.full(5, 3.0)])
def test_otsu(values):
    assert otsu_threshold(values) == pytest.approx(threshold_otsu(values), rel=1e-5)


def test_arcsinh():
    values = np.r_[VALUES[0], -1 / VALUES[1], 0].astype("f4")
    assert arcsinh(values) == pytest.approx(np.arcsinh(values), rel=1e-6, abs=1e-6)
