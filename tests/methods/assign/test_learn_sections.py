"""`learn_cells` on sections: cells in depth, cells with no nucleus, neuropil and a cell stain."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
from assignments import check, discs, share_inside, share_right
from cell_stains import culture, tissue
from scipy.spatial import KDTree

import napari_stx as stx
from napari_stx.methods.assign.learn import slide
from napari_stx.model.labels import flatten

DEPTH, PIXEL, PLANE, TYPES, GENES = 9, 0.5, 1.5, 6, 60


@cache
def section(seed=0, side=80, density=0.25, marked=10):
    """A slab cut from balls with wavy surfaces: molecules with true ids, and the nuclei."""
    rng = np.random.default_rng(seed)
    centres = np.mgrid[-6:18:12, 5:side:12, 5:side:12].reshape(3, -1).T.astype(float)
    centres[:, 0] += np.tile(rng.uniform(0, 12, len(centres) // 2), 2) - 3
    centres += rng.uniform(-2, 2, centres.shape)
    kind = rng.integers(TYPES, size=len(centres))
    zyx = rng.uniform(0, (DEPTH, side, side), (int(density * DEPTH * side**2), 3))
    bent = zyx + 0.8 * np.sin(zyx[:, [1, 2, 0]] / 2)
    depth = np.linalg.norm(bent[:, None] - centres, axis=2) / np.linspace(5, 7.5, TYPES)[kind]
    true = (depth.argmin(1) + 1) * (depth.min(1) < 1)
    nuclear = KDTree(centres).query(zyx)[0] < 3.3
    shares = rng.lognormal(0, 0.07 * marked, (TYPES + 1, GENES))
    shares[np.arange(GENES) % TYPES, np.arange(GENES)] *= marked
    shares = shares[np.r_[TYPES, kind][true]]
    shares[nuclear] *= rng.lognormal(0, 0.8, GENES)
    gene = (rng.random((len(zyx), 1)) * shares.sum(1, keepdims=True) > shares.cumsum(1)).sum(1)
    table = pd.DataFrame(zyx, columns=list("zyx")).assign(gene=[f"g{g}" for g in gene], true=true)
    shape = (7, int(side / PIXEL), int(side / PIXEL))
    voxels = np.indices(shape).reshape(3, -1).T * (PLANE, PIXEL, PIXEL)
    distance, nearest = KDTree(centres).query(voxels, distance_upper_bound=3.3)
    nuclei = stx.Raster(np.where(distance < 4, nearest + 1, 0).reshape(shape), PIXEL, PLANE)
    return table[(true > 0) | (rng.random(len(true)) < 0.15)].reset_index(drop=True), nuclei


def without_a_fifth(nuclei):
    gone = np.unique(nuclei.data)[1::5]
    return replace(nuclei, data=np.where(np.isin(nuclei.data, gone), 0, nuclei.data)), gone


def is_right(table):
    """Whether each molecule is in its own cell, or rightly in none. Cells pair one to one."""
    shared = table.query("cell_id > 0 and true > 0").value_counts(["cell_id", "true"]).reset_index()
    partner = shared.drop_duplicates("cell_id").drop_duplicates("true").set_index("cell_id")["true"]
    return table["cell_id"].map({0: 0, **partner}) == table["true"]


def test_cells_whose_nucleus_is_outside_are_found_and_neuropil_is_left_out():
    molecules, nuclei = section()
    result = stx.learn_cells(molecules, nuclei)
    check(result, molecules)
    table, obs = result.molecules, result.cells.obs
    right, outside = is_right(table), ~table["true"].isin(np.unique(nuclei.data))
    assert share_right(result, molecules["true"]) > 0.93
    assert right[outside].mean() > 0.65 and right[table["true"] == 0].mean() > 0.65
    assert (obs["has_nucleus"] == obs["cell_id"].isin(np.unique(nuclei.data))).all()
    assert share_inside(result)[0] > 0.8
    only_seeded = stx.learn_cells(molecules, nuclei, without_nuclei=False).cells
    assert only_seeded.n_obs == obs["has_nucleus"].sum() < len(obs)


@pytest.mark.parametrize("removed", [False, True], ids=["all nuclei", "a fifth removed"])
def test_probabilities_are_calibrated(removed):
    tables = []
    for seed in range(3):
        molecules, nuclei = section(seed)
        fewer, gone = without_a_fifth(nuclei)
        table = stx.learn_cells(molecules, fewer if removed else nuclei).molecules
        tables.append(table.assign(right=is_right(table), gone=table["true"].isin(gone)))
    table = pd.concat(tables, ignore_index=True)
    chance = table["cell_probability"]
    for groups in (np.digitize(chance, [0.6, 0.8, 0.9, 0.97]), table["cell_id"] > 0):
        assert (table["right"] - chance).groupby(groups).mean().between(-0.1, 0.1).all()
    assert abs((table["right"] - chance)[chance > 0.8].mean()) < 0.02
    surely_wrong = ~table["right"] & (table["cell_id"] > 0) & (chance > 0.9)
    assert surely_wrong[table["gone"]].mean() < 0.1


def test_depth_keeps_stacked_cells_apart_under_a_flat_mask():
    molecules, nuclei = section()
    flat = stx.Raster(flatten(nuclei.data), PIXEL)
    molecules = molecules.assign(z=molecules["z"].mask(molecules.index == 0))
    deep, projected = (stx.learn_cells(one, flat) for one in (molecules, molecules.assign(z=0.0)))
    check(deep, molecules)
    right = share_right(deep, molecules["true"])
    assert right > 0.88 and right > share_right(projected, molecules["true"]) + 0.08
    # Positions stay in the masks' plane: z may be in any unit, and other samples may have none.
    assert deep.cells.obsm["spatial"].shape[1] == projected.cells.obsm["spatial"].shape[1] == 2


@pytest.mark.parametrize("z", [lambda m: m.z * 1000, lambda m: m.z + m.x / 4], ids=["nm", "tilted"])
def test_depth_under_a_flat_mask_may_be_tilted_or_in_another_unit(z):
    molecules, nuclei = section()
    result = stx.learn_cells(molecules.assign(z=z), stx.Raster(flatten(nuclei.data), PIXEL))
    assert share_right(result, molecules["true"]) > 0.85


def test_a_cell_with_no_nucleus_is_not_doubled_on_a_seam(monkeypatch):
    parts = [section(density=0.12)] * 4
    molecules = pd.concat(
        [
            m.assign(x=m.x + 80 * i, true=(m.true + 1000 * i) * (m.true > 0))
            for i, (m, _) in enumerate(parts)
        ],
        ignore_index=True,
    )
    fewer = without_a_fifth(parts[0][1])[0]
    labels = np.dstack([(fewer.data + 1000 * i) * (fewer.data > 0) for i in range(4)])
    nuclei = replace(fewer, data=labels)
    whole = stx.learn_cells(molecules, nuclei)
    monkeypatch.setattr(slide, "_PATCH_MOLECULES", len(molecules) // 2)
    results = []
    for workers in (1, 2):
        with stx.Work(workers=workers).active():
            results.append(stx.learn_cells(molecules, nuclei))
    pd.testing.assert_frame_equal(*(result.molecules for result in results))
    assert not results[0].molecules["cell_probability"].equals(whole.molecules["cell_probability"])
    seam = (molecules["x"] - molecules["x"].median()).abs() < 15
    born = seam & (whole.molecules["cell_id"] > labels.max())
    assert born.sum() > 100
    right = (is_right(one.molecules)[born].mean() for one in (results[0], whole))
    assert next(right) > next(right) - 0.05


def test_what_needs_a_nucleus_is_not_measured_in_a_cell_with_none():
    molecules, nuclei = section()
    result = stx.learn_cells(molecules, stx.Raster(flatten(nuclei.data), PIXEL))
    table = stx.measure_cells(result.cells, result.molecules, result.masks).table
    has = result.cells.obs["has_nucleus"].to_numpy()
    assert table["nuclear_share"][~has].isna().all() and (~has).sum() > 5
    assert table["nucleus_area_um2"][has].notna().all() and not (table["area_um2"] == 0).any()


@pytest.mark.parametrize("genes", [1, 3, 40])
def test_the_lobes_of_cultured_cells_are_no_cells(genes):
    cells, nuclei, _, _ = culture(2)
    rng = np.random.default_rng(0)
    yx = rng.uniform(0, 511, (60_000, 2))
    true = cells[*np.rint(yx).astype(int).T]
    kept = (true > 0) | (rng.random(len(yx)) < 0.02)
    molecules = pd.DataFrame(yx[kept], columns=["y", "x"])
    result = stx.learn_cells(molecules.assign(gene=rng.integers(genes, size=kept.sum())), nuclei)
    assert result.cells.obs["has_nucleus"].all()
    assert share_right(result, true[kept]) > 0.9


def sheet(types, step, radius):
    """Flat cells with a radius for each direction, and their nuclei's centres."""
    rng = np.random.default_rng(0)
    centres = (np.indices((9, 9)).reshape(2, -1).T + 0.5) * step + rng.uniform(-1.5, 1.5, (81, 2))
    yx = rng.uniform(0, 9 * step - 1, (60_000, 2))
    distance, cell = KDTree(centres).query(yx)
    inside = distance < radius(np.arctan2(*(yx - centres[cell]).T) + cell)
    gene = np.where(rng.random(len(yx)) < 0.5, cell * 7 // 5 % types, rng.integers(4, size=len(yx)))
    gene = gene * 5 + rng.integers(5, size=len(yx))
    molecules = pd.DataFrame(yx, columns=["y", "x"]).assign(gene=gene, true=(cell + 1) * inside)
    return molecules[inside | (rng.random(len(yx)) < 0.01)], centres


def test_the_arms_of_typed_cells_are_no_cells():
    molecules, centres = sheet(4, 36, lambda angle: 9 + 9 * (np.sin(3 * angle) > 0.3))
    result = stx.learn_cells(molecules, discs(centres, 4, (324, 324)))
    assert (~result.cells.obs["has_nucleus"]).sum() <= 2
    assert share_right(result, molecules["true"]) > 0.92


def test_a_cell_whose_nucleus_was_missed_is_found_among_cells_of_one_type():
    molecules, centres = sheet(1, 18, lambda angle: 9)
    result = stx.learn_cells(molecules, discs(np.delete(centres, np.s_[::7], 0), 4, (162, 162)))
    assert 9 <= (~result.cells.obs["has_nucleus"]).sum() <= 12
    assert share_right(result, molecules["true"]) > 0.9


def test_types_that_stacked_cells_blur_at_first_still_allow_cells_with_no_nucleus():
    molecules, nuclei = section(marked=4)
    result = stx.learn_cells(molecules, replace(nuclei, data=nuclei.data[3]))
    assert (~result.cells.obs["has_nucleus"]).sum() > 20
    assert share_right(result, molecules["true"]) > 0.75


def test_neuropil_that_is_denser_on_one_side_stays_out_of_cells():
    rng = np.random.default_rng(0)
    centres = (np.indices((6, 6)).reshape(2, -1).T + 0.5) * 30
    yx = rng.uniform(0, 179, (30_000, 2))
    inside = KDTree(centres).query(yx)[0] < 8
    kept = inside | (rng.random(len(yx)) < np.where(yx[:, 1] < 90, 0.25, 0.02))
    molecules = pd.DataFrame(yx[kept], columns=["y", "x"])
    molecules["gene"] = rng.integers(20, size=len(molecules))
    result = stx.learn_cells(molecules, discs(centres, 4, (180, 180)))
    assert result.cells.n_obs == 36
    assert ((result.molecules["cell_id"] > 0) == inside[kept]).mean() > 0.93


@pytest.mark.parametrize("kind", ["membrane", "filling", "volume", "noise"])
def test_a_cell_stain_is_evidence(kind):
    cells, nuclear_stain, stain = tissue(0)
    rng = np.random.default_rng(0)
    nuclei = cells * (nuclear_stain > (nuclear_stain.min() + np.quantile(nuclear_stain, 0.95)) / 2)
    yx = rng.uniform(0, 319, (3000, 2))
    true = cells[*np.rint(yx).astype(int).T]
    kept = (true > 0) | (rng.random(len(yx)) < 0.3)
    markers = true % 4 * 5 + rng.integers(5, size=len(yx))
    gene = np.where(
        (true > 0) & (rng.random(len(yx)) < 0.5), markers, rng.integers(20, size=len(yx))
    )
    molecules = pd.DataFrame(yx, columns=["y", "x"]).assign(gene=gene, true=true)[kept]
    stain = {
        "membrane": stain,
        "filling": rng.poisson(20 + 30 * (cells > 0)),
        "volume": np.stack([stain] * 3),
        "noise": rng.poisson(20, cells.shape),
    }[kind]
    with stx.Work().active():
        plain, helped = (stx.learn_cells(molecules, nuclei, one).molecules for one in (None, stain))
    if kind == "noise":
        pd.testing.assert_frame_equal(plain, helped)
    else:
        assert (~is_right(helped)).sum() < 0.85 * (~is_right(plain)).sum()
