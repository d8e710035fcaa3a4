"""A study is a table of samples, and corrections and names follow each one's tissue."""

import shutil

import anndata
import numpy as np
import pytest

import napari_stx as stx
from napari_stx.cli import main
from napari_stx.io.export import write_h5ad
from napari_stx.io.samples import read_samples

CELLS = 200


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(("day1/m1", "day2/m2", "day3/m1", "redo/m2")):
        (tmp_path / name).parent.mkdir()
        cells = stx.simulate.tissue(seed=seed).to_anndata()
        cells.obs["tissue"] = name
        write_h5ad(cells, tmp_path / f"{name}.h5ad")
    return ["day1/m1.h5ad", "day2/m2.h5ad"]


def delete(project, count):
    project.edit(stx.Edit("delete", project.cells.obsm["spatial"][:count, 1::-1]))


def deleted(study):
    counts = study.cells.obs["tissue"].astype(str).value_counts()
    return {tissue: CELLS - count for tissue, count in counts.items() if count < CELLS}


def named(project):
    obs = project.cells.obs
    rows = obs["cell_types"] == "Alpha"
    return set(
        zip(obs["tissue"][rows], map(tuple, project.cells.obsm["spatial"][rows]), strict=True)
    )


@pytest.fixture
def study(data):
    study = stx.run(data, "study")
    delete(study.samples["m1"], 3)
    delete(study.samples["m2"], 5)
    study.apply("rename_labels", "cell_types", names="1=Alpha")
    assert deleted(study) == {"day1/m1": 3, "day2/m2": 5}
    return study


def test_its_table_reaches_the_cells(data, tmp_path):
    table = "Our mice\n\nSample;DATA;condition;animal;dose\nwt 1;day1\\m1.h5ad;wt;007;0,5\n;;;;\n"
    (tmp_path / "samples.csv").write_text(table + "ko\xa01 ;day2/m2.h5ad;ko;7;\n", "utf-8-sig")
    assert main(["run", "--samples", "samples.csv", "--out", "study"]) == 0
    assert main(["export", "study", "out"]) == 0
    obs = anndata.read_h5ad("out/cells.h5ad").obs
    rows = obs[["sample", "tissue", "condition", "animal", "dose"]].drop_duplicates().astype(str)
    assert rows.to_numpy()[:, :4].tolist() == [
        ["wt 1", "day1/m1", "wt", "007"],
        ["ko 1", "day2/m2", "ko", "7"],
    ]
    assert obs["dose"].iloc[0] == 0.5 and np.isnan(obs["dose"].iloc[-1])
    assert (tmp_path / "out/ko 1/cells.h5ad").exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("sample,path\na,b\n", "no column 'data'"),
        ("data,sample\n", "0 samples"),
        ("data,sample\n,a\n", "Line 2 .* has no data"),
        ("data,x,X\na,1,2\n", "two columns"),
        ("data,group\na,KO\nb,ko\n", "both 'KO' and 'ko'"),
        ("data,dose\na,0.5\nb,1.5\nc,about 2\n", "Row 4 .* 'about 2' for dose"),
        ("data,sample\na,s\nb,S\n", "Two samples have the name"),
        ("data,sample\na,s\na,t\n", "Two samples have the data"),
    ],
)
def test_a_bad_table_is_refused(text, cause, tmp_path):
    (tmp_path / "samples.csv").write_text(text)
    with pytest.raises(stx.InputError, match=cause):
        stx.Recipe(samples=[stx.Sample(**row) for row in read_samples(tmp_path / "samples.csv")])


def test_a_copy_without_raw_data_has_its_own_corrections(study, tmp_path):
    copy = stx.open_project(shutil.copytree(study.folder, "copy", copy_function=shutil.copyfile))
    for day in ("day1", "day2"):
        shutil.rmtree(day)
    assert {step.state for step in copy.steps()} == {"done", "skipped"}
    delete(copy.samples["m2"], 1)
    copy.export("out")
    assert anndata.read_h5ad("out/cells.h5ad").n_obs == 2 * CELLS - 9
    assert deleted(study.run()) == {"day1/m1": 3, "day2/m2": 5}


