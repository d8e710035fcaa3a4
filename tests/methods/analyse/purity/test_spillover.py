"""Planted spillover is found and removed, and what is real is left alone."""

import numpy as np
import pandas as pd
import pytest
from scipy.spatial import KDTree

import napari_stx as stx
from napari_stx.methods.analyse.purity import located, spillover, surroundings
from napari_stx.methods.analyse.purity.pieces import cut_pieces

TISSUE = stx.simulate.tissue(200, stray=0, molecules_per_cell=100, mixing=0.5)
CENTRES = TISSUE.cells[["x", "y"]].to_numpy()
KIND = TISSUE.cells["type"].cat.codes.to_numpy()


def corrected(molecules, cells=TISSUE.cells):
    raw = stx.count_cells(molecules, cells)
    before = raw.X.copy()
    found = stx.correct_spillover(raw, molecules)
    assert (before != raw.X).nnz == 0
    return found.table["contamination"], raw.X.toarray(), found.extras["counts"].cells.X.toarray()


def misassigned():
    """Each molecule goes to the nearest centre, and the centres are 2.5 µm off."""
    moved = CENTRES + np.random.default_rng(0).normal(0, 2.5, CENTRES.shape)
    return TISSUE.molecules.assign(cell_id=KDTree(moved).query(TISSUE.molecules[["x", "y"]])[1] + 1)


def test_the_score_is_the_true_wrong_share_and_the_counts_come_nearer():
    molecules = misassigned()
    score, raw, counts = corrected(molecules)
    right = molecules[molecules["cell_id"] == TISSUE.molecules["cell_id"]]
    own = stx.count_cells(right, TISSUE.cells).X.toarray()
    sizes = raw.sum(1)
    wrong = 1 - own.sum(1) / sizes
    assert np.corrcoef(score, wrong)[0, 1] > 0.6
    assert np.average(score, weights=sizes) == pytest.approx(np.average(wrong, 0, sizes), rel=0.25)
    assert abs(counts - own).sum() < 0.65 * abs(raw - own).sum()
    assert (counts <= raw).all() and (counts >= 0).all() and (counts % 1 == 0).all()


def test_clean_cells_that_differ_within_their_types_are_left_alone():
    rng, molecules = np.random.default_rng(0), TISSUE.molecules
    shares = rng.gamma(3, 1, (200, 40)) * TISSUE.signatures.to_numpy()[KIND]
    ends = (shares / shares.sum(1, keepdims=True)).cumsum(1)[molecules["cell_id"] - 1, :-1]
    codes = (rng.random((len(molecules), 1)) > ends).sum(1)
    genes = pd.Categorical.from_codes(codes, molecules["gene"].cat.categories)
    score, raw, counts = corrected(molecules.assign(gene=genes))
    assert score.mean() < 0.02 and counts.sum() > 0.995 * raw.sum()


def test_a_marker_that_its_own_type_induces_in_neighbours_is_kept():
    molecules = TISSUE.molecules.copy()
    induced = (KIND == 0) & (KIND[KDTree(CENTRES).query(CENTRES, 5)[1]] == 1).any(1)
    changed = np.random.default_rng(0).random(len(molecules)) < 0.1
    molecules.loc[changed & induced[molecules["cell_id"] - 1], "gene"] = "Gene02"
    score, raw, counts = corrected(molecules)
    assert raw[induced, 1].mean() > 8 and counts[induced, 1].sum() > 0.97 * raw[induced, 1].sum()
    assert score[induced].mean() < 0.03


def test_the_assignments_own_doubt_counts():
    score, raw, counts = corrected(TISSUE.molecules.assign(cell_probability=0.8))
    assert score.between(0.199, 0.3).all() and counts.sum() > 0.995 * raw.sum()


def test_blocks_and_a_fit_on_some_cells_give_the_same_answer(monkeypatch):
    molecules = misassigned()
    whole = corrected(molecules)[0]
    monkeypatch.setattr(surroundings, "_BLOCK", 3000)
    assert np.allclose(corrected(molecules)[0], whole, atol=1e-4)
    monkeypatch.setattr(spillover, "_FITTED_MOLECULES", 8000)
    assert corrected(molecules)[0].corr(whole) > 0.95


