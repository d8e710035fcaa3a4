"""Power and speed of the analyses of neighbours, beside Squidpy and spicyR.

    python benchmarks/neighbours.py planted [--tissues 10]
    python benchmarks/neighbours.py spicyr
    python benchmarks/neighbours.py squidpy --python PEER [--workers 1]

PEER is the Python of an environment with `pip install squidpy`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from common import measure, public_data

import napari_stx

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from calibration.neighbours import islets
from typed_tissues import Tissue, attracted


def inputs(cells):
    """Cells of 20 types in bands, with 300 genes, and 300 pairs of those."""
    tissue = Tissue(cells, types=20, others=220, regions=True)
    return tissue.cells(), tissue.pairs(300)


def call(name, cells, pairs, **options):
    data = (cells, pairs) if name == "ligand_receptor" else (cells,)
    return getattr(napari_stx, name)(*data, **options)


def planted_tests(seed):
    """Whether each planted effect has q < 0.05, and how many other tests have."""
    for name in ("neighbourhood_enrichment", "co_occurrence", "ripley"):
        result = call(name, attracted(seed=seed), None)
        table = result.extras.get("pairs", result).table
        row = table.query("first == 'A' and second == 'B'").iloc[0]
        yield name, {"found": row["qvalue"] < 0.05 and row["statistic"] > 0}
    for layout in ("mixed", "bands"):
        tissue, fold = Tissue(4000, types=6, regions=layout == "bands", seed=seed), 2
        tissue.scale("g5", tissue.beside("A", "B"), fold)
        tissue.scale("g6", tissue.beside("B", "A"), fold)
        cells, pairs = tissue.cells(leak=0.2), tissue.pairs(300)
        pairs = pairs[~pairs.isin(["g5", "g6"]).any(axis=1)]
        pairs.loc[-1] = "g5", "g6"
        signals = call("ligand_receptor", cells, pairs)
        genes = call("neighbour_genes", cells, None)
        for name, result, truth in [
            ("ligand_receptor", signals, {"g5 g6"}),
            ("ligand_receptor by types", signals.extras["types"], {"A B g5 g6"}),
            ("neighbour_genes", genes, {"A B g5", "B A g6"}),
        ]:
            rows = result.table.query("qvalue < 0.05")
            names = rows.filter(["first", "second", "gene", "ligand", "receptor"]).to_numpy()
            hits = set(map(" ".join, names))
            found = {"found": truth <= hits, "others": len(hits - truth)}
            found["first"] = len(names) > 0 and " ".join(names[0]) in truth
            yield f"{name}, {layout}", found


def planted(given):
    rows = [{"test": k, **v} for seed in range(given.tissues) for k, v in planted_tests(seed)]
    print(pd.DataFrame(rows).groupby("test", sort=False).mean().to_string())


def spicyr(given):
    """Each image's statistic and weight for each pair of types, against those that spicyR gives."""
    folder = public_data()
    ours = napari_stx.compare_neighbourhoods(islets(folder), groups="stage").extras["images"].table
    ours = ours.assign(pair=ours["first"] + "__" + ours["second"], imageID=ours["sample"])
    theirs = pd.read_csv(folder / "tables/islets-diabetes-imc/spicy_per_image.csv.gz")
    theirs = theirs.dropna(subset="statistic")
    both = ours.merge(theirs, on=["pair", "imageID"], suffixes=("", "_spicyr"))
    gaps = (both["statistic"] - both["statistic_spicyr"]).abs()
    print(
        f"{len(both):,} of spicyR's {len(theirs):,} statistics: "
        f"r {both['statistic'].corr(both['statistic_spicyr']):.5f}, largest gap {gaps.max():.2f}; "
        f"the weights' Spearman {both['weight'].corr(both['weight_spicyr'], 'spearman'):.2f}"
    )


def squidpy(given):
    cells, _ = inputs(given.cells)
    cells.obs["cell_type"] = cells.obs["cell_type"].astype("category")
    napari_stx.neighbourhood_enrichment(cells[:500])
    ours, wall, cpu, _ = measure(lambda: napari_stx.neighbourhood_enrichment(cells))
    with tempfile.TemporaryDirectory() as folder:
        cells.write_h5ad(file := Path(folder, "cells.h5ad"))
        script = Path(__file__).with_name("neighbours_peer.py")
        command = [given.python, "-W", "ignore", script, file, str(given.workers)]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    theirs = json.loads(output.splitlines()[-1])
    same = np.array_equal(ours.table["count"], theirs["count"])
    agreement = ours.extras["colocation"].table["statistic"].corr(pd.Series(theirs["zscore"]))
    print(
        f"1,000 permutations, with the graph: ours {wall:.2f} s ({cpu:.2f} CPU s), Squidpy "
        f"{theirs['version']} {theirs['seconds']:.2f} s ({theirs['test_seconds']:.2f} s for the "
        f"test alone), ratio {theirs['seconds'] / wall:.1f}; counts are equal: {same}; "
        f"z-scores correlate at {agreement:.4f}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("task", choices=["planted", "spicyr", "squidpy"])
    parser.add_argument("--cells", type=int, default=100_000)
    parser.add_argument("--tissues", type=int, default=10)
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--workers", type=int, default=1, help="Squidpy's n_jobs")
    given = parser.parse_intermixed_args()
    globals()[given.task](given)
