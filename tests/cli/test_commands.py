import os
import shutil
import subprocess
import sys

import anndata
import pandas as pd
import pytest
from domain_tissues import study

import napari_stx
from napari_stx.cli import main
from napari_stx.methods.registry import all_methods

WITHOUT_QT = """
import sys
sys.modules.update(dict.fromkeys(["napari", "magicgui", "qtpy", "PySide6", "PyQt6", "PyQt5"]))
from napari_stx.cli import main
out = sys.argv[1]
assert main(["demo", "--out", out]) == main(["report", out]) == main(["methods"]) == 0
assert main(["view", out]) == 1
"""


def command(*words):
    return main([str(word) for word in words])


def test_the_demo_needs_no_qt_and_finds_the_tissue(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_QT, tmp_path / "demo"],
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    assert "The viewer needs napari" in done.stderr
    project = napari_stx.open_project(tmp_path / "demo")
    assert project.cells.n_obs >= 100
    assert project.cells.obs["leiden"].nunique() >= 3
    assert napari_stx.simulate.demo().score(project.molecules).f1 > 0.9


def test_planning_imports_no_slow_library_and_workers_hold_the_threads():
    code = """
import os, sys
from napari_stx.cli import main
from napari_stx.methods.registry import find_method
sys.argv[1:] = ["run", "--workers", "1", "--out", "unused", "--memory", "plenty"]
assert main() == 1
from napari_stx.pipeline.plan import DEFAULTS
for name in (*DEFAULTS.values(), "matching_pursuit"):
    find_method(name)
print(os.environ["NUMBA_NUM_THREADS"], *{"numba", "scipy", "anndata", "zarr"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["1"]


def test_inspect_run_apply_export(small_raw, small_project, tmp_path, capsys):
    project, out = tmp_path / "typed", tmp_path / "out"
    assert command("inspect", small_raw) == 0
    assert "2 tiles" in capsys.readouterr().out
    assert command("run", small_raw, "--out", project, "--until", "decode", "--workers", 1) == 0
    assert "Error rate" in capsys.readouterr().out
    assert napari_stx.open_project(project).masks is None
    assert command("run", small_raw, "--out", project, "--memory", "8GB") == 0
    assert "kept" in capsys.readouterr().out
    assert command("apply", project, "moran", "--name", "shuffled", "--permutations", 19) == 0
    assert command("export", project, out) == 0
    assert pd.read_csv(out / "shuffled.csv").pvalue.min() >= 1 / 20
    assert anndata.read_h5ad(out / "cells.h5ad").to_df().equals(small_project.cells.to_df())


def test_several_samples_each_report_and_heed_the_region(small_raw, tmp_path, capsys):
    raws = [shutil.copytree(small_raw, tmp_path / name) for name in "ab"]
    flags = "--until", "decode", "--region", "0,0,30,30", "--exclude", "slip.tif"
    assert command("run", *raws, "--out", tmp_path / "study", *flags) == 0
    shown = capsys.readouterr().out
    assert shown.count("Error rate") == 2
    assert "Warning: b: --exclude 'slip.tif' matches nothing" in shown
    assert 20 < napari_stx.open_project(tmp_path / "study").molecules["x"].max() <= 30


def test_an_export_of_earlier_results_says_so(small_project, tmp_path, capsys):
    assert command("export", small_project.folder, tmp_path / "out") == 0
    assert "Warning" not in capsys.readouterr().err
    small_project.recipe = small_project.recipe.with_parameters("decode", error_rate=0.01)
    small_project.save()
    assert command("export", small_project.folder, tmp_path / "out") == 0
    assert "decode is out of date" in capsys.readouterr().err


def test_apply_tells_each_step_once(small_project, capsys):
    assert command("apply", small_project.folder, "expand") == 0
    names = [line.split()[0] for line in capsys.readouterr().out.splitlines() if line[0] != " "]
    assert names == ["assign", "correct_spillover", "leiden", "moran"]


def test_a_comparison_of_groups_is_named_or_plainly_refused(tmp_path, capsys):
    study(3, change=2, cells=300).write_h5ad(tmp_path / "study.h5ad")
    project = tmp_path / "project"
    assert command("run", tmp_path / "study.h5ad", "--out", project, "--until", "open") == 0
    maple = "apply", project, "maple", "--n-domains", 4, "--iterations", 40, "--refits", 0
    assert command(*maple, "--covariates", "group") == 0
    shown = capsys.readouterr().out
    assert " up" in shown and "treated against control" in shown and "maple_abundance" in shown
    assert command(*maple, "--replicate", "group", "--name", "alike") == 0
    shown, refusal = capsys.readouterr().out, "Abundance was not compared"
    assert shown.count(refusal) == 1 and f"Not measured. {refusal}" in shown
    assert command("export", project, tmp_path / "out") == 0
    assert f"alike: {refusal}" in capsys.readouterr().err
    assert len(pd.read_csv(tmp_path / "out" / "maple_abundance.csv")) == 4
    assert command("report", project) == 0
    section = (project / "report.html").read_text("utf-8").partition('<h2 id="alike">')[2]
    assert refusal in section.partition("<img")[0]


def test_a_recipe_replays_with_its_parameters(small_project, small_raw, tmp_path):
    small_project.apply("expand", distance_um=1.25)
    recipe = small_project.folder / "recipe.yaml"
    assert command("run", small_raw, "--out", tmp_path / "next", "--recipe", recipe) == 0
    assert napari_stx.open_project(tmp_path / "next").molecules.equals(small_project.molecules)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("run nowhere --out new", "nowhere"),
        ("run {raw} --out new --pixel-size -1", "pixel_size_um cannot be '-1'"),
        ("run {raw} --out new --memory lots", "like 8GB"),
        ("run {raw} --out new --workers 0", "1 or more"),
        ("run {raw} --out new --error-rate 5", "error_rate cannot be 5"),
        ("run {raw} --out new --recipe absent.yaml", "absent.yaml"),
        ("run {raw} --out {raw}", "new or empty folder"),
        ("export {raw} new", "no napari-stx project"),
        ("apply {raw} morran", "did you mean moran"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(
    small_raw, tmp_path, monkeypatch, capsys, words, cause
):
    monkeypatch.chdir(tmp_path)
    assert command(*(word.format(raw=small_raw) for word in words.split())) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not list(tmp_path.iterdir())


def test_every_method_is_listed_and_has_help(capsys):
    assert command("methods") == 0
    listing = capsys.readouterr().out
    for method in all_methods():
        assert f" {method.name} " in listing
        with pytest.raises(SystemExit):
            command("apply", "project", method.name, "--help")
        shown = capsys.readouterr().out
        assert all(f"--{name.replace('_', '-')}" in shown for name in method.parameters)


def test_a_reader_that_leaves_gets_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    code = "from napari_stx.cli import main; raise SystemExit(main(['methods', 'expand']))"
    ended = subprocess.run(
        [sys.executable, "-c", code], stdout=writer, stderr=subprocess.PIPE, check=False
    )
    os.close(writer)
    assert ended.returncode and not ended.stderr
