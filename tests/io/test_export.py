import json

import anndata
import numpy as np
import pandas as pd
import pytest
import shapely
import tifffile

from napari_stx import InputError, Raster
from napari_stx.io.export import write_csv, write_h5ad, write_molecules, write_ome_tiff
from napari_stx.model.molecules import as_molecules


def test_one_id_follows_a_cell_through_every_file(small_project, tmp_path):
    out = tmp_path / "out"
    small_project.export(out)
    molecules, cells = pd.read_csv(out / "molecules.csv"), anndata.read_h5ad(out / "cells.h5ad")
    assert ",".join(molecules).startswith("molecule_id,x,y,z,gene,is_control,quality,cell_id,tile")
    assert list(pd.read_csv(out / "moran.csv"))[:4] == ["gene", "statistic", "pvalue", "qvalue"]
    genes = molecules[~molecules.is_control]
    counts = pd.crosstab(genes.cell_id, genes.gene)
    counts = counts.reindex(index=cells.obs["cell_id"], columns=cells.var_names, fill_value=0)
    assert np.array_equal(counts, cells.X.toarray())
    mask, nuclei = (tifffile.imread(out / f"{name}.ome.tif") for name in ("cells", "nuclei"))
    assert np.array_equal(mask[nuclei > 0], nuclei[nuclei > 0])
    features = json.loads((out / "cells.geojson").read_text())["features"]
    assert [feature["id"] for feature in features] == cells.obs["cell_id"].tolist()
    for feature, centre in zip(features, cells.obsm["spatial"], strict=True):
        outline = shapely.geometry.shape(feature["geometry"])
        x, y = outline.representative_point().coords[0]
        assert mask[round(y / 0.2), round(x / 0.2)] == feature["id"]
        assert outline.distance(shapely.Point(centre)) < 1


def test_an_export_replaces_its_own_files_and_no_others(small_project, tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    (out / "moran.csv").write_text("mine")
    with pytest.raises(InputError, match=r"moran\.csv exists"):
        small_project.export(out)
    assert [path.name for path in out.iterdir()] == ["moran.csv"]
    (out / "moran.csv").rename(out / "mine.csv")
    small_project.export(out)
    small_project.recipe = small_project.recipe.without("moran")
    small_project.export(out)
    assert not (out / "moran.csv").exists()
    assert (out / "mine.csv").read_text() == "mine"


def test_names_stay_text_in_a_spreadsheet(tmp_path):
    names = ["=A1", "@SUM(1)", "+cmd", "-1", "<b>x", 'a,"b"']
    safe = ["'=A1", "'@SUM(1)", "'+cmd", "-1", "<b>x", 'a,"b"']
    write_molecules(
        as_molecules(pd.DataFrame({"gene": names, "x": -1.5, "y": 0})), tmp_path / "m.csv"
    )
    table = pd.read_csv(tmp_path / "m.csv")
    assert (table.gene.tolist(), set(table.x)) == (safe, {-1.5})
    write_csv(pd.DataFrame({"=B2": names}), tmp_path / "t.csv")
    assert pd.read_csv(tmp_path / "t.csv").to_dict("list") == {"'=B2": safe}


def test_awkward_type_names_survive_h5ad(tmp_path):
    cells = anndata.AnnData(np.ones((2, 1)), obs=pd.DataFrame({"type": ["L2/3", None]}, ["a", "b"]))
    cells.obsm["weights"] = pd.DataFrame({"L2/3": [1.0, 0], "CD4+": [0.0, 1]}, cells.obs_names)
    write_h5ad(cells, tmp_path / "cells.h5ad")
    back = anndata.read_h5ad(tmp_path / "cells.h5ad")
    assert back.obs["type"].tolist()[0] == "L2/3"
    assert back.obsm["weights"].to_dict("list") == {"L2|3": [1, 0], "CD4+": [0, 1]}


@pytest.mark.parametrize("shape", [(30, 40), (3, 1100, 1030)])
def test_a_mask_keeps_its_pixels_size_and_place(tmp_path, shape):
    labels = np.random.default_rng(0).integers(0, 3, shape).astype("u4") * 70_000
    write_ome_tiff(Raster(labels, 0.2125, 1.5, (4.0, -8.0)), tmp_path / "m.ome.tif", unit="um")
    with tifffile.TiffFile(tmp_path / "m.ome.tif") as file:
        assert np.array_equal(file.asarray(), labels)
        assert 'PhysicalSizeX="0.2125"' in file.ome_metadata
        assert 'PositionX="-8.0"' in file.ome_metadata


def test_a_mask_that_is_nearly_all_glass_may_start_with_glass(tmp_path):
    labels = np.zeros((4096, 4096), np.uint8)
    labels[4000:, 4000:] = 7
    write_ome_tiff(Raster(labels).within([4000, 4000, 4096, 4096]), tmp_path / "a.tif", unit="px")
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "a.tif"), labels)
