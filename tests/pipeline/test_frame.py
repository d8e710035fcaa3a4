"""A place stays the same tissue, however the tiles are laid out later."""

import numpy as np
import pandas as pd
import pytest
import shapely

import napari_stx as stx
from napari_stx.model.experiment import Image, Tile
from napari_stx.model.warp import Warp
from napari_stx.pipeline.frame import pinned
from napari_stx.pipeline.history import History
from napari_stx.pipeline.store import Store

FIRST, SECOND = Image("1", "A"), Image("2", "A")


def laid_out(placement="exact", shifts=((FIRST, 0), (SECOND, 7)), **lefts):
    warps = {image: Warp(np.array([[1, 0, 0], [0, 1, float(x)]])) for image, x in shifts}
    stacks = dict.fromkeys(warps, np.zeros((1, 100, 100)))
    tiles = tuple(Tile(name, stacks, (0, left), warps) for name, left in lefts.items())
    return stx.Experiment(tiles, ("1", "2"), ("A",), 0.5, placement=placement)


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path)
    with store.writing():
        yield store


def lefts(store, images):
    return {tile.name: tile.origin[1] for tile in pinned(store, images, 0.5).tiles}


def test_stitched_tiles_keep_their_places(store):
    lefts(store, laid_out(a=0, b=90, c=180))
    assert lefts(store, laid_out(b=0, c=90)) == {"b": 90, "c": 180}
    assert lefts(store, laid_out(new=0, a=90, b=180)) == {"new": -90, "a": 0, "b": 90}


def test_so_does_the_tissue_when_the_first_round_is_excluded(store):
    lefts(store, laid_out(a=0))
    assert lefts(store, laid_out(shifts=[(SECOND, 0)], a=0)) == {"a": -7}


def test_unrelated_fields_keep_theirs_and_a_new_one_takes_no_other(store):
    lefts(store, laid_out("unknown", a=0, b=110, c=220))
    assert lefts(store, laid_out("unknown", a=0, c=110)) == {"a": 0, "c": 220}
    found = lefts(store, laid_out("unknown", a=0, new=110, c=220))
    assert found["c"] == 220 and found["new"] > 320


def test_corrections_and_names_move_with_a_tile_that_is_laid_elsewhere(store):
    lefts(store, laid_out("unknown", a=0, b=500))
    edits = (
        stx.Edit("delete", [(5, 10), (5, 260)]),
        stx.Edit("name", area=shapely.box(255, 0, 265, 9)),
    )
    store.history = History(edits)
    (names := store.folder / "names").mkdir()
    pd.DataFrame({"x": [10.0, 260.0], "y": 5.0, "pixel_um": 0.5}).to_parquet(names / "a.b.parquet")
    assert lefts(store, laid_out(a=0, b=90)) == {"a": 0, "b": 90}
    deleted, region = History.load(store.folder).edits
    assert deleted.points == ((5, 10), (5, 55))
    assert shapely.from_wkt(region.area).bounds == (50, 0, 60, 9)
    assert list(pd.read_parquet(names / "a.b.parquet")["x"]) == [10, 55]
