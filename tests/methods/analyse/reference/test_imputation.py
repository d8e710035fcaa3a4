import sys
from importlib.util import find_spec

import numpy as np
import pandas as pd
import pytest
from reference_pairs import read_pair, simulated

from napari_stx import impute_harmony, impute_spage
from napari_stx.model.errors import InputError
from napari_stx.model.work import Work

needs_harmony = pytest.mark.skipif(not find_spec("harmonypy"), reason="harmonypy is optional")
both = pytest.mark.parametrize(
    "impute", [impute_spage, pytest.param(impute_harmony, marks=needs_harmony)]
)


@both
def test_unmeasured_genes_follow_their_types_and_are_marked(impute):
    cells, reference = simulated()
    means = reference.to_df().groupby(reference.obs["cell_type"]).mean()
    hidden = list((means / means.sum()).idxmax(axis=1))
    result = impute(cells[:, ~cells.var_names.isin(hidden)], reference)
    assert sorted(result.table) == sorted(f"{gene}_imputed" for gene in hidden)
    for kind, gene in zip(means.index, hidden, strict=True):
        assert result.table[f"{gene}_imputed"].corr(cells.obs["cell_type"] == kind) > 0.9
    assert len(result.extras["accuracy"].table) == 36


@both
def test_the_accuracy_is_that_of_genes_it_has_not_seen(impute):
    """Genes that only share their names would score well if they took part in their own fit."""
    cells, reference = simulated()
    for data in (cells, reference):
        data.X = np.random.default_rng(data.X.nnz).poisson(3, data.shape)
    with Work(accepted=["reference_accuracy"]).active() as work:
        impute(cells, reference, genes=cells.var_names[0])
    assert abs(work.measured["withheld_spearman"]) < 0.08
    assert work.checks[-1].outcome == "accepted" and "than chance" in work.checks[-1].message


def test_a_reference_whose_genes_are_mixed_up_stops_the_run(real_data):
    cells, reference = read_pair(real_data, "merfish")
    reference.var_names = np.random.default_rng(0).permutation(reference.var_names)
    with pytest.raises(InputError, match="--accept reference_accuracy"):
        impute_spage(cells, reference)


def test_genes_are_named_in_any_case():
    cells, reference = simulated()
    gene = reference.var_names[3]
    assert list(impute_spage(cells, reference, genes=gene.swapcase()).table) == [f"{gene}_imputed"]
    with pytest.raises(InputError, match=r"no gene named .* did you mean"):
        impute_spage(cells, reference, genes=gene + "x")


@both
@pytest.mark.parametrize("name", ["merfish", "slideseq"])
def test_it_beats_a_plain_average_of_neighbours(real_data, impute, name):
    cells, reference = read_pair(real_data, name)
    table = impute(cells, reference, genes=cells.var_names[0]).extras["accuracy"].table
    assert table["statistic"].mean() > table["plain_average"].mean() + 0.015


def test_values_follow_a_cells_total_as_far_as_asked_and_only_within_its_sample():
    cells, reference = simulated()
    cells.obs["sample"] = deep = np.arange(cells.n_obs) % 2
    cells.X = cells.X.toarray() * (1 + 3 * deep[:, None])
    gene, total = reference.to_df().sum().idxmax(), pd.Series(cells.X.sum(axis=1))
    scaled, raw = (
        np.expm1(impute_spage(cells, reference, genes=gene, size_weight=weight).table.iloc[:, 0])
        for weight in (0, 1)
    )
    relative = total / total.groupby(deep).transform("median")
    np.testing.assert_allclose(raw, scaled * relative.to_numpy(), rtol=1e-4)


@both
def test_a_lone_imputed_gene_keeps_its_mark(impute):
    cells, reference = simulated(120)
    result = impute(cells, reference, genes=reference.var_names[:1])
    assert list(result.table) == ["Gene01_imputed"]
    assert result.imputed and not result.is_column


def test_harmony_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "harmonypy", None)
    with pytest.raises(InputError, match="pip install"):
        impute_harmony(*simulated(120))
