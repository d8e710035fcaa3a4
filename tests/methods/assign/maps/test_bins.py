import numpy as np
import pandas as pd
import pytest
from assignments import agreement, by_molecule, check, share_inside
from scipy.spatial import KDTree

from napari_stx import simulate
from napari_stx.methods.analyse.celltypes.leiden import leiden
from napari_stx.methods.assign.maps.bins import hexagonal_bins, square_bins
from napari_stx.model.errors import InputError
from napari_stx.model.labels import labels_at

POINTS = pd.DataFrame(
    np.random.default_rng(0).uniform((-30, -30, 0), 30, (4000, 3)), columns=list("xyz")
).assign(gene="A")


def test_squares_match_a_histogram():
    result = square_bins(POINTS, size_um=10)
    expected = np.histogram2d(POINTS["y"], POINTS["x"], np.arange(-30, 31, 10))[0]
    np.testing.assert_array_equal(result.cells.X.toarray().reshape(6, 6), expected)
    assert share_inside(result) == (1, 1)
    shown = labels_at(result.extras["molecule_map"].raster, POINTS)
    np.testing.assert_array_equal(shown, expected.ravel()[result.molecules["cell_id"] - 1])


def test_hexagons_are_the_nearest_centres_of_a_honeycomb():
    result = hexagonal_bins(POINTS, size_um=7)
    tree = KDTree(result.cells.obsm["spatial"])
    np.testing.assert_array_equal(
        result.molecules["cell_id"], tree.query(POINTS[["x", "y"]])[1] + 1
    )
    np.testing.assert_allclose(tree.query(tree.query((0, 0))[0] * np.ones(2), range(2, 8))[0], 7)
    np.testing.assert_allclose(result.cells.obs["area"], 49 * np.sqrt(0.75))
    in_mask, in_outline = share_inside(result)
    assert in_mask > 0.95 and in_outline == 1


def test_bins_in_depth():
    result = square_bins(POINTS, size_um=20, depth_um=10)
    check(result, POINTS)
    assert result.cells.n_obs == 4 * 4 * 3
    centres = result.cells.obsm["spatial"][result.molecules["cell_id"] - 1]
    assert (np.abs(centres - POINTS[["x", "y", "z"]]) <= (10, 10, 5)).all(axis=None)
    assert share_inside(result)[0] > 0.9


def test_a_tiny_size_is_refused_at_once():
    with pytest.raises(InputError, match="choose a larger length"):
        square_bins(POINTS, size_um=1e-4)


@pytest.mark.parametrize("assign", [square_bins, hexagonal_bins])
def test_clusters_of_bins_are_the_cell_types(assign):
    tissue = simulate.tissue(200)
    result = assign(tissue.molecules)
    assert agreement(by_molecule(result, leiden(result.cells)), tissue) > 0.65
