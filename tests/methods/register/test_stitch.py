"""Several tiles."""

from dataclasses import replace

import numpy as np
import pytest
from planted_moves import flags, grid, photograph, register, repaint, turn, worst

from napari_stx.methods.register.align import place_tiles
from napari_stx.model.checks import CheckFailed
from napari_stx.model.experiment import Image
from napari_stx.model.work import Work


def steps(experiment):
    origins = np.array([tile.origin for tile in experiment.tiles])
    return origins - origins[0]


def test_a_round_turned_about_the_centre_of_the_slide():
    """ASHLAR 234."""
    origins, stage = grid(3, 3)
    raw, truth = photograph(origins, moves={"2": turn(0.5, (260, 260))}, stage=stage)
    found, work = register(raw)
    assert worst(found, truth) < 0.25
    assert found.placement == "exact"
    assert np.min([tile.origin for tile in found.tiles], axis=0).tolist() == [0, 0]
    assert all(type(value) is int for tile in found.tiles for value in tile.origin)
    assert work.measured["matched_seams"] == 12
    assert not work.warnings


def test_an_empty_first_tile_and_a_round_that_has_moved_far():
    """bigstream 2."""
    origins, stage = grid(2, 2, error=0)
    raw, truth = photograph(origins, moves={"2": turn(0, shift=(0, 64))})
    noise = np.random.default_rng(0).poisson
    raw = repaint(raw, lambda name, _, p: noise(100, p.shape) if name == "1" else p)
    found, work = register(raw)
    assert worst(found, truth) < 0.5  # the empty tile follows the others
    assert np.array_equal(steps(found), stage - stage[0])
    assert [bool(tile.flag) for tile in found.tiles] == [True, False, False, False]
    assert flags(found) == {("1", "3")} | {(name, "2") for name in "1234"}
    assert any("tile 1" in text and "stage position" in text for text in work.warnings)
    assert not any(tile.unmeasured for tile in found.tiles)
    seen = np.isfinite(found.tiles[1].read(Image("2", raw.channels[0]))[0, 80])
    assert seen[1:95].all()
    assert not seen[97:].any()


@pytest.mark.parametrize(
    "axes",
    [
        [[-1, 0], [0, 1]],
        [[-1, 0], [0, -1]],
        [[0, 1], [1, 0]],
        [[0, -1], [1, 0]],
        turn(3)[:2, :2] * 1.08,
        np.eye(2) * 160 / 130,  # a grid given without its overlap
    ],
)
@pytest.mark.parametrize("roles", [("signal",), ("nuclei",)])
def test_the_axes_of_the_stage_are_worked_out(axes, roles):
    origins, stage = grid(2, 3, pitch=125, error=2)
    raw, _ = photograph(origins, stage=stage @ np.transpose(axes), roles=roles)
    with Work(workers=1).active() as work:
        found = place_tiles(raw)
    assert np.abs(steps(found) - (origins - origins[0])).max() < 0.8
    assert work.measured["stage_axes"] @ np.array(axes) == pytest.approx(np.eye(2), abs=0.04)
    assert not any(tile.warps or tile.flag for tile in found.tiles)


def test_two_tiles_in_each_others_place_stop_the_run():
    origins, stage = grid(3, 4, pitch=125)
    stage[[0, 6]] = stage[[6, 0]]
    with pytest.raises(CheckFailed, match="such as 1, do not lie"):
        register(photograph(origins, stage=stage)[0])


def test_tiles_that_only_abut_keep_their_places_without_complaint():
    origins, stage = grid(2, 2, pitch=160, error=0)
    found, work = register(photograph(origins)[0])
    assert np.array_equal(steps(found), stage - stage[0])
    assert not work.warnings


@pytest.mark.parametrize("placement", ["exact", "unknown"])
def test_only_stage_positions_are_refined(placement):
    origins, stage = grid(1, 2)
    found, _ = register(replace(photograph(origins, stage=stage)[0], placement=placement))
    assert np.array_equal(steps(found), stage - stage[0])
    assert found.placement == placement


def test_tiles_that_lack_images():
    origins, stage = grid(1, 3)
    raw, truth = photograph(origins, moves={"2": turn(0.3, shift=(3, 5))}, stage=stage)
    lacks = {"1": lambda i: i == raw.signal[0], "2": lambda i: i.round == "3", "3": lambda i: False}
    raw = repaint(raw, lambda name, image, pixels: None if lacks[name](image) else pixels)
    found, _ = register(raw)
    assert [set(tile.warps) for tile in found.tiles] == [set(tile.stacks) for tile in raw.tiles]
    assert worst(found, truth) < 0.5


def test_a_tile_borrows_the_colour_shift_that_it_cannot_measure():
    origins, _ = grid(1, 3, error=0)
    raw, _ = photograph(origins)
    last = raw.channels[-1]

    def paint(name, image, pixels):
        if image.channel != last:
            return pixels
        return np.full_like(pixels, 100) if name == "2" else np.roll(pixels, 2, 1)

    warps = register(repaint(raw, paint))[0].tiles[1].warps
    apart = np.subtract(warps[Image("2", last)].to_raw(80, 80), warps[raw.signal[0]].to_raw(80, 80))
    assert apart == pytest.approx((2, 0), abs=0.1)


def test_workers_and_checkpoints_leave_the_result_alone(tmp_path):
    origins, stage = grid(1, 3)
    raw, _ = photograph(origins, moves={"2": turn(0.3, shift=(3, 5))}, stage=stage)
    one, _ = register(raw)
    for _ in range(2):
        other, _ = register(raw, work=Work(workers=2, checkpoints=tmp_path))
        for a, b in zip(one.tiles, other.tiles, strict=True):
            assert a.origin == b.origin
            assert all(np.array_equal(a.warps[i].matrix, b.warps[i].matrix) for i in a.stacks)
    assert len(list(tmp_path.iterdir())) == 3
