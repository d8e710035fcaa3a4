"""Fine-tuning: what a user marks in one region is learned for the rest."""

import importlib.util

import cv2
import numpy as np
import pandas as pd
import pytest

import napari_stx as stx
from napari_stx.methods.segment.learned import nuclei_network, taught_width
from napari_stx.numerics.networks.runtime import read_network
from napari_stx.training.nuclei.teaching import _region

pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def one_worker():
    """torch's threads wait for each other, which is very slow on a busy machine."""
    with stx.Work(workers=1).active():
        yield


def pairs_of_discs(side=240):
    """A stain of discs in pairs, and labels that make one nucleus of each pair."""
    light, labels = np.zeros((side, side), np.float32), np.zeros((side, side), np.int32)
    for index, (row, column) in enumerate(np.ndindex(side // 40, side // 40), 1):
        centre, step = np.array([column, row]) * 40 + 20, np.roll([7, 0], index // 2)
        cv2.circle(labels, centre.tolist(), 15, index, -1)
        for end in (centre - step, centre + step):
            cv2.circle(light, end.tolist(), 5, 1, -1)
    return np.random.default_rng(0).poisson(20 + 200 * cv2.GaussianBlur(light, (0, 0), 1)), labels


def test_corrected_nuclei_put_the_width_and_the_rest_right(tmp_path):
    pixels, labels = pairs_of_discs()
    stain = stx.Raster(pixels, 0.5, origin_um=(10, 20))
    lesson = stx.Raster(labels[:120], 0.5, origin_um=(10, 20))
    model = stx.teach_nuclei(stain, lesson, tmp_path / "pairs.onnx", steps=60)

    def right(model):
        found = np.asarray(stx.predict_nuclei(stain, model=model))
        ids = np.unique(labels[120:])[1:]
        own = ((labels == one, found == np.median(found[labels == one])) for one in ids)
        return np.mean([(a & b).sum() / (a | b).sum() > 0.5 for a, b in own])

    assert right(None) < 0.3 and right(model) > 0.8
    network = nuclei_network(model)
    assert taught_width(network, stain) == pytest.approx(30, rel=0.05)
    assert taught_width(network, stx.Raster(pixels, 0.25)) == pytest.approx(60, rel=0.05)
    assert taught_width(network, stx.Raster(pixels)) == pytest.approx(30, rel=0.05)


def test_nuclei_that_a_region_cuts_and_crumbs_are_unknown_and_pieces_of_one_id_are_parted():
    labels = np.zeros((2, 40, 40), int)
    labels[:, :6, 5:10] = labels[:, 15:20, 15:20] = labels[0, 34:, 5:10] = labels[0, 9, 30] = 1
    ids, corner = _region(stx.Raster(np.zeros((2, 90, 90))), stx.Raster(labels, origin_um=(0, 9)))
    assert corner.tolist() == [0, 9]
    assert 0 < ids[0, 0, 7] != ids[0, 17, 17] > 0  # the image itself ends at the top
    assert (ids[0, 34:, 5:10] == -1).all() and ids[0, 9, 30] == -1 and ids[0, 25, 25] == 0


@pytest.mark.parametrize("planes", [1, 7])
def test_spots_that_are_not_marked_are_unlearned(tmp_path, planes):
    rng = np.random.default_rng(0)
    y, x = (np.indices((12, 12)).reshape(2, -1) * 14 + 10 + rng.uniform(-2, 2, (2, 144)))[:]
    z, wide = rng.uniform(0.3, 0.7, 144) * (planes - 1), rng.random(144) < 0.4
    light = sum(
        np.exp(
            -0.5
            * sum(((axis - at) / s) ** 2 for axis, at, s in zip(grid, place, widths, strict=True))
        )
        for grid in [np.ogrid[:planes, :176, :176]]
        for *place, is_wide in zip(z, y, x, wide, strict=True)
        for widths in [(1, 1.2, 1.9 if is_wide else 1.2)]
    )
    images = rng.poisson(100 + 400 * light)[None, None]
    clicks = pd.DataFrame({"z": z, "y": y, "x": x})[~wide].round()
    model = stx.teach_spots(
        images, clicks, tmp_path / "s.onnx", regions=[(0, 0, 88, 176)], steps=150
    )
    assert read_network(model, "spots").facts["taught"] == "1"
    calls = stx.predict_spots(images, model=model).query("rejected == ''")
    found = np.hypot(y[:, None] - calls["y"].values, x[:, None] - calls["x"].values).min(1) < 2.5
    assert found[(y > 88) & ~wide].mean() > 0.9 and found[(y > 88) & wide].mean() < 0.25


def test_mistakes_are_refused_before_any_training(tmp_path, monkeypatch):
    (stain, labels), out = pairs_of_discs(120), tmp_path / "model.onnx"
    spots = pd.DataFrame({"y": [5.0], "x": [5.0]})
    for message, call in {
        "do not lie on the stain": lambda: stx.teach_nuclei(stain, labels[:50], out),
        "No whole nucleus": lambda: stx.teach_nuclei(stain, 0 * labels, out),
        "whole numbers": lambda: stx.teach_nuclei(stain, labels / 2, out),
        "ends in .onnx": lambda: stx.teach_nuclei(stain, labels, tmp_path / "stain.tif"),
        "no column 'x'": lambda: stx.teach_spots(stain, spots[["y"]], out),
        "no number": lambda: stx.teach_spots(stain, spots.assign(x="left"), out),
        "No spot is marked": lambda: stx.teach_spots(stain, spots, out, regions=[(50, 50, 99, 99)]),
    }.items():
        with pytest.raises(stx.InputError, match=message):
            call()
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(stx.InputError, match=r"\[train\]"):
        stx.teach_nuclei(stain, labels, out)
    assert not list(tmp_path.iterdir())
