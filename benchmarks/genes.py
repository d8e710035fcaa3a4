"""The analyses of genes beside other packages, and beside published results.

    python benchmarks/genes.py published [METHOD ...]
    python benchmarks/genes.py squidpy --python PEER [--permutations 100]
    python benchmarks/genes.py spatialde --python PEER [--every 1]

PEER is the Python of an environment with `pip install squidpy SpatialDE NaiveDE patsy`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
from common import measure, public_data
from scipy import sparse, stats

import napari_stx
from napari_stx.methods.analyse.genes.compare import TESTS
from napari_stx.numerics.pvalues import fdr


def tissue(cells, genes, seed=0, rare=()):
    """Negative binomial counts, about 130 a cell for 300 genes, of eight types in waves.

    `rare` is the shares of further types, which are scattered. ``obs["kind"]`` has the truth.
    """
    rng = np.random.default_rng(seed)
    positions = rng.random((cells, 2)) * 10 * cells**0.5
    profiles = rng.lognormal(-1.6, 1.2, genes) * rng.lognormal(-0.3, 0.8, (8 + len(rare), genes))
    wave = np.sin(positions[:, 0] / 300) + positions[:, 1] / positions.max() * 4
    kind = (wave + rng.normal(0, 1.5, cells)).round().astype(int) % 8
    for number, share in enumerate(rare, 8):
        kind[rng.random(cells) < share] = number
    parts = []
    for rows in np.array_split(np.arange(cells), 1 + cells // 10_000):
        means = profiles[kind[rows]] * rng.lognormal(0, 0.3, (len(rows), 1))
        counts = rng.poisson(means * rng.gamma(2, 0.5, means.shape))
        parts.append(sparse.csr_matrix(counts.astype(np.float32)))
    counts = sparse.vstack(parts, format="csr")
    return anndata.AnnData(counts, {"kind": kind}, obsm={"spatial": positions})


def peer(given, *arguments):
    script = Path(__file__).with_name("genes_peers.py")
    command = [given.python, "-W", "ignore", script, given.task, *map(str, arguments)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1])


def published(given):
    """How many of SPARK's genes of a bulb each test calls, and SpatialDE's of a tumour."""
    folder = public_data() / "tables/mob-published"
    counts = pd.read_csv(folder / "counts.tsv.gz", sep="\t", index_col=0)
    spark = pd.read_csv(folder / "spark.tsv.gz", sep="\t", index_col=0)
    places = np.array([name.split("x") for name in counts.index], float)
    cells = anndata.AnnData(counts, obsm={"spatial": places})
    known = spark.index[spark["adjusted_pvalue"] < 0.05]
    for name in given.methods or TESTS:
        called = TESTS[name](cells).table.query("qvalue < 0.05")["gene"]
        print(f"{name:18} {len(called):5} called, {called.isin(known).sum()} of {len(known)} known")
    cells = anndata.read_h5ad(public_data() / "tables/breast-st/breast_layer2.h5ad")
    table = napari_stx.spatialde(cells[cells.X.sum(axis=1) > 5, cells.X.sum(axis=0) >= 3]).table
    theirs, ours = fdr(stats.chi2.sf(table["statistic"], 1)) < 0.05, table["qvalue"] < 0.05
    print(
        f"spatialde on the tumour: {theirs.sum()} called by the package's rule, "
        f"{ours.sum()} by ours, and {(ours & theirs).sum()} by both"
    )


def squidpy(given):
    cells = tissue(given.cells or 100_000, given.genes)
    napari_stx.moran(cells, permutations=1)  # compiles
    with tempfile.TemporaryDirectory() as folder:
        cells.write_h5ad(file := Path(folder, "cells.h5ad"))
        for count in dict.fromkeys((0, given.permutations)):
            ours, wall, cpu, _ = measure(lambda n=count: napari_stx.moran(cells, permutations=n))
            theirs = peer(given, file, "--permutations", count, "--workers", given.workers)
            gap = ours.table.set_index("gene")["statistic"] - pd.Series(theirs["statistic"])
            print(
                f"{count} permutations, from raw counts: moran {wall:.2f} s ({cpu:.2f} CPU s), "
                f"Squidpy {theirs['seconds']:.1f} s ({theirs['cpu']:.1f} CPU s, and "
                f"{theirs['statistic_seconds']:.1f} s for the statistic alone), "
                f"ratio {theirs['seconds'] / wall:.1f} ({theirs['cpu'] / cpu:.1f} in CPU s); "
                f"I differs by at most {gap.abs().max():.1e}",
                flush=True,
            )


def spatialde(given):
    file = public_data() / "tables/breast-st/breast_layer2.h5ad"
    theirs = pd.DataFrame(peer(given, file, "--every", given.every))
    ours = napari_stx.spatialde(anndata.read_h5ad(file)).table.set_index("gene")
    print(f"Spearman {ours['statistic'].corr(theirs['LLR'], 'spearman'):.3f}, {len(theirs)} genes")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("task", choices=["published", "squidpy", "spatialde"])
    parser.add_argument("methods", nargs="*")
    parser.add_argument("--cells", type=int)
    parser.add_argument("--genes", type=int, default=300)
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--permutations", type=int, default=100)
    parser.add_argument("--workers", type=int, default=1, help="Squidpy's n_jobs")
    parser.add_argument("--every", type=int, default=1, help="compare every n-th gene")
    given = parser.parse_intermixed_args()
    globals()[given.task](given)
