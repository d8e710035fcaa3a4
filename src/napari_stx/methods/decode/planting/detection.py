"""The detection rate: the share of the molecules in the images that have a right, passing call.

A call whose like is found with a chance p stands for 1 / p molecules (Horvitz and Thompson, 1952).
Their sum does not depend on the target error rate, so a stored table gives the rate at any target.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from napari_stx.methods.decode.logistic import expit
from napari_stx.methods.decode.reasons import OVER_TARGET
from napari_stx.model.molecule_table import MoleculeTable
from napari_stx.model.raster import Raster
from napari_stx.model.results import Map, Roles, Table

DETECTION = "detection_rate"
"""The name of the map among a project's results, and of the overall rate in the step's record."""
MEANING = "of the molecules that were labelled and imaged"

_Z = 1.96
# Molecules unlike any call, such as those dark in two rounds, are not copied. The lower limits
# allow for this share of them, which is about what simulated sections of amplicons have.
_UNSEEN = 0.05
_LARGEST = 1024  # pixels across the map
_CALLS_PER_BLUR = 5.0  # in a square of the map's smoothing sigma
_SPARSEST = 0.15  # of the mean density of calls: the map is empty below it


def was_planted(calls: pd.DataFrame | MoleculeTable) -> bool:
    """Whether the calls have a measured detectability."""
    return "detectability" in calls and any(map(len, _standing(calls)))


def _standing(calls: pd.DataFrame | MoleculeTable, *columns: str) -> Iterator[pd.DataFrame]:
    """Part by part, the calls that stand for molecules, with these columns.

    ``found`` is how many each has found, and ``present`` how many it stands for.
    """
    for part in MoleculeTable.of(calls).parts([*columns, "detectability", "quality", "rejected"]):
        chance, quality = (part[name].to_numpy(np.float32) for name in ("detectability", "quality"))
        passes = (part["rejected"] == "").to_numpy()
        stands = ~np.isnan(chance) & (passes | (part["rejected"] == OVER_TARGET).to_numpy())
        yield part[list(columns)].assign(found=quality * passes, present=quality / chance)[stands]


def overall_rate(calls: pd.DataFrame | MoleculeTable) -> float:
    """The detection rate of all genes together."""
    found, present = np.sum([part.to_numpy(float).sum(0) for part in _standing(calls)], axis=0)
    return float(found / present)


def detection_text(measured: Mapping[str, Any]) -> str:
    """The recorded rate in words, or "" if there is none."""
    if (rate := measured.get(DETECTION)) is None or "planted" not in measured:
        return ""
    low, high = _interval(np.array(rate), measured["detection_log_odds_error"])
    return (
        f"Detection rate {rate:.0%} (95% interval {low:.0%} to {high:.0%}) {MEANING}, "
        f"by {measured['planted']:,} planted copies"
    )


def gene_rates(calls: pd.DataFrame | MoleculeTable, measured: Mapping[str, Any]) -> pd.DataFrame:
    """Each gene's ``detection_rate`` with its 95% limits, lowest first; NaN if it has no calls.

    `measured` is the decoder's record. ``calls`` counts those that pass, and ``planted`` copies.
    """
    calls = MoleculeTable.of(calls)
    names, sums = calls.genes, np.zeros((3, len(calls.genes)))
    for part in _standing(calls, "gene"):
        weights = part["found"] > 0, part["found"], part["present"]
        sums += [np.bincount(part["gene"].cat.codes, one, len(names)) for one in weights]
    count, found, present = sums
    rate = found / np.where(present > 0, present, np.nan)
    own = pd.DataFrame(measured["planted_by_gene"]).set_index("gene").reindex(names)
    error = np.hypot(measured["detection_log_odds_error"], own["log_odds_error"].to_numpy())
    low, high = _interval(rate, error)
    # The luck of this gene's few molecules comes on top of the model's doubt.
    luck = _Z * np.sqrt((rate * (1 - rate) + 1 / (present + 4)) / (present + 1))
    low, high = rate - np.hypot(rate - low, luck), rate + np.hypot(high - rate, luck)
    low, high = low.clip(0), high.clip(0, 1)
    columns = {"gene": names, DETECTION: rate, "low": low, "high": high, "calls": count.astype(int)}
    table = pd.DataFrame(columns | {"planted": own["planted"].fillna(0).to_numpy(int)})
    table = table[names.isin(calls.gene_names())]
    return table.sort_values(DETECTION, kind="stable", ignore_index=True)


def _interval(rate: np.ndarray, error: Any) -> tuple[np.ndarray, np.ndarray]:
    odds = np.log(rate + 1e-6) - np.log(1 - rate + 1e-6)
    return expit(odds - _Z * error) * (1 - _UNSEEN), expit(odds + _Z * error)


def tissue_rates(calls: pd.DataFrame | MoleculeTable) -> Raster:
    """The detection rate over the tissue, smoothed; NaN where there are too few calls to tell."""
    from scipy.ndimage import gaussian_filter

    low, high, total = np.full(2, np.inf), np.full(2, -np.inf), 0
    for part in _standing(calls, "y", "x"):
        low, high = np.fmin(low, part[["y", "x"]].min()), np.fmax(high, part[["y", "x"]].max())
        total += len(part)
    low, size = np.asarray(low), np.asarray(high - low)
    blur = np.sqrt(_CALLS_PER_BLUR * size.prod() / total) or 1.0
    pixel = float(max(blur / 4, size.max() / _LARGEST))
    shape = np.rint(size / pixel).astype(int) + 1
    sums = np.zeros((3, shape.prod()))
    for part in _standing(calls, "y", "x"):
        down, across = np.rint((part[["y", "x"]].to_numpy() - low) / pixel).astype(int).T
        for own, weights in zip(sums, (None, part["found"], part["present"]), strict=True):
            own += np.bincount(down * shape[1] + across, weights, len(own))
    count, found, present = (gaussian_filter(one.reshape(shape), blur / pixel) for one in sums)
    rate = found / np.where(count >= _SPARSEST * total / count.size, present, np.nan)
    origin = float(low[0]), float(low[1])
    return Raster(rate.astype(np.float32), pixel, origin_um=origin)


def detection_map(calls: pd.DataFrame | MoleculeTable, measured: Mapping[str, Any]) -> Map | None:
    """`tissue_rates` as a result, with `gene_rates` as its extra; None if nothing was planted."""
    if "planted" not in measured or not was_planted(calls):
        return None
    genes = Table(
        gene_rates(calls, measured),
        label="Detection rate",
        summary=f"The share of each gene's molecules that were called, {MEANING}",
        roles=Roles(genes=("gene",), value=DETECTION, interval=("low", "high")),
    )
    summary = detection_text(measured)
    return Map(
        tissue_rates(calls), label="Detection rate", summary=summary, extras={"genes": genes}
    )
