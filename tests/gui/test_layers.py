import shutil

import numpy as np
import pandas as pd
import pytest
import shapely

import napari_stx
from napari_stx import simulate
from napari_stx.gui import snapshot
from napari_stx.gui.layers.cell_shapes import CellShapes
from napari_stx.gui.layers.molecule_index import MoleculeIndex
from napari_stx.gui.layers.pictures import mosaic_picture
from napari_stx.gui.layers.pyramid import Pyramid
from napari_stx.gui.layers.rendered import Patch
from napari_stx.io.stack import Stack
from napari_stx.model.molecules import as_molecules
from napari_stx.model.mosaic import mosaic
from napari_stx.model.tile_overviews import TileOverviews


def scattered(count, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.uniform(-300, 700, (count, 3)), columns=list("xyz"))
    table["gene"] = pd.Categorical.from_codes(rng.integers(0, 3, count), ["A", "B", "Blank-1"])
    table["rejected"] = pd.Categorical.from_codes(rng.integers(0, 5, count) // 4, ["", "faint"])
    return as_molecules(table)


def test_the_index_agrees_with_brute_force():
    calls = scattered(50_000)
    index = MoleculeIndex(calls)
    index.show(np.array([False, True, False]), (0, 400))
    shown = calls.query("gene == 'B' and rejected == '' and 0 <= z < 400")
    for top, left, bottom, right in [(-999, -999, 999, 999), (3, -50, 410, 90), (800, 0, 900, 9)]:
        inside = shown[shown["y"].between(top, bottom) & shown["x"].between(left, right)]
        assert index.count((top, left, bottom, right)) == len(inside)
        assert sorted(index.rows((top, left, bottom, right), 10**6)) == inside.index.tolist()
    assert index.nearest(100, 200, 50) == np.hypot(shown["y"] - 100, shown["x"] - 200).idxmin()
    assert index.nearest(5000, 5000, 50) is None


@pytest.mark.parametrize("count", [0, 1])
def test_no_molecule_or_one_can_be_drawn(count):
    index = MoleculeIndex(scattered(count).assign(gene=pd.Categorical(["A"] * count)))
    picture = index.draw(Patch(-300, -300, 10.0, 100, 100))
    assert picture[..., 3].any() == bool(index.counts.sum())


def test_from_afar_opacity_follows_density():
    calls = scattered(600_000)
    calls = calls[(calls["x"] < 200) | (calls.index % 4 == 0)]
    alpha = MoleculeIndex(calls).draw(Patch(-300, -300, 4.0, 250, 250))[..., 3]
    assert alpha[:, :110].mean() / alpha[:, 140:].mean() == pytest.approx(4, rel=0.15)


def test_cells_are_found_from_outlines_masks_or_positions():
    tissue = simulate.tissue(cells=40, seed=1)
    cells, outlines = tissue.to_anndata(), tissue.outlines()
    ids, places = cells.obs["cell_id"], cells.obsm["spatial"]
    for shapes in (
        CellShapes(ids, places, outlines, None),
        CellShapes(ids, places, None, tissue.masks(0.5)),
        CellShapes(ids, places, None, None),
    ):
        assert [shapes.at(y, x) for x, y in cells.obsm["spatial"]] == list(range(cells.n_obs))
        assert shapes.at(-100, -100) is None
    ring = shapely.Point(0, 0).buffer(9) - shapely.Point(0, 0).buffer(3)
    hollow = CellShapes(ids[:1], places[:1], pd.Series([ring], outlines.index[:1]), None)
    assert (hollow.at(0, 0), hollow.at(0, 6)) == (None, 0)


def test_a_layers_pixels_are_those_of_the_mosaic():
    images = simulate.experiment(size=400, tiles=(1, 2), rounds=2, genes=4, blanks=0).aligned
    rounds = [image for image in images.signal if image.channel == images.channels[1]]
    levels = mosaic_picture("", images, rounds, TileOverviews()).options["data"]
    levels[0].pyramid.on_want = lambda: None
    whole = np.nan_to_num(np.asarray(mosaic(images, rounds[1])))
    shown = levels[0][1, : whole.shape[0], : whole.shape[1]]
    np.testing.assert_allclose(shown, whole, rtol=0.02, atol=2)
    np.testing.assert_array_equal(levels[0][1, 390:5:-7, 515], shown[390:5:-7, 515])


def test_a_draft_reads_nothing_and_coarse_levels_are_means():
    pixels, reads = np.random.default_rng(0).random((1, 700, 2100), "f4"), []

    def read(frame, level, rows, columns):
        reads.append(level)
        return pixels[:, rows, columns]

    pyramid = Pyramid(read, (1, *pixels.shape), deepest=0)
    pyramid.on_want = lambda: None
    spans = [range(1), range(87), range(262)]
    assert not pyramid.window(0, 3, spans, wait=False).any() and not reads
    for key in pyramid.wanted[3]:
        pyramid.fetch(key)
    means = pixels[0, :696, :2096].reshape(87, 8, 262, 8).mean((1, 3))
    np.testing.assert_allclose(pyramid.window(0, 3, spans, wait=False)[0], means, atol=1e-5)


def test_a_view_of_a_deep_stack_fits_in_the_cache(monkeypatch):
    monkeypatch.setattr("napari_stx.gui.layers.pyramid._cache.most_bytes", 30 * 2**20)
    stack = np.broadcast_to(np.arange(60, dtype="f4")[:, None, None], (60, 512, 1024))
    pyramid = Pyramid(lambda _, __, rows, columns: stack[:, rows, columns], (1, *stack.shape), 0)
    pyramid.on_want = lambda: None
    spans = [range(41, 42), range(512), range(1024)]
    pyramid.window(0, 0, spans, wait=False)
    for key in pyramid.wanted[0]:
        pyramid.fetch(key)
    assert (pyramid.window(0, 0, spans, wait=False) == 41).all() and not pyramid.wanted[0]


def test_a_registered_slide_is_shown_whole_without_reading_it(tmp_path, monkeypatch):
    made = simulate.experiment(128, code="smfish", genes=1, tiles=(2, 6))
    project = napari_stx.run(made.write(tmp_path / "raw"), tmp_path / "project", until="register")
    project, reads, read = napari_stx.open_project(project.folder), [], Stack.__getitem__
    images = project.images
    monkeypatch.setattr(Stack, "__getitem__", lambda s, key: reads.append(s) or read(s, key))

    def whole_slide():
        reads.clear()
        pictures = snapshot.of_project(project, snapshot.Snapshot()).pictures
        return [np.asarray(one.options["data"][-1]) for one in pictures], pictures

    views, pictures = whole_slide()
    assert all(map(np.any, views[:2])) and not reads
    truth = np.asarray(mosaic(images, images.with_role("nuclei")[0], level=1))
    shown = views[0][: truth.shape[0], : truth.shape[1]]
    assert np.nanmedian(np.abs(shown / truth - 1)) < 0.05
    reads.clear()
    assert pictures[0].options["data"][0][20:60, 20:60].any() and len(set(reads)) <= 10

    shutil.rmtree(project.folder / "overviews")
    np.testing.assert_array_equal(whole_slide()[0], views)
    assert len(set(reads)) == len(images.images) * 12
    assert whole_slide() and not reads
