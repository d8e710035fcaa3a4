"""Thresholds on the brightness of spots, and spots that are added and removed."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from corrections import correct

import napari_stx as stx
from napari_stx import Edit, InputError, Recipe, Step
from napari_stx.methods.correct.corrected import Corrected
from napari_stx.methods.correct.snapping import snapped
from napari_stx.model.experiment import Tile
from napari_stx.pipeline.digests import digest
from napari_stx.pipeline.history import History
from napari_stx.pipeline.script import as_python


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spots")
    truth = stx.simulate.study(1, 1, size=160, planes=5, active_alleles=0.9, nascent=8, seed=1)
    dishes = sorted(truth.write(folder / "raw").glob("*/*"))
    recipe = Recipe(analyses={"moran": Step("moran")})
    return stx.run(dishes, folder / "project", recipe=recipe).folder


@pytest.fixture
def study(first_run, tmp_path):
    return stx.open_project(shutil.copytree(first_run, tmp_path / "study"))


def count(project, gene="Cy3"):
    """A gene's molecules in cells, having checked that the matrix has them."""
    molecules = project.molecules
    held = int(((molecules["gene"] == gene) & (molecules["cell_id"] > 0)).sum())
    assert project.cells[:, gene].X.sum() == held
    return held


def lone_spot(sample):
    """The single molecule of Cy3 in a cell that lies farthest from any other."""
    spots = sample.spots.query("gene == 'Cy3'")
    places = spots[["y", "x"]].to_numpy()
    gap = np.sort(np.linalg.norm(places[:, None] - places, axis=2), 1)[:, 1]
    usable = spots["counted"] & (spots["cluster_size"] == 1) & (sample.calls["cell_id"] > 0)
    return sample.calls.loc[spots.index[np.argmax(gap * usable[spots.index])]]


def test_a_threshold_reaches_every_sample_and_analysis_with_no_pixels_read(study, monkeypatch):
    before, moran = count(study), study.results["moran"].table
    least = float(study.samples["dish1"].spots.query("gene == 'Cy3'")["height"].median())
    kept = f"gene == 'Cy3' and judged and height >= {least}"
    foretold = sum(one.spots.query(kept)["cluster_size"].sum() for one in study.samples.values())
    monkeypatch.setattr(Tile, "raw", lambda *_: pytest.fail("pixels were read"))
    study.set_min_intensity({"Cy3": least})
    assert (study.molecules["gene"] == "Cy3").sum() == foretold and count(study) < 0.9 * before
    assert [one.min_intensity for one in study.samples.values()] == [{"Cy3": least}] * 2
    assert {step.state for step in study.steps()} == {"done", "skipped"}
    assert not study.results["moran"].table.equals(moran)
    study.set_min_intensity({"Cy3": None})
    assert count(study) == before and study.recipe.step("decode") == Step()


@pytest.mark.filterwarnings("ignore:.*differ in the settings")
def test_a_samples_own_threshold_stays_until_it_is_given_up(study):
    def thresholds():
        return [one.min_intensity for one in stx.open_project(study.folder).samples.values()]

    study.set_min_intensity({"Cy3": 150}, sample="dish2")
    study.set_min_intensity({"Cy3": 100, "Cy5": 90})
    assert thresholds() == [{"Cy3": 100, "Cy5": 90}, {"Cy3": 150, "Cy5": 90}]
    study.set_min_intensity({"Cy5": None}, sample="dish1")
    study.set_min_intensity({"Cy3": 120}, sample="dish2", share=True)
    study.run()
    assert thresholds() == [{"Cy3": 120}, {"Cy3": 120, "Cy5": 90}]
    for wrong in ({"Cy7": 5}, {"Cy3": -1}, {"Cy3": float("nan")}, {"Cy3": "high"}):
        with pytest.raises(InputError):
            study.set_min_intensity(wrong)
    assert stx.open_project(study.folder).status("open").state == "done"


def test_a_threshold_keeps_a_former_automatic_method(first_run, tmp_path):
    recipe = Recipe(analyses={}, former_defaults={"decode": "find_spots"})
    data = stx.open_project(first_run).recipe.data[0]
    project = stx.run(data, tmp_path / "old", recipe=recipe, until="decode")
    project.set_min_intensity({"Cy3": 150})
    assert project.status("decode").record.method == "find_spots"
    assert project.min_intensity == {"Cy3": 150} and project.recipe.former_defaults


