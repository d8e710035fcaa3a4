"""What both finders of spots hand over: the table of molecules, and what they measured."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd

from napari_stx.methods.decode.smfish.laplacian import LoGFilter
from napari_stx.model.experiment import Experiment
from napari_stx.model.molecules import as_molecules
from napari_stx.model.work import record

_REASONS = ("", "faint", "autofluorescence")


def spot_table(
    spots: pd.DataFrame,
    gene: pd.Categorical,
    quality: np.ndarray,
    reason: np.ndarray,
    size: np.ndarray,
) -> pd.DataFrame:
    """A row for each of the `size` molecules of a spot.

    `reason` is 0 if a spot passes, 1 if it is faint, and 2 if it is autofluorescence.
    """
    table = spots[["x", "y", "z", "tile", "snr"]].assign(
        gene=gene,
        quality=quality.astype(np.float32),
        rejected=pd.Categorical.from_codes(reason, _REASONS),
        intensity=(spots["intensity"] / size).astype(np.float32),
        cluster_size=size.astype(np.int32),
    )
    return as_molecules(table.iloc[np.repeat(np.arange(len(table)), table["cluster_size"])])


def by_image(experiment: Experiment, values: Sequence[float] | np.ndarray) -> dict[str, float]:
    """A value for each image of spots, under its name."""
    return dict(zip(map(str, experiment.signal), values, strict=True))


def record_spots(
    experiment: Experiment,
    filters: Sequence[LoGFilter],
    heights: Sequence[float] | np.ndarray,
    crosstalk: np.ndarray,
) -> None:
    """Keep each image's width and height of a molecule, and the crosstalk."""
    sigma, sigma_z = np.array([(one.sigma, one.sigma_z) for one in filters]).T
    record(
        spot_sigma_px=np.median(sigma),
        spot_sigma_px_by_image=by_image(experiment, sigma),
        molecule_height_by_image=by_image(experiment, heights),
        crosstalk=crosstalk,
    )
    if experiment.planes > 1:
        record(spot_sigma_planes=np.median(sigma_z))
