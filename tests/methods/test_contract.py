"""What every registered method must do, whoever wrote it."""

import shutil

import pytest
from method_arguments import for_cells, for_images, required

import napari_stx
from napari_stx import Recipe, Step, simulate
from napari_stx.io.export import write_h5ad
from napari_stx.methods.registry import REQUIRED, all_methods
from napari_stx.pipeline.kinds import KINDS
from napari_stx.pipeline.steps import all_parameters
from napari_stx.report.figures.results import result_figure

METHODS = list(all_methods())

every_method = pytest.mark.parametrize("method", METHODS, ids=lambda method: method.name)


@every_method
def test_it_describes_itself(method):
    assert getattr(napari_stx, method.name) is method.function
    assert method.summary.endswith(".") and method.question
    assert set(method.inputs) <= set(KINDS)
    for name, parameter in method.parameters.items():
        assert parameter.help, f"{name} is not documented"
        if parameter.default is not REQUIRED:
            assert parameter.validate(parameter.default) == parameter.default


@pytest.fixture(scope="module")
def tissue(tmp_path_factory):
    """A finished project with every kind of input, and values for what methods require."""
    folder = tmp_path_factory.mktemp("contract")
    made = simulate.experiment(
        512, genes=16, rounds=4, types=3, cell_stain=True, molecules_per_cell=50
    )
    made.write(folder / "raw")
    project = napari_stx.run(folder / "raw", folder / "project")
    values = for_cells(made.tissue.to_anndata(), folder) | for_images(made.images, folder)
    project.apply("pca")
    return project.folder, values


@every_method
def test_its_result_is_stored_drawn_and_exported(method, tissue, tmp_path):
    if method.install_hint:
        pytest.skip(f"{method.needs} is tested in an environment of its own")
    folder, values = tissue
    project = napari_stx.open_project(shutil.copytree(folder, tmp_path / "project"))
    name = "tried" if method.stage == "analyse" else method.stage
    step = Step(method.name, all_parameters(method, required(method, values)))
    project.recipe = project.recipe.with_step(name, step)
    if method.name in ("find_spots", "predict_spots"):
        simulate.experiment(128, code="smfish").write(tmp_path / "one-gene")
        project = napari_stx.Project(
            tmp_path / "spots", project.recipe.for_data(tmp_path / "one-gene")
        )
    if method.name == "dialogue":  # it needs more cells than the images hold
        write_h5ad(simulate.tissue(600).to_anndata(), tmp_path / "cells.h5ad")
        project = napari_stx.Project(
            tmp_path / "many", project.recipe.for_data(tmp_path / "cells.h5ad")
        )
    project.run(name)

    reopened = napari_stx.open_project(project.folder)
    assert Recipe.load(project.folder / "recipe.yaml").step(name) == step
    assert reopened.status(name).state == "done"
    cells = reopened.cells
    for key, result in reopened.results.items():
        if key.startswith("tried") or method.stage == "assign":
            result_figure(result, cells).draw_without_rendering()
    assert reopened.images if method.stage == "register" else reopened.export(tmp_path / "out")
