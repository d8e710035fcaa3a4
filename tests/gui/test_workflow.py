import hashlib
import threading

import napari
import numpy as np
import pandas as pd
import pytest
import tifffile
from qtpy.QtCore import QEvent
from qtpy.QtWidgets import QApplication

import napari_stx
from napari_stx import simulate
from napari_stx.gui import folders
from napari_stx.gui.app import dock_of
from napari_stx.gui.scene import view_state
from napari_stx.model.work import progress, waiting
from napari_stx.pipeline import executor


def fingerprint(folder):
    return {p: hashlib.sha1(p.read_bytes()).digest() for p in folder.rglob("*")}


def test_from_a_dropped_folder_to_an_analysis_layer(user, raw, truth, tmp_path):
    before = fingerprint(raw)
    user.viewer.open(raw, plugin="napari-stx")
    user.wait()
    assert {"DAPI (nuclei)", "Channel ch1"} <= {layer.name for layer in user.viewer.layers}
    assert user.session.folder == tmp_path / "raw-stx"
    assert not user.session.folder.exists()

    user.type("decode", "error_rate", "0.0123")
    user.type("leiden", "resolution", "0.777")
    user.press(user.dock.workflow.run_all)
    assert set(user.states().values()) == {"done"}
    assert fingerprint(raw) == before
    assert all(str(layer.units[-1]) == "micrometer" for layer in user.viewer.layers)
    project = napari_stx.open_project(user.session.folder)
    assert truth.score(project.molecules).f1 > 0.9

    # The canvas shows each cell in its cluster's colour.
    for layer in user.viewer.layers:
        layer.visible = layer.name == "Cells"
    user.scene.cells.set_fill(1)
    legend = user.scene.cells.legend
    x, y = project.cells.obsm["spatial"][7]
    cluster = legend.classes.index(project.cells.obs["leiden"].iloc[7])
    np.testing.assert_allclose(user.colour_at(y, x), legend.colours[cluster, :3], atol=0.02)

    # The recipe, and the script, give the same without the dock.
    project_bar = user.dock.workflow.project_bar
    user.menu(project_bar.project_menu, "Save recipe…", tmp_path / "mine.yaml")
    again = napari_stx.run(raw, tmp_path / "again", recipe=tmp_path / "mine.yaml")
    assert again.recipe.step("decode").parameters == {"error_rate": 0.0123}
    pd.testing.assert_frame_equal(again.calls, project.calls)
    pd.testing.assert_frame_equal(again.cells.obs, project.cells.obs)
    user.menu(project_bar.project_menu, "Copy as Python")
    scope = {}
    exec(QApplication.clipboard().text(), scope)
    assert scope["project"].recipe == project.recipe


def test_running_again_updates_the_layer_and_outdates_later_steps(user, project):
    layer = user.viewer.layers["Molecules"]
    layer.opacity, count = 0.6, user.scene.molecules.index.counts.sum()
    user.type("decode", "error_rate", "0.00001")
    assert user.states()["decode"] == user.states()["moran"] == "out of date"
    user.press(user.cards["decode"].run)
    assert user.viewer.layers["Molecules"] is layer and layer.opacity == 0.6
    assert user.scene.molecules.index.counts.sum() < count
    states = user.states()
    assert (states["decode"], states["segment"], states["assign"]) == (
        "done",
        "done",
        "out of date",
    )


def test_mistakes_are_told_beside_their_step(user, project, tmp_path):
    user.type("leiden", "resolution", "-1")
    assert user.states()["leiden"] == "failed"
    assert "resolution cannot be -1" in user.cards["leiden"].message.text()
    user.type("leiden", "resolution", "")
    assert user.states()["leiden"] == "done"

    (tmp_path / "empty").mkdir()
    user.open(tmp_path / "empty")
    assert user.states()["open"] == "failed" and "empty" in user.cards["open"].message.text()
    assert not user.viewer.layers and not user.session.folder.exists()


def test_analyses_are_added_renamed_removed_and_loaded(user, project, tmp_path):
    page = user.dock.workflow
    user.menu(page.project_bar.project_menu, "Save recipe…", tmp_path / "plain.yaml")
    user.menu(page.add_menu, "moran")
    user.cards["moran2"].rename.setText("second")
    user.cards["moran2"].rename.editingFinished.emit()
    user.wait()
    user.menu(page.add_menu, "geary")
    user.press(user.cards["second"].run)
    assert (user.states()["second"], user.states()["geary"]) == ("done", "waiting")
    user.menu(page.project_bar.project_menu, "Load recipe…", tmp_path / "plain.yaml")
    assert list(user.cards)[5:] == ["correct_spillover", "leiden", "moran"]
    assert "second" not in user.session.snapshot.results


