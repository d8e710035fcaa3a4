import json

import anndata
import numpy as np
import pandas as pd
import pytest
from compared_cells import study, two_groups
from scipy import sparse

import napari_stx
from napari_stx import Recipe, Sample, compare_cells
from napari_stx.io import export
from napari_stx.model.cell_table import cell_table
from napari_stx.model.molecule_table import MoleculeTable
from napari_stx.model.molecules import as_molecules
from napari_stx.pipeline.sample_table import facts, sample_table
from napari_stx.report.plot_files import export_plots


def read(path):
    return pd.read_csv(path, float_precision="round_trip")


def test_columns_are_distinct_and_gaps_stay_empty(tmp_path, monkeypatch):
    cells = study(two_groups(sample=["=A1", 'a,"b"', "c", "d", "e", "µ"]), genes=5)
    cells.var_names = ["x", "area", "sample", "Sst", "=Vip"]
    counts = cells.X.astype(np.float32)
    counts[0, 3] = np.nan
    cells.X = sparse.csr_matrix(counts)
    cells.obs["area"], cells.obs["Sst"] = np.arange(cells.n_obs) / 3, np.arange(cells.n_obs)
    cells.obs["type"] = pd.Categorical([None] * (cells.n_obs - 1) + ["@x"])
    cells.obsm["stain"] = pd.DataFrame({"mean": counts[:, 1] / 2}, cells.obs_names)
    cells.obsm["pca"] = np.zeros((cells.n_obs, 30))
    cells.obsm["imputed"] = np.zeros((cells.n_obs, 501))
    monkeypatch.setattr(export, "_VALUES", 5000)
    export.write_cells(cells, tmp_path / "cells.csv")
    table = read(tmp_path / "cells.csv")
    genes = ["x_count", "area_count", "sample_count", "Sst", "'=Vip"]
    first = ["cell_id", "sample", "condition", "x", "y", "area", "Sst_value", "type", "stain_mean"]
    assert list(table) == [*first, *genes, *(f"pca_{n}" for n in range(1, 31))]
    np.testing.assert_array_equal(table[genes], counts)
    np.testing.assert_array_equal(table[["x", "y"]], cells.obsm["spatial"])
    assert table["sample"].unique().tolist() == ["'=A1", 'a,"b"', "c", "d", "e", "µ"]
    assert table["type"].dropna().tolist() == ["'@x"]
    assert cell_table(cells, ["imputed_501"]).shape == (cells.n_obs, 1)


def project_of(folder, sizes, genes=2):
    samples = []
    for number, (name, size) in enumerate(sizes.items()):
        cells = study({"sample": [name]}, genes=genes, cells=(size, size + 1), seed=number)
        edge = np.arange(size) % 4 == 0
        cells.obs = pd.DataFrame({"at_edge": edge, "high": cells.X[:, 0] > 20}, cells.obs_names)
        cells.obsm["spatial"] *= 200
        cells.write_h5ad(folder / f"{number}.h5ad")
        columns = {"condition": ("control", "treated")[number % 2]}
        samples.append(Sample(folder / f"{number}.h5ad", name, columns))
    recipe = Recipe(samples=tuple(samples), analyses={})
    return napari_stx.Project(folder / "project", recipe).run()


def test_the_samples_table_holds_the_dots_of_the_plot(tmp_path):
    project = project_of(tmp_path, {"cells": 30, "samples": 40, "cells.csv": 50, "d": 20})
    result = project.apply("compare_cells", "samples", values="g0, high")
    out = tmp_path / "out"
    out.mkdir()
    (out / "samples.csv").write_text("mine")
    for _ in range(2):
        with pytest.warns(UserWarning, match="ours is samples-2.csv"):
            project.export(out)
    assert (out / "samples.csv").read_text() == "mine"
    samples, cells = read(out / "samples-2.csv").set_index("sample"), read(out / "cells.csv")
    assert samples["cells"].tolist() == [30, 40, 50, 20]
    assert samples["whole_cells"].tolist() == [22, 30, 37, 15]
    assert samples["condition"].tolist() == ["control", "treated"] * 2
    dots = result.replicates.set_index(["value", "sample"])["mean"]
    assert samples["mean_g0"].to_dict() == dots["g0"].to_dict()
    assert samples["share_high"].to_dict() == dots["high"].to_dict()
    assert (
        cells.query("not at_edge").groupby("sample")["g0"].mean().to_dict() == dots["g0"].to_dict()
    )
    assert read(out / "samples_result.csv")["pvalue"].equals(result.table["pvalue"])
    assert len(read(out / "samples_replicates.csv")) == 8
    own = read(out / "cells" / "cells.csv")
    assert own[["sample", "condition"]].drop_duplicates().to_numpy().tolist() == [
        ["cells", "control"]
    ]
    plots = export_plots(project, out)
    assert {path.name for path in plots} == {
        f"samples_{v}.{k}" for v in ("g0", "high") for k in ("png", "svg", "pdf")
    }
    assert "High (% of cells)" in (out / "plots" / "samples_high.svg").read_text()
    stored = napari_stx.open_project(project.folder).results["samples"]
    assert stored.describe() == compare_cells(project.cells, values="g0, high").describe()
    pd.testing.assert_frame_equal(stored.cells, result.cells)


def test_one_sample_has_its_name_and_a_large_panel_stays_in_the_h5ad(tmp_path):
    cells = study({"sample": ["a"]}, genes=501)
    anndata.AnnData(cells.X, obsm={"spatial": cells.obsm["spatial"] * 200}).write_h5ad(
        tmp_path / "liver.h5ad"
    )
    project = napari_stx.Project(tmp_path / "p", Recipe((tmp_path / "liver.h5ad",), analyses={}))
    with pytest.warns(UserWarning, match="no columns for the genes"):
        project.run().export(tmp_path / "out")
    table = read(tmp_path / "out" / "cells.csv")
    assert set(table["sample"]) == {"liver"} and "g0" not in table and len(table) == cells.n_obs
    assert read(tmp_path / "out" / "samples.csv")["cells"].tolist() == [cells.n_obs]
    assert json.loads((tmp_path / "out" / "export.json").read_text())["only_in_h5ad"]


def test_a_sample_with_no_cells_has_a_row():
    made = napari_stx.simulate.tissue().to_anndata()
    calls = pd.DataFrame({"x": [1.0, 50, 90], "y": [5.0, 70, 20], "gene": made.var_names[0]})
    made.obs["sample"] = "a"
    qc = pd.DataFrame({"outcome": ["passed", "not measured", "warning"]})
    known = {"a": facts(made, None, qc[:1]), "b": facts(made[:0], MoleculeTable.of(calls), qc)}
    table = sample_table(made, None, {"b": {"cells": "HeLa"}}, known).set_index("sample")
    row = table.loc["b"]
    assert row[["cells_given", "cells", "molecules", "qc"]].tolist() == [
        "HeLa",
        0,
        3,
        "not measured",
    ]
    assert row.filter(like="mean_").isna().all() and pd.isna(table["molecules"]["a"])


def test_molecules_have_their_brightness(tmp_path):
    spot = {"intensity": [812.5], "snr": [9.5], "cluster_size": [1], "added_by_user": [True]}
    calls = as_molecules(pd.DataFrame({"x": 1, "y": 2, "gene": "Sst", **spot}))
    export.write_molecules(calls, tmp_path / "m.csv")
    assert read(tmp_path / "m.csv").iloc[:, -4:].to_dict("list") == spot
