import anndata
import numpy as np
import pandas as pd
import pytest

import napari_stx as stx
from napari_stx.model.checks import CheckFailed

RNG = np.random.default_rng(0)


def cells(tissues, spaced=True, side=22):
    """Jittered lattices, each turned at random, or points with no spacing at all."""
    parts = []
    for _ in range(tissues):
        xy = np.argwhere(np.ones((side, side))) - side / 2 + RNG.uniform(-0.2, 0.2, (side**2, 2))
        turned = (xy @ [1, 1j]) * np.exp(1j * RNG.uniform(0, 6)) + RNG.random()
        parts.append(np.c_[turned.real, turned.imag] if spaced else RNG.uniform(0, side, xy.shape))
    return 12 * np.concatenate(parts), np.repeat(np.arange(tissues), side**2)


def opened(folder, xy, obs, shuffle=True, counts=None, **options):
    order = RNG.permutation(len(xy)) if shuffle else np.arange(len(xy))
    obs = pd.DataFrame(obs, [f"c{i}" for i in range(len(xy))])
    counts = RNG.poisson(2, (len(xy), 8)).astype("f4") if counts is None else counts
    anndata.AnnData(counts, obs, obsm={"spatial": xy})[order].copy().write_h5ad(folder / "a.h5ad")
    with stx.Work().active():
        return stx.open_data(folder / "a.h5ad", **options).assignment.cells[obs.index]


def same_groups(first, second):
    return (pd.factorize(np.asarray(first))[0] == pd.factorize(np.asarray(second))[0]).all()


