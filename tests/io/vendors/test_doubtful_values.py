"""Values that cannot be taken as they are."""

import anndata
import numpy as np
import pandas as pd
import pytest

import napari_stx as stx
from napari_stx.io.vendors.cells import Cells, link
from napari_stx.methods.analyse.reference.pairing import pair_types
from napari_stx.model.checks import CheckFailed
from napari_stx.model.molecules import as_molecules
from napari_stx.model.reference import recover_counts
from tests.io.vendors.test_tissues import cells, same_groups
from tests.io_folders import findings

RNG = np.random.default_rng(0)


def test_logs_of_amounts_are_undone_in_their_own_base_or_stop():
    amounts = RNG.gamma(2, size=(50, 200))
    logs = np.log2(1 + 1e4 * amounts / amounts.sum(1, keepdims=True))
    with stx.Work().active():
        found = recover_counts(logs, "the reference", amounts=True)[0].toarray()
        np.testing.assert_allclose(found[0] / found[0].sum(), amounts[0] / amounts[0].sum(), 1e-3)
        with pytest.raises(CheckFailed, match="raw_counts"):
            recover_counts(logs * RNG.uniform(0.3, 1, (50, 1)), "the reference", amounts=True)
        with pytest.raises(CheckFailed, match="raw_counts"):
            recover_counts(100 * amounts, "the cells")


def test_a_rare_type_stays_only_if_it_can_be_recognised():
    rates = np.array([[9, 1, 1], [1, 9, 1], [1, 1, 9], [9, 1, 1]]).repeat(10, 1)
    codes = np.repeat(range(4), (60, 60, 4, 2))
    obs = pd.DataFrame({"type": np.array([*"abcd"])[codes]}).rename(index=str)
    data = anndata.AnnData(RNG.poisson(rates[codes]).astype("f4"), obs)
    data.obsm["spatial"] = RNG.random((len(codes), 2))
    with stx.Work().active() as work:
        assert list(pair_types(data, data, "type", 100).types) == [*"abc"]
    assert [c.outcome for c in work.checks if c.name == "rare_types"] == ["not measured"]


def test_two_spellings_are_two_species_only_in_a_panel_of_both(tmp_path):
    def check(*genes):
        table = pd.DataFrame(RNG.random((60, 2)), columns=[*"xy"]).assign(gene=np.resize(genes, 60))
        table.to_csv(tmp_path / "a.csv", index=False)
        return findings(tmp_path / "a.csv", "gene_species")[1][0].outcome

    assert check("ACTB", "Actb", "EPCAM", "KRT8", "Gad1", "Sst") == "passed"
    with pytest.raises(CheckFailed, match="gene_species"):
        check("ACTB", "Actb", "Vip", "Gad1", "Sst")


def test_a_matrix_of_another_segmentation_stops():
    molecules = as_molecules(pd.DataFrame({"x": range(20), "y": 0, "gene": "A"}))
    molecules["cell"] = pd.Categorical([*"1" * 18, *"22"])
    matrix = anndata.AnnData(pd.DataFrame({"A": [2, 18]}, ["1", "2"]))
    with stx.Work().active(), pytest.raises(CheckFailed, match="vendor_counts"):
        link(Cells(molecules, matrix))


@pytest.mark.parametrize("kind", ["merscope", "spatialdata"])
def test_overlaid_tissues_in_other_tools_tables(tmp_path, kind):
    xy, tissue = cells(2)
    names = pd.Index([f"c{i}" for i in range(len(xy))], name="cell")
    counts = pd.DataFrame(RNG.poisson(2, (len(xy), 3)), names, [*"ABC"])
    obs = pd.DataFrame({"run": tissue}, names)
    if kind == "merscope":
        counts.to_csv(tmp_path / "cell_by_gene.csv")
        obs.assign(center_x=xy[:, 0], center_y=xy[:, 1]).to_csv(tmp_path / "cell_metadata.csv")
        path = tmp_path
    else:
        library = pytest.importorskip("spatialdata")
        table = library.models.TableModel.parse(anndata.AnnData(counts, obs, obsm={"spatial": xy}))
        library.SpatialData(tables={"table": table}).write(path := tmp_path / "a.zarr")
    found = findings(path, "shared_coordinates")[0].assignment.cells
    assert same_groups(found.obs["sample"], tissue)
    assert "sample" not in findings(path, "", columns="sample=")[0].assignment.cells.obs
