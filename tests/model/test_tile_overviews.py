from dataclasses import replace

import numpy as np
import pytest

from napari_stx.model.experiment import Experiment, Image, Tile
from napari_stx.model.mosaic import mosaic
from napari_stx.model.tile_overviews import TileOverviews, keep_overview, overview_level
from napari_stx.model.warp import Warp
from napari_stx.model.work import Work

IMAGE = Image("1", "A")


def ramps(shape, dtype=np.uint16):
    z, y, x = np.indices(shape)
    return (500 * z + 2 * y + 4 * x).astype(dtype)


@pytest.fixture
def overviews(tmp_path):
    (tmp_path / "project.json").touch()
    return TileOverviews(tmp_path / "overviews")


@pytest.mark.parametrize("shape", [(3, 300, 261), (3, 1001, 530)])
def test_they_are_placed_as_the_mosaic_is(shape):
    turn = Warp(np.array([[1, 0.01, 4], [-0.01, 1, -7]]), dz=1)
    lost = {IMAGE: np.array([[False, False], [False, True]])}
    tiles = (
        Tile("a", {IMAGE: ramps(shape)}),
        Tile("b", {IMAGE: ramps(shape, "f4")}, (37, shape[2] - 21), {IMAGE: turn}, "", lost),
    )
    level = overview_level(shape)
    wanted = np.asarray(mosaic(Experiment(tiles, ("1",), ("A",)), IMAGE, level=level))
    y, x = ((np.arange(n) + 0.5) * 2**level - 0.5 for n in wanted.shape[1:])
    for plane, truth in ((1, wanted[1]), (None, np.fmax.reduce(wanted))):
        found = TileOverviews().placed(tiles, IMAGE, plane, y, x)
        assert np.nanquantile(np.abs(found - truth), 0.95) < 2.5  # a row's worth
        assert np.mean(np.isnan(found) != np.isnan(truth)) < 0.03


def test_one_made_in_passing_or_in_strips_is_the_one_made_on_demand(overviews, monkeypatch):
    stack = np.random.default_rng(0).integers(0, 999, (2, 1003, 70), np.uint16)
    wanted = TileOverviews().shrunk(stack)
    monkeypatch.setattr("napari_stx.model.tile_overviews._STRIP_BYTES", 20_000)
    for window in (np.s_[0:1003, 0:70], np.s_[0:500, 0:70]):
        with Work(overviews=overviews.folder).active():
            keep_overview(stack, stack[:, *window], window)
        assert overviews.has(stack)
        np.testing.assert_array_equal(overviews.shrunk(stack), wanted)
        np.testing.assert_array_equal(overviews.sample(stack, True), stack[:, 437:565].max(0))
        overviews.path(stack).unlink()


def test_none_is_stale_or_damaged_or_kept_outside_a_project(overviews, tmp_path):
    stack = ramps((1, 64, 64))
    wanted = overviews.shrunk(stack)
    np.testing.assert_array_equal(overviews.shrunk(stack + 1), wanted + 1)
    content = overviews.path(stack).read_bytes()
    method = content.index(b"PK\1\2") + 10  # of compression, in the archive's directory
    zeroed = content[:900] + bytes(99) + content[999:]
    unknown = content[:method] + b"c" + content[method + 1 :]
    for damaged in (b"", content[:900], zeroed, unknown):
        overviews.path(stack).write_bytes(damaged)
        np.testing.assert_array_equal(overviews.shrunk(stack), wanted)
    (tmp_path / "empty").mkdir()
    replace(overviews, folder=tmp_path / "empty" / "overviews").shrunk(stack)
    assert not any((tmp_path / "empty").iterdir())


def test_one_that_cannot_be_saved_is_made_only_once(overviews, monkeypatch):
    overviews.folder.touch()  # in the folder's way
    stack = ramps((2, 64, 64))
    wanted = overviews.shrunk(stack)
    monkeypatch.delattr("napari_stx.model.tile_overviews.load")
    np.testing.assert_array_equal(overviews.shrunk(stack), wanted)