@pytest.mark.parametrize(
    "columns",
    [
        lambda t: {"foo": t},
        lambda t: {"foo": t * 0.05 - 0.29, "sample": "all"},
        lambda t: {"foo": t, "sample": t // 3},
        lambda t: {"foo": t // 3, "bar": t % 3},
        lambda t: {"coarse": t // 2, "cluster": t},
    ],
)
def test_tissues_are_found_whatever_tells_them_apart(tmp_path, columns):
    xy, tissue = cells(9)
    obs = columns(tissue) | {"coin": RNG.integers(2, size=len(xy))}
    found = opened(tmp_path, xy, obs).obs
    assert same_groups(found["sample"], tissue)
    assert set(obs) <= set(found) and ("original_sample" in found) == ("sample" in obs)


def test_labels_within_one_tissue_are_not_samples(tmp_path):
    xy, _ = cells(1, side=50)
    obs = {name: RNG.integers(4, size=len(xy)) for name in ("batch", "mouse", "type")}
    obs |= {"fov": (xy // 150) @ [1, 100], "row": np.arange(len(xy)) // 50}
    assert "sample" not in opened(tmp_path, xy, obs, shuffle=False).obs


def test_names_break_a_tie_and_without_one_it_stops(tmp_path):
    xy, tissue = cells(2, spaced=False)
    assert same_groups(opened(tmp_path, xy, {"imageid": tissue}, False).obs["sample"], tissue)
    assert "sample" not in opened(tmp_path, xy, {"cell_type": tissue}, False).obs
    with pytest.raises(CheckFailed, match="sample=foo") as stopped:
        opened(tmp_path, xy, {"foo": tissue}, False)
    mended = opened(tmp_path, xy, {"foo": tissue}, False, **stopped.value.check.remedy.parameters)
    assert same_groups(mended.obs["sample"], tissue)
    assert "sample" not in opened(tmp_path, xy, {"foo": tissue}, False, columns="sample=").obs


@pytest.mark.parametrize("name", ["foo", "fov"])
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_molecules_of_two_tissues_keep_their_own_cells(tmp_path, name, suffix):
    parts = [stx.simulate.tissue(200, seed=seed).molecules for seed in (0, 1)]
    table = pd.concat(
        m[["x", "y", "gene", "cell_id"]].assign(**{name: i}) for i, m in enumerate(parts)
    )
    table["plane"] = RNG.integers(5, size=len(table))
    getattr(table, f"to_{suffix}")(tmp_path / f"m.{suffix}", index=False)
    with stx.Work().active():
        made = stx.open_data(tmp_path / f"m.{suffix}").assignment
    assert made.cells.n_obs == 400 and same_groups(made.molecules["sample"], table[name])


def test_labels_of_molecules_in_one_tissue_are_not_samples(tmp_path):
    table = stx.simulate.tissue(200).molecules[["x", "y", "gene", "cell_id"]]
    ids = table.pop("cell_id")
    table = table.assign(a=ids % 4, b=ids > 0, c=ids, d=RNG.integers(3, size=len(ids)))
    for column in "abcd":
        table.sort_values(column).to_csv(tmp_path / "m.csv", index=False)
        assert "sample" not in stx.open_data(tmp_path / "m.csv").molecules


def test_the_nuclear_molecules_of_a_thick_sample_are_no_tissue(tmp_path):
    owner = np.repeat(np.arange(150), 200)
    offset = RNG.normal(0, 3, (len(owner), 3))
    x, y = (RNG.uniform(0, 150, (150, 2))[owner] + offset[:, :2]).T
    table = {"x": x, "y": y, "gene": owner % 5 * 3 + RNG.integers(6, size=len(x))}
    pd.DataFrame(table).assign(a=np.linalg.norm(offset, axis=1) < 4).to_csv(tmp_path / "m.csv")
    assert "sample" not in stx.open_data(tmp_path / "m.csv").molecules


def test_real_mice_under_another_name(tmp_path, real_data):
    data = anndata.read_h5ad(real_data / "tables/starmap-mpfc/starmap_mpfc.h5ad")
    obs = {f"v{i}": values.to_numpy() for i, (_, values) in enumerate(data.obs.items())}
    found = opened(tmp_path, data.obsm["spatial"], obs, counts=data.X)
    assert same_groups(found.obs["sample"], data.obs["sample"])


def test_a_real_flag_for_noise_is_no_sample(real_data):
    assert (
        "sample"
        not in stx.open_data(real_data / "tables/starmap-organoid-3d/spots_all.csv").molecules
    )


def test_names_that_look_alike_are_one_sample(tmp_path):
    names = ["mouse 1", "mouse\xa01", " mouse  1", "mouse 1\u200b"]
    assert set(opened(tmp_path, cells(1, side=2)[0], {"sample": names}).obs["sample"]) == {
        "mouse 1"
    }
    pd.DataFrame({"x": 1, "y": 1, "gene": "A", "sample": names}).to_csv(tmp_path / "m.csv")
    assert set(stx.open_data(tmp_path / "m.csv").molecules["sample"]) == {"mouse 1"}


@pytest.mark.parametrize("factor", [1e3, 1e-3])
def test_impossible_units_stop_with_a_remedy_that_mends(tmp_path, factor):
    xy, _ = cells(1)
    with pytest.raises(CheckFailed, match="--pixel-size") as stopped:
        opened(tmp_path, xy, {}, pixel_size_um=factor)
    mended = opened(tmp_path, xy, {}, **stopped.value.check.remedy.parameters)
    np.testing.assert_allclose(mended.obsm["spatial"], xy)
    table = stx.simulate.tissue(20).molecules
    stated = pd.DataFrame({"x_um": table["x"] * factor, "y_um": table["y"] * factor, "gene": "A"})
    stated.to_csv(tmp_path / "m.csv")
    with pytest.raises(CheckFailed) as stopped:
        stx.open_data(tmp_path / "m.csv")
    found = stx.open_data(tmp_path / "m.csv", **stopped.value.check.remedy.parameters).molecules
    np.testing.assert_allclose(found["x"], table["x"])


def test_missing_counts_stay_missing(tmp_path):
    counts = np.array([[1, np.nan], [2, 3], [0, np.nan], [4, 1]], "f4")
    np.testing.assert_array_equal(
        opened(tmp_path, cells(1, side=2)[0], {}, counts=counts).X, counts
    )
    (folder := tmp_path / "tables").mkdir()
    (folder / "counts.csv").write_text("cell,A,B,C\na,1,NA,1\nb,2,,1\nc,0,NaN,\nA remark\n")
    (folder / "places.csv").write_text("cell,x,y\na,0,0\nb,1,1\nc,2,0\n")
    with stx.Work().active() as work:
        found = stx.open_data(folder).assignment.cells.to_df()
    assert found.isna().sum().to_dict() == {"A": 0, "B": 3, "C": 1}
    assert work.checks[-1].outcome == "not measured"


def test_logs_are_undone_and_scores_stop(tmp_path):
    xy, _ = cells(1, side=6)
    counts = RNG.poisson(1.5, (36, 40)).astype("f4")
    logs = np.log1p(counts / counts.sum(1, keepdims=True) * 1e4)
    np.testing.assert_array_equal(opened(tmp_path, xy, {}, counts=logs).X.toarray(), counts)
    with pytest.raises(CheckFailed, match="logs or scores"):
        opened(tmp_path, xy, {}, counts=logs - logs.mean(0))


@pytest.mark.parametrize("name", ["genotype", "tissue_type", "sample_label", "mouse"])
def test_tissues_may_differ_in_their_genes(tmp_path, name):
    xy, tissue = cells(2)
    counts = RNG.poisson(4 * np.eye(2)[tissue].repeat(4, 1)).astype("f4")
    assert same_groups(opened(tmp_path, xy, {name: tissue}, counts=counts).obs["sample"], tissue)


def test_molecules_of_tissues_with_their_own_panels(tmp_path):
    parts = [stx.simulate.tissue(100, seed=seed).molecules[["x", "y", "gene"]] for seed in (0, 1)]
    table = pd.concat(
        m.assign(gene=m["gene"].astype(str) + k, mouse=k) for k, m in zip("ab", parts, strict=True)
    )
    table.to_csv(tmp_path / "m.csv", index=False)
    with stx.Work().active():
        assert same_groups(stx.open_data(tmp_path / "m.csv").molecules["sample"], table["mouse"])


def test_tissues_that_no_column_tells_apart(tmp_path):
    xy, tissue = cells(3)
    names = pd.DataFrame(index=[f"c{i}-{t}" for i, t in enumerate(tissue)])
    data = anndata.AnnData(np.ones((len(xy), 2), "f4"), names, obsm={"spatial": xy})
    data.write_h5ad(tmp_path / "joined.h5ad")
    with stx.Work().active():
        found = stx.open_data(tmp_path / "joined.h5ad").assignment.cells
    assert same_groups(found.obs["sample"], tissue)
    lattices = np.tile(xy[tissue == 0], (3, 1))
    assert same_groups(opened(tmp_path, lattices, {}, False).obs["sample"], tissue)
    with pytest.raises(CheckFailed, match="blocks of rows"):
        opened(tmp_path, xy, {}, False)


def test_beads_sorted_by_a_state_are_one_tissue(tmp_path):
    xy, phase = cells(3, spaced=False)
    assert "sample" not in opened(tmp_path, xy, {"phase": phase}, False).obs
