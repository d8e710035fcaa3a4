"""Accuracy, doubt and speed of `find_domains`, beside BANKSY.

python benchmarks/domains.py guided [--seeds 5] [METHOD ...]    tissues that guided the design
python benchmarks/domains.py withheld [--seeds 5] [METHOD ...]  tissues that did not
python benchmarks/domains.py samples [--seeds 5]                cut sections and batches
python benchmarks/domains.py nulls [--seeds 5]                  tissues with only depth
python benchmarks/domains.py speed

Methods are find_domains, banksy and lisaclust.
"""

import argparse
import resource
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from common import public_data
from scipy.spatial import KDTree
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score
from sklearn.preprocessing import scale

import napari_stx
from napari_stx.methods.analyse.expression import most_varied
from napari_stx.methods.analyse.prepare import prepare
from napari_stx.model.work import Work
from napari_stx.numerics.leiden import leiden_clusters
from napari_stx.numerics.pca import randomized_pca
from napari_stx.numerics.similar import knn_graph

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import domain_tissues as made
from calibration.tissues import dealt, leaky, one_composition, real, with_holes
from gene_tissues import as_cells
from mixture_tissues import doubt_and_errors


def run(name, cells, **options):
    with Work().active() as work:
        return getattr(napari_stx, name)(cells, **options), work.measured


