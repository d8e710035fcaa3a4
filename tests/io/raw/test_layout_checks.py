"""Layouts and units that would give wrong numbers."""

from functools import cache

import cv2
import numpy as np
import pytest
import tifffile
from io_folders import fill, findings, opened, plain, roles, save, write
from numpy.testing import assert_array_equal

import napari_stx as stx
from napari_stx.io.open import describe
from napari_stx.model.checks import CheckFailed

SIDE = 160


@cache
def slide(stain, seed=0):
    """Nuclei or spots, without noise."""
    rng, image = np.random.default_rng([seed, stain]), np.zeros((520, 520))
    for y, x, a, b in rng.integers((0, 0, 4, 4), (520, 520, 9, 9), (420 if stain else 3000, 4)):
        cv2.ellipse(image, (int(x), int(y)), (a * stain, b * stain), int(y), 0, 360, 1.0, -1)
    return cv2.GaussianBlur(image, (0, 0), 1.3) * (400 if stain else 4000) + 100


def shoot(path, stain, y=0, x=0, seed=0, pixel=0.2):
    pixels = np.random.default_rng([y, x, seed]).poisson(slide(stain, seed)[y:, x:][:SIDE, :SIDE])
    save(path, pixels, imagej=True, resolution=(1 / pixel,) * 2, metadata={"unit": "um"})


def tiled(folder, origins, scale=None, name="tile{n}_{dye}.tif"):
    for n, (y, x) in enumerate(origins, 1):
        for stain, dye in enumerate(("Cy3", "DAPI")):
            shoot(folder / name.format(n=n, dye=dye, y=y, x=x, letter=chr(64 + n)), stain, y, x)
    if scale:
        place(folder, np.multiply(origins, scale))
    return folder


def place(folder, places):
    rows = "".join(f"{n},{x},{y}\n" for n, (y, x) in enumerate(places, 1))
    write(folder / "positions.csv", f"tile,x,y\n{rows}")


def grid(rows, columns, pitch=136):
    return [(y * pitch, x * pitch) for y, x in np.ndindex(rows, columns)]


def origins(dataset):
    return [tile.origin for tile in dataset.images.tiles]


def stopped(folder, name, **keywords):
    with pytest.raises(CheckFailed) as caught:
        opened(folder, **keywords)
    assert caught.value.check.name == name
    assert len(caught.value.layout)
    return caught.value.check


@pytest.mark.parametrize(
    ("form", "dyes"),
    [
        ("{}{:03}.TIF", ["tmr"]),
        ("{}{:03}.tif", ["cy", "tmr"]),
        ("{}{:03}.tif", ["a594", "cy5"]),
        ("{}{:03}.tif", ["alexa", "cy"]),
        ("{}{}.tif", ["gfp"]),
        ("{}_{}.tif", ["Cy3"]),
    ],
)
def test_numbered_fields_are_not_taken_for_genes(tmp_path, form, dyes):
    for n in range(1, 5):
        for dye in ("dapi", *dyes):
            shoot(tmp_path / form.format(dye, n), dye == "dapi", seed=n)
    images = opened(tmp_path)[0].images
    assert (len(images.tiles), len(images.rounds), sorted(images.channels)) == (4, 1, dyes)
    assert images.placement == "unknown"
    left = opened(tmp_path, exclude=[f"*{n}.*" for n in (1, 2, 4)])[0].images
    assert [(t.name, t.origin) for t in left.tiles] == [("3", images.tiles[2].origin)]


def test_numbered_images_of_the_same_nuclei_are_rounds_or_planes(tmp_path):
    for n in range(1, 4):
        shoot(tmp_path / f"dapi00{n}.tif", True, 3 * n, n)
        shoot(tmp_path / f"tmr00{n}.tif", False, seed=n)
    assert opened(tmp_path)[0].images.rounds == ("1", "2", "3")
    for n in range(1, 4):
        shoot(tmp_path / f"tmr00{n}.tif", False)
    assert opened(tmp_path, **stopped(tmp_path, "layout").remedy.parameters)[0].images.planes == 3


