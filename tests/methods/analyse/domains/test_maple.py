import numpy as np
import pandas as pd
import pytest
from domain_tissues import agreement, study
from scipy import stats
from scipy.special import logit, softmax

import napari_stx
from napari_stx.methods.analyse.domains.maple import abundance
from napari_stx.methods.analyse.domains.maple.design import read_design
from napari_stx.methods.analyse.domains.spruce.model import Design
from napari_stx.methods.analyse.prepare import prepare
from napari_stx.model.errors import InputError
from napari_stx.model.work import Work


def two_groups(*sizes):
    matrix = np.column_stack([np.ones(sum(sizes)), np.repeat([-0.5, 0.5], sizes)])
    return Design([""] * sum(sizes), matrix, ["intercept", "group"], np.ones(2), 1)


def test_a_planted_change_is_found():
    cells = study(4, change=1.2, cells=500)
    with Work().active() as work:
        result = napari_stx.maple(cells, n_domains=4, covariates="Group", iterations=200)
    assert agreement(result, cells.obs["region"]) > 0.8
    grown = result.table["domain"][cells.obs["region"] == 0].mode()[0]
    row = result.extras["abundance"].table.set_index("domain").loc[f"Domain {grown}"]
    assert row["effect"] == "Group: treated against control"
    assert row["changed"] and 0 < row["low"] < 1.2 < row["high"]
    assert work.measured["changes_found"] >= 1
    assert result.describe().startswith("4 domains among 4,000 cells; ")
    assert f"Domain {grown} up" in result.describe()
    for extra in result.extras.values():
        roles = extra.roles
        named = {
            *roles.groups,
            *(roles.interval or ()),
            roles.value,
            roles.facet,
            roles.significant,
        }
        assert named - {""} <= set(extra.table)
        for column in roles.groups:
            labels = extra.table[column].str.removeprefix(roles.group_prefix)
            assert set(labels) - {""} == set(result.table["domain"])
    shares = result.extras["shares"].table.pivot(index="first", columns="second")["statistic"]
    counted = pd.crosstab(cells.obs["sample"], result.table["domain"], normalize="index")
    np.testing.assert_allclose(shares, counted, atol=0.02)


@pytest.mark.parametrize(
    ("sizes", "spreads", "most"),
    [((2, 2), (1, 1), 0.06), ((4, 4), (1, 1), 0.06), ((8, 3), (1, 3), 0.1)],
)
def test_null_designs_whose_samples_vary(sizes, spreads, most, monkeypatch):
    monkeypatch.setattr(abundance, "_DRAWS", 4000)
    rng, found = np.random.default_rng(0), []
    for _ in range(200):
        odds = rng.normal(0, np.outer(np.repeat(spreads, sizes), [0.4, 0.2, 0.2, 0.1, 0.1]))
        cells = rng.multinomial(5000, softmax(odds, axis=1)).T[None]
        changes = abundance.differential_abundance(cells, two_groups(*sizes), rng)
        found.append(changes.table["changed"].any())
    assert np.mean(found) <= most


def test_an_absent_domain_is_no_rarer_in_larger_sections():
    cells = np.outer([5, 3, 2, 0], np.repeat([100, 2000], 6))
    cells[3, 0] = 20
    rng = np.random.default_rng(0)
    changes = abundance.differential_abundance(cells[None], two_groups(6, 6), rng)
    assert not changes.table["changed"].any()


def test_a_paired_design_tests_only_the_treatment():
    cells = study(4, cells=30)
    cells.obs["patient"] = cells.obs["sample"].str[1].astype(int) % 4
    design, rng = read_design(prepare(cells), "", "group", "patient"), np.random.default_rng(0)
    odds = np.tile([-2, -1, 0.5, 2], 2) + np.repeat([0, 0.5], 4) + rng.normal(0, 0.05, 8)
    counts = 1e6 * softmax([odds, 0 * odds], axis=0)
    table = abundance.differential_abundance(counts[None], design, rng).table
    assert list(table["effect"]) == ["group: treated against control"] * 2
    expected = stats.ttest_rel(odds[4:], odds[:4]).confidence_interval()
    np.testing.assert_allclose(table.loc[0, ["low", "high"]].to_numpy(float), expected, atol=0.01)


def test_with_two_certain_domains_the_interval_is_students():
    first = np.array([300, 380, 420, 500, 610, 540]) * 100
    cells = np.array([[first, 100_000 - first]])
    table = abundance.differential_abundance(
        cells, two_groups(3, 3), np.random.default_rng(0)
    ).table
    odds = logit(first / 100_000)
    expected = stats.ttest_ind(odds[3:], odds[:3]).confidence_interval()
    np.testing.assert_allclose(table.loc[0, ["low", "high"]].to_numpy(float), expected, atol=0.02)


@pytest.fixture(scope="module")
def four():
    cells = study(2, cells=60)
    cells.obs["age"] = cells.obs["sample"].map({"m1": 10, "m2": 30, "m3": 20, "m4": 50})
    cells.obs["dose"] = cells.obs["age"].replace(10, -np.inf)
    cells.obs["batch"], cells.obs["lab"] = cells.obs["group"].str[0], "one"
    return cells


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({}, "no groups or covariates"),
        ({"groups": "m1=a, m2=a, m3=a, m4=b"}, "only one sample has the group b"),
        ({"covariates": "lab"}, "the same lab"),
        ({"covariates": "group, batch"}, "cannot tell group from batch"),
        ({"covariates": "group, age, batch"}, "too few"),
    ],
)
def test_a_design_that_cannot_support_a_comparison_says_so(four, options, reason):
    with Work().active() as work:
        result = napari_stx.maple(four, n_domains=2, iterations=20, **options)
    assert reason in work.checks[0].message and work.checks[0].name == "replicates"
    assert "abundance" not in result.extras and "shares" in result.extras


def test_a_scrap_of_tissue_is_no_replicate(four):
    assert "m1 has under 20 cells" in read_design(prepare(four[55:]), "", "group").obstacle


def test_designs_are_read_as_typed(four):
    design = read_design(prepare(four), "M1=KO; m2 = ko, m3=WT, m4=wt", "age")
    assert design.terms == ["intercept", "group: KO against WT", "age, per unit"]
    np.testing.assert_allclose(np.diff(design.matrix * design.units, axis=0)[1], [0, -1, -10])
    for groups, covariates, cause in [
        ("m1=a, m2=a, m3=b", "", "m4 has no group"),
        ("m9=a", "", "no label 'm9'"),
        ("", "cell_type", "varies within"),
        ("", "dose", "m1 has no dose"),
        ("", "sex", "no column 'sex'"),
    ]:
        with pytest.raises(InputError, match=cause):
            read_design(prepare(four), groups, covariates)


def test_groups_and_covariates_may_be_a_dict_and_a_list(four):
    groups = {"m1": "a", "m2": "a", "m3": "b", "m4": "b"}
    assert read_design(prepare(four), groups, []).terms == ["intercept", "group: b against a"]
    assert read_design(prepare(four), {}, ["group"]).tested == 1