def test_an_added_spot_is_measured_and_counted_once_whatever_is_found(study):
    sample = study.samples["dish1"]
    spot, before = lone_spot(sample), count(sample)
    click = Edit("add", [(spot.y + 0.2, spot.x - 0.15)], name="Cy3")
    with pytest.raises(InputError, match="counted already"):
        sample.edit(replace(click, points=[(spot.y, spot.x)]))
    assert not sample.edits

    sample.set_min_intensity({"Cy3": 10**6})
    sample.edit(click)
    (edit,) = stx.open_project(sample.folder).edits
    assert np.hypot(*np.subtract(edit.points[0], (spot.y, spot.x))) < 0.03
    assert edit.z == pytest.approx(spot.z, abs=0.1)
    assert (edit.intensity, edit.snr) == pytest.approx((spot.intensity, spot.snr), rel=0.15)
    (added,) = sample.molecules.query("added_by_user").itertuples()
    assert added.cell_id == spot.cell_id and count(sample) == 1
    sample.set_min_intensity({"Cy3": None})
    assert count(sample) == before and sample.molecules["added_by_user"].sum() == 1

    assert "intensity=" in as_python(sample)
    sample.undo()
    assert count(sample) == before and "added_by_user" not in sample.molecules


def test_a_spot_that_was_no_candidate_gets_a_row_and_a_cell(study):
    sample = study.samples["dish1"]
    spot = lone_spot(sample)
    calls = sample.calls.drop(spot.name).reset_index(drop=True)
    centres = pd.DataFrame(
        sample.cells.obsm["spatial"][:, :2], sample.cells.obs["cell_id"], [*"xy"]
    )
    base = Corrected(calls, stx.count_cells(calls, centres), sample.outlines, sample.masks)
    click = Edit("add", [(spot.y + 0.2, spot.x)], name="Cy3")
    edit = snapped(click, calls, sample.images, None, sample.status("decode").record.measured)
    edited = correct(base, [edit, edit])
    (added,) = edited.molecules.query("added_by_user").itertuples()
    assert (added.cell_id, added.cluster_size, added.tile) == (spot.cell_id, 1, spot.tile)
    assert added.intensity == pytest.approx(spot.intensity, rel=0.15) and np.isnan(added.quality)
    assert edited.molecules.dtypes[:-1].equals(calls.dtypes)
    assert edited.molecules["molecule_id"].is_unique
    assert (edited.cells.X != sample.cells.X).nnz == 0
    removed = correct(base, [edit, Edit("reject", edit.points, name="Cy3")])
    assert (removed.cells.X != base.cells.X).nnz == 0 and not removed.unmatched


def test_a_removed_cluster_goes_whole_and_stays_away_at_any_threshold(study):
    sample = study.samples["dish2"]
    cluster = sample.spots.query("gene == 'Cy3' and counted").nlargest(1, "cluster_size").iloc[0]
    before, place = count(sample), [(cluster.y, cluster.x)]
    sample.edit(Edit("reject", place, name="Cy3"))
    assert count(sample) == before - cluster.cluster_size < before - 2
    study.set_min_intensity({"Cy3": 0})
    assert not ((study.molecules["x"] == cluster.x) & (study.molecules["y"] == cluster.y)).any()
    study.samples["dish2"].edit(Edit("add", place, name="Cy3"))
    study.follow_edits()
    assert (study.molecules["x"] == cluster.x).sum() == cluster.cluster_size
    assert study.molecules["added_by_user"].sum() == cluster.cluster_size and count(study)


def test_spots_cannot_be_added_off_the_image_or_among_barcodes(study, small_project):
    for project, name, place in (
        (study.samples["dish1"], "Cy3", (-50, -50)),
        (study.samples["dish1"], "Actb", (5, 5)),
        (small_project, "Gene01", (5, 5)),
    ):
        with pytest.raises(InputError):
            project.edit(Edit("add", [place], name=name))
        assert not project.edits
    assert small_project.spots is None


def test_released_edits_keep_their_digest(tmp_path):
    """Or every stored analysis would be out of date."""
    entry = {"kind": "delete", "points": [[1.0, 2.0]], "area": None, "name": "", "z": 0.0}
    entry |= {"radius": 0.5, "sample": "", "pixel_um": 0.2}
    (tmp_path / "edits.json").write_text(json.dumps({"edits": [entry]}))
    assert History.load(tmp_path).digest == digest([entry])
