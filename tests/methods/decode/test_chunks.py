from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from planted_barcodes import decode, gene_calls, on_a_grid, one_hot_codebook, plant, share_found

from napari_stx.methods.decode.matching_pursuit import matching_pursuit
from napari_stx.model import molecule_table
from napari_stx.model.experiment import Experiment
from napari_stx.model.warp import Warp
from napari_stx.model.work import Work

BOOK = one_hot_codebook()


def cut(pixels, corners, side):
    """An experiment whose tiles are crops, each with noise of its own."""
    rng, tiles = np.random.default_rng(5), []
    for y, x in corners:
        crop = pixels[..., y : y + side, x : x + side]
        whole = Experiment.from_array(crop + rng.normal(0, 5, crop.shape))
        tiles.append(replace(whole.tiles[0], name=f"{y}-{x}", origin=(y, x)))
    return replace(whole, tiles=tuple(tiles))


def test_tile_seams_neither_double_nor_drop():
    places, words = on_a_grid(180, 30, pitch=10)
    for axis in (0, 1):  # right on the seams, and on the corner of four tiles
        places[np.abs(places[:, axis] - 90) < 2, axis] = 89.5
    pixels = plant((180, 180), places, 100 * BOOK.codes[words], noise=0)
    molecules, _ = decode(cut(pixels, [(0, 0), (0, 80), (80, 0), (80, 80)], 100), BOOK)
    assert share_found(molecules, places, words) == 1
    calls = gene_calls(molecules)
    assert len(calls) == len(places)
    assert set(calls.loc[(calls["y"] < 88) & (calls["x"] > 91), "tile"]) == {"0-80"}


def test_calls_in_many_parts_on_disk_equal_those_in_one(tmp_path, monkeypatch):
    places, words = on_a_grid(180, 30, pitch=10)
    pixels = plant((180, 180), places, 100 * BOOK.codes[words], noise=0)
    experiment = cut(pixels, [(0, 0), (0, 80), (80, 0), (80, 80)], 100)
    with Work(checkpoints=tmp_path, scratch=tmp_path).active():
        whole = matching_pursuit(experiment, BOOK)
        monkeypatch.setattr(molecule_table, "PART_ROWS", 60)
        table = matching_pursuit.in_parts(experiment, BOOK)
    assert len(table.sources) == 4
    # How bright a gene is, is judged in each part's own stretch of tissue.
    parts, local = table.to_frame(), "detectability"
    pd.testing.assert_frame_equal(parts.drop(columns=local), whole.drop(columns=local))
    np.testing.assert_allclose(parts[local], whole[local], atol=0.02)


def test_chunk_seams_neither_double_nor_drop():
    places = np.array([(y, x) for y in range(8, 120, 9) for x in (100, 299.5, 400)])
    words = np.arange(len(places)) % 30
    molecules, _ = decode(plant((128, 600), places, 100 * BOOK.codes[words]), BOOK)
    assert share_found(molecules, places, words) == 1
    assert len(gene_calls(molecules)) == len(places)


def test_a_place_that_its_owner_missed_comes_from_another_tile():
    places, words = on_a_grid(120, 30)
    places, words = np.r_[places, places + np.array([0, 108])], np.r_[words, words]
    pixels = plant((120, 220), places, 100 * BOOK.codes[words], noise=0)
    experiment = cut(pixels, [(0, 0), (0, 80)], 120)
    first, drift = experiment.tiles[0], Warp(np.array([[1.0, 0, 0], [0, 1, 32]]))
    moved = experiment.signal[4:]
    stacks = {image: np.roll(first.stacks[image], 32, -1) for image in moved}
    first = replace(first, stacks=first.stacks | stacks, warps=dict.fromkeys(moved, drift))
    molecules, _ = decode(replace(experiment, tiles=(first, experiment.tiles[1])), BOOK)
    seen = places[:, 1] < 195
    assert share_found(molecules, places[seen], words[seen]) == 1


@pytest.mark.parametrize("region", [(50, 100, 140, 280), (500, 500, 600, 600)])
def test_a_region_gives_the_same_positions(region):
    places, words = on_a_grid(300, 30)
    pixels = np.tile(plant((300, 300), places, 100 * BOOK.codes[words]), 2)
    experiment = Experiment.from_array(pixels, pixel_um=0.5)
    whole = gene_calls(decode(experiment, BOOK)[0])
    inside = whole["y"].between(*region[::2]) & whole["x"].between(*region[1::2])
    part = gene_calls(decode(replace(experiment, region=region), BOOK)[0])
    np.testing.assert_array_equal(part[["y", "x", "gene"]], whole.loc[inside, ["y", "x", "gene"]])
