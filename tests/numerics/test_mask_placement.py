from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.spatial import KDTree

import napari_stx as stx
from napari_stx.model.checks import CheckFailed
from napari_stx.model.labels import labels_at


def tissue(seed):
    """Round nuclei with their molecules around them."""
    rng = np.random.default_rng(seed)
    centres = rng.uniform(10, (590, 690), (300, 2))
    distance, nearest = KDTree(centres).query(np.moveaxis(np.indices((600, 700)), 0, -1))
    yx = np.repeat(centres, 40, 0) + rng.normal(0, 4, (12_000, 2))
    table = pd.DataFrame(yx, columns=["y", "x"]).assign(gene="A")
    return stx.Raster((nearest + 1) * (distance < 6)), stx.as_molecules(table)


NUCLEI, MOLECULES = tissue(0)
WRONG = {
    "flipped": {"data": NUCLEI.data[::-1]},
    "mirrored": {"data": NUCLEI.data[:, ::-1]},
    "transposed": {"data": NUCLEI.data.T},
    "turned": {"data": np.rot90(NUCLEI.data)},
    "shifted": {"origin_um": (41.0, -23.0)},
    "scaled": {"pixel_um": 1.15},
}


@pytest.mark.parametrize("fault", WRONG)
def test_masks_that_miss_the_molecules_are_put_right(fault):
    with stx.Work().active() as work:
        found = stx.expand(MOLECULES, replace(NUCLEI, **WRONG[fault]), distance_um=0)
    assert work.checks[0].outcome == "put right"
    assert (found.molecules["cell_id"] == labels_at(NUCLEI, MOLECULES)).mean() > 0.9


@pytest.mark.parametrize(
    "masks", [tissue(1)[0], replace(NUCLEI, pixel_um=5), replace(NUCLEI, pixel_um=0.2)]
)
def test_masks_of_another_tissue_or_unit_stop(masks):
    with pytest.raises(CheckFailed, match="--mask-pixel-um"):
        stx.expand(MOLECULES, masks, distance_um=0)


@pytest.mark.parametrize(
    "molecules",
    [
        MOLECULES,
        MOLECULES[labels_at(NUCLEI, MOLECULES) == 0],
        MOLECULES.assign(x=MOLECULES["x"] + 5),
        MOLECULES.assign(x=np.random.default_rng(0).permutation(MOLECULES["x"])),
        MOLECULES.query("x < 300 and y < 260"),
    ],
    ids=["around", "in the cytoplasm", "on one side", "anywhere", "in a corner"],
)
def test_sound_masks_stay(molecules):
    with stx.Work().active() as work:
        stx.expand(molecules, NUCLEI, distance_um=4)
    assert {check.outcome for check in work.checks} == {"passed"}


def culture(seed, count, radius, molecules):
    """Small nuclei, each in the middle of a wide disc that its molecules fill evenly."""
    rng, side, centres = np.random.default_rng(seed), int(3.6 * radius * count**0.5), []
    while len(centres) < count:
        centre = rng.uniform(radius, side - radius, 2)
        if all(np.hypot(*(centre - other)) > 2.15 * radius for other in centres):
            centres.append(centre)
    distance, nearest = KDTree(centres).query(np.moveaxis(np.indices((side, side)), 0, -1))
    far, turn = rng.random((2, count, molecules))
    place = (np.dot(centres, (1, 1j))[:, None] + radius * far**0.5 * 1j ** (4 * turn)).ravel()
    table = pd.DataFrame({"y": place.real, "x": place.imag, "gene": "A"})
    return stx.Raster((nearest + 1) * (distance < 6)), stx.as_molecules(table)


@pytest.mark.parametrize("case", [(0, 25, 23, 200), (2, 10, 23, 500), (1, 10, 36, 300)])
def test_nuclei_are_not_moved_to_the_rims_of_wide_cells(case):
    nuclei, molecules = culture(*case)
    with stx.Work().active() as work:
        stx.expand(molecules, nuclei, distance_um=4)
    assert {check.outcome for check in work.checks} == {"passed"}


def test_the_nuclei_of_a_culture_still_stop_if_they_are_shifted():
    nuclei, molecules = culture(0, 25, 16, 60)
    with pytest.raises(CheckFailed, match="moved by"):
        stx.expand(molecules, replace(nuclei, origin_um=(-30.0, -20.0)), distance_um=4)