def test_without_evidence_the_remedy_settles_the_numbers(tmp_path):
    fill(tmp_path, lambda t, r, c, z: f"{['dapi', 'tmr'][c]}00{r + 1}.tif")
    remedy = stopped(tmp_path, "layout").remedy
    assert len(opened(tmp_path, **remedy.parameters)[0].images.tiles) == 3


def test_numbered_folders_of_different_nuclei_are_not_rounds(tmp_path):
    tiled(tmp_path, grid(2, 2, 300), name="{n}/{dye}.tif")
    remedy = stopped(tmp_path, "layout").remedy
    assert len(opened(tmp_path, **remedy.parameters)[0].images.tiles) == 4


def test_genes_with_numbers_stay_whole(tmp_path):
    for gene in ("Gad1", "Gad2", "Sox1", "Sox2", "DAPI"):
        save(tmp_path / f"{gene}.tif", 1)
    assert opened(tmp_path)[0].images.channels == ("Gad1", "Gad2", "Sox1", "Sox2")


@pytest.mark.parametrize(
    ("form", "word"), [("fov{}_{}.tif", "cy"), ("fov{}/{}.tif", "Actb"), ("a_s{}-{}.tif", "far")]
)
def test_a_word_in_the_place_of_a_dye_is_a_channel(tmp_path, form, word):
    names = [word, "tmr", "dapi"]
    fill(tmp_path, lambda t, r, c, z: form.format(t + 1, names[c]), 2, 1, 3)
    assert roles(opened(tmp_path)[0]) == {word: "signal", "tmr": "signal", "dapi": "nuclei"}


@pytest.mark.parametrize(
    ("name", "outcome"),
    [
        ("rescan.tif", "not measured"),
        ("tile1_round1.tif", "not measured"),
        ("tile1_round1_ch3.ims", "not measured"),
        ("tile1_round1_overlay.tif", "passed"),
    ],
)
def test_an_unused_image_is_always_shown(tmp_path, name, outcome):
    save(plain(tmp_path) / name, 1)
    found = describe(tmp_path)
    assert [check.outcome for check in found.checks if name in check.message] == [outcome]
    assert found.text.count(name) == 2
    assert list(found.layout.query("role == 'ignore'")["file"]) == [name]


@pytest.mark.parametrize("typed", [True, False])
@pytest.mark.parametrize(("pixel", "step"), [(162.5, 0.3), (1.625e-4, 0.3), (0.1625, 300)])
def test_impossible_lengths_stop_with_the_remedy(tmp_path, typed, pixel, step):
    metadata = {"axes": "ZYX", "PhysicalSizeX": pixel, "PhysicalSizeZ": step}
    save(tmp_path / "a.ome.tif", [1, 2], metadata={"axes": "ZYX"} if typed else metadata)
    given = {"pixel_size_um": pixel, "plane_um": step} if typed else {}
    check = stopped(tmp_path, "plane_step" if step > 1 else "pixel_size", **given)
    images = opened(tmp_path, **given | check.remedy.parameters)[0].images
    assert (images.pixel_um, images.plane_um) == (0.1625, 0.3)
    assert findings(tmp_path, check.name, [check.name], **given)[1][0].outcome == "accepted"


def test_stacks_with_different_steps_stop(tmp_path):
    for r, step in enumerate((0.5, 0.7)):
        metadata = {"axes": "ZYX", "PhysicalSizeX": 0.2, "PhysicalSizeZ": step}
        save(tmp_path / f"round{r}.ome.tif", [1, 2, 3], metadata=metadata)
    assert opened(tmp_path, **stopped(tmp_path, "plane_step").remedy.parameters)