def banksy(cells, count, share, seed, neighbours=15):
    """BANKSY (Singhal et al. 2024), written here: a cell's genes, their local mean and gradient.

    `share` is its lambda. Leiden's resolution is searched for the count, or k-means takes over.
    """
    data = most_varied(prepare(cells), 2000)
    own = data.dense().astype(np.float32)
    blocks = [own]
    for harmonic in (0, 1):
        ranks = range(2, neighbours * (1 + harmonic) + 2)
        distances, around = KDTree(data.positions).query(data.positions, ranks)
        weights = np.exp(-np.square(distances / np.median(distances, axis=1, keepdims=True)))
        weights /= weights.sum(axis=1, keepdims=True)
        turns = np.angle((data.positions[around] - data.positions[:, None]) @ [1, 1j])
        phases = (weights * np.exp(1j * harmonic * turns)).astype(np.complex64)
        local = sum(phases[:, [k]] * own[around[:, k]] for k in range(len(ranks)))
        blocks.append(abs(local - harmonic * phases.sum(axis=1, keepdims=True) * blocks[-1]))
    parts = np.sqrt([1 - share, share * 2 / 3, share / 3])
    joined = np.hstack(
        [part * scale(one.astype(float)) for part, one in zip(parts, blocks, strict=True)]
    )
    scores = randomized_pca(joined.astype(np.float32), 20, seed).scores
    graph, low, high = knn_graph(scores, min(50, len(scores) // 15)), 0.02, 4
    for _ in range(10):
        labels = leiden_clusters(graph, middle := np.sqrt(low * high), seed).codes
        if labels.max() + 1 == count:
            break
        low, high = (middle, high) if labels.max() + 1 < count else (low, middle)
    else:
        labels = KMeans(count, n_init=5, random_state=seed).fit_predict(scores)
    return data.per_cell({"domain": labels})["domain"]


def guided_tissues(folder):
    mice = real(folder, "mice")
    yield from ((x, mice[mice.obs["sample"] == x], "domain") for x in ("BZ5", "BZ9", "BZ14"))
    yield "mice", mice, "domain"
    yield "visual", real(folder, "visual"), "domain"
    yield "dlpfc", real(folder, "dlpfc"), "layer"
    yield "bulb", real(folder, "bulb"), "layer"


def withheld_tissues(folder):
    yield "another bulb", another_bulb(folder), "layer"
    yield "Xenium breast", xenium_breast(folder), "region"
    yield "bulb, a tenth of counts", made.thinned(real(folder, "bulb"), 0.1), "layer"
    yield "dlpfc, a third of counts", made.thinned(real(folder, "dlpfc"), 1 / 3), "layer"
    yield "visual, 300 genes", real(folder, "visual", 300), "domain"
    mice = real(folder, "mice")
    yield (
        "BZ14 in bins of 4",
        made.binned(mice[mice.obs["sample"] == "BZ14"], "domain", 4),
        "domain",
    )
    yield "tumour spots, small nests", made.tumour_spots(22, 2, seed=100), "region"
    yield "tumour spots, large nests", made.tumour_spots(26, 4, counts=1000, seed=101), "region"
    yield "tumour cells", made.tumour_cells(3000, 3, seed=100), "region"


def another_bulb(folder):
    """Replicate 11, with the layer of the other bulb whose markers each spot best matches."""
    table = pd.read_csv(folder / "tables/mob-published/counts.tsv.gz", sep="\t", index_col=0)
    table, known = table[table.sum(axis=1) > 100], real(folder, "bulb")
    known = known[known.obs["layer"].notna(), known.var_names.intersection(table.columns)]
    drawn, other = (
        scale(np.log1p(1e4 * x / x.sum(axis=1, keepdims=True)).astype(float))
        for x in (known.X.toarray(), table[known.var_names].to_numpy())
    )
    means = pd.DataFrame(drawn).groupby(known.obs["layer"].to_numpy()).mean().to_numpy()
    markers = np.unique(np.argsort(-means, axis=1)[:, :60])
    layer = np.corrcoef(other[:, markers], means[:, markers])[: len(other), len(other) :].argmax(1)
    places = [name.split("x") for name in table.index]
    return as_cells(table.to_numpy(), np.array(places, float), layer=layer)


def xenium_breast(folder):
    """Real counts of 20 genes. Regions are k-means of the authors' types among 15 neighbours."""
    folder = folder / "tables/xenium-breast-celltypes"
    cells, molecules = (pd.read_csv(folder / f"rep1_{x}.csv.gz") for x in ("cells", "molecules"))
    counts = pd.crosstab(molecules["cell_id"], molecules["gene"]).reindex(cells["cells"]).fillna(0)
    places = cells[["x", "y"]].to_numpy()
    mixes = pd.get_dummies(cells["anno"]).to_numpy()[KDTree(places).query(places, 15)[1]].mean(1)
    region = KMeans(4, n_init=10, random_state=0).fit_predict(mixes)
    return as_cells(counts.to_numpy(), places, region=region, cell_type=cells["anno"].to_numpy())


def index(truth, found):
    known = truth.notna().to_numpy()
    return adjusted_rand_score(pd.factorize(truth[known])[0], pd.factorize(found[known])[0])


def accuracy(tissues, given):
    doubts = []
    for label, cells, column in tissues:
        truth, seeds, line = cells.obs[column], range(100, 100 + given.seeds), f"{label}:"
        count = truth.nunique()
        for name in given.methods or ["find_domains", "banksy"]:
            if name == "banksy":
                for share in (0.2, 0.8) if label != "mice" else ():
                    found = [index(truth, banksy(cells, count, share, seed)) for seed in seeds]
                    line += f" BANKSY {share} {np.median(found):.2f};"
            elif name != "lisaclust" or "cell_type" in cells.obs:
                results = [run(name, cells, n_domains=count, seed=seed)[0] for seed in seeds]
                found = [index(truth, result.table["domain"]) for result in results]
                line += f" {name} {np.median(found):.3f} (least {min(found):.3f});"
                if name == "find_domains":
                    doubts.append(doubt_and_errors(results[0], truth))
                    line += f" chooses {run(name, cells)[1]['n_domains']} for {count};"
        print(line, flush=True)
    if doubts:
        table = pd.DataFrame(np.hstack(doubts).T, columns=["uncertainty", "wrong"])
        bands = table.groupby(
            pd.cut(table["uncertainty"], [-1, 0.02, 0.1, 0.3, 0.5, 1]), observed=True
        )
        print(bands.mean().assign(cells=bands.size()).round(2))


def guided(given):
    accuracy(guided_tissues(public_data()), given)


def withheld(given):
    accuracy(withheld_tissues(public_data()), given)


def samples(given):
    def found(cells, truth):
        seeds = range(100, 100 + given.seeds)
        results = [run("find_domains", cells, n_domains=truth.nunique(), seed=x)[0] for x in seeds]
        return [round(index(truth, result.table["domain"]), 3) for result in results]

    for label, cells, column in guided_tissues(public_data()):
        if label == "mice":
            changed = {f"batches {x}": made.with_batches(cells, x, 100) for x in (0.3, 0.6)}
        else:
            cuts = {"across x": 0, "across y": np.pi / 2, "quarters": None}
            changed = {name: made.cut_in_four(cells, angle) for name, angle in cuts.items()}
        changed = {"whole": cells} | changed
        print(label, {name: found(x, cells.obs[column]) for name, x in changed.items()}, flush=True)


def nulls(given):
    kinds = {
        "one composition": one_composition,
        "sparse, overdispersed, with holes": lambda cells, seed: with_holes(
            one_composition(made.thinned(cells, 0.2, seed), seed, 0.5), seed
        ),
        "dealt and leaky": lambda cells, seed: leaky(dealt(cells, seed), seed),
    }
    for name in ("dlpfc", "mice", "visual", "bulb", "breast"):
        cells, seeds = real(public_data(), name, 3000), range(100, 100 + given.seeds)
        for kind, null in kinds.items():
            found = [run("find_domains", null(cells, seed))[1]["n_domains"] for seed in seeds]
            print(f"{name}, {kind}: {found}", flush=True)


def speed(given):
    run("find_domains", made.regions_of_types(300, 3), n_domains=3)  # imports and compiles
    cells = made.regions_of_types(1_000_000, genes=300, own_types=0.1)
    wall, cpu = time.perf_counter(), time.process_time()
    result = run("find_domains", cells, n_domains=12)[0]
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    found = index(cells.obs["region"], result.table["domain"])
    print(f"{cells.shape}: {wall:.0f} s, {cpu:.0f} CPU s, {peak:.1f} GB, ARI {found:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("task", choices=["guided", "withheld", "samples", "nulls", "speed"])
    parser.add_argument("methods", nargs="*")
    parser.add_argument("--seeds", type=int, default=5)
    given = parser.parse_intermixed_args()
    globals()[given.task](given)
