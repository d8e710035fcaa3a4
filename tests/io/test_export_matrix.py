import gzip

import anndata
import numpy as np
import pandas as pd
import pytest
import scanpy as sc

from napari_stx import Work
from napari_stx.io.export import Plan, export, write_h5ad
from napari_stx.io.export.matrix_market import matrix_files


def exported(folder, counts, names=("a", "b"), genes=("x", "y", "z")):
    obs = pd.DataFrame({"cell_id": [7, 9], "type": pd.Categorical(["L2/3", None])}, list(names))
    places = {"spatial": np.array([[1.5, 2], [-3, 4]])}
    cells = anndata.AnnData(np.array(counts), obs, pd.DataFrame(index=list(genes)), obsm=places)
    with Work().active() as work:
        export([Plan(folder, matrix_files(cells), {})])
    return folder / "matrix", work.warnings


def lines(path):
    return gzip.decompress(path.read_bytes()).decode().splitlines()


def test_counts_go_with_their_genes_cells_and_places(tmp_path):
    folder, warnings = exported(tmp_path, [[1.0, 0, 2], [0, 70_000, 3]])
    assert lines(folder / "matrix.mtx.gz")[0] == "%%MatrixMarket matrix coordinate integer general"
    counts = sc.read_10x_mtx(folder).to_df().to_dict("index")
    assert counts == {"a": {"x": 1, "y": 0, "z": 2}, "b": {"x": 0, "y": 70_000, "z": 3}}
    assert pd.read_csv(folder / "metadata.csv").fillna("").to_dict("list") == {
        **{"barcode": ["a", "b"], "cell_id": [7, 9], "x": [1.5, -3], "y": [2, 4]},
        "type": ["L2/3", ""],
    }
    assert not warnings


def test_what_was_not_measured_is_no_zero(tmp_path):
    folder, warnings = exported(tmp_path, counts := [[1, np.nan, 2], [0, 4, 3]])
    np.testing.assert_array_equal(sc.read_10x_mtx(folder).X.toarray(), counts)
    assert "NaN for 1 count" in warnings[0]


def test_genes_keep_their_names_unless_r_would_misread_the_table(tmp_path):
    genes = ["5'UTR", "CD4+ #β", "NA", 'a"b', "a'b", "c\td"]
    folder, warnings = exported(tmp_path, np.ones((2, 6)), genes=genes)
    rows = [line.split("\t") for line in lines(folder / "features.tsv.gz")]
    assert [row[1] for row in rows] == ["5'UTR", "CD4+ #β", "NA.", "a'b_gene", "a'b", "c d"]
    assert {row[2] for row in rows} == {"Gene Expression"} and len(warnings) == 3


@pytest.mark.parametrize(
    ("name", "kept"),
    [("abcdefgh-1", True), ("100001", True), ("100000", False), ("1" * 38, False)]
    + [(name, False) for name in ("01", "1.50", "a#b", "it's", "=A1", "NA")],
)
def test_barcodes_are_such_that_r_keeps_them(tmp_path, name, kept):
    folder, _ = exported(tmp_path, np.ones((2, 3)), ["2", name])
    expected = ["2", name] if kept else ["cell-7", "cell-9"]
    assert lines(folder / "barcodes.tsv.gz") == expected
    assert pd.read_csv(folder / "metadata.csv", dtype=str)["barcode"].tolist() == expected


@pytest.mark.parametrize("form", ["plain", "raw", "view"])
def test_writing_an_h5ad_keeps_every_part_and_changes_nothing(tmp_path, form):
    cells = anndata.AnnData(np.eye(3), {"a/b": ["x", "x", "y"]}, uns={"mixed": [1, "a"]})
    cells.layers["twice"], cells.obsp["graph"] = 2 * np.eye(3), np.ones((3, 3))
    cells.varm["axes"], cells.obsm["named"] = np.ones((3, 2)), cells.obs.copy()
    cells.raw = cells.copy() if form == "raw" else None
    cells, types = cells[:] if form == "view" else cells, cells.obs.dtypes
    write_h5ad(cells, tmp_path / "cells.h5ad")
    read = anndata.read_h5ad(tmp_path / "cells.h5ad")
    np.testing.assert_array_equal(read.layers["twice"], 2 * read.X)
    assert (read.X.sum(), read.obsp["graph"].sum(), read.varm["axes"].sum()) == (3, 9, 6)
    assert list(read.obs) == list(read.obsm["named"]) == ["a|b"]
    assert (read.raw is not None) == (form == "raw")
    assert cells.obs.dtypes.equals(types) and cells.obsm["named"].dtypes.equals(types)
    assert cells.uns["mixed"] == [1, "a"]
