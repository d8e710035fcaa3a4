import numpy as np
import pytest
from io_folders import fill, mark, marks, opened, plain, planted, roles, save, write
from numpy.testing import assert_array_equal
from PIL import Image

from napari_stx.io.layout import LayoutError

ORDINALS = ["1st", "2nd", "3rd"]
DYES = ["Cy3", "Cy3.5"]
ATTO = ["Atto_425", "Alexa_488"]
NAMES = {
    "labels": (lambda t, r, c, z: f"tile{t}_round{r}_ch{c}_z{z}.tif", 2, 2),
    "letters": (lambda t, r, c, z: f"exp2-f{t}-r{r}-c{c}-z{z}.tiff", 2, 2),
    "camel case": (lambda t, r, c, z: f"brainFov{t}Cycle{r}Ch{c}.tif", 2, 1),
    "folder per round": (lambda t, r, c, z: f"{r + 9}/{['Y3', 'Y5'][c]}.TIF", 1, 1),
    "ordinals": (lambda t, r, c, z: f"slideA_{t + 1}_{ORDINALS[r]}_{DYES[c]}.TIF", 2, 1),
    "run together": (lambda t, r, c, z: f"T{r + 1:05}C{c + 4:02}Z{z + 1:03}.tif", 1, 2),
    "c is a cycle": (lambda t, r, c, z: f"tile_X{t + 3}_Y2_c{r + 1:02}_{ATTO[c]}.tif", 2, 1),
    "Leica tiles": (
        lambda t, r, c, z: f"Cycle {r}/TileScan {r + 1}--Stage{t:02}--Z{z:02}--C{c:02}.tif",
        2,
        2,
    ),
    "Leica series": (lambda t, r, c, z: f"R{r}/Series00{5 + r}_z{z:02}_ch{c:02}.tif", 1, 2),
    "MetaMorph": (lambda t, r, c, z: f"hyb{r}_w{c + 1}{DYES[c]}_s{t + 9}.TIF", 2, 1),
    "single planes": (
        lambda t, r, c, z: f"hyb_{r}/Pos{t}/img_channel00{c}_position00{t}_time000_z00{z}.tif",
        2,
        2,
    ),
    "wavelengths": (lambda t, r, c, z: f"cycle{r}_{[561, 640][c]}.tif", 1, 1),
    "dates": (lambda t, r, c, z: f"2024010{r}_round{r}_{DYES[c]}_000{2 * r + c}.tif", 1, 1),
    "own words": (lambda t, r, c, z: f"round{r}_{['green', 'red'][c]}.tif", 1, 1),
    "sample like a dye": (lambda t, r, c, z: f"A549_nuclei_round{r}_ch{c}.tif", 1, 1),
    "folder like a dye": (lambda t, r, c, z: f"GFP/r{r}_c{c}.tif", 1, 1),
    "folder per dye": (lambda t, r, c, z: f"{DYES[c]}/cycle{r}.tif", 1, 1),
    "wells": (lambda t, r, c, z: f"well{'AB'[t]}_r{r}_ch{c}.tif", 2, 1),
    "Roman rounds": (lambda t, r, c, z: f"Round_{['IV', 'V', 'IX'][r]}/{DYES[c]}.tif", 1, 1),
    "rounds in words": (
        lambda t, r, c, z: f"{['second', 'third', 'fourth'][r]} cycle/{DYES[c]}.tif",
        1,
        1,
    ),
    "depths": (lambda t, r, c, z: f"r{r}_{DYES[c]}_z{['0.25', '0.5', '1.25', '1.5'][z]}.tif", 1, 4),
    "Opera": (lambda t, r, c, z: f"r01c02f0{t}p0{z}-ch{c + 1}sk{r + 1}fk1fl1.tiff", 2, 2),
    "Yokogawa": (lambda t, r, c, z: f"cycle{r}/P_A01_T0001F00{t}L01A0{c}Z0{z}C0{c}.tif", 2, 2),
    "folder per tile": (lambda t, r, c, z: f"{t}/round{r}/{DYES[c]}.tif", 2, 1),
}


