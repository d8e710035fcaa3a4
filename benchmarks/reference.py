"""Accuracy of the methods that use a reference.

    python benchmarks/reference.py TASK [--seeds 5] [--first-seed 0]
    python benchmarks/reference.py transfer [PAIR ...] [--labels fine,broad,three]

The other tasks are labels, unknown, mixtures, bins, doublets, markers, genes and averages.
All read the public data in NAPARI_STX_DATA.
"""

import argparse
import ast
import sys
import warnings
from collections import defaultdict
from functools import partial
from itertools import product
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
from common import public_data
from scipy import sparse
from sklearn.neighbors import NearestNeighbors

import napari_stx
from napari_stx.model.work import Work

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from gene_tissues import as_cells
from reference_pairs import (
    CORTEX_MARKERS,
    PAIRS,
    binned,
    cortex_class,
    halves,
    logistic,
    mixed,
    nnls,
    read_pair,
    starmap,
)

GENES = ["impute_spage", "impute_harmony", "place_by_transport", "tangram"]


def splits(given):
    """Each reference in two halves, with the types as common in both, or not."""
    for name in PAIRS:
        reference = read_pair(public_data(), name)[1]
        for skewed in (False, True):
            title = f"{name}, {'other' if skewed else 'same'} proportions"
            seeds = range(given.first_seed, given.first_seed + given.seeds)
            yield title, [halves(reference, seed, skewed) for seed in seeds]


def show(title, rows):
    print(title, pd.DataFrame(rows).agg(["mean", "min", "max"]).round(3).to_string(), sep="\n")


def labels(given):
    for title, pairs in splits(given):
        rows = []
        for cells, reference in pairs:
            result, truth = napari_stx.transfer_labels(cells, reference), cells.obs["cell_type"]
            found = result.table["cell_type"].astype(str)
            row = {"transfer_labels": (found == truth).mean()}
            row["logistic"] = (logistic(cells, reference) == truth).mean()
            row["logistic, scaled"] = (logistic(cells, reference, 100) == truth).mean()
            row["lead"] = row["transfer_labels"] - max(row["logistic"], row["logistic, scaled"])
            row["unknown"] = (found == "unknown").mean()
            rows.append(row | {"confidence": result.extras["confidence"].table.mean().item()})
        show(title, rows)


def unknown(given):
    for name in PAIRS:
        whole, rows = read_pair(public_data(), name)[1], {}
        for seed, absent in product(range(given.seeds), whole.obs["cell_type"].unique()):
            cells, reference = halves(whole, seed)
            rest = reference[reference.obs["cell_type"] != absent]
            found = napari_stx.transfer_labels(cells, rest).table["cell_type"]
            new = cells.obs["cell_type"] == absent
            rows[seed, absent] = {
                "caught": (found[new] == "unknown").mean(),
                "others unknown": (found[~new] == "unknown").mean(),
            }
        table = pd.DataFrame.from_dict(rows, "index")
        print(name, "types mostly caught:", (table["caught"] > 0.5).groupby(level=0).sum().tolist())
        show(name, table)


def classes(*groups):
    """A function from a type to its class, which is named after the first of its beginnings."""
    named = {start: group.split()[0] for group in groups for start in group.split()}
    return lambda name: next((to for start, to in named.items() if name.startswith(start)), "Other")


def ca1():
    """pciSeq's cells with five reads or more, under its own calls, and its table of means."""
    folder = public_data() / "tables/pciseq-ca1"
    table = (
        pd.read_csv(folder / "expected_cellData.tsv", sep="\t").iloc[:, 3:].map(ast.literal_eval)
    )
    counts = pd.DataFrame(map(dict, map(zip, table["Genenames"], table["CellGeneCount"])))
    counts = counts.fillna(0).round()
    calls = table.apply(lambda row: row["ClassName"][np.argmax(row["Prob"])], axis=1)
    cells = as_cells(
        counts.to_numpy(), np.zeros((len(calls), 2)), counts.columns, cell_type=[*calls]
    )
    kept = (calls != "Zero") & (counts.sum(axis=1) >= 5)
    return cells[kept.to_numpy()], napari_stx.read_reference(folder / "test_scRNAseq.csv")


def breast(replicate):
    """A crop of a Xenium tumour, with 20 genes and its authors' types."""
    folder = public_data() / "tables/xenium-breast-celltypes"
    molecules, table = (
        pd.read_csv(folder / f"rep{replicate}_{part}.csv.gz") for part in ("molecules", "cells")
    )
    counts = pd.crosstab(molecules["cell_id"], molecules["gene"])
    counts = counts.reindex(table["cells"], fill_value=0)
    return as_cells(
        counts.to_numpy(), table[["x", "y"]], counts.columns, cell_type=[*table["anno"]]
    )


