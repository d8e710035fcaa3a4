import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import tifffile
from spotted import GRID, f1, picture

from napari_stx import simulate
from napari_stx.methods.decode.smfish.learned import predict_spots
from napari_stx.methods.decode.smfish.spots import find_spots
from napari_stx.model.codebook import Codebook
from napari_stx.model.errors import InputError
from napari_stx.model.experiment import Experiment
from napari_stx.model.molecules import COLUMNS, passing
from napari_stx.model.work import Work


@pytest.fixture(params=[predict_spots, find_spots])
def find(request):
    """The network and the classical method keep the same promises."""
    return request.param


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"spot_sigma_px": 0.9},
        {"spot_sigma_px": 2.2, "molecules_per_cell": 30},
        {"brightness": 50},
        {"brightness": 3000},
        {"crosstalk": 0.3, "carry_over": 0.15},
        {"size": 128, "planes": 7, "focus_drift": 0.4},
        {"size": 128, "tiles": (2, 2)},
    ],
    ids=str,
)
def test_simulated_molecules_are_found(find, options):
    options = {"size": 256, "genes": 4, "granules": 8, "hot_pixels": 5} | options
    sample = simulate.experiment(code="smfish", **options)
    with Work().active() as work:
        found = find(sample.aligned, sample.codebook)
    assert sample.score(found).f1 > 0.92
    width = options.get("spot_sigma_px", 1.25)
    assert work.measured["spot_sigma_px"] == pytest.approx(width, rel=0.1)
    assert passing(found)["quality"].dropna().between(0.5, 1).all()


def test_each_spot_keeps_its_round_and_channel(find):
    places = [(i % 2, 10 + 8 * i, 50 - 7 * i) for i in range(6)]
    images = [picture(place, shape=(2, 64, 64), seed=i) for i, place in enumerate(places)]
    found = passing(find(np.reshape(images, (3, 2, 2, 64, 64))))
    assert list(found["gene"]) == [f"round {r} channel {c}" for r in "123" for c in "12"]
    np.testing.assert_allclose(found[["z", "y", "x"]], places, atol=0.3)


@pytest.mark.parametrize("noise", [0, 5])
def test_a_bright_spot_is_placed_within_a_twentieth_of_a_pixel(find, tmp_path, noise):
    find(picture((10.7, 20.3), 2000, noise=noise)).to_parquet(tmp_path / "spots.parquet")
    found = passing(pd.read_parquet(tmp_path / "spots.parquet"))
    np.testing.assert_allclose(found[["y", "x"]], [(10.7, 20.3)], atol=0.05)


def test_a_region_gives_the_positions_of_the_whole(find):
    places = np.random.default_rng(0).uniform(0, (200, 600), (300, 2))
    images = Experiment.from_array(picture(places, shape=(200, 600)))
    whole, part = find(images), find(replace(images, region=(100, 200, 200, 600)))
    assert f1(whole, places) > 0.95
    np.testing.assert_array_equal(part[["y", "x"]], whole.query("y >= 100 & x >= 200")[["y", "x"]])


@pytest.mark.parametrize(
    "image",
    [
        np.zeros((64, 64), np.uint16),
        np.full((64, 64), 7.0),
        np.full((64, 64), np.nan),
        np.ones((1, 1)),
        np.random.default_rng(0).poisson(100, (2, 2, 256, 256)),
        np.random.default_rng(1).poisson(100, (1, 1, 5, 128, 128)),
        np.random.default_rng(2).poisson(0.05, (256, 256)),
    ],
    ids=["zeros", "constant", "missing", "one pixel", "noise", "3D noise", "few photons"],
)
def test_images_without_spots_give_an_empty_table(find, image):
    found = passing(find(image))
    assert found.empty
    assert tuple(found.columns[: len(COLUMNS)]) == COLUMNS


def test_noise_hardly_ever_gives_a_spot(find):
    fields = np.random.default_rng(3).poisson(50, (20, 192, 192))
    assert sum(len(passing(find(field))) for field in fields) <= 1


def test_the_same_noise_with_spots_with_none_and_with_a_hot_pixel(find):
    assert len(passing(find(picture([*GRID, (6, 70)], 40)))) == 50
    empty = picture([])
    assert passing(find(empty)).empty
    empty[40, 50] = 60_000
    assert passing(find(empty)).empty


