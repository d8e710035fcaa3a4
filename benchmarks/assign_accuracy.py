"""How well each way from molecules to cells agrees with the truth, a vendor or a paper.

Usage: python benchmarks/assign_accuracy.py [yardstick] [merscope] [pciseq] [types]
"""

import argparse
import ast
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from common import phantom, public_data, score
from scipy import sparse
from sklearn.metrics import adjusted_rand_score

import napari_stx as stx
from napari_stx import simulate
from napari_stx.io.open import open_data
from napari_stx.io.reference import read_reference
from napari_stx.model.molecules import passing
from napari_stx.model.raster import Masks, Raster


def yardstick():
    """assigned_right from raw images, with the pipeline's own molecules and nuclei."""
    for scenario, seeds in {"merfish": (0, 1, 2), "crowded": (0, 1, 2), "volume": (0,)}.items():
        for seed in seeds:
            folder = phantom(scenario, seed)
            with tempfile.TemporaryDirectory() as scratch:
                project = stx.run(folder / "raw", Path(scratch) / "project", until="assign")
                molecules, nuclei = project.molecules, Masks(project.masks.nuclei)
                tables = {
                    "learn_cells": molecules,
                    "expand": stx.expand(molecules, nuclei).molecules,
                    "baysor": stx.baysor(molecules, nuclei).molecules,
                    "baysor alone": stx.baysor(molecules).molecules,
                }
            right = {k: score(folder, passing(t))["assigned_right"] for k, t in tables.items()}
            yield {"scenario": scenario, "seed": seed, **right}


def merscope():
    """Agreement with the vendor's outlines of the first plane, over the molecules inside them."""
    folder = public_data() / "tables/merscope-brain-mini"
    vendor = open_data(folder).assignment
    molecules, theirs = vendor.molecules, vendor.molecules["cell_id"].to_numpy()

    def stain(name):
        image = cv2.imread(str(folder / "images" / f"mini_dataset_{name}_z0.jpg"), 0)
        pixel = (6900.037 - 6400.029) / image.shape[1]
        return Raster(image, pixel, origin_um=(4699.967 + pixel / 2, 6400.029 + pixel / 2))

    nuclei = stx.predict_nuclei(stain("dapi"))
    # This set has no scRNA-seq, so clusters of the vendor's cells stand in, which flatters pciSeq.
    reference = vendor.cells.copy()
    reference.obs["cell_type"] = stx.leiden(reference).table["cluster"]
    runs = {
        "nuclei only": lambda: stx.expand(molecules, nuclei, distance_um=0),
        "expand": lambda: stx.expand(molecules, nuclei),
        "watershed_cells": lambda: stx.expand(
            molecules, stx.watershed_cells(stain("dapi"), stain("polyT"))
        ),
        "learn_cells": lambda: stx.learn_cells(molecules, nuclei),
        "pciseq": lambda: stx.pciseq(molecules, nuclei, reference),
        "baysor": lambda: stx.baysor(molecules, nuclei),
        "baysor alone": lambda: stx.baysor(molecules),
        "ssam": lambda: stx.ssam(molecules),
        "neighbourhood_vectors": lambda: stx.neighbourhood_vectors(molecules),
        "square_bins": lambda: stx.square_bins(molecules),
        "hexagonal_bins": lambda: stx.hexagonal_bins(molecules),
    }
    for name, run in runs.items():
        start, result = time.process_time(), run()
        ours = result.molecules["cell_id"].to_numpy()
        pairs = pd.DataFrame({"ours": ours, "theirs": theirs}).query("ours > 0 and theirs > 0")
        best = pairs.value_counts().reset_index().drop_duplicates("ours").drop_duplicates("theirs")
        yield {
            "method": name,
            "cells": result.cells.n_obs,
            "assigned": (ours > 0).mean(),
            "same cell": best["count"].sum() / (theirs > 0).sum(),
            "ARI": adjusted_rand_score(pairs["theirs"], pairs["ours"]),
            "CPU s": time.process_time() - start,
        }


def pciseq():
    """Class families against the published calls of probability above 0.8."""
    folder = public_data() / "tables/pciseq-ca1"
    molecules = pd.read_csv(folder / "spots.csv").rename(columns={"Gene": "gene"})
    nuclei = sparse.load_npz(folder / "label_image.coo.npz").toarray()
    reference = read_reference(folder / "test_scRNAseq.csv")
    published = pd.read_csv(folder / "expected_cellData.tsv", sep="\t", index_col="Cell_Num")
    names, chances = (published[name].map(ast.literal_eval) for name in ("ClassName", "Prob"))
    for spread in (None, 8.87):
        result = stx.pciseq(molecules, nuclei, reference, spread_um=spread)
        ours = result.extras["cell_type"].table["cell_type"]
        same = [
            ours[str(cell)].split(".")[0] == names[cell][np.argmax(chances[cell])].split(".")[0]
            for cell in published.index[chances.map(max) > 0.8]
        ]
        yield {"spread": spread or "default", "cells": len(same), "same family": np.mean(same)}


def types():
    """The adjusted Rand index of each molecule's type against that of its simulated cell."""
    for seed in range(3):
        tissue = simulate.tissue(400, seed=seed)
        molecules = tissue.molecules.query("cell_id > 0")
        true = tissue.cells["type"][molecules["cell_id"]].cat.codes
        found = {
            "ssam": stx.ssam(tissue.molecules),
            "ssam, signatures": stx.ssam(tissue.molecules, tissue.signatures),
            "neighbourhood_vectors": stx.neighbourhood_vectors(tissue.molecules),
            "baysor alone": stx.baysor(tissue.molecules),
        }
        labels = {name: result.molecules["molecule_type"] for name, result in found.items()}
        for binned in (stx.square_bins, stx.hexagonal_bins):
            result = binned(tissue.molecules)
            clusters = stx.leiden(result.cells).table["cluster"]
            labels[binned.__name__] = clusters.iloc[result.molecules["cell_id"] - 1]
        yield {
            name: adjusted_rand_score(true, label.cat.codes.to_numpy()[molecules.index])
            for name, label in labels.items()
        }


if __name__ == "__main__":
    parts = {part.__name__: part for part in (yardstick, merscope, pciseq, types)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    for name in parser.parse_args().parts:
        table = pd.DataFrame(parts[name]()).round(3).to_string(index=False)
        print(parts[name].__doc__, table, "", sep="\n", flush=True)