def test_export_report_view_and_writer(user, project, tmp_path):
    menu = user.dock.workflow.project_bar.project_menu
    user.menu(menu, "Export…", tmp_path / "out")
    assert len(pd.read_csv(tmp_path / "out" / "molecules.csv")) == len(project.molecules)
    user.menu(menu, "Export with images or SpatialData…", tmp_path / "out")
    user.dock.workflow.project_bar.dialog.go.click()
    user.wait()
    assert (tmp_path / "out" / "images" / "aligned.ome.tif").is_file()
    user.menu(menu, "Save the view…", tmp_path / "view.svg")
    dialog = user.dock.workflow.project_bar.dialog
    user.until(lambda: dialog.is_idle)
    dialog.save.click()
    user.until(lambda: dialog.is_idle)
    dialog.close()
    assert "Cell clusters" in (tmp_path / "view.svg").read_text("utf-8")
    user.menu(menu, "Write the report")
    assert list(project.folder.glob("*.html"))
    user.viewer.layers.save(str(tmp_path / "saved.stx"), plugin="napari-stx")
    assert (tmp_path / "saved.stx" / "cells.h5ad").exists()


def test_a_region_drawn_on_the_canvas_limits_the_run(user, project):
    user.dock.workflow.draw_region()
    user.drag((10, 10), (20, 30), (40, 50))
    np.testing.assert_allclose(user.session.recipe.region, (10, 10, 40, 50), atol=0.5)
    assert "Region" in user.viewer.layers and "Drawing" not in user.viewer.layers
    assert user.dock.workflow.estimate.text().startswith("Expect")
    user.press(user.cards["decode"].run)
    calls = user.session.snapshot.calls
    assert len(calls) and calls["x"].between(9, 51).all() and calls["y"].between(9, 41).all()
    user.press(user.dock.workflow.whole)
    assert user.states()["decode"] == "out of date" and "Region" not in user.viewer.layers


def test_the_layout_table_corrects_a_misnamed_file(user, raw):
    (raw / "tile1_round2_ch2.tif").rename(raw / "rescan.tif")
    user.open(raw)
    assert user.states()["open"] == "failed"
    project_bar = user.dock.workflow.project_bar
    assert "1 missing" in project_bar.layout_button.text()
    user.press(project_bar.layout_button)
    dialog = project_bar.dialog
    dialog.search.setText("rescan")
    for column, value in (("tile", "1"), ("round", "2"), ("channel", "ch2"), ("role", "signal")):
        dialog.column.setCurrentText(column)
        dialog.value.setCurrentText(value)
        dialog.set_rows()
    dialog.apply()
    user.wait()
    assert user.states()["open"] == "done"
    assert user.session.recipe.step("open").parameters["layout"][0]["file"] == "rescan.tif"


@pytest.fixture
def stalled(monkeypatch):
    """Makes every step report progress without end, and tells when one has begun."""
    begun, pause = threading.Event(), threading.Event()

    def endless(*_):
        begun.set()
        while True:
            progress("Stalling", 1, 2)
            pause.wait(0.01)

    monkeypatch.setattr(executor, "compute", endless)
    return begun


def test_the_dock_says_when_it_is_compiling(user, project):
    said = []
    user.session.progressed.connect(listener := lambda label, *_: said.append(label))
    user.session.call(lambda _: waiting("Compiling for this computer, as on any first use."))
    user.wait()
    user.session.progressed.disconnect(listener)
    assert said == ["Compiling for this computer"]


def test_cancel_stops_a_run_while_the_window_lives(user, raw, stalled):
    user.open(raw)
    user.dock.workflow.run_all.click()
    user.until(lambda: user.states()["register"] == "running" and stalled.is_set())
    user.viewer.layers.remove("Channel ch1")
    user.press(user.dock.cancel)
    assert user.states()["register"] == "waiting" and "Cancelled" in user.dock.notice.text()
    assert user.dock.workflow.run_all.isEnabled()
    assert napari_stx.open_project(user.session.folder).status("register").record is None


@pytest.mark.parametrize("leave", ["close the dock", "open another"])
def test_leaving_mid_run_leaves_no_stray_result(user, raw, first_run, stalled, tmp_path, leave):
    user.open(raw)
    folder = user.session.folder
    user.dock.workflow.run_all.click()
    user.until(stalled.is_set)
    if leave == "close the dock":
        user.close_dock()
        assert np.asarray(user.viewer.layers["Channel ch1"].data[0][0]).any()
    else:
        first_run.cells.write_h5ad(tmp_path / "cells.h5ad")
        user.open(tmp_path / "cells.h5ad")
        assert [layer.name for layer in user.viewer.layers] == ["Cells"]
        assert not user.session.running and not user.dock.notice.text()
    left = napari_stx.open_project(folder)
    assert left.status("register").record is None
    left.save()  # the lock is free


