"""How well a table of molecules matches the truth."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from napari_stx.model.molecules import as_molecules, passing


class Score(NamedTuple):
    """Agreement between calls and true molecules."""

    precision: float
    recall: float
    f1: float
    error_um: float
    """The median distance between the pairs."""


def score(found: pd.DataFrame, truth: pd.DataFrame, *, within_um: float) -> Score:
    """Pair calls one to one with true molecules of their gene, nearest first.

    Parameters
    ----------
    found, truth
        Tables with x, y and gene. Rejected calls and controls are left out.
    within_um
        The farthest that a call may lie from its molecule.

    Returns
    -------
    Score
        Precision, recall, F1 and the median distance.

    Examples
    --------
    >>> import napari_stx as stx
    >>> truth = stx.simulate.tissue(20).molecules[:100]
    >>> stx.simulate.score(truth[:50], truth, within_um=0.4).recall
    0.5
    """
    found, truth = (passing(as_molecules(table)) for table in (found, truth))
    found = found[~found["is_control"]]
    genes = found["gene"].cat.categories.union(truth["gene"].cat.categories)
    # A fourth axis, on which genes lie far apart, keeps pairs within a gene.
    calls, molecules = (
        KDTree(np.c_[table[["x", "y", "z"]], genes.get_indexer(table["gene"]) * 2 * within_um])
        for table in (found, truth)
    )
    pairs = calls.sparse_distance_matrix(molecules, within_um, output_type="ndarray")
    used, claimed, distances = set(), set(), []
    for call, molecule, distance in np.sort(pairs, order="v").tolist():
        if call not in used and molecule not in claimed:
            used.add(call)
            claimed.add(molecule)
            distances.append(distance)
    right = len(distances)
    precision, recall = right / max(len(found), 1), right / max(len(truth), 1)
    f1 = 2 * right / max(len(found) + len(truth), 1)
    return Score(precision, recall, f1, float(np.median(distances)) if right else np.nan)
