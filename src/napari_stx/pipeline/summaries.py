"""One line on what a step found."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from napari_stx.methods.decode.error_rate import OVER_TARGET
from napari_stx.methods.decode.planting.detection import DETECTION
from napari_stx.model.experiment import Experiment
from napari_stx.model.molecule_table import MoleculeTable
from napari_stx.model.molecules import is_counted


def summarise(stage: str, outputs: Mapping[str, Any], measured: Mapping[str, Any]) -> str:
    """For the dock's step and the command line."""
    if stage == "register":
        return _alignment(outputs["images"])
    if stage == "decode":
        return _calls(MoleculeTable.of(outputs["molecules"]), measured)
    if stage == "segment":
        what = "cells" if outputs["masks"].cells else "nuclei"
        return f"{measured['count']:,} {what}" if "count" in measured else f"Found {what}"
    if stage == "analyse":
        return next(iter(outputs["results"].values())).describe()
    if "molecules" not in outputs:
        found, error = f"{outputs['cells'].n_obs:,} cells", measured.get("scale_error")
        return f"{found}. All counts share a standard error of {error:.0%}" if error else found
    held = counted = 0
    for part in MoleculeTable.of(outputs["molecules"]).parts(["rejected", "is_control", "cell_id"]):
        ids = part["cell_id"].to_numpy()[is_counted(part)]
        held, counted = held + int(np.count_nonzero(ids)), counted + len(ids)
    share = held / max(counted, 1)
    found = f"{outputs['cells'].n_obs:,} cells hold {share:.0%} of the molecules"
    flags = outputs["cells"].obs.get("has_nucleus", pd.Series(dtype=bool))
    bare = int(flags.eq(False).sum()) * bool(flags.any())
    return found + f"; {bare:,} of the cells {'have' if bare > 1 else 'has'} no nucleus" * bool(
        bare
    )


def _alignment(images: Experiment) -> str:
    warps = [warp for tile in images.tiles for warp in tile.warps.values()]
    residuals = [warp.residual_px for warp in warps if np.isfinite(warp.residual_px)]
    flagged = sum(bool(one.flag) for one in warps) + sum(bool(t.flag) for t in images.tiles)
    text = f"Aligned to a median of {np.median(residuals):.2f} px" if residuals else "Placed"
    return text + (f"; {flagged} in doubt" if flagged else "")


def _calls(molecules: MoleculeTable, measured: Mapping[str, Any]) -> str:
    counts = molecules.gene_counts()
    calls, genes = counts.sum(), int(np.count_nonzero(counts))
    found = f"{calls:,} molecules of {genes:,} gene{'s' * (genes != 1)}"
    reasons = molecules.count("rejected", lambda part: ~part["is_control"], ["is_control"])
    if (over := reasons.get(OVER_TARGET, 0)) > max(calls / 4, 10):
        found += f"; {over:,} more are left out to meet the target error rate"
    if (detected := measured.get(DETECTION)) is not None:
        found += f". Detection rate {detected:.0%}"
    rate = error_rate_text(measured)
    return f"{found}. {rate}" if rate else found


def error_rate_text(measured: Mapping[str, Any]) -> str:
    """The misidentification rate that a decoder recorded, with its interval and formula."""
    if measured.get("misidentification_rate") is None:
        return ""
    low, high = measured["misidentification_interval"]
    # With no blank call, only the upper limit says anything.
    rate, low, high = map(_percent, (measured["misidentification_rate"], round(low, 5), high))
    shown = (
        f"under {high} (95% limit)" if rate == "0%" else f"{rate} (95% interval {low} to {high})"
    )
    return f"Error rate {shown}, as calls per blank over calls per gene"


def quality_text(calls: pd.DataFrame | MoleculeTable, measured: Mapping[str, Any]) -> str:
    """The mean `quality` of the genes' passing calls, which unlike the error rate is per call."""
    parts = MoleculeTable.of(calls).parts(["quality", "rejected", "is_control"])
    own = (part["quality"][is_counted(part)].astype(float) for part in parts)
    total, count = np.sum([(one.sum(), one.count()) for one in own], axis=0)
    if not count:
        return ""
    mean = total / count
    text = f"Mean quality {min(mean, 0.999):.1%}: the share of genes' calls that should be right"
    return text + ", and neither doubled nor misplaced" * ("planted" in measured)


def _percent(share: float) -> str:
    return np.format_float_positional(100 * share, 2, fractional=False, trim="-") + "%"