@pytest.mark.parametrize("kind", NAMES)
def test_each_plane_keeps_its_place(tmp_path, kind):
    name, tiles, planes = NAMES[kind]
    fill(tmp_path, name, tiles=tiles, planes=planes)
    assert_array_equal(marks(opened(tmp_path)[0]), planted(tiles=tiles, planes=planes))


def test_clutter_is_ignored_and_surplus_images_are_listed(tmp_path):
    plain(tmp_path)
    for name in ("Thumbs.db", ".DS_Store", "._tile1_round1_ch1.tif", "notes.txt"):
        write(tmp_path / name, "not an image")
    write(tmp_path / "spots.csv", "x,y,gene\n1,2,A\n")
    write(tmp_path / "out/export.json", "{}")
    write(tmp_path / "run/project.json", "{}")
    write(tmp_path / "run/recipe.yaml", "")
    surplus = ["slide.tif", "tile1_round1.tif", "tile1_round1_overlay.tif", "view.png"]
    surplus += ["tile1_round1_ch1_filtered.tif", "old/tile1_round2_ch2.tif"]
    for name in [*surplus, "out/tile1_round7_ch1.tif", "run/tile1_round8_ch1.tif"]:
        save(tmp_path / name, 9)
    dataset, _ = opened(tmp_path)
    assert_array_equal(marks(dataset), planted())
    assert set(dataset.layout.query("role == 'ignore'")["file"]) == set(surplus)
    assert len(dataset.files) == 6


@pytest.mark.parametrize("word", ["anchor", "DO"])
def test_an_anchor_round_has_no_number(tmp_path, word):
    fill(tmp_path, lambda t, r, c, z: f"slideA_1_{ORDINALS[r]}_{DYES[c]}.TIF")
    save(tmp_path / f"slideA_1_{word}_Cy3.TIF", 1)
    save(tmp_path / f"slideA_1_{word}_DAPI.TIF", 2)
    dataset, _ = opened(tmp_path)
    assert_array_equal(marks(dataset), planted())
    assert dataset.images.images[-2:] == ((word, "Cy3", "anchor"), (word, "DAPI", "nuclei"))


def test_files_that_hold_their_channels_with_an_anchor_file(tmp_path):
    for name, r in (("round0", 0), ("round1", 1), ("round2", 2), ("anchor", 3)):
        metadata = {"axes": "CZYX", "Channel": {"Name": ["Cy3", "Cy5", "DAPI"]}}
        save(tmp_path / f"{name}.ome.tif", planted(1, 4, 3, 2)[0, r], metadata=metadata)
    dataset, _ = opened(tmp_path)
    assert_array_equal(marks(dataset), planted(planes=2))
    assert [image.round for image in dataset.images.with_role("anchor")] == ["anchor"] * 2
    assert len(dataset.images.with_role("nuclei")) == 4


def test_c_counts_cycles_on_files_that_hold_channels(tmp_path):
    for r in range(3):
        save(tmp_path / f"sample_c{r + 1}.tif", planted()[0, r, :, 0], metadata={"axes": "CYX"})
    assert_array_equal(marks(opened(tmp_path)[0]), planted())


def test_c_counts_cycles_if_each_has_the_same_stain(tmp_path):
    fill(tmp_path, lambda t, r, c, z: f"c{r + 1}-A1-{['A', 'G', 'DAPI'][c]}.tif", channels=3)
    assert_array_equal(marks(opened(tmp_path)[0]), planted())


def test_a_skipped_round_is_pointed_out(tmp_path):
    fill(tmp_path, lambda t, r, c, z: f"{[1, 2, 4][r]}/{DYES[c]}.tif")
    assert "no round 3" in opened(tmp_path)[1][0]


def test_stains_take_their_roles_from_their_names(tmp_path):
    plain(tmp_path)
    for name in ("round1_Hoechst", "round1_polyT", "round2_beads", "round1_Brightfield"):
        save(tmp_path / f"tile1_{name}.tif", 1)
    found = roles(opened(tmp_path)[0])
    assert found == {"ch1": "signal", "ch2": "signal"} | {
        "Hoechst": "nuclei",
        "polyT": "cells",
        "beads": "beads",
    }