def test_single_genes_are_not_dealt_to_channels_by_the_alphabet(tmp_path):
    fill(tmp_path, lambda t, r, c, z: f"round1_{['far', 'near'][c]}.tif", rounds=1)
    write(tmp_path / "codebook.csv", "gene,bit1,bit2\nA,1,0\nB,0,1\n")
    assert opened(tmp_path, **stopped(tmp_path, "channel_names").remedy.parameters)


@pytest.mark.parametrize(("scale", "unit"), [(200, "nm"), (2e-4, "mm"), (2e-7, "m"), (1, "pixels")])
def test_the_overlaps_prove_the_unit_of_positions(tmp_path, scale, unit):
    dataset, (check,) = findings(tiled(tmp_path, grid(2, 2), scale), "tile_positions")
    assert origins(dataset) == grid(2, 2)
    assert (check.outcome, check.message.split()[-1]) == ("put right", f"{unit}.")


@pytest.mark.parametrize("scale", [200, 2e-4, 1])
def test_an_unproven_unit_stops(tmp_path, scale):
    stopped(tiled(tmp_path, grid(2, 2, SIDE), scale), "tile_positions")


@pytest.mark.parametrize("pixel", [0.1, 0.4])
def test_the_overlaps_give_away_a_wrong_pixel_size(tmp_path, pixel):
    check = stopped(tiled(tmp_path, grid(2, 2), 0.2), "tile_positions", pixel_size_um=pixel)
    assert check.remedy.parameters == {"pixel_size_um": 0.2}


@pytest.mark.parametrize("pitch_um", [50, 140, 1500, 9000, 39000])
def test_fields_that_lie_far_apart_are_sound(tmp_path, pitch_um):
    place(tiled(tmp_path, grid(2, 2, 300)), grid(2, 2, pitch_um))
    dataset, (check,) = findings(tmp_path, "tile_positions")
    assert (origins(dataset), check.outcome) == (grid(2, 2, 5 * pitch_um), "passed")


@pytest.mark.parametrize("x", [1e6, -1e6, 272])
def test_a_stray_tile_stops(tmp_path, x):
    place(tiled(tmp_path, grid(2, 2)), [*np.multiply(grid(2, 2)[:3], 0.2), (0, x)])
    remedy = stopped(tmp_path, "tile_positions").remedy
    left = np.array(origins(opened(tmp_path, **remedy.parameters)[0]))
    assert_array_equal(left - left[0], grid(2, 2)[:3])


@pytest.mark.parametrize("given", ["2x3", "3x2", "2x3 snake", None])
@pytest.mark.parametrize("snake", [False, True])
def test_the_overlaps_give_the_order_of_a_grid(tmp_path, given, snake):
    truth = np.array(grid(2, 3))[[0, 1, 2, 5, 4, 3] if snake else slice(None)]
    assert_array_equal(origins(opened(tiled(tmp_path, truth.tolist()), grid=given)[0]), truth)


@pytest.mark.parametrize("pitch", [60, 110, 150, 160])
def test_a_grid_alone_stitches_whatever_the_overlap(tmp_path, pitch):
    images = opened(tiled(tmp_path, grid(2, 2, pitch)), grid="2x2")[0].images
    assert [tile.origin for tile in stx.place_tiles(images).tiles] == grid(2, 2, pitch)


def test_positions_of_other_tiles_stop_the_stitching():
    images = stx.simulate.experiment(192, tiles=(2, 3), overlap=0.3).images
    places = [images.tiles[at].origin for at in (4, 0, 3, 2, 5, 1)]
    tiles = [type(t)(t.name, t.stacks, p) for t, p in zip(images.tiles, places, strict=True)]
    with pytest.raises(CheckFailed, match="do not lie where their positions say"):
        stx.place_tiles(type(images)(**vars(images) | {"tiles": tuple(tiles)}))


