import numpy as np
import pandas as pd
import pytest
import shapely

from napari_stx import InputError
from napari_stx.methods.analyse.subcellular.localisation import localisation, subcellular


def discs(cells=40, genes=300, per_cell=400, seed=0, planted=0):
    """Round cells of radius 10 with nuclei of 4, whose molecules all crowd towards the centre."""
    rng = np.random.default_rng(seed)
    parts, abundance = [], np.geomspace(1, 30, genes)
    for cell in range(1, cells + 1):
        share = abundance * rng.gamma(2, size=genes)
        names = [f"g{i}" for i in rng.choice(genes, per_cell, p=share / share.sum())]
        reach = [rng.random(per_cell) ** 0.8 * 9.9, rng.uniform(0, 3.9, planted)]
        reach += [rng.uniform(9, 9.9, planted), rng.uniform(6, 7, planted)]
        angle = rng.uniform(0, 2 * np.pi, per_cell + 3 * planted)
        angle[per_cell + 2 * planted :] = rng.normal(cell, 0.1, planted)
        place = np.concatenate(reach) * np.exp(1j * angle) + 30 * cell
        names += list(np.repeat(["nuclear", "peripheral", "clustered"], planted))
        parts.append(
            pd.DataFrame({"x": place.real, "y": place.imag, "gene": names, "cell_id": cell})
        )
    centres = {cell: shapely.Point(30 * cell, 0) for cell in range(1, cells + 1)}
    shapes = (pd.Series({k: c.buffer(r) for k, c in centres.items()}) for r in (10, 4))
    return pd.concat(parts), *shapes


def test_about_five_percent_of_null_genes_pass():
    table = localisation(*discs(60, 600, 1500)).table
    rates = (table["pvalue"] < 0.05).groupby(table["group"]).mean()
    assert len(rates) == 3
    assert rates.between(0.02, 0.08).all()


def test_each_planted_gene_leads_its_own_test_and_no_other_gene_follows():
    table = localisation(*discs(20, 40, 200, planted=30)).table
    assert all(group == gene for group, gene in table.groupby("group")["gene"].first().items())
    called = table[table["qvalue"] < 0.01]
    assert not called["gene"].str.startswith("g").any()


def test_distances_equal_shapelys_with_holes_parts_and_a_missing_nucleus():
    ring = shapely.Point(0, 0).buffer(10) - shapely.Point(5, 0).buffer(2)
    outlines = pd.Series({"a": ring | shapely.box(12, 0, 15, 5), "b": shapely.box(-9, -9, 15, 9)})
    nuclei = pd.Series({"a": shapely.Point(-3, 0).buffer(3)})
    x, y = np.random.default_rng(0).uniform(-10, 15, (2, 200))
    molecules = pd.DataFrame({"x": x, "y": y, "gene": range(200), "cell_id": ["a", "b"] * 100})
    found = subcellular(molecules, outlines, nuclei).table
    found = found.set_index(found["gene"].astype(int)).sort_index()
    points, own = shapely.points(x, y), outlines[molecules["cell_id"]].to_numpy()
    depth = shapely.distance(points, shapely.boundary(own)) * shapely.contains(own, points)
    np.testing.assert_allclose(found["to_outline_um"], depth, atol=1e-5)
    to_nucleus = shapely.distance(points, nuclei["a"])[::2]
    np.testing.assert_allclose(found["to_nucleus_um"][::2], to_nucleus, atol=1e-5)
    np.testing.assert_array_equal(found["nuclear_share"][::2], to_nucleus == 0)
    assert found["nuclear_share"][1::2].isna().all()


def test_ripleys_l_is_the_radius_for_scattered_molecules_and_more_for_a_clump():
    rng = np.random.default_rng(0)
    x, y = np.hstack([rng.uniform(0, 10, (2, 1500)), rng.normal(5, 0.2, (2, 30))])
    genes = np.repeat(["even", "clump"], [1500, 30])
    molecules = pd.DataFrame({"x": x, "y": y, "gene": genes, "cell_id": 1})
    table = subcellular(molecules, pd.Series({1: shapely.box(0, 0, 10, 10)}), radius_um=2).table
    found = dict(zip(table["gene"], table["ripley_l_um"], strict=True))
    assert found == pytest.approx({"even": 2, "clump": (100 / np.pi) ** 0.5}, rel=0.02)


def test_controls_rejected_calls_and_strays_do_not_count():
    molecules = pd.DataFrame(
        {
            "x": 1.0,
            "y": 1.0,
            "gene": ["a", "Blank-1", "a", "a"],
            "rejected": ["", "", "dim", ""],
            "cell_id": [1, 1, 1, 0],
        }
    )
    outlines = pd.Series({1: shapely.box(0, 0, 3, 3)})
    table = subcellular(molecules, outlines).table
    assert table[["gene", "molecules"]].to_numpy().tolist() == [["a", 1]]
    assert set(localisation(molecules, outlines).table["group"]) == {"peripheral", "clustered"}
    for method in (subcellular, localisation):
        assert method(molecules[:0], outlines).table.empty
        assert not method(molecules, outlines[:0]).table.get("pvalue", pd.Series()).notna().any()
        with pytest.raises(InputError, match="assign them"):
            method(molecules.drop(columns="cell_id"), outlines)
        with pytest.raises(InputError, match="index the outlines"):
            method(molecules, outlines.set_axis(["1"]))


@pytest.mark.parametrize(("name", "share"), [("merfish", 0.252), ("seqfish", 0.127)])
def test_nuclear_shares_match_bentos(real_data, name, share):
    folder = real_data / "tables/bento-subcellular"
    molecules = pd.read_csv(folder / f"{name}_molecules.csv.gz").rename(columns={"cell": "cell_id"})
    shapes = pd.read_csv(folder / f"{name}_outlines_wkt.csv.gz", index_col=0).map(shapely.from_wkt)
    table = subcellular(molecules, shapes["cell_shape"], shapes["nucleus_shape"]).table
    flagged = molecules["nucleus"].astype(str) != "-1"
    expected = flagged.groupby([molecules["gene"], molecules["cell_id"]]).mean()
    found = table.astype({"gene": str}).set_index(["gene", "cell_id"])["nuclear_share"]
    assert np.average(found, weights=table["molecules"]) == pytest.approx(share, abs=0.002)
    np.testing.assert_allclose(found, expected[found.index], atol=1e-9)
