"""What every method for domains does, and how well the default does it."""

import anndata
import numpy as np
import pandas as pd
import pytest
from domain_tissues import agreement, from_spruce, regions_of_types
from gene_tissues import as_cells, null_cells
from sklearn.decomposition import PCA
from sklearn.preprocessing import scale

import napari_stx
from napari_stx.methods.analyse.domains import search
from napari_stx.methods.analyse.prepare import prepare
from napari_stx.model.errors import Cancelled, InputError
from napari_stx.model.work import Work

SHORT = {"iterations": 60}
METHODS = {"find_domains": {}, "hmrf": {}, "lisaclust": {}}
METHODS |= {"bayesspace": SHORT, "spruce": SHORT, "maple": SHORT}
every_method = pytest.mark.parametrize("name", METHODS)


def run(name, cells, **options):
    with Work(workers=options.pop("workers", 1)).active() as work:
        return getattr(napari_stx, name)(cells, **METHODS[name] | options), work


@pytest.fixture(scope="module")
def three():
    return regions_of_types(1500, 3, "patches", own_types=0.3)


@every_method
def test_regions_that_mix_types_are_found_and_described(name, three):
    result, _ = run(name, three, n_domains=3)
    assert agreement(result, three.obs["region"]) > 0.8
    domains = result.table["domain"]
    assert list(domains.value_counts().index) == ["1", "2", "3"]
    assert set(result.extras["markers"].table["group"]) == {"1", "2", "3"}
    make_up = result.extras["cell_types"].table.pivot(index="first", columns="second")
    expected = pd.crosstab(domains, three.obs["cell_type"], normalize="index")
    np.testing.assert_allclose(make_up["statistic"][expected.columns], expected)
    if name != "lisaclust":
        doubt = result.extras["uncertainty"].table["uncertainty"]
        wrong = domains != domains.groupby(three.obs["region"]).transform(lambda x: x.mode()[0])
        assert doubt[wrong].mean() > 3 * doubt[~wrong].mean()


@every_method
def test_the_number_of_domains_is_chosen(name, three):
    assert run(name, three)[1].measured["n_domains"] == 3


@pytest.mark.parametrize("shape", [(2000, 100), (400, 1500)])
def test_a_tissue_with_no_regions_is_one_domain(shape):
    assert run("find_domains", null_cells(*shape))[1].measured["n_domains"] == 1


@pytest.mark.parametrize("form", ["z-scores", "components"])
def test_single_cells_with_few_continuous_columns_are_averaged_too(form, three):
    values = prepare(three).dense()
    values = scale(values[:, :20]) if form == "z-scores" else PCA(8).fit_transform(values)
    result, work = run("hmrf", as_cells(values, three.obsm["spatial"]), n_domains=3)
    assert work.measured["averaging"] and agreement(result, three.obs["region"]) > 0.75


@pytest.mark.parametrize(("weights", "options"), [(20, {}), (3, {"averaging": 0})])
def test_features_of_scattered_spots_are_used_as_they_are(weights, options):
    """With weak weights the labels interleave, and are kept only on request."""
    cells = from_spruce(30, 30, weights=weights, apart=1)[0]
    cells.obsm["spatial"] += np.random.default_rng(0).normal(0, 25, (900, 2))
    result, work = run("bayesspace", cells, n_domains=4, **options)
    assert (work.measured["averaging"], work.measured["n_features"]) == (0, 16)
    assert agreement(result, cells.obs["region"]) > 0.7


def test_features_of_as_many_types_as_regions_are_averaged():
    rng = np.random.default_rng(0)
    places = rng.random((1500, 2))
    region = places[:, 0] > 0.5
    kind = rng.random(1500) < np.where(region, 0.68, 0.32)
    cells = as_cells(rng.normal(size=(1500, 3)) + 5 * kind[:, None], places * 400, region=region)
    result, work = run("hmrf", cells, n_domains=2)
    assert [check.name for check in work.checks] == ["interleaved_features"]
    assert agreement(result, cells.obs["region"]) > 0.6


