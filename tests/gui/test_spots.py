"""Judging spots and editing nuclei, with real mouse events on a study of two dishes."""

import shutil
import time

import cv2
import numpy as np
import pandas as pd
import pytest
from qtpy.QtCore import QPoint, Qt
from qtpy.QtTest import QTest

import napari_stx as stx
from napari_stx.gui.layers.pictures import pictures_of
from napari_stx.gui.layers.rendered import Patch
from napari_stx.gui.layers.rings import Look, Rings
from napari_stx.gui.panels.decoding import PREVIEW
from napari_stx.model.dataset import Dataset
from napari_stx.model.experiment import Experiment, Image, Tile
from napari_stx.model.tile_overviews import TileOverviews
from napari_stx.report.contrast import contrast_limits

LEFT = Qt.MouseButton.LeftButton


@pytest.fixture(scope="module")
def first_study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dishes")
    truth = stx.simulate.study(1, 1, size=160, planes=5, active_alleles=0.9, nascent=8, seed=1)
    dishes = sorted(truth.write(folder / "raw").glob("*/*"))
    rows = [stx.Sample(dish, dish.name, {"condition": dish.parent.name}) for dish in dishes]
    return stx.run(rows, folder / "project", recipe=stx.Recipe(analyses={})).folder


@pytest.fixture
def spots(user, first_study, tmp_path):
    user.open(shutil.copytree(first_study, tmp_path / "study"))
    panel = user.tab(user.dock.spots)
    user.until(lambda: panel.view.rings is not None)
    user.wait()
    return panel


