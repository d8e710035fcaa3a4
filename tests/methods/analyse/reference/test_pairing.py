"""References as users really hold them."""

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from gene_tissues import as_cells
from reference_pairs import simulated

import napari_stx as stx
from napari_stx.io.reference import read_signatures
from napari_stx.methods.analyse.reference.pairing import pair_types
from napari_stx.methods.assign.signatures import match_genes, mean_expression
from napari_stx.model.errors import InputError
from napari_stx.model.work import Work


def paired(cells, reference, label_key=None, most_genes=1000):
    with Work().active() as work:
        return pair_types(cells, reference, label_key, most_genes), work


def scaled(reference):
    counts = reference.X.toarray()
    return counts / counts.sum(axis=1, keepdims=True) * 1e4


def with_values(reference, values, **parts):
    return AnnData(values.astype(np.float32), reference.obs, reference.var, **parts)


def z_scores(reference):
    return scaled(reference) - scaled(reference).mean(axis=0)


def in_raw(reference):
    stored = with_values(reference, z_scores(reference))[:, :5].copy()
    stored.raw = with_values(reference, np.log1p(scaled(reference)))
    return stored


def renamed(reference, names, **columns):
    return AnnData(reference.X, reference.obs, pd.DataFrame(columns, index=names))


def repeated(reference):
    twice = np.c_[reference.X.toarray(), reference.X[:, 0].toarray() // 2]
    twice[:, 0] -= twice[:, -1]
    var = pd.DataFrame(index=[*reference.var_names, reference.var_names[0]])
    return AnnData(twice, reference.obs, var)


FORMS = {
    "scaled": lambda r: with_values(r, scaled(r)),
    "logged": lambda r: with_values(r, np.log1p(scaled(r))),
    "log2": lambda r: with_values(r, np.log2(1 + scaled(r))),
    "layer": lambda r: with_values(r, z_scores(r), layers={"counts": r.X}),
    "layer beside corrected counts": lambda r: with_values(
        r, scaled(r).round(), layers={"counts": r.X}
    ),
    "layer of another name": lambda r: with_values(r, z_scores(r), layers={"UMIs": r.X}),
    "raw": in_raw,
    "other case": lambda r: renamed(r, r.var_names.str.swapcase()),
    "ids": lambda r: renamed(
        r, [f"ENSG{i:011d}" for i in range(r.n_vars)], feature_name=list(r.var_names)
    ),
    "other order": lambda r: r[:, ::-1],
    "repeated gene": repeated,
}


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_counts(form):
    cells, reference = simulated()
    found, work = paired(cells, FORMS[form](reference), "Cell Type")
    assert (found.reference != reference.X).mean() < 0.01
    assert list(found.genes) == list(cells.var_names)
    assert work.measured["genes_shared"] == 40 and not work.warnings


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
@pytest.mark.parametrize("form", FORMS)
def test_assignment_and_analysis_read_the_same_types_and_means(form):
    cells, reference = simulated()
    given = [None, "NA", "Unknown", "Type 1 ", *reference.obs["cell_type"][4:]]
    reference.obs["cell_type"] = given
    reference = FORMS[form](reference)
    analysed = paired(cells, reference)[0]
    signatures = mean_expression(reference, "cell_type")
    found, means = match_genes(signatures, cells.var_names)
    assert list(signatures.index) == analysed.types == ["Type 1", "Type 2", "Type 3", "Type 4"]
    assert list(cells.var_names[found]) == list(analysed.genes)
    np.testing.assert_allclose(means, analysed.pooled / np.bincount(analysed.labels.codes)[:, None])


def test_pciseq_rctd_and_signatures_see_through_a_processed_file(tmp_path):
    tissue = stx.simulate.tissue(60, types=3, molecules_per_cell=120)
    cells = tissue.to_anndata()
    plain = AnnData(cells.X, cells.obs[["type"]], cells.var[[]])
    processed = FORMS["ids"](FORMS["logged"](plain))
    for run in (
        lambda one: stx.pciseq(tissue.molecules, tissue.masks(), one).extras["cell_type"],
        lambda one: stx.rctd(cells, one).extras["main"],
    ):
        pd.testing.assert_frame_equal(run(processed).table, run(plain).table)
    plain.write_h5ad(tmp_path / "plain.h5ad")
    processed.write_h5ad(tmp_path / "processed.h5ad")
    means = (read_signatures(tmp_path / f"{name}.h5ad") for name in ("processed", "plain"))
    np.testing.assert_allclose(*means, rtol=0.05)


def test_controls_and_unshared_genes_are_left_out():
    cells, reference = simulated()
    names = ["Blank-1", "Absent", *cells.var_names[2:]]
    found, work = paired(
        renamed(cells, names), renamed(reference, ["Blank-1", "Other", *names[2:]])
    )
    assert list(found.genes) == names[2:]
    assert (work.measured["genes_shared"], work.measured["genes_not_in_reference"]) == (38, 1)


def test_a_reference_that_hardly_overlaps_stops_the_run():
    cells = as_cells(np.ones((5, 100)), np.zeros((5, 2)))
    names = [f"g{i}" for i in range(80, 180)]
    reference = as_cells(np.ones((4, 100)), np.zeros((4, 2)), names, cell_type=list("aabb"))
    with pytest.raises(InputError, match="--accept reference_overlap"):
        paired(cells, reference)


def test_unlabelled_cells_are_left_out_and_tiny_types_named():
    cells, reference = simulated()
    given = [None, "", "NA", "Unknown", "rare", *reference.obs["cell_type"][5:]]
    reference.obs["cell_type"] = given
    found, work = paired(cells, reference)
    assert work.measured["reference_cells_left_out"] == 5 and len(found.types) == 4
    assert work.checks[-1].outcome == "not measured" and "(rare)" in work.checks[-1].message


def test_of_many_genes_each_type_keeps_its_markers():
    cells, reference = simulated()
    found = paired(cells, reference, most_genes=8)[0]
    assert len(found.genes) == 8
    assert set(found.profiles.argmax(axis=0)) == {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("change", "label_key", "message"),
    [
        (lambda r: r[:, :6], None, "shares only 6 of the panel's 40 genes, and 10 are needed"),
        (lambda r: renamed(r, "x" + r.var_names), None, "only 0 .* named like"),
        (lambda r: with_values(r, z_scores(r)), None, "negative .* raw counts"),
        (lambda r: with_values(r, 0 * scaled(r)), None, "counts in common"),
        (lambda r: r, "kind", "no column 'kind': set label_key to one of cell_type"),
        (lambda r: AnnData(r.X, var=r.var), None, "put them in its obs"),
        (lambda r: r[r.obs["cell_type"] == r.obs["cell_type"].iloc[0]], None, "has one type"),
        (lambda r: AnnData(r.X, r.obs.assign(size=0.5), r.var), "size", "holds measurements"),
    ],
)
def test_refusals_name_the_cause(change, label_key, message):
    cells, reference = simulated()
    with pytest.raises(InputError, match=message):
        paired(cells, change(reference), label_key)