def labelled_pairs():
    """By name: a tissue, its reference, and each type's broad class."""
    visual, mpfc = (starmap(public_data(), name) for name in ("visual", "mpfc"))
    visual.X = sparse.csr_matrix(visual.X, dtype=int)
    samples = mpfc.obs.groupby("sample", observed=True).indices
    mice = {name: mpfc[rows] for name, rows in samples.items()}
    hypothalamus, cerebellum = (read_pair(public_data(), name)[1] for name in PAIRS)
    hypothalamus = hypothalamus[~hypothalamus.obs["cell_type"].isin(["Ambiguous", "Unstable"])]
    return {
        "visual-mpfc": (mpfc, visual, cortex_class),
        "mpfc-visual": (visual, mpfc, cortex_class),
        "BZ5-BZ9": (mice["BZ9"], mice["BZ5"], cortex_class),
        "BZ9-BZ14": (mice["BZ14"], mice["BZ9"], cortex_class),
        "BZ14-BZ5": (mice["BZ5"], mice["BZ14"], cortex_class),
        "visual": (*halves(visual, 1), cortex_class),
        "merfish": (
            *halves(hypothalamus, 1),
            classes(
                *("Excitatory Inhibitory", "Astrocytes", "Ependymal", "Microglia Macrophage"),
                *("Mature Immature Newly", "Endothelial Mural Fibroblast"),
            ),
        ),
        "slideseq": (
            *halves(cerebellum, 1),
            classes(
                *("Astrocytes Bergmann", "Ependymal Choroid", "Endothelial Fibroblast", "Purkinje"),
                *("Granule UBCs", "Microglia Macrophages", "Oligodendrocytes Polydendrocytes"),
                "Golgi MLI Lugaro Globular Candelabrum",
            ),
        ),
        "ca1": (*ca1(), classes("PC", "Oligo", "Astro", "Pvalb Sst Calb2 Cacna2d1 Ntng1 Cck Vip")),
        "breast": (breast(2), breast(1), str),
    }


def transfer(given):
    """Broad classes that are right; then with each left out, its own and other cells unknown."""
    for name, (cells, reference, broad) in labelled_pairs().items():
        for level in given.labels.split(",") if name in (given.methods or [name]) else ():
            if level == "three" and broad is cortex_class:
                grouped = classes("eL L5 HPC", "Astro Oligo Micro Endo Smc")
            elif level == "fine" or (level == "broad" and name not in ("ca1", "breast")):
                grouped = broad
            else:
                continue
            truth, theirs = (
                one.obs["cell_type"].astype(str).map(grouped) for one in (cells, reference)
            )
            labelled, read = reference.copy(), grouped if level == "fine" else str
            labelled.obs["cell_type"] = labelled.obs["cell_type"] if level == "fine" else theirs
            lacking = [one for one in sorted(set(theirs)) if (truth == one).sum() >= 10]
            line = []
            for absent in [None, *lacking]:
                result = napari_stx.transfer_labels(cells, labelled[theirs != absent])
                found = result.table["cell_type"].astype(str)
                doubted, known = found == "unknown", truth.isin(theirs[theirs != absent])
                if absent:
                    caught = doubted[truth == absent].mean()
                    line.append(f"{absent} {caught:.0%}/{doubted[known].mean():.0%}")
                    continue
                right = (found.map(read) == truth) & ~doubted
                chances = result.extras["probability"].table.iloc[:, :-1]
                sure = chances.T.groupby(read).sum().max()[known & ~doubted].mean()
                line.append(
                    f"{right[known].mean():.1%} right, {doubted[known].mean():.1%} unknown; of the "
                    f"labelled, {right[known & ~doubted].mean():.0%} right and {sure:.0%} sure"
                )
            print(f"{name}, {level}:", "; ".join(line), flush=True)


def errors(spots, reference, truth):
    shared = spots.var_names.intersection(reference.var_names)
    found = {
        "nnls": nnls(spots[:, shared], reference[:, shared]),
        "rctd": napari_stx.rctd(spots, reference).table,
        "rctd, prior 0": napari_stx.rctd(spots, reference, prior=0).table,
        "spatial_dwls": napari_stx.spatial_dwls(spots, reference).table,
    }
    gaps = {k: w.sub(truth, fill_value=0).to_numpy() for k, w in found.items()}
    row = {name: np.sqrt(np.mean(gap**2)) for name, gap in gaps.items()}
    row["rctd below nnls"] = 1 - row["rctd"] / row["nnls"]
    return row | {"in absolute error": 1 - abs(gaps["rctd"]).mean() / abs(gaps["nnls"]).mean()}


