import dask.array as da
import numpy as np
import pandas as pd
import pytest
import shapely
import zarr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from skimage.measure import regionprops_table

from napari_stx.model.labels import labels_at, measure_labels, paint_outlines, trace_outlines
from napari_stx.model.raster import Raster
from napari_stx.model.work import Work

SMALL_CHUNKS = Work(memory=1)  # chunks of 128 pixels


@pytest.fixture
def discs():
    """Discs inside a chunk, on a seam and on a corner of four, with sparse ids."""
    y, x = np.mgrid[:260, :300]
    labels = np.zeros(y.shape, np.int64)
    for label, (row, column) in {
        7: (40, 50),
        3: (128, 60),
        2**40: (126, 130),
        9: (250, 290),
    }.items():
        labels[np.hypot(y - row, x - column) < 20] = label
    return Raster(labels, 0.5, origin_um=(100.0, -20.0))


@pytest.mark.parametrize("wrap", [np.asarray, lambda a: da.from_array(a, 90), zarr.array])
def test_labels_under_molecules(discs, wrap):
    rng = np.random.default_rng(0)
    row, column = rng.integers(-9, 270, 3000), rng.integers(-9, 310, 3000)
    y, x = np.array([row, column]) + rng.uniform(-0.49, 0.49, (2, 3000))
    molecules = pd.DataFrame({"y": y * 0.5 + 100, "x": x * 0.5 - 20, "z": rng.random(3000) * 9})
    with SMALL_CHUNKS.active():
        found = labels_at(Raster(wrap(discs.data), 0.5, origin_um=(100, -20)), molecules)
    assert np.array_equal(found, np.pad(discs.data, 20)[row + 20, column + 20])


def test_volume_is_looked_up_by_depth_or_from_above():
    labels = np.zeros((6, 4, 4), np.uint8)
    labels[1, 2, 2], labels[3:5, 2, 2] = 1, 2
    volume = Raster(labels, plane_um=2.0)
    molecules = pd.DataFrame({"x": [2, 2, 2, 2, np.nan], "y": 2, "z": [0, 2, 7.9, 40, 2]})
    assert labels_at(volume, molecules).tolist() == [0, 1, 2, 0, 0]
    assert labels_at(volume, molecules.assign(z=0)).tolist() == [2, 2, 2, 2, 0]
    table = measure_labels(volume)
    assert table.loc[2].to_dict() == {"x": 2, "y": 2, "z": 7, "area": 1, "volume": 4}
    assert trace_outlines(volume)[1].equals(shapely.box(1.5, 1.5, 2.5, 2.5))


def test_measurements_agree_with_scikit_image(discs):
    small = np.where(discs.data > 100, 100, discs.data)
    known = regionprops_table(small, properties=["centroid", "area"], spacing=(0.5, 0.5))
    with SMALL_CHUNKS.active():
        table = measure_labels(discs)
    assert table.index.tolist() == [3, 7, 9, 2**40]
    assert np.allclose(table["y"], known["centroid-0"] + 100)
    assert np.allclose(table["x"], known["centroid-1"] - 20)
    assert np.allclose(table["area"], known["area"])


def test_outlines_are_whole_across_seams(discs):
    whole, table = trace_outlines(discs), measure_labels(discs)
    with SMALL_CHUNKS.active():
        chunked = trace_outlines(discs)
    assert chunked.index.equals(table.index)
    assert all(shape.geom_type == "Polygon" and shape.is_valid for shape in chunked)
    assert shapely.equals_exact(whole.to_numpy(), chunked.to_numpy()).all()
    assert np.allclose(shapely.area(chunked.to_numpy()), table["area"], rtol=0.03)
    centres = shapely.get_coordinates(shapely.centroid(chunked.to_numpy()))
    assert np.allclose(centres, table[["x", "y"]], atol=0.2)


@given(arrays(np.uint8, (7, 9), elements=st.integers(0, 3)))
def test_degenerate_cells_have_valid_outlines_that_hold_their_pixels(labels):
    """Single pixels, lines, rings, pieces and pixels that touch at a corner (Baysor 165)."""
    labels = np.pad(labels, ((124, 0), (124, 0)))
    with SMALL_CHUNKS.active():
        outlines = trace_outlines(Raster(labels))
    assert outlines.index.tolist() == sorted(set(labels.ravel()) - {0})
    for label, shape in outlines.items():
        assert shape.is_valid and shape.geom_type in ("Polygon", "MultiPolygon")
        assert shapely.contains_xy(shape, *np.nonzero(labels == label)[::-1]).all()


def test_painting_undoes_tracing(discs):
    outlines = trace_outlines(discs)
    with SMALL_CHUNKS.active():
        painted = paint_outlines(outlines, discs)
    assert painted.data.numblocks == (3, 3)
    assert (np.asarray(painted) != discs.data).sum() < 0.03 * np.count_nonzero(discs.data)
    own_grid = measure_labels(paint_outlines(outlines))
    assert np.allclose(own_grid[["x", "y"]], measure_labels(discs)[["x", "y"]], atol=0.3)


def test_smaller_polygon_wins_and_empty_ones_are_left_out():
    outlines = pd.Series(
        {1: shapely.box(1.5, 1.5, 3.5, 3.5), 2: shapely.box(-9, -9, 9, 9), 3: shapely.Polygon()}
    )
    painted = np.asarray(paint_outlines(outlines, Raster(np.zeros((6, 6)))))
    assert np.bincount(painted.ravel()).tolist() == [0, 4, 32]


def test_nothing_gives_typed_empty_results():
    blank = Raster(np.zeros((5, 5), np.uint16))
    assert list(measure_labels(blank)) == ["x", "y", "area"]
    assert measure_labels(blank).empty and trace_outlines(blank).empty
    assert labels_at(blank, pd.DataFrame({"x": [], "y": []})).dtype == np.int64
    assert not np.asarray(paint_outlines(trace_outlines(blank))).any()


def test_a_molecule_beside_a_mask_of_many_chunks_spoils_no_other():
    labels = np.zeros((2, 200 * 128), np.uint8)
    labels[1, [5, 100 * 128]] = 3, 4
    molecules = pd.DataFrame({"y": 1.0, "x": [100 * 128, -9, 5]})
    with SMALL_CHUNKS.active():
        assert labels_at(Raster(labels), molecules).tolist() == [4, 0, 3]
