"""A method from another package, whose columns have names of its own."""

import numpy as np
import pandas as pd
import pytest
from outside_package import install
from scipy import sparse

import napari_stx
from napari_stx.gui.layers.colouring import ColourBy
from napari_stx.gui.scene.graph import NAME as EDGES
from napari_stx.methods import registry
from napari_stx.model.parameters import GraphName, ModelName
from napari_stx.model.results import CellValues, FittedModel, Graph, Roles, Table


def zones(cells, *, near: GraphName = "", fitted: ModelName = "") -> CellValues:
    """Part the tissue into west and east."""
    x, count = cells.obsm["spatial"][:, 0], cells.n_obs
    zone = pd.Categorical(np.where(x < np.median(x), "west", "east"), ["west", "east"])
    effects = Table(
        pd.DataFrame({"a": [1.0, 2], "b": [-1.0, 1], "c": [2.0, 3], "d": [False, True]}).assign(
            where=["Zone east", "Zone west"], why="age"
        ),
        roles=Roles(
            groups=("where",),
            group_prefix="Zone ",
            value="a",
            interval=("b", "c"),
            significant="d",
            facet="why",
        ),
    )
    hits = Table(
        pd.DataFrame({"score": [2.0, 1], "target": ["Gene02", "Gene03+Gene04"], "key": ["p", "-"]}),
        roles=Roles(genes=("target",), cell_values=("key", "fields")),
        extras={"fields": CellValues(pd.DataFrame({"o": -x, "p": x}, cells.obs_names))},
    )
    # Names that this package's own methods use mean nothing without roles.
    decoy = Table(pd.DataFrame({"ligand": ["Gene05"], "domain": ["Domain 1"], "statistic": [1.0]}))
    chain = Graph(sparse.diags([1.0], [1], (count, count), "csr"), cells.obs_names)
    model = FittedModel({"w": np.ones(3)}, summary="A line through three points")
    extras = {"effects": effects, "hits": hits, "decoy": decoy, "chain": chain, "fit": model}
    return CellValues(pd.DataFrame({"z": zone}, cells.obs_names), extras=extras)


@pytest.fixture
def panel(user, project, monkeypatch):
    monkeypatch.setattr(registry, "_METHODS", dict(registry._METHODS))
    napari_stx.method(question="Where things are.")(zones)
    user.open(project.folder)
    add = user.dock.workflow.add_menu
    user.menu(add, "zones")
    assert add.menu().actions()[-1].text().strip() == "Where things are"
    user.press(user.cards["zones"].run)
    return user.tab(user.dock.results)


def test_its_results_are_drawn_and_clicked_through_by_their_roles(user, project, panel):
    layer, molecules = user.scene.cells, user.scene.molecules
    assert layer.source == ColourBy("obs", "zones")
    fields = user.cards["zones"].form.fields
    offered = [fields[name].native.itemText(0) for name in ("near", "fitted")]
    assert offered == ["zones_chain", "zones_fit"]

    user.press(panel.picker.buttons["zones_effects"])
    axes = panel.plot.figure.axes[0]
    assert axes.get_title() == "age"
    np.testing.assert_allclose(axes.collections[0].get_colors(), layer.legend.colours[::-1])
    user.click_plot(panel.plot, 1, 0)
    assert (layer.selected == (layer.cells.obs["zones"] == "east")).all()

    user.press(panel.picker.buttons["zones_hits"])
    user.click_plot(panel.plot, 0.5, 0)
    assert molecules.chosen == {"Gene02"}
    assert layer.source == ColourBy("obsm", "zones_hits_fields", "p")
    panel.table.selectRow(1)
    assert molecules.chosen == {"Gene03", "Gene04"} and layer.source == ColourBy("gene", "Gene03")

    user.press(panel.picker.buttons["zones_decoy"])
    panel.table.selectRow(0)
    assert molecules.chosen == {"Gene03", "Gene04"} and layer.selected is None

    user.press(panel.picker.buttons["zones_chain"])
    for one in user.viewer.layers:
        one.visible = one.name == EDGES
    x, y = project.cells.obsm["spatial"][:2].mean(0)
    user.scene.go_to(y, x, width=20)
    assert max(user.colour_at(y + d, x + d).max() for d in (-0.03, 0, 0.03)) > 0.3
    assert not user.colour_at(y + 1, x + 1).any() or not user.colour_at(y - 1, x + 1).any()
    assert "edges of zones_chain" in user.scene.graph.caption(user.scene.view)

    user.press(panel.picker.buttons["zones_fit"])
    assert panel.summary.text() == "A line through three points" and panel.plot.figure is None
    assert EDGES not in user.viewer.layers
    user.menu(user.dock.workflow.project_bar.project_menu, "Write the report")
    page = (project.folder / "report.html").read_text("utf-8")
    assert "A line through three points" in page and 'alt="zones_chain"' in page


def test_an_installed_package_is_found_by_its_entry_point(user, project, monkeypatch, tmp_path):
    list(registry.all_methods())
    monkeypatch.setattr(registry, "_METHODS", dict(registry._METHODS))
    monkeypatch.syspath_prepend(install(tmp_path))
    registry._import_others.cache_clear()
    user.open(project.folder)
    user.menu(user.dock.workflow.add_menu, "type_depth")
    user.press(user.cards["type_depth"].run)
    assert user.states()["type_depth"] == "done"
    assert user.scene.cells.source == ColourBy("obs", "type_depth")
