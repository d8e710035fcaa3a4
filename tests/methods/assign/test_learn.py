import numpy as np
import pandas as pd
import pytest
from assignments import check, discs, share_right, uneven_tissue

from napari_stx import simulate
from napari_stx.methods.assign.expand import expand
from napari_stx.methods.assign.learn import learn_cells, slide
from napari_stx.model.labels import labels_at
from napari_stx.model.raster import Masks
from napari_stx.model.work import Work


def test_cells_of_unequal_size_are_learned():
    molecules, nuclei = uneven_tissue()
    result = learn_cells(molecules, nuclei)
    right = share_right(result, molecules["true"])
    assert right > 0.95
    assert right > share_right(expand(molecules, nuclei), molecules["true"]) + 0.05


def test_probabilities_follow_how_often_calls_are_right_and_do_not_overstate_it():
    molecules, nuclei = uneven_tissue(seed=1)
    table = learn_cells(molecules, nuclei).molecules
    right, chance = table["cell_id"] == table["true"], table["cell_probability"]
    for band in (chance < 0.8, chance >= 0.8):
        assert -0.02 < right[band].mean() - chance[band].mean() < 0.2


@pytest.mark.parametrize(
    "options",
    [
        {"molecules_per_cell": 5},
        {"genes": 1, "types": 1},
        {"genes": 600},
        {"cells": 12, "molecules_per_cell": 800},
        {"depth_um": 10},
    ],
    ids=str,
)
def test_as_good_as_expansion_where_cells_meet_half_way(options):
    tissue = simulate.tissue(**{"cells": 80, **options})
    masks = Masks(tissue.masks(0.7, planes=8 if tissue.depth_um else 1).nuclei)
    learned, grown = (
        share_right(assign(tissue.molecules, masks), tissue.molecules["cell_id"])
        for assign in (learn_cells, expand)
    )
    assert learned > grown - 0.01


def test_few_huge_cells_in_pixels_stand_out_from_the_background():
    rng = np.random.default_rng(0)
    centres = np.array([(150, 150), (150, 330), (420, 200), (400, 560), (120, 620)])
    true = np.repeat(np.arange(6), [60, 70, 70, 70, 70, 70])
    offset = 90 * np.sqrt(rng.random(len(true))) * np.exp(2j * np.pi * rng.random(len(true)))
    yx = centres[true - 1] + np.c_[offset.real, offset.imag]
    yx[:60] = rng.uniform(0, (560, 740), (60, 2))
    gene = np.where(true, true % 2, rng.integers(2, size=len(true)))
    molecules = pd.DataFrame({"y": yx[:, 0], "x": yx[:, 1], "gene": gene})
    found = learn_cells(molecules, discs(centres, 25, (560, 740))).molecules["cell_id"]
    assert (found == true)[60:].mean() > 0.96
    outside = np.linalg.norm(yx[:, None] - centres, axis=2).min(1) > 110
    assert (found[outside] == 0).mean() > 0.9


def test_whole_cells_are_kept_as_drawn():
    tissue = simulate.tissue(20)
    masks, molecules = tissue.masks(), tissue.molecules.copy()
    molecules["rejected"] = np.where(molecules.index % 5, "", "faint")
    result = learn_cells(molecules, masks)
    check(result, molecules)
    expected = labels_at(masks.cells, molecules) * (molecules.index % 5 > 0)
    np.testing.assert_array_equal(result.molecules["cell_id"], expected)
    np.testing.assert_array_equal(result.masks.cells, masks.cells)


def test_max_reach_bounds_the_cells():
    molecules, nuclei = uneven_tissue(side=4)
    result = learn_cells(molecules, nuclei, max_reach_um=7)
    held = result.molecules.query("cell_id > 0")
    away = held[["x", "y"]].to_numpy()[:, None] - result.cells.obsm["spatial"]
    assert 6 < np.linalg.norm(away, axis=2).min(1).max() < 7
    assert share_right(learn_cells(molecules, nuclei, max_reach_um=1e9), molecules["true"]) > 0.9


def test_patches_and_workers_leave_the_cells_alone(monkeypatch):
    tissue = simulate.tissue(900, molecules_per_cell=15)
    masks = Masks(tissue.masks(1.0).nuclei)
    whole = learn_cells(tissue.molecules, masks).molecules
    monkeypatch.setattr(slide, "_PATCH_MOLECULES", 5000)
    parts, jobs = [], []
    for workers in (1, 2):
        listen = lambda label, done, total: label == "Learning cells" and jobs.append(total)  # noqa: E731
        with Work(workers=workers, on_progress=listen).active():
            parts.append(learn_cells(tissue.molecules, masks).molecules)
    assert max(jobs) >= 4
    pd.testing.assert_frame_equal(*parts)
    assert (parts[0]["cell_id"] == whole["cell_id"]).mean() > 0.98