def click(user, widget):
    QTest.mouseClick(widget, LEFT, pos=QPoint(8, widget.height() // 2))
    settle(user)


def settle(user):
    user.wait()
    time.sleep(0.03)
    user.wait()


def slide_to(user, panel, height):
    """Drag the slider's handle. It is still held on return."""
    slider, bars = panel.histogram.slider, panel.histogram
    share = slider.value() / slider.maximum()
    start = QPoint(round(8 + share * (slider.width() - 16)), slider.height() // 2)
    QTest.mousePress(slider, LEFT, pos=start)
    QTest.mouseMove(slider, QPoint(round(bars.x_of(height)) - slider.x(), start.y()))
    settle(user)
    return lambda: QTest.mouseRelease(slider, LEFT, pos=start)


def ringed(panel):
    return panel.view.rings.visible((-9, -9, 999, 999), panel.view.look)["cluster_size"].sum()


def stored(user, sample=""):
    project = stx.open_project(user.session.folder)
    return int((project.samples.get(sample, project).molecules["gene"] == "Cy3").sum())


def lone_spot(panel, plane_um=0.45):
    """A single molecule outside the middle plane, as far as can be from any other."""
    spots = panel.view.rings.spots
    places = spots[["y", "x"]].to_numpy()
    gap = np.sort(np.linalg.norm(places[:, None] - places, axis=2), 1)[:, 1]
    usable = spots.eval("counted and cluster_size == 1") & (abs(spots["z"] / plane_um - 2) > 1)
    return spots.iloc[np.argmax(gap * usable)]


def test_a_threshold_is_tried_by_eye_and_counts_only_once_applied(user, spots, monkeypatch):
    layers, before, everywhere = user.viewer.layers, stored(user, "dish1"), stored(user)
    assert [one.name for one in layers if one.visible] == ["Channel Cy3", "Cells", "Spots"]
    assert spots.automatic.isChecked() and ringed(spots) == before
    assert list(spots.histogram.bars.curves) == ["control", "treated"]

    # A spot of another plane shows, and its ring leaves it to be seen.
    spot = lone_spot(spots)
    user.scene.go_to(spot.y, spot.x, width=4)
    middle = user.colour_at(spot.y, spot.x)
    assert middle.min() > 0.4 and np.ptp(middle) < 0.05
    red, green, _ = user.colour_at(spot.y, spot.x + 3 * spots.view.look.sigma)
    assert green > red + 0.15

    with monkeypatch.context() as patch:
        patch.setattr(Tile, "raw", lambda *_: pytest.fail("pixels were read"))
        release = slide_to(user, spots, spots.trial.survey.usual_height("Cy3"))
        tried = ringed(spots)
        assert tried < 0.8 * before and spots.count.text() == f"{tried} on trial, {before} counted"
        release()
    assert not spots.automatic.isChecked() and stored(user) == everywhere

    user.tab(user.dock.genes)
    assert "not in the counts" in user.dock.notice.text()
    assert "⚠" in user.dock.tabs.buttons[spots].text() and "Spots" not in layers
    assert layers["Molecules"].visible and layers["Channel Cy3"].colormap.name == "green"
    assert user.scene.molecules.index.count((-9, -9, 999, 999)) == len(
        user.session.snapshot.calls.query("rejected == ''")
    )
    user.viewer.dims.set_current_step(0, 1)
    assert not user.scene.pictures.is_projected and user.scene.one_plane

    foretold = user.tab(spots).table.frame["Molecules"].sum()
    click(user, spots.apply)
    assert (stored(user, "dish1"), stored(user)) == (tried, foretold)
    assert "⚠" not in user.dock.tabs.buttons[spots].text() and not spots.apply.isEnabled()

    click(user, spots.own)
    click(user, spots.automatic)
    click(user, spots.apply)
    assert spots.table.frame["Threshold"].iloc[0] == "own: automatic"
    assert (stored(user, "dish1"), stored(user)) == (before, foretold - tried + before)
    click(user, spots.own)
    click(user, spots.automatic)
    click(user, spots.apply)
    assert stored(user) == everywhere and set(spots.table.frame["Threshold"]) == {"automatic"}


def test_spots_and_nuclei_are_corrected_by_clicks(user, spots):
    spot, before = lone_spot(spots), ringed(spots)
    user.scene.go_to(spot.y, spot.x, width=6)
    user.drag((spot.y, spot.x))
    assert f"Signal to noise: {spot.snr:.3g}" in spots.clicks.facts.text()
    assert [axes.get_title()[:2] for axes in spots.clicks.plot.figure.axes] == ["xy", "xz"]
    click(user, spots.clicks.editing)
    user.drag((spot.y, spot.x))
    assert ringed(spots) == stored(user, "dish1") == before - 1
    user.drag((spot.y + 0.2, spot.x))
    assert ringed(spots) == before and spots.apply.text() == "Update"
    assert user.session.snapshot.edits[-1].z == pytest.approx(spot.z, abs=0.1)
    click(user, spots.clicks.undo)
    assert ringed(spots) == before - 1

    panel, now = user.tab(user.dock.corrections), lambda: user.session.snapshot
    click(user, panel.tools["add"])
    user.drag((spot.y, spot.x - 0.2))
    assert stored(user, "dish1") == before
    user.tab(user.dock.molecule).inspect(spot.name)
    assert "You added it" in user.dock.molecule.facts.text()

    click(user, user.tab(panel).nuclei)
    user.viewer.reset_view()
    count, (x, y) = (
        now().cells.n_obs,
        now().cells[now().cells.obs["area"].argmax()].obsm["spatial"][0, :2],
    )
    click(user, panel.tools["split"])
    user.drag((y, x - 5), (y, x), (y, x + 5))
    assert now().cells.n_obs == count + 1
    click(user, panel.tools["merge"])
    user.drag((y - 1, x))
    user.drag((y + 1, x))
    assert now().cells.n_obs == count
    click(user, panel.tools["delete"])
    user.drag((y, x))
    assert now().cells.n_obs == count - 1
    click(user, panel.tools["new"])
    user.drag(*((y + 2.5 * np.sin(t), x + 2.5 * np.cos(t)) for t in np.linspace(0, 5.5, 8)))
    assert now().cells.n_obs == count and now().cells.obs["total_counts"].iloc[-1] > 10
    assert [edit.part for edit in now().edits[2:]] == ["nucleus"] * 4
    click(user, panel.cells)

    # A preview rings the same planes as have dots.
    user.scene.pictures.project(False)
    user.press(user.tab(user.dock.decoding).preview_button)
    rings, dots = user.viewer.layers[PREVIEW], user.scene.molecules.index
    assert rings.shown.sum() == pytest.approx(dots.count(user.scene.view), abs=3)
    assert rings.shown.mean() < 0.6 and not user.dock.decoding.counts.isVisible()


def test_a_samples_own_threshold_is_told_with_the_plot_and_outlasts_a_new_name(user, spots):
    dock, height = user.dock, float(f"{spots.trial.survey.usual_height('Cy3'):.3g}")
    click(user, spots.own)
    spots.histogram.moved.emit(height)
    assert "press Apply" in user.tab(dock.comparison).caveat.text()
    click(user, user.tab(spots).apply)
    assert "Cy3 has another threshold in" in user.tab(dock.comparison).caveat.text()
    assert dock.comparison.value.findText("Control calls per cell") < 0
    assert not user.tab(dock.genes).one_plane.isChecked()
    click(user, dock.genes.one_plane)
    assert user.scene.one_plane and not user.scene.pictures.is_projected

    removed = stx.open_project(user.session.folder).samples["dish1"].molecules
    removed = removed[removed["gene"] == "Cy3"].iloc[0]
    user.session.edit(stx.Edit("reject", [(removed["y"], removed["x"])], name="Cy3"))
    user.session.edit(stx.Edit("add", [(1, 1)], name="Cy3"))
    user.wait()
    before, box = stored(user, "dish1"), user.tab(dock.samples).channels.rows[1].gene
    QTest.keyClicks(box, "Actb")
    QTest.keyClick(box, Qt.Key.Key_Return)
    settle(user)
    user.tab(spots)
    assert not spots.histogram.isEnabled() and spots.apply.text() == "Update"
    click(user, spots.apply)
    first, second = stx.open_project(user.session.folder).samples.values()
    assert (first.min_intensity, second.min_intensity) == ({"Actb": height}, {})
    assert (first.molecules["gene"] == "Actb").sum() == before
    assert [edit.name for edit in first.edits] == ["Actb"] * 2 and not first.unmatched_edits


def test_a_sites_row_leads_to_its_place_and_a_correction_outdates_the_result(user, spots):
    user.session.apply("transcription_sites", "transcription_sites")
    user.wait()
    panel = user.tab(user.dock.results)
    assert panel.part.currentText() == "Cy3 sites"
    assert "cut by the field's edge" in panel.plot.figure.axes[0].texts[0].get_text()
    panel.choose("transcription_sites_table")
    site = panel.table.record(last := len(panel.table.frame) - 1)
    panel.table.chosen.emit([last])
    user.wait()
    assert user.session.snapshot.sample == site["sample"] == "dish2"
    assert user.viewer.scene.camera.center[-2:] == pytest.approx((site["y"], site["x"]), abs=1e-3)

    user.scene.cells.colour_by(None)
    user.session.edit(stx.Edit("delete", [(site["y"], site["x"])]))
    user.wait()
    assert "Out of date" in panel.warnings.text()
    user.session.run()
    user.wait()
    assert not panel.warnings.text() and user.scene.cells.source is None


def test_rings_shrink_to_points_only_where_they_would_cover_each_other():
    y, x = np.random.default_rng(0).uniform(0, 5000, (2, 200_000))
    table = pd.DataFrame({"y": y, "x": x, "z": 0.0, "height": x, "cluster_size": 1})
    rings = Rings(table.assign(automatic=True, judged=True, by_user=False))
    look = Look(sigma=0.15, threshold=2500)
    slide = rings.draw(Patch(0, 0, 10, 500, 500), look)[..., 3] > 0
    assert not slide[:, :249].any() and 0.4 < slide[:, 250:].mean() < 0.7
    at = np.argmax(x)
    for step in (0.02, 0.5):
        near = rings.draw(Patch(y[at] - 30.5 * step, x[at] - 30.5 * step, step, 61, 61), look)
        assert not near[30, 30, 3] and near[30, 32:, 3].max() > 100


def test_contrast_follows_the_spots_however_few_and_a_stain_all_over_the_slide():
    rng = np.random.default_rng(0)
    noise = rng.normal(100, 5, (1024, 1024))
    for count in (12, 5000):
        peaks = np.zeros(noise.shape)
        peaks[tuple(rng.integers(9, 1000, (2, count)))] = 200 * 2 * np.pi * 1.3**2
        low, high = contrast_limits([noise + cv2.GaussianBlur(peaks, (0, 0), 1.3)], "signal")
        assert 90 < low <= 105 and 280 < high < 350
    assert contrast_limits([noise], "signal")[1] > noise.max()

    stain = np.full((3000, 3000), 200, np.uint8)
    stain[900:2100, 900:2100] = rng.integers(0, 20, (1200, 1200))
    stacks = {Image("1", "Cy3"): noise[None], Image("1", "GFP", "stain"): noise[None]}
    images = Experiment((Tile("1", stacks),), ("1",), ("Cy3",))
    dataset = Dataset("", (), cell_stain=stx.Raster(stain))
    whole, antibody, channel = (
        picture.options for picture in pictures_of(dataset, images, TileOverviews())
    )
    assert whole["contrast_limits"][1] > 200
    assert antibody["visible"] and antibody["colormap"] != channel["colormap"]
