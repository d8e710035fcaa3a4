"""Score called molecules against a phantom's answers, and print the figures as JSON.

    score.py FOLDER molecules.csv

molecules.csv has x and y in micrometres and gene, and may have z and cell_id (0 or empty: no
cell). A call is right when an unclaimed true molecule of that gene lies within two pixels (z
counts a third). One overall translation is forgiven, since the origin is a convention, and a
rim that not every round has seen is left out. Blank calls count as neither right nor wrong. A
molecule that section.py marks as faint lies between the imaged planes: missing it costs nothing.

Of the molecules that were called rightly, assigned_right is the share of those in cells that went
to their own cell, and assigned_wrong the share of those put in a cell that do not belong to it.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

RIM = 24  # pixels
TOLERANCE = 2.0  # pixels


def by_gene(yx: np.ndarray, genes: pd.Series, names: pd.Index) -> np.ndarray:
    """Positions with the gene as one more axis, so that only equal genes are neighbours."""
    return np.c_[yx, names.get_indexer(genes) * 1e4]


def origin_offset(called: np.ndarray, true: np.ndarray) -> np.ndarray:
    """The most common displacement between calls and true molecules of their gene."""
    sample = called[:: max(1, len(called) // 3000)]
    pairs = KDTree(sample).sparse_distance_matrix(KDTree(true), 40, output_type="ndarray")
    if not len(pairs):
        return np.zeros(called.shape[1])
    steps = true[pairs["j"]] - sample[pairs["i"]]
    votes = KDTree(steps).query_ball_point(steps[:5000], 1.0, return_length=True)
    return np.median(
        steps[np.linalg.norm(steps - steps[votes.argmax()], axis=1) < TOLERANCE], axis=0
    )


def match(called: np.ndarray, true: np.ndarray) -> np.ndarray:
    """For each call the index of its true molecule, or -1. Closest pairs are claimed first."""
    pairs = KDTree(called).sparse_distance_matrix(KDTree(true), TOLERANCE, output_type="ndarray")
    partner, claimed = np.full(len(called), -1), np.zeros(len(true), bool)
    for i, j, _ in np.sort(pairs, order="v").tolist():
        if partner[i] < 0 and not claimed[j]:
            partner[i], claimed[j] = j, True
    return partner


def rightly_assigned(called: np.ndarray, true: np.ndarray) -> int:
    """How many molecules are in the right cell, cells being paired one to one."""
    overlap = (
        pd.DataFrame({"called": called, "true": true})
        .query("called > 0 and true > 0")
        .value_counts()
    )
    used_called, used_true, right = set(), set(), 0
    for (a, b), count in overlap.items():
        if a not in used_called and b not in used_true:
            used_called.add(a)
            used_true.add(b)
            right += count
    return right


def score(folder: Path, calls: pd.DataFrame) -> dict[str, float]:
    masks = np.load(folder / "truth" / "masks.npz")
    pixel, shape = float(masks["pixel_um"]), np.array(masks["cells"].shape)
    truth = pd.read_csv(folder / "truth" / "molecules.csv")
    calls = calls[~calls.gene.astype(str).str.startswith("Blank")]
    if calls.empty:
        return {"calls": 0, "precision": 0.0, "recall": 0.0, "f1": 0.0}
    axes = ["y", "x", "z"] if truth.z.any() and "z" in calls else ["y", "x"]
    depth = float(masks["z_tolerance_um"]) / TOLERANCE if "z_tolerance_um" in masks else 3 * pixel
    unit = np.array([pixel, pixel, depth])[: len(axes)]
    names = pd.Index(truth.gene.unique())
    true = by_gene(truth[axes].to_numpy() / unit, truth.gene, names)
    called = by_gene(calls[axes].to_numpy() / unit, calls.gene, names)
    called += origin_offset(called, true)
    partner = match(called, true)
    hit = partner >= 0

    def inside(points: np.ndarray) -> np.ndarray:
        return ((points[:, :2] >= RIM) & (points[:, :2] < shape - RIM)).all(1)

    wanted = inside(true) & ~np.asarray(truth.get("faint", False))
    counted = np.where(hit, inside(true)[partner], inside(called))
    right = hit & counted
    precision, recall = (
        right.sum() / max(1, counted.sum()),
        wanted[partner[right]].sum() / wanted.sum(),
    )
    error = np.linalg.norm((called - true[partner])[right, :2], axis=1)
    result = {
        "calls": int(counted.sum()),
        "precision": precision,
        "recall": recall,
        "f1": 2 * precision * recall / max(precision + recall, 1e-9),
        "median_error_px": np.median(error) if right.any() else np.nan,
    }
    if "quality" in calls and calls.quality.notna().any():
        result["claimed_precision"] = calls.quality[counted].mean()
    if "cell_id" in calls:
        cell = pd.factorize(calls.cell_id.where(~calls.cell_id.isin([0, "0"])))[0] + 1
        ours, theirs = cell[right], truth.cell_id.to_numpy()[partner[right]]
        agreed = rightly_assigned(ours, theirs)
        result["assigned_right"] = agreed / max(1, np.count_nonzero(theirs))
        result["assigned_wrong"] = 1 - agreed / max(1, np.count_nonzero(ours))
    return {key: round(float(value), 4) for key, value in result.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("molecules", type=Path)
    args = parser.parse_args()
    print(json.dumps(score(args.folder, pd.read_csv(args.molecules))))
