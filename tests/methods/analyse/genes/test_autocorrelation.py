import anndata
import numpy as np
import pandas as pd
import pytest
from gene_tissues import as_cells, by_gene, draw, null_cells, planted_cells

from napari_stx import Work
from napari_stx.methods.analyse import prepare as preparation
from napari_stx.methods.analyse.genes.geary import geary
from napari_stx.methods.analyse.genes.getis_ord import getis_ord
from napari_stx.methods.analyse.genes.laplacian_score import laplacian_score
from napari_stx.methods.analyse.genes.local_moran import local_moran
from napari_stx.methods.analyse.genes.moran import moran


@pytest.fixture(scope="module")
def small():
    from libpysal.weights import KNN

    cells = planted_cells(150, others=2)
    return cells, cells.X.toarray().astype(float), KNN.from_array(cells.obsm["spatial"], k=6)


def test_moran_and_geary_equal_pysal(small):
    from esda import Geary, Moran

    cells, values, weights = small
    ours_i, ours_c = (by_gene(test(cells, normalise="none")) for test in (moran, geary))
    for gene, column in zip(cells.var_names, values.T, strict=True):
        i, c = Moran(column, weights, permutations=0), Geary(column, weights, permutations=0)
        assert list(ours_i.loc[gene, ["statistic", "zscore"]]) == pytest.approx([i.I, i.z_rand])
        assert list(ours_c.loc[gene, ["statistic", "zscore"]]) == pytest.approx([c.C, c.z_rand])


@pytest.mark.filterwarnings("ignore")
def test_local_statistics_equal_pysal(small):
    from esda import G_Local, Moran_Local

    cells, values, weights = small
    options = {"gene": "hot_spot", "neighbours": 6, "normalise": "none"}
    expected = Moran_Local(values[:, 0], weights, permutations=0).Is
    np.testing.assert_allclose(local_moran(cells, **options).table["local_moran"], expected)
    weights.transform = "B"
    star = G_Local(values[:, 0], weights, transform="B", permutations=0, star=True).Zs
    np.testing.assert_allclose(getis_ord(cells, **options).table["getis_ord"], star)


def test_the_laplacian_score_follows_its_definition(small):
    cells, values, weights = small
    edges = weights.full()[0] > 0
    edges = (edges | edges.T).astype(float)
    degree = edges.sum(axis=1)
    f = values - degree @ values / degree.sum()
    expected = np.diag(f.T @ (np.diag(degree) - edges) @ f) / (degree @ f**2)
    found = by_gene(laplacian_score(cells, normalise="none")).loc[cells.var_names]
    np.testing.assert_allclose(found["statistic"], expected)


@pytest.mark.parametrize("test", [moran, geary])
def test_permutations_agree_with_the_formula_for_any_number_of_workers(test):
    cells = null_cells(300, 200, sample=np.arange(300) % 2)
    found = []
    for workers in (1, 3):
        with Work(workers=workers).active():
            found.append(by_gene(test(cells, permutations=499, seed=3)))
    pd.testing.assert_frame_equal(*found)
    assert (found[0]["pvalue"] - by_gene(test(cells))["pvalue"]).abs().median() < 0.025
    assert test(planted_cells(300), permutations=99).table["pvalue"][0] == 0.01


def test_rare_genes_get_no_tiny_pvalues():
    rng = np.random.default_rng(0)
    cells = as_cells(draw(rng, np.full((1000, 2000), 0.01)), rng.random((1000, 2)))
    assert (moran(cells, normalise="none").table["pvalue"] < 0.001).mean() < 0.004


def test_single_precision_changes_nothing_that_matters(monkeypatch):
    cells = planted_cells(300)
    double = by_gene(moran(cells))
    monkeypatch.setattr(preparation, "_DOUBLE_UP_TO", 0)
    pd.testing.assert_frame_equal(by_gene(moran(cells)), double, atol=1e-4, check_like=True)


@pytest.mark.parametrize(("test", "high"), [(local_moran, "high-high"), (getis_ord, "hot")])
def test_hot_spots_are_found_where_planted_and_not_in_null_genes(test, high):
    cells = planted_cells(1500, others=20)
    distance = np.hypot(*(cells.obsm["spatial"] - [40, 55]).T)
    hot = (test(cells, gene="HOT_SPOT").extras["spots"].table["spots"] == high).to_numpy()
    assert hot[distance < 12].mean() > 0.7
    assert hot[distance > 25].mean() < 0.02
    null = [test(cells, gene=f"null_{i}").extras["tests"].table["pvalue"] for i in range(20)]
    assert 0.02 < np.mean(np.array(null) < 0.05) < 0.08
    assert "stripes" in test(cells).label


def test_moran_ranks_the_olfactory_bulb_as_meringue_did(real_data):
    cells = anndata.read_h5ad(real_data / "tables/mob-st/mob.h5ad")
    published = pd.read_csv(real_data / "tables/mob-st/meringue_results.csv.gz", index_col=0)["I"]
    ours = by_gene(moran(cells, normalise="total", graph="delaunay", radius_um=2.5))["statistic"]
    assert ours.corr(published, "spearman") >= 0.98
