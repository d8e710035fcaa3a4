"""Where genes were measured, and the counts that are missing elsewhere."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import shapely
from anndata import AnnData
from scipy import sparse

from napari_stx import simulate
from napari_stx.methods.decode.coverage import COVERAGE, coverage_map, with_missing_counts
from napari_stx.methods.decode.smfish.spots import find_spots
from napari_stx.model.results import flatten
from napari_stx.model.warp import Warp
from napari_stx.model.work import Work

RIGHT_HALF = np.array([[False, True]])


def without(images, rounds, mask=RIGHT_HALF):
    masks = {image: mask for image in images.signal if image.round in rounds}
    return replace(images, tiles=(replace(images.tiles[0], unmeasured=masks),))


def covered(images, codebook):
    with Work().active() as work:
        return flatten(COVERAGE, coverage_map(images, codebook)), work.checks[0]


def lacking(found):
    return set(found["coverage_missing_genes"].table["gene"]) if len(found) > 1 else set()


def cells_at(x, genes):
    counts = sparse.csr_matrix(np.arange(len(x) * len(genes)).reshape(len(x), -1) % 3)
    obs = pd.DataFrame({"cell_id": np.arange(len(x)) + 1}, index=list(map(str, x)))
    spatial = np.c_[x, np.full(len(x), 10.0)]
    cells = AnnData(counts, obs, pd.DataFrame(index=list(genes)), obsm={"spatial": spatial})
    return cells, pd.Series(shapely.buffer(shapely.points(spatial), 3), obs["cell_id"].to_numpy())


def test_counts_are_missing_where_a_round_is():
    sample = simulate.experiment(128, code="smfish")
    images, names = without(sample.aligned, ["2"]), np.array(sample.codebook.names)
    lost = sample.codebook.codes[:, 1].any(1)
    calls = find_spots(images, sample.codebook)
    assert calls.loc[calls["gene"].isin(names[lost]), "x"].max() < 12.8
    found, check = covered(images, sample.codebook)
    assert lacking(found) == set(names[lost])
    assert check.outcome == "not measured"
    assert "50%" in check.message
    cells, outlines = cells_at([5.0, 10.0, 12.0, 20.0], names)
    marked = with_missing_counts(cells, outlines, found)
    assert sparse.issparse(marked.X)
    assert marked.X.dtype == np.float32
    expected = np.where(np.outer([0, 0, 1, 1], lost), np.nan, cells.X.toarray())
    np.testing.assert_array_equal(marked.X.toarray(), expected)
    assert marked.obs["measured_share"].tolist() == pytest.approx([1, 1, 0.65, 0], abs=0.1)
    assert np.isnan(with_missing_counts(cells, None, found).X.toarray()).any(1).tolist() == [
        0,
        0,
        0,
        1,
    ]
    assert cells.X.dtype.kind == "i"


def test_the_rim_that_drift_leaves_is_no_loss_but_a_far_move_is():
    sample = simulate.experiment(128, code="smfish", drift_px=10)
    found, check = covered(sample.aligned, sample.codebook)
    assert found[COVERAGE].classes == ("All genes",)
    assert check.outcome == "passed"
    cells, outlines = cells_at([1.0, 25.0], sample.codebook.names)
    assert with_missing_counts(cells, outlines, found) is cells
    far = {sample.images.signal[-1]: Warp(np.array([[1, 0, 0], [0, 1, 48.0]]))}
    moved = replace(sample.images, tiles=(replace(sample.images.tiles[0], warps=far),))
    classes = covered(moved, None)[0][COVERAGE].raster.data
    assert (classes[:, :10] == 1).all()
    assert (classes[:, 10:] == 2).all()


@pytest.mark.parametrize(("rounds", "lost"), [(["2"], 0), (["2", "3"], 40)])
def test_barcodes_are_measured_while_enough_rounds_are_left(rounds, lost):
    sample = simulate.experiment(64, rounds=5)
    assert len(lacking(covered(without(sample.images, rounds), sample.codebook)[0])) == lost


def test_an_excluded_image_is_missing_unless_a_neighbour_overlaps():
    sample = simulate.experiment(128, code="smfish", tiles=(1, 2), overlap=0.25)
    first, second = sample.images.tiles
    stacks = {i: s for i, s in second.stacks.items() if i != sample.images.signal[0]}
    images = replace(sample.images, tiles=(first, replace(second, stacks=stacks)))
    found, _ = covered(images, sample.codebook)
    assert len(lacking(found)) == 1
    assert found[COVERAGE].raster.data[8].tolist() == [1] * 16 + [2] * 12
