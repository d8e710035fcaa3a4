import dask.array as da
import numpy as np
import pytest
import tifffile
from scipy import ndimage
from stained import HARD_CASES, balls, dsb2018, ellipses, f1, hard_case, overlaps, stain

from napari_stx.methods.segment import tiling
from napari_stx.methods.segment.learned import predict_nuclei
from napari_stx.methods.segment.nuclei import find_nuclei
from napari_stx.model.checks import CheckFailed
from napari_stx.model.errors import InputError
from napari_stx.model.raster import Raster
from napari_stx.model.work import Work


@pytest.fixture(params=[predict_nuclei, find_nuclei])
def find(request):
    """The network and the classical method keep the same promises."""
    return request.param


@pytest.mark.parametrize("case", HARD_CASES)
def test_hard_cases(find, case):
    image, true = hard_case(case, seed=2)
    assert f1(find(image), true) > (0.8 if case == "textured" else 0.9)


def test_measured_values_give_the_same_result_and_can_be_overridden(find):
    true = ellipses(0, side=160, count=14)
    image = Raster(stain(true), 0.25, origin_um=(5, 6))
    with Work().active() as work:
        found = find(image).nuclei
    assert work.measured.pop("count") == 14 and found.origin_um == (5, 6)
    assert work.measured["diameter_um"] == pytest.approx(5, rel=0.1)
    assert np.array_equal(find(image, **work.measured), found)
    with pytest.warns(UserWarning, match="Nothing was found"):
        find(image, threshold=1000)


@pytest.mark.parametrize("radius", [8, 20])
def test_same_cells_from_1_4_and_9_chunks(find, monkeypatch, radius):
    """Nuclei on seams and on corners of four chunks (Sopa 257), and many more."""
    side = 30 * radius
    true = ellipses(1, side=side, radius=radius, count=70)
    for centre in [(1 / 2, 1 / 2), (1 / 2, 1 / 6), (0.36, 0.36), (0.72, 1 / 6)]:
        true[balls([np.multiply(centre, side)], radius, true.shape) > 0] = true.max() + 1
    image, results = da.from_array(stain(true), 100), []
    for chunk, workers, count in ((side, 1, 1), (side // 2, 2, 4), (int(0.36 * side), 3, 9)):
        monkeypatch.setattr(tiling, "chunk_side", lambda *_, chunk=chunk, **__: chunk)
        with Work(workers=workers).active():
            found = find(image).nuclei
        assert found.data.npartitions == count
        results.append(np.asarray(found))
    assert f1(results[0], true) > 0.9
    # The network sees a little further than its halo, which can move an outline by a pixel.
    allowed = 0.002 if find is predict_nuclei else 0
    for other in results[1:]:
        assert f1(other, results[0]) == 1 and ((other > 0) != (results[0] > 0)).mean() <= allowed
    assert find is predict_nuclei or all(np.array_equal(results[0], one) for one in results)


def empty_images():
    rng = np.random.default_rng(0)
    noise = rng.normal(500, 10, (200, 200))
    hot = noise + 5000 * (rng.random(noise.shape) < 3e-4)
    return {
        "zeros": np.zeros((64, 64), np.uint16),
        "constant": np.full((64, 64), 7.3),
        "not imaged": np.full((64, 64), np.nan),
        "one pixel": np.ones((1, 1)),
        "noise": noise,
        "resampled noise": ndimage.shift(noise, 0.5, order=1, mode="nearest"),
        "few photons": rng.poisson(0.05, noise.shape).astype(np.uint8),
        "hot pixels": hot,
        "zero padding": np.pad(noise, (0, 60)),
        "NaN padding": np.pad(noise, (60, 0), constant_values=np.nan),
        "vignetting": noise - 0.01 * ((np.indices(noise.shape) - 100) ** 2).sum(0),
        "volume": rng.poisson(50, (5, 64, 64)),
    }


@pytest.mark.parametrize("name", empty_images())
def test_no_cells_in_an_empty_image(find, name):
    image = empty_images()[name]
    with Work().active() as work:
        found = np.asarray(find(image))
    assert [check.outcome for check in work.checks] == ["not measured"]
    assert found.shape == image.shape and found.dtype == np.uint32 and not found.any()


@pytest.mark.parametrize("fill", [0, np.nan])
def test_padding_adds_and_hides_nothing(find, fill):
    true = ellipses(3, side=160, count=14)
    found = np.asarray(find(np.pad(stain(true) + 2000.0, 90, constant_values=fill)))
    assert f1(found, np.pad(true, 90)) == 1


def test_drawn_discs_without_noise(find):
    true = balls([(20, 20), (20, 38), (50, 45)], 10, (70, 70))
    assert f1(find(true > 0), true) == 1


def test_anisotropic_volume_with_nuclei_above_each_other(find):
    centres = [(4, 25, 25), (10, 28, 27), (5, 25, 65), (5, 43, 70), (10, 70, 30), (7, 75, 75)]
    true = balls(centres, 10, (15, 96, 96), (3, 1, 1))
    iou = overlaps(find(Raster(stain(true), 0.5, 1.5)), true)
    assert iou.shape == (6, 6) and (iou.max(0) > 0.7).all()


def test_data_science_bowl(real_data):
    ious = [overlaps(find_nuclei(image), true) for image, true in dsb2018(real_data)]
    assert 2 * sum((iou > 0.5).sum() for iou in ious) / sum(sum(iou.shape) for iou in ious) >= 0.86


def test_five_speckled_nuclei(find, real_data):
    image = tifffile.imread(real_data / "images" / "iss-pyiris-4cycle" / "1" / "DAPI.TIF")
    assert np.asarray(find(image)).max() == 5


def test_contours_of_a_posterised_background_are_not_nuclei(find):
    true = ellipses(4, side=200, count=20)
    haze = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=true.shape), 8)
    light = ndimage.gaussian_filter(np.r_[0, np.linspace(3, 5, 20)][true], 1)
    assert f1(find(10 * np.round(light + 0.5 + 0.25 * haze / haze.std())), true) > 0.95


def test_a_colour_picture_is_not_taken_for_a_volume(find):
    with pytest.raises(InputError, match="one channel"):
        find(np.zeros((40, 40, 3), np.uint8))


def test_nuclei_of_an_impossible_size_stop(find):
    image = stain(balls([(30, 30), (30, 90), (90, 60)], 18, (120, 120)))
    for pixel in (6.5, 0.0065):
        with pytest.raises(CheckFailed, match="--pixel-size"):
            find(Raster(image, pixel))
    expanded = find(Raster(image.repeat(3, 0).repeat(3, 1), 1.0))
    assert np.asarray(expanded).max() == 3