@pytest.mark.parametrize("pixels", [((0, 0), (30, 90)), ((0, 0), (30, 31)), ((0, 127), (0, 127))])
def test_saturated_border_pixels_are_not_molecules(find, pixels):
    image = picture(GRID[::10]).astype(np.uint16)
    image[pixels] = 2**16 - 1
    assert f1(find(image), GRID[::10]) == 1


def test_molecules_above_one_another_are_two_and_an_absent_gene_is_zero(find):
    stacks = [
        picture(places, shape=(12, 48, 48), seed=len(places))
        for places in ([(2.5, 20, 20), (8.5, 20, 20)], [])
    ]
    images = Experiment.from_array(np.array([stacks]), pixel_um=0.1, plane_um=0.5)
    found = passing(find(images, Codebook(("A", "B"), np.eye(2)[:, None])))
    assert found["gene"].value_counts().to_dict() == {"A": 2, "B": 0}
    np.testing.assert_allclose(sorted(found["z"]), (1.25, 4.25), atol=0.1)


def test_overlapping_spots_are_split(find):
    # Less than two sigmas apart, a pair has only one peak.
    places = np.r_[GRID, GRID[::8] + np.array([1.5, 1.9])]
    assert f1(find(picture(places)), places) == 1


def test_a_bright_cluster_counts_as_its_molecules(find):
    image = picture(GRID, [1200] + [200] * 48)
    assert passing(find(image))["cluster_size"].value_counts().to_dict() == {1: 48, 6: 6}
    assert len(passing(find(image, count_clusters=False))) == 49


def test_what_shows_in_every_channel_is_kept_as_autofluorescence():
    images = np.array([[picture([*GRID[:4], *GRID[4 + i :: 3]], seed=i) for i in range(3)]])
    found = find_spots(images)
    assert f1(found, GRID[4:]) == 1
    assert (found["rejected"] == "autofluorescence").sum() == 12
    unfiltered = find_spots(images, reject_autofluorescence=False)
    assert len(passing(unfiltered)) == len(passing(found)) + 12


def test_two_probes_on_each_molecule_are_not_autofluorescence():
    with pytest.warns(UserWarning, match="two probes"):
        found = find_spots(np.array([[picture(GRID), picture(GRID, 150, seed=1)]]))
    assert len(passing(found)) == 2 * len(GRID)


@pytest.mark.parametrize("share", [0.25, 0.4])
def test_crosstalk_does_not_swamp_a_rare_gene(find, share):
    rare = GRID[:3] + 8
    leaky = picture([*GRID, *rare], [400 * share] * 49 + [300] * 3, seed=1)
    with Work().active() as work:
        found = find(np.array([[picture(GRID, 400), leaky]]))
    assert f1(found.query("gene == 'channel 1'"), GRID) == 1
    assert f1(found.query("gene == 'channel 2'"), rare) == 1
    assert work.measured["crosstalk"][0][1] == pytest.approx(share, abs=0.02)


def test_the_pixel_type_and_the_workers_change_nothing(find):
    image = picture(GRID, 100).astype(np.uint8)
    with Work(workers=1).active():
        expected = passing(find(image))[["y", "x"]]
    for same in (image.astype(np.uint16) * 257, image / 255):
        with Work(workers=2).active():
            np.testing.assert_allclose(passing(find(same))[["y", "x"]], expected, atol=0.01)


def test_a_given_threshold_is_used(find):
    image = picture(GRID, [200, 80] * 24 + [200])
    assert len(passing(find(image))) == 49
    middle = find(image)["snr"].mean()
    assert f1(find(image, min_snr=middle), GRID[::2]) == 1


@pytest.mark.parametrize(
    ("codes", "message"),
    [([[[1, 1]]], "barcodes"), ([[[1, 0]], [[1, 0]]], "both A and B"), ([[[1]]], "of 1 channels")],
)
def test_a_codebook_that_does_not_fit_is_refused(find, codes, message):
    with pytest.raises(InputError, match=message):
        find(np.zeros((1, 2, 16, 16)), Codebook(tuple("AB"[: len(codes)]), np.array(codes)))


def test_annotated_tissue_with_strong_autofluorescence(find, real_data):
    folder = real_data / "images" / "smfish-piscis"
    points = json.loads(next(folder.glob("*.json")).read_text())["annotations"]
    places = [[point["coordinates"][0][axis] - 0.5 for axis in "yx"] for point in points]
    found = find(tifffile.imread(next(folder.glob("*.tif")))[1])
    assert f1(found, places, within=2) >= 0.85
