import errno
import tempfile

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from napari_stx.io.molecule_parquet import read_parquet, write_parquet
from napari_stx.model import molecule_table
from napari_stx.model.molecule_table import MoleculeTable, in_parts
from napari_stx.model.molecules import as_molecules, passing
from napari_stx.model.work import Work

GENES = ["Sst", "Never", "Blank-1", "Actb"]


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    columns = {
        "x": rng.uniform(0, 100, 100),
        "y": np.arange(100.0),
        "gene": rng.choice(["Sst", "Blank-1", "Actb"], 100),
        "rejected": rng.choice(["", "dim"], 100),
        "note": [None] * 50 + ["late"] * 50,
    }
    return as_molecules(pd.DataFrame(columns), GENES)


@pytest.fixture(params=["memory", "scratch", "parquet"])
def table(request, frame, tmp_path, monkeypatch):
    monkeypatch.setattr(molecule_table, "PART_ROWS", 16)
    table = MoleculeTable.of(frame)
    if request.param == "scratch":
        with Work(scratch=tmp_path).active():
            return MoleculeTable.collect(table.parts())
    if request.param == "parquet":
        write_parquet(table, tmp_path / "table")
        return read_parquet(tmp_path / "table", GENES)
    return table


def test_parts_give_what_the_whole_frame_does(table, frame):
    assert len(table.sources) == 7
    assert_frame_equal(table.to_frame(), frame)
    assert_frame_equal(table.passing().to_frame(), passing(frame))
    inside = frame[frame["y"].between(20, 40) & frame["x"].between(10, 90)]
    assert_frame_equal(table.box((20, 10, 40, 90), ["gene"]), inside[["gene"]])
    assert_frame_equal(table.within((20, 10, 40, 90)).to_frame(), inside.reset_index(drop=True))
    drawn = table.sample(30)
    assert_frame_equal(drawn, frame.loc[drawn.index])
    assert table.gene_names() == ["Sst", "Never", "Actb"]
    assert table.count("rejected").to_dict() == frame["rejected"].value_counts().to_dict()
    mapped = table.map(lambda part: {"row": part.index, "x": part["x"] + part["y"]}, ["x", "y"])
    assert_frame_equal(mapped.to_frame(), frame.assign(row=frame.index, x=frame.x + frame.y))


def test_a_table_with_no_rows_keeps_its_genes(table, tmp_path):
    write_parquet(table.within((-2, -2, -1, -1)), tmp_path / "none")
    none = read_parquet(tmp_path / "none", GENES).to_frame()
    assert none.empty
    assert list(none["gene"].cat.categories) == GENES


def test_a_method_in_parts_gives_what_it_is_given(frame):
    method = in_parts(lambda molecules: molecules.passing())
    assert_frame_equal(method(molecules=frame), passing(frame))
    assert isinstance(method(MoleculeTable.of(frame)), MoleculeTable)


@pytest.mark.parametrize(("early", "late"), [(None, True), (None, 1.5), (1, 1.5)])
def test_a_column_of_objects_takes_its_type_from_all_parts(
    frame, tmp_path, monkeypatch, early, late
):
    monkeypatch.setattr(molecule_table, "PART_ROWS", 16)
    frame["note"] = pd.Series([early] * 50 + [late] * 50, dtype=object)
    write_parquet(MoleculeTable.of(frame), tmp_path / "table")
    assert read_parquet(tmp_path / "table", GENES).to_frame()["note"].tolist()[50:] == [late] * 50


def test_a_table_is_collected_beside_a_read_only_project(frame, tmp_path, monkeypatch):
    def refusing(dir=None, create=tempfile.TemporaryFile):
        if dir:
            raise OSError(errno.EROFS, "Read-only file system")
        return create()

    monkeypatch.setattr(molecule_table, "PART_ROWS", 16)
    monkeypatch.setattr(tempfile, "TemporaryFile", refusing)
    with Work(scratch=tmp_path).active():
        table = MoleculeTable.collect(MoleculeTable.of(frame).parts())
    assert_frame_equal(table.to_frame(), frame)
