from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from planted_barcodes import decode, gene_calls, on_a_grid, one_hot_codebook, plant, troubles
from scipy.optimize import minimize
from scipy.spatial import KDTree
from scipy.special import expit

from napari_stx import simulate
from napari_stx.methods.decode.error_rate import select_calls
from napari_stx.methods.decode.matching_pursuit import windows
from napari_stx.methods.decode.planting import trials
from napari_stx.methods.decode.planting.detection import detection_map, gene_rates, tissue_rates
from napari_stx.methods.decode.planting.donors import cut_donors
from napari_stx.methods.decode.planting.errors import fit_logistic, fit_unseen_errors
from napari_stx.methods.decode.planting.light import Light
from napari_stx.methods.decode.planting.neighbours import Optics, surroundings
from napari_stx.model.checks import CheckFailed
from napari_stx.model.experiment import Experiment
from napari_stx.model.work import Work

BOOK = one_hot_codebook(30, 30)
SIDE = 384


def found(molecules, places, words):
    """Which true molecules have a passing call of their gene within two pixels."""
    calls = gene_calls(molecules)
    tree = KDTree(np.c_[calls[["y", "x"]], 10 * calls["gene"].cat.codes.astype(int)])
    return tree.query(np.c_[places, 10 * words])[0] < 2


def decode_and_spy(images, **keywords):
    """What `decode` gives, and the table of plants."""
    seen, original = [], trials._joined
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trials, "_joined", lambda parts: seen.append(original(parts)) or seen[-1])
        return *decode(images, BOOK, **keywords), pd.DataFrame(seen[-1][0])


@pytest.fixture(scope="module")
def uneven():
    """A section whose left half is dim, as are its first five genes."""
    rng = np.random.default_rng(0)
    places, words = rng.uniform(3, SIDE - 3, (2000, 2)), rng.integers(30, size=2000)
    height = 20 * rng.lognormal(0, 0.5, 2000) * np.where(words < 5, 0.4, 1)
    height *= np.where(places[:, 1] < SIDE / 2, 0.45, 1)
    pixels = plant((SIDE, SIDE), places, height[:, None, None] * BOOK.codes[words])
    molecules, work, plants = decode_and_spy(pixels)
    return molecules, work.measured, places, words, (pixels, plants)


def test_the_detection_rate_is_the_true_recall_overall_and_by_gene(uneven):
    molecules, measured, places, words, _ = uneven
    hit = found(molecules, places, words)
    assert hit.mean() < 0.9
    assert measured["detection_rate"] == pytest.approx(hit.mean(), abs=0.05)
    table = gene_rates(molecules, measured).set_index("gene").loc[list(BOOK.names[:30])]
    true = pd.Series(hit).groupby(words).mean().to_numpy()
    assert np.corrcoef(true, table["detection_rate"])[0, 1] > 0.7
    assert ((table["low"] <= true) & (true <= table["high"])).mean() >= 0.8
    assert (table["high"] - table["low"]).median() < 0.35


def test_the_map_shows_where_molecules_are_missed(uneven):
    molecules, _, places, words, _ = uneven
    hit, rates = found(molecules, places, words), tissue_rates(molecules)
    x = rates.origin_um[1] + rates.pixel_um * np.arange(rates.data.shape[1])
    for side in (lambda v: v < 0.4 * SIDE, lambda v: v > 0.6 * SIDE):
        true = hit[side(places[:, 1])].mean()
        assert np.nanmean(rates.data[:, side(x)]) == pytest.approx(true, abs=0.08)
    assert np.isnan(tissue_rates(molecules[~molecules["x"].between(90, 290)]).data).any()


def test_a_stricter_target_lowers_the_detection_rate_as_it_does_the_recall(uneven):
    molecules, measured, places, words, _ = uneven
    with Work().active() as work:
        strict = select_calls(molecules, 0.001)
    lost = found(strict, places, words).mean() / found(molecules, places, words).mean()
    assert lost < 0.97
    ratio = work.measured["detection_rate"] / measured["detection_rate"]
    assert ratio == pytest.approx(lost, abs=0.02)


def test_planting_is_the_same_for_a_region_and_any_number_of_workers(uneven):
    _, measured, *_, (pixels, whole) = uneven
    part = replace(Experiment.from_array(pixels), region=(0, 0, SIDE, SIDE / 2))
    columns = ["y", "x", "word", "dimming", "call"]
    pd.testing.assert_frame_equal(decode_and_spy(part, workers=2)[2][columns], whole[columns])
    assert 500 < measured["planted"] <= len(whole)


def test_quality_sees_a_decoder_that_counts_molecules_twice(monkeypatch):
    """One call in eight gets a fainter echo, which no blank can show."""
    pursue = windows.pursue

    def with_echoes(*given, **options):
        calls = pursue(*given, **options)
        echo = {name: values[::8].copy() for name, values in calls.items()}
        echo["x"] = np.abs(echo["x"] - 2.5)
        echo["amplitude"] *= 0.9
        return {name: np.concatenate([calls[name], echo[name]]) for name in calls}

    monkeypatch.setattr(windows, "pursue", with_echoes)
    rng = np.random.default_rng(1)
    places, words = rng.uniform(3, 253, (500, 2)), rng.integers(30, size=500)
    molecules, _ = decode(plant((256, 256), places, 80 * BOOK.codes[words]), BOOK)
    calls, right = molecules[~molecules["is_control"]], found(molecules, places, words).sum()
    assert calls["gene_probability"].sum() > 1.08 * right
    assert right / len(gene_calls(molecules)) == pytest.approx(
        gene_calls(molecules)["quality"].mean(), abs=0.03
    )
    assert right > 0.96 * len(places)


