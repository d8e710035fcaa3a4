"""Rounds and channels of one field."""

import numpy as np
import pytest
from planted_moves import errors, flags, photograph, register, repaint, turn, worst

from napari_stx import simulate
from napari_stx.methods.register.align import register_spots
from napari_stx.model.checks import CheckFailed
from napari_stx.model.codebook import Codebook
from napari_stx.model.experiment import Experiment, Image
from napari_stx.model.work import Work

MERFISH = {"code": "merfish", "size": 192}
SMFISH = {"code": "smfish", "channels": 2, "crosstalk": 0, "colour_shift_px": 0, "size": 320}


@pytest.mark.parametrize(
    ("options", "within"),
    [
        ({}, 0.1),
        ({"nuclei": False, "drift_px": 25, "rotation_deg": 1.5, "size": 320}, 0.1),
        (MERFISH | {"nuclei": False}, 0.1),
        (MERFISH | {"colour_shift_px": 2, "crosstalk": 0}, 0.1),
        (MERFISH | {"spot_sigma_px": 0.7, "hot_pixels": 60}, 0.1),
        (MERFISH | {"molecules_per_cell": 600}, 0.25),
        (MERFISH | {"brightness": 30}, 0.3),
        ({"spot_sigma_px": 3, "pixel_um": 0.1, "size": 384, "drift_px": 15}, 0.25),
        ({"noise": 0, "background": 0}, 0.1),
        (SMFISH, 0.1),
        (SMFISH | {"molecules_per_cell": 600}, 0.1),
        (SMFISH | {"nuclei": False, "beads": True}, 0.15),
        (SMFISH | {"nuclei": False, "granules": 15}, 0.5),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else "",
)
def test_planted_moves_are_recovered(options, within):
    sample = simulate.experiment(**options)
    found, work = register(sample.images, sample.codebook)
    assert worst(found, sample.aligned) < within
    assert not flags(found)
    assert not work.warnings


def test_haze_alone_aligns_roughly_and_says_so():
    sample = simulate.experiment(**SMFISH, nuclei=False, drift_px=8)
    found, work = register(sample.images, sample.codebook)
    assert worst(found, sample.aligned) < 1.2
    assert work.measured["worst_residual_px"] > 0.3


def test_every_image_gets_a_warp_and_the_first_is_the_frame():
    sample = simulate.experiment(anchor=True, beads=True, cell_stain=True)
    found, work = register(sample.images, sample.codebook)
    tile = found.tiles[0]
    assert set(tile.warps) == set(tile.stacks)
    assert np.array_equal(tile.read(found.signal[0]), tile.raw(found.signal[0]))
    assert not sample.images.tiles[0].warps
    for role in ("nuclei", "cells", "beads", "anchor"):
        assert worst(found, sample.aligned, role) < 0.15
    last = tile.warps[found.signal[-1]]
    assert 0 < last.residual_px <= work.measured["worst_residual_px"] + 1e-3 < 0.2
    assert len(last.arrows) >= 4
    assert ((last.arrows[:, :2] > 0) & (last.arrows[:, :2] < tile.shape)).all()


def test_deformation_is_fitted_where_there_is_some_and_shows_in_the_residual_if_not():
    sample = simulate.experiment(384, bend_px=3)
    bent, work = register(sample.images, sample.codebook)
    assert worst(bent, sample.aligned) < 0.15
    assert work.measured["deformed_rounds"] == list(sample.images.rounds[1:])
    stiff, work = register(sample.images, sample.codebook, deform=False)
    assert worst(stiff, sample.aligned) > 0.5
    assert work.measured["worst_residual_px"] > 0.4
    assert flags(stiff)


def test_a_fold_that_the_fit_cannot_follow_is_flagged():
    def fold(_, image, pixels):
        if image.round == "2":
            pixels = pixels.copy()
            pixels[:, :170, :170] = pixels[:, 30:200, 25:195]
        return pixels

    sample = simulate.experiment(384, molecules_per_cell=120)
    assert flags(register(repaint(sample.images, fold))[0]) == {("1", "2")}


@pytest.mark.parametrize("seed", range(2))
def test_noise_is_not_taken_for_deformation(seed):
    sample = simulate.experiment(brightness=40, seed=seed)
    assert register(sample.images)[1].measured["deformed_rounds"] == []


@pytest.mark.parametrize("code", ["merfish", "smfish"])
def test_focus_drift(code):
    sample = simulate.experiment(128, code=code, planes=12, focus_drift=2)
    found, _ = register(sample.images, sample.codebook)
    true = sample.aligned.tiles[0].warps
    assert max(abs(warp.dz) for warp in true.values()) > 1
    for image, warp in found.tiles[0].warps.items():
        assert warp.dz == pytest.approx(true[image].dz, abs=0.2)


def test_spots_overrule_a_stain_that_sits_apart_from_them():
    raw, truth = photograph([(100, 100)], 200, {"2": turn(0, shift=(4, -3))})
    stain = Image("2", "DAPI", "nuclei")
    raw = repaint(raw, lambda _, i, pixels: np.roll(pixels, 3, 2) if i == stain else pixels)
    found, _ = register(raw)
    assert worst(found, truth) < 0.2
    assert found.tiles[0].warps[stain].to_raw(100, 100) == pytest.approx((104, 100), abs=0.2)


def test_a_copied_stain_neither_holds_the_spots_back_nor_moves_with_them():
    raw, truth = photograph([(100, 100)], 200, {"2": turn(0, shift=(5, -3))})
    first = raw.tiles[0].raw(raw.with_role("nuclei")[0])
    found, _ = register(repaint(raw, lambda _, i, pixels: first if i.role == "nuclei" else pixels))
    assert worst(found, truth) < 0.2
    for image in raw.with_role("nuclei"):
        assert found.tiles[0].warps[image].to_raw(100, 100) == pytest.approx((100, 100), abs=0.05)


def test_colour_shift_of_a_stain_that_shows_in_the_signal():
    raw, _ = photograph([(100, 100)], 300)
    stains = {i.round: raw.tiles[0].raw(i) for i in raw.with_role("nuclei")}

    def paint(_, image, pixels):
        if image.role == "nuclei":
            return np.roll(pixels, (2, -1), (1, 2))
        return pixels + stains[image.round]

    _, work = register(repaint(raw, paint))
    assert work.measured["colour_shift_px"]["DAPI"] == pytest.approx([2, -1], abs=0.2)


def test_a_round_that_is_a_copy_stops_and_if_accepted_does_not_move():
    """ASHLAR 134."""
    raw, _ = photograph([(100, 100)], 200)
    copied = repaint(raw, lambda _, i, __: raw.tiles[0].raw(i._replace(round="1")))
    with pytest.raises(CheckFailed, match="round 2, A has the same pixels as that of round 1, A"):
        register(copied)
    found, _ = register(copied, work=Work(accepted=["repeated_round"]))
    warps = found.tiles[0].warps
    for image, warp in warps.items():
        first = warps[image._replace(round="1")]
        assert warp.to_raw(0, 0) == pytest.approx(first.to_raw(0, 0), abs=0.02)
    assert not flags(found)


@pytest.mark.parametrize("roles", [("signal", "nuclei"), ("signal",)])
@pytest.mark.parametrize("kind", ["pixel noise", "hot pixels", "dust"])
def test_a_shift_under_fixed_camera_speckle(kind, roles):
    """ASHLAR 134. The dust is as wide as spots, brighter, and in every image."""
    moves = {"2": turn(0, shift=(2.4, -1.3)), "3": turn(0, shift=(-21, 12.5))}
    raw, truth = photograph([(100, 100)], 200, moves, roles=roles)
    rng = np.random.default_rng(0)
    y, x = np.indices((200, 200))
    speckle = {
        "pixel noise": lambda: rng.uniform(0, 150, y.shape),
        "hot pixels": lambda: 5000 * (rng.random(y.shape) < 0.01),
        "dust": lambda: sum(
            800 * np.exp(-((y - v) ** 2 + (x - u) ** 2) / 3)
            for v, u in rng.uniform(0, 200, (250, 2))
        ),
    }[kind]()
    found, _ = register(repaint(raw, lambda _, __, pixels: pixels + speckle))
    assert worst(found, truth) < 0.3


@pytest.mark.parametrize("planes", [1, 4])
@pytest.mark.parametrize("fill", [0, 7, np.nan, "noise"])
def test_images_with_nothing_in_them_stay_and_are_flagged(fill, planes):
    """starfish 1262."""
    shape = (3, 2, planes, 96, 96)
    noise = np.random.default_rng(0).poisson(100, shape)
    found, _ = register(noise if fill == "noise" else np.full(shape, fill))
    for warp in found.tiles[0].warps.values():
        assert np.array_equal(warp.matrix, np.eye(2, 3))
        assert warp.dz == 0
    assert flags(found) == {("1", "2"), ("1", "3")}
    assert bool(found.tiles[0].unmeasured) == (fill != "noise")


@pytest.mark.parametrize("seed", range(4))
def test_unrelated_spots_in_the_same_clumps_are_not_matched_by_chance(seed):
    rng = np.random.default_rng(seed)
    y, x = np.arange(256)[:, None, None], np.arange(256)[:, None, None]
    clumps = rng.uniform(0, 256, (20, 2))
    pixels = []
    for _ in range(6):
        v, u = (clumps.repeat(20, 0) + rng.normal(0, 12, (400, 2))).T
        light = np.exp(-((y - v) ** 2) / 3)[:, 0] @ np.exp(-((x - u) ** 2) / 3)[:, 0].T
        pixels.append(rng.poisson(100 + 300 * light))
    work = Work(workers=1, accepted=["registration"])
    found, _ = register(np.reshape(pixels, (3, 2, 256, 256)), work=work)
    assert "accepted" in [check.outcome for check in work.checks]
    assert not found.tiles[0].unmeasured
    for warp in found.tiles[0].warps.values():
        assert np.array_equal(warp.matrix, np.eye(2, 3))


@pytest.mark.parametrize("dead", ["1", "2"])
def test_a_dead_round_is_flagged_and_spoils_no_other(dead):
    raw, _ = photograph([(100, 100)], 200, {"3": turn(0, shift=(6, 2))})
    noise = np.random.default_rng(0).poisson(100, (1, 200, 200))
    found, _ = register(repaint(raw, lambda _, i, pixels: noise if i.round == dead else pixels))
    assert flags(found) == {("1", dead)}
    warp = found.tiles[0].warps[Image("3", raw.channels[0])]
    assert warp.to_raw(100, 100) == pytest.approx((106, 102), abs=0.1)


def test_a_wrong_codebook_does_no_harm():
    sample = simulate.experiment(**MERFISH)
    codes = np.random.default_rng(0).random(sample.codebook.codes.shape) < 0.25
    found, _ = register(sample.images, Codebook(sample.codebook.names, codes))
    assert worst(found, sample.aligned) < 0.1


def test_a_channel_that_matches_no_other_is_named():
    sample = simulate.experiment(**MERFISH)
    last = sample.images.channels[-1]
    raw = repaint(sample.images, lambda _, i, p: np.roll(p, 70, 1) if i.channel == last else p)
    with pytest.raises(CheckFailed, match=f"spots of {last} match none"):
        register(raw, sample.codebook)


@pytest.mark.parametrize(
    "convert", [lambda p: p / 65535, lambda p: (p // 16).clip(0, 255).astype("u1")]
)
def test_the_type_and_scale_of_pixels_do_not_matter(convert):
    sample = simulate.experiment(192)
    found, _ = register(repaint(sample.images, lambda _, __, pixels: convert(pixels)))
    assert worst(found, sample.aligned) < 0.12


def test_padding_is_not_taken_for_tissue():
    raw, truth = photograph([(100, 100)], 200, {"2": turn(0, shift=(5, -3))})
    frame = np.zeros((200, 200), "u2")
    frame[4:110, :120] = 1
    found, _ = register(repaint(raw, lambda _, __, pixels: pixels * frame))
    assert worst(found, truth) < 0.25


def test_a_field_larger_than_memory_is_read_in_chunks():
    sample = simulate.experiment(320, genes=8, blanks=0, rounds=3)
    largest = []

    class Watched:
        def __init__(self, pixels):
            self.pixels, self.shape, self.dtype = pixels, pixels.shape, pixels.dtype

        def __getitem__(self, key):
            largest.append(self.pixels[key].size)
            return self.pixels[key]

    raw = repaint(sample.images, lambda _, __, pixels: Watched(pixels))
    found, _ = register(raw, work=Work(workers=2, memory=1), spot_sigma_px=1.25)
    assert max(largest) < 320**2 / 4
    assert max(errors(found, sample.aligned).values()) < 0.1


@pytest.mark.parametrize(
    "shape", [(1, 1, 64, 64), (1, 2, 64, 64), (2, 1, 3, 5), (2, 2, 1, 9), (2, 1, 4, 900)]
)
def test_plain_arrays_of_any_size(shape):
    pixels = np.random.default_rng(0).poisson(100, shape)
    found = register_spots(pixels)
    assert isinstance(found, Experiment)
    assert np.array_equal(found.to_dask()[:, :, 0].compute(), pixels)