def test_a_large_sample_is_corrected_region_by_region_with_one_model(monkeypatch):
    molecules = misassigned()
    whole, raw, counts = corrected(molecules)
    monkeypatch.setattr(located, "_AT_ONCE", len(molecules) // 2 - 1)
    monkeypatch.setattr(located, "_WINDOWS", 4)
    score, _, by_region = corrected(molecules)
    assert score.corr(whole) > 0.93 and score.mean() == pytest.approx(whole.mean(), rel=0.15)
    assert abs(by_region - counts).sum() < 0.3 * (raw - counts).sum()


def test_samples_are_corrected_apart_and_what_was_not_measured_stays_so():
    first, few = misassigned(), TISSUE.molecules.query("cell_id < 5")
    molecules = pd.concat(
        [first.assign(sample="a"), few.assign(sample="b", cell_id=few["cell_id"] + 200)]
    ).drop(columns="molecule_id")
    table = pd.concat([TISSUE.cells.assign(sample="a"), TISSUE.cells[:4].assign(sample="b")])
    cells = stx.count_cells(stx.as_molecules(molecules), table.set_axis(range(1, 205)))
    counts = cells.X.toarray().astype(np.float32)
    counts[0, 0], cells.X = np.nan, counts
    with pytest.warns(UserWarning, match="not measured in b: it takes 10 cells"):
        found = stx.correct_spillover(cells, molecules)
    score, counts = found.table["contamination"], found.extras["counts"].cells.X.toarray()
    assert np.allclose(score[1:200], corrected(first)[0][1:], atol=1e-4)
    assert score[200:].isna().all() and np.isnan(counts[200:]).all()
    assert np.argwhere(np.isnan(counts[:200])).tolist() == [[0, 0]]
    assert np.array_equal(found.table["corrected_total"][:200], np.nansum(counts[:200], 1))


@pytest.mark.parametrize(
    ("options", "kept", "why"),
    [({"genes": 3}, 1, "8 genes"), ({"types": 1}, 1, "too much alike"), ({}, 5, "where most")],
)
def test_what_cannot_be_told_is_not_measured(options, kept, why):
    tissue = stx.simulate.tissue(60, **options)
    with pytest.warns(UserWarning, match=why):
        found = stx.correct_spillover(tissue.to_anndata(), tissue.molecules[::kept])
    assert found.table.isna().all(axis=None) and not found.extras


def test_molecules_that_belong_to_other_counts_give_no_score():
    molecules = TISSUE.molecules
    raw = stx.count_cells(molecules, TISSUE.cells)
    with stx.Work().active():
        found = stx.correct_spillover(raw, molecules.assign(cell_id=molecules["cell_id"] % 7 + 1))
    assert found.table["contamination"].isna().all()


def test_faint_evidence_of_genes_does_not_overrule_an_assignment_that_used_them():
    chance = np.r_[0.8, np.zeros(99)]
    assert spillover._with_doubt(chance, np.zeros(100))[0] == pytest.approx(0.8)
    assert 0.05 < spillover._with_doubt(chance, np.full(100, 0.05))[0] < 0.5


def test_pieces_are_small_and_within_one_cell_even_if_points_coincide():
    rng = np.random.default_rng(0)
    zyx, cell = np.r_[rng.random((500, 3)), np.full((9, 3), 5.0)], rng.integers(-1, 4, 509)
    cell[500:] = 7
    piece = cut_pieces(zyx, cell, 5)
    assert np.bincount(piece[:500]).max() <= 5 and np.bincount(piece).min() > 0
    assert (pd.Series(cell).groupby(piece).nunique() == 1).all()


def test_real_cells_lose_markers_of_other_types(real_data):
    with pytest.warns(UserWarning):
        vendor = stx.open_data(real_data / "tables/merscope-brain-mini").assignment
    found = stx.correct_spillover(vendor.cells, vendor.molecules).extras["counts"].cells

    def both(cells):
        return (cells[:, ["Slc17a7", "Aqp4"]].X.toarray() > 0).all(1).sum()

    assert both(found) < 0.8 * both(vendor.cells)
    assert found[:, "Slc17a7"].X.sum() > 0.85 * vendor.cells[:, "Slc17a7"].X.sum()