def test_one_stain_without_a_round_joins_the_first(tmp_path):
    fill(tmp_path, lambda t, r, c, z: f"r{r + 1}_c{c}.tif")
    save(tmp_path / "DAPI.tif", 1)
    assert opened(tmp_path)[0].images.with_role("nuclei") == (("1", "DAPI", "nuclei"),)


def test_files_named_after_genes_are_channels(tmp_path):
    for gene in ("ACTB", "C3", "HLA-DRA", "Slc17a7", "DAPI"):
        save(tmp_path / f"{gene}.tif", 1)
    assert opened(tmp_path)[0].images.channels == ("ACTB", "C3", "HLA-DRA", "Slc17a7")


def test_bare_numbers_are_asked_about_unless_the_codebook_decides(tmp_path):
    fill(tmp_path, lambda t, r, c, z: f"image_{t:03}_{r:02}_{DYES[c]}.tif", tiles=2)
    with pytest.raises(LayoutError, match=r"--numbers round,tile.*--numbers tile,round") as asked:
        opened(tmp_path)
    assert len(asked.value.layout) == 12
    assert_array_equal(marks(opened(tmp_path, numbers="tile,round")[0]), planted(tiles=2))
    write(tmp_path / "codebook.csv", "A,121\nB,212\n")
    assert_array_equal(marks(opened(tmp_path)[0]), planted(tiles=2))


def test_a_last_number_may_be_a_tile_or_a_plane(tmp_path):
    fill(tmp_path, lambda t, r, c, z: f"round{r}_ch{c}_{z:04}.tif", planes=3)
    with pytest.raises(LayoutError, match=r"--numbers tile.*--numbers z"):
        opened(tmp_path)
    assert_array_equal(marks(opened(tmp_path, numbers="z")[0]), planted(planes=3))


def test_folders_of_like_images_are_not_pooled_unasked(tmp_path):
    fill(tmp_path, lambda t, r, c, z: f"{['raw', 'aligned'][t]}/round{r}_ch{c}.tif", tiles=2)
    with pytest.raises(LayoutError, match="several folders"):
        opened(tmp_path)
    assert_array_equal(marks(opened(tmp_path, exclude=["aligned"])[0]), planted())


def test_unlabelled_frames_are_asked_about_unless_the_codebook_decides(tmp_path):
    for r in range(3):
        save(tmp_path / f"round{r}.tif", planted()[0, r, :, 0])
    with pytest.raises(LayoutError, match=r"--axes Z.*--axes C"):
        opened(tmp_path)
    assert marks(opened(tmp_path, axes="Z")[0]).shape == (1, 3, 1, 2)
    write(tmp_path / "codebook.csv", "A,121\nB,212\n")
    assert_array_equal(marks(opened(tmp_path)[0]), planted())


def test_frames_are_planes_where_names_give_the_channel(tmp_path):
    for r, c in np.ndindex(3, 2):
        save(tmp_path / f"round{r}_ch{c}.tif", planted(planes=3)[0, r, c])
    assert_array_equal(marks(opened(tmp_path)[0]), planted(planes=3))
    assert_array_equal(marks(opened(tmp_path, projection="max")[0]), planted() + 2)
    assert_array_equal(marks(opened(tmp_path, projection="mean")[0]), planted() + 1)


def test_interleaved_frames_can_be_split(tmp_path):
    path = save(tmp_path / "a.tif", [mark(0, 0, c, z) for z in range(5) for c in range(2)])
    assert_array_equal(marks(opened(path, axes="ZC2")[0]), planted(rounds=1, planes=5))
    with pytest.raises(ValueError, match="holds 10 frames"):
        opened(path, axes="ZC3")


@pytest.mark.parametrize("suffix", ["tif", "png", "jpg"])
def test_a_lone_image_is_spots_or_nuclei(tmp_path, suffix):
    path = tmp_path / f"picture.{suffix}"
    Image.fromarray(np.full((8, 10, 3), 90, np.uint8)).save(path)
    save(tmp_path / "another.tif", 1)
    assert marks(opened(path)[0]).tolist() == [[[[90]]]]
    assert list(roles(opened(path, channels="nuclei")[0]).values()) == ["nuclei"]


