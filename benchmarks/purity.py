"""Contamination scores, corrected counts, overlap in depth and marker purity.

Usage: python benchmarks/purity.py [spillover] [overlap] [merscope] [--seeds 0 1 2]
"""

import argparse
import sys
import warnings
from dataclasses import replace
from functools import partial

import cv2
import numpy as np
import pandas as pd
from common import YARDSTICK, public_data, section
from scipy.spatial import KDTree
from sklearn.metrics import roc_auc_score

import napari_stx as stx
from napari_stx.model.labels import flatten, pixel_positions

EXCLUSIVE = ("Slc17a7", "Aqp4", "Cx3cl1", "Cldn5", "Olig1")


def assignments(scenario, seed):
    """The section's true molecules; and by name, cells with those molecules."""
    folder = section(scenario, seed)
    data, truth = stx.open_data(folder / "table"), pd.read_csv(folder / "truth/molecules.csv")
    molecules, nuclei, axes = data.molecules, data.masks.nuclei, ["x", "y", "z"]
    true = molecules.assign(
        cell_id=truth["cell_id"].to_numpy()[KDTree(truth[axes]).query(molecules[axes])[1]]
    )
    made = {one.__name__: one(molecules, nuclei) for one in (stx.expand, stx.learn_cells)}
    if nuclei.data.ndim == 3:
        flat = replace(nuclei, data=flatten(np.array(nuclei)), coarser=())
        made["expand, flat"] = stx.expand(molecules, flat)
    places = true.query("cell_id > 0").groupby("cell_id")[axes].mean()
    return true, made | {"true cells": stx.Assignment(stx.count_cells(true, places), true)}


def spillover(seeds):
    """Against each cell's commonest true cell. Errors are sums of absolute differences."""
    for scenario in ("brain", "amplicons"):
        for true, made in map(partial(assignments, scenario), seeds):
            for name, one in made.items():
                yield {"data": scenario, "cells": name} | _against_truth(one, true)


def _against_truth(one, true):
    found, ids = stx.correct_spillover(one.cells, one.molecules), one.cells.obs["cell_id"]
    ours, theirs = one.molecules["cell_id"], true["cell_id"]
    commonest = theirs[theirs > 0].groupby(ours).agg(lambda v: v.mode()[0]).drop(0, errors="ignore")
    right = one.molecules[theirs == ours.map(commonest)]
    own = stx.count_cells(right, pd.DataFrame(index=pd.Index(ids))).X.toarray()
    whole = pd.crosstab(theirs, true["gene"]).reindex(
        commonest.reindex(ids), columns=one.cells.var_names, fill_value=0
    )
    raw, corrected = one.cells.X.toarray(), found.extras["counts"].cells.X.toarray()
    sizes, score = raw.sum(1), found.table["contamination"].fillna(0).to_numpy()
    wrong, large = 1 - own.sum(1) / sizes.clip(1), sizes >= 10

    def error(truth):
        return abs(corrected - truth).sum() / (abs(raw - truth).sum() or np.nan)

    return {
        "wrong": np.average(wrong, weights=sizes),
        "score": np.average(score, weights=sizes),
        "correlation": pd.Series(score[large]).corr(pd.Series(wrong[large])),
        "removed": 1 - corrected.sum() / raw.sum(),
        "error left, own": error(own),
        "error left, whole cell": error(whole.to_numpy()),
    }


def overlap(seeds):
    """Columns of `brain` with 2 um or more of a second cell, against those with none."""
    sys.path.append(str(YARDSTICK))
    import section as simulator

    for seed in seeds:
        design, rng = simulator.SECTIONS["brain"], np.random.default_rng(seed)
        simulator.make_codebook(design, rng)
        voxels = simulator.pack_cells(design, rng)[1]
        second = np.sort([(voxels == i).sum(0) for i in np.unique(voxels)[1:]], axis=0)[-2]
        true, made = assignments("brain", seed)
        yx = (true[["y", "x"]].to_numpy() + simulator.PAD * design.pixel_um) / simulator.VOXEL
        depth = second[*np.rint(yx).astype(int).T] * simulator.VOXEL
        for name, one in made.items():
            found = stx.depth_overlap(one.cells, one.molecules)
            raster = found.extras["map"].raster
            value = raster.data[*pixel_positions(raster, true).T]
            clear = np.isfinite(value) & ((depth == 0) | (depth >= 2))
            share = pd.Series(depth >= 2).groupby(one.molecules["cell_id"]).mean()
            scores = found.table["overlap"].set_axis(one.cells.obs["cell_id"])
            yield {
                "cells": name,
                "AUC": roc_auc_score(depth[clear] >= 2, value[clear]),
                "over one cell": np.nanmean(value[depth == 0]),
                "over two": np.nanmean(value[depth >= 2]),
                "correlation by cell": scores.corr(share),
            }


def merscope(seeds):
    """Less co-expression than expansion; and the cells with two of five markers, over either."""
    folder = public_data() / "tables/merscope-brain-mini"
    vendor = stx.open_data(folder).assignment
    image = cv2.imread(str(folder / "images/mini_dataset_dapi_z0.jpg"), 0)
    pixel = (6900.037 - 6400.029) / image.shape[1]
    origin = 4699.967 + pixel / 2, 6400.029 + pixel / 2
    nuclei = stx.predict_nuclei(stx.Raster(image, pixel, origin_um=origin))
    methods = (stx.expand, stx.learn_cells, stx.baysor)
    tried = {"vendor": vendor} | {one.__name__: partial(one, masks=nuclei) for one in methods}
    hidden, seen = (
        stx.marker_purity(vendor.molecules, nuclei, tried, hide_markers=hide)
        .extras["methods"]
        .table.set_index("method")
        for hide in (True, False)
    )
    for name, one in tried.items():
        one = one(vendor.molecules) if callable(one) else one
        found = stx.correct_spillover(one.cells, one.molecules)
        corrected = found.extras["counts"].cells
        yield {
            "cells": name,
            **hidden.loc[name, ["share_assigned", "less_coexpression", "low", "high"]],
            "markers seen": seen.loc[name, "less_coexpression"],
            "median score": found.table["contamination"].median(),
            "removed": 1 - corrected.X.sum() / one.cells.X.sum(),
            "rate, raw": _coexpression_rate(one.cells),
            "rate, corrected": _coexpression_rate(corrected),
        }


def _coexpression_rate(cells):
    has = (cells[:, cells.var_names.intersection(EXCLUSIVE)].X.toarray() > 0).astype(int)
    both = has.T @ has
    either = np.add.outer(both.diagonal(), both.diagonal()) - both
    return (both / either)[np.triu_indices(len(both), 1)].mean()


if __name__ == "__main__":
    parts = {part.__name__: part for part in (spillover, overlap, merscope)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in given.parts:
        table = pd.DataFrame(parts[name](given.seeds))
        table = table.groupby(list(table.select_dtypes(exclude="number")), sort=False).mean()
        print(parts[name].__doc__, table.round(3).to_string(), "", sep="\n", flush=True)
