"""Projects whose tables an earlier release imported."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import shapely
from anndata import AnnData

import napari_stx as stx
from napari_stx.model.cells import Assignment
from napari_stx.model.dataset import Dataset
from napari_stx.pipeline import earlier_tables, opening
from napari_stx.pipeline.contents import Contents
from napari_stx.pipeline.store import Store


@pytest.fixture
def imported(tmp_path, monkeypatch):
    """A project made by readers that add something to each column of the molecules."""

    def make(**shifts):
        def misread(recipe):
            dataset = read(recipe).loaded()
            moved = {name: dataset.molecules[name] + shift for name, shift in shifts.items()}
            return replace(dataset, molecules=dataset.molecules.assign(**moved))

        table = pd.DataFrame({"gene": list("ABAB"), "x": [1, 2, 3, 4], "y": [4, 2, 3, 1], "z": 1})
        table.to_csv(tmp_path / "molecules.csv", index=False)
        read = opening.read
        with monkeypatch.context() as earlier:
            earlier.setattr(opening, "reread", lambda recipe, *_: misread(recipe))
            earlier.setattr(earlier_tables, "READERS", "")
            stx.run(tmp_path / "molecules.csv", tmp_path / "project", until="open")
        return stx.open_project(tmp_path / "project")

    return make


@pytest.mark.parametrize("rounding", [{}, {"x": 1e-9}], ids=["exactly", "but for rounding"])
def test_tables_that_are_read_as_before_keep_their_digests(imported, rounding):
    project = imported(**rounding)
    before = project.status("open").record
    project.run("open")
    after = project.status("open").record
    assert after.outputs == before.outputs and not earlier_tables.are_earlier(after)


def test_a_run_replaces_tables_that_were_misread(imported):
    project = imported(z=5)
    before = project.status("open").record
    assert set(project.molecules["z"]) == {6} and "not checked" in set(project.qc["outcome"])
    project.run("open")
    assert "not checked" not in set(project.qc["outcome"])
    assert set(stx.open_project(project.folder).molecules["z"]) == {1}
    assert project.status("open").state == "done"
    assert project.status("open").record.outputs["molecules"] != before.outputs["molecules"]


@pytest.mark.parametrize("change", [None, "protein_CD4", "control_counts", "nuclei"])
def test_cells_differ_by_their_proteins_controls_and_nuclei(change):
    def made(change):
        obs = pd.DataFrame({"cell_id": 1, "control_counts": 0, change or "note": 2}, ["a"])
        cells = AnnData(np.ones((1, 1)), obs, obsm={"spatial": np.ones((1, 2))})
        nuclei = pd.Series([shapely.box(0, 0, 1, 2 if change == "nuclei" else 1)], [1])
        return Assignment(cells, nucleus_outlines=nuclei)

    dataset = Dataset("", (), assignment=made(change))
    assert earlier_tables.differ(dataset, vars(made(None)).get) == bool(change)


def test_images_are_not_laid_on_tables_of_another_frame(imported):
    project = imported(x=100)
    assert project.molecules["x"].min() == 101
    with pytest.raises(stx.InputError, match="would not lie on the tables"):
        Contents(Store(project.folder)).dataset()
    project.run("open")
    assert Contents(Store(project.folder)).dataset().molecules["x"].min() == 1


def test_corrections_are_not_left_on_other_molecules(imported):
    project = imported(x=100)
    (project.folder / "names").mkdir()
    with pytest.raises(stx.CheckFailed, match="would now fall on others"):
        project.run("open")
    assert stx.open_project(project.folder).molecules["x"].min() == 101