def test_a_picture_of_several_stains_has_colours_for_channels(tmp_path):
    path = tmp_path / "picture.png"
    Image.fromarray(np.random.default_rng(0).integers(255, size=(9, 9, 3), dtype="u1")).save(path)
    assert opened(path)[0].images.channels == ("red", "green", "blue")
    assert opened(path, channels="blue=nuclei,green=ignore")[0].images.channels == ("red",)


def test_a_lone_stack_takes_its_channels_from_the_user(tmp_path):
    path = save(tmp_path / "a.tif", [5, 7])
    dataset, _ = opened(path, channels="nuclei,ACTB")
    assert roles(dataset) == {"c0": "nuclei", "c1": "signal"}
    assert dataset.codebook.names == ("ACTB",)


def test_real_folders(real_data):
    images = real_data / "images"
    dataset, warnings = opened(images / "iss-pyiris-4cycle", channels="Y5=A,FAM=T,TXR=C,Y3=G")
    shining = np.array(dataset.images.channels)[dataset.codebook.codes.argmax(2)]
    assert shining.tolist() == [["Y5", "Y5", "Y3", "TXR"], ["Y5", "Y3", "Y3", "TXR"]]
    assert (dataset.unit, warnings) == ("px", [])
    assert list(roles(opened(images / "smfish-piscis")[0]).values()) == ["signal", "nuclei"]
    assert opened(images / "smfish-piscis", channels="c0=ignore")[0].images.channels == ("c1",)
    assert opened(images / "smfish-airlocalize")[0].unit == "px"


@pytest.mark.parametrize("keywords", [{}, {"imagej": True}])
def test_a_lone_stack_of_nuclei_is_a_volume(tmp_path, keywords):
    path = save(tmp_path / "a.tif", [5, 6, 7], **keywords)
    assert opened(path, channels="nuclei")[0].images.planes == 3


@pytest.mark.parametrize("form", ["mouse {}/{}.tif", "mouse{}_{}.tif"])
def test_samples_are_not_taken_for_rounds(tmp_path, form):
    fill(tmp_path, lambda t, r, c, z: form.format(r + 1, DYES[c]))
    with pytest.raises(LayoutError, match="--numbers tile"):
        opened(tmp_path)
    assert len(opened(tmp_path, numbers="tile")[0].images.tiles) == 3
    assert_array_equal(marks(opened(tmp_path, numbers="round")[0]), planted())


def test_slices_may_be_planes_or_sections(tmp_path):
    fill(tmp_path, lambda t, r, c, z: f"round{r}_{DYES[c]}_slice{z}.tif", planes=2)
    with pytest.raises(LayoutError, match=r"--numbers tile.*--numbers z"):
        opened(tmp_path)
    assert_array_equal(marks(opened(tmp_path, numbers="z")[0]), planted(planes=2))


def test_a_retake_is_not_set_aside_as_a_copy(tmp_path):
    save(plain(tmp_path) / "tile1_round2_ch1_redo.tif", 7)
    with pytest.raises(LayoutError, match=r"redo\.tif both seem to be"):
        opened(tmp_path)


def test_one_flag_excuses_a_whole_missing_round_of_a_tile(tmp_path):
    for path in plain(tmp_path, tiles=2).glob("tile2_round2_*"):
        path.unlink()
    with pytest.raises(LayoutError, match='--exclude "tile=2 round=2"'):
        opened(tmp_path)
    assert len(opened(tmp_path, exclude="tile=2 round=2")[0].images.tiles[1].stacks) == 4


def test_an_exclusion_with_a_slip_in_it_is_warned_of(tmp_path):
    assert "matches nothing" in opened(plain(tmp_path), exclude="tile1_round2_ch9.tif")[1][0]
    assert not opened(tmp_path, exclude="tile1_round2_ch1.tif")[1]