def test_adding_dropping_and_swapping_samples(study, data):
    alpha = named(study)
    more = stx.run(["day3/m1.h5ad", *data], "study")
    assert list(more.samples)[1:] == ["m1", "m2"]
    assert deleted(more) == {"day1/m1": 3, "day2/m2": 5} and named(more) == alpha
    swapped = stx.run([data[0], "redo/m2.h5ad"], "study")
    assert deleted(swapped) == {"day1/m1": 3}
    assert named(swapped) == {one for one in alpha if one[0] == "day1/m1"}
    assert deleted(stx.run([data[1]], "study")) == {"day2/m2": 5}
    assert named(stx.run(data[::-1], "study")) == alpha


def test_renamed_and_moved_samples_and_a_name_for_other_tissue(study, tmp_path):
    alpha = named(study)
    shutil.copyfile("day1/m1.h5ad", "moved.h5ad")
    rows = "data,sample\nmoved.h5ad,m2\nday2/m2.h5ad,second\nredo/m2.h5ad,m1\n"
    (tmp_path / "samples.csv").write_text(rows)
    again = stx.run(samples="samples.csv", out="study")
    assert list(again.samples) == ["m2", "second", "m1"]
    assert deleted(again) == {"day1/m1": 3, "day2/m2": 5} and named(again) == alpha


def test_a_whole_study_is_relinked(study, tmp_path):
    stamp = study.stamp("results")
    for day in ("day1", "day2"):
        shutil.copytree(day, f"disk/{day}", copy_function=shutil.copyfile)
        shutil.rmtree(day)
    study.relink("disk")
    assert all(path.exists() for path in study.recipe.data)
    assert stx.open_project("study").run().stamp("results") == stamp


@pytest.mark.parametrize("how", ["in place", "as a sample"])
def test_a_corrected_project_joins(data, how):
    alone = stx.run(data[0], "alone")
    delete(alone, 4)
    alone.apply("rename_labels", "cell_types", names="1=Alpha")
    alpha = named(alone)
    joined = stx.run(data, "alone") if how == "in place" else stx.run([data[1], "alone"], "study")
    assert deleted(joined) == {"day1/m1": 4} and named(joined) == alpha
    assert len(joined.samples["m1"].edits) == 1 and not joined.edits
    assert deleted(stx.open_project(joined.folder).run()) == {"day1/m1": 4}


def test_a_gene_that_one_sample_lacks_is_missing_there(data):
    cells = anndata.read_h5ad(data[1])
    write_h5ad(cells[:, 1:], data[1])
    with pytest.warns(UserWarning, match="m2 lacks 1 gene"):
        study = stx.run(data, "study")
    counts = study.cells.to_df()[cells.var_names[0]]
    assert list(counts.isna()) == [False] * CELLS + [True] * CELLS
    assert study.cells.obs["leiden"].notna().all()


def test_a_stop_names_its_sample_and_is_in_the_summary(data, monkeypatch):
    from napari_stx.pipeline import opening

    read = opening.read

    def doubting(recipe):
        if "m2" in str(recipe.data) and not recipe.step("open").parameters:
            stx.stop("doubt", "It is odd.", stx.Remedy("Mend", {"min_qv": 5}))
        return read(recipe)

    monkeypatch.setattr(opening, "read", doubting)
    for folder, accept in (("mended", False), ("accepted", True)):
        study = stx.Project(folder, stx.Recipe(data))
        with pytest.raises(stx.CheckFailed, match=r"m2: It is odd\. .* --accept doubt") as stopped:
            study.run()
        study.remedy(stopped.value.check, accept=accept)
        found = study.run().qc.query("check == 'doubt'")
        assert found[["sample", "outcome"]].to_numpy().tolist() == [["m2", "accepted"]] * accept
        assert not study.samples["m1"].recipe.step("open").parameters
