"""Masks from a file that are not one number for each cell, or not this tissue's."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import tifffile
from numpy.testing import assert_array_equal
from scipy import ndimage
from scipy.spatial import KDTree

import napari_stx as stx
from napari_stx.model.checks import CheckFailed

SIDE = 600


@cache
def tissue(seed):
    """Nuclei that do not touch, and few molecules, loosely around them."""
    rng = np.random.default_rng(seed)
    centres = rng.uniform(8, SIDE - 8, (900, 2))
    centres = centres[KDTree(centres).query(centres, [2])[0][:, 0] > 11]
    distance, nearest = KDTree(centres).query(np.moveaxis(np.indices((SIDE, SIDE)), 0, -1))
    yx = (np.repeat(centres, 16, 0) + rng.normal(0, 4, (16 * len(centres), 2))).clip(0, SIDE - 1)
    return (nearest + 1) * (distance < 4.5), pd.DataFrame(yx, columns=["y", "x"]).assign(gene="A")


NUCLEI = tissue(0)[0]


def opened(folder, mask, stain=None):
    tifffile.imwrite(folder / "mask.tif", mask.astype("u2"))
    data = folder / ("m.csv" if stain is None else "DAPI.tif")
    if stain is None:
        tissue(0)[1].to_csv(data)
    else:
        tifffile.imwrite(data, np.random.default_rng(0).poisson(100 + stain).astype("u2"))
    with stx.Work().active() as work:
        masks = stx.open_data(data, masks=folder / "mask.tif").masks
    return np.asarray(masks), {c.name: c.outcome for c in work.checks if "mask" in c.name}


@pytest.mark.parametrize(
    "mask",
    [np.where(NUCLEI, 1, 2), (NUCLEI == 0) * 255, NUCLEI + 1, np.where(NUCLEI, NUCLEI, 65535)],
    ids=["ilastik", "inverted", "from one", "largest"],
)
def test_a_background_that_is_not_zero_is_put_right(tmp_path, mask):
    found, checks = opened(tmp_path, mask)
    assert_array_equal(found > 0, NUCLEI > 0)
    assert len(np.unique(found)) == NUCLEI.max() + 1 and checks == {"mask_labels": "put right"}


RIMS = ndimage.binary_dilation(NUCLEI, iterations=2)


@pytest.mark.parametrize(
    "mask",
    [np.where(NUCLEI, 2, RIMS), np.where(NUCLEI, 1, 3 - RIMS), NUCLEI % 256],
    ids=["classes", "classes from one", "8 bits"],
)
def test_values_that_recur_stop(tmp_path, mask):
    with pytest.raises(CheckFailed, match="its own number"):
        opened(tmp_path, mask)


@pytest.mark.parametrize("stain", [None, 200 * (NUCLEI > 0)], ids=["molecules", "stain"])
def test_only_the_masks_of_this_tissue_go_on(tmp_path, stain):
    assert set(opened(tmp_path, NUCLEI, stain)[1].values()) <= {"passed"}
    with pytest.raises(CheckFailed, match="mask_placement"):
        opened(tmp_path, tissue(1)[0], stain)
    few = NUCLEI * (NUCLEI < 4)
    assert opened(tmp_path, few, stain)[1] == {"mask_placement": "not measured"}


def test_masks_are_turned_onto_the_stain_and_noise_refutes_none(tmp_path):
    assert_array_equal(opened(tmp_path, NUCLEI[::-1], 200 * (NUCLEI > 0))[0], NUCLEI)
    assert opened(tmp_path, NUCLEI, 0 * NUCLEI)[1] == {"mask_placement": "not measured"}
