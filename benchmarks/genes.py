"""Speed and memory of the analyses of genes, and agreement with other packages.

    python benchmarks/genes.py scale [--cells 100000] [METHOD ...]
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
import threading
import time
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import psutil
import shapely
from common import public_data
from scipy import sparse, stats

import napari_stx
from napari_stx.methods.analyse.genes.compare import TESTS
from napari_stx.numerics.pvalues import fdr

INSIDE = ["localisation", "subcellular"]
METHODS = [*TESTS, "correlogram", "local_moran", "getis_ord", "along_path", "multispati"]
METHODS += ["gene_modules", "nmf", "pca", "leiden", "umap", "compare_rankings", *INSIDE]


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


def molecules_of(cells):
    """Each count as a molecule near its cell's centre, with outlines of 32 sides."""
    counts, centres = cells.X.tocoo(), cells.obsm["spatial"]
    cell, gene = (np.repeat(index, counts.data.astype(int)) for index in (counts.row, counts.col))
    x, y = (centres[cell] + np.random.default_rng(0).uniform(-3.5, 3.5, (len(cell), 2))).T
    gene = pd.Categorical.from_codes(gene, cells.var_names)
    table = pd.DataFrame({"x": x, "y": y, "gene": gene, "cell_id": cell + 1})
    shapes = (shapely.buffer(shapely.points(centres), radius) for radius in (5, 2))
    return table, *(pd.Series(one, np.arange(len(centres)) + 1) for one in shapes)


def call(name, cells):
    """The method with its inputs bound."""
    inputs = molecules_of(cells) if name in INSIDE else (cells,)
    path = [(0, 0), tuple(cells.obsm["spatial"].max(axis=0))]
    options = {"path": path} if name == "along_path" else {}
    return lambda: getattr(napari_stx, name)(*inputs, **options)


def measure(function):
    """Its result, its seconds and CPU seconds, and the peak gigabytes of the whole process."""
    peak, done = [0], threading.Event()

    def watch():
        while not done.wait(0.02):
            peak[0] = max(peak[0], psutil.Process().memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    start, cpu = time.perf_counter(), time.process_time()
    result = function()
    done.set()
    return result, time.perf_counter() - start, time.process_time() - cpu, peak[0] / 1e9


def peer(given, *arguments):
    script = Path(__file__).with_name("genes_peers.py")
    command = [given.python, "-W", "ignore", script, given.task, *map(str, arguments)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1])


def scale(given):
    cells = tissue(given.cells or 100_000, given.genes)
    print(f"{cells.n_obs:,} cells, {cells.n_vars} genes, {cells.X.sum():,.0f} counts")
    for name in given.methods or METHODS:
        call(name, tissue(200, 20))()  # imports and compiles
        _, wall, cpu, peak = measure(call(name, cells))
        print(f"{name:18} {wall:7.1f} s {cpu:7.1f} CPU s {peak:5.1f} GB", flush=True)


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
    parser.add_argument("task", choices=["scale", "published", "squidpy", "spatialde"])
    parser.add_argument("methods", nargs="*")
    parser.add_argument("--cells", type=int)
    parser.add_argument("--genes", type=int, default=300)
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--permutations", type=int, default=100)
    parser.add_argument("--workers", type=int, default=1, help="Squidpy's n_jobs")
    parser.add_argument("--every", type=int, default=1, help="compare every n-th gene")
    given = parser.parse_intermixed_args()
    globals()[given.task](given)
