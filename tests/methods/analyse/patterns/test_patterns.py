import numpy as np
import pandas as pd
import pytest
from gene_tissues import PATTERNS, as_cells, null_cells, planted_cells
from scipy import sparse

from napari_stx.methods.analyse.graphs import spatial_graph
from napari_stx.methods.analyse.patterns import products
from napari_stx.methods.analyse.patterns.meringue import gene_modules
from napari_stx.methods.analyse.patterns.multispati import multispati
from napari_stx.methods.analyse.patterns.nmf import nmf
from napari_stx.methods.analyse.prepare import prepare
from napari_stx.numerics.graphs import row_standardised


def test_multispati_gives_the_published_values_for_tintoodiel(real_data):
    folder = real_data / "tables/multispati-tintoodiel"
    sites, edges = pd.read_csv(folder / "sites.csv", index_col=0), pd.read_csv(folder / "edges.csv")
    cells = as_cells(sites.iloc[:, 2:].to_numpy(), sites[["x", "y"]], sites.columns[2:])
    graph = sparse.csr_matrix((np.ones(len(edges)), (edges["i"], edges["j"])), (52, 52))
    cells.obsp["published"] = graph.maximum(graph.T)
    found = multispati(cells, positive=3, negative=2, obsp="published").extras["components"].table
    published = pd.read_csv(folder / "published_multispati.csv")[["eig", "var", "moran"]]
    np.testing.assert_allclose(found[["eigenvalue", "variance", "moran"]][:5], published, rtol=5e-7)


def test_multispati_in_patches_equals_the_dense_formula(monkeypatch):
    cells = planted_cells(600, copies=3, others=10)
    cells.obs["sample"] = sample = np.arange(600) % 2
    monkeypatch.setattr(products, "_PATCH_ENTRIES", 2000)
    result = multispati(cells, positive=3, negative=2)
    data = prepare(cells)
    w = row_standardised(spatial_graph(data)).toarray()
    centring = np.eye(600) - (sample[:, None] == sample) / 300
    z = centring @ data.dense()
    z /= z.std(axis=0)
    values, vectors = np.linalg.eigh(z.T @ (w + w.T) @ z / 1200)
    kept = [-1, -2, -3, 1, 0]
    found = result.extras["components"].table
    np.testing.assert_allclose(found["eigenvalue"][:5], values[kept])
    np.testing.assert_allclose(abs(result.table), abs(z @ vectors[:, kept]), atol=1e-8)
    np.testing.assert_allclose(found["variance"][5:], np.linalg.eigvalsh(z.T @ z / 600)[:-4:-1])
    bounds = np.linalg.eigvalsh(centring @ (w + w.T) @ centring / 2)[[0, -1]]
    np.testing.assert_allclose(found[["lowest_moran", "highest_moran"]].iloc[0], bounds, atol=0.005)


def test_a_checkerboard_is_the_negative_component():
    row, column = np.divmod(np.arange(400), 20)
    values = np.random.default_rng(0).normal(size=(400, 6))
    values[:, 2] += 5 * ((row + column) % 2)
    result = multispati(as_cells(values, np.column_stack([row, column])), negative=1)
    assert np.corrcoef(result.table["negative_1"], (row + column) % 2)[0, 1] > 0.9
    assert result.extras["loadings"].table.query("group == 'negative_1'")["gene"].iloc[0] == "g2"


@pytest.mark.parametrize(
    ("find", "options"), [(gene_modules, {}), (gene_modules, {"modules": 3}), (nmf, {"factors": 4})]
)
def test_each_planted_pattern_is_a_map_with_its_genes(find, options):
    cells = planted_cells(1200, copies=6, others=60 if find is gene_modules else 10)
    result = find(cells, **options)
    genes = result.extras["genes"].table
    for name, shape in PATTERNS.items():
        truth = pd.Series(shape(*cells.obsm["spatial"].T / 100) * 1.0, cells.obs_names)
        match = result.table.corrwith(truth)
        assert match.max() > 0.8
        top = genes.loc[genes["group"] == match.idxmax(), "gene"][:6]
        assert set(top) == {f"{name}_{i}" for i in range(6)}
    assert find is gene_modules or (result.table >= 0).all(axis=None)


def test_null_genes_make_no_module():
    with pytest.warns(UserWarning, match="no modules"):
        assert gene_modules(null_cells(300, 100)).table.shape == (300, 0)