@pytest.mark.parametrize(
    ("name", "keywords", "scale"),
    [
        ("tile{n}_{dye}.tif", {}, 0.2),
        ("tile{n}_{dye}.tif", {}, 1),
        ("tile{n}_{dye}.tif", {}, None),
        ("tile{n}_{dye}.tif", {"grid": "2x2"}, None),
        ("X{x}_Y{y}_{dye}.tif", {}, None),
        ("fov{n}_{letter}/{dye}.tif", {"grid": "2x2"}, None),
        ("well{letter}/{dye}.tif", {"grid": "2x2", "numbers": "tile"}, None),
        ("{dye}_00{n}.tif", {"grid": "2x2"}, None),
    ],
)
def test_exclusions_leave_the_other_tiles_as_they_were(tmp_path, name, keywords, scale):
    whole = opened(tiled(tmp_path, grid(2, 2), scale, name), **keywords)[0]
    tiles = [(t.name, t.origin, list(t.stacks)) for t in whole.images.tiles]
    for count in (1, 3):
        gone = [name for name, *_ in tiles[:count]]
        files = whole.layout[whole.layout["tile"].isin(gone)]["file"].tolist()
        for exclude in (files, [f"tile={name}" for name in gone]):
            left = opened(tmp_path, exclude=exclude, **keywords)[0]
            assert [(t.name, t.origin, list(t.stacks)) for t in left.images.tiles] == tiles[count:]
            assert set(left.files) == set(whole.files) - {tmp_path / file for file in files}


@pytest.mark.parametrize("kind", ["stage", "positions in one file", "SpaceTx", "MERlin"])
def test_excluding_all_tiles_but_one_keeps_it_in_listed_layouts(tmp_path, request, kind):
    if kind == "stage":
        for n, (y, x) in enumerate(grid(2, 2, 7)):
            plane = {"PositionX": x, "PositionY": y}
            metadata = {"axes": "YX", "PhysicalSizeX": 1, "Plane": plane}
            save(tmp_path / f"pos{n}.ome.tif", 1, metadata=metadata)
    elif kind == "positions in one file":
        save(tmp_path / "a.tif", [1, 2, 3])
    else:
        name = "iss-spacetx-9fov" if kind == "SpaceTx" else "merfish-merlin-test"
        tmp_path = request.getfixturevalue("real_data") / "images" / name
    keywords = {"axes": "P", "grid": "1x3"} if "file" in kind else {}
    whole = opened(tmp_path, **keywords)[0]
    *others, last = whole.images.tiles
    files = whole.layout[whole.layout["tile"].isin([tile.name for tile in others])]["file"].tolist()
    for exclude in [[f"tile={tile.name}" for tile in others], files][: 1 if keywords else 2]:
        (left,) = opened(tmp_path, exclude=exclude, **keywords)[0].images.tiles
        assert (left.name, left.origin, [*left.stacks]) == (last.name, last.origin, [*last.stacks])


def test_the_files_are_those_that_are_read(tmp_path):
    for t, r in np.ndindex(2, 2):
        (tmp_path / f"tile{t}_round{r}.dax").write_bytes(bytes(320))
        write(tmp_path / f"tile{t}_round{r}.inf", "frame dimensions = 10 x 8\nnumber of frames = 2")
    write(tmp_path / "codebook.csv", "gene,code\nG1,AC\nG2,CA\n")
    write(tmp_path / "channels.csv", "c0,A\nc1,C\n")
    write(tmp_path / "positions.csv", "x_px,y_px\n0,0\n9,0\n")
    read = set(tmp_path.iterdir())
    write(tmp_path / "notes.csv", "a,b\n")
    assert set(opened(tmp_path)[0].files) == read


