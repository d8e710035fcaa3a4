import numpy as np
import pandas as pd
import pytest

from napari_stx import Raster
from napari_stx.model.molecules import as_molecules
from napari_stx.model.results import Map, RgbPicture
from napari_stx.pipeline import formats, result_kinds
from napari_stx.pipeline.contents import Contents
from napari_stx.pipeline.rasters import read_raster, write_raster


@pytest.mark.parametrize(
    ("shape", "rgb"), [((9, 2500), False), ((3, 9, 7), False), ((9, 7, 3), True)]
)
def test_maps_come_back_in_place(tmp_path, shape, rgb):
    pixels = np.random.default_rng(0).integers(0, 255, shape).astype("u1")
    kind = RgbPicture if rgb else Map
    result_kinds.save(tmp_path, {"a": kind(Raster(pixels, 0.5, 1.0, (3, -4)))}, "um")
    back = result_kinds.load(tmp_path)["a"].raster
    assert np.array_equal(back, pixels)
    assert (back.pixel_um, back.origin_um) == (0.5, (3, -4))
    assert [np.array_equal(level.compute(), pixels[::2, ::2]) for level in back.coarser] == [
        True
    ] * (max(shape) > 2048)


def test_an_empty_table_keeps_its_genes(tmp_path):
    empty = as_molecules(pd.DataFrame({"x": [], "y": [], "gene": []}), ["B", "A"])
    formats.save_molecules(tmp_path, empty)
    assert list(formats.load_molecules(tmp_path).genes) == ["B", "A"]


@pytest.mark.parametrize("dtype", ["uint16", ">i4", "float32"])
def test_a_small_raster_is_read_back_by_zarr(tmp_path, dtype):
    pixels = np.arange(35).reshape(5, 7).T.astype(dtype)
    write_raster(tmp_path / "map.ome.zarr", Raster(pixels, 0.5, origin_um=(2.0, 3.0)), "um")
    stored = read_raster(tmp_path / "map.ome.zarr")
    np.testing.assert_array_equal(stored.data, pixels)
    assert (stored.pixel_um, stored.origin_um) == (0.5, (2.0, 3.0))


def test_a_run_and_its_export_never_load_the_molecules(small_project, tmp_path, monkeypatch):
    get = Contents.get

    def spy(self, step, name, region=None):
        assert name != "molecules", step
        return get(self, step, name, region)

    monkeypatch.setattr(Contents, "get", spy)
    small_project.apply("matching_pursuit", error_rate=0.02)
    assert small_project.status("correct_spillover").state == "done"
    assert tmp_path / "out" / "molecules.csv" in small_project.export(tmp_path / "out")
