import json

import numpy as np
import pandas as pd
import pytest
import shapely

import napari_stx as stx
from napari_stx.io.export import Plan, export
from napari_stx.io.export.xenium import ranger_files
from napari_stx.model.molecule_table import MoleculeTable

FIRST = 2**48 + 1


def imported(folder):
    """Ranger's two files, after the checks that it makes of them."""
    table = pd.read_csv(folder / "xenium/segmentation.csv", dtype=str, keep_default_na=False)
    collection = json.loads((folder / "xenium/segmentation_polygons.json").read_text())
    assert collection["type"] == "GeometryCollection"
    assert all(len(one["coordinates"]) == 1 for one in collection["geometries"])
    shapes = {
        f"cell-{one['cell']:d}": shapely.geometry.shape(one) for one in collection["geometries"]
    }
    assert all(one.geom_type == "Polygon" and one.is_valid for one in shapes.values())
    assert set(table["cell"]) - {""} == set(shapes)
    assert table["is_noise"].tolist() == np.where(table["cell"] == "", "true", "false").tolist()
    return table.set_index(table["transcript_id"].map(int))["cell"], shapes


def test_ranger_gets_only_cells_that_it_can_import(tmp_path):
    box = shapely.box
    outlines = {
        1: box(0, 0, 4, 4) - box(1, 1, 2, 2),
        2: box(5, 0, 6, 1) | box(7, 0, 9, 2),
        3: shapely.Polygon([(0, 0), (3, 3), (3, 0), (0, 1)]),
        4: box(0, 0, 1, 1),  # has no transcript
        5: box(0, 0, 1, 1),  # has a poor one
        6: box(0, 0, 1, 1),  # has only a control
        7: shapely.Polygon([(0, 0), (1, 1), (2, 2)]),
        8: None,
    }
    cell = np.array([1, 2, 3, 5, 6, 7, 8, 9, 0])
    table = {
        "x": 0,
        "y": 0,
        "gene": "A",
        "cell_id": cell,
        "transcript_id": FIRST + cell,
    }
    table |= {"quality": np.where(cell == 5, 0.98, 0.99).astype("f4"), "is_control": cell == 6}
    with pytest.warns(UserWarning, match="leave out 6 cells"):
        writers = ranger_files(MoleculeTable.of(pd.DataFrame(table)), pd.Series(outlines))
    export([Plan(tmp_path, writers, {})])
    cells, shapes = imported(tmp_path)
    assert dict(cells) == {FIRST + n: f"cell-{n}" * (0 < n < 4) for n in cell.tolist()}
    assert shapes["cell-1"].equals(box(0, 0, 4, 4)) and shapes["cell-2"].equals(box(7, 0, 9, 2))


def test_a_study_gives_each_run_its_groups_and_cells_by_the_vendors_ids(real_data, tmp_path):
    toy, out = real_data / "tables/xenium-toy", tmp_path / "out"
    with stx.Work().active():
        project = stx.run([toy, toy.with_name("xenium-from-r")], tmp_path / "p", until="open")
        project.apply("leiden")
    with stx.Work().active() as work:
        project.export(out)
    theirs = pd.read_parquet(toy / "cells.parquet").set_index("cell_id")
    groups = pd.read_csv(out / "xenium-toy/xenium/leiden_groups.csv", dtype=str)
    ours = project.cells[project.cells.obs["sample"] == "xenium-toy"]
    assert list(groups) == ["cell_id", "group"] and len(groups) == len(theirs)
    assert groups["group"].tolist() == ours.obs["leiden"].tolist()
    places = theirs.loc[groups["cell_id"], ["x_centroid", "y_centroid"]]
    np.testing.assert_allclose(places, ours.obsm["spatial"])

    cells, shapes = imported(out / "xenium-toy")
    calls = pd.read_parquet(toy / "transcripts.parquet").set_index("transcript_id").loc[cells.index]
    calls = calls[(cells != "").to_numpy()].assign(ours=cells[cells != ""].to_numpy())
    assert len(calls) > 1000 and calls.groupby("ours")["cell_id"].nunique().max() == 1
    points = shapely.points(calls[["x_location", "y_location"]].to_numpy(float))
    assert np.median(shapely.distance(calls["ours"].map(shapes).to_numpy(), points)) == 0

    whole, own = (json.loads((at / "export.json").read_text()) for at in (out, out / "xenium-toy"))
    assert any("NaN for" in one for one in whole["warnings"])
    assert all(any(one in listed for listed in whole["warnings"]) for one in work.warnings)
    assert own["warnings"] and not any("NaN for" in one for one in own["warnings"])
    assert whole["qc"] == project.qc.to_dict("records")
