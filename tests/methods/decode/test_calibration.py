import numpy as np
import pytest
from planted_barcodes import decode, gene_calls, on_a_grid, one_hot_codebook, plant, share_found

from napari_stx.methods.decode.matching_pursuit.sample import Sample
from napari_stx.model.codebook import Codebook
from napari_stx.model.errors import InputError

BOOK = one_hot_codebook()
PLACES, WORDS = on_a_grid(240, 30)
LIGHT = BOOK.codes[WORDS]
MEASURED = ("spot_sigma_um", "gains", "crosstalk", "carry_over", "noise", "flat_field")


def test_planted_mixing_is_recovered():
    gains = 200 * np.outer(0.9 ** np.arange(5), [1, 0.4, 2.5, 1])
    crosstalk = np.eye(4) + 0.4 * np.eye(4, k=1) + 0.1 * np.eye(4, k=-1)
    light = LIGHT.copy()
    light[:, 1:] += 0.15 * LIGHT[:, :-1]
    molecules, work = decode(plant((240, 240), PLACES, light @ crosstalk * gains), BOOK)
    np.testing.assert_allclose(work.measured["gains"], gains, rtol=0.12)
    np.testing.assert_allclose(work.measured["crosstalk"], crosstalk, atol=0.04)
    np.testing.assert_allclose(work.measured["noise"], 5, rtol=0.3)
    assert work.measured["carry_over"] == pytest.approx(0.15, abs=0.03)
    assert share_found(molecules, PLACES, WORDS) == 1
    assert not work.warnings


@pytest.mark.parametrize("sigma", [0.9, 1.5, 2.4, 4.0])
def test_spot_width(sigma):
    places, words = on_a_grid(240, 30, pitch=int(8 * sigma) + 3)
    molecules, work = decode(plant((240, 240), places, 60 * BOOK.codes[words], sigma), BOOK)
    assert work.measured["spot_sigma_um"] == pytest.approx(sigma, rel=0.1)
    assert share_found(molecules, places, words) > 0.99


def test_flat_field_evens_the_intensity():
    falloff = np.exp(-0.5 * ((PLACES / 120 - 1) ** 2).sum(1))
    molecules, work = decode(plant((240, 240), PLACES, 300 * LIGHT * falloff[:, None, None]), BOOK)
    np.testing.assert_allclose(work.measured["flat_field"], [0, 0, -0.5, 0, -0.5], atol=0.15)
    assert np.log(gene_calls(molecules)["intensity"]).std() < 0.4 * np.log(falloff).std()


def test_a_channel_that_never_shines_is_not_blown_up():
    book = Codebook.from_letters({"G0": "AAGC", "G1": "AGGC", "G2": "TAGC"}, "ACGT")
    places, words = on_a_grid(200, 2)
    leak = np.eye(4) + 0.2 * np.eye(4, k=1)
    molecules, work = decode(plant((200, 200), places, 100 * book.codes[words] @ leak), book)
    assert share_found(molecules, places, words) == 1
    assert len(gene_calls(molecules)) == len(places)
    assert np.min(work.measured["gains"]) > 40


def test_what_was_recorded_can_be_given():
    pixels = plant((240, 240), PLACES, 100 * LIGHT)
    _, work = decode(pixels, BOOK)
    given = {name: work.measured[name] for name in MEASURED}
    given |= {"carry_over": 0.02, "gains": (np.array(given["gains"]) / 2).tolist()}
    molecules, again = decode(pixels, BOOK, **given)
    assert {name: again.measured[name] for name in MEASURED} == given
    assert gene_calls(molecules)["intensity"].median() == pytest.approx(2, rel=0.1)
    with pytest.raises(InputError, match="gains does not fit the images: give 5 rows"):
        decode(pixels, BOOK, gains=[[1, 2]])
    with pytest.raises(InputError, match="the dyes cannot be told apart"):
        decode(pixels, BOOK, crosstalk=[[0] * 4] * 4)


def test_spots_in_one_corner_of_an_empty_slide():
    pixels = np.random.default_rng(0).normal(100, 5, (5, 4, 240, 2000)).astype("f4")
    pixels[..., :240] = plant((240, 240), PLACES, 400 * LIGHT, sigma=2)
    molecules, work = decode(pixels, BOOK)
    assert work.measured["spot_sigma_um"] == pytest.approx(2, rel=0.1)
    assert share_found(molecules, PLACES, WORDS) == 1


def test_a_rich_sample_settles_on_bands_that_hold_spots():
    windows = [np.arange(256)[None, None, :, None]] * 8

    def bands(spots):
        rows = np.linspace(150, 250, spots).astype(int)
        sample = Sample(windows, [rows] * 8, np.ones(2), np.ones(2, bool), 0.0)
        return [(band.min(), band.max()) for band in sample.part(least_rows=20)]

    assert bands(10) == [(0, 255)] * 6
    np.testing.assert_allclose(bands(120), [(175, 225)] * 4, atol=2)
    np.testing.assert_allclose(bands(5000), [(190, 210)] * 4, atol=2)