@pytest.mark.parametrize(
    ("planes", "round_", "part"),
    [(1, 2, np.s_[:, 3:, :-5]), (1, 1, np.s_[:, :-4, :-6]), (11, 2, np.s_[2:]), (11, 1, np.s_[:9])],
)
def test_rounds_of_other_sizes_are_aligned_and_used(tmp_path, planes, round_, part):
    made = stx.simulate.experiment(128, planes=planes)
    for path in made.write(tmp_path).glob(f"*_round{round_}_*.tif"):
        pixels = tifffile.imread(path).reshape(planes, 128, 128)[part]
        metadata = {"axes": "ZYX", "unit": "um", "spacing": made.images.plane_um}
        save(path, pixels, imagej=True, resolution=(5, 5), metadata=metadata)
    dataset, (check,) = findings(tmp_path, "image_shapes")
    assert check.outcome == "put right"
    assert {stack.shape for stack in dataset.images.tiles[0].stacks.values()} == {
        (planes, 128, 128)
    }
    with stx.Work(workers=1).active():
        calls = stx.matching_pursuit(
            stx.register_spots(dataset.images, made.codebook), made.codebook
        )
    score = made.score(calls, within_px=1)
    assert score.precision > 0.95
    assert score.recall > 0.8


@pytest.mark.parametrize(
    "key", [np.s_[:], np.s_[2], np.s_[:, 7:, 9:], np.s_[::-1, ::-3, 1::2], np.s_[1, :3, -1]]
)
@pytest.mark.parametrize(("dye", "missing"), [("Cy3", 0), ("DAPI", np.nan)])
def test_what_was_not_imaged_reads_as_missing(tmp_path, key, dye, missing):
    whole = np.arange(3 * 20 * 20.0).reshape(3, 20, 20)
    for r, pixels in enumerate((whole, whole[:2, :18, :19])):
        for name in ("Cy3", "DAPI"):
            save(tmp_path / f"round{r}_{name}.tif", pixels, imagej=True, metadata={"axes": "ZYX"})
    whole[2], whole[:, 18:], whole[:, :, 19:] = missing, missing, missing
    stacks = opened(tmp_path)[0].images.tiles[0].stacks
    assert_array_equal(next(s for i, s in stacks.items() if i[:2] == ("1", dye))[key], whole[key])


@pytest.mark.parametrize("lost", ["r1_c1_z3.tif", "r1_c?_z1.tif"])
def test_a_lost_plane_is_not_padded(tmp_path, lost):
    fill(tmp_path, lambda t, r, c, z: f"r{r}_c{c}_z{z}.tif", planes=4)
    for path in tmp_path.glob(lost):
        path.unlink()
    assert "3 planes where the others have 4" in describe(tmp_path).problem


@pytest.mark.parametrize(
    "wells", ["B02 B03 C02 C03", "C1 D1", "F10 H10 G11", "B02_s1 B02_s2 C02_s1"]
)
def test_wells_are_fields_whatever_their_rows(tmp_path, wells):
    for seed, well in enumerate(wells.split()):
        for stain, dye in enumerate(("Cy5", "DAPI")):
            shoot(tmp_path / f"{well}_{dye}.tif", stain, seed=seed)
    images = stx.open_data(tmp_path).images
    assert (len(images.tiles), len(images.signal)) == (len(wells.split()), 1)


def test_it_stops_if_every_image_of_spots_is_set_aside(tmp_path):
    for name in ("fov1_DAPI", "fov2_DAPI", "Cy5"):
        shoot(tmp_path / f"{name}.tif", "DAPI" in name, seed=len(name))
    with pytest.raises(CheckFailed, match="No image of spots"):
        stx.open_data(tmp_path)
    with stx.Work().active():
        assert not stx.open_data(tmp_path, exclude=["Cy5.tif"]).images.signal


@pytest.mark.parametrize("pitch", [3.45, 6.5, 16.25])
def test_a_cameras_pitch_is_no_pixel_size(tmp_path, pitch):
    with pytest.raises(CheckFailed, match="magnification"):
        stx.open_data(tiled(tmp_path, [(0, 0)]), pixel_size_um=pitch)