@every_method
def test_the_seed_fixes_the_result_and_workers_do_not_change_it(name, three):
    first, second = (run(name, three[:400], n_domains=4, workers=n)[0] for n in (1, 2))
    pd.testing.assert_frame_equal(first.table, second.table)


@every_method
def test_awkward_tissues(name):
    cells = regions_of_types(120, 2, "layers", genes=12)
    cells.obs["sample"] = ["lone", "pair", "pair", *["rest"] * 117]
    cells.obsm["spatial"][10:20] = cells.obsm["spatial"][10]
    cells.obsm["spatial"][20:30] += 1e4
    cells.obsm["spatial"][30] = np.nan
    cells.X = cells.X.toarray() * (np.arange(12) > 0)
    for count in (1, 2, 20, None):
        result, work = run(name, cells, n_domains=count)
        domains = result.table["domain"]
        lacking = list(np.flatnonzero(domains.isna()))
        unsettled = f"{len(lacking) - 1} of 119 cells were still changing"
        assert lacking == [30] or (30 in lacking and unsettled in str(work.checks))
        assert 1 <= domains.nunique() <= (count or 20)
    with pytest.raises(InputError, match="fewer domains"):
        run(name, cells, n_domains=30)
    with pytest.raises(InputError, match="no labels 'kinds'"):
        run(name, cells, labels="kinds")


def test_cells_that_are_all_alike_are_refused():
    cells = as_cells(np.full((100, 3), 0.5), np.random.default_rng(0).random((100, 2)))
    with pytest.raises(InputError, match="all alike"):
        run("hmrf", cells, n_domains=2)


@pytest.mark.parametrize("name", ["bayesspace", "spruce"])
def test_sampling_shows_progress_and_can_be_cancelled(name, three):
    seen = []

    def watch(label, done, total):
        if label == "Sampling":
            seen.append((done, total))
            if done == 5:
                work.cancel.set()

    with (work := Work(on_progress=watch)).active(), pytest.raises(Cancelled):
        getattr(napari_stx, name)(three, n_domains=3)
    assert seen == [(done, 2000) for done in range(6)]


def test_a_dozen_regions():
    cells = regions_of_types(6000, 12, "patches", own_types=0.1, seed=7)
    assert agreement(run("find_domains", cells, n_domains=12)[0], cells.obs["region"]) > 0.85


def test_a_thick_tissue():
    cells = regions_of_types(3000, 3, "patches", own_types=0.3, axes=3)
    assert agreement(run("find_domains", cells, n_domains=3)[0], cells.obs["region"]) > 0.75


def test_a_large_tissue_is_searched_in_patches(monkeypatch):
    monkeypatch.setattr(search, "_MOST_PLACES", 1500)
    cells = regions_of_types(8000, 4, "patches", own_types=0.2)
    assert agreement(run("find_domains", cells, n_domains=4)[0], cells.obs["region"]) > 0.9


def test_samples_share_domains_despite_batch_effects_and_unequal_shares():
    widths = [[0.6, 0.2, 0.2], [0.2, 0.6, 0.2], [0.5, 0.5, 0]]
    cells = regions_of_types(1000, 3, own_types=0.2, batch=0.4, widths=widths)
    assert agreement(run("find_domains", cells, n_domains=3)[0], cells.obs["region"]) > 0.85


def test_cortical_layers(real_data):
    mice = anndata.read_h5ad(real_data / "tables/starmap-mpfc/starmap_mpfc.h5ad")
    each = [mice[rows] for rows in mice.obs.groupby("sample", observed=True).indices.values()]
    found = [agreement(run("find_domains", x, n_domains=4)[0], x.obs["domain"]) for x in each]
    assert np.mean(found) > 0.8
    together = run("maple", mice, n_domains=4, iterations=200)[0]
    assert agreement(together, mice.obs["domain"]) > 0.75
    spots = anndata.read_h5ad(real_data / "tables/dlpfc-151510-counts/dlpfc151510.h5ad")
    assert agreement(run("find_domains", spots, n_domains=7)[0], spots.obs["layer"]) > 0.5
