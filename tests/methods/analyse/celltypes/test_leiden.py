import numpy as np
import pandas as pd
import pytest
from gene_tissues import as_cells, draw
from scipy import sparse, stats
from sklearn.metrics import adjusted_rand_score, silhouette_score

from napari_stx import InputError
from napari_stx.methods.analyse import expression
from napari_stx.methods.analyse.celltypes.labels import markers, rename_labels
from napari_stx.methods.analyse.celltypes.leiden import leiden
from napari_stx.methods.analyse.celltypes.pca import pca
from napari_stx.methods.analyse.celltypes.umap import umap
from napari_stx.methods.analyse.prepare import prepare
from napari_stx.model.jit import import_compiling


@pytest.fixture
def cells():
    """Three types of 120, 60 and 30 cells with five markers each, and an empty last cell."""
    rng = np.random.default_rng(0)
    kind = np.repeat([0, 1, 2], [120, 60, 31])
    counts = draw(rng, np.where(np.arange(30) // 5 == kind[:, None], 12.0, 1.0), 0.1)
    counts[-1] = 0
    return as_cells(sparse.csr_matrix(counts), rng.random((211, 2)), kind=kind)


def test_leiden_finds_types_and_their_markers(cells):
    result = leiden(cells)
    labels = result.table["cluster"]
    assert list(labels[:-1]) == [str(kind + 1) for kind in cells.obs["kind"][:-1]]
    assert pd.isna(labels.iloc[-1])
    top = result.extras["markers"].table.groupby("group").head(5)
    assert all(
        int(gene[1:]) // 5 + 1 == int(group) for group, gene in top[["group", "gene"]].values
    )


def test_cells_with_equal_counts_share_a_cluster():
    counts = np.tile([[9, 0], [0, 9]], (100, 1))
    labels = leiden(as_cells(counts, np.zeros((200, 2)))).table["cluster"]
    assert adjusted_rand_score(labels, np.arange(200) % 2) == 1


def test_leiden_clusters_a_range_of_an_earlier_result(cells):
    side = np.arange(211) % 2
    scores = np.random.default_rng(0).normal(size=(211, 3)) + 50 * np.outer(side, [0, 1, 1])
    scores[:, 0], scores[5] = 1000 * cells.obs["kind"], np.nan
    cells.obsm["earlier"] = pd.DataFrame(scores, cells.obs_names, list("abc"))
    labels = leiden(cells, scores="earlier", columns="2-3", resolution=0.05).table["cluster"]
    known = labels.notna().to_numpy()
    assert list(np.flatnonzero(~known)) == [5, 210]
    assert adjusted_rand_score(labels[known], side[known]) == 1
    for options in ({"scores": "earlier", "columns": "2-4"}, {"scores": "x"}, {"columns": "1"}):
        with pytest.raises(InputError):
            leiden(cells, **options)


def test_marker_statistics_are_welchs(cells):
    values, first = prepare(cells).dense(), cells.obs["kind"][:-1].to_numpy() == 1
    table = markers(cells, labels="kind").table.query("group == '1'").set_index("gene")
    expected = stats.ttest_ind(values[first], values[~first], equal_var=False)
    table = table.loc[cells.var_names]
    np.testing.assert_allclose(table["statistic"], expected.statistic, rtol=1e-4)
    assert (table["pvalue"] >= 0.999 * expected.pvalue).all() and table["qvalue"].min() < 1e-10


def test_labels_are_renamed_and_merged(cells):
    result = rename_labels(cells, labels="kind", names=" 0 = T cell, CD4+; 2=T cell, CD4+,")
    assert result.table["cell_type"].value_counts().to_dict() == {"T cell, CD4+": 151, "1": 60}
    assert set(result.extras["markers"].table["group"]) == {"T cell, CD4+", "1"}
    for names, message in [("7=x", "no label '7'"), ("x", "old=new"), ("0=a,0=b", "two names")]:
        with pytest.raises(InputError, match=message):
            rename_labels(cells, labels="kind", names=names)
    with pytest.raises(InputError, match="run leiden"):
        rename_labels(cells, names="1=x")


def test_pca_equals_the_singular_value_decomposition(cells):
    values = prepare(cells).dense()
    left, singular, _ = np.linalg.svd(values - values.mean(axis=0), full_matrices=False)
    scores = pca(cells, components=2).table.to_numpy()[:-1]
    np.testing.assert_allclose(abs(scores), abs(left * singular)[:, :2], atol=1e-4)


def test_the_most_variable_genes_are_kept():
    rng = np.random.default_rng(0)
    means = np.tile(rng.uniform(2, 4, 300), (200, 1))
    means[:100, :5] *= 0.05
    means[100:, :5] *= 1.95
    data = prepare(as_cells(rng.poisson(means), np.zeros((200, 2))))
    assert {f"g{i}" for i in range(5)} <= set(expression.variable_genes(data, 15).genes)


def test_variable_genes_and_markers_are_scanpys():
    sc = import_compiling("scanpy")
    rng, kind = np.random.default_rng(0), np.arange(200) % 3
    means = rng.lognormal(0, 1, 150) * rng.lognormal(0, 0.3, (3, 150))
    cells = as_cells(rng.poisson(means[kind]), np.zeros((200, 2)), kind=kind.astype(str))
    data, logs = prepare(cells), cells.copy()
    logs.X = data.dense()
    chosen = sc.pp.highly_variable_genes(logs, n_top_genes=40, inplace=False)["highly_variable"]
    assert list(expression.variable_genes(data, 40).genes) == list(cells.var_names[chosen])
    sc.tl.rank_genes_groups(logs, "kind", method="t-test")
    theirs, ours = sc.get.rank_genes_groups_df(logs, None), markers(cells, labels="kind").table
    assert list(ours["gene"]) == list(theirs["names"])
    np.testing.assert_allclose(
        ours[["statistic", "log2_fold_change"]], theirs[["scores", "logfoldchanges"]], atol=1e-4
    )


def test_umap_keeps_types_apart(cells):
    layout = umap(cells).table
    assert silhouette_score(layout[:-1], cells.obs["kind"][:-1]) > 0.4
    assert layout.iloc[-1].isna().all()
    assert umap(cells[:0]).table.shape == (0, 2)
    assert all(umap(cells[:count]).table.notna().all(axis=None) for count in (3, 4))


def test_names_may_be_a_dict_and_labels_a_list():
    cells = as_cells(np.ones((3, 2)), np.zeros((3, 2)), leiden=[1, 2, 3])
    found = rename_labels(cells, labels=["absent", "leiden"], names={1: "a=b, c", "2": "3"})
    assert list(found.table["cell_type"]) == ["a=b, c", "3", "3"]
    with pytest.raises(InputError, match="empty name"):
        rename_labels(cells, names={"1": " "})
