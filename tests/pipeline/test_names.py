"""Names stay with their cells."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import napari_stx as stx
from napari_stx.io.export import write_h5ad
from napari_stx.pipeline.script import as_python

NAMES = {"1": "Alpha", "2": "Beta", "3": "Gamma"}


def named(project, step="cell_types"):
    labels = project.cells.obs[step].astype(str)
    return labels[~labels.str.isdigit()]


@pytest.fixture
def mice(real_data, tmp_path):
    project = stx.run(real_data / "tables/starmap-mpfc/starmap_mpfc.h5ad", tmp_path / "project")
    project.apply("rename_labels", "cell_types", names=NAMES)
    return project


def test_through_a_correction_and_another_resolution(mice, tmp_path):
    before, cells = named(mice), mice.cells
    (x, y), sample = cells.obsm["spatial"][5], cells.obs["sample"].iloc[5]
    mice.edit(stx.Edit("delete", [(y, x)], sample=sample))
    mice.export(tmp_path / "out")
    assert mice.cells.n_obs == cells.n_obs - 1
    pd.testing.assert_series_equal(named(mice), before.drop(cells.obs_names[5], errors="ignore"))
    mice.undo()
    mice.apply("leiden", resolution=0.3)
    assert not mice.cells.obs["leiden"].equals(cells.obs["leiden"])
    pd.testing.assert_series_equal(named(mice), before)
    assert set(NAMES.values()) <= set(mice.results["cell_types_markers"].table["group"])

    mice.recipe = mice.recipe.renamed("cell_types", "mine")
    pd.testing.assert_series_equal(named(mice.run(), "mine"), before, check_names=False)
    mice.apply("rename_labels", "mine", names=NAMES)
    obs = mice.cells.obs
    assert list(obs["mine"] == "Alpha") == list(obs["leiden"] == "1")


def test_through_a_new_segmentation(small_project):
    small_project.apply("rename_labels", "cell_types", names="1=Alpha, 2=Beta")
    before = small_project.cells
    small_project.apply("expand", distance_um=1)
    after = small_project.cells
    apart = np.linalg.norm(after.obsm["spatial"][:, None] - before.obsm["spatial"], axis=2)
    was = before.obs["cell_types"].to_numpy(str)[apart.argmin(1)]
    given = ~np.char.isdigit(was)
    assert given.sum() > 5 and list(after.obs["cell_types"][given]) == list(was[given])


def test_a_recipe_names_only_the_clusters_that_it_was_made_on(tmp_path):
    for seed in (0, 1):
        write_h5ad(stx.simulate.tissue(seed=seed).to_anndata(), tmp_path / f"{seed}.h5ad")
    first = stx.run(tmp_path / "0.h5ad", tmp_path / "first")
    first.apply("rename_labels", "cell_types", names=NAMES)
    recipe = first.folder / "recipe.yaml"
    assert named(stx.run(tmp_path / "0.h5ad", tmp_path / "same", recipe=recipe)).equals(
        named(first)
    )
    with pytest.warns(UserWarning, match="other clusters"):
        assert named(stx.run(tmp_path / "1.h5ad", tmp_path / "next", recipe=recipe)).empty
    *start, data, out, run = as_python(first).splitlines()
    script, scope = (
        [*start, data.replace("0.h5ad", "1.h5ad"), out.replace("first'", "script'"), run],
        {},
    )
    exec("\n".join(script), scope)
    assert named(scope["project"]).empty
    first.apply("leiden", resolution=9)
    assert named(stx.run(tmp_path / "0.h5ad", tmp_path / "later", recipe=recipe)).empty


@pytest.mark.parametrize("name", ["project", "study"])
def test_those_of_the_first_release_stay_too(name, tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "released/format-1.zip", tmp_path)
    project = stx.open_project(tmp_path / name)
    for other in set(project.recipe.analyses) - {
        "leiden",
        "cell_types",
        "neighbourhood_enrichment",
    }:
        project.recipe = project.recipe.without(other)
    before = named(project)
    project.apply("leiden", resolution=5)
    pd.testing.assert_series_equal(named(project), before)
    assert project.results["neighbourhood_enrichment"].labels == "leiden"


@pytest.mark.parametrize("how", ["in place", "as a sample"])
def test_those_of_the_first_release_come_into_a_study(how, tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "released/format-1.zip", tmp_path)
    project = stx.open_project(tmp_path / "project")
    analyses = {name: project.recipe.step(name) for name in ("leiden", "cell_types")}
    project.recipe = replace(project.recipe, analyses=analyses)
    project.save()
    before = list(named(project))
    raw = stx.simulate.experiment(192, genes=16, rounds=4).write(tmp_path / "raw")
    first, out = (
        (project.recipe.data[0], project.folder)
        if how == "in place"
        else (project.folder, tmp_path / "new")
    )
    assert list(named(stx.run([first, raw], out))) == before


@pytest.mark.parametrize("later", [{"pixel_size": 0.5}, {"plane_um": 1.5}])
def test_in_three_dimensions_through_a_later_scale(later, tmp_path):
    cells = stx.simulate.tissue().to_anndata()
    depth = np.random.default_rng(0).uniform(0, 200, cells.n_obs)
    cells.obsm["spatial"], cells.uns = np.c_[cells.obsm["spatial"], depth], {}
    write_h5ad(cells, tmp_path / "cells.h5ad")
    project = stx.run(tmp_path / "cells.h5ad", tmp_path / "project")
    project.apply("rename_labels", "cell_types", names=NAMES)
    before = named(project)
    pd.testing.assert_series_equal(named(stx.run([], project.folder, **later)), before)
