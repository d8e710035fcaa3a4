"""A table that is read in many batches gives what it does in one."""

import errno

import numpy as np
import pandas as pd
import pytest
from io_folders import opened
from pandas.testing import assert_frame_equal

import napari_stx as stx
from napari_stx.io.vendors import batches
from napari_stx.model import molecule_table
from napari_stx.model.errors import InputError
from napari_stx.model.scratch import ScratchFile


@pytest.fixture
def table():
    """Two samples of two fields, which each number their own cells, in no order."""
    rng = np.random.default_rng(0)
    cell, field = rng.integers(5, size=(2, 120)) % [[5], [2]]
    columns = {
        "molecule_id": rng.permutation(120) + 7,
        "x_um": 100 * field + 15 * cell + rng.normal(size=120),
        "y_um": rng.normal(20, size=120),
        "z": rng.normal(size=120),
        "gene": [*rng.choice(["Sst", "Actb", "Blank-1"], 117), "", "Late", "sst"],
        "cell": cell,
        "fov": field,
        "sample": np.repeat(["b", "a"], 60),
        "quality": rng.random(120),
    }
    return pd.DataFrame(columns)


@pytest.fixture
def in_batches(monkeypatch):
    def begin():
        monkeypatch.setattr(molecule_table, "PART_ROWS", 25)
        monkeypatch.setattr(batches, "_MOST_SORTED", 40)

    return begin


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_project_and_its_export_are_the_same(table, tmp_path, in_batches, suffix):
    path = tmp_path / f"molecules.{suffix}"
    getattr(table, f"to_{suffix}")(path, index=False)
    with stx.Work().active():
        whole = stx.open_data(path).assignment
    assert whole.cells.n_obs == 16
    assert list(whole.molecules["gene"].cat.categories) == ["Actb", "Blank-1", "Late", "Sst"]
    in_batches()
    project = stx.run(path, tmp_path / "project", until="open", on_step=lambda step: None)
    project.export(tmp_path / "out")
    assert_frame_equal(project.calls, whole.molecules)
    assert_frame_equal(project.cells.to_df(), whole.cells.to_df())
    np.testing.assert_allclose(project.cells.obsm["spatial"], whole.cells.obsm["spatial"])
    exported = pd.read_csv(tmp_path / "out" / "molecules.csv")[["molecule_id", "cell_id"]]
    assert_frame_equal(exported, whole.molecules[list(exported)])


def test_a_late_row_spoils_a_column_for_all(table, tmp_path, in_batches):
    table.loc[119, ["molecule_id", "quality"]] = table["molecule_id"][0], 30
    table.to_csv(tmp_path / "molecules.csv", index=False)
    in_batches()
    molecules = opened(tmp_path / "molecules.csv")[0].molecules
    assert molecules["molecule_id"].tolist() == list(range(1, 120))
    assert molecules["quality"].isna().all()


@pytest.mark.parametrize(
    ("rows", "column", "value", "message"),
    [
        (slice(0, 24), "z", np.nan, "Row 2 of .* has nothing for z"),
        (slice(100, 119), "z", np.nan, "Row 102 of .* has nothing for z"),
        (119, "gene", "Total", "Row 121 of .* is a total"),
    ],
)
def test_a_refusal_names_the_files_row(table, tmp_path, in_batches, rows, column, value, message):
    table.loc[rows, column] = value
    table.to_csv(tmp_path / "molecules.csv", index=False)
    in_batches()
    with pytest.raises(InputError, match=message):
        opened(tmp_path / "molecules.csv")


def run(data, folder):
    return stx.run(data, folder, until="open", on_step=lambda step: None)


def test_cells_far_up_a_flat_section_get_no_depth(table, tmp_path, in_batches):
    table.assign(z=7000.3 + table["z"] * 1e-5).to_csv(tmp_path / "molecules.csv", index=False)
    in_batches()
    cells = opened(tmp_path / "molecules.csv")[0].assignment.cells
    assert cells.obsm["spatial"].shape == (16, 2)
    assert cells.obs_names.name == "cell"


def test_a_full_disk_is_told_plainly(table, tmp_path, in_batches, monkeypatch):
    def full(self, values):
        raise OSError(errno.ENOSPC, "No space left on device")

    table.to_csv(tmp_path / "molecules.csv", index=False)
    in_batches()
    monkeypatch.setattr(ScratchFile, "append", full)
    with pytest.raises(InputError, match="is full: free some space"):
        run(tmp_path / "molecules.csv", tmp_path / "project")


def test_damage_that_shows_only_in_a_part_is_mended(table, tmp_path, in_batches, monkeypatch):
    def torn(*arguments, **keywords):
        raise OSError("Corrupt snappy compressed data.")

    table.to_csv(tmp_path / "molecules.csv", index=False)
    in_batches()
    project = run(tmp_path / "molecules.csv", tmp_path / "project")
    with monkeypatch.context() as patch:
        patch.setattr("pyarrow.parquet.ParquetFile.read_row_group", torn)
        with pytest.raises(InputError, match="is damaged"):
            project.export(tmp_path / "out")
    assert project.status("open").state == "out of date"
    project.run("open", on_step=lambda step: None)
    assert len(project.calls) == 119


def test_unlike_samples_are_joined_without_being_loaded(table, tmp_path, in_batches, monkeypatch):
    def only_some_columns(self, columns=None, load=molecule_table.MoleculeTable.to_frame):
        assert columns is not None
        return load(self, columns)

    plain = table[["x_um", "y_um"]].assign(gene="Own")
    plain.to_csv(tmp_path / "a.csv", index=False)
    for name in "bc":
        table.assign(hamming_distance=1).to_csv(tmp_path / f"{name}.csv", index=False)
    in_batches()
    with monkeypatch.context() as patch:
        patch.setattr(molecule_table.MoleculeTable, "to_frame", only_some_columns)
        project = run([tmp_path / f"{name}.csv" for name in "abc"], tmp_path / "study")
    calls, own = project.calls, project.samples["c"].calls
    assert calls["molecule_id"].tolist() == list(range(1, 359))
    assert calls["sample"].value_counts().to_dict() == {"a": 120, "b": 119, "c": 119}
    assert calls["gene"].tolist() == ["Own"] * 120 + own["gene"].tolist() * 2
    assert calls["hamming_distance"].isna().tolist() == [True] * 120 + [False] * 238
    ids = own["cell_id"].to_numpy()
    assert calls["cell_id"].tolist() == [0] * 120 + [*ids, *np.where(ids, ids + 16, 0)]