def mixtures(given):
    for title, pairs in splits(given):
        rows = []
        for seed, (cells, reference) in enumerate(pairs):
            spots, truth = mixed(cells, 300, seed)
            rows.append(errors(spots, reference, truth))
        show(f"{title}: root mean square error", rows)


def bins(given):
    """Real cells in squares of about six: the mice's own types, and across panels broad classes."""
    pairs, rows = labelled_pairs(), {}
    for name in ("BZ5-BZ9", "BZ9-BZ14", "BZ14-BZ5", "visual-mpfc", "mpfc-visual"):
        cells, reference = (one.copy() for one in pairs[name][:2])
        for one in (cells, reference) if "visual" in name else ():
            one.obs["cell_type"] = one.obs["cell_type"].astype(str).map(cortex_class)
        spots, truth = binned(
            cells[cells.obs["sample"] == "BZ14"] if name == "visual-mpfc" else cells
        )
        rows[name] = errors(spots, reference, truth)
    folder = public_data() / "tables/starmap-bins-truth"
    counts, places = (pd.read_csv(folder / f, sep="\t") for f in ("counts.tsv.gz", "positions.tsv"))
    spots = as_cells(counts.to_numpy(), places, counts.columns)
    truth = pd.read_csv(folder / "true_cell_counts.tsv", sep="\t", index_col=0).drop(
        columns="Other"
    )
    names = {"Olig": "Oligo"} | {name: "eL" for name in truth if name.startswith("Excitatory")}
    truth = truth.T.groupby(lambda name: cortex_class(names.get(name, name))).sum().T
    truth = truth.div(truth.sum(axis=1), axis=0).set_axis(spots.obs_names).dropna()
    rows["starmap-bins-truth, from mpfc"] = errors(spots[truth.index], reference, truth)
    print(pd.DataFrame(rows).T.round(3).to_string())


def doublets(given):
    """The classes of planted singlets and doublets, and how often the types named are in them."""
    for name in PAIRS:
        rows = []
        for seed in range(given.first_seed, given.first_seed + given.seeds):
            cells, reference = halves(read_pair(public_data(), name)[1], seed)
            parts = [mixed(cells, 150, seed + each, each) for each in (1, 2)]
            spots = anndata.concat([part[0] for part in parts], index_unique="-")
            held = pd.concat([part[1] for part in parts]).set_axis(spots.obs_names) > 0
            extras = napari_stx.rctd(spots, reference, mode="doublet").extras
            calls = pd.concat(
                [extras[k].table for k in ("spot_class", "first_type", "second_type")], axis=1
            )
            for column in ("first_type", "second_type"):
                named = calls[column].dropna()
                calls[column] = pd.Series(
                    {k: held.at[k, one] for k, one in named.items()}, dtype=float
                )
            rows.append(calls.assign(types=held.sum(axis=1)))
        calls = pd.concat(rows, ignore_index=True)
        print(
            name,
            pd.crosstab(calls["types"], calls["spot_class"], normalize="index").round(2),
            sep="\n",
        )
        print(calls.drop(columns="types").groupby("spot_class", observed=True).mean().round(3))


def markers(given):
    """Clusters named from five markers of each class in BZ5, or from the usual ones."""
    pairs = labelled_pairs()
    source = pairs["BZ5-BZ9"][1].copy()
    source.obs["class"] = source.obs["cell_type"].astype(str).map(cortex_class)
    ranked = (
        napari_stx.markers(source, labels="class").table.groupby("group", observed=True).head(5)
    )
    lists = {
        "BZ5's": ranked.groupby("group", observed=True)["gene"].agg(list),
        "usual": CORTEX_MARKERS,
    }
    for name, pair in {"BZ9": "BZ5-BZ9", "BZ14": "BZ9-BZ14", "visual": "mpfc-visual"}.items():
        cells = pairs[pair][0].copy()
        cells.obs["leiden"] = napari_stx.leiden(cells).table.iloc[:, 0]
        truth = cells.obs["cell_type"].astype(str).map(cortex_class)
        for (title, sets), labels in product(lists.items(), ("cell_type", "leiden")):
            # A cluster can at best get the class of most of its cells.
            wanted = truth.groupby(cells.obs[labels], observed=True).transform(
                lambda x: x.mode()[0]
            )

            def named(without=None, cells=cells, sets=sets, labels=labels):
                given = {name: genes for name, genes in sets.items() if name != without}
                result = napari_stx.score_gene_sets(cells, given, labels=labels)
                return result.extras["cell_type"].table["cell_type"].astype(str)

            found = named()
            lacking = [(named(one)[wanted == one] == "unknown").mean() for one in wanted.unique()]
            print(
                f"{name}, {title} markers, {labels}: {(found == wanted).mean():.0%} right, "
                f"{(found == 'unknown').mean():.0%} unknown; without its list, "
                f"{np.mean(lacking):.0%} of a class is unknown"
            )
    for name in ("merfish", "slideseq", "breast"):
        cells, reference, _ = pairs[name]
        ranked = napari_stx.markers(reference, labels="cell_type").table
        top = ranked.groupby("group", observed=True).head(2 if name == "breast" else 5)
        sets = top.groupby("group", observed=True)["gene"].agg(list)
        result = napari_stx.score_gene_sets(cells, sets, labels="cell_type")
        table = result.extras["clusters"].table
        right, doubted = ((table["name"] == one).sum() for one in (table["cluster"], "unknown"))
        print(f"{name}: {right} of {len(table)} types named rightly, and {doubted} unknown")


