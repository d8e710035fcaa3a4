import numpy as np
import pytest
import tifffile
from cell_stains import culture
from scipy import ndimage
from skimage.segmentation import expand_labels
from stained import ellipses, overlaps, stain

from napari_stx import Experiment, Raster, Work, run
from napari_stx.methods.segment.bodies import with_bodies

CELLS, NUCLEI, IMAGE, _ = culture(1)


def outlined(nuclei, image, cell_stain=None, **options):
    images = Experiment.from_array(image[None, None])
    with Work(**options).active() as work:
        masks = with_bodies(Raster(nuclei), 24, cell_stain, images)
    return masks.bodies, work


def test_outlines_follow_the_glow_whatever_the_chunks():
    cells, work = outlined(NUCLEI, IMAGE)
    assert work.measured["bodies_from"] == "glow under the spots"
    grown = overlaps(expand_labels(NUCLEI, 30), CELLS).max(0).mean()
    assert overlaps(cells, CELLS).max(0).min() > 0.8 > grown
    assert np.array_equal(np.array(cells)[NUCLEI > 0], NUCLEI[NUCLEI > 0])
    chunked, _ = outlined(NUCLEI, IMAGE, memory=1)
    assert chunked.data.npartitions > 1 and overlaps(chunked, cells).max(0).min() > 0.97


def test_a_cell_stain_comes_first_unless_it_shows_no_bodies():
    cells, work = outlined(NUCLEI, culture(1, glow=0)[2], stain(CELLS))
    assert work.measured["bodies_from"] == "cell stain"
    assert overlaps(cells, CELLS).max(0).mean() > 0.8
    _, work = outlined(NUCLEI, IMAGE, stain(0 * CELLS))
    assert work.measured["bodies_from"] == "glow under the spots"


def test_a_stack_with_a_missing_plane_and_edge_is_outlined_from_above():
    stack = np.array([IMAGE, IMAGE, np.nan * IMAGE])
    stack[..., :9] = np.nan
    cells = np.array(outlined(np.array([0 * NUCLEI, NUCLEI, 0 * NUCLEI]), stack)[0])
    assert np.array_equal(cells[0], cells[2]) and overlaps(cells[0], CELLS).max(0).mean() > 0.8


def _piece_of_tissue():
    nuclei = np.pad(ellipses(0, side=300, radius=12, count=70, spacing=1.4), 106)
    return nuclei, stain(1 * (expand_labels(nuclei, 30) > 0), texture=0.03)


def _thick_middles_only():
    bright = ndimage.gaussian_filter(80.0 * (expand_labels(NUCLEI, 12) > 0), 2)
    return NUCLEI, culture(1, glow=0)[2] + bright


def _no_spots():
    light = ndimage.gaussian_filter(200 + 80.0 * (CELLS > 0), 2)
    return NUCLEI, np.random.default_rng(0).poisson(light).astype(np.uint16)


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (lambda: (ellipses(0, radius=12, count=90), IMAGE[:320, :320]), "too close"),
        (lambda: (NUCLEI, culture(1, glow=0)[2]), "no cell bodies stand out"),
        (lambda: (NUCLEI, 0 * IMAGE), "no cell bodies stand out"),
        (lambda: (NUCLEI, stain(NUCLEI)), "bod"),
        (_piece_of_tissue, "packed"),
        (_no_spots, "too few spots"),
        (_thick_middles_only, "many spots lie outside"),
        (lambda: (NUCLEI, culture(1, strays=0.4)[2]), "many spots lie outside"),
    ],
)
def test_anything_else_is_left_to_the_molecules(case, reason):
    cells, work = outlined(*case())
    assert cells is None and reason in work.checks[-1].message


def test_the_default_run_outlines_a_culture(tmp_path):
    (tmp_path / "raw").mkdir()
    for name, image in {"DAPI": stain(NUCLEI), "ch1": IMAGE}.items():
        tifffile.imwrite(tmp_path / "raw" / f"round1_{name}.tif", image)
    project = run(tmp_path / "raw", tmp_path / "project", until="assign")
    assert overlaps(project.masks.cells, CELLS).max(0).mean() > 0.8
    assert project.cells.obs["area"].sum() == pytest.approx((CELLS > 0).sum(), rel=0.2)
    assert project.status("assign").record.measured["bodies_grown"] == 0
