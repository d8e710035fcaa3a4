from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import shapely
from corrections import correct

import napari_stx
from napari_stx import Edit, InputError, Recipe, Step, simulate
from napari_stx.methods.correct.corrected import Corrected
from napari_stx.model.cells import count_cells
from napari_stx.model.labels import labels_at
from napari_stx.model.molecules import as_molecules
from napari_stx.pipeline.script import as_python


def largest(project, count=1):
    """The ids of the cells with the most molecules, and a (y, x) point inside each."""
    ids = project.cells.obs.nlargest(count, "total_counts")["cell_id"].tolist()
    return ids, [project.outlines[cell].representative_point().coords[0][::-1] for cell in ids]


def totals(project):
    """Counts by cell id, having checked that matrix, molecules, outlines and mask agree."""
    cells, molecules = project.cells, project.molecules
    counts = pd.Series(np.asarray(cells.X.sum(1)).ravel(), cells.obs["cell_id"].to_numpy())
    held = molecules[~molecules.is_control & (molecules.cell_id > 0)].cell_id.value_counts()
    assert counts[counts > 0].to_dict() == held.to_dict()
    assert counts.tolist() == cells.obs["total_counts"].tolist()
    assert set(project.outlines.index) == set(counts.index)
    assert set(np.unique(project.masks.cells)) == {0, *counts.index}
    assert set(np.unique(project.masks.nuclei)) <= {0, *counts.index}
    assert shapely.is_valid(project.outlines.to_numpy()).all()
    return counts


def test_delete_undo_and_redo(small_project):
    before = totals(small_project)
    (cell,), points = largest(small_project)
    small_project.edit(Edit("delete", points))
    assert totals(napari_stx.open_project(small_project.folder)).equals(before.drop(cell))
    small_project.undo()
    assert totals(small_project).equals(before)
    assert small_project.status("moran").state == "done"
    small_project.redo()
    assert cell not in totals(small_project)
    assert small_project.status("moran").state == "out of date"


def test_merge_adds_the_counts(small_project):
    before = totals(small_project)
    ids, points = largest(small_project, 2)
    small_project.edit(Edit("merge", points))
    after = totals(small_project)
    assert (after[min(ids)], len(after)) == (before[ids].sum(), len(before) - 1)


def test_split_shares_the_molecules_by_side(small_project):
    before = totals(small_project)
    (cell,), [(y, x)] = largest(small_project)
    small_project.edit(Edit("split", [(y, x), (y - 1, x), (y + 1, x)]))
    after, molecules = totals(small_project), small_project.molecules
    (new,) = after.index.difference(before.index)
    assert after[cell] + after[new] == before[cell]
    sides = [set(molecules.x[molecules.cell_id == one] > x) for one in (cell, new)]
    assert sides in ([{True}, {False}], [{False}, {True}])


def test_paint_makes_a_cell_and_erase_takes_from_it(small_project):
    before = totals(small_project)
    small_project.edit(Edit("paint", area=shapely.box(20, 20, 30, 30)))
    small_project.edit(Edit("erase", area=shapely.box(25.05, 20, 30, 30)))
    (new,) = totals(small_project).index.difference(before.index)
    molecules = small_project.molecules
    inside = molecules.x.between(20, 25.05) & molecules.y.between(20, 30)
    assert (molecules.cell_id == new).equals(inside)
    places = pd.DataFrame({"x": [22.0, 28.0], "y": 25.0, "z": 0.0})
    assert labels_at(small_project.masks.cells, places).tolist() == [new, 0]


def test_regions_exclude_and_name(small_project):
    small_project.edit(
        Edit("exclude", area=shapely.box(-9, -9, 30, 99)),
        Edit("name", area=shapely.box(60, -9, 999, 99), name="cortex"),
    )
    totals(small_project)
    cells = small_project.cells
    assert small_project.molecules.x.min() > 30 < cells.obsm["spatial"][:, 0].min()
    assert (cells.obs["region"] == "cortex").tolist() == list(cells.obsm["spatial"][:, 0] > 60)


def test_edits_outlive_running_earlier_steps_again(small_project, tmp_path):
    call = small_project.molecules.nlargest(1, "quality").iloc[0]
    _, points = largest(small_project)
    count = small_project.cells.n_obs
    small_project.edit(Edit("reject", [(call.y, call.x)], name=call.gene), Edit("delete", points))
    small_project.apply("matching_pursuit", error_rate=0.01)
    small_project.apply("expand")
    calls = small_project.calls
    assert calls.x[calls.rejected == "rejected by the user"].tolist() == [call.x]
    assert (len(totals(small_project)), small_project.unmatched_edits) == (count - 1, ())


def test_an_export_follows_the_edits(small_project, tmp_path):
    before = small_project.results["moran"].table
    small_project.edit(Edit("delete", largest(small_project, 3)[1]))
    small_project.export(tmp_path / "out")
    assert not np.allclose(pd.read_csv(tmp_path / "out" / "moran.csv").statistic, before.statistic)


def test_an_edit_that_finds_nothing_is_refused_or_later_reported(small_project):
    with pytest.raises(InputError, match="nothing to delete"):
        small_project.edit(Edit("delete", [(-50, -50)]))
    assert small_project.edits == ()
    small_project.edit(edit := Edit("delete", largest(small_project)[1]))
    y, x = edit.points[0]
    far = (0, 0, 10, 10) if max(y, x) > 20 else (30, 30, 50, 50)
    moved = napari_stx.run([], small_project.folder, region=far, until="assign")
    assert moved.edits == moved.unmatched_edits == small_project.edits != ()