def test_donors_keep_their_own_size_and_lose_background_and_neighbours():
    places, words = np.array([[20.2, 20.3], [20.0, 50.0], [23.0, 53.0]]), np.array([0, 1, 2])
    sigma = np.array([[1.2], [2.0], [1.2]])
    pixels = plant((40, 70), places, 100 * BOOK.codes[words], sigma, noise=2).reshape(20, 1, 40, 70)
    pixels += np.arange(70, dtype="f4")
    codes = BOOK.codes.reshape(60, -1) > 0
    optics = Optics(codes, np.ones(60, bool), 1.5, 0.0, np.eye(20))
    calls = {"z": np.zeros(3), "y": places[:, 0], "x": places[:, 1], "word": words}
    calls |= {"amplitude": np.full(3, 100.0), "reading": 100.0 * codes[words]}
    calls |= {"size": np.zeros(3)}
    calls |= surroundings(calls, optics)
    for row in (0, 1):
        (donor,) = cut_donors(pixels, calls, np.array([row]), optics)
        assert donor.spots.sum((1, 2, 3)) == pytest.approx(2 * np.pi * sigma[row, 0] ** 2, rel=0.15)
        assert donor.centre[1:] == pytest.approx(places[row] % 1, abs=0.2)


def test_planted_light_is_mixed_as_the_camera_would_and_stops_at_its_ceiling():
    rng = np.random.default_rng(4)
    spots = [rng.random((count, 2, 5, 5), "f4") for count in (2, 3)]
    light = Light(spots, rng.random((2, 4, 3)), np.array([[0, 1, 1], [1, 3, 4]]), np.zeros((2, 3)))
    pixels, mixing = np.ones((4, 3, 9, 9), "f4"), rng.random((4, 4))
    unmixed = light.at(np.argwhere(pixels[0]))
    light.add_to(pixels, mixing, np.float32(4))
    np.testing.assert_allclose(pixels.reshape(4, -1), (1 + mixing @ unmixed.T).clip(0, 4), 1e-5)
    assert pixels.max() == 4 and np.count_nonzero(unmixed.any(1)) == 2 * 50 - 3 * 2


def test_the_logistic_fit_finds_the_mode_within_its_bounds():
    rng = np.random.default_rng(5)
    features, weight = np.c_[np.ones(400), rng.normal(size=(400, 3))], rng.random(400)
    success = rng.random(400) < 0.9 * expit(features @ (2, -1, 1, -2))

    def cost(weights):
        chance = 0.9 * expit(features @ weights)
        loss = -weight @ np.log(np.where(success, chance, 1 - chance))
        return loss + 0.5 * weights**2 @ (0.25, 1, 1, 1)

    best = minimize(cost, np.zeros(4), bounds=[(None, None), (0, None), (0, None), (None, None)])
    fitted = fit_logistic(features, success, weight, 0.9, np.zeros(4), rising=(1, 2))
    assert fitted == pytest.approx(best.x, abs=0.03) and fitted[1] == 0


def test_without_spots_the_rate_is_not_measured():
    molecules, work = decode(plant((96, 96), np.zeros((0, 2)), np.zeros((0, 5, 4))), BOOK)
    assert "detection_rate" not in work.measured
    assert detection_map(molecules, work.measured) is None


def test_a_gene_with_no_calls_has_no_rate():
    places, words = on_a_grid(128, 29)
    molecules, work = decode(plant((128, 128), places, 80 * BOOK.codes[words]), BOOK)
    table = detection_map(molecules, work.measured).extras["genes"].table.set_index("gene")
    assert table.loc["G29", ["detection_rate", "low", "high"]].isna().all()
    assert len(table) == 30 and table["detection_rate"].min() > 0.9
    assert not troubles(work)


@pytest.mark.parametrize(("count", "height"), [(6500, 80), (500, 8)], ids=["dense", "dim"])
def test_the_detection_rate_holds_where_no_spot_is_clean(count, height):
    rng = np.random.default_rng(2)
    places, words = rng.uniform(3, 221, (count, 2)), rng.integers(30, size=count)
    light = height * rng.lognormal(0, 0.45, (count, 1, 1)) * BOOK.codes[words]
    molecules, work = decode(plant((224, 224), places, light), BOOK)
    recall = len(gene_calls(molecules)) * gene_calls(molecules)["quality"].mean() / count
    assert recall < 0.87
    assert work.measured["detection_rate"] == pytest.approx(recall, abs=0.08)
    assert not troubles(work)


def test_spots_too_dense_to_part_stop_the_run():
    dense = simulate.experiment(160, genes=12, molecules_per_cell=2000)
    with pytest.raises(CheckFailed, match="corrfish"):
        decode(dense.aligned, dense.codebook)
    molecules, work = decode(dense.aligned, dense.codebook, accepted=["lost_molecules"])
    assert dense.score(molecules).recall < 0.5
    assert list(troubles(work)) == ["lost_molecules"]


def test_plants_are_no_evidence_against_calls_that_are_unlike_them_all():
    rng = np.random.default_rng(3)
    names = "score margin weakest offset overlap brighter_twin dimmer_twin kin size glow twin"
    caused = pd.DataFrame(dict.fromkeys(names.split(), np.zeros(600)))
    caused = caused.assign(amplitude=rng.lognormal(0, 0.4, 600), pieces=rng.random(600))
    caused = caused.assign(right=caused.eval("pieces * amplitude < 1.5"), share=1.0)
    unseen = fit_unseen_errors(caused.assign(gene_probability=1.0), caused)
    far = unseen.log_odds(caused.assign(amplitude=50.0, pieces=20.0))
    assert far.min() >= unseen.log_odds(caused).min() - 0.1