def genes(given):
    for name in PAIRS:
        cells, reference = read_pair(public_data(), name)
        for method in given.methods or GENES:
            rows = []
            for seed in range(given.seeds):
                with Work().active() as work:
                    getattr(napari_stx, method)(cells, reference, seed=seed)
                ours, plain = (
                    work.measured[f"{k}_spearman"] for k in ("withheld", "plain_average")
                )
                rows.append({method: ours, "plain average": plain, "lead": ours - plain})
            show(f"{name}: mean Spearman correlation of withheld genes", rows)


def scaled(counts, total=None):
    depth = counts.sum(axis=1, keepdims=True).clip(1)
    return np.log1p(counts / depth * (total or np.median(depth)))


def standard(counts):
    logs = scaled(counts)
    return (logs - logs.mean(axis=0)) / (logs.std(axis=0) + 1e-9)


def plain_averages(ours, theirs, withheld):
    """48 of them: on four transforms, by two distances, of 10 to 50 cells, scaled or not."""
    spaces = [np.log1p, partial(scaled, total=100), partial(scaled, total=1e4), standard]
    for (at, space), metric in product(enumerate(spaces), ["euclidean", "cosine"]):
        search = NearestNeighbors(n_neighbors=50, metric=metric).fit(space(theirs[:, ~withheld]))
        found = search.kneighbors(space(ours[:, ~withheld]))[1]
        for count, values in product([10, 25, 50], [scaled, np.log1p]):
            yield (at, metric, count, values), values(theirs)[:, withheld][found[:, :count]].mean(1)


def averages(given):
    """Imputation against the best plain average, which is chosen afresh for each score."""
    imputers = {name: getattr(napari_stx, name) for name in GENES[:2]}
    for weight in (0, 1):
        imputers[f"size_weight={weight}"] = partial(napari_stx.impute_spage, size_weight=weight)
    for name, halved in product(PAIRS, (False, True)):
        cells, reference = read_pair(public_data(), name)
        cells, reference = halves(reference) if halved else (cells, reference)
        shared = cells.var_names.intersection(reference.var_names)
        cells = cells[:, shared]
        ours, theirs = (one[:, shared].to_df().to_numpy(float) for one in (cells, reference))
        found = defaultdict(partial(np.zeros, ours.shape))
        folds = np.random.default_rng(0).permutation(len(shared)) % 5
        for withheld in (folds == fold for fold in range(5)):
            for title, impute in imputers.items():
                result = impute(cells[:, ~withheld], reference, genes=",".join(shared[withheld]))
                found[title][:, withheld] = result.table.fillna(0)
            for title, values in plain_averages(ours, theirs, withheld):
                found[title][:, withheld] = values
        truths = {"scaled": scaled(ours), "unscaled": np.log1p(ours)}
        scores = {
            (truth, kind): [
                pd.DataFrame(truths[truth]).corrwith(pd.DataFrame(one), method=kind).mean()
                for one in found.values()
            ]
            for truth, kind in product(truths, ["spearman", "pearson"])
        }
        titles = [title if title in imputers else "best plain average" for title in found]
        table = pd.DataFrame(scores, titles).groupby(level=0, sort=False).max()
        print(name + ", halves" * halved, table.round(3).to_string(), sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    tasks = labels, unknown, transfer, mixtures, bins, doublets, markers, genes, averages
    parser.add_argument("task", choices=[task.__name__ for task in tasks])
    parser.add_argument("--labels", default="fine,broad,three")
    parser.add_argument("methods", nargs="*")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=0)
    given = parser.parse_intermixed_args()
    warnings.filterwarnings("ignore", ".*(reference|no scores)")
    globals()[given.task](given)
