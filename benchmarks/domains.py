"""Accuracy, calibration and speed of the methods for tissue domains.

python benchmarks/domains.py accuracy [--seeds 5] [METHOD ...]
python benchmarks/domains.py spruce [--seeds 5]
python benchmarks/domains.py abundance [--seeds 100]
python benchmarks/domains.py speed
"""

import argparse
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
from common import public_data
from genes import measure
from sklearn.decomposition import PCA
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture
from sklearn.neighbors import kneighbors_graph

import napari_stx
from napari_stx.methods.analyse.prepare import prepare
from napari_stx.model.work import Work

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from domain_tissues import agreement, coverage, from_spruce, regions_of_types, study

METHODS = ["find_domains", "hmrf", "bayesspace", "spruce", "lisaclust"]


def run(name, cells, **options):
    with Work().active() as work:
        return getattr(napari_stx, name)(cells, **options), work.measured


def peer(cells, count, seed=0):
    """scikit-learn's Gaussian mixture on principal components averaged over 20 neighbours."""
    scores = PCA(15, svd_solver="covariance_eigh").fit_transform(prepare(cells).values)
    near = kneighbors_graph(cells.obsm["spatial"], 20, include_self=True)
    mixture = GaussianMixture(count, covariance_type="tied", random_state=seed)
    return mixture.fit_predict(near @ scores / 20)


def accuracy(given):
    tables = public_data() / "tables"
    mice = anndata.read_h5ad(tables / "starmap-mpfc/starmap_mpfc.h5ad")
    spots = anndata.read_h5ad(tables / "dlpfc-151510-counts/dlpfc151510.h5ad")
    tissues = {x: (mice[mice.obs["sample"] == x], "domain") for x in mice.obs["sample"].unique()}
    tissues["dlpfc"] = spots, "layer"
    tissues["dozen"] = regions_of_types(8000, 12, own_types=0.1, drift=0.1, seed=100), "region"

    def median(name, cells, column):
        truth, found = cells.obs[column], []
        for seed in range(given.seeds or 5):
            if name == "peer":
                labels = peer(cells, truth.nunique(), seed)
                found.append(adjusted_rand_score(truth.dropna(), labels[truth.notna()]))
            else:
                result = run(name, cells, n_domains=truth.nunique(), seed=seed)[0]
                found.append(agreement(result, truth))
        return f"{np.median(found):.3f}"

    for name in given.methods or ["peer", *METHODS, "maple"]:
        if name in ("find_domains", "maple"):
            print(name, "on the mice together", median(name, mice, "domain"))
        if name == "find_domains":
            print({x: run(name, cells)[1]["n_domains"] for x, (cells, _) in tissues.items()})
        if name != "maple":
            typed = {x: one for x, one in tissues.items() if name != "lisaclust" or x != "dlpfc"}
            print(name, {x: median(name, *one) for x, one in typed.items()}, flush=True)


def spruce(given):
    covered, rows = defaultdict(list), []
    for seed in range(given.seeds or 5):
        cells, truth = from_spruce(skew=5, apart=0.2, effects=0.2, seed=100 + seed)
        full, measured = run("spruce", cells)
        for name, held in coverage(full, cells, truth).items():
            covered[name].extend(held)
        row = {"chosen": measured["n_domains"]}
        for family in ("normal", "skew-normal"):
            plain = run("spruce", cells, n_domains=4, family=family, spatial="none")[0]
            row[family] = agreement(plain, cells.obs["region"])
        rows.append(row | {"spatial": agreement(full, cells.obs["region"])})
    print(pd.DataFrame(rows).round(3))
    print({name: f"{np.mean(held):.1%}" for name, held in covered.items()})


def abundance(given):
    for change, designs in ((0, given.seeds or 100), (1, (given.seeds or 100) // 5)):
        options = {"n_domains": 4, "covariates": "group", "iterations": 200}
        studies = (study(3, change, cells=500, seed=seed) for seed in range(designs))
        found = [run("maple", cells, **options)[1]["changes_found"] > 0 for cells in studies]
        print(f"A change of {change} in the log odds: reported in {sum(found)} of {designs}")


def speed(given):
    run("spruce", regions_of_types(300, 3), n_domains=3, iterations=20)  # imports and compiles
    jobs = [("spruce", from_spruce(100, across)[0], 4) for across in (50, 100)]
    jobs += [("spruce", regions_of_types(cells, 7), 7) for cells in (5000, 20_000)]
    jobs += [("find_domains", regions_of_types(1_000_000, genes=300, own_types=0.1), 12)]
    for name, cells, count in jobs:
        (result, _), wall, _, peak = measure(partial(run, name, cells, n_domains=count))
        line = f"{name}, {cells.shape}, {count} domains: {wall:.0f} s, {peak:.1f} GB"
        print(f"{line}, ARI {agreement(result, cells.obs['region']):.2f}", flush=True)
    labels, theirs, _, _ = measure(partial(peer, cells, count))
    found = adjusted_rand_score(labels, cells.obs["region"])
    print(f"peer: {theirs:.0f} s, ARI {found:.2f}; find_domains takes {wall / theirs:.1f} as long")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("task", choices=["accuracy", "spruce", "abundance", "speed"])
    parser.add_argument("methods", nargs="*")
    parser.add_argument("--seeds", type=int)
    given = parser.parse_intermixed_args()
    globals()[given.task](given)
