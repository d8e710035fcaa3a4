import gzip

import numpy as np
import pandas as pd
import pytest
from io_folders import opened, save, write

import napari_stx
from napari_stx.model.errors import InputError

CLEAN = "x,y,gene\n1.5,2000.25,Actb\n3,4,NaN\n5,6,Blank-1\n"
SAVED = {
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs and Windows": "\ufeff" + CLEAN.replace(",", "\t").replace("\n", "\r\n"),
    "letter case and spaces": CLEAN.replace("x,y,gene", " X , Y , Gene ").replace("b\n", "b \n"),
    "title": "Slide 3, May\n\n" + CLEAN,
    "empty rows": CLEAN.replace("\n3", "\n\n  \n3") + ",,\n\n",
    "row names from R": "x y gene\n" + '"1" 1.5 2000.25 Actb\n"2" 3 4 NaN\n"3" 5 6 Blank-1\n',
    "other names": CLEAN.replace("x,y,gene", "x_location,y_location,feature_name"),
}


@pytest.mark.parametrize("way", [*SAVED, "gzip", "parquet"])
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, way):
    expected = opened(write(tmp_path / "clean.csv", CLEAN))[0].molecules
    assert expected[["y", "gene", "is_control"]].to_numpy().tolist() == [
        [2000.25, "Actb", False],
        [4, "NaN", False],
        [6, "Blank-1", True],
    ]
    if way == "gzip":
        (path := tmp_path / "m.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    elif way == "parquet":
        expected[["gene", "x", "y"]].to_parquet(path := tmp_path / "m.parquet")
    else:
        path = write(tmp_path / "m.CSV", SAVED[way])
    dataset, warnings = opened(path)
    pd.testing.assert_frame_equal(dataset.molecules, expected)
    assert not warnings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("3,4", "\n3,#REF!"), "Row 4 .* '#REF!' for y"),
        (CLEAN.replace("3,4", ",4"), "Row 3 .* nothing for x"),
        (CLEAN.replace("2000.25", '"2,000"'), "thousands or decimals"),
        (CLEAN.replace("1.5", "1,5"), "Row 2 .* more values"),
        (CLEAN + "9.5,2010.25,Total\n", "Row 5 .* a total"),
        (CLEAN.replace("gene", "probe"), "no column for gene .*--columns"),
        ("", "is empty"),
    ],
)
def test_a_faulty_table_is_refused_with_the_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        opened(write(tmp_path / "m.csv", text))


def test_another_encoding_is_named(tmp_path):
    (tmp_path / "m.csv").write_text(CLEAN.replace("x", "x (µm)"), "cp1252")
    with pytest.raises(InputError, match="CSV UTF-8"):
        opened(tmp_path / "m.csv")


def test_columns_and_units(tmp_path):
    path = write(tmp_path / "m.csv", "row,col,probe,cell\n1,2,A,1\n")
    columns = "x=col,y=row,gene=probe,cell="
    dataset, _ = opened(path, columns=columns, pixel_size_um=0.5)
    assert (dataset.molecules["x"][0], dataset.unit, dataset.assignment) == (1, "um", None)
    assert opened(path, columns=columns)[0].unit == "px"
    assert opened(write(path, "x (µm),y (µm),gene\n1,2,A\n"))[0].unit == "um"
    assert opened(write(path, "x,y,gene,cell\n"))[0].molecules.empty


def cells_of(tmp_path, rows):
    text = "fov,cell_id,x,y,gene\n" + "".join(f"{f},{c},{x},{x % 2},A\n" for f, c, x in rows)
    made = opened(write(tmp_path / "m.csv", text))[0].assignment
    names = dict(zip(made.cells.obs["cell_id"], made.cells.obs_names, strict=True))
    assert made.cells.X.sum() == (made.molecules["cell_id"] > 0).sum()
    return [names.get(cell) for cell in made.molecules["cell_id"]]


def test_fields_that_each_number_their_cells(tmp_path):
    rows = [(1, 1, 0), (1, 2, 10), (2, 1, 100), (2, 2, 110), (2, 0, 120)]
    assert cells_of(tmp_path, rows) == ["1_1", "1_2", "2_1", "2_2", None]


