import anndata
import numpy as np
import pandas as pd
import pytest
from calibration.tissues import batched, real
from sklearn.metrics import adjusted_rand_score

import napari_stx as stx
from napari_stx.methods.analyse.integration import integrated
from napari_stx.methods.analyse.prepare import prepare


def agreement(cells, *columns, **options):
    found = stx.leiden(cells, **options).table["cluster"].cat.codes
    return [adjusted_rand_score(cells.obs[name].astype(str), found) for name in columns]


@pytest.fixture(scope="module")
def mice(real_data):
    return real(real_data, "mice")


def test_clusters_are_types_and_not_samples(mice):
    types, samples = agreement(batched(mice), "cell_type", "sample")
    assert types > 0.29 and samples < 0.02
    assert agreement(batched(mice), "cell_type", align_samples=False)[0] < 0.25


def test_pieces_of_one_section_keep_their_layers(real_data):
    cells = real(real_data, "visual")
    cells.obs["sample"] = pd.qcut(cells.obsm["spatial"][:, 0], 4, labels=False)
    assert agreement(cells, "cell_type")[0] > 0.47


def test_a_region_that_one_sample_alone_holds_stays_apart(real_data):
    spots = real(real_data, "dlpfc")[::2]
    samples, deep = np.arange(spots.n_obs) % 3, spots.obs["layer"].isin(["WM", "L6"]).to_numpy()
    spots = spots[~deep | (samples == 0)].copy()
    spots.obs["sample"] = samples[~deep | (samples == 0)]
    found = stx.leiden(batched(spots)).table["cluster"]
    white, upper = spots.obs["layer"] == "WM", ~spots.obs["layer"].isin(["WM", "L6"])
    own = white.groupby(found, observed=True).transform("mean") > 0.5
    assert own[white].mean() > 0.65 and own[upper].mean() < 0.02  # as one sample: 0.78
    assert adjusted_rand_score(spots.obs["sample"][upper], found[upper].cat.codes) < 0.03


@pytest.mark.parametrize("offset", [0, 100])
def test_bulbs_of_two_real_batches_share_their_layers(real_data, offset):
    """One protocol has a hundred times the ribosomal RNA, which also varies within a section."""
    sections, folder = [], real_data / "tables/mob-he-4sections"
    for number in (1, 3):
        counts = pd.read_csv(folder / f"MOB{number}_counts.tsv.gz", sep="\t", index_col=0)
        spots = pd.read_csv(folder / f"MOB{number}_spots.tsv", sep="\t").query("selected == 1")
        counts = counts[counts.index.isin(spots["x"].astype(str) + "x" + spots["y"].astype(str))]
        places = np.array([name.split("x") for name in counts.index], float) + offset * number
        sections.append(anndata.AnnData(counts, obsm={"spatial": places}))
    spots = anndata.concat(sections, label="sample", index_unique="-")
    domains = stx.find_domains(spots, n_domains=4, starts=8).table["domain"]
    first = (spots.obs["sample"] == "0").groupby(domains, observed=True).transform("mean")
    assert first.between(0.2, 0.8).mean() > 0.7  # the granule cells may still part by batch


def test_tissues_that_share_no_types_are_left_as_they_are(real_data):
    cortex, spots = real(real_data, "visual", 500), real(real_data, "dlpfc")[::4].copy()
    cortex.var_names = spots.var_names
    data = prepare(anndata.concat([cortex, spots], label="sample", index_unique="-"))
    with stx.Work().active() as work:
        assert integrated(data) is data
    assert "2 kinds" in work.warnings[0]


def test_values_that_are_not_counts_are_shifted(mice):
    cells = batched(mice)
    cells.X = prepare(cells).dense()
    types, samples = agreement(cells, "cell_type", "sample")
    assert types > 0.3 and samples < 0.1  # 0.04 to 0.09, by the seed
    assert agreement(cells, "sample", align_samples=False)[0] > 0.1


@pytest.mark.parametrize("sizes", [(1, 199), (3, 3, 194), (2,) * 100])
def test_tiny_samples_give_finite_values_and_leave_the_counts(sizes):
    cells = stx.simulate.tissue().to_anndata()
    cells.obs["sample"] = np.repeat(range(len(sizes)), sizes)
    before = cells.X.copy()
    assert np.isfinite(integrated(prepare(cells)).dense()).all()
    assert abs(cells.X - before).sum() == 0
