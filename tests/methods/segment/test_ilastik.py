from pathlib import Path

import numpy as np
import pytest
from cell_stains import strokes_of, tissue
from stained import balls, dsb2018, f1, overlaps, stain

from napari_stx import InputError, Raster, Work, classify_pixels, teach_pixels, watershed_cells
from napari_stx.methods.segment import learned

CELLS, NUCLEAR, MEMBRANE = tissue(0, side=240)
STROKES = strokes_of(CELLS)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    out = tmp_path_factory.mktemp("ilastik") / "pixels.npz"
    return teach_pixels(Raster(NUCLEAR, 0.5), Raster(MEMBRANE, 0.5), STROKES, out)


@pytest.mark.parametrize(("zoom", "gain"), [(1, 1), (1.6, 0.2)])
def test_the_next_slide_may_have_another_exposure_and_pixel_size(model, zoom, gain):
    true, *stains = tissue(1, side=200, zoom=zoom)
    masks = classify_pixels(*(Raster(one * gain + 50, 0.5 / zoom) for one in stains), model=model)
    cells, nuclei = np.array(masks.cells), np.array(masks.nuclei)
    assert f1(cells, true) > 0.9 and np.median(overlaps(cells, true).max(0)) > 0.85
    assert np.array_equal(cells[nuclei > 0], nuclei[nuclei > 0])


def test_a_membrane_alone_gives_cells_whatever_the_chunks(tmp_path):
    model = teach_pixels(None, MEMBRANE, strokes_of(CELLS, 12), tmp_path / "pixels.npz")
    masks = classify_pixels(None, MEMBRANE, model=model, distance_um=50)
    assert masks.nuclei is None and f1(masks.cells, CELLS) > 0.8
    with Work(memory=1).active():
        chunked = classify_pixels(None, MEMBRANE, model=model, distance_um=50).cells
    assert chunked.data.npartitions > 1 and overlaps(chunked, masks.cells).max(0).min() > 0.95


def test_crops_are_placed_by_their_origins(tmp_path):
    slide = Raster(MEMBRANE, 0.5, origin_um=(7, -3))
    crops = [Raster(STROKES[:100], 0.5, origin_um=(7, -3))]
    crops += [Raster(np.pad(STROKES[100:], ((0, 9), (4, 0)), "edge"), 0.5, origin_um=(57, -5))]
    whole, parts = (
        dict(np.load(teach_pixels(None, slide, strokes, tmp_path / "pixels.npz")))
        for strokes in (STROKES, crops)
    )
    assert np.array_equal(whole["classes"], parts["classes"])
    assert np.allclose(np.sort(whole["features"], 0), np.sort(parts["features"], 0), atol=0.01)


def test_a_stack_is_taught_in_two_planes_and_what_was_not_imaged_stays_empty(tmp_path):
    cells = balls([(5, 30, 25), (6, 34, 70)], 15, (12, 64, 112), (4, 1, 1))
    image, strokes = stain(cells).astype(float), np.zeros_like(cells)
    image[..., 100:] = np.nan
    strokes[5], strokes[0, 30] = strokes_of(cells[5]), 1
    model = teach_pixels(None, Raster(image, 1, 4), strokes, tmp_path / "pixels.npz")
    found = np.array(classify_pixels(None, Raster(image, 1, 4), model=model).cells)
    assert found.max() == 2 and overlaps(found, cells).max(0).min() > 0.75
    assert not found[..., 100:].any()


def test_real_nuclei_from_a_few_strokes(real_data, tmp_path):
    image, true = next(dsb2018(real_data))
    model = teach_pixels(image, None, strokes_of(true), tmp_path / "pixels.npz")
    assert f1(classify_pixels(image, model=model).nuclei, true) > 0.75


@pytest.mark.parametrize(
    ("strokes", "remedy"),
    [
        (0 * STROKES, "paint inside some cells"),
        (2 * STROKES, "paint only with 1"),
        (STROKES[1:], "not on the stain's grid"),
        (Raster(STROKES, 2), "not on the stain's grid"),
    ],
)
def test_bad_strokes_write_nothing(strokes, remedy, tmp_path):
    with pytest.raises(InputError, match=remedy):
        teach_pixels(None, MEMBRANE, strokes, tmp_path / "pixels.npz")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "change",
    [
        {"stains": np.array([{}])},
        {"features": np.zeros((3, 3), np.float32)},
        {"sizes_um": np.array([np.nan, 1])},
        {"seed": "one"},
        {"more": 1},
    ],
)
def test_a_damaged_model_is_refused(model, change, tmp_path):
    np.savez(tmp_path / "other.npz", **dict(np.load(model)) | change)
    (tmp_path / "cut.npz").write_bytes(model.read_bytes()[:999])
    for name in ("other.npz", "cut.npz"):
        with pytest.raises(InputError, match="not a pixel classifier"):
            classify_pixels(NUCLEAR, MEMBRANE, model=tmp_path / name)


def test_a_slide_that_does_not_suit_the_model_is_refused(model):
    with pytest.raises(InputError, match="taught with a cell stain"):
        classify_pixels(NUCLEAR, model=model)
    with pytest.raises(InputError, match="check the pixel size"):
        classify_pixels(Raster(NUCLEAR, 5), Raster(MEMBRANE, 5), model=model)


def test_a_blank_cell_stain_is_blamed_and_leaves_the_nuclei(model):
    noise = np.random.default_rng(0).poisson(100, NUCLEAR.shape)
    with Work().active() as work:
        masks = classify_pixels(Raster(NUCLEAR, 0.5), Raster(noise, 0.5), model=model)
    assert masks.cells is None and np.array(masks.nuclei).max() > 0.8 * CELLS.max()
    assert [check.name for check in work.checks if check.outcome != "passed"] == ["cell_stain"]


def test_cells_grow_from_the_nuclei_of_the_model_that_is_given(model, tmp_path):
    stains = Raster(NUCLEAR, 0.5), Raster(MEMBRANE, 0.5)
    for method, options in ((classify_pixels, {"model": model}), (watershed_cells, {})):
        with pytest.raises(InputError, match=r"absent\.onnx"):
            method(*stains, nuclei_model=tmp_path / "absent.onnx", **options)
    alone = teach_pixels(NUCLEAR, None, STROKES, tmp_path / "pixels.npz")
    shipped = Path(learned.__file__).with_name("nuclei.onnx")
    masks = classify_pixels(NUCLEAR, model=alone, nuclei_model=shipped)
    assert masks.cells and np.array_equal(masks.nuclei, learned.predict_nuclei(NUCLEAR).nuclei)
