"""The analyses of many cells through the command line, beside another version's in the same run.

    python benchmarks/million_cells.py [OTHER_SRC] [--cells 1000000] [--apply-cells 100000]

The default run gets `--cells` of 300 genes, in eight common types and three of 1%, 0.3% and 0.1%.
`umap`, `find_domains`, `report` and a small `apply` get `--apply-cells`. Each command is a fresh
process, once its code is compiled.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from common import OURS, watch
from genes import tissue
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import NearestNeighbors

import napari_stx as stx

RARE = (0.01, 0.003, 0.001)
COMMANDS = {
    "umap": ("apply", "umap"),
    "find_domains": ("apply", "find_domains"),
    "report": ("report",),
    "small apply": ("apply", "rename_labels", "--names", "1=first"),
}


def write_cells(path, count, seed):
    """Gives the true types, which the file lacks."""
    cells = tissue(count, 300, seed, RARE)
    truth = cells.obs.pop("kind").to_numpy()
    cells.write_h5ad(path)
    return truth


def stored(project, step):
    """A step's values for each cell, read without the version that made them."""
    (path,) = project.glob(f"steps/{step}/*/result0.parquet")
    return pd.read_parquet(path)


def command(name, project, source):
    first, *rest = COMMANDS[name]
    return watch(*OURS, first, project, *rest, source=source)


def compare(name, timings):
    """Print each version's seconds and peak memory, and our share of the other's time."""
    parts = [f"{key} {one[0]:6.1f} s {one[1] / 1024:4.1f} GB" for key, one in timings.items()]
    share = f"{timings['ours'][0] / timings['other'][0]:.2f}" if "other" in timings else ""
    print(f"{name:24}", *parts, share, sep="   ", flush=True)


def score_types(truth, found):
    for version, labels in found.items():
        table = pd.crosstab(truth, labels).to_numpy()
        f1 = (2 * table / (table.sum(axis=0) + table.sum(axis=1)[:, None])).max(axis=1)
        print(
            f"  {version}: {table.shape[1]} clusters, ARI {adjusted_rand_score(truth, labels):.4f},"
            f" F1 of the rare types {f1[-len(RARE) :].round(3)}"
        )
    if len(found) == 2:
        print(f"  ARI between the versions {adjusted_rand_score(*found.values()):.4f}")


def score_layouts(truth, scores, layouts):
    """The share of a cell's 15 most similar among its 1% nearest, and of its 15 nearest alike."""
    some = np.arange(0, len(truth), 1 + len(truth) // 2000)
    similar = NearestNeighbors(n_neighbors=16).fit(scores).kneighbors(scores[some])[1][:, 1:]
    for version, places in layouts.items():
        search = NearestNeighbors().fit(places)
        near = search.kneighbors(places[some], len(truth) // 100)[1]
        kept = np.mean([np.isin(*pair) for pair in zip(similar, near, strict=True)])
        alike = (truth[search.kneighbors(None, 15)[1]] == truth[:, None]).mean(axis=1)
        rare = pd.Series(alike).groupby(truth).mean().to_numpy()[-len(RARE) :]
        print(
            f"  {version}: {kept:.3f} of similar cells stay near; {alike.mean():.4f} of neighbours "
            f"are of one's type, and for the rare types {rare.round(3)}"
        )


def default_run(folder, count, seed, versions):
    """The true types, each version's project, and its timing."""
    truth = write_cells(data := folder / f"{count}.h5ad", count, seed)
    projects = {version: folder / f"{version}-{count}" for version in versions}
    timings = {
        version: watch(*OURS, "run", data, "--out", projects[version], source=source)
        for version, source in versions.items()
    }
    return truth, projects, timings


def main(given, folder):
    versions = {"ours": None} | ({"other": given.other} if given.other else {})
    for version, project in default_run(folder, 1000, 0, versions)[1].items():  # compiles
        for name in given.commands:
            command(name, project, versions[version])
    for count in dict.fromkeys((given.cells, given.apply_cells)):
        truth, projects, timings = default_run(folder, count, given.seed, versions)
        compare(f"run, {count:,} cells", timings)
        found = {key: stored(one, "leiden")["cluster"].cat.codes for key, one in projects.items()}
        score_types(truth, found)
    for name in given.commands:
        compare(name, {key: command(name, projects[key], versions[key]) for key in versions})
        if name == "umap":
            scores = stx.pca(stx.open_project(projects["ours"]).cells, components=30).table
            layouts = {key: stored(one, "umap").to_numpy() for key, one in projects.items()}
            score_layouts(truth, scores.to_numpy(), layouts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("other", nargs="?", type=Path, help="the src of another version")
    parser.add_argument("--cells", type=int, default=1_000_000)
    parser.add_argument("--apply-cells", type=int, default=100_000)
    parser.add_argument("--commands", nargs="*", choices=COMMANDS, default=list(COMMANDS))
    parser.add_argument("--seed", type=int, default=1)
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch))
