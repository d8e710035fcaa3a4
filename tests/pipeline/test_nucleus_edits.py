"""Edits of nuclei, on cells that are discs grown by a known distance."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import shapely
from corrections import correct

import napari_stx as stx
from napari_stx import Edit, InputError
from napari_stx.methods.correct.corrected import Corrected

of_nuclei = partial(Edit, part="nucleus")
CENTRES = (20, 20), (20, 34), (36, 27), (20, 60)
"""(y, x) of nuclei of radius 4. The cells of the first three touch."""


def disc(y, x, radius=4.0):
    return shapely.Point(x, y).buffer(radius)


def nuclei(ids, planes=0):
    y, x = np.mgrid[:100, :160] / 2
    labels = np.zeros(y.shape, np.uint16)
    for label, centre in zip(ids, CENTRES, strict=True):
        labels[np.hypot(y - centre[0], x - centre[1]) <= 4] = label
    if planes:
        labels = labels * np.isin(np.arange(planes), (2, 3))[:, None, None].astype(np.uint16)
    return stx.Raster(labels, 0.5)


def grown(ids=(1, 2, 3, 4), planes=0):
    rng = np.random.default_rng(0)
    places = {"y": rng.uniform(0, 49, 8000), "x": rng.uniform(0, 79, 8000), "gene": "a"}
    calls = stx.as_molecules(pd.DataFrame(places))
    made = stx.expand(calls, stx.Masks(nuclei(ids, planes)), distance_um=6)
    return Corrected(made.molecules, made.cells, made.outlines, made.masks)


def counts(result):
    """By cell id, having checked that the matrix, the molecules and both masks agree."""
    totals = result.cells.obs.set_index("cell_id")["total_counts"]
    assert totals.to_dict() == result.molecules["cell_id"].value_counts().drop(0).to_dict()
    cells, inner = np.asarray(result.masks.cells), np.asarray(result.masks.nuclei)
    assert (cells[inner > 0] == inner[inner > 0]).all()
    assert set(np.unique(cells)) == {0, *totals.index} == {0, *result.outlines.index}
    assert not result.unmatched
    return totals


def area(result, cell):
    return (np.asarray(result.masks.nuclei) == cell).sum() / 4


def test_a_drawn_nucleus_grows_the_cell_that_assigning_would_give():
    edit, whole = of_nuclei("paint", area=disc(*CENTRES[1])), grown()
    drawn = correct(grown((1, 0, 3, 4)), [edit])
    assert counts(drawn)[[1, 5, 3, 4]].tolist() == pytest.approx(counts(whole).tolist(), rel=0.05)
    assert area(drawn, 5) == pytest.approx(area(whole, 2), rel=0.05)
    # Once a segmentation finds it too, there is still one cell.
    assert counts(correct(whole, [edit])).equals(counts(whole))


def test_a_deleted_nucleus_takes_its_cell_and_an_erased_one_does_not():
    whole = grown()
    deleted = correct(whole, [of_nuclei("delete", [(21, 35)])])
    assert counts(deleted).equals(counts(whole).drop(2)) and not area(deleted, 2)
    assert correct(whole, [in_cytoplasm := of_nuclei("delete", [(20, 67)])]).unmatched == (
        in_cytoplasm,
    )
    erasing = of_nuclei("erase", area=disc(20, 60, 5))
    erased = correct(whole, [erasing])
    assert counts(erased).equals(counts(whole)) and not area(erased, 4)
    again = correct(whole, [erasing, of_nuclei("paint", area=disc(20, 62, 3))])
    assert counts(again).equals(counts(whole)) and area(again, 4) == pytest.approx(28, abs=2)


def test_merging_and_splitting_nuclei_merges_and_splits_their_cells():
    whole = grown()
    before = counts(whole)
    merged = correct(whole, [of_nuclei("merge", CENTRES[:2])])
    assert counts(merged)[1] == before[1] + before[2] and area(merged, 1) == 2 * area(whole, 1)
    split = of_nuclei("split", [(20, 27), (10, 27), (30, 27)])
    clump = grown((1, 1, 3, 4))
    parted = correct(clump, [replace(split, points=[(20, 20), *split.points[1:]])])
    assert sorted(counts(parted)[[1, 5]]) == pytest.approx(sorted(before[[1, 2]]), rel=0.05)
    assert area(parted, 1) == area(parted, 5) == area(whole, 1)
    assert correct(whole, [split]).unmatched == (split,)


def test_a_nucleus_is_enlarged_in_its_own_planes_only():
    flat, edit = grown(), of_nuclei("paint", [(20, 60)], disc(20, 64, 3))
    larger = correct(flat, [edit])
    assert area(larger, 4) == pytest.approx((disc(20, 60) | disc(20, 64, 3)).area, rel=0.05)
    assert counts(larger).equals(counts(flat))
    deep = correct(grown((1, 0, 3, 4), 6), [edit, of_nuclei("paint", area=disc(*CENTRES[1]))])
    for cell in (4, 5):
        assert np.flatnonzero((np.asarray(deep.masks.nuclei) == cell).any((1, 2))).tolist() == [
            2,
            3,
        ]


def test_a_cell_that_is_drawn_anew_keeps_its_nucleus():
    redrawn = correct(grown(), [Edit("paint", area=disc(20, 60, 12))])
    assert counts(redrawn).index.tolist() == [1, 2, 3, 5]
    assert area(redrawn, 5) == area(grown(), 4)


def test_nuclei_are_edited_before_there_are_cells_and_bodies_follow():
    base = Corrected(None, None, None, stx.Masks(nuclei((1, 0, 3, 4)), None, grown().masks.cells))
    edits = [of_nuclei("paint", area=disc(*CENTRES[1])), of_nuclei("delete", [CENTRES[3]])]
    edited = correct(base, edits)
    assert np.unique(edited.masks.nuclei).tolist() == [0, 1, 3, 5] and not edited.unmatched
    assert area(edited, 5) == pytest.approx(50, abs=2) and 4 not in np.asarray(edited.masks.bodies)


def test_edits_of_nuclei_outlive_a_new_assignment_and_are_exported(small_project, tmp_path):
    import tifffile

    before = small_project.cells.n_obs
    outline = small_project._contents.nucleus_outlines().iloc[3]
    x, y = outline.representative_point().coords[0]
    with pytest.raises(InputError, match="aim at nuclei"):
        small_project.edit(of_nuclei("delete", [(-99, -99)]))
    small_project.edit(of_nuclei("split", [(y, x), (y - 1, x), (y + 1, x)]))
    small_project.apply("expand")
    small_project.export(tmp_path / "export")
    exported = np.unique(tifffile.imread(tmp_path / "export" / "nuclei.ome.tif"))
    assert len(exported) - 1 == small_project.cells.n_obs == before + 1