def test_closing_the_window_mid_run_stops_the_run(qtbot, raw, stalled):
    viewer = napari.Viewer(show=False)
    session = dock_of(viewer).session
    session.open([raw])
    session.run()
    qtbot.waitUntil(stalled.is_set, timeout=600_000)
    viewer.close()
    QApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)
    qtbot.waitUntil(lambda: session.is_idle, timeout=60_000)
    napari_stx.open_project(session.folder).save()


def test_reopening_restores_the_view(user, project):
    user.scene.go_to(20, 30, width=25)
    user.scene.molecules.choose(["Gene01"])
    user.viewer.layers["Channel ch2"].visible = True
    user.viewer.layers["DAPI (nuclei)"].contrast_limits = (5, 700)
    user.viewer.dims.set_current_step(0, 2)
    view, visible = user.scene.view, {one.name: one.visible for one in user.viewer.layers}
    user.open(project.folder)
    np.testing.assert_allclose(user.scene.view, view)
    assert {one.name: one.visible for one in user.viewer.layers} == visible
    assert user.viewer.layers["DAPI (nuclei)"].contrast_limits == [5, 700]
    assert user.scene.molecules.chosen == {"Gene01"} and user.viewer.dims.current_step[0] == 2
    assert user.scene.cells.legend.title == "Cell clusters"

    (project.folder / "view.json").write_text('{"zoom": "far"}')
    assert view_state.restore_choices(project.folder, user.scene) is None


def test_several_samples_are_shown_one_at_a_time(user, tmp_path):
    for seed, name in enumerate("ab"):
        (tmp_path / name).mkdir()
        table = simulate.tissue(cells=30 + 10 * seed, seed=seed).to_anndata()
        table.write_h5ad(tmp_path / name / f"{name}.h5ad")
    user.open(tmp_path / "a" / "a.h5ad", tmp_path / "b" / "b.h5ad")
    user.press(user.cards["leiden"].run)
    joined = napari_stx.open_project(user.session.folder).cells.obs
    for name in "ba":
        user.dock.sample.textActivated.emit(name)
        user.wait()
        shown = user.session.snapshot.cells.obs
        assert shown["leiden"].tolist() == joined["leiden"][joined["sample"] == name].tolist()


def test_without_a_window_the_reader_gives_plain_layers(raw, monkeypatch):
    monkeypatch.setattr(napari, "current_viewer", lambda: None)
    layers = napari.components.ViewerModel().open(raw, plugin="napari-stx")
    assert [layer.name for layer in layers] == ["DAPI (nuclei)", "Channel ch1", "Channel ch2"]
    assert layers[1].data.shape[0] == 6 and layers[1].scale[-1] == pytest.approx(0.2)


def test_the_sample_opens_in_the_dock(user):
    user.viewer.open_sample("napari-stx", "demo")
    user.wait()
    assert user.states()["open"] == "done"
    assert [layer.name for layer in user.viewer.layers].count("DAPI (nuclei)") == 1


def test_results_never_go_into_raw_data_or_another_project(user, raw, first_run, tmp_path):
    image = tmp_path / "raw" / "lone.tif"
    tifffile.imwrite(image, np.zeros((8, 8), "u2"))
    assert not folders.default_project([image]).folder.is_relative_to(raw)
    image.unlink()
    (tmp_path / "raw-stx").mkdir()
    (tmp_path / "raw-stx" / "notes.txt").write_text("mine")
    user.open(raw)
    for wrong in (raw / "results", first_run.folder):
        user.menu(user.dock.workflow.project_bar.project_menu, "Keep results in…", wrong)
        assert str(wrong) in user.dock.notice.text()
        assert user.session.folder == tmp_path / "raw-stx2"


def test_real_iss_data_needs_only_its_channels(user, real_data, tmp_path):
    user.open(real_data / "images" / "iss-pyiris-4cycle")
    user.menu(user.dock.workflow.project_bar.project_menu, "Keep results in…", tmp_path / "out")
    user.type("open", "channels", "Y5=A,FAM=T,TXR=C,Y3=G")
    user.press(user.cards["decode"].run)
    index = user.scene.molecules.index
    assert index.counts[~index.is_control].sum() >= 250
    assert str(user.viewer.layers["Molecules"].units[-1]) == "pixel"
