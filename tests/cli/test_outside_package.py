import os
import subprocess
import sys

import pandas as pd
from outside_package import install

import napari_stx

TAKEN = "import napari_stx\n@napari_stx.method\ndef moran(cells): ...\n"


def test_its_method_is_listed_applied_and_repeated_from_a_recipe(small_project, tmp_path):
    site = install(tmp_path, broken="import nothing_of_this_name", taken=TAKEN)
    path = os.pathsep.join([str(site), *sys.path])

    def command(*words):
        line = [sys.executable, "-m", "napari_stx", *map(str, words)]
        done = subprocess.run(
            line, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    listed = command("methods")
    assert "How deeply are cells measured?\n    type_depth" in listed
    assert "my_lab.broken did not load" in listed and "already has the name moran" in listed
    folder = small_project.folder
    assert "of their type's depth" in command("apply", folder, "type_depth", "--quantile", "0.75")
    recipe = napari_stx.Recipe.load(folder / "recipe.yaml")
    recipe.with_parameters("leiden", resolution=2.0).save(tmp_path / "recipe.yaml")
    assert "[type_depth, 0" in command("run", "--out", folder, "--recipe", tmp_path / "recipe.yaml")

    # This process lacks the package, and still reads what it made.
    project = napari_stx.open_project(folder)
    obs = project.cells.obs
    usual = obs.groupby("leiden", observed=True)["total_counts"].transform("quantile", 0.75)
    pd.testing.assert_series_equal(
        obs["type_depth"], obs["total_counts"] / usual, check_names=False
    )
    assert project.results["type_depth_types"].parent == "type_depth"
    assert tmp_path / "out/type_depth_types.csv" in project.export(tmp_path / "out")