def test_a_cell_that_straddles_two_fields_stays_one(tmp_path):
    rows = [(1, 1, 0), (1, 1, 5), (1, 2, 95), (1, 2, 99), (2, 2, 101), (2, 2, 104), (2, 3, 150)]
    assert cells_of(tmp_path, rows) == list("1122223")


def test_long_ids_and_ids_from_zero(tmp_path):
    long = ["4" * 37 + "1", "4" * 37 + "2"]
    assert cells_of(tmp_path, [(1, long[0], 0), (1, long[1], 9), (1, "", 5)]) == [*long, None]
    assert cells_of(tmp_path, [(1, 0, 0), (1, 1, 9), (1, -1, 5)]) == ["0", "1", None]


def test_a_stain_beside_a_table_is_laid_on_it_or_left(tmp_path):
    save(tmp_path / "DAPI.tif", np.zeros((80, 100)))
    write(tmp_path / "spots.csv", "x,y,gene\n1,2,A\n98,70,B\n")
    dataset, warnings = opened(tmp_path, pixel_size_um=0.5)
    assert (len(dataset.molecules), dataset.nuclear_stain.scale, warnings) == (2, (0.5, 0.5), [])
    write(tmp_path / "spots.csv", "x,y,gene\n1,2,A\n21,10,B\n")
    dataset, warnings = opened(tmp_path)
    assert dataset.nuclear_stain is None and "about 0.21" in warnings[0]
    assert opened(tmp_path, mask_pixel_um=0.2125)[0].nuclear_stain.pixel_um == 0.2125
    assert opened(tmp_path, channels="nuclei")[0].molecules is None
    save(tmp_path / "DAPI.tif", np.arange(8000).reshape(80, 100) // 2000)
    assert "--masks" in opened(tmp_path)[1][0]


def test_a_new_segmentation_replaces_imported_cells(tmp_path):
    y, x = np.indices((60, 100))
    nuclei = (np.hypot(y - 30, x % 50 - 25) < 9) * 500
    save(tmp_path / "in/DAPI.tif", np.random.default_rng(0).poisson(100 + nuclei))
    write(tmp_path / "in/m.csv", "x,y,gene,cell\n25,30,A,7\n75,30,B,7\n99,59,B,0\n")
    project = napari_stx.run(tmp_path / "in", tmp_path / "project", until="assign")
    project.apply("find_nuclei")
    assert list(project.cells.obs["cell_id"]) == list(np.unique(project.masks.nuclei)[1:]) == [1, 2]


def test_real_outlines_are_used_exactly_in_a_project(real_data, tmp_path):
    folder = real_data / "tables/bento-subcellular"
    table, masks = folder / "merfish_molecules.csv.gz", folder / "merfish_outlines_wkt.csv.gz"
    project = napari_stx.run(table, tmp_path / "project", masks=masks, until="assign")
    found = project.apply("subcellular").table
    given = pd.read_csv(table)
    assert set(project.cells.obs_names) == set(given["cell"])
    assert found["molecules"].sum() == len(given)
    assert found["molecules"] @ found["nuclear_share"] == pytest.approx(sum(given["nucleus"] != -1))


def test_outlines_cannot_serve_samples_that_share_coordinates(tmp_path):
    write(tmp_path / "m.csv", "x,y,gene,sample\n1,1,A,a\n2,1,A,b\n")
    write(tmp_path / "outlines.csv", "cell,x,y\n1,0,0\n1,9,0\n1,0,9\n")
    with pytest.raises(InputError, match="share coordinates"):
        opened(tmp_path)


def test_real_outlines_beside_a_table_are_mirrored_onto_it(real_data):
    with napari_stx.Work().active() as work:
        dataset = napari_stx.open_data(real_data / "tables/merscope-brain-mini")
    made = dataset.assignment
    assert made.cells.n_obs == 498
    assert made.cells.obs_names[0] == "40951783403982682273285375368232495429"
    assert any(one.outcome == "put right" and "mirrored" in one.message for one in work.checks)
    for stain in (dataset.nuclear_stain, dataset.cell_stain):
        assert stain.origin_um == pytest.approx((4700.02, 6400.08), abs=0.1)
    counted = made.cells.obs["total_counts"].sum() + made.cells.obs["control_counts"].sum()
    assert counted == np.count_nonzero(made.molecules["cell_id"]) > 30_000
