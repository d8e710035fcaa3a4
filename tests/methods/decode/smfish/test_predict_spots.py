"""What the network gets right and the Laplacian of Gaussian does not."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import ndimage
from spotted import GRID, f1, picture

from napari_stx import Experiment, predict_spots
from napari_stx.model.molecules import passing

SHAPE = 320, 320
Y, X = np.indices(SHAPE)


def scattered(count, seed=0, apart=8):
    rng, places = np.random.default_rng(seed), np.empty((0, 2))
    while len(places) < count:
        place = rng.uniform(8, 312, 2)
        if np.hypot(*(places - place).T).min(initial=99) > apart:
            places = np.r_[places, [place]]
    return places


def field(places, seed=0, height=200, **options):
    heights = height * np.random.default_rng(seed).lognormal(0, 0.25, len(places))
    return picture(places, heights, shape=SHAPE, seed=seed, **{"noise": 8} | options)


def count(image):
    return len(passing(predict_spots(image)))


@pytest.mark.parametrize("molecules", [200, 600, 1500])
def test_a_crowded_cell_is_counted_by_its_light(molecules):
    rng = np.random.default_rng(1)
    disc = 40 * np.sqrt(rng.random(molecules)) * np.exp(2j * np.pi * rng.random(molecules))
    places = np.r_[scattered(200), 160 + np.c_[disc.real, disc.imag]]
    found = passing(predict_spots(field(places)))[["y", "x"]].to_numpy()
    inside = [(np.hypot(*(some - 160).T) < 45).sum() for some in (found, places)]
    assert inside[0] == pytest.approx(inside[1], rel=0.15)


def test_a_cells_own_glow_is_not_counted_as_molecules():
    rng = np.random.default_rng(2)
    disc = 40 * np.sqrt(rng.random(300)) * np.exp(2j * np.pi * rng.random(300))
    glow = 600 * ndimage.gaussian_filter(1.0 * (np.hypot(Y - 160, X - 160) < 42), 3)
    image = field(np.r_[scattered(200), 160 + np.c_[disc.real, disc.imag]]) + glow
    assert count(image) == pytest.approx(500, rel=0.25)


@pytest.mark.parametrize("kind", ["fibre", "blobs", "cut out", "clipped"])
def test_structures_give_no_molecules(kind):
    places = scattered(150)
    image, centres = field(places), scattered(6, 5, 70)
    distance = np.hypot(Y[..., None] - centres[:, 0], X[..., None] - centres[:, 1]).min(2)
    if kind == "fibre":
        image += 300 * np.exp(-((Y - 50 - 0.7 * X - 12 * np.sin(X / 40)) ** 2) / 8)
    elif kind == "blobs":
        image += 1500 * ndimage.gaussian_filter(1.0 * (distance < 11), 1.5)
    elif kind == "cut out":
        image = (image + 400) * (distance < 45)
        places = places[distance[tuple(np.rint(places).astype(int).T)] < 42]
    else:
        image = (image - 112).clip(0)
    assert f1(predict_spots(image), places, within=1.5) > 0.9


def test_the_specks_that_clipping_leaves_of_noise_are_not_a_rare_genes_molecules():
    places = scattered(25)
    image = (field(places, height=350, noise=35) - 145).clip(0).astype(np.uint16)
    found = predict_spots(image)
    assert f1(found, places, within=1.5) > 0.9 and len(passing(found)) < 30


def test_spots_of_two_widths_count_once_each():
    places = scattered(160, apart=15)
    assert count(field(places[40:]) + field(places[:40], sigma=3.0, noise=0)) == pytest.approx(
        160, rel=0.1
    )


@pytest.mark.parametrize("sigma", [0.75, 2.5, 4.5])
def test_the_width_is_measured(sigma):
    places = scattered(60, apart=6 * sigma + 2)
    assert f1(predict_spots(field(places, sigma=sigma)), places, within=1) > 0.97


def test_a_blurred_round_keeps_its_molecules():
    places = [scattered(150, seed) for seed in range(3)]
    images = [field(places[0]), field(places[1], 1), field(places[2], 2, height=45, sigma=2.6)]
    found = predict_spots(np.array(images)[:, None])
    assert f1(found[found["gene"] == "round 3 channel 1"], places[2], within=2) > 0.9


@pytest.mark.parametrize("channels", [2, 3])
@pytest.mark.parametrize("shared", [60, 200])
def test_molecules_that_lie_together_are_not_autofluorescence(channels, shared):
    places = scattered(shared + channels * (200 - shared), apart=6)
    images = [
        field([*places[:shared], *places[shared + i :: channels]], i) for i in range(channels)
    ]
    assert count(np.array([images])) == pytest.approx(200 * channels, rel=0.03)


def test_a_clump_of_grains_in_every_channel_is_autofluorescence():
    grains = 160 + 5.5 * np.indices((4, 3)).reshape(2, -1).T
    own = [scattered(150, seed) for seed in (1, 2)]
    own = [some[np.hypot(*(some - 166).T) > 25] for some in own]
    found = predict_spots(np.array([[field([*grains, *some], i) for i, some in enumerate(own)]]))
    assert len(passing(found).query("150 < y < 180 & 150 < x < 185")) <= 2
    assert len(passing(found)) == pytest.approx(sum(map(len, own)), rel=0.03)


def test_a_small_cell_that_is_full_of_two_rnas_is_kept():
    rng = np.random.default_rng(4)
    images = [field([*scattered(100, i), *rng.uniform(145, 175, (25, 2))], i) for i in range(2)]
    assert count(np.array([images])) == pytest.approx(250, rel=0.08)


def test_what_shows_in_every_round_is_autofluorescence():
    images = np.array([[picture([*GRID[:4], *GRID[4 + i :: 3]], seed=i)] for i in range(3)])
    found = predict_spots(images)
    assert f1(found, GRID[4:]) == 1
    assert (found["rejected"] == "autofluorescence").sum() == 12
    assert len(passing(predict_spots(images, reject_autofluorescence=False))) == 45 + 12


def test_faint_stray_probes_are_left_out():
    places, rng = scattered(200), np.random.default_rng(3)
    strays = picture(rng.uniform(0, 320, (900, 2)), rng.uniform(3, 40, 900), shape=SHAPE, noise=0)
    assert f1(predict_spots(field(places, noise=4) + strays), places, within=1.5) > 0.93


@pytest.mark.parametrize(("sites", "size"), [(12, 10), (20, 5), (5, 30)])
def test_a_few_bright_spots_do_not_hide_the_single_molecules(sites, size):
    places = scattered(100 + sites, apart=14)
    image = field(places[sites:]) + picture(places[:sites], 200 * size, shape=SHAPE, noise=0)
    found = predict_spots(image, count_clusters=False)
    assert f1(found, places, within=1.5) > 0.95


@pytest.mark.parametrize("gain", [0.2, 6])
def test_a_tile_that_is_lit_unlike_the_others_keeps_its_count(gain):
    images = [field(scattered(120, seed), seed, height=400) for seed in range(4)]
    images[3] = field(scattered(120, 3), 3, height=400 * gain)
    slides = [Experiment.from_array(image) for image in images]
    tiles = [
        replace(one.tiles[0], name=str(i), origin=(0, 320 * i)) for i, one in enumerate(slides)
    ]
    found = passing(predict_spots(replace(slides[0], tiles=tuple(tiles))))
    np.testing.assert_allclose(found["tile"].value_counts(), 120, rtol=0.06)


def test_two_rnas_that_travel_together_in_one_cell_are_kept():
    places = scattered(500, apart=7)
    inside = np.hypot(*(places - 160).T) < 70
    images = [field([*places[inside], *places[~inside][i::2]], i) for i in range(2)]
    assert count(np.array([images])) == pytest.approx(500 + inside.sum(), rel=0.06)


@pytest.mark.parametrize(
    ("name", "least"), [("spots-iss-expert", 0.8), ("spots-smfish-tfrc", 0.92)]
)
def test_experts_clicks_are_found_and_quality_is_honest(real_data, name, least):
    folder = real_data / "labelled" / name
    clicks = pd.read_csv(next((folder / "labels").iterdir()))[["y", "x"]].to_numpy()
    found = passing(predict_spots(np.array(Image.open(next((folder / "images").iterdir())))))
    score = f1(found, clicks, within=3)
    precision = score * (len(found) + len(clicks)) / 2 / len(found)
    assert score >= least
    assert found["quality"].mean() < precision + 0.1
