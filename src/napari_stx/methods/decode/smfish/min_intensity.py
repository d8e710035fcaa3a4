"""A threshold on the brightness of spots, which the user sets for a gene."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import NonNegativeFloat

from napari_stx.model.errors import InputError
from napari_stx.model.molecule_table import MoleculeTable, in_parts
from napari_stx.model.parameters import Refines
from napari_stx.model.work import current, not_measured, passed

NO_MOLECULES = "no_molecules"
DARK = "genes_without_molecules"
"""What a run records of the genes whose images show only the grain of their background."""
FAINT = "faint"
AUTOMATIC = "rejected_automatically"
"""While a threshold is in force, the column that keeps the method's own reasons."""
_MOST_SAMPLED = 2**22


def spot_heights(molecules: pd.DataFrame) -> np.ndarray:
    """The peak height of the spot that each molecule is in, which is what a threshold judges."""
    return (molecules["intensity"] * molecules["cluster_size"]).to_numpy(float)


def is_judged(molecules: pd.DataFrame, usual: np.ndarray | None = None) -> np.ndarray:
    """The calls that a threshold decides on: those that pass, and those that are merely faint.

    A call that was refused though as bright as many that pass is unlike a spot, and stays out.
    `usual` are the `_usual_heights` of the table that these are a part of.
    """
    own = molecules.get(AUTOMATIC, molecules["rejected"])
    usual = _usual_heights(molecules) if usual is None else usual
    is_bright = spot_heights(molecules) > usual[molecules["gene"].cat.codes]
    return ((own == "") | ((own == FAINT) & ~is_bright)).to_numpy()


def _usual_heights(molecules: pd.DataFrame) -> np.ndarray:
    """For each gene, the lower quartile of the spots that the method passed."""
    own = molecules.get(AUTOMATIC, molecules["rejected"])
    height = pd.Series(spot_heights(molecules), molecules.index).where(own == "")
    return height.groupby(molecules["gene"], observed=False).quantile(0.25).to_numpy()


@in_parts
def with_min_intensity(
    molecules: MoleculeTable, thresholds: Mapping[str, float] | None
) -> MoleculeTable:
    """The calls under these thresholds by gene, in place of any earlier ones."""
    genes, own = molecules.genes, AUTOMATIC if AUTOMATIC in molecules else "rejected"
    for gene in set(thresholds or ()).difference(genes):
        raise InputError(f"min_intensity names {gene!r}: choose from {', '.join(genes)}.")
    if not thresholds:
        return molecules.map(lambda part: {"rejected": part[own]}, [own]).without(AUTOMATIC)
    columns = list(dict.fromkeys(["gene", "intensity", "cluster_size", "rejected", own]))
    usual = _usual_heights(molecules.sample(_MOST_SAMPLED, columns))
    by_gene = pd.Series(thresholds, dtype=float).reindex(genes).to_numpy()

    def judge(part: pd.DataFrame) -> dict[str, pd.Series]:
        least = by_gene[part["gene"].cat.codes]
        judged = is_judged(part, usual) & ~np.isnan(least)
        reasons = part[own].cat.add_categories(sorted({"", FAINT} - {*part[own].cat.categories}))
        passes = spot_heights(part) >= least
        reasons = reasons.mask(judged & passes, "").mask(judged & ~passes, FAINT)
        return {"rejected": reasons, AUTOMATIC: part[own]}

    return molecules.map(judge, columns)


def uncounted(measured: Mapping[str, Any], thresholds: Mapping[str, float] | None) -> list[str]:
    """The genes that a run found no molecules of, and that the user has given no threshold."""
    return [gene for gene in measured.get(DARK, ()) if gene not in (thresholds or ())]


@in_parts
def thresholded(molecules: MoleculeTable, thresholds: Mapping[str, float] | None) -> MoleculeTable:
    """`with_min_intensity` as the end of a run, which also tells what stays unmeasured."""
    if dark := uncounted(current().measured, thresholds):
        not_measured(
            NO_MOLECULES,
            f"Nothing in {', '.join(dark)} stands apart from the grain of the background: there "
            "are no molecules, or they are too faint. Set a threshold to count spots anyway.",
        )
    elif current().measured.get(DARK):
        passed(NO_MOLECULES, "Where no molecules stood out, your threshold decides.")
    return with_min_intensity(molecules, thresholds)


MinIntensity = Annotated[dict[str, NonNegativeFloat] | None, Refines(thresholded)]