def boxes(*lefts, **obs):
    """Cells 10 wide, each with four molecules."""
    ids = np.arange(len(lefts)) + 1
    x = np.add.outer(lefts, [2.0, 4, 6, 8]).ravel()
    table = pd.DataFrame({"x": x, "y": 5.0, "gene": "a", "cell_id": ids.repeat(4)})
    calls = as_molecules(table.assign(**{k: np.repeat(v, 4) for k, v in obs.items()}))
    cells = count_cells(calls, pd.DataFrame({"x": np.add(lefts, 5.0), "y": 5.0, **obs}, ids))
    outlines = pd.Series([shapely.box(left, 0, left + 10, 10) for left in lefts], ids)
    return Corrected(calls, cells, outlines, None)


def counts(corrected):
    return corrected.cells.obs.set_index("cell_id")["total_counts"].to_dict()


def test_of_cells_that_overlap_only_the_one_aimed_at_changes():
    assert counts(correct(boxes(0, 3), [Edit("delete", [(5, 8)])])) == {1: 4}
    line = [(5, 8), (-1, 8), (11, 8)]
    assert counts(correct(boxes(0, 3), [Edit("split", line)])) == {1: 4, 2: 2, 3: 2}


def test_an_edit_keeps_to_its_sample_and_drawn_cells_can_be_stored(tmp_path):
    base = boxes(0, 0, sample=["a", "b"], sure=[True, False], note=["x", "y"], field=[1, 2])
    edited = correct(base, [Edit("paint", area=shapely.box(5, 0, 20, 10), sample="b")])
    assert counts(edited) == {1: 4, 2: 2, 3: 2}
    assert edited.cells.obs["sample"].tolist() == ["a", "b", "b"]
    edited.cells.write_h5ad(tmp_path / "cells.h5ad")
    excluded = correct(base, [Edit("exclude", area=shapely.box(0, 0, 10, 10), sample="a")])
    assert counts(excluded) == {2: 4} and (excluded.molecules["rejected"] == "").sum() == 4


def test_cells_without_outlines_or_molecules_are_deleted_and_merged():
    cells = boxes(0, 20, 40, region=["old"] * 3).cells
    cells.obsm["X_umap"] = np.arange(6.0).reshape(3, 2)
    base = Corrected(None, cells, None, None)
    named = Edit("name", area=shapely.box(20, 0, 30, 10), name="new")
    fewer = correct(base, [Edit("delete", [(5, 5)]), named]).cells
    assert fewer.obsm["X_umap"][:, 0].tolist() == [2, 4]
    assert fewer.obs["region"].tolist() == ["new", "old"]
    merged = correct(base, [Edit("merge", [(5, 5), (5, 45)])])
    assert counts(merged) == {1: 8, 2: 4} and merged.cells.X.toarray().ravel().tolist() == [8, 4]
    assert correct(base, [erase := Edit("erase", area=named.area)]).unmatched == (erase,)


def spots(path, seed=0):
    cells = simulate.tissue(cells=30, seed=seed).to_anndata()
    cells.uns.clear()
    cells.write_h5ad(path)
    return cells


TESTED = Recipe(analyses={"moran": Step("moran")})


def test_edits_follow_a_pixel_size_that_is_given_later(tmp_path):
    cells = spots(tmp_path / "a.h5ad")
    project = napari_stx.run(tmp_path / "a.h5ad", tmp_path / "out", until="assign")
    project.edit(Edit("delete", [cells.obsm["spatial"][17, ::-1]]))
    project = napari_stx.run([], tmp_path / "out", until="assign", pixel_size=0.3)
    assert list(cells.obs_names.difference(project.cells.obs_names)) == [cells.obs_names[17]]


def test_a_samples_edits_reach_the_export_and_the_script(tmp_path):
    paths = [tmp_path / "a.h5ad", tmp_path / "it's {b}.h5ad"]
    first, second = (spots(path, seed) for seed, path in enumerate(paths))
    project = napari_stx.run(paths, tmp_path / "out", recipe=TESTED)
    before = project.results["moran"].table
    hostile = "'); raise SystemExit #\n<b>"
    project.samples["it's {b}"].edit(
        Edit("delete", second.obsm["spatial"][:5, ::-1]),
        Edit("name", area=shapely.box(0, 0, 40, 40), name=hostile),
    )
    project.export(tmp_path / "export")
    after = pd.read_csv(tmp_path / "export" / "moran.csv")
    assert project.cells.n_obs == first.n_obs + second.n_obs - 5
    assert not np.allclose(after["statistic"], before["statistic"])

    for out in ("again", "again"):
        scope = {}
        exec(as_python(project).replace(str(project.folder), str(tmp_path / out)), scope)
        assert scope["project"].samples["it's {b}"].edits == project.samples["it's {b}"].edits
        pd.testing.assert_frame_equal(scope["project"].cells.obs, project.cells.obs)
    assert hostile in project.cells.obs["region"].tolist()


def test_corrected_masks_keep_their_footprint_with_what_is_painted():
    labels = napari_stx.Raster(np.zeros((300, 400), "u2"), 0.5).within([0, 0, 20, 20])
    base = replace(boxes(0), masks=napari_stx.Masks(cells=labels))
    painted = correct(base, [Edit("paint", area=shapely.box(150, 100, 160, 110).wkt)]).masks.cells
    held = np.asarray(painted) > 0
    assert held.any() and painted.occupied(1)[held].all() and painted.occupied(1).mean() < 0.01
